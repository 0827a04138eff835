package checker

import (
	"slices"

	"github.com/quire-mq/quire/integration/chaos/internal/history"
)

// The reasons for a gap.
const (
	expired  = "expired"
	lost     = "lost"
	restored = "restored"
)

// A remnant is what the final reader found of a partition.
type remnant struct {
	// reads are those since retention last overtook it.
	reads []*history.Event
	// losses are the gaps that it was told are lost, to a fault or to a restore.
	losses []*history.Event
}

func (j *judge) findRemains() map[partition]remnant {
	remains := make(map[partition]remnant)
	for i := range j.events {
		e := &j.events[i]
		if e.Actor != history.FinalReader {
			continue
		}
		r := remains[partitionOf(e)]
		switch {
		case e.Op == history.Read:
			r.reads = append(r.reads, e)
		case e.Op == history.Gap && e.Note == expired:
			r.reads = nil
		case e.Op == history.Gap:
			r.losses = append(r.losses, e)
		}
		remains[partitionOf(e)] = r
	}
	return remains
}

func (r remnant) lost(offset int64) bool {
	return slices.ContainsFunc(r.losses, func(g *history.Event) bool { return covers(g, offset) })
}

func covers(gap *history.Event, offset int64) bool { return gap.Offset <= offset && offset < gap.Next }

// retired reports whether a message is older than all that retention has left.
func (j *judge) retired(e *history.Event) bool {
	left := j.remains[partitionOf(e)].reads
	return j.rules.Topics[e.Topic].RetentionBytes > 0 && len(left) > 0 && e.Offset < left[0].Offset
}

// survival checks that all that was acknowledged, or that anybody saw, is there at
// the end, has expired, or was lost to a fault and is reported so.
func (j *judge) survival() {
	settled := make(map[place]bool)
	for _, r := range j.remains {
		for _, e := range r.reads {
			settled[placeOf(e)] = true
		}
	}
	for _, op := range []history.Op{history.Write, history.Read} {
		for e := range j.succeeded(op) {
			w := j.writes[e.ID]
			if settled[placeOf(e)] || w == nil || j.retired(e) {
				continue
			}
			switch settled[placeOf(e)] = true; {
			case !j.remains[partitionOf(e)].lost(e.Offset):
				j.report(Lost, "%s is not there at the end, and no gap says so", describe(e))
			case j.restoreTook(w, e):
			case !j.explainsLoss(e.Topic, w.Start, e.End):
				j.report(Lost, "%s is in a gap, but no fault explains its loss", describe(e))
			case op == history.Write:
				j.excused[e.Topic]++
			}
		}
	}
}

// retention checks that a partition from which messages have expired keeps as much as
// it should. A tenth is allowed for the headers, which count as stored bytes too.
func (j *judge) retention() {
	checked := make(map[partition]bool)
	for w := range j.succeeded(history.Write) {
		p := partitionOf(w)
		if checked[p] || !j.retired(w) {
			continue
		}
		checked[p] = true
		if j.remains[p].cutByRestore() {
			continue
		}
		kept := 0
		for _, r := range j.remains[p].reads {
			kept += r.Size
		}
		if want := j.rules.Topics[p.topic].RetentionBytes; kept < want*9/10 {
			j.report(Lost, "retention left %d bytes of %v, which is to keep %d", kept, p, want)
		}
	}
}

// gaps checks that there is a cause for whatever a client was told is missing.
func (j *judge) gaps() {
	for g := range j.all(history.Gap) {
		switch {
		case g.Note == expired && j.rules.Topics[g.Topic].RetentionBytes > 0:
		case j.restoreExplains(g):
		case g.Note == lost && j.explainsDoubt(g.Topic, g.End):
		default:
			j.report(Gap, "%s was told at %.3fs that %v up to %d is %s, and nothing explains that", g.Actor, g.End.Seconds(), placeOf(g), g.Next, g.Note)
		}
	}
	for w := range j.all(history.Warning) {
		if !j.explainsDoubt(w.Topic, w.End) && !j.restoredBy(w.End) {
			j.report(Gap, "%s was told %q, and nothing explains that", w.Actor, w.Note)
		}
	}
}

// reuse checks that no message is given an offset that was already part of a gap.
func (j *judge) reuse() {
	gaps := make(map[partition][]*history.Event)
	for g := range j.all(history.Gap) {
		gaps[partitionOf(g)] = append(gaps[partitionOf(g)], g)
	}
	for w := range j.succeeded(history.Write) {
		for _, g := range gaps[partitionOf(w)] {
			if g.End < w.Start && covers(g, w.Offset) {
				j.report(ReusedOffset, "%s is in the gap that %s was told of at %.3fs", describe(w), g.Actor, g.End.Seconds())
			}
		}
	}
}
