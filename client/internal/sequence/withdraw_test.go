package sequence

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/quire-mq/quire/internal/record"
)

// wantWithdrawn withdraws the batches numbered from first.
func (r *rig) wantWithdrawn(first int, want ...int) {
	r.t.Helper()
	if got := r.Withdraw(func(n int) bool { return n >= first }); !slices.Equal(got, want) {
		r.t.Fatalf("withdrew %v, want %v", got, want)
	}
	r.added -= len(want)
}

func TestWithdrawnSequencesAreUsedAgainIfEveryAttemptWasRefused(t *testing.T) {
	r := newRig(t, 3)
	a := r.send(1, 0, 2, 4)
	r.Fail(a[0], refused)
	r.wantWithdrawn(0)
	r.Fail(a[1], refused)
	r.Fail(a[2], refused)
	r.wantWithdrawn(1, 1, 2)
	r.add()
	r.send(1, 0, 2)
}

func TestBatchInDoubtIsNotWithdrawnButThoseRefusedAfterItAre(t *testing.T) {
	r := newRig(t, 2)
	a := r.send(1, 0, 2)
	r.Fail(a[0], lostReply)
	r.Fail(a[1], refused)
	r.wantWithdrawn(0, 1)
	r.Fail(r.send(1, 0)[0], refused)
	r.wantWithdrawn(0)
}

func TestLateAttemptBehindARefusalCostsTheID(t *testing.T) {
	r := newRig(t, 2)
	a := r.send(1, 0, 2)
	r.Fail(a[0], refused)
	r.Fail(a[1], lostReply)
	r.wantWithdrawn(1, 1)
	if _, needed := r.NeedsID(); !needed {
		t.Fatal("the oldest batch may go under the same id, and let the late attempt in")
	}
	r.wantOutcomes()
}

func TestWithdrawingOnAnyNetworkTakesOnlyWhatIsNeverStored(t *testing.T) {
	withdrawals := 0
	for seed := range uint64(500) {
		rng := rand.New(rand.NewPCG(seed, 0))
		p, id, next := &partition{recent: map[int64][]Attempt[int]{}}, int64(1), 0
		var stored []int
		w := NewWindow(id, func(n int, r Result) {
			if r != (Result{Offset: int64(len(stored))}) {
				t.Fatalf("seed %d: batch %d has %+v after %d others", seed, n, r, len(stored))
			}
			stored = append(stored, n)
		})
		var network []func()
		later := func(f func()) { network = append(network, f) }
		for step := 0; step < 500 || !w.Empty() || len(network) > 0; step++ {
			if step > 10_000 {
				t.Fatalf("seed %d: no progress once faults ended", seed)
			}
			faulty := step < 500
			switch event := rng.IntN(100); {
			case !faulty:
			case event < 2:
				w.NewRound()
			case event < 40:
				withdrawals += len(w.Withdraw(func(n int) bool { return n%3 != 0 }))
			case event < 60 && !w.Full():
				var b record.Builder
				b.Add(record.Record{})
				w.Add(b.Build(record.Uncompressed), next)
				next++
			}
			if _, needed := w.NeedsID(); needed {
				id++
				w.SetID(id)
			}
			for a, ok := w.Next(); ok; a, ok = w.Next() {
				switch fate := rng.IntN(6); {
				case faulty && fate < 2:
					later(func() { w.Fail(a, refused) })
				case faulty && fate == 2:
					later(func() { w.Fail(a, lostReply) })
					later(func() { p.produce(a) })
				default:
					later(func() {
						if offset, f := p.produce(a); f.Err != nil {
							// An overtaken batch is only sent again, so that each has a certain outcome.
							later(func() { w.Fail(a, refused) })
						} else {
							later(func() { w.Ack(a, offset) })
						}
					})
				}
			}
			for n := rng.IntN(4); n > 0 && len(network) > 0; n-- {
				i := rng.IntN(len(network))
				happen := network[i]
				network = slices.Delete(network, i, i+1)
				happen()
			}
		}
		if !slices.Equal(p.log, stored) || !slices.IsSorted(stored) {
			t.Fatalf("seed %d: %v were acknowledged, but the log is %v", seed, stored, p.log)
		}
	}
	if withdrawals == 0 {
		t.Error("nothing was withdrawn")
	}
}
