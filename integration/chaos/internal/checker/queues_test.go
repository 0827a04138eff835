package checker

import (
	"slices"
	"testing"
	"time"

	"github.com/quire-mq/quire/integration/chaos/internal/history"
)

const (
	ack    = history.Ack
	fail   = history.Fail
	reject = history.Reject
)

// queued is about the message of key "a" that has its sequence for an offset.
func queued(op history.Op, sequence, attempt int, note string) event {
	e := message(op, "w", sequence, "a", 0, int64(sequence))
	e.Queue, e.Attempt, e.Note = "q", attempt, note
	return e
}

// begin is by a worker that has been there all along.
func begin(sequence, attempt int) event { return early(queued(history.Work, sequence, attempt, "")) }

func answer(sequence, attempt int, verdict string) event {
	return queued(history.Settle, sequence, attempt, verdict)
}

func try(sequence, attempt int, verdict string) []event {
	return list(begin(sequence, attempt), answer(sequence, attempt, verdict))
}

// letter is that of message 0.
func letter(attempts int, reason string) []event {
	e := queued(history.Letter, 0, attempts, reason)
	e.Actor = final
	return list(e)
}

func changed(events []event, change func(*event)) []event {
	for i := range events {
		change(&events[i])
	}
	return events
}

func readBy(actor string, events []event) []event {
	return changed(events, func(e *event) { e.Actor = actor })
}

func unanswered(events []event) []event {
	events[len(events)-1].Outcome = history.Unknown
	return events
}

func refused(events []event) []event {
	events[len(events)-1].Outcome = history.Failed
	return events
}

// worked is a trial in which a queue has messages 0 and 1 to do.
func worked(parts ...[]event) []event {
	last := changed(try(99, 1, ack), func(e *event) { e.Key, e.Partition, e.Offset = "z", 9, 0 })
	return trial(stored(0, "a", 0, 0), stored(1, "a", 0, 1), slices.Concat(parts...), last)
}

// thenTheNext has message 1 acked after all else.
func thenTheNext(parts ...[]event) []event { return worked(slices.Concat(parts...), try(1, 1, ack)) }

func judgedAs(q Queue, events []event) []Violation {
	r := rules()
	r.Queues = []Queue{q}
	return Judge(events, r).Violations
}

func ordered() Queue { return Queue{Name: "q", Ordered: true, Lease: time.Second, MaxAttempts: 3} }

func TestWhatAQueueMayDoPasses(t *testing.T) {
	for name, events := range map[string][]event{
		"a retry, a hand back and an ack":  thenTheNext(try(0, 1, fail), try(0, 2, history.HandBack), try(0, 2, ack)),
		"an ack's reply is lost":           thenTheNext(unanswered(try(0, 1, ack))),
		"an ack is lost":                   thenTheNext(unanswered(try(0, 1, ack)), try(0, 2, ack)),
		"a rejection is lost":              thenTheNext(unanswered(try(0, 1, reject)), try(0, 2, ack)),
		"a letter has two readers":         thenTheNext(try(0, 1, reject), readBy("reader", letter(1, reject)), letter(1, reject)),
		"every attempt fails":              thenTheNext(try(0, 1, fail), try(0, 2, fail), try(0, 3, fail), letter(3, fail)),
		"every lease expires unseen":       thenTheNext(letter(3, leaseExpired)),
		"a late ack is refused":            thenTheNext(list(begin(0, 1)), try(0, 2, ack), refused(list(answer(0, 1, ack)))),
		"an expired job begins late":       worked(try(0, 2, ack), try(1, 1, ack), refused(try(0, 1, ack))),
		"an expired last attempt does":     thenTheNext(try(0, 3, ack), list(begin(0, 3))),
		"a dead letter first begins late":  worked(try(1, 1, ack), refused(try(0, 3, ack)), letter(3, leaseExpired)),
		"the next begins before the reply": worked(list(begin(0, 1), begin(1, 1), early(answer(0, 1, ack)), answer(1, 1, ack))),
	} {
		if violations := judgedAs(ordered(), events); len(violations) > 0 {
			t.Errorf("%s: %v", name, violations)
		}
	}
	unordered := ordered()
	unordered.Ordered = false
	if violations := judgedAs(unordered, worked(try(1, 1, ack), try(0, 1, ack))); len(violations) > 0 {
		t.Errorf("an unordered queue swaps two messages: %v", violations)
	}
}

func TestEachQueueRuleCatchesItsHistory(t *testing.T) {
	// These give message 1 another partition, or another producer.
	second := func(change func(*event)) []event {
		return changed(worked(try(1, 1, ack), try(0, 1, ack)), func(e *event) {
			if e.ID.Sequence == 1 {
				change(e)
			}
		})
	}
	rejected := func(change func(*event)) []event {
		return thenTheNext(try(0, 1, reject), changed(letter(1, reject), change))
	}
	for _, c := range []struct {
		name   string
		want   Check
		events []event
	}{
		{"a message is never handed out", Unfinished, worked(try(0, 1, ack))},
		{"a failure is never retried", Unfinished, worked(try(0, 1, ack), try(1, 1, fail))},
		{"its only ack was refused", Unfinished, worked(try(0, 1, ack), refused(try(1, 1, ack)))},
		{"a rejection leaves no letter", Unfinished, thenTheNext(try(0, 1, reject), try(0, 2, ack))},
		{"a letter is gone at the end", Unfinished, rejected(func(e *event) { e.Actor = "reader" })},
		{"a letter is not whole", Invented, rejected(func(e *event) { e.Sum++ })},
		{"a letter has the wrong origin", Duplicated, rejected(func(e *event) { e.Offset = 7 })},
		{"a letter is stored twice", Duplicated, thenTheNext(try(0, 1, reject), letter(1, reject), letter(1, reject))},
		{"a job is not whole", Invented, thenTheNext(changed(try(0, 1, ack), func(e *event) { e.Sum++ }))},
		{"attempts were left", WrongLetter, thenTheNext(try(0, 1, fail), letter(1, fail))},
		{"there were too many", WrongLetter, thenTheNext(try(0, 4, fail), letter(4, fail))},
		{"a dead letter is tried again", WrongLetter, thenTheNext(try(0, 1, reject), letter(1, reject), try(0, 2, ack))},
		{"nobody rejected it", WrongLetter, thenTheNext(try(0, 1, fail), letter(1, reject))},
		{"an ack is taken for a failure", WrongLetter, thenTheNext(try(0, 3, ack), letter(3, ack))},
		{"leases had no time to expire", WrongLetter, append(thenTheNext(), at(2*time.Second, letter(3, leaseExpired)[0]))},
		{"an acked message comes again", AckUndone, thenTheNext(try(0, 1, ack), try(0, 2, ack))},
		{"it comes as the same attempt", AckUndone, thenTheNext(try(0, 1, ack), try(0, 1, ack))},
		{"it comes to a new worker", AckUndone, thenTheNext(try(0, 2, ack), list(queued(history.Work, 0, 1, "")))},
		{"it comes and is rejected", AckUndone, thenTheNext(try(0, 1, ack), try(0, 2, reject), letter(2, reject))},
		{"a late ack ends a newer lease", AckUndone, thenTheNext(list(begin(0, 1), begin(0, 2), answer(0, 1, ack), answer(0, 2, ack)))},
		{"a late ack of what is done", AckUndone, thenTheNext(list(begin(0, 1)), try(0, 2, ack), list(answer(0, 1, ack)))},
		{"a late ack of a dead letter", AckUndone, thenTheNext(list(begin(0, 1)), try(0, 2, reject), letter(2, reject), list(answer(0, 1, ack)))},
		{"a last attempt is both acked and given up", AckUndone, thenTheNext(try(0, 3, ack), letter(3, leaseExpired))},
		{"two leases of a last attempt are acked", AckUndone, thenTheNext(list(begin(0, 3)), try(0, 3, ack), list(answer(0, 3, ack)))},
		{"a key's messages swap across a resize", KeyOvertaken, second(func(e *event) { e.Partition, e.Offset = 1, 0 })},
		{"two producers' messages swap", KeyOvertaken, second(func(e *event) { e.ID.Producer = "other" })},
		{"two of a key are out at once", KeyOvertaken, worked(list(begin(0, 1), begin(1, 1), answer(0, 1, ack), answer(1, 1, ack)))},
		{"a retry is overtaken", KeyOvertaken, worked(try(0, 1, fail), try(1, 1, ack), try(0, 2, ack))},
		{"a lost ack lets the next go", KeyOvertaken, worked(unanswered(try(0, 1, ack)), try(1, 1, ack), try(0, 2, ack))},
		{"one that will expire is overtaken", KeyOvertaken, worked(try(1, 1, ack), try(0, 1, fail), letter(3, leaseExpired))},
		{"a worker breaks down", NoProgress, thenTheNext(try(0, 1, ack), list(ending(history.Failed, event{Op: history.Quit})))},
		{"a queue never drains", NoProgress, worked(list(ending(history.Failed, event{Op: history.Await})))},
	} {
		t.Run(c.name, func(t *testing.T) {
			if got := judgedAs(ordered(), c.events); !slices.ContainsFunc(got, func(v Violation) bool { return v.Check == c.want }) {
				t.Errorf("got %v, want %q among them", got, c.want)
			}
		})
	}
}
