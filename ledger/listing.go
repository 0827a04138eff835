package ledger

import (
	"context"
	"errors"

	"golang.org/x/sync/errgroup"

	"github.com/quire-mq/quire/internal/gen/bookieapi"
)

// FirstEntries reads the first entry of each wanted ledger that a bookie holds from before an era,
// and calls visit with it, from several goroutines. It passes over those that the bookie cannot supply.
// Once it has succeeded, no ledger of those eras can be begun there.
func (c *Client) FirstEntries(
	ctx context.Context, bookie string, era int64,
	wanted func(ledger int64) bool, visit func(ledger int64, entry []byte),
) error {
	reads, ctx := errgroup.WithContext(ctx)
	reads.SetLimit(concurrentReads / 2)
	for after := int64(0); ; {
		ids, err := call(c, bookie, func(api *bookieapi.BookieClient) ([]int64, error) {
			ctx, cancel := context.WithTimeout(ctx, readTime)
			defer cancel()
			return api.ListLedgers(ctx, bookie, era, after)
		})
		if err != nil || len(ids) == 0 {
			return errors.Join(reads.Wait(), err)
		}
		for _, id := range ids {
			if wanted(id) {
				reads.Go(func() error { return c.visitFirstEntry(ctx, bookie, id, visit) })
			}
		}
		after = ids[len(ids)-1]
	}
}

func (c *Client) visitFirstEntry(ctx context.Context, bookie string, ledger int64, visit func(int64, []byte)) error {
	ctx, cancel := context.WithTimeout(ctx, readTime)
	defer cancel()
	entries, err := call(c, bookie, func(api *bookieapi.BookieClient) ([][]byte, error) {
		return api.Read(ctx, &bookieapi.ReadRequest{Bookie: bookie, Ledger: ledger, Limit: 1})
	})
	if err == nil {
		visit(ledger, entries[0])
	}
	refusal, _ := errors.AsType[*bookieapi.BookieError](err)
	if refusal != nil && (refusal.DiskFailed || refusal.Code != bookieapi.Code_UNAVAILABLE) {
		return nil
	}
	return err
}
