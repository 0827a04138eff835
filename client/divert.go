package client

import (
	"time"

	"github.com/quire-mq/quire/internal/record"
)

// queued returns the cost of a partition's queue, and whether it has movable messages.
func (b *buffer) queued(partition int) (cost int, movable bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	q := &b.queues[partition]
	if q.open == nil {
		return q.cost, q.movable > 0
	}
	return q.cost + q.open.cost, q.movable+q.open.movable > 0
}

func (b *buffer) setStranded(cost int) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if cost > b.stranded {
		b.wakeWaiters()
	}
	b.stranded = cost
}

// divert moves the movable messages of a partition's queued batches to another. It
// reports whether anything is left, which is then in the order that it had.
func (b *buffer) divert(from, to int, mayMove func(*batch) bool, now time.Time) (left bool) {
	// Messages that come while a batch is being split wait behind what is put back.
	var staying []*batch
	for _, old := range b.takeAll(from) {
		switch {
		case !mayMove(old):
			staying = append(staying, old)
		case old.movable == len(old.callbacks):
			b.rehome(old, to, now)
		default:
			moving, rest, _ := old.split()
			b.rehome(moving, to, now)
			staying = append(staying, rest)
		}
	}
	b.takeBack(from, staying)
	return len(staying) > 0
}

// shed moves the movable messages of a batch that is still being sent. They take
// their callbacks and their cost with them.
func (b *buffer) shed(from *batch, to int, now time.Time) {
	moving, rest, moved := from.split()
	if moving == nil {
		return
	}
	for _, index := range moved {
		from.callbacks[index] = nil
	}
	from.cost, from.movable, from.shed = rest.cost, 0, true
	moving.doubtful = true
	b.rehome(moving, to, now)
}

// rehome queues a batch of movable messages, if there is one, for another partition.
func (b *buffer) rehome(moving *batch, to int, now time.Time) {
	if moving == nil {
		return
	}
	if moving.displaced.IsZero() {
		moving.displaced = now
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	b.enqueue(moving, to)
}

func (b *buffer) enqueue(whole *batch, partition int) {
	whole.partition = partition
	b.queues[partition].push(whole)
	b.news.post(partition)
}

// split copies a batch's movable messages, whose indexes it lists, to one batch and the
// rest to another. Both keep its serial, so a flush that waits for it waits for them. If
// it cannot be decoded it is itself the rest, and its broker will say what is wrong.
func (b *batch) split() (moving, rest *batch, moved []int) {
	part := func() *batch {
		return &batch{partition: b.partition, serial: b.serial, displaced: b.displaced, doubtful: b.doubtful, records: new(record.Builder)}
	}
	moving, rest = part(), part()
	index := 0
	for r, err := range b.messages() {
		switch {
		case err != nil:
			return nil, b, nil
		case b.isMovable(index, &r):
			moving.add(destination{partition: anyPartition}, &r, costOf(&r), b.callbacks[index])
			moved = append(moved, index)
		default:
			rest.add(destination{b.partition, b.isPinned(index)}, &r, costOf(&r), b.callbacks[index])
		}
		index++
	}
	return moving, rest, moved
}
