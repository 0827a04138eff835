package dedup

import (
	"math"
	"testing"
)

func TestRetiredIDTakesNoNewBatchEvenAfterASnapshot(t *testing.T) {
	table := NewTable(0)
	table.Record(Batch{1, 0, 1}, 0, 0)
	table.Retire(1, 0)
	table.Retire(2, 0)
	restored, err := Restore(table.Snapshot())
	if err != nil {
		t.Fatal(err)
	}
	for _, b := range []Batch{{1, 1, 1}, {2, 0, 1}, {2, math.MaxInt32, 1}} {
		check(t, restored, b, Verdict{Kind: OutOfSequence, Expected: math.MaxInt32})
	}
	check(t, restored, Batch{3, 0, 1}, Verdict{Kind: Fresh})
}
