package testcluster

import (
	"sync/atomic"
	"time"
)

// SetClockOffset sets a node's wall clock ahead of the true time, or behind it if offset is negative. Zero puts it
// right. The setting lasts across restarts, and any goroutine may make it. The monotonic clock is not affected.
func (n *Node) SetClockOffset(offset time.Duration) { n.clock.offset.Store(int64(offset)) }

// A wallClock is one host's date and time.
type wallClock struct {
	offset atomic.Int64
}

func (c *wallClock) now() time.Time { return time.Now().Round(0).Add(time.Duration(c.offset.Load())) }
