// Package quorum holds the arithmetic of replication, free of I/O: when a
// writer may acknowledge an entry, and where recovery may end a ledger.
//
// Both rest on one fact. An acknowledged entry is on A of the write set's N
// bookies, so any N-A+1 of them include one that has it. Once that many are
// fenced, the rest are too few to acknowledge anything more.
package quorum

import "slices"

// A Tally follows what a write set has confirmed to its writer. Lengths count
// entries: a bookie holds a prefix, so one number says all that it has.
type Tally struct {
	quorum  int
	members []member
	acked   int64
	stopped bool
}

type member struct {
	confirmed int64
	dropped   bool
}

// NewTally returns the tally of an empty ledger.
func NewTally(members, quorum int) *Tally {
	return &Tally{quorum: quorum, members: make([]member, members)}
}

// Confirm records that a member holds a prefix of the given length.
func (t *Tally) Confirm(i int, length int64) {
	if length <= t.members[i].confirmed {
		return
	}
	t.members[i].confirmed = length
	if t.stopped {
		return
	}
	// The quorum's length is some member's, so try each.
	for _, m := range t.members {
		if m.confirmed > t.acked && t.count(m.confirmed) >= t.quorum {
			t.acked = m.confirmed
		}
	}
}

func (t *Tally) count(length int64) (holders int) {
	for i := range t.members {
		if t.Holds(i, length) {
			holders++
		}
	}
	return holders
}

// Drop records that a member will be sent nothing more. What it has confirmed
// still counts.
func (t *Tally) Drop(i int) { t.members[i].dropped = true }

// Dropped reports whether a member has been dropped.
func (t *Tally) Dropped(i int) bool { return t.members[i].dropped }

// Stop fixes the acknowledged length for good, so that the ledger can be closed at it.
func (t *Tally) Stop() {
	t.stopped = true //mutant:stop
}

// Acked returns the length that a quorum has confirmed.
func (t *Tally) Acked() int64 { return t.acked }

// Longest returns the length that at least one member has confirmed.
func (t *Tally) Longest() (length int64) {
	for _, m := range t.members {
		length = max(length, m.confirmed)
	}
	return length
}

// Holds reports whether a member has confirmed a length.
func (t *Tally) Holds(i int, length int64) bool { return t.members[i].confirmed >= length }

// Settled reports whether every member has confirmed a length or been dropped.
func (t *Tally) Settled(length int64) bool {
	return !slices.ContainsFunc(t.members, func(m member) bool { return !m.dropped && m.confirmed < length })
}

// Remaining returns how many members have not been dropped.
func (t *Tally) Remaining() (members int) {
	for _, m := range t.members {
		if !m.dropped {
			members++
		}
	}
	return members
}
