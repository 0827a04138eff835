package owned

import (
	"context"
	"slices"
	"testing"
	"testing/synctest"
	"time"
)

// A server takes a second to wind down after it is stopped.
type server struct {
	ctx   context.Context
	ended bool
}

func start(ctx context.Context) (*server, func()) {
	s := &server{ctx: ctx}
	return s, func() {
		<-ctx.Done()
		time.Sleep(time.Second)
		s.ended = true
	}
}

func TestEachEpochHasOneValue(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithCancel(t.Context())
		var set Set[string, server]
		defer set.Wait()
		defer cancel()

		first := set.Ensure(ctx, "a", 1, start)
		other := set.Ensure(ctx, "b", 1, start)
		if set.Ensure(ctx, "a", 1, start) != first || first.ctx.Err() != nil {
			t.Fatal("the same epoch did not keep its value")
		}
		second := set.Ensure(ctx, "a", 2, start)
		if second == first || set.Get("a") != second || first.ctx.Err() == nil {
			t.Fatal("a new epoch did not replace and stop the value of the old")
		}
		set.Remove("a")
		set.Remove("never owned")
		if set.Get("a") != nil || second.ctx.Err() == nil {
			t.Fatal("a removed value is still served")
		}
		if other.ctx.Err() != nil || set.Len() != 1 ||
			!slices.Equal(set.Keys(), []string{"b"}) || !slices.Equal(set.Values(), []*server{other}) {
			t.Fatalf("another key was disturbed, and the set has %v", set.Keys())
		}
	})
}

func TestWaitOutlastsEveryGoroutine(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx, cancel := context.WithCancel(t.Context())
		var set Set[string, server]
		replaced := set.Ensure(ctx, "a", 1, start)
		current := set.Ensure(ctx, "a", 2, start)
		cancel()
		set.Wait()
		if !replaced.ended || !current.ended {
			t.Fatalf("the replaced value has ended: %t; the current one: %t", replaced.ended, current.ended)
		}
	})
}
