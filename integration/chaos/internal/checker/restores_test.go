package checker

import (
	"slices"
	"testing"
	"time"

	"github.com/quire-mq/quire/integration/chaos/internal/history"
)

var backup, restoring = event{Op: history.Backup}, fault("restore")

// jump is a reader being told that a restore took the offsets from first up to 10.
func jump(reader string, first int64) event {
	return event{Op: history.Gap, Actor: reader, Topic: "t", Offset: first, Next: 10, Note: restored}
}

type verdictCase struct {
	name   string
	events []event
	want   []Check
}

func expectVerdicts(t *testing.T, rules Rules, cases []verdictCase) {
	t.Helper()
	for _, c := range cases {
		t.Run(c.name, func(t *testing.T) {
			if got := Judge(trial(c.events), rules).Violations; !slices.Equal(checksOf(got), c.want) {
				t.Errorf("got %v, want %q", got, c.want)
			}
		})
	}
}

func TestRestoreCostsOnlyMessagesSinceItsBackupAndSaysSo(t *testing.T) {
	sent, told := write(0, "a", 0, 0), jump(final, 0)
	expectVerdicts(t, rules(), []verdictCase{
		{"a message since the backup", list(backup, sent, restoring, told), nil},
		{"one before the backup", list(sent, backup, restoring, told), []Check{Lost}},
		{"one after the restore", list(backup, restoring, sent, told), []Check{Lost}},
		{"one between two restores", list(backup, restoring, sent, backup, restoring, told), []Check{Lost}},
		{"no gap", list(backup, sent, restoring), []Check{Lost}},
		{"a gap with no restore", list(backup, told), []Check{Gap}},
		{"a gap for another reason", on("t", backup, sent, restoring, missing(final)), []Check{Lost, Gap}},
		{"what retention had deleted", on("churn", sent, backup, restoring, missing(final)), nil},
		{"a loss that retention cannot explain", on("churn", backup, restoring, sent, missing(final)), []Check{Lost}},
		{"a producer's warning", on("t", backup, restoring, event{Op: history.Warning}), nil},
		{"a warning before the restore", on("t", backup, event{Op: history.Warning}, restoring), []Check{Gap}},
		{"an offset that is given again", slices.Concat(list(backup, sent, restoring), stored(1, "a", 0, 0)), []Check{TwoValues, Lost}},
	})
}

func TestRestorePutsCursorsBackToItsBackupAndNoFurther(t *testing.T) {
	gain := func(offset int64) event { return cursor(history.Gain, "m2", offset) }
	before := slices.Concat(held(0), list(backup, cursor(history.Commit, "m1", 8)))
	expectVerdicts(t, rules(), []verdictCase{
		{"to the backup", slices.Concat(before, list(restoring, gain(5))), nil},
		{"further", slices.Concat(before, list(restoring, gain(4))), []Check{CursorWentBack}},
		{"before the restore", slices.Concat(before, list(gain(5), restoring)), []Check{CursorWentBack}},
		{"after it", slices.Concat(list(backup, restoring), held(0), list(gain(4))), []Check{CursorWentBack}},
	})
}

func TestRestoreHasQueuesRepeatOnlyWhatTheyHandledSinceItsBackup(t *testing.T) {
	job := func(op history.Op) event {
		e := message(op, "w", 0, "a", 0, 0)
		e.Queue, e.Attempt, e.Note = "q", 1, history.Ack
		return e
	}
	sent, done := stored(0, "a", 0, 0), list(job(history.Work), job(history.Settle))
	withQueue := rules()
	withQueue.Queues = []Queue{{Name: "q", Lease: time.Second, MaxAttempts: 4}}
	// The queue must finish the message that ends every history too.
	last := slices.Clone(done)
	for i := range last {
		last[i].ID.Sequence, last[i].Key, last[i].Partition = 99, "z", 9
	}
	expectVerdicts(t, withQueue, []verdictCase{
		{"a job since the backup", slices.Concat(sent, list(backup), done, list(restoring), done, last), nil},
		{"a job before it", slices.Concat(sent, done, list(backup, restoring), done, last), []Check{AckUndone}},
		{"a job after the restore", slices.Concat(list(backup, restoring), sent, done, done, last), []Check{AckUndone}},
		{"a job that is not repeated", slices.Concat(sent, list(backup), done, list(restoring), last), []Check{Unfinished}},
		{"a job that is never done", slices.Concat(sent, list(backup, restoring), last), []Check{Unfinished}},
		{"a job that the restore took", slices.Concat(list(backup, sent[0], restoring, jump(final, 0)), last), nil},
	})
}

func TestGapAmongDeadLettersFollowsTheLettersRead(t *testing.T) {
	letter := message(history.Letter, "reader", 0, "a", 0, 0)
	letter.Queue = "q"
	before := slices.Concat(stored(0, "a", 0, 0), list(letter, backup, restoring))
	expectVerdicts(t, rules(), []verdictCase{
		{"after the one letter", slices.Concat(before, on("q.dead", jump("reader", 1))), nil},
		{"past another", slices.Concat(before, on("q.dead", jump("reader", 2))), []Check{Gap}},
	})
}

func TestRestoreThatUndoesAResizeLetsOnlyOtherKeysPass(t *testing.T) {
	passed := func(key string) []event {
		return slices.Concat(stored(1, "a", 0, 0), list(backup, restoring, early(write(0, key, 0, 1))), stored(0, key, 0, 1)[1:])
	}
	// The changeover of the resize itself ends with the first of these, before the late write begins.
	resized := slices.Concat(list(resize), stored(-1, "c", 1, 0))
	late := func(events []event) []event {
		for i, e := range events {
			if e.Op == history.Write && e.ID.Sequence == 0 {
				events[i].Start = 4500 * time.Millisecond
			}
		}
		return events
	}
	expectVerdicts(t, rules(), []verdictCase{
		{"another key", late(slices.Concat(resized, passed("b"))), nil},
		{"the same key", late(slices.Concat(resized, passed("a"))), []Check{Reordered}},
		{"no resize", passed("b"), []Check{Reordered}},
	})
}
