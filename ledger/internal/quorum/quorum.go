// Package quorum holds the arithmetic of replication, free of I/O: when a
// writer may acknowledge an entry, and where recovery may end a ledger.
//
// Both rest on one fact. An acknowledged entry is on a quorum, A, of the write set's N bookies, so any N-A+1 of them
// include one that has it. Once that many are fenced, the rest are too few to acknowledge anything more.
package quorum

import "slices"

// A Tally follows what a write set has confirmed to its writer. Lengths count entries. A bookie holds a prefix of the
// ledger, so its length says which entries it has.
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
	// The acknowledged length always equals some member's length, so those are the only candidates.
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

// Drop records that a member will be sent nothing more. What it has confirmed still counts.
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

// AllRemainingHold reports whether every member has either confirmed a length or been dropped.
func (t *Tally) AllRemainingHold(length int64) bool {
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

// An Answer is what recovery has learned of one member of the write set.
type Answer struct {
	Kind Kind
	// Length is the member's readable prefix, if it was fenced.
	Length int64
}

// Kind says how far an answer can be relied on.
type Kind int

const (
	// Silent is a member that has not answered. A timeout or an error is no answer.
	Silent Kind = iota
	// Sure is a fenced member that never confirmed anything past its length.
	Sure
	// Unsure is a fenced member that may have lost entries it confirmed.
	Unsure
	// Forgotten is a member whose disk an operator has declared lost.
	Forgotten
	// Crashed is a fenced member that knows of no loss, but has stopped uncleanly since the
	// ledger was opened. Its disk may be an older one, or its last write may be damaged.
	Crashed
	// Failed is a member without an answer whose disk is known to be bad, or has been replaced.
	Failed
	// Overdue is a member without an answer that has been down for as long as recovery waits.
	Overdue

	kinds
)

// Fenced reports whether the member answered the fence.
func (a Answer) Fenced() bool { return a.Kind == Sure || a.Kind == Unsure || a.Kind == Crashed }

// A Verdict says where a ledger ends.
type Verdict struct {
	Length int64
	// Doubtful means that there may have been acknowledged entries past Length.
	Doubtful bool
}

// Decide ends a ledger at the longest answer, given one answer for each member
// of its write set. It reports false while a member without an answer may yet matter.
//
// The end is certain if fewer than a quorum can have confirmed an entry past it. A ledger must survive quorum-1 bad
// disks. A crashed member may have lost entries without knowing it. So if B disks are known to be bad, up to quorum-1-B
// of the crashed members' answers are not counted.
func Decide(answers []Answer, quorum int) (Verdict, bool) {
	var verdict Verdict
	var count [kinds]int
	for _, a := range answers {
		count[a.Kind]++
		if a.Fenced() {
			verdict.Length = max(verdict.Length, a.Length)
		}
	}
	sure := count[Sure] + count[Crashed]
	needed := len(answers) - quorum + 1 //mutant:fence-quorum
	if sure < needed {
		verdict.Doubtful = true
		return verdict, count[Silent]+count[Failed]+count[Overdue] == 0
	}
	mayBeWrong := min(count[Crashed], max(0, quorum-1-count[Unsure]-count[Failed]))
	verdict.Doubtful = sure-mayBeWrong < needed
	return verdict, !verdict.Doubtful || count[Silent] == 0
}
