package dispatch

// This file keeps each key of an ordered queue in order, without letting its backlog hold up other keys.
//
// A key's first unfinished message is its head, and the rest are its followers. While all of a key's followers are
// open, the metastore has them as untried. Once one cannot be, the key is parked in each partition that has some. The
// metastore then has one Parked span, at the first of them, and the others are recorded as done, so that a backlog of
// any length takes one span. The dispatcher keeps the first few followers open, and only counts the rest. scan.go finds
// those again as their turn comes near.
//
// A parked key's head is always on record, even before it is leased, and none of its followers is untried. A new
// dispatcher could otherwise find a follower before it had read an earlier message.

import (
	"bytes"
	"slices"

	"github.com/quire-mq/quire/internal/meta"
)

// keyPrefixBytes is how much of a key is kept for descriptions.
const keyPrefixBytes = 128

type keys struct {
	// queues has the keys that have an open message or a backlog, and retrying has those whose head is a packed retry.
	queues   map[meta.KeyHash]*keyQueue
	retrying map[meta.KeyHash]struct{}
	// unknown counts the inherited heads whose keys have yet to be read. Nothing new is opened while there are any.
	unknown int
	// redriven counts the open followers that are redriven letters. unread counts the followers that are not open.
	redriven int
	unread   int64
	// changed has the backlogs whose Parked spans must be recorded again.
	changed []*backlog

	pace pace
	// untrimmable is set if trimFollowers could make no room. Reading then goes on without opening followers.
	untrimmable bool
}

func newKeys() keys {
	return keys{queues: make(map[meta.KeyHash]*keyQueue), retrying: make(map[meta.KeyHash]struct{})}
}

// A keyQueue is a key's unfinished messages.
type keyQueue struct {
	hash meta.KeyHash
	// prefix is nil until this dispatcher has read a follower. Most keys never have one, and so are spared the copy.
	prefix []byte
	// head is nil if it is a packed retry, or if the next follower has yet to take its place.
	head *message
	// followers has those that are open, in the order in which they are to be done.
	followers []*message
	backlogs  []*backlog
}

// A backlog is a parked key's followers in one partition.
type backlog struct {
	queue  *keyQueue
	source *source
	// parkedAt is the offset of the Parked span. It is that of the first follower, unless that is lost or purged.
	parkedAt int64
	// unread counts the followers that come after the open ones. None of them is below next. If found is set, next is
	// the first of them. layout is that of the last batch in which a follower was seen, or 0.
	unread, next int64
	open, layout int32
	found        bool
	// recount is set while the followers that a purge has left are being counted.
	recount *recount
	// changed and listed are set while the backlog is in keys.changed, and in its source's scanner.
	changed, listed bool
	// scannedAt is the number of the last scan that it took part in.
	scannedAt int64
}

func (b *backlog) hasUnread() bool { return b.unread > 0 || b.recount != nil }

func (k *keys) isRetrying(hash meta.KeyHash) bool {
	_, ok := k.retrying[hash]
	return ok
}

// queueOf returns a key's queue, and makes it if need be. key is nil if it is not at hand.
func (k *keys) queueOf(hash meta.KeyHash, key []byte) *keyQueue {
	q := k.queues[hash]
	if q == nil {
		q = &keyQueue{hash: hash}
		k.queues[hash] = q
	}
	if q.prefix == nil {
		q.prefix = bytes.Clone(KeyPrefix(key))
	}
	return q
}

// KeyPrefix returns as much of a key as a description shows.
func KeyPrefix(key []byte) []byte { return key[:min(len(key), keyPrefixBytes)] }

func (q *keyQueue) backlogIn(s *source) *backlog {
	if i := slices.IndexFunc(q.backlogs, func(b *backlog) bool { return b.source == s }); i >= 0 {
		return q.backlogs[i]
	}
	return nil
}

// waiting counts a key's followers.
func (q *keyQueue) waiting() int64 {
	n := int64(len(q.followers))
	for _, b := range q.backlogs {
		n += b.unread
	}
	return n
}

func (d *Dispatcher) hashOf(key []byte) meta.KeyHash {
	keyed := d.queue.Ordered && key != nil //mutant:key-order
	if !keyed {
		return meta.NoKey
	}
	return meta.HashKey(key)
}

// isFailing reports whether a key's head has failed. Its followers may then wait for hours, so none is kept open.
func (d *Dispatcher) isFailing(q *keyQueue) bool {
	if q.head != nil {
		return q.head.failures > 0
	}
	return d.keys.isRetrying(q.hash)
}

// followerCount counts the open followers, apart from redriven letters.
func (d *Dispatcher) followerCount() int { return d.counts[following] - d.keys.redriven }

// addMessage takes in a message that has been read for the first time. It returns nil unless it has opened it.
func (d *Dispatcher) addMessage(s *source, offset int64, key []byte, layout int32) *message {
	hash := d.hashOf(key)
	// Letters are not parked, since an operator can redrive and discard them out of order.
	if hash == meta.NoKey || s.partition == meta.DeadLetters || d.format() < 2 {
		return d.open(s, offset, hash)
	}
	if d.keys.queues[hash] == nil && !d.keys.isRetrying(hash) {
		return d.open(s, offset, hash)
	}
	q := d.keys.queueOf(hash, key)
	mayOpen := len(q.followers) < d.bounds.keyFollowers && d.followerCount() < d.bounds.followers*3/2 &&
		!d.isFailing(q) && !slices.ContainsFunc(q.backlogs, (*backlog).hasUnread)
	if mayOpen && len(q.backlogs) == 0 {
		m := d.open(s, offset, hash)
		m.layout = layout
		return m
	}
	d.parkKey(q)
	b := d.park(q, s, offset)
	switch {
	case mayOpen:
		return d.openFollower(b, offset, layout)
	case b.recount != nil:
		return nil // The scan will count it.
	case b.unread == 0:
		b.next, b.found, b.layout = offset, true, layout
	}
	d.addUnread(b, 1)
	d.listForScan(b)
	return nil
}

// parkKey records a key's head and parks its open followers, unless the key is parked already.
func (d *Dispatcher) parkKey(q *keyQueue) {
	if len(q.backlogs) > 0 {
		return
	}
	if q.head != nil && q.head.state == ready {
		d.record(q.head) //mutant:parked-head
	}
	for _, m := range q.followers {
		if m.source.partition != meta.DeadLetters {
			d.park(q, m.source, m.offset).open++
		}
	}
}

// park records that a message waits behind its key, and returns its backlog.
func (d *Dispatcher) park(q *keyQueue, s *source, offset int64) *backlog {
	b := q.backlogIn(s)
	if b == nil {
		b = &backlog{queue: q, source: s, parkedAt: offset}
		q.backlogs = append(q.backlogs, b)
	}
	d.changes.addDone(s, offset, offset+1)
	d.backlogChanged(b)
	return b
}

func (d *Dispatcher) inheritBacklog(s *source, span meta.Span) {
	q := d.keys.queueOf(span.Key, nil)
	b := &backlog{queue: q, source: s, parkedAt: span.First, next: span.First, found: true}
	if span.PurgedTo != 0 {
		b.next, b.found, b.recount = span.PurgedTo, false, new(recount)
	}
	q.backlogs = append(q.backlogs, b)
	d.addUnread(b, span.Waiting)
	d.listForScan(b)
}

func (d *Dispatcher) addUnread(b *backlog, n int64) {
	b.unread += n
	d.keys.unread += n
}

func (d *Dispatcher) openFollower(b *backlog, offset int64, layout int32) *message {
	m := d.open(b.source, offset, b.queue.hash)
	m.layout = layout
	b.open++
	d.follow(m, b.queue)
	return m
}

func (d *Dispatcher) follow(m *message, q *keyQueue) {
	m.keyQueue, q.followers = q, append(q.followers, m)
	d.setState(m, following)
	if m.source.partition == meta.DeadLetters {
		d.keys.redriven++
	}
}

// place decides what an unplaced message waits for, now that it has its body.
func (d *Dispatcher) place(m *message) {
	if m.key == meta.NoKey {
		d.makeReady(m)
		return
	}
	q := d.keys.queueOf(m.key, nil)
	if q.head == nil && len(q.followers) == 0 && len(q.backlogs) == 0 && !d.keys.isRetrying(m.key) {
		m.keyQueue, q.head = q, m
		d.makeReady(m)
		return
	}
	d.follow(m, d.keys.queueOf(m.key, m.body.Key))
	d.advanceKey(q)
}

// makeHead makes an open message that has been tried its key's head again.
func (d *Dispatcher) makeHead(m *message) {
	if m.key != meta.NoKey {
		delete(d.keys.retrying, m.key)
		m.keyQueue = d.keys.queueOf(m.key, nil)
		m.keyQueue.head = m
	}
}

// headPacked notes that a head has been closed, to wait for its retry.
func (d *Dispatcher) headPacked(m *message) {
	if q := m.keyQueue; q != nil {
		q.head = nil
		d.closeFollowers(q, 0)
		if len(q.followers)+len(q.backlogs) == 0 {
			delete(d.keys.queues, q.hash)
		}
	}
}

// advanceKey makes a key's first follower its head, if it has none and that follower is at hand.
func (d *Dispatcher) advanceKey(q *keyQueue) {
	if q.head != nil || d.keys.isRetrying(q.hash) {
		return
	}
	defer func() {
		for _, b := range q.backlogs {
			d.listForScan(b)
		}
	}()
	if len(q.followers) == 0 {
		if len(q.backlogs) == 0 {
			delete(d.keys.queues, q.hash)
		}
		return
	}
	m := q.followers[0]
	b := q.backlogIn(m.source)
	if b != nil && b.open == 1 && b.unread > 0 && !b.found {
		return // The Parked span must move to the next follower, which has yet to be found.
	}
	q.head = pop(&q.followers)
	if m.source.partition == meta.DeadLetters {
		d.keys.redriven--
	}
	d.changes.together(func() {
		if b != nil {
			b.open--
			d.recordBacklog(b)
		}
		if b != nil || len(q.backlogs) > 0 {
			d.record(m)
		}
		d.makeReady(m)
	})
}

func (d *Dispatcher) backlogChanged(b *backlog) {
	if !b.changed {
		b.changed, d.keys.changed = true, append(d.keys.changed, b)
	}
}

// recordChangedBacklogs must be recorded together with the spans that park has made done.
func (d *Dispatcher) recordChangedBacklogs() {
	for _, b := range d.keys.changed {
		if b.changed {
			d.recordBacklog(b)
		}
	}
	d.keys.changed = nil
}

// recordBacklog moves a backlog's Parked span to its first follower, or removes an empty backlog.
func (d *Dispatcher) recordBacklog(b *backlog) {
	b.changed = false
	if b.recount != nil {
		return
	}
	q, from := b.queue, b.parkedAt
	switch {
	case b.open > 0:
		b.parkedAt = q.followers[slices.IndexFunc(q.followers, func(m *message) bool { return m.source == b.source })].offset
	case b.unread == 0:
		q.backlogs = slices.DeleteFunc(q.backlogs, func(other *backlog) bool { return other == b })
		d.changes.addDone(b.source, from, from+1)
		return
	case b.found:
		b.parkedAt = b.next
	}
	if b.parkedAt != from {
		d.changes.addDone(b.source, from, from+1)
	}
	d.changes.add(change{partition: b.source.partition, span: meta.Span{
		First: b.parkedAt, Limit: b.parkedAt + 1, State: meta.Parked, Key: q.hash, Waiting: int64(b.open) + b.unread,
	}})
}

// closeFollowers closes a key's followers after the first few, apart from redriven letters.
func (d *Dispatcher) closeFollowers(q *keyQueue, keep int) {
	if len(q.followers) <= keep || d.format() < 2 {
		return
	}
	d.changes.together(func() {
		d.parkKey(q)
		d.recordChangedBacklogs()
	})
	for i := len(q.followers) - 1; i >= keep; i-- {
		m := q.followers[i]
		if b := q.backlogIn(m.source); b != nil {
			b.next, b.found, b.layout = m.offset, true, m.layout
			b.open--
			d.addUnread(b, 1)
			d.listForScan(b)
			d.close(m)
		}
	}
	q.followers = slices.DeleteFunc(q.followers, func(m *message) bool { return m.state == done })
	if len(q.followers) == 0 {
		q.followers = nil
	}
}
