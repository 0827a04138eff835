package sequence

import (
	"bytes"
	"errors"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/quire-mq/quire/internal/limits"
	"github.com/quire-mq/quire/internal/record"
)

var (
	errFault = errors.New("fault")

	refused       = Failure{Err: errFault}
	lostReply     = Failure{Err: errFault, OutcomeUnknown: true}
	outOfSequence = Failure{Err: errFault, NeedsNewID: true}
)

// A rig is a window whose batches have two records and are numbered from 0.
type rig struct {
	*Window[int]
	t       *testing.T
	added   int
	results []Result
}

func newRig(t *testing.T, batches int) *rig {
	t.Helper()
	r := &rig{t: t}
	r.Window = NewWindow(1, func(n int, result Result) {
		if n != len(r.results) {
			t.Fatalf("batch %d completed after %d others", n, len(r.results))
		}
		r.results = append(r.results, result)
	})
	for range batches {
		r.add()
	}
	return r
}

func (r *rig) add() {
	var b record.Builder
	b.Add(record.Record{})
	b.Add(record.Record{})
	r.Add(b.Build(record.Uncompressed), r.added)
	r.added++
}

func (r *rig) drain() (attempts []Attempt[int]) {
	for a, ok := r.Next(); ok; a, ok = r.Next() {
		attempts = append(attempts, a)
	}
	return attempts
}

// send makes every attempt that can be made, and checks their id and sequences.
func (r *rig) send(id int64, sequences ...int32) []Attempt[int] {
	r.t.Helper()
	attempts := r.drain()
	var got []int32
	for _, a := range attempts {
		if got = append(got, a.Data.Sequence()); a.Data.Producer() != id {
			r.t.Fatalf("sent under id %d, want %d", a.Data.Producer(), id)
		}
	}
	if !slices.Equal(got, sequences) {
		r.t.Fatalf("sent sequences %v, want %v", got, sequences)
	}
	return attempts
}

func (r *rig) wantOutcomes(want ...Outcome) {
	r.t.Helper()
	var got []Outcome
	for _, result := range r.results {
		got = append(got, result.Outcome)
	}
	if !slices.Equal(got, want) {
		r.t.Fatalf("outcomes are %v, want %v", got, want)
	}
}

func TestBatchesCompleteInOrderWhateverTheOrderOfAnswers(t *testing.T) {
	r := newRig(t, 2)
	a := r.send(1, 0, 2)
	r.Ack(a[1], 12)
	r.wantOutcomes()
	r.Ack(a[0], 10)
	if want := []Result{{Offset: 10}, {Offset: 12}}; !slices.Equal(r.results, want) {
		t.Errorf("got %v, want %v", r.results, want)
	}
}

func TestResendingWaitsForTheRoundAndSkipsWhatWasAcknowledged(t *testing.T) {
	r := newRig(t, 3)
	a := r.send(1, 0, 2, 4)
	r.Fail(a[0], lostReply)
	r.add()
	r.send(1)
	r.Ack(a[1], 2)
	r.Fail(a[2], refused)
	r.send(1, 0, 4, 6)
}

func TestOvertakenBatchIsResentUnderTheSameID(t *testing.T) {
	r := newRig(t, 2)
	a := r.send(1, 0, 2)
	r.Ack(a[0], 0)
	if r.Fail(a[1], outOfSequence) {
		t.Error("the failure of a batch that was not the oldest when sent counted as news")
	}
	r.send(1, 2)
}

func TestRenewalRestampsACopyOfWhatWasCertainlyNotStored(t *testing.T) {
	r := newRig(t, 1)
	r.Ack(r.send(1, 0)[0], 0)
	r.add()
	old := r.send(1, 2)[0]
	before := slices.Clone(old.Data)
	r.Fail(old, Failure{Err: errFault, NeedsNewID: true, Floor: 40})
	r.send(1)
	if floor, needed := r.NeedsID(); floor != 40 || !needed {
		t.Fatalf("NeedsID() = %d, %v", floor, needed)
	}
	r.SetID(41)
	r.Ack(r.send(41, 0)[0], 2)
	r.wantOutcomes(Stored, Stored)
	if !bytes.Equal(old.Data, before) {
		t.Error("bytes that had been sent were changed")
	}
}

func TestRenewalNeverResendsWhatMayHaveBeenStored(t *testing.T) {
	r := newRig(t, 1)
	r.Fail(r.send(1, 0)[0], lostReply)
	r.add()
	for _, a := range r.send(1, 0, 2) {
		r.Fail(a, outOfSequence)
	}
	r.wantOutcomes(Unknown)
	r.SetID(2)
	r.Ack(r.send(2, 0)[0], 9)
	r.wantOutcomes(Unknown, Stored)
}

func TestFailingAllTakesEveryAttemptIntoAccount(t *testing.T) {
	r := newRig(t, 5)
	a := r.send(1, 0, 2, 4, 6, 8)
	r.NewRound()
	r.Fail(a[0], lostReply)
	r.Ack(a[1], 2)
	// a[2] is never answered, and a[4] cannot be stored unless a[3] is.
	r.Fail(a[3], refused)
	r.Fail(a[4], lostReply)
	for _, again := range r.send(1, 0, 4, 6, 8) {
		r.Fail(again, refused)
	}
	r.FailAll(errFault)
	r.wantOutcomes(Unknown, Stored, Unknown, NotStored, NotStored)
	r.add()
	if floor, needed := r.NeedsID(); floor != 1 || !needed {
		t.Errorf("NeedsID() = %d, %v", floor, needed)
	}
}

// A partition is a model of a broker's deduplication.
type partition struct {
	log    []int
	recent map[int64][]Attempt[int]
	floor  int64
}

func (p *partition) produce(a Attempt[int]) (int64, Failure) {
	id := a.Data.Producer()
	recent, known := p.recent[id]
	if !known && id <= p.floor {
		return 0, Failure{Err: errFault, NeedsNewID: true, Floor: p.floor}
	}
	expected := int32(0)
	for _, old := range recent {
		if old.Data.Sequence() == a.Data.Sequence() {
			return int64(slices.Index(p.log, old.Payload)), Failure{}
		}
		expected = old.Data.Sequence() + old.Data.Count()
	}
	if a.Data.Sequence() != expected {
		return 0, outOfSequence
	}
	p.recent[id] = append(recent[max(len(recent)-limits.ProducerWindow+1, 0):], a)
	p.log = append(p.log, a.Payload)
	return int64(len(p.log) - 1), Failure{}
}

func TestOutcomesAreTrueOnAnyNetwork(t *testing.T) {
	seen := map[Outcome]int{}
	for seed := range uint64(500) {
		rng := rand.New(rand.NewPCG(seed, 0))
		r, p, id := newRig(t, 0), &partition{recent: map[int64][]Attempt[int]{}}, int64(1)
		// The network is what has yet to happen, in any order.
		var network []func()
		later := func(f func()) { network = append(network, f) }
		send := func(a Attempt[int], faulty bool) {
			switch fate := rng.IntN(12); {
			case faulty && fate == 0:
				later(func() { r.Fail(a, refused) })
			case faulty && fate == 1:
				later(func() { r.Fail(a, lostReply) })
				later(func() { p.produce(a) })
			default:
				later(func() {
					if offset, f := p.produce(a); f.Err != nil {
						later(func() { r.Fail(a, f) })
					} else {
						later(func() { r.Ack(a, offset) })
					}
				})
			}
		}
		for step := 0; step < 500 || !r.Empty() || len(network) > 0; step++ {
			if step > 10_000 {
				t.Fatalf("seed %d: no progress once faults ended", seed)
			}
			faulty := step < 500
			switch event := rng.IntN(200); {
			case !faulty:
			case event == 0:
				r.FailAll(errFault)
			case event < 3:
				clear(p.recent)
				p.floor = id
			case event < 6:
				r.NewRound()
			case event < 40 && !r.Full():
				r.add()
			}
			if floor, needed := r.NeedsID(); needed {
				id = max(id, floor) + 1
				r.SetID(id)
			}
			for _, a := range r.drain() {
				send(a, faulty)
			}
			if len(network) > 0 {
				i := rng.IntN(len(network))
				happen := network[i]
				network = slices.Delete(network, i, i+1)
				happen()
			}
		}

		if len(slices.Compact(slices.Sorted(slices.Values(p.log)))) != len(p.log) {
			t.Fatalf("seed %d: duplicates in %v", seed, p.log)
		}
		last := int64(-1)
		for n, result := range r.results {
			seen[result.Outcome]++
			at := int64(slices.Index(p.log, n))
			if result.Outcome == NotStored && at >= 0 || result.Outcome == Stored && (at != result.Offset || at <= last) {
				t.Fatalf("seed %d: batch %d has %+v, but the log is %v", seed, n, result, p.log)
			}
			if result.Outcome == Stored {
				last = at
			}
		}
	}
	if len(seen) != 3 {
		t.Errorf("the runs did not reach every outcome: %v", seen)
	}
}
