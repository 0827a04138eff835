package dispatch

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
)

// small returns a queue that keeps very few messages open.
func small(t *testing.T, ordered bool) *world {
	t.Helper()
	hour := time.Hour.Milliseconds()
	q := metaapi.Queue{Ordered: ordered, LeaseMs: 24 * hour, MaxAttempts: 9, BackoffMs: hour, MaxBackoffMs: hour, Revision: 1}
	return newWorldWith(t, q, smallBounds)
}

// work answers for every job that can run, and returns the offsets of those that it has acked.
func (w *world) work(answer func(*brokerapi.Job) brokerapi.Action) (acked []int64) {
	for idle := 0; idle < 3; idle++ {
		w.readAll()
		for _, job := range w.lease("x", 100) {
			action := answer(job)
			if w.settle(job.Ticket, action); action == brokerapi.Action_ACK {
				acked = append(acked, job.Offset)
			}
			idle = 0
		}
		w.recordAll()
		w.wait(paceInterval)
	}
	return acked
}

func ackAll(*brokerapi.Job) brokerapi.Action { return brokerapi.Action_ACK }

// unless returns answers that ack every job but those whose keys begin with "stuck".
func unless(action brokerapi.Action) func(*brokerapi.Job) brokerapi.Action {
	return func(job *brokerapi.Job) brokerapi.Action {
		if strings.HasPrefix(string(job.Message.Key), "stuck") {
			return action
		}
		return brokerapi.Action_ACK
	}
}

func (w *world) spans() []meta.Span { return slices.Collect(w.state.QueueCursor(1, 0).Spans.From(0)) }

func TestAKeysBacklogHoldsUpNoOtherKeyAndTakesOneSpan(t *testing.T) {
	for _, stuck := range []brokerapi.Action{brokerapi.Action_RETRY, brokerapi.Action_EXTEND} {
		w := small(t, true)
		for i := range 100 {
			w.store(0, batchOf(0, "stuck", fmt.Sprint(i)))
		}
		if acked := w.work(unless(stuck)); len(acked) != 100 || len(w.spans()) != 4 {
			t.Fatalf("%d other jobs have run, and the spans are %v", len(acked), w.spans())
		}
		w.failOver()
		w.store(0, batchOf(0, "stuck", "new"))
		w.settle(w.gets("y", 201)[0], brokerapi.Action_ACK)
		d := w.Describe(w.now, StallTime)
		if keys := d.BlockedKeys(w.now); len(keys) != 1 || keys[0].Waiting != 100 || keys[0].Offset != 0 || d.Waiting+d.Leased != 101 {
			t.Fatalf("the description is %v, with %v", d, keys)
		}
		w.wait(25 * time.Hour)
		w.wait(time.Hour)
		if acked := w.work(ackAll); len(acked) != 101 || !slices.IsSorted(acked) || len(w.spans()) != 0 {
			t.Fatalf("the backlog ran as %v, and left %v", acked, w.spans())
		}
	}
}

func TestManyKeysWithHungHeadsHoldUpNoOther(t *testing.T) {
	w := small(t, true)
	for i := range 100 {
		w.store(0, batchOf(0, fmt.Sprint("stuck", i%10)))
	}
	w.store(0, batchOf(0, "last"))
	if acked := w.work(unless(brokerapi.Action_EXTEND)); !slices.Equal(acked, []int64{100}) {
		t.Errorf("%v have run", acked)
	}
}

func TestWaitingRetriesHoldUpNothingAndAreNotOpen(t *testing.T) {
	for _, ordered := range []bool{false, true} {
		w := small(t, ordered)
		for i := range 100 {
			w.store(0, batchOf(0, fmt.Sprint("stuck", i), fmt.Sprint(i)))
		}
		acked := w.work(unless(brokerapi.Action_RETRY))
		if w.failOver(); len(acked) != 100 || w.counts != [done]int{} || w.retries.count != 100 {
			t.Fatalf("%d jobs have run, %v are open and %d packed", len(acked), w.counts, w.retries.count)
		}
		w.wait(time.Hour)
		if acked := w.work(ackAll); len(acked) != 100 {
			t.Errorf("%d retries have run", len(acked))
		}
	}
}

func TestAParkedKeysHeadComesFirstAfterAFailoverThoughItWasNeverLeased(t *testing.T) {
	w := small(t, true)
	w.store(0, batchOf(0, slices.Repeat([]string{"a"}, smallBounds.keyFollowers+2)...))
	w.readAll()
	w.recordAll()
	w.failOver()
	w.gets("x", 0)
}

func TestAParkedKeyKeepsItsOrderThroughResizes(t *testing.T) {
	w := small(t, true)
	for i := range int32(4) {
		w.store(i%2, batchOf(0, slices.Repeat([]string{"stuck"}, 5)...))
		w.layout++
	}
	w.work(unless(brokerapi.Action_RETRY))
	w.failOver()
	w.wait(time.Hour)
	want := []int64{0, 1, 2, 3, 4, 0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 5, 6, 7, 8, 9}
	if acked := w.work(ackAll); !slices.Equal(acked, want) {
		t.Errorf("the backlog ran as %v", acked)
	}
}

func TestLostFollowersAreCountedAsSkipped(t *testing.T) {
	w := small(t, true)
	for range 4 {
		w.store(0, batchOf(0, "stuck", "other", "stuck"))
	}
	w.work(unless(brokerapi.Action_RETRY))
	w.lose(0, 3)
	w.lose(0, 9)
	w.wait(time.Hour)
	if acked := w.work(ackAll); !slices.Equal(acked, []int64{0, 2, 6, 8}) || w.skipped != 4 || len(w.spans()) != 0 {
		t.Errorf("%v have run, %d are skipped, and %v are left", acked, w.skipped, w.spans())
	}
}

func TestOnlySharedReasonsAreKeptWhileManyJobsWait(t *testing.T) {
	r := retries{count: allReasonsKept - 1}
	kept := []string{r.keptReason("few wait")}
	r.count++
	for _, reason := range []string{"order 1", "down", "down", "order 2", "down"} {
		kept = append(kept, r.keptReason(reason))
	}
	if want := []string{"few wait", "", "", "down", "", "down"}; !slices.Equal(kept, want) {
		t.Errorf("the reasons kept are %q", kept)
	}
}

func TestAHeadThatFailsDuringAScanCostsItsKeyNoFollower(t *testing.T) {
	w := newWorld(t, metaapi.Queue{Ordered: true, LeaseMs: 1000, MaxAttempts: 5, BackoffMs: 100, MaxBackoffMs: 100})
	w.store(0, batchOf(1, "a", "a", "a"))
	w.store(0, batchOf(1, "a"))
	w.readAll()
	// A failure parks the key.
	w.settle(w.lease("x", 1)[0].Ticket, brokerapi.Action_RETRY)
	w.wait(time.Second)
	w.readAll()
	w.settle(w.lease("x", 1)[0].Ticket, brokerapi.Action_ACK)
	w.read(Scan, 0)
	head := w.lease("x", 1)[0]

	offset, wanted := w.NextRead(Scan, 0)
	if !wanted || offset != 3 {
		t.Fatalf("the next scan is at %d (%v)", offset, wanted)
	}
	w.settle(head.Ticket, brokerapi.Action_REJECT)
	w.fetch(Read{Scan, 0, offset})
	w.deadLetter(true)

	var ran []int64
	for range 3 {
		w.readAll()
		for _, job := range w.lease("x", 1) {
			ran = append(ran, job.Offset)
			w.settle(job.Ticket, brokerapi.Action_ACK)
		}
	}
	if w.recordAll(); !slices.Equal(ran, []int64{2, 3}) || w.skipped != 0 {
		t.Errorf("jobs %v ran, and %d were skipped", ran, w.skipped)
	}
}

func TestManyJobsThatKeepComingBackHoldUpNoOther(t *testing.T) {
	w := small(t, false)
	for range 5 * smallBounds.ready {
		w.store(0, batchOf(0, "stuck"))
	}
	w.store(0, batchOf(0, "last"))
	for range 100 {
		w.readAll()
		job := w.lease("x", 1)[0]
		if string(job.Message.Key) == "last" {
			return
		}
		w.settle(job.Ticket, brokerapi.Action_RELEASE)
	}
	t.Error("the last job has not been leased")
}

func TestKeysThatRunBrisklyHoldUpNoOtherForLong(t *testing.T) {
	w := small(t, true)
	steps := int(maxBriskWait/paceInterval) + 10
	for range 2 * steps {
		w.store(0, batchOf(0, "a", "b", "c", "d"))
	}
	w.store(0, batchOf(0, "last"))
	for range steps {
		w.readAll()
		jobs := w.lease("x", 100)
		w.wait(paceInterval)
		w.readAll()
		for _, job := range jobs {
			if string(job.Message.Key) == "last" {
				return
			}
			w.settle(job.Ticket, brokerapi.Action_ACK)
		}
		w.recordAll()
	}
	t.Errorf("the last job has not been leased, and %d messages are read", w.FirstUnread(0))
}
