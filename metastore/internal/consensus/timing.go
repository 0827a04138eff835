package consensus

import (
	"reflect"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/raft"

	"github.com/quire-mq/quire/internal/backoff"
)

// timing fits Raft's timeouts to how slow the network, the disks and the processors
// have lately been. In a healthy cluster they all stay at electionTimeout.
type timing struct {
	// silence follows the gaps between a leader's heartbeats. It is how long a follower waits for the next.
	silence backoff.Timeout
	// answer follows how long peers, the disk and the processor take to answer.
	answer backoff.Timeout

	mu sync.Mutex
	// settings holds the raft.Config that Raft is running with. It is nil until the node has started.
	settings *atomic.Value
	// held is set while the node must not stand.
	held bool
	// heardAt is when the last heartbeat came, and heardTerm is its term.
	heardAt   time.Time
	heardTerm uint64
}

func newTiming() *timing {
	return &timing{
		silence: backoff.Timeout{Min: electionTimeout, Max: patience},
		answer:  backoff.Timeout{Min: electionTimeout, Max: patience},
	}
}

// start takes hold of Raft's settings. ReloadConfig can change every timeout but the leader's
// lease, and under a fixed lease a leader that is slow, or has slow followers, steps down every time.
// Raft reads the lease from this private field at each check, and never relies on it for safety.
func (t *timing) start(r *raft.Raft) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.settings = (*atomic.Value)(reflect.ValueOf(r).Elem().FieldByName("conf").Addr().UnsafePointer())
}

// hold keeps a node that starts with the given settings from standing until release. The only voter
// of a group asks nobody for a vote, so the guard has no request to hold back.
func (t *timing) hold(conf *raft.Config) {
	const never = 100 * 365 * 24 * time.Hour
	t.mu.Lock()
	defer t.mu.Unlock()
	t.held, conf.HeartbeatTimeout, conf.ElectionTimeout = true, never, never
}

// release ends any hold. The node stands at once, unless it has a leader.
func (t *timing) release(r *raft.Raft) {
	t.mu.Lock()
	held := t.held
	t.held = false
	t.reload(time.Now())
	t.mu.Unlock()
	if held {
		t.campaign(r)
	}
}

// timeout returns how long a candidate waits for votes, and a leader for its quorum.
func (t *timing) timeout(now time.Time) time.Duration {
	return max(t.silence.Get(now), t.answer.Get(now))
}

// answered notes that a call, a write or a wait for the processor that began at the given time has just ended well.
func (t *timing) answered(began time.Time) {
	t.mu.Lock()
	defer t.mu.Unlock()
	now := time.Now()
	t.answer.Observe(began, now)
	t.reload(now)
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
	t.reload(now)
}

// campaign saves a node that cannot have a leader the wait for one. Raft has no
// call for that, but a follower whose timeout is shortened checks it at once.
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
	if t.settings != nil && !t.held {
		t.set(t.silence.Get(now), t.timeout(now), t.timeout(now))
	}
}

func (t *timing) set(heartbeat, election, lease time.Duration) {
	conf := t.settings.Load().(raft.Config)
	if conf.HeartbeatTimeout != heartbeat || conf.ElectionTimeout != election || conf.LeaderLeaseTimeout != lease {
		conf.HeartbeatTimeout, conf.ElectionTimeout, conf.LeaderLeaseTimeout = heartbeat, election, lease
		t.settings.Store(conf)
	}
}
