// Package group serves consumer groups, and coordinates the groups that are assigned to this broker.
//
// Members, the plan, grants and cursors are all in the metadata, and the state machine alone decides who holds a
// partition. So any broker can take a commit, a join or a leave. A group's coordinator adds only what must not go
// through Raft: it times heartbeats, makes the plan or asks a member for one, and tells each member its grants. It can
// be replaced at any moment. A slow or deposed coordinator can delay a group but never give a partition two holders.
//
// The groups of Kafka clients have the same records and cursors, and a coordinator of another kind. See kafka.go.
package group

import (
	"cmp"
	"context"
	"log/slog"
	"slices"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/quire-mq/quire/broker/internal/catalog"
	"github.com/quire-mq/quire/broker/internal/clock"
	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/broker/internal/messages"
	"github.com/quire-mq/quire/broker/internal/owned"
	"github.com/quire-mq/quire/broker/internal/partition"
	"github.com/quire-mq/quire/broker/internal/route"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/limits"
	"github.com/quire-mq/quire/internal/meta"
)

const (
	defaultSession = 10 * time.Second
	minSession     = time.Second
	maxSession     = time.Hour
)

// A Service serves the calls on groups. Every exported field is required.
type Service struct {
	// Broker and Address are this broker's id and address.
	Broker, Address string
	Mirror          *meta.Mirror
	Clock           *clock.Clock
	Router          *route.Router
	Partitions      *partition.Set
	Messages        *messages.Service
	Metrics         *Metrics
	Logger          *slog.Logger

	coordinators owned.Set[int64, coordinator]
	readers      readers
	kafka        kafkaCoordinators
}

// Heartbeat passes a member's heartbeat to the coordinator. If the heartbeat asks to join, it adds the member first.
func (s *Service) Heartbeat(ctx context.Context, beat *brokerapi.Heartbeat) (*brokerapi.Assignment, error) {
	if err := checkHeartbeat(beat); err != nil {
		return nil, err
	}
	cat := catalog.New(s.Mirror)
	index := beat.Index
	var err *fault.Error
	// A heartbeat with version 0 asks to join. Its Token is the member's incarnation, and not an access token.
	if beat.Version == 0 {
		if index, err = s.join(ctx, cat, beat); err != nil {
			return nil, err
		}
	}
	g, err := find(ctx, cat, beat.Group)
	if fault.Is(err, fault.GroupNotFound) {
		err = errUnknownMember(beat)
	}
	if err != nil {
		return nil, err
	}
	// The member may have joined through another broker a moment ago.
	if m := s.Member(g, beat.Member); (m == nil || m.Incarnation != beat.Token) && !cat.Refresh(ctx) {
		return nil, fault.NoMetastore()
	}
	if s.isIdle(g) {
		return nil, errUnknownMember(beat)
	}
	target, err := s.locate(g, beat.Direct)
	if err != nil {
		return nil, err
	}
	return route.Call(target,
		func(c *coordinator) (*brokerapi.Assignment, *fault.Error) { return c.heartbeat(ctx, beat) },
		func(peer *brokerapi.BrokerClient) (*brokerapi.Assignment, error) {
			forward := *beat
			forward.Direct = true
			forward.Index = index
			return peer.Heartbeat(ctx, &forward)
		})
}

// Member is meta.MemberOf, which needs no search at the group's coordinator. It may be called in a view of the mirror.
func (s *Service) Member(g *metaapi.Group, id string) *metaapi.GroupMember {
	if c := s.coordinators.Get(g.ID); c != nil {
		return c.member(g, id)
	}
	return meta.MemberOf(g, id)
}

func checkHeartbeat(beat *brokerapi.Heartbeat) *fault.Error {
	if beat == nil {
		return fault.NoRequest()
	}
	if err := cmp.Or(fault.CheckName("group", beat.Group), fault.CheckName("member", beat.Member)); err != nil {
		return err
	}
	switch session := time.Duration(beat.SessionMs) * time.Millisecond; {
	case beat.Token == 0:
		return fault.New(fault.Invalid, "a member needs a random token that is not 0")
	case session != 0 && (session < minSession || session > maxSession):
		return fault.New(fault.Invalid, "a session must be from %v to %v; got %v", minSession, maxSession, session)
	case beat.Version == 0:
		return fault.CheckRange("a member's topics", int32(len(beat.Topics)), limits.Subscriptions, "the limit")
	}
	return nil
}

// join puts a member in the metadata, and waits briefly for a new group to get a coordinator. It returns the change
// index that the join is based on, so that a forwarded copy of the heartbeat cannot displace a later join.
func (s *Service) join(
	ctx context.Context, cat *catalog.Catalog, beat *brokerapi.Heartbeat,
) (index int64, _ *fault.Error) {
	if !cat.Refresh(ctx) {
		return 0, fault.NoMetastore()
	}
	member := &metaapi.GroupMember{
		ID: beat.Member, Incarnation: beat.Token, Plans: beat.Plans,
		SessionMs: cmp.Or(beat.SessionMs, int32(defaultSession.Milliseconds())),
	}
	for _, name := range beat.Topics {
		topic, err := cat.Topic(ctx, name, 0)
		if err != nil {
			return 0, err
		}
		member.Topics = append(member.Topics, topic.ID)
	}
	slices.Sort(member.Topics)
	member.Topics = slices.Compact(member.Topics)

	// A member may repeat its request to join until it has a grant. A repeat must not cost a Raft write.
	joined := false
	s.Mirror.View(func(state *meta.State) {
		index = cmp.Or(beat.Index, state.ChangeIndex())
		g := state.GroupNamed(beat.Group)
		joined = g != nil && member.Equals(s.Member(g, member.ID))
	})
	if joined {
		return index, nil
	}
	ctx = catalog.WithCall(ctx, &brokerapi.Call{Index: index})
	_, err := cat.Change(ctx, memberSubject(beat.Group, beat.Member), func() (*metaapi.Command, *fault.Error) {
		id, err := idForCommand(ctx, cat, beat.Group)
		return &metaapi.Command{Join: &metaapi.Join{Group: id, GroupName: beat.Group, Member: member}}, err
	})
	if err != nil {
		return 0, err
	}
	cat.Await(ctx, func(state *meta.State) bool {
		g := state.GroupNamed(beat.Group)
		return g == nil || g.Coordinator != ""
	})
	return index, nil
}

// SubmitPlan passes the plan that a group's leader has made to the coordinator.
func (s *Service) SubmitPlan(ctx context.Context, name string, id int64, shares []*brokerapi.Share, direct bool) error {
	g, refusal := find(ctx, catalog.New(s.Mirror), name)
	if refusal != nil {
		return refusal
	}
	if s.isIdle(g) {
		return nil // The leader has gone since it was asked for the plan.
	}
	target, refusal := s.locate(g, direct)
	if refusal != nil {
		return refusal
	}
	type none struct{}
	_, err := route.Call(target,
		func(c *coordinator) (none, *fault.Error) { return none{}, c.submitPlan(ctx, id, shares) },
		func(peer *brokerapi.BrokerClient) (none, error) {
			return none{}, peer.SubmitPlan(ctx, name, id, shares, true)
		})
	return err
}

// Leave removes a member.
func (s *Service) Leave(ctx context.Context, name, member string, incarnation int64) error {
	cat := catalog.New(s.Mirror)
	_, err := cat.Change(ctx, memberSubject(name, member), func() (*metaapi.Command, *fault.Error) {
		switch g, err := find(ctx, cat, name); {
		case err == nil:
			return &metaapi.Command{Leave: &metaapi.Leave{Group: g.ID, Member: member, Incarnation: incarnation}}, nil
		case err.Code == fault.GroupNotFound:
			return nil, nil
		default:
			return nil, err
		}
	})
	return fault.OrNil(err)
}

func memberSubject(group, member string) string {
	return meta.Subject("group", group, "member", member)
}

// Delete deletes a group and its cursors.
func (s *Service) Delete(ctx context.Context, name string) error {
	cat := catalog.New(s.Mirror)
	_, err := cat.Change(ctx, meta.Subject("group", name), func() (*metaapi.Command, *fault.Error) {
		g, err := find(ctx, cat, name)
		if err != nil {
			return nil, err
		}
		return &metaapi.Command{DeleteGroup: &metaapi.DeleteGroup{Group: g.ID}}, nil
	})
	return fault.OrNil(err)
}

// CancelDelete cancels the Delete that has the same call id, so that a try of it that arrives late is not applied.
func (s *Service) CancelDelete(ctx context.Context, name string) error {
	cat := catalog.New(s.Mirror)
	call, err := cat.BeginCall(ctx, meta.Subject("group", name))
	if err != nil {
		return err
	}
	return fault.OrNil(cat.CancelCall(ctx, call))
}

// find finds a group by name.
func find(ctx context.Context, cat *catalog.Catalog, name string) (g *metaapi.Group, _ *fault.Error) {
	err := cat.Find(ctx, "group", name, func(s *meta.State) bool {
		g = s.GroupNamed(name)
		return g != nil
	})
	if err == nil && g == nil {
		err = fault.New(fault.GroupNotFound, "group %q does not exist", name)
	}
	return g, err
}

// idForCommand returns the group id to put in a Join or a Seek. From format 2 on it is 0: the command carries the
// group's name, and creates a missing group atomically. At format 1 a missing group is created here, in advance.
func idForCommand(ctx context.Context, cat *catalog.Catalog, name string) (int64, *fault.Error) {
	switch g, err := find(ctx, cat, name); {
	case err != nil && err.Code != fault.GroupNotFound:
		return 0, err
	case cat.InCall():
		return 0, nil
	case err == nil:
		return g.ID, nil
	}
	return cat.Propose(ctx, &metaapi.Command{CreateGroup: &metaapi.CreateGroup{Name: name}})
}

// isIdle reports whether a group now has no members that are Quire clients, and so no coordinator for them. A group
// without any members costs only its records.
func (s *Service) isIdle(g *metaapi.Group) (idle bool) {
	s.Mirror.View(func(state *meta.State) { idle = protocolOf(state.Group(g.ID)) != quireProtocol })
	return idle
}

const (
	quireProtocol = "quire"
	kafkaProtocol = "kafka"
)

// protocolOf returns what a group's members speak, or "" if it has none or is nil.
func protocolOf(g *metaapi.Group) string {
	switch {
	case g == nil || len(g.Members) == 0:
		return ""
	case meta.HasKafkaMembers(g):
		return kafkaProtocol
	}
	return quireProtocol
}

func (s *Service) locate(g *metaapi.Group, direct bool) (route.Target[coordinator], *fault.Error) {
	return route.Coordinator(s.Router, "group", g.Name, direct, func(state *meta.State) (_ *coordinator, addr string) {
		if latest := state.Group(g.ID); latest != nil {
			addr = route.Address(state, latest.Coordinator)
		}
		return s.coordinators.Get(g.ID), addr
	})
}

// Observe starts, wakes and stops coordinators after state has merged an update. A coordinator that it starts stops
// when ctx ends, if not before.
func (s *Service) Observe(ctx context.Context, state *meta.State, update *metaapi.Update) {
	s.kafka.lifetime = ctx
	if update.Full {
		for _, id := range slices.Concat(s.coordinators.Keys(), s.kafka.Keys()) {
			s.reconcile(ctx, state, id)
		}
		for g := range state.GroupsFrom("") {
			s.reconcile(ctx, state, g.ID)
		}
	}
	refresh := func(c *coordinator) { c.refreshDue.Notify() }
	for _, change := range update.Changes {
		switch {
		case change.Group != nil:
			s.reconcile(ctx, state, change.Group.ID)
		case change.MemberChange != nil:
			s.reconcile(ctx, state, change.MemberChange.Group)
		case change.RemovedGroup != nil:
			s.reconcile(ctx, state, *change.RemovedGroup)
		case change.Cursor != nil:
			if c := s.coordinators.Get(change.Cursor.Group); c != nil {
				c.touched.Post(meta.CursorKey(change.Cursor))
			}
		case change.Topic != nil:
			s.readers.each(change.Topic.ID, refresh)
		case change.RemovedTopic != nil:
			s.readers.each(*change.RemovedTopic, refresh)
		case change.Partition != nil && change.Partition.Layout > 1:
			// A partition matters to groups only after a resize, when it may get a cut or be emptied for good.
			s.readers.each(change.Partition.Topic, func(c *coordinator) { c.touched.Post(meta.KeyOf(change.Partition)) })
		}
	}
}

func (s *Service) reconcile(ctx context.Context, state *meta.State, id int64) {
	g := state.Group(id)
	s.reconcileKafka(id, g)
	if protocolOf(g) != quireProtocol || g.Coordinator != s.Broker {
		s.coordinators.Remove(id)
		return
	}
	start := func(ctx context.Context) (*coordinator, func()) { return newCoordinator(ctx, s, g) }
	s.coordinators.Ensure(ctx, id, g.Epoch, start).refreshDue.Notify()
}

// Wait returns once every coordinator has stopped. Call it after the last Observe.
func (s *Service) Wait() {
	s.coordinators.Wait()
	s.kafka.Wait()
}

// Metrics are totals over a broker's coordinators.
type Metrics struct{ plans, expired prometheus.Counter }

// NewMetrics registers the metrics, unless the registerer is nil.
func NewMetrics(registerer prometheus.Registerer) *Metrics {
	counter := func(name, help string) prometheus.Counter {
		return promauto.With(registerer).NewCounter(prometheus.CounterOpts{Name: name, Help: help})
	}
	return &Metrics{
		plans:   counter("quire_broker_group_plans_total", "Plans made for groups."),
		expired: counter("quire_broker_expired_members_total", "Members removed for their silence."),
	}
}
