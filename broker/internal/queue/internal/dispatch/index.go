package dispatch

// This file has the structures that find open messages, by offset and by key.

import (
	"bytes"
	"hash/maphash"
	"iter"
	"slices"
)

const (
	pageSize = 16
	// keyPrefixBytes is how much of a key is kept for descriptions.
	keyPrefixBytes = 128
)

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

// An offsetSet gives out its offsets in ascending order.
type offsetSet struct {
	offsets  []int64
	unsorted bool
}

func (s *offsetSet) add(offset int64) {
	s.offsets = append(s.offsets, offset)
	s.unsorted = true
}

// first returns the lowest offset that is still wanted, and forgets those before it.
func (s *offsetSet) first(wanted func(int64) bool) (int64, bool) {
	if s.unsorted {
		slices.Sort(s.offsets)
		s.offsets = slices.Compact(s.offsets)
		s.unsorted = false
	}
	for ; len(s.offsets) > 0; s.offsets = s.offsets[1:] {
		if wanted(s.offsets[0]) {
			return s.offsets[0], true
		}
	}
	return 0, false
}

// A keyQueue is a key's open messages, in the order in which they are to be done.
type keyQueue struct {
	hash      uint64
	keyPrefix []byte
	messages  []*message
}

// keyQueues finds a key's queue by a hash, since a key may be megabytes long. Keys that collide share a queue, which
// slows them but keeps their order.
type keyQueues struct {
	seed   maphash.Seed
	byHash map[uint64]*keyQueue
}

func newKeyQueues() keyQueues { return keyQueues{maphash.MakeSeed(), make(map[uint64]*keyQueue)} }

// add puts a message at the end of its key's queue, and reports whether it is the first there.
func (qs keyQueues) add(m *message, key []byte) bool {
	hash := maphash.Bytes(qs.seed, key)
	if m.keyQueue = qs.byHash[hash]; m.keyQueue == nil {
		m.keyQueue = &keyQueue{hash: hash, keyPrefix: bytes.Clone(keyPrefix(key))}
		qs.byHash[hash] = m.keyQueue
	}
	m.keyQueue.messages = append(m.keyQueue.messages, m)
	return len(m.keyQueue.messages) == 1
}

// remove takes a message out of its key's queue, if it is in one, and returns the first of the rest.
func (qs keyQueues) remove(m *message) *message {
	q := m.keyQueue
	if q == nil {
		return nil
	}
	if i := slices.Index(q.messages, m); i == 0 {
		pop(&q.messages)
	} else {
		q.messages = slices.Delete(q.messages, i, i+1)
	}
	if len(q.messages) == 0 {
		delete(qs.byHash, q.hash)
		return nil
	}
	return q.messages[0]
}

func keyPrefix(key []byte) []byte { return key[:min(len(key), keyPrefixBytes)] }
