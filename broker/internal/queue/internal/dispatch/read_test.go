package dispatch

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
)

func TestAGapFreesNoKeyThatAWorkerHas(t *testing.T) {
	for _, action := range []brokerapi.Action{brokerapi.Action_ACK, brokerapi.Action_RETRY} {
		for revision := range int64(2) {
			q := metaapi.Queue{Ordered: true, LeaseMs: 1000, MaxAttempts: 5, BackoffMs: 100, MaxBackoffMs: 100, Revision: revision}
			w := newWorldWith(t, q, defaultBounds)
			w.store(0, batchOf(1, "a"))
			w.store(0, batchOf(1, "a"))
			ticket := w.gets("x", 0)[0]
			w.recordAll()
			w.lose(0, 0)
			w.failOver()
			w.gets("y")
			w.wait(0)
			// Format 1 has not recorded the key.
			d := w.Describe(w.now.Add(time.Minute), StallTime)
			if strings.Contains(d.Note, "no more messages are read") != (revision == 0) {
				t.Errorf("at revision %d the note is %q", revision, d.Note)
			}
			w.settle(ticket, action)
			w.wait(time.Second)
			w.gets("y", 1)
		}
	}
}

func TestALeaseInAnUnreadablePartitionHoldsUpOnlyItsKeysAfterAFailover(t *testing.T) {
	var keys []string
	for i := range 1000 {
		keys = append(keys, fmt.Sprint(i))
	}
	w := ordered(t, 5, keys...)
	jobs := w.lease("x", len(keys))
	if w.recordAll(); len(w.spans()) != 1 {
		t.Errorf("the lease takes %d spans", len(w.spans()))
	}
	w.settle(jobs[500].Ticket, brokerapi.Action_ACK)
	w.recordAll()
	w.unreadable[0] = true
	w.failOver()
	w.store(1, batchOf(0, "0", "499", "500", "501", "999", "new"))
	w.gets("y", 2, 5)
}

func TestDueRetriesInAnUnreadablePartitionHoldUpNoOthers(t *testing.T) {
	w := small(t, false)
	for partition := range int32(2) {
		w.store(partition, batchOf(0, slices.Repeat([]string{"stuck"}, 5*smallBounds.retries)...))
		w.work(unless(brokerapi.Action_RETRY))
	}
	w.unreadable[0] = true
	w.wait(time.Hour)
	if acked := w.work(ackAll); len(acked) != 5*smallBounds.retries || w.counts[ready] > 2*smallBounds.retries {
		t.Errorf("retries %v have run, and %d are open", acked, w.counts[ready])
	}
}

func TestAtFormat1ReadingPausesAtALimitAndSaysSo(t *testing.T) {
	w := newWorldWith(t, metaapi.Queue{Ordered: true, LeaseMs: 1000, MaxAttempts: 1}, smallBounds)
	w.store(0, batchOf(0, slices.Repeat([]string{"a"}, smallBounds.followers)...))
	w.store(0, batchOf(0, "b"))
	w.gets("x", 0)
	w.wait(time.Second / 2)
	w.gets("y")
	if d := w.Describe(w.now.Add(time.Minute), StallTime); !strings.Contains(d.Note, "until the cluster has format 2") {
		t.Errorf("the note is %q", d.Note)
	}
	w.recordAll()
	w.revise(func(*metaapi.Queue) {})
	w.gets("y", int64(smallBounds.followers))
}

func TestWhatWaitsBehindAKeyIsEvictedAndReadAgain(t *testing.T) {
	w, large := ordered(t, 1), batchOf(3<<20, "a")
	for range 20 {
		w.store(0, large)
	}
	w.gets("x", 0)
	w.gets("x")
	if next := w.FirstUnread(0); next == 20 || w.source(0).open.at(1).body == nil {
		t.Fatalf("before the queue is known to be slow, %d messages are read, in %d bytes", next, w.bodies.bytes)
	}
	w.wait(paceInterval)
	w.gets("x")
	if next := w.FirstUnread(0); next != 20 || w.source(0).open.at(1).body != nil {
		t.Fatalf("%d messages are read, in %d bytes", next, w.bodies.bytes)
	}
	w.drain()
}
