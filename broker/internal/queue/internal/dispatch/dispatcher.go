// Package dispatch holds the rules of one queue: which messages are out, which wait, and
// for what. It does no I/O and reads no clock. Messages and workers' answers go in, and
// jobs, reads to make and changes for the metastore come out.
//
//   - A message is open from when it is read until it is done. It then never opens again.
//   - In an ordered queue a key's open messages stand in line, and only the first is
//     ever leased. So at most one of them has a history, and a new board that puts those
//     first, before it reads any other, has the lines that the last one had.
//   - A redriven letter is read only once the message that it was written for is done.
//   - Every change is noted in order. Whoever acts on one, by handing out a job or
//     confirming an ack, must first see it recorded: see Mark.
package dispatch

import (
	"math"
	"time"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
)

// A state is what an open message is waiting for, or that it is done.
type state uint8

const (
	// behind waits for the messages before it in its key's line.
	behind state = iota
	ready
	leased
	delayed
	// doomed is to be written to the dead-letter topic.
	doomed
	done
)

// An origin is a message's place in the queue's topic, even if it comes from the dead letters.
type origin struct {
	partition int32
	offset    int64
}

type message struct {
	source *source
	offset int64
	state  state

	failures int32
	reason   string
	// alone says that its last attempt is to be a worker's only job.
	alone bool
	// urgent says that its retry has fallen due since it was last leased.
	urgent bool
	// due is when it is retried, or when its lease expires.
	due   time.Time
	lease *lease

	// body is nil if it has been evicted, or not yet read by this board.
	body *body
	line *line
	// A redriven message has its origin only once that has been read, here or by an earlier board.
	origin    origin
	hasOrigin bool
	// answers holds those given since its last change was taken. They are recorded with the next.
	answers []answer
	// unplaced says that it has a history, and a key that this board has yet to learn.
	unplaced bool
	// gone says that a gap was found in its place during its lease, which it is left to see out.
	gone bool
	// noted says that it is among the changes yet to be taken.
	noted bool
}

// A source is one partition, or the dead letters.
type source struct {
	partition int32
	open      roster
	// Everything below next is open or done. ahead is what earlier boards dealt with beyond it.
	next  int64
	ahead []*metaapi.Span
	// end is where reading stops: for the dead letters, after those redriven.
	end int64
	// missing has the offsets, among others, whose bodies are wanted.
	missing offsets
}

// A Dispatcher is not safe for concurrent use.
type Dispatcher struct {
	queue *metaapi.Queue
	stamp func(time.Time) time.Time
	// sources has the dead letters, and then the partitions.
	sources []*source
	counts  [done]int
	// These hold messages in their states that have bodies, in order of arrival.
	retries, ready, suspects, doomed []*message
	// retried says that the last job was one of the retries.
	retried bool
	// delayed is in order of when they are due.
	delayed []*message

	lines    lines
	unplaced int
	leases   leases
	receipts receipts
	progress progress
	shelf    shelf
	changes  changes
	// checked is the offset below which each dead letter is of a message that is done.
	checked int64
}

// New returns the board of a queue as the metastore has it. Leases begin afresh. The board keeps to the
// monotonic clock, and stamp gives a reading of that as a time that may be stored.
func New(
	q *metaapi.Queue, cursors []*metaapi.QueueCursor, receipts []byte, now time.Time, stamp func(time.Time) time.Time,
) *Dispatcher {
	b := &Dispatcher{queue: q, stamp: stamp, lines: newLines(), leases: newLeases()}
	b.addSources(cursors)
	b.checked = max(q.LettersChecked, b.source(meta.DeadLetters).next)
	for key, mask := range meta.UnpackQueueReceipts(receipts) {
		b.receipts.add(key, mask)
	}
	inherited := make(map[int64]*lease)
	for _, s := range b.sources {
		for _, span := range s.ahead {
			for offset := span.First; span.State != metaapi.SpanState_DONE && offset < span.Limit; offset++ {
				b.inherit(s, offset, span, inherited, now)
			}
		}
		s.skip()
	}
	b.admitRedriven()
	return b
}

func (b *Dispatcher) inherit(s *source, offset int64, span *metaapi.Span, inherited map[int64]*lease, now time.Time) {
	m := b.open(s, offset)
	m.failures, m.reason, m.alone = span.Failures, span.Reason, span.Alone
	if span.HasOrigin {
		m.origin, m.hasOrigin = origin{span.OriginPartition, offset + span.OriginShift}, true
	}
	if m.unplaced = b.queue.Ordered; m.unplaced {
		b.unplaced++
		s.missing.add(offset)
	}
	switch span.State {
	case metaapi.SpanState_LEASED:
		if inherited[span.Lease] == nil {
			inherited[span.Lease] = b.leases.begin(span.Lease, Call{span.Worker, span.Call, span.Retries}, nil, now)
		}
		b.lend(m, inherited[span.Lease], now)
	case metaapi.SpanState_DEAD_LETTERING:
		b.move(m, doomed)
	default:
		// The time may have been stored by a clock that was ahead.
		b.delay(m, now.Add(min(time.UnixMilli(span.Due).Sub(b.stamp(now)), maxDelay)))
	}
}

// Update takes in a queue's latest record, and the cursors of any partitions that are new.
func (b *Dispatcher) Update(q *metaapi.Queue, added []*metaapi.QueueCursor) {
	b.queue = q
	b.addSources(added)
	b.admitRedriven()
}

func (b *Dispatcher) addSources(cursors []*metaapi.QueueCursor) {
	for _, c := range cursors {
		b.sources = append(b.sources, &source{partition: c.Partition, open: roster{pages: make(map[int64]*page)}, next: c.Offset, ahead: c.Spans, end: math.MaxInt64})
	}
}

// Partitions returns how many of the topic's partitions the board knows.
func (b *Dispatcher) Partitions() int32 { return int32(len(b.sources) - 1) }

// source returns nil for a partition that there is not.
func (b *Dispatcher) source(partition int32) *source {
	if partition < meta.DeadLetters || partition >= b.Partitions() {
		return nil
	}
	return b.sources[partition+1]
}

// skip moves next past what earlier boards dealt with.
func (s *source) skip() {
	for ; len(s.ahead) > 0 && s.ahead[0].First <= s.next; s.ahead = s.ahead[1:] {
		s.next = max(s.next, s.ahead[0].Limit)
	}
}

func (b *Dispatcher) open(s *source, offset int64) *message {
	m := &message{source: s, offset: offset}
	if s.partition != meta.DeadLetters {
		m.origin, m.hasOrigin = origin{s.partition, offset}, true
	}
	s.open.add(m)
	b.counts[behind]++
	return m
}

func (b *Dispatcher) opened() (n int) {
	for _, count := range b.counts {
		n += count
	}
	return n
}

// move changes a message's state. It is in no list of its old one, unless that is
// delayed or leased, whose lists pass over those that have left.
func (b *Dispatcher) move(m *message, to state) {
	if m.wanted() && m.body != nil {
		b.shelf.unpin(m.body.chunk)
	}
	if m.state == leased {
		b.leases.end(m)
	}
	if m.gone {
		m.gone = false
		m.source.missing.add(m.offset)
	}
	b.counts[m.state]--
	if m.state = to; to == done {
		return
	}
	b.counts[to]++
	if m.wanted() {
		b.enlist(m)
	}
}

// wanted reports whether a message's body is about to be used.
func (m *message) wanted() bool { return m.state == ready || m.state == doomed }

// enlist puts a message that is wanted where it will be found, or has its body read.
func (b *Dispatcher) enlist(m *message) {
	switch {
	case m.body == nil:
		m.source.missing.add(m.offset)
		return
	case m.state == doomed:
		b.doomed = append(b.doomed, m)
	case m.alone:
		b.suspects = append(b.suspects, m)
	case m.urgent:
		b.retries = append(b.retries, m)
	default:
		b.ready = append(b.ready, m)
	}
	b.shelf.pin(m.body.chunk)
}

// finish makes a message done, and lets the next of its key go.
func (b *Dispatcher) finish(m *message) {
	b.move(m, done)
	b.changes.note(m)
	m.source.open.remove(m)
	b.shelf.drop(m)
	b.progress.current, b.progress.setback = false, setback{}
	if m.unplaced {
		b.unplaced--
	}
	if next := b.lines.leave(m); next != nil && next.state == behind {
		b.move(next, ready)
	}
}

// pop removes the first of a list, and lets go of it.
func pop(list *[]*message) *message {
	m := (*list)[0]
	(*list)[0], *list = nil, (*list)[1:]
	return m
}
