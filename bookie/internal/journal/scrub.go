package journal

import (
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
	// A pass is spread over its interval, at a rate between these, in bytes a second.
	minScrubRate = 8 << 20
	maxScrubRate = 128 << 20
	// hotBytes is how much of the journal's tail the scrub leaves in the page cache.
	hotBytes = 1 << 30
)

// Scrub reads everything that is stored, once in each interval, until ctx ends. It must return before Close is called.
func (j *Journal) Scrub(ctx context.Context, interval time.Duration) {
	due := time.NewTimer(min(interval, scrubDelay))
	defer due.Stop()
	for {
		select {
		case <-due.C:
			began := time.Now()
			newScrubber(j, interval).pass(ctx)
			due.Reset(max(interval-time.Since(began), throttle.Burst))
		case <-j.store.reindexed:
			newScrubber(j, interval).checkUnindexed(ctx)
		case <-ctx.Done():
			return
		}
	}
}

// A scrubber makes one pass. It records no damage itself. Whatever looks wrong, it reads again through the reader,
// which can tell damage from entries that have only moved.
type scrubber struct {
	*state
	store    *segmentStore
	files    *stateFiles
	reader   *reader
	throttle throttle.Throttle
}

func newScrubber(j *Journal, interval time.Duration) scrubber {
	rate := min(max(float64(j.Usage().Bytes)/interval.Seconds(), minScrubRate), maxScrubRate)
	return scrubber{j.state, j.store, j.stateFiles, j.reader, throttle.New(int64(rate))}
}

// pass begins at a random segment, so that frequent restarts starve none, and no position has to be saved.
func (c scrubber) pass(ctx context.Context) {
	c.files.scrub()
	c.mu.Lock()
	segments := c.segments
	firstHot := c.history.LastSegment - hotBytes/c.segmentSize
	c.mu.Unlock()
	start := rand.IntN(max(1, len(segments)))
	for _, s := range slices.Concat(segments[start:], segments[:start]) {
		err := c.scrubSegment(ctx, s)
		if ctx.Err() != nil {
			return
		}
		// If the segment has been freed meanwhile, its file may have shrunk, which is no fault.
		if err != nil && c.listSegments().has(s.Number) {
			c.logger.Warn("cannot scrub a segment", "segment", s.Number, "error", err)
		}
		if s.Number < firstHot {
			// Eviction is only a hint, and the segment may have been freed.
			_ = c.dir.withSegment(s.Number, func(file disk.File) error {
				file.Evict()
				return nil
			})
		}
		select {
		case <-c.store.reindexed:
			c.checkUnindexed(ctx)
		default:
		}
	}
	c.checkUnindexed(ctx)
	if ctx.Err() == nil {
		c.Counts.ScrubPasses.Add(1)
	}
}

// scrubSegment scans a segment, and rereads the live entries that its index has and the scan did not find intact.
func (c scrubber) scrubSegment(ctx context.Context, s *segment) error {
	var live []row
	var end int64
	listLive := func(x index) error {
		live = nil
		return c.store.walkLive(s, x, func(r row, e extent) error {
			slots, err := x.slotsOf(r, e.interval)
			if err == nil {
				live = append(live, row{ledger: e.ledger, interval: e.interval, slots: slots})
				end = max(end, slots[len(slots)-1].end())
			}
			return err
		})
	}
	// An index that the disk cannot read is no better than a damaged one.
	err := c.store.withIndexRebuiltOn(s, listLive, func(err error) bool { return err != nil })
	if err == nil {
		err = c.pace(ctx, s.indexSize.Load())
	}
	if err != nil || len(live) == 0 {
		return err
	}
	var intact []uint32
	err = c.store.withScanner(s.segmentID, func(scan *scanner) error {
		scan.file = pacedReader{scan.file, func(bytes int64) error { return c.pace(ctx, bytes) }}
		// What follows the last live entry is dead, unused, or being written.
		_, err := scan.replay(end, true, func(_ record, at slot) {
			if at.size > 0 {
				intact = append(intact, at.offset)
			}
		})
		return err
	})
	for _, r := range live {
		var suspect entrySet
		for i, at := range r.slots {
			if _, ok := slices.BinarySearch(intact, at.offset); !ok {
				suspect = suspect.with(only(r.first + int64(i)))
			}
		}
		for _, entries := range suspect {
			c.reread(ctx, r.ledger, entries) //mutant:scrub
		}
	}
	return err
}

// checkUnindexed finds the entries that have lost both their records and their place in an index.
func (c scrubber) checkUnindexed(ctx context.Context) {
	unindexed, err := c.store.findUnindexed(func(bytes int64) error { return c.pace(ctx, bytes) })
	if err != nil && ctx.Err() == nil {
		c.logger.Warn("cannot check the indexes", "error", err)
	}
	for id, set := range unindexed {
		for _, entries := range set {
			c.reread(ctx, id, entries)
		}
	}
}

// reread reads entries only so that the reader records any damage to them.
func (c scrubber) reread(ctx context.Context, ledger int64, entries interval) {
	if ctx.Err() != nil {
		return
	}
	for chunk, err := range c.reader.readAll(ledger, entries, probeBytes) {
		if err != nil || c.pace(ctx, diskCost(chunk.entries...)) != nil {
			return
		}
	}
}

func (c scrubber) pace(ctx context.Context, bytes int64) error {
	c.Counts.ScrubbedBytes.Add(bytes)
	return c.throttle.Wait(ctx, bytes)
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
