package journal

import (
	"maps"
	"slices"
)

// Ledgers returns the ids of the ledgers that the journal has a copy of, in order.
func (j *Journal) Ledgers() []int64 {
	j.mu.Lock()
	ids := slices.AppendSeq(make([]int64, 0, len(j.table.ledgers)), maps.Keys(j.table.ledgers))
	j.mu.Unlock()
	slices.Sort(ids)
	return ids
}

// A Holding is what the journal knows of one ledger. It is zero for one that it has never had.
type Holding struct {
	// Length counts the entries that were stored, damaged ones too, and Stamp is the copy's.
	Length, Stamp int64
	// Dropped is the stamp of the ledger's last tombstone, if that is remembered.
	Dropped int64
}

// Holding does not wait for the disk.
func (j *Journal) Holding(ledger int64) Holding {
	j.mu.Lock()
	defer j.mu.Unlock()
	h := Holding{Dropped: j.table.graves[ledger]}
	if l := j.table.ledgers[ledger]; l != nil {
		h.Length, h.Stamp = l.length, l.stamp
	}
	return h
}

// Report has a ledger named as damaged until it is repaired or deleted.
func (j *Journal) Report(ledger int64) {
	j.mu.Lock()
	defer j.mu.Unlock()
	if l := j.table.ledgers[ledger]; l != nil {
		l.unchecked = true
		j.suspects.add(ledger)
	}
}

// DoubtEarlierRuns is for a disk that is found to lack what it once stored. The journal
// is unsure of every run before this one from then on, even if it fails to save that.
func (j *Journal) DoubtEarlierRuns() error {
	j.mu.Lock()
	j.history.Doubted = j.history.Run - 1
	j.distrustAll()
	j.mu.Unlock()
	return j.saveManifest()
}
