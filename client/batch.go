package client

import (
	"cmp"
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

// An envelope is what a producer keeps of a message beside its record.
type envelope struct {
	// number is the message's place in the order in which the producer accepted them, from 1.
	number uint64
	to     destination
	done   func(Receipt, error)
}

// A batch is messages that are stored together or not at all.
type batch struct {
	partition int
	// numbers holds its messages' numbers, which rise.
	numbers []uint64
	opened  time.Time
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
	// firstMovable and lastMovable are the numbers of the first and last of those.
	firstMovable, lastMovable uint64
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

func (b *batch) first() uint64    { return b.numbers[0] }
func (b *batch) last() uint64     { return b.numbers[len(b.numbers)-1] }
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
func (b *batch) add(r *record.Record, e envelope, cost int) {
	if e.to.pinned {
		b.pinned = append(b.pinned, int32(len(b.callbacks)))
	} else if e.to.partition == anyPartition {
		b.movable++
		b.firstMovable, b.lastMovable = cmp.Or(b.firstMovable, e.number), e.number
	}
	b.records.Add(*r)
	b.numbers, b.callbacks = append(b.numbers, e.number), append(b.callbacks, e.done)
	b.cost += cost
}

// An unpacked is a message that has been taken out of a batch, to be put in another.
type unpacked struct {
	record.Record
	envelope
	from *batch
}

// unpack returns the messages of a batch that is in no queue, other than any that it has shed.
func (b *batch) unpack() (messages []unpacked, err error) {
	index := -1
	for r, err := range b.messages() {
		if err != nil {
			return nil, err
		}
		index++
		to := destination{b.partition, b.isPinned(index)}
		if b.isMovable(index, &r) {
			if b.shed {
				continue
			}
			to.partition = anyPartition
		}
		messages = append(messages, unpacked{r, envelope{b.numbers[index], to, b.callbacks[index]}, b})
	}
	return messages, nil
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
