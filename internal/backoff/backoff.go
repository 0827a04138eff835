// Package backoff decides how long to wait: between retries, until periodic work is due, and for a slow peer.
package backoff

import (
	"context"
	"math/rand/v2"
	"sync"
	"time"
)

const (
	minPause = 5 * time.Millisecond
	// maxPause is low because it adds to the pause that every failover causes.
	maxPause = 200 * time.Millisecond
)

// A Backoff gives pauses that double, with jitter, up to a fraction of a second. The zero value is ready to use.
type Backoff struct {
	pause time.Duration
}

// Next returns the next pause.
func (b *Backoff) Next() time.Duration {
	b.pause = min(max(2*b.pause, minPause), maxPause)
	return b.pause/2 + rand.N(b.pause/2)
}

// Wait pauses, and reports false if ctx ended first.
func (b *Backoff) Wait(ctx context.Context) bool {
	return Sleep(ctx, b.Next())
}

// UntilTick returns the time until the clock next reaches a multiple of period. Most of an idle process's cost is in
// waking up, so periodic tasks that wake together cost little more than one would.
func UntilTick(period time.Duration) time.Duration {
	now := time.Now()
	return now.Truncate(period).Add(period).Sub(now)
}

// Sleep pauses for d, and reports false if ctx ended first.
func Sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-time.After(d):
		return ctx.Err() == nil
	case <-ctx.Done():
		return false
	}
}

const (
	// margin is how many times longer a timeout is than the slowest recent answer.
	margin = 3
	// window is the least time for which a slow answer counts. It counts for at most twice that.
	window = 10 * time.Second
)

// A Timeout adapts to how long answers take, so that a slow peer is not taken for a dead one. Only answers that arrive
// lengthen it, so a peer that has died is noticed no later than before. It is safe for concurrent use.
type Timeout struct {
	// Min and Max bound the timeout.
	Min, Max time.Duration

	mu sync.Mutex
	// current holds until expires. Then next, which is what answers have needed meanwhile, takes its place.
	current, next     time.Duration
	raisedAt, expires time.Time
}

// Get returns the timeout.
func (t *Timeout) Get(now time.Time) time.Duration {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.expire(now)
	return t.current
}

// Observe notes an answer that was awaited from began until now. One stall, however long it is and however many answers
// it holds up, at most doubles the timeout.
func (t *Timeout) Observe(began, now time.Time) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.expire(now)
	needed := min(margin*now.Sub(began), t.Max)
	if needed > t.current && !began.Before(t.raisedAt) {
		t.current, t.next = min(needed, 2*t.current), 0
		t.raisedAt, t.expires = now, now.Add(window)
		return
	}
	t.next = max(t.next, min(needed, t.current))
}

func (t *Timeout) expire(now time.Time) {
	if now.Before(t.expires) {
		return
	}
	if now.Sub(t.expires) > window {
		t.next = 0
	}
	t.current, t.next = max(t.next, t.Min), 0
	t.expires = now.Add(window)
}

// A Speedup divides the timeouts by which nodes detect and wait out failures, so that a test need not take as long.
// Those timeouts depend on each other, so every node of a cluster must have the same one. Production has the zero
// value, which changes nothing.
//
// Heartbeats and Raft keep their pace, so above 3 a live node that misses a heartbeat or two is taken for dead.
type Speedup int

// ShortenInTests returns what a timeout becomes. Outside tests it returns the timeout unchanged.
func (s Speedup) ShortenInTests(timeout time.Duration) time.Duration {
	return timeout / time.Duration(max(s, 1))
}
