package dispatch

// This file follows a job from Lease to the end of its attempt, by Settle, ExpireLeases or Supersede.

import (
	"cmp"
	"fmt"
	"slices"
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
	// timeoutGrace is how long after its timeout a job is failed here. Its worker counts from when the handler began, and
	// normally reports the timeout first.
	timeoutGrace = 2 * limits.JobStartDelay
	// A worker that has been reserved in vain is left alone for reservationRest times as long.
	reservationRest = 10
	// maxRetriedCalls bounds the retried calls that a dispatcher remembers.
	maxRetriedCalls = 4096
)

// A LeaseCall identifies one try of a worker's call for jobs. A try is a sending of that call, whereas an attempt is a
// run of a job.
type LeaseCall struct {
	Worker string
	// ID is the same for every try of a call, or 0 if the worker gave none.
	ID           int64
	EarlierTries int32
}

// A lease is the messages that one call gave to a worker.
type lease struct {
	meta.Lease
	began time.Time
	// worker is nil for a lease that format 1 recorded.
	worker *worker
	// messages holds all that were leased, even if they have since left the lease. outstanding counts those still in it.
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
	// alone is true if the worker's one job must run alone. The worker gets no other until that job ends.
	alone bool
	// reservedAt is when it was last reserved for such a job.
	reservedAt time.Time
}

type leases struct {
	all []*lease
	// byCall has the leases that still have messages, by the ID of their call unless that is 0.
	byCall  map[int64][]*lease
	workers map[string]*worker
	// reservedForAlone is a worker that is given no more jobs, so that it becomes free for a job that must run alone.
	reservedForAlone *worker
	// latestTry maps the ID of each recently repeated call to the highest EarlierTries seen for it.
	latestTry map[int64]int32
}

func newLeases() leases {
	return leases{byCall: make(map[int64][]*lease), workers: make(map[string]*worker), latestTry: make(map[int64]int32)}
}

// Jobs returns how many messages are ready to be leased. Lease may still give a particular worker nothing.
func (d *Dispatcher) Jobs() int {
	if d.queue.Paused {
		return 0
	}
	return len(d.readyRetries) + len(d.ready) + len(d.readyAlone)
}

// HasJobs reports whether any message is ready to be leased.
func (d *Dispatcher) HasJobs() bool { return d.Jobs() > 0 }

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
	superseded := call.EarlierTries < ls.latestTry[call.ID]
	alone := false
	switch {
	case d.queue.Paused, superseded, w != nil && w.alone:
		return nil
	case len(d.readyAlone) > 0 && w == nil:
		maxJobs, alone = 1, true
	case len(d.readyAlone) > 0 && d.reserve(w, now):
		return nil
	}
	if len(*d.nextList(alone)) == 0 {
		return nil
	}
	if w == nil {
		w = &worker{name: call.Worker, alone: alone}
		ls.workers[w.name] = w
	}
	l := d.beginLease(meta.Lease{
		Number: number, Worker: call.Worker, Call: call.ID, EarlierTries: call.EarlierTries,
		DurationMs: d.queue.LeaseMs, JobTimeoutMs: d.queue.JobTimeoutMs,
	}, w, now)
	clusterNow := d.clusterTime(now).UnixMilli()
	for size := 0; len(*d.nextList(alone)) > 0 && len(jobs) < maxJobs && size < limits.FetchBytes; {
		m := pop(d.nextList(alone))
		d.lastWasRetry = m.retryDue
		d.addToLease(m, l, now)
		if m.failures == 0 {
			d.observer.Began(time.Duration(max(clusterNow-m.body.appendTime, 0)) * time.Millisecond)
		}
		jobs = append(jobs, m.job())
		size += m.body.size()
	}
	d.recordLease(l)
	w.jobs += len(jobs)
	if w.first == nil {
		w.first = l
	}
	if w.jobs > 1 {
		w.first.shared, l.shared = true, true
	}
	return jobs
}

// recordLease records a new lease. Neighbouring messages share a run of keys, so that their spans are joined.
func (d *Dispatcher) recordLease(l *lease) {
	slices.SortFunc(l.messages, byPlace)
	var keys *meta.KeyRun
	for i, m := range l.messages {
		span := d.spanOf(m)
		if d.queue.Ordered {
			if i == 0 || m.source != l.messages[i-1].source || m.offset != l.messages[i-1].offset+1 {
				keys = &meta.KeyRun{First: m.offset}
			}
			keys.Add(m.key)
			span.Key, span.Keys = meta.UnknownKey, keys
		}
		d.changes.add(change{partition: m.source.partition, span: span})
	}
}

// reserve reports whether a busy worker is the one to be kept free for a job that must run alone. A reservation lapses
// if the worker's jobs take unusually long, since its other handlers are idle meanwhile.
func (d *Dispatcher) reserve(w *worker, now time.Time) bool {
	ls, patience := &d.leases, d.usualJobTime(StallTime)
	if r := ls.reservedForAlone; r != nil && r.jobs > 0 && now.Sub(r.reservedAt) <= patience {
		return r == w
	}
	if !w.reservedAt.IsZero() && now.Sub(w.reservedAt)/reservationRest <= patience {
		return false
	}
	ls.reservedForAlone, w.reservedAt = w, now
	return true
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

// inheritLeased puts a message in the lease that an earlier dispatcher recorded. inherited holds those so far.
func (d *Dispatcher) inheritLeased(m *message, granted *meta.Lease, inherited map[int64]*lease, now time.Time) {
	l, workers := inherited[granted.Number], d.leases.workers
	if l == nil {
		if workers[granted.Worker] == nil && granted.Worker != "" {
			workers[granted.Worker] = &worker{name: granted.Worker}
		}
		l = d.beginLease(*granted, workers[granted.Worker], now)
		l.shared, inherited[granted.Number] = true, l
	}
	d.addToLease(m, l, now)
	if w := l.worker; w != nil {
		w.jobs, w.first, w.alone = w.jobs+1, l, w.alone || m.alone
	}
}

func (d *Dispatcher) beginLease(granted meta.Lease, w *worker, now time.Time) *lease {
	ls, l := &d.leases, &lease{Lease: granted, began: now, worker: w}
	l.DurationMs = cmp.Or(l.DurationMs, d.queue.LeaseMs)
	ls.all = append(ls.all, l)
	if l.Call != 0 {
		ls.byCall[l.Call] = append(ls.byCall[l.Call], l)
	}
	return l
}

func (d *Dispatcher) addToLease(m *message, l *lease, now time.Time) {
	d.setState(m, leased)
	m.lease, m.due = l, now.Add(l.duration())
	m.retryDue, m.tried = false, true
	l.messages = append(l.messages, m)
	l.outstanding++
}

func (l *lease) duration() time.Duration   { return time.Duration(l.DurationMs) * time.Millisecond }
func (l *lease) jobTimeout() time.Duration { return time.Duration(l.JobTimeoutMs) * time.Millisecond }

// ContinueFrom gives the inherited leases the times that they had in the dispatcher that this one replaces, so that an
// operator's changes keep no lease from expiring.
func (d *Dispatcher) ContinueFrom(previous *Dispatcher) {
	for _, l := range d.leases.all {
		for _, m := range l.messages {
			s := previous.source(m.source.partition)
			if s == nil {
				continue
			}
			if old := s.open.at(m.offset); old != nil && old.lease != nil && old.lease.Number == l.Number {
				m.due, l.began = old.due, old.lease.began
			}
		}
	}
	slices.SortStableFunc(d.leases.all, func(a, b *lease) int { return a.began.Compare(b.began) })
	a := &previous.activity
	d.activity.slowestJob, d.activity.lastWorker, d.activity.lastWorkerAt = a.slowestJob, a.lastWorker, a.lastWorkerAt
}

func (m *message) job() *brokerapi.Job {
	// The three parts share one allocation, since every message needs them.
	j := &struct {
		brokerapi.Job
		ticket  brokerapi.Ticket
		message brokerapi.Message
	}{}
	j.ticket = brokerapi.Ticket{Lease: m.lease.Number, Source: m.source.partition, Position: m.offset}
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
// has ended, unless this is a repeat of the settlement that ended it, and if the job has been discarded.
func (d *Dispatcher) Settle(settlement *brokerapi.Settlement, now time.Time) bool {
	t := settlement.Ticket
	s := d.source(t.Source)
	if s == nil {
		return false
	}
	applied := appliedSettlement{t.Lease, settlement.Action}
	m := s.open.at(t.Position)
	if m == nil || m.state != leased || m.lease.Number != t.Lease { //mutant:lease-number
		return d.receipts.has(applied.receipt(t.Source, t.Position))
	}
	d.activity.sawWorker(m.lease.Worker, now)
	switch extends := settlement.Action == brokerapi.Action_EXTEND; {
	case m.discarded && extends:
		return false
	case m.discarded:
		d.finish(m)
		return false
	case extends:
		m.due = now.Add(m.lease.duration())
		return true
	}
	m.settled = applied
	d.receipts.add(applied.receipt(t.Source, t.Position))
	ran := now.Sub(m.lease.began)
	switch settlement.Action {
	case brokerapi.Action_ACK:
		d.observer.Ended(Acked, ran)
		d.activity.acked(ran)
		d.finish(m)
	case brokerapi.Action_RETRY:
		delay, outcome := d.backoff(m), Failed
		if settlement.DelayMs != nil {
			delay = time.Duration(*settlement.DelayMs) * time.Millisecond
		}
		if timeout := m.lease.jobTimeout(); timeout > 0 && ran >= timeout {
			outcome = TimedOut
		}
		d.observer.Ended(outcome, ran)
		d.failAttempt(m, settlement.GetReason(), delay, now)
	case brokerapi.Action_REJECT:
		d.observer.Ended(Rejected, ran)
		d.countFailure(m, settlement.GetReason())
		d.setState(m, deadLettering)
		d.record(m)
	default:
		d.observer.Ended(Released, ran)
		d.activity.lastUnfinished = attempt{job: m.name(), worker: m.lease.Worker, released: true}
		d.release(m, now)
	}
	return true
}

// ExpireLeases fails the attempts whose leases have run out, or that are past their timeout. After a stall it fails
// none for a grace period, in which workers can extend their leases and answer for their jobs.
func (d *Dispatcher) ExpireLeases(stalledAt, now time.Time) {
	for _, l := range d.leases.all {
		if now.Sub(stalledAt) <= min(l.duration(), maxGrace) && stalledAt.After(l.began) {
			continue
		}
		ran, timeout := now.Sub(l.began), l.jobTimeout()
		for _, m := range l.messages {
			switch {
			case m.lease != l:
			case now.After(m.due):
				d.observer.Ended(Expired, ran)
				d.expire(m, now)
			case timeout > 0 && ran > timeout+timeoutGrace:
				d.observer.Ended(TimedOut, ran)
				d.failAttempt(m, fmt.Sprintf("it timed out after %v", timeout), d.backoff(m), now)
			}
		}
	}
	d.leases.all = slices.DeleteFunc(d.leases.all, func(l *lease) bool { return l.outstanding == 0 })
}

// expire ends an attempt that got no answer. A message that kills its worker makes that worker's other jobs expire too.
// So if a message's last allowed attempt shared its worker with other jobs, the message is not dead-lettered: that
// attempt is made again, alone.
func (d *Dispatcher) expire(m *message, now time.Time) {
	const reason = "its lease expired"
	if m.failures+1 >= d.queue.MaxAttempts && m.lease.shared && !m.alone {
		m.alone = true
		m.reason = reason
		d.activity.lastUnfinished = attempt{job: m.name(), worker: m.lease.Worker, reason: reason}
		d.release(m, now)
		return
	}
	d.failAttempt(m, reason, d.backoff(m), now)
}

// Supersede records that a worker has given up on the earlier tries of a call. The jobs leased to those tries are
// released, since the worker never saw them. An earlier try that arrives late gets no jobs.
func (d *Dispatcher) Supersede(call LeaseCall, now time.Time) {
	ls := &d.leases
	if call.ID == 0 || call.EarlierTries <= ls.latestTry[call.ID] {
		return
	}
	if len(ls.latestTry) == maxRetriedCalls {
		clear(ls.latestTry)
	}
	ls.latestTry[call.ID] = call.EarlierTries
	for _, l := range slices.Clone(ls.byCall[call.ID]) {
		if l.Worker != call.Worker || l.EarlierTries >= call.EarlierTries {
			continue
		}
		for _, m := range l.messages {
			if m.lease == l {
				d.release(m, now)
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
		ls.byCall[l.Call] = slices.DeleteFunc(ls.byCall[l.Call], func(other *lease) bool { return other == l })
		if len(ls.byCall[l.Call]) == 0 {
			delete(ls.byCall, l.Call)
		}
	}
	if w := l.worker; w != nil {
		if w.jobs--; w.jobs == 0 {
			delete(ls.workers, w.name)
		}
	}
}

// release ends a message's lease without using up an attempt.
func (d *Dispatcher) release(m *message, now time.Time) {
	if m.discarded {
		d.finish(m)
		return
	}
	d.bringBack(m, now)
	d.record(m)
}

// failAttempt retries a leased message after a delay, or dead-letters it if that was its last attempt.
func (d *Dispatcher) failAttempt(m *message, reason string, delay time.Duration, now time.Time) {
	d.countFailure(m, reason)
	switch {
	case m.discarded:
		d.finish(m)
		return
	case m.failures >= d.queue.MaxAttempts: //mutant:attempts
		d.setState(m, deadLettering)
	case delay == 0:
		m.retryDue = true
		d.bringBack(m, now)
	default:
		m.reason = d.retries.keptReason(m.reason)
		d.delay(m, now.Add(delay))
	}
	d.record(m)
}

func (d *Dispatcher) countFailure(m *message, reason string) {
	m.failures++
	m.alone = false
	m.reason = strings.Clone(strings.ToValidUTF8(reason[:min(len(reason), limits.ReasonBytes)], ""))
	d.activity.lastUnfinished = attempt{job: m.name(), worker: m.lease.Worker, reason: m.reason}
}

// backoff returns the delay that follows if the present attempt fails.
func (d *Dispatcher) backoff(m *message) time.Duration {
	// A backoff in milliseconds fits in 32 bits, so a shift by 31 reaches any maximum and does not overflow.
	return time.Duration(min(d.queue.BackoffMs<<min(m.failures, 31), d.queue.MaxBackoffMs)) * time.Millisecond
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
