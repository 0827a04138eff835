package quorum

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
	// Doubtful means that acknowledged entries may have lain past Length.
	Doubtful bool
}

// Decide ends a ledger at the longest answer, given one answer for each member
// of its write set. It reports false while a member without an answer may yet matter.
//
// The end is certain if fewer than a quorum can have confirmed an entry past it. A ledger is
// meant to survive quorum-1 bad disks, and any that are not known to be bad may be among the
// crashed members.
func Decide(answers []Answer, quorum int) (Verdict, bool) {
	var verdict Verdict
	var count [kinds]int
	for _, a := range answers {
		count[a.Kind]++
		if a.Fenced() {
			verdict.Length = max(verdict.Length, a.Length)
		}
	}
	sure, needed := count[Sure]+count[Crashed], len(answers)-quorum+1 //mutant:fence-quorum
	if sure < needed {
		verdict.Doubtful = true
		return verdict, count[Silent]+count[Failed]+count[Overdue] == 0
	}
	hidden := min(count[Crashed], max(0, quorum-1-count[Unsure]-count[Failed]))
	verdict.Doubtful = sure-hidden < needed
	return verdict, !verdict.Doubtful || count[Silent] == 0
}
