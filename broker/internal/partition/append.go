package partition

// This file follows a batch from Append to its acknowledgement. The caller's goroutine queues it and waits. The owner's
// goroutine checks it (admit), stamps it and gives it to the ledger's writer (store, send) and, once a quorum has
// confirmed it, makes it readable and answers (acknowledge).

import (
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
	// A snapshot of the producers recurs after snapshotBytes of batches, which bounds what a takeover reads, or after
	// snapshotRatio times its own size if that is more.
	snapshotBytes = 256 << 10
	snapshotRatio = 16
)

// A PendingAppend is a batch on its way to being acknowledged. The append queue's lock guards it while it is queued,
// and after that it belongs to the owner's goroutine.
type PendingAppend struct {
	partition  *Partition
	receivedAt time.Time
	acks       brokerapi.Acks
	layout     int32
	batch      dedup.Batch
	// readTo is nil unless the append is conditional, as a queue's dead letters are. The batch is then refused if another
	// conditional batch may lie at this offset or beyond.
	readTo *int64
	// replaces lists the producer ids to retire before the batch is stored.
	replaces []int64
	// inDoubt is true if the producer says that an earlier attempt may have stored the batch.
	inDoubt bool
	// entry is nil for an append that only confirms ownership.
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
// unacknowledged. The request gives the conditions of the append, as broker.thrift describes them.
func (p *Partition) Append(
	ctx context.Context, batch record.Batch, request *brokerapi.PartitionBatch, acks brokerapi.Acks,
) (*PendingAppend, *fault.Error) {
	pa := &PendingAppend{
		partition:  p,
		receivedAt: time.Now(),
		acks:       acks,
		layout:     request.Layout,
		batch:      dedup.Describe(batch),
		readTo:     request.ReadTo,
		replaces:   request.Replaces,
		inDoubt:    request.InDoubt,
		cost:       int64(len(batch) + appendOverhead),
		done:       make(chan struct{}),
	}
	if err := p.shared.AppendBudget.Acquire(ctx, pa.cost); err != nil {
		return nil, p.errMoving()
	}
	pa.entry = entry.New(batch)
	p.appends.add(pa)
	p.wake.Notify()
	return pa, nil
}

// ConfirmOwnership queues an append of nothing, which succeeds only if no later owner has fenced this one. It is for a
// broker that cannot ask the metastore.
func (p *Partition) ConfirmOwnership() *PendingAppend {
	pa := &PendingAppend{partition: p, receivedAt: time.Now(), done: make(chan struct{})}
	pa.batch.Producer = -1
	p.appends.add(pa)
	p.wake.Notify()
	return pa
}

// Wait returns the batch's first offset once it is as safe as its acks ask. The offset is -1 if they ask for less than
// the quorum.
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

// An appender writes one ledger, on the owner's goroutine.
type appender struct {
	*owner
	ledger *metaapi.Ledger
	writer *ledger.Writer

	// sent is the partition's state as it will be once every entry in flight is acknowledged.
	sent partitionState
	// length counts the entries sent, and acked those acknowledged. The headers are those of the last of each.
	length, acked       int64
	lastSent, lastAcked entry.Header
	inflights           []inflight
	// snapshotDue is the ledger's size at which the next snapshot is written.
	snapshotDue int64
	unsynced    syncWindow
}

// An inflight is something that acknowledge completes once the ledger's first length entries are acknowledged. It is
// either an entry that has been sent, or an append that has no entry of its own but whose answer must wait for those
// entries, such as a repeated batch.
type inflight struct {
	length int64
	// header is the entry's. If there is no entry its Kind is 0, and for a repeated batch its Offset is where the batch
	// was first stored.
	header entry.Header
	// pending is nil for a snapshot. If refusal is set, that is its answer.
	pending *PendingAppend
	refusal *fault.Error
	// retires lists the producer ids that a snapshot retires.
	retires []int64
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
	s.producers.Record(pa.batch, header.Offset, header.Time)
	s.nextOffset = header.End()
	if pa.readTo != nil {
		s.conditionalEnd = s.nextOffset
	}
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
	a := &appender{owner: o, ledger: l, sent: o.stored}
	a.writer = o.shared.Ledgers.NewWriter(l, func() { o.wake.Notify() })
	a.sent.producers = o.stored.producers.Clone()
	a.lastSent.LedgerOffset = a.sent.nextOffset
	a.sendSnapshot(nil)
	return a
}

// run writes the ledger until it is time for another, or to hand over. At that point it admits no more appends, and
// returns once those in flight are acknowledged. If the ledger loses its quorum, it returns at once and without an
// error, leaving entries unacknowledged. next is the next ledger, if that has been opened.
func (a *appender) run(ctx context.Context) (next *metaapi.Ledger, err error) {
	roll := newRoller(a)
	defer roll.timer.Stop()
	termEnded := a.term.Done()
	for {
		progress := a.writer.Progress()
		a.acknowledge(progress)
		switch {
		case progress.Fenced:
			return nil, errFenced
		case progress.Remaining < int(a.ledger.Quorum):
			return next, nil
		case a.term.Err() == nil && next == nil:
			a.admit()
			roll.startIfDue(ctx, progress)
		case len(a.inflights) == 0:
			return next, nil
		}

		select {
		case <-a.wake:
		case <-a.metadataChanged:
			roll.reviewDue = true
		case <-roll.timer.C:
			roll.reviewDue = true
		case result := <-a.opening:
			if next, err = roll.opened(result); err != nil {
				return nil, err
			}
		case <-termEnded:
			termEnded = nil
		case <-ctx.Done():
			return nil, context.Cause(ctx)
		}
	}
}

// admit checks each queued append, and stores it, refuses it or answers it as a repeat.
func (a *appender) admit() {
	appends := a.appends.takeAll()
	if a.ledger.Buffered && len(appends) > 0 {
		// New sync limits apply as soon as they are known, and not only from the next ledger.
		a.unsynced.topic = a.topic()
	}
	for i, pa := range appends {
		if a.sent.nextOffset+int64(pa.batch.Count) > a.ledger.OffsetLimit {
			a.appends.putBack(appends[i:])
			return
		}
		verdict := a.sent.producers.Check(pa.batch)
		switch {
		case pa.entry == nil:
			a.answerIfStillOwner(pa, nil)
		case verdict.Kind == dedup.Repeat:
			// The first copy may still be in flight, so the repeat waits for every entry that is.
			first := entry.Header{Offset: verdict.Offset}
			a.inflights = append(a.inflights, inflight{length: a.length, header: first, pending: pa})
			a.shared.Metrics.repeats.Inc()
			a.wake.Notify()
		case a.hasWrongLayout(pa, verdict):
			pa.fail(a.errLayout(pa))
		case verdict.Kind != dedup.Fresh:
			a.answerIfStillOwner(pa, a.errProducer(pa.batch, verdict))
		case pa.readTo != nil && *pa.readTo < a.sent.conditionalEnd:
			// This refusal also waits for the entries in flight, so the producer can then read what it has missed.
			a.answerIfStillOwner(pa, fault.New(fault.OutOfSequence,
				"%s may have another conditional batch at offset %d or later", a.name, *pa.readTo))
		default:
			a.store(pa)
		}
	}
}

// answerIfStillOwner delays an answer that could be false from a deposed owner. It waits until one more entry is
// acknowledged, which shows that the ledger is not fenced, and sends a snapshot if no entry is in flight.
func (a *appender) answerIfStillOwner(pa *PendingAppend, refusal *fault.Error) {
	if a.acked == a.length {
		a.sendSnapshot(nil)
	}
	a.inflights = append(a.inflights, inflight{length: a.length, pending: pa, refusal: refusal})
}

// store sends a batch, with any snapshots that are due around it.
func (a *appender) store(pa *PendingAppend) {
	// The snapshot that retires ids goes first, so that no later owner has the batch without it.
	if slices.ContainsFunc(pa.replaces, a.sent.producers.Accepts) {
		a.sendSnapshot(pa.replaces)
	}
	pa.mayBeStored = true
	a.advanceTime()
	header := a.send(entry.Batch, pa.batch.Count, pa.entry)
	a.inflights = append(a.inflights, inflight{length: a.length, header: header, pending: pa})
	a.sent.addBatch(pa, header)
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
	a.sent.addSnapshot(retires, a.appendTime)
	e := a.snapshotEntry(a.sent.producers.Snapshot())
	a.lastSent.LastSnapshot = a.length
	header := a.send(entry.Snapshot, 0, e)
	a.inflights = append(a.inflights, inflight{length: a.length, header: header, retires: retires})
	a.snapshotDue = header.LedgerBytes + max(snapshotBytes, snapshotRatio*int64(len(e)))
}

// advanceTime brings the append time up to the cluster time, unless that has gone back.
func (o *owner) advanceTime() { o.appendTime = max(o.appendTime, o.shared.Clock.Now().UnixMilli()) }

// send stamps an entry as the ledger's next, and gives it to the writer.
func (a *appender) send(kind entry.Kind, count int32, e entry.Entry) entry.Header {
	h := a.lastSent
	h.Kind, h.Count = kind, count
	h.Offset, h.Time = a.sent.nextOffset, a.appendTime
	h.LedgerBytes += int64(len(e))
	// LedgerTime is the time of the ledger's first batch. It follows each entry until a batch has moved the offset on.
	if h.Offset == h.LedgerOffset {
		h.LedgerTime = h.Time
	}
	e.Stamp(h)
	// The first snapshot is always synced, because earlier ledgers may be trimmed once it is acknowledged.
	var syncWithin time.Duration
	if a.ledger.Buffered && a.length > 0 {
		syncWithin = a.unsynced.add(count, len(e))
	}
	a.writer.Append(e, syncWithin)
	a.length++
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
	if t := w.topic; t.SyncCount > 0 && w.messages >= t.SyncCount || t.SyncBytes > 0 && w.bytes >= t.SyncBytes {
		w.messages, w.bytes = 0, 0
		return 0
	}
	return time.Duration(w.topic.SyncIntervalMs) * time.Millisecond
}

// acknowledge makes what a quorum has confirmed readable, and only then answers its producers, so that they can read
// what they have written.
func (a *appender) acknowledge(progress ledger.Progress) {
	n := 0
	for ; n < len(a.inflights) && a.inflights[n].length <= progress.Acked; n++ {
		if f := a.inflights[n]; f.isEntry() {
			a.apply(f)
		}
	}
	if n > 0 {
		a.log.extend(span{a.ledger.ID, a.ledger.Layout, extentOf(a.acked, a.lastAcked)})
	}
	for _, f := range a.inflights[:n] {
		if pa := f.pending; f.refusal != nil {
			pa.fail(f.refusal)
		} else if pa != nil {
			a.shared.Metrics.ackSeconds.Observe(time.Since(pa.receivedAt).Seconds())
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

// apply moves the stored state past an acknowledged entry, and caches its batch.
func (a *appender) apply(f inflight) {
	if a.acked == 0 {
		// This is the ledger's first entry, which is a snapshot. It shows that the ledger takes writes, and it lets the
		// earlier ledgers be trimmed without losing the producers' state.
		a.endStall()
		a.lastSnapshotted.Store(a.ledger.ID)
		a.trimDue.Notify()
	}
	a.acked, a.lastAcked = f.length, f.header
	if f.header.Kind == entry.Snapshot {
		a.stored.addSnapshot(f.retires, f.header.Time)
		return
	}
	a.stored.addBatch(f.pending, f.header)
	batch := &brokerapi.StoredBatch{Batch: f.pending.entry.Payload(), AppendTime: f.header.Time, Layout: a.ledger.Layout}
	key := cache.Key{Ledger: a.ledger.ID, Offset: f.header.Offset}
	a.shared.Cache.Put(key, cache.Item{Batch: batch, Entry: f.length - 1})
	a.traffic.storedMessages.Add(int64(f.header.Count))
	a.traffic.storedBytes.Add(int64(len(batch.Batch)))
}

// reportedOffset hides the offset from a producer that asked for less than the quorum.
func (pa *PendingAppend) reportedOffset(offset int64) int64 {
	if pa.acks == brokerapi.Acks_NONE || pa.acks == brokerapi.Acks_ONE {
		return -1
	}
	return offset
}

// answer gives Wait a result, unless it has had one.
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
	if pa.entry != nil {
		pa.partition.shared.Metrics.failures.WithLabelValues(fault.Label(err.Code)).Inc()
	}
	pa.finish(appendResult{err: err})
}

// hasWrongLayout reports whether an append that is not a repeat must be refused for its layout. Layout 0 means that the
// producer named none, and is never wrong. A later layout than the partition's is always wrong: either the owner is
// behind, or a restore has undone that layout. An earlier layout is wrong unless the producer has expired. Such a batch
// may have been stored, and a refusal for its layout would tell the producer that it was not.
func (p *Partition) hasWrongLayout(pa *PendingAppend, verdict dedup.Verdict) bool {
	return pa.layout > p.layout || pa.layout != 0 && pa.layout < p.layout && verdict.Kind != dedup.Expired
}

// errLayout refuses an append that has the wrong layout. A batch of an earlier layout can never be stored now that the
// cut is committed, so even a deposed owner may say so.
func (p *Partition) errLayout(pa *PendingAppend) *fault.Error {
	if pa.layout > p.layout {
		return fault.New(fault.Unavailable, "%s has layout %d, and has yet to reach %d", p.name, p.layout, pa.layout)
	}
	return fault.New(fault.WrongLayout, "%s has been resized to layout %d, from %d", p.name, p.layout, pa.layout)
}

// errProducer refuses a batch that is Expired or OutOfSequence.
func (p *Partition) errProducer(batch dedup.Batch, verdict dedup.Verdict) *fault.Error {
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
	for {
		for _, pa := range o.appends.takeAll() {
			verdict := o.stored.producers.Check(pa.batch)
			switch {
			case pa.entry == nil:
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
		select {
		case <-o.wake:
		case <-o.term.Done():
			return o.term.Err()
		}
	}
}
