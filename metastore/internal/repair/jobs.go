package repair

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/quire-mq/quire/internal/gen/bookieapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/rpc"
)

const (
	// A task that fails waits firstRetry, and twice as long each time up to longestRetry. If the target was at fault, its
	// whole queue waits too, up to longestQueuePause.
	firstRetry        = 100 * time.Millisecond
	longestRetry      = 2 * time.Minute
	longestQueuePause = 5 * time.Second
	// maxTargetFailures is how often a target may be at fault before another is tried. For failureMemory after that it is
	// a last resort.
	maxTargetFailures = 3
	failureMemory     = 30 * time.Second
	// sweepCost is the time between two checks of the retries, for each retry, so that many cost no more than few.
	sweepCost = 10 * time.Microsecond
	// staleReportTime is how long heartbeats may go on naming damage that has been repaired.
	staleReportTime = time.Second
)

var errStillDamaged = errors.New("the bookie still reports damage")

// A job is one attempt at a task. The planner sets it up, and later turns its result into a command.
type job struct {
	Task
	record *metaapi.Ledger
	target *metaapi.Node
	// sources are the live bookies other than the target, likeliest first.
	sources []*metaapi.Node

	// ended is when the result came in. finished is set once the planner has acted on it.
	ended    time.Time
	result   result
	finished bool
}

func (j *job) stamp() int64 { return meta.CopyOn(j.record, j.Bookie).Stamp }

// A result is how a job went. The zero value means that the copy is whole.
type result struct {
	// lost are entries that no bookie has.
	lost *metaapi.Range
	err  error
	// sourceFault means that another target would have done no better.
	sourceFault bool
}

// A retryState remembers a task's failures, and how many of them were the target's fault.
type retryState struct {
	failures, targetFailures int
	// retryAt is when to try again. It is zero once that time has come.
	retryAt time.Time
	err     error
}

func (s *retryState) targetFailing() bool { return s != nil && s.targetFailures >= maxTargetFailures }

func (s *retryState) waiting() bool { return s != nil && !s.retryAt.IsZero() }

// doubling returns first, doubled so many times, but no more than longest.
func doubling(first, longest time.Duration, times int) time.Duration {
	return min(first<<min(times, 20), longest)
}

// start sets up a job. Its sources include the bookies that are not recorded as holding the ledger, since after a
// restore the records may be out of date.
func (r *round) start(l *metaapi.Ledger, target *bookieInfo) {
	var whole, partial, others []*metaapi.Node
	for _, s := range r.bookies {
		switch held := meta.CopyOn(l, s.ID); {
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
	sources := slices.Concat(whole[turn:], whole[:turn], partial, others)
	j := &job{Task: Task{l.ID, target.ID}, record: l, target: target.Node, sources: sources}
	r.jobs[j.Task] = j
	r.started = append(r.started, j)
}

// finishJobs acts on the jobs that have ended. One that yields a command keeps its place for a round, so that its task
// is not begun again before the command's effect is observed.
func (r *round) finishJobs() {
	for _, t := range slices.SortedFunc(maps.Keys(r.jobs), Task.compare) {
		j := r.jobs[t]
		target := r.bookies.find(t.Bookie)
		switch {
		case j.ended.IsZero():
		case j.finished || r.obsolete(j):
			delete(r.jobs, t)
			r.stale[t.Ledger] = true
		case j.result.err != nil: //mutant:failed-copy
			r.fail(j, j.result)
		case j.result.lost != nil:
			lost := &metaapi.DeclareLost{Ledger: t.Ledger, Entries: j.result.lost, Copies: j.record.Copies}
			r.command(metaapi.Command{DeclareLost: lost})
			j.finished = true
		case !target.damaged[t.Ledger]:
			confirm := &metaapi.ConfirmCopy{Ledger: t.Ledger, Bookie: t.Bookie, Stamp: j.stamp(), Run: j.target.Run}
			r.command(metaapi.Command{ConfirmCopy: confirm})
			j.finished = true
			r.queueOf(t.Bookie).failures = 0
			delete(r.retries, t)
		case target.heardAt.Sub(j.ended) > staleReportTime:
			r.fail(j, result{err: errStillDamaged})
		}
	}
}

// compare orders tasks, so that the same events always give the same round.
func (t Task) compare(other Task) int {
	return cmp.Or(cmp.Compare(t.Ledger, other.Ledger), cmp.Compare(t.Bookie, other.Bookie))
}

// obsolete reports whether a job's copy has been dropped or trimmed since it began.
func (r *round) obsolete(j *job) bool {
	l := r.state.Ledger(j.Ledger)
	return l == nil || !meta.CopyOn(l, j.Bookie).Equals(meta.CopyOn(j.record, j.Bookie))
}

func (r *round) fail(j *job, how result) {
	delete(r.jobs, j.Task)
	r.stale[j.Ledger] = true
	if r.retries[j.Task] == nil {
		r.retries[j.Task] = &retryState{}
	}
	s := r.retries[j.Task]
	s.err = how.err
	s.retryAt = r.now.Add(doubling(firstRetry, longestRetry, s.failures))
	s.failures++
	r.failed = append(r.failed, j.Task)
	if !how.sourceFault {
		q := r.queueOf(j.Bookie)
		q.resumeAt = r.now.Add(doubling(firstRetry, longestQueuePause, q.failures))
		q.failures++
		s.targetFailures++
	}
}

// retry marks stale the ledgers of tasks that have waited long enough, and forgets the tasks that no longer apply.
func (r *round) retry() {
	if r.now.Before(r.sweepAt) {
		return
	}
	r.sweepAt = r.now.Add(time.Duration(len(r.retries)) * sweepCost)
	for t, s := range r.retries {
		l := r.state.Ledger(t.Ledger)
		if l == nil || meta.CopyOn(l, t.Bookie) == nil || !r.bookies.find(t.Bookie).takesCopies() {
			delete(r.retries, t)
		} else if s.waiting() && !r.now.Before(s.retryAt) {
			s.retryAt = time.Time{}
			r.stale[t.Ledger] = true
		}
	}
}

const (
	// copyTime may cut a slow copy short. The next attempt goes on from where it stopped.
	copyTime = 10 * time.Minute
	askTime  = 10 * time.Second
)

// run asks a job's target to fetch the ledger from the sources. If it finds no source for an entry, every bookie is
// asked.
func (j *job) run(ctx context.Context, pool *rpc.Pool) result {
	request := &bookieapi.CopyRequest{
		Bookie: j.Bookie, Ledger: j.Ledger, Stamp: j.stamp(), Length: j.record.Extent.Length, Repair: true,
	}
	for _, n := range j.sources {
		request.Sources = append(request.Sources, &bookieapi.Source{Bookie: n.ID, Address: n.Address})
	}
	for _, r := range j.record.Lost {
		request.Lost = append(request.Lost, &bookieapi.Range{First: r.First, Limit: r.Limit})
	}
	call, cancel := context.WithTimeout(ctx, copyTime)
	defer cancel()
	err := bookieapi.NewBookieClient(pool.Conn(j.target.Address)).Copy(call, request)
	refusal, refused := errors.AsType[*bookieapi.BookieError](err)
	switch {
	case !refused:
		return result{err: err}
	case refusal.Code != bookieapi.Code_NO_SOURCE:
		return result{err: errors.New(refusal.Message)}
	}
	return judgeMissingEntry(j.record, refusal.Entry, j.askForEntry(ctx, pool, refusal.Entry))
}

// askForEntry asks every live bookie for an entry, and returns the errors by bookie.
func (j *job) askForEntry(ctx context.Context, pool *rpc.Pool, entry int64) map[string]error {
	ctx, cancel := context.WithTimeout(ctx, askTime)
	defer cancel()
	var (
		wg      sync.WaitGroup
		mu      sync.Mutex
		answers = make(map[string]error)
	)
	for _, n := range append(slices.Clip(j.sources), j.target) {
		wg.Go(func() {
			request := &bookieapi.ReadRequest{Bookie: n.ID, Ledger: j.Ledger, First: entry, Limit: entry + 1}
			_, err := bookieapi.NewBookieClient(pool.Conn(n.Address)).Read(ctx, request)
			mu.Lock()
			defer mu.Unlock()
			answers[n.ID] = err
		})
	}
	wg.Wait()
	return answers
}

// judgeMissingEntry judges an entry that a target could not fetch. It is lost only if every live bookie and every
// recorded copy definitely lacks it, and then so are the entries up to the first that any of them may have.
func judgeMissingEntry(l *metaapi.Ledger, entry int64, answers map[string]error) result {
	var silent []string
	for _, c := range l.Copies {
		if _, asked := answers[c.Bookie]; !asked {
			silent = append(silent, c.Bookie)
		}
	}
	limit := l.Extent.Length
	for bookie, err := range answers {
		refusal, refused := errors.AsType[*bookieapi.BookieError](err)
		switch {
		case err == nil:
			return result{err: fmt.Errorf("it could not fetch entry %d, which bookie %s has", entry, bookie)}
		case !refused || refusal.Code != bookieapi.Code_DAMAGED && refusal.Code != bookieapi.Code_NO_ENTRY:
			silent = append(silent, bookie)
		case refusal.Code == bookieapi.Code_DAMAGED && refusal.Entry != 0:
			limit = min(limit, max(refusal.Entry, entry+1))
		}
	}
	known := func(r *metaapi.Range) bool { return r.First <= entry && entry < r.Limit }
	switch {
	case len(silent) > 0:
		err := fmt.Errorf("waiting for bookie %s, which may hold the only copy of entry %d", slices.Min(silent), entry)
		return result{sourceFault: true, err: err}
	case entry < 0 || entry >= limit || slices.ContainsFunc(l.Lost, known):
		return result{err: fmt.Errorf("it asks for entry %d, which is not one to be copied", entry)}
	}
	return result{lost: &metaapi.Range{First: entry, Limit: limit}}
}
