// Package throttle keeps background work to a number of bytes a second.
package throttle

import (
	"context"
	"math"
	"time"

	"golang.org/x/time/rate"
)

// Burst is how far ahead of its rate work may get after a pause.
const Burst = 50 * time.Millisecond

// A Throttle may be shared, and its users then share its rate.
type Throttle struct{ limiter *rate.Limiter }

// New returns a Throttle. The rate must be above zero.
func New(bytesPerSecond int64) Throttle {
	burst := min(max(1, bytesPerSecond/int64(time.Second/Burst)), math.MaxInt32)
	return Throttle{rate.NewLimiter(rate.Limit(bytesPerSecond), int(burst))}
}

// Wait waits for as long as so many bytes take at the rate. They may be more than a burst.
func (t Throttle) Wait(ctx context.Context, bytes int64) error {
	for burst := int64(t.limiter.Burst()); bytes > 0; bytes -= burst {
		if err := t.limiter.WaitN(ctx, int(min(bytes, burst))); err != nil {
			return err
		}
	}
	return nil
}
