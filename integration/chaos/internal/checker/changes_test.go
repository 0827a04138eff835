package checker

import (
	"slices"
	"testing"
	"time"

	"github.com/quire-mq/quire/integration/chaos/internal/history"
)

func TestObjectKeepsItsLastConfirmedChange(t *testing.T) {
	set := func(state string) event { return event{Op: history.Change, Key: "x", Note: state} }
	seen := func(state string) event { return event{Op: history.State, Key: "x", Note: state} }
	doubtful, refused := ending(history.Unknown, set("b")), ending(history.Failed, set("b"))
	first, undone := seen("new"), []Check{ChangeUndone}
	expectVerdicts(t, rules(), []verdictCase{
		{"changes in turn", list(first, set("a"), seen("a"), set("b"), seen("b")), nil},
		{"a change in doubt lands late", list(first, set("a"), doubtful, seen("a"), seen("b")), nil},
		{"a change is forgotten", list(first, set("a"), seen("new")), undone},
		{"a change comes again", list(first, set("a"), set("b"), seen("a")), undone},
		{"a change in doubt lands after a confirmed one", list(first, doubtful, set("c"), seen("b")), undone},
		{"a refused change lands", list(first, refused, seen("b")), undone},
		{"nobody made the change", list(first, seen("b")), undone},
		{"a restore goes back to its backup", list(first, set("a"), backup, set("b"), restoring, seen("a")), nil},
		{"it goes further", list(first, set("a"), backup, set("b"), restoring, seen("new")), undone},
		{"it does not go back", list(first, set("a"), backup, set("b"), restoring, seen("b")), undone},
		{"a change after it is forgotten", list(first, set("a"), backup, restoring, set("b"), seen("a")), undone},
	})
}

func TestWrongClockNeitherStampsNorExpires(t *testing.T) {
	stamped := func(at time.Duration) []event {
		events := stored(0, "a", 0, 0)
		events[2].Stamped = at
		return events
	}
	emptied := on("t", write(0, "a", 0, 0), fault("wrong-clock"), event{Op: history.Gap, Actor: final, Next: 1, Note: expired})
	expectVerdicts(t, rules(), []verdictCase{
		{"a time that is a little off", stamped(30 * time.Second), nil},
		{"days ahead", slices.Concat(list(fault("wrong-clock")), stamped(48*time.Hour)), []Check{WrongTime}},
		{"days behind", stamped(-48 * time.Hour), []Check{WrongTime}},
		{"a message expires", emptied, []Check{Lost, Gap}},
	})
}
