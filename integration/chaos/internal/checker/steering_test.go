package checker

import (
	"slices"
	"testing"

	"github.com/quire-mq/quire/integration/chaos/internal/history"
)

// steer is a call on the queue, or on message 0.
func steer(name string) []event {
	return list(event{Op: history.Steer, Queue: "q", Topic: "t", Note: name})
}

func TestEachSteeringRuleCatchesItsHistoryAndNoOther(t *testing.T) {
	q := ordered()
	q.Steered = true
	postponed, dead := try(0, 1, history.Postpone), slices.Concat(try(0, 1, reject), letter(1, reject))
	pausedFirst := func(between ...event) []event {
		return trial(steer(history.Pause), between, stored(0, "a", 0, 0), changed(try(0, 1, ack), func(e *event) { e.Start = 0 }),
			steer(history.Resume), changed(try(99, 1, ack), func(e *event) { e.Key, e.Partition, e.Offset = "z", 9, 0 }))
	}
	for name, c := range map[string]struct {
		want   Check
		events []event
	}{
		"a job is discarded":               {"", thenTheNext(postponed, steer(history.DiscardJob))},
		"a job is retried":                 {"", thenTheNext(postponed, steer(history.RetryJob), try(0, 2, ack))},
		"a letter is redriven":             {"", thenTheNext(dead, steer(history.RedriveJob), try(0, 1, ack))},
		"a queue is purged":                {"", worked(postponed, steer(history.Purge))},
		"a discard in doubt has no effect": {"", thenTheNext(unanswered(steer(history.DiscardJob)), try(0, 1, ack))},
		"a job runs after a resume":        {"", pausedFirst(steer(history.Resume)...)},
		"a job runs during a pause":        {SteeredWrongly, pausedFirst()},
		"a job vanishes":                   {Unfinished, worked(try(0, 1, ack))},
		"a refused discard drops its job":  {Unfinished, worked(try(0, 1, history.Postpone), refused(steer(history.DiscardJob)))},
		"a discarded job is acked":         {SteeredWrongly, thenTheNext(steer(history.DiscardJob), try(0, 1, ack))},
		"a purged job is acked":            {SteeredWrongly, worked(steer(history.Purge), try(0, 1, ack))},
		"a postponed job runs by itself":   {SteeredWrongly, thenTheNext(postponed, try(0, 2, ack))},
		"a redriven letter never returns":  {SteeredWrongly, thenTheNext(dead, steer(history.RedriveJob))},
		"a key goes on before its discard": {KeyOvertaken, worked(postponed, try(1, 1, ack), steer(history.DiscardJob))},
		"a letter returns with no redrive": {Duplicated, thenTheNext(dead, dead)},
	} {
		violations := judgedAs(q, c.events)
		caught := slices.ContainsFunc(violations, func(v Violation) bool { return v.Check == c.want })
		if c.want == "" && len(violations) > 0 || c.want != "" && !caught {
			t.Errorf("%s: got %v, want %q", name, violations, c.want)
		}
	}
}
