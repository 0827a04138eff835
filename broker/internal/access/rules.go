package access

import (
	"cmp"
	"context"
	"errors"
	"slices"

	"github.com/quire-mq/quire/broker/internal/catalog"
	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/broker/internal/queue"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
)

// Topics. An id beside a topic's name can only make a call fail, so the name is all that is checked.

// CreateTopic needs admin on the topic.
func (g *Guard) CreateTopic(ctx context.Context, request *brokerapi.CreateTopicRequest) (*brokerapi.Topic, error) {
	if _, err := g.allow(ctx, admin.onTopic(orZero(request).Name)); err != nil {
		return nil, err
	}
	return g.next.Topics.Create(ctx, request)
}

// AlterTopic needs admin on the topic.
func (g *Guard) AlterTopic(ctx context.Context, request *brokerapi.AlterTopicRequest) (*brokerapi.Topic, error) {
	if _, err := g.allow(ctx, admin.onTopic(orZero(request).Topic)); err != nil {
		return nil, err
	}
	return g.next.Topics.Alter(ctx, request)
}

// ResizeTopic needs admin on the topic.
func (g *Guard) ResizeTopic(ctx context.Context, topic string, id int64, partitions int32) (*brokerapi.Topic, error) {
	if _, err := g.allow(ctx, admin.onTopic(topic)); err != nil {
		return nil, err
	}
	return g.next.Topics.Resize(ctx, topic, id, partitions)
}

// DeleteTopic needs admin on the topic.
func (g *Guard) DeleteTopic(ctx context.Context, topic string, id int64) error {
	if _, err := g.allow(ctx, admin.onTopic(topic)); err != nil {
		return err
	}
	return g.next.Topics.Delete(ctx, topic, id)
}

// ListTopics lists those that the token has any right on.
func (g *Guard) ListTopics(ctx context.Context) ([]*brokerapi.Topic, error) {
	t, err := g.allow(ctx)
	if err != nil {
		return nil, err
	}
	all, err := g.next.Topics.List(ctx)
	return slices.DeleteFunc(all, func(topic *brokerapi.Topic) bool { return !has(t, see, topic.Name) }), err
}

// DescribeTopic needs any right on the topic.
func (g *Guard) DescribeTopic(ctx context.Context, topic string) (*brokerapi.TopicDescription, error) {
	if _, err := g.allow(ctx, see.onTopic(topic)); err != nil {
		return nil, err
	}
	return g.next.Topics.Describe(ctx, topic)
}

// Route needs any right on the topic. Its reply tells the client the token's rate.
func (g *Guard) Route(ctx context.Context, topic string, id int64) (*brokerapi.Route, error) {
	t, err := g.allow(ctx, see.onTopic(topic))
	if err != nil {
		return nil, err
	}
	reply, err := g.next.Topics.Route(ctx, topic, id)
	if err == nil {
		reply.ProduceRate = t.ProduceRate
	}
	return reply, err
}

// Messages.

// IssueProducer needs the right to produce to something.
func (g *Guard) IssueProducer(ctx context.Context, floor int64) (int64, error) {
	t, err := g.allow(ctx)
	if err != nil {
		return 0, err
	}
	if len(t.Produce)+len(t.ProduceNames)+len(t.Admin)+len(t.AdminNames) == 0 {
		return 0, g.forbid(t, "produce")
	}
	return g.next.Messages.IssueProducer(ctx, floor)
}

// Produce needs produce on every topic named.
func (g *Guard) Produce(ctx context.Context, request *brokerapi.ProduceRequest) ([]*brokerapi.Receipt, error) {
	batches := orZero(request).Batches
	t, err := allowTopics(ctx, g, produce, batches)
	if err != nil {
		return nil, err
	}
	if err := throttleWrite(ctx, g.rates, t, batches, batchSize); err != nil {
		return nil, err
	}
	return g.next.Messages.Produce(ctx, request)
}

// Send needs produce on the topic.
func (g *Guard) Send(ctx context.Context, request *brokerapi.SendRequest) ([]*brokerapi.Receipt, error) {
	t, err := g.allow(ctx, produce.onTopic(orZero(request).Topic))
	if err != nil {
		return nil, err
	}
	if err := throttleWrite(ctx, g.rates, t, orZero(request).Messages, messageSize); err != nil {
		return nil, err
	}
	return g.next.Messages.Send(ctx, request)
}

// Fetch needs consume on every topic named. It fails if the token is revoked while the call waits.
func (g *Guard) Fetch(ctx context.Context, request *brokerapi.FetchRequest) (*brokerapi.FetchResponse, error) {
	t, err := allowTopics(ctx, g, consume, orZero(request).Positions)
	if err != nil {
		return nil, err
	}
	var response *brokerapi.FetchResponse
	err = g.rates.throttleFetch(ctx, t, request, func(request *brokerapi.FetchRequest) (_ int, err error) {
		if response, err = g.next.Messages.Fetch(ctx, request); err != nil {
			return 0, err
		}
		return sum(response.Results, fetchedSize), g.auth.recheck(t)
	})
	if err != nil {
		return nil, err
	}
	if response == nil {
		response = &brokerapi.FetchResponse{OutOfTouch: !g.mirror.Connected()}
	}
	return response, nil
}

// Receive needs what Fetch does.
func (g *Guard) Receive(ctx context.Context, request *brokerapi.FetchRequest) ([]*brokerapi.Received, error) {
	t, err := allowTopics(ctx, g, consume, orZero(request).Positions)
	if err != nil {
		return nil, err
	}
	received := []*brokerapi.Received{}
	err = g.rates.throttleFetch(ctx, t, request, func(request *brokerapi.FetchRequest) (_ int, err error) {
		if received, err = g.next.Messages.Receive(ctx, request); err != nil {
			return 0, err
		}
		return sum(received, receivedSize), g.auth.recheck(t)
	})
	if err != nil {
		return nil, err
	}
	return received, nil
}

// Seek needs any right on every topic named.
func (g *Guard) Seek(ctx context.Context, request *brokerapi.SeekRequest) ([]*brokerapi.Offsets, error) {
	if _, err := allowTopics(ctx, g, see, orZero(request).Queries); err != nil {
		return nil, err
	}
	return g.next.Messages.Seek(ctx, request)
}

// Groups. A group may read topics that the caller has no right on. So a call also needs consume on each
// topic whose reading it would change, and replies leave out the topics that the caller may not see.

// Heartbeat needs consume on the group, on the topics that it joins with,
// and on those of the member that has the id now, which a join would replace.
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
		m := meta.MemberOf(orZero(s.GroupNamed(beat.Group)), beat.Member)
		joined = m != nil && m.Incarnation == beat.Token
	})
	if err := g.requireGroupTopics(ctx, t, beat.Group, topicsOfMember(beat.Member), joined); err != nil {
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
	t, err := g.allow(ctx, consume.onGroup(name))
	if err != nil {
		return nil, err
	}
	if has(t, consume, everything) {
		return g.next.Groups.Commit(ctx, name, commits)
	}
	// A commit to a deleted topic passes this check. The metastore then refuses it as a stale grant.
	var unseen, denied bool
	check := func(s *meta.State) {
		unseen = slices.ContainsFunc(commits, func(c *brokerapi.Commit) bool { return c.TopicID > s.Cluster().Sequence })
		denied = slices.ContainsFunc(commits, func(c *brokerapi.Commit) bool { return mayNotConsume(s, t, c.TopicID) })
	}
	g.mirror.View(check)
	if unseen {
		if !catalog.New(g.mirror).Sync(ctx) {
			return nil, fault.NoMetastore()
		}
		g.mirror.View(check)
	}
	if unseen || denied {
		return nil, g.forbid(t, "consume from every topic in the commit")
	}
	return g.next.Groups.Commit(ctx, name, commits)
}

// LeaveGroup needs consume on the group, and on the member's topics.
func (g *Guard) LeaveGroup(ctx context.Context, name, member string, incarnation int64) error {
	if err := g.allowGroup(ctx, name, topicsOfMember(member)); err != nil {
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

// ListGroups lists those that the token may consume from.
func (g *Guard) ListGroups(ctx context.Context) ([]*brokerapi.GroupSummary, error) {
	t, err := g.allow(ctx)
	if err != nil {
		return nil, err
	}
	groups, err := g.next.Groups.List(ctx)
	groups = slices.DeleteFunc(groups, func(s *brokerapi.GroupSummary) bool { return !has(t, consume, s.Name) })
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

func topicsOfMember(id string) affectedTopics {
	return func(_ *meta.State, g *metaapi.Group) []int64 { return orZero(meta.MemberOf(g, id)).Topics }
}

func topicsOfMembers(_ *meta.State, g *metaapi.Group) (ids []int64) {
	for _, m := range g.Members {
		ids = append(ids, m.Topics...)
	}
	return ids
}

func topicsOfCursors(s *meta.State, g *metaapi.Group) (ids []int64) {
	for _, c := range s.Cursors(g.ID) {
		ids = append(ids, c.Topic)
	}
	return ids
}

// allowGroup is allow for consume on a group, and on the topics that a call on it would affect.
func (g *Guard) allowGroup(ctx context.Context, name string, affected affectedTopics) error {
	t, err := g.allow(ctx, consume.onGroup(name))
	if err != nil {
		return err
	}
	return g.requireGroupTopics(ctx, t, name, affected, false)
}

// requireGroupTopics checks consume on the topics that a call on a group would
// affect. It syncs the mirror first, unless that is known to have them.
func (g *Guard) requireGroupTopics(
	ctx context.Context, t *metaapi.Token, name string, affected affectedTopics, known bool,
) (err error) {
	if has(t, consume, everything) {
		return nil
	}
	if !known && !catalog.New(g.mirror).Sync(ctx) {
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

// Queues. A right on a queue is a right to its topic's messages, which whoever created the queue had to have.

// CreateQueue needs admin on the queue and on its dead-letter topic, and consume on its topic.
func (g *Guard) CreateQueue(
	ctx context.Context, name string, settings *brokerapi.QueueSettings, nonce int64,
) (*brokerapi.Queue, error) {
	topic, deadLetter := orZero(settings).Topic, queue.DeadLetterTopic(name, orZero(settings))
	if _, err := g.allow(ctx, admin.onQueue(name), consume.onTopic(topic), admin.onTopic(deadLetter)); err != nil {
		return nil, err
	}
	return g.next.Queues.Create(ctx, name, settings, nonce)
}

// DeleteQueue needs admin on the queue.
func (g *Guard) DeleteQueue(ctx context.Context, name string, id int64) error {
	if _, err := g.allow(ctx, admin.onQueue(name)); err != nil {
		return err
	}
	return g.next.Queues.Delete(ctx, name, id)
}

// RedriveQueue needs admin on the queue.
func (g *Guard) RedriveQueue(ctx context.Context, name string, id int64) (int64, error) {
	if _, err := g.allow(ctx, admin.onQueue(name)); err != nil {
		return 0, err
	}
	return g.next.Queues.Redrive(ctx, name, id)
}

// ListQueues lists those that the token may consume from.
func (g *Guard) ListQueues(ctx context.Context) ([]*brokerapi.Queue, error) {
	t, err := g.allow(ctx)
	if err != nil {
		return nil, err
	}
	queues, err := g.next.Queues.List(ctx)
	return slices.DeleteFunc(queues, func(q *brokerapi.Queue) bool { return !has(t, consume, q.Name) }), err
}

// DescribeQueue needs consume on the queue.
func (g *Guard) DescribeQueue(ctx context.Context, name string, direct bool) (*brokerapi.QueueDescription, error) {
	if _, err := g.allow(ctx, consume.onQueue(name)); err != nil {
		return nil, err
	}
	d, _, err := g.next.Queues.Describe(ctx, name, direct)
	return d, err
}

// Lease needs consume on the queue. It fails if the token is revoked while the call waits. A token that is over its
// rate finds no jobs.
func (g *Guard) Lease(ctx context.Context, request *brokerapi.LeaseRequest) (*brokerapi.Leased, error) {
	t, err := g.allow(ctx, consume.onQueue(orZero(request).Queue))
	if err != nil {
		return nil, err
	}
	if request == nil {
		return nil, fault.NoRequest()
	}
	leased := new(brokerapi.Leased)
	err = g.rates.throttleRead(ctx, t, request.WaitMs, func(waitMs int32) (_ int, err error) {
		throttled := *request
		throttled.WaitMs = waitMs
		if leased, err = g.next.Queues.Lease(ctx, &throttled); err != nil {
			return 0, err
		}
		if err = g.auth.recheck(t); err != nil {
			g.next.Queues.Release(ctx, leased)
		}
		return sum(leased.Jobs, jobSize), err
	})
	if err != nil {
		return nil, err
	}
	return leased, nil
}

// Settle needs consume on the queue.
func (g *Guard) Settle(ctx context.Context, request *brokerapi.SettleRequest) ([]*brokerapi.SettleFailure, error) {
	if _, err := g.allow(ctx, consume.onQueue(orZero(request).Queue)); err != nil {
		return nil, err
	}
	return g.next.Queues.Settle(ctx, request)
}

// The cluster and its tokens.

// ChangeIndex needs any token.
func (g *Guard) ChangeIndex(ctx context.Context) (int64, error) {
	if _, err := g.allow(ctx); err != nil {
		return 0, err
	}
	return g.next.Cluster.ChangeIndex(ctx)
}

// ClusterStatus needs some right on every name, since its problems may name any topic.
func (g *Guard) ClusterStatus(ctx context.Context) (*brokerapi.ClusterStatus, error) {
	if err := g.allowCluster(ctx, see); err != nil {
		return nil, err
	}
	return g.next.Cluster.Status(ctx), nil
}

// MovePartition needs admin on every name.
func (g *Guard) MovePartition(ctx context.Context, topic string, topicID int64, partition int32, broker string) error {
	if err := g.allowCluster(ctx, admin); err != nil {
		return err
	}
	return g.next.Cluster.MovePartition(ctx, topic, topicID, partition, broker)
}

// DrainNode needs admin on every name.
func (g *Guard) DrainNode(ctx context.Context, node string, cancel bool) (*brokerapi.Drain, error) {
	if err := g.allowCluster(ctx, admin); err != nil {
		return nil, err
	}
	return g.next.Cluster.DrainNode(ctx, node, cancel)
}

// ForgetNode needs admin on every name.
func (g *Guard) ForgetNode(ctx context.Context, node string, confirm bool) (*brokerapi.Forgetting, error) {
	if err := g.allowCluster(ctx, admin); err != nil {
		return nil, err
	}
	return g.next.Cluster.ForgetNode(ctx, node, confirm)
}

// Backup needs admin on every name.
func (g *Guard) Backup(ctx context.Context) (*brokerapi.Backup, error) {
	if err := g.allowCluster(ctx, admin); err != nil {
		return nil, err
	}
	return g.next.Cluster.Backup(ctx)
}

// CreateToken needs admin on every name.
func (g *Guard) CreateToken(ctx context.Context, token *brokerapi.Token, hash []byte) (*brokerapi.Token, error) {
	if err := g.allowCluster(ctx, admin); err != nil {
		return nil, err
	}
	if g.auth.credentials == nil {
		// Anybody could leave a token behind for the day that the cluster is secured.
		return nil, fault.New(fault.Invalid,
			"the cluster runs without TLS, and so has no use for tokens; see quire security init")
	}
	return g.next.Tokens.Create(ctx, token, hash)
}

// ListTokens needs admin on every name.
func (g *Guard) ListTokens(ctx context.Context) ([]*brokerapi.Token, error) {
	if err := g.allowCluster(ctx, admin); err != nil {
		return nil, err
	}
	return g.next.Tokens.List(ctx)
}

// RevokeToken needs admin on every name.
func (g *Guard) RevokeToken(ctx context.Context, name string, id int64) error {
	if err := g.allowCluster(ctx, admin); err != nil {
		return err
	}
	return g.next.Tokens.Revoke(ctx, name, id)
}
