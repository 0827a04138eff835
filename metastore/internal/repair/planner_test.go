package repair

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/metastore/internal/liveness"
	"github.com/quire-mq/quire/metastore/internal/simtest"
)

const grace = 10 * time.Second

// A plannerWorld is a world with a planner, whose jobs each take one round.
type plannerWorld struct {
	*simtest.World
	planner *planner
	// outcome, if set, says how a job goes. Otherwise all succeed.
	outcome func(*job) result
	// attempts holds every task begun, and proposed counts the commands.
	attempts []Task
	proposed int
}

func newPlannerWorld(tb testing.TB, replicas int32, bookies ...string) *plannerWorld {
	tb.Helper()
	return &plannerWorld{World: simtest.WithBookies(tb, replicas, bookies...), planner: newPlanner()}
}

func (w *plannerWorld) run(d time.Duration) {
	w.Helper()
	for end := w.Now.Add(d); w.Now.Before(end); {
		w.Pass(simtest.Tick)
		w.planner.observe(w.Machine.Updates(w.planner.state.Version()))
		r := w.planner.plan(surveyBookies(w.planner.state, w.Live, grace, w.Now), w.Now)
		w.Apply(r.commands...)
		w.proposed += len(r.commands)
		for _, j := range r.started {
			if r.running(j.Bookie) > maxJobsPerBookie {
				w.Fatalf("too many copies are being made on %s", j.Bookie)
			}
			w.attempts = append(w.attempts, j.Task)
			j.ended = w.Now
			if w.outcome != nil {
				j.result = w.outcome(j)
			}
		}
	}
}

// wantCopies checks a ledger's copies, in order. Those marked "?" are not whole.
func (w *plannerWorld) wantCopies(when string, ledger int64, want ...string) {
	w.Helper()
	var got []string
	for _, c := range w.State.Ledger(ledger).Copies {
		got = append(got, c.Bookie+map[bool]string{false: "?"}[c.Whole])
	}
	slices.Sort(got)
	w.Want("the copies "+when, got, want...)
}

func (w *plannerWorld) wantIdle() {
	w.Helper()
	w.proposed, w.attempts = 0, nil
	if w.run(2 * grace); w.proposed > 0 || len(w.attempts) > 0 {
		w.Errorf("at rest, there were %d commands and %d jobs", w.proposed, len(w.attempts))
	}
}

func (w *plannerWorld) setReplicas(replicas int32) {
	w.Helper()
	w.Apply(&metaapi.Command{AlterTopic: &metaapi.AlterTopic{Topic: w.Topic, Replicas: &replicas}})
}

func TestADeadBookiesCopiesAreMadeAgainAfterTheGraceAndKeptOnRecord(t *testing.T) {
	w := newPlannerWorld(t, 2, "x1", "x2", "y1", "y2")
	closed, open := w.Ledger("x1", "y1"), w.Open("x1", "y1")
	w.Kill("y1")
	w.run(grace - time.Second)
	w.wantCopies("within the grace", closed, "x1", "y1")
	w.run(2 * time.Second)
	w.wantCopies("after it", closed, "x1", "y1", "y2")
	w.wantCopies("of an open ledger", open, "x1?", "y1?")
	w.wantIdle()

	w.AddBookie("y1", 1)
	w.run(time.Second)
	w.wantCopies("with the disk back, and nearly full", closed, "x1", "y2")
	w.wantIdle()
}

func TestABookieWhoseAddressIsTakenIsGoneAtOnce(t *testing.T) {
	w := newPlannerWorld(t, 2, "x1", "y1")
	ledger := w.Ledger("x1", "y1")
	w.Kill("y1")
	empty := simtest.Bookie("y2", "y")
	empty.Address = "y1"
	w.Join(empty)
	w.run(time.Second)
	w.wantCopies("soon after", ledger, "x1", "y1", "y2")
}

func TestShortCopiesAreFinishedInPlaceMostEndangeredFirst(t *testing.T) {
	w := newPlannerWorld(t, 3, "x1", "y1", "z1", "z2")
	endangered := w.Ledger("x1", "y1?", "z1?")
	for range 3 * maxJobsPerBookie {
		w.Ledger("x1", "y1", "z1?")
	}
	w.outcome = func(j *job) result {
		if len(j.sources) != 3 || j.sources[2].ID != "z2" || !meta.CopyOn(j.record, j.sources[0].ID).Whole {
			t.Errorf("the sources for %v are %v", j.Task, j.sources)
		}
		return result{}
	}
	w.run(time.Second)
	if first := w.attempts[:2]; !slices.Equal(first, []Task{{endangered, "y1"}, {endangered, "z1"}}) {
		t.Errorf("the first jobs were %v", first)
	}
	for l := range w.State.Ledgers() {
		w.wantCopies("at last", l.ID, "x1", "y1", "z1")
	}
}

func TestStoredLedgersFollowTheirTopicsReplicas(t *testing.T) {
	w := newPlannerWorld(t, 1, "x1", "x2", "y1")
	ledger := w.Ledger("x1")
	w.run(time.Second)
	w.setReplicas(2)
	w.run(time.Second)
	w.wantCopies("for two", ledger, "x1", "y1")
	w.setReplicas(3)
	w.run(time.Second)
	w.Beating["x1"].FreeBytes, w.Beating["y1"].FreeBytes = 1000, 1
	w.setReplicas(2)
	w.run(time.Second)
	w.wantCopies("for two again", ledger, "x2", "y1")
}

func TestATargetThatKeepsFailingIsRetriedSlowlyAndReplaced(t *testing.T) {
	w := newPlannerWorld(t, 2, "x1", "y1")
	ledger := w.Ledger("x1", "y1?")
	w.outcome = func(j *job) result { return result{err: map[string]error{"y1": errors.New("no room")}[j.Bookie]} }
	if w.run(time.Minute); len(w.attempts) < maxTargetFailures || len(w.attempts) > 12 {
		t.Errorf("there were %d attempts in a minute", len(w.attempts))
	}
	w.AddBookie("z1", simtest.DiskBytes)
	w.run(2 * liveness.StableTime)
	w.wantCopies("with another bookie", ledger, "x1", "z1")
	w.wantIdle()
}

func TestACopyIsNotWholeWhileItsBookieReportsDamage(t *testing.T) {
	w := newPlannerWorld(t, 2, "x1", "y1")
	closed, open := w.Ledger("x1", "y1"), w.Open("x1", "y1")
	w.Beating["y1"].Damaged = []int64{closed, open, 12345}
	w.run(5 * time.Second)
	w.wantCopies("meanwhile", closed, "x1", "y1?")
	if w.proposed != 2 || len(w.attempts) < 2 || !w.State.Ledger(open).Roll {
		t.Errorf("after %d commands and %d jobs, the open ledger is %v", w.proposed, len(w.attempts), w.State.Ledger(open))
	}
	w.Beating["y1"].Damaged = nil
	w.run(5 * time.Second)
	w.wantCopies("once mended", closed, "x1", "y1")
}

func TestRepairGoesOnPastLostEntries(t *testing.T) {
	w := newPlannerWorld(t, 2, "x1", "y1")
	ledger := w.Ledger("x1?", "y1?")
	w.outcome = func(j *job) result {
		if len(j.record.Lost) == 0 {
			return result{lost: &metaapi.Range{First: 3, Limit: 5}}
		}
		return result{}
	}
	w.run(time.Second)
	w.wantCopies("at last", ledger, "x1", "y1")
	if lost := w.State.Ledger(ledger).Lost; len(lost) != 1 || *lost[0] != (metaapi.Range{First: 3, Limit: 5}) {
		t.Errorf("the lost entries are %v", lost)
	}
}

// holdings returns "bookie:ledgers" for each bookie.
func (w *plannerWorld) holdings() (counts []string) {
	for _, n := range w.State.Nodes(metaapi.Role_BOOKIE) {
		counts = append(counts, fmt.Sprint(n.ID, ":", w.planner.state.Usage(n.ID).Ledgers))
	}
	return counts
}

func TestANewBookieTakesAShareByCapacityWithoutCrowdingARack(t *testing.T) {
	for _, c := range []struct {
		id   string
		free int64
		want []string
	}{
		{"z1", simtest.DiskBytes, []string{"x1:40", "y1:40", "z1:40"}},
		{"z1", simtest.DiskBytes / 2, []string{"x1:48", "y1:48", "z1:24"}},
		{"y2", simtest.DiskBytes, []string{"x1:60", "y1:30", "y2:30"}},
	} {
		w := newPlannerWorld(t, 2, "x1", "y1")
		for range 60 {
			w.Ledger("x1", "y1")
		}
		// A little more room, so that no tie hangs on rounding.
		w.AddBookie(c.id, c.free+c.free/1000)
		if w.run(liveness.StableTime - simtest.Tick); w.proposed > 0 {
			t.Error("it was given ledgers before it was steady")
		}
		w.run(20 * time.Second)
		w.Want("with "+c.id, w.holdings(), c.want...)
		if moved := w.planner.state.Usage(c.id).Ledgers; len(w.attempts) != int(moved) || w.State.Node(c.id).Rebalancing {
			t.Errorf("%d copies were made to move %d, and it is %v", len(w.attempts), moved, w.State.Node(c.id))
		}
		w.wantIdle()
	}
}

func TestADrainingBookieIsEmptiedAndGoesOnceDead(t *testing.T) {
	w := newPlannerWorld(t, 2, "x1", "y1", "z1")
	ledger, empty := w.Ledger("x1", "y1"), w.Open("x1", "y1")
	w.Close(empty, metaapi.Extent{})
	w.Drain("x1", false)
	w.Kill("z1")
	w.run(time.Second)
	w.wantCopies("without a target", ledger, "x1", "y1")
	w.wantCopies("of an empty ledger", empty, "y1")

	w.AddBookie("z1", simtest.DiskBytes)
	w.run(time.Second)
	w.wantCopies("once moved", ledger, "y1", "z1")
	w.Apply(&metaapi.Command{RemoveTombstones: &metaapi.RemoveTombstones{Tombstones: slices.Collect(w.State.Tombstones("x1"))}})
	w.wantIdle()
	w.Kill("x1")
	w.run(time.Second)
	w.Want("bookies", w.holdings(), "y1:2", "z1:1")
}

func TestAnIdlePlannerReviewsNoLedger(t *testing.T) {
	w := newPlannerWorld(t, 1, "x1", "y1")
	ledger := w.Ledger("x1")
	w.run(time.Second)
	// A change that the planner has not been told of shows whether it reviews.
	w.planner.state.Merge(&metaapi.Update{Version: w.State.Version(), Changes: []*metaapi.Change{
		{Topic: &metaapi.Topic{ID: w.Topic, Replicas: 2}},
	}})
	w.wantIdle()
	w.planner.reviewAllNext()
	w.run(time.Second)
	w.wantCopies("after a look", ledger, "x1", "y1")
}

// The state machine refuses an unsafe drop, and any refusal fails the test.
func TestRepairConvergesAfterAnyRunOfFaults(t *testing.T) {
	for seed := range uint64(20) {
		random := rand.New(rand.NewPCG(seed, 0))
		ids := []string{"x1", "x2", "y1", "y2", "z1"}
		w := newPlannerWorld(t, 3, ids[:4]...)
		var ledgers []int64
		for range 12 {
			ledgers = append(ledgers, w.Ledger("x1", "y1", "x2?"))
		}
		w.AddBookie("z1", simtest.DiskBytes)
		w.outcome = func(*job) result { return result{err: []error{nil, nil, errors.New("failed")}[random.IntN(3)]} }
		for range 20 {
			switch id := ids[random.IntN(len(ids))]; {
			case w.Beating[id] == nil:
				w.AddBookie(id, simtest.DiskBytes)
			case random.IntN(3) == 0:
				w.Kill(id)
			case random.IntN(2) == 0:
				w.Beating[id].Damaged = ledgers[random.IntN(len(ledgers)):]
			default:
				w.setReplicas(1 + random.Int32N(4))
			}
			w.run(time.Duration(random.Int64N(int64(grace))))
		}
		w.outcome = nil
		for _, id := range ids {
			w.AddBookie(id, simtest.DiskBytes)
		}
		// A Task that has failed often is not tried again for a while.
		w.run(longestRetry + grace)
		for l := range w.State.Ledgers() {
			whole := !slices.ContainsFunc(l.Copies, func(c *metaapi.Copy) bool { return !c.Whole })
			if !whole || len(l.Copies) != int(w.State.Topic(w.Topic).Replicas) {
				t.Fatalf("seed %d: a ledger has the copies %v", seed, l.Copies)
			}
		}
		w.wantIdle()
	}
}

func BenchmarkReviewingEveryLedger(b *testing.B) {
	w := newPlannerWorld(b, 3, "x1", "y1", "z1", "z2")
	for range 100_000 {
		w.Ledger("x1", "y1", "z1")
	}
	w.run(simtest.Tick)
	for b.Loop() {
		w.planner.reviewAllNext()
		w.run(simtest.Tick)
	}
}
