package ledger

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/quire-mq/quire/internal/gen/bookieapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
)

const (
	// concurrentReads bounds the memory of the replies that are on their way from bookies.
	concurrentReads = 32
	// hedgeDelay is how long a read waits for one copy before it asks another too.
	hedgeDelay  = 100 * time.Millisecond
	readTimeout = 10 * time.Second
	// deadReadTimeout applies instead if every holder is marked dead. That verdict may be wrong, so the read is tried,
	// but only briefly, since other partitions' reads may be waiting behind it.
	deadReadTimeout = 500 * time.Millisecond
)

var errNoAnswer = errors.New("no answer")

// Read returns one or more consecutive entries from first, and below limit, from whichever copy supplies them. It stops
// after about maxBytes.
//
// A bookie may hold entries that were never acknowledged, so limit must not be past the ledger's closed or
// acknowledged length.
func (c *Client) Read(ctx context.Context, ledger, first, limit int64, maxBytes int) ([][]byte, error) {
	bookies, anyLive := c.rankCopies(ledger)
	if !anyLive {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, deadReadTimeout)
		defer cancel()
	}
	request := bookieapi.ReadRequest{Ledger: ledger, First: first, Limit: limit, MaxBytes: int32(maxBytes)}
	return c.readFromAny(ctx, bookies, request)
}

// rankCopies lists the bookies that may hold a ledger, with the likeliest to answer first.
func (c *Client) rankCopies(id int64) (bookies []string, anyLive bool) {
	const whole, partial, suspected, dead = 0, 1, 2, 3
	suspects := c.Suspects()
	c.mirror.View(func(s *meta.State) {
		ledger := s.Ledger(id)
		if ledger == nil || len(ledger.Copies) == 0 {
			return
		}
		rank := func(held *metaapi.Copy) int {
			switch n := s.Node(held.Bookie); {
			case n == nil || !n.Live:
				return dead
			case containsRun(suspects, n):
				return suspected
			case !held.Whole:
				return partial
			}
			return whole
		}
		// The ledger's id breaks ties between copies of equal rank. One ledger's reads thus go to one bookie, and
		// different ledgers' reads are spread over the bookies.
		start := int(id % int64(len(ledger.Copies)))
		copies := slices.Concat(ledger.Copies[start:], ledger.Copies[:start])
		slices.SortStableFunc(copies, func(a, b *metaapi.Copy) int { return cmp.Compare(rank(a), rank(b)) })
		for _, held := range copies {
			bookies = append(bookies, held.Bookie)
		}
		anyLive = rank(copies[0]) != dead
	})
	return bookies, anyLive
}

// readFromAny asks the bookies in order, moving on after an error or hedgeDelay, and returns the first success.
func (c *Client) readFromAny(ctx context.Context, bookies []string, request bookieapi.ReadRequest) ([][]byte, error) {
	if err := c.readSlots.Acquire(ctx, 1); err != nil {
		return nil, err
	}
	defer c.readSlots.Release(1)

	reads := newFanOut[[][]byte](ctx, readTimeout)
	defer reads.close()
	failures := make(map[string]error)
	for asked := 0; len(failures) < len(bookies) && reads.ctx.Err() == nil; {
		var hedge <-chan time.Time
		if asked < len(bookies) {
			request := request
			request.Bookie = bookies[asked]
			reads.start(request.Bookie, func(ctx context.Context) ([][]byte, error) {
				return c.api(request.Bookie).Read(ctx, &request)
			})
			asked++
			hedge = time.After(hedgeDelay)
		}
		if r, ok := reads.next(hedge); ok {
			if r.err == nil {
				return r.value, nil
			}
			failures[r.bookie] = r.err
		}
	}
	reasons := make([]string, len(bookies))
	for i, bookie := range bookies {
		reasons[i] = c.explain(bookie, cmp.Or(failures[bookie], errNoAnswer))
	}
	return nil, fmt.Errorf("no bookie supplied entry %d of ledger %d (%s)",
		request.First, request.Ledger, cmp.Or(strings.Join(reasons, "; "), "none is on record"))
}

// FirstEntries reads the first entry of each wanted ledger that a bookie holds from before the given era, and calls
// visit with it, from several goroutines. It skips the ledgers that the bookie cannot supply. Once it has succeeded, no
// ledger of those eras can be begun on that bookie.
func (c *Client) FirstEntries(
	ctx context.Context, bookie string, era int64,
	wanted func(ledger int64) bool, visit func(ledger int64, entry []byte),
) error {
	reads, ctx := errgroup.WithContext(ctx)
	reads.SetLimit(concurrentReads / 2)
	for after := int64(0); ; {
		listCtx, cancel := context.WithTimeout(ctx, readTimeout)
		ids, err := c.api(bookie).ListLedgers(listCtx, bookie, era, after)
		cancel()
		if err != nil || len(ids) == 0 {
			return errors.Join(reads.Wait(), err)
		}
		for _, id := range ids {
			if wanted(id) {
				reads.Go(func() error { return c.visitEntry(ctx, bookie, id, 0, visit) })
			}
		}
		after = ids[len(ids)-1]
	}
}

// LastEntry fences a ledger of an earlier era on a bookie, and calls visit with the last entry there. It returns an
// error only if a retry might succeed.
func (c *Client) LastEntry(ctx context.Context, bookie string, ledger int64, visit func(int64, []byte)) error {
	fenceCtx, cancel := context.WithTimeout(ctx, readTimeout)
	defer cancel()
	answer, err := c.api(bookie).Fence(fenceCtx, &bookieapi.FenceRequest{Bookie: bookie, Ledger: ledger})
	if err != nil || answer.Length == 0 {
		return ifTemporary(err)
	}
	return c.visitEntry(ctx, bookie, ledger, answer.Length-1, visit)
}

// visitEntry reads an entry and visits it. It returns an error only if a retry might succeed.
func (c *Client) visitEntry(ctx context.Context, bookie string, ledger, id int64, visit func(int64, []byte)) error {
	ctx, cancel := context.WithTimeout(ctx, readTimeout)
	defer cancel()
	request := &bookieapi.ReadRequest{Bookie: bookie, Ledger: ledger, First: id, Limit: id + 1}
	entries, err := c.api(bookie).Read(ctx, request)
	if err == nil {
		visit(ledger, entries[0])
	}
	return ifTemporary(err)
}

// ifTemporary returns nil in place of a bookie's refusal that a retry would meet again.
func ifTemporary(err error) error {
	if r := refusalOf(err); r != nil && (r.DiskFailed || r.Code != bookieapi.Code_UNAVAILABLE) {
		return nil
	}
	return err
}
