package partition

import (
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
)

func TestOnlySoManyTasksRunAtOnceUnlessAClientWaitsForThem(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := &scheduler{turnLimit: time.Second}
		type blocked struct {
			*task
			begun  atomic.Bool
			finish chan struct{}
		}
		begin := func() *blocked {
			b := &blocked{finish: make(chan struct{})}
			b.task = newTask(s, func() {
				b.begun.Store(true)
				select {
				case <-b.finish:
				case <-t.Context().Done():
				}
			})
			b.wakeInTurn()
			return b
		}
		wantBegun := func(when string, b *blocked, want bool) {
			t.Helper()
			synctest.Wait()
			if got := b.begun.Load(); got != want {
				t.Fatalf("%s, the task has begun: %v", when, got)
			}
		}
		first := begin()
		for range maxTurns - 1 {
			wantBegun("while there is room", begin(), true)
		}
		next, last, wanted := begin(), begin(), begin()
		wantBegun("with no room", next, false)

		wanted.wakeNow()
		wantBegun("once it is wanted", wanted, true)
		close(first.finish)
		wantBegun("once another has finished", next, true)
		wantBegun("before its turn", last, false)
		time.Sleep(s.turnLimit)
		wantBegun("once the others have outlasted their turns", last, true)
	})
}

func TestATaskSeesEveryChangeAndRunsOnOneGoroutineAtATime(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var changes, running, seen atomic.Int64
		task := newTask(&scheduler{turnLimit: time.Second}, func() {
			if running.Add(1) > 1 {
				t.Error("the task is running twice")
			}
			seen.Store(changes.Load())
			running.Add(-1)
		})
		for round := range 2000 {
			var wakers sync.WaitGroup
			for _, wake := range []func(){task.wakeNow, task.wakeInTurn, task.wakeInTurn} {
				wakers.Go(func() {
					changes.Add(1)
					wake()
				})
			}
			wakers.Wait()
			synctest.Wait()
			if seen.Load() != changes.Load() {
				t.Fatalf("in round %d the task missed a change", round)
			}
		}
	})
}
