package kafka_test

// These tests check that one client can neither learn of nor harm another.

import (
	"bytes"
	"strconv"
	"strings"
	"testing"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/limits"
	"github.com/quire-mq/quire/internal/testcluster"
	"github.com/quire-mq/quire/internal/testcluster/assembly"
	"github.com/quire-mq/quire/internal/testkit"
)

// consumerOf returns a member whose token may consume from the group and from some topics.
func (f *fixture) consumerOf(topics ...string) *member {
	rights := client.TokenSettings{Consume: append([]string{"billing*"}, topics...)}
	secret := testkit.Must(f.Client().CreateToken(f.t.Context(), strings.Join(topics, "-"), rights))(f.t)
	c, code := f.login("PLAIN", "\x00\x00"+secret)
	f.want("the token's code", code, 0)
	return &member{conn: c}
}

func TestALeaderIsNotToldOfAHiddenTopicThatANewMemberSubscribesTo(t *testing.T) {
	f := start(t, config{Secure: true}, client.TopicSettings{})
	f.CreateTopic("payroll", client.TopicSettings{Replicas: 1})
	narrow, wide := f.consumerOf("orders"), f.consumerOf("orders", "payroll")
	f.lead(narrow)
	wide.Send(wide.joinRequest("payroll"))
	f.Until("the rebalance has begun", func() bool { return narrow.heartbeat() == rebalancing })
	joined := testcluster.Ask[*kmsg.JoinGroupResponse](narrow.conn, narrow.joinRequest("orders"))
	f.want("the leader's code and members", []any{joined.ErrorCode, len(joined.Members)}, []any{groupForbidden, 0})
	f.want("its heartbeat, since the others must not wait for it", narrow.heartbeat(), unknownMember)
}

func TestADescriptionHidesASubscriptionToATopicThatDoesNotExistYet(t *testing.T) {
	f := start(t, config{Secure: true}, client.TopicSettings{})
	narrow, wide := f.consumerOf("orders"), f.consumerOf("orders", "merger")
	joined := testcluster.Ask[*kmsg.JoinGroupResponse](wide.conn, wide.joinRequest("merger"))
	sync := &kmsg.SyncGroupRequest{Group: group, MemberID: joined.MemberID, Generation: joined.Generation}
	f.want("the sync's code", testcluster.Ask[*kmsg.SyncGroupResponse](wide.conn, sync).ErrorCode, 0)
	sees := func(m *member) bool {
		d := testcluster.Ask[*kmsg.DescribeGroupsResponse](m.conn, &kmsg.DescribeGroupsRequest{Groups: []string{group}})
		return bytes.Contains(d.Groups[0].Members[0].ProtocolMetadata, []byte("merger"))
	}
	f.want("who sees the name", []bool{sees(wide), sees(narrow)}, "[true false]")
}

func TestAMemberThatLeavesInAnOutageOfTheMetastoreDoesNotStopTheOthers(t *testing.T) {
	f := start(t, config{ShortTimeouts: true}, client.TopicSettings{})
	stays, goes := &member{conn: f.conn}, &member{conn: f.owner.DialKafka()}
	f.lead(stays)
	goes.Send(goes.joinRequest("orders"))
	f.Until("the rebalance has begun", func() bool { return stays.heartbeat() == rebalancing })
	f.lead(stays)
	joined := &kmsg.JoinGroupResponse{Version: 3}
	testkit.Check(t, goes.Receive(joined))
	goes.id = joined.MemberID

	f.Metastores[0].Kill()
	f.Until("the broker has noticed", func() bool { return f.owner.Metric("quire_broker_metastore_reachable") == 0 })
	goes.leave()
	f.want("the other's heartbeat", stays.heartbeat(), 0)
}

func TestJoinsThatWaitDoNotKeepTheBrokersMemoryFromProducers(t *testing.T) {
	f := start(t, config{}, client.TopicSettings{})
	slow := &member{conn: f.owner.DialKafka()}
	f.lead(slow)
	join := slow.joinRequest("orders")
	join.Version, join.MemberID, join.RebalanceTimeoutMillis, join.SessionTimeoutMillis = 8, "", 3_600_000, 3_600_000
	join.Reason = new(strings.Repeat("r", 16<<20-1000))
	for _, instance := range []string{"a", "b", "c", "d"} {
		join.InstanceID = &instance
		c := f.owner.DialKafka()
		c.Send(join)
		testkit.Check(t, c.Close())
	}
	f.Until("the rebalance has begun", func() bool { return slow.heartbeat() == rebalancing })
	for range 20 {
		f.want("a write's code", produce(f.conn, batch(strings.Repeat("a", 100_000))).ErrorCode, 0)
	}
	f.want("the rebalance, which the writes did not wait for", slow.heartbeat(), rebalancing)
}

func TestJoinsThatWaitDoNotKeepTheQuotaOfListElements(t *testing.T) {
	f := start(t, config{}, client.TopicSettings{})
	slow := &member{conn: f.owner.DialKafka()}
	f.lead(slow)
	join := slow.joinRequest("orders")
	join.Version, join.MemberID = 8, ""
	for tag := range uint32(limits.KafkaAdminElements - 10) {
		join.UnknownTags.Set(tag, nil)
	}
	for i := range 32 {
		join.InstanceID = new(strconv.Itoa(i))
		f.owner.DialKafka().Send(join)
	}
	f.Until("a join has lost its connection", func() bool {
		return f.owner.Metric("quire_broker_dismissed_connections_total") > 0
	})
}

func TestAssignmentsDoNotPileUpForAClientThatDoesNotReadThem(t *testing.T) {
	f := start(t, config{}, client.TopicSettings{})
	m := &member{conn: f.owner.DialKafka()}
	joined := testcluster.Ask[*kmsg.JoinGroupResponse](m.conn, m.joinRequest("orders"))
	sync := &kmsg.SyncGroupRequest{Group: group, MemberID: joined.MemberID, Generation: joined.Generation}
	sync.GroupAssignment = []kmsg.SyncGroupRequestGroupAssignment{{MemberID: joined.MemberID, MemberAssignment: make([]byte, 2<<20)}}
	f.want("the sync's code", testcluster.Ask[*kmsg.SyncGroupResponse](m.conn, sync).ErrorCode, 0)

	sync.GroupAssignment = nil
	for range 40 {
		m.Send(sync)
	}
	m.Send(produceRequest("orders", 0, batch("after the syncs")))
	for i := range int64(100) {
		f.want("the offset of another client's write", f.store(batch("a")), i)
	}
}

func TestRepeatingAPartitionDoesNotMultiplyTheCostOfARequest(t *testing.T) {
	f := start(t, config{}, client.TopicSettings{Partitions: 2})
	search := &kmsg.ListOffsetsRequest{Version: 6, Topics: []kmsg.ListOffsetsRequestTopic{
		{Topic: "orders", Partitions: []kmsg.ListOffsetsRequestTopicPartition{{Partition: 0}, {Partition: 1}}},
		{Topic: "orders", Partitions: []kmsg.ListOffsetsRequestTopicPartition{{Partition: 0}}},
	}}
	var codes []int16
	for _, topic := range testcluster.Ask[*kmsg.ListOffsetsResponse](f.conn, search).Topics {
		for _, p := range topic.Partitions {
			codes = append(codes, p.ErrorCode)
		}
	}
	f.want("the searches' codes", codes, []int16{invalidRequest, 0, invalidRequest})
}

func TestTheRefusalsOfAWriteAreNotFarLargerThanItsRequest(t *testing.T) {
	f := start(t, config{}, client.TopicSettings{})
	const batches = 20_000
	write := produceRequest(strings.Repeat("n", 249), 0, nil)
	write.Topics[0].Partitions = make([]kmsg.ProduceRequestTopicPartition, batches)
	response := testcluster.Ask[*kmsg.ProduceResponse](f.conn, write)
	outcomes := response.Topics[0].Partitions
	f.want("the first has a message", outcomes[0].ErrorMessage != nil, true)
	f.want("the last's code", outcomes[batches-1].ErrorCode, unknownTopic)
	if size := len(response.AppendTo(nil)); size > 50*batches {
		t.Errorf("the response has %d bytes", size)
	}
}

func TestAFetchThroughASharedAddressAsksNobodyToConfirmTheOwner(t *testing.T) {
	f := start(t, config{Brokers: 2}, client.TopicSettings{})
	f.other().Stop()
	f.other().Configure = func(cfg *assembly.Config) { cfg.Broker.KafkaAdvertise = f.owner.Addr() }
	f.other().Start().AwaitReady().DialKafka()
	f.conn = f.owner.DialKafka()
	f.store(batch("a"))
	f.Cut(f.owner, f.Metastores[0])
	f.Cut(f.owner, f.Bookies[0])
	defer f.Net.Heal()
	f.want("the bounds", f.fetch(f.conn, fetchRequest(1)), "[0 0-1 []]")
}
