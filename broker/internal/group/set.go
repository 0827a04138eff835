package group

import (
	"context"
	"log/slog"
	"sync"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
)

// Host is what all of a broker's coordinators share.
type Host struct {
	// Broker and Address are this broker's.
	Broker, Address string
	Mirror          *meta.Mirror
	Logger          *slog.Logger

	plans, expired prometheus.Counter
}

// A Set runs a Coordinator for each group that the metadata gives this broker.
type Set struct {
	host Host
	wg   sync.WaitGroup

	mu           sync.RWMutex
	coordinators map[int64]*Coordinator
}

// NewSet returns an empty set. The registerer may be nil.
func NewSet(host Host, registerer prometheus.Registerer) *Set {
	metrics := promauto.With(registerer)
	host.plans = metrics.NewCounter(prometheus.CounterOpts{Name: "quire_broker_group_plans_total", Help: "Plans made for groups."})
	host.expired = metrics.NewCounter(prometheus.CounterOpts{Name: "quire_broker_expired_members_total", Help: "Members removed for their silence."})
	return &Set{host: host, coordinators: make(map[int64]*Coordinator)}
}

// Get returns the coordinator of a group, if it is this broker.
func (s *Set) Get(group int64) *Coordinator {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return s.coordinators[group]
}

// Observe brings the set in line with an update that state has just merged.
// The coordinators that it starts run until ctx ends, at the latest.
func (s *Set) Observe(ctx context.Context, state *meta.State, update *metaapi.Update) {
	s.mu.Lock()
	defer s.mu.Unlock()
	all := update.Full
	for _, change := range update.Changes {
		switch {
		case change.Group != nil:
			s.reconcile(ctx, state, change.Group.ID)
		case change.Cursor != nil:
			s.reconcile(ctx, state, change.Cursor.Group)
		case change.RemovedGroup != nil, change.Topic != nil, change.RemovedTopic != nil:
			all = true
		case change.Partition != nil:
			// Only a topic that has been resized has cuts to pass and partitions that go.
			all = all || change.Partition.Layout > 1
		}
	}
	if all {
		for id := range s.coordinators {
			s.reconcile(ctx, state, id)
		}
	}
}

func (s *Set) reconcile(ctx context.Context, state *meta.State, id int64) {
	g, c := state.Group(id), s.coordinators[id]
	mine := g != nil && g.Coordinator == s.host.Broker
	if c != nil && mine && c.epoch == g.Epoch {
		c.poke()
		return
	}
	if c != nil {
		c.depose()
		delete(s.coordinators, id)
	}
	if mine {
		ctx, depose := context.WithCancel(ctx)
		c := &Coordinator{
			host: &s.host, name: g.Name, id: id, epoch: g.Epoch, depose: depose, done: ctx.Done(),
			stale: make(chan struct{}, 1), changed: make(chan struct{}), pulses: make(map[string]Pulse),
		}
		s.coordinators[id] = c
		s.wg.Go(func() { c.run(ctx) })
	}
}

// Wait returns once every coordinator has stopped. Call it after the last Observe.
func (s *Set) Wait() { s.wg.Wait() }
