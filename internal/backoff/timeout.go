package backoff

import (
	"sync"
	"time"
)

const (
	// margin is how many times longer a timeout is than the slowest recent answer.
	margin = 3
	// memory is the least time for which a slow answer counts. It counts for at most twice that.
	memory = 10 * time.Second
)

// A Timeout follows how long answers take, so that a slow peer is not taken for a dead
// one. Only answers that arrive lengthen it, so a peer that has died is noticed as
// soon as ever. It is safe for concurrent use.
type Timeout struct {
	// Min and Max bound it.
	Min, Max time.Duration

	mu sync.Mutex
	// current holds until expires. Then next, which is what answers have needed meanwhile, takes its place.
	current, next   time.Duration
	raised, expires time.Time
}

// Get returns the timeout.
func (t *Timeout) Get(now time.Time) time.Duration {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.expire(now)
	return t.current
}

// Observe notes an answer that was awaited from began until now. One stall, however
// long it is and however many answers it holds up, at most doubles the timeout.
func (t *Timeout) Observe(began, now time.Time) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.expire(now)
	needed := min(margin*now.Sub(began), t.Max)
	if needed > t.current && !began.Before(t.raised) {
		t.current, t.next = min(needed, 2*t.current), 0
		t.raised, t.expires = now, now.Add(memory)
		return
	}
	t.next = max(t.next, min(needed, t.current))
}

func (t *Timeout) expire(now time.Time) {
	if now.Before(t.expires) {
		return
	}
	if now.Sub(t.expires) > memory {
		t.next = 0
	}
	t.current, t.next, t.expires = max(t.next, t.Min), 0, now.Add(memory)
}
