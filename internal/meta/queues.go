package meta

import (
	"cmp"
	"encoding/binary"
	"iter"
	"math"
	"slices"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/xslices"
)

// DeadLetters is the partition number of a queue's cursor in its dead-letter topic, of which it reads partition 0.
const DeadLetters = -1

// Queue returns a queue, or nil.
func (s *State) Queue(id int64) *metaapi.Queue { return s.queuesByID[id] }

// QueueNamed returns a queue, or nil.
func (s *State) QueueNamed(name string) *metaapi.Queue { return s.queues.get(name) }

// Queues returns the queues in order of name.
func (s *State) Queues() []*metaapi.Queue { return slices.Collect(s.queues.values()) }

// QueuesFrom yields the queues in order of name, from a name on.
func (s *State) QueuesFrom(name string) iter.Seq[*metaapi.Queue] { return s.queues.valuesFrom(name) }

// QueuesOf returns the queues that read a topic or put their dead letters in it, in order of name.
func (s *State) QueuesOf(topic int64) (queues []*metaapi.Queue) {
	for _, id := range s.topicQueues[topic] {
		queues = append(queues, s.Queue(id))
	}
	slices.SortFunc(queues, func(a, b *metaapi.Queue) int { return cmp.Compare(a.Name, b.Name) })
	return queues
}

func queueCursorKey(queue int64, partition int32) cursorKey {
	return cursorKey{queue, PartitionKey{Partition: partition}}
}

// A QueueCursor is a queue's place in a partition, or in its dead-letter topic.
type QueueCursor struct {
	Queue     int64
	Partition int32
	// Every offset below Offset is done. Later ones that no span covers are untried.
	Offset int64
	Spans  SpanList
}

// QueueCursor returns a queue's cursor in a partition, or nil.
func (s *State) QueueCursor(queue int64, partition int32) *QueueCursor {
	return s.queueCursors.get(queueCursorKey(queue, partition))
}

// QueueCursors returns a queue's cursors: first the one in its dead-letter topic, then one for each partition.
func (r *records) QueueCursors(queue int64) []*QueueCursor {
	return r.queueCursors.valuesBetween(cursorsOf(queue))
}

// QueueFloor returns the offset below which every queue is done with a partition.
func (s *State) QueueFloor(key PartitionKey) int64 {
	floor := int64(math.MaxInt64)
	for _, q := range s.QueuesOf(key.Topic) {
		if q.Topic == key.Topic {
			floor = min(floor, s.QueueCursor(q.ID, key.Partition).Offset)
		} else if key.Partition == 0 {
			floor = min(floor, s.QueueCursor(q.ID, DeadLetters).Offset)
		}
	}
	return floor
}

func (s *State) putQueue(q *metaapi.Queue) {
	s.queues.put(q.Name, q)
	s.queuesByID[q.ID] = q
	s.indexQueue(q, true)
}

func (s *State) removeQueue(id int64) {
	if q := s.queuesByID[id]; q != nil {
		s.queues.remove(q.Name)
		s.indexQueue(q, false)
	}
	delete(s.queuesByID, id)
	s.queueCursors.removeRange(cursorsOf(id))
	s.queueReceipts.remove(id)
}

func (s *State) indexQueue(q *metaapi.Queue, exists bool) {
	for _, topic := range []int64{q.Topic, q.DeadLetter} {
		if s.topicQueues[topic] = setMember(s.topicQueues[topic], q.ID, exists); len(s.topicQueues[topic]) == 0 {
			delete(s.topicQueues, topic)
		}
	}
}

// SpanAt returns the span that has an offset, cut down to that offset.
func (c *QueueCursor) SpanAt(offset int64) Span {
	at := Span{State: Untried}
	if offset < c.Offset {
		at.State = Done
	}
	for span := range c.Spans.From(offset) {
		if span.First <= offset {
			at = span
		}
		break
	}
	at.First, at.Limit = offset, offset+1
	return at
}

// ParkedFrom returns the offset from which each parked key's messages wait. They do so although
// their spans say that they are done.
func (c *QueueCursor) ParkedFrom() map[KeyHash]int64 {
	parked := make(map[KeyHash]int64)
	for span := range c.Spans.From(0) {
		if span.State == Parked {
			parked[span.Key] = max(span.First, span.PurgedTo)
		}
	}
	return parked
}

// mergeQueueCursor lays a change over a queue's cursor, and moves the cursor past the messages that are now done.
func (s *State) mergeQueueCursor(change *metaapi.QueueCursor) {
	c := QueueCursor{Queue: change.Queue, Partition: change.Partition}
	if old := s.QueueCursor(c.Queue, c.Partition); old != nil {
		c = *old
	}
	spans, _ := SpansOf(change) // The state machine has checked them.
	c.Offset = max(c.Offset, change.Offset)
	c.Spans = c.Spans.Overlay(spans)
	for span := range c.Spans.From(c.Offset) {
		if span.First <= c.Offset && span.State == Done {
			c.Offset = span.Limit
		}
		break
	}
	c.Spans = c.Spans.Cut(c.Offset)
	s.queueCursors.put(queueCursorKey(c.Queue, c.Partition), &c)
}

// blocksPerChange bounds each change of a snapshot.
const blocksPerChange = 32

// changes returns the changes that make a cursor, in a cluster of a format. From format 2 on, they share its blocks.
func (c *QueueCursor) changes(format int32) (changes []*metaapi.Change) {
	add := func(blocks []*spanBlock) {
		change := &metaapi.QueueCursor{Queue: c.Queue, Partition: c.Partition}
		if format < 2 {
			change = CursorChange(c.Queue, c.Partition, slices.Collect(SpanList{blocks}.From(0)), format)
		} else {
			change.Blocks = xslices.Map(blocks, func(b *spanBlock) []byte { return b.data })
		}
		change.Offset = c.Offset
		changes = append(changes, &metaapi.Change{QueueCursor: change})
	}
	for blocks := range slices.Chunk(c.Spans.blocks, blocksPerChange) {
		add(blocks)
	}
	if changes == nil {
		add(nil)
	}
	return changes
}

// A queue's receipt records that the queue has applied one kind of settlement, such as an ack, to some jobs of one
// lease, so that any coordinator can confirm a repeat. A lease's jobs are mostly neighbours, so a receipt has a mask
// with a bit for each position in a block of 64.
//
// Packed, it is the lease (8 bytes), source (4), block (8), action (1) and mask (8), all big-endian.
const (
	// QueueReceiptBytes is the size of a packed receipt.
	QueueReceiptBytes = 29
	// QueueReceiptsKept is the most receipts that the metastore keeps for one queue.
	QueueReceiptsKept = 50_000
)

// A QueueReceiptKey is a receipt without its mask. Its fields have one size so that it hashes quickly.
type QueueReceiptKey struct{ Lease, Source, Block, Action int64 }

// PackQueueReceipt appends a receipt to some packed ones.
func PackQueueReceipt(packed []byte, key QueueReceiptKey, mask uint64) []byte {
	packed = binary.BigEndian.AppendUint64(packed, uint64(key.Lease))
	packed = binary.BigEndian.AppendUint32(packed, uint32(key.Source))
	packed = binary.BigEndian.AppendUint64(packed, uint64(key.Block))
	return binary.BigEndian.AppendUint64(append(packed, byte(key.Action)), mask)
}

// UnpackQueueReceipts yields the keys and masks of packed receipts.
func UnpackQueueReceipts(packed []byte) iter.Seq2[QueueReceiptKey, uint64] {
	return func(yield func(QueueReceiptKey, uint64) bool) {
		for r := range slices.Chunk(packed, QueueReceiptBytes) {
			key := QueueReceiptKey{
				Lease:  int64(binary.BigEndian.Uint64(r)),
				Source: int64(int32(binary.BigEndian.Uint32(r[8:]))),
				Block:  int64(binary.BigEndian.Uint64(r[12:])),
				Action: int64(r[20]),
			}
			if !yield(key, binary.BigEndian.Uint64(r[21:])) {
				return
			}
		}
	}
}

// QueueReceipts returns a queue's packed receipts, oldest first.
func (s *State) QueueReceipts(queue int64) []byte {
	if r := s.queueReceipts.get(queue); r != nil {
		return slices.Clip(r.Packed)
	}
	return nil
}

// addQueueReceipts appends in place. Records that were returned earlier do not change, since their slices end before
// the new bytes.
func (s *State) addQueueReceipts(change *metaapi.QueueReceipts) {
	var packed []byte
	if old := s.queueReceipts.get(change.Queue); old != nil {
		packed = old.Packed
	}
	packed = append(packed, change.Packed...)
	packed = packed[max(len(packed)-int(change.Keep)*QueueReceiptBytes, 0):]
	s.queueReceipts.put(change.Queue, &metaapi.QueueReceipts{Queue: change.Queue, Packed: packed, Keep: change.Keep})
}

// A Hold is the data that a topic keeps past its retention time because one queue has not finished with it.
type Hold struct {
	Queue, Topic string
	// Bytes is the size of the ledgers that would otherwise be gone, in one replica.
	Bytes int64
}

// Holds returns the holds on the topics that pass a filter, the largest first. now is in Unix milliseconds.
func (s *State) Holds(now int64, of func(*metaapi.Topic) bool) (holds []Hold) {
	for _, q := range s.Queues() {
		if topic := s.Topic(q.Topic); of(topic) {
			hold := Hold{Queue: q.Name, Topic: topic.Name}
			for id := range topic.Width {
				hold.Bytes += s.expiredBytes(topic, id, s.QueueCursor(q.ID, id), now)
			}
			holds = append(holds, hold)
		}
		if topic := s.Topic(q.DeadLetter); of(topic) {
			holds = append(holds, Hold{q.Name, topic.Name, s.expiredBytes(topic, 0, s.QueueCursor(q.ID, DeadLetters), now)})
		}
	}
	holds = slices.DeleteFunc(holds, func(h Hold) bool { return h.Bytes == 0 })
	slices.SortStableFunc(holds, func(a, b Hold) int { return cmp.Compare(b.Bytes, a.Bytes) })
	return holds
}

// HeldBytes returns one partition's share of a queue's Hold. It is 0 if the queue does not read the partition.
func (s *State) HeldBytes(queue int64, key PartitionKey, now int64) int64 {
	switch q := s.Queue(queue); {
	case q != nil && q.Topic == key.Topic:
		return s.expiredBytes(s.Topic(key.Topic), key.Partition, s.QueueCursor(queue, key.Partition), now)
	case q != nil && key == PartitionKey{Topic: q.DeadLetter}:
		return s.expiredBytes(s.Topic(key.Topic), 0, s.QueueCursor(queue, DeadLetters), now)
	}
	return 0
}

// expiredBytes returns the size of a partition's expired ledgers that a cursor has yet to pass.
func (s *State) expiredBytes(topic *metaapi.Topic, id int32, cursor *QueueCursor, now int64) (bytes int64) {
	if topic.RetentionMs == 0 {
		return 0
	}
	for l := range s.ClosedPrefix(PartitionKey{topic.ID, id}) {
		switch e := l.Extent; {
		case e.FirstOffset == e.EndOffset:
		case e.LastTime >= now-topic.RetentionMs:
			return bytes
		case e.EndOffset > cursor.Offset:
			bytes += e.Bytes
		}
	}
	return bytes
}
