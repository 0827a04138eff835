package control

import (
	"fmt"
	"maps"
	"slices"
	"testing"
	"time"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/metastore/internal/liveness"
	"github.com/quire-mq/quire/metastore/internal/simtest"
)

// assign gives out the partitions that lack a live owner, and returns how many there were.
func (w *world) assign() int {
	w.Helper()
	commands, _ := assignPartitions(w.view(), slices.Collect(w.view().Partitions()), oneRound)
	w.Apply(commands...)
	return len(commands)
}

// shares returns "owner:count" for the partitions of a topic, or of all if it is 0.
func (w *world) shares(topic int64) (shares []string) {
	counts := make(map[string]int)
	for p := range w.State.Partitions() {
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
	w := newWorld(t, simtest.Bookie("k", ""), simtest.Broker("a"), simtest.Broker("b"), simtest.Broker("c"))
	for range 3 {
		w.Create(1, 1)
		w.assign()
	}
	topic := w.Create(6, 1)
	w.assign()
	w.Want("in all", w.shares(0), "a:3", "b:3", "c:3")
	w.Want("of the topic", w.shares(topic), "a:2", "b:2", "c:2")

	w.Kill("c")
	w.Pass(liveness.SilenceLimit)
	if moved := w.assign(); moved != 3 {
		t.Errorf("%d partitions moved, for a broker that had 3", moved)
	}
	w.Want("of the topic, without c", w.shares(topic), "a:3", "b:3")
}

func TestOrphansGoARoundAtATimeAndOneThatIsReleasedGoesAtOnce(t *testing.T) {
	w := newWorld(t, simtest.Bookie("k", ""), simtest.Broker("a"))
	topic := w.Create(2*orphansPerRound+2, 1)
	w.assign()
	w.Join(simtest.Broker("b"))
	w.Kill("a")
	w.Pass(liveness.SilenceLimit)
	if commands, _ := assignPartitions(w.view(), w.State.PartitionsOf(topic), allIfOneRound); len(commands) > 0 {
		t.Errorf("%d orphans were given out before the grace", len(commands))
	}
	w.assign()
	w.Want("after a round", w.shares(0), "a:1026", "b:1024")

	last := w.State.PartitionsOf(topic)[2*orphansPerRound+1]
	w.Apply(&metaapi.Command{Assign: &metaapi.Assign{Claim: claimOf(last)}})
	commands, orphansLeft := assignPartitions(w.view(), w.State.PartitionsOf(topic), noOrphans)
	if len(commands) != 1 || commands[0].Assign.Claim.Partition != last.ID || !orphansLeft {
		t.Fatalf("between rounds, the commands are %v, and orphansLeft is %v", commands, orphansLeft)
	}
	w.Apply(commands...)

	restarted := simtest.Broker("restarted")
	restarted.Address = "a"
	w.Join(restarted)
	w.Want("obsolete while it has orphans", obsoleteNodes(w.view()))
	w.assign()
	w.Want("obsolete", obsoleteNodes(w.view()), "a")
	w.Want("after another round", w.shares(0), "b:1025", "restarted:1025")
}

func TestABrokerOnItsWayOutKeepsWhatItHasAndGetsNoMore(t *testing.T) {
	w := newWorld(t, simtest.Bookie("k", ""), simtest.Broker("a"), simtest.Broker("disconnected"), simtest.Broker("leaving"))
	w.Create(3, 1)
	w.assign()
	leaving := simtest.Broker("leaving")
	leaving.Leaving = true
	w.Join(leaving)
	w.Kill("disconnected")
	w.Create(3, 1)
	w.assign()
	w.Want("owners", w.shares(0), "a:4", "disconnected:1", "leaving:1")

	w.Kill("a")
	w.Pass(liveness.SilenceLimit)
	if moved := w.assign(); moved != 0 {
		t.Errorf("%d partitions moved, with nobody to take them", moved)
	}
}

func TestOnlyBrokersAndOrphansCallForAPlan(t *testing.T) {
	w := newWorld(t, simtest.Bookie("k", ""))
	for _, step := range []struct {
		do   func()
		want bool
	}{
		{func() { w.Create(1, 1) }, true},
		{func() { w.Join(simtest.Broker("a")) }, true},
		{func() { w.assign() }, false},
		{func() { w.Open("k") }, false},
	} {
		before := w.State.Version()
		step.do()
		if update := w.Machine.Since(before); reviewFor(update).mayAssign() != step.want {
			t.Errorf("%v: want %v", update, step.want)
		}
	}
}

// A balancerWorld is a world with a balancer, and owners that hand over a tick after they are asked.
type balancerWorld struct {
	*world
	balancer balancer
	seen     int64
	// ownersIgnore keeps owners from ever handing over.
	ownersIgnore bool
	// moves counts the moves begun, and peak is the most that there were at once.
	moves, peak int
}

func newBalancerWorld(t *testing.T, brokers []string, topics ...int32) *balancerWorld {
	t.Helper()
	b := &balancerWorld{world: newWorld(t, simtest.Bookie("k", ""))}
	for _, id := range brokers {
		b.Join(simtest.Broker(id))
	}
	for _, partitions := range topics {
		b.Create(partitions, 1)
		b.assign()
	}
	return b
}

func (b *balancerWorld) run(d time.Duration) {
	b.Helper()
	for end := b.Now.Add(d); b.Now.Before(end); {
		b.Pass(simtest.Tick)
		var handovers []*metaapi.Command
		for p := range b.State.Partitions() {
			if p.NextOwner != "" && !b.ownersIgnore {
				handovers = append(handovers, &metaapi.Command{Assign: &metaapi.Assign{Claim: claimOf(p), Owner: p.NextOwner}})
			}
		}
		b.peak = max(b.peak, len(handovers))
		b.Apply(handovers...)
		if reviewFor(b.Machine.Since(b.seen)).mayAssign() {
			b.assign()
		}
		b.balancer.due = b.balancer.due || reviewFor(b.Machine.Since(b.seen)).balance
		b.seen = b.State.Version()
		if r := b.balancer.gather(b.view()); r != nil {
			commands := b.balancer.plan(r, b.Now)
			for _, c := range commands {
				if c.Move != nil {
					b.moves++
				}
			}
			b.Apply(commands...)
		}
	}
}

// wantMoves runs for a while, and checks how many moves were begun meanwhile.
func (b *balancerWorld) wantMoves(d time.Duration, want int) {
	b.Helper()
	b.moves = 0
	if b.run(d); b.moves != want {
		b.Errorf("%d moves were begun in %v, not %d", b.moves, d, want)
	}
}

func TestANewBrokerTakesItsShareOfEachTopicOnceStable(t *testing.T) {
	b := newBalancerWorld(t, []string{"a", "b"}, 6, 12, 1, 1, 1)
	b.Join(simtest.Broker("c"))
	b.wantMoves(liveness.StableTime-simtest.Tick, 0)
	b.wantMoves(time.Second, 7)
	b.Want("in all", b.shares(0), "a:7", "b:7", "c:7")
	b.Want("of the first topic", b.shares(b.State.Topics()[0].ID), "a:2", "b:2", "c:2")
	b.Want("of the second", b.shares(b.State.Topics()[1].ID), "a:4", "b:4", "c:4")
	if b.State.Node("c").Rebalancing || b.balancer.gather(b.view()) != nil {
		t.Error("the balancer is not at rest")
	}
}

func TestBrokersThatJoinTogetherMoveNoPartitionTwiceAndFewAtOnce(t *testing.T) {
	b := newBalancerWorld(t, []string{"a"}, 1000)
	b.Join(simtest.Broker("b"))
	b.run(time.Second)
	b.Join(simtest.Broker("c"))
	b.wantMoves(5*time.Second, 666)
	b.Want("owners", b.shares(0), "a:334", "b:333", "c:333")
	if b.peak != minMoving {
		t.Errorf("%d partitions moved at once", b.peak)
	}
}

func TestAnOperatorsMoveOutlastsANewLeader(t *testing.T) {
	b := newBalancerWorld(t, []string{"a", "b"}, 4)
	for p := range b.State.Partitions() {
		b.Apply(&metaapi.Command{Move: &metaapi.Move{Claim: claimOf(p), NextOwner: "a"}})
	}
	b.wantMoves(10*time.Second, 0)
	b.NewLeader()
	b.balancer, b.seen = balancer{}, 0
	b.wantMoves(10*time.Second, 0)
	b.Want("owners", b.shares(0), "a:4")
}

func TestABrokerThatKeepsDyingWaitsLongerEachTime(t *testing.T) {
	b := newBalancerWorld(t, []string{"a"}, 4)
	for life, wait := range []time.Duration{liveness.StableTime, 2 * liveness.StableTime, 4 * liveness.StableTime} {
		again := simtest.Broker(fmt.Sprint("b", life))
		again.Address = "b"
		b.Join(again)
		b.wantMoves(wait-simtest.Tick, 0)
		b.wantMoves(time.Second, 2)
		b.Kill(again.ID)
		b.run(time.Second)
	}
}

func TestAnOwnerThatDoesNotHandOverIsOverruled(t *testing.T) {
	b := newBalancerWorld(t, []string{"a", "b"}, 2)
	b.ownersIgnore = true
	b.Drain("a", false)
	b.run(handoverLimit)
	b.Want("before the limit", b.shares(0), "a:1", "b:1")
	b.run(2 * simtest.Tick)
	b.Want("after it", b.shares(0), "b:2")
}

func TestANextOwnerThatDiesIsReplaced(t *testing.T) {
	for _, want := range []string{"a", "c"} {
		b := newBalancerWorld(t, []string{"a", "b", "c"}, 1)
		b.ownersIgnore = true
		key := meta.PartitionKey{Topic: b.State.Topics()[0].ID}
		b.Apply(&metaapi.Command{Move: &metaapi.Move{Claim: b.Claim(), NextOwner: "b"}})
		if want == "c" {
			b.Drain("a", false)
		}
		b.Kill("b")
		b.run(2 * liveness.DisconnectLimit)
		b.Want("the next owner", []string{b.State.Partition(key).NextOwner}, want)
	}
}

func TestADrainingBrokerIsEmptiedAndTakesItsShareBackOnCancel(t *testing.T) {
	b := newBalancerWorld(t, []string{"a", "b", "c"}, 6)
	b.Drain("a", false)
	if d := drainProgress(b.view(), simtest.Broker("a")); d.Done || d.Remaining != 2 {
		t.Errorf("at first: %v", d)
	}
	b.Create(6, 1)
	b.wantMoves(time.Second, 2)
	b.Want("owners", b.shares(0), "b:6", "c:6")
	if d := drainProgress(b.view(), simtest.Broker("a")); !d.Done {
		t.Errorf("at last: %v", d)
	}
	b.Drain("a", true)
	b.wantMoves(2*liveness.StableTime, 4)
}
