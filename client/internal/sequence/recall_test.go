package sequence

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/quire-mq/quire/internal/record"
)

var wrongLayout = Failure{Err: errFault, NeverStored: true}

func (r *rig) wantRecalled(want ...int) {
	r.t.Helper()
	if got := r.Recall(); !slices.Equal(got, want) {
		r.t.Fatalf("recalled %v, want %v", got, want)
	}
	r.added -= len(want)
}

func TestRecallWaitsUntilTheOldestBatchIsCertainlyNotStored(t *testing.T) {
	r := newRig(t, 3)
	first := r.send(1, 0, 2, 4)
	r.wantRecalled()
	for _, a := range first {
		r.Fail(a, lostReply)
	}
	r.wantRecalled()
	again := r.send(1, 0, 2, 4)
	r.Fail(again[1], wrongLayout)
	r.wantRecalled()
	r.Ack(again[0], 0)
	r.wantRecalled(1, 2)
	r.wantOutcomes(Stored)
}

func TestRecalledSequencesAreUsedAgainAndLateAnswersDoNotCount(t *testing.T) {
	r := newRig(t, 3)
	old := r.send(1, 0, 2, 4)
	r.Ack(old[0], 0)
	r.Fail(old[1], refused)
	r.wantRecalled(1, 2)
	r.add()
	r.add()
	r.Ack(r.send(1, 2, 4)[0], 2)
	r.Ack(old[2], 4) // taken by the partition for a repeat of the new batch
	r.wantOutcomes(Stored, Stored)
}

func TestBatchRefusedForItsLayoutIsNotStoredWhateverWentBefore(t *testing.T) {
	r := newRig(t, 1)
	r.Fail(r.send(1, 0)[0], lostReply)
	r.Fail(r.send(1, 0)[0], wrongLayout)
	r.FailAll(errFault)
	r.wantOutcomes(NotStored)
}

func TestAcknowledgedBatchIsNeverRecalled(t *testing.T) {
	r := newRig(t, 3)
	a := r.send(1, 0, 2, 4)
	r.Ack(a[1], -1)
	r.Fail(a[0], wrongLayout)
	r.Fail(a[2], wrongLayout)
	r.wantRecalled(2)
	r.wantOutcomes(Unknown, Stored)
}

func TestRecallingOnAnyNetworkStoresEachBatchOnceAndInOrder(t *testing.T) {
	type routed struct{ number, layout int }
	recalls := 0
	for seed := range uint64(300) {
		rng := rand.New(rand.NewPCG(seed, 0))
		// The topic is at the latest layout, and the partition and producer follow it.
		var latest, reached, known, routedBy int
		var log []int
		offsets := map[int32]int64{}
		produce := func(a Attempt[routed]) (int64, Failure) {
			offset, repeat := offsets[a.Data.Sequence()]
			switch {
			case repeat:
				return offset, Failure{}
			case a.Payload.layout < reached:
				return 0, wrongLayout
			case a.Payload.layout > reached:
				return 0, refused
			case int(a.Data.Sequence()) != len(log):
				return 0, outOfSequence
			}
			offsets[a.Data.Sequence()], log = int64(len(log)), append(log, a.Payload.number)
			return int64(len(log) - 1), Failure{}
		}

		const batches = 60
		next, completed := 0, 0
		w := NewWindow(1, func(b routed, r Result) {
			if b.number != completed || r != (Result{Offset: int64(completed)}) {
				t.Fatalf("seed %d: batch %d has %+v after %d others", seed, b.number, r, completed)
			}
			completed++
		})
		var network []func()
		later := func(f func()) { network = append(network, f) }
		for step := 0; completed < batches || len(network) > 0; step++ {
			if step > 50_000 {
				t.Fatalf("seed %d: no progress", seed)
			}
			switch event := rng.IntN(100); {
			case event < 2:
				latest++
			case event < 12:
				reached = min(reached+1, latest)
			case event < 22:
				known = latest
			case event < 24:
				w.NewRound()
			}
			if known > routedBy {
				if recalled := w.Recall(); len(recalled) > 0 {
					next, recalls = recalled[0].number, recalls+1
				}
				if w.Empty() {
					routedBy = known
				}
			} else if next < batches && !w.Full() {
				var b record.Builder
				b.Add(record.Record{})
				w.Add(b.Build(record.Uncompressed), routed{next, routedBy})
				next++
			}
			for a, ok := w.Next(); ok; a, ok = w.Next() {
				lost := rng.IntN(8) == 0
				if lost {
					later(func() { w.Fail(a, lostReply) })
				}
				later(func() {
					switch offset, f := produce(a); {
					case lost:
					case f.Err != nil:
						later(func() { w.Fail(a, f) })
					default:
						later(func() { w.Ack(a, offset) })
					}
				})
			}
			for n := rng.IntN(4); n > 0 && len(network) > 0; n-- {
				i := rng.IntN(len(network))
				happen := network[i]
				network = slices.Delete(network, i, i+1)
				happen()
			}
		}
		if len(log) != batches || !slices.IsSorted(log) {
			t.Fatalf("seed %d: the log is %v", seed, log)
		}
	}
	if recalls == 0 {
		t.Error("nothing was recalled")
	}
}
