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
func (m *Member) Deliver(h *Holding, next int64, gap bool, now time.Time) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	if !m.canDeliver(now) {
		return false
	}
	m.delivery = delivery{h, h.next, gap}
	h.next = next
	if !gap {
		h.afterMessage = next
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
	h := m.delivery.holding
	if h == nil {
		return
	}
	m.delivery = delivery{}
	if m.manual {
		// Only the user marks messages. If the user has marked the last message, this call moves the mark past any gaps
		// that were delivered after it.
		m.mark(h, h.marked)
	} else {
		m.mark(h, h.next)
	}
	m.releaseIfDue(h)
}

// Redeliver undoes the delivery. It returns the holding, which must be read afresh, or nil if there was no delivery.
func (m *Member) Redeliver() *Holding {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.redeliver()
}

func (m *Member) redeliver() *Holding {
	h := m.delivery.holding
	if h == nil {
		return nil
	}
	h.next, h.afterMessage = m.delivery.from, min(h.afterMessage, m.delivery.from)
	m.delivery = delivery{}
	m.releaseIfDue(h)
	m.notifyChanged()
	return h
}

// Mark notes that a partition has been processed below an offset. It ignores an offset beyond what has been delivered,
// which must come from an earlier grant.
func (m *Member) Mark(key Key, next int64) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if h := m.held[key]; h != nil && next <= h.next {
		m.mark(h, next)
	}
}

// MarkAll notes that all that has been delivered has been processed.
func (m *Member) MarkAll() {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, h := range m.held {
		m.mark(h, h.next)
	}
}

// mark records that a partition has been processed below next, and wakes the committer. Marking the last message
// delivered also marks any gaps after it, since the user has no message to mark those with.
func (m *Member) mark(h *Holding, next int64) {
	if next >= h.afterMessage {
		next = h.next
	}
	if h.stage != started || h.releasing || next <= h.marked {
		return
	}
	h.marked = next
	if !m.commits.dirty {
		m.commits.dirty = true
		m.CommitDue.Notify()
	}
}

// Committed notes that a transaction has moved a holding's cursor to an offset.
func (m *Member) Committed(h *Holding, next int64) {
	m.mu.Lock()
	defer m.mu.Unlock()
	h.committed = max(h.committed, next)
	m.mark(h, next)
}

// Rewind undoes the deliveries that have not been marked. The holding must be read afresh. If release is set, the
// member gives it back, and so the partition's next grant begins wherever the metastore has the cursor.
func (m *Member) Rewind(h *Holding, release bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	h.next, h.afterMessage = h.marked, h.marked
	h.revoked = h.revoked || release
	m.releaseIfDue(h)
	m.notifyChanged()
}

// A Status says what the consuming goroutine should do next.
type Status struct {
	// Changed is true once after holdings were granted, revoked, paused or resumed, and after an error or a redelivery.
	// The consumer must then act on Lost, Gained, Unstarted and Readable, in that order.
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

// RepeatChange makes the next Status report a change, when the consumer has failed to act on the last.
func (m *Member) RepeatChange() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.notifyChanged()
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
	for _, h := range m.holdings {
		if want(h) {
			views = append(views, View{h, h.next, h.committed, h.layout})
		}
	}
	return views
}

// Lost returns the holdings whose end the user has yet to be told of. If clean is true it returns those that the member
// is handing over, and otherwise those that were taken from it.
func (m *Member) Lost(clean bool) []View {
	return m.views(func(h *Holding) bool {
		// A grant that is unlisted while its release is in flight was not taken: the assignment that shows the release
		// may arrive before the answer to the release does.
		taken := h.refused || h.unlisted && !h.releasing
		handedOver := !taken
		ended := h.revoked || h.unlisted || m.leaving
		return h.knownToUser() && ended && handedOver == clean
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
	m.pruneAndWake()
}

// Gained returns the holdings that the user has yet to be told of.
func (m *Member) Gained() []View {
	return m.views(func(h *Holding) bool { return h.stage == granted && h.live() && m.held[h.Key] == nil })
}

// AckGained notes that the user has been told of a holding, and wants it read from an offset. If that offset is the
// group's cursor, reading can begin. Otherwise the holding waits for Start.
func (m *Member) AckGained(h *Holding, offset int64) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if h.unlisted && !slices.Contains(m.holdings, h) {
		// The holding was pruned while the user was being told of it, and now its loss must be reported.
		m.holdings = append(m.holdings, h)
	}
	m.held[h.Key] = h
	h.stage = gained
	if offset != None && offset == h.next {
		h.stage = started
	}
	h.next = offset
}

// Unstarted returns the holdings whose start must be found, or checked.
func (m *Member) Unstarted() []View {
	return m.views(func(h *Holding) bool { return h.stage == gained && h.live() })
}

// Start sets a holding's start, and asks for it to be committed now.
func (m *Member) Start(h *Holding, offset int64) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if h.stage == gained && h.live() {
		h.stage = started
		h.next, h.afterMessage, h.marked = offset, offset, offset
		m.commitNow()
	}
}

// Readable returns the holdings that messages may be delivered from.
func (m *Member) Readable() []View {
	return m.views(func(h *Holding) bool { return h.stage == started && h.live() && !m.paused[h.Key] })
}

// Assigned returns the holdings that the member is keeping, paused or not. allStarted is true once every partition that
// the plan gives the member has been granted and started.
func (m *Member) Assigned() (views []View, allStarted bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	allStarted = m.stable
	for _, h := range m.holdings {
		if h.live() {
			views = append(views, View{h, h.next, h.committed, h.layout})
			allStarted = allStarted && h.stage == started
		}
	}
	return views, allStarted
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
	m.notifyChanged()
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
	h := m.held[key]
	if h == nil || !h.live() {
		return nil
	}
	h.seekingTo = offset
	return h
}

// SeekDone reports whether a holding has been replaced by the grant that its seek asked for.
func (m *Member) SeekDone(h *Holding) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	return h.seekDone
}

// Leave makes Lost return every holding that the user has. A gap that is being delivered counts as processed, but a
// message is left unmarked.
func (m *Member) Leave() {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.delivery.gap || m.manual {
		m.finish()
	} else {
		m.redeliver()
	}
	m.leaving = true
	m.notifyChanged()
}
