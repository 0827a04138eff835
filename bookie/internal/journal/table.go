package journal

import (
	"math"
	"slices"
	"sort"
)

const (
	// maxStride is how many segments a span may step at once. It bounds how many
	// a search looks into in vain.
	maxStride = 16
	// maxGraves is how many dropped ledgers are remembered.
	maxGraves = 4096
)

// A span is consecutive entries that were written in order, somewhere in the
// segments numbered from `from` to `to`. A ledger in steady use is one span
// however long it grows, so memory does not grow with it.
type span struct {
	interval
	from, to int64
}

func (s span) reaches(segment int64) bool { return s.from <= segment && segment <= s.to }

// claims returns which of the entries that a segment has records of are the span's.
func (s span) claims(segment int64, entries interval) interval {
	if !s.reaches(segment) {
		return interval{}
	}
	return s.within(entries)
}

// A ledger is the bookie's copy of one.
type ledger struct {
	stamp int64
	// length counts damaged entries too. They are those that no span has.
	length int64
	// spans are disjoint and in order.
	spans []span
	// excused are the entries whose damage does not matter: nobody has them, or
	// they lie past the ledger's end.
	excused entrySet
	// unchecked says that, since the last repair, the disk has failed a read or the
	// journal has lost records that it cannot name.
	unchecked bool
	// revision changes whenever an entry leaves a span.
	revision int
}

// after returns the index of the first span that ends after an entry.
func (l *ledger) after(entry int64) int {
	return sort.Search(len(l.spans), func(i int) bool { return l.spans[i].limit > entry })
}

// overlapping returns the spans that have any of some entries. A nil ledger has none.
func (l *ledger) overlapping(entries interval) []span {
	if l == nil || entries.empty() {
		return nil
	}
	spans := l.spans[l.after(entries.first):]
	return spans[:sort.Search(len(spans), func(i int) bool { return spans[i].first >= entries.limit })]
}

// put notes that a segment has the newest record of an entry.
func (l *ledger) put(entry, segment int64) {
	if len(l.excused) > 0 && len(l.overlapping(only(entry))) == 0 {
		l.excused = l.excused.without(only(entry))
	}
	if entry >= l.length {
		l.length = entry + 1
		l.place(len(l.spans), entry, segment, 0)
		return
	}
	l.cut(only(entry))
	l.place(l.after(entry), entry, segment, segment-1)
}

// move is put for an entry that is known to have a record in the source. It
// reports false, and does nothing, unless that was the newest.
func (l *ledger) move(entry, source, segment int64) bool {
	spans := l.overlapping(only(entry))
	if len(spans) == 0 || !spans[0].reaches(source) {
		return false
	}
	was := spans[0]
	l.cut(only(entry))
	// A span was written in order, so what is left of it lies to either side of the source.
	i := l.after(entry)
	if was.first < entry {
		l.spans[i-1].to = source
	}
	if was.limit > entry+1 {
		l.spans[i].from = source
	}
	l.place(i, entry, segment, source)
	return true
}

// place puts an entry before the ith span. Its older records lie in segments up to
// stale, so it joins no span that reaches back to where a search could meet them.
func (l *ledger) place(i int, entry, segment, stale int64) {
	if i > 0 {
		if s := &l.spans[i-1]; s.limit == entry && s.from > stale && segment-s.to <= maxStride {
			s.limit, s.to = entry+1, segment
			return
		}
	}
	l.spans = slices.Insert(l.spans, i, span{only(entry), segment, segment})
}

// cut takes entries out of the spans.
func (l *ledger) cut(gone interval) {
	from := l.after(gone.first)
	to := from
	for to < len(l.spans) && l.spans[to].first < gone.limit {
		to++
	}
	if from == to || gone.empty() {
		return
	}
	left, right := l.spans[from], l.spans[to-1]
	left.limit, right.first = gone.first, gone.limit
	l.spans = slices.Replace(l.spans, from, to, slices.DeleteFunc([]span{left, right}, span.empty)...)
	l.revision++
}

// lacks returns the first entries from one on that are not held. Past the last
// that is, they have no limit.
func (l *ledger) lacks(from int64) interval {
	for _, s := range l.overlapping(interval{from, math.MaxInt64}) {
		if s.first > from {
			return interval{from, s.first}
		}
		from = s.limit
	}
	return interval{from, math.MaxInt64}
}

// damaged reports whether the copy needs repair. A nil one does not.
func (l *ledger) damaged() bool {
	if l == nil {
		return false
	}
	for from := int64(0); from < l.length; {
		gap := l.lacks(from)
		if !l.excused.covers(gap.within(interval{0, l.length})) {
			return true
		}
		from = gap.limit
	}
	return l.unchecked
}

// A table says what the bookie holds. It is what the journal's committed records
// add up to, less any damage found since.
type table struct {
	ledgers map[int64]*ledger
	// graves has the tombstone's stamp for the ledgers dropped most recently,
	// which buried lists from the oldest on.
	graves map[int64]int64
	buried []int64
	// last is the highest id that ledgers has held since the journal was opened.
	last int64
}

func newTable() *table {
	return &table{ledgers: make(map[int64]*ledger), graves: make(map[int64]int64)}
}

// LastLedger returns the highest id among the ledgers that the journal has held since it was opened.
func (j *Journal) LastLedger() int64 {
	j.mu.Lock()
	defer j.mu.Unlock()
	return j.table.last
}

// apply takes in a record that lies in the given segment.
func (t *table) apply(r record, segment int64) {
	l := t.ledgers[r.ledger]
	switch r.kind {
	case kindEntry, kindStamp:
		if l == nil {
			l = new(ledger)
			t.ledgers[r.ledger], t.last = l, max(t.last, r.ledger)
		}
		l.stamp = max(l.stamp, r.stamp)
		if r.kind == kindEntry {
			l.put(r.entry, segment)
		}
	case kindLoss:
		if l != nil {
			l.cut(interval{r.entry, r.stamp})
			l.length = max(l.length, r.stamp)
		}
	case kindExcuse:
		if l != nil {
			l.excused = l.excused.with(interval{r.entry, r.stamp})
		}
	case kindDrop:
		delete(t.ledgers, r.ledger)
		t.bury(r.ledger, r.stamp)
	}
}

func (t *table) bury(ledger, stamp int64) {
	if !t.dropped(ledger) {
		t.buried = append(t.buried, ledger)
	}
	t.graves[ledger] = max(t.graves[ledger], stamp)
	if len(t.buried) > maxGraves {
		delete(t.graves, t.buried[0])
		t.buried = t.buried[1:]
	}
}

func (t *table) dropped(ledger int64) bool {
	_, ok := t.graves[ledger]
	return ok
}
