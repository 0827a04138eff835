package partition

import (
	"context"
	"maps"
	"slices"
	"sync"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
)

// A Set runs a Partition for each one that the metadata gives this broker.
type Set struct {
	host    *Host
	wg      sync.WaitGroup
	traffic topicTraffic

	mu      sync.RWMutex
	owned   map[meta.PartitionKey]*Partition
	leaving bool
}

// NewSet returns an empty set.
func NewSet(host *Host) *Set {
	return &Set{host: host, owned: make(map[meta.PartitionKey]*Partition)}
}

// Get returns a partition that this broker owns, or nil.
func (s *Set) Get(key meta.PartitionKey) *Partition {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return s.owned[key]
}

// Has reports whether p is still the current epoch of its partition.
func (s *Set) Has(p *Partition) bool { return s.Get(p.key()) == p }

// Len returns how many partitions this broker owns.
func (s *Set) Len() int {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return len(s.owned)
}

func (s *Set) all() []*Partition {
	s.mu.RLock()
	defer s.mu.RUnlock()
	return slices.Collect(maps.Values(s.owned))
}

// Observe brings the set in line with an update that state has just merged.
// The partitions that it starts run until ctx ends, at the latest.
func (s *Set) Observe(ctx context.Context, state *meta.State, update *metaapi.Update) {
	s.mu.Lock()
	defer s.mu.Unlock()
	sweep, review := update.Full, update.Full
	for _, change := range update.Changes {
		switch {
		case change.Partition != nil:
			s.reconcile(ctx, state, meta.KeyOf(change.Partition))
		case change.Topic != nil:
			for id := range change.Topic.Width {
				s.reconcile(ctx, state, meta.PartitionKey{Topic: change.Topic.ID, Partition: id})
				s.alert(meta.PartitionKey{Topic: change.Topic.ID, Partition: id})
			}
		case change.Ledger != nil && change.Ledger.Roll:
			s.alert(meta.PartitionKey{Topic: change.Ledger.Topic, Partition: change.Ledger.Partition})
		case change.RemovedTopic != nil:
			sweep = true
		case change.RemovedNode != nil, change.Node != nil && change.Node.Role == metaapi.Role_BOOKIE:
			review = true
		}
	}
	if sweep {
		s.traffic.prune(state)
	}
	if !sweep && !review {
		return
	}
	for key := range s.owned {
		if s.reconcile(ctx, state, key); review {
			s.alert(key)
		}
	}
}

// alert has a partition, if it is owned, look again at the bookies and its topic.
func (s *Set) alert(key meta.PartitionKey) {
	if p := s.owned[key]; p != nil {
		p.review.raise()
		p.untidy.raise()
	}
}

func (s *Set) reconcile(ctx context.Context, state *meta.State, key meta.PartitionKey) {
	record, p := state.Partition(key), s.owned[key]
	mine := record != nil && record.Owner == s.host.Broker
	if p != nil && (!mine || p.claim.Epoch != record.Epoch) {
		p.depose()
		delete(s.owned, key)
		p = nil
	}
	if !mine {
		return
	}
	if p == nil {
		var run func()
		p, run = newPartition(ctx, s.host, state.Topic(key.Topic), record)
		p.traffic = s.traffic.of(state.Topic(key.Topic).Name)
		s.owned[key] = p
		s.wg.Go(run)
	}
	if s.leaving || record.Heir != "" || p.layout != state.Topic(key.Topic).Layout {
		p.resign()
	}
}

// Leave has every partition finish its writes and hand over, and any that is
// given later too.
func (s *Set) Leave() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.leaving = true
	for _, p := range s.owned {
		p.resign()
	}
}

// Wait returns once every partition has stopped. Call it after the last Observe.
func (s *Set) Wait() { s.wg.Wait() }
