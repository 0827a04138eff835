package partition

// This file decides whether an append is stored, refused or answered as a repeat.

import (
	"cmp"

	"github.com/quire-mq/quire/broker/internal/dedup"
	"github.com/quire-mq/quire/broker/internal/entry"
	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/internal/record"
)

// admit checks each queued append, and stores it, refuses it or answers it as a repeat.
func (a *appender) admit() {
	appends, sentBefore := a.appends.takeAll(), a.sentLength
	// The participants are read after the queue, so they have the transaction of each append.
	a.sendMarkers()
	if a.ledger.Buffered && len(appends) > 0 {
		// New sync limits apply as soon as they are known, and not only from the next ledger.
		a.unsynced.topic = a.topic()
	}
	for i, pa := range appends {
		if a.sentState.nextOffset+int64(pa.batch.Count) > a.ledger.OffsetLimit {
			a.appends.putBack(appends[i:]) // The ledger has run out of offsets, so these wait for the next ledger.
			return
		}
		verdict := a.sentState.producers.Check(pa.batch)
		switch {
		case pa.isOwnershipCheck():
			// An entry that was sent before the check was asked for may have been confirmed before a fence.
			if a.sentLength == sentBefore {
				a.sendSnapshot(nil)
			}
			a.answerIfStillOwner(pa, nil)
		case verdict.Kind == dedup.Repeat:
			// The first copy may still be in flight, so the repeat waits for every entry in flight.
			first := entry.Header{Offset: verdict.Offset}
			a.inflights = append(a.inflights, inflight{length: a.sentLength, header: first, pending: pa})
			a.shared.Metrics.repeats.Inc()
			a.owning.wakeNow() // If no entry is in flight, no bookie's answer will wake the loop.
		case a.hasWrongLayout(pa, verdict):
			pa.fail(a.errLayout(pa))
		case a.hasEnded(pa.batch.Transaction): //mutant:admit-open
			pa.fail(fault.New(fault.TransactionEnded, "the batch's transaction has timed out, or has been ended"))
		case verdict.Kind != dedup.Fresh:
			a.answerIfStillOwner(pa, a.errProducer(pa.batch, verdict))
		case pa.readTo != nil && *pa.readTo < a.sentState.conditionalEnd:
			// This refusal also waits for the entries in flight, so the producer can then read what it has missed.
			a.answerIfStillOwner(pa, fault.New(fault.OutOfSequence,
				"%s may have another conditional batch at offset %d or later", a.name, *pa.readTo))
		default:
			a.sendBatch(pa)
		}
	}
}

// answerIfStillOwner delays an answer that could be wrong if this owner has been deposed. It waits until one more entry
// is acknowledged, which shows that the ledger is not fenced, and sends a snapshot if no entry is in flight.
func (a *appender) answerIfStillOwner(pa *PendingAppend, refusal *fault.Error) {
	if a.ackedLength == a.sentLength {
		a.sendSnapshot(nil)
	}
	a.inflights = append(a.inflights, inflight{length: a.sentLength, pending: pa, refusal: refusal})
}

// hasEnded reports whether the owner has seen the end of a batch's transaction. The number is 0 if it is in none.
func (a *appender) hasEnded(transaction int64) bool {
	return transaction != 0 && a.markers.seen.outcome(transaction) != record.Undecided
}

// hasWrongLayout reports whether an append that is not a repeat must be refused for its layout. Layout 0 means that the
// producer named none, and is never wrong. A later layout than the partition's is always wrong: either the owner is
// behind, or a restore has undone that layout. An earlier layout is wrong unless the producer has expired. Such a batch
// may have been stored, and a refusal for its layout would tell the producer that it was not.
func (p *Partition) hasWrongLayout(pa *PendingAppend, verdict dedup.Verdict) bool {
	later, earlier := pa.layout > p.layout, pa.layout != 0 && pa.layout < p.layout
	return later || earlier && verdict.Kind != dedup.Expired
}

// errLayout refuses an append that has the wrong layout. A batch of an earlier layout can never be stored now that the
// cut is committed, so even a deposed owner may say so.
func (p *Partition) errLayout(pa *PendingAppend) *fault.Error {
	if pa.layout > p.layout {
		return fault.New(fault.Unavailable, "%s has layout %d, and has yet to reach %d", p.name, p.layout, pa.layout)
	}
	return fault.New(fault.WrongLayout, "%s has been resized to layout %d, from %d", p.name, p.layout, pa.layout)
}

// errProducer refuses a batch that is Expired, Fenced or OutOfSequence.
func (p *Partition) errProducer(batch dedup.Batch, verdict dedup.Verdict) *fault.Error {
	if verdict.Kind == dedup.Fenced {
		return fault.New(fault.ProducerFenced, "%s has a later epoch of producer %d than %d",
			p.name, batch.Producer, batch.Epoch)
	}
	if verdict.Kind == dedup.Expired {
		err := fault.New(fault.ProducerExpired, "%s no longer remembers producers as old as %d", p.name, batch.Producer)
		err.ProducerFloor = verdict.Floor
		return err
	}
	err := fault.New(fault.OutOfSequence, "%s expects sequence %d from producer %d, not %d",
		p.name, verdict.Expected, batch.Producer, batch.Sequence)
	err.ExpectedSequence = verdict.Expected
	return err
}

// serveRemoved answers the appends to a removed partition. It has no ledger, but a producer still has to learn whether
// its batch was stored before the resize, or must be routed again.
func (o *owner) serveRemoved() error {
	o.endStall()
	for _, pa := range o.appends.takeAll() {
		verdict := o.ackedState.producers.Check(pa.batch)
		switch {
		case pa.isOwnershipCheck():
			// A later resize may have added the partition again, and there is no ledger whose fence would show it.
			pa.fail(fault.New(fault.Unavailable,
				"%s has been removed, so only the metastore can confirm its end", o.name))
		case verdict.Kind == dedup.Repeat:
			pa.finish(appendResult{offset: pa.reportedOffset(verdict.Offset)})
		case o.hasWrongLayout(pa, verdict):
			pa.fail(o.errLayout(pa))
		case verdict.Kind == dedup.Expired:
			pa.fail(o.errProducer(pa.batch, verdict))
		default:
			pa.fail(fault.New(fault.Invalid, "%s has been removed, and takes no writes", o.name))
		}
	}
	return cmp.Or(o.serving.Err(), errIdle)
}
