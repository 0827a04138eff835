package access

// This file has the rules for groups. A group may read topics that the caller has no right on. So a call also needs
// consume on each topic whose reading it would change, and replies leave out the topics that the caller may not see.

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"github.com/quire-mq/quire/broker/internal/catalog"
	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
)

// Heartbeat needs consume on the group, and on the topics that the member joins with. If a member already has that id,
// a join would replace it, so Heartbeat needs consume on that member's topics too.
func (g *Guard) Heartbeat(ctx context.Context, request *brokerapi.Heartbeat) (*brokerapi.Assignment, error) {
	beat := orZero(request)
	t, err := g.allow(ctx, consume.onGroup(beat.Group))
	for i := 0; err == nil && i < len(beat.Topics); i++ {
		err = g.require(t, consume.onTopic(beat.Topics[i]))
	}
	if err != nil {
		return nil, err
	}
	// A member that has joined must be able to carry on without the metastore.
	joined := false
	g.mirror.View(func(s *meta.State) {
		if found := s.GroupNamed(beat.Group); found != nil {
			m := g.next.Groups.Member(found, beat.Member)
			joined = m != nil && m.Incarnation == beat.Token
		}
	})
	if err := g.requireGroupTopics(ctx, t, beat.Group, g.topicsOfMember(beat.Member), joined); err != nil {
		return nil, err
	}
	assignment, err := g.next.Groups.Heartbeat(ctx, request)
	if err != nil {
		return nil, err
	}
	if err := g.auth.recheck(t); err != nil {
		return nil, err
	}
	hidden := func(m *brokerapi.Member) bool {
		return slices.ContainsFunc(m.Topics, func(topic string) bool { return !has(t, consume, topic) })
	}
	if plan := assignment.PlanRequest; plan != nil && slices.ContainsFunc(plan.Members, hidden) {
		// The request would show this member topics that it may not consume, so it is withheld. The coordinator gets no
		// answer, and makes the plan itself.
		assignment.PlanRequest = nil
	}
	return assignment, nil
}

// SubmitPlan needs consume on the group, and on the topics of all its members.
func (g *Guard) SubmitPlan(ctx context.Context, name string, id int64, shares []*brokerapi.Share, direct bool) error {
	if err := g.allowGroup(ctx, name, topicsOfMembers); err != nil {
		return err
	}
	return g.next.Groups.SubmitPlan(ctx, name, id, shares, direct)
}

// Commit needs consume on the group, and on the topics, which it names only by id.
func (g *Guard) Commit(
	ctx context.Context, name string, commits []*brokerapi.Commit,
) ([]*brokerapi.CommitOutcome, error) {
	if err := g.allowCommits(ctx, name, commits); err != nil {
		return nil, err
	}
	return g.next.Groups.Commit(ctx, name, commits)
}

func (g *Guard) allowCommits(ctx context.Context, name string, commits []*brokerapi.Commit) error {
	t, err := g.allow(ctx, consume.onGroup(name))
	if err != nil || has(t, consume, everything) {
		return err
	}
	// A commit to a deleted topic passes this check. The metastore then refuses it as a stale grant.
	var unseen, denied bool
	check := func(s *meta.State) {
		unseen = slices.ContainsFunc(commits, func(c *brokerapi.Commit) bool { return c.TopicID > s.Cluster().Sequence })
		denied = slices.ContainsFunc(commits, func(c *brokerapi.Commit) bool { return mayNotConsume(s, t, c.TopicID) })
	}
	g.mirror.View(check)
	if unseen {
		if !catalog.New(g.mirror).Refresh(ctx) {
			return fault.NoMetastore()
		}
		g.mirror.View(check)
	}
	if unseen || denied {
		return g.forbid(t, "consume from every topic in the commit")
	}
	return nil
}

// LeaveGroup needs consume on the group, and on the member's topics.
func (g *Guard) LeaveGroup(ctx context.Context, name, member string, incarnation int64) error {
	if err := g.allowGroup(ctx, name, g.topicsOfMember(member)); err != nil {
		return err
	}
	return g.next.Groups.Leave(ctx, name, member, incarnation)
}

// SeekGroup needs consume on the group and on the topic.
func (g *Guard) SeekGroup(ctx context.Context, name, topic string, topicID int64, moves []*brokerapi.CursorMove) error {
	if _, err := g.allow(ctx, consume.onGroup(name), consume.onTopic(topic)); err != nil {
		return err
	}
	return g.next.Groups.Seek(ctx, name, topic, topicID, moves)
}

// DeleteGroup needs admin on the group, and consume on the topics that it has cursors in.
func (g *Guard) DeleteGroup(ctx context.Context, name string) error {
	t, err := g.allow(ctx, admin.onGroup(name))
	if err != nil {
		return err
	}
	err = g.requireGroupTopics(ctx, t, name, topicsOfCursors, false)
	if refusal, _ := errors.AsType[*fault.Error](err); fault.Is(refusal, fault.Forbidden) {
		// The topic that forbids the call may be deleted before a delayed try arrives.
		return cmp.Or(g.next.Groups.CancelDelete(ctx, name), err)
	}
	if err != nil {
		return err
	}
	return g.next.Groups.Delete(ctx, name)
}

// DeleteCursors needs admin on the group, and consume on the topic.
func (g *Guard) DeleteCursors(ctx context.Context, name, topic string, topicID int64) error {
	if _, err := g.allow(ctx, admin.onGroup(name), consume.onTopic(topic)); err != nil {
		return err
	}
	return g.next.Groups.DeleteCursors(ctx, name, topic, topicID)
}

// ListGroups lists the groups that the token may consume from.
func (g *Guard) ListGroups(ctx context.Context, page *brokerapi.ListPage) ([]*brokerapi.GroupSummary, error) {
	t, err := g.allow(ctx)
	if err != nil {
		return nil, err
	}
	groups, err := g.next.Groups.List(ctx, selection(t, consume, page))
	for _, summary := range groups {
		summary.Topics = visibleTopics(t, summary.Topics)
	}
	return groups, err
}

// DescribeGroup needs consume on the group.
func (g *Guard) DescribeGroup(ctx context.Context, name string, direct bool) (*brokerapi.GroupDescription, error) {
	t, err := g.allow(ctx, consume.onGroup(name))
	if err != nil {
		return nil, err
	}
	d, err := g.next.Groups.Describe(ctx, name, direct)
	if err != nil {
		return nil, err
	}
	d.Partitions = slices.DeleteFunc(d.Partitions, func(p *brokerapi.GroupPartition) bool { return !has(t, see, p.Topic) })
	for _, m := range d.Members {
		m.Topics = visibleTopics(t, m.Topics)
	}
	return d, nil
}

// affectedTopics finds the ids of the topics that a call on a group would affect.
type affectedTopics func(*meta.State, *metaapi.Group) []int64

func (g *Guard) topicsOfMember(id string) affectedTopics {
	return func(_ *meta.State, found *metaapi.Group) []int64 {
		return orZero(g.next.Groups.Member(found, id)).Topics
	}
}

func topicsOfMembers(_ *meta.State, g *metaapi.Group) (ids []int64) {
	for _, m := range g.Members {
		ids = append(ids, m.Topics...)
	}
	return ids
}

func topicsOfCursors(s *meta.State, g *metaapi.Group) []int64 { return s.CursorTopics(g.ID) }

// allowGroup is allow for consume on a group, and on the topics that a call on it would affect.
func (g *Guard) allowGroup(ctx context.Context, name string, affected affectedTopics) error {
	t, err := g.allow(ctx, consume.onGroup(name))
	if err != nil {
		return err
	}
	return g.requireGroupTopics(ctx, t, name, affected, false)
}

// requireGroupTopics checks consume on the topics that a call on a group would affect. It refreshes the mirror first,
// unless known says that the mirror already has those topics.
func (g *Guard) requireGroupTopics(
	ctx context.Context, t *metaapi.Token, name string, affected affectedTopics, known bool,
) (err error) {
	if has(t, consume, everything) {
		return nil
	}
	if !known && !catalog.New(g.mirror).Refresh(ctx) {
		return fault.NoMetastore()
	}
	g.mirror.View(func(s *meta.State) {
		denied := func(id int64) bool { return mayNotConsume(s, t, id) }
		if found := s.GroupNamed(name); found != nil && slices.ContainsFunc(affected(s, found), denied) {
			err = g.forbid(t, "consume from every topic that this would affect in group %q", name)
		}
	})
	return err
}

// mayNotConsume reports whether a topic exists and a token lacks consume on it.
func mayNotConsume(s *meta.State, t *metaapi.Token, topicID int64) bool {
	topic := s.Topic(topicID)
	return topic != nil && !has(t, consume, topic.Name)
}

func visibleTopics(t *metaapi.Token, names []string) []string {
	return slices.DeleteFunc(names, func(name string) bool { return !has(t, see, name) })
}
