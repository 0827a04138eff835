package checker

import (
	"math"
	"slices"
	"time"

	"github.com/quire-mq/quire/integration/chaos/internal/history"
)

// readsWereWritten checks that whatever was read had been written, and not refused.
func (j *judge) readsWereWritten() {
	for r := range j.all(history.Read, history.Work, history.Letter) {
		switch w := j.writes[r.ID]; {
		case w == nil || w.Topic != r.Topic || w.Key != r.Key || w.Sum != r.Sum || w.Tombstone != r.Tombstone:
			j.report(Invented, "nobody wrote %s", describe(r))
		case w.Outcome == history.Failed:
			j.report(FailedWrite, "%s had failed with %q", describe(r), w.Error)
		}
	}
}

// uniquePlaces checks that every receipt and read agree on one place for each message,
// and one message for each place. A message may come again only if it was lost
// before it had been acknowledged.
func (j *judge) uniquePlaces() {
	byPlace, byID := make(map[place]*history.Event), make(map[history.ID]*history.Event)
	for _, op := range []history.Op{history.Write, history.Send, history.Read, history.Work, history.Letter} {
		for e := range j.succeeded(op) {
			if first := byPlace[placeOf(e)]; first == nil {
				byPlace[placeOf(e)] = e
			} else if first.ID != e.ID {
				j.report(TwoValues, "%s and %s", describe(first), describe(e))
			}
			if j.final[partitionOf(e)].lost(e.Offset) && !j.receipted(e) {
				continue
			}
			if first := byID[e.ID]; first == nil {
				byID[e.ID] = e
			} else if placeOf(first) != placeOf(e) {
				j.report(Duplicated, "%s and %s", describe(first), describe(e))
			}
		}
	}
}

// contiguousReads checks that each reader and member is given a partition's offsets one
// after another, from its start or from the cursor that came with it.
func (j *judge) contiguousReads() {
	next := make(map[stream]int64)
	for i := range j.events {
		e := &j.events[i]
		s := streamOf(e)
		if e.Op == history.Gain {
			next[s] = max(e.Offset, 0)
		}
		if e.Op == history.Letter {
			// A letter's place is that of its origin, so it is only counted.
			next[stream{e.Actor, partition{topic: e.Queue + history.DeadSuffix}}]++
		}
		if e.Op != history.Read && e.Op != history.Gap {
			continue
		}
		switch want, begun := next[s]; {
		case !begun && j.rules.Topics[e.Topic].RetentionBytes > 0:
		case j.isTransactional(e) && e.Group != "": // A copier goes back after an abort, and is judged by its copies.
		case e.Offset < want:
			j.report(Reordered, "%s was given %v when it had reached %d", e.Actor, placeOf(e), want)
		case j.isCompacted(e): // The model of compaction judges what was passed over.
		case j.isTransactional(e): // So does that of transactions.
		case j.byKafkaMember(e) && j.final[s.partition].onlyGaps(want, e.Offset):
		case e.Offset > want:
			j.report(Gap, "%s was taken from %d to %v without a word", e.Actor, want, placeOf(e))
		}
		next[s] = max(e.Offset+1, e.Next)
	}
}

// clockSlack is how far from the true time a message may be stamped. Wrong clocks are off by days.
const clockSlack = time.Minute

// appendTimes checks that each message has a time from between its send and its read, since retention goes by that.
func (j *judge) appendTimes() {
	kafkaCopiers := j.rules.Transactions.KafkaCopiers
	for r := range j.all(history.Read) {
		if j.byKafkaMember(r) || r.Actor == history.KafkaReader || r.Group != "" && r.Group == kafkaCopiers {
			continue // Kafka's protocol has only the producer's timestamp.
		}
		if w := j.writes[r.ID]; w != nil && (r.Stamped < w.Start-clockSlack || r.Stamped > r.End+clockSlack) {
			j.report(WrongTime, "%s was sent at %.3fs, and has the time %v", describe(r), w.Start.Seconds(), r.Stamped)
		}
	}
}

// copies checks that every ledger has its replicas, and that they are sound and alike.
func (j *judge) copies() {
	audited := false
	for a := range j.all(history.Audit) {
		audited = true
		if a.Outcome == history.Failed {
			j.report(HiddenDamage, "ledger %d of %v: %s", a.Ledger, partitionOf(a), a.Error)
		} else if len(a.Copies) < j.rules.Topics[a.Topic].Replicas {
			j.report(MissingCopies, "ledger %d of %v has %d whole copies: %s", a.Ledger, partitionOf(a), len(a.Copies), a.Note)
		}
		if len(slices.Compact(slices.Clone(a.Copies))) > 1 {
			j.report(TwoValues, "the copies of ledger %d of %v differ", a.Ledger, partitionOf(a))
		}
	}
	if !audited {
		j.report(MissingCopies, "no ledger could be audited")
	}
}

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
// Only a reader's first read of a message counts. One that is lost before it is
// acknowledged is stored again, but not its successor whose answer came first.
func (j *judge) producerOrder() {
	type stream struct {
		reader, producer string
		partition        partition
		key              string
	}
	newest, newestOfKey := make(map[stream]*history.Event), make(map[stream]*history.Event)
	type readerMessage struct {
		reader string
		id     history.ID
	}
	resizeWindows, seen := j.resizeWindows(), make(map[readerMessage]bool)
	for r := range j.all(history.Read) {
		if r.Group != "" || seen[readerMessage{r.Actor, r.ID}] {
			continue
		}
		seen[readerMessage{r.Actor, r.ID}] = true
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
		follow(newest, "", resizeWindows.overlap(j.writes[r.ID]))
	}
}

// A resizeWindow lasts from the start of a resize until a producer is known to route by
// its result: until a write that it began after the resize has been acknowledged.
type resizeWindow struct{ start, resized, end time.Duration }

// resizeWindows holds the windows by producer.
type resizeWindows map[string][]resizeWindow

func (j *judge) resizeWindows() resizeWindows {
	var resizes []resizeWindow
	for f := range j.all(history.Fault) {
		// A restore may undo a resize, which routes messages again too.
		if f.Actor == "resize" || f.Actor == "restore" && len(resizes) > 0 {
			resizes = append(resizes, resizeWindow{f.Start, f.End, math.MaxInt64})
		}
	}
	all := make(resizeWindows)
	for w := range j.succeeded(history.Write) {
		if w.Topic != j.rules.Topic {
			continue
		}
		if all[w.Actor] == nil {
			all[w.Actor] = append([]resizeWindow{}, resizes...)
		}
		for i, c := range all[w.Actor] {
			if w.Start > c.resized {
				all[w.Actor][i].end = min(c.end, w.End)
			}
		}
	}
	return all
}

func (all resizeWindows) overlap(w *history.Event) bool {
	for _, c := range all[w.Actor] {
		if w.End >= c.start && w.Start <= c.end {
			return true
		}
	}
	return false
}
