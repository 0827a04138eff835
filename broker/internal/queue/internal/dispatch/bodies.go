package dispatch

// This file caches the bodies of open messages.

import (
	"slices"

	"github.com/quire-mq/quire/internal/record"
)

const (
	// A body is pinned while it is about to be used. Each purpose has a limit of its own, beyond which nothing more is
	// read for it, so that none can keep another waiting.
	maxFreshBytes  = 14 << 20
	maxRereadBytes = 10 << 20
	maxLetterBytes = 6 << 20
	// Other bodies are evicted beyond maxCachedBytes, and read again when they are needed. So messages that wait behind
	// a key take little memory, however large they are.
	maxCachedBytes = 24 << 20
	// Beyond crowdedBytes, the reads that may be in flight would cause evictions.
	crowdedBytes = 16 << 20

	// These estimate the memory that an encoded record, a body, a header and a chunk take in addition to their contents.
	recordOverhead = 8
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

// A purpose is what a body is pinned for: a message's first attempt, a job whose message was or may be read again, or a
// dead letter.
type purpose int

const (
	forFresh purpose = iota
	forRereads
	forLetters
	purposes
)

// purpose may be called only while a message needs its body, and has it.
func (m *message) purpose() purpose {
	switch {
	case m.state == deadLettering:
		return forLetters
	case m.tried || m.body.chunk.kind != Fresh:
		return forRereads
	}
	return forFresh
}

// A chunk is the bodies of one read. They share memory, so they are evicted together.
type chunk struct {
	kind     ReadKind
	messages []*message
	// spare is room for the next bodies, so that they need few allocations.
	spare []body
	bytes int
	// open counts the messages that are open, and one more during the read. pins counts those that need their bodies.
	open int
	pins [purposes]int
}

// A bodyCache holds the chunks, oldest first. It evicts only those without pins.
type bodyCache struct {
	chunks []*chunk
	bytes  int
	// pinned has the bytes of the chunks that have pins, by purpose.
	pinned [purposes]int
}

// begin returns the chunk for a read. The caller adds bodies to it, and then calls end.
func (bc *bodyCache) begin(kind ReadKind) *chunk {
	c := &chunk{kind: kind, open: 1}
	bc.charge(c, chunkOverhead)
	return c
}

func (bc *bodyCache) add(c *chunk, m *message, b *body) {
	if len(c.spare) == 0 {
		c.spare = make([]body, min(len(c.messages)+4, 1024))
	}
	c.spare[0] = *b
	m.body, c.spare = &c.spare[0], c.spare[1:]
	m.body.chunk = c
	c.messages = append(c.messages, m)
	c.open++
}

func (bc *bodyCache) charge(c *chunk, bytes int) {
	c.bytes += bytes
	bc.bytes += bytes
	for p, pins := range c.pins {
		if pins > 0 {
			bc.pinned[p] += bytes
		}
	}
}

// end caches a chunk, and evicts the oldest unpinned chunks while the cache is over its limit. Eviction sets a chunk's
// open count to 0, so the list drops both the chunks evicted here and those that release has evicted.
func (bc *bodyCache) end(c *chunk) {
	bc.release(c)
	bc.chunks = slices.DeleteFunc(append(bc.chunks, c), func(c *chunk) bool {
		if bc.bytes > maxCachedBytes && c.pins == [purposes]int{} {
			bc.evict(c)
		}
		return c.open == 0
	})
}

// remove drops the body of a message that has not pinned it.
func (bc *bodyCache) remove(m *message) {
	if b := m.body; b != nil {
		m.body = nil
		bc.release(b.chunk)
	}
}

func (bc *bodyCache) release(c *chunk) {
	if c.open--; c.open == 0 {
		bc.evict(c)
	}
}

func (bc *bodyCache) evict(c *chunk) {
	for _, m := range c.messages {
		if m.body != nil && m.body.chunk == c {
			m.body = nil
		}
	}
	bc.bytes -= c.bytes
	*c = chunk{}
}

// mayPin reports whether a purpose is within a limit, or pinning a message's body would add nothing to it.
func (bc *bodyCache) mayPin(m *message, p purpose, limit int) bool {
	return bc.pinned[p] < limit || m.body == nil || m.body.chunk.pins[p] > 0
}

func (bc *bodyCache) pin(m *message) {
	c, p := m.body.chunk, m.purpose()
	if c.pins[p]++; c.pins[p] == 1 {
		bc.pinned[p] += c.bytes
	}
}

func (bc *bodyCache) unpin(m *message) {
	c, p := m.body.chunk, m.purpose()
	if c.pins[p]--; c.pins[p] == 0 {
		bc.pinned[p] -= c.bytes
	}
}
