package checker

import (
	"math"
	"time"

	"github.com/quire-mq/quire/integration/chaos/internal/history"
)

// acknowledged reports whether a message was confirmed to its producer.
func (j *judge) acknowledged(id history.ID) bool {
	return j.writes[id] != nil && j.writes[id].Outcome == history.Succeeded
}

// receipted reports whether a message was acknowledged at the place that an event has it.
func (j *judge) receipted(e *history.Event) bool {
	return j.acknowledged(e.ID) && placeOf(j.writes[e.ID]) == placeOf(e)
}

// inDoubt reports whether a message's producer gave up on it without learning whether it was stored.
func (j *judge) inDoubt(id history.ID) bool {
	return j.writes[id] != nil && j.writes[id].Outcome == history.Unknown
}

// producerOrder checks that each partition has a producer's messages in the order
// sent, even those of unknown outcome. One that a resize has routed again may follow
// later ones of other keys.
//
// Only a reader's first sight of a message counts. One that is lost before it is
// acknowledged is stored again, but not its successor whose answer came first.
func (j *judge) producerOrder() {
	type stream struct {
		reader, producer string
		partition        partition
		key              string
	}
	newest, newestOfKey := make(map[stream]*history.Event), make(map[stream]*history.Event)
	type sight struct {
		reader string
		id     history.ID
	}
	changeovers, seen := j.changeovers(), make(map[sight]bool)
	for r := range j.all(history.Read) {
		if r.Group != "" || seen[sight{r.Actor, r.ID}] {
			continue
		}
		seen[sight{r.Actor, r.ID}] = true
		if !j.receipted(r) && !j.inDoubt(r.ID) {
			continue
		}
		follow := func(newest map[stream]*history.Event, key string, excused bool) {
			s := stream{r.Actor, r.ID.Producer, partitionOf(r), key}
			if before := newest[s]; before == nil || before.ID.Sequence <= r.ID.Sequence {
				newest[s] = r
			} else if !excused {
				j.report(Reordered, "%s follows %s", describe(r), describe(before))
			}
		}
		follow(newestOfKey, r.Key, false)
		follow(newest, "", changeovers.overlap(j.writes[r.ID]))
	}
}

// A changeover lasts from the start of a resize until a producer is known to route by
// its result: until a write that it began after the resize has been acknowledged.
type changeover struct{ start, resized, end time.Duration }

// changeovers holds each producer's.
type changeovers map[string][]changeover

func (j *judge) changeovers() changeovers {
	var resizes []changeover
	for f := range j.all(history.Fault) {
		// A restore may undo a resize, which routes messages again too.
		if f.Actor == "resize" || f.Actor == "restore" && len(resizes) > 0 {
			resizes = append(resizes, changeover{f.Start, f.End, math.MaxInt64})
		}
	}
	all := make(changeovers)
	for w := range j.succeeded(history.Write) {
		if w.Topic != j.rules.Topic {
			continue
		}
		if all[w.Actor] == nil {
			all[w.Actor] = append([]changeover{}, resizes...)
		}
		for i, c := range all[w.Actor] {
			if w.Start > c.resized {
				all[w.Actor][i].end = min(c.end, w.End)
			}
		}
	}
	return all
}

func (all changeovers) overlap(w *history.Event) bool {
	for _, c := range all[w.Actor] {
		if w.End >= c.start && w.Start <= c.end {
			return true
		}
	}
	return false
}
