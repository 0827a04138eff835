package group

// This file coordinates the groups whose members are Kafka clients. Their protocol has the coordinator gather the
// members at each rebalance, which package classic does in memory. Each finished generation is stored as the group's
// members, so the next coordinator goes on from it without a rebalance.

import (
	"bytes"
	"context"
	"slices"
	"sync/atomic"
	"time"

	"github.com/quire-mq/quire/broker/internal/catalog"
	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/broker/internal/group/internal/classic"
	"github.com/quire-mq/quire/broker/internal/owned"
	"github.com/quire-mq/quire/broker/internal/route"
	"github.com/quire-mq/quire/internal/gen/classicapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/limits"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/rpc/rpcserver"
	"github.com/quire-mq/quire/internal/xslices"
)

// kafkaCoordinators has a coordinator for each group that has Kafka members, or that one is joining.
type kafkaCoordinators struct {
	owned.Set[int64, kafkaCoordinator]
	// lifetime bounds the coordinators. The mirror's lock guards it.
	lifetime context.Context
}

// CallClassic serves a join, a sync, a heartbeat or a leave, wherever the group's coordinator is.
func (s *Service) CallClassic(ctx context.Context, r *classicapi.Request) *classicapi.Answer {
	refuse := func(code classicapi.Code) *classicapi.Answer {
		return &classicapi.Answer{Code: code, Member: r.Member, Generation: -1}
	}
	if code := checkClassic(r); code != classicapi.Code_NONE {
		return refuse(code)
	}
	g, code := s.findClassic(ctx, r)
	if code != classicapi.Code_NONE {
		return refuse(code)
	}
	target, err := route.Coordinator(s.Router, "group", g.Name, r.Direct,
		func(state *meta.State) (_ *kafkaCoordinator, addr string) {
			if g = state.Group(g.ID); g == nil {
				return nil, ""
			}
			return s.ensureKafka(g), route.Address(state, g.Coordinator)
		})
	switch {
	case err != nil:
		return refuse(classicapi.Code_NOT_COORDINATOR)
	case target.Local != nil:
		var answer *classicapi.Answer
		rpcserver.Park(ctx, func() { answer = target.Local.call(ctx, r) })
		return answer
	}
	forward := *r
	forward.Direct = true
	if answer, err := s.Router.ClassicPeer(target.Addr).CallClassicGroup(ctx, &forward); err == nil {
		return answer
	}
	return refuse(classicapi.Code_NOT_COORDINATOR)
}

func checkClassic(r *classicapi.Request) classicapi.Code {
	size := 0
	for _, a := range r.Assignments {
		size += len(a.Data)
	}
	badInstance := r.Instance != "" && limits.CheckName("instance", r.Instance) != nil
	longest := max(len(r.ClientID), len(r.ClientHost), len(r.ProtocolType))
	switch session := time.Duration(r.SessionMs) * time.Millisecond; {
	case limits.CheckName("group", r.Group) != nil:
		return classicapi.Code_INVALID_GROUP_ID
	case r.Kind == classicapi.Kind_JOIN && (session < minSession || session > maxSession):
		return classicapi.Code_INVALID_SESSION_TIMEOUT
	case badInstance || longest > limits.NameLength || len(r.Protocols) > maxProtocols:
		return classicapi.Code_INVALID_REQUEST
	case size > limits.GroupBytes:
		return classicapi.Code_GROUP_MAX_SIZE_REACHED
	}
	return classicapi.Code_NONE
}

// maxProtocols bounds the ways of assigning partitions that one member offers. Clients have four or so.
const maxProtocols = 32

// findClassic finds a call's group. For a new member's join it makes the group if need be. A join waits briefly for
// the group to get a coordinator.
func (s *Service) findClassic(ctx context.Context, r *classicapi.Request) (*metaapi.Group, classicapi.Code) {
	isJoin := r.Kind == classicapi.Kind_JOIN
	if (isJoin || r.Kind == classicapi.Kind_LEAVE) && !s.Mirror.Connected() {
		// A rebalance could not finish, and would stop the members that are reading.
		return nil, classicapi.Code_COORDINATOR_LOAD_IN_PROGRESS
	}
	cat := catalog.New(s.Mirror)
	g, err := find(ctx, cat, r.Group)
	if fault.Is(err, fault.GroupNotFound) && isJoin && r.Member == "" {
		_, err = cat.Propose(ctx, &metaapi.Command{CreateGroup: &metaapi.CreateGroup{Name: r.Group}})
	}
	if err == nil && isJoin {
		cat.Await(ctx, func(state *meta.State) bool {
			g = state.GroupNamed(r.Group)
			return g == nil || g.Coordinator != ""
		})
	}
	switch {
	case fault.Is(err, fault.GroupNotFound):
		return nil, classicapi.Code_UNKNOWN_MEMBER_ID
	case fault.Is(err, fault.TooLarge):
		s.Logger.Warn("a Kafka client cannot make a group", "group", r.Group, "reason", err.Message)
		return nil, classicapi.Code_INVALID_REQUEST
	case err != nil || g == nil:
		return nil, classicapi.Code_COORDINATOR_LOAD_IN_PROGRESS
	case protocolOf(g) == quireProtocol && isJoin:
		return nil, classicapi.Code_INCONSISTENT_GROUP_PROTOCOL
	case protocolOf(g) == quireProtocol:
		return nil, classicapi.Code_UNKNOWN_MEMBER_ID
	}
	return g, classicapi.Code_NONE
}

// KafkaState returns a group's state by Kafka's name for it. Only its coordinator knows of a rebalance under way.
func (s *Service) KafkaState(g *metaapi.Group) string {
	if c := s.kafka.Get(g.ID); c != nil {
		return string(*c.state.Load())
	}
	if len(g.Members) == 0 {
		return string(classic.Empty)
	}
	return string(classic.Stable)
}

// SubscribedTopics returns the names of the topics that a join subscribes to.
func SubscribedTopics(r *classicapi.Request) (topics []string) {
	for _, p := range r.Protocols {
		topics = append(topics, classic.Subscription(r.ProtocolType, p.Metadata)...)
	}
	return xslices.Distinct(topics)
}

// Subscription returns the names of the topics in a member's metadata, whether or not they exist.
func Subscription(protocolType string, metadata []byte) []string {
	return classic.Subscription(protocolType, metadata)
}

// reconcileKafka stops a coordinator that a group's record no longer allows, and starts one for the members that it
// has, so that they can expire. The record is nil if the group has been deleted.
func (s *Service) reconcileKafka(id int64, g *metaapi.Group) {
	if c := s.kafka.Get(id); c != nil && (g == nil || g.Epoch != c.epoch || protocolOf(g) == quireProtocol) {
		s.kafka.Remove(id)
	}
	if protocolOf(g) == kafkaProtocol {
		s.ensureKafka(g)
	}
}

// ensureKafka returns a group's coordinator, or nil if that is another broker. Call it within the mirror's lock.
func (s *Service) ensureKafka(g *metaapi.Group) *kafkaCoordinator {
	if g.Coordinator != s.Broker || s.kafka.lifetime.Err() != nil {
		return nil
	}
	return s.kafka.Ensure(s.kafka.lifetime, g.ID, g.Epoch, func(ctx context.Context) (*kafkaCoordinator, func()) {
		c := &kafkaCoordinator{
			service: s, id: g.ID, epoch: g.Epoch, name: g.Name, calls: make(chan classicCall), done: ctx.Done(),
		}
		c.group = classic.Load(time.Now(), g, func(k *metaapi.KafkaGeneration, members []*metaapi.GroupMember) bool {
			return c.store(ctx, k, members)
		})
		c.state.Store(new(c.group.State()))
		return c, func() { c.run(ctx) }
	})
}

// A kafkaCoordinator serves one group for one epoch, or until the group is idle.
type kafkaCoordinator struct {
	service   *Service
	name      string
	id, epoch int64
	calls     chan classicCall
	done      <-chan struct{}
	state     atomic.Pointer[classic.State]

	// Only the coordinator's goroutine uses these. departed is set while the record may have members that group has not.
	group    *classic.Group
	departed bool
}

type classicCall struct {
	request *classicapi.Request
	answer  chan *classicapi.Answer
}

func (c *kafkaCoordinator) call(ctx context.Context, r *classicapi.Request) *classicapi.Answer {
	call := classicCall{detach(r), make(chan *classicapi.Answer, 1)}
	select {
	case c.calls <- call:
		select {
		case answer := <-call.answer:
			return answer
		case <-ctx.Done():
		}
	case <-c.done:
	case <-ctx.Done():
	}
	return &classicapi.Answer{Code: classicapi.Code_NOT_COORDINATOR, Member: r.Member, Generation: -1}
}

// detach returns a copy of a request that does not point into its frame.
func detach(r *classicapi.Request) *classicapi.Request {
	r = new(*r)
	r.Protocols = xslices.Map(r.Protocols, func(p *classicapi.Protocol) *classicapi.Protocol {
		return &classicapi.Protocol{Name: p.Name, Metadata: bytes.Clone(p.Metadata)}
	})
	r.Assignments = xslices.Map(r.Assignments, func(a *classicapi.MemberData) *classicapi.MemberData {
		return &classicapi.MemberData{Member: a.Member, Data: bytes.Clone(a.Data)}
	})
	return r
}

func (c *kafkaCoordinator) run(ctx context.Context) {
	defer c.group.Close()
	ticker := time.NewTicker(expiryInterval)
	defer ticker.Stop()
	for lastTick := time.Now(); ; c.state.Store(new(c.group.State())) {
		select {
		case call := <-c.calls:
			c.handle(ctx, call)
		case <-ticker.C:
			// No member expires for a pause of this process, or for an outage of the metastore.
			if time.Since(lastTick) >= proposeTimeout || !c.service.Mirror.Connected() {
				c.group.RenewSessions(time.Now())
			}
			lastTick = time.Now()
			c.tick(ctx)
			if c.group.IsIdle() && !c.departed {
				c.service.kafka.Retire(c.id, c)
				return
			}
		case <-ctx.Done():
			return
		}
	}
}

func (c *kafkaCoordinator) handle(ctx context.Context, call classicCall) {
	reply := func(answer *classicapi.Answer) { call.answer <- answer }
	if call.request.Kind == classicapi.Kind_LEAVE {
		// The record is changed first, so that the caller can go on to delete the group or set its cursors.
		reply = func(answer *classicapi.Answer) {
			c.departed = true
			c.storeDepartures(ctx)
			call.answer <- answer
		}
	}
	c.departed = c.departed || call.request.Kind == classicapi.Kind_JOIN && call.request.Instance != ""
	c.group.Handle(time.Now(), call.request, reply)
}

func (c *kafkaCoordinator) tick(ctx context.Context) {
	for _, member := range c.group.Tick(time.Now()) {
		c.departed = true
		c.service.Metrics.expired.Inc()
		c.service.Logger.Info("a silent member has expired", "group", c.name, "member", member)
	}
	if c.departed {
		c.storeDepartures(ctx)
	}
}

// storeDepartures removes from the record the members that have gone, which fences their commits. If that fails, the
// next tick tries again.
func (c *kafkaCoordinator) storeDepartures(ctx context.Context) {
	if !c.service.Mirror.Connected() {
		return
	}
	var leaves []*metaapi.Command
	c.service.Mirror.View(func(s *meta.State) {
		if g := s.Group(c.id); protocolOf(g) == kafkaProtocol {
			for _, m := range g.Members {
				if !c.group.Has(m.ID) {
					leaves = append(leaves, &metaapi.Command{Leave: &metaapi.Leave{Group: c.id, Member: m.ID, Epoch: &c.epoch}})
				}
			}
		}
	})
	ctx, cancel := c.service.Mirror.WithTimeout(ctx, proposeTimeout)
	defer cancel()
	c.departed = slices.ContainsFunc(c.service.Mirror.ProposeAll(ctx, leaves), func(err error) bool { return err != nil })
}

// store is the group's classic.Store.
func (c *kafkaCoordinator) store(ctx context.Context, k *metaapi.KafkaGeneration, members []*metaapi.GroupMember) bool {
	command := &metaapi.StoreGeneration{Group: c.id, Epoch: c.epoch, Kafka: k, Members: members}
	c.service.Mirror.View(func(s *meta.State) {
		if g := s.Group(c.id); g != nil {
			command.After = g.Generation
		}
		command.Shares = fillTopics(s, k.ProtocolType, members)
	})
	_, err := catalog.New(c.service.Mirror).Propose(ctx, &metaapi.Command{StoreGeneration: command})
	if err != nil {
		// The command may yet be applied, with members that leave before the next one is.
		c.departed = true
		c.service.Logger.Warn("cannot store a group's generation", "group", c.name, "reason", err.Message)
		return false
	}
	c.service.Metrics.plans.Inc()
	return true
}

// maxShares bounds the partitions whose holders are recorded, which is only for display.
const maxShares = 1 << 14

// fillTopics gives each member the ids of the topics that it subscribes to, and returns the partitions that are
// assigned. It leaves out what does not exist, any partition's second holder, and those beyond maxShares.
func fillTopics(s *meta.State, protocolType string, members []*metaapi.GroupMember) (shares []*metaapi.Share) {
	assigned := make(map[meta.PartitionKey]bool)
	for _, m := range members {
		for _, name := range classic.Subscription(protocolType, m.Kafka.Metadata) {
			if topic := s.TopicNamed(name); topic != nil {
				m.Topics = append(m.Topics, topic.ID)
			}
		}
		slices.Sort(m.Topics)
		for name, partition := range classic.Assigned(protocolType, m.Kafka.Assignment) {
			topic := s.TopicNamed(name)
			if topic == nil || partition < 0 || partition >= topic.Width {
				continue
			}
			key := meta.PartitionKey{Topic: topic.ID, Partition: partition}
			_, subscribes := slices.BinarySearch(m.Topics, topic.ID)
			if subscribes && !assigned[key] && len(shares) < maxShares {
				assigned[key] = true
				shares = append(shares, &metaapi.Share{Topic: topic.ID, Partition: partition, Member: m.ID})
			}
		}
	}
	return shares
}
