package journal

import (
	"math"
	"slices"
	"sort"
)

const (
	// maxTombstones is how many deleted ledgers are remembered.
	maxTombstones = 4096
	// maxSpanStride is how many segments apart two consecutive entries of a span may be. It bounds how many indexes a
	// read searches in vain.
	maxSpanStride = 16
)

// A table says which entries the bookie holds, and roughly where. It is the sum of the committed records, less any
// damage found since. It does no I/O and has no lock of its own.
type table struct {
	ledgers map[int64]*storedLedger
	// lastLedger is the highest id that ledgers has had since the journal was opened.
	lastLedger int64
	// tombstones has the tombstone's stamp for each ledger that was deleted lately. tombstoneOrder lists those ledgers,
	// oldest first.
	tombstones     map[int64]int64
	tombstoneOrder []int64
}

func newTable() *table {
	return &table{ledgers: make(map[int64]*storedLedger), tombstones: make(map[int64]int64)}
}

// apply takes in a record that lies in the given segment.
func (t *table) apply(r record, segment int64) {
	l := t.ledgers[r.ledger]
	switch r.kind {
	case kindEntry, kindStamp:
		if l == nil {
			l = new(storedLedger)
			t.add(r.ledger, l)
		}
		l.stamp = max(l.stamp, r.stamp)
		if r.kind == kindEntry {
			l.put(r.entry, segment)
		}
	case kindLoss:
		if l != nil {
			l.remove(r.interval())
			l.length = max(l.length, r.interval().limit)
		}
	case kindIgnore:
		if l != nil {
			l.ignored = l.ignored.with(r.interval())
		}
	case kindTombstone:
		delete(t.ledgers, r.ledger)
		t.rememberTombstone(r.ledger, r.stamp)
	}
}

func (t *table) add(id int64, l *storedLedger) {
	t.ledgers[id] = l
	t.lastLedger = max(t.lastLedger, id)
}

func (t *table) rememberTombstone(ledger, stamp int64) {
	if !t.deleted(ledger) {
		t.tombstoneOrder = append(t.tombstoneOrder, ledger)
	}
	t.tombstones[ledger] = max(t.tombstones[ledger], stamp)
	if len(t.tombstoneOrder) > maxTombstones {
		delete(t.tombstones, t.tombstoneOrder[0])
		t.tombstoneOrder = t.tombstoneOrder[1:]
	}
}

// deleted reports whether a tombstone for the ledger is remembered.
func (t *table) deleted(ledger int64) bool {
	_, ok := t.tombstones[ledger]
	return ok
}

// A storedLedger is the bookie's copy of a ledger.
type storedLedger struct {
	stamp int64
	// length includes the damaged entries, which are those below it that no span has.
	length int64
	// spans are disjoint and in order.
	spans []span
	// ignored has the entries whose damage is not reported: no bookie has them, or they lie past the ledger's end.
	ignored entrySet
	// unverified is true if, since the last repair, the disk has failed a read or unknown records have been lost.
	unverified bool
	// revision changes whenever an entry leaves a span.
	revision int
}

// A span is consecutive entries that were written in order, somewhere in a range of segments. A ledger in steady use
// is one span however long it grows, so memory does not grow with it.
type span struct {
	interval
	firstSegment, lastSegment int64
}

func (s span) reaches(segment int64) bool {
	return s.firstSegment <= segment && segment <= s.lastSegment
}

// spanAfter returns the index of the first span that ends after an entry.
func (l *storedLedger) spanAfter(entry int64) int {
	return sort.Search(len(l.spans), func(i int) bool { return l.spans[i].limit > entry })
}

// overlapping returns the spans that have any of some entries. The ledger may be nil.
func (l *storedLedger) overlapping(entries interval) []span {
	if l == nil || entries.empty() {
		return nil
	}
	spans := l.spans[l.spanAfter(entries.first):]
	return spans[:sort.Search(len(spans), func(i int) bool { return spans[i].first >= entries.limit })]
}

// liveIn takes entries that a segment has records of, and returns those whose records there are the newest. The ledger
// may be nil.
func (l *storedLedger) liveIn(segment int64, entries interval) (live []interval) {
	for _, s := range l.overlapping(entries) {
		if s.reaches(segment) {
			live = append(live, s.intersect(entries))
		}
	}
	return live
}

// put notes that a segment has the newest record of an entry.
func (l *storedLedger) put(entry, segment int64) {
	if len(l.ignored) > 0 && len(l.overlapping(only(entry))) == 0 {
		l.ignored = l.ignored.without(only(entry))
	}
	if entry >= l.length {
		l.length = entry + 1
		l.insert(len(l.spans), entry, segment, 0)
		return
	}
	l.remove(only(entry))
	l.insert(l.spanAfter(entry), entry, segment, segment-1)
}

// move is put for an entry that compaction read from the source segment. It does nothing, and reports false, unless the
// record there was still the newest.
func (l *storedLedger) move(entry, source, segment int64) bool {
	spans := l.overlapping(only(entry))
	if len(spans) == 0 || !spans[0].reaches(source) {
		return false
	}
	was := spans[0]
	l.remove(only(entry))
	// A span was written in order, so what is left of it lies to either side of the source.
	i := l.spanAfter(entry)
	if was.first < entry {
		l.spans[i-1].lastSegment = source
	}
	if was.limit > entry+1 {
		l.spans[i].firstSegment = source
	}
	l.insert(i, entry, segment, source)
	return true
}

// insert adds an entry before span i, extending the previous span if it can. The entry's older records lie in segments
// up to stale, so it must not join a span that reaches back that far: a read could find one of them.
func (l *storedLedger) insert(i int, entry, segment, stale int64) {
	if i > 0 {
		if s := &l.spans[i-1]; s.limit == entry && s.firstSegment > stale && segment-s.lastSegment <= maxSpanStride {
			s.limit, s.lastSegment = entry+1, segment
			return
		}
	}
	l.spans = slices.Insert(l.spans, i, span{only(entry), segment, segment})
}

// remove takes entries out of the spans.
func (l *storedLedger) remove(entries interval) {
	from := l.spanAfter(entries.first)
	to := from + len(l.overlapping(entries))
	if from == to {
		return
	}
	left, right := l.spans[from], l.spans[to-1]
	left.limit, right.first = entries.first, entries.limit
	l.spans = slices.Replace(l.spans, from, to, slices.DeleteFunc([]span{left, right}, span.empty)...)
	l.revision++
}

// firstMissing returns the first stretch of entries, at or after from, that no span has. The stretch after the last
// span has no end. The ledger may be nil.
func (l *storedLedger) firstMissing(from int64) interval {
	for _, s := range l.overlapping(interval{from, math.MaxInt64}) {
		if s.first > from {
			return interval{from, s.first}
		}
		from = s.limit
	}
	return interval{from, math.MaxInt64}
}

// needsRepair reports whether the copy is unverified, or has damage that is not ignored. The ledger may be nil.
func (l *storedLedger) needsRepair() bool {
	if l == nil {
		return false
	}
	for from := int64(0); from < l.length; {
		missing := l.firstMissing(from)
		if !l.ignored.covers(missing.intersect(interval{0, l.length})) {
			return true
		}
		from = missing.limit
	}
	return l.unverified
}

// An interval is the entries from first up to, but not including, limit.
type interval struct{ first, limit int64 }

func only(entry int64) interval { return interval{entry, entry + 1} }

func (i interval) empty() bool { return i.first >= i.limit }

func (i interval) intersect(o interval) interval {
	return interval{max(i.first, o.first), min(i.limit, o.limit)}
}

// An entrySet is a list of intervals that are in order and do not touch.
type entrySet []interval

// covers reports whether all of some entries are in the set.
func (s entrySet) covers(entries interval) bool {
	i := sort.Search(len(s), func(i int) bool { return s[i].limit > entries.first })
	return entries.empty() || i < len(s) && s[i].intersect(entries) == entries
}

// touching returns the bounds of the intervals that overlap or adjoin some entries.
func (s entrySet) touching(entries interval) (from, to int) {
	return sort.Search(len(s), func(i int) bool { return s[i].limit >= entries.first }),
		sort.Search(len(s), func(i int) bool { return s[i].first > entries.limit })
}

func (s entrySet) with(entries interval) entrySet {
	if entries.empty() {
		return s
	}
	from, to := s.touching(entries)
	if from < to {
		entries = interval{min(entries.first, s[from].first), max(entries.limit, s[to-1].limit)}
	}
	return slices.Replace(s, from, to, entries)
}

func (s entrySet) without(entries interval) entrySet {
	from, to := s.touching(entries)
	if from >= to || entries.empty() {
		return s
	}
	rest := []interval{{s[from].first, entries.first}, {entries.limit, s[to-1].limit}}
	return slices.Replace(s, from, to, slices.DeleteFunc(rest, interval.empty)...)
}
