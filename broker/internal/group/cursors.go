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
	prepared, refusals, err := s.PrepareCommits(ctx, name, commits)
	if err != nil {
		return nil, err
	}
	outcomes := make([]*brokerapi.CommitOutcome, len(commits))
	var commands route.Subset[*metaapi.Command]
	for i, refusal := range refusals {
		outcomes[i] = &brokerapi.CommitOutcome{Error: refusal}
		if refusal == nil {
			commands.Add(i, &metaapi.Command{Commit: prepared[i]})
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

// PrepareCommits returns, for each commit, either the metastore's form of it or why it may not be proposed.
func (s *Service) PrepareCommits(
	ctx context.Context, name string, commits []*brokerapi.Commit,
) (prepared []*metaapi.Commit, refusals []*fault.Error, _ *fault.Error) {
	cat := catalog.New(s.Mirror)
	// Grants are numbered from the cluster's Sequence, so a grant above the mirror's Sequence shows that the mirror is
	// behind. It is then refreshed before the lookup, since the group may have been deleted and made again.
	var behind bool
	s.Mirror.View(func(state *meta.State) {
		behind = slices.ContainsFunc(commits, func(c *brokerapi.Commit) bool { return c.Grant > state.Cluster().Sequence })
	})
	if !s.Mirror.Connected() || behind && !cat.Refresh(ctx) {
		return nil, nil, fault.NoMetastore()
	}
	g, err := find(ctx, cat, name)
	if err != nil {
		return nil, nil, err
	}
	now := s.Clock.Now().UnixMilli()
	prepared, refusals = make([]*metaapi.Commit, len(commits)), s.checkCommits(ctx, g.ID, commits)
	for i, refusal := range refusals {
		if refusal == nil {
			prepared[i] = s.commitCommand(ctx, g.ID, commits[i], now)
		}
	}
	return prepared, refusals, nil
}

// checkCommits returns, for each commit, why it may not be proposed, or nil. A cursor
// past its partition's end would skip the messages that are yet to be written there.
//
// A partition's end never goes back, so an offset is valid if it is at or below any earlier end. The owner is asked
// only if the metadata shows no such end, and the client has not marked the commit as Checked.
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
			closedEnd := state.Partition(key).NextOffset // Only the owner knows how far the open ledger goes.
			if c.Offset > max(cursor.Offset, closedEnd) {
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
		if index := unproven.Indexes[i]; found.Error != nil || commits[index].Offset > writtenEnd(found) {
			recheck.Add(index, unproven.Items[i])
		}
	}
	for i, found := range s.Messages.Offsets(ctx, recheck.Items...) {
		index := recheck.Indexes[i]
		if found.Error != nil {
			refusals[index] = fault.New(fault.Unavailable,
				"cannot check the commit against the partition's end: %s", found.Error.Message)
		} else {
			refusals[index] = checkOffset(recheck.Items[i], commits[index].Offset, writtenEnd(found))
		}
	}
	return refusals
}

func seekQuery(topic *metaapi.Topic, partition int32) *brokerapi.SeekQuery {
	return &brokerapi.SeekQuery{Topic: topic.Name, TopicID: topic.ID, Partition: partition}
}

// writtenEnd returns a partition's next offset. A cursor may lie behind an open transaction, and waits there.
func writtenEnd(found *brokerapi.Offsets) int64 {
	return max(found.EndOffset, found.GetUncommittedEnd())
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
func (s *Service) commitCommand(ctx context.Context, group int64, c *brokerapi.Commit, now int64) *metaapi.Commit {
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
	return commit
}

// lostRanges returns the partition's gaps that may lie between a cursor and the offset that it is moving to.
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

// seekSubject returns the subject of a seek's call. Of two concurrent calls with overlapping subjects, one may be
// refused as overtaken. So the subject is narrow, to let members each seek a partition or set their initial offsets.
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
		if err := cmp.Or(found.Error, checkOffset(queries[i], moves[i].Offset, writtenEnd(found))); err != nil {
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
