package partition

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/internal/backoff"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/ledger"
)

const (
	// offsetSpan is how many offsets a ledger may use, and so the size of the gap
	// that one recovered in doubt leaves. A ledger is rolled half way; the rest
	// lets a million messages a second outlast half an hour without the metastore.
	offsetSpan = 1 << 32
	// reviewTime is how often an owner looks for a better write set while it has
	// a poor one. It also spaces out its attempts.
	reviewTime = time.Second
	// stragglerTime is how long a handover waits for the slowest bookie. If that
	// is not enough, its copy has to be repaired.
	stragglerTime = 50 * time.Millisecond
)

// rollState tracks whether a ledger should give way to another.
type rollState struct {
	// successor is the next ledger, once it has been registered.
	successor *metaapi.Ledger
	// review is set when something that is dear to check may have changed.
	review    bool
	timer     *time.Timer
	remaining int
	// size is the ledger's limit, as of the last review.
	size int64
	// firstAt is when the ledger was first seen to have a message.
	firstAt time.Time
	// refused holds off the next attempt until the next review.
	refused bool
}

func (o *owner) newRollState(l *metaapi.Ledger) rollState {
	return rollState{timer: time.NewTimer(reviewTime), remaining: len(l.WriteSet), size: o.host.ledgerSize(o.topic(), l)}
}

// considerRoll registers the next ledger if this one is large, old, or could
// have better bookies. Writing goes on meanwhile, for as long as that takes.
func (o *owner) considerRoll(ctx context.Context, l *openLedger, progress ledger.Progress) {
	r := &l.roll
	used := o.sent.offset > l.lastSent.LedgerOffset
	if used && r.firstAt.IsZero() {
		r.firstAt = time.Now()
		r.timer.Reset(min(reviewTime, o.host.LedgerAge))
	}
	if progress.Remaining < r.remaining {
		r.remaining, r.review = progress.Remaining, true
	}
	if o.next != nil || r.refused && !r.review {
		return
	}

	due := r.review && o.reviewLedger(l)
	due = due || used && l.lastSent.LedgerBytes >= r.size || l.OffsetLimit-o.sent.offset < offsetSpan/2
	if due {
		r.refused = o.register(ctx) != nil
	}
}

// reviewLedger reports whether a ledger is too old or is badly placed, and sets
// the time of the next review. A sound ledger without messages needs none, so
// idle partitions cost nothing.
func (o *owner) reviewLedger(l *openLedger) (due bool) {
	r, topic := &l.roll, o.topic()
	r.review, r.refused, r.size = false, false, o.host.ledgerSize(topic, l.Ledger)
	o.host.Mirror.View(func(s *meta.State) { due = s.Ledger(l.ID) != nil && s.Ledger(l.ID).Roll })
	replicas := int(topic.Replicas)
	due = due || l.Quorum != topic.Quorum || l.Buffered != topic.Buffered || len(l.WriteSet) > replicas || l.writer.Improvable(replicas)
	if !r.firstAt.IsZero() {
		left := o.host.ledgerAge(topic) - time.Since(r.firstAt)
		due = due || left <= 0
		r.timer.Reset(left)
	}
	if due || r.remaining < replicas {
		r.timer.Reset(reviewTime)
	}
	return due
}

// A registration is the outcome of asking for a ledger.
type registration struct {
	ledger *metaapi.Ledger
	err    error
}

// register starts to add a ledger to the chain, unless that is sure to be refused.
func (o *owner) register(ctx context.Context) *fault.Error {
	if err := o.host.Ledgers.Shortage(int(o.topic().Quorum)); err != nil {
		return o.shortOfBookies(err.Error())
	}
	open := &metaapi.OpenLedger{
		Claim: o.claim, After: o.lastLedger, OffsetLimit: o.stored.offset + offsetSpan, Avoid: o.host.Ledgers.Suspects(),
	}
	next := make(chan registration, 1)
	o.next = next
	o.chores.Go(func() {
		id, err := o.host.Mirror.Propose(ctx, &metaapi.Command{OpenLedger: open})
		r := registration{err: err}
		o.host.Mirror.View(func(s *meta.State) { r.ledger = s.Ledger(id) })
		if err == nil && (r.ledger == nil || r.ledger.State != metaapi.LedgerState_OPEN) {
			r.err = errFenced
		}
		next <- r
	})
	return nil
}

func (o *owner) shortOfBookies(why string) *fault.Error {
	return fault.New(fault.NotEnoughBookies, "%s cannot take writes: %s", o.name, why)
}

// registered takes in a registration that ended while l was being written.
func (o *owner) registered(l *openLedger, r registration) error {
	o.next = nil
	if meta.Refused(r.err, metaapi.Code_NOT_ENOUGH_BOOKIES) {
		l.roll.refused = true
		l.roll.timer.Reset(reviewTime)
		return nil
	}
	l.roll.successor = r.ledger
	return r.err
}

// awaitLedger registers a ledger, for an owner that has none to write to.
func (o *owner) awaitLedger(ctx context.Context) (*metaapi.Ledger, error) {
	for pause := (backoff.Backoff{}); ; {
		var shortage *fault.Error
		if o.next == nil {
			shortage = o.register(ctx)
		}
		o.stall(cmp.Or(shortage, o.waitingFor("the metastore to give it a ledger")))
		select {
		case r := <-o.next:
			o.next = nil
			refusal, ok := errors.AsType[*metaapi.MetaError](r.err)
			if !ok || refusal.Code != metaapi.Code_NOT_ENOUGH_BOOKIES {
				o.stall(o.waitingFor("a quorum of its bookies to answer"))
				return r.ledger, r.err
			}
			o.stall(o.shortOfBookies(refusal.Message))
			pause.Wait(o.tenure)
		case <-o.review:
		case <-o.tenure.Done():
			return nil, o.tenure.Err()
		}
	}
}

// stop fixes the ledger's length, and returns the writes beyond it to the queue.
func (o *owner) stop(l *openLedger) {
	l.writer.Stop()
	o.acknowledge(l, l.writer.Progress())
	var writes []*PendingAppend
	for _, f := range l.flights {
		if w := f.write; w != nil {
			// The old ledger's bookies may still be being sent the original.
			w.entry = slices.Clone(w.entry)
			writes = append(writes, w)
		}
	}
	l.flights = nil
	o.intake.putBack(writes)
}

// close records a stopped ledger's end. Until patience ends, it first waits for
// the slower bookies, so that their copies count as whole.
func (o *owner) close(ctx, patience context.Context, l *openLedger) error {
	_ = l.writer.Settle(patience, l.acked)
	err := o.propose(ctx, metaapi.Command{CloseLedger: &metaapi.CloseLedger{
		Claim: o.claim, Ledger: l.ID, Extent: extentOf(l.acked, l.lastAcked), Holders: l.writer.Holders(ctx),
	}})
	o.untidy.raise()
	return err
}

// closePromptly closes a ledger that something is waiting on. Once that is
// committed, no recovery can revive its unacknowledged entries, so their writes
// may go to another ledger or be reported as not stored.
func (o *owner) closePromptly(ctx context.Context, l *openLedger) error {
	o.stall(o.waitingFor("the metastore to close a ledger"))
	patience, cancel := context.WithTimeout(ctx, stragglerTime)
	defer cancel()
	if err := o.close(ctx, patience, l); err != nil {
		return err
	}
	o.intake.conceal()
	return nil
}
