// Package worker runs a handler on the jobs of one or more queues.
//
// Leasing, each handler, settling, extending and the user's callbacks have goroutines of their own, so that none holds
// up another. They share one state, which does no I/O.
//
// A worker on one queue waits for jobs in its call for them. A worker on several cannot, since each queue might then
// give it a job that it has no room for. It asks the first queue that is not known to be empty, without waiting, and
// keeps a peek waiting at each queue that is.
//
// The invariants: every job that is leased is settled or released, as far as the cluster can be reached; a lease is
// extended for as long as a handler runs under it; and the jobs held, finished or not, take bounded memory.
package worker

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"runtime"
	"runtime/debug"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/quire-mq/quire/client/internal/conn"
	"github.com/quire-mq/quire/client/internal/errs"
	"github.com/quire-mq/quire/internal/backoff"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/limits"
	"github.com/quire-mq/quire/internal/wake"
	"github.com/quire-mq/quire/internal/xslices"
)

// leaseWait is how long a lease call waits for jobs. The broker may then hold the call, which it answers with no jobs
// once it has some. A worker that is stopping waits for its calls to end, so that it can release the jobs that they
// bring.
const leaseWait = time.Second

// maxAnswerTime is how long a worker waits for one queue before it turns to the next.
const maxAnswerTime = time.Second

// minPeekInterval keeps a worker from spinning on a queue whose jobs are for other workers.
const minPeekInterval = 5 * time.Millisecond

// Config is client.WorkerConfig, checked and with its defaults filled in. J is the user's type of job.
type Config[J any] struct {
	Concurrency int
	Name        string
	Drain       bool
	Decode      func(queue *brokerapi.Queue, job *brokerapi.Job) J
	Handle      func(context.Context, J) error
	OnSettled   func(job J, result, err error)
	OnWait      func(error)
}

type worker[J any] struct {
	cfg       Config[J]
	client    *conn.Client
	waits     *conn.WaitReporter
	queues    []*queue
	state     *state
	callbacks *wake.Mailbox[func()]
}

// A queue is how a worker reaches one of its queues. Each has connections of its own, since a broker holds only the
// latest call of a connection.
type queue struct {
	name        string
	id          int64
	coordinator *conn.Coordinator
	state       *queueState
}

// Run works on some queues until ctx ends or the worker fails, and returns once every callback has run.
func Run[J any](ctx context.Context, c *conn.Client, queues []string, cfg Config[J]) error {
	running, fail := context.WithCancelCause(ctx)
	defer fail(nil)
	w := &worker[J]{
		cfg: cfg, client: c.LongRunning(), state: newState(cfg.Concurrency, len(queues)),
		callbacks: wake.NewMailbox[func()](wake.NewSignal()),
	}
	awaitCallbacks := w.callbacks.Serve(func(callback func()) { callback() })
	defer awaitCallbacks()
	w.waits = w.client.NewWaitReporter(cfg.OnWait)
	if onWait := w.waits.OnWait; onWait != nil {
		w.waits.OnWait = func(reason error) { w.callbacks.Post(func() { onWait(reason) }) }
	}
	for i, name := range queues {
		found, err := c.LookupQueue(w.waits.Attach(ctx), name)
		if err != nil {
			return err
		}
		dedicated, disconnect := w.client.Dedicated(leaseWait, running.Done())
		defer disconnect()
		w.queues = append(w.queues, &queue{name, found.ID, dedicated.NewCoordinator(), w.state.queues[i]})
	}
	return w.run(ctx, running, fail)
}

// run works until ctx ends. That is a child of the user's context, parent, and fail ends it.
func (w *worker[J]) run(parent, ctx context.Context, fail context.CancelCauseFunc) error {
	defer context.AfterFunc(w.client.Context(), func() { fail(errs.Closed) })()
	// Calls to the broker go on after ctx ends, so that finished jobs are still acked and do not run again.
	callCtx := w.waits.Attach(context.WithoutCancel(ctx))
	leaseCtx, stopLeasing := context.WithCancel(callCtx)
	settleCtx, stopSettling := context.WithCancel(callCtx)
	var working, settling, finishing sync.WaitGroup
	for range maxLeaseCalls {
		working.Go(func() { w.runLeases(ctx, leaseCtx, &working, fail) })
	}
	for range w.cfg.Concurrency {
		working.Go(w.runHandler)
	}
	settleErrs := make([]error, len(w.queues))
	for i, q := range w.queues {
		if len(w.queues) > 1 {
			working.Go(func() { fail(w.runPeeks(ctx, leaseCtx, q)) })
		}
		settling.Go(func() { settleErrs[i] = w.runSettlements(settleCtx, q, fail) })
	}
	finishing.Go(func() {
		defer stopSettling()
		settling.Wait()
	})
	finishing.Go(func() {
		for backoff.Sleep(settleCtx, backoff.UntilTick(conn.CheckInterval)) {
			w.state.checkLeases(time.Now())
		}
	})

	// The worker stops in two stages. First the handlers finish, and the calls for jobs get time to return, so that the
	// jobs they bring can be released.
	<-ctx.Done()
	w.state.stop()
	defer time.AfterFunc(leaseWait+conn.StallTimeout, stopLeasing).Stop()
	working.Wait()
	stopLeasing()
	// Then the last settlements are sent. closing ends when all have been, or at the timeout.
	w.state.endSettlements()
	closing, cancel := conn.WithTimeout(settleCtx, w.client.CloseTimeout())
	defer cancel()
	<-closing.Done()
	stopSettling()
	finishing.Wait()
	if parent.Err() == nil {
		return context.Cause(ctx)
	}
	return cmp.Or(cmp.Or(settleErrs...), parent.Err())
}

// runLeases asks for jobs until ctx ends. A call that it leaves running is added to calls.
func (w *worker[J]) runLeases(ctx, callCtx context.Context, calls *sync.WaitGroup, fail func(error)) {
	for i, maxJobs := w.state.reserve(); maxJobs > 0 && ctx.Err() == nil; i, maxJobs = w.state.reserve() {
		q, request := w.queues[i], brokerapi.LeaseRequest{MaxJobs: int32(maxJobs)}
		lease := func() {
			if err := w.lease(ctx, callCtx, q, request); err != nil {
				fail(err)
			}
		}
		if len(w.queues) == 1 {
			request.WaitMs = int32(leaseWait.Milliseconds())
			lease()
		} else {
			w.callOrPassOver(q, lease, calls)
		}
		w.state.unreserve(maxJobs)
	}
}

// callOrPassOver makes a call to one of several queues. If that takes long, it returns, and the worker passes the queue
// over until the call has ended. The call is not abandoned, since only its retries can get back a lost reply's jobs.
func (w *worker[J]) callOrPassOver(q *queue, call func(), calls *sync.WaitGroup) {
	ended := make(chan struct{})
	calls.Go(func() {
		defer close(ended)
		call()
	})
	select {
	case <-ended:
	case <-time.After(maxAnswerTime):
		w.state.addOverdue(q.state, 1)
		calls.Go(func() {
			<-ended
			w.state.addOverdue(q.state, -1)
		})
	}
}

// runPeeks waits for a queue to have jobs whenever it has been found empty, until ctx ends.
func (w *worker[J]) runPeeks(ctx, callCtx context.Context, q *queue) error {
	var last time.Time
	for w.state.awaitEmpty(q.state) && backoff.Sleep(ctx, minPeekInterval-time.Since(last)) && ctx.Err() == nil {
		last = time.Now()
		request := brokerapi.LeaseRequest{Peek: true, WaitMs: int32(leaseWait.Milliseconds())}
		if err := w.lease(ctx, callCtx, q, request); err != nil {
			return err
		}
	}
	return nil
}

// lease makes one call for jobs, unless ctx ends first. The call uses callCtx, which ends later, so that a try in
// progress can finish.
func (w *worker[J]) lease(ctx, callCtx context.Context, q *queue, request brokerapi.LeaseRequest) error {
	handlerCtx := ctx
	if w.cfg.Drain {
		handlerCtx = context.WithoutCancel(ctx)
	}
	// The id and the count of tries let the queue take back the jobs of a try whose reply was lost.
	request.Queue, request.QueueID, request.Worker, request.Call = q.name, q.id, w.cfg.Name, conn.NewID()
	return q.coordinator.Call(callCtx, func(callCtx context.Context, b *brokerapi.BrokerClient, direct bool) error {
		if ctx.Err() != nil {
			return nil
		}
		try := request
		try.Direct = direct
		leased, err := b.Lease(callCtx, &try)
		request.Retries++
		if err != nil {
			return err
		}
		w.state.addLease(handlerCtx, q.state, leased, time.Now())
		if leased.Coordinator != "" {
			q.coordinator.Answered(leased.Coordinator, false)
		}
		return nil
	})
}

func (w *worker[J]) runHandler() {
	for j := w.state.next(nil); j != nil; j = w.state.next(j.run) {
		began := time.Now()
		result := callHandler(j.run.ctx, w.cfg.Handle, w.decode(j))
		w.state.finish(j, result, time.Since(began))
	}
}

func (w *worker[J]) decode(j *job) J { return w.cfg.Decode(j.from, j.Job) }

// runSettlements sends a queue's settlements until there will be no more. Once a call has failed, it fails the rest
// without sending them. It returns that call's error if a handler's result was left unconfirmed.
func (w *worker[J]) runSettlements(ctx context.Context, q *queue, fail func(error)) (settleErr error) {
	var failure error
	for batch := w.state.takeSettlements(q.state); len(batch) > 0; batch = w.state.takeSettlements(q.state) {
		var refusals map[int]error
		if failure == nil {
			if refusals, failure = w.settle(ctx, q, batch); failure != nil {
				fail(failure)
			}
		}
		for i := range batch {
			s := &batch[i]
			s.err = cmp.Or(failure, refusals[i])
			if s.Action == brokerapi.Action_EXTEND {
				w.state.extended(s.job, s.err == nil)
			}
			if s.handled {
				settleErr = failure
			}
		}
		w.report(batch)
	}
	return settleErr
}

// settle sends settlements, and returns by index the errors of those that were refused.
func (w *worker[J]) settle(ctx context.Context, q *queue, batch []settlement) (map[int]error, error) {
	settlements := xslices.Map(batch, func(s settlement) *brokerapi.Settlement { return s.Settlement })
	var failures []*brokerapi.SettleFailure
	inDoubt := false
	err := q.coordinator.Call(ctx, func(ctx context.Context, b *brokerapi.BrokerClient, direct bool) (err error) {
		request := &brokerapi.SettleRequest{Queue: q.name, QueueID: q.id, Settlements: settlements, Direct: direct}
		failures, err = b.Settle(ctx, request)
		inDoubt = inDoubt || errs.InDoubt(err)
		return err
	})
	if err != nil && ctx.Err() != nil {
		cause := errors.New("finished jobs could not be settled, and may be done again")
		return nil, errs.TimedOut(w.client.CloseTimeout(), cause)
	}
	refusals := make(map[int]error, len(failures))
	for _, f := range failures {
		reason := errs.Translate(f.Error)
		if inDoubt {
			reason = errs.WrapUnknown(reason)
		}
		refusals[int(f.Settlement)] = reason
	}
	return refusals, err
}

// report queues the calls of OnSettled for a batch of settlements. Their jobs' memory is freed after those calls.
func (w *worker[J]) report(batch []settlement) {
	bytes := finishedSize(batch)
	batch = slices.DeleteFunc(batch, func(s settlement) bool { return !s.handled || w.cfg.OnSettled == nil })
	if len(batch) == 0 {
		w.state.free(bytes)
		return
	}
	w.callbacks.Post(func() {
		for _, s := range batch {
			w.cfg.OnSettled(w.decode(s.job), s.result, s.err)
		}
		w.state.free(bytes)
	})
}

// An ActionError is a handler's error that says what is to become of its job.
type ActionError struct {
	Reason error
	Action brokerapi.Action
	Delay  time.Duration
}

func (e ActionError) Error() string { return e.Reason.Error() }
func (e ActionError) Unwrap() error { return e.Reason }

// settlementOf says what a handler's result means. If the handler's context has ended (stopped), an error other than an
// ActionError releases the job, and so uses up no attempt.
func settlementOf(ticket *brokerapi.Ticket, result error, stopped bool) *brokerapi.Settlement {
	s := &brokerapi.Settlement{Ticket: ticket, Action: brokerapi.Action_ACK}
	if result == nil {
		return s
	}
	switch e, chosen := errors.AsType[ActionError](result); {
	case chosen:
		s.Action = e.Action
		if e.Action == brokerapi.Action_RETRY {
			s.DelayMs = new(e.Delay.Milliseconds())
		}
	case stopped || errors.Is(result, errs.Untried):
		s.Action = brokerapi.Action_RELEASE
		return s
	default:
		s.Action = brokerapi.Action_RETRY
	}
	reason := result.Error()
	s.Reason = new(reason[:min(len(reason), limits.ReasonBytes)])
	return s
}

// callHandler runs a handler, and turns a panic into an error.
func callHandler[J any](ctx context.Context, handle func(context.Context, J) error, job J) (err error) {
	defer func() {
		if r := recover(); r != nil {
			err = panicError(r)
		}
	}()
	return handle(ctx, job)
}

// panicError describes a panic. A queue keeps only the start of a reason, so the first line is short and says where the
// panic was. The stack follows, for OnSettled.
func panicError(value any) error {
	const valueBytes = limits.ReasonBytes / 2
	whole := fmt.Sprint(value)
	brief, _, _ := strings.Cut(whole[:min(len(whole), valueBytes)], "\n")
	if brief == whole {
		return fmt.Errorf("panic: %s, at %s\n%s", brief, panicSite(), debug.Stack())
	}
	return fmt.Errorf("panic: %s..., at %s\n%s\n%s", strings.ToValidUTF8(brief, ""), panicSite(), whole, debug.Stack())
}

// panicSite returns the line that is panicking and, if that is in a callee, the handler's line that led to it.
func panicSite() string {
	const maxDepth = 256
	callers := make([]uintptr, maxDepth)
	// The frames left out are those of Callers, this function, panicError and callHandler's deferred call.
	frames := runtime.CallersFrames(callers[:runtime.Callers(4, callers)])
	var sites []string
	for more := true; more; {
		var frame runtime.Frame
		frame, more = frames.Next()
		if strings.Contains(frame.Function, "quire/client/internal/worker.callHandler") {
			break
		}
		if !strings.HasPrefix(frame.Function, "runtime.") && !strings.HasPrefix(frame.Function, "internal/runtime/") {
			dir, file := filepath.Split(frame.File)
			sites = append(sites, fmt.Sprintf("%s/%s:%d", filepath.Base(dir), file, frame.Line))
		}
	}
	if len(sites) > 1 {
		return sites[0] + ", under " + sites[len(sites)-1]
	}
	return strings.Join(sites, "")
}
