package client

import (
	"cmp"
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
// Later messages cannot come between them, because the lock is held throughout.
func (b *buffer) reroute(topic Topic) (failed []*batch) {
	b.mu.Lock()
	defer b.mu.Unlock()
	var old []*batch
	for i := range b.queues {
		old = append(old, b.queues[i].popAll()...)
	}
	b.topic.Store(&topic)
	b.queues = make([]queue, max(len(b.queues), topic.Partitions))
	b.sticky %= topic.Partitions
	b.wakeWaiters()
	return b.repack(old, func(m *unpacked) (int, error) { return b.routeAgain(&topic, m) })
}

// routeAgain returns a queued message's partition by a new layout.
func (b *buffer) routeAgain(topic *Topic, m *unpacked) (int, error) {
	removed := m.from.partition >= topic.Partitions
	switch {
	case m.to.pinned && removed:
		return 0, errorf(ErrInvalid, "partition %d of topic %q has been removed: its partitions are now 0 to %d",
			m.from.partition, topic.Name, topic.Partitions-1)
	case m.to.partition == anyPartition && !removed:
		// Any other partition may have stored a later message.
		return m.from.partition, nil
	}
	to, err := m.to.resolve(topic, b.cfg.Partitioner, &Message{
		Key:       m.Key,
		Value:     m.Value,
		Headers:   convert(m.Headers, func(h record.Header) Header { return Header(h) }),
		Timestamp: time.UnixMilli(m.Timestamp),
	})
	return to.partition, err
}

// repack puts the messages of batches that are in no queue into new batches, in the order in
// which they were accepted. The queues that place chooses must be empty. It returns, with
// their errors set, batches of the messages for which place fails.
func (b *buffer) repack(old []*batch, place func(*unpacked) (partition int, err error)) (failed []*batch) {
	var all []unpacked
	for _, from := range old {
		if !from.doubtful {
			if messages, err := from.unpack(); err == nil {
				all = append(all, messages...)
				continue
			}
		}
		// It stays whole, so that no other message shares its doubt or its damage.
		b.enqueue(from, from.partition%b.topic.Load().Partitions)
	}
	slices.SortFunc(all, func(x, y unpacked) int { return cmp.Compare(x.number, y.number) })

	// failing is the batch that the next failure may join.
	var failing *batch
	for i := range all {
		m := &all[i]
		if i > 0 && b.flushBetween(all[i-1].number, m.number) {
			b.sealAll()
			failing = nil
		}
		cost := costOf(&m.Record)
		partition, err := place(m)
		if err == nil {
			into := b.put(partition, &m.Record, m.envelope, cost)
			into.displaced = cmp.Or(into.displaced, m.from.displaced)
			continue
		}
		err = notStored(err)
		if failing == nil || failing.partition != m.from.partition || failing.err.Error() != err.Error() {
			failing = &batch{partition: m.from.partition, offset: -1, err: err}
			failed = append(failed, failing)
		}
		failing.numbers, failing.callbacks = append(failing.numbers, m.number), append(failing.callbacks, m.done)
		failing.cost += cost
	}
	b.sealAll()
	return failed
}

// refused returns why messages are turned away, or nil if they are not.
func (b *buffer) refused() error {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.refusal
}
