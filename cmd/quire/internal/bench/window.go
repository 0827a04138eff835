package bench

import (
	"context"
	"sync/atomic"
)

// A window bounds one sender's messages in flight. It is cheaper than a channel,
// whose cost would show in the figures.
type window struct {
	room   atomic.Int64
	opened chan struct{}
}

func newWindow(size int) *window {
	w := &window{opened: make(chan struct{}, 1)}
	w.room.Store(int64(size))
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

func (w *window) leave() {
	if w.room.Add(1) == 0 {
		w.opened <- struct{}{}
	}
}
