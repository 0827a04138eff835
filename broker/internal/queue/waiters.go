package queue

import (
	"container/list"
	"math/rand/v2"
	"time"

	"github.com/quire-mq/quire/broker/internal/queue/internal/dispatch"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
)

// A waiter is a worker's call that waits for jobs.
type waiter struct {
	call    dispatch.LeaseCall
	maxJobs int
	// served is closed once jobs and sequence are set, or a held call is recalled. The jobs are returned to the worker
	// only once the metastore has the dispatcher's changes up to sequence.
	served   chan struct{}
	jobs     []*brokerapi.Job
	sequence int64

	element *list.Element
}

// waiters holds a coordinator's calls for jobs, in the order that they came. The coordinator's mutex guards it.
//
// A call whose wait is over may be held (see rpcserver.Hold). Its worker may have frozen or vanished since, and a job
// that went to it would lose an attempt. So a held call is never given jobs. It is recalled: answered with none, so
// that its worker asks again. A peek is held from its start.
type waiters struct {
	asking, held list.List
	// jobsSince is when recall first found jobs left over, and is zero if it last found none. recalled counts the calls
	// that have been recalled since, less the jobs that have been leased.
	jobsSince time.Time
	recalled  int
}

func (ws *waiters) add(w *waiter)     { w.element = ws.asking.PushBack(w) }
func (ws *waiters) addHeld(w *waiter) { w.element = ws.held.PushBack(w) }

// remove takes a waiter out of whichever list still has it.
func (ws *waiters) remove(w *waiter) {
	ws.asking.Remove(w.element)
	ws.held.Remove(w.element)
}

// serve gives jobs to the calls that are asking, for as long as there are any.
func (ws *waiters) serve(d *dispatch.Dispatcher, now time.Time) {
	for e := ws.asking.Front(); e != nil && d.HasJobs(); {
		w := e.Value.(*waiter)
		e = e.Next()
		// The lease's number is random, so that it differs from earlier coordinators' numbers without a stored counter.
		if w.jobs = d.Lease(w.call, w.maxJobs, rand.Int64(), now); w.jobs != nil {
			w.sequence = d.Sequence()
			ws.remove(w)
			close(w.served)
			ws.recalled = max(ws.recalled-len(w.jobs), 0)
		}
	}
}

const (
	// recallInterval is how long recalled workers have to come back before more are recalled.
	recallInterval = 20 * time.Millisecond
	// maxDoublings keeps the number of calls to recall from overflowing.
	maxDoublings = 14
)

// recall recalls a held call for each job that is left over. That number doubles in each recallInterval for which jobs
// remain, so that workers which do not come back delay them little. It reports whether it must then be called again.
func (ws *waiters) recall(jobs int, now time.Time) (again bool) {
	if jobs == 0 {
		ws.jobsSince, ws.recalled = time.Time{}, 0
		return false
	}
	if ws.jobsSince.IsZero() {
		ws.jobsSince = now
	}
	wanted := jobs << min(now.Sub(ws.jobsSince)/recallInterval, maxDoublings)
	for ; ws.recalled < wanted && ws.held.Len() > 0; ws.recalled++ {
		w := ws.held.Front().Value.(*waiter)
		ws.remove(w)
		close(w.served)
	}
	return ws.held.Len() > 0
}
