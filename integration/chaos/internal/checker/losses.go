package checker

import (
	"math"
	"slices"
	"time"

	"github.com/quire-mq/quire/integration/chaos/internal/history"
)

// The reasons for a gap.
const (
	expired  = "expired"
	lost     = "lost"
	restored = "restored"
)

// A finalState is what the final reader found of a partition.
type finalState struct {
	// reads are those since retention last overtook it.
	reads []*history.Event
	// losses are the gaps that it was told are lost, to a fault or to a restore.
	losses []*history.Event
}

func (j *judge) findFinalStates() map[partition]finalState {
	final := make(map[partition]finalState)
	for i := range j.events {
		e := &j.events[i]
		if e.Actor != history.FinalReader {
			continue
		}
		r := final[partitionOf(e)]
		switch {
		case e.Op == history.Read:
			r.reads = append(r.reads, e)
		case e.Op == history.Gap && e.Note == expired:
			r.reads = nil
		case e.Op == history.Gap:
			r.losses = append(r.losses, e)
		}
		final[partitionOf(e)] = r
	}
	return final
}

func (r finalState) lost(offset int64) bool {
	return slices.ContainsFunc(r.losses, func(g *history.Event) bool { return covers(g, offset) })
}

func covers(gap *history.Event, offset int64) bool { return gap.Offset <= offset && offset < gap.Next }

// trimmedByRetention reports whether a message is older than all that retention has left.
func (j *judge) trimmedByRetention(e *history.Event) bool {
	left := j.final[partitionOf(e)].reads
	return j.rules.Topics[e.Topic].RetentionBytes > 0 && len(left) > 0 && e.Offset < left[0].Offset
}

// nothingLost checks that all that was acknowledged, or that anybody saw, is there at
// the end, has expired, or was lost to a fault and is reported so.
func (j *judge) nothingLost() {
	accountedFor := make(map[place]bool)
	for _, r := range j.final {
		for _, e := range r.reads {
			accountedFor[placeOf(e)] = true
		}
	}
	for _, op := range []history.Op{history.Write, history.Read} {
		for e := range j.succeeded(op) {
			w := j.writes[e.ID]
			if accountedFor[placeOf(e)] || w == nil || j.trimmedByRetention(e) {
				continue
			}
			accountedFor[placeOf(e)] = true
			switch {
			case j.isCompacted(e) && !j.final[partitionOf(e)].lost(e.Offset): // The model of compaction judges it.
			case j.isTransactional(e): // So does that of transactions.
			case !j.final[partitionOf(e)].lost(e.Offset):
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
		if checked[p] || !j.trimmedByRetention(w) {
			continue
		}
		checked[p] = true
		if j.final[p].cutByRestore() {
			continue
		}
		kept := 0
		for _, r := range j.final[p].reads {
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
		case g.Note == expired && j.truncationCovers(g):
		case j.restoreExplains(g):
		case g.Note == lost && j.isTransactional(g) && j.restoredBy(g.End): // The restore has lost an outcome.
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

// noOffsetReuse checks that no message is given an offset that was already part of a gap.
func (j *judge) noOffsetReuse() {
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

// lateness is how long after its time a sync may come, on a busy machine.
const lateness = 500 * time.Millisecond

// A diskFault is a fault that can take entries from one bookie's disk. A history does not
// say which bookies hold a message, so it is taken to be any.
type diskFault struct {
	bookie string
	// A power cut takes only what is unsynced. Any other fault is damage, and takes anything.
	powerCut bool
	// The fault took effect no sooner than from, and spared everything that was sent after until.
	from, until time.Duration
}

func (j *judge) findDiskFaults() (diskFaults []diskFault) {
	for f := range j.all(history.Fault) {
		b := diskFault{from: f.Start, until: f.Confirmed}
		switch f.Actor {
		case "power-cut", "blackout":
			b.powerCut = true
		case "wipe", "shorten", "old-disk", "torn-write":
		case "flip-bits":
			// The bookie goes on with its ledgers, and recovery ends one at its first bad entry.
			b.until = j.repairAfter(f.End)
		default:
			continue
		}
		for _, bookie := range f.Bookies {
			b.bookie = bookie
			diskFaults = append(diskFaults, b)
		}
	}
	return diskFaults
}

func (j *judge) repairAfter(t time.Duration) time.Duration {
	for r := range j.all(history.Repaired) {
		if r.End > t {
			return r.End
		}
	}
	return math.MaxInt64
}

// explainsLoss reports whether the faults can have taken a message that was stored
// between two times.
func (j *judge) explainsLoss(topic string, sent, stored time.Duration) bool {
	window := j.rules.Topics[topic].SyncWindow + lateness
	return j.quorumHit(topic, func(b diskFault) bool { return sent <= b.until && (!b.powerCut || b.from <= stored+window) })
}

// explainsDoubt reports whether the faults up to a time can have left the cluster unsure
// of a topic's messages. Nothing need be lost for that, and it may be reported long afterwards.
func (j *judge) explainsDoubt(topic string, told time.Duration) bool {
	return j.quorumHit(topic, func(b diskFault) bool { return b.from <= told })
}

// quorumHit reports whether some of the disk faults reach as many disks as must confirm a
// topic's message. Damage counts once, since each is repaired before the next.
func (j *judge) quorumHit(topic string, counts func(diskFault) bool) bool {
	topicRules, hit := j.rules.Topics[topic], make(map[string]bool)
	for _, b := range j.diskFaults {
		if b.powerCut && topicRules.SyncWindow > 0 && counts(b) {
			hit[b.bookie] = true
		}
	}
	for _, b := range j.diskFaults {
		if !b.powerCut && !hit[b.bookie] && counts(b) {
			hit[b.bookie] = true
			break
		}
	}
	return len(hit) >= topicRules.Quorum
}

// withoutUntraceable returns a history without what a topic of one replica can lose unnoticed. If its bookie's disk
// goes back in time, only the partition's owner knows how long the open ledger was, and another fault may depose that
// owner.
//
// Writes that were acknowledged during such a fault become writes whose outcome is unknown. A reader
// that saw them may be past the partition's end, so from then on only the final reader counts.
func (j *judge) withoutUntraceable() []history.Event {
	var spans []*history.Event
	for old := range j.all(history.Fault) {
		// A last write with more than one wrong bit is taken for one that was never finished.
		goesBack := old.Actor == "old-disk" || old.Actor == "torn-write" && old.Bits > 1
		if goesBack && len(old.Bookies) > 0 && j.overlapsAnotherFault(old) {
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

// overlapsAnotherFault reports whether another target had a fault between the start of one and its repair.
func (j *judge) overlapsAnotherFault(fault *history.Event) bool {
	repaired := j.repairAfter(fault.End)
	for other := range j.all(history.Fault) {
		if other.Key != fault.Key && other.End >= fault.Start && other.Start <= repaired {
			return true
		}
	}
	return false
}
