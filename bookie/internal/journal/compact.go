package journal

// This file gets disk space back. The reclaimer frees the segments that have no live entry, and has the compactor
// move the live entries out of those that have few. It also runs the eraser.

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/quire-mq/quire/bookie/internal/throttle"
	"github.com/quire-mq/quire/internal/backoff"
	"github.com/quire-mq/quire/internal/wake"
)

const (
	// maxReclaimPause bounds the reclaimer's pause between rounds.
	maxReclaimPause = 10 * time.Second
	// compactionRate is in bytes a second.
	compactionRate = 64 << 20
	// maxCompactedSegments is how many segments are compacted together.
	maxCompactedSegments = 16
	// maxMoveBytes bounds what compaction adds to one group, and so to an append's wait.
	maxMoveBytes = 1 << 20
)

// The reclaimer works only on segments that the checkpoint covers, since recovery needs every record of the others. So
// it is in the checkpoint that tombstones, losses and stamps outlive the segments that they were written to.
type reclaimer struct {
	*state
	space *space
	store *segmentStore
	files *stateFiles
	// freed tells the preparer that there is more room.
	freed wake.Signal
}

func (r *reclaimer) run(ctx context.Context, compactor *compactor, eraser *eraser) {
	tick := time.NewTicker(spaceInterval)
	defer tick.Stop()
	for r.ReadOnlyErr() == nil {
		began := time.Now()
		segments := r.listCheckpointed()
		live, dead := r.classify(ctx, segments)
		// The pause keeps measuring to a small share of the time, however often ledgers are deleted.
		pause := min(4*time.Since(began), maxReclaimPause)
		// Tails go before their files are reused, or old contents could pass from one segment to the next for ever.
		if !r.space.checkRetryableWrite(r.truncateTails(segments)) || !r.space.checkRetryableWrite(r.free(dead)) ||
			!r.space.checkRetryableWrite(eraser.step(ctx, live)) {
			return
		}
		compactor.compact(ctx, live)
		if pause > 0 && !backoff.Sleep(ctx, pause) {
			return
		}
		select {
		case <-r.wakeReclaimer:
		case <-tick.C:
		case <-ctx.Done():
			return
		}
	}
}

// noteGarbage tells the reclaimer to measure again the segments that hold some entries. The caller holds the journal's
// lock, and is about to remove the entries from their spans.
func (st *state) noteGarbage(l *storedLedger, entries interval) {
	for _, span := range l.overlapping(entries) {
		for _, s := range st.segments.between(span.firstSegment, span.lastSegment) {
			s.measured.Store(false)
			s.hasGarbage = true
		}
		st.wakeReclaimer.Notify()
	}
}

func (r *reclaimer) listCheckpointed() segmentList {
	r.mu.Lock()
	defer r.mu.Unlock()
	return r.segments.between(1, r.checkpointed)
}

func (r *reclaimer) truncateTails(segments segmentList) error {
	for _, s := range segments {
		if err := r.store.truncateTail(s); err != nil {
			return err
		}
	}
	return nil
}

// classify sorts the checkpointed segments by whether they have live entries. A dead segment stays dead, since whatever
// is written later goes to later segments.
func (r *reclaimer) classify(ctx context.Context, segments segmentList) (live []*segment, dead map[*segment]bool) {
	dead = make(map[*segment]bool)
	for _, s := range segments {
		if ctx.Err() != nil {
			break
		}
		if time.Now().Before(s.retryAt) {
			continue
		}
		if err := r.measure(s); err != nil {
			r.postponeReclaim(s, err)
		} else if s.liveBytes == 0 {
			dead[s] = true
		} else {
			live = append(live, s)
		}
	}
	return live, dead
}

// measure brings a segment's liveEntries and liveBytes up to date.
func (r *reclaimer) measure(s *segment) error {
	if s.measured.Swap(true) {
		return nil
	}
	err := r.store.withIndex(s, func(x index) error {
		s.liveEntries, s.liveBytes = 0, 0
		return r.store.walkLive(s, x, func(row row, e extent) error {
			size, err := sizeOfEntries(x, row, e.interval)
			s.liveEntries += e.limit - e.first
			s.liveBytes += size + rowSize + (e.limit-e.first)*slotSize
			return err
		})
	})
	if err != nil {
		s.measured.Store(false)
	}
	return err
}

// postponeReclaim makes the reclaimer skip, for a while, a segment that cannot be read or erased.
func (st *state) postponeReclaim(s *segment, err error) {
	s.retryAt = time.Now().Add(time.Minute)
	st.logger.Warn("cannot reclaim a segment for now", "segment", s.Number, "error", err)
}

// free takes dead segments out of the manifest, and then gives their files to the reserve.
func (r *reclaimer) free(dead map[*segment]bool) error {
	if len(dead) == 0 {
		return nil
	}
	defer r.freed.Notify()
	r.unlistSegments(func(s *segment) bool { return dead[s] })
	// If not even the manifest fits, the files go all the same. A start that misses them finds that the table places
	// nothing there.
	if !r.space.checkRetryableWrite(r.files.saveManifest()) || r.ReadOnlyErr() != nil {
		return r.ReadOnlyErr()
	}
	for s := range dead {
		// A read that is under way gets an empty index, and so does not try to rebuild it.
		s.rebuildMu.Lock()
		s.setMemoryIndex(make(memoryIndex))
		s.rebuildMu.Unlock()
		if err := r.dir.remove(r.dir.pathOf(s.Number, indexSuffix)); err != nil {
			return err
		}
		if err := r.space.reserve.recycle(r.dir.pathOf(s.Number, segmentSuffix)); err != nil {
			return err
		}
		r.Counts.FreedSegments.Add(1)
	}
	return nil
}

// A compactor appends the live entries of sparse segments again, in order of ledger, which leaves those segments dead.
// The entries go through the write queue like any others. A new record supersedes the old only once it is synced, so a
// crash at any point leaves one or the other. The compactor belongs to the reclaimer's goroutine.
type compactor struct {
	*state
	space     *space
	store     *segmentStore
	reader    *reader
	admission *admission
	queue     *writeQueue
	throttle  throttle.Throttle
	// moves have been read and not yet written, and take movesSize bytes on disk.
	moves     []move
	movesSize int64
}

// A move is entries that have been read from an extent.
type move struct {
	from extent
	chunk
}

func newCompactor(j *Journal) *compactor {
	return &compactor{
		state: j.state, space: j.space, store: j.store, reader: j.reader, admission: j.admission, queue: j.queue,
		throttle: throttle.New(compactionRate),
	}
}

// compact empties some of the segments, if that is worth while.
func (c *compactor) compact(ctx context.Context, segments []*segment) {
	var extents []extent
	for _, s := range c.choose(segments) {
		before := len(extents)
		err := c.store.withIndex(s, func(x index) error {
			extents = extents[:before]
			return c.store.walkLive(s, x, func(_ row, e extent) error {
				extents = append(extents, e)
				return nil
			})
		})
		if err != nil {
			c.postponeReclaim(s, err)
		}
	}
	slices.SortFunc(extents, func(a, b extent) int {
		return cmp.Or(cmp.Compare(a.ledger, b.ledger), cmp.Compare(a.first, b.first))
	})
	// The writer reports a write that fails, and the next round chooses again what is left.
	for _, e := range extents {
		if c.moveExtent(ctx, e) != nil {
			return
		}
	}
	_ = c.flush(ctx)
}

// choose takes the oldest segments first, so that the entries of a ledger move in order and come to form one span.
func (c *compactor) choose(segments []*segment) (chosen []*segment) {
	c.mu.Lock()
	defer c.mu.Unlock()
	// With under 40% of garbage, a segment is within twice its live data, even counting headers. When space is short,
	// smaller gains are worth having.
	minPercent, minGarbage := int64(40), c.segmentSize/2
	if c.space.shortage != nil {
		minPercent, minGarbage = 25, c.segmentSize/8
	}
	// Nothing is freed until all the chosen segments are compacted, so their live entries must fit beside them.
	room := c.space.room - c.space.compactionFloor()
	var garbage, live int64
	for _, s := range segments {
		size := s.End + s.indexSize.Load()
		if 100*(size-s.liveBytes) < minPercent*size || s.liveBytes > room {
			continue
		}
		garbage += size - s.liveBytes
		if len(chosen) == 0 || len(chosen) < maxCompactedSegments && live+s.liveBytes <= min(room/2, c.segmentSize) {
			chosen = append(chosen, s)
			live += s.liveBytes
		}
	}
	if garbage < minGarbage {
		return nil
	}
	return chosen
}

// moveExtent reads an extent into moves, and flushes those whenever there are enough.
func (c *compactor) moveExtent(ctx context.Context, e extent) error {
	limit := min(maxMoveBytes, c.segmentSize/8)
	for chunk, err := range c.reader.readAll(e.ledger, e.interval, int(limit)) {
		if err != nil {
			c.postponeReclaim(e.segment, err)
			break
		}
		c.moves = append(c.moves, move{e, chunk})
		c.movesSize += diskCost(chunk.entries...)
		if c.movesSize < limit {
			continue
		}
		if err := c.flush(ctx); err != nil {
			return err
		}
	}
	return ctx.Err()
}

// flush commits the moves, and then waits so as to keep to the compaction rate.
func (c *compactor) flush(ctx context.Context) error {
	moves, size := c.moves, c.movesSize
	c.moves, c.movesSize = nil, 0
	if len(moves) == 0 {
		return nil
	}
	err := c.queue.commit(ctx, func() (completion *Completion, _ error) {
		pending := c.queue.pending
		for _, m := range moves {
			// Records that followed a tombstone would bring the ledger back.
			if !c.admission.isCurrent(m.from.ledger, m.from.stored) {
				continue
			}
			for i, data := range m.entries {
				pending.moves = append(pending.moves, movedRecord{len(pending.bytes), m.from.segment})
				completion = c.queue.add(record{kindEntry, m.from.ledger, m.first + int64(i), m.from.stored.stamp}, data)
			}
		}
		return completion, nil
	})
	if errors.Is(err, errNoSpace) {
		// An entry may be too large for the room, and must not hold up other segments.
		for _, m := range moves {
			m.from.segment.retryAt = time.Now().Add(2 * spaceInterval)
		}
	}
	if err != nil {
		return err
	}
	c.Counts.CompactedBytes.Add(size)
	return c.throttle.Wait(ctx, size)
}
