// Package group is the state of one member of a consumer group: which partitions it holds, how far each has been
// delivered, marked as processed and committed, and when each may be released. It does no I/O and reads no clock.
//
// Three parties drive a Member. Heartbeats bring assignments and a committer sends offsets (both in member.go), and the
// consuming goroutine takes messages (in consume.go). However they interleave:
//
//   - Nothing is committed that has not been marked, or chosen as a start.
//   - Once a partition's release has been sent, none of its messages is being processed or will be, and the release
//     carries its last mark.
//   - Nothing is delivered while the consumer has a change to act on, or once the session timeout has passed since
//     the last answered heartbeat was sent.
//   - Each holding that the user is told of is reported lost once, and before the next one on its partition is gained.
package group

import (
	"cmp"
	"slices"
	"sync"
	"time"

	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/wake"
)

// None is the offset of a partition that has no cursor.
const None = -1

// A Key names a partition.
type Key struct {
	Topic     string
	Partition int
}

// A Holding is the member's state for one partition under one grant. Its exported fields never change.
type Holding struct {
	Key
	TopicID, Grant int64
	// Unlisted is closed once the coordinator no longer lists the grant.
	Unlisted chan struct{}

	layout int32
	stage  stage
	// next is the offset to deliver. afterMessage is the offset after the last message that was delivered, so it is
	// lower than next only if gaps have been delivered since.
	next, afterMessage int64
	// Everything below marked has been processed, and the metastore has confirmed everything below committed.
	marked, committed int64

	// revoked is set once the coordinator asks for the partition back, and unlisted once its assignments no longer list
	// the grant.
	revoked, unlisted bool
	// A release is a commit that also gives the partition back. releasing is set once one has been sent, and released
	// once it is confirmed. refused is set once any commit is refused. After released or refused, nothing more can be
	// committed.
	releasing, released, refused bool
	// committing is set while a commit of this holding is in flight.
	committing bool

	// seekingTo is where the member has asked to move the cursor, or None. A grant that starts there replaces this holding
	// without the user being told, and seekDone is then set.
	seekingTo int64
	seekDone  bool
}

// A stage is how far the consuming goroutine has got with a holding.
type stage int

const (
	granted stage = iota // the user has yet to be told of the holding
	gained               // the user has been told, and the start has yet to be found
	started              // messages may be delivered
	lost                 // the user has been told that the holding has ended
)

func (h *Holding) knownToUser() bool { return h.stage == gained || h.stage == started }
func (h *Holding) live() bool        { return !h.revoked && !h.unlisted && !h.refused }

// A Member is safe for concurrent use.
type Member struct {
	// CommitDue and PlanDue are notified when there is work for BeginCommits and TakePlanRequest.
	CommitDue, PlanDue wake.Signal
	wakeConsumer       wake.Signal
	sessionTimeout     time.Duration
	// manual is set if only the user marks messages, and so must get the chance to mark them before a release.
	manual bool

	mu      sync.Mutex
	version int64
	// stable is set if the member has been granted all that the plan gives it.
	stable bool
	// holdings has a holding for each grant in the latest assignment, and the ended holdings that pruneAndWake has yet to
	// forget. held has, by partition, the holdings that the user has been told of and has not been told are lost.
	holdings []*Holding
	held     map[Key]*Holding
	paused   map[Key]bool
	delivery delivery
	// changed is set while the consuming goroutine has a change to act on.
	changed bool
	// leaving is set once the user is to be told of the loss of every holding.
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
		sessionTimeout: sessionTimeout, manual: manual, held: make(map[Key]*Holding), paused: make(map[Key]bool),
	}
}

// HeartbeatFields returns the parts of the next heartbeat that change.
func (m *Member) HeartbeatFields() (version int64, paused []int64) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for key := range m.paused {
		if h := m.held[key]; h != nil && h.live() {
			paused = append(paused, h.Grant)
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
	return slices.ContainsFunc(m.holdings, func(h *Holding) bool { return h.refused && !h.unlisted })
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

// Fail records an error that every later Status returns. What has been marked is still committed.
func (m *Member) Fail(err error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.fatal == nil {
		m.fatal = err
		m.notifyChanged()
	}
}

// Warn records an error that Status returns only once.
func (m *Member) Warn(err error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.warning = err
	m.notifyChanged()
}

// setGrants makes the holdings match the grants.
func (m *Member) setGrants(grants []*brokerapi.Grant) {
	byGrant := make(map[int64]*Holding, len(m.holdings))
	for _, h := range m.holdings {
		byGrant[h.Grant] = h
	}
	for _, g := range grants {
		h := byGrant[g.Number]
		if h == nil || h.unlisted {
			h = m.addHolding(g)
		}
		delete(byGrant, g.Number)
		h.layout = g.Layout
		h.revoked = h.revoked || g.Revoked
		m.releaseIfDue(h)
	}
	for _, h := range byGrant { // these grants are not in the new list
		if !h.unlisted {
			h.unlisted = true
			close(h.Unlisted)
		}
	}
	m.pruneAndWake()
	m.notifyChanged()
}

func (m *Member) addHolding(g *brokerapi.Grant) *Holding {
	h := &Holding{
		Key: Key{g.Topic, int(g.Partition)}, TopicID: g.TopicID, Grant: g.Number, Unlisted: make(chan struct{}),
		next: g.Offset, afterMessage: g.Offset, marked: g.Offset, committed: g.Offset, seekingTo: None,
	}
	old := m.held[h.Key]
	answersSeek := old != nil && !old.unlisted && old.seekingTo != None && old.seekingTo == g.Offset
	if answersSeek {
		old.stage, old.seekDone = lost, true
		h.stage = started
		m.held[h.Key] = h
	}
	m.holdings = append(m.holdings, h)
	return h
}

// pruneAndWake forgets the holdings that have ended, and completes the barriers that have nothing left to wait for. A
// member that is leaving keeps all its holdings, for its last barrier to report on.
func (m *Member) pruneAndWake() {
	m.holdings = slices.DeleteFunc(m.holdings, func(h *Holding) bool {
		return h.unlisted && !h.knownToUser() && !m.needsCommit(h) && !m.leaving
	})
	m.commits.barriers = slices.DeleteFunc(m.commits.barriers, (*Barrier).tryComplete)
}

func (m *Member) notifyChanged() {
	if !m.changed {
		m.changed = true
		m.wakeConsumer.Notify()
	}
}

// CommitInterval is the time between background commits. It is short because a group reads past a resize only once the
// earlier messages are committed.
const CommitInterval = 100 * time.Millisecond

type commitState struct {
	// dirty is set while there is something to commit, and urgent if that should not wait for the interval.
	dirty, urgent bool
	lastSentAt    time.Time
	// retryCause is why the last commit must be repeated, and denial is the latest error for a token that was refused.
	retryCause, denial error
	barriers           []*Barrier
}

// A Commit is one holding's part of a commit call. The committer fills in its Outcome.
type Commit struct {
	brokerapi.Commit
	Outcome Outcome
	// Denial is set if the commit was refused because of the client's token.
	Denial  error
	holding *Holding
}

// An Outcome is what became of a Commit.
type Outcome int

// The outcomes.
const (
	Unknown   Outcome = iota // the commit should be tried again
	Confirmed                // the metastore has it
	Refused                  // nothing more can be committed under its grant
)

// NextCommit says when to call BeginCommits. It reports false if there is no need to.
func (m *Member) NextCommit() (time.Time, bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.commits.urgent {
		return m.commits.lastSentAt, true // That time has passed, so the commit is due at once.
	}
	return m.commits.lastSentAt.Add(CommitInterval), m.commits.dirty
}

// BeginCommits returns the newest marks and the releases, which are then in flight. Give them back to CommitsAnswered
// before calling it again.
func (m *Member) BeginCommits(now time.Time) (commits []Commit) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.commits.dirty, m.commits.urgent, m.commits.lastSentAt = false, false, now
	for _, h := range m.holdings {
		if m.needsCommit(h) {
			h.committing = true
			h.releasing = h.releasing || m.releasable(h)
			// Checked spares the broker from comparing the offset with the partition's end. A mark is never past what
			// has been read, or past a start that was checked against the end.
			commits = append(commits, Commit{holding: h, Commit: brokerapi.Commit{
				TopicID: h.TopicID, Partition: int32(h.Partition), Grant: h.Grant, Offset: h.marked,
				Release: h.releasing, Checked: true,
			}})
		}
	}
	return commits
}

// CommitsAnswered takes the outcome of each commit, and the cause of any that is unknown.
func (m *Member) CommitsAnswered(commits []Commit, retryCause error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.commits.retryCause = retryCause
	for _, commit := range commits {
		h := commit.holding
		h.committing = false
		switch commit.Outcome {
		case Confirmed:
			h.committed, h.released = max(h.committed, commit.Offset), commit.Release
		case Refused:
			h.refused = true
			m.commits.denial = cmp.Or(commit.Denial, m.commits.denial)
			m.notifyChanged()
		case Unknown:
			m.commitNow()
		}
	}
	m.pruneAndWake()
}

// CommitErrors returns why commits are being repeated, and why the token was refused one. Either may be nil.
func (m *Member) CommitErrors() (retryCause, denial error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.commits.retryCause, m.commits.denial
}

// needsCommit reports whether a holding has something to commit, and still can. A release is repeated until it is
// answered, even if the grant is no longer listed, since an earlier attempt at the release may be the reason for that.
func (m *Member) needsCommit(h *Holding) bool {
	hasUpdate := h.marked > h.committed || m.releasable(h)
	return !h.released && !h.refused && (h.releasing || !h.unlisted && hasUpdate)
}

// releasable reports whether a revoked partition can be given back now. The user must not be processing any of its
// messages, and with manual commits the user must first have been told of the loss.
func (m *Member) releasable(h *Holding) bool {
	return h.revoked && m.delivery.holding != h && (!m.manual || !h.knownToUser())
}

func (m *Member) releaseIfDue(h *Holding) {
	if m.releasable(h) {
		m.commitNow()
	}
}

func (m *Member) commitNow() {
	m.commits.dirty, m.commits.urgent = true, true
	m.CommitDue.Notify()
}

// A Barrier waits for the marks and releases that were uncommitted when it was made.
type Barrier struct {
	// Done is closed once each mark and release is confirmed, or never can be. Lost then lists the partitions whose
	// marks were not confirmed.
	Done    chan struct{}
	Lost    []Key
	targets []target
}

type target struct {
	holding *Holding
	offset  int64
	release bool
}

// Flush asks for every mark to be committed now, and returns a barrier to wait on.
func (m *Member) Flush() *Barrier {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.newBarrier(m.holdings...)
}

// FlushDelivery marks the message that is being delivered, and asks for it to be committed now.
func (m *Member) FlushDelivery() *Barrier {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.mark(m.delivery.holding, m.delivery.holding.next)
	return m.newBarrier(m.delivery.holding)
}

// Abandon forgets a barrier.
func (m *Member) Abandon(b *Barrier) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.commits.barriers = slices.DeleteFunc(m.commits.barriers, func(other *Barrier) bool { return other == b })
}

func (m *Member) newBarrier(holdings ...*Holding) *Barrier {
	b := &Barrier{Done: make(chan struct{})}
	for _, h := range holdings {
		// A mark that can no longer be committed is a target too, so that the barrier lists its partition in Lost.
		if m.needsCommit(h) || (h.knownToUser() || m.leaving) && h.marked > h.committed {
			b.targets = append(b.targets, target{h, h.marked, m.releasable(h)})
		}
	}
	if !b.tryComplete() {
		m.commits.barriers = append(m.commits.barriers, b)
		m.commitNow()
	}
	return b
}

// tryComplete closes Done if the barrier has nothing left to wait for, and reports whether it did.
func (b *Barrier) tryComplete() bool {
	b.targets = slices.DeleteFunc(b.targets, func(t target) bool {
		h := t.holding
		// The coordinator may stop listing a partition before the answer to its last commit has come.
		awaitsAnswer := h.committing || h.releasing
		ended := h.released || h.refused || h.unlisted && !awaitsAnswer
		if ended && h.committed < t.offset && !h.seekDone {
			b.Lost = append(b.Lost, h.Key)
		}
		// A target is met once its offset is committed, but a release is waited for until the holding has ended.
		return ended || h.committed >= t.offset && !t.release
	})
	if len(b.targets) > 0 {
		return false
	}
	close(b.Done)
	return true
}
