package group

import (
	"cmp"
	"slices"
	"time"

	"github.com/quire-mq/quire/internal/gen/brokerapi"
)

// CommitInterval spaces the commits that nobody waits for. It is short because a group passes a resize only on commits.
const CommitInterval = 100 * time.Millisecond

type commitState struct {
	// dirty is set while there is something to commit, and urgent if that should not wait for the interval.
	dirty, urgent bool
	lastSentAt    time.Time
	// retryCause is why the last commit must be repeated, and denial is the latest refusal of the token.
	retryCause, denial error
	barriers           []*Barrier
}

// A Commit is one claim's part of a commit call. The committer fills in its Outcome.
type Commit struct {
	brokerapi.Commit
	Outcome Outcome
	// Denial is set if the commit was refused because of the client's token.
	Denial error
	claim  *Claim
}

// An Outcome is what became of a Commit.
type Outcome int

// The outcomes.
const (
	Unknown   Outcome = iota // the commit should be tried again
	Confirmed                // the metastore has it
	Refused                  // nothing more can be committed under its grant
)

// NextCommit says when to call Commits. It reports false if there is no need to.
func (m *Member) NextCommit() (time.Time, bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if m.commits.urgent {
		return m.commits.lastSentAt, true
	}
	return m.commits.lastSentAt.Add(CommitInterval), m.commits.dirty
}

// Commits returns the newest marks and the releases. Give them back to CommitsAnswered before calling it again.
func (m *Member) Commits(now time.Time) (commits []Commit) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.commits.dirty, m.commits.urgent, m.commits.lastSentAt = false, false, now
	for _, c := range m.claims {
		if m.needsCommit(c) {
			c.committing = true
			c.releasing = c.releasing || m.releasable(c)
			// A mark is never past what has been read, or past a start that was checked against the end.
			commits = append(commits, Commit{claim: c, Commit: brokerapi.Commit{
				TopicID: c.TopicID, Partition: int32(c.Partition), Grant: c.Grant, Offset: c.marked,
				Release: c.releasing, Checked: true,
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
		c := commit.claim
		c.committing = false
		switch commit.Outcome {
		case Confirmed:
			c.committed, c.released = max(c.committed, commit.Offset), commit.Release
		case Refused:
			c.refused = true
			m.commits.denial = cmp.Or(commit.Denial, m.commits.denial)
			m.markChanged()
		case Unknown:
			m.commitNow()
		}
	}
	m.prune()
}

// CommitErrors returns why commits are being repeated, and why the token was refused one. Either may be nil.
func (m *Member) CommitErrors() (retryCause, denial error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.commits.retryCause, m.commits.denial
}

// needsCommit reports whether a claim has something to commit, and still can. A release is repeated until it is
// answered, since it may itself be what ended the claim's listing.
func (m *Member) needsCommit(c *Claim) bool {
	return !c.released && !c.refused && (c.releasing || !c.unlisted && (c.marked > c.committed || m.releasable(c)))
}

func (m *Member) releasable(c *Claim) bool {
	return c.revoked && m.delivery.claim != c && (!m.manual || !c.knownToUser())
}

func (m *Member) releaseIfDue(c *Claim) {
	if m.releasable(c) {
		m.commitNow()
	}
}

func (m *Member) commitNow() {
	m.commits.dirty, m.commits.urgent = true, true
	m.CommitDue.Notify()
}

// A Barrier waits for the marks and releases that were uncommitted when it was made.
type Barrier struct {
	// Done is closed once each is confirmed or never can be. Lost then holds the partitions whose marks were not.
	Done    chan struct{}
	Lost    []Key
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
	return m.newBarrier(m.claims...)
}

// FlushDelivery marks the message that is being delivered, and has it committed at once.
func (m *Member) FlushDelivery() *Barrier {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.mark(m.delivery.claim, m.delivery.claim.next)
	return m.newBarrier(m.delivery.claim)
}

// Abandon forgets a barrier.
func (m *Member) Abandon(b *Barrier) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.commits.barriers = slices.DeleteFunc(m.commits.barriers, func(other *Barrier) bool { return other == b })
}

func (m *Member) newBarrier(claims ...*Claim) *Barrier {
	b := &Barrier{Done: make(chan struct{})}
	for _, c := range claims {
		if m.needsCommit(c) || (c.knownToUser() || m.leaving) && c.marked > c.committed {
			b.targets = append(b.targets, target{c, c.marked, m.releasable(c)})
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
		c := t.claim
		ended := c.released || c.refused || c.unlisted && !c.committing && !c.releasing
		if ended && c.committed < t.offset && !c.seekDone {
			b.Lost = append(b.Lost, c.Key)
		}
		return ended || c.committed >= t.offset && !t.release
	})
	if len(b.targets) > 0 {
		return false
	}
	close(b.Done)
	return true
}
