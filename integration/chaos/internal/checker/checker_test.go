package checker

import (
	"slices"
	"testing"
	"time"

	"github.com/quire-mq/quire/integration/chaos/internal/history"
)

type event = history.Event

const final = history.FinalReader

// message is producer p's message of a sequence, at a place in the topic "t".
func message(op history.Op, actor string, sequence int, key string, partition int, offset int64) event {
	e := event{Op: op, Actor: actor, Topic: "t", ID: history.ID{Producer: "p", Sequence: sequence}, Key: key, Partition: partition, Offset: offset}
	if actor == "m1" || actor == "m2" {
		e.Group = "g"
	}
	return e
}

func write(sequence int, key string, partition int, offset int64) event {
	return message(history.Write, "p", sequence, key, partition, offset)
}

func read(actor string, sequence int, key string, partition int, offset int64) event {
	return message(history.Read, actor, sequence, key, partition, offset)
}

// stored is a write that the group and the final reader both get.
func stored(sequence int, key string, partition int, offset int64) []event {
	return []event{write(sequence, key, partition, offset), read("m1", sequence, key, partition, offset), read(final, sequence, key, partition, offset)}
}

func cursor(op history.Op, member string, offset int64) event {
	return event{Op: op, Actor: member, Group: "g", Topic: "t", Offset: offset}
}

// held is m1 gaining partition 0 at an offset, and committing 5.
func held(from int64) []event {
	return list(cursor(history.Gain, "m1", from), cursor(history.Commit, "m1", 5))
}

// at is an event that succeeds at a time.
func at(when time.Duration, e event) event {
	e.Start, e.End, e.Outcome = when, when, history.Succeeded
	return e
}

func gap(topic, reason string) event {
	return event{Op: history.Gap, Actor: "reader", Topic: topic, Next: 1, Note: reason}
}

func ending(outcome history.Outcome, e event) event {
	e.Outcome = outcome
	return e
}

// early has an event begin before all others.
func early(e event) event {
	e.Start = 1
	return e
}

func churn(e event) event {
	e.Topic, e.Size = "churn", 100
	return e
}

func list(events ...event) []event { return events }

// trial puts events, a second apart, into a history that is otherwise sound: it
// ends with healing, one more message in a partition of its own, and an audit.
func trial(parts ...[]event) []event {
	events := slices.Concat(slices.Concat(parts...),
		list(event{Op: history.Healed}), stored(99, "z", 9, 0), list(audit("t", 7, 7, 7)))
	for i := range events {
		e := &events[i]
		e.End = time.Duration(i+1) * time.Second
		if e.Start == 0 {
			e.Start = e.End - time.Millisecond
		}
		e.Confirmed = e.End
		if e.Outcome == "" {
			e.Outcome = history.Succeeded
		}
	}
	return events
}

func without(op history.Op, events []event) []event {
	return slices.DeleteFunc(events, func(e event) bool { return e.Op == op })
}

func rules() Rules {
	return Rules{Topic: "t", Groups: []string{"g"}, MinAcknowledged: 1, Topics: map[string]TopicRules{
		"t":          {Replicas: 3, Quorum: 2},
		"churn":      {Replicas: 3, Quorum: 2, RetentionBytes: 105},
		"synced-1":   {Replicas: 1, Quorum: 1},
		"buffered-1": {Replicas: 1, Quorum: 1, SyncWindow: 2 * time.Second},
		"buffered-3": {Replicas: 3, Quorum: 2, SyncWindow: 2 * time.Second},
	}}
}

func judged(events []event) []Violation { return Judge(events, rules()).Violations }

func audit(topic string, copies ...uint32) event {
	return event{Op: history.Audit, Topic: topic, Copies: copies}
}

var resize = event{Op: history.Fault, Actor: "resize"}

func TestWhatIsAllowedPasses(t *testing.T) {
	for name, events := range map[string][]event{
		"messages in order":                trial(stored(0, "a", 0, 0), stored(1, "a", 0, 1)),
		"an unknown write that is missing": trial(list(ending(history.Unknown, write(0, "a", 0, -1)))),
		"an unknown write that comes late": trial(stored(0, "a", 0, 0),
			list(ending(history.Unknown, write(1, "a", 0, -1))), stored(1, "a", 0, 1)[1:]),
		"a group repeats what it had not committed": trial(stored(0, "a", 0, 0), stored(1, "a", 0, 1),
			list(ending(history.Unknown, cursor(history.Commit, "m1", 2)), cursor(history.Gain, "m2", -1), read("m2", 0, "a", 0, 0))),
		"a grant that arrives late": trial(held(3), list(early(cursor(history.Gain, "m2", 3)), ending(history.Unknown, cursor(history.Commit, "m2", 4)))),
		"an unknown write that lands when the groups are done": append(
			trial(list(ending(history.Unknown, write(100, "a", 9, -1)))), at(time.Hour, read(final, 100, "a", 9, 1))),
		"keys pass each other in a resize": trial(list(resize), stored(1, "a", 0, 0), list(early(write(0, "b", 0, 1))), stored(0, "b", 0, 1)[1:]),
		"retention takes the oldest": trial(list(
			churn(write(0, "a", 0, 0)), churn(write(1, "a", 0, 1)), gap("churn", expired), churn(read(final, 1, "a", 0, 1)))),
		"a single copy is enough": trial(list(audit("synced-1", 7))),
		"a read times out":        trial(list(ending(history.Unknown, event{Op: history.Poll}))),
	} {
		if violations := judged(events); len(violations) > 0 {
			t.Errorf("%s: %v", name, violations)
		}
	}
}

func TestEachCheckCatchesItsHistory(t *testing.T) {
	altered := read("reader", 0, "a", 0, 0)
	altered.Sum++
	small := churn(read(final, 1, "a", 0, 1))
	small.Size = 90
	stuck := churn(write(0, "a", 0, -1))
	stuck.Actor = "q"
	unknown := func(sequence int) event { return ending(history.Unknown, write(sequence, "a", 0, -1)) }

	for _, c := range []struct {
		name   string
		want   Check
		events []event
	}{
		{"an acknowledged message is gone", Lost, trial(stored(0, "a", 0, 0)[:2])},
		{"a message that was seen is gone", Lost, trial(list(unknown(0), read("reader", 0, "a", 0, 0)))},
		{"a group misses a message", Lost, trial(list(write(0, "a", 0, 0), read(final, 0, "a", 0, 0)))},
		{"a group skips a stored write of unknown outcome", Lost, trial(
			list(unknown(0), read(final, 0, "a", 0, 0), cursor(history.Gain, "m1", 1)), stored(1, "a", 0, 1))},
		{"it skips one that ends a partition", Lost, trial(list(unknown(0), read(final, 0, "a", 0, 0)))},
		{"it skips one that is read only later", Lost, append(trial(list(unknown(0), cursor(history.Gain, "m1", 1)), stored(1, "a", 0, 1)[:2]),
			at(time.Hour, read(final, 0, "a", 0, 0)), at(time.Hour, read(final, 1, "a", 0, 1)))},
		{"retention takes the newest", Lost, trial(list(churn(write(0, "a", 0, 0)), churn(write(1, "a", 0, 1)), churn(read(final, 0, "a", 0, 0))))},
		{"retention leaves too little", Lost, trial(list(churn(write(0, "a", 0, 0)), churn(write(1, "a", 0, 1)), small))},
		{"retention takes everything", Lost, trial(list(churn(write(0, "a", 0, 0))))},
		{"a retry is stored again", Duplicated, trial(stored(0, "a", 0, 0), list(read(final, 0, "a", 0, 1)))},
		{"a partition swaps two messages", Reordered, trial(stored(1, "a", 0, 0), stored(0, "b", 0, 1))},
		{"a write of unknown outcome follows a later one", Reordered, trial(
			stored(1, "a", 0, 0), list(unknown(0)), stored(0, "a", 0, 1)[1:])},
		{"a partition swaps two well after a resize", Reordered, trial(
			list(resize), stored(2, "a", 0, 0), stored(1, "b", 0, 1))},
		{"a resize swaps two of one key", Reordered, trial(list(resize,
			early(write(0, "a", 0, 1)), write(1, "a", 0, 0), read(final, 1, "a", 0, 0), read(final, 0, "a", 0, 1),
			cursor(history.Gain, "m2", 1), read("m2", 0, "a", 0, 1), read("m1", 1, "a", 0, 0)))},
		{"a group reads past a resize too soon", Reordered, trial(list(resize), stored(1, "a", 1, 0), stored(0, "a", 0, 0))},
		{"a reader goes back", Reordered, trial(stored(0, "a", 0, 0), list(read(final, 0, "a", 0, 0)))},
		{"nobody wrote it", Invented, trial(list(read(final, 5, "a", 0, 0)))},
		{"its bytes have changed", Invented, trial(stored(0, "a", 0, 0), list(altered))},
		{"readers disagree", TwoValues, trial(list(unknown(0), unknown(1),
			read("reader", 0, "a", 0, 0), read(final, 1, "a", 0, 0), read(final, 0, "a", 1, 0)))},
		{"copies disagree", TwoValues, trial(list(audit("t", 7, 8, 7)))},
		{"a refused write is read", FailedWrite, trial(list(ending(history.Failed, write(0, "a", 0, -1)), read(final, 0, "a", 0, 0)))},
		{"a confirmed commit is forgotten", CursorWentBack, trial(held(0), list(cursor(history.Gain, "m2", 3)))},
		{"it is forgotten at a handover to an old member", CursorWentBack, trial(held(0),
			list(early(cursor(history.Gain, "m2", 3)), cursor(history.Commit, "m2", 6)))},
		{"it is forgotten at a handover to a new member", CursorWentBack, trial(held(0),
			list(event{Op: history.Gain, Actor: "m2", Group: "g", Topic: "t", Offset: 3, Start: 1500 * time.Millisecond}))},
		{"a cursor that was seen is gone", CursorWentBack, trial(list(cursor(history.Gain, "m1", 5), cursor(history.Gain, "m2", -1)))},
		{"a member's own commit is forgotten", CursorWentBack, trial(held(0), list(early(cursor(history.Gain, "m1", 3))))},
		{"a ledger is a copy short", MissingCopies, trial(list(audit("t", 7, 7)))},
		{"a single copy is gone", MissingCopies, trial(list(audit("synced-1")))},
		{"a whole copy is damaged", HiddenDamage, trial(list(ending(history.Failed, audit("t", 7, 7, 7))))},
		{"there was no audit", MissingCopies, without(history.Audit, trial())},
		{"a wait never ends", NoProgress, trial(list(ending(history.Failed, event{Op: history.Await})))},
		{"a reader breaks down", NoProgress, trial(list(ending(history.Failed, event{Op: history.Poll})))},
		{"a producer never resumes", NoProgress, trial(list(ending(history.Unknown, stuck)))},
		{"nothing was healed", NoProgress, without(history.Healed, trial())},
		{"the default topic has a gap", Gap, trial(list(gap("t", expired)))},
		{"another topic has a loss", Gap, trial(list(gap("churn", "lost")))},
		{"a reader skips an offset", Gap, trial(stored(0, "a", 0, 1))},
		{"most writes are unanswered", TooFewWrites, trial(list(unknown(0), unknown(1), unknown(2)))},
		{"there are no writes", TooFewWrites, without(history.Read, without(history.Write, trial()))},
		{"a fault had no effect", Unconfirmed, trial(list(ending(history.Unknown, event{Op: history.Fault})))},
	} {
		t.Run(c.name, func(t *testing.T) {
			if got := judged(c.events); !slices.ContainsFunc(got, func(v Violation) bool { return v.Check == c.want }) {
				t.Errorf("got %v, want %q among them", got, c.want)
			}
		})
	}
}
