package dispatch

// This file says what the caller should read, and takes in what it has read.

import (
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/record"
)

// A ReadKind is a reason to read a source.
type ReadKind int

// The kinds of read. ReadKinds is their number.
const (
	// Fresh reads new messages.
	Fresh ReadKind = iota
	// Reread supplies the bodies of open messages.
	Reread
	// Scan looks for the followers of parked keys.
	Scan
	ReadKinds
)

// A Read is one request for a source's messages.
type Read struct {
	Kind      ReadKind
	Partition int32
	Offset    int64
}

const (
	// AddBatches ignores the rest of a read once it has unpacked maxChunkBytes, since batches may be highly compressed.
	maxChunkBytes = 4 << 20
	// Reading pauses while so many changes wait for the metastore. It also bounds those that one read makes.
	maxPendingChanges = 2 * maxCommandChanges
)

// hasRoom reports whether more messages may be made ready.
func (d *Dispatcher) hasRoom() bool {
	return d.keys.unknown == 0 && d.readyUntried < d.bounds.ready && len(d.changes.list) < maxPendingChanges &&
		d.counts[leased]+d.counts[deadLettering] < d.bounds.leased
}

// NextRead returns the offset from which a partition should be read for a reason, if it should be.
func (d *Dispatcher) NextRead(kind ReadKind, partition int32) (offset int64, wanted bool) {
	switch s := d.source(partition); kind {
	case Fresh:
		return s.next, d.wantsMessages(s)
	case Reread:
		return d.nextReread(s)
	default:
		return d.nextScan(s)
	}
}

// FirstUnread returns the first offset of a partition that has not been read.
func (d *Dispatcher) FirstUnread(partition int32) int64 { return d.source(partition).next }

func (d *Dispatcher) wantsMessages(s *source) bool {
	if s.partition == meta.DeadLetters && (s.next >= s.end || d.keys.redriven >= d.bounds.followers) {
		return false
	}
	// Evicted jobs hold up only their own source, since that may be unreadable.
	if s.evicted >= d.bounds.ready {
		return false
	}
	return d.hasRoom() && d.bodies.pinned[forFresh] < maxFreshBytes && !d.followersFull() && !d.isFullAtFormat1()
}

func (d *Dispatcher) isFullAtFormat1() bool {
	return d.format() < 2 && d.unfinished() >= int64(d.bounds.followers)
}

// nextReread returns an offset whose body is needed and is not cached.
func (d *Dispatcher) nextReread(s *source) (offset int64, wanted bool) {
	if d.bodies.pinned[forLetters] < maxLetterBytes {
		offset, wanted = s.lettersToReread.first(func(offset int64) (wanted, later bool) {
			m := s.open.at(offset)
			return m != nil && m.body == nil && m.state == deadLettering, false
		})
		if wanted {
			return offset, true
		}
	}
	// No new message is read until every inherited key is known, so rereads get all the room until then.
	limit := maxRereadBytes
	if d.keys.unknown != 0 {
		limit += maxFreshBytes
	}
	if d.bodies.pinned[forRereads] >= limit {
		return 0, false
	}
	return d.firstToReread(s)
}

func (d *Dispatcher) firstToReread(s *source) (offset int64, wanted bool) {
	return s.toReread.first(func(offset int64) (wanted, later bool) {
		switch m := s.open.at(offset); {
		case m == nil || m.body != nil || m.inGap && m.state == leased:
			return false, false
		case m.state == unplaced:
			return d.keys.unknown == 0, true
		default:
			return m.state == ready || m.key == meta.UnknownKey, false
		}
	})
}

// AddBatches takes in the result of a read.
func (d *Dispatcher) AddBatches(read Read, batches []*brokerapi.StoredBatch) (err error) {
	u := unpacker{Dispatcher: d, read: read, source: d.source(read.Partition), reached: read.Offset}
	u.chunk = d.bodies.begin(read.Kind)
	d.changes.together(func() {
		for _, batch := range batches {
			if err != nil || u.bytes >= maxChunkBytes || u.stopped {
				break
			}
			err = u.unpack(batch)
		}
		d.recordChangedBacklogs()
	})
	if u.removedTo > 0 {
		d.AddGap(read, &brokerapi.Gap{FirstOffset: read.Offset, NextOffset: u.removedTo})
	} else if read.Kind == Scan {
		d.endScan(u.source, read.Offset, u.reached, nil)
	}
	d.bodies.end(u.chunk)
	return err
}

// An unpacker takes in the batches of one read.
type unpacker struct {
	*Dispatcher
	read   Read
	source *source
	chunk  *chunk
	// reached is the offset after the last record that has been looked at, and bytes is the size of those records.
	reached int64
	bytes   int
	// stopped is set once there is no room for the next record.
	stopped bool
	// removedTo is set if compaction has removed the message that was to be read again, and those up to this offset. It
	// waits for queues, but a restore may have taken this one back.
	removedTo int64
}

func (u *unpacker) unpack(batch *brokerapi.StoredBatch) error {
	size, kept := 0, len(u.chunk.messages)
	defer func() {
		u.bytes += size
		// A body that is kept holds the memory of its whole batch.
		if kept = len(u.chunk.messages) - kept; kept > 0 {
			u.bodies.charge(u.chunk, max(size, len(batch.Batch))+kept*bodyOverhead)
		}
	}()
	for r, err := range record.Batch(batch.Batch).Records() {
		if err != nil {
			return err
		}
		b := body{Record: r, appendTime: batch.AppendTime}
		size += b.size() - bodyOverhead + recordOverhead
		if !u.stopped {
			u.addRecord(&b, batch.Layout)
		}
	}
	return nil
}

// addRecord gives a body to its message, which it opens first if the read calls for that.
func (u *unpacker) addRecord(b *body, layout int32) {
	s := u.source
	from, ours := place{s.partition, b.Offset}, true
	if s.partition == meta.DeadLetters {
		from, ours = b.unwrapLetter(u.queue.Name)
	}
	if u.read.Kind == Fresh && b.Offset > s.next {
		u.passRemoved(s, b.Offset)
	} else if u.read.Kind != Fresh && u.reached == u.read.Offset && b.Offset > u.reached {
		u.stopped, u.removedTo = true, b.Offset
		return
	}
	isNew := u.read.Kind == Fresh && b.Offset == s.next && b.Offset < s.end
	isScanned := u.read.Kind == Scan && b.Offset >= u.read.Offset && b.Offset < s.next
	if (isNew || isScanned) && u.isOverfull() {
		u.stopped = true
		return
	}
	u.reached = max(u.reached, b.Offset+1)
	m := s.open.at(b.Offset)
	switch {
	case isNew && ours:
		m = u.addMessage(s, b.Offset, b.Key, layout)
	case isNew:
		u.changes.addDone(s, b.Offset, b.Offset+1)
	case isScanned && m == nil:
		m = u.scanRecord(s, u.read.Offset, b.Offset, b.Key, layout)
	}
	if isNew {
		s.next++
		s.skipInherited()
		s.scanner.idle = s.scanner.idle && len(s.inherited) == 0 && s.next == b.Offset+1
	}
	if m != nil && m.body == nil && (m.state != unplaced || u.keys.unknown == 0) {
		m.origin, m.hasOrigin = from, true
		u.addBody(m, b)
	}
}

// isOverfull reports whether reads that were in flight have taken the dispatcher as far past its bounds as it may go.
func (u *unpacker) isOverfull() bool {
	unparked := u.keys.redriven
	if u.format() < 2 {
		unparked = u.counts[following]
	}
	return u.readyUntried >= 2*u.bounds.ready || unparked >= 2*u.bounds.followers ||
		len(u.changes.list)+len(u.keys.changed) >= 2*maxPendingChanges
}

func (u *unpacker) addBody(m *message, b *body) {
	u.countIfReady(m, -1)
	u.bodies.add(u.chunk, m, b)
	u.countIfReady(m, 1)
	if m.needsBody() {
		u.enqueue(m)
	}
	if m.key == meta.UnknownKey {
		m.key = u.hashOf(b.Key)
		if m.state != unplaced {
			u.keys.unknown--
			u.makeHead(m)
		}
	}
	switch {
	case m.state == unplaced:
		u.place(m)
	case m.state == following && m.keyQueue.head == nil:
		u.advanceKey(m.keyQueue)
	}
}

// AddGap is AddBatches for a read that found a gap. It returns how many offsets that makes done.
func (d *Dispatcher) AddGap(read Read, gap *brokerapi.Gap) (skipped int64) {
	switch s := d.source(read.Partition); read.Kind {
	case Fresh:
		if gap.Reason == brokerapi.GapReason_COMPACTED {
			d.passRemoved(s, gap.NextOffset)
			return 0
		}
		return d.skipUnread(s, gap)
	case Reread:
		return d.finishUnreadable(s, gap)
	default:
		d.endScan(s, gap.FirstOffset, gap.NextOffset, gap)
		return 0
	}
}

// skipUnread moves a source past a gap, and counts as skipped the offsets that this makes done.
func (d *Dispatcher) skipUnread(s *source, gap *brokerapi.Gap) (skipped int64) {
	if gap.FirstOffset > s.next {
		return 0
	}
	d.changes.together(func() {
		if skipped = d.passRemoved(s, gap.NextOffset); skipped > 0 {
			d.changes.add(change{kind: skipChange, skipped: skipped})
		}
	})
	return skipped
}

// passRemoved moves a source up to an offset, past some that have no messages. It makes done those that were not
// inherited, and returns their number.
func (d *Dispatcher) passRemoved(s *source, limit int64) (passed int64) {
	for limit = min(limit, s.end); s.next < limit; s.skipInherited() {
		next := limit
		if len(s.inherited) > 0 {
			next = min(limit, s.inherited[0].First)
		}
		d.changes.addDone(s, s.next, next)
		passed += next - s.next
		s.next, s.scanner.idle = next, false
	}
	return passed
}

// finishUnreadable makes done the open messages in a gap whose bodies are not cached. A follower waits for its turn.
func (d *Dispatcher) finishUnreadable(s *source, gap *brokerapi.Gap) (finished int64) {
	for m := range s.open.all() {
		switch {
		case m.body != nil || m.offset < gap.FirstOffset || m.offset >= gap.NextOffset || m.state == following:
		case m.state == leased:
			// Its worker still has a copy, so its key is not free yet.
			m.inGap = true
		case m.discarded && m.hasOrigin:
			// Its letter may be stored, or on its way. Only a conditional write finds that out, and keeps a late one out.
			c := d.bodies.begin(Reread)
			d.bodies.add(c, m, new(body))
			m.inGap = true
			d.enqueue(m)
			d.bodies.end(c)
		default:
			d.changes.together(func() {
				d.changes.add(change{kind: skipChange, skipped: 1})
				d.finish(m)
			})
			finished++
		}
	}
	return finished
}
