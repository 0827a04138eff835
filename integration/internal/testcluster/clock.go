package testcluster

import (
	"sync/atomic"
	"time"
)

// SetClockOffset sets a node's wall clock ahead of the true time, or behind it if offset is negative. Zero puts it
// right. The setting lasts across restarts, and any goroutine may make it. The monotonic clock is not affected.
func (n *Node) SetClockOffset(offset time.Duration) { n.clock.offset.Store(int64(offset)) }

// WrongClockReadings returns how often the node has read its wall clock while that was off.
func (n *Node) WrongClockReadings() int64 { return n.clock.wrongReadings.Load() }

// A wallClock is one host's date and time.
type wallClock struct {
	offset, wrongReadings atomic.Int64
}

func (c *wallClock) now() time.Time {
	offset := time.Duration(c.offset.Load())
	if offset != 0 {
		c.wrongReadings.Add(1)
	}
	return time.Now().Round(0).Add(offset)
}

func (n *Node) machine() string {
	switch {
	case n.Machine != "":
		return n.Machine
	case n.cluster.cfg.OneMachine:
		return "only"
	}
	return n.Name
}
