package group

import (
	"context"
	"errors"

	"github.com/quire-mq/quire/broker/internal/catalog"
	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/internal/gen/classicapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/limits"
	"github.com/quire-mq/quire/internal/meta"
)

// fencingCodes has the code for each way in which the state machine fences a Kafka client's commit.
var fencingCodes = map[metaapi.Code]classicapi.Code{
	metaapi.Code_UNKNOWN_MEMBER:  classicapi.Code_UNKNOWN_MEMBER_ID,
	metaapi.Code_OLD_GENERATION:  classicapi.Code_ILLEGAL_GENERATION,
	metaapi.Code_FENCED_INSTANCE: classicapi.Code_FENCED_INSTANCE_ID,
}

// CommitOffsets sets cursors for a Kafka client, all of them or none. It needs no coordinator, since the state machine
// checks the member and its generation. It fills in the rest of the command.
func (s *Service) CommitOffsets(ctx context.Context, commit metaapi.CommitOffsets) classicapi.Code {
	if limits.CheckName("group", commit.GroupName) != nil {
		return classicapi.Code_INVALID_GROUP_ID
	}
	if !s.Mirror.Connected() {
		return classicapi.Code_COORDINATOR_LOAD_IN_PROGRESS
	}
	commit.Time = s.Clock.Now().UnixMilli()
	s.FillLostRanges(ctx, &commit)
	ctx, cancel := s.Mirror.WithTimeout(ctx, catalog.CommandTimeout)
	defer cancel()
	for {
		// A commit may move a cursor back, so a late copy of one must not be applied. This one's caller is still waiting, so
		// it is made afresh if it has been overtaken.
		attempt := commit
		s.Mirror.View(func(state *meta.State) { attempt.After = state.Cluster().Sequence })
		_, err := s.Mirror.Propose(ctx, &metaapi.Command{CommitOffsets: &attempt})
		refusal, refused := errors.AsType[*metaapi.MetaError](err)
		switch {
		case err == nil:
			return classicapi.Code_NONE
		case !refused:
			return classicapi.Code_COORDINATOR_LOAD_IN_PROGRESS
		case fencingCodes[refusal.Code] != classicapi.Code_NONE:
			return fencingCodes[refusal.Code]
		case refusal.Code != metaapi.Code_STALE_EPOCH:
			s.Logger.Warn("a Kafka client cannot commit", "group", commit.GroupName, "reason", refusal.Message)
			return classicapi.Code_INVALID_REQUEST
		}
	}
}

// FillLostRanges gives each offset of a commit the ranges of lost messages that its cursor may pass.
func (s *Service) FillLostRanges(ctx context.Context, commit *metaapi.CommitOffsets) {
	for _, o := range commit.Offsets {
		var cursor *metaapi.Cursor
		s.Mirror.View(func(state *meta.State) {
			if g := state.GroupNamed(commit.GroupName); g != nil {
				cursor = state.Cursor(g.ID, meta.PartitionKey{Topic: o.Topic, Partition: o.Partition})
			}
		})
		if cursor != nil {
			o.Lost = lostRanges(ctx, s.Partitions, cursor, o.Offset)
		}
	}
}

// A Record is a group as the metadata has it.
type Record struct {
	*metaapi.Group
	// State is as KafkaState gives it.
	State   string
	Cursors []Cursor
	// Topics has the names of the topics that the members subscribe to.
	Topics []string
}

// A Cursor is a cursor with the name of its topic.
type Cursor struct {
	*metaapi.Cursor
	TopicName string
	// Pending is set if an open transaction has an offset for the cursor.
	Pending bool
}

// Records returns groups with every change that was confirmed before the call. A group that does not exist is nil.
func (s *Service) Records(ctx context.Context, names []string) ([]*Record, error) {
	if !catalog.New(s.Mirror).Refresh(ctx) {
		return nil, fault.NoMetastore()
	}
	records := make([]*Record, len(names))
	for i, name := range names {
		s.Mirror.View(func(state *meta.State) {
			g := state.GroupNamed(name)
			if g == nil {
				return
			}
			r := &Record{Group: g, State: s.KafkaState(g)}
			pending := pendingOffsets(state, g.ID)
			for _, c := range state.Cursors(g.ID) {
				key := meta.PartitionKey{Topic: c.Topic, Partition: c.Partition}
				r.Cursors = append(r.Cursors, Cursor{c, state.Topic(c.Topic).Name, pending[key]})
			}
			for _, id := range meta.Subscriptions(g) {
				if topic := state.Topic(id); topic != nil && len(g.Members) > 0 {
					r.Topics = append(r.Topics, topic.Name)
				}
			}
			records[i] = r
		})
	}
	return records, nil
}

// pendingOffsets returns the partitions in which open transactions have offsets for a group.
func pendingOffsets(state *meta.State, group int64) map[meta.PartitionKey]bool {
	pending := make(map[meta.PartitionKey]bool)
	for t := range state.OpenTransactors() {
		for _, o := range t.Offsets {
			if o.Group == group {
				pending[meta.PartitionKey{Topic: o.Commit.Topic, Partition: o.Commit.Partition}] = true
			}
		}
	}
	return pending
}

// ListRecords is List for Kafka's clients. The records have no cursors or topics.
func (s *Service) ListRecords(ctx context.Context, selected catalog.Selection) ([]*Record, error) {
	return catalog.List(ctx, s.Mirror, selected, (*meta.State).GroupsFrom,
		func(_ *meta.State, g *metaapi.Group) *Record { return &Record{Group: g, State: s.KafkaState(g)} })
}
