package queue

import (
	"context"
	"log/slog"
	"sync"

	"github.com/quire-mq/quire/broker/internal/clock"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
)

// Topics reads and writes partitions, wherever they are.
type Topics interface {
	Fetch(context.Context, *brokerapi.FetchRequest) (*brokerapi.FetchResponse, error)
	Produce(context.Context, *brokerapi.ProduceRequest) ([]*brokerapi.Receipt, error)
}

// Host is what all of a broker's coordinators share.
type Host struct {
	// Broker is this broker's id.
	Broker string
	Mirror *meta.Mirror
	Clock  *clock.Clock
	Topics Topics
	Logger *slog.Logger
}

// A Set runs a Coordinator for each queue whose topic's partition 0 this broker owns.
type Set struct {
	host Host
	wg   sync.WaitGroup

	mu           sync.RWMutex
	coordinators map[int64]*Coordinator
}

// NewSet returns an empty set.
func NewSet(host Host) *Set { return &Set{host: host, coordinators: make(map[int64]*Coordinator)} }

// Get returns the coordinator of a queue, if it is this broker.
func (s *Set) Get(queue int64) *Coordinator {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return s.coordinators[queue]
}

// Observe brings the set in line with an update that state has just merged.
// The coordinators that it starts run until ctx ends, at the latest.
func (s *Set) Observe(ctx context.Context, state *meta.State, update *metaapi.Update) {
	s.mu.Lock()
	defer s.mu.Unlock()
	all := update.Full
	for _, change := range update.Changes {
		switch {
		case change.Queue != nil:
			s.reconcile(ctx, state, change.Queue.ID)
		case change.RemovedQueue != nil:
			s.reconcile(ctx, state, *change.RemovedQueue)
		case change.Partition != nil:
			// Only a topic that has been resized has cuts to pass.
			all = all || change.Partition.ID == 0 || change.Partition.Layout > 1
		}
	}
	if !all {
		return
	}
	for id := range s.coordinators {
		s.reconcile(ctx, state, id)
	}
	for _, q := range state.Queues() {
		s.reconcile(ctx, state, q.ID)
	}
}

// StartOnTime waits for the cluster time, and starts the coordinators that were held back for want of it. They need
// it to tell when retries are due.
func (s *Set) StartOnTime(ctx context.Context) {
	select {
	case <-s.host.Clock.Ready():
		s.host.Mirror.View(func(state *meta.State) { s.Observe(ctx, state, &metaapi.Update{Full: true}) })
	case <-ctx.Done():
	}
}

func (s *Set) reconcile(ctx context.Context, state *meta.State, id int64) {
	q, c := state.Queue(id), s.coordinators[id]
	var seat *metaapi.Partition
	if q != nil {
		seat = state.Partition(meta.PartitionKey{Topic: q.Topic})
	}
	mine := seat != nil && seat.Owner == s.host.Broker
	if c != nil && mine && c.claim.Epoch == seat.Epoch {
		c.poke()
		return
	}
	if c != nil {
		c.depose()
		delete(s.coordinators, id)
	}
	if mine && s.host.Clock.IsReady() {
		var run func()
		s.coordinators[id], run = newCoordinator(ctx, &s.host, state, q, seat)
		s.wg.Go(run)
	}
}

// Wait returns once every coordinator has stopped. Call it after the last Observe.
func (s *Set) Wait() { s.wg.Wait() }
