package dispatch

import (
	"slices"
	"sort"
	"strings"
	"time"

	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/limits"
)

const maxDelay = limits.RetryDelay

// Settle carries out a valid settlement. It reports false if its lease does not hold, unless
// the same settlement is what ended that lease.
func (b *Dispatcher) Settle(settlement *brokerapi.Settlement, now time.Time) bool {
	t := settlement.Ticket
	s := b.source(t.Source)
	if s == nil {
		return false
	}
	given := answer{t.Lease, settlement.Action}
	m := s.open.at(t.Position)
	if m == nil || m.state != leased || m.lease.number != t.Lease { //mutant:lease-number
		return b.receipts.has(given.receipt(t.Source, t.Position))
	}
	p := &b.progress
	p.lastWorker, p.heard = m.lease.call.Worker, now
	switch reason := settlement.GetReason(); settlement.Action {
	case brokerapi.Action_ACK:
		p.slowest = max(p.slowest-p.slowest/slowestDecay, now.Sub(m.lease.began))
		b.finish(m)
	case brokerapi.Action_RETRY:
		delay := b.backoff(m)
		if settlement.DelayMs != nil {
			delay = time.Duration(*settlement.DelayMs) * time.Millisecond
		}
		b.fail(m, reason, delay, now)
	case brokerapi.Action_REJECT:
		b.blame(m, reason)
		b.move(m, doomed)
	case brokerapi.Action_RELEASE:
		p.setback = setback{message: m, worker: p.lastWorker, handedBack: true}
		b.release(m)
	case brokerapi.Action_EXTEND:
		m.due = now.Add(b.leaseTime())
		return true
	}
	m.answers = append(m.answers, given)
	b.receipts.add(given.receipt(t.Source, t.Position))
	return true
}

// release ends a message's lease without using up an attempt.
func (b *Dispatcher) release(m *message) {
	b.move(m, ready)
	b.changes.note(m)
}

// backoff returns the wait if the present attempt fails.
func (b *Dispatcher) backoff(m *message) time.Duration {
	// The longest has 32 bits, so this is past it and has not overflowed.
	return time.Duration(min(b.queue.BackoffMs<<min(m.failures, 31), b.queue.MaxBackoffMs)) * time.Millisecond
}

func (b *Dispatcher) blame(m *message, reason string) {
	m.failures, m.alone = m.failures+1, false
	b.progress.setback = setback{message: m, worker: m.lease.call.Worker}
	m.reason = strings.Clone(strings.ToValidUTF8(reason[:min(len(reason), limits.ReasonBytes)], ""))
	b.changes.note(m)
}

func (b *Dispatcher) fail(m *message, reason string, delay time.Duration, now time.Time) {
	switch b.blame(m, reason); {
	case m.failures >= b.queue.MaxAttempts: //mutant:attempts
		b.move(m, doomed)
	case delay == 0:
		b.retry(m)
	default:
		b.delay(m, now.Add(delay))
	}
}

func (b *Dispatcher) retry(m *message) {
	m.urgent = true
	b.move(m, ready)
}

func (b *Dispatcher) delay(m *message, until time.Time) {
	b.move(m, delayed)
	m.due = until
	i := sort.Search(len(b.delayed), func(i int) bool { return b.delayed[i].due.After(until) })
	b.delayed = slices.Insert(b.delayed, i, m)
}

// PromoteRetries makes ready the retries that are due, and returns when the next is, if there is one.
func (b *Dispatcher) PromoteRetries(now time.Time) (next time.Time, ok bool) {
	b.observe(now)
	for len(b.delayed) > 0 {
		if m := b.delayed[0]; m.state == delayed && m.due.After(now) {
			return m.due, true
		}
		if m := pop(&b.delayed); m.state == delayed {
			b.retry(m)
		}
	}
	return time.Time{}, false
}
