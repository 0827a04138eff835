package partition

import (
	"cmp"
	"context"
	"sync/atomic"

	"golang.org/x/sync/semaphore"

	"github.com/quire-mq/quire/broker/internal/owned"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/telemetry"
)

// A Set runs a Partition for each partition that the metadata gives this broker.
type Set struct {
	shared  *shared
	owned   owned.Set[meta.PartitionKey, Partition]
	traffic telemetry.Named[traffic]
	leaving atomic.Bool
}

// NewSet returns an empty set.
func NewSet(config *Config) *Set {
	turnLimit := config.Mirror.ShortenInTests(stallTimeout)
	return &Set{shared: &shared{
		Config: config, scheduler: scheduler{turnLimit: turnLimit},
		compacting: semaphore.NewWeighted(1), erasing: semaphore.NewWeighted(maxErasing),
	}}
}

// Get returns a partition that this broker owns, or nil.
func (s *Set) Get(key meta.PartitionKey) *Partition { return s.owned.Get(key) }

// Has reports whether p is still the current epoch of its partition.
func (s *Set) Has(p *Partition) bool { return s.Get(p.key()) == p }

// Len returns how many partitions this broker owns.
func (s *Set) Len() int { return s.owned.Len() }

// Observe brings the set in line with an update from the metastore, which is already part of state. The partitions that
// it starts run until ctx ends, at the latest.
func (s *Set) Observe(ctx context.Context, state *meta.State, update *metaapi.Update) {
	topicRemoved, bookiesChanged := update.Full, update.Full
	participating := make(map[meta.PartitionKey]bool)
	for _, change := range update.Changes {
		switch {
		case change.Partition != nil:
			s.reconcile(ctx, state, meta.KeyOf(change.Partition))
		case change.Participant != nil || change.RemovedParticipant != nil:
			participating[meta.ParticipantKey(cmp.Or(change.Participant, change.RemovedParticipant))] = true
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
	if update.Full {
		for p := range state.Partitions() {
			s.reconcile(ctx, state, meta.KeyOf(p))
		}
	}
	// By now each partition whose epoch has passed has been stopped, so none takes a later owner's changes for its own.
	for key := range participating {
		if p := s.owned.Get(key); p != nil {
			p.observeParticipants(state)
		}
	}
	if topicRemoved {
		s.traffic.Prune(func(topic string) bool { return state.TopicNamed(topic) != nil })
	}
	if !topicRemoved && !bookiesChanged {
		return
	}
	for _, key := range s.owned.Keys() {
		if update.Full || state.Topic(key.Topic) == nil {
			s.reconcile(ctx, state, key)
		}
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
		counters := s.traffic.Of(topic.Name, func(string) *traffic { return new(traffic) })
		return startPartition(ctx, s.shared, topic, record, counters), nil
	})
	p.observeParticipants(state)
	if s.leaving.Load() || record.NextOwner != "" || p.layout != topic.Layout {
		p.handOver()
	}
	if record.Cleaning != nil {
		// A truncation holds as soon as the mirror has it.
		p.log.advanceStart(record.StartOffset)
		s.notify(key)
	}
}

// notify tells a partition, if it is owned, to look again at the bookies and its topic.
func (s *Set) notify(key meta.PartitionKey) {
	if p := s.owned.Get(key); p != nil {
		p.review()
		p.trimming.wakeInTurn()
	}
}

// Leave makes every partition finish its writes and hand over, including any that the broker is given later.
func (s *Set) Leave() {
	// The flag is set first, so a partition that starts meanwhile is either listed here or sees the flag.
	s.leaving.Store(true)
	for _, p := range s.owned.Values() {
		p.handOver()
	}
}

// Wait returns once every partition has stopped. Call it after the last Observe.
func (s *Set) Wait() { s.shared.epochs.Wait() }
