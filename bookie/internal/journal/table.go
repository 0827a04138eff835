package journal

import (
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

// An interval is the entries from first up to, not including, limit.
type interval struct{ first, limit int64 }

func (i interval) empty() bool { return i.first >= i.limit }

func (i interval) within(o interval) interval {
	return interval{max(i.first, o.first), min(i.limit, o.limit)}
}

// A span is consecutive entries that were written in order, somewhere in the
// segments numbered from `from` to `to`. A ledger in steady use is one span
// however long it grows, so memory does not grow with it.
type span struct {
	interval
	from, to int64
}

// claims returns which of the entries that a segment has records of are the span's.
func (s span) claims(segment int64, entries interval) interval {
	if segment < s.from || segment > s.to {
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
	// revision changes whenever an entry leaves a span.
	revision int
}

// after returns the index of the first span that ends after an entry.
func (l *ledger) after(entry int64) int {
	return sort.Search(len(l.spans), func(i int) bool { return l.spans[i].limit > entry })
}

// put notes that a segment has the newest record of an entry.
func (l *ledger) put(entry, segment int64) {
	fresh := entry >= l.length
	i := len(l.spans)
	if fresh {
		l.length = entry + 1
	} else {
		l.cut(interval{entry, entry + 1})
		i = l.after(entry)
	}
	if i > 0 && l.spans[i-1].limit == entry {
		// An entry that has been written before joins no span that reaches back
		// into earlier segments, where a search could meet its old record.
		if s := &l.spans[i-1]; s.from == segment || fresh && segment-s.to <= maxStride {
			s.limit, s.to = entry+1, segment
			return
		}
	}
	l.spans = slices.Insert(l.spans, i, span{interval{entry, entry + 1}, segment, segment})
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

// readable returns the length of the prefix that has no damage, and the next
// entry after it that is held, or -1.
func (l *ledger) readable() (length, next int64) {
	for _, s := range l.spans {
		if s.first > length {
			return length, s.first
		}
		length = s.limit
	}
	return length, -1
}

// A table says what the bookie holds. It is what the journal's synced records
// add up to, less any damage found since.
type table struct {
	ledgers map[int64]*ledger
	// graves has the tombstone's stamp for the ledgers dropped most recently,
	// which buried lists from the oldest on.
	graves map[int64]int64
	buried []int64
}

func newTable() *table {
	return &table{ledgers: make(map[int64]*ledger), graves: make(map[int64]int64)}
}

// apply takes in a record that lies in the given segment.
func (t *table) apply(r record, segment int64) {
	l := t.ledgers[r.ledger]
	switch r.kind {
	case kindEntry, kindStamp:
		if l == nil {
			l = new(ledger)
			t.ledgers[r.ledger] = l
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

// needs reports whether any of a row of a segment's index is live.
func (t *table) needs(segment int64, r row) bool {
	l := t.ledgers[r.ledger]
	if l == nil {
		return false
	}
	for i := l.after(r.first); i < len(l.spans) && l.spans[i].first < r.limit; i++ {
		if !l.spans[i].claims(segment, r.interval).empty() {
			return true
		}
	}
	return false
}
