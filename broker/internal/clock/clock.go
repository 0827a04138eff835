// Package clock keeps a broker's copy of the cluster time, which is the source of every time that the broker stores
// or compares with a stored one.
//
// The cluster time is the median of the machines' wall clocks, and comes with the answer to each heartbeat. Between
// answers, and while the metastore is away, the monotonic clock advances it. A jump is followed only once it has
// lasted, and retention does not count it in any message's age. That protects a cluster on one machine, where no other
// clock can outvote a wrong one.
package clock

import (
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/quire-mq/quire/internal/gen/metaapi"
)

const (
	// Two times that are within tolerance of each other are treated as equal, since heartbeats are no more exact.
	tolerance = time.Second
	// A jump is followed once it has lasted for its size divided by holdDivisor, and for at least minHold. So a machine
	// that has slept for 8 hours catches up in 29 s, and a clock must stay a year ahead for 9 hours to be followed.
	holdDivisor = 1000
	minHold     = 3 * time.Second
	// maxSteps bounds the forward steps that are remembered separately. Older ones are merged.
	maxSteps = 64
)

// A Clock is safe for concurrent use.
type Clock struct {
	wall func() time.Time
	// uptime reads the monotonic clock, as the time since began.
	began  time.Time
	uptime func() time.Duration
	logger *slog.Logger
	// origin is the cluster time at an uptime of zero, in Unix milliseconds.
	origin atomic.Int64
	ready  chan struct{}

	mu sync.Mutex
	// agreed is true once the time has come from machines whose clocks agree.
	agreed bool
	// pendingJump is a jump that has been reported and has yet to be followed, or nil.
	pendingJump *step
	// steps holds the forward jumps that have been followed, oldest first.
	steps []step
	// recorded holds the jumps of a lone machine's clock, which may be from before this process began.
	recorded []*metaapi.ClockJump
}

// A step is a change of the cluster time, and the uptime at which it was seen.
type step struct{ size, at time.Duration }

// New returns a clock that runs on from the wall clock's present reading until it is given the cluster time.
func New(wall func() time.Time, logger *slog.Logger) *Clock {
	began := time.Now()
	return newClock(wall, began, func() time.Duration { return time.Since(began) }, logger)
}

func newClock(wall func() time.Time, began time.Time, uptime func() time.Duration, logger *slog.Logger) *Clock {
	c := &Clock{wall: wall, began: began, uptime: uptime, logger: logger, ready: make(chan struct{})}
	c.origin.Store(wall().Add(-uptime()).UnixMilli())
	return c
}

func (c *Clock) at(uptime time.Duration) time.Time {
	return time.UnixMilli(c.origin.Load()).Add(uptime)
}

// At returns the cluster time at an instant that has a monotonic reading.
func (c *Clock) At(instant time.Time) time.Time { return c.at(instant.Sub(c.began)) }

// Now returns the cluster time. The result has no monotonic reading, so it is not for measuring durations.
func (c *Clock) Now() time.Time {
	cluster, wall := c.at(c.uptime()), c.wall().Round(0)
	// A wall clock that is right is more exact than a time that has crossed the network twice.
	if wall.Sub(cluster).Abs() <= tolerance {
		return wall
	}
	return cluster
}

// Ready returns a channel that is closed once Now is fit to be stored.
func (c *Clock) Ready() <-chan struct{} { return c.ready }

// IsReady reports whether Now is fit to be stored.
func (c *Clock) IsReady() bool {
	select {
	case <-c.ready:
		return true
	default:
		return false
	}
}

// Cutoff returns a time such that whatever was stamped before it is certainly older than age. It discounts forward
// jumps both by this broker's steps and by the metastore's record, and takes the earlier result. It reports false until
// the machines' clocks have been seen to agree.
func (c *Clock) Cutoff(age time.Duration) (_ time.Time, ok bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	now := c.uptime()
	bySteps := c.at(now).Add(-age) //mutant:cluster-time
	byRecord := bySteps
	for _, s := range c.steps {
		if now-s.at < age {
			bySteps = bySteps.Add(-s.size)
		}
	}
	for _, jump := range slices.Backward(c.recorded) {
		if jump.ToMillis > byRecord.UnixMilli() {
			byRecord = time.UnixMilli(byRecord.UnixMilli() - jump.SizeMillis)
		}
	}
	if byRecord.Before(bySteps) {
		return byRecord, c.agreed
	}
	return bySteps, c.agreed
}

// Observe takes in the time from a heartbeat's answer, which arrived roundTrip after the heartbeat was sent. A
// metastore of format 1 reports none. Entries are then stamped by the broker's own clock, and Cutoff gives no time.
func (c *Clock) Observe(reported *metaapi.ClusterTime, roundTrip time.Duration) {
	if reported != nil && reported.Agreement == metaapi.Agreement_PENDING {
		return
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if reported != nil {
		c.adjust(reported, roundTrip)
		if reported.Agreement == metaapi.Agreement_AGREED {
			c.recorded = reported.Jumps
		}
	}
	if !c.IsReady() {
		close(c.ready)
	}
}

func (c *Clock) adjust(reported *metaapi.ClusterTime, roundTrip time.Duration) {
	agreed := reported.Agreement == metaapi.Agreement_AGREED
	if c.agreed && !agreed {
		c.pendingJump = nil
		return
	}
	// The leader read the time at some moment of the round trip, so the clock is wrong only if it lies outside that.
	now := c.uptime()
	behind := time.UnixMilli(reported.Millis).Sub(c.at(now))
	change := step{size: max(behind, min(0, behind+roundTrip)), at: now}
	switch {
	case !c.IsReady() || change.size.Abs() <= tolerance:
	case agreed && !c.agreed || c.hasLasted(change, time.Duration(reported.SteadyMillis)*time.Millisecond):
		c.logger.Warn("the cluster time has been stepped", "by", change.size.Round(time.Second))
		c.addStep(change)
	default:
		return
	}
	c.origin.Add(change.size.Milliseconds())
	c.agreed = agreed
	c.pendingJump = nil
}

// hasLasted records a jump, and reports whether it is time to follow it. The leader may have seen the new time hold
// steady for longer than this broker has, as when the broker's machine was suspended and its monotonic clock stopped.
func (c *Clock) hasLasted(jump step, steady time.Duration) bool {
	if c.pendingJump == nil || (jump.size-c.pendingJump.size).Abs() > tolerance {
		c.pendingJump = &jump
	}
	return max(jump.at-c.pendingJump.at, steady) >= max(minHold, jump.size.Abs()/holdDivisor)
}

func (c *Clock) addStep(s step) {
	if s.size < 0 {
		return
	}
	c.steps = append(c.steps, s)
	if len(c.steps) > maxSteps {
		// To count a step as later than it was can only keep messages longer.
		c.steps[1].size += c.steps[0].size
		c.steps = c.steps[1:]
	}
}
