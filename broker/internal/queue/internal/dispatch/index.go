package dispatch

// This file has the structures that find open messages by offset.

import (
	"iter"
	"slices"
)

const pageSize = 16

// An openIndex holds a source's open messages by offset. They are mostly used in order, so keeping neighbours in one
// page saves most of a map's lookups and cache misses.
type openIndex struct {
	pages map[int64]*page
	// recent is the page that was used last, or nil.
	recent *page
}

type page struct {
	number   int64
	count    int
	messages [pageSize]*message
}

// page returns nil if an offset's page has no open message.
func (x *openIndex) page(offset int64) *page {
	if number := offset / pageSize; x.recent == nil || x.recent.number != number {
		x.recent = x.pages[number]
	}
	return x.recent
}

// at returns nil unless the offset is open. The offset may come from a worker, and so may be any number.
func (x *openIndex) at(offset int64) *message {
	if p := x.page(offset); p != nil && offset >= 0 {
		return p.messages[offset%pageSize]
	}
	return nil
}

func (x *openIndex) add(m *message) {
	p := x.page(m.offset)
	if p == nil {
		p = &page{number: m.offset / pageSize}
		x.pages[p.number] = p
	}
	p.messages[m.offset%pageSize] = m
	p.count++
}

func (x *openIndex) remove(m *message) {
	p := x.page(m.offset)
	p.messages[m.offset%pageSize] = nil
	if p.count--; p.count == 0 {
		delete(x.pages, p.number)
		x.recent = nil
	}
}

// all yields the messages in no order. They may be removed meanwhile.
func (x *openIndex) all() iter.Seq[*message] {
	return func(yield func(*message) bool) {
		for _, p := range x.pages {
			for i := range pageSize {
				if m := p.messages[i]; m != nil && !yield(m) {
					return
				}
			}
		}
	}
}

// An offsetSet gives out its offsets in rounds, each in ascending order, so that none waits for ever behind lower ones.
type offsetSet struct {
	round, next []int64
}

func (s *offsetSet) add(offset int64) { s.next = append(s.next, offset) }

// first returns the first offset that is wanted now. It forgets those before it, unless they are wanted later.
func (s *offsetSet) first(check func(int64) (wanted, later bool)) (int64, bool) {
	for range 2 {
		for ; len(s.round) > 0; s.round = s.round[1:] {
			switch wanted, later := check(s.round[0]); {
			case wanted:
				return s.round[0], true
			case later:
				s.add(s.round[0])
			}
		}
		slices.Sort(s.next)
		s.round, s.next = slices.Compact(s.next), nil
	}
	return 0, false
}
