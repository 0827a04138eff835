package checker

import (
	"slices"
	"time"

	"github.com/quire-mq/quire/integration/chaos/internal/history"
)

// groupDelivery checks that each group is given every message, and a producer's
// messages of one key in order, whichever partitions resizing has put them in. A
// group may repeat what it had not committed, so only first deliveries count.
func (j *judge) groupDelivery(topic string, groups []string) {
	type stream struct{ producer, key string }
	finished, mustDeliver := !j.stuck(), j.mustDeliver(topic)
	for _, group := range groups {
		given, last := make(map[history.ID]bool), make(map[stream]*history.Event)
		for r := range j.all(history.Read) {
			if r.Group != group || given[r.ID] {
				continue
			}
			given[r.ID] = true
			if !j.acknowledged(r.ID) {
				continue
			}
			s := stream{r.ID.Producer, r.Key}
			if before := last[s]; before != nil && before.ID.Sequence > r.ID.Sequence {
				j.report(Reordered, "for key %s, group %s got %s after %s", r.Key, group, describe(r), describe(before))
			}
			last[s] = r
		}
		for _, e := range mustDeliver {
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

// mustDeliver returns the writes and reads of messages that were stored when the groups and
// queues were told to catch up. A write whose outcome is unknown may land after that,
// but not if it lies before an acknowledged one or was read before the last of those.
func (j *judge) mustDeliver(topic string) (mustDeliver []*history.Event) {
	var latest time.Duration
	highest := make(map[partition]int64)
	for w := range j.succeeded(history.Write) {
		if p := partitionOf(w); w.Topic == topic {
			mustDeliver, latest, highest[p] = append(mustDeliver, w), w.End, max(highest[p], w.Offset)
		}
	}
	for r := range j.all(history.Read) {
		if r.Topic == topic && !j.acknowledged(r.ID) && (r.End < latest || r.Offset < highest[partitionOf(r)]) {
			mustDeliver = append(mustDeliver, r)
		}
	}
	// Whether a fault explains what is in a gap is checked for the topic.
	return slices.DeleteFunc(mustDeliver, func(e *history.Event) bool { return j.final[partitionOf(e)].lost(e.Offset) })
}

// A term is one member's hold on a partition, under one grant.
type term struct {
	gain *history.Event
	// commits holds only the confirmed ones.
	commits []*history.Event
}

// cursors checks that no member gains a partition below where an earlier term left it.
func (j *judge) cursors() {
	for _, terms := range j.terms() {
		for i, t := range terms {
			for _, earlier := range terms[:i] {
				if left := j.lastSurviving(earlier, t.gain.End); left != nil && left.Offset > max(t.gain.Offset, 0) && t.follows(earlier) {
					j.report(CursorWentBack, "%s gained %v at %.3fs, after %s's %s of %d at %.3fs",
						t.gain.Actor, placeOf(t.gain), t.gain.End.Seconds(), left.Actor, left.Op, left.Offset, left.End.Seconds())
					break
				}
			}
		}
	}
}

type groupPartition struct {
	group     string
	partition partition
}

// terms lists the terms of each cursor of Quire's own groups, in the order that their members heard of them.
func (j *judge) terms() map[groupPartition][]*term {
	all, current := make(map[groupPartition][]*term), make(map[stream]*term)
	for i := range j.events {
		e := &j.events[i]
		switch s := streamOf(e); {
		case j.byKafkaMember(e):
		case e.Op == history.Gain:
			c := groupPartition{e.Group, partitionOf(e)}
			current[s] = &term{gain: e}
			all[c] = append(all[c], current[s])
		case e.Op == history.Commit && e.Outcome == history.Succeeded && current[s] != nil:
			current[s].commits = append(current[s].commits, e)
		}
	}
	return all
}

// lastSurviving returns the last commit of a term, or else its gain, that no restore may have undone by a time.
func (j *judge) lastSurviving(t *term, at time.Duration) *history.Event {
	for _, commit := range slices.Backward(t.commits) {
		if !j.mayBeUndone(commit, at) {
			return commit
		}
	}
	if j.mayBeUndone(t.gain, at) {
		return nil
	}
	return t.gain
}

// follows reports whether t's grant is sure to be the later, given that it was heard
// of later. A grant can arrive when it has been superseded, but then it commits nothing.
func (t *term) follows(other *term) bool {
	return len(t.commits) > 0 || t.gain.Actor == other.gain.Actor || t.gain.Start > other.gain.End
}
