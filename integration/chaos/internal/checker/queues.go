package checker

import (
	"cmp"
	"math"
	"slices"
	"time"

	"github.com/quire-mq/quire/integration/chaos/internal/history"
)

// leaseExpired is the reason in a dead letter whose last attempt nobody answered for.
const leaseExpired = "its lease expired"

// A Queue reads all of Rules.Topic.
type Queue struct {
	Name        string
	Ordered     bool
	Lease       time.Duration
	MaxAttempts int
	// Steered is set if an operator changes the queue and its jobs. steering.go then has its checks.
	Steered bool
}

func (j *judge) queues() {
	for _, q := range j.rules.Queues {
		all := j.findJobs(q.Name)
		j.allFinished(q, all)
		j.letters(q, all)
		j.acks(q, all)
		if q.Ordered {
			j.keyOrder(q, all, func(id history.ID) time.Duration { return all[id].openUntil() })
		}
	}
}

// allFinished checks that every message was acked or dead-lettered. An ack whose outcome
// is unknown will do, since the queue has drained.
func (j *judge) allFinished(q Queue, all jobs) {
	if j.stuck() {
		return
	}
	seen := make(map[history.ID]bool)
	for _, e := range j.mustDeliver(j.rules.Topic) {
		if b := all[e.ID]; !seen[e.ID] && b.letter == nil && b.openUntil() == never {
			j.report(Unfinished, "queue %s dropped %s, of which handlers saw up to attempt %d", q.Name, describe(e), b.top)
		}
		seen[e.ID] = true
	}
}

// letters checks that each dead letter was rejected, or had all its attempts, and is stored
// once. That it is whole is checked as for any message that is read.
func (j *judge) letters(q Queue, all jobs) {
	for l := range j.all(history.Letter) {
		if l.Queue != q.Name || j.writes[l.ID] == nil {
			continue
		}
		b := all[l.ID]
		if l.Actor == history.FinalReader && l != b.letter {
			j.report(Duplicated, "queue %s has more than one dead letter of %s", q.Name, describe(l))
		}
		// An attempt that no handler ended can only have expired, and that takes a lease.
		var unanswered time.Duration
		for attempt := 1; attempt <= min(l.Attempt, q.MaxAttempts); attempt++ {
			if min(b.answered(attempt, history.Fail), b.answered(attempt, history.Reject)) == never {
				unanswered += q.Lease
			}
		}
		var wrong string
		switch {
		case l.Attempt > q.MaxAttempts || l.Attempt < b.top:
			wrong = "it had more attempts than it says, or than it may"
		case l.Note != history.Reject && l.Attempt < q.MaxAttempts:
			wrong = "it had attempts left"
		case l.Note != leaseExpired && (l.Note != history.Fail && l.Note != history.Reject || b.answered(l.Attempt, l.Note) > l.End):
			wrong = "no handler had said so"
		case l.End-j.writes[l.ID].Start < unanswered:
			wrong = "not all its attempts had failed, or had time to expire"
		default:
			continue
		}
		j.report(WrongLetter, "queue %s gave up %s at attempt %d with %q, but %s", q.Name, describe(l), l.Attempt, l.Note, wrong)
	}
}

// acks checks that a confirmed ack is what ended its message, and that a handler gets
// the message after that only under an earlier lease, which has expired.
func (j *judge) acks(q Queue, all jobs) {
	for ack := range j.succeeded(history.Settle) {
		b := all[ack.ID]
		if ack.Queue != q.Name || ack.Note != history.Ack {
			continue
		}
		var wrong string
		switch {
		case b.letter != nil:
			wrong = "it is a dead letter, which a redrive would hand out"
		case ack.Attempt < b.top || ack.End < b.openUntil():
			wrong = "went on with it"
		case ack != b.confirmed(history.Ack):
			wrong = "had confirmed another ack of it"
		}
		if wrong != "" {
			j.report(AckUndone, "queue %s confirmed %s at attempt %d of %d, but %s", q.Name, describe(ack), ack.Attempt, b.top, wrong)
			continue
		}
		for _, r := range b.runs {
			mayHaveExpired := r.Attempt < b.top || r.Attempt == q.MaxAttempts
			if r.End > ack.End && (r.Start > ack.End || !mayHaveExpired) {
				j.report(AckUndone, "queue %s gave out %s after %s", q.Name, describe(r), describe(ack))
			}
		}
	}
}

// keyOrder checks that no message begins while an earlier one of its key is open. Earlier
// is by offset within a partition, and across resizes by what one producer had acknowledged.
func (j *judge) keyOrder(q Queue, all jobs, openUntil func(history.ID) time.Duration) {
	type orderKey struct {
		key, producer string
		partition     int
	}
	// latest holds, for each key of a partition or of a producer, the message so far that was open the longest.
	latest := make(map[orderKey]*history.Event)
	follow := func(l orderKey, e *history.Event) {
		b, before := all[e.ID], latest[l]
		if before != nil && len(b.runs) > 0 && b.runs[0].End < openUntil(before.ID) {
			j.report(KeyOvertaken, "for key %s, queue %s began %s before it was done with %s", e.Key, q.Name, describe(b.runs[0]), describe(before))
		}
		if before == nil || openUntil(e.ID) > openUntil(before.ID) {
			latest[l] = e
		}
	}
	for r := range j.all(history.Read) {
		if r.Actor == history.FinalReader && r.Topic == j.rules.Topic {
			follow(orderKey{key: r.Key, partition: r.Partition}, r)
		}
	}
	bySequence := func(a, b *history.Event) int { return cmp.Compare(a.ID.Sequence, b.ID.Sequence) }
	for _, w := range slices.SortedStableFunc(j.succeeded(history.Write), bySequence) {
		if w.Topic == j.rules.Topic {
			follow(orderKey{key: w.Key, producer: w.ID.Producer}, w)
		}
	}
}

const never = time.Duration(math.MaxInt64)

// A job is all that one queue did with one message.
//
// A history does not say when a lease was taken, and a worker may begin a job, or answer
// for it, long after its lease has expired. But attempts put leases in order: each that
// expires raises the count, unless it was for the last attempt, which may be made again.
type job struct {
	runs, answers []*history.Event
	// letter is the message's first dead letter that the final reader found.
	letter *history.Event
	// top is the highest attempt that a handler was given.
	top int
}

// jobs holds one queue's jobs, by message.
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

// confirmed returns the first confirmed answer that has the verdict, or nil.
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
