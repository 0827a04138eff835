package dispatch

import (
	"slices"

	"github.com/quire-mq/quire/internal/record"
)

const (
	// Reading pauses while readyBytes hold bodies that are about to be used.
	readyBytes = 14 << 20
	// Other bodies are let go beyond shelfBytes, and read again when they are wanted. So
	// what waits behind a stuck key takes little room, however large it is.
	shelfBytes = 24 << 20

	bodyOverhead   = 128
	headerOverhead = 48
	chunkOverhead  = 4 << 10
)

// A body is a message as its worker gets it.
type body struct {
	record.Record
	appendTime int64
	chunk      *chunk
}

func (b *body) size() int { return b.Size() + bodyOverhead + headerOverhead*len(b.Headers) }

// A chunk is the bodies of one read. They share memory, and so go together.
type chunk struct {
	messages []*message
	bytes    int
	// live counts the messages that are open, and pins those that are wanted.
	live, pins int
}

// A shelf holds the chunks, oldest first.
type shelf struct {
	chunks        []*chunk
	bytes, pinned int
}

func (s *shelf) add(c *chunk) {
	s.bytes += c.bytes
	s.chunks = slices.DeleteFunc(append(s.chunks, c), func(c *chunk) bool {
		if s.bytes > shelfBytes && c.pins == 0 {
			s.evict(c)
		}
		return c.live == 0
	})
}

func (s *shelf) evict(c *chunk) {
	for _, m := range c.messages {
		m.body = nil
	}
	s.bytes -= c.bytes
	*c = chunk{}
}

func (s *shelf) pin(c *chunk) {
	if c.pins++; c.pins == 1 {
		s.pinned += c.bytes
	}
}

func (s *shelf) unpin(c *chunk) {
	if c.pins--; c.pins == 0 {
		s.pinned -= c.bytes
	}
}

// drop takes the body of a message that is done.
func (s *shelf) drop(m *message) {
	if m.body == nil {
		return
	}
	c := m.body.chunk
	m.body = nil
	if c.live--; c.live == 0 {
		s.evict(c)
	}
}

// offsets is a set from which the least is taken.
type offsets struct {
	list     []int64
	unsorted bool
}

func (o *offsets) add(offset int64) { o.list, o.unsorted = append(o.list, offset), true }

// least returns the least that is still wanted, and forgets those before it.
func (o *offsets) least(wanted func(int64) bool) (int64, bool) {
	if o.unsorted {
		slices.Sort(o.list)
		o.list, o.unsorted = slices.Compact(o.list), false
	}
	for ; len(o.list) > 0; o.list = o.list[1:] {
		if wanted(o.list[0]) {
			return o.list[0], true
		}
	}
	return 0, false
}
