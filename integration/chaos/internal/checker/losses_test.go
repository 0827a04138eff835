package checker

import (
	"slices"
	"testing"
	"time"

	"github.com/quire-mq/quire/integration/chaos/internal/history"
)

func fault(kind string, bookies ...string) event {
	return event{Op: history.Fault, Actor: kind, Bookies: bookies}
}

// on moves events to a topic.
func on(topic string, events ...event) []event {
	events = slices.Clone(events)
	for i := range events {
		events[i].Topic = topic
	}
	return events
}

// missing is a reader being told that the offsets below 10 are lost.
func missing(reader string) event { return event{Op: history.Gap, Actor: reader, Next: 10, Note: lost} }

func checksOf(violations []Violation) (checks []Check) {
	for _, v := range violations {
		checks = append(checks, v.Check)
	}
	return checks
}

// Events are a second apart, so the sync window spans two of them.
func TestLossNeedsAGapAndAFaultThatExplainsIt(t *testing.T) {
	sent, told, idle := write(0, "a", 0, 0), missing(final), event{Op: history.Await}
	repaired := event{Op: history.Repaired}
	cut, otherCut, blackout := fault("power-cut", "b1"), fault("power-cut", "b2"), fault("blackout", "b1", "b2", "b3")
	wipe, flip := fault("wipe", "b1"), fault("flip-bits", "b1")
	excused, unexplained, causeless := []Check(nil), []Check{Lost}, []Check{Lost, Gap}

	for _, c := range []struct {
		name, topic string
		events      []event
		want        []Check
	}{
		{"a power cut in the window", "buffered-1", list(sent, idle, cut, told), excused},
		{"a blackout in the window", "buffered-1", list(sent, blackout, told), excused},
		{"a power cut after the window", "buffered-1", list(sent, idle, idle, cut, told), unexplained},
		{"a power cut before the send", "buffered-1", list(cut, sent, told), unexplained},
		{"a power cut of no bookie", "buffered-1", list(sent, fault("power-cut"), told), causeless},
		{"a power cut and no gap", "buffered-1", list(sent, cut), unexplained},
		{"a gap that only another reader got", "buffered-1", list(sent, cut, missing("reader")), unexplained},
		{"a gap elsewhere", "buffered-1", list(write(0, "a", 0, 10), cut, told), unexplained},
		{"a wipe long after", "buffered-1", list(sent, idle, idle, idle, wipe, told), excused},
		{"faults that spare the disk", "buffered-1", list(sent,
			fault("kill", "b1"), fault("pause", "b1"), fault("partition", "b1"), fault("restart", "b1"), fault("full-disk", "b1"), told), causeless},
		{"a kill in the window", "buffered-1", list(sent, fault("kill", "b1"), told), causeless},

		{"a wipe", "synced-1", list(sent, wipe, told), excused},
		{"a shortened file", "synced-1", list(sent, fault("shorten", "b1"), told), excused},
		{"an old disk", "synced-1", list(sent, fault("old-disk", "b1"), told), excused},
		{"a damaged last write", "synced-1", list(sent, fault("torn-write", "b1"), told), excused},
		{"a damaged last write and no gap", "synced-1", list(sent, fault("torn-write", "b1")), unexplained},
		{"flipped bits", "synced-1", list(sent, flip, repaired, told), excused},
		{"flipped bits that are not yet found", "synced-1", list(flip, sent, repaired, told), excused},
		{"flipped bits that were repaired", "synced-1", list(flip, repaired, sent, told), unexplained},
		{"a wipe before the send", "synced-1", list(wipe, sent, told), unexplained},
		{"a wiped metastore node", "synced-1", list(sent, fault("wipe"), told), causeless},
		{"a blackout", "synced-1", list(sent, blackout, told), causeless},

		{"a blackout", "buffered-3", list(sent, blackout, told), excused},
		{"two power cuts", "buffered-3", list(sent, cut, otherCut, told), excused},
		{"a power cut and another's wipe", "buffered-3", list(sent, otherCut, idle, idle, wipe, told), excused},
		{"one power cut", "buffered-3", list(sent, cut, told), causeless},
		{"two power cuts of one bookie", "buffered-3", list(sent, cut, cut, told), causeless},
		{"a power cut and its own wipe", "buffered-3", list(sent, cut, wipe, told), causeless},
		{"a second power cut after the window", "buffered-3", list(sent, cut, idle, otherCut, told), unexplained},
		{"two wipes in turn", "buffered-3", list(sent, wipe, repaired, fault("wipe", "b2"), told), causeless},

		{"everything", "t", list(sent, blackout, wipe, told), causeless},
	} {
		t.Run(c.topic+", "+c.name, func(t *testing.T) {
			result := Judge(trial(on(c.topic, c.events...)), rules())
			if !slices.Equal(checksOf(result.Violations), c.want) || (result.Excused[c.topic] == 1) != (c.want == nil) {
				t.Errorf("got %v, want the violations %q", result, c.want)
			}
		})
	}
}

func TestWhatMayFollowALoss(t *testing.T) {
	cut, told, warning := fault("power-cut", "b1"), missing(final), event{Op: history.Warning}
	// A reader sees two messages before their producer has an answer.
	seen := list(read("reader", 0, "a", 0, 0), read("reader", 1, "a", 0, 1))
	again := list(
		event{Op: history.Gap, Actor: "reader", Offset: 2, Next: 10, Note: lost}, read("reader", 0, "a", 0, 10), read("reader", 1, "a", 0, 11),
		told, read(final, 0, "a", 0, 10), read(final, 1, "a", 0, 11))

	for _, c := range []struct {
		name   string
		events []event
		want   []Check
	}{
		{"a gap that holds nothing", list(cut, told), nil},
		{"a gap with no fault", list(told), []Check{Gap}},
		{"a gap before its fault", list(told, cut), []Check{Gap}},
		{"a gap for another reason", list(cut, event{Op: history.Gap, Actor: final, Next: 10, Note: expired}), []Check{Gap}},
		{"a warning", list(cut, warning), nil},
		{"a warning with no fault", list(warning), []Check{Gap}},
		{"a jump with no gap", list(cut, write(0, "a", 0, 10), read(final, 0, "a", 0, 10)), []Check{Gap}},
		{"a lost message's offset is given again", list(write(0, "a", 0, 0), cut, write(1, "a", 0, 0), read(final, 1, "a", 0, 0)), []Check{TwoValues}},
		{"an offset in a gap is given", list(cut, missing("reader"), write(0, "a", 0, 0), read(final, 0, "a", 0, 0)), []Check{ReusedOffset}},
		{
			"unanswered messages are stored again",
			slices.Concat(seen, list(cut, early(write(0, "a", 0, 10)), early(write(1, "a", 0, 11))), again), nil,
		},
		{
			"one is stored again, whose successor was answered and lost",
			slices.Concat(seen, list(cut, early(write(0, "a", 0, 10)), early(write(1, "a", 0, 1))), again[:2], again[3:5]), nil,
		},
		{
			"two are stored again the wrong way round",
			slices.Concat(seen, list(cut, early(write(0, "a", 0, 11)), early(write(1, "a", 0, 10)),
				told, read(final, 1, "a", 0, 10), read(final, 0, "a", 0, 11))), []Check{Reordered},
		},
		{
			"an acknowledged one is stored again",
			slices.Concat(seen, list(early(write(0, "a", 0, 0)), cut, early(write(1, "a", 0, 11))), again), []Check{Duplicated},
		},
	} {
		t.Run(c.name, func(t *testing.T) {
			if got := judged(trial(on("buffered-1", c.events...))); !slices.Equal(checksOf(got), c.want) {
				t.Errorf("got %v, want %q", got, c.want)
			}
		})
	}
}

func TestOldDiskHidesALossOnlyOfASingleCopyWhoseOwnerMayHaveGone(t *testing.T) {
	old, kill := fault("old-disk", "b1"), fault("kill")
	old.Key, old.Start, kill.Key = "b1", 1500*time.Millisecond, "broker1"
	idle, repaired := event{Op: history.Await}, event{Op: history.Repaired}
	sent, again := write(0, "a", 0, 0), list(write(1, "a", 0, 0), read(final, 1, "a", 0, 0))
	single := func(events ...event) []event { return on("synced-1", slices.Concat(events, again)...) }
	torn := func(bits int) event {
		e := old
		e.Actor, e.Bits = "torn-write", bits
		return e
	}
	reused := []Check{TwoValues}
	expectVerdicts(t, rules(), []verdictCase{
		{"sent after the copy", single(idle, sent, read("reader", 0, "a", 0, 0), kill, old, repaired), nil},
		{"a last write with two wrong bits", single(idle, sent, kill, torn(2), repaired), nil},
		{"a last write with one", single(idle, sent, kill, torn(1), repaired), reused},
		{"sent before it", single(sent, idle, kill, old, repaired), reused},
		{"sent after the disk was put back", single(idle, kill, old, repaired, sent), reused},
		{"no other fault", single(idle, sent, old, repaired), reused},
		{"another fault after the repair", single(idle, sent, old, repaired, kill), reused},
		{"three replicas", on("buffered-3", single(idle, sent, kill, old, repaired)...), reused},
	})
}
