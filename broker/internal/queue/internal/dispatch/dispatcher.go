// Package dispatch is the state machine of one queue: which messages are leased, which wait, and for what. It does no
// I/O and reads no clock. Batches and workers' settlements go in. Jobs, reads to make and commands for the metastore
// come out. It keeps these invariants:
//
//   - A message is open from when it is read until it is done. It never opens again.
//   - In an ordered queue, a key's open messages form a key queue, and only the first is ever leased. So the metastore
//     has a record of at most one open message for each key. A new Dispatcher reads those before any other, and thereby
//     rebuilds the key queues that the last one had.
//   - A redriven dead letter is read only once the message that it was written for is done.
//   - Changes are recorded in order. The caller must not act on one, by handing out a job or confirming an ack, until
//     the metastore has it: see Sequence.
//
// A message or a lease is inherited if an earlier Dispatcher recorded it in the metastore, and New took it from there.
package dispatch

import (
	"math"
	"time"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/limits"
	"github.com/quire-mq/quire/internal/meta"
)

// A Dispatcher holds a queue's open messages. It is not safe for concurrent use.
type Dispatcher struct {
	queue       *metaapi.Queue
	clusterTime func(time.Time) time.Time
	// sources has the dead-letter topic, and then the partitions.
	sources []*source
	// counts has the number of open messages in each state.
	counts [done]int

	// Each ready message whose body is cached is in one of three lists, in order of arrival: those that must run alone,
	// those whose retry is due, and the rest.
	readyAlone, readyRetries, ready []*message
	// lastWasRetry is true if the last job came from readyRetries.
	lastWasRetry bool
	// delayed is in order of due time. It may also hold messages that have since been finished.
	delayed []*message
	// deadLettering holds the messages in that state whose bodies are cached.
	deadLettering []*message
	// lettersChecked is an offset in the dead-letter topic. Every dead letter below it was written for a message that is
	// now done.
	lettersChecked int64

	keyQueues keyQueues
	// unknownKeys counts the messages that have keyUnknown set.
	unknownKeys int
	bodies      bodyCache
	leases      leases
	receipts    receipts
	changes     changes
	activity    activity
}

// A source is a partition of the queue's topic, or the dead-letter topic.
type source struct {
	partition int32
	open      openIndex
	// next is the first offset that has yet to be read, so every offset below it is open or done. inherited holds the
	// spans beyond next that earlier dispatchers recorded in the metastore. New has already opened their unfinished
	// messages, so next jumps over them.
	next      int64
	inherited []*metaapi.Span
	// end is where reading stops. For the dead-letter topic, that is after the letters that have been redriven.
	end int64
	// toReread has the offsets whose bodies must be read again. It may also hold some that no longer need it.
	toReread offsetSet
}

// A state is what an open message is waiting for, or that it is done.
type state uint8

const (
	// behindKey waits for the earlier messages in its key queue.
	behindKey state = iota
	ready
	leased
	// delayed waits for its retry.
	delayed
	// deadLettering is to be written to the dead-letter topic.
	deadLettering
	done
)

// A message is one offset of a source.
type message struct {
	source *source
	offset int64
	state  state

	// failures counts the failed attempts, and reason is that of the last.
	failures int32
	reason   string
	// alone is true if the message's final attempt must be repeated as its worker's only job. See expire.
	alone bool
	// retryDue is true from when its retry falls due until it is leased.
	retryDue bool
	// due is when a delayed message is retried, or when a leased one expires.
	due   time.Time
	lease *lease

	// body is nil if it has been evicted, or has yet to be read by this dispatcher.
	body     *body
	keyQueue *keyQueue
	// A redriven message has an origin only once its letter has been read, by this dispatcher or an earlier one.
	origin    origin
	hasOrigin bool
	// keyUnknown is true for an inherited message of an ordered queue, until its body has been read.
	keyUnknown bool
	// inGap is true if a reread found a gap in its place while it was leased. The lease is left to run out.
	inGap bool
	// dirty is true while the message has a change that NextCommand has yet to put in a command.
	dirty bool
	// settlements holds the settlements that were applied to the message, and that its next command must record.
	settlements []appliedSettlement
}

// An origin is a message's place in the queue's topic, even if it has been redriven from the dead-letter topic.
type origin struct {
	partition int32
	offset    int64
}

// New returns the dispatcher of a queue as the metastore has it. Inherited leases get their whole time again. The
// dispatcher goes by the monotonic clock, and clusterTime converts a reading of that to a time that may be stored.
func New(
	q *metaapi.Queue, cursors []*metaapi.QueueCursor, receipts []byte,
	now time.Time, clusterTime func(time.Time) time.Time,
) *Dispatcher {
	d := &Dispatcher{queue: q, clusterTime: clusterTime, keyQueues: newKeyQueues(), leases: newLeases()}
	d.addSources(cursors)
	d.lettersChecked = max(q.LettersChecked, d.source(meta.DeadLetters).next)
	for key, mask := range meta.UnpackQueueReceipts(receipts) {
		d.receipts.add(key, mask)
	}
	leases := make(map[int64]*lease)
	for _, s := range d.sources {
		for _, span := range s.inherited {
			for offset := span.First; span.State != metaapi.SpanState_DONE && offset < span.Limit; offset++ {
				d.inherit(d.open(s, offset), span, leases, now)
			}
		}
		s.skipInherited()
	}
	d.admitRedriven()
	return d
}

// inherit gives a message the state that an earlier dispatcher recorded. leases holds those inherited so far.
func (d *Dispatcher) inherit(m *message, span *metaapi.Span, leases map[int64]*lease, now time.Time) {
	m.failures, m.reason, m.alone = span.Failures, span.Reason, span.Alone
	if span.HasOrigin {
		m.origin, m.hasOrigin = origin{span.OriginPartition, m.offset + span.OriginShift}, true
	}
	if d.queue.Ordered {
		m.keyUnknown = true
		d.unknownKeys++
		m.source.toReread.add(m.offset)
	}
	switch span.State {
	case metaapi.SpanState_LEASED:
		if leases[span.Lease] == nil {
			leases[span.Lease] = d.leases.begin(span.Lease, LeaseCall{span.Worker, span.Call, span.Retries}, nil, now)
		}
		d.addToLease(m, leases[span.Lease], now)
	case metaapi.SpanState_DEAD_LETTERING:
		d.setState(m, deadLettering)
	default:
		// The delay is capped because the due time may have been stored by a clock that was ahead.
		d.delay(m, now.Add(min(time.UnixMilli(span.Due).Sub(d.clusterTime(now)), limits.RetryDelay)))
	}
}

// Update gives the dispatcher its queue's latest record, and the cursors of any partitions that are new.
func (d *Dispatcher) Update(q *metaapi.Queue, added []*metaapi.QueueCursor) {
	d.queue = q
	d.addSources(added)
	d.admitRedriven()
}

func (d *Dispatcher) addSources(cursors []*metaapi.QueueCursor) {
	for _, c := range cursors {
		s := &source{partition: c.Partition, next: c.Offset, inherited: c.Spans, end: math.MaxInt64}
		s.open.pages = make(map[int64]*page)
		d.sources = append(d.sources, s)
	}
}

// Partitions returns how many of the topic's partitions the dispatcher knows.
func (d *Dispatcher) Partitions() int32 { return int32(len(d.sources) - 1) }

// source returns nil for a partition that does not exist.
func (d *Dispatcher) source(partition int32) *source {
	if partition < meta.DeadLetters || partition >= d.Partitions() {
		return nil
	}
	return d.sources[partition+1]
}

// skipInherited moves next past any inherited spans that it has reached.
func (s *source) skipInherited() {
	for len(s.inherited) > 0 && s.inherited[0].First <= s.next {
		s.next = max(s.next, s.inherited[0].Limit)
		s.inherited = s.inherited[1:]
	}
}

// open adds a message, in the state behindKey.
func (d *Dispatcher) open(s *source, offset int64) *message {
	m := &message{source: s, offset: offset}
	if s.partition != meta.DeadLetters {
		m.origin, m.hasOrigin = origin{s.partition, offset}, true
	}
	s.open.add(m)
	d.counts[behindKey]++
	return m
}

func (d *Dispatcher) openCount() (n int) {
	for _, count := range d.counts {
		n += count
	}
	return n
}

// setState changes a message's state. The caller takes it out of the ready and deadLettering lists. It may stay in the
// delayed list and in its lease's, whose users skip the messages that have left.
func (d *Dispatcher) setState(m *message, to state) {
	if m.needsBody() && m.body != nil {
		d.bodies.unpin(m.body.chunk)
	}
	if m.state == leased {
		d.leases.remove(m)
	}
	// The lease that kept the message open has ended. A reread will meet the gap again, and finish the message.
	if m.inGap {
		m.inGap = false
		m.source.toReread.add(m.offset)
	}
	d.counts[m.state]--
	m.state = to
	if to != done {
		d.counts[to]++
	}
	if m.needsBody() {
		d.enqueue(m)
	}
}

// needsBody reports whether a message's body is about to be used.
func (m *message) needsBody() bool { return m.state == ready || m.state == deadLettering }

// enqueue puts a message that needs its body in the list for its state, or else has the body read again.
func (d *Dispatcher) enqueue(m *message) {
	switch {
	case m.body == nil:
		m.source.toReread.add(m.offset)
		return
	case m.state == deadLettering:
		d.deadLettering = append(d.deadLettering, m)
	case m.alone:
		d.readyAlone = append(d.readyAlone, m)
	case m.retryDue:
		d.readyRetries = append(d.readyRetries, m)
	default:
		d.ready = append(d.ready, m)
	}
	d.bodies.pin(m.body.chunk)
}

// finish makes a message done, and the next of its key ready.
func (d *Dispatcher) finish(m *message) {
	d.setState(m, done)
	d.changes.addMessage(m)
	m.source.open.remove(m)
	d.bodies.remove(m)
	d.activity.finished()
	if m.keyUnknown {
		d.unknownKeys--
	}
	if next := d.keyQueues.remove(m); next != nil && next.state == behindKey {
		d.setState(next, ready)
	}
}

// pop removes the first message of a list. It clears the slot, so that the message can be collected.
func pop(list *[]*message) *message {
	m := (*list)[0]
	(*list)[0] = nil
	*list = (*list)[1:]
	return m
}
