package partition

import (
	"context"
	"sync/atomic"

	"github.com/quire-mq/quire/broker/internal/owned"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
)

// A Set runs a Partition for each one that the metadata gives this broker.
type Set struct {
	shared  *shared
	owned   owned.Set[meta.PartitionKey, Partition]
	traffic topicTraffic
	leaving atomic.Bool
}

// NewSet returns an empty set.
func NewSet(config *Config) *Set { return &Set{shared: &shared{Config: config}} }

// Get returns a partition that this broker owns, or nil.
func (s *Set) Get(key meta.PartitionKey) *Partition { return s.owned.Get(key) }

// Has reports whether p is still the current epoch of its partition.
func (s *Set) Has(p *Partition) bool { return s.Get(p.key()) == p }

// Len returns how many partitions this broker owns.
func (s *Set) Len() int { return s.owned.Len() }

func (s *Set) all() []*Partition { return s.owned.Values() }

// Observe brings the set in line with an update that state has just merged.
// The partitions that it starts run until ctx ends, at the latest.
func (s *Set) Observe(ctx context.Context, state *meta.State, update *metaapi.Update) {
	topicRemoved, bookiesChanged := update.Full, update.Full
	for _, change := range update.Changes {
		switch {
		case change.Partition != nil:
			s.reconcile(ctx, state, meta.KeyOf(change.Partition))
		case change.Topic != nil:
			for id := range change.Topic.Width {
				key := meta.PartitionKey{Topic: change.Topic.ID, Partition: id}
				s.reconcile(ctx, state, key)
				s.notify(key)
			}
		case change.Ledger != nil && change.Ledger.Roll:
			s.notify(meta.PartitionKey{Topic: change.Ledger.Topic, Partition: change.Ledger.Partition})
		case change.RemovedTopic != nil:
			topicRemoved = true
		case change.RemovedNode != nil, change.Node != nil && change.Node.Role == metaapi.Role_BOOKIE:
			bookiesChanged = true
		}
	}
	if topicRemoved {
		s.traffic.prune(state)
	}
	if !topicRemoved && !bookiesChanged {
		return
	}
	for _, key := range s.owned.Keys() {
		s.reconcile(ctx, state, key)
		if bookiesChanged {
			s.notify(key)
		}
	}
}

// reconcile starts, stops or hands over one partition, as its record requires.
func (s *Set) reconcile(ctx context.Context, state *meta.State, key meta.PartitionKey) {
	record := state.Partition(key)
	if record == nil || record.Owner != s.shared.Broker {
		s.owned.Remove(key)
		return
	}
	topic := state.Topic(key.Topic)
	p := s.owned.Ensure(ctx, key, record.Epoch, func(ctx context.Context) (*Partition, func()) {
		p, run := newPartition(ctx, s.shared, topic, record)
		p.traffic = s.traffic.of(topic.Name)
		return p, run
	})
	if s.leaving.Load() || record.NextOwner != "" || p.layout != topic.Layout {
		p.handOver()
	}
}

// notify has a partition, if it is owned, look again at the bookies and its topic.
func (s *Set) notify(key meta.PartitionKey) {
	if p := s.owned.Get(key); p != nil {
		p.metadataChanged.Notify()
		p.trimDue.Notify()
	}
}

// Leave has every partition finish its writes and hand over, including any that the broker is given later.
func (s *Set) Leave() {
	// The flag is set first, so a partition that starts meanwhile is either listed here or sees the flag.
	s.leaving.Store(true)
	for _, p := range s.all() {
		p.handOver()
	}
}

// Wait returns once every partition has stopped. Call it after the last Observe.
func (s *Set) Wait() { s.owned.Wait() }
