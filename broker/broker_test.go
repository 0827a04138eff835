package broker_test

import (
	"context"
	"errors"
	"testing"

	"github.com/quire-mq/quire/broker"
	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/testcluster"
	"github.com/quire-mq/quire/internal/testkit"
)

// These tests call the broker's services as a Thrift client does, on a real cluster. Each file is for one service.

// A fixture has two brokers and a topic, "orders", of two partitions. The broker
// called owner has both partitions, so what is sent to other is forwarded.
type fixture struct {
	*testcluster.Cluster
	t                    *testing.T
	ctx                  context.Context
	topic                *brokerapi.Topic
	ownerNode, otherNode *testcluster.Node
	owner, other         *brokerapi.BrokerClient
}

func start(t *testing.T) *fixture {
	t.Helper()
	t.Parallel()
	c := testcluster.Start(t, testcluster.Config{Brokers: 2, Bookies: 1, Broker: broker.Config{DefaultReplicas: 1}})
	f := &fixture{Cluster: c, t: t, ctx: t.Context(), ownerNode: c.Brokers[0], otherNode: c.Brokers[1]}
	f.owner, f.other = f.ownerNode.BrokerAPI(), f.otherNode.BrokerAPI()
	c.Until("the cluster has format 2", func() bool { return testkit.Must(f.owner.ChangeIndex(f.ctx))(t) != 0 })
	request := &brokerapi.CreateTopicRequest{Name: "orders", Settings: &brokerapi.TopicSettings{Partitions: 2}}
	f.topic = testkit.Must(f.owner.CreateTopic(f.ctx, request))(t)
	f.move(0, f.ownerNode)
	f.move(1, f.ownerNode)
	return f
}

// move hands a partition of "orders" to a broker, and returns once both brokers know.
func (f *fixture) move(partition int32, to *testcluster.Node) {
	f.t.Helper()
	testkit.Check(f.t, f.owner.MovePartition(f.ctx, "orders", 0, partition, to.Addr()))
	testkit.Must(f.other.Route(f.ctx, "orders", 0))(f.t)
}

// send stores values in a partition of "orders".
func (f *fixture) send(partition int32, values ...string) {
	f.t.Helper()
	request := &brokerapi.SendRequest{Topic: "orders", Partition: &partition}
	for _, value := range values {
		request.Messages = append(request.Messages, &brokerapi.Message{Value: []byte(value)})
	}
	for _, receipt := range testkit.Must(f.other.Send(f.ctx, request))(f.t) {
		testkit.Check(f.t, fault.OrNil(receipt.Error))
	}
}

// wantCode takes a call's error, or that of one of its items.
func (f *fixture) wantCode(err error, code brokerapi.ErrorCode) {
	f.t.Helper()
	if refusal, _ := errors.AsType[*fault.Error](err); !fault.Is(refusal, code) {
		f.t.Errorf("got %v, want %v", err, code)
	}
}

func errorOf[T any](_ T, err error) error { return err }

func TestOnlyADirectRequestIsRefusedByABrokerThatIsNotTheOwner(t *testing.T) {
	f := start(t)
	testkit.Must(f.owner.CreateQueue(f.ctx, "jobs", &brokerapi.QueueSettings{Topic: "orders"}, 0))(t)
	calls := map[string]func(b *brokerapi.BrokerClient, direct bool) error{
		"produce": func(b *brokerapi.BrokerClient, direct bool) error {
			request := &brokerapi.ProduceRequest{Batches: []*brokerapi.PartitionBatch{batch(1, "a")}, Direct: direct}
			return fault.OrNil(testkit.Must(b.Produce(f.ctx, request))(t)[0].Error)
		},
		"fetch": func(b *brokerapi.BrokerClient, direct bool) error {
			request := &brokerapi.FetchRequest{Positions: []*brokerapi.Position{{Topic: "orders"}}, Direct: direct}
			return fault.OrNil(testkit.Must(b.Fetch(f.ctx, request))(t).Results[0].Error)
		},
		"seek": func(b *brokerapi.BrokerClient, direct bool) error {
			request := &brokerapi.SeekRequest{Queries: []*brokerapi.SeekQuery{{Topic: "orders"}}, Direct: direct}
			return fault.OrNil(testkit.Must(b.Seek(f.ctx, request))(t)[0].Error)
		},
		"lease": func(b *brokerapi.BrokerClient, direct bool) error {
			return errorOf(b.Lease(f.ctx, &brokerapi.LeaseRequest{Queue: "jobs", Worker: "w", Direct: direct}))
		},
		"settle": func(b *brokerapi.BrokerClient, direct bool) error {
			return errorOf(b.Settle(f.ctx, &brokerapi.SettleRequest{Queue: "jobs", Direct: direct}))
		},
		"describeQueue": func(b *brokerapi.BrokerClient, direct bool) error {
			return errorOf(b.DescribeQueue(f.ctx, "jobs", direct))
		},
	}
	f.send(0, "a")
	for name, call := range calls {
		if err := errors.Join(call(f.owner, true), call(f.other, false)); err != nil {
			t.Errorf("%s: %v", name, err)
		}
		f.wantCode(call(f.other, true), fault.NotOwner)
	}
}
