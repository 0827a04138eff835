package journal

import (
	"context"
	"time"

	"github.com/quire-mq/quire/internal/backoff"
)

// maxRest bounds the pause after a survey.
const maxRest = 10 * time.Second

// reclaim frees the segments that have no live entry, and compacts those that have
// few. It leaves those that the checkpoint does not cover, since recovery needs
// their other records. So the checkpoint is where tombstones, losses and stamps
// outlive the segments that they were written to.
func (j *Journal) reclaim(ctx context.Context) {
	compactor := newCompactor(j)
	tick := time.NewTicker(spaceInterval)
	defer tick.Stop()
	for j.ReadOnly() == nil {
		began := time.Now()
		live, dead := j.survey(ctx)
		// However often ledgers are dropped, surveys take little of the time.
		rest := min(4*time.Since(began), maxRest)
		if !j.tolerate(j.free(dead)) {
			return
		}
		compactor.compact(ctx, live)
		if rest > 0 && !backoff.Sleep(ctx, rest) {
			return
		}
		select {
		case <-j.sweep:
		case <-tick.C:
		case <-ctx.Done():
			return
		}
	}
}

// survey measures the segments that have lost entries since it last did. A dead
// one stays dead, since whatever is written later lies in later segments.
func (j *Journal) survey(ctx context.Context) (live []*segment, dead map[*segment]bool) {
	j.mu.Lock()
	covered := j.between(1, j.covered)
	j.mu.Unlock()
	dead = make(map[*segment]bool)
	for _, s := range covered {
		if ctx.Err() != nil {
			break
		}
		if time.Now().Before(s.retry) {
			continue
		}
		if err := j.measure(s); err != nil {
			j.postpone(s, err)
		} else if s.live == 0 {
			dead[s] = true
		} else {
			live = append(live, s)
		}
	}
	return live, dead
}

// postpone leaves a segment that cannot be read alone for a while.
func (j *Journal) postpone(s *segment, err error) {
	s.retry = time.Now().Add(time.Minute)
	j.Logger.Warn("cannot reclaim a segment for now", "segment", s.Number, "error", err)
}

func (j *Journal) measure(s *segment) error {
	if s.measured.Swap(true) {
		return nil
	}
	err := j.withIndex(s, func(x index) error {
		s.live = 0
		return j.walkLive(s, x, func(r row, p piece) error {
			size, err := sizeOfEntries(x, r, p.interval)
			s.live += size + rowSize + (p.limit-p.first)*slotSize
			return err
		})
	})
	if err != nil {
		s.measured.Store(false)
	}
	return err
}

// A piece is consecutive entries of a copy, whose newest records are in one segment.
type piece struct {
	ledger int64
	// copy tells this copy from any that follows a tombstone.
	copy *ledger
	interval
	segment *segment
}

// walkLive visits the pieces in a segment, each with the row that it is part of.
func (j *Journal) walkLive(s *segment, x index, visit func(row, piece) error) error {
	return x.walk(func(r row) error {
		j.mu.Lock()
		l := j.table.ledgers[r.ledger]
		var parts []interval
		for _, span := range l.overlapping(r.interval) {
			if part := span.claims(s.Number, r.interval); !part.empty() {
				parts = append(parts, part)
			}
		}
		j.mu.Unlock()
		for _, part := range parts {
			if err := visit(r, piece{r.ledger, l, part, s}); err != nil {
				return err
			}
		}
		return nil
	})
}

// vacate has the segments that hold some entries measured again. The caller holds
// the lock, and is about to take the entries out of their spans.
func (j *Journal) vacate(l *ledger, entries interval) {
	for _, span := range l.overlapping(entries) {
		for _, s := range j.between(span.from, span.to) {
			s.measured.Store(false)
		}
		signal(j.sweep)
	}
}

func (j *Journal) free(dead map[*segment]bool) error {
	if len(dead) == 0 {
		return nil
	}
	defer signal(j.freed)
	j.mu.Lock()
	j.unlist(func(s *segment) bool { return dead[s] })
	j.mu.Unlock()
	// If not even the manifest fits, the files go all the same. A start that misses
	// them finds that the table places nothing there.
	if !j.tolerate(j.saveManifest()) || j.ReadOnly() != nil {
		return j.ReadOnly()
	}
	for s := range dead {
		// A search that is under way finds nothing here, and mends nothing.
		s.mending.Lock()
		s.setMemory(make(memoryIndex))
		s.mending.Unlock()
		if err := j.remove(j.pathOf(s.Number, indexSuffix)); err != nil {
			return err
		}
		if err := j.reserve.keep(j.pathOf(s.Number, segmentSuffix)); err != nil {
			return err
		}
		j.Counts.Freed.Add(1)
	}
	return nil
}
