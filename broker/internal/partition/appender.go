package partition

// This file writes a ledger. The appender assigns a batch its offset and gives it to the ledger's writer (sendBatch).
// Once a quorum has confirmed it, the appender makes it readable and answers (acknowledge).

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
	// The owner writes a snapshot of the producers after every snapshotBytes of batches, which bounds what a takeover
	// reads. After a large snapshot, it waits for snapshotRatio times that snapshot's size instead.
	snapshotBytes = 256 << 10
	snapshotRatio = 16
)

// An appender writes one ledger, as part of the owner's task.
type appender struct {
	*owner
	ledger *metaapi.Ledger
	writer *ledger.Writer

	// sentState is the partition's state as it will be once every entry in flight is acknowledged.
	sentState partitionState
	// The lengths count the entries sent and the entries acknowledged. lastSent and lastAcked are the headers of the
	// latest of each. send builds the next header from lastSent, so a field that is set there goes into the next entry.
	sentLength, ackedLength int64
	lastSent, lastAcked     entry.Header
	inflights               []inflight
	// snapshotDue is the ledger's size at which the next snapshot is written.
	snapshotDue int64
	unsynced    syncWindow
	markers     markerState
}

// An inflight is something that acknowledge completes once the ledger's first length entries are acknowledged. It is
// either an entry that has been sent, or an append that has no entry of its own but whose answer must wait for those
// entries, such as a repeated batch.
type inflight struct {
	length int64
	// header is the entry's. If there is no entry its Kind is 0, and for a repeated batch its Offset is where the batch
	// was first stored.
	header entry.Header
	// pending is nil for a snapshot and for a marker. If refusal is set, that is its answer.
	pending *PendingAppend
	refusal *fault.Error
	// retires lists the producer ids that a snapshot retires.
	retires []int64
	// marker is set for a transaction's marker, and for a participant that needs none.
	marker *marker
}

// isEntry reports whether f is an entry that has been sent, and not only an answer that waits for earlier entries.
func (f inflight) isEntry() bool { return f.header.Kind != 0 }

// A partitionState is what a partition holds after some prefix of its entries.
type partitionState struct {
	nextOffset int64
	producers  *dedup.Table
	// conditionalEnd is an offset that every conditional batch is below. The ledgers do not say which batches those
	// were, so a new owner begins with the partition's end.
	conditionalEnd int64
}

// addBatch moves the state past an append, whose entry has the given header.
func (s *partitionState) addBatch(pa *PendingAppend, header entry.Header) {
	s.add(pa.batch, header)
	if pa.readTo != nil {
		s.conditionalEnd = s.nextOffset
	}
}

func (s *partitionState) add(batch dedup.Batch, header entry.Header) {
	s.producers.Record(batch, header.Offset, header.Time)
	s.nextOffset = header.End()
}

// addSnapshot moves the state past a snapshot, which is the only place where producers are retired or forgotten.
func (s *partitionState) addSnapshot(retires []int64, appendTime int64) {
	for _, id := range retires {
		s.producers.Retire(id, appendTime)
	}
	s.producers.Expire(appendTime)
}

// newAppender begins a ledger where the acknowledged entries end, and sends its first snapshot.
func (o *owner) newAppender(l *metaapi.Ledger) *appender {
	o.lastLedger = l.ID
	l.Copies = nil // The record is kept for as long as the ledger is open, and writing does not need these.
	o.ackedState.producers.Transactions.ForgetAborted()
	a := &appender{owner: o, ledger: l, sentState: o.ackedState}
	a.writer = o.shared.Ledgers.NewWriter(l, o.owning.wakeNow)
	a.sentState.producers = o.ackedState.producers.Clone()
	a.lastSent.LedgerOffset, a.lastSent.MaxTimestamp = a.sentState.nextOffset, 1
	a.sendSnapshot(nil)
	return a
}

// run writes the ledger until it is time for another, or to hand over. It then admits no more appends, and returns once
// the appends in flight are acknowledged. If the ledger loses its quorum, it returns at once and without an error,
// leaving entries unacknowledged. next is the next ledger, if that has been opened.
//
// It returns errIdle when it can only wait for appends and confirmations. While the ledger is being changed it waits
// without returning, so that the change counts as part of the task's turn.
func (a *appender) run(ctx context.Context, roll *roller) (next *metaapi.Ledger, err error) {
	for ctx.Err() == nil {
		progress := a.writer.Progress()
		a.acknowledge(progress)
		switch {
		case progress.Fenced:
			return nil, errFenced
		case progress.Remaining < int(a.ledger.Quorum):
			return next, nil
		case a.serving.Err() == nil && next == nil:
			a.admit()
			roll.startIfDue(ctx, progress)
			if a.opening == nil && a.stalled == nil {
				return nil, errIdle
			}
		case len(a.inflights) == 0:
			return next, nil
		}

		select {
		case <-a.owning.woken:
		case result := <-a.opening:
			if next, err = roll.opened(result); err != nil {
				return nil, err
			}
		}
	}
	return nil, context.Cause(ctx)
}

// sendBatch sends a batch, with any snapshots that are due around it.
func (a *appender) sendBatch(pa *PendingAppend) {
	// The snapshot that retires ids goes first, so a later owner that finds the batch also finds the ids retired.
	if slices.ContainsFunc(pa.replaces, a.sentState.producers.Accepts) {
		a.sendSnapshot(pa.replaces)
	}
	pa.mayBeStored = true
	a.advanceTime()
	a.lastSent.MaxTimestamp = max(a.lastSent.MaxTimestamp, pa.maxTimestamp)
	header := a.send(entry.Batch, pa.batch.Count, pa.entry)
	a.inflights = append(a.inflights, inflight{length: a.sentLength, header: header, pending: pa})
	a.sentState.addBatch(pa, header)
	if pa.acks == brokerapi.Acks_NONE {
		pa.answer(appendResult{offset: -1})
	}
	if header.LedgerBytes >= a.snapshotDue {
		a.sendSnapshot(nil)
	}
}

// sendSnapshot writes the producers' state to the ledger, after retiring the given producer ids.
func (a *appender) sendSnapshot(retires []int64) {
	a.advanceTime()
	a.sentState.addSnapshot(retires, a.appendTime)
	e := a.snapshotEntry(a.sentState.producers.Snapshot())
	a.lastSent.LastSnapshot = a.sentLength
	header := a.send(entry.Snapshot, 0, e)
	a.inflights = append(a.inflights, inflight{length: a.sentLength, header: header, retires: retires})
	a.snapshotDue = header.LedgerBytes + max(snapshotBytes, snapshotRatio*int64(len(e)))
}

// advanceTime brings the append time up to the cluster time, unless that has gone back.
func (o *owner) advanceTime() { o.appendTime = max(o.appendTime, o.shared.Clock.Now().UnixMilli()) }

// send fills in the header of the ledger's next entry, and gives the entry to the writer.
func (a *appender) send(kind entry.Kind, count int32, e entry.Entry) entry.Header {
	h := a.lastSent
	h.Kind, h.Count = kind, count
	h.Offset, h.Time = a.sentState.nextOffset, a.appendTime
	h.LedgerBytes += int64(len(e))
	// LedgerTime is the time of the ledger's first batch. Until there is a batch, it is each entry's own time.
	if h.Offset == h.LedgerOffset {
		h.LedgerTime = h.Time
	}
	e.SetHeader(h)
	// The first snapshot is always synced, because earlier ledgers may be trimmed once it is acknowledged.
	var syncWithin time.Duration
	// So is a transaction's entry, which may meet a buffered ledger just after its topic has been altered.
	if a.ledger.Buffered && a.sentLength > 0 && e.Transaction() == 0 {
		syncWithin = a.unsynced.add(count, len(e))
	}
	a.writer.Append(e, syncWithin)
	a.sentLength++
	a.lastSent = h
	return h
}

// A syncWindow counts what a buffered ledger has been sent since its last synced entry. The bookies enforce the topic's
// sync interval, and the owner enforces its count and size: the entry that reaches either is confirmed only once it is
// synced, and nothing later is acknowledged before it.
type syncWindow struct {
	topic           *metaapi.Topic
	messages, bytes int64
}

// add counts an entry, and returns how long its sync may be put off.
func (w *syncWindow) add(messages int32, bytes int) time.Duration {
	w.messages += int64(messages)
	w.bytes += int64(bytes)
	countReached := w.topic.SyncCount > 0 && w.messages >= w.topic.SyncCount
	sizeReached := w.topic.SyncBytes > 0 && w.bytes >= w.topic.SyncBytes
	if countReached || sizeReached {
		w.messages, w.bytes = 0, 0
		return 0
	}
	return time.Duration(w.topic.SyncIntervalMs) * time.Millisecond
}

// acknowledge shows readers the batches that a quorum has confirmed. Only then does it answer their producers, so that
// a producer can read what it has written.
func (a *appender) acknowledge(progress ledger.Progress) {
	n := 0
	for ; n < len(a.inflights) && a.inflights[n].length <= progress.Acked; n++ {
		if f := a.inflights[n]; f.isEntry() {
			a.apply(f)
		}
	}
	if n > 0 {
		a.log.extend(readable(a.ledger, extentOf(a.ackedLength, a.lastAcked)), a.ackedTransactions())
		a.reportMarkers(a.inflights[:n])
	}
	for _, f := range a.inflights[:n] {
		if pa := f.pending; f.refusal != nil {
			pa.fail(f.refusal)
		} else if pa != nil {
			if !pa.isOwnershipCheck() {
				a.shared.Metrics.ackSeconds.Observe(time.Since(pa.receivedAt).Seconds())
			}
			pa.finish(appendResult{offset: pa.reportedOffset(f.header.Offset), writer: a.writer, length: f.length})
		}
	}
	a.inflights = slices.Delete(a.inflights, 0, n)

	// A producer that asked for one bookie's confirmation is answered before the quorum.
	for _, f := range a.inflights {
		if f.length > progress.Longest {
			break
		}
		if f.pending != nil && f.refusal == nil && f.pending.acks == brokerapi.Acks_ONE {
			f.pending.answer(appendResult{offset: -1})
		}
	}
}

// apply moves the acknowledged state past an acknowledged entry, and caches its batch.
func (a *appender) apply(f inflight) {
	if a.ackedLength == 0 {
		// This is the ledger's first entry, which is a snapshot. It shows that the ledger takes writes, and it lets the
		// earlier ledgers be trimmed without losing the producers' state.
		a.endStall()
		a.lastSnapshotted.Store(a.ledger.ID)
		a.trimming.wakeInTurn()
	}
	a.ackedLength, a.lastAcked = f.length, f.header
	if f.header.Kind == entry.Snapshot {
		a.ackedState.addSnapshot(f.retires, f.header.Time)
		return
	}
	if m := f.marker; m != nil {
		a.ackedState.add(m.batch, f.header)
		a.cache(m.entry, f)
		return
	}
	a.ackedState.addBatch(f.pending, f.header)
	a.cache(f.pending.entry, f)
	a.traffic.storedMessages.Add(int64(f.header.Count))
	a.traffic.storedBytes.Add(int64(len(f.pending.entry.Payload())))
}

func (a *appender) cache(e entry.Entry, f inflight) {
	batch := &brokerapi.StoredBatch{Batch: e.Payload(), AppendTime: f.header.Time, Layout: a.ledger.Layout}
	key := cache.Key{Ledger: a.ledger.ID, Offset: f.header.Offset}
	a.shared.Cache.Put(key, cache.Item{Batch: batch, Entry: f.length - 1})
}
