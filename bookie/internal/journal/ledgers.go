package journal

// This file has what is done to a ledger as a whole: fencing, copying, deleting and listing.

import (
	"context"
	"fmt"
	"maps"
	"slices"
)

// Fence makes the journal refuse every later append to a ledger, and returns a completion that succeeds once the
// earlier appends are synced. It writes nothing and never waits.
func (j *Journal) Fence(ledger int64) *Completion {
	j.mu.Lock()
	defer j.mu.Unlock()
	// A deleted ledger is refused already. A new write state for it would leak, since only a tombstone removes one.
	if j.admission.ledgers[ledger] == nil && j.table.deleted(ledger) {
		return nil
	}
	return j.queue.syncLedger(j.admission.fence(ledger)) //mutant:sync-at-fence
}

// Fenced returns those of the ledgers that were fenced in this run, were deleted lately, or are of an earlier era.
func (j *Journal) Fenced(ledgers []int64) []int64 {
	j.mu.Lock()
	defer j.mu.Unlock()
	fenced := []int64{}
	for _, ledger := range ledgers {
		ws := j.admission.ledgers[ledger]
		if ws != nil && ws.fenced || j.table.deleted(ledger) || j.history.fromEarlierEra(ledger) {
			fenced = append(fenced, ledger)
		}
	}
	return fenced
}

// Length returns how many of a ledger's entries are held, up to the first that is known to be damaged. sure is true if
// the journal is certain that the given run synced no entry beyond that length.
func (j *Journal) Length(ledger, run int64) (length int64, sure bool) {
	j.mu.Lock()
	defer j.mu.Unlock()
	sure = j.history.UnsureThrough < run && run <= j.history.Run && !j.table.deleted(ledger)
	l := j.table.ledgers[ledger]
	if l == nil {
		return 0, sure
	}
	length = l.firstMissing(0).first
	return length, sure && length == l.length
}

// Missing returns the first stretch of a ledger's entries, between from and to, that are not held or are known to be
// damaged. If there are none, first and limit both equal to.
func (j *Journal) Missing(ledger, from, to int64) (first, limit int64) {
	j.mu.Lock()
	defer j.mu.Unlock()
	missing := j.table.ledgers[ledger].firstMissing(from)
	return min(missing.first, to), min(missing.limit, to)
}

// A Copy stores the entries of one ledger that are fetched from other bookies. Each of its methods fences the ledger,
// and returns once what it has written is synced.
type Copy struct {
	journal       *Journal
	ledger, stamp int64
	repair        bool
}

// NewCopy returns a Copy with the stamp that the metastore gave it. If repair is true, the copy is refused while space
// is short. Otherwise it is for a ledger's recovery, and may use the space that appends leave free.
func (j *Journal) NewCopy(ledger, stamp int64, repair bool) Copy {
	return Copy{j, ledger, stamp, repair}
}

// Begin raises the ledger's stamp, so that no older tombstone deletes what is here, and syncs its earlier records.
func (c Copy) Begin(ctx context.Context) error {
	j := c.journal
	j.mu.Lock()
	ws := j.admission.fence(c.ledger)
	completion := j.queue.syncLedger(ws)
	stamped := ws.stamp >= c.stamp
	shortage := j.space.shortage
	j.mu.Unlock()
	switch {
	case c.repair && shortage != nil:
		return shortage
	case stamped:
		return completion.Wait(ctx)
	}
	return c.write(ctx, 0, func(ws *writeState) error {
		ws.last = j.queue.add(record{kind: kindStamp, ledger: c.ledger, stamp: c.stamp}, nil)
		ws.stamp = max(ws.stamp, c.stamp)
		return nil
	})
}

// Store writes entries numbered from first, replacing any that the ledger already has.
func (c Copy) Store(ctx context.Context, first int64, entries [][]byte) error {
	for _, data := range entries {
		if err := checkSize(data); err != nil {
			return err
		}
	}
	return c.write(ctx, first, func(ws *writeState) error {
		if err := c.journal.space.checkRoom(diskCost(entries...), !c.repair); err != nil {
			return err
		}
		for i, data := range entries {
			entry := first + int64(i)
			ws.last = c.journal.queue.add(record{kindEntry, c.ledger, entry, c.stamp}, data)
			ws.next = max(ws.next, entry+1)
			ws.stamp = max(ws.stamp, c.stamp)
		}
		return nil
	})
}

// Skip moves the copy past the entries from first up to limit, which no bookie has. They read as damaged, but are not
// reported. Any of them that this journal does hold stay readable.
func (c Copy) Skip(ctx context.Context, first, limit int64) error {
	return c.write(ctx, first, func(ws *writeState) error {
		c.ignoreDamage(ws, interval{first, limit})
		if ws.next < limit {
			ws.last = c.journal.queue.add(intervalRecord(kindLoss, c.ledger, interval{ws.next, limit}), nil)
			ws.next = limit
		}
		return nil
	})
}

// FinishRepair ends a repair that has read or replaced every entry below length. Later entries were never
// acknowledged, so damage to them is no longer reported.
func (c Copy) FinishRepair(ctx context.Context, length int64) error {
	return c.write(ctx, 0, func(ws *writeState) error {
		if l := c.journal.table.ledgers[c.ledger]; l != nil {
			l.unverified = false
		}
		if ws.next > length {
			c.ignoreDamage(ws, interval{length, ws.next})
		}
		return nil
	})
}

func (c Copy) ignoreDamage(ws *writeState, entries interval) {
	if l := c.journal.table.ledgers[c.ledger]; l == nil || !l.ignored.covers(entries) {
		ws.last = c.journal.queue.add(intervalRecord(kindIgnore, c.ledger, entries), nil)
	}
}

// write fences the ledger, checks that the copy may continue at entry first, and commits the records that add queues.
// It calls add with the journal's lock held.
func (c Copy) write(ctx context.Context, first int64, add func(*writeState) error) error {
	j := c.journal
	return j.queue.commit(ctx, func() (*Completion, error) {
		ws := j.admission.fence(c.ledger)
		// Nothing would ever delete a copy that arrived after its own tombstone.
		if c.stamp < max(ws.deleting, j.table.tombstones[c.ledger]) {
			return nil, fmt.Errorf("ledger %d has been deleted since this copy was ordered: %w", c.ledger, ErrBelowFloor)
		}
		if first > ws.next {
			return nil, fmt.Errorf("entry %d of ledger %d: %w, which is %d", first, c.ledger, ErrOutOfOrder, ws.next)
		}
		j.history.observeEra(c.stamp)
		err := add(ws)
		return ws.last, err
	})
}

// A Tombstone deletes the journal's copy of a ledger, if that copy has an older stamp.
type Tombstone struct {
	Ledger, Stamp int64
}

// Delete applies tombstones, and returns once they are synced.
func (j *Journal) Delete(ctx context.Context, tombstones []Tombstone) error {
	return j.queue.commit(ctx, func() (completion *Completion, _ error) {
		for _, t := range tombstones {
			// Ids and stamps come from one sequence, so no copy has a stamp below its ledger's id.
			if t.Stamp <= t.Ledger {
				continue
			}
			if ws := j.admission.fence(t.Ledger); ws.stamp < t.Stamp { //mutant:tombstone-stamp
				completion = j.queue.add(record{kind: kindTombstone, ledger: t.Ledger, stamp: t.Stamp}, nil)
				*ws = writeState{fenced: true, deleting: max(ws.deleting, t.Stamp), last: completion}
				j.admission.floor = max(j.admission.floor, t.Ledger)
			}
		}
		return completion, nil
	})
}

// Ledgers returns the ids of the ledgers that the journal has a copy of, in order.
func (j *Journal) Ledgers() []int64 {
	j.mu.Lock()
	ids := slices.AppendSeq(make([]int64, 0, len(j.table.ledgers)), maps.Keys(j.table.ledgers))
	j.mu.Unlock()
	slices.Sort(ids)
	return ids
}

// LedgerInfo is what the journal knows of one ledger. It is zero for a ledger that the journal has never had.
type LedgerInfo struct {
	// Length counts the entries that were stored, including damaged ones. Stamp is the copy's.
	Length, Stamp int64
	// Tombstone is the stamp of the ledger's last tombstone, if that is still remembered.
	Tombstone int64
}

// LedgerInfo does no I/O.
func (j *Journal) LedgerInfo(ledger int64) LedgerInfo {
	j.mu.Lock()
	defer j.mu.Unlock()
	info := LedgerInfo{Tombstone: j.table.tombstones[ledger]}
	if l := j.table.ledgers[ledger]; l != nil {
		info.Length, info.Stamp = l.length, l.stamp
	}
	return info
}
