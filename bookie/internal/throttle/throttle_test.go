package throttle

import (
	"context"
	"errors"
	"sync"
	"testing"
	"testing/synctest"
	"time"
)

func TestUsersShareTheRateWhateverTheSizeOfTheirWork(t *testing.T) {
	for _, rate := range []int64{1, 1000, 1 << 40} {
		synctest.Test(t, func(t *testing.T) {
			shared, began := New(rate), time.Now()
			var users sync.WaitGroup
			for range 3 {
				users.Go(func() { _ = shared.Wait(t.Context(), 10*rate) })
			}
			users.Wait()
			if took := time.Since(began); took < 29*time.Second || took > 30*time.Second {
				t.Errorf("30 seconds' worth at %d took %v", rate, took)
			}
		})
	}
}

func TestPayEndsWithItsContext(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithCancel(t.Context())
		time.AfterFunc(time.Second, cancel)
		if err := New(1).Wait(ctx, 1000); !errors.Is(err, context.Canceled) {
			t.Errorf("got %v", err)
		}
	})
}
