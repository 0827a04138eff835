package worker

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/quire-mq/quire/client/internal/conn"
	"github.com/quire-mq/quire/client/internal/errs"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/limits"
	"github.com/quire-mq/quire/internal/wake"
)

const (
	// Beyond a job for each handler, a worker prefetches as many as it gets through in prefetchTime, within prefetchBytes.
	// So slow jobs are left for other workers, and quick ones come in batches.
	prefetchTime  = 25 * time.Millisecond
	prefetchBytes = 16 << 20
	// An average over a few jobs is unreliable, so the prefetch starts at 0 and grows by at most prefetchGrowth for each
	// job handled.
	prefetchGrowth = 4
	// Each call for jobs waits for the metastore, so up to maxLeaseCalls overlap. While one is in flight, another is made
	// only if there is room for minExtraLease jobs.
	maxLeaseCalls = 4
	minExtraLease = limits.Jobs / 4
	// maxJobWait is how long a job may wait for a handler before it is released.
	maxJobWait = limits.JobStartDelay
	// returnTime is how long a handler that has timed out has to return, before its attempt is failed without it.
	returnTime = 500 * time.Millisecond
	// maxSettlements bounds one call's settlements.
	maxSettlements = 4 * limits.Jobs
	// No jobs are leased while maxFinishedBytes of finished jobs are waiting to be settled or passed to OnSettled. Each
	// such job counts as its size plus finishedOverhead.
	maxFinishedBytes = 64 << 20
	finishedOverhead = 256
	// headerOverhead is what a header takes in memory, even if it is empty.
	headerOverhead = 48
)

// A state holds a worker's jobs, from their lease until they are settled and reported.
type state struct {
	// These are notified when there is a job to run, and room for more jobs.
	jobReady, roomReady wake.Signal

	mu sync.Mutex
	// handlers leaves out those that have timed out and have yet to return.
	handlers int
	// queues is in order of priority.
	queues []*queueState
	leases []*lease
	// unsent counts the settlements of all queues.
	unsent int
	// unfinished counts the jobs that wait or run, and reserved counts those that calls under way may bring.
	unfinished, reserved           int
	unfinishedBytes, finishedBytes int
	// jobTime is a moving average of how long a job takes, and handledJobs is how many have been handled.
	jobTime     time.Duration
	handledJobs int
	// stopped is set once no more jobs are to begin, and settlementsEnded once no more settlements will come.
	stopped, settlementsEnded bool
}

// A queueState is the part of a state that each of the worker's queues has.
type queueState struct {
	// These are notified when the queue has been found empty, and when there is a settlement to send.
	emptied, settlementReady wake.Signal
	// empty is true if the latest call for jobs brought none, and no peek has seen any since.
	empty bool
	// overdue counts the calls for jobs that the worker has stopped waiting for.
	overdue int
	// waiting has the jobs that have yet to begin, oldest first.
	waiting     []*job
	settlements []settlement
}

// A lease is the jobs that one call brought.
type lease struct {
	queue *queueState
	// The lease lasts for duration unless it is extended. jobTimeout is 0 if there is none.
	duration, jobTimeout time.Duration
	// ctx is the parent of its handlers' contexts.
	ctx        context.Context
	cancel     context.CancelCauseFunc
	jobs       []job
	unfinished int
	// receivedAt is when the lease arrived. extendedAt is when the worker last asked to extend it. When the broker
	// confirms that extension, confirmedAt is set to extendedAt. Both begin as receivedAt, and the lease's duration
	// counts from confirmedAt.
	receivedAt, extendedAt, confirmedAt time.Time
}

type job struct {
	*brokerapi.Job
	// from is the job's queue, as the lease gave it.
	from  *brokerapi.Queue
	lease *lease
	size  int
	// run is nil until a handler has the job. deadline is zero unless the job has a timeout and is running.
	run      *run
	deadline time.Time
	// lost is set if the queue has refused to extend the job's lease.
	lost, timedOut, finished bool
}

// A run is the context in which one handler runs jobs of one lease, one after another. It can end without the rest of
// the lease, and saves making a context for each job.
type run struct {
	lease  *lease
	ctx    context.Context
	cancel context.CancelCauseFunc
}

// A settlement is what the queue is to be told of a job.
type settlement struct {
	*brokerapi.Settlement
	job *job
	// If handled is set, result is what the handler returned.
	handled bool
	result  error
	// err is why the settlement failed, once it has been sent.
	err error
}

func (j *job) settlement(action brokerapi.Action) settlement {
	return settlement{Settlement: &brokerapi.Settlement{Ticket: j.Ticket, Action: action}, job: j}
}

func sizeOf(m *brokerapi.Message) int {
	size := len(m.Key) + len(m.Value)
	for _, h := range m.Headers {
		size += len(h.Key) + len(h.Value) + headerOverhead
	}
	return size
}

// finishedSize returns how much of finishedBytes the jobs of some settlements account for.
func finishedSize(batch []settlement) (bytes int) {
	for _, s := range batch {
		if s.Action != brokerapi.Action_EXTEND {
			bytes += s.job.size + finishedOverhead
		}
	}
	return bytes
}

func newState(handlers, queues int) *state {
	s := &state{handlers: handlers, jobReady: wake.NewSignal(), roomReady: wake.NewSignal()}
	for range queues {
		s.queues = append(s.queues, &queueState{emptied: wake.NewSignal(), settlementReady: wake.NewSignal()})
	}
	return s
}

// reserve waits for room, and returns which queue to ask and for how many jobs, or 0 jobs once the worker has stopped.
func (s *state) reserve() (queue, jobs int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	defer s.notifyIfRoom()
	for !s.stopped {
		if n := s.room(); n > 0 {
			s.reserved += n
			return s.nextQueue(), n
		}
		s.roomReady.WaitUnlocked(context.Background(), &s.mu)
	}
	return 0, 0
}

// nextQueue returns the first queue that may have jobs, or -1. A worker's only queue is always asked, since the call
// can wait there.
func (s *state) nextQueue() int {
	return slices.IndexFunc(s.queues, func(q *queueState) bool {
		return !q.empty && q.overdue == 0 || len(s.queues) == 1
	})
}

func (s *state) addOverdue(q *queueState, calls int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	q.overdue += calls
	s.notifyIfRoom()
}

// awaitEmpty returns true once a queue has been found empty, or false once the worker has stopped.
func (s *state) awaitEmpty(q *queueState) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	for !q.empty && !s.stopped {
		q.emptied.WaitUnlocked(context.Background(), &s.mu)
	}
	return !s.stopped
}

// unreserve ends a call that reserve allowed.
func (s *state) unreserve(jobs int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.reserved -= jobs
}

// room returns how many jobs to ask for now.
func (s *state) room() int {
	perHandler := int(prefetchTime / max(s.jobTime, time.Microsecond))
	prefetch := min(s.handlers*perHandler, prefetchGrowth*s.handledJobs, (maxLeaseCalls+1)*limits.Jobs)
	next, unfinished := s.nextQueue(), s.unfinished
	if next < 0 {
		return 0
	}
	// The jobs that have been prefetched from less urgent queues must not keep out this one's.
	for _, q := range s.queues[next+1:] {
		unfinished -= len(q.waiting)
	}
	room := s.handlers + prefetch - unfinished - s.reserved
	switch {
	case unfinished >= s.handlers && (room < prefetch/3 || s.unfinishedBytes >= prefetchBytes):
		// Every handler has a job, so the worker can wait until it has room for enough jobs to be worth a call.
		return 0
	case s.reserved > 0 && (room < minExtraLease || s.queues[next].empty):
		// A call is in flight, and another would bring too few jobs. It would also keep the first from being held.
		return 0
	case s.unsent >= 2*maxSettlements, s.finishedBytes >= maxFinishedBytes:
		// Settling, or OnSettled, has fallen behind.
		return 0
	}
	return min(room, limits.Jobs)
}

// notifyIfRoom wakes a caller of reserve if that can now return.
func (s *state) notifyIfRoom() {
	if s.stopped || s.room() > 0 {
		s.roomReady.Notify()
	}
}

// addLease takes a queue's answer to a call for jobs. The contexts of the jobs' handlers derive from ctx.
func (s *state) addLease(ctx context.Context, q *queueState, answer *brokerapi.Leased, now time.Time) {
	s.mu.Lock()
	defer s.mu.Unlock()
	jobs := answer.Jobs
	if q.empty = len(jobs) == 0 && !answer.HasJobs; q.empty {
		q.emptied.Notify()
	} else if answer.HasJobs {
		s.notifyIfRoom()
	}
	if len(jobs) == 0 {
		return
	}
	settings := answer.Queue.Settings
	l := &lease{
		queue: q, jobs: make([]job, len(jobs)), unfinished: len(jobs), receivedAt: now, extendedAt: now, confirmedAt: now,
		duration:   time.Duration(settings.LeaseMs) * time.Millisecond,
		jobTimeout: time.Duration(settings.JobTimeoutMs) * time.Millisecond,
	}
	l.ctx, l.cancel = context.WithCancelCause(ctx)
	s.leases = append(s.leases, l)
	for i, leased := range jobs {
		l.jobs[i] = job{Job: leased, from: answer.Queue, lease: l, size: sizeOf(leased.Message)}
		q.waiting = append(q.waiting, &l.jobs[i])
		s.unfinishedBytes += l.jobs[i].size
	}
	s.unfinished += len(jobs)
	if s.stopped {
		s.release(q, len(q.waiting))
	}
	s.jobReady.Notify()
}

// next waits for a job to run, and returns nil once the worker has stopped. last is the run of the handler's previous
// job, or nil.
func (s *state) next(last *run) (j *job) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for j == nil && !s.stopped {
		switch q := s.firstWaiting(); {
		case q == nil:
			s.jobReady.WaitUnlocked(context.Background(), &s.mu)
		case q.waiting[0].lost || q.waiting[0].lease.ctx.Err() != nil:
			s.release(q, 1)
		default:
			j = q.pop()
			j.begin(last)
		}
	}
	if s.stopped || s.firstWaiting() != nil {
		s.jobReady.Notify() // for the next handler
	}
	return j
}

// firstWaiting returns the first queue that has a job waiting for a handler, or nil.
func (s *state) firstWaiting() *queueState {
	for _, q := range s.queues {
		if len(q.waiting) > 0 {
			return q
		}
	}
	return nil
}

func (j *job) begin(last *run) {
	if j.run = last; last == nil || last.lease != j.lease || last.ctx.Err() != nil {
		j.run = &run{lease: j.lease}
		j.run.ctx, j.run.cancel = context.WithCancelCause(j.lease.ctx)
	}
	if j.lease.jobTimeout > 0 {
		j.deadline = time.Now().Add(j.lease.jobTimeout)
	}
}

func (q *queueState) pop() *job {
	j := q.waiting[0]
	q.waiting[0] = nil
	q.waiting = q.waiting[1:]
	return j
}

// finish takes a handler's result.
func (s *state) finish(j *job, result error, took time.Duration) {
	outcome := settlementOf(j.Ticket, result, j.run.ctx.Err() != nil)
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.handledJobs == 0 {
		s.jobTime = took
	}
	s.handledJobs++
	s.jobTime += (took - s.jobTime) / 64
	switch {
	case j.finished:
		s.handlers++
		s.notifyIfRoom()
	case j.timedOut:
		s.failTimedOut(j)
	default:
		s.complete(settlement{Settlement: outcome, job: j, handled: true, result: result})
	}
}

func (j *job) timeoutError() error {
	return errs.New(errs.JobTimedOut, "it timed out after %v", j.lease.jobTimeout)
}

func (s *state) failTimedOut(j *job) {
	result := j.timeoutError()
	s.complete(settlement{Settlement: settlementOf(j.Ticket, result, false), job: j, handled: true, result: result})
}

// checkTimeouts cancels the handlers that have run for too long, and fails their attempts if they do not return.
func (s *state) checkTimeouts(now time.Time) {
	// Failing a job may remove its lease from the list.
	for _, l := range slices.Clone(s.leases) {
		for i := 0; l.jobTimeout > 0 && i < len(l.jobs); i++ {
			switch j := &l.jobs[i]; {
			case j.run == nil || j.finished || now.Before(j.deadline):
			case !j.timedOut:
				j.timedOut, j.deadline = true, now.Add(returnTime)
				j.run.cancel(j.timeoutError())
			default:
				s.handlers--
				s.failTimedOut(j)
			}
		}
	}
}

// release gives a queue's first n waiting jobs back untried.
func (s *state) release(q *queueState, n int) {
	for range n {
		s.complete(q.pop().settlement(brokerapi.Action_RELEASE))
	}
}

// complete queues the last settlement of a job.
func (s *state) complete(last settlement) {
	j, l := last.job, last.job.lease
	j.finished = true
	s.unfinished--
	s.unfinishedBytes -= j.size
	s.finishedBytes += j.size + finishedOverhead
	l.unfinished--
	if l.unfinished == 0 {
		l.cancel(nil)
		s.leases = slices.DeleteFunc(s.leases, func(other *lease) bool { return other == l })
	}
	s.send(last)
	s.notifyIfRoom()
}

func (s *state) send(next settlement) {
	q := next.job.lease.queue
	q.settlements = append(q.settlements, next)
	s.unsent++
	q.settlementReady.Notify()
}

// checkLeases releases the jobs that have waited too long, asks for extensions, and gives up the leases that will have
// run out before an extension could be confirmed.
func (s *state) checkLeases(now time.Time) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, q := range s.queues {
		for len(q.waiting) > 0 && now.Sub(q.waiting[0].lease.receivedAt) > maxJobWait {
			s.jobTime = max(s.jobTime, maxJobWait)
			s.release(q, 1)
		}
	}
	s.checkTimeouts(now)
	for _, l := range s.leases {
		if now.Sub(l.confirmedAt) > l.duration-conn.CheckInterval {
			l.cancel(errs.LeaseLost)
		}
		// Only one extension is in flight at a time. A lease whose context has ended is still extended, since its handlers
		// may still be running.
		if l.extendedAt.After(l.confirmedAt) || now.Sub(l.extendedAt) < l.duration/4 {
			continue
		}
		l.extendedAt = now
		for i := range l.jobs {
			if j := &l.jobs[i]; !j.finished && !j.lost {
				s.send(j.settlement(brokerapi.Action_EXTEND))
			}
		}
	}
}

// takeSettlements waits for a queue's settlements. After endSettlements, it returns none once all are taken.
func (s *state) takeSettlements(q *queueState) []settlement {
	s.mu.Lock()
	defer s.mu.Unlock()
	for len(q.settlements) == 0 && !s.settlementsEnded {
		q.settlementReady.WaitUnlocked(context.Background(), &s.mu)
	}
	n := min(len(q.settlements), maxSettlements)
	taken := q.settlements[:n:n]
	q.settlements = slices.Clone(q.settlements[n:])
	s.unsent -= n
	s.notifyIfRoom()
	return taken
}

// extended takes the outcome of a job's extension. One job may be lost and not the rest, as when it is discarded.
func (s *state) extended(j *job, confirmed bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if j.lost = !confirmed; confirmed {
		j.lease.confirmedAt = j.lease.extendedAt
	} else if j.run != nil && !j.finished {
		j.run.cancel(errs.LeaseLost)
	}
}

// free notes that the worker no longer holds some finished jobs.
func (s *state) free(bytes int) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.finishedBytes -= bytes
	s.notifyIfRoom()
}

// stop releases the jobs that have not begun, and any that come later.
func (s *state) stop() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.stopped = true
	s.jobReady.Notify()
	s.roomReady.Notify()
	for _, q := range s.queues {
		s.release(q, len(q.waiting))
		q.emptied.Notify()
	}
}

func (s *state) endSettlements() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.settlementsEnded = true
	for _, q := range s.queues {
		q.settlementReady.Notify()
	}
}
