package journal

import (
	"slices"
	"sort"
)

// An interval is the entries from first up to, not including, limit.
type interval struct{ first, limit int64 }

func only(entry int64) interval { return interval{entry, entry + 1} }

func (i interval) empty() bool { return i.first >= i.limit }

func (i interval) within(o interval) interval {
	return interval{max(i.first, o.first), min(i.limit, o.limit)}
}

// An entrySet is intervals that are in order and do not touch.
type entrySet []interval

// covers reports whether all of some entries are in the set.
func (s entrySet) covers(entries interval) bool {
	i := sort.Search(len(s), func(i int) bool { return s[i].limit > entries.first })
	return entries.empty() || i < len(s) && s[i].within(entries) == entries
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
