package journal

import (
	"context"
	"fmt"
)

// Adopt begins a copy: it fences a ledger and raises its stamp, so that no older
// tombstone deletes what is here. It returns once that, and every earlier record
// of the ledger, is synced.
func (j *Journal) Adopt(ctx context.Context, ledger, stamp int64) error {
	j.mu.Lock()
	g := j.shut(ledger)
	commit, stamped := g.last, g.stamp >= stamp
	j.mu.Unlock()
	if stamped {
		return commit.Wait(ctx)
	}
	return j.Store(ctx, ledger, stamp, 0, nil)
}

// Lacks returns the first entries, below length, that are not held or are known
// to be damaged: those from first up to limit. They are none if first == limit.
func (j *Journal) Lacks(ledger, length int64) (first, limit int64) {
	j.mu.Lock()
	defer j.mu.Unlock()
	l := j.table.ledgers[ledger]
	if l == nil {
		return 0, length
	}
	first, limit = l.readable()
	if limit < 0 {
		limit = length
	}
	return min(first, length), min(limit, length)
}

// Store fences a ledger and writes copied entries, from first on, in place of
// any that it has. It returns once they are synced.
func (j *Journal) Store(ctx context.Context, ledger, stamp, first int64, entries [][]byte) error {
	for _, data := range entries {
		if err := checkSize(data); err != nil {
			return err
		}
	}
	var commit *Commit
	err := j.admit(ctx, func() error {
		g := j.shut(ledger)
		// Nothing would ever delete a copy that arrived after its own tombstone.
		if stamp < max(g.dropping, j.table.graves[ledger]) {
			return fmt.Errorf("ledger %d has been dropped since this copy was ordered: %w", ledger, ErrBelowFloor)
		}
		if first > g.next {
			return fmt.Errorf("entry %d of ledger %d: %w, which is %d", first, ledger, ErrOutOfOrder, g.next)
		}
		if len(entries) == 0 {
			commit = j.enqueue(record{kind: kindStamp, ledger: ledger, stamp: stamp}, nil)
		}
		for i, data := range entries {
			commit = j.enqueue(record{kindEntry, ledger, first + int64(i), stamp}, data)
		}
		g.next, g.stamp, g.last = max(g.next, first+int64(len(entries))), max(g.stamp, stamp), commit
		return nil
	})
	if err != nil {
		return err
	}
	return commit.Wait(ctx)
}

// A Tombstone deletes a ledger's copy, if that has an older stamp.
type Tombstone struct {
	Ledger, Stamp int64
}

// Bury carries out tombstones, and returns once that is synced. The floor takes
// over from the fence of each ledger that it drops.
func (j *Journal) Bury(ctx context.Context, tombstones []Tombstone) error {
	var commit *Commit
	err := j.admit(ctx, func() error {
		for _, t := range tombstones {
			// No copy is older than its ledger.
			if t.Stamp <= t.Ledger {
				continue
			}
			if g := j.shut(t.Ledger); g.stamp < t.Stamp {
				commit = j.enqueue(record{kind: kindDrop, ledger: t.Ledger, stamp: t.Stamp}, nil)
				*g = gate{fenced: true, dropping: max(g.dropping, t.Stamp), last: commit}
				j.floor = max(j.floor, t.Ledger)
			}
		}
		return nil
	})
	if err != nil {
		return err
	}
	return commit.Wait(ctx)
}

// settleDrop forgets the gate of a ledger whose drop is synced, unless a copy has
// been admitted since. The caller holds the lock.
func (j *Journal) settleDrop(drop record) {
	g := j.gates[drop.ledger]
	if g == nil || g.dropping > drop.stamp {
		return
	}
	if g.dropping = 0; g.stamp == 0 {
		delete(j.gates, drop.ledger)
	}
}
