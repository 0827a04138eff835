package checker

// This file holds the model of a compacted topic. Readers are not told of the offsets that compaction has removed, so
// each message that a reader passes over needs a cause in the history. Such a topic has one partition and one producer.

import (
	"maps"
	"math"
	"slices"
	"time"

	"github.com/quire-mq/quire/integration/chaos/internal/history"
)

// Compactions counts what was done to the compacted topic.
type Compactions struct {
	// Confirmed counts the calls of CompactTopic that succeeded, and DuringFaults those that did so before healing.
	Confirmed, DuringFaults int
	Truncations             int
	// Superseded counts the messages that a reader found removed for a later one, and Expired the tombstones that a
	// reader found removed without one.
	Superseded, Expired int
}

// A compactedLog is what a history shows of the compacted topic.
type compactedLog struct {
	*judge
	// stored has an event for each message that was acknowledged or read, in order of offset.
	stored []*history.Event
	seen   map[history.ID]bool
	// writesOf has each key's writes that did not fail.
	writesOf                 map[string][]*history.Event
	compactions, truncations []*history.Event
	// removedTombstones has, by key, when a reader first passed over each tombstone.
	removedTombstones   map[string]map[int64]time.Duration
	superseded, expired map[int64]bool
}

// A scan is one reader's way through the compacted topic.
type scan struct {
	reader string
	// The reader was made no sooner than opened.
	opened time.Duration
	// events has its reads and gaps.
	events []*history.Event
}

// compaction checks each reader of the compacted topic against the model, and that there was something to check.
func (j *judge) compaction() Compactions {
	if j.rules.CompactedTopic == "" {
		return Compactions{}
	}
	l, scans := j.findCompactedLog(), j.findScans()
	for _, s := range scans {
		l.onlyRemovableIsSkipped(s)
	}
	for _, s := range scans {
		l.removedStaysRemoved(s)
	}
	counts := Compactions{
		Confirmed: len(l.compactions), Truncations: len(l.truncations), Superseded: len(l.superseded), Expired: len(l.expired),
	}
	for healed := range j.all(history.Healed) {
		for _, c := range l.compactions {
			if c.End < healed.End {
				counts.DuringFaults++
			}
		}
	}
	if counts.Confirmed == 0 || counts.Superseded == 0 {
		j.report(NoCompaction, "%d compactions were confirmed, and %d messages were removed for later ones", counts.Confirmed, counts.Superseded)
	}
	return counts
}

func (j *judge) isCompacted(e *history.Event) bool {
	return e.Topic != "" && e.Topic == j.rules.CompactedTopic
}

func (j *judge) findCompactedLog() *compactedLog {
	l := &compactedLog{
		judge: j, seen: make(map[history.ID]bool), writesOf: make(map[string][]*history.Event),
		compactions: slices.Collect(j.succeeded(history.Compact)), truncations: slices.Collect(j.succeeded(history.Truncate)),
		removedTombstones: make(map[string]map[int64]time.Duration),
		superseded:        make(map[int64]bool), expired: make(map[int64]bool),
	}
	byOffset := make(map[int64]*history.Event)
	for e := range j.all(history.Write, history.Read) {
		if !j.isCompacted(e) || e.Outcome == history.Failed || j.writes[e.ID] == nil {
			continue
		}
		if e.Op == history.Write {
			l.writesOf[e.Key] = append(l.writesOf[e.Key], e)
		}
		if e.Outcome == history.Succeeded && byOffset[e.Offset] == nil {
			byOffset[e.Offset], l.seen[e.ID] = e, true
		}
	}
	for _, offset := range slices.Sorted(maps.Keys(byOffset)) {
		l.stored = append(l.stored, byOffset[offset])
	}
	return l
}

func (j *judge) findScans() (scans []*scan) {
	byReader := make(map[string]*scan)
	for e := range j.all(history.Open, history.Read, history.Gap) {
		if !j.isCompacted(e) {
			continue
		}
		s := byReader[e.Actor]
		if s == nil {
			s = &scan{reader: e.Actor}
			byReader[e.Actor], scans = s, append(scans, s)
		}
		if e.Op == history.Open {
			s.opened = e.Start
		} else {
			s.events = append(s.events, e)
		}
	}
	return scans
}

// between returns the stored messages from one offset up to another.
func (l *compactedLog) between(from, to int64) []*history.Event {
	index := func(offset int64) int {
		i, _ := slices.BinarySearchFunc(l.stored, offset, func(e *history.Event, offset int64) int { return int(e.Offset - offset) })
		return i
	}
	return l.stored[index(from):index(max(from, to))]
}

// onlyRemovableIsSkipped checks every message that a reader passed over without being told of a gap. The final reader
// has also passed over all that follows its last message.
func (l *compactedLog) onlyRemovableIsSkipped(s *scan) {
	var next int64
	readKeys := make(map[string]bool)
	skipTo := func(offset int64, at time.Duration) {
		// A new reader begins at the start, and is not told what was truncated before that.
		if next == 0 {
			next = l.mayBeTruncatedTo(at)
		}
		for _, m := range l.between(next, offset) {
			l.checkSkip(s, m, at, readKeys[m.Key])
		}
	}
	for _, e := range s.events {
		skipTo(e.Offset, e.End)
		next, readKeys[e.Key] = max(e.Offset+1, e.Next), true
	}
	if s.reader == history.FinalReader {
		skipTo(math.MaxInt64, l.events[len(l.events)-1].End)
	}
}

// checkSkip checks that compaction may have removed a message by the time that a reader had passed over it.
func (l *compactedLog) checkSkip(s *scan, m *history.Event, at time.Duration, readEarlierValue bool) {
	w, retention := l.writes[m.ID], l.rules.TombstoneRetention
	if w.Tombstone {
		if l.removedTombstones[m.Key] == nil {
			l.removedTombstones[m.Key] = make(map[int64]time.Duration)
		}
		if first, ok := l.removedTombstones[m.Key][m.Offset]; !ok || at < first {
			l.removedTombstones[m.Key][m.Offset] = at
		}
	}
	switch {
	case l.mayBeSuperseded(w, at, s.reader == history.FinalReader):
		l.superseded[m.Offset] = true
	case !w.Tombstone:
		l.report(Lost, "%s passed over %s by %.3fs, which was the last message of %s", s.reader, describe(m), at.Seconds(), m.Key)
	case at < w.Start+retention:
		l.report(Lost, "%s passed over the tombstone %s by %.3fs, within its retention", s.reader, describe(m), at.Seconds())
	case readEarlierValue && at < s.opened+retention:
		// The retention begins when the earlier values are gone, which was after this reader was made.
		l.report(KeyCameBack, "%s read a value of %s, and passed over its tombstone %s", s.reader, m.Key, describe(m))
	default:
		l.expired[m.Offset] = true
	}
}

// mayBeSuperseded reports whether a later message of a write's key may have been stored by a time. A write in doubt may
// have been. But if nobody has read it by the end, it explains the final read only if it can have gone in its turn
// without a successor: as a tombstone, or in a restore.
func (l *compactedLog) mayBeSuperseded(w *history.Event, at time.Duration, final bool) bool {
	for _, later := range slices.Backward(l.writesOf[w.Key]) {
		if later.ID.Sequence <= w.ID.Sequence || later.Start > at {
			continue
		}
		if !final || l.seen[later.ID] || later.Tombstone || l.mayBeUndone(later, at) {
			return true
		}
	}
	return false
}

// mayBeTruncatedTo returns the greatest offset of the truncations that were begun by a time, whatever their outcomes.
func (j *judge) mayBeTruncatedTo(at time.Duration) (offset int64) {
	for _, t := range j.truncationCalls {
		if t.Start <= at {
			offset = max(offset, t.Offset)
		}
	}
	return offset
}

// truncationCovers reports whether a gap holds only offsets that may have been truncated.
func (j *judge) truncationCovers(g *history.Event) bool {
	return j.isCompacted(g) && g.Next <= j.mayBeTruncatedTo(g.End)
}

// removedStaysRemoved checks that a reader gets nothing that was known to be gone when it was made, unless a restore
// may have brought that back.
func (l *compactedLog) removedStaysRemoved(s *scan) {
	if len(s.events) == 0 {
		return
	}
	end := s.events[len(s.events)-1].End
	holds := func(e *history.Event) bool { return e.End < s.opened && !l.mayBeUndone(e, end) }
	var start int64
	for _, t := range l.truncations {
		if holds(t) {
			start = max(start, t.Offset)
		}
	}
	var compactedTo int64
	for _, c := range slices.Backward(l.compactions) {
		if holds(c) {
			compactedTo = l.endAt(c.Start)
			break
		}
	}
	previous := make(map[string]*history.Event)
	for _, r := range s.events {
		if r.Op != history.Read {
			continue
		}
		if r.Offset < start {
			l.report(TruncationUndone, "%s is below %d, to which the topic had been truncated", describe(r), start)
		}
		if before := previous[r.Key]; before != nil && r.Offset < compactedTo {
			l.report(NotCompacted, "%s and %s have the key %s, and both were stored before a compaction", describe(before), describe(r), r.Key)
		}
		previous[r.Key] = r
		for offset, at := range l.removedTombstones[r.Key] {
			if offset > r.Offset && holds(&history.Event{Start: at, End: at}) {
				l.report(KeyCameBack, "%s has the key %s, whose tombstone at %d was gone by %.3fs", describe(r), r.Key, offset, at.Seconds())
			}
		}
	}
}

// endAt returns the offset that follows every message that had been acknowledged or read by a time.
func (l *compactedLog) endAt(at time.Duration) int64 {
	for _, m := range slices.Backward(l.stored) {
		if m.End < at {
			return m.Offset + 1
		}
	}
	return 0
}
