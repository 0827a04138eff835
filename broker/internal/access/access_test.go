package access

import (
	"context"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
)

func TestACallWaitsOnlyForTheBytesBeforeIt(t *testing.T) {
	m, start := newMeter(1000), time.Now()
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
		if got := m.charge(start.Add(step.at), step.bytes); got != step.wait {
			t.Errorf("%d bytes at %v wait %v, not %v", step.bytes, step.at, got, step.wait)
		}
	}
}

func TestStrangersShareSpacedReadings(t *testing.T) {
	for _, works := range []bool{true, false} {
		synctest.Test(t, func(t *testing.T) {
			ctx, cancel := context.WithTimeout(t.Context(), 10*inquirySpacing)
			defer cancel()
			q := inquiry{turn: make(chan struct{}, 1)}
			var readings, answers atomic.Int32
			var strangers sync.WaitGroup
			for range 100 {
				strangers.Go(func() {
					for ctx.Err() == nil {
						before := readings.Load()
						if q.share(ctx, func(context.Context) bool { readings.Add(1); return works }) {
							if answers.Add(1); readings.Load() == before {
								t.Error("an answer came from a reading that began before the question")
							}
						}
					}
				})
			}
			strangers.Wait()
			if readings.Load() > 11 || works != (answers.Load() >= 500) {
				t.Errorf("where readings work is %v, %d gave %d answers", works, readings.Load(), answers.Load())
			}
		})
	}
}
