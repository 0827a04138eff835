package dispatch

// This file finds the followers that are not open, by reading their partition a second time. One scan serves every
// backlog whose next follower lies in the offsets that it reads.

import (
	"slices"

	"github.com/quire-mq/quire/internal/gen/brokerapi"
)

// A scanner chooses where a source is scanned.
type scanner struct {
	// backlogs has those that have unread followers, and whose keys are not failing. It may also hold some others.
	backlogs []*backlog
	// idle is set if none of them wants a scan, and each one's key has a head. A key without one may be waiting for
	// another partition, or for other keys to make room.
	idle bool
	// scans counts the scans so far. sweep is where the last of those that go through the source in order has ended.
	scans, sweep int64
}

// A recount is the progress of a scan for the followers that a purge has left.
type recount struct{ first, count int64 }

// listForScan is called whenever a backlog may have come to want a scan.
func (d *Dispatcher) listForScan(b *backlog) {
	if !d.mayScan(b) {
		return
	}
	sc := &b.source.scanner
	if !b.listed {
		b.listed, sc.backlogs = true, append(sc.backlogs, b)
	}
	sc.idle = sc.idle && b.queue.head != nil && !d.wantsScan(b)
}

func (d *Dispatcher) mayScan(b *backlog) bool {
	return b.recount != nil || b.unread > 0 && !d.isFailing(b.queue)
}

// share returns how many open followers a scan may give one key. Scans leave room for the reading of new messages.
func (d *Dispatcher) share(s *source) int {
	return min(max(d.bounds.followers/2/max(len(s.scanner.backlogs), 1), 1), d.bounds.keyFollowers)
}

// wantsScan reports whether a scan from a backlog's next offset would get it further. A key is refilled once it has
// used half of its share, or all but the last if there is no room for more bodies.
func (d *Dispatcher) wantsScan(b *backlog) bool {
	low := d.share(b.source) / 2
	if d.followersFillCache() {
		low = min(low, 1)
	}
	return b.recount != nil || !b.found && b.open <= 1 || len(b.queue.followers) <= low && d.mayOpenNext(b)
}

// mayOpenNext reports whether there is room for a backlog's next follower, and no other must come before it. A resize
// may move a key to any partition, so its followers of earlier layouts come first, wherever they are.
func (d *Dispatcher) mayOpenNext(b *backlog) bool {
	q, room := b.queue, d.bounds.followers*3/4
	if q.head == nil && len(q.followers) == 0 {
		room = 2 * d.bounds.followers // This follower would be the head.
	}
	earlier := func(other *backlog) bool { return other.hasUnread() && other.layout < b.layout } //mutant:parked-layout
	return d.followerCount() < room && len(q.followers) < d.share(b.source) && !slices.ContainsFunc(q.backlogs, earlier)
}

// nextScan returns the offset from which a source should be scanned, if it should be.
//
// Every other scan goes on from the last, so that many backlogs are served in one pass. The rest begin at the backlog
// that has waited longest, so that no key waits for the whole of a long pass.
func (d *Dispatcher) nextScan(s *source) (offset int64, wanted bool) {
	sc := &s.scanner
	if sc.idle || len(sc.backlogs) == 0 || !d.hasRoom() || d.bodies.pinned[forRereads] >= maxRereadBytes {
		return 0, false
	}
	d.endBacklogs(s)
	var lowest, ahead, longestWaiting *backlog
	headless := false
	for _, b := range sc.backlogs {
		if b.next >= s.next || !d.wantsScan(b) {
			headless = headless || b.queue.head == nil
			continue
		}
		if lowest == nil || b.next < lowest.next {
			lowest = b
		}
		if b.next >= sc.sweep && (ahead == nil || b.next < ahead.next) {
			ahead = b
		}
		if longestWaiting == nil || b.scannedAt < longestWaiting.scannedAt {
			longestWaiting = b
		}
	}
	switch {
	case lowest == nil:
		// A key lists itself again when its head is finished.
		sc.idle = !headless
		return 0, false
	case sc.scans%2 == 1:
		return longestWaiting.next, true
	case ahead != nil:
		return ahead.next, true
	}
	return lowest.next, true
}

// endBacklogs settles the counts of the backlogs that have been scanned as far as anything has been read, and drops
// from the scanner those that no longer belong there.
func (d *Dispatcher) endBacklogs(s *source) {
	sc := &s.scanner
	for _, b := range sc.backlogs {
		if b.hasUnread() && b.next >= s.next && len(s.inherited) == 0 {
			d.changes.together(func() { d.endBacklog(b) })
		}
	}
	sc.backlogs = slices.DeleteFunc(sc.backlogs, func(b *backlog) bool {
		b.listed = d.mayScan(b)
		return !b.listed
	})
}

func (d *Dispatcher) endBacklog(b *backlog) {
	if r := b.recount; r != nil {
		b.recount, b.next, b.found, b.layout = nil, r.first, true, 0
		d.addUnread(b, r.count)
	} else {
		// The followers that the scan has not met were in gaps.
		d.changes.add(change{kind: skipChange, skipped: b.unread})
		d.addUnread(b, -b.unread)
	}
	d.recordBacklog(b)
	d.advanceKey(b.queue)
}

// scanRecord looks at a record of a scan that began at an offset. It returns the follower that it has opened, if any.
func (d *Dispatcher) scanRecord(s *source, from, offset int64, key []byte, layout int32) *message {
	q := d.keys.queues[d.hashOf(key)]
	if q == nil {
		return nil
	}
	b := q.backlogIn(s)
	// A backlog that has found its next follower, and could not open it, takes no more of this scan.
	if b == nil || !d.mayScan(b) || b.next < from || offset < b.next || b.found && offset != b.next {
		return nil
	}
	if r := b.recount; r != nil {
		if r.count++; r.count == 1 {
			r.first = offset
		}
		b.next = offset + 1
		return nil
	}
	d.keys.queueOf(q.hash, key)
	var m *message
	b.next, b.found, b.layout, b.scannedAt = offset, true, layout, s.scanner.scans
	if d.mayOpenNext(b) {
		b.next, b.found = offset+1, false
		d.addUnread(b, -1)
		m = d.openFollower(b, offset, layout)
		if b.open == 1 && b.parkedAt != offset {
			d.recordBacklog(b)
		}
	}
	return m
}

// endScan notes that the offsets from one up to another have been scanned, or are a gap.
func (d *Dispatcher) endScan(s *source, from, to int64, gap *brokerapi.Gap) {
	sc := &s.scanner
	to = min(to, s.next)
	for _, b := range sc.backlogs {
		// A key whose head has failed since the scan was asked for has taken no part in it.
		searched := !b.found && d.mayScan(b) //mutant:scan-searched
		if from <= b.next && b.next < to && (searched || gap != nil) {
			b.next, b.found, b.scannedAt = to, false, sc.scans
		}
		if b.queue.head == nil && len(b.queue.followers) > 0 {
			d.advanceKey(b.queue)
		}
	}
	if sc.scans%2 == 0 {
		sc.sweep = to
	}
	sc.scans++
	sc.idle = false
}
