package journal

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/quire-mq/quire/bookie/internal/throttle"
)

const (
	compactionRate = 64 << 20
	// maxVictims is how many segments are compacted together.
	maxVictims = 16
	// maxMove bounds what compaction adds to a group, and so to an append's wait.
	maxMove = 1 << 20
)

// A compactor writes the live entries of sparse segments again, in order of
// ledger, and so leaves those segments dead. They go through the journal like any
// others: the new record supersedes the old only once it is synced, and a crash
// at any point leaves one or the other.
type compactor struct {
	*Journal
	throttle throttle.Throttle
	// batch has been read, and takes size bytes.
	batch []move
	size  int64
}

// A move is a piece, with its data.
type move struct {
	piece
	entries [][]byte
}

func newCompactor(j *Journal) *compactor {
	return &compactor{Journal: j, throttle: throttle.New(compactionRate)}
}

// compact empties some of the segments, if that is worth while.
func (c *compactor) compact(ctx context.Context, segments []*segment) {
	var pieces []piece
	for _, s := range c.choose(segments) {
		found := len(pieces)
		err := c.withIndex(s, func(x index) error {
			pieces = pieces[:found]
			return c.walkLive(s, x, func(_ row, p piece) error {
				pieces = append(pieces, p)
				return nil
			})
		})
		if err != nil {
			c.postpone(s, err)
		}
	}
	slices.SortFunc(pieces, func(a, b piece) int { return cmp.Or(cmp.Compare(a.ledger, b.ledger), cmp.Compare(a.first, b.first)) })
	// A write that fails has its say elsewhere, and what is left is chosen again.
	for _, p := range pieces {
		if c.rewrite(ctx, p) != nil {
			return
		}
	}
	_ = c.flush(ctx)
}

// choose takes the oldest segments first, so that the entries of a ledger move in
// order and come to make one span.
func (c *compactor) choose(segments []*segment) (victims []*segment) {
	c.mu.Lock()
	defer c.mu.Unlock()
	// Under two fifths of garbage, a segment is within twice its live data even with
	// the headers. When space is short, less is worth having.
	percent, least := int64(40), c.SegmentSize/2
	if c.space.shortage != nil {
		percent, least = 25, c.SegmentSize/8
	}
	// Nothing is freed until the whole batch has moved, so it must fit beside its source.
	room := c.space.room - c.compactionFloor()
	var garbage, live int64
	for _, s := range segments {
		size := s.End + s.indexSize.Load()
		if 100*(size-s.live) < percent*size || s.live > room {
			continue
		}
		garbage += size - s.live
		if len(victims) == 0 || len(victims) < maxVictims && live+s.live <= min(room/2, c.SegmentSize) {
			victims, live = append(victims, s), live+s.live
		}
	}
	if garbage < least {
		return nil
	}
	return victims
}

// rewrite adds a piece to the batch, and flushes that whenever it is full.
func (c *compactor) rewrite(ctx context.Context, p piece) error {
	limit := min(maxMove, c.SegmentSize/8)
	for entries, err := range c.readAll(p.ledger, &p.interval, int(limit)) {
		if err != nil {
			c.postpone(p.segment, err)
			break
		}
		c.batch = append(c.batch, move{p, entries})
		if c.size += costOf(entries); c.size < limit {
			continue
		}
		if err := c.flush(ctx); err != nil {
			return err
		}
	}
	return ctx.Err()
}

func (c *compactor) flush(ctx context.Context) error {
	batch, size := c.batch, c.size
	if c.batch, c.size = nil, 0; len(batch) == 0 {
		return nil
	}
	var commit *Commit
	err := c.admit(ctx, func() error {
		for _, m := range batch {
			// Behind a tombstone, the records would bring the ledger back.
			if !c.current(m.ledger, m.copy) {
				continue
			}
			for i, data := range m.entries {
				c.pending.moves = append(c.pending.moves, moved{len(c.pending.bytes), m.segment})
				commit = c.enqueue(record{kindEntry, m.ledger, m.first + int64(i), m.copy.stamp}, data)
			}
		}
		return nil
	})
	if err == nil {
		err = commit.Wait(ctx)
	}
	if errors.Is(err, errNoSpace) {
		// An entry may be too large for the room, and must not hold up other segments.
		for _, m := range batch {
			m.segment.retry = time.Now().Add(2 * spaceInterval)
		}
	}
	if err != nil {
		return err
	}
	c.Counts.Compacted.Add(size)
	return c.throttle.Pay(ctx, size)
}
