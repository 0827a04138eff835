package checker

import (
	"slices"
	"time"

	"github.com/quire-mq/quire/integration/chaos/internal/history"
)

// groupDelivery checks that each group is given every message, and a producer's
// messages of one key in order, whichever partitions resizing has put them in. A
// group may repeat what it had not committed, so only first deliveries count.
func (j *judge) groupDelivery() {
	type stream struct{ producer, key string }
	finished, owed := !j.stuck(), j.owed()
	for _, group := range j.rules.Groups {
		given, last := make(map[history.ID]bool), make(map[stream]*history.Event)
		for r := range j.all(history.Read) {
			if r.Group != group || given[r.ID] {
				continue
			}
			if given[r.ID] = true; !j.acknowledged(r.ID) {
				continue
			}
			s := stream{r.ID.Producer, r.Key}
			if before := last[s]; before != nil && before.ID.Sequence > r.ID.Sequence {
				j.report(Reordered, "for key %s, group %s got %s after %s", r.Key, group, describe(r), describe(before))
			}
			last[s] = r
		}
		for _, e := range owed {
			if finished && !given[e.ID] {
				j.report(Lost, "group %s never got %s", group, describe(e))
				given[e.ID] = true
			}
		}
	}
}

// stuck reports whether a wait never ended. The trial fails for that, and its groups
// and queues have not lost what they never reached.
func (j *judge) stuck() bool {
	return slices.ContainsFunc(j.events, func(e history.Event) bool { return e.Op == history.Await && e.Outcome == history.Failed })
}

// owed returns the writes and reads of messages that were stored when the groups and
// queues were told to catch up. A write whose outcome is unknown may land after that,
// but not if it lies before an acknowledged one or was read before the last of those.
func (j *judge) owed() (owed []*history.Event) {
	var latest time.Duration
	highest := make(map[partition]int64)
	for w := range j.succeeded(history.Write) {
		if p := partitionOf(w); w.Topic == j.rules.Topic {
			owed, latest, highest[p] = append(owed, w), w.End, max(highest[p], w.Offset)
		}
	}
	for r := range j.all(history.Read) {
		if r.Topic == j.rules.Topic && !j.acknowledged(r.ID) && (r.End < latest || r.Offset < highest[partitionOf(r)]) {
			owed = append(owed, r)
		}
	}
	// Whether a fault explains what is in a gap is checked for the topic.
	return slices.DeleteFunc(owed, func(e *history.Event) bool { return j.remains[partitionOf(e)].lost(e.Offset) })
}
