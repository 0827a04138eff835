package bookie

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/quire-mq/quire/bookie/internal/journal"
	"github.com/quire-mq/quire/internal/gen/bookieapi"
)

// maxCopyStep is the most that a copy fetches and syncs at a time.
const maxCopyStep = 4 << 20

func (s service) Copy(ctx context.Context, req *bookieapi.CopyRequest) error {
	if err := checkRequest(s, req); err != nil {
		return err
	}
	if req.Ledger <= 0 || req.Stamp < req.Ledger || req.Length < 0 {
		return refuse(bookieapi.Code_INVALID, "no copy has ledger %d, stamp %d and length %d",
			req.Ledger, req.Stamp, req.Length)
	}
	for _, lost := range req.Lost {
		if lost.First < 0 || lost.Limit < lost.First {
			return refuse(bookieapi.Code_INVALID, "there are no entries from %d up to %d to be lost", lost.First, lost.Limit)
		}
	}
	c := copier{Server: s.Server, req: req, target: s.journal.NewCopy(req.Ledger, req.Stamp, req.Repair)}
	c.step = min(maxCopyStep, s.cfg.SegmentSize/4) // A step has to fit in the space that is held back.
	if req.Repair {
		c.step = min(c.step, s.cfg.RepairRate/4)
	}
	if err := c.run(ctx); err != nil {
		return toBookieError(err)
	}
	return nil
}

// A copier carries out one request to copy a ledger to this bookie, on the request's goroutine.
type copier struct {
	*Server
	req    *bookieapi.CopyRequest
	target journal.Copy
	// step is how many bytes it handles at a time.
	step int64
}

func (c *copier) run(ctx context.Context) error {
	if err := c.target.Begin(ctx); err != nil {
		return err
	}
	slices.SortFunc(c.req.Lost, func(a, b *bookieapi.Range) int { return cmp.Compare(a.First, b.First) })
	var next int64
	for _, lost := range c.req.Lost {
		first, limit := max(next, lost.First), min(lost.Limit, c.req.Length)
		if first >= limit {
			continue
		}
		if err := c.ensureHeld(ctx, next, first); err != nil {
			return err
		}
		if err := c.target.Skip(ctx, first, limit); err != nil {
			return err
		}
		next = limit
	}
	if err := c.ensureHeld(ctx, next, c.req.Length); err != nil || !c.req.Repair {
		return err
	}
	return c.target.FinishRepair(ctx, c.req.Length)
}

// ensureHeld fetches what the bookie lacks of the entries from next up to limit. A repair also reads back the others.
func (c *copier) ensureHeld(ctx context.Context, next, limit int64) error {
	for next < limit {
		var entries [][]byte
		var err error
		switch first, end := c.journal.Missing(c.req.Ledger, next, limit); {
		case first == next:
			entries, err = c.transfer(ctx, first, end)
		case c.req.Repair:
			entries, err = c.verify(ctx, next, first)
		default:
			next = first
		}
		if err == nil && c.req.Repair {
			c.metrics.repaired.Add(float64(totalSize(entries)))
			err = c.repairRate.Wait(ctx, totalSize(entries))
		}
		if err != nil {
			return err
		}
		next += int64(len(entries))
	}
	return nil
}

// verify reads back some of the entries that the journal holds, and replaces those that the disk fails to read. It
// returns none if the first turns out to be damaged or missing.
func (c *copier) verify(ctx context.Context, first, limit int64) ([][]byte, error) {
	entries, err := c.journal.Read(c.req.Ledger, first, limit, int(c.step))
	if err == nil || errors.Is(err, journal.ErrDamaged) || errors.Is(err, journal.ErrNoEntry) {
		return entries, nil
	}
	c.metrics.failedReads.Inc()
	return c.transfer(ctx, first, limit)
}

// transfer fetches and stores one or more entries from first on.
func (c *copier) transfer(ctx context.Context, first, limit int64) ([][]byte, error) {
	entries, err := c.fetch(ctx, first, limit)
	if err == nil {
		err = c.target.Store(ctx, first, entries)
	}
	if err != nil {
		return nil, err
	}
	c.metrics.copied.Add(float64(len(entries)))
	return entries, nil
}

// fetch tries each source in turn. One that fails goes to the back of the list, so a hung one is waited for only once.
func (c *copier) fetch(ctx context.Context, first, limit int64) ([][]byte, error) {
	var failures []string
	for range len(c.req.Sources) {
		source := c.req.Sources[0]
		entries, err := bookieapi.NewBookieClient(c.pool.Conn(source.Address)).Read(ctx, &bookieapi.ReadRequest{
			Bookie: source.Bookie, Ledger: c.req.Ledger, First: first, Limit: limit, MaxBytes: int32(c.step),
		})
		if ctx.Err() != nil {
			return nil, ctx.Err()
		}
		if err == nil && len(entries) > 0 && int64(len(entries)) <= limit-first {
			return entries, nil
		}
		if refused, ok := errors.AsType[*bookieapi.BookieError](err); ok {
			err = fmt.Errorf("%s: %s", source.Address, refused.Message)
		} else if err == nil {
			err = fmt.Errorf("%s sent %d entries", source.Address, len(entries))
		}
		failures = append(failures, err.Error())
		c.req.Sources = append(c.req.Sources[1:], source)
	}
	refused := refuse(bookieapi.Code_NO_SOURCE, "none of %d sources supplied entry %d of ledger %d: %s",
		len(c.req.Sources), first, c.req.Ledger, strings.Join(failures, "; "))
	refused.Entry = first
	return nil, refused
}

func totalSize(entries [][]byte) (bytes int64) {
	for _, data := range entries {
		bytes += int64(len(data))
	}
	return bytes
}
