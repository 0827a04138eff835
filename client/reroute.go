package client

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/quire-mq/quire/internal/record"
)

// anyPartition leaves the choice to the buffer.
const anyPartition = -1

// A destination is where a message is to go.
type destination struct {
	partition int
	// pinned says that the caller chose the partition, so that no resize changes it.
	pinned bool
}

// resolve returns where a message goes by a topic's layout.
func (d destination) resolve(topic *Topic, partitioner func(Message, int) int, m *Message) (destination, error) {
	switch {
	case d.pinned:
	case partitioner != nil:
		d.partition = partitioner(*m, topic.Partitions)
	case m.Key != nil:
		return destination{partition: int(record.Partition(m.Key, int32(topic.Partitions)))}, nil
	default:
		return destination{partition: anyPartition}, nil
	}
	return d, topic.checkPartition(d.partition)
}

// takeBack returns batches to the head of their partition's queue.
func (b *buffer) takeBack(partition int, recalled []*batch) {
	b.mu.Lock()
	defer b.mu.Unlock()
	q := &b.queues[partition]
	q.push(append(recalled, q.popAll()...)...)
}

// reroute changes to a new layout, and moves every queued message to where that
// puts it. Any batch that was taken must have settled or been taken back. It
// returns, with their errors set, batches of the messages that can go nowhere.
//
// A key's messages are all in one queue before and after, and keep their order.
// Later ones cannot come between them, because the lock is held throughout.
func (b *buffer) reroute(topic Topic) (failed []*batch) {
	b.mu.Lock()
	defer b.mu.Unlock()
	var old []*batch
	for i := range b.queues {
		old = append(old, b.queues[i].popAll()...)
	}
	slices.SortStableFunc(old, func(x, y *batch) int { return cmp.Compare(x.serial, y.serial) })

	b.topic.Store(&topic)
	b.queues = make([]queue, max(len(b.queues), topic.Partitions))
	b.sticky %= topic.Partitions
	var previous uint64
	for i, from := range old {
		// A flush waits for whole batches, so none may hold messages from both sides of one.
		if slices.ContainsFunc(b.flushes, func(f *flush) bool { return previous <= f.serial && f.serial < from.serial }) {
			b.sealAll()
		}
		failed = append(failed, b.scatter(from)...)
		previous, old[i] = from.serial, nil
	}
	b.sealAll()
	b.wakeWaiters()
	return failed
}

// scatter routes the messages of one batch again, and returns those that fail.
func (b *buffer) scatter(from *batch) (failed []*batch) {
	if from.doubtful {
		// It stays whole, so that no other message shares its doubt.
		b.rotate()
		b.enqueue(from, b.sticky)
		return nil
	}
	topic := b.topic.Load()
	fail := func(reason error, cost int, callbacks ...func(Receipt, error)) {
		if err := notStored(reason); len(failed) == 0 || failed[len(failed)-1].err.Error() != err.Error() {
			failed = append(failed, &batch{partition: from.partition, serial: from.serial, offset: -1, err: err})
		}
		last := failed[len(failed)-1]
		last.cost, last.callbacks = last.cost+cost, append(last.callbacks, callbacks...)
	}
	next := 0
	for r, err := range from.messages() {
		if err != nil {
			fail(errorf(ErrCorrupt, "%v", err), from.cost, from.callbacks[next:]...)
			break
		}
		if from.shed && from.isMovable(next, &r) {
			next++
			continue
		}
		pinned, cost, done := from.isPinned(next), costOf(&r), from.callbacks[next]
		next, from.cost = next+1, from.cost-cost

		to, err := destination{from.partition, pinned}.resolve(topic, b.cfg.Partitioner, &Message{
			Key:       r.Key,
			Value:     r.Value,
			Headers:   convert(r.Headers, func(h record.Header) Header { return Header(h) }),
			Timestamp: time.UnixMilli(r.Timestamp),
		})
		switch {
		case err == nil:
			into := b.put(to, &r, cost, done)
			into.serial = min(into.serial, from.serial)
		case pinned:
			fail(errorf(ErrInvalid, "partition %d of topic %q has been removed: its partitions are now 0 to %d", from.partition, topic.Name, topic.Partitions-1), cost, done)
		default:
			fail(err, cost, done)
		}
	}
	return failed
}

// awaitLayout waits until messages are routed by the given layout or a later one.
func (b *buffer) awaitLayout(ctx context.Context, layout int32) error {
	b.mu.Lock()
	defer b.mu.Unlock()
	for b.refusal == nil && b.topic.Load().layout < layout {
		if err := ctx.Err(); err != nil {
			return err
		}
		b.awaitChange(ctx)
	}
	return b.refusal
}

// refused returns why messages are turned away, or nil if they are not.
func (b *buffer) refused() error {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.refusal
}
