package api

import (
	"context"

	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/meta"
)

// checkCommits returns, for each commit, why it may not be proposed, or nil. A cursor
// past its partition's end would skip the messages that are yet to be written there.
//
// An end never goes back, so any end that a partition has had proves an offset in range.
// The owner is asked only when neither the metadata nor the caller has one.
func (h *Handler) checkCommits(ctx context.Context, group int64, commits []*brokerapi.Commit) []*fault.Error {
	var doubtful share[*brokerapi.SeekQuery]
	h.Mirror.View(func(s *meta.State) {
		for i, c := range commits {
			key := meta.PartitionKey{Topic: c.TopicID, Partition: c.Partition}
			cursor := s.Cursor(group, key)
			// The state machine moves no cursor under a grant that has passed.
			if c.Checked || cursor == nil || cursor.Grant != c.Grant {
				continue
			}
			if c.Offset > max(cursor.Offset, s.Partition(key).NextOffset) {
				topic := s.Topic(c.TopicID)
				doubtful.add(i, &brokerapi.SeekQuery{Topic: topic.Name, TopicID: topic.ID, Partition: c.Partition})
			}
		}
	})
	refusals := make([]*fault.Error, len(commits))
	if len(doubtful.items) == 0 {
		return refusals
	}

	ctx, cancel := context.WithTimeout(ctx, settleTime)
	defer cancel()
	// A deposed owner's end is good enough to admit a commit, but not to refuse one.
	var again share[*brokerapi.SeekQuery]
	for i, found := range h.seek(ctx, &brokerapi.SeekRequest{Queries: doubtful.items, Unconfirmed: true}) {
		if place := doubtful.places[i]; found.Error != nil || commits[place].Offset > found.EndOffset {
			again.add(place, doubtful.items[i])
		}
	}
	for i, found := range h.seekPatiently(ctx, again.items, settleTime) {
		place := again.places[i]
		if found.Error != nil {
			refusals[place] = fault.New(fault.Unavailable, "cannot check the commit against the partition's end: %s",
				found.Error.Message)
		} else {
			refusals[place] = checkOffset(again.items[i], commits[place].Offset, found.EndOffset)
		}
	}
	return refusals
}

// checkOffset refuses an offset that no cursor may have in a partition with the given end.
func checkOffset(partition *brokerapi.SeekQuery, offset, end int64) *fault.Error {
	if offset < 0 || offset > end {
		return fault.New(fault.OffsetOutOfRange, "partition %d of %s ends at %d, and has no offset %d",
			partition.Partition, partition.Topic, end, offset)
	}
	return nil
}
