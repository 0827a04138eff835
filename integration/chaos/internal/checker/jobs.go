package checker

import (
	"math"
	"slices"
	"time"

	"github.com/quire-mq/quire/integration/chaos/internal/history"
)

const never = time.Duration(math.MaxInt64)

// A job is all that one queue did with one message.
//
// A history does not say when a lease was taken, and a worker may begin a job, or answer
// for it, long after its lease has expired. But attempts put leases in order: each that
// expires raises the count, unless it was for the last attempt, which may be made again.
type job struct {
	runs, answers []*history.Event
	// letter is the first that the final reader found.
	letter *history.Event
	// top is the highest attempt that a handler was given.
	top int
}

// jobs holds those of one queue.
type jobs map[history.ID]job

func (j *judge) findJobs(queue string) jobs {
	all := make(jobs)
	for i := range j.events {
		e := &j.events[i]
		if e.Queue != queue {
			continue
		}
		b := all[e.ID]
		switch {
		case e.Op == history.Work:
			b.runs, b.top = append(b.runs, e), max(b.top, e.Attempt)
		case e.Op == history.Settle:
			b.answers = append(b.answers, e)
		case e.Op == history.Letter && e.Actor == history.FinalReader && b.letter == nil:
			b.letter = e
		}
		all[e.ID] = b
	}
	return all
}

// answered returns when an attempt was first given a verdict that may have taken effect.
func (b job) answered(attempt int, verdict string) time.Duration {
	first := never
	for _, a := range b.answers {
		if a.Attempt == attempt && a.Note == verdict && a.Outcome != history.Failed {
			first = min(first, a.Start)
		}
	}
	return first
}

// confirmed returns the first answer with a verdict to have been, or nil.
func (b job) confirmed(verdict string) *history.Event {
	if i := slices.IndexFunc(b.answers, func(a *history.Event) bool { return a.Note == verdict && a.Outcome == history.Succeeded }); i >= 0 {
		return b.answers[i]
	}
	return nil
}

// openUntil returns a time before which the message cannot have been done, or never.
func (b job) openUntil() (until time.Duration) {
	switch {
	case b.letter == nil && b.confirmed(history.Reject) != nil:
		return never
	case b.letter == nil:
		// Only the latest lease can ack.
		until = b.answered(b.top, history.Ack)
	case b.letter.Note != leaseExpired:
		until = b.answered(b.letter.Attempt, b.letter.Note)
	}
	for _, a := range b.answers {
		// An answer is confirmed only if it came under a lease that held.
		if a.Outcome == history.Succeeded {
			until = max(until, a.Start)
		}
	}
	return until
}
