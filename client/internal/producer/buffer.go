package producer

import (
	"cmp"
	"context"
	"iter"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/quire-mq/quire/client/internal/conn"
	"github.com/quire-mq/quire/client/internal/errs"
	"github.com/quire-mq/quire/internal/record"
	"github.com/quire-mq/quire/internal/wake"
)

// A buffer gathers messages into batches, and accounts for them until their callbacks have run.
type buffer struct {
	cfg Config
	// changed tells the sender which partitions have opened or sealed a batch.
	changed           *wake.Mailbox[int]
	builders, batches sync.Pool
	// topic has the layout that all queued messages are routed by. Only the sender changes it, and it holds mu to change
	// the layout.
	topic atomic.Pointer[conn.Topic]
	// sawMovable is set once a movable message has been offered.
	sawMovable atomic.Bool
	// Callers wait on these for room in the buffer. Movable messages (see failover.go) have a higher limit, so their
	// callers wait on a separate signal.
	room, movableRoom wake.Signal

	mu sync.Mutex
	// queues never shrinks. The sender, which alone replaces it, reads it without mu.
	queues []queue
	// sticky is the partition that now takes the movable messages.
	sticky int
	// used sums costOf over the messages whose callbacks have yet to run. stuck is the part of that total which waits
	// for unhealthy partitions.
	used, stuck int
	// blocked is set if a caller has found no room since room was last made.
	blocked bool
	// accepted counts the messages, and so is the number of the latest.
	accepted uint64
	flushes  flushes
	// closed is the error that further messages get. It is nil while the buffer is open.
	closed error
}

func newBuffer(cfg Config, topic conn.Topic, wakeSender wake.Signal) *buffer {
	b := &buffer{
		cfg:         cfg,
		changed:     wake.NewMailbox[int](wakeSender),
		builders:    sync.Pool{New: func() any { return new(record.Builder) }},
		batches:     sync.Pool{New: func() any { return new(batch) }},
		room:        wake.NewSignal(),
		movableRoom: wake.NewSignal(),
		queues:      make([]queue, topic.Partitions),
		sticky:      rand.IntN(topic.Partitions),
	}
	b.topic.Store(&topic)
	return b
}

// add takes a message that was routed by the given layout. It reports false, with no error, if the layout has changed.
func (b *buffer) add(ctx context.Context, layout int32, to Destination, r *record.Record, done Callback) (bool, error) {
	movable := to.Partition == anyPartition
	if movable && !b.sawMovable.Load() {
		b.sawMovable.Store(true)
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	if err := b.awaitRoom(ctx, movable); err != nil || layout != b.topic.Load().Layout {
		return false, err
	}
	cost := costOf(r)
	b.accepted++
	b.put(to.Partition, r, &messageInfo{b.accepted, to, done}, cost)
	b.used += cost
	return true, nil
}

// awaitRoom waits, with mu released, until the buffer is below its limit. It ignores the new message's size, so that
// small messages cannot starve a large one.
func (b *buffer) awaitRoom(ctx context.Context, movable bool) error {
	for waited := false; ; waited = true {
		used, room := b.used, b.room
		if movable {
			used, room = used-min(b.stuck, b.cfg.BufferBytes), b.movableRoom
		}
		err := b.closed
		if err == nil {
			err = ctx.Err()
		}
		if err != nil || used < b.cfg.BufferBytes {
			if waited {
				room.Notify() // the next caller may have room too
			}
			return err
		}
		if !b.blocked && b.cfg.Linger > 0 {
			b.sealAll() // nothing more can join the open batches
		}
		b.blocked = true
		room.WaitUnlocked(ctx, &b.mu)
	}
}

func (b *buffer) wakeCallers() {
	if b.blocked {
		b.blocked = false
		b.room.Notify()
		b.movableRoom.Notify()
	}
}

// put appends a message to a batch of a partition, or of anyPartition, and returns that batch.
func (b *buffer) put(partition int, r *record.Record, info *messageInfo, cost int) *batch {
	into := b.batchFor(partition, cost)
	into.add(r, info, cost)
	if into.records.Size() >= b.cfg.BatchBytes {
		b.seal(into.partition)
	}
	return into
}

// batchFor returns an open batch that has room for a message.
func (b *buffer) batchFor(partition, cost int) *batch {
	chosen := partition
	if partition == anyPartition {
		if b.queues[b.sticky].open == nil || b.queues[b.sticky].avoided.Load() {
			b.rotateSticky()
		}
		chosen = b.sticky
	}
	q := &b.queues[chosen]
	if q.open == nil {
		q.open = b.batches.Get().(*batch)
		*q.open = batch{
			partition: chosen,
			openedAt:  time.Now(),
			records:   b.builders.Get().(*record.Builder),
			numbers:   q.open.numbers[:0],
			callbacks: q.open.callbacks[:0],
			pinned:    q.open.pinned[:0],
		}
		b.changed.Post(chosen)
	} else if q.open.records.Size()+cost > b.cfg.BatchBytes {
		b.seal(chosen)
		return b.batchFor(partition, cost)
	}
	return q.open
}

// rotateSticky moves on to the next partition that is not avoided.
func (b *buffer) rotateSticky() {
	partitions := b.topic.Load().Partitions
	for i := range partitions {
		if next := (b.sticky + 1 + i) % partitions; !b.queues[next].avoided.Load() {
			b.sticky = next
			return
		}
	}
}

func (b *buffer) seal(partition int) {
	if q := &b.queues[partition]; q.open != nil {
		q.push(q.open)
		q.open = nil
		b.changed.Post(partition)
	}
}

func (b *buffer) sealAll() {
	for partition := range b.queues {
		b.seal(partition)
	}
}

// take removes a partition's oldest batch. A batch that is still open is taken only if ready returns true. Otherwise
// take returns nil, and reports that a batch is waiting.
func (b *buffer) take(partition int, ready func(openedAt time.Time) bool) (_ *batch, waiting bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	q := &b.queues[partition]
	if len(q.sealed) == 0 && q.open != nil {
		if !ready(q.open.openedAt) {
			return nil, true
		}
		q.open.partial = true
	}
	return q.pop(), false
}

// putBack undoes take.
func (b *buffer) putBack(taken *batch) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.queues[taken.partition].insert(0, taken)
}

// takeAll removes all of a partition's batches.
func (b *buffer) takeAll(partition int) []*batch {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.queues[partition].popAll()
}

// putBackAll returns batches to the head of their partition's queue, and seals its open batch.
func (b *buffer) putBackAll(partition int, taken []*batch) {
	b.mu.Lock()
	defer b.mu.Unlock()
	q := &b.queues[partition]
	for _, next := range append(taken, q.popAll()...) {
		q.push(next)
	}
}

// encode returns the bytes of a batch that has been taken.
func (b *buffer) encode(taken *batch) record.Batch {
	if taken.data != nil {
		// It was sent before and put back, and a connection may still be reading it.
		taken.data = slices.Clone(taken.data)
		return taken.data
	}
	data, shared := taken.records.BuildNoCopy(b.cfg.Codec)
	taken.data = data
	taken.unwritten = new(atomic.Int32)
	if !shared {
		b.recycleBuilder(taken)
	}
	return data
}

// recycleBuilder frees a batch's builder for another batch, unless an outsized message has grown it.
func (b *buffer) recycleBuilder(from *batch) {
	if from.records.Size() <= b.cfg.BatchBytes+recordOverhead {
		from.records.Reset()
		b.builders.Put(from.records)
	}
	from.records = nil
}

// finish runs the callbacks of a batch that has its outcome, and frees its room.
func (b *buffer) finish(completed *batch) {
	offset := completed.offset
	for _, callback := range completed.callbacks {
		if callback != nil {
			callback.Done(completed.partition, offset, completed.err)
		}
		if offset >= 0 {
			offset++
		}
	}
	clear(completed.callbacks)
	if completed.records != nil && completed.data != nil && completed.unwritten.Load() == 0 {
		b.recycleBuilder(completed)
	}
	completed.data, completed.records = nil, nil
	defer b.batches.Put(completed)

	b.mu.Lock()
	defer b.mu.Unlock()
	if completed.err != nil && completed.cost > 0 { // with no cost, its messages were all copied elsewhere
		b.flushes.fail(completed.first(), completed.err)
	}
	b.used -= completed.cost
	b.wakeCallers()
	b.flushes.advance(completed)
}

// close turns away all further messages, for the first reason given.
func (b *buffer) close(reason error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.closed = cmp.Or(b.closed, reason)
	b.wakeCallers()
}

func (b *buffer) closeReason() error {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.closed
}

// reportLoss tells the flushes that acknowledged messages were lost, which concerns them all.
func (b *buffer) reportLoss(format string, args ...any) {
	b.mu.Lock()
	defer b.mu.Unlock()
	b.flushes.fail(0, errs.New(errs.Lost, format, args...))
}

func (b *buffer) flush(ctx context.Context) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	// Once a failure has been reported, no later flush returns nil: the failed message may have been this caller's.
	earlier := b.flushes.firstFailure
	f := b.startFlush()
	for f.costLeft > 0 && ctx.Err() == nil {
		f.done.WaitUnlocked(ctx, &b.mu)
	}
	switch {
	case f.costLeft > 0:
		b.flushes.abandon(f)
		return errs.WrapUnknown(ctx.Err())
	case f.failure == nil && earlier != nil:
		return errs.New(errs.FailedEarlier, "%v: %v", errs.FailedEarlier, earlier)
	}
	return f.failure
}

func (b *buffer) startFlush() *flush {
	f := &flush{last: b.accepted, costLeft: b.used, done: wake.NewSignal(), failure: b.flushes.unreported}
	b.flushes.unreported = nil
	if f.costLeft > 0 {
		b.sealAll()
		b.flushes.waiting = append(b.flushes.waiting, f)
	}
	return f
}

// A flush waits for the messages that were accepted before it began. No batch mixes them with later messages.
type flush struct {
	// last is the number of the last message that it waits for. costLeft is the cost of those yet to finish.
	last     uint64
	costLeft int
	done     wake.Signal
	// failure is the error that this flush is to report.
	failure error
}

// flushes tracks the waiting Flush calls, and makes sure that one of them, or a later one, reports each failure. The
// buffer's mutex guards it.
type flushes struct {
	waiting []*flush
	// firstFailure is the producer's first failure ever. unreported is the first failure that no flush has been given.
	firstFailure, unreported error
}

// fail gives a message's failure to every flush that waits for it, or else keeps it for the next.
func (fs *flushes) fail(number uint64, err error) {
	fs.firstFailure = cmp.Or(fs.firstFailure, err)
	awaited := false
	for _, f := range fs.waiting {
		if number <= f.last {
			f.failure = cmp.Or(f.failure, err)
			awaited = true
		}
	}
	if !awaited {
		fs.unreported = cmp.Or(fs.unreported, err)
	}
}

// advance counts a batch whose callbacks have run, and ends the flushes that waited only for it.
func (fs *flushes) advance(finished *batch) {
	fs.waiting = slices.DeleteFunc(fs.waiting, func(f *flush) bool {
		if finished.first() <= f.last {
			f.costLeft -= finished.cost
		}
		if f.costLeft == 0 {
			f.done.Notify()
		}
		return f.costLeft == 0
	})
}

// abandon forgets a flush whose caller has given up, and keeps its failure for the next.
func (fs *flushes) abandon(f *flush) {
	fs.waiting = slices.DeleteFunc(fs.waiting, func(other *flush) bool { return other == f })
	fs.unreported = cmp.Or(f.failure, fs.unreported)
}

// between reports whether a flush waits for the earlier of two messages and not for the later.
func (fs *flushes) between(earlier, later uint64) bool {
	return slices.ContainsFunc(fs.waiting, func(f *flush) bool { return earlier <= f.last && f.last < later })
}

// These bound what a record and each of its headers add to their bytes in a batch.
const (
	recordOverhead = 32
	headerOverhead = 8
)

// costOf is what a message counts for against the buffer's size.
func costOf(r *record.Record) int { return r.Size() + recordOverhead + headerOverhead*len(r.Headers) }

// A batch is messages that are stored together or not at all.
type batch struct {
	partition int
	openedAt  time.Time
	cost      int
	// partial is set if the batch was still open when the sender took it.
	partial bool

	// The messages are in records until the batch is encoded, and then in data. If data shares its memory with records,
	// records is kept too.
	records *record.Builder
	data    record.Batch
	// unwritten counts the requests that carry this batch's data and have yet to be written to a socket. The memory of
	// records is reused only if the count is 0.
	unwritten *atomic.Int32

	// numbers and callbacks have an element for each message. The numbers rise.
	numbers   []uint64
	callbacks []Callback
	// pinned lists the indexes of the messages whose callers chose this partition.
	pinned []int32

	// movable counts the movable messages, and firstMovable and lastMovable are the numbers of the first and last.
	movable                   int
	firstMovable, lastMovable uint64
	// movedAt is when those messages first left an unhealthy partition, or zero if they have not.
	movedAt time.Time
	// inDoubt is set if the movable messages may already be stored in a partition that they have left. Such a batch holds
	// no other messages.
	inDoubt bool
	// mayHaveBeenRead is set if the messages may have been stored under a layout that a restore has undone. Consumers
	// may have seen them there, so a failure has an unknown outcome.
	mayHaveBeenRead bool
	// duplicated is set once the movable messages have been copied elsewhere. The copies take their callbacks and cost.
	duplicated bool

	// offset and err are the outcome.
	offset int64
	err    error
}

// A messageInfo is what the producer keeps of a message beside its record.
type messageInfo struct {
	// number is the message's place in the order in which the producer accepted them, from 1.
	number uint64
	to     Destination
	done   Callback
}

// A message is a record and its messageInfo, unpacked from one batch to be put in another.
type message struct {
	record.Record
	messageInfo
	from *batch
}

func (b *batch) first() uint64    { return b.numbers[0] }
func (b *batch) last() uint64     { return b.numbers[len(b.numbers)-1] }
func (b *batch) hasMovable() bool { return b.movable > 0 }

// failure returns the error for messages of the batch that fail, although their last attempts stored nothing.
func (b *batch) failure(cause error) error {
	if b.inDoubt || b.mayHaveBeenRead {
		return errs.WrapUnknown(cause)
	}
	return errs.WrapNotStored(cause)
}

func (b *batch) add(r *record.Record, info *messageInfo, cost int) {
	if info.to.Pinned {
		b.pinned = append(b.pinned, int32(len(b.callbacks)))
	} else if info.to.Partition == anyPartition {
		b.movable++
		b.firstMovable, b.lastMovable = cmp.Or(b.firstMovable, info.number), info.number
	}
	b.records.Add(*r)
	b.track(info, cost)
}

func (b *batch) track(info *messageInfo, cost int) {
	b.numbers = append(b.numbers, info.number)
	b.callbacks = append(b.callbacks, info.done)
	b.cost += cost
}

// decode yields the records of a batch that is in no queue.
func (b *batch) decode() iter.Seq2[record.Record, error] {
	if b.data == nil {
		return b.records.Build(record.Uncompressed).Records()
	}
	return b.data.Records()
}

// unpack returns the messages of a batch that is in no queue, other than any that have been duplicated.
func (b *batch) unpack() (messages []message, err error) {
	index := -1
	for r, err := range b.decode() {
		if err != nil {
			return nil, err
		}
		index++
		_, pinned := slices.BinarySearch(b.pinned, int32(index))
		to := Destination{b.partition, pinned}
		if r.Key == nil && !pinned {
			if b.duplicated {
				continue
			}
			if b.hasMovable() { // or else a partitioner placed it
				to.Partition = anyPartition
			}
		}
		messages = append(messages, message{r, messageInfo{b.numbers[index], to, b.callbacks[index]}, b})
	}
	return messages, nil
}

// split copies the movable messages with numbers above after to one batch, and the rest to another. Either is nil if it
// would be empty. If b cannot be decoded, it is returned whole as rest, and the broker will refuse it with the reason.
func (b *batch) split(after uint64) (moving, rest *batch) {
	messages, err := b.unpack()
	if err != nil {
		return nil, b
	}
	for _, m := range messages {
		part := &rest
		if m.to.Partition == anyPartition && m.number > after {
			part = &moving
		}
		if *part == nil {
			*part = &batch{
				partition: b.partition, openedAt: b.openedAt, movedAt: b.movedAt, inDoubt: b.inDoubt,
				mayHaveBeenRead: b.mayHaveBeenRead, records: new(record.Builder),
			}
		}
		(*part).add(&m.Record, &m.messageInfo, costOf(&m.Record))
	}
	return moving, rest
}

// A queue holds the batches of one partition that the sender has yet to take.
type queue struct {
	sealed []*batch
	open   *batch
	// cost and movable are summed over the sealed batches.
	cost, movable int
	// avoided is set while new movable messages should go to other partitions.
	avoided atomic.Bool
}

// insert adds a batch that takes no more messages.
func (q *queue) insert(index int, b *batch) {
	q.sealed = slices.Insert(q.sealed, index, b)
	q.cost += b.cost
	q.movable += b.movable
}

func (q *queue) push(b *batch) { q.insert(len(q.sealed), b) }

func (q *queue) pop() (oldest *batch) {
	if len(q.sealed) == 0 {
		oldest, q.open = q.open, nil
		return oldest
	}
	oldest, q.sealed[0] = q.sealed[0], nil
	q.sealed = q.sealed[1:]
	q.cost -= oldest.cost
	q.movable -= oldest.movable
	return oldest
}

func (q *queue) popAll() (all []*batch) {
	for b := q.pop(); b != nil; b = q.pop() {
		all = append(all, b)
	}
	return all
}
