package queue

import (
	"context"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/broker/internal/queue/internal/dispatch"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/rpc/rpcserver"
)

// A Call is one try of a worker's call for jobs.
type Call = dispatch.Call

// A taker is a worker's call that waits for jobs.
type taker struct {
	call Call
	most int
	// served is closed once jobs and mark are set.
	served chan struct{}
	jobs   []*brokerapi.Job
	mark   int64
}

// dispatch serves the takers in the order that they came.
func (c *Coordinator) dispatch(now time.Time) {
	if !c.dispatcher.HasJobs() {
		return
	}
	c.takers = slices.DeleteFunc(c.takers, func(t *taker) bool {
		// A random number needs no memory of other coordinators' to be unlike theirs.
		if t.jobs = c.dispatcher.Lease(t.call, t.most, rand.Int64(), now); t.jobs == nil {
			return false
		}
		t.mark = c.dispatcher.Sequence()
		close(t.served)
		return true
	})
}

// Lease gives a worker up to so many jobs, and waits a while for one if there is none.
// Like rpcserver.Park, it is for the goroutine of the call.
func (c *Coordinator) Lease(
	ctx context.Context, call Call, most int, wait time.Duration,
) ([]*brokerapi.Job, *fault.Error) {
	if !c.host.Mirror.Connected() {
		return nil, errNoMetastore()
	}
	t := &taker{call: call, most: most, served: make(chan struct{})}
	c.update(func() {
		c.dispatcher.Supersede(call)
		c.takers = append(c.takers, t)
		c.dispatch(time.Now())
	})
	var err *fault.Error
	rpcserver.Park(ctx, func() { err = c.serve(ctx, t, wait) })
	if err == nil && ctx.Err() == nil {
		return t.jobs, nil
	}
	// The worker will never see these.
	c.update(func() {
		for _, job := range t.jobs {
			c.dispatcher.Settle(&brokerapi.Settlement{Ticket: job.Ticket, Action: brokerapi.Action_RELEASE}, time.Now())
		}
	})
	return nil, err
}

// serve waits until a taker has jobs that the metastore knows of, or is to have none.
func (c *Coordinator) serve(ctx context.Context, t *taker, wait time.Duration) (err *fault.Error) {
	timer := time.NewTimer(wait)
	defer timer.Stop()
	select {
	case <-t.served:
	case <-timer.C:
	case <-ctx.Done():
	case <-c.done:
		err = c.moving()
	}
	c.mu.Lock()
	c.takers = slices.DeleteFunc(c.takers, func(other *taker) bool { return other == t })
	c.mu.Unlock()
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, recordTime)
	defer cancel()
	return c.await(ctx, t.mark)
}

// Settle carries out valid settlements, and returns those that failed once the metastore has the rest.
func (c *Coordinator) Settle(ctx context.Context, settlements []*brokerapi.Settlement) ([]*brokerapi.SettleFailure, *fault.Error) {
	if !c.host.Mirror.Connected() {
		return nil, errNoMetastore()
	}
	failures := []*brokerapi.SettleFailure{}
	lost := fault.New(fault.LeaseLost, "the lease has expired, or the job has been settled otherwise")
	var mark int64
	c.update(func() {
		now := time.Now()
		for i, s := range settlements {
			if !c.dispatcher.Settle(s, now) {
				failures = append(failures, &brokerapi.SettleFailure{Settlement: int32(i), Error: lost})
			}
		}
		// A deposed coordinator would refuse its successor's leases, and confirm extensions.
		c.dispatcher.ForceCommand()
		mark = c.dispatcher.Sequence()
	})
	ctx, cancel := context.WithTimeout(ctx, recordTime)
	defer cancel()
	return failures, c.await(ctx, mark) //mutant:record-ack
}
