package meta

import (
	"cmp"
	"encoding/binary"
	"iter"
	"maps"
	"math"
	"slices"

	"github.com/quire-mq/quire/internal/gen/metaapi"
)

// DeadLetters is the partition number of a queue's cursor in its dead-letter topic, of which it reads partition 0.
const DeadLetters = -1

// Queue returns a queue, or nil.
func (s *State) Queue(id int64) *metaapi.Queue { return s.queues[id] }

// QueueNamed returns a queue, or nil.
func (s *State) QueueNamed(name string) *metaapi.Queue { return s.queues[s.queueIDs[name]] }

// Queues returns the queues in order of name.
func (s *State) Queues() []*metaapi.Queue { return byName(s.queues) }

// QueueCount returns how many queues there are.
func (s *State) QueueCount() int { return len(s.queues) }

// QueueCursor returns a queue's cursor in a partition, or nil.
func (s *State) QueueCursor(queue int64, partition int32) *metaapi.QueueCursor {
	return s.queueCursors[queue][partition]
}

// QueueCursors returns a queue's cursors: first the one in its dead-letter topic, then one for each partition.
func (s *State) QueueCursors(queue int64) []*metaapi.QueueCursor {
	return slices.SortedFunc(maps.Values(s.queueCursors[queue]), func(a, b *metaapi.QueueCursor) int {
		return cmp.Compare(a.Partition, b.Partition)
	})
}

// QueueFloor returns the offset below which every queue is done with a partition.
func (s *State) QueueFloor(key PartitionKey) int64 {
	floor := int64(math.MaxInt64)
	for _, q := range s.queues {
		if q.Topic == key.Topic {
			floor = min(floor, s.QueueCursor(q.ID, key.Partition).Offset)
		} else if key == (PartitionKey{Topic: q.DeadLetter}) {
			floor = min(floor, s.QueueCursor(q.ID, DeadLetters).Offset)
		}
	}
	return floor
}

func (s *State) putQueue(q *metaapi.Queue) {
	if s.queues[q.ID] == nil {
		s.queueIDs[q.Name] = q.ID
		s.queueCursors[q.ID] = make(map[int32]*metaapi.QueueCursor)
	}
	s.queues[q.ID] = q
}

func (s *State) removeQueue(id int64) {
	if q := s.queues[id]; q != nil {
		delete(s.queueIDs, q.Name)
	}
	delete(s.queues, id)
	delete(s.queueCursors, id)
	delete(s.queueReceipts, id)
}

// advanceQueue lays a change over a queue's cursor, and moves the cursor past the messages that are now done.
func (s *State) advanceQueue(change *metaapi.QueueCursor) {
	cursors := s.queueCursors[change.Queue]
	old := cmp.Or(cursors[change.Partition], new(metaapi.QueueCursor))
	c := &metaapi.QueueCursor{Queue: change.Queue, Partition: change.Partition, Offset: max(old.Offset, change.Offset)}
	c.Spans = overlay(old.Spans, change.Spans, c.Offset)
	if len(c.Spans) > 0 && c.Spans[0].First == c.Offset && c.Spans[0].State == metaapi.SpanState_DONE {
		c.Offset, c.Spans = c.Spans[0].Limit, c.Spans[1:]
	}
	cursors[c.Partition] = c
}

// overlay merges two lists of spans from an offset on. Where they overlap, the upper one wins.
func overlay(lower, upper []*metaapi.Span, from int64) []*metaapi.Span {
	spans := make([]*metaapi.Span, 0, len(lower)+len(upper))
	// add appends the part of a span that is not yet covered, up to a limit.
	add := func(span *metaapi.Span, limit int64) {
		first := max(span.First, from)
		if first >= limit {
			return
		}
		from = limit
		// An untried offset is stored as having no span, so this one only erases what lies under it.
		if span.State == metaapi.SpanState_UNTRIED {
			return
		}
		if first != span.First || limit != span.Limit {
			span = new(*span)
			span.First, span.Limit = first, limit
		}
		if last := len(spans) - 1; last >= 0 && Continues(spans[last], span) {
			spans[last] = new(*spans[last])
			spans[last].Limit = limit
			return
		}
		spans = append(spans, span)
	}
	for _, top := range upper {
		for len(lower) > 0 && lower[0].Limit <= top.First {
			add(lower[0], lower[0].Limit)
			lower = lower[1:]
		}
		if len(lower) > 0 {
			add(lower[0], top.First)
		}
		add(top, top.Limit)
	}
	for _, span := range lower {
		add(span, span.Limit)
	}
	return spans
}

// Continues reports whether one span can be joined to the end of another.
func Continues(before, after *metaapi.Span) bool {
	joined := *after
	joined.First, joined.Limit = before.First, before.Limit
	return before.Limit == after.First && joined == *before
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
	if r := s.queueReceipts[queue]; r != nil {
		return slices.Clip(r.Packed)
	}
	return nil
}

// addQueueReceipts appends in place. That changes no record that has been returned, since each ends before the new
// bytes.
func (s *State) addQueueReceipts(change *metaapi.QueueReceipts) {
	var packed []byte
	if old := s.queueReceipts[change.Queue]; old != nil {
		packed = old.Packed
	}
	packed = append(packed, change.Packed...)
	packed = packed[max(len(packed)-int(change.Keep)*QueueReceiptBytes, 0):]
	s.queueReceipts[change.Queue] = &metaapi.QueueReceipts{Queue: change.Queue, Packed: packed, Keep: change.Keep}
}

// A Hold is what one queue keeps of a topic past that topic's retention by age.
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

// expiredBytes returns the size of a partition's expired ledgers that a cursor has yet to pass.
func (s *State) expiredBytes(topic *metaapi.Topic, id int32, cursor *metaapi.QueueCursor, now int64) (bytes int64) {
	if topic.RetentionMs == 0 {
		return 0
	}
	for _, l := range s.Chain(PartitionKey{topic.ID, id}) {
		if l.State != metaapi.LedgerState_CLOSED {
			break
		}
		if e := l.Extent; e.EndOffset > max(e.FirstOffset, cursor.Offset) && e.LastTime < now-topic.RetentionMs {
			bytes += e.Bytes
		}
	}
	return bytes
}
