package journal

import (
	"context"
	"fmt"
)

// A Copy is an order to hold a ledger.
type Copy struct {
	Ledger, Stamp int64
	// Repair says that it can wait. Otherwise it is for a ledger's recovery, and may
	// use the space that is held back.
	Repair bool
}

// Adopt begins a copy: it fences a ledger and raises its stamp, so that no older
// tombstone deletes what is here. It returns once that, and every earlier record
// of the ledger, is synced.
func (j *Journal) Adopt(ctx context.Context, c Copy) error {
	j.mu.Lock()
	g := j.shut(c.Ledger)
	commit, stamped, shortage := j.flush(g), g.stamp >= c.Stamp, j.space.shortage
	j.mu.Unlock()
	switch {
	case c.Repair && shortage != nil:
		return shortage
	case stamped:
		return commit.Wait(ctx)
	}
	return j.extend(ctx, c, 0, func(g *gate) error {
		g.last = j.enqueue(record{kind: kindStamp, ledger: c.Ledger, stamp: c.Stamp}, nil)
		g.stamp = max(g.stamp, c.Stamp)
		return nil
	})
}

// Lacks returns the first of the entries from `from` up to `to` that are not held
// or are known to be damaged: those from first up to limit. If there are none, both
// are `to`.
func (j *Journal) Lacks(ledger, from, to int64) (first, limit int64) {
	j.mu.Lock()
	defer j.mu.Unlock()
	gap := j.table.ledgers[ledger].lacks(from)
	return min(gap.first, to), min(gap.limit, to)
}

// Store writes copied entries, from first on, in place of any that the ledger has.
// It returns once they are synced.
func (j *Journal) Store(ctx context.Context, c Copy, first int64, entries [][]byte) error {
	for _, data := range entries {
		if err := checkSize(data); err != nil {
			return err
		}
	}
	return j.extend(ctx, c, first, func(g *gate) error {
		if err := j.afford(costOf(entries), !c.Repair); err != nil {
			return err
		}
		for i, data := range entries {
			g.last = j.enqueue(record{kindEntry, c.Ledger, first + int64(i), c.Stamp}, data)
			g.next, g.stamp = max(g.next, first+int64(i)+1), max(g.stamp, c.Stamp)
		}
		return nil
	})
}

// Skip takes a copy past entries that nobody has, from first up to limit. Reads
// find them damaged, but that is not reported. Any that are here after all stay.
func (j *Journal) Skip(ctx context.Context, c Copy, first, limit int64) error {
	return j.extend(ctx, c, first, func(g *gate) error {
		j.excuse(c.Ledger, g, interval{first, limit})
		if g.next < limit {
			g.last, g.next = j.enqueue(lossRecord(c.Ledger, interval{g.next, limit}), nil), limit
		}
		return nil
	})
}

// Settle ends a repair that has read or replaced every entry below length. Any
// later ones were never acknowledged, so damage to them is no longer reported.
func (j *Journal) Settle(ctx context.Context, c Copy, length int64) error {
	return j.extend(ctx, c, 0, func(g *gate) error {
		if l := j.table.ledgers[c.Ledger]; l != nil {
			l.unchecked = false
		}
		if g.next > length {
			j.excuse(c.Ledger, g, interval{length, g.next})
		}
		return nil
	})
}

func (j *Journal) excuse(ledger int64, g *gate, entries interval) {
	if l := j.table.ledgers[ledger]; l == nil || !l.excused.covers(entries) {
		g.last = j.enqueue(excuseRecord(ledger, entries), nil)
	}
}

// extend fences a ledger, has add admit a copy's records from an entry on, and
// waits for them.
func (j *Journal) extend(ctx context.Context, c Copy, first int64, add func(*gate) error) error {
	var commit *Commit
	err := j.admit(ctx, func() error {
		g := j.shut(c.Ledger)
		// Nothing would ever delete a copy that arrived after its own tombstone.
		if c.Stamp < max(g.dropping, j.table.graves[c.Ledger]) {
			return fmt.Errorf("ledger %d has been dropped since this copy was ordered: %w", c.Ledger, ErrBelowFloor)
		}
		if first > g.next {
			return fmt.Errorf("entry %d of ledger %d: %w, which is %d", first, c.Ledger, ErrOutOfOrder, g.next)
		}
		j.witness(c.Stamp)
		err := add(g)
		commit = g.last
		return err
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
			if g := j.shut(t.Ledger); g.stamp < t.Stamp { //mutant:tombstone-stamp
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
