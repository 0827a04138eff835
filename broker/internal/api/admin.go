package api

import (
	"context"

	"github.com/apache/thrift/lib/go/thrift"

	"github.com/quire-mq/quire/internal/gen/brokerapi"
)

// NewProcessor serves both services of the public protocol. The calls that they share are
// read as those of Admin, whose last argument a client of Broker leaves out.
func NewProcessor(broker brokerapi.Broker) thrift.TProcessor {
	processor := brokerapi.NewBrokerProcessor(broker)
	for method, function := range brokerapi.NewAdminProcessor(admin{broker}).ProcessorMap() {
		processor.AddToProcessorMap(method, function)
	}
	return processor
}

// admin implements the Admin service. It moves each Call into the context, so
// that the guard in between need know nothing of it.
type admin struct{ next brokerapi.Broker }

func (a admin) CreateTopic(
	ctx context.Context, request *brokerapi.CreateTopicRequest, call *brokerapi.Call,
) (*brokerapi.Topic, error) {
	return a.next.CreateTopic(withCall(ctx, call), request)
}

func (a admin) DeleteTopic(ctx context.Context, topic string, id int64, call *brokerapi.Call) error {
	return a.next.DeleteTopic(withCall(ctx, call), topic, id)
}

func (a admin) AlterTopic(
	ctx context.Context, request *brokerapi.AlterTopicRequest, call *brokerapi.Call,
) (*brokerapi.Topic, error) {
	return a.next.AlterTopic(withCall(ctx, call), request)
}

func (a admin) ResizeTopic(
	ctx context.Context, topic string, id int64, partitions int32, call *brokerapi.Call,
) (*brokerapi.Topic, error) {
	return a.next.ResizeTopic(withCall(ctx, call), topic, id, partitions)
}

func (a admin) LeaveGroup(ctx context.Context, group, member string, token int64, call *brokerapi.Call) error {
	return a.next.LeaveGroup(withCall(ctx, call), group, member, token)
}

func (a admin) SeekGroup(
	ctx context.Context, group, topic string, topicID int64, moves []*brokerapi.CursorMove, call *brokerapi.Call,
) error {
	return a.next.SeekGroup(withCall(ctx, call), group, topic, topicID, moves)
}

func (a admin) DeleteGroup(ctx context.Context, group string, call *brokerapi.Call) error {
	return a.next.DeleteGroup(withCall(ctx, call), group)
}

func (a admin) DeleteCursors(ctx context.Context, group, topic string, topicID int64, call *brokerapi.Call) error {
	return a.next.DeleteCursors(withCall(ctx, call), group, topic, topicID)
}

func (a admin) CreateQueue(
	ctx context.Context, name string, settings *brokerapi.QueueSettings, token int64, call *brokerapi.Call,
) (*brokerapi.Queue, error) {
	return a.next.CreateQueue(withCall(ctx, call), name, settings, token)
}

func (a admin) DeleteQueue(ctx context.Context, queue string, id int64, call *brokerapi.Call) error {
	return a.next.DeleteQueue(withCall(ctx, call), queue, id)
}

func (a admin) RedriveQueue(ctx context.Context, queue string, id int64, call *brokerapi.Call) (int64, error) {
	return a.next.RedriveQueue(withCall(ctx, call), queue, id)
}

func (a admin) MovePartition(
	ctx context.Context, topic string, topicID int64, partition int32, broker string, call *brokerapi.Call,
) error {
	return a.next.MovePartition(withCall(ctx, call), topic, topicID, partition, broker)
}

func (a admin) DrainNode(
	ctx context.Context, node string, cancel bool, call *brokerapi.Call,
) (*brokerapi.Drain, error) {
	return a.next.DrainNode(withCall(ctx, call), node, cancel)
}

func (a admin) ForgetNode(
	ctx context.Context, node string, confirm bool, call *brokerapi.Call,
) (*brokerapi.Forgetting, error) {
	return a.next.ForgetNode(withCall(ctx, call), node, confirm)
}

func (a admin) CreateToken(
	ctx context.Context, token *brokerapi.Token, hash []byte, call *brokerapi.Call,
) (*brokerapi.Token, error) {
	return a.next.CreateToken(withCall(ctx, call), token, hash)
}

func (a admin) RevokeToken(ctx context.Context, name string, id int64, call *brokerapi.Call) error {
	return a.next.RevokeToken(withCall(ctx, call), name, id)
}
