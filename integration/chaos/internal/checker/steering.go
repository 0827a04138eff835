package checker

// This file checks a queue that an operator steers. A call whose outcome is unknown may take effect at any time after
// it began, and so excuses what it could have done, but is never required to have done it.

import (
	"slices"
	"time"

	"github.com/quire-mq/quire/integration/chaos/internal/history"
)

type steering struct {
	*judge
	queue Queue
	jobs  jobs
	// onJob has the calls that have not failed, by their jobs' places, and onQueue has those on the whole queue.
	onJob   map[place]calls
	onQueue calls
	// places and letterCounts have each message's place in the topic, and how many dead letters the final reader found.
	places       map[history.ID]place
	letterCounts map[history.ID]int
}

type calls []*history.Event

func (c calls) named(name string) calls {
	return slices.DeleteFunc(slices.Clone(c), func(e *history.Event) bool { return e.Note != name })
}

// steered checks the messages that were written after the last restore, since that may undo any call.
func (j *judge) steered(q Queue) {
	rest := *j
	if len(j.restores) > 0 {
		restored := j.restores[len(j.restores)-1].fault.End
		rest.events = slices.DeleteFunc(slices.Clone(j.events), func(e history.Event) bool {
			return j.writes[e.ID] != nil && j.writes[e.ID].Start <= restored
		})
	}
	s := steering{
		judge: &rest, queue: q, jobs: rest.findJobs(q.Name),
		onJob: make(map[place]calls), places: make(map[history.ID]place), letterCounts: make(map[history.ID]int),
	}
	for e := range s.all(history.Steer, history.Letter, history.Read) {
		switch {
		case e.Op == history.Read && e.Topic == j.rules.Topic:
			s.places[e.ID] = placeOf(e)
		case e.Queue != q.Name || e.Outcome == history.Failed:
		case e.Op == history.Letter && e.Actor == history.FinalReader:
			s.letterCounts[e.ID]++
		case e.Note == history.RetryJob || e.Note == history.DiscardJob || e.Note == history.RedriveJob:
			s.onJob[placeOf(e)] = append(s.onJob[placeOf(e)], e)
		case e.Op == history.Steer:
			s.onQueue = append(s.onQueue, e)
		}
	}
	purges, pauses, resumes := s.onQueue.named(history.Purge), s.onQueue.named(history.Pause), s.onQueue.named(history.Resume)
	for _, e := range s.mustDeliver(j.rules.Topic) {
		if s.writes[e.ID] != nil {
			s.places[e.ID] = placeOf(e)
			s.finished(e, purges)
			s.staysDropped(e, purges)
			s.waitsForRetry(e)
			s.waitsForResume(e, pauses, resumes)
		}
	}
	s.keyOrder(q, s.jobs, func(id history.ID) time.Duration { return s.openUntil(id, purges) })
	j.violations = rest.violations
}

func (s steering) callsOn(id history.ID, name string) calls {
	if at, ok := s.places[id]; ok {
		return s.onJob[at].named(name)
	}
	return nil
}

// droppedAt returns when a call first began that may have dropped a message, or never. A purge spares the messages that
// are written after it has returned.
func (s steering) droppedAt(id history.ID, purges calls) time.Duration {
	at := never
	for _, c := range slices.Concat(s.callsOn(id, history.DiscardJob), purges) {
		if s.writes[id] == nil || s.writes[id].Start <= c.End || c.Note == history.DiscardJob {
			at = min(at, c.Start)
		}
	}
	return at
}

// finished checks that a message was acked, dead-lettered or dropped, and that it came back once for each redrive.
func (s steering) finished(e *history.Event, purges calls) {
	b, redrives := s.jobs[e.ID], s.callsOn(e.ID, history.RedriveJob)
	if s.letterCounts[e.ID] > 1+len(redrives) {
		s.report(Duplicated, "queue %s has %d dead letters of %s, after %d redrives", s.queue.Name, s.letterCounts[e.ID], describe(e), len(redrives))
	}
	if s.stuck() {
		return
	}
	acked := slices.ContainsFunc(b.answers, func(a *history.Event) bool { return a.Note == history.Ack && a.Outcome != history.Failed })
	if !acked && b.letter == nil && s.droppedAt(e.ID, purges) == never {
		s.report(Unfinished, "queue %s dropped %s, which nobody had discarded or purged", s.queue.Name, describe(e))
	}
	confirmed := slices.DeleteFunc(redrives, func(c *history.Event) bool { return c.Outcome != history.Succeeded })
	if len(confirmed) == 0 || acked || s.letterCounts[e.ID] > len(confirmed) || len(s.callsOn(e.ID, history.DiscardJob)) > 0 {
		return
	}
	last := confirmed[len(confirmed)-1]
	if !slices.ContainsFunc(purges, func(p *history.Event) bool { return p.End >= last.Start || p.Outcome != history.Succeeded }) {
		s.report(SteeredWrongly, "queue %s never finished %s after its redrive at %.3fs", s.queue.Name, describe(e), last.End.Seconds())
	}
}

// staysDropped checks that no answer is accepted for a message that has been discarded or purged.
func (s steering) staysDropped(e *history.Event, purges calls) {
	drops := s.callsOn(e.ID, history.DiscardJob)
	for _, p := range purges {
		// A purge leaves the dead letters, which may be redriven.
		if e.End < p.Start && len(s.callsOn(e.ID, history.RedriveJob)) == 0 {
			drops = append(drops, p)
		}
	}
	for _, drop := range drops {
		for _, a := range s.jobs[e.ID].answers {
			if drop.Outcome == history.Succeeded && a.Outcome == history.Succeeded && a.Start > drop.End {
				s.report(SteeredWrongly, "queue %s accepted %s after the %s at %.3fs", s.queue.Name, describe(a), drop.Note, drop.End.Seconds())
			}
		}
	}
}

// waitsForRetry checks that each postponement of a job is ended by a retry of its own.
func (s steering) waitsForRetry(e *history.Event) {
	if len(s.callsOn(e.ID, history.RedriveJob)) > 0 {
		return // Its attempts have been counted from 1 more than once.
	}
	b, retries := s.jobs[e.ID], s.callsOn(e.ID, history.RetryJob)
	for _, a := range b.answers {
		next := slices.IndexFunc(b.runs, func(r *history.Event) bool { return r.Attempt > a.Attempt })
		if a.Note != history.Postpone || a.Outcome != history.Succeeded || next < 0 {
			continue
		}
		if len(retries) == 0 || retries[0].Start > b.runs[next].End {
			s.report(SteeredWrongly, "queue %s began %s, which was postponed and had not been retried", s.queue.Name, describe(b.runs[next]))
			return
		}
		retries = retries[1:]
	}
}

// waitsForResume checks that a message which is written during a pause does not begin during it.
func (s steering) waitsForResume(e *history.Event, pauses, resumes calls) {
	runs := s.jobs[e.ID].runs
	for _, pause := range pauses {
		if len(runs) == 0 || pause.Outcome != history.Succeeded || pause.End > s.writes[e.ID].Start || s.mayBeUndone(pause, runs[0].End) {
			continue
		}
		if !slices.ContainsFunc(resumes, func(r *history.Event) bool { return pause.End <= r.Start && r.Start <= runs[0].End }) {
			s.report(SteeredWrongly, "queue %s began %s, although it was paused at %.3fs", s.queue.Name, describe(runs[0]), pause.End.Seconds())
		}
	}
}

// openUntil returns a time before which a message cannot have left its key free, or never.
func (s steering) openUntil(id history.ID, purges calls) time.Duration {
	b := s.jobs[id]
	unanswered := b.letter != nil && b.letter.Note != history.Fail && b.letter.Note != history.Reject
	if unanswered || len(s.callsOn(id, history.RedriveJob)) > 0 {
		return 0
	}
	return min(b.openUntil(), s.droppedAt(id, purges))
}
