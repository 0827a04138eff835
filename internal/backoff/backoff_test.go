package backoff_test

import (
	"testing"
	"testing/synctest"
	"time"

	"github.com/quire-mq/quire/internal/backoff"
)

func TestWaitsThatBeginApartEndOnOneBeat(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		// A bubble's clock starts at midnight.
		beat := time.Now().Add(time.Second)
		for range 3 {
			if end := time.Now().Add(backoff.UntilTick(time.Second)); !end.Equal(beat) {
				t.Errorf("a wait from %v ends at %v", time.Now(), end)
			}
			<-time.After(333 * time.Millisecond)
		}
	})
}
