// Package clock keeps a broker's copy of the cluster time, which is the source of every time that the broker stores
// or compares with a stored one.
//
// The cluster time is the median of the machines' wall clocks, and comes with the answer to each heartbeat. Between
// answers, and while the metastore is away, the monotonic clock advances it. A jump is followed only once it has
// lasted, and makes no message older. That guards a cluster on one machine, whose clock nothing can outvote.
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
	// Two times that are within slack of each other are the same, as far as heartbeats can tell.
	slack = time.Second
	// A jump is followed once it has lasted for its size over holdDivisor, and for shortestHold at least. So a machine
	// that has slept for 8 hours catches up in 29 s, and a clock must stay a year ahead for 9 hours to be believed.
	holdDivisor  = 1000
	shortestHold = 3 * time.Second
	// maxSteps bounds the forward steps that are remembered apart.
	maxSteps = 64
)

// A Clock is safe for concurrent use.
type Clock struct {
	wall func() time.Time
	// uptime reads the monotonic clock, which was at zero at began.
	began  time.Time
	uptime func() time.Duration
	logger *slog.Logger
	// origin is the cluster time at an uptime of zero, in Unix milliseconds.
	origin atomic.Int64
	set    chan struct{}

	mu     sync.Mutex
	agreed bool
	// jump is the one that has yet to be followed, if there is one.
	jump *step
	// steps holds the forward jumps that have been followed, oldest first.
	steps []step
	// recorded holds the jumps of a lone machine's clock, which may be from before this process began.
	recorded []*metaapi.ClockJump
}

// A step is a change of the cluster time, and the uptime at which it came.
type step struct{ size, at time.Duration }

// New returns a clock that keeps to the wall clock's present reading until it is set.
func New(wall func() time.Time, logger *slog.Logger) *Clock {
	began := time.Now()
	return newClock(wall, began, func() time.Duration { return time.Since(began) }, logger)
}

func newClock(wall func() time.Time, began time.Time, uptime func() time.Duration, logger *slog.Logger) *Clock {
	c := &Clock{wall: wall, began: began, uptime: uptime, logger: logger, set: make(chan struct{})}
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
	kept, wall := c.at(c.uptime()), c.wall().Round(0)
	// A wall clock that is right is more exact than a time that has crossed the network twice.
	if wall.Sub(kept).Abs() <= slack {
		return wall
	}
	return kept
}

// Ready returns a channel that is closed once Now is fit to be stored.
func (c *Clock) Ready() <-chan struct{} { return c.set }

// IsReady reports whether Now is fit to be stored.
func (c *Clock) IsReady() bool {
	select {
	case <-c.set:
		return true
	default:
		return false
	}
}

// Cutoff returns a time such that whatever was stamped before it is certainly older than age. There is none until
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

// Observe takes in the answer to a heartbeat, which came roundTrip after that was sent. A metastore of format 1 gives
// no time. The broker's own clock then has to do for stamps, and nothing is deleted on its word.
func (c *Clock) Observe(told *metaapi.ClusterTime, roundTrip time.Duration) {
	if told != nil && told.Agreement == metaapi.Agreement_PENDING {
		return
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if told != nil {
		c.adjust(told, roundTrip)
		if told.Agreement == metaapi.Agreement_AGREED {
			c.recorded = told.Jumps
		}
	}
	if !c.IsReady() {
		close(c.set)
	}
}

func (c *Clock) adjust(told *metaapi.ClusterTime, roundTrip time.Duration) {
	agreed := told.Agreement == metaapi.Agreement_AGREED
	if c.agreed && !agreed {
		c.jump = nil
		return
	}
	// The time was told at some moment of the round trip, so the clock is wrong only if it lies outside that.
	now := c.uptime()
	behind := time.UnixMilli(told.Millis).Sub(c.at(now))
	change := step{size: max(behind, min(0, behind+roundTrip)), at: now}
	switch {
	case !c.IsReady() || change.size.Abs() <= slack:
	case agreed && !c.agreed || c.lasted(change, time.Duration(told.SteadyMillis)*time.Millisecond):
		c.logger.Warn("the cluster time has been stepped", "by", change.size.Round(time.Second))
		c.remember(change)
	default:
		return
	}
	c.origin.Add(change.size.Milliseconds())
	c.agreed, c.jump = agreed, nil
}

// lasted notes a jump, and reports whether it is time to follow it. The leader may have seen the new time be steady
// for longer than this broker has, as when the broker's machine was suspended and its monotonic clock stood still.
func (c *Clock) lasted(jump step, steady time.Duration) bool {
	if c.jump == nil || (jump.size-c.jump.size).Abs() > slack {
		c.jump = &jump
	}
	return max(jump.at-c.jump.at, steady) >= max(shortestHold, jump.size.Abs()/holdDivisor)
}

func (c *Clock) remember(s step) {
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
