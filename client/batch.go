package client

import (
	"iter"
	"slices"
	"sync/atomic"
	"time"

	"github.com/quire-mq/quire/internal/record"
)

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
	// serial orders a producer's batches by when their first messages were accepted.
	serial uint64
	opened time.Time
	// The messages are in records until the batch is built, and then in data. That
	// may be lent by records, which is then kept.
	records *record.Builder
	data    record.Batch
	// unwritten counts the requests from which a connection may yet read data.
	unwritten *atomic.Int32
	callbacks []func(Receipt, error)
	// pinned lists, by index, the messages that were sent to this partition by name.
	pinned []int32
	cost   int
	// movable counts the messages that may go to any partition.
	movable int
	// displaced is when they first moved away from a partition in trouble, if they have.
	displaced time.Time
	// doubtful says that a partition which they have left may have stored them. The
	// batch then holds no other messages.
	doubtful bool
	// shed says that they have left this batch, although its data still holds them.
	shed bool
	// early says that the batch was taken before it was full.
	early bool

	offset int64
	err    error
}

func (b *batch) hasMovable() bool { return b.movable > 0 }

// errorFor returns the error of messages that their present partition has not stored.
func (b *batch) errorFor(reason error) error {
	if b.doubtful {
		return unknown(reason)
	}
	return notStored(reason)
}

// isPinned reports whether the message at an index was sent to this partition by name.
func (b *batch) isPinned(index int) bool {
	_, pinned := slices.BinarySearch(b.pinned, int32(index))
	return pinned
}

// isMovable reports whether the message at an index is, or was until it was shed,
// free to go to any partition.
func (b *batch) isMovable(index int, r *record.Record) bool {
	return (b.hasMovable() || b.shed) && r.Key == nil && !b.isPinned(index)
}

// add appends a message.
func (b *batch) add(to destination, r *record.Record, cost int, done func(Receipt, error)) {
	if to.pinned {
		b.pinned = append(b.pinned, int32(len(b.callbacks)))
	} else if to.partition == anyPartition {
		b.movable++
	}
	b.records.Add(*r)
	b.callbacks = append(b.callbacks, done)
	b.cost += cost
}

// messages decodes a batch that is in no queue.
func (b *batch) messages() iter.Seq2[record.Record, error] {
	if b.data == nil {
		return b.records.Build(false).Records()
	}
	return b.data.Records()
}

// A queue holds the batches of one partition that the sender has yet to take.
type queue struct {
	full []*batch
	open *batch
	// cost and movable are the sums of those of full.
	cost, movable int
	// shunned steers messages that may go anywhere to other partitions.
	shunned atomic.Bool
}

// push appends batches that take no more messages.
func (q *queue) push(batches ...*batch) {
	for _, b := range batches {
		q.full, q.cost, q.movable = append(q.full, b), q.cost+b.cost, q.movable+b.movable
	}
}

func (q *queue) popAll() (all []*batch) {
	for len(q.full) > 0 || q.open != nil {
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
	q.cost, q.movable = q.cost-oldest.cost, q.movable-oldest.movable
	return oldest
}
