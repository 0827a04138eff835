package rpc

import (
	"context"
	"sync"
	"sync/atomic"
	"time"
)

const (
	// DefaultConnections is how many connections a server keeps, unless it is told.
	DefaultConnections = 4096
	// newTime is how long a stranger is given the benefit of the doubt.
	newTime = time.Second
)

// A guest is a connection, from when it is accepted.
type guest struct {
	Caller
	came time.Time
	// dismiss ends the connection, for a reason.
	dismiss context.CancelCauseFunc
	// peer marks a node's connection. Without TLS, its word is taken for that.
	peer atomic.Bool
	// held is the size and overhead of its calls in progress.
	held atomic.Int64
	// active is how long after it came its last call ended.
	active atomic.Int64
}

func (g *guest) stranger() bool { return !g.admitted.Load() }

// claim ranks a guest against others: the earlier, the sooner it must make way.
func (g *guest) claim(now time.Time) (since time.Time, dismissible bool) {
	switch {
	case !g.stranger():
		return g.came.Add(time.Duration(g.active.Load())), !g.peer.Load() && g.held.Load() == 0
	case now.Sub(g.came) < newTime:
		return g.came, true
	}
	return g.came.Add(-2 * idleTime), true
}

// guests bounds a server's connections. To turn the newest away would let idle ones
// shut everyone out, so they make way.
type guests struct {
	most int

	mu  sync.Mutex
	all map[*guest]struct{}
}

// enter reports false if the server is full, and every guest is busy.
func (gs *guests) enter(g *guest) bool {
	gs.mu.Lock()
	defer gs.mu.Unlock()
	if len(gs.all) >= gs.most {
		var idlest *guest
		var earliest time.Time
		for other := range gs.all {
			if since, ok := other.claim(g.came); ok && (idlest == nil || since.Before(earliest)) {
				idlest, earliest = other, since
			}
		}
		if idlest == nil {
			return false
		}
		delete(gs.all, idlest)
		idlest.dismiss(crowded)
	}
	gs.all[g] = struct{}{}
	return true
}

func (gs *guests) leave(g *guest) {
	gs.mu.Lock()
	defer gs.mu.Unlock()
	delete(gs.all, g)
}

func (gs *guests) count() int {
	gs.mu.Lock()
	defer gs.mu.Unlock()
	return len(gs.all)
}
