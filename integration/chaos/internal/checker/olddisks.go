package checker

import (
	"slices"

	"github.com/quire-mq/quire/integration/chaos/internal/history"
)

// withoutUntraceable returns a history without what a topic of one replica can lose unnoticed. If its bookie's disk goes
// back in time, only the partition's owner knows how long the open ledger was, and another fault may depose that owner.
//
// Writes that were acknowledged during such a fault become writes whose outcome is unknown. A reader
// that saw them may be past the partition's end, so from then on only the final reader counts.
func (j *judge) withoutUntraceable() []history.Event {
	var spans []*history.Event
	for old := range j.all(history.Fault) {
		// A last write with more than one wrong bit is taken for one that was never finished.
		goesBack := old.Actor == "old-disk" || old.Actor == "torn-write" && old.Bits > 1
		if goesBack && len(old.Bookies) > 0 && j.accompanied(old) {
			spans = append(spans, old)
		}
	}
	if len(spans) == 0 {
		return j.events
	}
	var events []history.Event
	for _, e := range j.events {
		within := func(old *history.Event) bool { return e.End >= old.Start && e.Start <= old.Confirmed }
		seen := e.Op == history.Read || e.Op == history.Gap || e.Op == history.Poll
		switch {
		case j.rules.Topics[e.Topic].Replicas != 1:
		case seen && e.Actor != history.FinalReader && e.End >= spans[0].Start:
			continue
		case e.Op == history.Write && e.Outcome == history.Succeeded && slices.ContainsFunc(spans, within):
			e.Outcome = history.Unknown
		}
		events = append(events, e)
	}
	return events
}

// accompanied reports whether another target had a fault between the start of one and its repair.
func (j *judge) accompanied(fault *history.Event) bool {
	repaired := j.repairAfter(fault.End)
	for other := range j.all(history.Fault) {
		if other.Key != fault.Key && other.End >= fault.Start && other.Start <= repaired {
			return true
		}
	}
	return false
}
