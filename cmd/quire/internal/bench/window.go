package bench

import (
	"context"
	"math"
	"sync/atomic"
	"time"
)

// A window that is left to itself grows from firstBytes to as much as mostBytes, for as
// long as messages queue for less than slack. So a slow topic or a token's rate leaves
// little to wait for when the time is up.
const (
	firstBytes   = 32 << 10
	mostBytes    = 16 << 20
	mostMessages = 1 << 17
	slack        = 500 * time.Millisecond
)

// A window bounds one sender's messages in flight. It is cheaper than a channel,
// whose cost would show in the figures.
type window struct {
	room   atomic.Int64
	opened chan struct{}
	// growth is how many messages the window may still grow by.
	growth int
	// quickest is the least that an acknowledgement has taken.
	quickest time.Duration
}

func newWindow(cfg Config) *window {
	first, most := cfg.InFlight, cfg.InFlight
	if cfg.InFlight == 0 {
		first, most = max(firstBytes/cfg.Size, 1), min(max(mostBytes/cfg.Size, 4), mostMessages)
	}
	w := &window{opened: make(chan struct{}, 1), growth: most - first, quickest: math.MaxInt64}
	w.room.Store(int64(first))
	return w
}

// enter waits for room, or until ctx ends. It must not be called again after that.
func (w *window) enter(ctx context.Context) {
	if w.room.Add(-1) < 0 {
		select {
		case <-w.opened:
		case <-ctx.Done():
		}
	}
}

// leave is told how long a message took. Its calls must not overlap.
func (w *window) leave(took time.Duration) {
	freed := int64(1)
	if w.quickest = min(w.quickest, took); w.growth > 0 && took-w.quickest < slack {
		w.growth--
		freed++
	}
	if before := w.room.Add(freed) - freed; before == -1 {
		w.opened <- struct{}{}
	}
}
