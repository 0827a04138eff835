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

// anyPartition leaves the choice to the buffer.
const anyPartition = -1

// These bound what a record and each of its headers add to their bytes in a batch.
const (
	recordOverhead = 32
	headerOverhead = 8
)

// A batch is messages that are stored together or not at all.
type batch struct {
	partition int
	layout    int32
	// serial orders a producer's batches by when they were opened.
	serial uint64
	opened time.Time
	// records is nil once the batch has been built.
	records   *record.Builder
	callbacks []func(Receipt, error)
	cost      int
	// early says that the batch was taken before it was full.
	early bool

	offset int64
	err    error
}

// A queue holds the batches of one partition that the sender has yet to take.
type queue struct {
	full []*batch
	open *batch
	// troubled steers messages that may go anywhere to other partitions.
	troubled atomic.Bool
}

type flush struct {
	// It waits for the batches up to this serial.
	serial uint64
	left   int
	done   chan struct{}
}

// A buffer gathers a producer's messages into batches, and accounts for them
// until their callbacks have run. It is all that callers share with the sender.
type buffer struct {
	cfg ProducerConfig
	// news names the partitions that have opened or filled a batch.
	news              *mailbox[int]
	builders, batches sync.Pool

	mu     sync.Mutex
	queues []queue
	// sticky is the partition now taking the messages that may go anywhere.
	sticky int
	used   int
	// room is closed when used falls. It is nil unless someone waits for that.
	room      chan struct{}
	serial    uint64
	unsettled int
	flushes   []*flush
	// failure is the first since the last flush.
	failure error
	refusal error
}

func newBuffer(cfg ProducerConfig, partitions int) *buffer {
	return &buffer{
		cfg:      cfg,
		news:     newMailbox[int](),
		builders: sync.Pool{New: func() any { return new(record.Builder) }},
		batches:  sync.Pool{New: func() any { return new(batch) }},
		queues:   make([]queue, partitions),
		sticky:   rand.IntN(partitions),
	}
}

func (b *buffer) add(ctx context.Context, partition int, layout int32, r *record.Record, done func(Receipt, error)) error {
	cost := r.Size() + recordOverhead + headerOverhead*len(r.Headers)
	b.mu.Lock()
	defer b.mu.Unlock()
	if err := b.awaitRoom(ctx); err != nil {
		return err
	}
	into := b.batchFor(partition, cost)
	into.records.Add(*r)
	into.callbacks = append(into.callbacks, done)
	into.layout = max(into.layout, layout)
	into.cost += cost
	b.used += cost
	if into.records.Size() >= b.cfg.BatchBytes {
		b.seal(into.partition)
	}
	return nil
}

// awaitRoom admits a message of any size while there is any room, so that small
// messages cannot starve a large one.
func (b *buffer) awaitRoom(ctx context.Context) error {
	for {
		if b.refusal != nil {
			return b.refusal
		}
		if err := ctx.Err(); err != nil || b.used < b.cfg.BufferBytes {
			return err
		}
		if b.room == nil {
			b.room = make(chan struct{})
			if b.cfg.Linger > 0 {
				b.sealAll() // nothing more can join them
			}
		}
		room := b.room
		b.mu.Unlock()
		select {
		case <-room:
		case <-ctx.Done():
		}
		b.mu.Lock()
	}
}

// batchFor returns an open batch that has room for a message.
func (b *buffer) batchFor(partition, cost int) *batch {
	chosen := partition
	if partition == anyPartition {
		if b.queues[b.sticky].open == nil || b.queues[b.sticky].troubled.Load() {
			b.rotate()
		}
		chosen = b.sticky
	}
	q := &b.queues[chosen]
	if q.open == nil {
		b.serial++
		b.unsettled++
		q.open = b.batches.Get().(*batch)
		*q.open = batch{
			partition: chosen,
			serial:    b.serial,
			opened:    time.Now(),
			records:   b.builders.Get().(*record.Builder),
			callbacks: q.open.callbacks[:0],
		}
		b.news.post(chosen)
	} else if q.open.records.Size()+cost > b.cfg.BatchBytes {
		b.seal(chosen)
		return b.batchFor(partition, cost)
	}
	return q.open
}

// rotate moves on to the next healthy partition. If there is none, it stays
// where it is until that batch is full.
func (b *buffer) rotate() {
	for i := range b.queues {
		if next := (b.sticky + 1 + i) % len(b.queues); !b.queues[next].troubled.Load() {
			b.sticky = next
			return
		}
	}
	if b.queues[b.sticky].open == nil {
		b.sticky = (b.sticky + 1) % len(b.queues)
	}
}

func (b *buffer) seal(partition int) {
	if q := &b.queues[partition]; q.open != nil {
		q.full, q.open = append(q.full, q.open), nil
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

// takeAll removes all of a partition's batches.
func (b *buffer) takeAll(partition int) []*batch {
	b.mu.Lock()
	defer b.mu.Unlock()
	var all []*batch
	for q := &b.queues[partition]; len(q.full) > 0 || q.open != nil; {
		all = append(all, q.pop())
	}
	return all
}

func (q *queue) pop() (oldest *batch) {
	if len(q.full) == 0 {
		oldest, q.open = q.open, nil
		return oldest
	}
	oldest, q.full[0], q.full = q.full[0], nil, q.full[1:]
	return oldest
}

// build encodes a batch that has been taken.
func (b *buffer) build(taken *batch) record.Batch {
	data := taken.records.Build(b.cfg.Compression == CompressionSnappy)
	if taken.records.Size() <= b.cfg.BatchBytes+recordOverhead {
		taken.records.Reset()
		b.builders.Put(taken.records)
	}
	taken.records = nil
	return data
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
	defer b.batches.Put(settled)
	if settled.err != nil {
		b.fail(settled.err)
	}

	b.mu.Lock()
	defer b.mu.Unlock()
	b.used -= settled.cost
	b.unsettled--
	b.wakeWaiters()
	b.flushes = slices.DeleteFunc(b.flushes, func(f *flush) bool {
		if settled.serial <= f.serial {
			if f.left--; f.left == 0 {
				close(f.done)
			}
		}
		return f.left == 0
	})
}

// fail keeps err for the next flush, unless it has an earlier one.
func (b *buffer) fail(err error) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.failure == nil {
		b.failure = err
	}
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
	if b.room != nil {
		close(b.room)
		b.room = nil
	}
}

func (b *buffer) flush(ctx context.Context) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	f := &flush{serial: b.serial, left: b.unsettled, done: make(chan struct{})}
	if f.left > 0 {
		b.sealAll()
		b.flushes = append(b.flushes, f)
		b.mu.Unlock()
		select {
		case <-f.done:
		case <-ctx.Done():
		}
		b.mu.Lock()
	}
	if f.left > 0 {
		b.flushes = slices.DeleteFunc(b.flushes, func(other *flush) bool { return other == f })
		return unknown(ctx.Err())
	}
	failure := b.failure
	b.failure = nil
	return failure
}
