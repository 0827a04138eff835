package consensus

import (
	"sync"
	"time"

	"github.com/hashicorp/raft"

	"github.com/quire-mq/quire/internal/backoff"
)

// timing fits Raft's timeouts to how slow the network, the disks and the processors
// have lately been. In a healthy cluster they all stay at electionTimeout.
type timing struct {
	// silence follows the gaps between a leader's heartbeats. It is how long a follower waits for the next.
	silence backoff.Timeout
	// answer follows how long peers and the disk take to answer.
	answer backoff.Timeout

	mu sync.Mutex
	// raft is nil until the node has started.
	raft *raft.Raft
	// heardAt is when the last heartbeat came, and heardTerm is its term.
	heardAt   time.Time
	heardTerm uint64
}

func newTiming() *timing {
	return &timing{
		silence: backoff.Timeout{Least: electionTimeout, Most: patience},
		answer:  backoff.Timeout{Least: electionTimeout, Most: patience},
	}
}

func (t *timing) start(r *raft.Raft) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.raft = r
}

// timeout returns how long a candidate waits for votes, and a leader for its quorum.
func (t *timing) timeout(now time.Time) time.Duration {
	return max(t.silence.Get(now), t.answer.Get(now))
}

// answered notes that a call or a write that began at the given time has just succeeded.
func (t *timing) answered(began time.Time) {
	t.mu.Lock()
	defer t.mu.Unlock()
	now := time.Now()
	t.answer.Observe(began, now)
	t.reload(now, 0)
}

// heard notes a heartbeat. The gap between two leaders says nothing of how slow either is.
func (t *timing) heard(term uint64) {
	t.mu.Lock()
	defer t.mu.Unlock()
	now := time.Now()
	if term == t.heardTerm {
		t.silence.Observe(t.heardAt, now)
	}
	if term >= t.heardTerm {
		t.heardAt, t.heardTerm = now, term
	}
	t.reload(now, 0)
}

// campaign saves a node that cannot have a leader the wait for one. Raft has no
// call for that, but a follower whose timeout is shortened checks it at once.
func (t *timing) campaign() {
	t.mu.Lock()
	defer t.mu.Unlock()
	now := time.Now()
	t.reload(now, time.Nanosecond)
	t.reload(now, 0)
}

func (t *timing) reload(now time.Time, extra time.Duration) {
	if t.raft == nil {
		return
	}
	current := t.raft.ReloadableConfig()
	wanted := current
	wanted.HeartbeatTimeout, wanted.ElectionTimeout = t.silence.Get(now)+extra, t.timeout(now)+extra
	if wanted != current {
		// Raft refuses only timeouts that are out of order, which these are not.
		_ = t.raft.ReloadConfig(wanted)
	}
}
