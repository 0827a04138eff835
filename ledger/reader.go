package ledger

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/quire-mq/quire/internal/gen/bookieapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
)

const (
	// hedgeTime is how long a read waits on one copy before it tries another too.
	hedgeTime = 100 * time.Millisecond
	readTime  = 10 * time.Second
	// deadTime is all that a read gets if every holder is taken for dead. The verdict
	// may be wrong, but other partitions' reads may be waiting behind this one.
	deadTime = 500 * time.Millisecond
)

var errNoAnswer = errors.New("no answer")

// Read returns one or more consecutive entries from first, and below limit,
// from whichever copy supplies them. It stops after about maxBytes.
//
// A bookie may hold entries that were never acknowledged, so limit must not be
// past the ledger's closed or acknowledged length.
func (c *Client) Read(ctx context.Context, ledger, first, limit int64, maxBytes int) ([][]byte, error) {
	bookies, anyLive := c.rank(ledger)
	if !anyLive {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, deadTime)
		defer cancel()
	}
	return c.readFrom(ctx, bookies, bookieapi.ReadRequest{Ledger: ledger, First: first, Limit: limit, MaxBytes: int32(maxBytes)})
}

// rank lists the bookies that may hold a ledger, likeliest to answer first.
func (c *Client) rank(id int64) (bookies []string, anyLive bool) {
	const dead = 3
	suspects := c.Suspects()
	c.mirror.View(func(s *meta.State) {
		ledger := s.Ledger(id)
		if ledger == nil || len(ledger.Copies) == 0 {
			return
		}
		doubt := func(held *metaapi.Copy) int {
			switch n := s.Node(held.Bookie); {
			case n == nil || !n.Live:
				return dead
			case among(suspects, n):
				return 2
			case !held.Whole:
				return 1
			}
			return 0
		}
		// One ledger is read from one bookie, for its read-ahead, and ledgers take turns.
		turn := int(id % int64(len(ledger.Copies)))
		copies := slices.Concat(ledger.Copies[turn:], ledger.Copies[:turn])
		slices.SortStableFunc(copies, func(a, b *metaapi.Copy) int { return cmp.Compare(doubt(a), doubt(b)) })
		for _, held := range copies {
			bookies, anyLive = append(bookies, held.Bookie), anyLive || doubt(held) < dead
		}
	})
	return bookies, anyLive
}

func (c *Client) readFrom(ctx context.Context, bookies []string, request bookieapi.ReadRequest) ([][]byte, error) {
	if err := c.reads.Acquire(ctx, 1); err != nil {
		return nil, err
	}
	defer c.reads.Release(1)

	type reply struct {
		bookie  string
		entries [][]byte
		err     error
	}
	reads := newFanOut[reply](ctx, readTime)
	defer reads.close()
	faults := make(map[string]error)
	for asked := 0; len(faults) < len(bookies) && reads.ctx.Err() == nil; {
		var hedge <-chan time.Time
		if asked < len(bookies) {
			request := request
			request.Bookie = bookies[asked]
			reads.start(func(ctx context.Context) reply {
				entries, err := call(c, request.Bookie, func(api *bookieapi.BookieClient) ([][]byte, error) {
					return api.Read(ctx, &request)
				})
				return reply{request.Bookie, entries, err}
			})
			asked++
			hedge = time.After(hedgeTime)
		}
		if r, ok := reads.next(hedge); ok && r.err == nil {
			return r.entries, nil
		} else if ok {
			faults[r.bookie] = r.err
		}
	}
	reasons := make([]string, len(bookies))
	for i, bookie := range bookies {
		reasons[i] = c.explain(bookie, cmp.Or(faults[bookie], errNoAnswer))
	}
	return nil, fmt.Errorf("no bookie supplied entry %d of ledger %d (%s)",
		request.First, request.Ledger, cmp.Or(strings.Join(reasons, "; "), "none is on record"))
}
