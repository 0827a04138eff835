package group

import (
	"slices"
	"time"
)

// A delivery is the message or gap that the user is processing. There is none if holding is nil.
type delivery struct {
	holding *Holding
	from    int64
	gap     bool
}

// CanDeliver reports whether Deliver would succeed.
func (m *Member) CanDeliver(now time.Time) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.canDeliver(now)
}

func (m *Member) canDeliver(now time.Time) bool {
	return !m.changed && m.fatal == nil && !m.mayHaveExpired(now)
}

func (m *Member) mayHaveExpired(now time.Time) bool {
	return now.Sub(m.heartbeatAt) >= m.sessionTimeout
}

// Deliver notes that the user is being given a readable holding's next message or gap, which ends before the offset
// next. If it reports false, the user must not be given it, and Status says why.
func (m *Member) Deliver(c *Holding, next int64, gap bool, now time.Time) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	if !m.canDeliver(now) {
		return false
	}
	m.delivery = delivery{c, c.next, gap}
	c.next = next
	if !gap {
		c.afterMessage = next
	}
	return true
}

// Finish ends the delivery, and marks it unless that is left to the user.
func (m *Member) Finish() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.finish()
}

func (m *Member) finish() {
	c := m.delivery.holding
	if c == nil {
		return
	}
	m.delivery = delivery{}
	if m.manual {
		m.mark(c, c.marked)
	} else {
		m.mark(c, c.next)
	}
	m.releaseIfDue(c)
}

// Redeliver undoes the delivery. It returns the holding, which must be read afresh, or nil if there was no delivery.
func (m *Member) Redeliver() *Holding {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.redeliver()
}

func (m *Member) redeliver() *Holding {
	c := m.delivery.holding
	if c == nil {
		return nil
	}
	c.next, c.afterMessage = m.delivery.from, min(c.afterMessage, m.delivery.from)
	m.delivery = delivery{}
	m.releaseIfDue(c)
	m.markChanged()
	return c
}

// Mark notes that a partition has been processed below an offset. It ignores an offset beyond what has been delivered,
// which must come from an earlier grant.
func (m *Member) Mark(key Key, next int64) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if c := m.held[key]; c != nil && next <= c.next {
		m.mark(c, next)
	}
}

// MarkAll notes that all that has been delivered has been processed.
func (m *Member) MarkAll() {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, c := range m.held {
		m.mark(c, c.next)
	}
}

// mark records that a partition has been processed below next, and wakes the committer. Marking the last message
// delivered also marks any gaps after it, since the user has no message to mark those with.
func (m *Member) mark(c *Holding, next int64) {
	if next >= c.afterMessage {
		next = c.next
	}
	if c.stage != started || c.releasing || next <= c.marked {
		return
	}
	c.marked = next
	if !m.commits.dirty {
		m.commits.dirty = true
		m.CommitDue.Notify()
	}
}

// A Status says what the consuming goroutine should do next.
type Status struct {
	// Changed is true once after holdings were granted, revoked, paused or resumed. The consumer must then act on Lost,
	// Gained, Unstarted and Readable, in that order.
	Changed        bool
	MayHaveExpired bool
	Outage         Outage
	// Err is for the user.
	Err error
}

// Status returns the member's status.
func (m *Member) Status(now time.Time) Status {
	m.mu.Lock()
	defer m.mu.Unlock()
	s := Status{Changed: m.changed, MayHaveExpired: m.mayHaveExpired(now), Outage: m.outage, Err: m.fatal}
	if s.Err == nil {
		s.Err, m.warning = m.warning, nil
	}
	m.changed = false
	return s
}

// RepeatChange has the next Status report a change, when the consumer has failed to act on the last.
func (m *Member) RepeatChange() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.markChanged()
}

// A View is a holding as it stood at one moment.
type View struct {
	*Holding
	// Next is the offset to deliver, and Committed is the cursor. Either may be None.
	Next, Committed int64
	Layout          int32
}

func (m *Member) views(want func(*Holding) bool) (views []View) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, c := range m.holdings {
		if want(c) {
			views = append(views, View{c, c.next, c.committed, c.layout})
		}
	}
	return views
}

// Lost returns the ended holdings that the user has yet to be told of: those handed over cleanly, or those taken away.
func (m *Member) Lost(clean bool) []View {
	return m.views(func(c *Holding) bool {
		// A release may show in an assignment before its own answer comes.
		taken := c.refused || c.unlisted && !c.releasing
		return c.knownToUser() && (c.revoked || c.unlisted || m.leaving) && clean != taken
	})
}

// AckLost notes that the user has been told of the holdings' end.
func (m *Member) AckLost(views []View) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, v := range views {
		if v.knownToUser() {
			v.stage = lost
			delete(m.held, v.Key)
			m.releaseIfDue(v.Holding)
		}
	}
	m.prune()
}

// Gained returns the holdings that the user has yet to be told of.
func (m *Member) Gained() []View {
	return m.views(func(c *Holding) bool { return c.stage == granted && c.live() && m.held[c.Key] == nil })
}

// AckGained notes that the user has been told of a holding, and wants it read from an offset. Unless that is the
// cursor, the holding has yet to be started.
func (m *Member) AckGained(c *Holding, offset int64) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if c.unlisted && !slices.Contains(m.holdings, c) {
		// The holding was pruned while the user was being told of it, and now its loss must be reported.
		m.holdings = append(m.holdings, c)
	}
	m.held[c.Key] = c
	c.stage = gained
	if offset != None && offset == c.next {
		c.stage = started
	}
	c.next = offset
}

// Unstarted returns the holdings whose start must be found, or checked.
func (m *Member) Unstarted() []View {
	return m.views(func(c *Holding) bool { return c.stage == gained && c.live() })
}

// Start sets a holding's start, and has it committed at once.
func (m *Member) Start(c *Holding, offset int64) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if c.stage == gained && c.live() {
		c.stage = started
		c.next, c.afterMessage, c.marked = offset, offset, offset
		m.commitNow()
	}
}

// Readable returns the holdings that messages may be delivered from.
func (m *Member) Readable() []View {
	return m.views(func(c *Holding) bool { return c.stage == started && c.live() && !m.paused[c.Key] })
}

// Assigned returns the holdings that the member is keeping, paused or not. whole is true once every partition that the
// plan gives the member has been granted and started.
func (m *Member) Assigned() (views []View, whole bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	whole = m.stable
	for _, c := range m.holdings {
		if c.live() {
			views = append(views, View{c, c.next, c.committed, c.layout})
			whole = whole && c.stage == started
		}
	}
	return views, whole
}

// SetPaused pauses or resumes a partition, whether or not it is held.
func (m *Member) SetPaused(key Key, paused bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.paused[key] == paused {
		return
	}
	if paused {
		m.paused[key] = true
	} else {
		delete(m.paused, key)
	}
	m.markChanged()
}

// Holds reports whether the user has a partition, and is not about to lose it.
func (m *Member) Holds(key Key) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.held[key] != nil && m.held[key].live()
}

// BeginSeek notes that the member is about to move a partition's cursor. It returns nil if the member may not.
func (m *Member) BeginSeek(key Key, offset int64) *Holding {
	m.mu.Lock()
	defer m.mu.Unlock()
	c := m.held[key]
	if c == nil || !c.live() {
		return nil
	}
	c.seekingTo = offset
	return c
}

// SeekDone reports whether a holding has been replaced by the grant that its seek asked for.
func (m *Member) SeekDone(c *Holding) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	return c.seekDone
}

// Leave makes every holding lost. A gap that was delivered counts as processed, and a message is left unmarked.
func (m *Member) Leave() {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.delivery.gap || m.manual {
		m.finish()
	} else {
		m.redeliver()
	}
	m.leaving = true
	m.markChanged()
}
