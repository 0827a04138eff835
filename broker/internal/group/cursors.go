package group

import (
	"cmp"
	"context"
	"math"
	"slices"
	"strconv"

	"github.com/quire-mq/quire/broker/internal/catalog"
	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/broker/internal/partition"
	"github.com/quire-mq/quire/broker/internal/route"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
)

// Commit moves cursors forward. It needs no coordinator, since the state machine
// checks each grant. The commits of all groups at this broker go to Raft together.
func (s *Service) Commit(
	ctx context.Context, name string, commits []*brokerapi.Commit,
) ([]*brokerapi.CommitOutcome, error) {
	cat := catalog.New(s.Mirror)
	// Grants are numbered from the cluster's Sequence, so a higher number shows that the mirror is behind. The group may
	// then have been deleted and made again under the same name, so the mirror is synced before the name is looked up.
	var behind bool
	s.Mirror.View(func(state *meta.State) {
		behind = slices.ContainsFunc(commits, func(c *brokerapi.Commit) bool { return c.Grant > state.Cluster().Sequence })
	})
	if !s.Mirror.Connected() || behind && !cat.Sync(ctx) {
		return nil, fault.NoMetastore()
	}
	g, err := find(ctx, cat, name)
	if err != nil {
		return nil, err
	}
	now := s.Clock.Now().UnixMilli()
	outcomes := make([]*brokerapi.CommitOutcome, len(commits))
	var commands route.Subset[*metaapi.Command]
	for i, refusal := range s.checkCommits(ctx, g.ID, commits) {
		outcomes[i] = &brokerapi.CommitOutcome{Error: refusal}
		if refusal == nil {
			commands.Add(i, s.commitCommand(ctx, g.ID, commits[i], now))
		}
	}
	ctx, cancel := s.Mirror.WithTimeout(ctx, catalog.CommandTimeout)
	defer cancel()
	for i, err := range s.Mirror.ProposeAll(ctx, commands.Items) {
		if err != nil {
			outcomes[commands.Indexes[i]].Error = fault.FromMetastore(err)
		}
	}
	return outcomes, nil
}

// checkCommits returns, for each commit, why it may not be proposed, or nil. A cursor
// past its partition's end would skip the messages that are yet to be written there.
//
// An end never goes back, so any end that a partition has had proves an offset in range.
// The owner is asked only when neither the metadata nor the client has such a proof.
func (s *Service) checkCommits(ctx context.Context, group int64, commits []*brokerapi.Commit) []*fault.Error {
	var unproven route.Subset[*brokerapi.SeekQuery]
	s.Mirror.View(func(state *meta.State) {
		for i, c := range commits {
			key := meta.PartitionKey{Topic: c.TopicID, Partition: c.Partition}
			cursor := state.Cursor(group, key)
			// A commit under a stale grant needs no check, since the state machine refuses it.
			if c.Checked || cursor == nil || cursor.Grant != c.Grant {
				continue
			}
			if c.Offset > max(cursor.Offset, state.Partition(key).NextOffset) {
				unproven.Add(i, seekQuery(state.Topic(c.TopicID), c.Partition))
			}
		}
	})
	refusals := make([]*fault.Error, len(commits))
	if len(unproven.Items) == 0 {
		return refusals
	}

	ctx, cancel := context.WithTimeout(ctx, catalog.ReadyTimeout)
	defer cancel()
	// The first query skips the check that the owner is still the owner. An old owner's end may be too low, which is
	// enough to accept a commit but not to refuse one. So the commits that fail are checked again, with a confirmed end.
	var recheck route.Subset[*brokerapi.SeekQuery]
	for i, found := range s.Messages.SeekOnce(ctx, &brokerapi.SeekRequest{Queries: unproven.Items, Unconfirmed: true}) {
		if index := unproven.Indexes[i]; found.Error != nil || commits[index].Offset > found.EndOffset {
			recheck.Add(index, unproven.Items[i])
		}
	}
	for i, found := range s.Messages.Offsets(ctx, recheck.Items...) {
		index := recheck.Indexes[i]
		if found.Error != nil {
			refusals[index] = fault.New(fault.Unavailable,
				"cannot check the commit against the partition's end: %s", found.Error.Message)
		} else {
			refusals[index] = checkOffset(recheck.Items[i], commits[index].Offset, found.EndOffset)
		}
	}
	return refusals
}

func seekQuery(topic *metaapi.Topic, partition int32) *brokerapi.SeekQuery {
	return &brokerapi.SeekQuery{Topic: topic.Name, TopicID: topic.ID, Partition: partition}
}

// checkOffset refuses an offset that no cursor may have in a partition with the given end.
func checkOffset(partition *brokerapi.SeekQuery, offset, end int64) *fault.Error {
	if offset < 0 || offset > end {
		return fault.New(fault.OffsetOutOfRange, "partition %d of %s ends at %d, and has no offset %d",
			partition.Partition, partition.Topic, end, offset)
	}
	return nil
}

// commitCommand turns a client's commit into the metastore's command. It adds the ranges of lost messages that the
// cursor may pass, which the group counts as skipped.
func (s *Service) commitCommand(ctx context.Context, group int64, c *brokerapi.Commit, now int64) *metaapi.Command {
	commit := &metaapi.Commit{
		Group: group, Topic: c.TopicID, Partition: c.Partition,
		Grant: c.Grant, Offset: c.Offset, Release: c.Release, Time: now,
	}
	var cursor *metaapi.Cursor
	s.Mirror.View(func(state *meta.State) {
		cursor = state.Cursor(group, meta.PartitionKey{Topic: c.TopicID, Partition: c.Partition})
	})
	if cursor != nil {
		commit.Lost = lostRanges(ctx, s.Partitions, cursor, c.Offset)
	}
	return &metaapi.Command{Commit: commit}
}

// lostRanges returns the lost ranges that a cursor may meet on its way to an offset.
func lostRanges(ctx context.Context, partitions *partition.Set, c *metaapi.Cursor, to int64) (lost []*metaapi.Range) {
	for _, gap := range partitions.Gaps(ctx, meta.CursorKey(c), c.Offset, to) {
		lost = append(lost, &metaapi.Range{First: gap.FirstOffset, Limit: gap.NextOffset})
	}
	return lost
}

// Seek sets a group's cursors in one topic, to offsets that their partitions have reached.
func (s *Service) Seek(ctx context.Context, name, topic string, topicID int64, moves []*brokerapi.CursorMove) error {
	cat := catalog.New(s.Mirror)
	_, err := cat.Change(ctx, seekSubject(name, topic, moves), func() (*metaapi.Command, *fault.Error) {
		t, err := cat.Topic(ctx, topic, topicID)
		if err != nil {
			return nil, err
		}
		return s.seekCommand(ctx, cat, name, t, moves)
	})
	return fault.OrNil(err)
}

// seekSubject is narrow enough for a group's members to seek their own partitions,
// or to set their starts, without overtaking each other.
func seekSubject(group, topic string, moves []*brokerapi.CursorMove) string {
	switch {
	case !slices.ContainsFunc(moves, func(m *brokerapi.CursorMove) bool { return !m.Initial }):
		return meta.Subject("group", group, "topic", topic, "start")
	case len(moves) == 1:
		return meta.Subject("group", group, "topic", topic, strconv.Itoa(int(moves[0].Partition)))
	}
	return meta.Subject("group", group, "topic", topic)
}

func (s *Service) seekCommand(
	ctx context.Context, cat *catalog.Catalog, name string, topic *metaapi.Topic, moves []*brokerapi.CursorMove,
) (_ *metaapi.Command, err *fault.Error) {
	seek := &metaapi.Seek{GroupName: name, Topic: topic.ID, After: math.MaxInt64}
	if !cat.InCall() {
		// At format 1 there is no receipt to keep a repeated proposal from seeking again.
		s.Mirror.View(func(state *meta.State) { seek.After = state.Cluster().Sequence })
	}
	queries := make([]*brokerapi.SeekQuery, len(moves))
	for i, m := range moves {
		queries[i] = seekQuery(topic, m.Partition)
		seek.Moves = append(seek.Moves,
			&metaapi.CursorMove{Partition: m.Partition, Offset: m.Offset, Grant: m.Grant, Initial: m.Initial})
	}
	for i, found := range s.Messages.Offsets(ctx, queries...) {
		if err := cmp.Or(found.Error, checkOffset(queries[i], moves[i].Offset, found.EndOffset)); err != nil {
			return nil, err
		}
	}
	seek.Group, err = idForCommand(ctx, cat, name)
	return &metaapi.Command{Seek: seek}, err
}

// DeleteCursors deletes a group's cursors in a topic that it no longer reads.
func (s *Service) DeleteCursors(ctx context.Context, name, topic string, topicID int64) error {
	cat := catalog.New(s.Mirror)
	_, err := cat.Change(ctx, meta.Subject("group", name, "topic", topic), func() (*metaapi.Command, *fault.Error) {
		if err := cat.RequireFormat(2, "deleting a group's cursors in one topic"); err != nil {
			return nil, err
		}
		g, err := find(ctx, cat, name)
		if err != nil {
			return nil, err
		}
		t, err := cat.Topic(ctx, topic, topicID)
		if err != nil {
			return nil, err
		}
		return &metaapi.Command{DeleteCursors: &metaapi.TopicCursors{Group: g.ID, Topic: t.ID}}, nil
	})
	return fault.OrNil(err)
}
