package client

import (
	"cmp"
	"context"
	"crypto/rand"
	mathrand "math/rand/v2"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/quire-mq/quire/internal/backoff"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/limits"
)

// leaseWait is how long a broker holds a call for jobs. A worker that is stopping sees
// its call out, so that no job is leased to nobody.
const leaseWait = time.Second

// WorkerConfig tunes a worker. The zero value does one job at a time.
type WorkerConfig struct {
	// Concurrency is how many jobs run at once; by default 1.
	Concurrency int
	// Name tells this worker from others in a queue's description, and must be its own.
	// The default is random.
	Name string
	// Drain lets running handlers finish once Work's context has ended: theirs then end
	// only with their leases, and their errors count as at any other time.
	Drain bool
	// OnSettled, if set, is told of each job that the handler has finished: what that
	// returned, and then nil once the metastore has it, or else why it may not. With
	// ErrLeaseLost the result did not count, unless the error is also ErrOutcomeUnknown:
	// then it had to be sent again, and an earlier try may have got through.
	// Calls come one at a time, and all before Work returns. Slow ones cost no lease, but
	// the worker takes no more jobs while they are far behind.
	OnSettled func(job Job, result, err error)
	// OnWait, if set, is told why the queue has been out of reach for two seconds. Each
	// reason is given at most once a minute. Without it, a worker that has no timeout
	// logs the reasons with log/slog.
	OnWait func(error)
}

// Work runs a handler on a queue's jobs until ctx ends, and then returns its error. It
// returns sooner if the queue is deleted, or if Config.Timeout is set and the cluster cannot
// be used for that long. By default it gives up only at its start, after 30 seconds.
//
// A handler that returns nil acks its job. An error or a panic fails the attempt, and the
// job is retried after the queue's backoff, or dead-lettered if that was its last; see
// also RetryAfter, Reject and ErrUntried. A job may be done more than once, since an ack
// can be lost. Once its ack is confirmed it never comes again.
//
// The lease is extended for as long as the handler runs. The handler's context ends when
// ctx does, or with the cause ErrLeaseLost when the job may go to another worker; an error
// after that uses up no attempt. Work waits for its handlers, and hands back the jobs that
// they had not begun.
func (c *Client) Work(ctx context.Context, queue string, cfg WorkerConfig, handle func(context.Context, Job) error) error {
	cfg.Concurrency, cfg.Name = cmp.Or(cfg.Concurrency, 1), cmp.Or(cfg.Name, "worker-"+strings.ToLower(rand.Text()[:12]))
	if err := limits.CheckName("worker", cfg.Name); err != nil {
		return errorf(ErrInvalid, "%v", err)
	}
	if cfg.Concurrency < 1 || cfg.Concurrency > limits.Jobs || handle == nil {
		return errorf(ErrInvalid, "a worker needs a handler, and a concurrency from 1 to %d; got %d", limits.Jobs, cfg.Concurrency)
	}
	callbacks := newMailbox[func()]()
	defer runCallbacks(callbacks)()
	own := c.endless()
	onWait := own.orLog(cfg.OnWait)
	notices := newNotices(func(reason error) {
		if onWait != nil {
			callbacks.post(func() { onWait(reason) })
		}
	})
	q, err := c.findQueue(notices.attach(ctx), c.call, queue)
	if err != nil {
		return err
	}
	// Jobs have connections of their own, so that they delay none of the client's short calls.
	own.pool, own.held, own.awaitsMetastore = c.newPool(), leaseWait, true
	defer own.pool.Close()
	w := &worker{
		client: own, cfg: cfg, queue: q, notices: notices, callbacks: callbacks,
		desk: newDesk(cfg.Concurrency, q.Lease),
	}
	return w.run(ctx, handle)
}

// runCallbacks calls what is posted, in order. It returns what waits for the last of them.
func runCallbacks(callbacks *mailbox[func()]) (finish func()) {
	var running sync.WaitGroup
	more := true
	running.Go(func() {
		for more {
			<-callbacks.wake
			for _, call := range callbacks.take() {
				call()
			}
		}
	})
	return func() {
		callbacks.post(func() { more = false })
		running.Wait()
	}
}

// A worker is one call of Work. Leasing, handlers, answering, extending and callbacks have goroutines of their own.
type worker struct {
	client    *Client
	cfg       WorkerConfig
	queue     Queue
	notices   *notices
	desk      *desk
	callbacks *mailbox[func()]

	mu sync.Mutex
	// coordinator is where calls go first, unless it is before detourUntil.
	coordinator string
	detourUntil time.Time
}

func (w *worker) run(parent context.Context, handle func(context.Context, Job) error) error {
	ctx, fail := context.WithCancelCause(parent)
	defer context.AfterFunc(w.client.tasks.ctx, func() { fail(ErrClosed) })()
	// Calls outlast ctx, so that what has been done is not done again.
	leasing, stopLeasing := context.WithCancel(context.WithoutCancel(ctx))
	settling, stopSettling := context.WithCancel(context.WithoutCancel(ctx))
	var working, answering sync.WaitGroup
	for range leaseCalls {
		working.Go(func() { fail(w.keepLeasing(ctx, leasing)) })
	}
	for range w.cfg.Concurrency {
		working.Go(func() {
			for t := w.desk.next(); t != nil; t = w.desk.next() {
				began := time.Now()
				w.desk.finish(t, attempt(t.bundle.ctx, handle, jobFrom(w.queue.Topic, t.job)), time.Since(began))
			}
		})
	}
	var unsettled error
	answered := make(chan struct{})
	answering.Go(func() {
		defer close(answered)
		unsettled = w.keepAnswering(settling, fail)
	})
	answering.Go(func() {
		for backoff.Sleep(settling, backoff.UntilTick(tick)) {
			w.desk.tend(time.Now())
		}
	})

	<-ctx.Done()
	w.desk.close()
	defer time.AfterFunc(leaseWait+stall, stopLeasing).Stop()
	working.Wait()
	stopLeasing()
	w.desk.clear()
	closing, stopClosing := withTimeout(settling, min(closeWait, w.client.timeout))
	defer stopClosing()
	select {
	case <-answered:
	case <-closing.Done():
	}
	stopSettling()
	answering.Wait()
	if err := context.Cause(ctx); parent.Err() == nil {
		return err
	}
	return cmp.Or(unsettled, parent.Err())
}

// keepLeasing takes jobs until ctx ends. Its calls end only with their own context.
func (w *worker) keepLeasing(ctx, calls context.Context) error {
	handling := ctx
	if w.cfg.Drain {
		handling = context.WithoutCancel(ctx)
	}
	for most := w.desk.awaitRoom(); most > 0 && ctx.Err() == nil; most = w.desk.awaitRoom() {
		// Counting the tries lets the queue take back the jobs of one whose reply was lost.
		id, tries := mathrand.Int64()|1, int32(0)
		err := w.call(calls, func(calls context.Context, b *brokerapi.BrokerClient, direct bool) error {
			if ctx.Err() != nil {
				return nil
			}
			leased, err := b.Lease(calls, &brokerapi.LeaseRequest{
				Queue: w.queue.Name, QueueID: w.queue.ID, Worker: w.cfg.Name, MaxJobs: int32(most),
				WaitMs: int32(leaseWait.Milliseconds()), Direct: direct, Call: id, Retries: tries,
			})
			tries++
			if err != nil {
				return err
			}
			if len(leased.Jobs) > 0 {
				w.desk.put(handling, leased.Jobs, time.Now())
			}
			w.mu.Lock()
			defer w.mu.Unlock()
			w.coordinator = cmp.Or(leased.Coordinator, w.coordinator)
			return nil
		})
		if w.desk.answered(most); err != nil {
			return err
		}
	}
	return nil
}

// keepAnswering sends answers until the desk is cleared. After a failure it sends no more,
// and returns that if it left a handler's result unconfirmed.
func (w *worker) keepAnswering(ctx context.Context, fail func(error)) (unsettled error) {
	var broken error
	for answers := w.desk.takeAnswers(); len(answers) > 0; answers = w.desk.takeAnswers() {
		var refusals map[int]error
		if broken == nil {
			if refusals, broken = w.settle(ctx, answers); broken != nil {
				fail(broken)
			}
		}
		for i := range answers {
			a := &answers[i]
			if a.err = cmp.Or(broken, refusals[i]); a.Action == brokerapi.Action_EXTEND {
				w.desk.extended(a.task, a.err == nil)
			}
			if a.ran {
				unsettled = broken
			}
		}
		w.tell(answers)
	}
	return unsettled
}

// tell has OnSettled called for some answers and then lets go of their jobs. It does not wait.
func (w *worker) tell(answers []answer) {
	spent := spentOn(answers)
	answers = slices.DeleteFunc(answers, func(a answer) bool { return !a.ran || w.cfg.OnSettled == nil })
	if len(answers) == 0 {
		w.desk.letGo(spent)
		return
	}
	w.callbacks.post(func() {
		for _, a := range answers {
			w.cfg.OnSettled(jobFrom(w.queue.Topic, a.task.job), a.result, a.err)
		}
		w.desk.letGo(spent)
	})
}

// settle sends answers, and returns by index the errors of those that were refused.
func (w *worker) settle(ctx context.Context, answers []answer) (map[int]error, error) {
	settlements := convert(answers, func(a answer) *brokerapi.Settlement { return a.Settlement })
	var failures []*brokerapi.SettleFailure
	doubtful := false
	err := w.call(ctx, func(ctx context.Context, b *brokerapi.BrokerClient, direct bool) (err error) {
		failures, err = b.Settle(ctx, &brokerapi.SettleRequest{Queue: w.queue.Name, QueueID: w.queue.ID, Settlements: settlements, Direct: direct})
		doubtful = doubtful || err != nil && mayHaveWorked(err)
		return err
	})
	if err != nil && ctx.Err() != nil {
		return nil, timedOut(min(closeWait, w.client.timeout), &failure{text: "finished jobs could not be settled, and will be done again"})
	}
	refusals := make(map[int]error, len(failures))
	for _, f := range failures {
		reason := public(f.Error)
		if doubtful {
			reason = unknown(reason)
		}
		refusals[int(f.Settlement)] = reason
	}
	return refusals, err
}

// call goes straight to the coordinator while that works. An advertised address may lead
// anywhere, so only a refusal by way of another broker is believed. Unlike the client's
// other calls, it waits out the metastore for the whole timeout.
func (w *worker) call(ctx context.Context, f func(ctx context.Context, b *brokerapi.BrokerClient, direct bool) error) error {
	began := time.Now()
	w.mu.Lock()
	addr, detouring := w.coordinator, began.Before(w.detourUntil)
	w.mu.Unlock()
	if addr != "" && !detouring && w.client.brokers.reach(addr, began) == reachable {
		bounded, cancel := context.WithTimeout(ctx, silence)
		defer cancel()
		if f(bounded, brokerapi.NewBrokerClient(impatient{w.client, addr}), true) == nil {
			return nil
		}
		w.mu.Lock()
		w.detourUntil = time.Now().Add(detour)
		w.mu.Unlock()
	}
	return w.client.call(w.notices.attach(ctx), func(ctx context.Context, b *brokerapi.BrokerClient) error {
		return f(ctx, b, false)
	})
}
