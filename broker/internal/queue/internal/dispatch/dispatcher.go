// Package dispatch is the state machine of one queue: which messages are leased, which wait, and for what. It does no
// I/O and reads no clock. Batches and workers' settlements go in. Jobs, reads to make and commands for the metastore
// come out. It keeps these invariants:
//
//   - A message is unfinished from when it is read until it is done, and is never read as new again.
//   - In an ordered queue only a key's head, which is its first unfinished message, is ever leased.
//   - A redriven dead letter is read only once the message that it was written for is done.
//   - Changes are recorded in order. The caller must not act on a change, by handing out a job or confirming an ack,
//     until the metastore has it: see Sequence.
//
// A message is open while the dispatcher has a message value for it, and the number of those is bounded. The other
// unfinished messages wait for a retry as packed spans (retries.go), or behind their key as a count (keys.go).
//
// A message or a lease is inherited if an earlier Dispatcher recorded it in the metastore, and New took it from there.
package dispatch

import (
	"cmp"
	"math"
	"slices"
	"sort"
	"time"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
)

// Config is what a dispatcher starts from.
type Config struct {
	// Queue, Cursors and Receipts are as the metastore has them.
	Queue    *metaapi.Queue
	Cursors  []*meta.QueueCursor
	Receipts []byte
	// ClusterTime converts readings of the monotonic clock, which the dispatcher uses, to times that can be stored.
	ClusterTime func(time.Time) time.Time
	Observer    Observer
}

// An Observer is told of each attempt, for the metrics.
type Observer interface {
	// Began is called for a message's first attempt, with the time since the message was stored.
	Began(waited time.Duration)
	// Ended is called with the time since the attempt was leased.
	Ended(outcome Outcome, ran time.Duration)
}

// An Outcome is how an attempt has ended.
type Outcome int

// The outcomes. Outcomes is their number.
const (
	Acked Outcome = iota
	Failed
	Rejected
	Released
	Expired
	TimedOut
	Outcomes
)

func (o Outcome) String() string {
	return [...]string{"acked", "failed", "rejected", "released", "expired", "timed_out"}[o]
}

// bounds limit the open messages. Tests use smaller ones.
type bounds struct {
	// Reading pauses while so many messages are ready, or so many are leased or being dead-lettered.
	ready, leased int
	// followers is about how many open messages wait behind their keys, and keyFollowers how many behind one key.
	followers, keyFollowers int
	// retries is how many due retries are opened at a time.
	retries int
}

var defaultBounds = bounds{ready: 25_000, leased: 200_000, followers: 50_000, keyFollowers: 512, retries: 10_000}

// A Dispatcher holds a queue's unfinished messages. It is not safe for concurrent use.
type Dispatcher struct {
	// queue has the same settings for the dispatcher's whole life.
	queue       *metaapi.Queue
	clusterTime func(time.Time) time.Time
	observer    Observer
	bounds      bounds
	// sources has the dead-letter topic, and then the partitions.
	sources []*source
	// counts has the number of open messages in each state.
	counts [done]int
	// readyUntried counts the ready messages that have not been tried and have their bodies, and readyAgain counts those
	// that have been tried.
	readyUntried, readyAgain int

	// Each ready message whose body is cached is in one of three lists, in order of arrival: those that must be a
	// worker's only job, those whose retry is due, and the rest.
	readyAlone, readyRetries, ready []*message
	// lastWasRetry is true if the last job came from readyRetries.
	lastWasRetry bool
	// deadLettering holds the messages that are to be written to the dead-letter topic, if their bodies are cached.
	deadLettering []*message
	// lettersChecked is an offset in the dead-letter topic. Every dead letter below it was written for a message that is
	// now done.
	lettersChecked int64
	// discarded has the messages that an operator has discarded before their turn, and their keys.
	discarded map[place]meta.KeyHash
	// discardedOpen has those that were discarded while leased or being dead-lettered, even if they are now done.
	discardedOpen []*message

	keys     keys
	retries  retries
	bodies   bodyCache
	leases   leases
	receipts receipts
	changes  changes
	activity activity
}

// A source is a partition of the queue's topic, or the dead-letter topic.
type source struct {
	partition int32
	open      openIndex
	// next is the first offset that has yet to be read. inherited holds the ranges beyond next that earlier dispatchers
	// recorded in the metastore. New has already taken in their unfinished messages, so next jumps over them.
	next      int64
	inherited []metaapi.Range
	// end is where reading stops. For the dead-letter topic, that is after the letters that have been redriven.
	end int64
	// toReread has the offsets whose bodies must be read again. It may also hold some that no longer need it.
	// lettersToReread is the same for the messages that are to be dead-lettered.
	toReread, lettersToReread offsetSet
	// evicted counts the ready messages that have not been tried, and whose bodies must be read again.
	evicted int
	// retries holds the messages that wait for a retry and are not open. None of them is due before earliestRetry.
	retries       meta.SpanList
	earliestRetry int64
	scanner       scanner
}

// A state is what an open message is waiting for, or that it is no longer open.
type state uint8

const (
	// unplaced is the state of a new message, until its key has been looked at. A letter that has been redriven by itself
	// is opened before it is read, and so keeps this state for a while.
	unplaced state = iota
	// following waits for the earlier messages of its key.
	following
	ready
	leased
	// delayed waits for its retry, and is about to be packed.
	delayed
	// deadLettering is to be written to the dead-letter topic.
	deadLettering
	// done is also the state of a message value that has been closed.
	done
)

// A message is one offset of a source.
type message struct {
	source *source
	offset int64
	state  state

	// failures counts the failed attempts, and reason says why the latest failed.
	failures int32
	reason   string
	// alone is true if the message's last allowed attempt expired while its worker had other jobs, any of which may have
	// killed the worker. The attempt is then repeated as a worker's only job.
	alone bool
	// discarded is true if an operator has discarded or purged the message. If it is leased, it keeps its key until the
	// attempt ends, since its handler may still be running. If it is being dead-lettered, it has no key.
	discarded bool
	// retryDue is true from when its retry falls due until it is leased. tried is true once it may have been leased.
	retryDue, tried bool
	// due is when a delayed message is retried, or when a leased one expires.
	due   time.Time
	lease *lease

	// body is nil if it has been evicted, or has yet to be read by this dispatcher.
	body *body
	// key is UnknownKey for a redriven letter, and for a message that format 1 recorded, until the body has been read. It
	// is NoKey in a queue that is not ordered.
	key      meta.KeyHash
	keyQueue *keyQueue
	// layout is that of the topic when a follower was stored.
	layout int32
	// A redriven message has an origin only once its letter has been read, by this dispatcher or an earlier one.
	origin    place
	hasOrigin bool
	// inGap is true if a reread found a gap in its place while it was leased, and the lease is left to run out. It is
	// also true if it was discarded while being dead-lettered, and its body is an empty one that stands in.
	inGap bool
	// settled is the settlement that is being applied, which the message's next change must record.
	settled appliedSettlement
}

// A place is an offset in a source. A message's origin is its place in the queue's topic, even if it has been redriven.
type place struct {
	partition int32
	offset    int64
}

func byPlace(a, b *message) int {
	if a.source != b.source {
		return cmp.Compare(a.source.partition, b.source.partition)
	}
	return cmp.Compare(a.offset, b.offset)
}

// New returns the dispatcher of a queue as the metastore has it. Inherited leases start again at their full time.
func New(cfg Config, now time.Time) *Dispatcher {
	q := cfg.Queue
	d := &Dispatcher{
		queue: q, clusterTime: cfg.ClusterTime, observer: cfg.Observer, bounds: defaultBounds,
		discarded: make(map[place]meta.KeyHash), keys: newKeys(), retries: retries{epoch: now}, leases: newLeases(),
	}
	for _, job := range q.Discarded {
		d.discarded[place{job.Source, job.Offset}] = meta.KeyHash(job.Key)
	}
	for key, mask := range meta.UnpackQueueReceipts(cfg.Receipts) {
		d.receipts.add(key, mask)
	}
	d.addSources(cfg.Cursors)
	if d.lettersChecked = q.LettersChecked; d.format() < 2 {
		// Format 1 does not record the offset. It has no purge either, which could take the cursor past it.
		d.lettersChecked = d.source(meta.DeadLetters).next
	}
	leases := make(map[int64]*lease)
	for i, s := range d.sources {
		d.inherit(s, cfg.Cursors[i].Spans, leases, now)
	}
	d.admitRedriven()
	return d
}

// inherit takes in the spans that earlier dispatchers recorded. leases holds the leases inherited so far.
func (d *Dispatcher) inherit(s *source, spans meta.SpanList, leases map[int64]*lease, now time.Time) {
	packer := retryPacker{d: d, source: s}
	clusterNow := d.clusterTime(now).UnixMilli()
	for span := range spans.From(0) {
		if last := len(s.inherited) - 1; last >= 0 && s.inherited[last].Limit == span.First {
			s.inherited[last].Limit = span.Limit
		} else {
			s.inherited = append(s.inherited, metaapi.Range{First: span.First, Limit: span.Limit})
		}
		span.Due = inheritedDelay(span.Due, clusterNow)
		switch {
		case span.State == meta.Done:
		case span.State == meta.Parked:
			d.inheritBacklog(s, span)
		case span.State == meta.Retrying && (span.Key != meta.UnknownKey || !d.queue.Ordered):
			packer.add(span)
		default:
			for offset := span.First; offset < span.Limit; offset++ {
				d.inheritMessage(d.openFrom(s, &span, offset), &span, leases, now)
			}
		}
	}
	packer.flush()
	s.skipInherited()
}

func (d *Dispatcher) inheritMessage(m *message, span *meta.Span, leases map[int64]*lease, now time.Time) {
	if span.State == meta.Redriven {
		m.source.toReread.add(m.offset)
		return
	}
	if span.Discarded {
		m.discarded, d.discardedOpen = true, append(d.discardedOpen, m)
	}
	if m.key == meta.UnknownKey {
		d.keys.unknown++
		m.source.toReread.add(m.offset)
	} else {
		d.makeHead(m)
	}
	switch span.State {
	case meta.Leased:
		d.inheritLeased(m, span.Lease, leases, now)
	case meta.DeadLettering:
		d.setState(m, deadLettering)
	default:
		d.delay(m, now.Add(time.Duration(span.Due)*time.Millisecond))
	}
}

// Update gives the dispatcher a later record of the same revision, and the cursors of any partitions that are new.
func (d *Dispatcher) Update(q *metaapi.Queue, added []*meta.QueueCursor) {
	d.queue = q
	d.addSources(added)
	d.admitRedriven()
}

func (d *Dispatcher) addSources(cursors []*meta.QueueCursor) {
	for _, c := range cursors {
		s := &source{partition: c.Partition, next: c.Offset, end: math.MaxInt64, earliestRetry: math.MaxInt64}
		s.open.pages = make(map[int64]*page)
		d.sources = append(d.sources, s)
	}
}

// format returns the cluster format in which changes are recorded. Format 1 has no place for parked keys or for the
// hashes of keys. Its queues therefore keep every follower open, and stop reading when they have too many.
func (d *Dispatcher) format() int32 { return int32(min(d.queue.Revision, 1)) + 1 }

// Partitions returns how many of the topic's partitions the dispatcher knows.
func (d *Dispatcher) Partitions() int32 { return int32(len(d.sources) - 1) }

// source returns nil for a partition that does not exist.
func (d *Dispatcher) source(partition int32) *source {
	if partition < meta.DeadLetters || partition >= d.Partitions() {
		return nil
	}
	return d.sources[partition+1]
}

// hasRead reports whether this dispatcher or an earlier one has read an offset.
func (s *source) hasRead(offset int64) bool {
	i := sort.Search(len(s.inherited), func(i int) bool { return s.inherited[i].Limit > offset })
	return offset < s.next || i < len(s.inherited) && s.inherited[i].First <= offset
}

// passOver has an offset that has yet to be read passed over, as if an earlier dispatcher had recorded it.
func (s *source) passOver(offset int64) {
	i := sort.Search(len(s.inherited), func(i int) bool { return s.inherited[i].First > offset })
	// Descriptions share the list.
	s.inherited = slices.Insert(slices.Clip(s.inherited), i, metaapi.Range{First: offset, Limit: offset + 1})
	s.skipInherited()
}

// skipInherited moves next past any inherited ranges that it has reached.
func (s *source) skipInherited() {
	for len(s.inherited) > 0 && s.inherited[0].First <= s.next {
		s.next = max(s.next, s.inherited[0].Limit)
		s.inherited = s.inherited[1:]
	}
}

// open adds a message, in the state unplaced.
func (d *Dispatcher) open(s *source, offset int64, key meta.KeyHash) *message {
	m := &message{source: s, offset: offset, key: key}
	if s.partition != meta.DeadLetters {
		m.origin, m.hasOrigin = place{s.partition, offset}, true
	}
	s.open.add(m)
	d.counts[unplaced]++
	return m
}

// openFrom opens one of a span's messages. spanOf is its inverse.
func (d *Dispatcher) openFrom(s *source, span *meta.Span, offset int64) *message {
	m := d.open(s, offset, span.KeyAt(offset))
	if !d.queue.Ordered || span.Discarded && span.State == meta.DeadLettering {
		m.key = meta.NoKey
	}
	m.failures, m.reason, m.alone, m.tried = span.Failures, span.Reason, span.Alone, span.State != meta.Redriven
	m.origin.partition, m.origin.offset, m.hasOrigin = span.OriginOf(s.partition, offset)
	return m
}

// close forgets an open message. The caller records that it is done, or keeps it in another form.
func (d *Dispatcher) close(m *message) {
	d.setState(m, done)
	m.source.open.remove(m)
	d.bodies.remove(m)
}

// unfinished counts the messages that have been read and are not done.
func (d *Dispatcher) unfinished() int64 {
	n := d.retries.count + d.keys.unread
	for _, count := range d.counts {
		n += int64(count)
	}
	return n
}

// setState changes a message's state. The caller takes it out of the ready and deadLettering lists. It may stay in the
// list of delayed messages and in its lease's, since the code that reads those skips stale entries.
func (d *Dispatcher) setState(m *message, to state) {
	if m.needsBody() && m.body != nil {
		d.bodies.unpin(m)
	}
	if m.state == leased {
		d.leases.remove(m)
	}
	// The lease that kept the message open has ended. A reread will meet the gap again, and finish the message.
	if m.inGap {
		m.inGap = false
		m.source.toReread.add(m.offset)
	}
	d.countIfReady(m, -1)
	d.counts[m.state]--
	m.state = to
	d.countIfReady(m, 1)
	if to != done {
		d.counts[to]++
	}
	if m.needsBody() {
		d.enqueue(m)
	}
}

func (d *Dispatcher) countIfReady(m *message, change int) {
	switch {
	case m.state != ready:
	case m.tried:
		d.readyAgain += change
	case m.body == nil:
		m.source.evicted += change
	default:
		d.readyUntried += change
	}
}

// needsBody reports whether a message's body is about to be used.
func (m *message) needsBody() bool { return m.state == ready || m.state == deadLettering }

// enqueue puts a message that needs its body in the list for its state, or else asks for the body to be read again.
func (d *Dispatcher) enqueue(m *message) {
	switch {
	case m.state == deadLettering && (m.body == nil || !d.bodies.mayPin(m, forLetters, maxLetterBytes)):
		d.bodies.remove(m)
		m.source.lettersToReread.add(m.offset)
		return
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
	d.bodies.pin(m)
}

// makeReady gives an untried message its turn.
func (d *Dispatcher) makeReady(m *message) {
	at := place{m.source.partition, m.offset}
	if _, discarded := d.discarded[at]; !discarded {
		d.setState(m, ready)
		return
	}
	delete(d.discarded, at)
	d.changes.together(func() {
		d.changes.add(change{kind: discardChange, partition: at.partition, span: meta.Span{First: at.offset}})
		d.finish(m)
	})
}

// finish marks a message as done, and gives the next message of its key its turn. The message is not a follower.
func (d *Dispatcher) finish(m *message) {
	if m.key == meta.UnknownKey && m.state != unplaced {
		d.keys.unknown--
	}
	d.close(m)
	d.record(m)
	d.activity.finished()
	d.keys.pace.finished++
	if q := m.keyQueue; q != nil && q.head == m {
		q.head = nil
		d.advanceKey(q)
	}
}

// pop removes the first message of a list. It clears the slot, so that the message can be collected.
func pop(list *[]*message) *message {
	m := (*list)[0]
	(*list)[0] = nil
	*list = (*list)[1:]
	return m
}
