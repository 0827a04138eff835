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

// A copier carries out one request.
type copier struct {
	*Server
	journal.Copy
	sources []*bookieapi.Source
	// step is how many bytes it handles at a time.
	step int64
}

func (s service) Copy(ctx context.Context, req *bookieapi.CopyRequest) error {
	if req == nil {
		return noRequest()
	}
	if err := s.admit(req.Bookie); err != nil {
		return err
	}
	if req.Ledger <= 0 || req.Stamp < req.Ledger || req.Length < 0 {
		return refuse(bookieapi.Code_INVALID, "no copy has ledger %d, stamp %d and length %d", req.Ledger, req.Stamp, req.Length)
	}
	for _, lost := range req.Lost {
		if lost.First < 0 || lost.Limit < lost.First {
			return refuse(bookieapi.Code_INVALID, "there are no entries from %d up to %d to be lost", lost.First, lost.Limit)
		}
	}
	c := copier{
		Server:  s.Server,
		Copy:    journal.Copy{Ledger: req.Ledger, Stamp: req.Stamp, Repair: req.Repair},
		sources: req.Sources,
		// A step has to fit in the space that is held back.
		step: min(maxCopyStep, s.cfg.SegmentSize/4),
	}
	if c.Repair {
		c.step = min(c.step, s.cfg.RepairRate/4)
	}
	if err := c.run(ctx, req.Length, req.Lost); err != nil {
		return refusal(err)
	}
	return nil
}

func (c *copier) run(ctx context.Context, length int64, lost []*bookieapi.Range) error {
	if err := c.journal.Adopt(ctx, c.Copy); err != nil {
		return err
	}
	slices.SortFunc(lost, func(a, b *bookieapi.Range) int { return cmp.Compare(a.First, b.First) })
	var next int64
	for _, gap := range lost {
		first, limit := max(next, gap.First), min(gap.Limit, length)
		if first >= limit {
			continue
		}
		if err := c.obtain(ctx, next, first); err != nil {
			return err
		}
		if err := c.journal.Skip(ctx, c.Copy, first, limit); err != nil {
			return err
		}
		next = limit
	}
	if err := c.obtain(ctx, next, length); err != nil || !c.Repair {
		return err
	}
	return c.journal.Settle(ctx, c.Copy, length)
}

// obtain sees to it that the bookie holds the entries from next up to limit.
func (c *copier) obtain(ctx context.Context, next, limit int64) error {
	for next < limit {
		var entries [][]byte
		var err error
		switch first, end := c.journal.Lacks(c.Ledger, next, limit); {
		case first == next:
			entries, err = c.transfer(ctx, first, end)
		case c.Repair:
			entries, err = c.verify(ctx, next, first)
		default:
			next = first
		}
		if err == nil && c.Repair {
			c.metrics.repaired.Add(float64(size(entries)))
			err = c.repairs.Pay(ctx, size(entries))
		}
		if err != nil {
			return err
		}
		next += int64(len(entries))
	}
	return nil
}

// verify reads back some of the entries that are held. It returns none if the first
// turns out not to be, and replaces those that the disk fails to read.
func (c *copier) verify(ctx context.Context, first, limit int64) ([][]byte, error) {
	entries, err := c.journal.Read(c.Ledger, first, limit, int(c.step))
	if err == nil || errors.Is(err, journal.ErrDamaged) || errors.Is(err, journal.ErrNoEntry) {
		return entries, nil
	}
	c.metrics.ioErr.Inc()
	return c.transfer(ctx, first, limit)
}

// transfer fetches and stores one or more entries from first on.
func (c *copier) transfer(ctx context.Context, first, limit int64) ([][]byte, error) {
	entries, err := c.fetch(ctx, first, limit)
	if err == nil {
		err = c.journal.Store(ctx, c.Copy, first, entries)
	}
	if err != nil {
		return nil, err
	}
	c.metrics.copied.Add(float64(len(entries)))
	return entries, nil
}

// fetch sends a source that fails to the back of the list, so that a hung one is
// waited for only once.
func (c *copier) fetch(ctx context.Context, first, limit int64) ([][]byte, error) {
	var failures []string
	for range len(c.sources) {
		source := c.sources[0]
		entries, err := bookieapi.NewBookieClient(c.pool.Conn(source.Address)).Read(ctx, &bookieapi.ReadRequest{
			Bookie: source.Bookie, Ledger: c.Ledger, First: first, Limit: limit, MaxBytes: int32(c.step),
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
		c.sources = append(c.sources[1:], source)
	}
	refused := refuse(bookieapi.Code_NO_SOURCE, "none of %d sources supplied entry %d of ledger %d: %s",
		len(c.sources), first, c.Ledger, strings.Join(failures, "; "))
	refused.Entry = first
	return nil, refused
}

func size(entries [][]byte) (bytes int64) {
	for _, data := range entries {
		bytes += int64(len(data))
	}
	return bytes
}
