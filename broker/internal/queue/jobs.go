package queue

import (
	"cmp"
	"context"
	"time"

	"github.com/quire-mq/quire/broker/internal/catalog"
	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/broker/internal/queue/internal/dispatch"
	"github.com/quire-mq/quire/broker/internal/route"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/limits"
	"github.com/quire-mq/quire/internal/rpc/rpcserver"
)

// Lease gives a worker jobs, and waits a while for one if there is none.
func (s *Service) Lease(ctx context.Context, request *brokerapi.LeaseRequest) (*brokerapi.Leased, error) {
	if err := checkLease(request); err != nil {
		return nil, err
	}
	q, target, err := s.locate(ctx, catalog.New(s.Mirror), request.Queue, request.QueueID, request.Direct)
	if err != nil {
		return nil, err
	}
	return route.Call(target,
		func(c *coordinator) (*brokerapi.Leased, *fault.Error) {
			leased := &brokerapi.Leased{Queue: c.public, Coordinator: target.Addr}
			var err *fault.Error
			if request.Peek {
				leased.HasJobs = c.peek(ctx, request)
			} else {
				leased.Jobs, err = c.lease(ctx, request)
			}
			return leased, err
		},
		func(peer *brokerapi.BrokerClient) (*brokerapi.Leased, error) {
			return s.forwardLease(ctx, peer, q.ID, *request)
		})
}

func checkLease(request *brokerapi.LeaseRequest) *fault.Error {
	if request == nil {
		return fault.NoRequest()
	}
	if err := fault.CheckName("worker", request.Worker); err != nil {
		return err
	}
	if request.WaitMs < 0 || request.Retries < 0 {
		return fault.New(fault.Invalid, "wait_ms and retries cannot be negative")
	}
	return fault.CheckRange("max_jobs", cmp.Or(request.MaxJobs, 1), limits.Jobs, "the limit")
}

// forwardLease passes a request for jobs to the coordinator's broker. It waits for the reply even if the worker has
// gone, and in that case releases the jobs. They would otherwise wait out their lease, and lose an attempt.
func (s *Service) forwardLease(
	ctx context.Context, peer *brokerapi.BrokerClient, id int64, request brokerapi.LeaseRequest,
) (leased *brokerapi.Leased, err error) {
	request.QueueID = id
	request.Direct = true
	deadline := time.Now().Add(route.WaitTime(request.WaitMs))
	detached, cancel := context.WithDeadline(context.WithoutCancel(ctx), deadline.Add(route.MoveTimeout))
	defer cancel()
	rpcserver.Park(ctx, func() {
		route.Poll(deadline, func(waitMs int32) bool {
			request.WaitMs = waitMs
			leased, err = peer.Lease(detached, &request)
			return err != nil || len(leased.Jobs) > 0 || leased.HasJobs || ctx.Err() != nil
		})
	})
	if err == nil && ctx.Err() != nil {
		s.Release(detached, leased)
		leased.Jobs = nil
	}
	return leased, err
}

// Release gives back leased jobs that will never reach their worker. If it fails, their leases expire.
func (s *Service) Release(ctx context.Context, leased *brokerapi.Leased) {
	if len(leased.Jobs) > 0 {
		// The call is the broker's own, since the worker's token may have been revoked.
		_, _ = s.Settle(rpcserver.AsNode(ctx),
			&brokerapi.SettleRequest{Queue: leased.Queue.Name, QueueID: leased.Queue.ID, Settlements: releases(leased.Jobs)})
	}
}

func releases(jobs []*brokerapi.Job) (settlements []*brokerapi.Settlement) {
	for _, job := range jobs {
		settlements = append(settlements, &brokerapi.Settlement{Ticket: job.Ticket, Action: brokerapi.Action_RELEASE})
	}
	return settlements
}

// Settle carries out a worker's settlements, and waits until the metastore has recorded them. It returns the ones that
// were refused.
func (s *Service) Settle(ctx context.Context, request *brokerapi.SettleRequest) ([]*brokerapi.SettleFailure, error) {
	if err := checkSettle(request); err != nil {
		return nil, err
	}
	q, target, err := s.locate(ctx, catalog.New(s.Mirror), request.Queue, request.QueueID, request.Direct)
	if err != nil {
		return nil, err
	}
	return route.Call(target,
		func(c *coordinator) ([]*brokerapi.SettleFailure, *fault.Error) {
			return c.settle(ctx, request.Settlements)
		},
		func(peer *brokerapi.BrokerClient) ([]*brokerapi.SettleFailure, error) {
			forward := &brokerapi.SettleRequest{Queue: q.Name, QueueID: q.ID, Settlements: request.Settlements, Direct: true}
			failures, err := peer.Settle(ctx, forward)
			if err != nil {
				return nil, fault.Unknown(route.Fault(err))
			}
			return failures, nil
		})
}

func checkSettle(request *brokerapi.SettleRequest) *fault.Error {
	if request == nil {
		return fault.NoRequest()
	}
	for i, s := range request.Settlements {
		switch delay := s.GetDelayMs(); {
		case s.Ticket == nil:
			return fault.New(fault.Invalid, "settlement %d has no ticket", i)
		case s.Action < brokerapi.Action_ACK || s.Action > brokerapi.Action_EXTEND:
			return fault.New(fault.Invalid,
				"settlement %d has action %d, which is none of ACK, RETRY, REJECT, RELEASE and EXTEND", i, int64(s.Action))
		case delay < 0 || delay > limits.RetryDelay.Milliseconds():
			return fault.New(fault.Invalid, "settlement %d has a delay of %d ms; it must be from 0 to 30 days", i, delay)
		}
	}
	return nil
}

// lease serves a valid request at the coordinator. It parks the call, so it must run on the call's own goroutine.
func (c *coordinator) lease(ctx context.Context, request *brokerapi.LeaseRequest) ([]*brokerapi.Job, *fault.Error) {
	if !c.service.Mirror.Connected() {
		return nil, fault.NoMetastore()
	}
	w := &waiter{
		call:    dispatch.LeaseCall{Worker: request.Worker, ID: request.Call, EarlierTries: request.Retries},
		maxJobs: int(cmp.Or(request.MaxJobs, 1)),
		served:  make(chan struct{}),
	}
	c.update(func() {
		now := time.Now()
		c.dispatcher.Supersede(w.call, now)
		c.waiters.add(w)
		c.serveWaiters(now)
	})
	var err *fault.Error
	rpcserver.Park(ctx, func() {
		err = c.awaitJobs(ctx, w, route.WaitTime(request.WaitMs))
		if err == nil && w.jobs == nil && mayHold(request) {
			c.awaitRecall(ctx, 0, true)
		}
	})
	if err == nil && ctx.Err() == nil {
		return w.jobs, nil
	}
	// The worker will never see these jobs.
	c.update(func() {
		for _, release := range releases(w.jobs) {
			c.dispatcher.Settle(release, time.Now())
		}
	})
	return nil, err
}

// awaitJobs returns once the metastore has recorded the lease of a waiter's jobs, or the wait has ended with no jobs.
func (c *coordinator) awaitJobs(ctx context.Context, w *waiter, wait time.Duration) (err *fault.Error) {
	select {
	case <-w.served:
	case <-time.After(wait):
	case <-ctx.Done():
	case <-c.done:
		err = c.errMoved()
	}
	c.mu.Lock()
	c.waiters.remove(w)
	c.mu.Unlock()
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, catalog.CommandTimeout)
	defer cancel()
	// If the waiter got no jobs, its sequence is 0 and this returns at once.
	return c.awaitRecorded(ctx, w.sequence)
}

// mayHold is false for a call that is not direct, since a worker's timeout applies to that however long it is held.
func mayHold(request *brokerapi.LeaseRequest) bool { return request.Direct && request.WaitMs > 0 }

// peek serves a request that only waits for jobs, and reports whether there are some.
func (c *coordinator) peek(ctx context.Context, request *brokerapi.LeaseRequest) (hasJobs bool) {
	c.update(func() { hasJobs = c.dispatcher.HasJobs() })
	if !hasJobs {
		rpcserver.Park(ctx, func() { hasJobs = c.awaitRecall(ctx, route.WaitTime(request.WaitMs), mayHold(request)) })
	}
	return hasJobs
}

// awaitRecall reports whether a call is recalled for jobs within a wait. With hold, it then keeps the call unanswered,
// if its worker allows that, until there is a reason to ask again.
func (c *coordinator) awaitRecall(ctx context.Context, wait time.Duration, hold bool) (recalled bool) {
	w := &waiter{served: make(chan struct{})}
	c.update(func() { c.waiters.addHeld(w) })
	defer func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		c.waiters.remove(w)
	}()
	var holdEnded <-chan struct{}
	for waitOver := time.After(wait); ; {
		select {
		case <-w.served:
			return true
		case <-waitOver:
			if hold {
				holdEnded = rpcserver.Hold(ctx)
			}
			if holdEnded != nil {
				continue
			}
		case <-holdEnded:
		case <-ctx.Done():
		case <-c.done:
		}
		return false
	}
}

// settle serves a valid request at the coordinator.
func (c *coordinator) settle(
	ctx context.Context, settlements []*brokerapi.Settlement,
) ([]*brokerapi.SettleFailure, *fault.Error) {
	if !c.service.Mirror.Connected() {
		return nil, fault.NoMetastore()
	}
	failures := []*brokerapi.SettleFailure{}
	lost := fault.New(fault.LeaseLost, "the lease has expired, or the job has been settled otherwise")
	var sequence int64
	c.update(func() {
		now := time.Now()
		for i, s := range settlements {
			if !c.dispatcher.Settle(s, now) {
				failures = append(failures, &brokerapi.SettleFailure{Settlement: int32(i), Error: lost})
			}
		}
		// A command goes to the metastore even if nothing has changed, to prove that this is still the coordinator. A deposed
		// coordinator would otherwise report its successor's leases as lost, and confirm extensions in vain.
		c.dispatcher.ForceCommand()
		sequence = c.dispatcher.Sequence()
	})
	ctx, cancel := context.WithTimeout(ctx, catalog.CommandTimeout)
	defer cancel()
	return failures, c.awaitRecorded(ctx, sequence) //mutant:record-ack
}
