package access

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
)

// A group may read topics that the caller has no right on. So a call also takes the
// right to consume from each topic whose reading it would change, and answers leave
// out the topics that the caller may not see.

// A reach finds the ids of the topics that a call on a group would affect.
type reach func(*meta.State, *metaapi.Group) []int64

func topicsOfMember(id string) reach {
	return func(_ *meta.State, group *metaapi.Group) []int64 { return orZero(meta.MemberOf(group, id)).Topics }
}

func topicsOfMembers(_ *meta.State, group *metaapi.Group) (topics []int64) {
	for _, m := range group.Members {
		topics = append(topics, m.Topics...)
	}
	return topics
}

func topicsOfCursors(s *meta.State, group *metaapi.Group) (topics []int64) {
	for _, c := range s.Cursors(group.ID) {
		topics = append(topics, c.Topic)
	}
	return topics
}

// requireReach checks the right to consume from the topics that a call on a group
// would affect. Unless the mirror is known to have them, it is brought up to date.
func (g *Guard) requireReach(ctx context.Context, t *metaapi.Token, group string, topics reach, known bool) (err error) {
	if has(t, consume, everything) {
		return nil
	}
	if !known && !g.sync(ctx) {
		return errNoMetastore()
	}
	g.mirror.View(func(s *meta.State) {
		barred := func(id int64) bool { return outside(s, t, id) }
		if found := s.GroupNamed(group); found != nil && slices.ContainsFunc(topics(s, found), barred) {
			err = g.forbid(t, "consume from every topic that this would affect in group %q", group)
		}
	})
	return err
}

// Heartbeat takes consume on the group, on the topics joined, and on those of the
// member that has the id, whose place a join would take.
func (g *Guard) Heartbeat(ctx context.Context, request *brokerapi.Heartbeat) (*brokerapi.Assignment, error) {
	beat := orZero(request)
	t, err := g.allow(ctx, consume, "group", beat.Group)
	for i := 0; err == nil && i < len(beat.Topics); i++ {
		err = g.require(t, consume, "topic", beat.Topics[i])
	}
	if err != nil {
		return nil, err
	}
	// A member that has joined must be able to carry on without the metastore.
	joined := false
	g.mirror.View(func(s *meta.State) {
		m := meta.MemberOf(orZero(s.GroupNamed(beat.Group)), beat.Member)
		joined = m != nil && m.Incarnation == beat.Token
	})
	if err := g.requireReach(ctx, t, beat.Group, topicsOfMember(beat.Member), joined); err != nil {
		return nil, err
	}
	assignment, err := g.next.Heartbeat(ctx, request)
	if err == nil {
		err = g.confirm(t)
	}
	if err != nil {
		return nil, err
	}
	barred := func(topic string) bool { return !has(t, consume, topic) }
	if plan := assignment.PlanRequest; plan != nil &&
		slices.ContainsFunc(plan.Members, func(m *brokerapi.Member) bool { return slices.ContainsFunc(m.Topics, barred) }) {
		// The coordinator makes the plan when the leader does not.
		assignment.PlanRequest = nil
	}
	return assignment, nil
}

// SubmitPlan takes consume on the group, and on the topics of all its members.
func (g *Guard) SubmitPlan(ctx context.Context, group string, request int64, shares []*brokerapi.Share, direct bool) error {
	t, err := g.allow(ctx, consume, "group", group)
	if err != nil {
		return err
	}
	if err := g.requireReach(ctx, t, group, topicsOfMembers, false); err != nil {
		return err
	}
	return g.next.SubmitPlan(ctx, group, request, shares, direct)
}

// Commit takes consume on the group, and on the topics, which it gives only by id.
func (g *Guard) Commit(ctx context.Context, group string, commits []*brokerapi.Commit) ([]*brokerapi.CommitOutcome, error) {
	t, err := g.allow(ctx, consume, "group", group)
	if err != nil {
		return nil, err
	}
	if has(t, consume, everything) {
		return g.next.Commit(ctx, group, commits)
	}
	// A topic that has been deleted is let through, for its grant to be found stale.
	var unseen, barred bool
	look := func(s *meta.State) {
		unseen = slices.ContainsFunc(commits, func(c *brokerapi.Commit) bool { return c.TopicID > s.Cluster().Sequence })
		barred = slices.ContainsFunc(commits, func(c *brokerapi.Commit) bool { return outside(s, t, c.TopicID) })
	}
	if g.mirror.View(look); unseen {
		if !g.sync(ctx) {
			return nil, errNoMetastore()
		}
		g.mirror.View(look)
	}
	if unseen || barred {
		return nil, g.forbid(t, "consume from every topic in the commit")
	}
	return g.next.Commit(ctx, group, commits)
}

// outside reports whether a topic exists that a token may not consume from.
func outside(s *meta.State, t *metaapi.Token, id int64) bool {
	topic := s.Topic(id)
	return topic != nil && !has(t, consume, topic.Name)
}

func errNoMetastore() error {
	return fault.New(fault.Unavailable, "the broker cannot reach the metastore")
}

// LeaveGroup takes consume on the group, and on the member's topics.
func (g *Guard) LeaveGroup(ctx context.Context, group, member string, token int64) error {
	t, err := g.allow(ctx, consume, "group", group)
	if err != nil {
		return err
	}
	if err := g.requireReach(ctx, t, group, topicsOfMember(member), false); err != nil {
		return err
	}
	return g.next.LeaveGroup(ctx, group, member, token)
}

// SeekGroup takes consume on the group and on the topic.
func (g *Guard) SeekGroup(ctx context.Context, group, topic string, topicID int64, moves []*brokerapi.CursorMove) error {
	t, err := g.allow(ctx, consume, "group", group)
	if err != nil {
		return err
	}
	if err := g.require(t, consume, "topic", topic); err != nil {
		return err
	}
	return g.next.SeekGroup(ctx, group, topic, topicID, moves)
}

// DeleteGroup takes admin on the group, and consume on the topics that it has cursors in.
func (g *Guard) DeleteGroup(ctx context.Context, group string) error {
	t, err := g.allow(ctx, admin, "group", group)
	if err != nil {
		return err
	}
	if err := g.requireReach(ctx, t, group, topicsOfCursors, false); err != nil {
		if refusal, ok := errors.AsType[*fault.Error](err); ok && refusal.Code == fault.Forbidden {
			// The topic that bars the call may be deleted before a delayed try arrives.
			return cmp.Or(g.next.WithdrawGroupCall(ctx, group), err)
		}
		return err
	}
	return g.next.DeleteGroup(ctx, group)
}

// DeleteCursors takes admin on the group, and consume on the topic.
func (g *Guard) DeleteCursors(ctx context.Context, group, topic string, topicID int64) error {
	t, err := g.allow(ctx, admin, "group", group)
	if err != nil {
		return err
	}
	if err := g.require(t, consume, "topic", topic); err != nil {
		return err
	}
	return g.next.DeleteCursors(ctx, group, topic, topicID)
}

// ListGroups lists those that the token may consume from.
func (g *Guard) ListGroups(ctx context.Context) ([]*brokerapi.GroupSummary, error) {
	t, err := g.identify(ctx)
	if err != nil {
		return nil, err
	}
	groups, err := g.next.ListGroups(ctx)
	groups = slices.DeleteFunc(groups, func(group *brokerapi.GroupSummary) bool { return !has(t, consume, group.Name) })
	for _, group := range groups {
		group.Topics = visible(t, group.Topics)
	}
	return groups, err
}

// DescribeGroup takes consume on the group.
func (g *Guard) DescribeGroup(ctx context.Context, group string, direct bool) (*brokerapi.GroupDescription, error) {
	t, err := g.allow(ctx, consume, "group", group)
	if err != nil {
		return nil, err
	}
	d, err := g.next.DescribeGroup(ctx, group, direct)
	if err != nil {
		return nil, err
	}
	d.Partitions = slices.DeleteFunc(d.Partitions, func(p *brokerapi.GroupPartition) bool { return !has(t, see, p.Topic) })
	for _, m := range d.Members {
		m.Topics = visible(t, m.Topics)
	}
	return d, nil
}

func visible(t *metaapi.Token, topics []string) []string {
	return slices.DeleteFunc(topics, func(topic string) bool { return !has(t, see, topic) })
}
