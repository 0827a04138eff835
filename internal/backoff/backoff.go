// Package backoff paces retries.
package backoff

import (
	"context"
	"math/rand/v2"
	"time"
)

const (
	first = 5 * time.Millisecond
	// The cap is low because it adds to every pause that a failover causes.
	longest = 200 * time.Millisecond
)

// A Backoff gives pauses that double, with jitter, up to a fraction of a
// second. The zero value starts at the shortest.
type Backoff struct {
	pause time.Duration
}

// Next returns the next pause.
func (b *Backoff) Next() time.Duration {
	b.pause = min(max(2*b.pause, first), longest)
	return b.pause/2 + rand.N(b.pause/2)
}

// Wait pauses, and reports false if ctx ended first.
func (b *Backoff) Wait(ctx context.Context) bool {
	return Sleep(ctx, b.Next())
}

// UntilTick returns the time until the clock next reaches a multiple of period. An idle
// process spends most of its time on waking, so periodic work that keeps to the beat
// costs little more than one piece of it would.
func UntilTick(period time.Duration) time.Duration {
	now := time.Now()
	return now.Truncate(period).Add(period).Sub(now)
}

// Sleep pauses for d, and reports false if ctx ended first.
func Sleep(ctx context.Context, d time.Duration) bool {
	timer := time.NewTimer(d)
	defer timer.Stop()
	select {
	case <-timer.C:
		return ctx.Err() == nil
	case <-ctx.Done():
		return false
	}
}
