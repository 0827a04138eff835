package api

import (
	"context"
	"slices"
	"time"

	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/broker/internal/group"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
)

// Commit moves cursors. The state machine checks each grant, so any broker can
// take a commit, and those of all its groups go to Raft together.
func (h *Handler) Commit(ctx context.Context, name string, commits []*brokerapi.Commit) ([]*brokerapi.CommitOutcome, error) {
	locator := locator{Handler: h}
	// A grant that the mirror has not seen may be of a group made again under this name.
	var unseen bool
	h.Mirror.View(func(s *meta.State) {
		unseen = slices.ContainsFunc(commits, func(c *brokerapi.Commit) bool { return c.Grant > s.Cluster().Sequence })
	})
	if !h.Mirror.InTouch() || unseen && !locator.fresh(ctx) {
		return nil, errNoMetastore()
	}
	g, err := locator.group(ctx, name)
	if err != nil {
		return nil, err
	}
	now := time.Now().UnixMilli()
	commands := make([]*metaapi.Command, len(commits))
	for i, c := range commits {
		commands[i] = &metaapi.Command{Commit: &metaapi.Commit{
			Group: g.ID, Topic: c.TopicID, Partition: c.Partition, Grant: c.Grant, Offset: c.Offset, Release: c.Release, Time: now,
			Lost: h.lostBefore(ctx, g.ID, c),
		}}
	}
	ctx, cancel := context.WithTimeout(ctx, commandTime)
	defer cancel()
	results := make([]*brokerapi.CommitOutcome, len(commits))
	for i, err := range h.Mirror.ProposeAll(ctx, commands) {
		if results[i] = new(brokerapi.CommitOutcome); err != nil {
			results[i].Error = metastoreFault(err)
		}
	}
	return results, nil
}

// lostBefore returns the lost ranges that a commit may pass, for the group to count as skipped.
func (h *Handler) lostBefore(ctx context.Context, groupID int64, c *brokerapi.Commit) []*metaapi.Range {
	var cursor *metaapi.Cursor
	h.Mirror.View(func(s *meta.State) {
		cursor = s.Cursor(groupID, meta.PartitionKey{Topic: c.TopicID, Partition: c.Partition})
	})
	if cursor == nil {
		return nil
	}
	return group.Lost(ctx, h.Partitions, cursor, c.Offset)
}

// SeekGroup sets cursors, to offsets that their partitions have reached.
func (h *Handler) SeekGroup(ctx context.Context, name, topicName string, topicID int64, moves []*brokerapi.CursorMove) error {
	locator := locator{Handler: h}
	if !locator.fresh(ctx) {
		return errNoMetastore()
	}
	topic, err := locator.topic(ctx, topicName, topicID)
	if err != nil {
		return err
	}
	seek := &metaapi.Seek{Topic: topic.ID}
	h.Mirror.View(func(s *meta.State) { seek.After = s.Cluster().Sequence })
	queries := make([]*brokerapi.SeekQuery, len(moves))
	for i, m := range moves {
		queries[i] = &brokerapi.SeekQuery{Topic: topic.Name, TopicID: topic.ID, Partition: m.Partition}
		seek.Moves = append(seek.Moves, &metaapi.CursorMove{Partition: m.Partition, Offset: m.Offset, Grant: m.Grant, Initial: m.Initial})
	}
	for i, found := range h.seekPatiently(ctx, queries, settleTime) {
		if found.Error != nil {
			return found.Error
		}
		if m := moves[i]; m.Offset < 0 || m.Offset > found.EndOffset {
			return fault.New(fault.OffsetOutOfRange, "partition %d of %s ends at %d, and has no offset %d", m.Partition, topic.Name, found.EndOffset, m.Offset)
		}
	}
	g, err := locator.ensureGroup(ctx, name)
	if err == nil {
		seek.Group = g.ID
		_, err = h.command(ctx, &metaapi.Command{Seek: seek})
	}
	return thrown(err)
}
