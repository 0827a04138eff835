package access

// This file has the rules for queues. A right on a queue is a right to its topic's messages, which whoever created the
// queue had to have.

import (
	"context"

	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/broker/internal/queue"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
)

// CreateQueue needs admin on the queue and on its dead-letter topic, and consume on its topic.
func (g *Guard) CreateQueue(
	ctx context.Context, name string, settings *brokerapi.QueueSettings, nonce int64,
) (*brokerapi.Queue, error) {
	topic, deadLetter := orZero(settings).Topic, queue.DeadLetterTopic(name, orZero(settings))
	if _, err := g.allow(ctx, admin.onQueue(name), consume.onTopic(topic), admin.onTopic(deadLetter)); err != nil {
		return nil, err
	}
	return g.next.Queues.Create(ctx, name, settings, nonce)
}

// DeleteQueue needs admin on the queue.
func (g *Guard) DeleteQueue(ctx context.Context, name string, id int64) error {
	if _, err := g.allow(ctx, admin.onQueue(name)); err != nil {
		return err
	}
	return g.next.Queues.Delete(ctx, name, id)
}

// RedriveQueue needs admin on the queue.
func (g *Guard) RedriveQueue(ctx context.Context, name string, id int64) (int64, error) {
	if _, err := g.allow(ctx, admin.onQueue(name)); err != nil {
		return 0, err
	}
	return g.next.Queues.Redrive(ctx, name, id)
}

// AlterQueue needs admin on the queue.
func (g *Guard) AlterQueue(
	ctx context.Context, name string, id int64, settings *brokerapi.QueueSettings,
) (*brokerapi.Queue, error) {
	if _, err := g.allow(ctx, admin.onQueue(name)); err != nil {
		return nil, err
	}
	return g.next.Queues.Alter(ctx, name, id, settings)
}

// PauseQueue needs admin on the queue.
func (g *Guard) PauseQueue(ctx context.Context, name string, id int64, paused bool) error {
	if _, err := g.allow(ctx, admin.onQueue(name)); err != nil {
		return err
	}
	return g.next.Queues.Pause(ctx, name, id, paused)
}

// QueueEnds needs admin on the queue.
func (g *Guard) QueueEnds(ctx context.Context, name string, id int64) ([]int64, error) {
	if _, err := g.allow(ctx, admin.onQueue(name)); err != nil {
		return nil, err
	}
	return g.next.Queues.Ends(ctx, name, id)
}

// PurgeQueue needs admin on the queue.
func (g *Guard) PurgeQueue(ctx context.Context, name string, id int64, ends []int64) error {
	if _, err := g.allow(ctx, admin.onQueue(name)); err != nil {
		return err
	}
	return g.next.Queues.Purge(ctx, name, id, ends)
}

// ChangeJobs needs admin on the queue.
func (g *Guard) ChangeJobs(
	ctx context.Context, name string, id int64, action brokerapi.JobAction, jobs []*brokerapi.JobId,
) error {
	if _, err := g.allow(ctx, admin.onQueue(name)); err != nil {
		return err
	}
	return g.next.Queues.ChangeJobs(ctx, name, id, action, jobs)
}

// ListJobs needs consume on the queue.
func (g *Guard) ListJobs(ctx context.Context, request *brokerapi.ListJobsRequest) (*brokerapi.JobPage, error) {
	if _, err := g.allow(ctx, consume.onQueue(orZero(request).Queue)); err != nil {
		return nil, err
	}
	return g.next.Queues.ListJobs(ctx, request)
}

// ListQueues lists the queues that the token may consume from.
func (g *Guard) ListQueues(ctx context.Context, page *brokerapi.ListPage) ([]*brokerapi.Queue, error) {
	t, err := g.allow(ctx)
	if err != nil {
		return nil, err
	}
	return g.next.Queues.List(ctx, selection(t, consume, page))
}

// DescribeQueue needs consume on the queue.
func (g *Guard) DescribeQueue(ctx context.Context, name string, direct bool) (*brokerapi.QueueDescription, error) {
	if _, err := g.allow(ctx, consume.onQueue(name)); err != nil {
		return nil, err
	}
	return g.next.Queues.Describe(ctx, name, direct)
}

// Lease needs consume on the queue. It fails if the token is revoked while the call waits. A token that is over its
// rate finds no jobs.
func (g *Guard) Lease(ctx context.Context, request *brokerapi.LeaseRequest) (*brokerapi.Leased, error) {
	t, err := g.allow(ctx, consume.onQueue(orZero(request).Queue))
	if err != nil {
		return nil, err
	}
	if request == nil {
		return nil, fault.NoRequest()
	}
	leased := new(brokerapi.Leased)
	err = g.rates.throttleRead(ctx, t, request.WaitMs, func(waitMs int32) (_ int, err error) {
		throttled := *request
		throttled.WaitMs = waitMs
		if leased, err = g.next.Queues.Lease(ctx, &throttled); err != nil {
			return 0, err
		}
		if err = g.auth.recheck(t); err != nil {
			g.next.Queues.Release(ctx, leased)
		}
		return sum(leased.Jobs, jobSize), err
	})
	if err != nil {
		return nil, err
	}
	return leased, nil
}

// Settle needs consume on the queue.
func (g *Guard) Settle(ctx context.Context, request *brokerapi.SettleRequest) ([]*brokerapi.SettleFailure, error) {
	if _, err := g.allow(ctx, consume.onQueue(orZero(request).Queue)); err != nil {
		return nil, err
	}
	return g.next.Queues.Settle(ctx, request)
}
