package group

import (
	"slices"
	"time"
)

// A View is a claim as it stood at one moment.
type View struct {
	*Claim
	// Next is the offset to hand out, or None.
	Next   int64
	Layout int32
}

// A Status says what the consuming goroutine should do next.
type Status struct {
	// News says to look at what is departing, arriving, unplaced and readable,
	// in that order. It is reported once.
	News bool
	// Lapsed says that the member may have expired.
	Lapsed bool
	Outage Outage
	// Err is for the user.
	Err error
}

// Poll returns the member's status.
func (m *Member) Poll(now time.Time) Status {
	m.mu.Lock()
	defer m.mu.Unlock()
	s := Status{News: m.news, Lapsed: m.lapsed(now), Outage: m.outage, Err: m.fault}
	if s.Err == nil {
		s.Err, m.warning = m.warning, nil
	}
	m.news = false
	return s
}

// Remind has the next Poll report news, when the last was not all dealt with.
func (m *Member) Remind() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.announce()
}

func (m *Member) lapsed(now time.Time) bool { return now.Sub(m.contact) >= m.cfg.Session }

// Departing returns the claims whose end the user has yet to hear of: those
// that are handed over in good order, or else those that were taken away.
func (m *Member) Departing(clean bool) []View {
	return m.view(func(c *Claim) bool {
		// A release may show in an assignment before its own answer comes.
		taken := c.refused || c.unlisted && !c.releasing
		return c.known() && (c.revoked || c.unlisted || m.leaving) && clean != taken
	})
}

// Dismiss notes that the user has heard of the claims' end.
func (m *Member) Dismiss(views []View) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, v := range views {
		if v.known() {
			v.stage = dismissed
			delete(m.held, v.Key)
			m.offerRelease(v.Claim)
		}
	}
	m.tidy()
}

// Arriving returns the claims that the user has yet to hear of.
func (m *Member) Arriving() []View {
	return m.view(func(c *Claim) bool { return c.stage == arriving && c.live() && m.held[c.Key] == nil })
}

// Introduce notes that the user has heard of a claim, and wants it read from an
// offset. Unless that is the cursor, it has yet to be placed.
func (m *Member) Introduce(c *Claim, offset int64) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if c.unlisted && !slices.Contains(m.claims, c) {
		// It was forgotten while the user was being told, and is now owed a departure.
		m.claims = append(m.claims, c)
	}
	c.stage, m.held[c.Key] = introduced, c
	if offset != None && offset == c.next {
		c.stage = placed
	}
	c.next = offset
}

// Unplaced returns the claims whose start must be found, or checked.
func (m *Member) Unplaced() []View {
	return m.view(func(c *Claim) bool { return c.stage == introduced && c.live() })
}

// Behind reports whether an offset is below a claim's cursor.
func (m *Member) Behind(c *Claim, offset int64) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	return offset < c.committed
}

// Place sets a claim's start, and has it committed at once.
func (m *Member) Place(c *Claim, offset int64) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if c.stage != introduced || !c.live() {
		return
	}
	c.stage, c.next, c.afterMessage, c.marked = placed, offset, offset, offset
	m.hurry()
}

// Readable returns the claims that messages may be taken from.
func (m *Member) Readable() []View {
	return m.view(func(c *Claim) bool { return c.stage == placed && c.live() && !m.paused[c.Key] })
}

// Share returns the member's whole share of the plan, paused or not. It reports
// false while any of that has yet to be granted or placed.
func (m *Member) Share() (views []View, whole bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	whole = m.settled
	for _, c := range m.claims {
		if c.live() {
			views, whole = append(views, View{c, c.next, c.layout}), whole && c.stage == placed
		}
	}
	return views, whole
}

// Leave makes every claim depart. A gap in hand has been reported, and is done
// with. A message in hand is left unmarked.
func (m *Member) Leave() {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.hand.gap || m.cfg.Manual {
		m.finish()
	} else {
		m.putBack()
	}
	m.leaving = true
	m.announce()
}

func (m *Member) view(want func(*Claim) bool) (views []View) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, c := range m.claims {
		if want(c) {
			views = append(views, View{c, c.next, c.layout})
		}
	}
	return views
}
