package api

import (
	"cmp"
	"context"
	"time"

	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/broker/internal/queue"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/limits"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/rpc/rpcserver"
)

// A seat is where a queue is coordinated: here, or at an address.
type seat struct {
	foundQueue
	local *queue.Coordinator
	addr  string
}

func (l *locator) seat(ctx context.Context, name string, id int64) (s seat, err *fault.Error) {
	if s.foundQueue, err = l.queue(ctx, name, id); err != nil {
		return s, err
	}
	l.Mirror.View(func(state *meta.State) {
		s.local, s.addr = l.Queues.Get(s.ID), ownerAddress(state, state.Partition(meta.PartitionKey{Topic: s.Topic}))
	})
	if s.local == nil && (s.addr == "" || l.direct) {
		return s, fault.New(fault.NotOwner, "queue %q is changing coordinator", name)
	}
	return s, nil
}

// Lease passes a worker's call for jobs to the coordinator.
func (h *Handler) Lease(ctx context.Context, request *brokerapi.LeaseRequest) (*brokerapi.Leased, error) {
	if err := checkLease(request); err != nil {
		return nil, err
	}
	s, err := (&locator{Handler: h, direct: request.Direct}).seat(ctx, request.Queue, request.QueueID)
	if err != nil {
		return nil, err
	}
	wait := min(time.Duration(request.WaitMs)*time.Millisecond, MaxWait)
	if s.local == nil {
		return h.forwardLease(ctx, s, *request, time.Now().Add(wait))
	}
	call := queue.Call{Worker: request.Worker, ID: request.Call, Retries: request.Retries}
	jobs, err := s.local.Lease(ctx, call, int(cmp.Or(request.MaxJobs, 1)), wait)
	return &brokerapi.Leased{Queue: s.public, Jobs: jobs, Coordinator: s.addr}, thrown(err)
}

// forwardLease waits in short polls, and sees each to its end. Jobs that went to a
// worker who has gone would otherwise wait out their lease, and lose an attempt.
func (h *Handler) forwardLease(ctx context.Context, s seat, request brokerapi.LeaseRequest, deadline time.Time) (leased *brokerapi.Leased, err error) {
	request.QueueID, request.Direct = s.ID, true
	steady, cancel := context.WithDeadline(context.WithoutCancel(ctx), deadline.Add(persistence))
	defer cancel()
	rpcserver.Park(ctx, func() {
		for again := true; again; again = err == nil && len(leased.Jobs) == 0 && ctx.Err() == nil && time.Now().Before(deadline) {
			request.WaitMs = int32(min(max(time.Until(deadline), 0), forwardWait).Milliseconds())
			leased, err = forwarded(h.peer(s.addr).Lease(steady, &request))
		}
	})
	if err == nil && ctx.Err() != nil && len(leased.Jobs) > 0 {
		_, _ = h.Settle(rpcserver.AsNode(steady), Release(leased)) // If this fails, the leases expire.
		leased.Jobs = nil
	}
	return leased, err
}

// Release returns the request that hands back jobs which their worker will not see.
func Release(leased *brokerapi.Leased) *brokerapi.SettleRequest {
	request := &brokerapi.SettleRequest{Queue: leased.Queue.Name, QueueID: leased.Queue.ID}
	for _, job := range leased.Jobs {
		request.Settlements = append(request.Settlements, &brokerapi.Settlement{Ticket: job.Ticket, Action: brokerapi.Action_RELEASE})
	}
	return request
}

func checkLease(request *brokerapi.LeaseRequest) *fault.Error {
	if request == nil {
		return errNoRequest()
	}
	if err := limits.CheckName("worker", request.Worker); err != nil {
		return fault.New(fault.Invalid, "%v", err)
	}
	if request.WaitMs < 0 || request.Retries < 0 {
		return fault.New(fault.Invalid, "wait_ms and retries cannot be negative")
	}
	return checkRange("max_jobs", cmp.Or(request.MaxJobs, 1), limits.Jobs, "the limit")
}

// Settle passes a worker's answers to the coordinator.
func (h *Handler) Settle(ctx context.Context, request *brokerapi.SettleRequest) ([]*brokerapi.SettleFailure, error) {
	if err := checkSettle(request); err != nil {
		return nil, err
	}
	s, err := (&locator{Handler: h, direct: request.Direct}).seat(ctx, request.Queue, request.QueueID)
	if err != nil {
		return nil, err
	}
	if s.local != nil {
		failures, err := s.local.Settle(ctx, request.Settlements)
		return failures, thrown(err)
	}
	failures, failure := h.peer(s.addr).Settle(ctx, &brokerapi.SettleRequest{Queue: s.Name, QueueID: s.ID, Settlements: request.Settlements, Direct: true})
	if failure != nil {
		return nil, fault.Unknown(forwardFault(failure))
	}
	return failures, nil
}

func checkSettle(request *brokerapi.SettleRequest) *fault.Error {
	if request == nil {
		return errNoRequest()
	}
	for i, s := range request.Settlements {
		switch {
		case s.Ticket == nil:
			return fault.New(fault.Invalid, "settlement %d has no ticket", i)
		case s.Action < brokerapi.Action_ACK || s.Action > brokerapi.Action_EXTEND:
			return fault.New(fault.Invalid, "settlement %d has action %d, which is none of ACK, RETRY, REJECT, RELEASE and EXTEND", i, int64(s.Action))
		case s.GetDelayMs() < 0 || s.GetDelayMs() > limits.RetryDelay.Milliseconds():
			return fault.New(fault.Invalid, "settlement %d has a delay of %d ms; it must be from 0 to 30 days", i, s.GetDelayMs())
		}
	}
	return nil
}

// DescribeQueue asks the coordinator.
func (h *Handler) DescribeQueue(ctx context.Context, name string, direct bool) (*brokerapi.QueueDescription, error) {
	locator := locator{Handler: h, direct: direct}
	locator.fresh(ctx)
	s, err := locator.seat(ctx, name, 0)
	if err != nil {
		return nil, err
	}
	if s.local == nil {
		return forwarded(h.peer(s.addr).DescribeQueue(ctx, name, true))
	}
	d, _ := h.describeSeat(ctx, s)
	return d, nil
}

// MeasureQueue describes a queue that this broker coordinates, and reports whether
// its dead letters could be counted.
func (h *Handler) MeasureQueue(ctx context.Context, name string) (d *brokerapi.QueueDescription, deadCounted bool, _ *fault.Error) {
	locator := locator{Handler: h, direct: true}
	locator.fresh(ctx)
	s, err := locator.seat(ctx, name, 0)
	if err != nil {
		return nil, false, err
	}
	d, deadCounted = h.describeSeat(ctx, s)
	return d, deadCounted, nil
}

// describeSeat adds, to what the coordinator knows, the messages that it has yet to read.
func (h *Handler) describeSeat(ctx context.Context, s seat) (_ *brokerapi.QueueDescription, deadCounted bool) {
	d, reaches := s.local.Describe()
	d.Queue, d.Coordinator, d.Skipped = s.public, s.addr, s.Skipped

	// The first is of the dead letters, and then each reach has two.
	queries := []*brokerapi.SeekQuery{s.backlog(meta.DeadLetters, s.Redriven)}
	for _, r := range reaches {
		queries = append(queries, s.backlog(r.Partition, r.Next), s.backlog(r.Partition, r.Oldest))
	}
	found := h.seekPatiently(ctx, queries, settleTime)
	for _, answer := range found {
		if answer.Error != nil {
			d.Note = cmp.Or(d.Note, "the counts may be short: "+answer.Error.Message)
		}
	}
	d.Dead = found[0].Backlog
	for i, r := range reaches {
		unread, unfinished := found[1+2*i].Backlog-r.Ahead(h.gaps(s, r.Partition)), found[2+2*i]
		if r.Partition == meta.DeadLetters {
			if unread -= d.Dead; r.Oldest >= s.Redriven {
				continue
			}
		}
		if d.Ready += max(unread, 0); unfinished.Backlog > 0 {
			d.OldestMs = max(d.OldestMs, h.Clock.Now().UnixMilli()-unfinished.BacklogTime)
		}
	}
	return d, found[0].Error == nil
}

// gaps returns those of one of a queue's partitions, or of its dead letters.
func (h *Handler) gaps(s seat, partition int32) (gaps []meta.Gap) {
	key := meta.PartitionKey{Topic: s.Topic, Partition: partition}
	if partition == meta.DeadLetters {
		key = meta.PartitionKey{Topic: s.DeadLetter}
	}
	h.Mirror.View(func(state *meta.State) {
		if p := state.Partition(key); p != nil {
			gaps = meta.Gaps(p, state.Chain(key))
		}
	})
	return gaps
}
