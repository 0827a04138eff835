// Package worker runs a handler on a queue's jobs.
//
// Leasing, each handler, settling, extending and the user's callbacks have goroutines of their own, so that none holds
// up another. They share one state, which does no I/O.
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
	"github.com/quire-mq/quire/client/internal/xslices"
	"github.com/quire-mq/quire/internal/backoff"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/limits"
	"github.com/quire-mq/quire/internal/wake"
)

// leaseWait is how long a broker holds a call for jobs. A worker that is stopping waits for its calls to end, so that
// it can release the jobs that they bring.
const leaseWait = time.Second

// Config is client.WorkerConfig, checked and with its defaults filled in. J is the user's type of job.
type Config[J any] struct {
	Concurrency int
	Name        string
	Drain       bool
	Decode      func(topic string, job *brokerapi.Job) J
	Handle      func(context.Context, J) error
	OnSettled   func(job J, result, err error)
	OnWait      func(error)
}

type worker[J any] struct {
	cfg         Config[J]
	client      *conn.Client
	coordinator *conn.Coordinator
	waits       *conn.WaitReporter
	queue       *brokerapi.Queue
	state       *state
	callbacks   *wake.Mailbox[func()]
}

// Run works on a queue until ctx ends or the worker fails, and returns once every callback has run.
func Run[J any](ctx context.Context, c *conn.Client, queue string, cfg Config[J]) (err error) {
	dedicated, disconnect := c.LongRunning().Dedicated(leaseWait)
	w := &worker[J]{
		cfg: cfg, client: dedicated, coordinator: dedicated.NewCoordinator(), waits: dedicated.NewWaitReporter(cfg.OnWait),
		callbacks: wake.NewMailbox[func()](wake.NewSignal()),
	}
	awaitCallbacks := w.callbacks.Serve(func(callback func()) { callback() })
	defer awaitCallbacks()
	defer disconnect()
	if onWait := w.waits.OnWait; onWait != nil {
		w.waits.OnWait = func(reason error) { w.callbacks.Post(func() { onWait(reason) }) }
	}
	if w.queue, err = c.LookupQueue(w.waits.Attach(ctx), queue); err != nil {
		return err
	}
	w.state = newState(cfg.Concurrency, time.Duration(w.queue.Settings.LeaseMs)*time.Millisecond)
	return w.run(ctx)
}

func (w *worker[J]) run(parent context.Context) error {
	ctx, fail := context.WithCancelCause(parent)
	defer context.AfterFunc(w.client.Context(), func() { fail(errs.Closed) })()
	// Calls to the broker go on after ctx ends, so that finished jobs are still acked and do not run again.
	callCtx := w.waits.Attach(context.WithoutCancel(ctx))
	leasing, stopLeasing := context.WithCancel(callCtx)
	settling, stopSettling := context.WithCancel(callCtx)
	var working, finishing sync.WaitGroup
	for range maxLeaseCalls {
		working.Go(func() { fail(w.runLeases(ctx, leasing)) })
	}
	for range w.cfg.Concurrency {
		working.Go(w.runHandler)
	}
	var unsettled error
	finishing.Go(func() {
		defer stopSettling()
		unsettled = w.runSettlements(settling, fail)
	})
	finishing.Go(func() {
		for backoff.Sleep(settling, backoff.UntilTick(conn.Tick)) {
			w.state.checkLeases(time.Now())
		}
	})

	// The worker stops in two stages. First the handlers finish, and the calls for jobs get time to return, so that the
	// jobs they bring can be released.
	<-ctx.Done()
	w.state.stop()
	defer time.AfterFunc(leaseWait+conn.Stall, stopLeasing).Stop()
	working.Wait()
	stopLeasing()
	// Then the last settlements are sent. closing ends when runSettlements returns, or at the timeout.
	w.state.endSettlements()
	closing, cancel := conn.WithTimeout(settling, w.client.CloseTimeout())
	defer cancel()
	<-closing.Done()
	stopSettling()
	finishing.Wait()
	if parent.Err() == nil {
		return context.Cause(ctx)
	}
	return cmp.Or(unsettled, parent.Err())
}

// runLeases asks for jobs until ctx ends. Its calls use callCtx, which ends later, so that a call in progress can
// finish.
func (w *worker[J]) runLeases(ctx, callCtx context.Context) error {
	handling := ctx
	if w.cfg.Drain {
		handling = context.WithoutCancel(ctx)
	}
	for maxJobs := w.state.reserve(); maxJobs > 0 && ctx.Err() == nil; maxJobs = w.state.reserve() {
		// The id and the count of retries let the queue take back the jobs of a try whose reply was lost.
		id := conn.NewID()
		var retries int32
		err := w.coordinator.Call(callCtx, func(callCtx context.Context, b *brokerapi.BrokerClient, direct bool) error {
			if ctx.Err() != nil {
				return nil
			}
			leased, err := b.Lease(callCtx, &brokerapi.LeaseRequest{
				Queue: w.queue.Name, QueueID: w.queue.ID, Worker: w.cfg.Name, MaxJobs: int32(maxJobs),
				WaitMs: int32(leaseWait.Milliseconds()), Direct: direct, Call: id, Retries: retries,
			})
			retries++
			if err != nil {
				return err
			}
			if len(leased.Jobs) > 0 {
				w.state.addLease(handling, leased.Jobs, time.Now())
			}
			if leased.Coordinator != "" {
				w.coordinator.Answered(leased.Coordinator, false)
			}
			return nil
		})
		w.state.unreserve(maxJobs)
		if err != nil {
			return err
		}
	}
	return nil
}

func (w *worker[J]) runHandler() {
	for j := w.state.next(); j != nil; j = w.state.next() {
		began := time.Now()
		result := callHandler(j.lease.ctx, w.cfg.Handle, w.decode(j))
		w.state.finish(j, result, time.Since(began))
	}
}

func (w *worker[J]) decode(j *job) J { return w.cfg.Decode(w.queue.Settings.Topic, j.Job) }

// runSettlements sends settlements until there will be no more. After a failure it sends none, and it returns that
// failure if a handler's result was left unconfirmed.
func (w *worker[J]) runSettlements(ctx context.Context, fail func(error)) (unsettled error) {
	var failure error
	for batch := w.state.takeSettlements(); len(batch) > 0; batch = w.state.takeSettlements() {
		var refusals map[int]error
		if failure == nil {
			if refusals, failure = w.settle(ctx, batch); failure != nil {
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
				unsettled = failure
			}
		}
		w.report(batch)
	}
	return unsettled
}

// settle sends settlements, and returns by index the errors of those that were refused.
func (w *worker[J]) settle(ctx context.Context, batch []settlement) (map[int]error, error) {
	settlements := xslices.Map(batch, func(s settlement) *brokerapi.Settlement { return s.Settlement })
	var failures []*brokerapi.SettleFailure
	inDoubt := false
	err := w.coordinator.Call(ctx, func(ctx context.Context, b *brokerapi.BrokerClient, direct bool) (err error) {
		failures, err = b.Settle(ctx, &brokerapi.SettleRequest{
			Queue: w.queue.Name, QueueID: w.queue.ID, Settlements: settlements, Direct: direct,
		})
		inDoubt = inDoubt || errs.InDoubt(err)
		return err
	})
	if err != nil && ctx.Err() != nil {
		cause := errors.New("finished jobs could not be settled, and will be done again")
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

// report has OnSettled called for a batch of settlements, and then frees their jobs' memory. It does not wait.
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

// settlementOf says what a handler's result means. A failure after the handler was told to stop uses up no attempt.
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

// panicSite returns the line that is panicking and, if that is another, the handler's line that led to it.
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
