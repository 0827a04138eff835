package dispatch

// This file follows a job from Lease to the end of its attempt, by Settle, ExpireLeases or Supersede.

import (
	"slices"
	"sort"
	"strings"
	"time"

	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/limits"
	"github.com/quire-mq/quire/internal/meta"
)

const (
	// After a stall of the coordinator, no lease expires for one lease time or for maxGrace, whichever is less. Without
	// this cap, a stall every hour would keep a dead worker's one-hour lease from ever expiring.
	maxGrace = 30 * time.Second
	// maxRetriedCalls bounds the retried calls that a dispatcher remembers.
	maxRetriedCalls = 4096
)

// A LeaseCall identifies one try of a worker's call for jobs. A try is a sending of that call, whereas an attempt is a
// run of a job.
type LeaseCall struct {
	Worker string
	// ID is the same for every try of a call, or 0 if the worker gave none. Retries counts the earlier tries.
	ID      int64
	Retries int32
}

// A lease is the messages that one call gave to a worker.
type lease struct {
	number int64
	call   LeaseCall
	began  time.Time
	// worker is nil for an inherited lease.
	worker *worker
	// messages includes those that have left the lease. outstanding counts the rest.
	messages    []*message
	outstanding int
	// shared is true if the worker has had, or may have had, more than one job during the lease.
	shared bool
}

// A worker is remembered for as long as it has jobs.
type worker struct {
	name string
	jobs int
	// first is the lease that the worker took when it had no other job. It is kept so that it can be marked as shared
	// when a second job arrives.
	first *lease
	// alone is true if it gets no other job until it has settled the one that it has.
	alone bool
}

type leases struct {
	all     []*lease
	workers map[string]*worker
	// draining is a worker that is given no more jobs, so that it becomes free for one that must run alone.
	draining *worker
	// latestTry has the Retries of each call that has lately been retried, by its ID.
	latestTry map[int64]int32
}

func newLeases() leases {
	return leases{workers: make(map[string]*worker), latestTry: make(map[int64]int32)}
}

// HasJobs reports whether Lease might give any.
func (d *Dispatcher) HasJobs() bool { return len(d.readyRetries)+len(d.ready)+len(d.readyAlone) > 0 }

// HasLeases reports whether any message is leased.
func (d *Dispatcher) HasLeases() bool { return d.counts[leased] > 0 }

// Lease gives a worker up to maxJobs jobs, under a lease number that is never used again.
//
// A message that must run alone (see expire) goes only to a worker that has no jobs. While such a message waits, one
// busy worker is given nothing, so that it becomes free to take it.
func (d *Dispatcher) Lease(call LeaseCall, maxJobs int, number int64, now time.Time) (jobs []*brokerapi.Job) {
	d.activity.sawWorker(call.Worker, now)
	ls := &d.leases
	w := ls.workers[call.Worker] // w is nil if the worker has no jobs.
	superseded := call.Retries < ls.latestTry[call.ID]
	alone := false
	switch {
	case superseded, w != nil && w.alone:
		return nil
	case len(d.readyAlone) > 0 && w == nil:
		maxJobs, alone = 1, true
	case len(d.readyAlone) > 0 && (ls.draining == nil || ls.draining.jobs == 0 || ls.draining == w):
		ls.draining = w
		return nil
	}
	if len(*d.nextList(alone)) == 0 {
		return nil
	}
	if w == nil {
		w = &worker{name: call.Worker, alone: alone}
		ls.workers[w.name] = w
	}
	l := ls.begin(number, call, w, now)
	for size := 0; len(*d.nextList(alone)) > 0 && len(jobs) < maxJobs && size < limits.FetchBytes; {
		m := pop(d.nextList(alone))
		d.lastWasRetry = m.retryDue
		d.addToLease(m, l, now)
		d.changes.addMessage(m)
		jobs = append(jobs, m.job())
		size += m.body.size()
	}
	w.jobs += len(jobs)
	if w.first == nil {
		w.first = l
	}
	if w.jobs > 1 {
		w.first.shared, l.shared = true, true
	}
	return jobs
}

// nextList returns the list that the next job comes from. Retries alternate with other jobs, so that they neither wait
// behind a backlog nor, if they keep failing, keep the backlog waiting.
func (d *Dispatcher) nextList(alone bool) *[]*message {
	switch {
	case alone:
		return &d.readyAlone
	case len(d.readyRetries) > 0 && (!d.lastWasRetry || len(d.ready) == 0):
		return &d.readyRetries
	}
	return &d.ready
}

func (ls *leases) begin(number int64, call LeaseCall, w *worker, now time.Time) *lease {
	l := &lease{number: number, call: call, began: now, worker: w, shared: w == nil}
	ls.all = append(ls.all, l)
	return l
}

func (d *Dispatcher) addToLease(m *message, l *lease, now time.Time) {
	d.setState(m, leased)
	m.lease, m.due = l, now.Add(d.leaseTime())
	m.retryDue = false
	l.messages = append(l.messages, m)
	l.outstanding++
}

func (d *Dispatcher) leaseTime() time.Duration {
	return time.Duration(d.queue.LeaseMs) * time.Millisecond
}

func (m *message) job() *brokerapi.Job {
	// The three parts share one allocation, since every message needs them.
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

// Settle applies a worker's settlement of a job, which the caller has validated. It reports false if the job's lease
// has ended, unless this is a repeat of the settlement that ended it.
func (d *Dispatcher) Settle(settlement *brokerapi.Settlement, now time.Time) bool {
	t := settlement.Ticket
	s := d.source(t.Source)
	if s == nil {
		return false
	}
	applied := appliedSettlement{t.Lease, settlement.Action}
	m := s.open.at(t.Position)
	if m == nil || m.state != leased || m.lease.number != t.Lease { //mutant:lease-number
		return d.receipts.has(applied.receipt(t.Source, t.Position))
	}
	d.activity.sawWorker(m.lease.call.Worker, now)
	switch settlement.Action {
	case brokerapi.Action_ACK:
		d.activity.acked(now.Sub(m.lease.began))
		d.finish(m)
	case brokerapi.Action_RETRY:
		delay := d.backoff(m)
		if settlement.DelayMs != nil {
			delay = time.Duration(*settlement.DelayMs) * time.Millisecond
		}
		d.failAttempt(m, settlement.GetReason(), delay, now)
	case brokerapi.Action_REJECT:
		d.countFailure(m, settlement.GetReason())
		d.setState(m, deadLettering)
	case brokerapi.Action_RELEASE:
		d.activity.lastUnfinished = attempt{message: m, worker: m.lease.call.Worker, released: true}
		d.release(m)
	case brokerapi.Action_EXTEND:
		m.due = now.Add(d.leaseTime())
		return true
	}
	m.settlements = append(m.settlements, applied)
	d.receipts.add(applied.receipt(t.Source, t.Position))
	return true
}

// ExpireLeases fails the attempts whose leases have run out. It fails none until workers have had a chance to extend
// them since the coordinator last stalled.
func (d *Dispatcher) ExpireLeases(stalledAt, now time.Time) {
	for _, l := range d.leases.all {
		for _, m := range l.messages {
			if m.lease == l && now.After(m.due) && now.Sub(stalledAt) > min(d.leaseTime(), maxGrace) {
				d.expire(m, now)
			}
		}
	}
	d.leases.all = slices.DeleteFunc(d.leases.all, func(l *lease) bool { return l.outstanding == 0 })
}

// expire ends an attempt that got no answer. A message that kills its worker makes that worker's other jobs expire too.
// So if a last attempt shared its worker, the message is not dead-lettered: the attempt is made again, alone.
func (d *Dispatcher) expire(m *message, now time.Time) {
	const reason = "its lease expired"
	if m.failures+1 >= d.queue.MaxAttempts && m.lease.shared && !m.alone {
		m.alone = true
		m.reason = reason
		d.activity.lastUnfinished = attempt{message: m, worker: m.lease.call.Worker}
		d.release(m)
		return
	}
	d.failAttempt(m, reason, d.backoff(m), now)
}

// Supersede records that a worker has given up on the earlier tries of a call. It never saw their jobs, so those are
// released, and an earlier try that is still on its way gets none.
func (d *Dispatcher) Supersede(call LeaseCall) {
	ls := &d.leases
	if call.ID == 0 || call.Retries <= ls.latestTry[call.ID] {
		return
	}
	if len(ls.latestTry) == maxRetriedCalls {
		clear(ls.latestTry)
	}
	ls.latestTry[call.ID] = call.Retries
	for _, l := range ls.all {
		if l.call.ID != call.ID || l.call.Worker != call.Worker || l.call.Retries >= call.Retries {
			continue
		}
		for _, m := range l.messages {
			if m.lease == l {
				d.release(m)
			}
		}
	}
}

// remove takes a message out of its lease.
func (ls *leases) remove(m *message) {
	l := m.lease
	m.lease = nil
	if l.outstanding--; l.outstanding == 0 {
		l.messages = nil
	}
	if w := l.worker; w != nil {
		if w.jobs--; w.jobs == 0 {
			delete(ls.workers, w.name)
		}
	}
}

// release ends a message's lease without using up an attempt.
func (d *Dispatcher) release(m *message) {
	d.setState(m, ready)
	d.changes.addMessage(m)
}

// failAttempt retries a leased message after a delay, or dead-letters it if that was its last attempt.
func (d *Dispatcher) failAttempt(m *message, reason string, delay time.Duration, now time.Time) {
	d.countFailure(m, reason)
	switch {
	case m.failures >= d.queue.MaxAttempts: //mutant:attempts
		d.setState(m, deadLettering)
	case delay == 0:
		d.retry(m)
	default:
		d.delay(m, now.Add(delay))
	}
}

func (d *Dispatcher) countFailure(m *message, reason string) {
	m.failures++
	m.alone = false
	m.reason = strings.Clone(strings.ToValidUTF8(reason[:min(len(reason), limits.ReasonBytes)], ""))
	d.activity.lastUnfinished = attempt{message: m, worker: m.lease.call.Worker}
	d.changes.addMessage(m)
}

// backoff returns the delay that follows if the present attempt fails.
func (d *Dispatcher) backoff(m *message) time.Duration {
	// A backoff in milliseconds fits in 32 bits, so a shift by 31 reaches any maximum and does not overflow.
	return time.Duration(min(d.queue.BackoffMs<<min(m.failures, 31), d.queue.MaxBackoffMs)) * time.Millisecond
}

func (d *Dispatcher) delay(m *message, until time.Time) {
	d.setState(m, delayed)
	m.due = until
	i := sort.Search(len(d.delayed), func(i int) bool { return d.delayed[i].due.After(until) })
	d.delayed = slices.Insert(d.delayed, i, m)
}

// PromoteRetries makes ready the retries that are due, and returns when the next one is, if there is one.
func (d *Dispatcher) PromoteRetries(now time.Time) (next time.Time, ok bool) {
	d.trackIdleTime(now)
	for len(d.delayed) > 0 {
		if m := d.delayed[0]; m.state == delayed && m.due.After(now) {
			return m.due, true
		}
		if m := pop(&d.delayed); m.state == delayed {
			d.retry(m)
		}
	}
	return time.Time{}, false
}

func (d *Dispatcher) retry(m *message) {
	m.retryDue = true
	d.setState(m, ready)
}

// An appliedSettlement records how a worker ended a message's lease.
type appliedSettlement struct {
	lease  int64
	action brokerapi.Action
}

// receipt returns the key and mask that record the settlement for the message at a position. One key covers 64
// positions.
func (a appliedSettlement) receipt(source int32, position int64) (_ meta.QueueReceiptKey, mask uint64) {
	key := meta.QueueReceiptKey{Lease: a.lease, Source: int64(source), Block: position >> 6, Action: int64(a.action)}
	return key, 1 << (position & 63)
}

// receipts holds the settlements that a queue has lately applied, so that a repeat can be confirmed. A message being
// done would not be enough for that, since another lease may have finished it.
type receipts struct {
	newer, older map[meta.QueueReceiptKey]uint64
}

func (r *receipts) add(key meta.QueueReceiptKey, mask uint64) {
	if r.newer == nil || len(r.newer) == meta.QueueReceiptsKept {
		r.newer, r.older = make(map[meta.QueueReceiptKey]uint64), r.newer
	}
	r.newer[key] |= mask
}

func (r *receipts) has(key meta.QueueReceiptKey, mask uint64) bool {
	return (r.newer[key]|r.older[key])&mask != 0
}
