package dispatch

import (
	"cmp"
	"slices"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
)

// maxCommandSpans keeps a command well inside a frame. The limit is on spans and not on changes: only one command is in
// flight at a time, so a limit on changes would cap a queue's rate.
const maxCommandSpans = 8192

// changes holds, in order, what the metastore has yet to be sent.
type changes struct {
	list []change
	// taken counts the changes that have gone into commands.
	taken int64
	// gapOffsets counts the offsets in list that are done because they were in gaps.
	gapOffsets int64
	// lettersChecked is the highest Dispatcher.lettersChecked that has gone into a command. Every command repeats it,
	// because a metastore at cluster format 1 drops the field.
	lettersChecked int64
}

// A change is one of these:
//   - With a message, that message has changed.
//   - With only a source, its offsets from first up to limit are done without ever having been open.
//   - With neither, the dead-letter topic is checked up to limit. A limit of 0 only forces a command.
type change struct {
	source       *source
	message      *message
	first, limit int64
}

func (c *changes) addMessage(m *message) {
	if !m.dirty {
		m.dirty = true
		c.list = append(c.list, change{m.source, m, m.offset, m.offset + 1})
	}
}

// addSkipped records that some offsets are done without having been open. If the last change skips the offsets just
// before them, it is extended.
func (c *changes) addSkipped(s *source, first, limit int64) {
	if len(c.list) > 0 {
		if last := &c.list[len(c.list)-1]; last.source == s && last.message == nil && last.limit == first {
			last.limit = limit
			return
		}
	}
	c.list = append(c.list, change{s, nil, first, limit})
}

// ForceCommand makes the present Sequence need a new command, even if nothing has changed. The metastore's acceptance
// of that command shows that the coordinator has not been deposed.
func (d *Dispatcher) ForceCommand() {
	if len(d.changes.list) == 0 {
		d.changes.list = append(d.changes.list, change{})
	}
}

// Sequence counts the changes so far. They are recorded once the metastore has a command for which NextCommand returned
// this sequence or a higher one.
func (d *Dispatcher) Sequence() int64 { return d.changes.taken + int64(len(d.changes.list)) }

// NextCommand takes the earliest changes, and returns nil if there are none.
//
// A command carries a message's present state, which may be newer than the change that put the message in the list.
// That is safe for key order. A message becomes ready only when the previous message of its key is finished, so it
// enters the list after that one. Whichever command is the last to be applied, the metastore therefore has at most one
// open message on record for each key.
func (d *Dispatcher) NextCommand() (_ *metaapi.AdvanceQueue, sequence int64) {
	c := &d.changes
	if len(c.list) == 0 {
		return nil, c.taken
	}
	var spans []partitionSpan
	receipts := make(map[meta.QueueReceiptKey]uint64)
	for len(c.list) > 0 && len(spans) < maxCommandSpans {
		change := c.list[0]
		c.list = c.list[1:]
		c.taken++
		if change.source == nil {
			c.lettersChecked = max(c.lettersChecked, change.limit)
			continue
		}
		spans = appendSpan(spans, partitionSpan{change.source.partition, d.spanOf(change)})
		if m := change.message; m != nil {
			for _, applied := range m.settlements {
				key, mask := applied.receipt(m.source.partition, m.offset)
				receipts[key] |= mask
			}
			m.settlements = nil
			m.dirty = false
		}
	}
	if len(c.list) == 0 {
		c.list = nil
	}
	command := &metaapi.AdvanceQueue{
		Queue: d.queue.ID, Sequence: c.taken, Changes: cursorsOf(d.queue.ID, spans),
		Skipped: c.gapOffsets, LettersChecked: c.lettersChecked,
	}
	for key, mask := range receipts {
		command.Receipts = meta.PackQueueReceipt(command.Receipts, key, mask)
	}
	c.gapOffsets = 0
	return command, c.taken
}

// spanOf returns what the metastore is to hold of a change's offsets. inherit is its inverse.
func (d *Dispatcher) spanOf(c change) metaapi.Span {
	span := metaapi.Span{First: c.first, Limit: c.limit, State: metaapi.SpanState_DONE}
	m := c.message
	if m == nil || m.state == done {
		return span
	}
	span.State = metaapi.SpanState_RETRYING
	span.Failures, span.Reason, span.Alone = m.failures, m.reason, m.alone
	switch {
	case m.state == leased:
		span.State, span.Lease = metaapi.SpanState_LEASED, m.lease.number
		span.Worker, span.Call, span.Retries = m.lease.call.Worker, m.lease.call.ID, m.lease.call.Retries
	case m.state == deadLettering:
		span.State = metaapi.SpanState_DEAD_LETTERING
		if m.source.partition == meta.DeadLetters && m.hasOrigin {
			span.HasOrigin, span.OriginPartition, span.OriginShift = true, m.origin.partition, m.origin.offset-m.offset
		}
	case m.state == delayed:
		span.Due = d.clusterTime(m.due).UnixMilli()
	case m.failures == 0 && !m.alone:
		span.State = metaapi.SpanState_UNTRIED
	}
	return span
}

type partitionSpan struct {
	partition int32
	span      metaapi.Span
}

// appendSpan adds a span to a list, as part of the last one if it continues that.
func appendSpan(list []partitionSpan, s partitionSpan) []partitionSpan {
	last := len(list) - 1
	if last >= 0 && list[last].partition == s.partition && meta.Continues(&list[last].span, &s.span) {
		list[last].span.Limit = s.span.Limit
		return list
	}
	return append(list, s)
}

// cursorsOf sorts and joins spans, and groups them by partition.
func cursorsOf(queue int64, spans []partitionSpan) (cursors []*metaapi.QueueCursor) {
	slices.SortFunc(spans, func(a, b partitionSpan) int {
		return cmp.Or(cmp.Compare(a.partition, b.partition), cmp.Compare(a.span.First, b.span.First))
	})
	var joined []partitionSpan
	for _, s := range spans {
		joined = appendSpan(joined, s)
	}
	for i, s := range joined {
		if i == 0 || s.partition != joined[i-1].partition {
			cursors = append(cursors, &metaapi.QueueCursor{Queue: queue, Partition: s.partition})
		}
		cursor := cursors[len(cursors)-1]
		cursor.Spans = append(cursor.Spans, new(s.span))
	}
	return cursors
}
