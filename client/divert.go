package client

import (
	"cmp"
	"slices"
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

// firstMovable returns the number of the first movable message in the oldest of a partition's
// queued batches that matches, or 0 if none does.
func (b *buffer) firstMovable(partition int, match func(*batch) bool) uint64 {
	b.mu.Lock()
	defer b.mu.Unlock()
	q := &b.queues[partition]
	if i := slices.IndexFunc(q.full, match); i >= 0 {
		return q.full[i].firstMovable
	}
	if q.open != nil && match(q.open) {
		return q.open.firstMovable
	}
	return 0
}

// lastAccepted returns the number of the latest message.
func (b *buffer) lastAccepted() uint64 {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.accepted
}

func (b *buffer) setStranded(cost int) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if cost > b.stranded {
		b.wakeWaiters()
	}
	b.stranded = cost
}

// divert moves the movable messages of a partition's queued batches to another, if their
// numbers are above after. It reports whether anything is left, which keeps its order.
func (b *buffer) divert(from, to int, after uint64, mayMove func(*batch) bool, now time.Time) (left bool) {
	// Messages that come while a batch is being split wait behind what is put back.
	var staying, leaving []*batch
	for _, old := range b.takeAll(from) {
		moving, rest := (*batch)(nil), old
		if mayMove(old) {
			moving, rest = old.split(after)
		}
		if moving != nil {
			leaving = append(leaving, moving)
		}
		if rest != nil {
			staying = append(staying, rest)
		}
	}
	b.rehome(leaving, to, now)
	b.takeBack(from, staying)
	return len(staying) > 0
}

// shed moves the movable messages of a batch that is still being sent. They take
// their callbacks and their cost with them.
func (b *buffer) shed(from *batch, to int, now time.Time) {
	moving, _ := from.split(0)
	if moving == nil {
		return
	}
	for _, number := range moving.numbers {
		index, _ := slices.BinarySearch(from.numbers, number)
		from.callbacks[index] = nil
	}
	from.cost, from.movable, from.shed = from.cost-moving.cost, 0, true
	moving.doubtful = true
	b.rehome([]*batch{moving}, to, now)
}

// rehome queues batches of movable messages for another partition, in order among those that wait there.
func (b *buffer) rehome(leaving []*batch, to int, now time.Time) {
	if len(leaving) == 0 {
		return
	}
	for _, moving := range leaving {
		moving.partition, moving.displaced = to, cmp.Or(moving.displaced, now)
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	b.repack(append(leaving, b.queues[to].popAll()...), func(*unpacked) (int, error) { return to, nil })
}

func (b *buffer) enqueue(whole *batch, partition int) {
	whole.partition = partition
	b.queues[partition].push(whole)
	b.news.post(partition)
}

// split copies a batch's movable messages with numbers above after to one batch, and the
// rest to another. Either is nil if it would be empty. A batch that cannot be decoded is
// itself the rest, and its broker will say what is wrong.
func (b *batch) split(after uint64) (moving, rest *batch) {
	messages, err := b.unpack()
	if err != nil {
		return nil, b
	}
	for _, m := range messages {
		part := &rest
		if m.to.partition == anyPartition && m.number > after {
			part = &moving
		}
		if *part == nil {
			*part = &batch{
				partition: b.partition, opened: b.opened, displaced: b.displaced, doubtful: b.doubtful,
				records: new(record.Builder),
			}
		}
		(*part).add(&m.Record, m.envelope, costOf(&m.Record))
	}
	return moving, rest
}
