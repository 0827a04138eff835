// Package group is the state of one member of a consumer group: which
// partitions it holds, how far each has been handed out, marked as processed and
// committed, and when each may be given up. It does no I/O and reads no clock.
//
// Three parties drive a Member: heartbeats bring assignments, a committer
// carries offsets away, and the consuming goroutine takes messages. It keeps
// these invariants however they interleave:
//
//   - Nothing is committed that has not been marked, or chosen as a start.
//   - Once a partition's release has been sent, none of its messages is in hand
//     or will be, and the release carries its last mark.
//   - Nothing is taken while there is news, or after a session without contact.
//   - Each claim that is introduced departs once, and before the next claim on
//     its partition arrives.
package group

import (
	"slices"
	"sync"
	"time"

	"github.com/quire-mq/quire/internal/gen/brokerapi"
)

// None is the offset of a partition that has no cursor.
const None = -1

// A Key names a partition.
type Key struct {
	Topic     string
	Partition int
}

// A Claim is the holding of a partition under one grant. Its exported fields
// never change.
type Claim struct {
	Key
	TopicID, Number int64
	// Unlisted is closed once the coordinator no longer lists the grant.
	Unlisted chan struct{}

	layout int32
	stage  stage
	// next is the offset to hand out. Between afterMessage and next lie only gaps.
	next, afterMessage int64
	marked, committed  int64

	revoked, unlisted bool
	// releasing says that a release has been sent, and released that it has been
	// confirmed. After that or a refusal, nothing more can be committed.
	releasing, released, refused bool
	inFlight                     bool

	// sought is where the member has asked to move the cursor, or None. A grant
	// that starts there is the claim's heir, and no news to the user.
	sought    int64
	succeeded bool
}

// A stage is how far the consuming goroutine has got with a claim.
type stage int

const (
	arriving stage = iota
	// The user knows of it, and its start has yet to be found.
	introduced
	placed
	// The user knows that it has gone.
	dismissed
)

func (c *Claim) known() bool { return c.stage == introduced || c.stage == placed }
func (c *Claim) live() bool  { return !c.revoked && !c.unlisted && !c.refused }

// Config describes a member. Its functions must not block or call the Member.
type Config struct {
	Session time.Duration
	// Manual says that only the user marks messages, and so must be given the
	// chance to before a partition is released.
	Manual bool
	// WakeConsumer and WakeCommitter are called when there is new work for each.
	WakeConsumer, WakeCommitter func()
}

// A Member is safe for concurrent use.
type Member struct {
	cfg Config

	mu      sync.Mutex
	version int64
	// settled says that the member has been granted all that the plan gives it.
	settled bool
	// claims holds those that are listed, and those that the user has yet to be
	// told are not. held indexes the ones that the user knows of.
	claims []*Claim
	held   map[Key]*Claim
	paused map[Key]bool
	hand   hand
	news   bool
	// leaving says that the user is to be told of every claim's departure.
	leaving bool

	// contact is when the last heartbeat to be answered was sent. The coordinator
	// heard it later than that, so the member outlives it by a session.
	contact time.Time
	outage  Outage
	// fault ends the member's work, and warning is reported once.
	fault, warning error

	dirty, urgent bool
	lastCommit    time.Time
	commitFault   error
	barriers      []*Barrier
}

// An Outage is a run of failed heartbeats. It is zero if the last one succeeded.
type Outage struct {
	Since time.Time
	Cause error
}

// New returns a member that has yet to join.
func New(cfg Config) *Member {
	return &Member{cfg: cfg, held: make(map[Key]*Claim), paused: make(map[Key]bool)}
}

// Heartbeat returns the parts of the next heartbeat that change.
func (m *Member) Heartbeat() (version int64, paused []int64) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for key := range m.paused {
		if c := m.held[key]; c != nil && c.live() {
			paused = append(paused, c.Number)
		}
	}
	return m.version, paused
}

// Assign takes the answer to a heartbeat that was sent at the given time.
func (m *Member) Assign(a *brokerapi.Assignment, sent time.Time) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.contact, m.outage = sent, Outage{}
	if a.Version != m.version {
		m.version, m.settled = a.Version, a.Settled
		m.list(a.Grants)
	}
}

// Misled reports whether the last assignment lists a grant that the metastore has
// refused, as that of a coordinator does when it has been deposed unawares.
func (m *Member) Misled() bool {
	return len(m.view(func(c *Claim) bool { return c.refused && !c.unlisted })) > 0
}

// Miss notes a heartbeat that failed.
func (m *Member) Miss(cause error, sent time.Time) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.outage.Cause == nil {
		m.outage.Since = sent
	}
	m.outage.Cause = cause
}

// Expire notes that the group no longer knows the member. It holds nothing, and
// its next heartbeat joins.
func (m *Member) Expire() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.version, m.settled = 0, false
	m.list(nil)
}

// Fail gives the consuming goroutine an error for good. What has been marked is
// still committed.
func (m *Member) Fail(err error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.fail(err)
}

func (m *Member) fail(err error) {
	if m.fault == nil {
		m.fault = err
		m.announce()
	}
}

// Warn gives the consuming goroutine an error once.
func (m *Member) Warn(err error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.warning = err
	m.announce()
}

// list makes the claims match the grants.
func (m *Member) list(grants []*brokerapi.Grant) {
	missing := make(map[int64]*Claim, len(m.claims))
	for _, c := range m.claims {
		missing[c.Number] = c
	}
	for _, g := range grants {
		c := missing[g.Number]
		if c == nil || c.unlisted {
			c = m.claim(g)
		}
		delete(missing, g.Number)
		c.layout, c.revoked = g.Layout, c.revoked || g.Revoked
		m.offerRelease(c)
	}
	for _, c := range missing {
		if !c.unlisted {
			c.unlisted = true
			close(c.Unlisted)
		}
	}
	m.tidy()
	m.announce()
}

func (m *Member) claim(g *brokerapi.Grant) *Claim {
	c := &Claim{
		Key: Key{g.Topic, int(g.Partition)}, TopicID: g.TopicID, Number: g.Number, Unlisted: make(chan struct{}),
		next: g.Offset, afterMessage: g.Offset, marked: g.Offset, committed: g.Offset, sought: None,
	}
	if old := m.held[c.Key]; old != nil && !old.unlisted && old.sought != None && old.sought == g.Offset {
		old.stage, old.succeeded = dismissed, true
		c.stage, m.held[c.Key] = placed, c
	}
	m.claims = append(m.claims, c)
	return c
}

// tidy forgets the claims that are done with, and lifts the barriers that can be.
// A member that is leaving keeps them all, for its last barrier to report on.
func (m *Member) tidy() {
	m.claims = slices.DeleteFunc(m.claims, func(c *Claim) bool { return c.unlisted && !c.known() && !m.owed(c) && !m.leaving })
	m.barriers = slices.DeleteFunc(m.barriers, (*Barrier).lift)
}

func (m *Member) announce() {
	if !m.news {
		m.news = true
		m.cfg.WakeConsumer()
	}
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
	m.announce()
}

// Holds reports whether the user has a partition, and is not about to lose it.
func (m *Member) Holds(key Key) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.held[key] != nil && m.held[key].live()
}

// Seek notes that the member is about to move a partition's cursor. It returns
// nil if the partition is not the member's to move.
func (m *Member) Seek(key Key, offset int64) *Claim {
	m.mu.Lock()
	defer m.mu.Unlock()
	c := m.held[key]
	if c == nil || !c.live() {
		return nil
	}
	c.sought = offset
	return c
}

// Succeeded reports whether a claim has given way to the grant that its Seek
// asked for.
func (m *Member) Succeeded(c *Claim) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	return c.succeeded
}
