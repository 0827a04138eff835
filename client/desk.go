package client

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/limits"
)

const (
	// Beyond a job for each handler, a worker takes as many as it gets through in aheadTime,
	// within aheadBytes. So slow jobs are left for other workers, and quick ones come in batches.
	aheadTime  = 25 * time.Millisecond
	aheadBytes = 16 << 20
	// The pace of a few jobs says little, so each that is done allows only aheadGrowth more.
	aheadGrowth = 4
	// Each call for jobs waits for the metastore, so up to leaseCalls overlap. One is made
	// beside another only for at least extraCall jobs.
	leaseCalls = 4
	extraCall  = limits.Jobs / 4
	// staleTime is how long a job may wait for a handler before it is handed back.
	staleTime = time.Second
	// answersAtOnce bounds one call's settlements.
	answersAtOnce = 4 * limits.Jobs
	// No jobs are taken while spentBytes of finished ones wait to be settled, or for OnSettled.
	// Each counts as spentOverhead more than its size.
	spentBytes    = 64 << 20
	spentOverhead = 256
	// heldHeader is what a header takes in memory, even if it is empty.
	heldHeader = 48
)

// A bundle is the jobs of one lease.
type bundle struct {
	ctx   context.Context
	lose  context.CancelCauseFunc
	tasks []task
	// unfinished counts those that have no answer yet.
	unfinished int
	// came is when it did. It was last known to hold at confirmed, and asked for again at extended.
	came, confirmed, extended time.Time
}

type task struct {
	bundle   *bundle
	job      *brokerapi.Job
	size     int
	finished bool
}

func sizeOf(m *brokerapi.Message) int {
	size := len(m.Key) + len(m.Value)
	for _, h := range m.Headers {
		size += len(h.Key) + len(h.Value) + heldHeader
	}
	return size
}

// spentOn returns how much of a desk's spent is for some answers.
func spentOn(answers []answer) (bytes int) {
	for _, a := range answers {
		if a.Action != brokerapi.Action_EXTEND {
			bytes += a.task.size + spentOverhead
		}
	}
	return bytes
}

// An answer is a settlement on its way. result is the handler's, if that ran.
type answer struct {
	*brokerapi.Settlement
	task   *task
	ran    bool
	result error
	// err is why the settlement failed, once it has been sent.
	err error
}

// A desk holds a worker's jobs, from their lease until their answers are taken.
type desk struct {
	handlers int
	lease    time.Duration

	mu sync.Mutex
	// The conditions are that there is a task to run, room for more, and an answer to send.
	work, room, mail sync.Cond
	bundles          []*bundle
	waiting          []*task
	answers          []answer
	// held and bytes count the tasks that have not finished.
	held, bytes int
	// spent is the size of those that have, until the worker lets go of them.
	spent int
	// asked counts the jobs that calls under way may bring.
	asked int
	// pace is how long a job has lately taken, and done is how many have been.
	pace time.Duration
	done int
	// closed says that no more jobs are to begin, and cleared that no more answers will come.
	closed, cleared bool
}

func newDesk(handlers int, lease time.Duration) *desk {
	d := &desk{handlers: handlers, lease: lease}
	d.work.L, d.room.L, d.mail.L = &d.mu, &d.mu, &d.mu
	return d
}

// wanted returns how many jobs to ask for now.
func (d *desk) wanted() int {
	ahead := min(d.handlers*int(aheadTime/max(d.pace, time.Microsecond)), aheadGrowth*d.done, (leaseCalls+1)*limits.Jobs)
	room := d.handlers + ahead - d.held - d.asked
	switch {
	case d.held >= d.handlers && (room < ahead/3 || d.bytes >= aheadBytes),
		d.asked > 0 && room < extraCall,
		len(d.answers) >= 2*answersAtOnce,
		d.spent >= spentBytes:
		return 0
	}
	return min(room, limits.Jobs)
}

// awaitRoom returns how many jobs to ask for, or 0 once the desk is closed.
func (d *desk) awaitRoom() int {
	d.mu.Lock()
	defer d.mu.Unlock()
	for ; !d.closed; d.room.Wait() {
		if n := d.wanted(); n > 0 {
			if d.asked += n; d.wanted() > 0 {
				d.room.Signal()
			}
			return n
		}
	}
	return 0
}

// answered ends a call that awaitRoom allowed.
func (d *desk) answered(asked int) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.asked -= asked
}

// put takes in the jobs of a lease. Their handlers' contexts derive from ctx.
func (d *desk) put(ctx context.Context, jobs []*brokerapi.Job, now time.Time) {
	b := &bundle{tasks: make([]task, len(jobs)), unfinished: len(jobs), came: now, confirmed: now, extended: now}
	b.ctx, b.lose = context.WithCancelCause(ctx)
	d.mu.Lock()
	defer d.mu.Unlock()
	d.bundles = append(d.bundles, b)
	for i, job := range jobs {
		b.tasks[i] = task{bundle: b, job: job, size: sizeOf(job.Message)}
		d.waiting, d.held, d.bytes = append(d.waiting, &b.tasks[i]), d.held+1, d.bytes+b.tasks[i].size
	}
	if d.work.Broadcast(); d.closed {
		d.handBack(len(d.waiting))
	}
}

// next returns a task to run, or nil once the desk is closed.
func (d *desk) next() *task {
	d.mu.Lock()
	defer d.mu.Unlock()
	for !d.closed {
		switch {
		case len(d.waiting) == 0:
			d.work.Wait()
		case d.waiting[0].bundle.ctx.Err() != nil:
			d.handBack(1)
		default:
			return d.pop()
		}
	}
	return nil
}

func (d *desk) pop() *task {
	t := d.waiting[0]
	d.waiting[0], d.waiting = nil, d.waiting[1:]
	return t
}

// finish takes in a handler's result.
func (d *desk) finish(t *task, result error, took time.Duration) {
	a := answer{Settlement: settlementOf(t.job.Ticket, result, t.bundle.ctx.Err() != nil), task: t, ran: true, result: result}
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.done++; d.done == 1 {
		d.pace = took
	}
	d.pace += (took - d.pace) / 64
	d.conclude(a)
}

// handBack answers the first so many of the waiting tasks as untried.
func (d *desk) handBack(n int) {
	for range n {
		t := d.pop()
		d.conclude(answer{Settlement: &brokerapi.Settlement{Ticket: t.job.Ticket, Action: brokerapi.Action_RELEASE}, task: t})
	}
}

func (d *desk) conclude(a answer) {
	t, b := a.task, a.task.bundle
	t.finished, d.held, d.bytes = true, d.held-1, d.bytes-t.size
	d.spent += t.size + spentOverhead
	if b.unfinished--; b.unfinished == 0 {
		b.lose(nil)
		d.bundles = slices.DeleteFunc(d.bundles, func(other *bundle) bool { return other == b })
	}
	d.answers = append(d.answers, a)
	if d.mail.Signal(); d.wanted() > 0 {
		d.room.Signal()
	}
}

// tend hands back what has waited too long, asks for extensions, and gives up the
// leases that will have run out before one could be confirmed.
func (d *desk) tend(now time.Time) {
	d.mu.Lock()
	defer d.mu.Unlock()
	for len(d.waiting) > 0 && now.Sub(d.waiting[0].bundle.came) > staleTime {
		d.pace = max(d.pace, staleTime)
		d.handBack(1)
	}
	for _, b := range d.bundles {
		if now.Sub(b.confirmed) > d.lease-tick {
			b.lose(ErrLeaseLost)
		}
		// One extension is out at a time. A handler that runs on though it was told to stop keeps its job if it can.
		if b.extended.After(b.confirmed) || now.Sub(b.extended) < d.lease/4 {
			continue
		}
		b.extended = now
		for i := range b.tasks {
			if t := &b.tasks[i]; !t.finished {
				d.answers = append(d.answers, answer{Settlement: &brokerapi.Settlement{Ticket: t.job.Ticket, Action: brokerapi.Action_EXTEND}, task: t})
			}
		}
		d.mail.Signal()
	}
}

// takeAnswers waits for some, and returns none once the desk is cleared of them.
func (d *desk) takeAnswers() []answer {
	d.mu.Lock()
	defer d.mu.Unlock()
	for len(d.answers) == 0 && !d.cleared {
		d.mail.Wait()
	}
	n := min(len(d.answers), answersAtOnce)
	taken := d.answers[:n:n]
	d.answers = slices.Clone(d.answers[n:])
	d.room.Signal()
	return taken
}

// extended takes in the outcome of an extension.
func (d *desk) extended(t *task, held bool) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if b := t.bundle; held {
		b.confirmed = b.extended
	} else if !t.finished {
		b.lose(ErrLeaseLost)
	}
}

// letGo takes in that the worker no longer holds some finished jobs.
func (d *desk) letGo(bytes int) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.spent -= bytes; d.wanted() > 0 {
		d.room.Signal()
	}
}

// close hands back the jobs that have not begun, and any that come.
func (d *desk) close() {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.closed = true
	d.handBack(len(d.waiting))
	d.work.Broadcast()
	d.room.Broadcast()
}

func (d *desk) clear() {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.cleared = true
	d.mail.Signal()
}
