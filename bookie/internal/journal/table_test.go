package journal

import (
	"math/rand/v2"
	"slices"
	"testing"
)

func TestMovedEntryJoinsNoSpanThatReachesItsOldRecord(t *testing.T) {
	l := new(storedLedger)
	for entry, segment := range []int64{1, 2, 3, 5} {
		l.put(int64(entry), segment)
	}
	l.move(0, 1, 6)
	l.move(1, 2, 7)
	l.move(3, 5, 8)
	want := []span{{interval{0, 2}, 6, 7}, {interval{2, 3}, 2, 5}, {interval{3, 4}, 8, 8}}
	if l.move(0, 1, 9) || !slices.Equal(l.spans, want) {
		t.Errorf("the spans are %v", l.spans)
	}
}

func TestEntrySetFollowsItsModel(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 4))
	var set entrySet
	var model [40]bool
	draw := func() interval {
		first := random.Int64N(32)
		return interval{first, first + random.Int64N(8)}
	}
	for step := range 5000 {
		change, in := draw(), random.IntN(2) == 0
		if in {
			set = set.with(change)
		} else {
			set = set.without(change)
		}
		for entry := change.first; entry < change.limit; entry++ {
			model[entry] = in
		}
		if q := draw(); set.covers(q) == slices.Contains(model[q.first:q.limit], false) {
			t.Fatalf("step %d: %v is wrong about %v", step, set, q)
		}
	}
}
