package meta

import (
	"cmp"
	"slices"

	"github.com/quire-mq/quire/internal/gen/metaapi"
)

// A Hold is what one queue keeps of a topic past that topic's retention by age.
type Hold struct {
	Queue, Topic string
	// Bytes is the size of the ledgers that would otherwise be gone, in one replica.
	Bytes int64
}

// Holds returns what queues keep of some topics at a time in milliseconds, the largest first.
func (s *State) Holds(now int64, of func(*metaapi.Topic) bool) (holds []Hold) {
	for _, q := range s.Queues() {
		if topic := s.Topic(q.Topic); of(topic) {
			hold := Hold{Queue: q.Name, Topic: topic.Name}
			for id := range topic.Width {
				hold.Bytes += s.overdue(topic, id, s.QueueCursor(q.ID, id), now)
			}
			holds = append(holds, hold)
		}
		if topic := s.Topic(q.DeadLetter); of(topic) {
			holds = append(holds, Hold{q.Name, topic.Name, s.overdue(topic, 0, s.QueueCursor(q.ID, DeadLetters), now)})
		}
	}
	holds = slices.DeleteFunc(holds, func(h Hold) bool { return h.Bytes == 0 })
	slices.SortStableFunc(holds, func(a, b Hold) int { return cmp.Compare(b.Bytes, a.Bytes) })
	return holds
}

// overdue returns the size of a partition's ledgers that have expired, and that a cursor has yet to pass.
func (s *State) overdue(topic *metaapi.Topic, partition int32, cursor *metaapi.QueueCursor, now int64) (bytes int64) {
	if topic.RetentionMs == 0 {
		return 0
	}
	for _, l := range s.Chain(PartitionKey{topic.ID, partition}) {
		if l.State != metaapi.LedgerState_CLOSED {
			break
		}
		if e := l.Extent; e.EndOffset > max(e.FirstOffset, cursor.Offset) && e.LastTime < now-topic.RetentionMs {
			bytes += e.Bytes
		}
	}
	return bytes
}
