package group

import (
	"slices"
	"time"

	"github.com/quire-mq/quire/internal/gen/brokerapi"
)

// Interval spaces the commits that nobody is waiting for. It is short because a
// group passes a resize only on commits.
const Interval = 100 * time.Millisecond

// A Commit is one claim's part of a commit call.
type Commit struct {
	brokerapi.Commit
	claim *Claim
}

// An Outcome is what became of a Commit.
type Outcome int

const (
	// Unknown means that it should be tried again.
	Unknown Outcome = iota
	// Confirmed means that it is in the metastore.
	Confirmed
	// Refused means that nothing more can be committed under its grant.
	Refused
)

func (m *Member) releasable(c *Claim) bool {
	return c.revoked && m.hand.claim != c && (!m.cfg.Manual || !c.known())
}

// owed reports whether a claim has something to commit, and still can. A release
// is repeated until it is answered, since it is what ends the claim's listing.
func (m *Member) owed(c *Claim) bool {
	return !c.released && !c.refused && (c.releasing || !c.unlisted && (c.marked > c.committed || m.releasable(c)))
}

func (m *Member) offerRelease(c *Claim) {
	if m.releasable(c) {
		m.hurry()
	}
}

func (m *Member) hurry() {
	m.dirty, m.urgent = true, true
	m.cfg.WakeCommitter()
}

// Due says when to call Commits. It reports false if there is no need to.
func (m *Member) Due() (time.Time, bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.urgent {
		return m.lastCommit, true
	}
	return m.lastCommit.Add(Interval), m.dirty
}

// Commits returns the newest marks and the releases. Report their outcomes to
// Settle before calling it again.
func (m *Member) Commits(now time.Time) (commits []Commit) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.dirty, m.urgent, m.lastCommit = false, false, now
	for _, c := range m.claims {
		if m.owed(c) {
			c.inFlight, c.releasing = true, c.releasing || m.releasable(c)
			// A mark is never past what has been read, or past a start that was checked against the end.
			commits = append(commits, Commit{brokerapi.Commit{
				TopicID: c.TopicID, Partition: int32(c.Partition), Grant: c.Number, Offset: c.marked,
				Release: c.releasing, Checked: true,
			}, c})
		}
	}
	return commits
}

// Settle takes the outcome of each commit, and the cause of any that is unknown.
func (m *Member) Settle(commits []Commit, outcomes []Outcome, cause error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.commitFault = cause
	for i, commit := range commits {
		c := commit.claim
		c.inFlight = false
		switch outcomes[i] {
		case Confirmed:
			c.committed, c.released = max(c.committed, commit.Offset), commit.Release
		case Refused:
			c.refused = true
			m.announce()
		case Unknown:
			m.hurry()
		}
	}
	m.tidy()
}

// A Barrier waits for the marks and releases that were owed when it was made.
type Barrier struct {
	// Done is closed once each is confirmed or never can be.
	Done chan struct{}
	// Lost then holds the partitions whose marks were not confirmed.
	Lost []Key

	targets []target
}

type target struct {
	claim   *Claim
	offset  int64
	release bool
}

// Flush has all that is marked committed at once.
func (m *Member) Flush() *Barrier {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.barrier(m.claims...)
}

// FlushHand marks what is in hand, and has it committed at once.
func (m *Member) FlushHand() *Barrier {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.mark(m.hand.claim, m.hand.claim.next)
	return m.barrier(m.hand.claim)
}

func (m *Member) barrier(claims ...*Claim) *Barrier {
	b := &Barrier{Done: make(chan struct{})}
	for _, c := range claims {
		if m.owed(c) || (c.known() || m.leaving) && c.marked > c.committed {
			b.targets = append(b.targets, target{c, c.marked, m.releasable(c)})
		}
	}
	if !b.lift() {
		m.barriers = append(m.barriers, b)
		m.hurry()
	}
	return b
}

// Abandon forgets a barrier.
func (m *Member) Abandon(b *Barrier) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.barriers = slices.DeleteFunc(m.barriers, func(other *Barrier) bool { return other == b })
}

// CommitFault returns why commits are failing, if they are.
func (m *Member) CommitFault() error {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.commitFault
}

// lift closes the barrier if it has nothing left to wait for.
func (b *Barrier) lift() bool {
	b.targets = slices.DeleteFunc(b.targets, func(t target) bool {
		c := t.claim
		over := c.released || c.refused || c.unlisted && !c.inFlight && !c.releasing
		if over && c.committed < t.offset && !c.succeeded {
			b.Lost = append(b.Lost, c.Key)
		}
		return over || c.committed >= t.offset && !t.release
	})
	if len(b.targets) > 0 {
		return false
	}
	close(b.Done)
	return true
}
