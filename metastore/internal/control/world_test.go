package control

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/node"
	"github.com/quire-mq/quire/metastore/internal/machine"
)

// A world is a real state machine and a leader's memory, under a made-up clock.
type world struct {
	testing.TB
	machine *machine.Machine
	state   *meta.State
	live    *liveness
	now     time.Time
	// beating holds the heartbeats that are repeated as time passes.
	beating map[string]*metaapi.Heartbeat
	links   map[string]chan struct{}
}

func newWorld(tb testing.TB, nodes ...*metaapi.Node) *world {
	tb.Helper()
	w := &world{TB: tb, machine: machine.New(), now: time.Unix(0, 0), beating: map[string]*metaapi.Heartbeat{}, links: map[string]chan struct{}{}}
	w.state, w.live = w.machine.State(), newLiveness(w.now)
	w.apply(raiseFormat())
	w.join(nodes...)
	return w
}

func broker(id string) *metaapi.Node {
	return &metaapi.Node{ID: id, Role: metaapi.Role_BROKER, Address: id, Format: node.Format}
}

func bookie(id, rack string) *metaapi.Node {
	return &metaapi.Node{ID: id, Role: metaapi.Role_BOOKIE, Address: id, Rack: rack, Run: 1, Format: node.Format}
}

func peer(id, name string) *metaapi.Node {
	return &metaapi.Node{ID: id, Role: metaapi.Role_METASTORE, Address: id, Name: name, Format: node.Format}
}

// apply returns the result of the last of some commands, which must all be accepted.
func (w *world) apply(commands ...*metaapi.Command) (result int64) {
	w.Helper()
	for _, outcome := range w.machine.Apply(commands).Outcomes {
		if outcome.Refusal != nil {
			w.Fatal(outcome.Refusal)
		}
		result = outcome.Value
	}
	return result
}

// join starts nodes heartbeating. A metastore node keeps up until told otherwise.
func (w *world) join(nodes ...*metaapi.Node) {
	w.Helper()
	for _, n := range nodes {
		w.beating[n.ID], w.links[n.ID] = &metaapi.Heartbeat{Node: n, Applied: 1 << 40}, make(chan struct{})
		w.apply(&metaapi.Command{RegisterNode: &metaapi.Register{Node: n}})
		w.beat(n.ID)
	}
}

func (w *world) beat(id string) { w.live.hear(w.beating[id], w.links[id], w.state.Version(), w.now) }

func (w *world) freeze(id string) { delete(w.beating, id) }

func (w *world) kill(id string) {
	w.freeze(id)
	close(w.links[id])
}

// pass lets time go by, tick by tick, and returns the nodes found dead meanwhile.
func (w *world) pass(d time.Duration) (dead []string) {
	w.Helper()
	for end := w.now.Add(d); w.now.Before(end); {
		w.now = w.now.Add(tick)
		for id := range w.beating {
			w.beat(id)
		}
		for _, n := range w.live.judge(allNodes(w.state), w.now) {
			w.apply(&metaapi.Command{MarkDead: &metaapi.MarkDead{Node: n.ID}})
			dead = append(dead, n.ID)
		}
	}
	return dead
}

func (w *world) create(partitions, replicas int32) int64 {
	w.Helper()
	topic := &metaapi.Topic{Name: fmt.Sprint("t", len(w.state.Topics())), Partitions: partitions, Replicas: replicas, Quorum: replicas/2 + 1}
	return w.apply(&metaapi.Command{CreateTopic: &metaapi.CreateTopic{Topic: topic}})
}

func (w *world) want(what string, got []string, want ...string) {
	w.Helper()
	if !slices.Equal(got, want) {
		w.Errorf("%s: got %q, want %q", what, got, want)
	}
}
