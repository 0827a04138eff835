package client

import (
	"context"
	"time"

	"github.com/quire-mq/quire/internal/backoff"
)

// longestStep is the most that one interval counts towards a timeout. Whatever waits looks at
// the time more often than this, so a longer interval means that the process was suspended,
// or that the caller was away. Nothing was retried meanwhile, so the cluster is not to blame.
const longestStep = 2 * tick

// A stopwatch measures time spent waiting. The zero value starts at its first reading.
type stopwatch struct {
	last    time.Time
	elapsed time.Duration
}

func (w *stopwatch) read(now time.Time) time.Duration {
	if !w.last.IsZero() {
		w.elapsed += min(now.Sub(w.last), longestStep)
	}
	w.last = now
	return w.elapsed
}

// withTimeout is context.WithTimeout, except that time spent suspended does not count.
// When the time is up, the context's cause is context.DeadlineExceeded.
func withTimeout(parent context.Context, timeout time.Duration) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancelCause(parent)
	if timeout != Forever {
		go func() {
			var waited stopwatch
			for left := timeout - waited.read(time.Now()); left > 0; left = timeout - waited.read(time.Now()) {
				if !backoff.Sleep(ctx, min(left, tick)) {
					return
				}
			}
			cancel(context.DeadlineExceeded)
		}()
	}
	return ctx, func() { cancel(nil) }
}

// endless returns the client for something that is meant to run for ever, once that has
// connected. Unless the user has chosen a timeout, it waits out any outage.
func (c *Client) endless() *Client {
	endless := *c
	endless.timeout = c.endlessTimeout
	return &endless
}
