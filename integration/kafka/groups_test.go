package kafka_test

import (
	"errors"
	"fmt"
	"testing"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/testcluster"
	"github.com/quire-mq/quire/internal/testkit"
)

// group has a name that only a group may have.
const group = "billing/EU (é)"

// A member is a member of group, with a connection of its own.
type member struct {
	*conn
	id         string
	generation int32
}

func (m *member) joinRequest(topic string) *kmsg.JoinGroupRequest {
	subscription := (&kmsg.ConsumerMemberMetadata{Topics: []string{topic}}).AppendTo(nil)
	return &kmsg.JoinGroupRequest{
		Version: 3, Group: group, MemberID: m.id, SessionTimeoutMillis: 60_000, RebalanceTimeoutMillis: 60_000,
		ProtocolType: "consumer", Protocols: []kmsg.JoinGroupRequestProtocol{{Name: "range", Metadata: subscription}},
	}
}

// lead joins the group as its leader, and gives the first partition to the last member.
func (f *fixture) lead(m *member) {
	f.t.Helper()
	joined := testcluster.Ask[*kmsg.JoinGroupResponse](m.conn, m.joinRequest("orders"))
	f.want("the join's code", joined.ErrorCode, 0)
	m.id, m.generation = joined.MemberID, joined.Generation
	assignment := kmsg.ConsumerMemberAssignment{Topics: []kmsg.ConsumerMemberAssignmentTopic{{Topic: "orders", Partitions: []int32{0}}}}
	synced := testcluster.Ask[*kmsg.SyncGroupResponse](m.conn, &kmsg.SyncGroupRequest{
		Version: 5, Group: group, MemberID: m.id, Generation: m.generation,
		GroupAssignment: []kmsg.SyncGroupRequestGroupAssignment{
			{MemberID: joined.Members[len(joined.Members)-1].MemberID, MemberAssignment: assignment.AppendTo(nil)},
		},
	})
	f.want("the sync's code", synced.ErrorCode, 0)
}

func (m *member) heartbeat() int16 {
	r := &kmsg.HeartbeatRequest{Version: 4, Group: group, MemberID: m.id, Generation: m.generation}
	return testcluster.Ask[*kmsg.HeartbeatResponse](m.conn, r).ErrorCode
}

func (m *member) commit(offset int64) int16 {
	r := &kmsg.OffsetCommitRequest{Version: 8, Group: group, MemberID: m.id, Generation: m.generation}
	r.Topics = []kmsg.OffsetCommitRequestTopic{{
		Topic: "orders", Partitions: []kmsg.OffsetCommitRequestTopicPartition{{Offset: offset, Metadata: new("note")}},
	}}
	return testcluster.Ask[*kmsg.OffsetCommitResponse](m.conn, r).Topics[0].Partitions[0].ErrorCode
}

func (m *member) leave() int16 {
	return testcluster.Ask[*kmsg.LeaveGroupResponse](m.conn, &kmsg.LeaveGroupRequest{Group: group, MemberID: m.id}).ErrorCode
}

// committed describes the group's offset in the first partition.
func committed(c *conn) string {
	r := &kmsg.OffsetFetchRequest{Version: 1, Group: group, Topics: []kmsg.OffsetFetchRequestTopic{{Topic: "orders", Partitions: []int32{0}}}}
	p := testcluster.Ask[*kmsg.OffsetFetchResponse](c, r).Topics[0].Partitions[0]
	return fmt.Sprintf("%d %d %q", p.ErrorCode, p.Offset, *p.Metadata)
}

func TestACommitIsFencedByItsGenerationAndMayGoBack(t *testing.T) {
	f := start(t, config{}, client.TopicSettings{})
	outsider, first := &member{conn: f.conn, generation: -1}, &member{conn: f.owner.DialKafka()}
	f.want("an unknown group's offset", committed(f.conn), `0 -1 ""`)
	f.want("a commit to an empty group", outsider.commit(9), 0)
	f.lead(first)
	f.want("an outsider's commit", outsider.commit(8), unknownMember)
	f.want("a member's commit", first.commit(5), 0)

	second := &member{conn: f.owner.DialKafka()}
	second.Send(second.joinRequest("orders"))
	f.Until("the rebalance has begun", func() bool { return first.heartbeat() == rebalancing })
	f.want("a commit before joining again", first.commit(6), 0)
	stale := *first
	f.lead(first)
	f.want("a commit of the old generation", stale.commit(7), illegalGeneration)
	f.want("the offset", committed(f.conn), `0 6 "note"`)
}

func TestAGroupGoesOnWithoutARebalanceWhenItsCoordinatorDies(t *testing.T) {
	f := start(t, config{Brokers: 2}, client.TopicSettings{})
	m := &member{conn: f.conn}
	f.lead(m)
	f.owner = f.Coordinator(group)
	m.conn = f.other().DialKafka()
	f.want("a forwarded heartbeat", m.heartbeat(), 0)
	f.owner.Kill()
	f.Coordinator(group)
	f.Until("the new coordinator answers", func() bool { return m.heartbeat() == 0 })
	f.want("a commit", m.commit(0), 0)
}

func TestQuiresToolsWorkOnAKafkaGroupWhichCanChangeProtocol(t *testing.T) {
	f := start(t, config{}, client.TopicSettings{})
	ctx, cl, m := t.Context(), f.Client(), &member{conn: f.owner.DialKafka()}
	f.store(batch("a", "b", "c"))
	f.lead(m)
	m.commit(2)
	d := testkit.Must(cl.DescribeGroup(ctx, group))(t)
	f.want("the description", []any{d.Protocol, d.Members, d.Partitions[0].Member, d.Partitions[0].Lag},
		[]any{"kafka", []client.GroupMember{{ID: m.id, Topics: []string{"orders"}}}, m.id, 1})
	deletion := &kmsg.DeleteGroupsRequest{Groups: []string{group}}
	f.want("deleting it", testcluster.Ask[*kmsg.DeleteGroupsResponse](f.conn, deletion).Groups[0].ErrorCode, nonEmptyGroup)
	consume := client.ConsumerConfig{Group: group, Topics: []string{"orders"}}
	if _, err := cl.NewConsumer(ctx, consume); !errors.Is(err, client.ErrGroupInUse) {
		t.Fatalf("a Quire consumer's join gave %v", err)
	}

	testkit.Must(cl.SeekGroup(ctx, group, "orders", client.AtOffset(1)))(t)
	f.want("a commit after the seek", m.commit(3), unknownMember)
	f.want("a heartbeat after the seek", m.heartbeat(), unknownMember)
	m.id = ""
	f.lead(m)
	f.want("the offset", committed(f.conn), `0 1 ""`)
	f.want("leaving", m.leave(), 0)

	consumer := testkit.Must(cl.NewConsumer(ctx, consume))(t)
	next := testkit.Must(consumer.Next(ctx))(t)
	f.want("Quire's next message", string(next.Value), "b")
	m.id = ""
	f.want("a Kafka join", testcluster.Ask[*kmsg.JoinGroupResponse](m.conn, m.joinRequest("orders")).ErrorCode, inconsistentProtocol)
	consumer.Mark(next)
	testkit.Check(t, consumer.Close())
	f.want("the offset that Quire's consumer left", committed(f.conn), `0 2 ""`)
}

func TestAGroupReadsOnThroughAnOutageOfTheMetastore(t *testing.T) {
	f := start(t, config{ShortTimeouts: true}, client.TopicSettings{})
	m, late := &member{conn: f.conn}, &member{conn: f.owner.DialKafka()}
	f.lead(m)
	f.Metastores[0].Kill()
	f.Until("the broker has noticed", func() bool { return f.owner.Metric("quire_broker_metastore_reachable") == 0 })
	const loading = 14
	f.want("a join", testcluster.Ask[*kmsg.JoinGroupResponse](late.conn, late.joinRequest("orders")).ErrorCode, loading)
	f.want("a heartbeat", m.heartbeat(), 0)
	f.want("a commit", m.commit(1), loading)
	f.want("a write", produce(f.conn, batch("a")).ErrorCode, 0)
	f.want("a read", f.fetch(f.conn, fetchRequest(0)), "[0 0-1 [0:a]]")
}
