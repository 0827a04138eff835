package quorum

import "testing"

func TestEntryIsAcknowledgedOnceAQuorumHasIt(t *testing.T) {
	tally := NewTally(3, 2)
	for _, step := range []struct {
		member                 int
		length, acked, longest int64
	}{
		{0, 5, 0, 5},
		{1, 2, 2, 5},
		{2, 4, 4, 5},
		{2, 3, 4, 5}, // Replies come in any order.
		{1, 7, 5, 7},
	} {
		tally.Confirm(step.member, step.length)
		if tally.Acked() != step.acked || tally.Longest() != step.longest {
			t.Fatalf("after %+v: acked %d, longest %d", step, tally.Acked(), tally.Longest())
		}
	}
}

func TestStoppedWriterAcknowledgesNothingMore(t *testing.T) {
	tally := NewTally(3, 2)
	tally.Confirm(0, 2)
	tally.Confirm(1, 1)
	tally.Stop()
	tally.Confirm(2, 2)
	if tally.Acked() != 1 || !tally.Holds(2, 1) {
		t.Fatalf("acked %d; the late member holds it: %v", tally.Acked(), tally.Holds(2, 1))
	}
}

func TestOnlyMembersThatAreNotDroppedAreWaitedFor(t *testing.T) {
	tally := NewTally(3, 2)
	tally.Confirm(0, 1)
	tally.Confirm(1, 1)
	if tally.AllRemainingHold(1) {
		t.Fatal("no longer waiting for the third member")
	}
	tally.Drop(2)
	if !tally.AllRemainingHold(1) || tally.Remaining() != 2 {
		t.Fatal("still waiting for a dropped member")
	}
}

func TestRecoveryDecides(t *testing.T) {
	sure := func(n int64) Answer { return Answer{Sure, n} }
	unsure := func(n int64) Answer { return Answer{Unsure, n} }
	crashed := func(n int64) Answer { return Answer{Crashed, n} }
	silent, forgotten := Answer{}, Answer{Kind: Forgotten}
	failed, overdue := Answer{Kind: Failed}, Answer{Kind: Overdue}
	for name, c := range map[string]struct {
		answers []Answer
		quorum  int
		want    *Verdict
	}{
		"at the longest of two sure answers":      {[]Answer{sure(3), silent, sure(5)}, 2, &Verdict{Length: 5}},
		"nothing on one sure answer":              {[]Answer{sure(3), silent, silent}, 2, nil},
		"nothing while the other holder is away":  {[]Answer{unsure(0), silent, sure(0)}, 2, nil},
		"at an unsure answer that is the longest": {[]Answer{unsure(7), sure(5), sure(5)}, 2, &Verdict{Length: 7}},
		"in doubt once all have answered":         {[]Answer{unsure(2), unsure(1), sure(4)}, 2, &Verdict{4, true}},
		"in doubt once the rest are forgotten":    {[]Answer{forgotten, forgotten, sure(4)}, 2, &Verdict{4, true}},
		"on one answer when all had to confirm":   {[]Answer{silent, sure(4)}, 2, &Verdict{Length: 4}},
		"nothing short of all when one would do":  {[]Answer{sure(1), sure(1), silent}, 1, nil},

		"nothing on a crashed member's word alone":  {[]Answer{crashed(3), silent, sure(3)}, 2, nil},
		"once all have answered after a power cut":  {[]Answer{crashed(3), crashed(4), sure(3)}, 2, &Verdict{4, false}},
		"without the disk that is the bad one":      {[]Answer{crashed(3), failed, crashed(4)}, 2, &Verdict{Length: 4}},
		"in doubt without one that is overdue":      {[]Answer{crashed(3), overdue, crashed(3)}, 2, &Verdict{3, true}},
		"in doubt without one that is forgotten":    {[]Answer{crashed(3), forgotten, sure(3)}, 2, &Verdict{3, true}},
		"nothing without one after a known loss":    {[]Answer{unsure(3), overdue, crashed(3)}, 2, nil},
		"nothing on one answer beside failed disks": {[]Answer{failed, failed, sure(3)}, 2, nil},
		"on the only copy, though it has crashed":   {[]Answer{crashed(3)}, 1, &Verdict{Length: 3}},
	} {
		if got, ok := Decide(c.answers, c.quorum); ok != (c.want != nil) || ok && got != *c.want {
			t.Errorf("%s: got %+v, %v", name, got, ok)
		}
	}
}
