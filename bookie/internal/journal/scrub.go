package journal

import (
	"bytes"
	"context"
	"io"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/quire-mq/quire/bookie/internal/throttle"
	"github.com/quire-mq/quire/internal/disk"
)

const (
	// scrubDelay is how long after a start the first pass begins.
	scrubDelay = time.Second
	// A pass is spread over its interval, at a rate between these.
	minScrubRate = 8 << 20
	maxScrubRate = 128 << 20
	// hotBytes is how much of the journal's tail the scrub leaves in the cache.
	hotBytes = 1 << 30
)

// Scrub reads everything that is stored, once in each interval, until ctx ends.
// The caller waits for it before it closes the journal.
func (j *Journal) Scrub(ctx context.Context, interval time.Duration) {
	due := time.NewTimer(min(interval, scrubDelay))
	defer due.Stop()
	for {
		select {
		case <-due.C:
			began := time.Now()
			j.newScrubber(ctx, interval).pass()
			due.Reset(max(interval-time.Since(began), throttle.Burst))
		case <-j.reindexed:
			j.newScrubber(ctx, interval).audit()
		case <-ctx.Done():
			return
		}
	}
}

// A scrubber makes one pass. It decides nothing by itself: whatever looks wrong it
// reads as any reader would, and that tells damage from entries that have moved.
type scrubber struct {
	*Journal
	ctx      context.Context
	throttle throttle.Throttle
}

func (j *Journal) newScrubber(ctx context.Context, interval time.Duration) scrubber {
	rate := float64(j.Usage().Bytes) / interval.Seconds()
	return scrubber{j, ctx, throttle.New(int64(min(max(rate, minScrubRate), maxScrubRate)))}
}

func (c scrubber) pace(bytes int64) error {
	c.Counts.Scrubbed.Add(bytes)
	return c.throttle.Pay(c.ctx, bytes)
}

// pass begins at a random segment. Restarts thus starve none, with nothing to save.
func (c scrubber) pass() {
	c.mendSaved()
	c.mu.Lock()
	segments, hot := c.segments, c.history.Last-hotBytes/c.SegmentSize
	c.mu.Unlock()
	start := rand.IntN(max(1, len(segments)))
	for _, s := range slices.Concat(segments[start:], segments[:start]) {
		err := c.scrub(s)
		if c.ctx.Err() != nil {
			return
		}
		// The file of one that has been freed meanwhile may have shrunk.
		if err != nil && c.listed(s) {
			c.Logger.Warn("cannot scrub a segment", "segment", s.Number, "error", err)
		}
		if s.Number < hot {
			c.evict(s)
		}
		select {
		case <-c.reindexed:
			c.audit()
		default:
		}
	}
	if c.audit(); c.ctx.Err() == nil {
		c.Counts.Scrubs.Add(1)
	}
}

func (c scrubber) listed(s *segment) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return len(c.between(s.Number, s.Number)) > 0
}

// scrub reads a segment from start to end, and holds it against its index.
func (c scrubber) scrub(s *segment) error {
	var live []row
	var end int64
	list := func(x index) error {
		live = nil
		return c.walkLive(s, x, func(r row, p piece) error {
			slots, err := x.slotsOf(r, p.interval)
			if err == nil {
				live, end = append(live, row{ledger: p.ledger, interval: p.interval, slots: slots}), max(end, slots[len(slots)-1].end())
			}
			return err
		})
	}
	// An index that the disk cannot read is no better than a damaged one.
	err := c.mendIndex(s, list, func(err error) bool { return err != nil })
	if err == nil {
		err = c.pace(s.indexSize.Load())
	}
	if err != nil || len(live) == 0 {
		return err
	}
	var good []uint32
	err = c.withScanner(s.label, func(scan *scanner) error {
		scan.file = pacedReader{scan.file, c.pace}
		// What follows the last live entry is dead, unused, or being written.
		_, err := scan.replay(end, true, func(_ record, at slot) {
			if at.size > 0 {
				good = append(good, at.offset)
			}
		})
		return err
	})
	for _, r := range live {
		var doubtful entrySet
		for i, at := range r.slots {
			if _, ok := slices.BinarySearch(good, at.offset); !ok {
				doubtful = doubtful.with(only(r.first + int64(i)))
			}
		}
		for _, entries := range doubtful {
			c.confirm(r.ledger, entries) //mutant:scrub
		}
	}
	return err
}

// audit finds the entries that went with both their records and their index.
func (c scrubber) audit() {
	unseen, err := c.unindexed(c.pace)
	if err != nil && c.ctx.Err() == nil {
		c.Logger.Warn("cannot check the indexes", "error", err)
	}
	for ledger, spans := range unseen {
		for _, span := range spans {
			c.confirm(ledger, span.interval)
		}
	}
}

func (c scrubber) confirm(ledger int64, entries interval) {
	if c.ctx.Err() != nil {
		return
	}
	for read, err := range c.readAll(ledger, &entries, probeBytes) {
		if err != nil || c.pace(costOf(read)) != nil {
			return
		}
	}
}

func (c scrubber) evict(s *segment) {
	// It is only a hint, and the segment may have been freed.
	_ = c.withFile(c.pathOf(s.Number, segmentSuffix), func(file disk.File) error {
		file.Evict()
		return nil
	})
}

// mendSaved writes the manifest or the checkpoint again if it is not as it was
// saved. Found by a start, that would cost the bookie its sureness.
func (j *Journal) mendSaved() {
	for _, f := range []*savedFile{&j.manifest, &j.checkpoint} {
		f.mu.Lock()
		if data, err := disk.ReadFile(j.FS, j.path(f.name)); err != nil || !bytes.Equal(data, f.contents) {
			if j.ReadOnly() == nil {
				j.Logger.Warn("a file is missing or damaged; writing it again", "file", f.name, "error", err)
				j.tolerate(j.replace(j.path(f.name), f.contents))
			}
		}
		f.mu.Unlock()
	}
}

type pacedReader struct {
	io.ReaderAt
	pace func(bytes int64) error
}

func (r pacedReader) ReadAt(b []byte, at int64) (int, error) {
	if err := r.pace(int64(len(b))); err != nil {
		return 0, err
	}
	return r.ReaderAt.ReadAt(b, at)
}
