package dispatch

import (
	"fmt"
	"testing"
	"time"

	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
)

func TestADiscardedJobIsNotRedrivenIfItsMessageIsLostBeforeItsLetterIsConfirmed(t *testing.T) {
	w := ordered(t, 5, "a")
	w.settle(w.gets("x", 0)[0], brokerapi.Action_REJECT)
	w.deadLetter(false)
	w.revise(func(q *metaapi.Queue) { w.changeJob(q, w.logs[1][0], true) })
	w.lose(0, 0)
	w.readAll()
	w.deadLetter(true)
	w.recordAll()
	w.redrive()
	w.gets("x")
}

func TestEvictedJobsInAnUnreadablePartitionHoldUpNoOtherPartition(t *testing.T) {
	w := newWorld(t, metaapi.Queue{Ordered: true, LeaseMs: time.Hour.Milliseconds(), MaxAttempts: 5})
	keys := make([]string, defaultBounds.ready+5000)
	for i := range keys {
		keys[i] = fmt.Sprint(i)
	}
	// Each key has a head, and a follower. The followers' bodies are too many for the cache.
	for _, size := range []int{0, 6 << 10} {
		for i := 0; i < len(keys); i += 500 {
			w.store(0, batchOf(size, keys[i:i+500]...))
		}
	}
	// The model's checks take too long for so many jobs, so these go straight to the dispatcher.
	var heads []*brokerapi.Job
	for w.FirstUnread(0) < int64(2*len(keys)) {
		w.readAll()
		w.numbers++
		heads = append(heads, w.Lease(LeaseCall{Worker: "x"}, len(keys), w.numbers, w.now)...)
		w.recordAll()
		w.wait(paceInterval)
	}
	w.unreadable[0] = true
	for jobs := heads; len(jobs) > 0; jobs = w.Lease(LeaseCall{Worker: "x"}, len(keys), w.numbers, w.now) {
		for _, job := range jobs {
			w.Settle(&brokerapi.Settlement{Ticket: job.Ticket, Action: brokerapi.Action_ACK}, w.now)
		}
		w.numbers++
	}
	w.recordAll()

	w.store(1, batchOf(0, "other"))
	for range 4 {
		w.wait(maxBriskWait)
		w.readAll()
	}
	if w.Jobs() != 1 {
		t.Errorf("partition 1 is read up to %d, while %d jobs of partition 0 wait for their bodies", w.FirstUnread(1), w.source(0).evicted)
	}
}
