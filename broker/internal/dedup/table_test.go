package dedup

import (
	"math"
	"math/rand/v2"
	"reflect"
	"testing"

	"github.com/quire-mq/quire/internal/limits"
)

func batch(producer int64, sequence, count int32) Batch {
	return Batch{Producer: producer, Sequence: sequence, Count: count}
}

func check(t *testing.T, table *Table, b Batch, want Verdict) {
	t.Helper()
	if got := table.Check(b); got != want {
		t.Errorf("%+v: got %+v, want %+v", b, got, want)
	}
}

func TestRepeatGetsItsFirstOffsetWhileItIsRemembered(t *testing.T) {
	table := NewTable(0)
	for i := range int32(limits.ProducerWindow + 1) {
		check(t, table, batch(1, 2*i, 2), Verdict{Kind: Fresh})
		table.Record(batch(1, 2*i, 2), int64(100+2*i), 0)
	}
	check(t, table, batch(1, 2, 2), Verdict{Kind: Repeat, Offset: 102})
	check(t, table, batch(1, 16, 2), Verdict{Kind: Repeat, Offset: 116})
	check(t, table, batch(1, 0, 2), Verdict{Kind: OutOfSequence, Expected: 18})
	check(t, table, batch(1, 16, 3), Verdict{Kind: OutOfSequence, Expected: 18})
}

func TestSequenceGapIsRefused(t *testing.T) {
	table := NewTable(0)
	check(t, table, batch(1, 5, 1), Verdict{Kind: OutOfSequence, Expected: 0})
	table.Record(batch(1, 0, 3), 0, 0)
	check(t, table, batch(1, 4, 1), Verdict{Kind: OutOfSequence, Expected: 3})
}

func TestSequenceWraps(t *testing.T) {
	table := NewTable(0)
	table.Record(batch(1, math.MaxInt32-1, 3), 0, 0)
	check(t, table, batch(1, 1, 1), Verdict{Kind: Fresh})
}

func TestBatchWithoutProducerIsAlwaysFresh(t *testing.T) {
	table := NewTable(10)
	table.Record(batch(-1, -1, 1), 0, 0)
	check(t, table, batch(-1, -1, 1), Verdict{Kind: Fresh})
}

func TestExpiredProducersRetryIsRefusedNotStoredAgain(t *testing.T) {
	table := NewTable(0)
	table.Record(batch(5, 0, 1), 0, 0)
	table.Record(batch(3, 0, 1), 1, 1)
	table.Expire(idleTime.Milliseconds() + 1)
	check(t, table, batch(5, 0, 1), Verdict{Kind: Expired, Floor: 5})
	check(t, table, batch(3, 1, 1), Verdict{Kind: Fresh})
	check(t, table, batch(6, 0, 1), Verdict{Kind: Fresh})
}

func TestTableIsBoundedByForgettingTheIdlest(t *testing.T) {
	table := NewTable(0)
	for id := range int64(maxProducers + 2) {
		table.Record(batch(id+1, 0, 1), id, id)
	}
	table.Expire(maxProducers)
	check(t, table, batch(2, 0, 1), Verdict{Kind: Expired, Floor: 2})
	check(t, table, batch(3, 0, 1), Verdict{Kind: Repeat, Offset: 2})
}

func TestCloneIsIndependent(t *testing.T) {
	table := NewTable(0)
	table.Record(batch(1, 0, 1), 0, 0)
	table.Clone().Record(batch(1, 1, 1), 1, 0)
	check(t, table, batch(1, 1, 1), Verdict{Kind: Fresh})
}

func TestSnapshotsRoundTrip(t *testing.T) {
	r := rand.New(rand.NewPCG(1, 1))
	for i := range 300 {
		want := NewTable(r.Int64())
		for range r.IntN(60) {
			want.Record(batch(r.Int64N(6), r.Int32(), 1+r.Int32N(1000)), r.Int64(), r.Int64())
		}
		if got, err := Restore(want.Snapshot()); err != nil || !reflect.DeepEqual(got, want) {
			t.Fatalf("case %d: got %+v, %v; want %+v", i, got, err, want)
		}
	}
}

func FuzzRestore(f *testing.F) {
	table := NewTable(3)
	table.Record(batch(4, 0, 2), 10, 20)
	f.Add(table.Snapshot())
	f.Fuzz(func(t *testing.T, data []byte) {
		first, err := Restore(data)
		if err != nil {
			return
		}
		if second, err := Restore(first.Snapshot()); err != nil || !reflect.DeepEqual(first, second) {
			t.Fatalf("what was restored does not round-trip: %v", err)
		}
	})
}

func TestRetiredIDTakesNoNewBatchEvenAfterASnapshot(t *testing.T) {
	table := NewTable(0)
	table.Record(batch(1, 0, 1), 0, 0)
	table.Retire(1, 0)
	table.Retire(2, 0)
	restored, err := Restore(table.Snapshot())
	if err != nil {
		t.Fatal(err)
	}
	for _, b := range []Batch{batch(1, 1, 1), batch(2, 0, 1), batch(2, math.MaxInt32, 1)} {
		check(t, restored, b, Verdict{Kind: OutOfSequence, Expected: math.MaxInt32})
	}
	check(t, restored, batch(3, 0, 1), Verdict{Kind: Fresh})
}

func TestAHigherEpochBeginsAgainAndFencesTheLowerEvenAfterASnapshot(t *testing.T) {
	at := func(epoch int16, sequence int32) Batch {
		return Batch{Producer: 1, Sequence: sequence, Count: 1, Epoch: epoch}
	}
	table := NewTable(0)
	table.Record(at(0, 0), 10, 0)
	check(t, table, at(math.MaxInt16, 1), Verdict{Kind: OutOfSequence})
	check(t, table, at(math.MaxInt16, 0), Verdict{Kind: Fresh})
	table.Record(at(math.MaxInt16, 0), 11, 0)
	table, err := Restore(table.Snapshot())
	if err != nil {
		t.Fatal(err)
	}
	check(t, table, at(math.MaxInt16, 0), Verdict{Kind: Repeat, Offset: 11})
	check(t, table, at(0, 0), Verdict{Kind: Fenced})
	check(t, table, at(0, 1), Verdict{Kind: Fenced})
}

func TestAForgottenKafkaProducerMayReturnOnlyFromItsFirstSequence(t *testing.T) {
	table := NewTable(5)
	check(t, table, Batch{Producer: 3, Sequence: 7, Count: 1, MayReturn: true}, Verdict{Kind: Expired, Floor: 5})
	first := Batch{Producer: 3, Count: 1, Epoch: 1, MayReturn: true}
	check(t, table, first, Verdict{Kind: Fresh})
	table.Record(first, 40, 0)
	check(t, table, first, Verdict{Kind: Repeat, Offset: 40})
}
