package kafka

// Any broker serves any call on a group, and forwards to the coordinator those that need it. FindCoordinator only saves
// the client that hop.

import (
	"cmp"
	"context"
	"slices"
	"strings"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/quire-mq/quire/broker/internal/access"
	"github.com/quire-mq/quire/internal/gen/classicapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/rpc/rpcserver"
	"github.com/quire-mq/quire/internal/xslices"
)

func (c *call) findCoordinator(
	_ context.Context, r *kmsg.FindCoordinatorRequest, out *kmsg.FindCoordinatorResponse,
) error {
	cluster := c.cluster()
	for _, key := range r.CoordinatorKeys {
		out.Coordinators = append(out.Coordinators, c.coordinatorOf(cluster, r.CoordinatorType, key))
	}
	if r.Version < 4 {
		only := c.coordinatorOf(cluster, r.CoordinatorType, r.CoordinatorKey)
		out.ErrorCode, out.ErrorMessage = only.ErrorCode, only.ErrorMessage
		out.NodeID, out.Host, out.Port = only.NodeID, only.Host, only.Port
	}
	return nil
}

func (c *call) coordinatorOf(cluster cluster, kind int8, key string) kmsg.FindCoordinatorResponseCoordinator {
	const group, transaction = 0, 1
	var refused refusal
	var id int32
	switch {
	case kind == transaction && !c.lookup.MayUseTransactor(key):
		refused = errTransactorForbidden(key)
	case kind == transaction:
		id = cluster.coordinatorOfTransactor(key)
	case kind != group:
		refused = refuse(invalidRequest, "Quire has coordinators only for classic groups and for transactions")
	case !c.lookup.MayConsumeGroup(key):
		refused = refuse(groupAuthorizationFailed, "the token may not consume from group %q", key)
	default:
		var coordinator string
		c.Mirror.View(func(s *meta.State) { coordinator = cmp.Or(s.GroupNamed(key), &metaapi.Group{}).Coordinator })
		id = cluster.servedBy(coordinator)
	}
	for _, b := range cluster.brokers {
		if b.NodeID == id {
			return kmsg.FindCoordinatorResponseCoordinator{Key: key, NodeID: b.NodeID, Host: b.Host, Port: b.Port}
		}
	}
	refused.code = cmp.Or(refused.code, coordinatorLoadInProgress)
	return kmsg.FindCoordinatorResponseCoordinator{
		Key: key, NodeID: -1, Port: -1, ErrorCode: refused.code, ErrorMessage: refused.message,
	}
}

// callGroup makes a call to a group's coordinator.
func (c *call) callGroup(ctx context.Context, r *classicapi.Request) *classicapi.Answer {
	var answer *classicapi.Answer
	var err error
	rpcserver.Park(ctx, func() { answer, err = c.Guard.CallClassicGroup(ctx, r) })
	if err != nil {
		return &classicapi.Answer{Code: classicapi.Code(forGroups.of(err).code), Member: r.Member, Generation: -1}
	}
	return answer
}

// maxClientID leaves room in a name for what a member's id adds to its client's.
const maxClientID = 200

func (c *call) joinGroup(ctx context.Context, r *kmsg.JoinGroupRequest, out *kmsg.JoinGroupResponse) error {
	join := &classicapi.Request{
		Kind: classicapi.Kind_JOIN, Group: r.Group, Member: r.MemberID, Instance: valueOf(r.InstanceID),
		ProtocolType: printable(r.ProtocolType), SessionMs: r.SessionTimeoutMillis, RebalanceMs: r.RebalanceTimeoutMillis,
		ClientID: printable(c.clientID[:min(len(c.clientID), maxClientID)]), ClientHost: "/" + c.host,
		TakesIDFirst: r.Version >= 4, CanSkipAssignment: r.Version >= 9,
	}
	if join.RebalanceMs <= 0 {
		join.RebalanceMs = join.SessionMs // Version 0 has only one timeout.
	}
	for _, p := range r.Protocols {
		join.Protocols = append(join.Protocols, &classicapi.Protocol{Name: printable(p.Name), Metadata: p.Metadata})
	}
	answer := c.callGroup(ctx, join)
	out.ErrorCode, out.MemberID, out.Generation = int16(answer.Code), answer.Member, answer.Generation
	out.ProtocolType, out.Protocol = nullable(answer.ProtocolType), nullable(answer.Protocol)
	out.LeaderID, out.SkipAssignment = answer.Leader, answer.SkipAssignment
	for _, m := range answer.Members {
		out.Members = append(out.Members,
			kmsg.JoinGroupResponseMember{MemberID: m.Member, InstanceID: nullable(m.Instance), ProtocolMetadata: m.Data})
	}
	return nil
}

func (c *call) syncGroup(ctx context.Context, r *kmsg.SyncGroupRequest, out *kmsg.SyncGroupResponse) error {
	sync := &classicapi.Request{
		Kind: classicapi.Kind_SYNC, Group: r.Group, Member: r.MemberID, Instance: valueOf(r.InstanceID),
		Generation: r.Generation, ProtocolType: valueOf(r.ProtocolType),
	}
	if r.Protocol != nil {
		sync.Protocols = []*classicapi.Protocol{{Name: *r.Protocol}}
	}
	for _, a := range r.GroupAssignment {
		sync.Assignments = append(sync.Assignments, &classicapi.MemberData{Member: a.MemberID, Data: a.MemberAssignment})
	}
	answer := c.callGroup(ctx, sync)
	out.ErrorCode, out.MemberAssignment = int16(answer.Code), answer.Assignment
	out.ProtocolType, out.Protocol = nullable(answer.ProtocolType), nullable(answer.Protocol)
	return nil
}

func (c *call) heartbeat(ctx context.Context, r *kmsg.HeartbeatRequest, out *kmsg.HeartbeatResponse) error {
	out.ErrorCode = int16(c.callGroup(ctx, &classicapi.Request{
		Kind: classicapi.Kind_HEARTBEAT, Group: r.Group, Member: r.MemberID, Instance: valueOf(r.InstanceID),
		Generation: r.Generation,
	}).Code)
	return nil
}

func (c *call) leaveGroup(ctx context.Context, r *kmsg.LeaveGroupRequest, out *kmsg.LeaveGroupResponse) error {
	leave := func(member string, instance *string) classicapi.Code {
		return c.callGroup(ctx, &classicapi.Request{
			Kind: classicapi.Kind_LEAVE, Group: r.Group, Member: member, Instance: valueOf(instance),
		}).Code
	}
	if r.Version < 3 {
		out.ErrorCode = int16(leave(r.MemberID, nil))
	}
	for _, m := range r.Members {
		switch code := leave(m.MemberID, m.InstanceID); code {
		case classicapi.Code_NONE, classicapi.Code_UNKNOWN_MEMBER_ID, classicapi.Code_FENCED_INSTANCE_ID:
			out.Members = append(out.Members,
				kmsg.LeaveGroupResponseMember{MemberID: m.MemberID, InstanceID: m.InstanceID, ErrorCode: int16(code)})
		default:
			out.ErrorCode, out.Members = int16(code), nil
			return nil
		}
	}
	return nil
}

// listGroups lists only the groups that this Kafka broker coordinates, since clients ask every broker.
func (c *call) listGroups(ctx context.Context, r *kmsg.ListGroupsRequest, out *kmsg.ListGroupsResponse) error {
	groups, err := c.Guard.ListGroupRecords(ctx)
	out.ErrorCode = forGroups.of(err).code
	cluster := c.cluster()
	states := xslices.Distinct(xslices.Map(r.StatesFilter, strings.ToLower))
	for _, g := range groups {
		_, inState := slices.BinarySearch(states, strings.ToLower(g.State))
		if cmp.Or(cluster.ids[g.Coordinator], cluster.controller()) == cluster.self && (inState || len(states) == 0) {
			out.Groups = append(out.Groups,
				kmsg.ListGroupsResponseGroup{Group: g.Name, ProtocolType: generationOf(g).ProtocolType, GroupState: g.State})
		}
	}
	return nil
}

// generationOf returns a blank generation for a group that Kafka clients have never been members of.
func generationOf(g *access.GroupRecord) *metaapi.KafkaGeneration {
	return cmp.Or(g.Kafka, &metaapi.KafkaGeneration{})
}

// A foundGroup is a group's record, which is nil if the group does not exist, or else an error code.
type foundGroup struct {
	record *access.GroupRecord
	code   int16
}

func (c *call) findGroups(ctx context.Context, names []string) map[string]foundGroup {
	found := make(map[string]foundGroup)
	var allowed []string
	for _, name := range xslices.Distinct(names) {
		if c.lookup.MayConsumeGroup(name) {
			allowed = append(allowed, name)
		} else {
			found[name] = foundGroup{code: groupAuthorizationFailed}
		}
	}
	records, err := c.Guard.GroupRecords(ctx, allowed)
	for i, name := range allowed {
		if err == nil {
			found[name] = foundGroup{record: records[i]}
		} else {
			found[name] = foundGroup{code: forGroups.of(err).code}
		}
	}
	return found
}

func (c *call) describeGroups(
	ctx context.Context, r *kmsg.DescribeGroupsRequest, out *kmsg.DescribeGroupsResponse,
) error {
	found := c.findGroups(ctx, r.Groups)
	for _, name := range r.Groups {
		g, first := found[name]
		if !first {
			continue
		}
		delete(found, name)
		d := kmsg.NewDescribeGroupsResponseGroup()
		d.Group, d.ErrorCode = name, g.code
		if g.record != nil {
			describeGroup(&d, g.record)
		} else if g.code == 0 {
			d.State = "Dead"
		}
		out.Groups = append(out.Groups, d)
	}
	return nil
}

func describeGroup(d *kmsg.DescribeGroupsResponseGroup, g *access.GroupRecord) {
	d.State, d.ProtocolType = g.State, generationOf(g).ProtocolType
	if meta.HasKafkaMembers(g.Group) {
		d.Protocol = g.Kafka.Protocol
	}
	for _, m := range g.Members {
		k := cmp.Or(m.Kafka, &metaapi.KafkaMember{})
		d.Members = append(d.Members, kmsg.DescribeGroupsResponseGroupMember{
			MemberID: m.ID, InstanceID: nullable(k.Instance), ClientID: k.ClientID, ClientHost: k.ClientHost,
			ProtocolMetadata: k.Metadata, MemberAssignment: k.Assignment,
		})
	}
}

func (c *call) deleteGroups(ctx context.Context, r *kmsg.DeleteGroupsRequest, out *kmsg.DeleteGroupsResponse) error {
	for _, name := range r.Groups {
		code := forGroups.of(c.Guard.DeleteGroup(ctx, name)).code
		out.Groups = append(out.Groups, kmsg.DeleteGroupsResponseGroup{Group: name, ErrorCode: code})
	}
	return nil
}
