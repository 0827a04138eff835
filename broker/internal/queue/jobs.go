package queue

import (
	"cmp"
	"context"
	"math/rand/v2"
	"slices"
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
			jobs, err := c.lease(ctx, request)
			return &brokerapi.Leased{Queue: q.public, Jobs: jobs, Coordinator: target.Addr}, err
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
			return err != nil || len(leased.Jobs) > 0 || ctx.Err() != nil
		})
	})
	if err == nil && ctx.Err() != nil {
		s.Release(detached, leased)
		leased.Jobs = nil
	}
	return leased, err
}

// Release hands back jobs that their worker will not see. If it fails, their leases expire.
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

// A waiter is a worker's call that waits for jobs.
type waiter struct {
	call    dispatch.LeaseCall
	maxJobs int
	// served is closed once jobs and sequence are set. The jobs are returned to the worker only once the metastore has
	// the dispatcher's changes up to sequence.
	served   chan struct{}
	jobs     []*brokerapi.Job
	sequence int64
}

// lease serves a valid request at the coordinator. It parks the call, so it must run on the call's own goroutine.
func (c *coordinator) lease(ctx context.Context, request *brokerapi.LeaseRequest) ([]*brokerapi.Job, *fault.Error) {
	if !c.service.Mirror.Connected() {
		return nil, fault.NoMetastore()
	}
	w := &waiter{
		call:    dispatch.LeaseCall{Worker: request.Worker, ID: request.Call, Retries: request.Retries},
		maxJobs: int(cmp.Or(request.MaxJobs, 1)),
		served:  make(chan struct{}),
	}
	c.update(func() {
		c.dispatcher.Supersede(w.call)
		c.waiters = append(c.waiters, w)
		c.serveWaiters(time.Now())
	})
	var err *fault.Error
	rpcserver.Park(ctx, func() { err = c.awaitJobs(ctx, w, route.WaitTime(request.WaitMs)) })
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

// serveWaiters gives jobs to the waiters, in the order that they came. The caller holds c.mu.
func (c *coordinator) serveWaiters(now time.Time) {
	if !c.dispatcher.HasJobs() {
		return
	}
	c.waiters = slices.DeleteFunc(c.waiters, func(w *waiter) bool {
		// The lease's number is random, so that it differs from those of other coordinators without any record of them.
		if w.jobs = c.dispatcher.Lease(w.call, w.maxJobs, rand.Int64(), now); w.jobs == nil {
			return false
		}
		w.sequence = c.dispatcher.Sequence()
		close(w.served)
		return true
	})
}

// awaitJobs returns once a waiter has jobs whose lease the metastore has recorded, or once it is to have none.
func (c *coordinator) awaitJobs(ctx context.Context, w *waiter, wait time.Duration) (err *fault.Error) {
	timer := time.NewTimer(wait)
	defer timer.Stop()
	select {
	case <-w.served:
	case <-timer.C:
	case <-ctx.Done():
	case <-c.done:
		err = c.errMoved()
	}
	c.mu.Lock()
	c.waiters = slices.DeleteFunc(c.waiters, func(other *waiter) bool { return other == w })
	c.mu.Unlock()
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, catalog.CommandTimeout)
	defer cancel()
	// If the waiter got no jobs, its sequence is 0 and this returns at once.
	return c.awaitRecorded(ctx, w.sequence)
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
		// A command goes to the metastore even if nothing has changed, to prove that this is still the coordinator. A
		// deposed one would otherwise report its successor's leases as lost, and confirm extensions that count for nothing.
		c.dispatcher.ForceCommand()
		sequence = c.dispatcher.Sequence()
	})
	ctx, cancel := context.WithTimeout(ctx, catalog.CommandTimeout)
	defer cancel()
	return failures, c.awaitRecorded(ctx, sequence) //mutant:record-ack
}
