package access

import (
	"context"
	"slices"

	"github.com/quire-mq/quire/broker/internal/api"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/rpc/rpcserver"
)

// A right on a queue is a right to its topic's messages, which whoever made the queue had to give.

// CreateQueue takes admin on the queue and its dead-letter topic, and consume on its topic.
func (g *Guard) CreateQueue(ctx context.Context, name string, settings *brokerapi.QueueSettings, token int64) (*brokerapi.Queue, error) {
	t, err := g.allow(ctx, admin, "queue", name)
	if err == nil {
		err = g.require(t, consume, "topic", orZero(settings).Topic)
	}
	if err == nil {
		err = g.require(t, admin, "topic", api.DeadLetterOf(name, orZero(settings)))
	}
	if err != nil {
		return nil, err
	}
	return g.next.CreateQueue(ctx, name, settings, token)
}

// DeleteQueue takes admin on the queue.
func (g *Guard) DeleteQueue(ctx context.Context, queue string, id int64) error {
	if _, err := g.allow(ctx, admin, "queue", queue); err != nil {
		return err
	}
	return g.next.DeleteQueue(ctx, queue, id)
}

// RedriveQueue takes admin on the queue.
func (g *Guard) RedriveQueue(ctx context.Context, queue string, id int64) (int64, error) {
	if _, err := g.allow(ctx, admin, "queue", queue); err != nil {
		return 0, err
	}
	return g.next.RedriveQueue(ctx, queue, id)
}

// ListQueues lists those that the token may consume from.
func (g *Guard) ListQueues(ctx context.Context) ([]*brokerapi.Queue, error) {
	t, err := g.identify(ctx)
	if err != nil {
		return nil, err
	}
	queues, err := g.next.ListQueues(ctx)
	return slices.DeleteFunc(queues, func(q *brokerapi.Queue) bool { return !has(t, consume, q.Name) }), err
}

// DescribeQueue takes consume on the queue.
func (g *Guard) DescribeQueue(ctx context.Context, queue string, direct bool) (*brokerapi.QueueDescription, error) {
	if _, err := g.allow(ctx, consume, "queue", queue); err != nil {
		return nil, err
	}
	return g.next.DescribeQueue(ctx, queue, direct)
}

// Settle takes consume on the queue.
func (g *Guard) Settle(ctx context.Context, request *brokerapi.SettleRequest) ([]*brokerapi.SettleFailure, error) {
	if _, err := g.allow(ctx, consume, "queue", orZero(request).Queue); err != nil {
		return nil, err
	}
	return g.next.Settle(ctx, request)
}

// Lease takes consume on the queue, until it is answered. Over its rate, a token finds no jobs.
func (g *Guard) Lease(ctx context.Context, request *brokerapi.LeaseRequest) (*brokerapi.Leased, error) {
	t, err := g.allow(ctx, consume, "queue", orZero(request).Queue)
	if err != nil {
		return nil, err
	}
	leased := new(brokerapi.Leased)
	if request == nil {
		return g.next.Lease(ctx, request)
	}
	err = g.pace(ctx, t, request.WaitMs, func(waitMs int32) (_ int, err error) {
		paced := *request
		paced.WaitMs = waitMs
		if leased, err = g.next.Lease(ctx, &paced); err != nil {
			return 0, err
		}
		return total(leased.Jobs, func(j *brokerapi.Job) int { return sizeOf(j.Message) }), g.confirm(t)
	})
	if err != nil && leased != nil && len(leased.Jobs) > 0 {
		_, _ = g.next.Settle(rpcserver.AsNode(ctx), api.Release(leased)) // If this fails, the leases expire.
	}
	return leased, err
}
