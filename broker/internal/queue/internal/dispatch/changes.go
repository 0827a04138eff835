package dispatch

import (
	"maps"
	"slices"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
)

// maxCommandChanges keeps a command well inside a frame. Changes to neighbouring offsets merge into one, so a command
// can carry far more messages than this. That matters because only one command is in flight at a time.
const maxCommandChanges = 8192

// changes holds, in order, what the metastore has yet to be sent.
type changes struct {
	list []change
	// taken counts the changes that have gone into commands.
	taken int64
	// depth counts the calls of together that are under way. begun is set once the outermost has made a change.
	depth int
	begun bool
	// lettersChecked is the highest Dispatcher.lettersChecked that has gone into a command. Every command repeats it,
	// because a metastore at cluster format 1 drops the field.
	lettersChecked int64
}

type changeKind uint8

const (
	// A spanChange lays its span over its partition's cursor.
	spanChange changeKind = iota
	// A skipChange counts offsets that were in gaps. One that counts none only forces a command.
	skipChange
	// A discardChange says that the discarded message at its span's first offset has been dropped.
	discardChange
	// A lettersChange says that the dead-letter topic is checked up to its span's limit.
	lettersChange
)

type change struct {
	kind changeKind
	// joined is set if the change must be in the same command as the one before it.
	joined    bool
	partition int32
	span      meta.Span
	// settled is the settlement that led to the span, if one did.
	settled appliedSettlement
	skipped int64
}

// add appends a change, or extends the last one if the new one continues it.
func (c *changes) add(next change) {
	next.joined, c.begun = c.begun, c.depth > 0
	if len(c.list) > 0 && next.kind == spanChange {
		last := &c.list[len(c.list)-1]
		alike := last.kind == spanChange && last.partition == next.partition && last.settled == next.settled
		if alike && next.span.Continues(&last.span) {
			last.span.Limit = next.span.Limit
			return
		}
	}
	c.list = append(c.list, next)
}

func (c *changes) addDone(s *source, first, limit int64) {
	c.add(change{partition: s.partition, span: meta.Span{First: first, Limit: limit, State: meta.Done}})
}

// together has the metastore record all of the changes that a function makes, or none.
func (c *changes) together(makeChanges func()) {
	c.depth++
	makeChanges()
	c.depth--
	c.begun = c.begun && c.depth > 0
}

// record adds a change that gives a message's present state.
func (d *Dispatcher) record(m *message) {
	d.changes.add(change{partition: m.source.partition, span: d.spanOf(m), settled: m.settled})
	m.settled = appliedSettlement{}
}

// spanOf returns the span that the metastore is to store for a message.
func (d *Dispatcher) spanOf(m *message) meta.Span {
	span := meta.Span{First: m.offset, Limit: m.offset + 1, State: meta.Done}
	if m.state == done {
		return span
	}
	span.Failures, span.Reason, span.Alone, span.Discarded = m.failures, m.reason, m.alone, m.discarded
	if m.source.partition == meta.DeadLetters && m.hasOrigin {
		span.Origin = meta.Origin{Known: true, Partition: m.origin.partition, Shift: m.origin.offset - m.offset}
	}
	if d.queue.Ordered {
		span.Key = m.key
	}
	switch m.state {
	case leased:
		span.State, span.Lease = meta.Leased, &m.lease.Lease
		return span
	case deadLettering:
		span.State = meta.DeadLettering
		return span
	case delayed:
		span.Due = d.clusterTime(m.due).UnixMilli()
	}
	span.State = meta.Retrying
	if m.failures == 0 && !m.alone && d.format() < 2 {
		span.State = meta.Untried
	}
	return span
}

// ForceCommand adds an empty change if none is waiting, so that NextCommand returns a command. The metastore's
// acceptance of that command shows that the coordinator has not been deposed.
func (d *Dispatcher) ForceCommand() {
	if len(d.changes.list) == 0 {
		d.changes.add(change{kind: skipChange})
	}
}

// Sequence counts the changes so far. They are recorded once the metastore has a command for which NextCommand returned
// this sequence or a higher one.
func (d *Dispatcher) Sequence() int64 { return d.changes.taken + int64(len(d.changes.list)) }

// NextCommand takes the earliest changes, and returns nil if there are none.
func (d *Dispatcher) NextCommand() (_ *metaapi.AdvanceQueue, sequence int64) {
	return d.takeCommand(maxCommandChanges)
}

func (d *Dispatcher) takeCommand(most int) (_ *metaapi.AdvanceQueue, sequence int64) {
	c := &d.changes
	if len(c.list) == 0 {
		return nil, c.taken
	}
	n := min(len(c.list), most)
	for n < len(c.list) && c.list[n].joined {
		n++
	}
	c.taken += int64(n)
	command := &metaapi.AdvanceQueue{Queue: d.queue.ID, Revision: d.queue.Revision, Sequence: c.taken}
	spans, receipts := make(map[int32][]meta.Span), make(map[meta.QueueReceiptKey]uint64)
	for i := range n {
		switch next := &c.list[i]; next.kind {
		case spanChange:
			spans[next.partition] = append(spans[next.partition], next.span)
			next.addReceipts(receipts)
		case skipChange:
			command.Skipped += next.skipped
		case discardChange:
			command.Discarded = append(command.Discarded, &metaapi.JobPlace{Source: next.partition, Offset: next.span.First})
		case lettersChange:
			c.lettersChecked = max(c.lettersChecked, next.span.Limit)
		}
	}
	if c.list = c.list[n:]; len(c.list) == 0 {
		c.list = nil
	}
	command.LettersChecked = c.lettersChecked
	for _, partition := range slices.Sorted(maps.Keys(spans)) {
		flat := meta.Flatten(spans[partition])
		command.Changes = append(command.Changes, meta.CursorChange(d.queue.ID, partition, flat, d.format()))
	}
	for key, mask := range receipts {
		command.Receipts = meta.PackQueueReceipt(command.Receipts, key, mask)
	}
	return command, c.taken
}

func (c *change) addReceipts(receipts map[meta.QueueReceiptKey]uint64) {
	for offset := c.span.First; c.settled.action != 0 && offset < c.span.Limit; offset++ {
		key, mask := c.settled.receipt(c.partition, offset)
		receipts[key] |= mask
	}
}
