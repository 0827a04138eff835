package history

import (
	"context"
	"fmt"
	"time"

	"github.com/quire-mq/quire/internal/backoff"
)

const pollInterval = 50 * time.Millisecond

// Retry calls try until it returns nil, or patience has run out. It then returns
// the last error that was not merely the end of the wait.
func Retry(ctx context.Context, patience time.Duration, try func(context.Context) error) error {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	var cause error
	for {
		err := try(ctx)
		if err == nil {
			return nil
		}
		if cause == nil || ctx.Err() == nil {
			cause = err
		}
		if !backoff.Sleep(ctx, pollInterval) {
			return cause
		}
	}
}

// Await is Retry, recorded as a wait for something that has to come about.
func (r *Recorder) Await(ctx context.Context, patience time.Duration, what string, try func(context.Context) error) error {
	e := Event{Op: Await, Start: r.Now(), Note: what, Outcome: Failed}
	err := Retry(ctx, patience, try)
	if ctx.Err() != nil {
		e.Outcome = Unknown
	}
	r.Record(e, err)
	if err != nil {
		return fmt.Errorf("waiting until %s: %w", what, err)
	}
	return nil
}
