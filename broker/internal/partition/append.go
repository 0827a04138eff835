package partition

// This file follows a batch from Append to its acknowledgement. The caller's goroutine queues it and waits. The owner's
// task checks it (admit), assigns its offset and gives it to the ledger's writer (sendBatch) and, once a quorum
// has confirmed it, makes it readable and answers (acknowledge).

import (
	"cmp"
	"context"
	"slices"
	"sync"
	"time"

	"github.com/quire-mq/quire/broker/internal/cache"
	"github.com/quire-mq/quire/broker/internal/dedup"
	"github.com/quire-mq/quire/broker/internal/entry"
	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/record"
	"github.com/quire-mq/quire/ledger"
)

const (
	// appendOverhead is the memory that an append is counted as taking beside its batch, here and on its way to bookies.
	appendOverhead = 512
	// The owner writes a snapshot of the producers after every snapshotBytes of batches, which bounds what a takeover
	// reads. After a large snapshot, it waits for snapshotRatio times that snapshot's size instead.
	snapshotBytes = 256 << 10
	snapshotRatio = 16
)

// A PendingAppend is a batch on its way to being acknowledged. The append queue's lock guards it while it is queued,
// and after that it belongs to the owner's task.
type PendingAppend struct {
	partition  *Partition
	receivedAt time.Time
	acks       brokerapi.Acks
	layout     int32
	batch      dedup.Batch
	// maxTimestamp is the greatest timestamp of the batch's messages.
	maxTimestamp int64
	// readTo is set only for a conditional append, such as a dead letter. Its producer has read the partition up to
	// this offset. The batch is refused if another conditional batch may lie at or beyond it.
	readTo *int64
	// replaces lists the producer ids to retire before the batch is stored.
	replaces []int64
	// inDoubt is true if the producer says that an earlier attempt may have stored the batch.
	inDoubt bool
	// entry is nil for an append that ConfirmOwnership made.
	entry entry.Entry
	// cost is what the append has taken from the AppendBudget.
	cost int64
	// mayBeStored is true while the batch is in a ledger that may keep it. A failure then has an unknown outcome.
	mayBeStored bool

	// answered is set, and done is closed, once result is set.
	answered bool
	done     chan struct{}
	result   appendResult
}

type appendResult struct {
	offset int64
	err    *fault.Error
	// writer and length let Wait serve Acks_ALL: it waits until each remaining bookie has confirmed length entries of
	// the writer's ledger. writer is nil if there is nothing more to wait for.
	writer *ledger.Writer
	length int64
}

// Append queues a copy of a valid batch, behind those appended before. It waits while the broker has too many bytes
// unacknowledged. The request has the batch, and the conditions of the append that broker.thrift describes. A
// transactional batch comes with its transaction's number.
func (p *Partition) Append(
	ctx context.Context, request *brokerapi.PartitionBatch, maxTimestamp, transaction int64, acks brokerapi.Acks,
) (*PendingAppend, *fault.Error) {
	batch := record.Batch(request.Batch)
	if batch.IsTransactional() && transaction == 0 && !p.removed {
		return nil, p.errMoving() // The caller has seen a resize that has yet to reach this owner.
	}
	pa := &PendingAppend{
		partition:  p,
		receivedAt: time.Now(),
		acks:       acks,
		layout:     request.Layout,
		batch:      dedup.Describe(batch, transaction),
		readTo:     request.ReadTo,
		replaces:   request.Replaces,
		inDoubt:    request.InDoubt,
		cost:       int64(len(batch) + appendOverhead),
		done:       make(chan struct{}),
	}
	pa.maxTimestamp, pa.batch.MayReturn = maxTimestamp, request.MayReturn //mutant:kafka-producer
	if err := p.shared.AppendBudget.Acquire(ctx, pa.cost); err != nil {
		return nil, p.errMoving()
	}
	if transaction == 0 {
		pa.entry = entry.New(p.shared.Mirror.Format(), batch)
	} else {
		// A transactional id keeps its producer id for ever, and its epoch tells a retry from a new batch.
		pa.entry, pa.batch.MayReturn = entry.NewInTransaction(transaction, batch), true
	}
	p.appends.add(pa)
	p.owning.wakeNow()
	return pa, nil
}

// ConfirmOwnership queues an append of nothing, which succeeds only if no later owner has fenced this one. It is for a
// broker that cannot ask the metastore.
func (p *Partition) ConfirmOwnership() *PendingAppend {
	pa := &PendingAppend{partition: p, receivedAt: time.Now(), done: make(chan struct{})}
	pa.batch.Producer = -1
	p.appends.add(pa)
	p.owning.wakeNow()
	return pa
}

func (pa *PendingAppend) isOwnershipCheck() bool { return pa.entry == nil }

// Wait returns the batch's first offset once as many bookies have confirmed it as its acks setting requires. The offset
// is -1 for Acks_NONE and Acks_ONE.
func (pa *PendingAppend) Wait(ctx context.Context) (int64, *fault.Error) {
	select {
	case <-pa.done:
	case <-ctx.Done():
	}
	// If both are ready, the answer wins.
	select {
	case <-pa.done:
	default:
		return -1, errShuttingDown()
	}
	switch r := pa.result; {
	case r.err != nil && r.err.Code == fault.ProducerExpired && pa.inDoubt:
		offset, err := pa.partition.findExpiredBatch(ctx, pa.batch, r.err)
		return pa.reportedOffset(offset), err
	case r.err != nil:
		return -1, r.err
	case pa.acks == brokerapi.Acks_ALL && r.writer != nil && r.writer.AwaitMembers(ctx, r.length) != nil:
		return -1, errShuttingDown()
	}
	return pa.result.offset, nil
}

func errShuttingDown() *fault.Error {
	return fault.Unknown(fault.New(fault.NotOwner, "the broker is shutting down"))
}

// An appendQueue passes appends from their callers to the owner. The AppendBudget bounds it.
type appendQueue struct {
	mu     sync.Mutex
	queued []*PendingAppend
	// refusal fails each new append at once, so that a stalled partition does not use up the budget of the others.
	refusal *fault.Error
}

func (q *appendQueue) add(pa *PendingAppend) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.refusal != nil {
		pa.fail(q.refusal)
		return
	}
	q.queued = append(q.queued, pa)
}

func (q *appendQueue) takeAll() []*PendingAppend {
	q.mu.Lock()
	defer q.mu.Unlock()
	queued := q.queued
	q.queued = nil
	return queued
}

// putBack returns appends to the front of the queue.
func (q *appendQueue) putBack(appends []*PendingAppend) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.queued = slices.Concat(appends, q.queued)
}

// markNotStored records that no ledger will keep any of the queued appends.
func (q *appendQueue) markNotStored() {
	q.mu.Lock()
	defer q.mu.Unlock()
	for _, pa := range q.queued {
		pa.mayBeStored = false
	}
}

// refuse fails the queued appends, and all that come until accept is called.
func (q *appendQueue) refuse(err *fault.Error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	for _, pa := range q.queued {
		pa.fail(err)
	}
	q.queued = nil
	q.refusal = err
}

func (q *appendQueue) accept() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.refusal = nil
}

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

// reportedOffset hides the offset from a producer that asked for less than the quorum.
func (pa *PendingAppend) reportedOffset(offset int64) int64 {
	if pa.acks == brokerapi.Acks_NONE || pa.acks == brokerapi.Acks_ONE {
		return -1
	}
	return offset
}

// answer gives Wait its result. Only the first call has any effect.
func (pa *PendingAppend) answer(result appendResult) {
	if !pa.answered {
		pa.answered, pa.result = true, result
		close(pa.done)
	}
}

// finish answers, and returns the append's cost to the budget. It is called once for each append.
func (pa *PendingAppend) finish(result appendResult) {
	pa.answer(result)
	pa.partition.shared.AppendBudget.Release(pa.cost)
}

func (pa *PendingAppend) fail(err *fault.Error) {
	if pa.mayBeStored {
		err = fault.Unknown(err)
	}
	if !pa.isOwnershipCheck() {
		pa.partition.shared.Metrics.failures.WithLabelValues(fault.Label(err.Code)).Inc()
	}
	pa.finish(appendResult{err: err})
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
