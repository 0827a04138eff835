package netserve

import (
	"sync"
	"time"
)

const (
	// DefaultConnections is how many connections a server serves, unless it is configured otherwise.
	DefaultConnections = 4096
	// SpareConnections is how many more it keeps open that have yet to make a request. With them a full server can
	// still take in a node, and tell a client why it is refused.
	SpareConnections = 64
	// EvictableAfter is how long a connection with a slot must have gone without a request before another may take it.
	EvictableAfter = 10 * time.Second
	// firstRequestGrace is how long a new connection is evicted only after those that are unused.
	firstRequestGrace = time.Second
	// reservedDescriptors is how many descriptors are left for the process's files and its own calls.
	reservedDescriptors = 4096
	// evictionSample is how many connections are compared to choose one to evict, if that finds one that is unused.
	evictionSample = 1024
)

// A capacity is how many connections may be open, and how many of those may have a slot and so make requests.
type capacity struct{ open, slots int }

// capacityFor leaves the process reservedDescriptors, or half of its descriptors if that is fewer. There are always
// enough slots for one client.
func capacityFor(maxConnections, descriptors int) capacity {
	open := min(maxConnections+SpareConnections, max(descriptors-reservedDescriptors, descriptors/2))
	slots := min(maxConnections, open-min(SpareConnections, open/4))
	return capacity{open: open, slots: max(slots, clientConns{data: 1}.slots())}
}

// A limiter keeps a server's connections within its capacity, by evicting those that are not in use.
type limiter struct {
	// capacity is asked each time, since an operator can change the limit on descriptors of a running process.
	capacity func() capacity

	mu    sync.Mutex
	conns map[*Conn]struct{}
	// evictable leaves out the connections that keep their slots for good, so that a search need not pass over them.
	evictable map[*Conn]struct{}
	// usedSlots counts the slots that are given out or reserved.
	usedSlots int
	clients   map[int64]clientConns
}

// clientConns counts the connections with slots of one client that has given its id.
type clientConns struct{ control, data int }

// slots returns how many slots the client takes. One of each kind is reserved from the start, or else a server could
// fill up with clients that each have half of what they need.
func (c clientConns) slots() int {
	if c == (clientConns{}) {
		return 0
	}
	return max(c.control, 1) + max(c.data, 1)
}

func newLimiter(capacity func() capacity) *limiter {
	return &limiter{
		capacity: capacity, conns: make(map[*Conn]struct{}), evictable: make(map[*Conn]struct{}),
		clients: make(map[int64]clientConns),
	}
}

// add counts a connection as open. It reports false if too many are, and none can be evicted.
func (l *limiter) add(c *Conn) bool {
	open := l.capacity().open
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.conns) >= open && !l.evict(func(*Conn) bool { return true }) {
		return false
	}
	l.conns[c], l.evictable[c] = struct{}{}, struct{}{}
	return true
}

// acquireSlot tries once to give a connection a slot, and reports whether it has one.
func (l *limiter) acquireSlot(c *Conn) bool {
	if c.hasSlot.Load() || c.refused.Load() {
		return c.hasSlot.Load()
	}
	slots := l.capacity().slots
	l.mu.Lock()
	defer l.mu.Unlock()
	_, fits := l.conns[c] // It may have been evicted already.
	_, needed := l.slotChange(c, 1)
	for fits && needed > 0 && l.usedSlots+needed > slots && !c.IsPeer() {
		fits = l.evict(func(other *Conn) bool { return other.hasSlot.Load() })
	}
	if fits {
		l.account(c, 1)
	}
	// A client that has given its id keeps its slots, since it needs all of its connections and uses some seldom.
	if fits && c.clientID != 0 {
		delete(l.evictable, c)
	}
	c.hasSlot.Store(fits)
	c.refused.Store(!fits)
	return fits
}

func (l *limiter) remove(c *Conn) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.removeLocked(c)
}

func (l *limiter) removeLocked(c *Conn) {
	if _, ok := l.conns[c]; ok && c.hasSlot.Load() {
		l.account(c, -1)
	}
	delete(l.conns, c)
	delete(l.evictable, c)
}

func (l *limiter) count() int {
	l.mu.Lock()
	defer l.mu.Unlock()
	return len(l.conns)
}

// account records that a connection has gained its slot, if delta is 1, or lost it, if delta is -1.
func (l *limiter) account(c *Conn, delta int) {
	client, slots := l.slotChange(c, delta)
	l.usedSlots += slots
	if client.slots() == 0 {
		delete(l.clients, c.clientID)
	} else {
		l.clients[c.clientID] = client
	}
}

// slotChange returns what account would make of the connection's client, and how many slots it would add.
func (l *limiter) slotChange(c *Conn, delta int) (after clientConns, slots int) {
	if c.clientID == 0 {
		return clientConns{}, delta
	}
	before := l.clients[c.clientID]
	after = before
	if c.control {
		after.control += delta
	} else {
		after.data += delta
	}
	return after, after.slots() - before.slots()
}

// evict closes whichever candidate has been unused for longest, of a random sample if there are many. It reports
// whether any could be closed.
func (l *limiter) evict(isCandidate func(*Conn) bool) bool {
	var victim *Conn
	var earliest time.Time
	now, seen := time.Now(), 0
	for c := range l.evictable {
		since, evictable := c.unusedSince(now)
		if evictable && isCandidate(c) && (victim == nil || since.Before(earliest)) {
			victim, earliest = c, since
		}
		seen++
		if seen >= evictionSample && victim != nil && now.Sub(earliest) >= firstRequestGrace {
			break
		}
	}
	if victim == nil {
		return false
	}
	l.removeLocked(victim)
	victim.closeNow(Evicted)
	return true
}

// unusedSince returns the time by which connections are ordered for eviction, and whether this one may be evicted.
func (c *Conn) unusedSince(now time.Time) (since time.Time, evictable bool) {
	switch {
	case c.IsPeer():
		return time.Time{}, false
	case c.hasSlot.Load():
		since = c.LastActive()
		return since, c.InProgress() == 0 && now.Sub(since) >= EvictableAfter
	case now.Sub(c.acceptedAt) < firstRequestGrace && !c.Refused():
		return c.acceptedAt, true
	}
	// A connection that was refused, or has not asked for a slot in time, goes before any that has one.
	return c.acceptedAt.Add(-2 * IdleTimeout), true
}
