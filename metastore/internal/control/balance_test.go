package control

import (
	"fmt"
	"testing"
	"time"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
)

// A brokerage is a world with a balancer, and owners that hand over a tick after they are asked.
type brokerage struct {
	*world
	balancer balancer
	seen     int64
	// stubborn owners never hand over.
	stubborn bool
	// moves counts the heirs named, and peak is the most that there were at once.
	moves, peak int
}

func newBrokerage(t *testing.T, brokers []string, topics ...int32) *brokerage {
	t.Helper()
	b := &brokerage{world: newWorld(t, bookie("k", ""))}
	for _, id := range brokers {
		b.join(broker(id))
	}
	for _, partitions := range topics {
		b.create(partitions, 1)
		b.assign()
	}
	return b
}

func (b *brokerage) run(d time.Duration) {
	b.Helper()
	for end := b.now.Add(d); b.now.Before(end); {
		b.pass(tick)
		var handovers []*metaapi.Command
		for p := range b.state.Partitions() {
			if p.NextOwner != "" && !b.stubborn {
				handovers = append(handovers, &metaapi.Command{Assign: &metaapi.Assign{Claim: claimOf(p), Owner: p.NextOwner}})
			}
		}
		b.peak = max(b.peak, len(handovers))
		b.apply(handovers...)
		if update := b.machine.Since(b.seen); unsettles(update) {
			b.assign()
		}
		b.balancer.due = b.balancer.due || stirs(b.machine.Since(b.seen))
		b.seen = b.state.Version()
		if r := b.balancer.survey(b.state, b.live, b.now); r != nil {
			commands := b.balancer.plan(r, b.now)
			for _, c := range commands {
				if c.Move != nil {
					b.moves++
				}
			}
			b.apply(commands...)
		}
	}
}

// wantMoves runs for a while, and checks how many heirs were named meanwhile.
func (b *brokerage) wantMoves(d time.Duration, want int) {
	b.Helper()
	b.moves = 0
	if b.run(d); b.moves != want {
		b.Errorf("%d heirs were named in %v, not %d", b.moves, d, want)
	}
}

func (w *world) drain(id string, cancel bool) {
	w.Helper()
	w.apply(&metaapi.Command{Drain: &metaapi.Drain{Node: id, Cancel: cancel}})
}

func TestANewBrokerTakesItsShareOfEachTopicOnceSteady(t *testing.T) {
	b := newBrokerage(t, []string{"a", "b"}, 6, 12, 1, 1, 1)
	b.join(broker("c"))
	b.wantMoves(steadyTime-tick, 0)
	b.wantMoves(time.Second, 7)
	b.want("in all", b.shares(0), "a:7", "b:7", "c:7")
	b.want("of the first topic", b.shares(b.state.Topics()[0].ID), "a:2", "b:2", "c:2")
	b.want("of the second", b.shares(b.state.Topics()[1].ID), "a:4", "b:4", "c:4")
	if b.state.Node("c").Rebalancing || b.balancer.survey(b.state, b.live, b.now) != nil {
		t.Error("the balancer is not at rest")
	}
}

func TestBrokersThatJoinTogetherMoveNoPartitionTwiceAndFewAtOnce(t *testing.T) {
	b := newBrokerage(t, []string{"a"}, 1000)
	b.join(broker("b"))
	b.run(time.Second)
	b.join(broker("c"))
	b.wantMoves(5*time.Second, 666)
	b.want("owners", b.shares(0), "a:334", "b:333", "c:333")
	if b.peak != movingLimit {
		t.Errorf("%d partitions moved at once", b.peak)
	}
}

func TestAnOperatorsMoveOutlastsANewLeader(t *testing.T) {
	b := newBrokerage(t, []string{"a", "b"}, 4)
	for p := range b.state.Partitions() {
		b.apply(&metaapi.Command{Move: &metaapi.Move{Claim: claimOf(p), NextOwner: "a"}})
	}
	b.wantMoves(10*time.Second, 0)
	b.live, b.balancer, b.seen = newLiveness(b.now), balancer{}, 0
	b.wantMoves(10*time.Second, 0)
	b.want("owners", b.shares(0), "a:4")
}

func TestABrokerThatKeepsDyingWaitsLongerEachTime(t *testing.T) {
	b := newBrokerage(t, []string{"a"}, 4)
	for life, wait := range []time.Duration{steadyTime, 2 * steadyTime, 4 * steadyTime} {
		again := broker(fmt.Sprint("b", life))
		again.Address = "b"
		b.join(again)
		b.wantMoves(wait-tick, 0)
		b.wantMoves(time.Second, 2)
		b.kill(again.ID)
		b.run(time.Second)
	}
}

func TestAnOwnerThatDoesNotHandOverIsOverruled(t *testing.T) {
	b := newBrokerage(t, []string{"a", "b"}, 2)
	b.stubborn = true
	b.drain("a", false)
	b.run(handoverLimit)
	b.want("before the limit", b.shares(0), "a:1", "b:1")
	b.run(2 * tick)
	b.want("after it", b.shares(0), "b:2")
}

func TestAnHeirThatDiesIsReplaced(t *testing.T) {
	for _, want := range []string{"a", "c"} {
		b := newBrokerage(t, []string{"a", "b", "c"}, 1)
		b.stubborn = true
		key := meta.PartitionKey{Topic: b.state.Topics()[0].ID}
		b.apply(&metaapi.Command{Move: &metaapi.Move{Claim: b.claim(key.Topic), NextOwner: "b"}})
		if want == "c" {
			b.drain("a", false)
		}
		b.kill("b")
		b.run(2 * hangUpLimit)
		b.want("the heir", []string{b.state.Partition(key).NextOwner}, want)
	}
}

func TestADrainingBrokerIsEmptiedAndTakesItsShareBackOnCancel(t *testing.T) {
	b := newBrokerage(t, []string{"a", "b", "c"}, 6)
	b.drain("a", false)
	if d := drainProgress(b.state, nil, broker("a"), b.live); d.Done || d.Remaining != 2 {
		t.Errorf("at first: %v", d)
	}
	b.create(6, 1)
	b.wantMoves(time.Second, 2)
	b.want("owners", b.shares(0), "b:6", "c:6")
	if d := drainProgress(b.state, nil, broker("a"), b.live); !d.Done {
		t.Errorf("at last: %v", d)
	}
	b.drain("a", true)
	b.wantMoves(2*steadyTime, 4)
}
