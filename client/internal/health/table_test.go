package health

import (
	"math/rand/v2"
	"slices"
	"testing"
	"time"
)

const (
	quick     = time.Millisecond
	moveDelay = 100 * time.Millisecond
)

// A rig is a table with a clock. Each letter of owners is one partition's owner.
type rig struct {
	Table
	t   *testing.T
	now time.Time
}

func newRig(t *testing.T, owners string) *rig {
	t.Helper()
	r := &rig{Table: Table{MoveDelay: moveDelay}, t: t, now: time.Unix(1, 0)}
	r.route(len(owners), owners)
	return r
}

func (r *rig) route(partitions int, owners string) {
	r.SetOwners(partitions, func(partition int) string { return owners[partition : partition+1] })
}

func (r *rig) pass(d time.Duration) { r.now = r.now.Add(d) }

// answer has a partition make round trips, one after another.
func (r *rig) answer(partition int, trips ...time.Duration) {
	for _, d := range trips {
		r.pass(d)
		r.Worked(partition, r.now.Add(-d), r.now)
	}
}

func (r *rig) avoided() (avoided []int) {
	r.Review(r.now)
	for partition := range r.writable {
		if r.Avoided(partition) {
			avoided = append(avoided, partition)
		}
	}
	return avoided
}

func (r *rig) wantAvoided(want ...int) {
	r.t.Helper()
	if got := r.avoided(); !slices.Equal(got, want) {
		r.t.Fatalf("%v are avoided, want %v", got, want)
	}
}

func (r *rig) wantProbes(want ...int) {
	r.t.Helper()
	r.Review(r.now)
	if got := slices.Sorted(slices.Values(r.Probes(r.now))); !slices.Equal(got, want) {
		r.t.Fatalf("%v are probed, want %v", got, want)
	}
}

const nowhere = -1

func (r *rig) wantFallback(partition, want int) {
	r.t.Helper()
	if got, found := r.Fallback(partition, r.now); found != (want != nowhere) || found && got != want {
		r.t.Fatalf("the fallback from %d is %d, %v; want %d", partition, got, found, want)
	}
}

func TestFailureCastsDoubtOnTheOwnersOtherPartitionsUntilOneWorks(t *testing.T) {
	r := newRig(t, "aaab")
	r.wantProbes()
	r.Failed(0, r.now)
	if !r.Due(r.now) {
		t.Error("a failure waits for the next review")
	}
	r.wantAvoided(0, 1, 2)
	r.wantProbes(1, 2)
	r.answer(1, quick)
	r.Failed(0, r.now)
	r.wantAvoided(0)
}

func TestFailingPartitionIsProbedOnceItsRetriesEndAndThenComesBack(t *testing.T) {
	r := newRig(t, "ab")
	for range 3 {
		r.Failed(0, r.now)
		r.pass(probeInterval / 2)
		r.wantProbes()
	}
	r.pass(probeInterval / 2)
	r.wantProbes(0)
	r.wantProbes()
	r.answer(0, quick)
	r.wantAvoided()
}

func TestNewOwnerIsProbedAtOnce(t *testing.T) {
	r := newRig(t, "aab")
	r.Failed(0, r.now)
	r.route(3, "ccb")
	r.wantAvoided(0)
	r.wantProbes(0)
}

func TestMessagesMoveOnlyToAPartitionThatHasWorkedSince(t *testing.T) {
	r := newRig(t, "abc")
	r.answer(1, quick)
	r.Failed(0, r.now)
	r.wantFallback(0, nowhere)
	r.wantProbes()
	r.pass(moveDelay)
	r.wantFallback(0, nowhere)
	r.wantProbes(1, 2)
	r.answer(2, quick)
	r.wantFallback(0, 2)
	r.wantFallback(1, nowhere)
	r.Failed(2, r.now)
	r.wantFallback(0, nowhere)
}

func TestBriefTroubleMovesNothing(t *testing.T) {
	r := newRig(t, "ab")
	r.Failed(0, r.now)
	r.answer(1, quick)
	r.wantFallback(0, nowhere)
	r.answer(0, quick)
	r.answer(1, moveDelay)
	r.wantFallback(0, nowhere)
}

func TestRemovedPartitionIsNoFallback(t *testing.T) {
	r := newRig(t, "abc")
	r.Failed(0, r.now)
	r.route(2, "abc")
	r.answer(2, moveDelay)
	r.wantFallback(0, nowhere)
	r.wantProbes(1)
}

func TestMessagesAreHeldBrieflyAndOnlyIfThereIsAChoice(t *testing.T) {
	for owners, want := range map[string]bool{"a": false, "ab": true} {
		r := newRig(t, owners)
		r.Failed(0, r.now)
		if got := r.Hold(0, r.now); got != want || r.Hold(0, r.now.Add(moveDelay+maxHold)) {
			t.Errorf("with the owners %q, held at first: %v, and later: %v", owners, got, r.Hold(0, r.now.Add(moveDelay+maxHold)))
		}
	}
}

func TestUnreachableOwnerIsSuspectOnlyUntilItFirstAnswers(t *testing.T) {
	r := newRig(t, "ab")
	r.Unreachable(0, r.now)
	r.wantAvoided(0)
	r.wantProbes(0)
	r.answer(0, quick)
	r.Unreachable(0, r.now)
	r.wantAvoided()
}

func TestSlowOwnerIsAvoidedUntilAProbeIsQuick(t *testing.T) {
	r := newRig(t, "aab")
	r.answer(2, quick, quick, quick)
	r.answer(0, time.Second, time.Second)
	r.wantAvoided()
	r.answer(1, time.Second)
	r.wantAvoided(0, 1)
	r.wantFallback(0, nowhere)
	r.wantProbes(1)
	r.answer(1, time.Second)
	r.wantAvoided(0, 1)
	r.answer(1, quick)
	r.wantAvoided()
}

func TestOneHiccupIsNotSlowness(t *testing.T) {
	r := newRig(t, "ab")
	r.answer(1, quick, quick, quick)
	sent := r.now
	r.pass(time.Second)
	for range 8 {
		r.Worked(0, sent, r.now)
	}
	r.wantAvoided()
}

func TestSlownessIsRelativeToTheOwnersThatWork(t *testing.T) {
	r := newRig(t, "abc")
	r.answer(0, time.Second, time.Second, time.Second)
	r.answer(1, 2*time.Second, 2*time.Second, 2*time.Second)
	r.wantAvoided()
	r.answer(2, quick, quick, quick)
	r.wantAvoided(0, 1)
	r.Failed(2, r.now)
	r.wantAvoided(2)
	r.answer(0, time.Second)
	r.wantFallback(2, 0)
}

func TestProbesAreFewAtATimeAndReachEveryPartition(t *testing.T) {
	const partitions = 10 * probesPerReview
	r := newRig(t, string(make([]byte, partitions)))
	for partition := range partitions {
		r.Failed(partition, r.now)
	}
	probed := map[int]bool{}
	for range partitions / probesPerReview {
		r.pass(probeInterval)
		due := r.Probes(r.now)
		if len(due) > probesPerReview {
			t.Fatalf("%d probes at once", len(due))
		}
		for _, partition := range due {
			probed[partition] = true
		}
	}
	if len(probed) != partitions {
		t.Errorf("%d of %d partitions were probed", len(probed), partitions)
	}
}

func TestNeverAreAllAvoidedAndProbesAloneBringAllBack(t *testing.T) {
	for seed := range uint64(200) {
		rng, r := rand.New(rand.NewPCG(seed, 0)), newRig(t, "aabbc")
		for range 200 {
			switch event, partition := rng.IntN(10), rng.IntN(5); event {
			case 0, 1, 2:
				r.Failed(partition, r.now)
			case 3:
				r.Unreachable(partition, r.now)
			case 4:
				r.route(1+partition, []string{"aabbc", "bbbbb", "abcde"}[rng.IntN(3)])
			default:
				d := []time.Duration{quick, time.Second}[rng.IntN(2)]
				r.answer(partition, d, d)
			}
			if len(r.avoided()) == r.writable {
				t.Fatalf("seed %d: all are avoided", seed)
			}
		}
		for range 5 {
			r.pass(probeInterval)
			r.Review(r.now)
			for _, partition := range r.Probes(r.now) {
				r.answer(partition, quick)
			}
		}
		if avoided := r.avoided(); len(avoided) > 0 {
			t.Fatalf("seed %d: %v are still avoided", seed, avoided)
		}
	}
}
