package control

import (
	"maps"
	"math"
	"slices"
	"time"

	"github.com/quire-mq/quire/internal/backoff"
	"github.com/quire-mq/quire/internal/gen/metaapi"
)

const (
	// A node is dead after silenceLimit without a heartbeat, or after hangUpLimit
	// if the connection of its last one has closed.
	silenceLimit = 3 * time.Second
	hangUpLimit  = 500 * time.Millisecond
	// pauseLimit between two looks at the timers means that this process was
	// not running, and may have heartbeats waiting to be read.
	pauseLimit = 500 * time.Millisecond
	// lagLimit is for how many heartbeats in a row a metastore node that had
	// caught up may be behind, and still count as caught up.
	lagLimit = 5
	// A node is steady once it has heartbeaten for steadyTime with no gap of
	// stumbleTime. Each death at its address within deathMemory of the next
	// doubles that, up to longestProbation.
	steadyTime       = 2 * time.Second
	stumbleTime      = silenceLimit / 2
	longestProbation = time.Minute
	deathMemory      = 10 * time.Minute
	// watchTime is how long a drained node's record waits for an operator who
	// has asked after it to learn that the drain is done.
	watchTime = 10 * time.Second
)

// liveness is what one leader has heard of the nodes.
type liveness struct {
	// began is when the tenure did, start is when the timers last started, and
	// looked is when they were last read.
	began, start, looked time.Time
	// slack is added to the limits while the metastore is slow, since heartbeats then are too.
	slack   time.Duration
	speedup backoff.Speedup
	pulses  map[string]*pulse
	// deaths are by address, since a broker that is started again has another id.
	deaths map[string]deaths
	// asked holds when an operator last asked after a drain that was not done.
	asked map[string]time.Time
	// exchanges are by bookie.
	exchanges map[string]exchange
	// regrouped is a version that came after the last change to the Raft group;
	// regrouping, until there is one.
	regrouped int64
	jumps     jumpTimer
}

const regrouping = math.MaxInt64

type deaths struct {
	count int
	last  time.Time
}

// A pulse is a node's latest heartbeat.
type pulse struct {
	node      *metaapi.Node
	freeBytes int64
	era       int64
	damaged   []int64
	stalls    []*metaapi.Stall
	clock     *metaapi.ClockReading
	// since is when the unbroken series began that this one ends.
	at, since time.Time
	link      <-chan struct{}
	// mourned is set once the node's death has been counted.
	mourned bool
	// hungUp is when the link was first seen closed.
	hungUp time.Time
	// version was the leader's when the heartbeat came, and lag counts the
	// heartbeats in a row that have fallen short of the version at the one before.
	version int64
	lag     int
	applied int64
}

func newLiveness(now time.Time) *liveness {
	return &liveness{
		began: now, start: now, looked: now,
		pulses: make(map[string]*pulse), deaths: make(map[string]deaths), asked: make(map[string]time.Time),
		exchanges: make(map[string]exchange),
	}
}

func closed(link <-chan struct{}) bool {
	select {
	case <-link:
		return true
	default:
		return false
	}
}

// hear notes a heartbeat, which came when the leader was at the given version.
func (l *liveness) hear(beat *metaapi.Heartbeat, link <-chan struct{}, version int64, now time.Time) {
	l.look(now)
	owed, lag, since := version, lagLimit, now
	if last := l.pulses[beat.Node.ID]; last != nil && last.link == link {
		owed, lag = last.version, last.lag+1
		if now.Sub(last.at) < l.speedup.Shorten(stumbleTime)+l.slack {
			since = last.since
		}
	}
	if beat.Applied >= owed {
		lag = 0
	}
	l.pulses[beat.Node.ID] = &pulse{
		node: beat.Node, freeBytes: beat.FreeBytes, damaged: beat.Damaged, at: now, since: since, link: link,
		version: version, lag: lag, applied: beat.Applied, era: beat.Era, stalls: beat.Stalls, clock: beat.Clock,
	}
}

// present reports whether a node has been heard from, and is still connected.
func (l *liveness) present(id string) bool { return l.pulses[id] != nil && !l.hungUp(id) }

// hungUp reports whether the connection of a node's last heartbeat has closed.
func (l *liveness) hungUp(id string) bool { return l.pulses[id] != nil && closed(l.pulses[id].link) }

// caughtUp reports whether a metastore node is keeping up with the log.
func (l *liveness) caughtUp(id string) bool { return l.present(id) && l.pulses[id].lag < lagLimit }

// knowsGroup reports whether a metastore node has the last change to the Raft
// group. One without it would refuse its vote to a new voter.
func (l *liveness) knowsGroup(id string) bool {
	return l.present(id) && l.pulses[id].applied >= l.regrouped
}

// steady reports whether a node has been live for long enough to be given a share.
func (l *liveness) steady(id string, now time.Time) bool {
	p := l.pulses[id]
	return l.present(id) && now.Sub(p.at) < l.speedup.Shorten(stumbleTime)+l.slack &&
		p.at.Sub(p.since) >= doubling(l.speedup.Shorten(steadyTime), longestProbation, l.deaths[p.node.Address].count)
}

// freeBytes returns a bookie's free space, or 0 if it is not known.
func (l *liveness) freeBytes(id string) int64 {
	if p := l.pulses[id]; p != nil {
		return p.freeBytes
	}
	return 0
}

// silence returns how long this leader has listened for a node in vain.
func (l *liveness) silence(id string, now time.Time) time.Duration {
	if p := l.pulses[id]; p != nil && p.at.After(l.start) {
		return now.Sub(p.at)
	}
	return now.Sub(l.start)
}

// absence is like silence, but this process's pauses do not start it again. It
// is for a node that has already been judged dead.
func (l *liveness) absence(id string, now time.Time) time.Duration {
	if p := l.pulses[id]; p != nil {
		return now.Sub(p.at)
	}
	return now.Sub(l.began)
}

func (l *liveness) watch(id string, now time.Time) { l.asked[id] = now }

func (l *liveness) unwatch(id string) { delete(l.asked, id) }

func (l *liveness) watched(id string, now time.Time) bool { return now.Sub(l.asked[id]) < watchTime }

// succeeded reports whether a node is absent and another of its role is
// heartbeating from its address.
func (l *liveness) succeeded(n *metaapi.Node) bool {
	if l.present(n.ID) {
		return false
	}
	for id, p := range l.pulses {
		if p.node.Role == n.Role && p.node.Address == n.Address && l.present(id) {
			return true
		}
	}
	return false
}

// calm reports whether no node that is recorded as live is near a verdict.
func (l *liveness) calm(nodes []*metaapi.Node, now time.Time) bool {
	return !slices.ContainsFunc(nodes, func(n *metaapi.Node) bool {
		return n.Live && (!l.present(n.ID) || l.silence(n.ID, now) >= l.speedup.Shorten(stumbleTime))
	})
}

// linked reports whether a node's last heartbeat came over a connection.
func (l *liveness) linked(id string, link <-chan struct{}) bool {
	return l.pulses[id] != nil && l.pulses[id].link == link
}

// look notes that this process is running, and starts the timers again if it has not been.
// A heartbeat shows that too, while the controller waits on a slow round of Raft.
func (l *liveness) look(now time.Time) {
	if now.Sub(l.looked) > pauseLimit+l.slack {
		l.start = now
	}
	l.looked = now
}

// judge is given every node's record, and returns those that are recorded as
// live but are dead.
func (l *liveness) judge(nodes []*metaapi.Node, now time.Time) []*metaapi.Node {
	l.look(now)
	for _, p := range l.pulses {
		if closed(p.link) && (p.hungUp.IsZero() || p.hungUp.Before(l.start)) {
			p.hungUp = now
		}
	}
	maps.DeleteFunc(l.pulses, func(id string, p *pulse) bool {
		return now.Sub(p.at) > silenceLimit && !slices.ContainsFunc(nodes, func(n *metaapi.Node) bool { return n.ID == id })
	})
	maps.DeleteFunc(l.exchanges, func(id string, _ exchange) bool { return l.pulses[id] == nil })
	maps.DeleteFunc(l.asked, func(id string, _ time.Time) bool { return !l.watched(id, now) })
	maps.DeleteFunc(l.deaths, func(_ string, d deaths) bool { return now.Sub(d.last) > deathMemory })

	var dead []*metaapi.Node
	for _, n := range nodes {
		p := l.pulses[n.ID]
		gone := p != nil && !p.hungUp.IsZero() && now.Sub(p.hungUp) >= hangUpLimit+l.slack
		if n.Live && (gone || l.silence(n.ID, now) >= l.speedup.Shorten(silenceLimit)+l.slack || l.succeeded(n)) {
			dead = append(dead, n)
			if p != nil && !p.mourned && !n.Leaving && !n.Draining {
				p.mourned, l.deaths[n.Address] = true, deaths{l.deaths[n.Address].count + 1, now}
			}
		}
	}
	return dead
}
