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
	maxJobWait = time.Second
	// maxSettlements bounds one call's settlements.
	maxSettlements = 4 * limits.Jobs
	// No jobs are taken while maxFinishedBytes of finished ones wait to be settled, or for OnSettled. Each counts as
	// finishedOverhead more than its size.
	maxFinishedBytes = 64 << 20
	finishedOverhead = 256
	// headerOverhead is what a header takes in memory, even if it is empty.
	headerOverhead = 48
)

// A state holds a worker's jobs, from their lease until they are settled and reported.
type state struct {
	handlers     int
	leaseTimeout time.Duration
	// These are notified when there is a job to run, room for more jobs, and a settlement to send.
	jobReady, roomReady, settlementReady wake.Signal

	mu          sync.Mutex
	leases      []*lease
	waiting     []*job
	settlements []settlement
	// unfinished counts the jobs that wait or run, and reserved counts those that calls under way may bring.
	unfinished, reserved           int
	unfinishedBytes, finishedBytes int
	// jobTime is a moving average of how long a job takes, and handledJobs is how many have been handled.
	jobTime     time.Duration
	handledJobs int
	// stopped is set once no more jobs are to begin, and settlementsEnded once no more settlements will come.
	stopped, settlementsEnded bool
}

// A lease is the jobs that one call brought. Its context is their handlers'.
type lease struct {
	ctx        context.Context
	cancel     context.CancelCauseFunc
	jobs       []job
	unfinished int
	// receivedAt is when the lease arrived. extendedAt is when the worker last asked to extend it. When the broker
	// confirms that extension, confirmedAt is set to extendedAt. Both begin as receivedAt, and the lease's timeout
	// counts from confirmedAt.
	receivedAt, extendedAt, confirmedAt time.Time
}

type job struct {
	*brokerapi.Job
	lease    *lease
	size     int
	finished bool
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

func newState(handlers int, leaseTimeout time.Duration) *state {
	return &state{
		handlers: handlers, leaseTimeout: leaseTimeout,
		jobReady: wake.NewSignal(), roomReady: wake.NewSignal(), settlementReady: wake.NewSignal(),
	}
}

// reserve waits for room, and returns how many jobs to ask for, or 0 once the worker has stopped.
func (s *state) reserve() int {
	s.mu.Lock()
	defer s.mu.Unlock()
	defer s.notifyIfRoom()
	for !s.stopped {
		if n := s.room(); n > 0 {
			s.reserved += n
			return n
		}
		s.roomReady.WaitUnlocked(context.Background(), &s.mu)
	}
	return 0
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
	room := s.handlers + prefetch - s.unfinished - s.reserved
	switch {
	case s.unfinished >= s.handlers && (room < prefetch/3 || s.unfinishedBytes >= prefetchBytes):
		// Every handler has a job, so the worker can wait until it has room for enough jobs to be worth a call.
		return 0
	case s.reserved > 0 && room < minExtraLease:
		// A call is in flight, and another would bring too few jobs.
		return 0
	case len(s.settlements) >= 2*maxSettlements, s.finishedBytes >= maxFinishedBytes:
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

// addLease takes the jobs of a lease. Their handlers' contexts derive from ctx.
func (s *state) addLease(ctx context.Context, jobs []*brokerapi.Job, now time.Time) {
	l := &lease{jobs: make([]job, len(jobs)), unfinished: len(jobs), receivedAt: now, extendedAt: now, confirmedAt: now}
	l.ctx, l.cancel = context.WithCancelCause(ctx)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.leases = append(s.leases, l)
	for i, leased := range jobs {
		l.jobs[i] = job{Job: leased, lease: l, size: sizeOf(leased.Message)}
		s.waiting = append(s.waiting, &l.jobs[i])
		s.unfinishedBytes += l.jobs[i].size
	}
	s.unfinished += len(jobs)
	if s.stopped {
		s.release(len(s.waiting))
	}
	s.jobReady.Notify()
}

// next waits for a job to run, and returns nil once the worker has stopped.
func (s *state) next() (j *job) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for j == nil && !s.stopped {
		switch {
		case len(s.waiting) == 0:
			s.jobReady.WaitUnlocked(context.Background(), &s.mu)
		case s.waiting[0].lease.ctx.Err() != nil:
			s.release(1)
		default:
			j = s.pop()
		}
	}
	if s.stopped || len(s.waiting) > 0 {
		s.jobReady.Notify() // for the next handler
	}
	return j
}

func (s *state) pop() *job {
	j := s.waiting[0]
	s.waiting[0] = nil
	s.waiting = s.waiting[1:]
	return j
}

// finish takes a handler's result.
func (s *state) finish(j *job, result error, took time.Duration) {
	outcome := settlementOf(j.Ticket, result, j.lease.ctx.Err() != nil)
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.handledJobs == 0 {
		s.jobTime = took
	}
	s.handledJobs++
	s.jobTime += (took - s.jobTime) / 64
	s.complete(settlement{Settlement: outcome, job: j, handled: true, result: result})
}

// release gives the first n waiting jobs back untried.
func (s *state) release(n int) {
	for range n {
		s.complete(s.pop().settlement(brokerapi.Action_RELEASE))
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
	s.settlements = append(s.settlements, last)
	s.settlementReady.Notify()
	s.notifyIfRoom()
}

// checkLeases releases the jobs that have waited too long, asks for extensions, and gives up the leases that will have
// run out before an extension could be confirmed.
func (s *state) checkLeases(now time.Time) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for len(s.waiting) > 0 && now.Sub(s.waiting[0].lease.receivedAt) > maxJobWait {
		s.jobTime = max(s.jobTime, maxJobWait)
		s.release(1)
	}
	for _, l := range s.leases {
		if now.Sub(l.confirmedAt) > s.leaseTimeout-conn.Tick {
			l.cancel(errs.LeaseLost)
		}
		// Only one extension is in flight at a time. A lease whose context has ended is still extended, since its handlers
		// may still be running.
		if l.extendedAt.After(l.confirmedAt) || now.Sub(l.extendedAt) < s.leaseTimeout/4 {
			continue
		}
		l.extendedAt = now
		for i := range l.jobs {
			if j := &l.jobs[i]; !j.finished {
				s.settlements = append(s.settlements, j.settlement(brokerapi.Action_EXTEND))
			}
		}
		s.settlementReady.Notify()
	}
}

// takeSettlements waits for some settlements, and returns none once they have ended.
func (s *state) takeSettlements() []settlement {
	s.mu.Lock()
	defer s.mu.Unlock()
	for len(s.settlements) == 0 && !s.settlementsEnded {
		s.settlementReady.WaitUnlocked(context.Background(), &s.mu)
	}
	n := min(len(s.settlements), maxSettlements)
	taken := s.settlements[:n:n]
	s.settlements = slices.Clone(s.settlements[n:])
	s.notifyIfRoom()
	return taken
}

// extended takes the outcome of a job's extension.
func (s *state) extended(j *job, confirmed bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if confirmed {
		j.lease.confirmedAt = j.lease.extendedAt
	} else if !j.finished {
		j.lease.cancel(errs.LeaseLost)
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
	s.release(len(s.waiting))
	s.jobReady.Notify()
	s.roomReady.Notify()
}

func (s *state) endSettlements() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.settlementsEnded = true
	s.settlementReady.Notify()
}
