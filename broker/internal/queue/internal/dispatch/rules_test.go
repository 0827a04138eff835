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
	w.bury(true)
	w.gets("x", 1)
}

func TestDueRetriesTakeTurnsWithTheBacklogAndAJobHandedBackJoinsIt(t *testing.T) {
	w := ordered(t, 5, "a", "b", "c", "d", "e", "f")
	jobs := w.lease("x", 3)
	w.settle(jobs[0].Ticket, brokerapi.Action_RELEASE)
	w.settle(jobs[1].Ticket, brokerapi.Action_RETRY)
	w.settle(jobs[2].Ticket, brokerapi.Action_RETRY)
	w.wait(time.Second)
	w.gets("x", 1, 3, 2, 4, 5, 0)
}

func TestAKeyIsStillBlockedOnceItsRetryIsDue(t *testing.T) {
	w := ordered(t, 5, "a", "a", "b")
	w.settle(w.lease("x", 1)[0].Ticket, brokerapi.Action_RETRY)
	w.wait(time.Second)
	d, _ := w.Describe(w.now)
	if len(d.Blocked) != 1 || string(d.Blocked[0].Key) != "a" || d.Blocked[0].State != brokerapi.JobState_RETRYING || d.Blocked[0].Waiting != 1 {
		t.Errorf("the blocked keys are %v", d.Blocked)
	}
}

func TestALastAttemptThatExpiredBesideOthersIsMadeAgainAlone(t *testing.T) {
	w := ordered(t, 1, "poison", "b")
	w.gets("x", 0, 1)
	w.wait(2 * time.Second)
	w.gets("y", 0)
	w.gets("y")
	w.settle(w.gets("z", 1)[0], brokerapi.Action_ACK)
	w.wait(2 * time.Second)
	if w.bury(true); len(w.logs[0]) != 1 || w.logs[0][0].key != "poison" {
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
		w.bury(true)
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

func TestALetterIsNotRedrivenBeforeItsMessageIsDone(t *testing.T) {
	w := newWorld(t, metaapi.Queue{LeaseMs: 1000, MaxAttempts: 1})
	w.store(0, batchOf(1, ""))
	w.settle(w.gets("x", 0)[0], brokerapi.Action_REJECT)
	w.bury(false)
	w.redrive()
	w.failOver()
	w.gets("x")
	w.bury(true)
	w.gets("x", 0)
}

// redriven returns a queue whose one message is a redriven letter, and a worker's ticket for that.
func redriven(t *testing.T) (*world, *brokerapi.Ticket) {
	t.Helper()
	w := ordered(t, 1, "a")
	w.settle(w.gets("x", 0)[0], brokerapi.Action_REJECT)
	w.bury(true)
	w.redrive()
	ticket := w.gets("x", 0)[0]
	w.recordAll()
	return w, ticket
}

func TestARedrivenMessagesLetterIsFoundBeforeItsBodyIsReadAgain(t *testing.T) {
	w, ticket := redriven(t)
	w.failOver()
	w.settle(ticket, brokerapi.Action_REJECT)
	w.recordAll()
	w.readAll()
	w.bury(false)
	w.failOver()
	w.checkLetters()
	if w.opened() > 0 {
		t.Error("the message is to be dead-lettered again")
	}
}

func TestAMessageOfFormat1IsNotTakenForDeadByTheLetterThatItCameFrom(t *testing.T) {
	w, ticket := redriven(t)
	w.settle(ticket, brokerapi.Action_REJECT)
	w.recordAll()
	q := *w.state.Queue(1)
	meta.Restrict(&q, 1)
	w.merge(&metaapi.Change{Queue: &q})
	w.failOver()
	w.readAll()
	w.checkLetters()
	w.bury(true)
	if len(w.logs[0]) != 2 {
		t.Errorf("there are %d letters of a message that died twice", len(w.logs[0]))
	}
}

func TestARetriedCallHandsBackItsEarlierJobsAndALateTryGetsNone(t *testing.T) {
	w := newWorld(t, metaapi.Queue{LeaseMs: 1000, MaxAttempts: 1})
	w.store(0, batchOf(1, "", "", ""))
	w.readAll()
	try := func(id int64, retries int32) []*brokerapi.Job {
		call := Call{Worker: "x", ID: id, Retries: retries}
		w.Supersede(call)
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

func TestAGapFreesNoKeyThatAWorkerHas(t *testing.T) {
	for _, action := range []brokerapi.Action{brokerapi.Action_ACK, brokerapi.Action_RETRY} {
		w := ordered(t, 5, "a", "a")
		ticket := w.gets("x", 0)[0]
		w.recordAll()
		w.lose(0, 0)
		w.failOver()
		w.gets("y")
		w.wait(0)
		if d, _ := w.Describe(w.now.Add(time.Minute)); !strings.Contains(d.Note, "no more messages are read") {
			t.Errorf("the note is %q", d.Note)
		}
		w.settle(ticket, action)
		w.gets("y", 1)
	}
}

func TestStallsDoNotKeepALongLeaseForEver(t *testing.T) {
	w := newWorld(t, metaapi.Queue{LeaseMs: time.Hour.Milliseconds(), MaxAttempts: 2})
	w.store(0, batchOf(1, ""))
	w.gets("x", 0)
	stall := w.now.Add(2 * time.Hour)
	if w.ExpireLeases(stall, stall.Add(time.Second)); !w.HasLeases() {
		t.Error("the worker had no time to extend its lease after the stall")
	}
	if w.ExpireLeases(stall, stall.Add(time.Minute)); w.HasLeases() {
		t.Error("the stall began the whole lease again")
	}
}

func TestReadingPausesAtTheLimitAndSaysSo(t *testing.T) {
	w := ordered(t, 1)
	w.store(0, batchOf(0, slices.Repeat([]string{"a"}, OpenLimit)...))
	w.store(0, batchOf(0, "b"))
	first := w.gets("x", 0)[0]
	w.gets("y")
	w.wait(0)
	d, _ := w.Describe(w.now.Add(time.Minute))
	if !strings.Contains(d.Note, fmt.Sprint("the limit is ", OpenLimit)) || d.Blocked[0].Waiting != OpenLimit-1 {
		t.Errorf("the description is %v", d)
	}
	w.settle(first, brokerapi.Action_ACK)
	w.gets("y", 1, OpenLimit)
}

func TestWhatWaitsBehindAKeyIsEvictedAndReadAgain(t *testing.T) {
	w, large := ordered(t, 1), batchOf(3<<20, "a")
	for range 20 {
		w.store(0, large)
	}
	w.gets("x", 0)
	w.gets("x")
	if next, _ := w.NextRead(0); next != 20 || w.source(0).open.at(1).body != nil {
		t.Fatalf("%d messages are read, in %d bytes", next, w.shelf.bytes)
	}
	w.drain()
}

func TestACommandIsBoundedBySpansAndNotByChanges(t *testing.T) {
	w := ordered(t, 1)
	w.recordAll()
	s := w.source(0)
	for offset := range int64(3 * spansAtOnce) {
		w.finish(w.open(s, offset))
	}
	for n := range int64(spansAtOnce) {
		w.finish(w.open(s, 4*spansAtOnce+2*n))
	}
	first, _ := w.NextCommand()
	second, mark := w.NextCommand()
	if spans := first.Changes[0].Spans; len(spans) != spansAtOnce || spans[0].First != 0 || spans[0].Limit != 3*spansAtOnce {
		t.Errorf("the first command has %d spans, from %v", len(spans), spans[0])
	}
	if spans := second.Changes[0].Spans; len(spans) != 1 || spans[0].First != 6*spansAtOnce-2 || mark != w.Sequence() {
		t.Errorf("the second has %v, and reaches mark %d of %d", spans, mark, w.Sequence())
	}
}
