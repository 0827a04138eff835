package backoff_test

import (
	"testing"
	"time"

	"github.com/quire-mq/quire/internal/backoff"
)

func TestOnlyASpeedupAboveOneShortensATimeout(t *testing.T) {
	for speedup, want := range map[backoff.Speedup]time.Duration{0: 3 * time.Second, 1: 3 * time.Second, 3: time.Second} {
		if got := speedup.ShortenInTests(3 * time.Second); got != want {
			t.Errorf("a speedup of %d makes 3s into %v, want %v", speedup, got, want)
		}
	}
}
