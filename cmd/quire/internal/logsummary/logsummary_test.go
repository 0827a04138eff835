package logsummary

import (
	"log/slog"
	"strings"
	"testing"
	"testing/synctest"
	"time"
)

func TestRepeatsBeyondABurstBecomeOneCount(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var log strings.Builder
		handler := New(slog.NewTextHandler(&log, nil))
		logger := slog.New(handler)
		storm := func(records int) {
			for i := range records {
				logger.With("role", "broker").Warn("stalled", "partition", i)
			}
		}
		want := func(text string, count int) {
			t.Helper()
			// A timer writes the summary, under this lock.
			handler.mu.Lock()
			defer handler.mu.Unlock()
			if got := strings.Count(log.String(), text); got != count {
				t.Fatalf("%q is logged %d times, want %d:\n%s", text, got, count, &log)
			}
		}

		storm(1000)
		logger.Warn("another event")
		want("msg=stalled role=broker", 20)
		want("another event", 1)
		want("omitted_repeats", 0)

		time.Sleep(interval)
		synctest.Wait()
		want("level=WARN msg=stalled omitted_repeats=980\n", 1)
		want("omitted_repeats", 1)

		storm(25)
		handler.Flush()
		want("msg=stalled role=broker", 40)
		want("omitted_repeats=5\n", 1)
	})
}
