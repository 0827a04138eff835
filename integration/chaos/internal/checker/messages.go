package checker

import (
	"slices"
	"time"

	"github.com/quire-mq/quire/integration/chaos/internal/history"
)

// origins checks that whatever was read had been written, and not refused.
func (j *judge) origins() {
	for r := range j.all(history.Read, history.Work, history.Letter) {
		switch w := j.writes[r.ID]; {
		case w == nil || w.Topic != r.Topic || w.Key != r.Key || w.Sum != r.Sum:
			j.report(Invented, "nobody wrote %s", describe(r))
		case w.Outcome == history.Failed:
			j.report(FailedWrite, "%s had failed with %q", describe(r), w.Error)
		}
	}
}

// places checks that every receipt and read agree on one place for each message,
// and one message for each place. A message may come again only if it was lost
// before it had been acknowledged.
func (j *judge) places() {
	byPlace, byID := make(map[place]*history.Event), make(map[history.ID]*history.Event)
	for _, op := range []history.Op{history.Write, history.Read, history.Work, history.Letter} {
		for e := range j.succeeded(op) {
			if first := byPlace[placeOf(e)]; first == nil {
				byPlace[placeOf(e)] = e
			} else if first.ID != e.ID {
				j.report(TwoValues, "%s and %s", describe(first), describe(e))
			}
			if j.remains[partitionOf(e)].lost(e.Offset) && !j.receipted(e) {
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

// streams checks that each reader and member is given a partition's offsets one
// after another, from its start or from the cursor that came with it.
func (j *judge) streams() {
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
		case e.Offset < want:
			j.report(Reordered, "%s was given %v when it had reached %d", e.Actor, placeOf(e), want)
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
	for r := range j.all(history.Read) {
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
