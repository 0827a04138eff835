package control

import (
	"testing"
	"time"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/metastore/internal/consensus"
	"github.com/quire-mq/quire/metastore/internal/liveness"
	"github.com/quire-mq/quire/metastore/internal/repair"
	"github.com/quire-mq/quire/metastore/internal/simtest"
)

func TestHealthSummarisesWhatIsNotServed(t *testing.T) {
	w := newWorld(t)
	w.Want("when empty", w.problems(), "no broker is live", "no bookie is live")
	w.Join(simtest.Bookie("k", ""), simtest.Broker("a"))
	w.Create(100, 1)
	w.Want("before assignment", w.problems(), "100 partitions are without a live owner (first: topic t0, partition 0)")
	w.assign()
	ledger := w.Open("k")
	w.Want("when served", w.problems())

	w.Apply(&metaapi.Command{Assign: &metaapi.Assign{Claim: w.Claim(), Owner: "a"}})
	w.Want("in a takeover", w.problems(), "1 partition is being recovered (topic t0, partition 0)")
	w.Close(ledger, metaapi.Extent{})
	w.Kill("a")
	w.Want("before it is found dead", w.problems(), "no broker is live", "100 partitions are without a live owner (first: topic t0, partition 0)")
}

func TestHealthCountsTheCopiesThatCouldBeReliedOn(t *testing.T) {
	w := newWorld(t, simtest.Bookie("k1", ""), simtest.Bookie("k2", ""), simtest.Broker("a"))
	w.Create(1, 2)
	w.assign()
	short := func(when string, want int64) {
		t.Helper()
		if got := w.report().UnderReplicated; got != want {
			t.Errorf("%s, %d ledgers are under-replicated, not %d", when, got, want)
		}
	}
	w.Close(w.Open("k1", "k2"), metaapi.Extent{})
	w.Close(w.Open("k1", "k2"), metaapi.Extent{Length: 1}, "k1", "k2")
	w.Open("k1", "k2")
	short("at first", 0)
	w.Close(w.Open("k1", "k2"), metaapi.Extent{Length: 1}, "k1")
	short("with a partial copy", 1)

	w.Kill("k2")
	short("with a bookie down", 3)
	restarted := simtest.Bookie("k2", "")
	restarted.Run++
	w.Join(restarted)
	short("with the bookie at a new run", 2)
}

func TestALedgerStaysUnreadableWhileRepairHasNothingToCopyFrom(t *testing.T) {
	w := newBookieWorld(t, 1, "x1", "y1")
	ledger := w.Ledger("x1")
	wantUnreadable := func(when string, want int) {
		t.Helper()
		if got := w.report().Unreadable; got != want {
			t.Errorf("%s, %d ledgers are unreadable, not %d", when, got, want)
		}
	}
	w.Kill("x1")
	wantUnreadable("with its bookie down", 1)
	stamp := w.Apply(&metaapi.Command{BeginCopy: &metaapi.BeginCopy{Ledger: ledger, Bookie: "y1"}})
	wantUnreadable("with a copy begun", 1)
	w.Apply(&metaapi.Command{ConfirmCopy: &metaapi.ConfirmCopy{Ledger: ledger, Bookie: "y1", Stamp: stamp, Run: 1}})
	wantUnreadable("with that copy made", 0)

	w.AddBookie("x1", simtest.DiskBytes)
	for _, id := range []string{"x1", "y1"} {
		w.Apply(&metaapi.Command{MarkDamaged: &metaapi.MarkDamaged{Ledger: ledger, Bookie: id}})
	}
	wantUnreadable("with damaged copies and no bookie to wait for", 0)
}

func TestHealthNeedsEveryMetastoreNodeLiveAndCaughtUp(t *testing.T) {
	w := newWorld(t, simtest.Bookie("k", ""), simtest.Broker("r"), peer("a1", "a"), peer("b1", "b"), peer("c1", "c"))
	members := []consensus.Member{{ID: "a1", Voter: true}, {ID: "b1", Voter: true}, {ID: "c1"}, {ID: "d1", Voter: true}}
	w.Kill("a1")
	w.Beating["b1"].Applied = 0
	w.Pass(liveness.LagLimit * simtest.Tick)
	w.Want("problems", w.problems(members...),
		"the metastore node with id d1 has not been heard from",
		"metastore node a at a1 is not live",
		"metastore node b at b1 is catching up",
		"metastore node c at c1 is joining, and has no vote yet")
}

func TestHealthWaitsForEveryVoterToLearnOfAChangeToTheGroup(t *testing.T) {
	w := newWorld(t, simtest.Bookie("k", ""), simtest.Broker("r"), peer("a", "a"), peer("b", "b"))
	w.Beating["b"].Applied = w.State.Version()
	w.Apply(&metaapi.Command{BumpVersion: &metaapi.BumpVersion{}})
	w.groupVersion = w.State.Version()
	w.Pass(simtest.Tick)
	w.Want("problems", w.problems(voters("a", "b")...), "metastore node b at b is catching up")
}

func TestHealthSaysWhatIsBeingDoneAboutEachNode(t *testing.T) {
	w := newBookieWorld(t, 2, "x1", "y1", "z1")
	ledger := w.Ledger("x1", "y1")
	w.Drain("x1", false)
	w.AddBookie("z2", simtest.DiskBytes)
	w.Kill("y1")
	w.Pass(4 * time.Second)
	w.repairs = repair.Status{Copying: map[repair.Task]bool{{Ledger: ledger, Bookie: "z1"}: true}, Waiting: 2}
	r := w.report()
	var notes []string
	for _, n := range r.Nodes {
		notes = append(notes, n.Note)
	}
	w.Want("notes", notes, "draining", "gone for 4s; its copies will be made again in 6s", "copies being made on it: 1", "taking its share")
	w.Want("the last problem", r.Problems[len(r.Problems)-1:], "repair is under way (copies to make: 3)")
}

func TestLostEntriesLeaveALedgerWithWholeCopiesHealthy(t *testing.T) {
	w := newBookieWorld(t, 2, "x1", "y1")
	ledger := w.Ledger("x1?", "y1?")
	w.Apply(&metaapi.Command{DeclareLost: &metaapi.DeclareLost{
		Ledger: ledger, Entries: &metaapi.Range{First: 3, Limit: 5}, Copies: w.State.Ledger(ledger).Copies,
	}})
	w.copyTo(ledger, "x1")
	w.copyTo(ledger, "y1")
	if r := w.report(); r.UnderReplicated != 0 {
		t.Errorf("the report is %+v", r)
	}
}
