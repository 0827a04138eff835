package access

import (
	"testing"
	"time"
)

func TestACallWaitsOnlyForTheBytesBeforeIt(t *testing.T) {
	b, start := newBucket(1000), time.Now()
	for _, step := range []struct {
		at    time.Duration
		bytes int
		wait  time.Duration
	}{
		{0, 5000, 0},
		{0, 500, 4 * time.Second},
		{time.Second, 0, 3500 * time.Millisecond},
		// An idle hour saves up no more than a second does.
		{time.Hour, 2000, 0},
		{time.Hour, 0, time.Second},
	} {
		if got := b.charge(start.Add(step.at), step.bytes); got != step.wait {
			t.Errorf("%d bytes at %v wait %v, not %v", step.bytes, step.at, got, step.wait)
		}
	}
}
