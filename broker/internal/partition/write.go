package partition

import (
	"context"
	"slices"
	"time"

	"github.com/quire-mq/quire/broker/internal/cache"
	"github.com/quire-mq/quire/broker/internal/dedup"
	"github.com/quire-mq/quire/broker/internal/entry"
	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/ledger"
)

const (
	// A snapshot recurs after snapshotBytes of batches, which bounds what a
	// takeover reads, or after snapshotShare times its own size if that is more.
	snapshotBytes = 256 << 10
	snapshotShare = 16
)

// An openLedger is the ledger being written.
type openLedger struct {
	*metaapi.Ledger
	writer *ledger.Writer

	// length counts the entries sent, and acked those acknowledged. The headers
	// are of the last of each.
	length, acked       int64
	lastSent, lastAcked entry.Header
	// snapshotDue is the ledger's size at which the next snapshot is written.
	snapshotDue int64
	// flights are what awaits acknowledgement, in order.
	flights []flight

	unsynced syncWindow
	roll     rollState
}

// A flight waits for the ledger's acknowledged length to reach its own.
type flight struct {
	length int64
	// header is the flight's entry's. It has no kind if there is no entry, only
	// an answer that has to wait for those before it.
	header entry.Header
	// write is nil for a snapshot.
	write   *PendingAppend
	refusal *fault.Error
	// retires lists the producer ids that a snapshot retires.
	retires []int64
}

// begin starts a ledger where the acknowledged entries end.
func (o *owner) begin(record *metaapi.Ledger) *openLedger {
	l := &openLedger{Ledger: record, writer: o.host.Ledgers.Write(record, o.wake.raise)}
	o.lastLedger, o.sent = record.ID, o.stored.clone()
	l.lastSent.LedgerOffset = o.sent.offset
	l.roll = o.newRollState(record)
	o.snapshot(l)
	return l
}

// write feeds a ledger until it is time for another, or to hand over. Entries
// are left unacknowledged only if the ledger has lost its quorum.
func (o *owner) write(ctx context.Context, l *openLedger) error {
	defer l.roll.timer.Stop()
	resigned := o.tenure.Done()
	for {
		progress := l.writer.Progress()
		o.acknowledge(l, progress)
		switch {
		case progress.Fenced:
			return errFenced
		case progress.Remaining < int(l.Quorum):
			return nil
		case o.tenure.Err() == nil && l.roll.successor == nil:
			o.admit(l)
			o.considerRoll(ctx, l, progress)
		case len(l.flights) == 0:
			return nil
		}

		select {
		case <-o.wake:
		case <-o.review:
			l.roll.review = true
		case <-l.roll.timer.C:
			l.roll.review = true
		case r := <-o.next:
			if err := o.registered(l, r); err != nil {
				return err
			}
		case <-resigned:
			resigned = nil
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
}

// admit judges the queued writes, and sends those that are to be stored.
func (o *owner) admit(l *openLedger) {
	writes := o.intake.take()
	if l.Buffered && len(writes) > 0 {
		// A change of settings holds from the moment that it is known, not from the roll.
		l.unsynced.topic = o.topic()
	}
	for i, w := range writes {
		if o.sent.offset+int64(w.batch.Count) > l.OffsetLimit {
			o.intake.putBack(writes[i:])
			return
		}
		switch verdict := o.sent.producers.Check(w.batch); {
		case w.entry == nil:
			o.vouch(l, flight{write: w})
		case verdict.Kind == dedup.Repeat:
			// Its first copy may still be in flight, so it waits for all that are.
			l.flights = append(l.flights, flight{length: l.length, header: entry.Header{Offset: verdict.Offset}, write: w})
			o.host.Metrics.repeats.Inc()
			o.wake.raise()
		case o.misrouted(w, verdict):
			w.fail(o.wrongLayout(w))
		case verdict.Kind != dedup.Fresh:
			o.vouch(l, flight{write: w, refusal: o.refusal(w.batch, verdict)})
		case w.readTo != nil && *w.readTo < o.sent.conditionalEnd:
			// Waiting for the entries in flight lets the writer read what it has missed.
			o.vouch(l, flight{write: w, refusal: fault.New(fault.OutOfSequence,
				"%s may have another conditional batch at offset %d or later", o.name, *w.readTo)})
		default:
			o.store(l, w)
		}
	}
}

// vouch holds back an answer that would be false from a deposed owner until
// another entry is acknowledged, which shows that the ledger is not fenced.
func (o *owner) vouch(l *openLedger, f flight) {
	if l.acked == l.length {
		o.snapshot(l)
	}
	f.length = l.length
	l.flights = append(l.flights, f)
}

func (o *owner) refusal(batch dedup.Batch, verdict dedup.Verdict) *fault.Error {
	if verdict.Kind == dedup.Expired {
		err := fault.New(fault.ProducerExpired, "%s no longer remembers producers as old as %d", o.name, batch.Producer)
		err.ProducerFloor = verdict.Floor
		return err
	}
	err := fault.New(fault.OutOfSequence, "%s expects sequence %d from producer %d, not %d",
		o.name, verdict.Expected, batch.Producer, batch.Sequence)
	err.ExpectedSequence = verdict.Expected
	return err
}

func (o *owner) store(l *openLedger, w *PendingAppend) {
	// The snapshot goes first, so that no later owner has the batch without it.
	if slices.ContainsFunc(w.replaces, o.sent.producers.Accepts) {
		o.snapshot(l, w.replaces...)
	}
	w.exposed = true
	o.tick()
	header := o.send(l, entry.Batch, w.batch.Count, w.entry, w)
	o.sent.add(w, header)
	if w.acks == brokerapi.Acks_NONE {
		w.answer(outcome{offset: -1})
	}
	if header.LedgerBytes >= l.snapshotDue {
		o.snapshot(l)
	}
}

func (o *owner) snapshot(l *openLedger, retires ...int64) {
	o.tick()
	for _, id := range retires {
		o.sent.producers.Retire(id, o.time)
	}
	o.sent.producers.Expire(o.time)
	e := o.snapshotEntry(l, o.sent.producers.Snapshot())
	l.lastSent.LastSnapshot = l.length
	header := o.send(l, entry.Snapshot, 0, e, nil)
	l.flights[len(l.flights)-1].retires = retires
	l.snapshotDue = header.LedgerBytes + max(snapshotBytes, snapshotShare*int64(len(e)))
}

// send stamps an entry as the ledger's next, and sends it.
func (o *owner) send(l *openLedger, kind entry.Kind, count int32, e entry.Entry, w *PendingAppend) entry.Header {
	h := l.lastSent
	h.Kind, h.Count, h.Offset, h.Time = kind, count, o.sent.offset, o.time
	h.LedgerBytes += int64(len(e))
	if h.Offset == h.LedgerOffset {
		h.LedgerTime = h.Time
	}
	e.Stamp(h)
	// The first snapshot is synced, because earlier ledgers are trimmed on the strength of it.
	var leeway time.Duration
	if l.Buffered && l.length > 0 {
		leeway = l.unsynced.admit(count, len(e))
	}
	l.writer.Append(e, leeway)
	l.length++
	l.lastSent = h
	l.flights = append(l.flights, flight{length: l.length, header: h, write: w})
	return h
}

// acknowledge makes what a quorum has confirmed readable, and then tells its
// producers, so that they can read what they have written.
func (o *owner) acknowledge(l *openLedger, progress ledger.Progress) {
	n := 0
	for ; n < len(l.flights) && l.flights[n].length <= progress.Acked; n++ {
		if f := l.flights[n]; f.header.Kind != 0 {
			o.land(l, f)
		}
	}
	if n > 0 {
		o.log.extend(l.ID, l.Layout, extentOf(l.acked, l.lastAcked))
	}
	for _, f := range l.flights[:n] {
		if w := f.write; f.refusal != nil {
			w.fail(f.refusal)
		} else if w != nil {
			o.host.Metrics.ackSeconds.Observe(time.Since(w.submitted).Seconds())
			result := w.stored(f.header.Offset)
			result.writer, result.length = l.writer, f.length
			w.finish(result)
		}
	}
	l.flights = slices.Delete(l.flights, 0, n)

	for _, f := range l.flights {
		if f.length > progress.Longest {
			break
		}
		if f.write != nil && f.refusal == nil && f.write.acks == brokerapi.Acks_ONE {
			f.write.answer(outcome{offset: -1})
		}
	}
}

// land moves the stored position past an acknowledged entry.
func (o *owner) land(l *openLedger, f flight) {
	if l.acked == 0 {
		o.resume()
		o.snapshotted.Store(l.ID)
		o.untidy.raise()
	}
	l.acked, l.lastAcked = f.length, f.header
	if f.header.Kind == entry.Snapshot {
		for _, id := range f.retires {
			o.stored.producers.Retire(id, f.header.Time)
		}
		o.stored.producers.Expire(f.header.Time)
		return
	}
	o.stored.add(f.write, f.header)
	batch := &brokerapi.StoredBatch{Batch: f.write.entry.Payload(), AppendTime: f.header.Time, Layout: l.Layout}
	o.host.Cache.Put(cache.Key{Ledger: l.ID, Offset: f.header.Offset}, cache.Item{Batch: batch, Entry: f.length - 1})
	o.traffic.storedMessages.Add(int64(f.header.Count))
	o.traffic.storedBytes.Add(int64(len(batch.Batch)))
}
