package control

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/metastore/internal/consensus"
)

// assign gives out the orphans, and returns how many there were.
func (w *world) assign() int {
	w.Helper()
	commands := assignOrphans(w.state, w.live)
	w.apply(commands...)
	return len(commands)
}

// shares returns "owner:count" for the partitions of a topic, or of all if it is 0.
func (w *world) shares(topic int64) (shares []string) {
	counts := make(map[string]int)
	for p := range w.state.Partitions() {
		if topic == 0 || p.Topic == topic {
			counts[p.Owner]++
		}
	}
	for _, owner := range slices.Sorted(maps.Keys(counts)) {
		shares = append(shares, fmt.Sprint(owner, ":", counts[owner]))
	}
	return shares
}

func TestPartitionsAreSpreadOverallAndWithinEachTopic(t *testing.T) {
	w := newWorld(t, bookie("k", ""), broker("a"), broker("b"), broker("c"))
	for range 3 {
		w.create(1, 1)
		w.assign()
	}
	topic := w.create(6, 1)
	w.assign()
	w.want("in all", w.shares(0), "a:3", "b:3", "c:3")
	w.want("of the topic", w.shares(topic), "a:2", "b:2", "c:2")

	w.kill("c")
	w.pass(silenceLimit)
	if moved := w.assign(); moved != 3 {
		t.Errorf("%d partitions moved, for a broker that had 3", moved)
	}
	w.want("of the topic, without c", w.shares(topic), "a:3", "b:3")
}

func TestABrokerOnItsWayOutKeepsWhatItHasAndGetsNoMore(t *testing.T) {
	w := newWorld(t, bookie("k", ""), broker("a"), broker("hung-up"), broker("leaving"))
	w.create(3, 1)
	w.assign()
	leaving := broker("leaving")
	leaving.Leaving = true
	w.join(leaving)
	w.kill("hung-up")
	w.create(3, 1)
	w.assign()
	w.want("owners", w.shares(0), "a:4", "hung-up:1", "leaving:1")

	w.kill("a")
	w.pass(silenceLimit)
	if moved := w.assign(); moved != 0 {
		t.Errorf("%d partitions moved, with nobody to take them", moved)
	}
}

func TestOnlyBrokersAndOrphansCallForAPlan(t *testing.T) {
	w := newWorld(t, bookie("k", ""))
	for _, step := range []struct {
		do   func()
		want bool
	}{
		{func() { w.create(1, 1) }, true},
		{func() { w.join(broker("a")) }, true},
		{func() { w.assign() }, false},
		{func() { w.open(w.state.Topics()[0].ID) }, false},
	} {
		before := w.state.Version()
		step.do()
		if update := w.machine.Since(before); unsettles(update) != step.want {
			t.Errorf("%v: want %v", update, step.want)
		}
	}
}

func (w *world) place(random *rand.Rand, replicas int32, avoid ...*metaapi.Member) []*metaapi.Member {
	topic := &metaapi.Topic{Replicas: replicas, Quorum: replicas/2 + 1}
	return place(topic, w.state.Nodes(metaapi.Role_BOOKIE), avoid, w.live, random)
}

// placed returns every bookie that a hundred write sets use between them.
func (w *world) placed(replicas int32, avoid ...*metaapi.Member) (ids []string) {
	random := rand.New(rand.NewPCG(1, 0))
	for range 100 {
		for _, m := range w.place(random, replicas, avoid...) {
			ids = append(ids, m.Bookie)
		}
	}
	slices.Sort(ids)
	return slices.Compact(ids)
}

func TestAWriteSetTakesOnlyBookiesThatCanWrite(t *testing.T) {
	full, leaving := bookie("full", ""), bookie("leaving", "")
	full.ReadOnly, leaving.Leaving = "disk full", true
	w := newWorld(t, bookie("a", ""), bookie("b", ""), bookie("dead", ""), bookie("hung-up", ""), full, leaving)
	w.kill("dead")
	w.pass(silenceLimit)
	w.kill("hung-up")
	w.want("with a choice", w.placed(2), "a", "b")
	w.want("without one", w.placed(5), "a", "b", "hung-up")
}

func TestAvoidedBookiesAreUsedOnlyForTheQuorum(t *testing.T) {
	w := newWorld(t, bookie("a", ""), bookie("b", ""), bookie("c", ""))
	b, c := &metaapi.Member{Bookie: "b", Run: 1}, &metaapi.Member{Bookie: "c", Run: 1}
	w.want("avoiding c", w.placed(3, c), "a", "b")
	w.want("avoiding an earlier run of c", w.placed(3, &metaapi.Member{Bookie: "c"}), "a", "b", "c")
	if set := w.place(rand.New(rand.NewPCG(1, 0)), 3, b, c); len(set) != 2 || set[0].Bookie != "a" {
		t.Errorf("avoiding b and c: %v", set)
	}
}

func TestAWriteSetSpansRacksAndFavoursFreeSpace(t *testing.T) {
	w := newWorld(t, bookie("roomy", "x"), bookie("tight", "x"), bookie("alone", "y"))
	w.beating["roomy"].FreeBytes, w.beating["tight"].FreeBytes, w.beating["alone"].FreeBytes = 3000, 1000, 1
	w.pass(tick)
	random, counts := rand.New(rand.NewPCG(1, 0)), make(map[string]int)
	for range 1000 {
		for _, m := range w.place(random, 2) {
			counts[m.Bookie]++
		}
	}
	if counts["alone"] != 1000 || counts["roomy"] < 700 || counts["roomy"] > 800 {
		t.Errorf("of 1000 write sets: %v", counts)
	}
}

func (w *world) claim(topic int64) *metaapi.Claim {
	return &metaapi.Claim{Topic: topic, Epoch: w.state.Partition(meta.PartitionKey{Topic: topic}).Epoch}
}

func (w *world) open(topic int64) int64 {
	w.Helper()
	return w.apply(&metaapi.Command{OpenLedger: &metaapi.OpenLedger{
		Claim: w.claim(topic), After: w.state.Partition(meta.PartitionKey{Topic: topic}).LastLedger, OffsetLimit: 100,
		WriteSet: w.place(rand.New(rand.NewPCG(1, 0)), w.state.Topic(topic).Replicas),
	}})
}

func (w *world) close(topic, ledger, length int64, holders ...string) {
	w.Helper()
	w.apply(&metaapi.Command{CloseLedger: &metaapi.CloseLedger{
		Claim: w.claim(topic), Ledger: ledger, Extent: &metaapi.Extent{Length: length}, Holders: holders,
	}})
}

func (w *world) problems(members ...consensus.Member) []string {
	return examine(w.state, members, "", w.live).Problems
}

func TestHealthSummarisesWhatIsNotServed(t *testing.T) {
	w := newWorld(t)
	w.want("when empty", w.problems(), "no broker is live", "no bookie is live")
	w.join(bookie("k", ""), broker("a"))
	topic := w.create(100, 1)
	w.want("before assignment", w.problems(), "100 partitions are without a live owner (first: topic t0, partition 0)")
	w.assign()
	ledger := w.open(topic)
	w.want("when served", w.problems())

	w.apply(&metaapi.Command{Assign: &metaapi.Assign{Claim: w.claim(topic), Owner: "a"}})
	w.want("in a takeover", w.problems(), "1 partition is being recovered (topic t0, partition 0)")
	w.close(topic, ledger, 0)
	w.kill("a")
	w.want("before any verdict", w.problems(), "no broker is live", "100 partitions are without a live owner (first: topic t0, partition 0)")
}

func TestHealthCountsTheCopiesThatCouldBeReliedOn(t *testing.T) {
	w := newWorld(t, bookie("k1", ""), bookie("k2", ""), broker("a"))
	topic := w.create(1, 2)
	w.assign()
	short := func(when string, want int64) {
		t.Helper()
		if got := examine(w.state, nil, "", w.live).UnderReplicated; got != want {
			t.Errorf("%s, %d ledgers are under-replicated, not %d", when, got, want)
		}
	}
	w.close(topic, w.open(topic), 0)
	w.close(topic, w.open(topic), 1, "k1", "k2")
	w.open(topic)
	short("at first", 0)
	w.close(topic, w.open(topic), 1, "k1")
	short("with a partial copy", 1)

	w.kill("k2")
	short("with a bookie down", 3)
	restarted := bookie("k2", "")
	restarted.Run++
	w.join(restarted)
	short("with the bookie at a new run", 2)
}

func TestHealthNeedsEveryMetastoreNodeLiveAndCaughtUp(t *testing.T) {
	w := newWorld(t, bookie("k", ""), broker("r"), peer("a1", "a"), peer("b1", "b"), peer("c1", "c"))
	members := []consensus.Member{{ID: "a1", Voter: true}, {ID: "b1", Voter: true}, {ID: "c1"}, {ID: "d1", Voter: true}}
	w.kill("a1")
	w.beating["b1"].Applied = 0
	w.pass(lagLimit * tick)
	w.want("problems", w.problems(members...),
		"the metastore node with id d1 has not been heard from",
		"metastore node a at a1 is not live",
		"metastore node b at b1 is catching up",
		"metastore node c at c1 is joining, and has no vote yet")
}
