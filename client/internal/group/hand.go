package group

import "time"

// A hand is the message or gap that the user is working on, if claim is set.
type hand struct {
	claim *Claim
	from  int64
	gap   bool
}

// Calm reports whether Take would succeed.
func (m *Member) Calm(now time.Time) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.calm(now)
}

func (m *Member) calm(now time.Time) bool { return !m.news && m.fault == nil && !m.lapsed(now) }

// Take puts in hand a readable claim's next message or gap, which ends before
// the given offset. If it reports false, Poll says why.
func (m *Member) Take(c *Claim, next int64, gap bool, now time.Time) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	if !m.calm(now) {
		return false
	}
	m.hand, c.next = hand{c, c.next, gap}, next
	if !gap {
		c.afterMessage = next
	}
	return true
}

// Finish empties the hand, and marks what was in it unless the user is to.
func (m *Member) Finish() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.finish()
}

func (m *Member) finish() {
	c := m.hand.claim
	if c == nil {
		return
	}
	m.hand = hand{}
	if m.cfg.Manual {
		m.mark(c, c.marked)
	} else {
		m.mark(c, c.next)
	}
	m.offerRelease(c)
}

// PutBack empties the hand, so that what was in it is taken again. It returns
// the claim, which must be read afresh, or nil if the hand was empty.
func (m *Member) PutBack() *Claim {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.putBack()
}

func (m *Member) putBack() *Claim {
	c := m.hand.claim
	if c == nil {
		return nil
	}
	c.next, c.afterMessage = m.hand.from, min(c.afterMessage, m.hand.from)
	m.hand = hand{}
	m.offerRelease(c)
	m.announce()
	return c
}

// Mark notes that a partition has been processed below an offset. It ignores one
// beyond what has been taken, which must come from an earlier grant.
func (m *Member) Mark(key Key, next int64) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if c := m.held[key]; c != nil && next <= c.next {
		m.mark(c, next)
	}
}

// MarkAll notes that all that has been taken has been processed.
func (m *Member) MarkAll() {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, c := range m.held {
		m.mark(c, c.next)
	}
}

// mark takes in the gaps that follow the last message, since the user has
// nothing else to mark them by.
func (m *Member) mark(c *Claim, next int64) {
	if next >= c.afterMessage {
		next = c.next
	}
	if c.stage != placed || c.releasing || next <= c.marked {
		return
	}
	c.marked = next
	if !m.dirty {
		m.dirty = true
		m.cfg.WakeCommitter()
	}
}
