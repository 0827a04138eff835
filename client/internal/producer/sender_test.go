package producer

import (
	"testing"
	"time"
)

func TestATimeoutWaitsForABusyBrokersAnswerUnlessItIsVeryShort(t *testing.T) {
	for timeout, want := range map[time.Duration]time.Duration{
		300 * time.Millisecond: 250 * time.Millisecond,
		2 * time.Second:        time.Second,
		30 * time.Second:       time.Second,
	} {
		if got := timeoutGrace(timeout); got != want {
			t.Errorf("a timeout of %v waits %v for an attempt in flight, want %v", timeout, got, want)
		}
	}
}
