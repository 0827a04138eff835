package control

import (
	"errors"
	"maps"
	"slices"
	"time"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/metastore/internal/machine"
)

const (
	// A task that fails waits firstRetry, and twice as long each time up to
	// longestRetry. A lane whose bookie is to blame waits too, up to longestRest.
	firstRetry   = 100 * time.Millisecond
	longestRetry = 2 * time.Minute
	longestRest  = 5 * time.Second
	// patience is how many failures of its own a target has before another is
	// tried, and for failureMemory after that it is a last resort.
	patience      = 3
	failureMemory = 30 * time.Second
	// sweepCost spaces out the looks at many setbacks.
	sweepCost = 10 * time.Microsecond
	// echoTime is how long heartbeats may go on naming damage that has been mended.
	echoTime = time.Second
)

var errStillDamaged = errors.New("the bookie still reports damage")

// A job is one attempt at a task. The backlog sets it up and, once it is handed
// back with its result, turns that into a command.
type job struct {
	task
	record *metaapi.Ledger
	target *metaapi.Node
	// sources are the live bookies other than the target, likeliest first.
	sources []*metaapi.Node

	// ended is when it was handed back, and concluded is set once it has been acted on.
	ended     time.Time
	result    result
	concluded bool
}

// A result is how a job went. If it is blank, the copy is whole.
type result struct {
	// lost are entries that no bookie has.
	lost *metaapi.Range
	err  error
	// blameless means that another target would have done no better.
	blameless bool
}

// A setback remembers a task's failures.
type setback struct {
	failures, blamed int
	// until is when to try again; zero once that has come.
	until time.Time
	err   error
}

func (s *setback) hopeless() bool { return s != nil && s.blamed >= patience }

func (s *setback) waiting() bool { return s != nil && !s.until.IsZero() }

func (q *lane) failing(now time.Time) bool {
	return q.failures >= patience && now.Sub(q.resume) < failureMemory
}

// doubling returns first, doubled so many times, but no more than longest.
func doubling(first, longest time.Duration, times int) time.Duration {
	return min(first<<min(times, 20), longest)
}

// start also offers the bookies that are not recorded to hold the ledger, since
// after a restore the records may be out of date.
func (r *round) start(l *metaapi.Ledger, target *site) {
	var whole, partial, others []*metaapi.Node
	for _, s := range r.fleet {
		switch held := machine.CopyOn(l, s.ID); {
		case s == target || !s.Live:
		case held == nil:
			others = append(others, s.Node)
		case held.Whole:
			whole = append(whole, s.Node)
		default:
			partial = append(partial, s.Node)
		}
	}
	// Ledgers take turns, so that no one bookie supplies a whole repair.
	turn := int(l.ID % int64(max(len(whole), 1)))
	j := &job{task: task{l.ID, target.ID}, record: l, target: target.Node, sources: slices.Concat(whole[turn:], whole[:turn], partial, others)}
	r.jobs[j.task], r.started = j, append(r.started, j)
}

// conclude acts on the jobs that have ended. One that gives a command keeps its
// place for a round, so that its task is not begun again before that is observed.
func (r *round) conclude() {
	for _, t := range slices.SortedFunc(maps.Keys(r.jobs), task.compare) {
		j := r.jobs[t]
		switch s := r.fleet.site(t.bookie); {
		case j.ended.IsZero():
		case j.concluded || r.overtaken(j):
			delete(r.jobs, t)
			r.stale[t.ledger] = true
		case j.result.err != nil: //mutant:failed-copy
			r.fail(j, j.result)
		case j.result.lost != nil:
			r.command(metaapi.Command{DeclareLost: &metaapi.DeclareLost{Ledger: t.ledger, Entries: j.result.lost, Copies: j.record.Copies}})
			j.concluded = true
		case !s.damaged[t.ledger]:
			stamp := machine.CopyOn(j.record, t.bookie).Stamp
			r.command(metaapi.Command{ConfirmCopy: &metaapi.ConfirmCopy{Ledger: t.ledger, Bookie: t.bookie, Stamp: stamp, Run: j.target.Run}})
			j.concluded, r.lane(t.bookie).failures = true, 0
			delete(r.setbacks, t)
		case s.heard.Sub(j.ended) > echoTime:
			r.fail(j, result{err: errStillDamaged})
		}
	}
}

// overtaken reports whether a job's copy has been dropped or trimmed since it began.
func (r *round) overtaken(j *job) bool {
	l := r.state.Ledger(j.ledger)
	return l == nil || !machine.CopyOn(l, j.bookie).Equals(machine.CopyOn(j.record, j.bookie))
}

func (r *round) fail(j *job, how result) {
	delete(r.jobs, j.task)
	r.stale[j.ledger] = true
	if r.setbacks[j.task] == nil {
		r.setbacks[j.task] = &setback{}
	}
	s := r.setbacks[j.task]
	s.err, s.until = how.err, r.now.Add(doubling(firstRetry, longestRetry, s.failures))
	s.failures++
	r.failed = append(r.failed, j.task)
	if q := r.lane(j.bookie); !how.blameless {
		q.resume = r.now.Add(doubling(firstRetry, longestRest, q.failures))
		q.failures++
		s.blamed++
	}
}

// retry wakes the tasks that have waited long enough, and lets go of those that are moot.
func (r *round) retry() {
	if r.now.Before(r.sweepAt) {
		return
	}
	r.sweepAt = r.now.Add(time.Duration(len(r.setbacks)) * sweepCost)
	for t, s := range r.setbacks {
		if l := r.state.Ledger(t.ledger); l == nil || machine.CopyOn(l, t.bookie) == nil || !r.fleet.site(t.bookie).takesCopies() {
			delete(r.setbacks, t)
		} else if s.waiting() && !r.now.Before(s.until) {
			s.until, r.stale[t.ledger] = time.Time{}, true
		}
	}
}
