// Package group is the state of one member of a consumer group: which partitions it holds, how far each has been
// delivered, marked as processed and committed, and when each may be released. It does no I/O and reads no clock.
//
// Three parties drive a Member, and each has a file: heartbeats bring assignments (member.go), the consuming goroutine
// takes messages (consume.go), and a committer sends offsets (commits.go). However they interleave:
//
//   - Nothing is committed that has not been marked, or chosen as a start.
//   - Once a partition's release has been sent, none of its messages is being processed or will be, and the release
//     carries its last mark.
//   - Nothing is delivered while the consumer has a change to act on, or a session after the last answered heartbeat.
//   - Each claim that the user is told of is reported lost once, and before the next claim on its partition is gained.
package group

import (
	"slices"
	"sync"
	"time"

	"github.com/quire-mq/quire/client/internal/wake"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
)

// None is the offset of a partition that has no cursor.
const None = -1

// A Key names a partition.
type Key struct {
	Topic     string
	Partition int
}

// A Claim is the holding of a partition under one grant. Its exported fields never change.
type Claim struct {
	Key
	TopicID, Grant int64
	// Unlisted is closed once the coordinator no longer lists the grant.
	Unlisted chan struct{}

	layout int32
	stage  stage
	// next is the offset to deliver. Only gaps lie between afterMessage and next.
	next, afterMessage int64
	marked, committed  int64

	revoked, unlisted bool
	// releasing is set once a release has been sent, and released once that is confirmed. Nothing more can be committed
	// after that, or after a commit has been refused.
	releasing, released, refused bool
	committing                   bool

	// seekingTo is where the member has asked to move the cursor, or None. A grant that starts there replaces this claim
	// without the user being told, and seekDone is then set.
	seekingTo int64
	seekDone  bool
}

// A stage is how far the consuming goroutine has got with a claim.
type stage int

const (
	granted stage = iota // the user has yet to be told of the claim
	gained               // the user has been told, and the start has yet to be found
	started              // messages may be delivered
	lost                 // the user has been told that the claim has ended
)

func (c *Claim) knownToUser() bool { return c.stage == gained || c.stage == started }
func (c *Claim) live() bool        { return !c.revoked && !c.unlisted && !c.refused }

// A Member is safe for concurrent use.
type Member struct {
	// CommitDue and PlanDue are notified when there is work for Commits and TakePlanRequest.
	CommitDue, PlanDue wake.Signal
	wakeConsumer       wake.Signal
	sessionTimeout     time.Duration
	// manual is set if only the user marks messages, and so must have the chance to before a partition is released.
	manual bool

	mu      sync.Mutex
	version int64
	// stable is set if the member has been granted all that the plan gives it.
	stable bool
	// claims holds those that are listed, and those whose loss the user has yet to be told of. held indexes the ones that
	// the user knows of.
	claims   []*Claim
	held     map[Key]*Claim
	paused   map[Key]bool
	delivery delivery
	// changed is set while the consuming goroutine has a change to act on.
	changed bool
	// leaving is set once the user is to be told of the loss of every claim.
	leaving bool

	// heartbeatAt is when the last heartbeat to be answered was sent. The coordinator heard it later than that, so it
	// keeps the member for at least a session from then.
	heartbeatAt time.Time
	outage      Outage
	// fatal ends the member's work, and warning is reported once.
	fatal, warning error

	planRequest *brokerapi.PlanRequest
	lastPlanID  int64
	commits     commitState
}

// An Outage is a run of failed heartbeats. It is zero if the last one succeeded.
type Outage struct {
	Since time.Time
	Cause error
}

// New returns a member that has yet to join. It notifies wakeConsumer when Status has a change to report.
func New(sessionTimeout time.Duration, manual bool, wakeConsumer wake.Signal) *Member {
	return &Member{
		CommitDue: wake.NewSignal(), PlanDue: wake.NewSignal(), wakeConsumer: wakeConsumer,
		sessionTimeout: sessionTimeout, manual: manual, held: make(map[Key]*Claim), paused: make(map[Key]bool),
	}
}

// Heartbeat returns the parts of the next heartbeat that change.
func (m *Member) Heartbeat() (version int64, paused []int64) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for key := range m.paused {
		if c := m.held[key]; c != nil && c.live() {
			paused = append(paused, c.Grant)
		}
	}
	return m.version, paused
}

// Assign takes the answer to a heartbeat. It reports whether the coordinator seems to have been deposed without knowing
// it, because it lists a grant that the metastore has refused.
func (m *Member) Assign(a *brokerapi.Assignment, sentAt time.Time) (deposed bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.heartbeatAt, m.outage = sentAt, Outage{}
	if a.Version != m.version {
		m.version, m.stable = a.Version, a.Settled
		m.setGrants(a.Grants)
	}
	if request := a.PlanRequest; request != nil && request.ID != m.lastPlanID {
		m.planRequest, m.lastPlanID = request, request.ID
		m.PlanDue.Notify()
	}
	return slices.ContainsFunc(m.claims, func(c *Claim) bool { return c.refused && !c.unlisted })
}

// TakePlanRequest returns the coordinator's latest request for a plan, or nil if that has been taken.
func (m *Member) TakePlanRequest() (request *brokerapi.PlanRequest) {
	m.mu.Lock()
	defer m.mu.Unlock()
	request, m.planRequest = m.planRequest, nil
	return request
}

// HeartbeatFailed notes a heartbeat that got no assignment.
func (m *Member) HeartbeatFailed(cause error, sentAt time.Time) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.outage.Cause == nil {
		m.outage.Since = sentAt
	}
	m.outage.Cause = cause
}

// Expire notes that the group no longer knows the member. It holds nothing, and its next heartbeat joins.
func (m *Member) Expire() {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.version, m.stable = 0, false
	m.setGrants(nil)
}

// Fail gives the consuming goroutine an error for good. What has been marked is still committed.
func (m *Member) Fail(err error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.fatal == nil {
		m.fatal = err
		m.markChanged()
	}
}

// Warn gives the consuming goroutine an error once.
func (m *Member) Warn(err error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.warning = err
	m.markChanged()
}

// setGrants makes the claims match the grants.
func (m *Member) setGrants(grants []*brokerapi.Grant) {
	missing := make(map[int64]*Claim, len(m.claims))
	for _, c := range m.claims {
		missing[c.Grant] = c
	}
	for _, g := range grants {
		c := missing[g.Number]
		if c == nil || c.unlisted {
			c = m.addClaim(g)
		}
		delete(missing, g.Number)
		c.layout = g.Layout
		c.revoked = c.revoked || g.Revoked
		m.releaseIfDue(c)
	}
	for _, c := range missing {
		if !c.unlisted {
			c.unlisted = true
			close(c.Unlisted)
		}
	}
	m.prune()
	m.markChanged()
}

func (m *Member) addClaim(g *brokerapi.Grant) *Claim {
	c := &Claim{
		Key: Key{g.Topic, int(g.Partition)}, TopicID: g.TopicID, Grant: g.Number, Unlisted: make(chan struct{}),
		next: g.Offset, afterMessage: g.Offset, marked: g.Offset, committed: g.Offset, seekingTo: None,
	}
	if old := m.held[c.Key]; old != nil && !old.unlisted && old.seekingTo != None && old.seekingTo == g.Offset {
		old.stage, old.seekDone = lost, true
		c.stage = started
		m.held[c.Key] = c
	}
	m.claims = append(m.claims, c)
	return c
}

// prune forgets the claims that are finished with, and completes the barriers that can be. A member that is leaving
// keeps all its claims, for its last barrier to report on.
func (m *Member) prune() {
	m.claims = slices.DeleteFunc(m.claims, func(c *Claim) bool {
		return c.unlisted && !c.knownToUser() && !m.needsCommit(c) && !m.leaving
	})
	m.commits.barriers = slices.DeleteFunc(m.commits.barriers, (*Barrier).tryComplete)
}

func (m *Member) markChanged() {
	if !m.changed {
		m.changed = true
		m.wakeConsumer.Notify()
	}
}
