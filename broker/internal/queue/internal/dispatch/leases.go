package dispatch

import (
	"slices"
	"time"

	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/limits"
)

// graceTime is the most that a stall adds to a lease. If it added a whole one, a stall
// every hour would keep a dead worker's lease of an hour for ever.
const graceTime = 30 * time.Second

// A lease is the messages that one call gave to a worker.
type lease struct {
	number int64
	call   Call
	began  time.Time
	// worker is nil for a lease of an earlier board's.
	worker   *worker
	messages []*message
	out      int
	// shared says that its worker has had more than one job during it.
	shared bool
}

// A worker is remembered for as long as it has jobs.
type worker struct {
	name string
	jobs int
	// first is the lease that it took when it had no other job.
	first *lease
	// alone says that it gets no other job until it has settled the one it has.
	alone bool
}

type leases struct {
	all     []*lease
	workers map[string]*worker
	// emptying is a worker that gets no more jobs, so that it comes to have none.
	emptying *worker
	// retried has the latest try of each call that has lately been retried.
	retried map[int64]int32
}

func newLeases() leases {
	return leases{workers: make(map[string]*worker), retried: make(map[int64]int32)}
}

func (ls *leases) begin(number int64, call Call, w *worker, now time.Time) *lease {
	l := &lease{number: number, call: call, began: now, worker: w, shared: w == nil}
	ls.all = append(ls.all, l)
	return l
}

// end takes a message out of its lease.
func (ls *leases) end(m *message) {
	l := m.lease
	if m.lease, l.out = nil, l.out-1; l.out == 0 {
		l.messages = nil
	}
	if w := l.worker; w != nil {
		if w.jobs--; w.jobs == 0 {
			delete(ls.workers, w.name)
		}
	}
}

func (b *Dispatcher) lend(m *message, l *lease, now time.Time) {
	b.move(m, leased)
	m.lease, m.due, m.urgent = l, now.Add(b.leaseTime()), false
	l.messages, l.out = append(l.messages, m), l.out+1
}

func (b *Dispatcher) leaseTime() time.Duration {
	return time.Duration(b.queue.LeaseMs) * time.Millisecond
}

// HasJobs reports whether Lease might give any.
func (b *Dispatcher) HasJobs() bool { return len(b.retries)+len(b.ready)+len(b.suspects) > 0 }

// Lease gives a worker up to so many jobs, under a number that is never used again.
func (b *Dispatcher) Lease(call Call, most int, number int64, now time.Time) (jobs []*brokerapi.Job) {
	ls := &b.leases
	b.progress.lastWorker, b.progress.heard = call.Worker, now
	w, alone := ls.workers[call.Worker], false
	switch {
	case w != nil && w.alone, call.Retries < ls.retried[call.ID]:
		return nil
	case len(b.suspects) > 0 && w == nil:
		most, alone = 1, true
	case len(b.suspects) > 0 && (ls.emptying == nil || ls.emptying.jobs == 0 || ls.emptying == w):
		ls.emptying = w
		return nil
	}
	if len(*b.nextList(alone)) == 0 {
		return nil
	}
	if w == nil {
		w = &worker{name: call.Worker, alone: alone}
		ls.workers[w.name] = w
	}
	l := ls.begin(number, call, w, now)
	for size := 0; len(*b.nextList(alone)) > 0 && len(jobs) < most && size < limits.FetchBytes; {
		m := pop(b.nextList(alone))
		b.retried = m.urgent
		b.lend(m, l, now)
		b.changes.note(m)
		jobs, size = append(jobs, m.job()), size+m.body.size()
	}
	if w.jobs += len(jobs); w.first == nil {
		w.first = l
	}
	if w.jobs > 1 {
		w.first.shared, l.shared = true, true
	}
	return jobs
}

// nextList returns where the next job comes from. Retries take turns with the others, so
// that they neither wait behind a backlog nor, if they keep failing, keep it waiting.
func (b *Dispatcher) nextList(alone bool) *[]*message {
	switch {
	case alone:
		return &b.suspects
	case len(b.retries) > 0 && (!b.retried || len(b.ready) == 0):
		return &b.retries
	}
	return &b.ready
}

func (m *message) job() *brokerapi.Job {
	// One allocation does for the parts, since there is one of these for every message.
	j := &struct {
		brokerapi.Job
		ticket  brokerapi.Ticket
		message brokerapi.Message
	}{}
	j.ticket = brokerapi.Ticket{Lease: m.lease.number, Source: m.source.partition, Position: m.offset}
	j.message = brokerapi.Message{Key: m.body.Key, Value: m.body.Value, Timestamp: &m.body.Timestamp}
	for _, h := range m.body.Headers {
		j.message.Headers = append(j.message.Headers, &brokerapi.Header{Key: h.Key, Value: h.Value})
	}
	j.Job = brokerapi.Job{
		Ticket: &j.ticket, Message: &j.message, Attempt: m.failures + 1,
		Partition: m.origin.partition, Offset: m.origin.offset, AppendTime: m.body.appendTime,
	}
	return &j.Job
}

// ExpireLeases fails the attempts whose leases have run out, but none until workers have had
// a chance to extend them since a given time.
func (b *Dispatcher) ExpireLeases(since, now time.Time) {
	for _, l := range b.leases.all {
		for _, m := range l.messages {
			if m.lease == l && now.After(m.due) && now.Sub(since) > min(b.leaseTime(), graceTime) {
				b.lapse(m, now)
			}
		}
	}
	b.leases.all = slices.DeleteFunc(b.leases.all, func(l *lease) bool { return l.out == 0 })
}

// HasLeases reports whether any message is out.
func (b *Dispatcher) HasLeases() bool { return b.counts[leased] > 0 }

// lapse ends an attempt that its worker never answered for. A message that kills its
// worker takes that one's other jobs with it, so none is given up on such evidence:
// its last attempt is made again, alone.
func (b *Dispatcher) lapse(m *message, now time.Time) {
	const reason = "its lease expired"
	if m.failures+1 >= b.queue.MaxAttempts && m.lease.shared && !m.alone {
		m.alone, m.reason = true, reason
		b.progress.setback = setback{message: m, worker: m.lease.call.Worker}
		b.release(m)
		return
	}
	b.fail(m, reason, b.backoff(m), now)
}
