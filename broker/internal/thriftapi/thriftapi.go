// Package thriftapi serves the protocol of broker.thrift. It holds only what is particular to
// Thrift, and passes every call to an access.Guard.
package thriftapi

import (
	"context"
	"errors"
	"maps"

	"github.com/apache/thrift/lib/go/thrift"
	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/quire-mq/quire/broker/internal/access"
	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/gen/classicapi"
	"github.com/quire-mq/quire/internal/netserve"
	"github.com/quire-mq/quire/internal/telemetry"
)

// Ordered names the calls that must take effect in the order that they arrive on a connection.
func Ordered() []string { return []string{"authenticate", "produce"} }

// Bulky names the calls whose replies, or the messages that they read, may be far larger than their requests.
func Bulky() []string {
	return []string{
		"fetch", "receive", "lease", "route", "backup",
		"describeTopic", "describeGroup", "listTopics", "listGroups", "listQueues", "listTokens",
		"listJobs", "changeJobs", "describeQueue",
	}
}

// NewProcessor serves all the services of the protocol, and measures their calls unless the registerer is nil. A call
// that Admin or Paged repeats is decoded as it is declared there. A client of Broker just omits the added arguments.
func NewProcessor(
	guard *access.Guard, timer telemetry.RequestTimer, registerer prometheus.Registerer,
) thrift.TProcessor {
	processor := brokerapi.NewBrokerProcessor(broker{guard})
	maps.Copy(processor.ProcessorMap(), brokerapi.NewAdminProcessor(admin{guard}).ProcessorMap())
	maps.Copy(processor.ProcessorMap(), brokerapi.NewPagedProcessor(guard).ProcessorMap())
	maps.Copy(processor.ProcessorMap(), classicapi.NewClassicProcessor(guard).ProcessorMap())
	if registerer == nil {
		return processor
	}
	registerer.MustRegister(timer)
	return thrift.WrapProcessor(processor, timer.Middleware, countFailures(registerer))
}

func countFailures(registerer prometheus.Registerer) thrift.ProcessorMiddleware {
	failures := promauto.With(registerer).NewCounterVec(prometheus.CounterOpts{
		Name: "quire_broker_failed_requests_total",
		Help: "Requests that failed as a whole, by the error's code.",
	}, []string{"method", "code"})
	return func(method string, next thrift.TProcessorFunction) thrift.TProcessorFunction {
		process := func(ctx context.Context, seq int32, in, out thrift.TProtocol) (bool, thrift.TException) {
			ok, err := next.Process(ctx, seq, in, out)
			if refusal, refused := errors.AsType[*fault.Error](err); refused {
				failures.WithLabelValues(method, fault.Label(refusal.Code)).Inc()
			} else if err != nil {
				// The services return only faults, so this is a request that could not be decoded.
				failures.WithLabelValues(method, fault.Label(fault.Invalid)).Inc()
			}
			return ok, err
		}
		return thrift.WrappedTProcessorFunction{Wrapped: process}
	}
}

// broker implements the Broker service. Its methods are the guard's, so a
// call that is added to broker.thrift does not compile until it has a rule there.
type broker struct{ *access.Guard }

// Authenticate ties a token to the connection even if the token is refused, so that a client which ignores the answer
// learns the reason from its next call.
func (b broker) Authenticate(ctx context.Context, secret string) error {
	access.SetToken(netserve.CallerOf(ctx), secret)
	return b.CheckToken(ctx)
}

func (b broker) ResizeTopic(ctx context.Context, topic string, id int64, partitions int32) (*brokerapi.Topic, error) {
	return b.Guard.ResizeTopic(ctx, topic, id, partitions, access.ShrinkUnlessUsedByKafka)
}

func (b broker) ListTopics(ctx context.Context) ([]*brokerapi.Topic, error) {
	return b.Guard.ListTopics(ctx, nil)
}

func (b broker) ListGroups(ctx context.Context) ([]*brokerapi.GroupSummary, error) {
	return b.Guard.ListGroups(ctx, nil)
}

func (b broker) ListQueues(ctx context.Context) ([]*brokerapi.Queue, error) {
	return b.Guard.ListQueues(ctx, nil)
}

func (b broker) Backup(ctx context.Context) (*brokerapi.Backup, error) {
	return b.Guard.Backup(ctx, false, 0)
}

// admin implements the Admin service, by moving each Call into the context.
type admin struct{ guard *access.Guard }

type call = *brokerapi.Call

func (a admin) CreateTopic(ctx context.Context, r *brokerapi.CreateTopicRequest, c call) (*brokerapi.Topic, error) {
	return a.guard.CreateTopic(access.WithCall(ctx, c), r)
}

func (a admin) DeleteTopic(ctx context.Context, topic string, id int64, c call) error {
	return a.guard.DeleteTopic(access.WithCall(ctx, c), topic, id)
}

func (a admin) AlterTopic(ctx context.Context, r *brokerapi.AlterTopicRequest, c call) (*brokerapi.Topic, error) {
	return a.guard.AlterTopic(access.WithCall(ctx, c), r)
}

func (a admin) ResizeTopic(
	ctx context.Context, topic string, id int64, partitions int32, force bool, c call,
) (*brokerapi.Topic, error) {
	shrinking := access.ShrinkUnlessUsedByKafka
	if force {
		shrinking = access.ShrinkAlways
	}
	return a.guard.ResizeTopic(access.WithCall(ctx, c), topic, id, partitions, shrinking)
}

func (a admin) LeaveGroup(ctx context.Context, group, member string, incarnation int64, c call) error {
	return a.guard.LeaveGroup(access.WithCall(ctx, c), group, member, incarnation)
}

func (a admin) SeekGroup(ctx context.Context, group, topic string, id int64, to []*brokerapi.CursorMove, c call) error {
	return a.guard.SeekGroup(access.WithCall(ctx, c), group, topic, id, to)
}

func (a admin) DeleteGroup(ctx context.Context, group string, c call) error {
	return a.guard.DeleteGroup(access.WithCall(ctx, c), group)
}

func (a admin) DeleteCursors(ctx context.Context, group, topic string, id int64, c call) error {
	return a.guard.DeleteCursors(access.WithCall(ctx, c), group, topic, id)
}

func (a admin) CreateQueue(
	ctx context.Context, queue string, settings *brokerapi.QueueSettings, nonce int64, c call,
) (*brokerapi.Queue, error) {
	return a.guard.CreateQueue(access.WithCall(ctx, c), queue, settings, nonce)
}

func (a admin) DeleteQueue(ctx context.Context, queue string, id int64, c call) error {
	return a.guard.DeleteQueue(access.WithCall(ctx, c), queue, id)
}

func (a admin) RedriveQueue(ctx context.Context, queue string, id int64, c call) (int64, error) {
	return a.guard.RedriveQueue(access.WithCall(ctx, c), queue, id)
}

func (a admin) AlterQueue(
	ctx context.Context, queue string, id int64, settings *brokerapi.QueueSettings, c call,
) (*brokerapi.Queue, error) {
	return a.guard.AlterQueue(access.WithCall(ctx, c), queue, id, settings)
}

func (a admin) PauseQueue(ctx context.Context, queue string, id int64, paused bool, c call) error {
	return a.guard.PauseQueue(access.WithCall(ctx, c), queue, id, paused)
}

func (a admin) PurgeQueue(ctx context.Context, queue string, id int64, ends []int64, c call) error {
	return a.guard.PurgeQueue(access.WithCall(ctx, c), queue, id, ends)
}

func (a admin) ChangeJobs(
	ctx context.Context, queue string, id int64, action brokerapi.JobAction, jobs []*brokerapi.JobId, c call,
) error {
	return a.guard.ChangeJobs(access.WithCall(ctx, c), queue, id, action, jobs)
}

func (a admin) MovePartition(ctx context.Context, topic string, id int64, partition int32, to string, c call) error {
	return a.guard.MovePartition(access.WithCall(ctx, c), topic, id, partition, to)
}

func (a admin) DrainNode(ctx context.Context, node string, cancel bool, c call) (*brokerapi.Drain, error) {
	return a.guard.DrainNode(access.WithCall(ctx, c), node, cancel)
}

func (a admin) ForgetNode(ctx context.Context, node string, confirm bool, c call) (*brokerapi.Forgetting, error) {
	return a.guard.ForgetNode(access.WithCall(ctx, c), node, confirm)
}

func (a admin) CreateToken(ctx context.Context, token *brokerapi.Token, hash []byte, c call) (*brokerapi.Token, error) {
	return a.guard.CreateToken(access.WithCall(ctx, c), token, hash)
}

func (a admin) RevokeToken(ctx context.Context, name string, id int64, c call) error {
	return a.guard.RevokeToken(access.WithCall(ctx, c), name, id)
}
