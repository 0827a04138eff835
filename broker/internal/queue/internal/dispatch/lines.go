package dispatch

import (
	"bytes"
	"hash/maphash"
	"slices"
)

// labelBytes is how much of a key is kept, to show.
const labelBytes = 128

// A line is a key's open messages, in the order in which they are to be done.
type line struct {
	hash     uint64
	label    []byte
	messages []*message
}

// lines finds them by a hash, since a key may be megabytes. Keys that collide share
// a line, which slows them and keeps their order.
type lines struct {
	seed maphash.Seed
	all  map[uint64]*line
}

func newLines() lines { return lines{maphash.MakeSeed(), make(map[uint64]*line)} }

// join puts a message at the end of its key's line, and reports whether it is the first.
func (ls lines) join(m *message, key []byte) bool {
	hash := maphash.Bytes(ls.seed, key)
	if m.line = ls.all[hash]; m.line == nil {
		m.line = &line{hash: hash, label: bytes.Clone(key[:min(len(key), labelBytes)])}
		ls.all[hash] = m.line
	}
	m.line.messages = append(m.line.messages, m)
	return len(m.line.messages) == 1
}

// leave takes a message out of its line, if it is in one, and returns the first of the rest.
func (ls lines) leave(m *message) *message {
	l := m.line
	if l == nil {
		return nil
	}
	if i := slices.Index(l.messages, m); i == 0 {
		pop(&l.messages)
	} else {
		l.messages = slices.Delete(l.messages, i, i+1)
	}
	if len(l.messages) == 0 {
		delete(ls.all, l.hash)
		return nil
	}
	return l.messages[0]
}
