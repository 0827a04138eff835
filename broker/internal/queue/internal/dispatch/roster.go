package dispatch

import "iter"

const pageSize = 16

// A roster holds a source's open messages by offset. They are mostly used in order, so
// keeping neighbours in pages spares most of a map's lookups and cache misses.
type roster struct {
	pages map[int64]*page
	// recent is one of pages, or nil.
	recent *page
}

type page struct {
	number   int64
	count    int
	messages [pageSize]*message
}

// page returns nil if an offset's page has no open message.
func (r *roster) page(offset int64) *page {
	if number := offset / pageSize; r.recent == nil || r.recent.number != number {
		r.recent = r.pages[number]
	}
	return r.recent
}

// at returns nil unless the offset, which may be any number, is open.
func (r *roster) at(offset int64) *message {
	if p := r.page(offset); p != nil && offset >= 0 {
		return p.messages[offset%pageSize]
	}
	return nil
}

func (r *roster) add(m *message) {
	p := r.page(m.offset)
	if p == nil {
		p = &page{number: m.offset / pageSize}
		r.pages[p.number] = p
	}
	p.messages[m.offset%pageSize] = m
	p.count++
}

func (r *roster) remove(m *message) {
	p := r.page(m.offset)
	p.messages[m.offset%pageSize] = nil
	if p.count--; p.count == 0 {
		delete(r.pages, p.number)
		r.recent = nil
	}
}

// all yields the messages in no order. They may be removed meanwhile.
func (r *roster) all() iter.Seq[*message] {
	return func(yield func(*message) bool) {
		for _, p := range r.pages {
			for i := range pageSize {
				if m := p.messages[i]; m != nil && !yield(m) {
					return
				}
			}
		}
	}
}
