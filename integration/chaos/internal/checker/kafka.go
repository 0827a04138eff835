package checker

import (
	"slices"

	"github.com/quire-mq/quire/integration/chaos/internal/history"
)

// byKafkaMember reports whether an event is that of a Kafka group's member.
func (j *judge) byKafkaMember(e *history.Event) bool {
	return slices.Contains(j.rules.KafkaGroups, e.Group)
}

// onlyGaps reports whether every offset from one up to another is in a gap that the final reader was told of. Kafka's
// clients are taken past those without a word.
func (r finalState) onlyGaps(from, next int64) bool {
	for _, g := range r.losses {
		if covers(g, from) {
			from = g.Next
		}
	}
	return from >= next
}

// kafkaCursors checks that no member of a Kafka group finds a cursor below the last commit that was confirmed before
// it asked. A Kafka commit may move a cursor back, so the member may find the offset of any commit that can have been
// applied after that one.
func (j *judge) kafkaCursors() {
	commits := make(map[groupPartition][]*history.Event)
	for c := range j.all(history.Commit) {
		key := groupPartition{c.Group, partitionOf(c)}
		commits[key] = append(commits[key], c)
	}
	for gain := range j.all(history.Gain) {
		if !j.byKafkaMember(gain) {
			continue
		}
		all := commits[groupPartition{gain.Group, partitionOf(gain)}]
		var last *history.Event
		for _, c := range all {
			if c.Outcome == history.Succeeded && c.End < gain.Start && !j.mayBeUndone(c, gain.End) {
				last = c
			}
		}
		movedBack := func(c *history.Event) bool {
			return c.Offset == gain.Offset && c.Start < gain.End && (c.Outcome == history.Unknown || c.End > last.Start)
		}
		if last != nil && gain.Offset < last.Offset && !slices.ContainsFunc(all, movedBack) {
			j.report(CursorWentBack, "%s gained %v at %.3fs, after %s's commit of %d at %.3fs",
				gain.Actor, placeOf(gain), gain.End.Seconds(), last.Actor, last.Offset, last.End.Seconds())
		}
	}
}
