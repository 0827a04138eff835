package consensus

import (
	"reflect"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/raft"

	"github.com/quire-mq/quire/internal/backoff"
)

// timing fits Raft's timeouts to how slow the network, the disks and the processors have lately been. In a healthy
// cluster they all stay at electionTimeout.
type timing struct {
	// heartbeatGap follows the gaps between a leader's heartbeats. It is how long a follower waits for the next.
	heartbeatGap backoff.Timeout
	// latency follows how long peers, the disk and the processor take to answer.
	latency backoff.Timeout

	mu sync.Mutex
	// settings holds the raft.Config that Raft is running with. It is nil until the node has started.
	settings *atomic.Value
	// suspended is set while the node must not campaign.
	suspended bool
	// heardAt is when the last heartbeat came, and heardTerm is its term.
	heardAt   time.Time
	heardTerm uint64
}

func newTiming() *timing {
	return &timing{
		heartbeatGap: backoff.Timeout{Min: electionTimeout, Max: raftTimeout},
		latency:      backoff.Timeout{Min: electionTimeout, Max: raftTimeout},
	}
}

// start finds Raft's settings. ReloadConfig can change every timeout but the leader's lease, and under a fixed lease a
// leader that is slow, or has slow followers, steps down every time. Raft reads the lease from this private field at
// each check, and never relies on it for safety.
func (t *timing) start(r *raft.Raft) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.settings = (*atomic.Value)(reflect.ValueOf(r).Elem().FieldByName("conf").Addr().UnsafePointer())
}

// suspendElections keeps a node that starts with the given settings from campaigning until resumeElections. The only
// voter of a group asks nobody for a vote, so the guard has no request to hold back.
func (t *timing) suspendElections(conf *raft.Config) {
	const never = 100 * 365 * 24 * time.Hour
	t.mu.Lock()
	defer t.mu.Unlock()
	t.suspended = true
	conf.HeartbeatTimeout, conf.ElectionTimeout = never, never
}

// resumeElections ends any suspension. The node then campaigns at once, unless it has a leader.
func (t *timing) resumeElections(r *raft.Raft) {
	t.mu.Lock()
	suspended := t.suspended
	t.suspended = false
	t.reload(time.Now())
	t.mu.Unlock()
	if suspended {
		t.campaign(r)
	}
}

// timeout returns how long a candidate waits for votes, and a leader for its quorum.
func (t *timing) timeout(now time.Time) time.Duration {
	return max(t.heartbeatGap.Get(now), t.latency.Get(now))
}

// answered notes that a call, a write or a wait for the processor that began at the given time has just succeeded.
func (t *timing) answered(began time.Time) {
	t.mu.Lock()
	defer t.mu.Unlock()
	now := time.Now()
	t.latency.Observe(began, now)
	t.reload(now)
}

// heard notes a heartbeat. The gap between two leaders says nothing of how slow either is.
func (t *timing) heard(term uint64) {
	t.mu.Lock()
	defer t.mu.Unlock()
	now := time.Now()
	if term == t.heardTerm {
		t.heartbeatGap.Observe(t.heardAt, now)
	}
	if term >= t.heardTerm {
		t.heardAt, t.heardTerm = now, term
	}
	t.reload(now)
}

// campaign starts an election at once, on a node that cannot have a leader. Raft has no call for that, but a follower
// whose timeout is shortened checks it at once.
func (t *timing) campaign(r *raft.Raft) {
	t.mu.Lock()
	defer t.mu.Unlock()
	usual := r.ReloadableConfig()
	t.set(usual.HeartbeatTimeout+1, usual.ElectionTimeout, electionTimeout)
	// If this fails, the election is merely later.
	_ = r.ReloadConfig(usual)
	t.reload(time.Now())
}

func (t *timing) reload(now time.Time) {
	if t.settings != nil && !t.suspended {
		t.set(t.heartbeatGap.Get(now), t.timeout(now), t.timeout(now))
	}
}

func (t *timing) set(heartbeat, election, lease time.Duration) {
	conf := t.settings.Load().(raft.Config)
	if conf.HeartbeatTimeout != heartbeat || conf.ElectionTimeout != election || conf.LeaderLeaseTimeout != lease {
		conf.HeartbeatTimeout, conf.ElectionTimeout, conf.LeaderLeaseTimeout = heartbeat, election, lease
		t.settings.Store(conf)
	}
}
