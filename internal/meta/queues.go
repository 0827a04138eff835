package meta

import (
	"cmp"
	"maps"
	"math"
	"slices"
	"strings"

	"github.com/quire-mq/quire/internal/gen/metaapi"
)

// DeadLetters stands for partition 0 of a queue's dead-letter topic, among those of its own.
const DeadLetters = -1

// Queue returns a queue, or nil.
func (s *State) Queue(id int64) *metaapi.Queue { return s.queues[id] }

// QueueNamed returns a queue, or nil.
func (s *State) QueueNamed(name string) *metaapi.Queue { return s.queues[s.queueIDs[name]] }

// Queues returns the queues in order of name.
func (s *State) Queues() []*metaapi.Queue {
	return slices.SortedFunc(maps.Values(s.queues), func(a, b *metaapi.Queue) int { return strings.Compare(a.Name, b.Name) })
}

// QueueCount returns how many queues there are.
func (s *State) QueueCount() int { return len(s.queues) }

// QueueCursor returns a queue's cursor in a partition, or nil.
func (s *State) QueueCursor(queue int64, partition int32) *metaapi.QueueCursor {
	return s.queueCursors[queue][partition]
}

// QueueCursors returns a queue's cursors: that in its dead letters, and then one for each partition.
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
		s.queueIDs[q.Name], s.queueCursors[q.ID] = q.ID, make(map[int32]*metaapi.QueueCursor)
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

// overlay returns what two lists of spans say from an offset on, where the upper wins.
func overlay(lower, upper []*metaapi.Span, from int64) []*metaapi.Span {
	spans := make([]*metaapi.Span, 0, len(lower)+len(upper))
	// add takes what is left of a span, up to a limit.
	add := func(span *metaapi.Span, limit int64) {
		first := max(span.First, from)
		if first >= limit {
			return
		}
		if from = limit; span.State == metaapi.SpanState_UNTRIED {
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
