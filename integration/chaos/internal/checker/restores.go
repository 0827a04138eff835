package checker

import (
	"slices"
	"time"

	"github.com/quire-mq/quire/integration/chaos/internal/history"
)

// letterTime is how long after a dead letter is read its queue may still not have the message on record as done.
const letterTime = 5 * time.Second

// A restore puts the metadata back to a backup. It costs what was done between the two, and nothing else.
type restore struct{ backup, fault *history.Event }

func (j *judge) findRestores() (restores []restore) {
	var backup *history.Event
	for e := range j.all(history.Backup, history.Fault) {
		if e.Op == history.Backup {
			backup = e
		} else if e.Actor == "restore" && backup != nil {
			restores = append(restores, restore{backup, e})
		}
	}
	return restores
}

// spans reports whether something that was done between two times may have come after the backup and before the
// restore.
func (r restore) spans(start, end time.Duration) bool {
	return end >= r.backup.Start && start <= r.fault.End
}

// restoredBy reports whether a restore had begun by a time.
func (j *judge) restoredBy(at time.Duration) bool {
	return len(j.restores) > 0 && j.restores[0].fault.Start <= at
}

// mayBeUndone reports whether a restore may have undone an operation by a time.
func (j *judge) mayBeUndone(e *history.Event, at time.Duration) bool {
	return slices.ContainsFunc(j.restores, func(r restore) bool { return r.spans(e.Start, e.End) && r.fault.Start <= at })
}

// undone reports whether a restore is sure to have undone a confirmed operation by a time.
func (j *judge) undone(e *history.Event, at time.Duration) bool {
	return e.Outcome == history.Succeeded && slices.ContainsFunc(j.restores, func(r restore) bool {
		return e.Start > r.backup.End && e.End < r.fault.Start && r.fault.End < at
	})
}

// restoreTook reports whether a restore can have cost a message, which is in a gap. It was stored by the end of seen.
func (j *judge) restoreTook(write, seen *history.Event) bool {
	return slices.ContainsFunc(j.final[partitionOf(seen)].losses, func(g *history.Event) bool {
		if !covers(g, seen.Offset) {
			return false
		}
		if g.Note == restored {
			return slices.ContainsFunc(j.restores, func(r restore) bool { return r.spans(write.Start, seen.End) })
		}
		return j.restoreExplains(g) && write.Start <= j.restores[len(j.restores)-1].fault.End
	})
}

// restoreExplains reports whether a restore accounts for a gap: the jump in offsets, or what retention by size or a
// truncation had deleted since the backup.
func (j *judge) restoreExplains(g *history.Event) bool {
	trimmed := g.Note == lost && (j.rules.Topics[g.Topic].RetentionBytes > 0 || j.truncationCovers(g))
	return j.restoredBy(g.End) && (g.Note == restored || trimmed)
}

// cutByRestore reports whether the newest of a partition, which retention was to keep, has a restore's gap in it.
func (r finalState) cutByRestore() bool {
	return slices.ContainsFunc(r.losses, func(g *history.Event) bool { return g.Note == restored })
}

// queuesAcrossRestores checks the queues. One repeats what it had not finished at a backup, with its attempts as they
// were then, so those messages are only checked for being finished again.
func (j *judge) queuesAcrossRestores() {
	for _, q := range j.rules.Queues {
		if q.Steered {
			j.steered(q)
			continue
		}
		repeated := j.repeats(q)
		rest := *j
		rest.rules.Queues = []Queue{q}
		if len(repeated) > 0 {
			rest.events = slices.DeleteFunc(slices.Clone(j.events), func(e history.Event) bool { return repeated[e.ID] })
		}
		rest.queues()
		j.violations = rest.violations
	}
}

// repeats returns the messages that a restore may have had a queue repeat, and checks that each was finished.
func (j *judge) repeats(q Queue) map[history.ID]bool {
	if len(j.restores) == 0 {
		return nil
	}
	doneBy := make(map[history.ID]time.Duration)
	for e := range j.all(history.Settle, history.Letter) {
		if _, done := doneBy[e.ID]; done || e.Queue != q.Name {
			continue
		}
		if e.Op == history.Letter {
			doneBy[e.ID] = e.End + letterTime
		} else if e.Note == history.Ack && e.Outcome == history.Succeeded {
			doneBy[e.ID] = e.End
		}
	}
	repeated := make(map[history.ID]bool)
	for id, w := range j.writes {
		until, done := doneBy[id]
		if !done {
			until = never
		}
		if w.Topic == j.rules.Topic && slices.ContainsFunc(j.restores, func(r restore) bool { return r.spans(w.Start, until) }) {
			repeated[id] = true
		}
	}
	if !j.stuck() {
		j.repeatsFinished(q, repeated)
	}
	return repeated
}

// repeatsFinished checks that each of some messages is a dead letter, or has an ack that no restore is sure to have
// undone.
func (j *judge) repeatsFinished(q Queue, repeated map[history.ID]bool) {
	all, seen := j.findJobs(q.Name), make(map[history.ID]bool)
	lasts := func(a *history.Event) bool {
		return a.Note == history.Ack && a.Outcome != history.Failed && !j.undone(a, never)
	}
	for _, e := range j.mustDeliver(j.rules.Topic) {
		if b := all[e.ID]; repeated[e.ID] && !seen[e.ID] && b.letter == nil && !slices.ContainsFunc(b.answers, lasts) {
			j.report(Unfinished, "queue %s did not finish %s after the restore", q.Name, describe(e))
		}
		seen[e.ID] = true
	}
}
