package checker

import (
	"slices"
	"testing"
	"time"

	"github.com/quire-mq/quire/integration/chaos/internal/history"
)

// judgedAsKafka judges a history in which the group "g" is a Kafka group.
func judgedAsKafka(events []event) []Violation {
	r := rules()
	r.KafkaTopic, r.KafkaGroups, r.Groups = r.Topic, r.Groups, nil
	return Judge(events, r).Violations
}

// restoreWithGap is a restore that leaves a gap from offset 1 up to 100, of which only the final reader is told.
var restoreWithGap = list(event{Op: history.Backup}, event{Op: history.Fault, Actor: "restore"},
	event{Op: history.Gap, Actor: final, Topic: "t", Offset: 1, Next: 100, Note: restored})

func TestWhatKafkaClientsArePromisedLessOfPasses(t *testing.T) {
	commit := func(offset int64) event { return cursor(history.Commit, "m1", offset) }
	gain := cursor(history.Gain, "m2", 3)
	stamped := stored(0, "a", 0, 0)
	stamped[1].Stamped = -time.Hour
	for name, events := range map[string][]event{
		"a member is taken past a gap":            trial(stored(0, "a", 0, 0), restoreWithGap, stored(1, "a", 0, 100)),
		"a commit of unknown outcome comes late":  trial(list(ending(history.Unknown, commit(3)), commit(5), gain)),
		"a later commit moves the cursor back":    trial(list(commit(5), commit(3), gain)),
		"a member asks before a commit is made":   trial(list(commit(5), early(gain))),
		"a restore undoes a commit":               trial(list(commit(3), restoreWithGap[0], commit(5), restoreWithGap[1], gain)),
		"a member's message has no time to check": trial(stamped),
	} {
		if violations := judgedAsKafka(events); len(violations) > 0 {
			t.Errorf("%s: %v", name, violations)
		}
	}
}

func TestEachCheckOfKafkaClientsCatchesItsHistory(t *testing.T) {
	commit := func(offset int64) event { return cursor(history.Commit, "m1", offset) }
	gain := func(offset int64) event { return cursor(history.Gain, "m2", offset) }
	unseen := list(write(1, "a", 0, 100), read(final, 1, "a", 0, 100))
	for _, c := range []struct {
		name   string
		want   Check
		events []event
	}{
		{"a group misses a message", Lost, trial(list(write(0, "a", 0, 0), read(final, 0, "a", 0, 0)))},
		{"a member skips where there is no gap", Gap, trial(list(write(0, "a", 0, 0), read(final, 0, "a", 0, 0)), stored(1, "a", 0, 1))},
		{"a member skips more than the gap", Gap, trial(stored(0, "a", 0, 0), restoreWithGap, unseen, stored(2, "a", 0, 101))},
		{"a member goes back", Reordered, trial(stored(0, "a", 0, 0), list(read("m1", 0, "a", 0, 0)))},
		{"a confirmed commit is forgotten", CursorWentBack, trial(list(commit(3), commit(5), gain(3)))},
		{"every commit is forgotten", CursorWentBack, trial(list(commit(5), gain(-1)))},
		{"a cursor goes back to where no commit put it", CursorWentBack, trial(list(ending(history.Unknown, commit(3)), commit(5), gain(4)))},
		{"a restore undoes a commit from before its backup", CursorWentBack, trial(list(commit(3), commit(5), restoreWithGap[0], restoreWithGap[1], gain(3)))},
	} {
		t.Run(c.name, func(t *testing.T) {
			if got := judgedAsKafka(c.events); !slices.ContainsFunc(got, func(v Violation) bool { return v.Check == c.want }) {
				t.Errorf("got %v, want %q among them", got, c.want)
			}
		})
	}
}

func TestATrialWithoutWritesToTheKafkaTopicProvesTooLittle(t *testing.T) {
	r := rules()
	r.KafkaTopic = "events"
	if got := Judge(trial(), r).Violations; len(got) != 1 || got[0].Check != TooFewWrites {
		t.Errorf("got %v, want only %q", got, TooFewWrites)
	}
}
