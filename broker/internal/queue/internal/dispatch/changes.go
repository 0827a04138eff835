package dispatch

import (
	"cmp"
	"slices"
	"time"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
)

// spansAtOnce keeps one command far inside a frame. Changes are not counted, since
// only one command is out at a time, and so that would cap a queue's rate.
const spansAtOnce = 8192

// A change is to a message, or else makes a range of offsets done that were never open.
// With no source it says that the dead letters are checked up to its limit. If that is 0 it
// only has the metastore confirm the coordinator.
type change struct {
	source       *source
	message      *message
	first, limit int64
}

// changes holds, in order, what has yet to be taken for the metastore.
type changes struct {
	list  []change
	taken int64
	// skipped counts the offsets among them that were gaps.
	skipped int64
	// checked is the highest limit taken. Every command repeats it, since format 1 records none.
	checked int64
}

func (c *changes) note(m *message) {
	if !m.noted {
		m.noted, c.list = true, append(c.list, change{m.source, m, m.offset, m.offset + 1})
	}
}

func (c *changes) pass(s *source, first, limit int64) {
	if last := len(c.list) - 1; last >= 0 && c.list[last] == (change{s, nil, c.list[last].first, first}) {
		c.list[last].limit = limit
		return
	}
	c.list = append(c.list, change{s, nil, first, limit})
}

// ForceCommand sees to it that the metastore is asked about the next Mark, even if nothing has changed.
func (b *Dispatcher) ForceCommand() {
	if len(b.changes.list) == 0 {
		b.changes.list = append(b.changes.list, change{})
	}
}

// Sequence returns a number that stands for all the changes so far. They are recorded once
// the metastore has the command that Changes returned with that number or a later one.
func (b *Dispatcher) Sequence() int64 { return b.changes.taken + int64(len(b.changes.list)) }

// NextCommand takes the earliest changes, and returns nil if there are none. A message goes
// as it is now, which may be later than its place in the list; but whatever it released
// has a later place, so any prefix of the commands leaves each key one message out.
func (b *Dispatcher) NextCommand() (_ *metaapi.AdvanceQueue, mark int64) {
	c := &b.changes
	if len(c.list) == 0 {
		return nil, c.taken
	}
	var taken []stretch
	receipts := make(map[meta.QueueReceiptKey]uint64)
	for ; len(c.list) > 0 && len(taken) < spansAtOnce; c.list, c.taken = c.list[1:], c.taken+1 {
		change := c.list[0]
		if change.source == nil {
			c.checked = max(c.checked, change.limit)
			continue
		}
		taken = extend(taken, stretch{change.source.partition, change.take(b.stamp)})
		if m := change.message; m != nil {
			for _, given := range m.answers {
				key, mask := given.receipt(m.source.partition, m.offset)
				receipts[key] |= mask
			}
			m.answers = nil
		}
	}
	if len(c.list) == 0 {
		c.list = nil
	}
	command := &metaapi.AdvanceQueue{
		Queue: b.queue.ID, Sequence: c.taken, Skipped: c.skipped, Changes: cursorsOf(b.queue.ID, taken),
		LettersChecked: c.checked,
	}
	for key, mask := range receipts {
		command.Receipts = meta.PackQueueReceipt(command.Receipts, key, mask)
	}
	c.skipped = 0
	return command, c.taken
}

// A stretch is a span of one partition.
type stretch struct {
	partition int32
	span      metaapi.Span
}

// extend adds a stretch to a list, as part of the last if it continues that.
func extend(list []stretch, s stretch) []stretch {
	if last := len(list) - 1; last >= 0 && list[last].partition == s.partition && meta.Continues(&list[last].span, &s.span) {
		list[last].span.Limit = s.span.Limit
		return list
	}
	return append(list, s)
}

func cursorsOf(queue int64, stretches []stretch) (cursors []*metaapi.QueueCursor) {
	slices.SortFunc(stretches, func(a, b stretch) int {
		return cmp.Or(cmp.Compare(a.partition, b.partition), cmp.Compare(a.span.First, b.span.First))
	})
	var joined []stretch
	for _, s := range stretches {
		joined = extend(joined, s)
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

func (c change) take(stamp func(time.Time) time.Time) metaapi.Span {
	span, m := metaapi.Span{First: c.first, Limit: c.limit, State: metaapi.SpanState_DONE}, c.message
	if m == nil {
		return span
	}
	if m.noted = false; m.state == done {
		return span
	}
	span.State, span.Failures, span.Reason, span.Alone = metaapi.SpanState_RETRYING, m.failures, m.reason, m.alone
	switch {
	case m.state == leased:
		span.State, span.Lease = metaapi.SpanState_LEASED, m.lease.number
		span.Worker, span.Call, span.Retries = m.lease.call.Worker, m.lease.call.ID, m.lease.call.Retries
	case m.state == doomed:
		span.State = metaapi.SpanState_DEAD_LETTERING
		if m.source.partition == meta.DeadLetters && m.hasOrigin {
			span.HasOrigin, span.OriginPartition, span.OriginShift = true, m.origin.partition, m.origin.offset-m.offset
		}
	case m.state == delayed:
		span.Due = stamp(m.due).UnixMilli()
	case m.failures == 0 && !m.alone:
		span.State = metaapi.SpanState_UNTRIED
	}
	return span
}
