// Package classic is the coordinator's side of Kafka's classic group protocol, for one group. It does no I/O and reads
// no clock, and one goroutine uses a Group at a time.
//
// A rebalance has two phases. While it is preparing, every member must join again. The leader is then told what each
// has subscribed to, and the rebalance is completing until the leader's sync brings the assignments. No member learns
// its assignment before the generation has been stored, so a commit that the store accepts is never from a member whose
// partitions another has begun to read.
package classic

import (
	"cmp"
	"crypto/rand"
	"maps"
	"slices"
	"time"

	"github.com/quire-mq/quire/internal/gen/classicapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/limits"
	"github.com/quire-mq/quire/internal/xslices"
)

// An empty group's first rebalance waits until no member has joined for gatherGap, but for at most maxGather. Members
// that start together then share it.
const (
	gatherGap = 100 * time.Millisecond
	maxGather = 3 * time.Second
)

// A State is a phase of the protocol, by Kafka's name for it.
type State string

// The states of a group.
const (
	Empty      State = "Empty"
	Preparing  State = "PreparingRebalance"
	Completing State = "CompletingRebalance"
	Stable     State = "Stable"
)

// A Reply answers a call, at once or later. It must not block.
type Reply func(*classicapi.Answer)

// A Store makes a generation durable, and reports whether it has. The members' topics are left for it to fill in.
type Store func(*metaapi.KafkaGeneration, []*metaapi.GroupMember) bool

// A Group is a group's members, and its rebalance if one is under way.
type Group struct {
	store Store
	state State
	// generation is the latest that members have been told of. It may be later than the stored one.
	generation             int32
	protocolType, protocol string
	// members has the leader first.
	members []*member
	byID    map[string]*member
	// offered holds the ids that have been given out and have yet to join, with the times at which they lapse.
	offered map[string]time.Time
	// A phase of the rebalance ends at deadline, without those that are late. It does not end before gatherUntil.
	began, deadline, gatherUntil time.Time
}

type member struct {
	id, instance, clientID, clientHost string
	session, rebalanceTimeout          time.Duration
	protocols                          []*classicapi.Protocol
	size                               int
	assignment                         []byte
	expiresAt                          time.Time
	// join or sync is set while that call waits. The member does not expire meanwhile.
	join, sync Reply
}

// Load returns the group that a record describes, in which every session begins now.
func Load(now time.Time, record *metaapi.Group, store Store) *Group {
	g := &Group{store: store, state: Empty, byID: make(map[string]*member), offered: make(map[string]time.Time)}
	if k := record.Kafka; k != nil {
		g.generation, g.protocolType, g.protocol = k.Generation, k.ProtocolType, k.Protocol
	}
	for _, m := range record.Members {
		if k := m.Kafka; k != nil {
			g.state = Stable
			loaded := &member{id: m.ID, instance: k.Instance, assignment: k.Assignment}
			loaded.update(now, &classicapi.Request{
				ClientID: k.ClientID, ClientHost: k.ClientHost, SessionMs: m.SessionMs, RebalanceMs: k.RebalanceMs,
				ProtocolType: g.protocolType, Protocols: []*classicapi.Protocol{{Name: g.protocol, Metadata: k.Metadata}},
			})
			g.add(loaded)
		}
	}
	if g.state == Stable && record.Planned != record.Generation {
		g.prepare(now) // A member has left since the generation was stored.
	}
	return g
}

func millis(n int32) time.Duration { return time.Duration(n) * time.Millisecond }

// State returns the group's phase.
func (g *Group) State() State { return g.state }

// Has reports whether the group has a member.
func (g *Group) Has(id string) bool { return g.byID[id] != nil }

// IsIdle reports whether the group has no members, and expects none.
func (g *Group) IsIdle() bool { return len(g.members)+len(g.offered) == 0 }

// RenewSessions begins every session again, and the time that members have for a rebalance. It is for a coordinator
// that could not have heard its members.
func (g *Group) RenewSessions(now time.Time) {
	if g.state == Preparing || g.state == Completing {
		g.beginPhase(now, g.state)
	}
	for _, m := range g.members {
		m.expiresAt = now.Add(m.session)
	}
}

// Handle takes one call. It may keep the request's binary fields.
func (g *Group) Handle(now time.Time, r *classicapi.Request, reply Reply) {
	var code classicapi.Code
	switch r.Kind {
	case classicapi.Kind_JOIN:
		code = g.join(now, r, reply)
	case classicapi.Kind_SYNC:
		code = g.sync(now, r, reply)
	case classicapi.Kind_HEARTBEAT:
		reply(&classicapi.Answer{Code: g.heartbeat(now, r)})
	default:
		reply(&classicapi.Answer{Code: g.leave(now, r)})
	}
	if code != classicapi.Code_NONE {
		reply(&classicapi.Answer{Code: code, Member: r.Member, Generation: -1})
	}
	if r.Kind != classicapi.Kind_HEARTBEAT {
		g.endPreparingIfDue(now)
	}
}

// Tick removes the members that have been silent for their sessions or are late for the rebalance, and returns their
// ids.
func (g *Group) Tick(now time.Time) (expired []string) {
	maps.DeleteFunc(g.offered, func(_ string, lapse time.Time) bool { return now.After(lapse) })
	overdue := (g.state == Preparing || g.state == Completing) && now.After(g.deadline)
	// A static member that is late to join keeps its place for as long as its session lasts.
	mayBeLate := func(m *member) bool { return m.instance != "" && g.state == Preparing }
	var gone []*member
	for _, m := range g.members {
		if m.join == nil && m.sync == nil && (now.After(m.expiresAt) || overdue && !mayBeLate(m)) {
			gone, expired = append(gone, m), append(expired, m.id)
		}
	}
	for _, m := range gone {
		g.remove(now, m)
	}
	g.endPreparingIfDue(now)
	return expired
}

// Close answers the calls that are waiting, since the group has another coordinator.
func (g *Group) Close() {
	for _, m := range g.members {
		m.refuse(classicapi.Code_NOT_COORDINATOR)
	}
}

// refuse answers the member's call, if one is waiting.
func (m *member) refuse(code classicapi.Code) {
	for _, reply := range []Reply{m.join, m.sync} {
		if reply != nil {
			reply(&classicapi.Answer{Code: code, Member: m.id, Generation: -1})
		}
	}
	m.join, m.sync = nil, nil
}

func (g *Group) add(m *member) { g.members, g.byID[m.id] = append(g.members, m), m }

func (g *Group) remove(now time.Time, m *member) {
	m.refuse(classicapi.Code_UNKNOWN_MEMBER_ID)
	g.members = slices.DeleteFunc(g.members, func(other *member) bool { return other == m })
	delete(g.byID, m.id)
	if len(g.members) == 0 {
		g.state = Empty
	} else {
		g.prepare(now)
	}
}

// instance returns the static member with an instance id, or nil.
func (g *Group) instance(id string) *member {
	if i := slices.IndexFunc(g.members, func(m *member) bool { return id != "" && m.instance == id }); i >= 0 {
		return g.members[i]
	}
	return nil
}

// identify finds the member that a call is from.
func (g *Group) identify(r *classicapi.Request) (*member, classicapi.Code) {
	m := g.byID[r.Member]
	switch {
	case m != nil && (r.Instance == "" || m.instance == r.Instance):
		return m, classicapi.Code_NONE
	case g.instance(r.Instance) != nil:
		return nil, classicapi.Code_FENCED_INSTANCE_ID
	}
	return nil, classicapi.Code_UNKNOWN_MEMBER_ID
}

// join returns a refusal, or else takes the reply.
func (g *Group) join(now time.Time, r *classicapi.Request, reply Reply) classicapi.Code {
	_, isOffered := g.offered[r.Member]
	m, code := g.identify(r)
	if r.Member == "" {
		m = g.instance(r.Instance)
	} else if m == nil && (!isOffered || r.Instance != "") {
		return code
	}
	if code := g.checkJoin(m, r); code != classicapi.Code_NONE {
		return code
	}
	switch {
	case m == nil && r.Member == "" && r.Instance == "" && r.TakesIDFirst:
		// If the join's answer were lost, a member that had been added at once would hold up the rebalance.
		id := newID(r)
		g.offered[id] = now.Add(millis(r.SessionMs))
		reply(&classicapi.Answer{Code: classicapi.Code_MEMBER_ID_REQUIRED, Member: id, Generation: -1})
	case m == nil:
		delete(g.offered, r.Member)
		m = &member{id: cmp.Or(r.Member, newID(r)), instance: r.Instance}
		g.add(m)
		g.awaitRebalance(now, m, r, reply)
	case r.Member == "":
		g.replaceInstance(now, m, r, reply)
	case g.state == Preparing, g.state == Stable && m == g.members[0],
		!slices.EqualFunc(m.protocols, r.Protocols, (*classicapi.Protocol).Equals):
		g.awaitRebalance(now, m, r, reply)
	default:
		// The member has lost the answer to its last join.
		m.expiresAt = now.Add(m.session)
		reply(g.joinAnswer(m))
	}
	return classicapi.Code_NONE
}

func newID(r *classicapi.Request) string { return cmp.Or(r.Instance, r.ClientID) + "-" + rand.Text() }

// checkJoin checks a join against the other members. m is the member that is joining again, or nil.
func (g *Group) checkJoin(m *member, r *classicapi.Request) classicapi.Code {
	others := slices.DeleteFunc(slices.Clone(g.members), func(other *member) bool { return other == m })
	size := sizeOf(r)
	for _, other := range others {
		size += other.size
	}
	offered := len(g.offered)
	if r.Member != "" {
		offered = 0
	}
	isShared := func(p *classicapi.Protocol) bool { return allSupport(others, p.Name) }
	switch {
	case r.ProtocolType == "" || len(others) > 0 && r.ProtocolType != g.protocolType,
		!slices.ContainsFunc(r.Protocols, isShared):
		return classicapi.Code_INCONSISTENT_GROUP_PROTOCOL
	case len(others) >= limits.Members || offered >= limits.Members || size > limits.GroupBytes:
		return classicapi.Code_GROUP_MAX_SIZE_REACHED
	}
	return classicapi.Code_NONE
}

// sizeOf returns about how much a join adds to a group. Each topic counts for enough that the list of them all fits in
// a command.
func sizeOf(r *classicapi.Request) (size int) {
	const overhead = 48
	for _, p := range r.Protocols {
		size += max(overhead+len(p.Name)+len(p.Metadata), overhead*len(Subscription(r.ProtocolType, p.Metadata)))
	}
	return size
}

func allSupport(members []*member, protocol string) bool {
	return !slices.ContainsFunc(members, func(m *member) bool { return m.protocolNamed(protocol) == nil })
}

func (m *member) protocolNamed(name string) *classicapi.Protocol {
	if i := slices.IndexFunc(m.protocols, func(p *classicapi.Protocol) bool { return p.Name == name }); i >= 0 {
		return m.protocols[i]
	}
	return nil
}

func (m *member) update(now time.Time, r *classicapi.Request) {
	m.clientID, m.clientHost, m.protocols, m.size = r.ClientID, r.ClientHost, r.Protocols, sizeOf(r)
	m.session, m.rebalanceTimeout = millis(r.SessionMs), millis(r.RebalanceMs)
	m.expiresAt = now.Add(m.session)
}

// awaitRebalance holds a member's join until the others have joined too.
func (g *Group) awaitRebalance(now time.Time, m *member, r *classicapi.Request, reply Reply) {
	m.refuse(classicapi.Code_REBALANCE_IN_PROGRESS)
	m.update(now, r)
	m.join, g.protocolType = reply, r.ProtocolType
	gathering := g.state == Empty || now.Before(g.gatherUntil)
	g.prepare(now)
	if gathering {
		g.gatherUntil = now.Add(min(gatherGap, maxGather-now.Sub(g.began)))
	}
}

// replaceInstance gives a static member's place to a process that has just started, and fences the old one. If the new
// process wants the same, it gets the old one's partitions with no rebalance.
func (g *Group) replaceInstance(now time.Time, m *member, r *classicapi.Request, reply Reply) {
	m.refuse(classicapi.Code_FENCED_INSTANCE_ID)
	oldID, old := m.id, m.protocolNamed(g.protocol)
	delete(g.byID, oldID)
	m.id = newID(r)
	g.byID[m.id] = m
	m.update(now, r)
	topics := func(p *classicapi.Protocol) []string { return Subscription(g.protocolType, p.Metadata) }
	same := g.state == Stable && r.ProtocolType == g.protocolType && g.chooseProtocol() == g.protocol &&
		slices.Equal(topics(old), topics(m.protocolNamed(g.protocol)))
	if !same || !g.storeGeneration() {
		g.awaitRebalance(now, m, r, reply)
		return
	}
	answer := g.joinAnswer(m)
	if answer.SkipAssignment = m == g.members[0]; answer.SkipAssignment && !r.CanSkipAssignment {
		// Such a client would assign the partitions again if it knew itself to be the leader.
		answer.Leader, answer.Members = oldID, nil
	}
	reply(answer)
}

// prepare begins a rebalance, unless one is in its first phase already.
func (g *Group) prepare(now time.Time) {
	if g.state == Preparing {
		return
	}
	for _, m := range g.members {
		if m.sync != nil {
			m.refuse(classicapi.Code_REBALANCE_IN_PROGRESS)
			m.expiresAt = now.Add(m.session)
		}
	}
	g.beginPhase(now, Preparing)
}

func (g *Group) beginPhase(now time.Time, state State) {
	byTimeout := func(a, b *member) int { return cmp.Compare(a.rebalanceTimeout, b.rebalanceTimeout) }
	slowest := slices.MaxFunc(g.members, byTimeout)
	g.state, g.began, g.deadline = state, now, now.Add(slowest.rebalanceTimeout)
}

// endPreparingIfDue begins a generation and answers the joins, once no other member is worth waiting for.
func (g *Group) endPreparingIfDue(now time.Time) {
	if g.state != Preparing || now.Before(g.gatherUntil) {
		return
	}
	leader := slices.IndexFunc(g.members, func(m *member) bool { return m.join != nil })
	awaited := func(m *member) bool { return m.join == nil && (m.instance == "" || !now.After(g.deadline)) }
	if leader < 0 || slices.ContainsFunc(g.members, awaited) {
		return
	}
	g.members[0], g.members[leader] = g.members[leader], g.members[0]
	g.generation++
	g.protocol = g.chooseProtocol()
	g.beginPhase(now, Completing)
	for _, m := range g.members {
		if m.join != nil {
			m.join(g.joinAnswer(m))
			m.join, m.expiresAt = nil, now.Add(m.session)
		}
	}
}

// chooseProtocol returns, of the protocols that all members support, the one that most of them prefer.
func (g *Group) chooseProtocol() (chosen string) {
	votes := make(map[string]int)
	for _, p := range g.members[0].protocols {
		if allSupport(g.members, p.Name) {
			votes[p.Name] = 1
		}
	}
	for _, m := range g.members {
		first := slices.IndexFunc(m.protocols, func(p *classicapi.Protocol) bool { return votes[p.Name] > 0 })
		name := m.protocols[first].Name
		if votes[name]++; votes[name] > votes[chosen] {
			chosen = name
		}
	}
	return chosen
}

func (g *Group) joinAnswer(m *member) *classicapi.Answer {
	answer := &classicapi.Answer{
		Member: m.id, Generation: g.generation, ProtocolType: g.protocolType, Protocol: g.protocol, Leader: g.members[0].id,
	}
	if m == g.members[0] {
		answer.Members = xslices.Map(g.members, func(m *member) *classicapi.MemberData {
			return &classicapi.MemberData{Member: m.id, Instance: m.instance, Data: m.protocolNamed(g.protocol).Metadata}
		})
	}
	return answer
}

// identifyCurrent is identify for a call that must be of the latest generation. It renews the member's session.
func (g *Group) identifyCurrent(now time.Time, r *classicapi.Request) (*member, classicapi.Code) {
	m, code := g.identify(r)
	switch {
	case m == nil:
		return nil, code
	case g.state == Preparing:
		// The generation does not matter, and may be one that the last coordinator never stored.
		code = classicapi.Code_REBALANCE_IN_PROGRESS
	case r.Generation != g.generation:
		return nil, classicapi.Code_ILLEGAL_GENERATION
	}
	m.expiresAt = now.Add(m.session)
	return m, code
}

func (g *Group) heartbeat(now time.Time, r *classicapi.Request) classicapi.Code {
	_, code := g.identifyCurrent(now, r)
	return code
}

// sync returns a refusal, or else takes the reply.
func (g *Group) sync(now time.Time, r *classicapi.Request, reply Reply) classicapi.Code {
	m, code := g.identifyCurrent(now, r)
	switch {
	case code != classicapi.Code_NONE:
		return code
	case r.ProtocolType != "" && r.ProtocolType != g.protocolType,
		len(r.Protocols) > 0 && r.Protocols[0].Name != g.protocol:
		return classicapi.Code_INCONSISTENT_GROUP_PROTOCOL
	}
	m.refuse(classicapi.Code_REBALANCE_IN_PROGRESS)
	m.sync = reply
	if g.state == Completing && m == g.members[0] {
		g.assign(now, r.Assignments)
	}
	if g.state == Stable {
		g.answerSyncs(now)
	}
	return classicapi.Code_NONE
}

// assign stores the leader's assignments, and so ends the rebalance. If they cannot be stored, another begins.
func (g *Group) assign(now time.Time, assignments []*classicapi.MemberData) {
	for _, m := range g.members {
		m.assignment = nil
	}
	for _, a := range assignments {
		if m := g.byID[a.Member]; m != nil {
			m.assignment = a.Data
		}
	}
	if g.storeGeneration() {
		g.state = Stable
	} else {
		g.prepare(now)
	}
}

func (g *Group) answerSyncs(now time.Time) {
	for _, m := range g.members {
		if m.sync != nil {
			m.sync(&classicapi.Answer{ProtocolType: g.protocolType, Protocol: g.protocol, Assignment: m.assignment})
			m.sync, m.expiresAt = nil, now.Add(m.session)
		}
	}
}

func (g *Group) storeGeneration() bool {
	generation := &metaapi.KafkaGeneration{Generation: g.generation, ProtocolType: g.protocolType, Protocol: g.protocol}
	return g.store(generation, xslices.Map(g.members, func(m *member) *metaapi.GroupMember {
		return &metaapi.GroupMember{ID: m.id, SessionMs: int32(m.session.Milliseconds()), Kafka: &metaapi.KafkaMember{
			Instance: m.instance, ClientID: m.clientID, ClientHost: m.clientHost,
			RebalanceMs: int32(m.rebalanceTimeout.Milliseconds()),
			Metadata:    m.protocolNamed(g.protocol).Metadata, Assignment: m.assignment,
		}}
	}))
}

// leave removes a member. An operator may name a static one by its instance alone.
func (g *Group) leave(now time.Time, r *classicapi.Request) classicapi.Code {
	if _, isOffered := g.offered[r.Member]; isOffered {
		delete(g.offered, r.Member)
		return classicapi.Code_NONE
	}
	m, code := g.identify(r)
	if r.Member == "" {
		m = g.instance(r.Instance)
	}
	if m == nil {
		return code
	}
	g.remove(now, m)
	return classicapi.Code_NONE
}
