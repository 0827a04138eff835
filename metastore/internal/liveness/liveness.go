// Package liveness is the leader's failure detector: it keeps the latest heartbeat of each node, and says which nodes
// are dead, stable or caught up. It does no I/O and reads no clock.
//
// Nothing here is durable, and a new leader starts every timer again. Nor is it grounds for safety: a node that is
// wrongly found dead costs a move, never data.
package liveness

import (
	"iter"
	"maps"
	"slices"
	"time"

	"github.com/quire-mq/quire/internal/backoff"
	"github.com/quire-mq/quire/internal/gen/metaapi"
)

const (
	// SilenceLimit is how long a node may go without a heartbeat before it is dead.
	SilenceLimit = 3 * time.Second
	// DisconnectLimit replaces SilenceLimit once the connection of the node's last heartbeat has closed.
	DisconnectLimit = 500 * time.Millisecond
	// PauseLimit between two ticks means that this process was not running, and may have heartbeats still to read.
	PauseLimit = 500 * time.Millisecond
	// LagLimit is for how many heartbeats in a row a metastore node that had caught up may be behind, and still count as
	// caught up.
	LagLimit = 5
	// StableTime is how long a node must send heartbeats, with no gap of lateTime, to be stable. Each death at its address
	// within deathMemory of the next doubles that, up to maxStableTime.
	StableTime    = 2 * time.Second
	lateTime      = SilenceLimit / 2
	maxStableTime = time.Minute
	deathMemory   = 10 * time.Minute
	// DrainPollTime is how long a drained node's record is kept for an operator who is polling for the drain's end.
	DrainPollTime = 10 * time.Second
)

// A Tracker is what one leader has heard from the nodes. It is not safe for concurrent use.
type Tracker struct {
	// Slack is added to the limits while the metastore is slow, since heartbeats are then slow too.
	Slack   time.Duration
	speedup backoff.Speedup

	// timersStart is the start of the term, or the end of this process's latest pause.
	termStart, timersStart, lastTick time.Time

	beats map[string]*Beat
	// deaths are counted by address, since a broker that is started again has another id.
	deaths map[string]deaths
	// drainPolls holds when an operator last asked about each drain that was not done.
	drainPolls map[string]time.Time
}

type deaths struct {
	count int
	last  time.Time
}

// A Beat is a node's latest heartbeat.
type Beat struct {
	metaapi.Heartbeat
	// At is when the heartbeat arrived.
	At time.Time
	// since is when the node began to send heartbeats without a gap.
	since time.Time
	// conn is closed when the heartbeat's connection is, and closedAt is when that was first seen.
	conn     <-chan struct{}
	closedAt time.Time
	// deathCounted is set once the node's death has been added to deaths.
	deathCounted bool
	// version was the leader's when the heartbeat arrived. lag counts the heartbeats in a row that fell short of the
	// leader's version at the one before.
	version int64
	lag     int
}

// New returns the tracker for a term that begins now.
func New(now time.Time, speedup backoff.Speedup) *Tracker {
	return &Tracker{
		speedup: speedup, termStart: now, timersStart: now, lastTick: now,
		beats: make(map[string]*Beat), deaths: make(map[string]deaths), drainPolls: make(map[string]time.Time),
	}
}

// Record notes a heartbeat that arrived when the leader was at the given version.
func (t *Tracker) Record(heartbeat *metaapi.Heartbeat, conn <-chan struct{}, version int64, now time.Time) {
	t.Tick(now)
	beat := &Beat{Heartbeat: *heartbeat, At: now, since: now, conn: conn, version: version, lag: LagLimit}
	expected := version
	if last := t.beats[beat.Node.ID]; last != nil && last.conn == conn {
		expected = last.version
		beat.lag = last.lag + 1
		if now.Sub(last.At) < t.limit(lateTime) {
			beat.since = last.since
		}
	}
	if beat.Applied >= expected {
		beat.lag = 0
	}
	t.beats[beat.Node.ID] = beat
}

// Superseded reports whether the process that sent a heartbeat has been heard to send a later one.
func (t *Tracker) Superseded(heartbeat *metaapi.Heartbeat) bool {
	last, count := t.beats[heartbeat.Node.ID], heartbeat.Count
	return last != nil && last.Count != nil && count != nil &&
		count.Process == last.Count.Process && count.Sent < last.Count.Sent
}

// Tick notes that this process is running, and starts the timers again if it has been paused. A heartbeat counts as a
// tick too, since the controller may be waiting on a slow round of Raft.
func (t *Tracker) Tick(now time.Time) {
	if now.Sub(t.lastTick) > PauseLimit+t.Slack {
		t.timersStart = now
	}
	t.lastTick = now
}

// FindDead is given every node's record, and returns those that are recorded as live but are dead.
func (t *Tracker) FindDead(nodes []*metaapi.Node, now time.Time) (dead []*metaapi.Node) {
	t.Tick(now)
	for id, b := range t.beats {
		if t.Disconnected(id) && (b.closedAt.IsZero() || b.closedAt.Before(t.timersStart)) {
			b.closedAt = now
		}
	}
	maps.DeleteFunc(t.beats, func(id string, b *Beat) bool {
		return now.Sub(b.At) > SilenceLimit && !slices.ContainsFunc(nodes, func(n *metaapi.Node) bool { return n.ID == id })
	})
	maps.DeleteFunc(t.drainPolls, func(id string, _ time.Time) bool { return !t.DrainPolled(id, now) })
	maps.DeleteFunc(t.deaths, func(_ string, d deaths) bool { return now.Sub(d.last) > deathMemory })

	for _, n := range nodes {
		b := t.beats[n.ID]
		closed := b != nil && !b.closedAt.IsZero() && now.Sub(b.closedAt) >= DisconnectLimit+t.Slack
		if n.Live && (closed || t.Silence(n.ID, now) >= t.limit(SilenceLimit) || t.Replaced(n)) {
			dead = append(dead, n)
			if b != nil && !b.deathCounted && !n.Leaving && !n.Draining {
				b.deathCounted = true
				t.deaths[n.Address] = deaths{t.deaths[n.Address].count + 1, now}
			}
		}
	}
	return dead
}

func (t *Tracker) limit(usual time.Duration) time.Duration {
	return t.speedup.ShortenInTests(usual) + t.Slack
}

// AllPunctual reports whether no node that is recorded as live is close to being found dead.
func (t *Tracker) AllPunctual(nodes []*metaapi.Node, now time.Time) bool {
	return !slices.ContainsFunc(nodes, func(n *metaapi.Node) bool {
		return n.Live && (!t.Connected(n.ID) || t.Silence(n.ID, now) >= t.speedup.ShortenInTests(lateTime))
	})
}

// Last returns a node's latest heartbeat, or nil.
func (t *Tracker) Last(id string) *Beat { return t.beats[id] }

// All yields each node's latest heartbeat, in no order.
func (t *Tracker) All() iter.Seq[*Beat] { return maps.Values(t.beats) }

// Connected reports whether a node has been heard from, over a connection that is still open.
func (t *Tracker) Connected(id string) bool { return t.beats[id] != nil && !t.Disconnected(id) }

// Disconnected reports whether the connection of a node's last heartbeat has closed. A node that has not been heard
// from is neither connected nor disconnected.
func (t *Tracker) Disconnected(id string) bool {
	if t.beats[id] == nil {
		return false
	}
	select {
	case <-t.beats[id].conn:
		return true
	default:
		return false
	}
}

// UsedConn reports whether a node's last heartbeat came over the given connection.
func (t *Tracker) UsedConn(id string, conn <-chan struct{}) bool {
	return t.beats[id] != nil && t.beats[id].conn == conn
}

// CaughtUp reports whether a metastore node is keeping up with the log.
func (t *Tracker) CaughtUp(id string) bool { return t.Connected(id) && t.beats[id].lag < LagLimit }

// Stable reports whether a node has been live for long enough to be given its share of the work.
func (t *Tracker) Stable(id string, now time.Time) bool {
	if !t.Connected(id) {
		return false
	}
	b := t.beats[id]
	needed := min(t.speedup.ShortenInTests(StableTime)<<min(t.deaths[b.Node.Address].count, 20), maxStableTime)
	return now.Sub(b.At) < t.limit(lateTime) && b.At.Sub(b.since) >= needed
}

// Replaced reports whether a node is not connected, and another of its role is connected from its address.
func (t *Tracker) Replaced(n *metaapi.Node) bool {
	if t.Connected(n.ID) {
		return false
	}
	for id, b := range t.beats {
		if b.Node.Role == n.Role && b.Node.Address == n.Address && t.Connected(id) {
			return true
		}
	}
	return false
}

// FreeBytes returns a bookie's free space, or 0 if it is not known.
func (t *Tracker) FreeBytes(id string) int64 {
	if b := t.beats[id]; b != nil {
		return b.FreeBytes
	}
	return 0
}

// Silence returns how long this leader has been running without a heartbeat from a node.
func (t *Tracker) Silence(id string, now time.Time) time.Duration {
	return min(t.Absence(id, now), now.Sub(t.timersStart))
}

// Absence is like Silence, but a pause of this process does not start it again. It is for a node that has already been
// found dead.
func (t *Tracker) Absence(id string, now time.Time) time.Duration {
	if b := t.beats[id]; b != nil {
		return now.Sub(b.At)
	}
	return now.Sub(t.termStart)
}

// TimedOut reports whether a node that has no record, and so is never found dead, has been silent for too long.
func (t *Tracker) TimedOut(id string, now time.Time) bool {
	return t.Silence(id, now) >= t.speedup.ShortenInTests(SilenceLimit)
}

// Recent reports whether a node has been heard from lately.
func (t *Tracker) Recent(id string, now time.Time) bool {
	return t.beats[id] != nil && t.Absence(id, now) < SilenceLimit+t.Slack
}

// NoteDrainPoll notes that an operator has asked about a node's drain.
func (t *Tracker) NoteDrainPoll(id string, now time.Time) { t.drainPolls[id] = now }

// EndDrainPoll notes that the operator has been told that a node's drain is done.
func (t *Tracker) EndDrainPoll(id string) { delete(t.drainPolls, id) }

// DrainPolled reports whether an operator is waiting for a node's drain, so that its record must stay.
func (t *Tracker) DrainPolled(id string, now time.Time) bool {
	return now.Sub(t.drainPolls[id]) < DrainPollTime
}
