package rpc

import (
	"context"
	"io"
	"sync"
	"sync/atomic"
	"time"

	"github.com/quire-mq/quire/internal/limits"
)

const (
	// DefaultConnections is how many connections a server serves, unless it is told.
	DefaultConnections = 4096
	// SpareConnections is how many more it keeps open that have yet to make a call. Thus a full server can still
	// take in a node, and tell a client why it is refused.
	SpareConnections = 64
	// newTime is how long a connection is given to make its first call, before any other may take its place.
	newTime = time.Second
	// unusedTime is how long a served connection must have been without a call, before another may take its place.
	unusedTime = 10 * time.Second

	// tooManyConnections is the type of the exception that answers the calls of a connection that has no place.
	// Thrift's own types are below 100.
	tooManyConnections = 100
)

// A guest is a connection, from when it is accepted.
type guest struct {
	Caller
	came time.Time
	// raw is the connection beneath any TLS.
	raw io.Closer
	// dismiss ends the connection, for a reason.
	dismiss context.CancelCauseFunc
	// peer marks a node's connection. Without TLS, its word is taken for that.
	peer atomic.Bool
	// held is the size and overhead of its calls in progress.
	held atomic.Int64
	// active is how long after it came its last call ended.
	active atomic.Int64
	// served is set once it has a place, and refused once it has been denied one. Both are for good.
	served, refused atomic.Bool
	// client is who it has said that it belongs to. It is set before served, and never after.
	client introduction
}

func (g *guest) stranger() bool { return !g.admitted.Load() }

// drop dismisses the connection and frees its descriptor at once. If that were left to the connection's goroutine,
// a flood could be accepted faster than it is closed.
func (g *guest) drop(reason error) {
	g.dismiss(reason)
	_ = g.raw.Close()
}

// unusedSince returns when the connection last did something, and whether another may take its place. A connection
// that has introduced itself keeps its place, since a client needs all of its connections and uses some seldom.
func (g *guest) unusedSince(now time.Time) (since time.Time, dismissible bool) {
	switch {
	case g.peer.Load():
		return since, false
	case g.served.Load():
		since = g.came.Add(time.Duration(g.active.Load()))
		return since, g.client.id == 0 && g.held.Load() == 0 && now.Sub(since) >= unusedTime
	case now.Sub(g.came) < newTime && !g.refused.Load():
		return g.came, true
	}
	return g.came.Add(-2 * idleTime), true
}

// A share counts the served connections of one client that has introduced itself.
type share struct{ control, data int }

// places is what the client takes of the limit. It has room for one connection of each kind from the start, or else
// a server could be filled with clients that each have half of what they need.
func (s share) places() int {
	if s == (share{}) {
		return 0
	}
	return max(s.control, 1) + max(s.data, 1)
}

// guests bounds a server's connections. One gets a place at its first call, and keeps it for as long as it is used.
type guests struct {
	// most is the configured number of places.
	most int

	mu  sync.Mutex
	all map[*guest]struct{}
	// taken counts the places that are given out or reserved.
	taken  int
	shares map[int64]share
}

// limits returns how many places there are, and how many connections may be open. They get half of the
// process's descriptors at most, which leaves the rest for its files and its own calls.
func (gs *guests) limits() (places, open int) {
	open = min(gs.most+SpareConnections, limits.Descriptors()/2)
	return max(share{data: 1}.places(), min(gs.most, open-min(SpareConnections, open/4))), open
}

// enter reports false if too many connections are open, and none may be closed.
func (gs *guests) enter(g *guest) bool {
	_, open := gs.limits()
	gs.mu.Lock()
	defer gs.mu.Unlock()
	if len(gs.all) >= open && !gs.evict(func(*guest) bool { return true }) {
		return false
	}
	gs.all[g] = struct{}{}
	return true
}

// serve gives a connection a place, and reports whether it has one. A node's always gets one.
func (gs *guests) serve(g *guest) bool {
	if g.served.Load() || g.refused.Load() {
		return g.served.Load()
	}
	places, _ := gs.limits()
	gs.mu.Lock()
	defer gs.mu.Unlock()
	_, fits := gs.all[g]
	_, cost := gs.shareWith(g, 1)
	for fits && cost > 0 && gs.taken+cost > places && !g.peer.Load() {
		fits = gs.evict(func(other *guest) bool { return other.served.Load() })
	}
	if fits {
		gs.account(g, 1)
	}
	g.served.Store(fits)
	g.refused.Store(!fits)
	return fits
}

// admitNode marks a connection as a node's.
func (gs *guests) admitNode(g *guest) {
	g.peer.Store(true)
	gs.serve(g)
}

// shareWith returns what the share of a connection's client would be with so many more like it, and the change in
// the places that are taken.
func (gs *guests) shareWith(g *guest, more int) (s share, cost int) {
	if g.client.id == 0 {
		return s, more
	}
	s = gs.shares[g.client.id]
	before := s.places()
	if g.client.control {
		s.control += more
	} else {
		s.data += more
	}
	return s, s.places() - before
}

func (gs *guests) account(g *guest, more int) {
	s, cost := gs.shareWith(g, more)
	gs.taken += cost
	if s.places() == 0 {
		delete(gs.shares, g.client.id)
	} else {
		gs.shares[g.client.id] = s
	}
}

// evict closes whichever of some connections has been unused for longest, and reports whether one could be closed.
func (gs *guests) evict(among func(*guest) bool) bool {
	var idlest *guest
	var earliest time.Time
	now := time.Now()
	for g := range gs.all {
		since, dismissible := g.unusedSince(now)
		if dismissible && among(g) && (idlest == nil || since.Before(earliest)) {
			idlest, earliest = g, since
		}
	}
	if idlest == nil {
		return false
	}
	gs.remove(idlest)
	idlest.drop(crowded)
	return true
}

func (gs *guests) remove(g *guest) {
	if _, ok := gs.all[g]; ok && g.served.Load() {
		gs.account(g, -1)
	}
	delete(gs.all, g)
}

func (gs *guests) leave(g *guest) {
	gs.mu.Lock()
	defer gs.mu.Unlock()
	gs.remove(g)
}

func (gs *guests) count() int {
	gs.mu.Lock()
	defer gs.mu.Unlock()
	return len(gs.all)
}
