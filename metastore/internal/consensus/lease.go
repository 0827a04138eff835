package consensus

import (
	"sync"
	"time"

	"github.com/hashicorp/raft"
)

// A lease lets a leader wait longer for its followers than Raft would. Raft steps down
// when a quorum has not answered within electionTimeout, and cannot change that while it runs.
// So while a slow follower's answer is awaited, the lease tells Raft that it has answered.
//
// That decides only when a leader gives up. Nothing is committed or read on the strength of a heartbeat.
type lease struct {
	timing *timing

	mu        sync.Mutex
	followers map[raft.ServerID]*contact
	term      uint64
}

// A contact is one follower's heartbeats in one term. Raft sends them from one goroutine.
type contact struct {
	// answeredAt is when the follower last answered, or else when the term began.
	answeredAt time.Time
	// pending yields the outcome of the heartbeat that is under way, if one is.
	pending chan error
}

func (l *lease) contact(id raft.ServerID, term uint64) *contact {
	l.mu.Lock()
	defer l.mu.Unlock()
	fresh := &contact{answeredAt: time.Now()}
	switch {
	case term < l.term:
		return fresh
	case term > l.term:
		l.term, l.followers = term, make(map[raft.ServerID]*contact)
	}
	if l.followers[id] == nil {
		l.followers[id] = fresh
	}
	return l.followers[id]
}

// heartbeat calls send, unless an earlier call is still under way. It returns nil if the
// follower answers, or has answered lately enough.
func (l *lease) heartbeat(id raft.ServerID, term uint64, send func() error) error {
	c := l.contact(id, term)
	if c.pending == nil {
		pending := make(chan error, 1)
		c.pending = pending
		go func() { pending <- send() }()
	}
	ticker := time.NewTicker(electionTimeout / 5)
	defer ticker.Stop()
	for {
		select {
		case err := <-c.pending:
			c.pending = nil
			if err == nil {
				c.answeredAt = time.Now()
			}
			return err
		case now := <-ticker.C:
			// Raft adds electionTimeout of its own.
			if now.Sub(c.answeredAt) < l.timing.timeout(now)-electionTimeout {
				return nil
			}
		}
	}
}
