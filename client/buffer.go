package client

import (
	"context"
	"math/rand/v2"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/quire-mq/quire/internal/record"
)

// A buffer gathers a producer's messages into batches, and accounts for them
// until their callbacks have run. It is all that callers share with the sender.
type buffer struct {
	cfg ProducerConfig
	// news names the partitions that have opened or filled a batch.
	news              *mailbox[int]
	builders, batches sync.Pool
	// topic has the layout that all queued messages are routed by. Only the sender
	// changes it, and holds mu to change the layout.
	topic atomic.Pointer[Topic]
	// unkeyed is set once a message has been offered that may go anywhere.
	unkeyed atomic.Bool

	mu sync.Mutex
	// queues never shrinks. The sender, which alone replaces it, reads it without mu.
	queues []queue
	// sticky is the partition now taking the messages that may go anywhere.
	sticky int
	used   int
	// stranded is how much of used waits for partitions in trouble.
	stranded int
	// changed is closed when there is more room, the layout changes or refusal is set. It
	// is nil unless someone waits for that.
	changed chan struct{}
	// accepted counts the messages, and so is the number of the latest.
	accepted uint64
	flushes  []*flush
	// failure is the first that there has been, and unreported the first that no flush has taken.
	failure, unreported error
	refusal             error
}

func newBuffer(cfg ProducerConfig, topic Topic) *buffer {
	b := &buffer{
		cfg:      cfg,
		news:     newMailbox[int](),
		builders: sync.Pool{New: func() any { return new(record.Builder) }},
		batches:  sync.Pool{New: func() any { return new(batch) }},
		queues:   make([]queue, topic.Partitions),
		sticky:   rand.IntN(topic.Partitions),
	}
	b.topic.Store(&topic)
	return b
}

// add takes a message that was routed by the given layout. It reports false, with
// no error, if the layout has changed since.
func (b *buffer) add(ctx context.Context, layout int32, to destination, r *record.Record, done func(Receipt, error)) (bool, error) {
	if to.partition == anyPartition && !b.unkeyed.Load() {
		b.unkeyed.Store(true)
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	if err := b.awaitRoom(ctx, to); err != nil || layout != b.topic.Load().layout {
		return false, err
	}
	cost := costOf(r)
	b.accepted++
	b.put(to.partition, r, envelope{b.accepted, to, done}, cost)
	b.used += cost
	return true, nil
}

// put appends a message to a batch of a partition, or of anyPartition, and returns that batch.
func (b *buffer) put(partition int, r *record.Record, e envelope, cost int) *batch {
	into := b.batchFor(partition, cost)
	into.add(r, e, cost)
	if into.records.Size() >= b.cfg.BatchBytes {
		b.seal(into.partition)
	}
	return into
}

// awaitRoom admits a message of any size while there is any room, so that small
// messages cannot starve a large one.
func (b *buffer) awaitRoom(ctx context.Context, to destination) error {
	for {
		if b.refusal != nil {
			return b.refusal
		}
		used := b.used
		if to.partition == anyPartition {
			used -= min(b.stranded, b.cfg.BufferBytes)
		}
		if err := ctx.Err(); err != nil || used < b.cfg.BufferBytes {
			return err
		}
		if b.changed == nil && b.cfg.Linger > 0 {
			b.sealAll() // nothing more can join them
		}
		b.awaitChange(ctx)
	}
}

// awaitChange lets go of mu until there is a change or ctx ends.
func (b *buffer) awaitChange(ctx context.Context) {
	if b.changed == nil {
		b.changed = make(chan struct{})
	}
	changed := b.changed
	b.mu.Unlock()
	select {
	case <-changed:
	case <-ctx.Done():
	}
	b.mu.Lock()
}

// batchFor returns an open batch that has room for a message.
func (b *buffer) batchFor(partition, cost int) *batch {
	chosen := partition
	if partition == anyPartition {
		if b.queues[b.sticky].open == nil || b.queues[b.sticky].shunned.Load() {
			b.rotate()
		}
		chosen = b.sticky
	}
	q := &b.queues[chosen]
	if q.open == nil {
		q.open = b.batches.Get().(*batch)
		*q.open = batch{
			partition: chosen,
			opened:    time.Now(),
			records:   b.builders.Get().(*record.Builder),
			numbers:   q.open.numbers[:0],
			callbacks: q.open.callbacks[:0],
			pinned:    q.open.pinned[:0],
		}
		b.news.post(chosen)
	} else if q.open.records.Size()+cost > b.cfg.BatchBytes {
		b.seal(chosen)
		return b.batchFor(partition, cost)
	}
	return q.open
}

// rotate moves on to the next partition that is not shunned.
func (b *buffer) rotate() {
	partitions := b.topic.Load().Partitions
	for i := range partitions {
		if next := (b.sticky + 1 + i) % partitions; !b.queues[next].shunned.Load() {
			b.sticky = next
			return
		}
	}
}

func (b *buffer) seal(partition int) {
	if q := &b.queues[partition]; q.open != nil {
		q.push(q.open)
		q.open = nil
		b.news.post(partition)
	}
}

func (b *buffer) sealAll() {
	for partition := range b.queues {
		b.seal(partition)
	}
}

// takeFull removes a partition's oldest full batch. If there is none, it
// returns when the open batch was opened, or zero if there is none of those.
func (b *buffer) takeFull(partition int) (*batch, time.Time) {
	b.mu.Lock()
	defer b.mu.Unlock()
	switch q := &b.queues[partition]; {
	case len(q.full) > 0:
		return q.pop(), time.Time{}
	case q.open != nil:
		return nil, q.open.opened
	}
	return nil, time.Time{}
}

// take removes the oldest batch, full or not, of a partition that has one.
func (b *buffer) take(partition int) *batch {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.queues[partition].pop()
}

// putBack undoes the taking of a batch.
func (b *buffer) putBack(taken *batch) {
	b.mu.Lock()
	defer b.mu.Unlock()
	q := &b.queues[taken.partition]
	q.full = slices.Insert(q.full, 0, taken)
	q.cost, q.movable = q.cost+taken.cost, q.movable+taken.movable
}

// takeAll removes all of a partition's batches.
func (b *buffer) takeAll(partition int) []*batch {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.queues[partition].popAll()
}

// build encodes a batch that has been taken.
func (b *buffer) build(taken *batch) record.Batch {
	if taken.data != nil {
		// It was withdrawn, and a connection may still be reading it.
		taken.data = slices.Clone(taken.data)
		return taken.data
	}
	var lent bool
	taken.unwritten = new(atomic.Int32)
	if taken.data, lent = taken.records.BuildNoCopy(b.cfg.Compression == CompressionSnappy); !lent {
		b.recycle(taken)
	}
	return taken.data
}

// recycle takes a batch's builder for another, unless it is outsized.
func (b *buffer) recycle(from *batch) {
	if from.records.Size() <= b.cfg.BatchBytes+recordOverhead {
		from.records.Reset()
		b.builders.Put(from.records)
	}
	from.records = nil
}

// finish runs the callbacks of a batch that has its outcome, and forgets it.
func (b *buffer) finish(settled *batch) {
	receipt := Receipt{settled.partition, settled.offset}
	for _, done := range settled.callbacks {
		if done != nil {
			done(receipt, settled.err)
		}
		if receipt.Offset >= 0 {
			receipt.Offset++
		}
	}
	clear(settled.callbacks)
	if settled.records != nil && settled.data != nil && settled.unwritten.Load() == 0 {
		b.recycle(settled)
	}
	settled.data, settled.records = nil, nil
	defer b.batches.Put(settled)

	b.mu.Lock()
	defer b.mu.Unlock()
	if settled.err != nil && settled.cost > 0 { // or else all its messages were shed
		b.noteFailure(settled.first(), settled.err)
	}
	b.used -= settled.cost
	b.wakeWaiters()
	b.advanceFlushes(settled)
}

// refuse turns away all further messages, for the first reason given.
func (b *buffer) refuse(reason error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.refusal == nil {
		b.refusal = reason
		b.wakeWaiters()
	}
}

func (b *buffer) wakeWaiters() {
	if b.changed != nil {
		close(b.changed)
		b.changed = nil
	}
}
