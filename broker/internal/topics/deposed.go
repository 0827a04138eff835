package topics

// This file works out until when a deposed owner may be serving a topic's messages.

import (
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/quire-mq/quire/broker/internal/partition"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
)

// ownerChanges remembers when this broker's mirror last showed a change of owner in each topic. An old owner can renew
// its read lease with the metastore until its epoch ends, and with the bookies until its ledgers are fenced, so a
// change lasts until those are closed. The metadata does not say whether the owner handed over, so every change counts.
type ownerChanges struct {
	// mu is taken inside the mirror's lock.
	mu sync.Mutex
	// sequence is the cluster's at the last update. An epoch above it is new.
	sequence int64
	// seenAt is by topic id.
	seenAt map[int64]time.Time
	// recovering holds the partitions that had a ledger to recover when they were last looked at.
	recovering map[meta.PartitionKey]bool
}

// Observe notes the changes of owner in an update from the metastore, which is already part of state.
func (s *Service) Observe(state *meta.State, update *metaapi.Update) {
	c := &s.ownerChanges
	c.mu.Lock()
	defer c.mu.Unlock()
	if update.Full || c.seenAt == nil {
		c.seenAt, c.recovering = make(map[int64]time.Time), make(map[meta.PartitionKey]bool)
		for p := range state.Partitions() {
			c.note(state, meta.KeyOf(p))
		}
	}
	for _, change := range update.Changes {
		switch {
		case change.Partition != nil && change.Partition.Epoch > c.sequence:
			c.note(state, meta.KeyOf(change.Partition))
		case change.Ledger != nil:
			c.noteIfRecovering(state, meta.PartitionKey{Topic: change.Ledger.Topic, Partition: change.Ledger.Partition})
		case change.RemovedTopic != nil:
			delete(c.seenAt, *change.RemovedTopic)
			maps.DeleteFunc(c.recovering, func(key meta.PartitionKey, _ bool) bool { return key.Topic == *change.RemovedTopic })
		}
	}
	c.sequence = state.Cluster().Sequence
}

func (c *ownerChanges) note(state *meta.State, key meta.PartitionKey) {
	delete(c.recovering, key)
	if p := state.Partition(key); p == nil || p.LastLedger == 0 {
		return // No owner has had a message to serve.
	}
	c.seenAt[key.Topic] = time.Now()
	isRecovering := func(l *metaapi.Ledger) bool { return l.State == metaapi.LedgerState_RECOVERING }
	if slices.ContainsFunc(state.Unclosed(key), isRecovering) {
		c.recovering[key] = true
	}
}

func (c *ownerChanges) noteIfRecovering(state *meta.State, key meta.PartitionKey) {
	if c.recovering[key] {
		c.note(state, key)
	}
}

// oldLeasesEnd returns a time by which no earlier owner of some partitions has a read lease. Their present owners must
// have answered a seek, which shows that the earlier ones are fenced even if the mirror has yet to.
func (s *Service) oldLeasesEnd(partitions *metaapi.TopicOffsets) (end time.Time) {
	lease := partition.ReadLease(s.Mirror)
	s.Mirror.View(func(state *meta.State) {
		c := &s.ownerChanges
		c.mu.Lock()
		defer c.mu.Unlock()
		for _, at := range partitions.Offsets {
			c.noteIfRecovering(state, meta.PartitionKey{Topic: partitions.Topic, Partition: at.Partition})
		}
		// The extra tenth is for an old owner whose clock runs slower than this broker's.
		end = c.seenAt[partitions.Topic].Add(lease + lease/10)
	})
	return end
}
