package api

import (
	"cmp"
	"context"
	"math"
	"slices"
	"strconv"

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
	if !h.Mirror.Connected() || unseen && !locator.fresh(ctx) {
		return nil, errNoMetastore()
	}
	g, err := locator.group(ctx, name)
	if err != nil {
		return nil, err
	}
	now := h.Clock.Now().UnixMilli()
	results := make([]*brokerapi.CommitOutcome, len(commits))
	var admitted share[*metaapi.Command]
	for i, refusal := range h.checkCommits(ctx, g.ID, commits) {
		results[i] = &brokerapi.CommitOutcome{Error: refusal}
		if refusal != nil {
			continue
		}
		c := commits[i]
		admitted.add(i, &metaapi.Command{Commit: &metaapi.Commit{
			Group: g.ID, Topic: c.TopicID, Partition: c.Partition, Grant: c.Grant, Offset: c.Offset, Release: c.Release,
			Time: now, Lost: h.lostBefore(ctx, g.ID, c),
		}})
	}
	ctx, cancel := h.Mirror.WithTimeout(ctx, commandTime)
	defer cancel()
	for i, err := range h.Mirror.ProposeAll(ctx, admitted.items) {
		if err != nil {
			results[admitted.places[i]].Error = metastoreFault(err)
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
	_, err := locator.change(ctx, seekSubject(name, topicName, moves), func() (*metaapi.Command, *fault.Error) {
		return locator.groupSeek(ctx, name, topicName, topicID, moves)
	})
	return thrown(err)
}

// seekSubject is narrow enough for a group's members to seek their own partitions, or to
// set their starts, without overtaking each other.
func seekSubject(group, topic string, moves []*brokerapi.CursorMove) string {
	switch {
	case !slices.ContainsFunc(moves, func(m *brokerapi.CursorMove) bool { return !m.Initial }):
		return groupSubject(group, "topic", topic, "start")
	case len(moves) == 1:
		return groupSubject(group, "topic", topic, strconv.Itoa(int(moves[0].Partition)))
	}
	return groupSubject(group, "topic", topic)
}

// groupSeek returns the command that sets a group's cursors.
func (l *locator) groupSeek(
	ctx context.Context, name, topicName string, topicID int64, moves []*brokerapi.CursorMove,
) (*metaapi.Command, *fault.Error) {
	topic, err := l.topic(ctx, topicName, topicID)
	if err != nil {
		return nil, err
	}
	seek := &metaapi.Seek{GroupName: name, Topic: topic.ID, After: math.MaxInt64}
	if l.index == 0 {
		// At format 1 no call keeps a repeated proposal from seeking again.
		l.Mirror.View(func(s *meta.State) { seek.After = s.Cluster().Sequence })
	}
	queries := make([]*brokerapi.SeekQuery, len(moves))
	for i, m := range moves {
		queries[i] = &brokerapi.SeekQuery{Topic: topic.Name, TopicID: topic.ID, Partition: m.Partition}
		seek.Moves = append(seek.Moves,
			&metaapi.CursorMove{Partition: m.Partition, Offset: m.Offset, Grant: m.Grant, Initial: m.Initial})
	}
	for i, found := range l.seekPatiently(ctx, queries, settleTime) {
		if err := cmp.Or(found.Error, checkOffset(queries[i], moves[i].Offset, found.EndOffset)); err != nil {
			return nil, err
		}
	}
	seek.Group, err = l.ensureGroup(ctx, name)
	return &metaapi.Command{Seek: seek}, err
}

// DeleteCursors deletes a group's cursors in a topic that it no longer reads.
func (h *Handler) DeleteCursors(ctx context.Context, name, topicName string, topicID int64) error {
	locator := locator{Handler: h}
	_, err := locator.change(ctx, groupSubject(name, "topic", topicName), func() (*metaapi.Command, *fault.Error) {
		var refusal *metaapi.MetaError
		h.Mirror.View(func(s *meta.State) { refusal = s.Require(2, "deleting a group's cursors in one topic") })
		if refusal != nil {
			return nil, metastoreFault(refusal)
		}
		g, err := locator.group(ctx, name)
		if err != nil {
			return nil, err
		}
		topic, err := locator.topic(ctx, topicName, topicID)
		if err != nil {
			return nil, err
		}
		return &metaapi.Command{DeleteCursors: &metaapi.TopicCursors{Group: g.ID, Topic: topic.ID}}, nil
	})
	return thrown(err)
}
