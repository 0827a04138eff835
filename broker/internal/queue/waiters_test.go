package queue

import (
	"testing"
	"time"
)

func TestAJobRecallsOneHeldCallAndMoreIfNoWorkerComesBack(t *testing.T) {
	const held = 100
	var ws waiters
	for range held {
		ws.addHeld(&waiter{served: make(chan struct{})})
	}
	began := time.Now()
	for _, step := range []struct{ jobs, ticks, recalled int }{
		{0, 0, 0}, {1, 0, 1}, {1, 0, 1}, {2, 0, 2}, {2, 1, 4}, {2, 3, 16}, {0, 4, 16}, {1, 9, 17}, {1, 1000, held},
	} {
		again := ws.recall(step.jobs, began.Add(time.Duration(step.ticks)*recallInterval))
		if recalled := held - ws.held.Len(); recalled != step.recalled || again != (step.jobs > 0 && recalled < held) {
			t.Fatalf("at %+v, %d calls have been recalled, and again is %v", step, recalled, again)
		}
	}
}
