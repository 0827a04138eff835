package backoff

import (
	"testing"
	"time"
)

func TestATimeoutFollowsSlowAnswersButNotOneStall(t *testing.T) {
	timeout, now := Timeout{Min: 500 * time.Millisecond, Max: 5 * time.Second}, time.Now()
	answers := func(each, during, want time.Duration) {
		t.Helper()
		for end := now.Add(during); now.Before(end); now = now.Add(each) {
			// Calls to several peers are under way at once.
			for range 4 {
				timeout.Observe(now, now.Add(each))
			}
		}
		if got := timeout.Get(now); got != want {
			t.Fatalf("after %v of answers that took %v, the timeout is %v, not %v", during, each, got, want)
		}
	}
	answers(100*time.Millisecond, time.Minute, 500*time.Millisecond)
	answers(4*time.Second, 4*time.Second, time.Second)
	answers(800*time.Millisecond, time.Minute, 2400*time.Millisecond)
	answers(3*time.Second, time.Minute, 5*time.Second)
	answers(100*time.Millisecond, 3*window, 500*time.Millisecond)
}
