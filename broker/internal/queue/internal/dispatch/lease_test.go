package dispatch

import (
	"slices"
	"testing"
	"time"

	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
)

// ordered returns a queue that has read one message for each key.
func ordered(t *testing.T, attempts int32, keys ...string) *world {
	t.Helper()
	w := newWorld(t, metaapi.Queue{Ordered: true, LeaseMs: 1000, MaxAttempts: attempts, BackoffMs: 100, MaxBackoffMs: 500})
	for _, key := range keys {
		w.store(0, batchOf(1, key))
	}
	w.readAll()
	return w
}

// gets checks the offsets that a worker is given when it asks for all it can have.
func (w *world) gets(worker string, want ...int64) (tickets []*brokerapi.Ticket) {
	w.Helper()
	w.readAll()
	var got []int64
	for _, job := range w.lease(worker, 100) {
		got, tickets = append(got, job.Offset), append(tickets, job.Ticket)
	}
	if !slices.Equal(got, want) {
		w.Fatalf("%s got %v, not %v", worker, got, want)
	}
	return tickets
}

func TestRetriesBackOffAndHoldTheirKey(t *testing.T) {
	w := ordered(t, 5, "a", "a")
	for _, ms := range []time.Duration{100, 200, 400, 500} {
		w.settle(w.gets("x", 0)[0], brokerapi.Action_RETRY)
		w.recordAll()
		w.failOver()
		w.wait((ms - 1) * time.Millisecond)
		w.gets("x")
		w.wait(time.Millisecond)
	}
	w.settle(w.gets("x", 0)[0], brokerapi.Action_RETRY)
	w.gets("x")
	w.deadLetter(true)
	w.gets("x", 1)
}

func TestDueRetriesTakeTurnsWithTheBacklogAndAReleasedJobJoinsIt(t *testing.T) {
	w := ordered(t, 5, "a", "b", "c", "d", "e", "f")
	jobs := w.lease("x", 3)
	w.settle(jobs[0].Ticket, brokerapi.Action_RELEASE)
	w.settle(jobs[1].Ticket, brokerapi.Action_RETRY)
	w.settle(jobs[2].Ticket, brokerapi.Action_RETRY)
	w.wait(time.Second)
	w.gets("x", 1, 3, 2, 4, 5, 0)
}

func TestALastAttemptThatExpiredBesideOthersIsMadeAgainAlone(t *testing.T) {
	w := ordered(t, 1, "poison", "b")
	w.gets("x", 0, 1)
	w.wait(2 * time.Second)
	w.gets("y", 0)
	w.gets("y")
	w.settle(w.gets("z", 1)[0], brokerapi.Action_ACK)
	w.wait(2 * time.Second)
	w.deadLetter(true)
	if len(w.logs[0]) != 1 || w.logs[0][0].key != "poison" {
		t.Errorf("there are %d dead letters, and should be only the poison", len(w.logs[0]))
	}
}

func TestALateAckReleasesNoNewerLease(t *testing.T) {
	w := ordered(t, 5, "a", "a")
	late := w.gets("x", 0)[0]
	w.wait(2 * time.Second)
	w.wait(time.Second)
	newer := w.gets("y", 0)[0]
	w.settle(late, brokerapi.Action_ACK)
	w.gets("x")
	w.settle(newer, brokerapi.Action_ACK)
	w.gets("x", 1)
}

func TestOnlyTheLeaseThatAckedAMessageHasItsAckConfirmed(t *testing.T) {
	for _, action := range []brokerapi.Action{brokerapi.Action_ACK, brokerapi.Action_REJECT} {
		w := ordered(t, 5, "a")
		late := w.gets("x", 0)[0]
		w.wait(2 * time.Second)
		w.wait(time.Second)
		newer := w.gets("y", 0)[0]
		w.settle(newer, action)
		w.deadLetter(true)
		w.recordAll()
		for range 2 {
			w.settle(late, brokerapi.Action_ACK)
			w.settle(newer, brokerapi.Action_ACK)
			w.failOver()
		}
	}
}

func TestTheLatestReceiptsAreKeptAndNoMore(t *testing.T) {
	var r receipts
	const total = 3*meta.QueueReceiptsKept + 1
	for lease := range int64(total) {
		r.add(meta.QueueReceiptKey{Lease: lease}, 1)
	}
	kept := func(age int64) bool { return r.has(meta.QueueReceiptKey{Lease: total - age}, 1) }
	if !kept(meta.QueueReceiptsKept) || kept(2*meta.QueueReceiptsKept+1) {
		t.Errorf("%d and %d are kept", len(r.newer), len(r.older))
	}
}

func TestAReceiptOutlastsALeaseThatIsTakenBackBeforeEitherIsRecorded(t *testing.T) {
	w := ordered(t, 5, "a")
	answered := w.gets("x", 0)[0]
	w.recordAll()
	w.settle(answered, brokerapi.Action_RELEASE)
	// The coordinator does this for a worker that hangs up while its lease is being recorded.
	w.settle(w.gets("y", 0)[0], brokerapi.Action_RELEASE)
	w.recordAll()
	w.failOver()
	if !w.Settle(&brokerapi.Settlement{Ticket: answered, Action: brokerapi.Action_RELEASE}, w.now) {
		t.Error("the repeat of an answer that was taken is refused")
	}
}

func TestARetriedCallReleasesItsEarlierJobsAndALateTryGetsNone(t *testing.T) {
	w := newWorld(t, metaapi.Queue{LeaseMs: 1000, MaxAttempts: 1})
	w.store(0, batchOf(1, "", "", ""))
	w.readAll()
	try := func(id int64, retries int32) []*brokerapi.Job {
		call := LeaseCall{Worker: "x", ID: id, EarlierTries: retries}
		w.Supersede(call, w.now)
		w.numbers++
		return w.Lease(call, 1, w.numbers, w.now)
	}
	other, lost := try(1, 0), try(2, 0)
	second := try(2, 2)
	if late := try(2, 1); late != nil {
		t.Errorf("a try that came late got %v", late)
	}
	holds := func(jobs []*brokerapi.Job) bool {
		return w.Settle(&brokerapi.Settlement{Ticket: jobs[0].Ticket, Action: brokerapi.Action_EXTEND}, w.now)
	}
	if !holds(other) || holds(lost) || !holds(second) {
		t.Errorf("the leases hold: %v, %v and %v", holds(other), holds(lost), holds(second))
	}
	if again := try(3, 0); again[0].Offset != lost[0].Offset || again[0].Attempt != 1 {
		t.Errorf("the lost job came again as %v", again[0])
	}
}

func TestStallsDoNotKeepALongLeaseForEver(t *testing.T) {
	w := newWorld(t, metaapi.Queue{LeaseMs: time.Hour.Milliseconds(), MaxAttempts: 2})
	w.store(0, batchOf(1, ""))
	w.gets("x", 0)
	stall := w.now.Add(2 * time.Hour)
	w.ExpireLeases(stall, stall.Add(time.Second))
	if !w.HasLeases() {
		t.Error("the worker had no time to extend its lease after the stall")
	}
	w.ExpireLeases(stall, stall.Add(time.Minute))
	if w.HasLeases() {
		t.Error("the stall began the whole lease again")
	}
}

func TestAJobPastItsTimeoutFailsThoughItsLeaseIsExtended(t *testing.T) {
	w := newWorld(t, metaapi.Queue{LeaseMs: 1000, MaxAttempts: 2, JobTimeoutMs: 5000, BackoffMs: 1, MaxBackoffMs: 1})
	w.store(0, batchOf(1, ""))
	extension := &brokerapi.Settlement{Ticket: w.gets("x", 0)[0], Action: brokerapi.Action_EXTEND}
	began := w.now
	for w.Settle(extension, w.now) && w.now.Sub(began) < time.Minute {
		w.now = w.now.Add(time.Second / 2)
		w.ExpireLeases(time.Time{}, w.now)
		// An operator's change gives it no more time.
		w.recordAll()
		previous := w.Dispatcher
		w.Dispatcher, w.recorded = w.newDispatcher(), 0
		w.ContinueFrom(previous)
	}
	span := w.state.QueueCursor(1, 0).SpanAt(0)
	if ran := w.now.Sub(began); ran != 7500*time.Millisecond || span.Failures != 1 || span.Reason != "it timed out after 5s" {
		t.Errorf("after %v the job is %+v", ran, span)
	}
}

func TestALeaseKeepsItsDurationWhenTheQueuesIsShortened(t *testing.T) {
	w := newWorld(t, metaapi.Queue{LeaseMs: 60_000, MaxAttempts: 2})
	w.store(0, batchOf(1, ""))
	w.gets("x", 0)
	w.recordAll()
	w.revise(func(q *metaapi.Queue) { q.LeaseMs = 1000 })
	if w.ExpireLeases(time.Time{}, w.now.Add(59*time.Second)); !w.HasLeases() {
		t.Error("the lease has expired")
	}
}
