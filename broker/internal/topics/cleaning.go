package topics

// This file has the calls that truncate and compact a topic. They name offsets, and only ever raise what the metastore
// has recorded, so a late or repeated call changes nothing and they need no receipt.

import (
	"cmp"
	"context"
	"time"

	"github.com/quire-mq/quire/broker/internal/catalog"
	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/broker/internal/partition"
	"github.com/quire-mq/quire/internal/backoff"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/xslices"
)

const (
	// cleaningFormat is the first cluster format that has truncation and compaction.
	cleaningFormat = 2
	// compactionWait is how long one call waits for a compaction.
	compactionWait = 500 * time.Millisecond
	// transactionWait is how long a truncation waits for open transactions, and transactionPoll how often it looks.
	transactionWait, transactionPoll = time.Second, 50 * time.Millisecond
)

// Truncate drops the messages below some offsets, and returns the starts of those partitions. It succeeds only once
// their owners know, and no earlier owner can still be serving the messages.
func (s *Service) Truncate(
	ctx context.Context, name string, id int64, before []*brokerapi.PartitionOffset,
) (starts []*brokerapi.PartitionOffset, _ error) {
	cat := catalog.New(s.Mirror)
	topic, offsets, err := s.checkOffsets(ctx, cat, name, id, before, "truncation")
	if err == nil {
		err = s.awaitStable(ctx, topic, before)
	}
	if err == nil {
		_, err = cat.Propose(ctx, &metaapi.Command{Truncate: offsets})
	}
	if err != nil {
		return nil, err
	}
	for i, found := range s.Messages.Offsets(ctx, queriesFor(topic, before)...) {
		// An owner that is cut off from the metastore would go on serving the messages.
		if found.Error != nil || found.StartOffset < before[i].Offset {
			return nil, fault.Unknown(fault.New(fault.Unavailable,
				"topic %q is truncated, and the owner of partition %d has yet to confirm that", name, before[i].Partition))
		}
		starts = append(starts, &brokerapi.PartitionOffset{Partition: before[i].Partition, Offset: found.StartOffset})
	}
	wait := time.Until(s.oldLeasesEnd(offsets))
	if wait > 0 && !backoff.Sleep(ctx, wait) {
		return nil, fault.Unknown(fault.New(fault.Unavailable,
			"topic %q is truncated, and an earlier owner may not have stopped serving it yet", name))
	}
	return starts, nil
}

// Compact has a topic compacted below some offsets, and reports whether that is done within a short wait.
func (s *Service) Compact(
	ctx context.Context, name string, id int64, before []*brokerapi.PartitionOffset,
) (done bool, _ error) {
	cat := catalog.New(s.Mirror)
	topic, offsets, err := s.checkOffsets(ctx, cat, name, id, before, "compaction")
	if err != nil {
		return false, err
	}
	s.Mirror.View(func(state *meta.State) { done, err = s.isCompacted(state, topic, offsets) })
	if err == nil && !done {
		_, err = cat.Propose(ctx, &metaapi.Command{WantCompaction: offsets})
	}
	if err != nil || done {
		return done, fault.OrNil(err)
	}
	ctx, cancel := context.WithTimeout(ctx, compactionWait)
	defer cancel()
	_ = s.Mirror.Await(ctx, func(state *meta.State) bool {
		done, err = s.isCompacted(state, topic, offsets)
		return done || err != nil
	})
	return done, fault.OrNil(err)
}

// isCompacted reports whether a topic is compacted below some offsets. Its error says why it will not be.
func (s *Service) isCompacted(state *meta.State, t *metaapi.Topic, c *metaapi.TopicOffsets) (bool, *fault.Error) {
	switch topic := state.Topic(t.ID); {
	case topic == nil:
		return false, fault.New(fault.TopicNotFound, "topic %q has been deleted", t.Name)
	case !topic.Compact:
		return false, fault.New(fault.Invalid,
			"topic %q is not compacted; turn that on first, as with: quire topic alter %s --compact", t.Name, t.Name)
	default:
		t = topic
	}
	done := true
	for _, at := range c.Offsets {
		p := state.Partition(meta.PartitionKey{Topic: t.ID, Partition: at.Partition})
		cleaning := meta.CleaningOf(p)
		if max(cleaning.CompactedTo, p.StartOffset) >= at.Offset && partition.ExpiredTombstones(s.Clock, t, cleaning) == 0 {
			continue
		}
		done = false
		for _, q := range state.QueuesOf(t.ID) {
			finished := max(state.QueueCursor(q.ID, p.ID).Offset, p.StartOffset)
			if finished < max(at.Offset, cleaning.CompactedTo) {
				return false, fault.New(fault.Invalid,
					"queue %q has yet to finish offset %d of partition %d, and compaction removes no unfinished job",
					q.Name, finished, p.ID)
			}
		}
	}
	return done, nil
}

// checkOffsets finds a topic, and checks that its partitions reach some offsets.
func (s *Service) checkOffsets(
	ctx context.Context, cat *catalog.Catalog, name string, id int64, offsets []*brokerapi.PartitionOffset, feature string,
) (*metaapi.Topic, *metaapi.TopicOffsets, *fault.Error) {
	if !cat.Refresh(ctx) {
		return nil, nil, fault.NoMetastore()
	}
	topic, err := cat.Topic(ctx, name, id)
	if err == nil {
		err = cat.RequireFormat(cleaningFormat, feature)
	}
	if err != nil {
		return nil, nil, err
	}
	checked, named := &metaapi.TopicOffsets{Topic: topic.ID}, make(map[int32]bool)
	for _, at := range offsets {
		if named[at.Partition] || at.Partition < 0 || at.Partition >= topic.Width {
			return nil, nil, fault.New(fault.Invalid, "partition %d is named twice, or topic %q does not have it",
				at.Partition, name)
		}
		named[at.Partition] = true
		checked.Offsets = append(checked.Offsets, new(metaapi.PartitionOffset(*at)))
	}
	for i, found := range s.Messages.Offsets(ctx, queriesFor(topic, offsets)...) {
		switch at, end := offsets[i], max(found.EndOffset, found.GetUncommittedEnd()); {
		case found.Error != nil:
			return nil, nil, found.Error
		case at.Offset < 0 || at.Offset > end:
			return nil, nil, fault.New(fault.OffsetOutOfRange,
				"partition %d of topic %q ends at offset %d, and has no offset %d", at.Partition, name, end, at.Offset)
		}
	}
	return topic, checked, nil
}

// awaitStable gives the transactions that begin below some offsets a short time to end. Its error names one that has
// not. The partitions must reach the offsets.
func (s *Service) awaitStable(
	ctx context.Context, t *metaapi.Topic, offsets []*brokerapi.PartitionOffset,
) *fault.Error {
	for deadline := time.Now().Add(transactionWait); ; {
		var held *fault.Error
		for i, found := range s.Messages.Offsets(ctx, queriesFor(t, offsets)...) {
			if found.Error != nil {
				return found.Error
			}
			if found.EndOffset < offsets[i].Offset {
				open := cmp.Or(found.OpenTransaction, &brokerapi.OpenTransaction{})
				held = fault.New(fault.OffsetOutOfRange,
					"an open transaction of %q begins at offset %d of partition %d of topic %q; try again once it has ended",
					open.ID, found.EndOffset, offsets[i].Partition, t.Name)
			}
		}
		if held == nil || time.Now().After(deadline) || !backoff.Sleep(ctx, transactionPoll) {
			return held
		}
	}
}

func queriesFor(topic *metaapi.Topic, offsets []*brokerapi.PartitionOffset) []*brokerapi.SeekQuery {
	return xslices.Map(offsets, func(at *brokerapi.PartitionOffset) *brokerapi.SeekQuery {
		return &brokerapi.SeekQuery{Topic: topic.Name, TopicID: topic.ID, Partition: at.Partition}
	})
}
