package quorum

// An Answer is what recovery has learned of one member of the write set.
type Answer struct {
	Kind Kind
	// Length is the member's readable prefix, if it is Sure or Unsure.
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
)

// Fenced reports whether the member answered the fence.
func (a Answer) Fenced() bool { return a.Kind == Sure || a.Kind == Unsure }

// A Verdict says where a ledger ends.
type Verdict struct {
	Length int64
	// Doubtful means that acknowledged entries may have lain past Length.
	Doubtful bool
}

// Decide ends a ledger at the longest answer, given one answer for each member
// of its write set. It reports false while a silent member may yet matter.
func Decide(answers []Answer, quorum int) (Verdict, bool) {
	var verdict Verdict
	sure, silent := 0, 0
	for _, a := range answers {
		switch a.Kind {
		case Sure:
			sure++
		case Silent:
			silent++
		}
		if a.Fenced() {
			verdict.Length = max(verdict.Length, a.Length)
		}
	}
	verdict.Doubtful = sure < len(answers)-quorum+1
	return verdict, !verdict.Doubtful || silent == 0
}
