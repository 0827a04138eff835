package repair

import (
	"iter"
	"maps"
	"slices"
	"time"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/metastore/internal/machine"
)

// maxJobsPerBookie bounds the copies being made on one bookie.
const maxJobsPerBookie = 4

// A copyQueue holds the ledgers that wait to be copied to one bookie, by their safety.
type copyQueue struct {
	waiting [noSource + 1][]int64
	// failures counts the jobs in a row that have failed through the bookie's fault. No job starts before resumeAt.
	failures int
	resumeAt time.Time
}

func (q *copyQueue) pop() (ledger int64, ok bool) {
	for safety, ids := range q.waiting {
		if n := len(ids); n > 0 {
			q.waiting[safety] = ids[:n-1]
			return ids[n-1], true
		}
	}
	return 0, false
}

func (q *copyQueue) failing(now time.Time) bool {
	return q.failures >= maxTargetFailures && now.Sub(q.resumeAt) < failureMemory
}

// A planner decides on repair, draining and rebalancing, a round at a time, and does no I/O. It follows the metadata in
// a copy of its own, so that a review of every ledger blocks nobody. It makes such a review only when a bookie's state
// or a topic's replicas change. Nothing in it needs to outlast the leader's term.
type planner struct {
	state *meta.State
	// states are the bookies' at the last review of every ledger. They are nil if another review is due.
	states []bookieState
	// stale holds the ledgers to review in the next round.
	stale map[int64]bool

	queues  map[string]*copyQueue
	queued  map[Task]bool
	jobs    map[Task]*job
	retries map[Task]*retryState
	// sweepAt is when the retries are next checked.
	sweepAt time.Time
	scans   map[string]*scan
}

func newPlanner() *planner {
	return &planner{
		state: meta.NewState(), stale: make(map[int64]bool),
		queues: make(map[string]*copyQueue), queued: make(map[Task]bool), jobs: make(map[Task]*job),
		retries: make(map[Task]*retryState), scans: make(map[string]*scan),
	}
}

// observe brings the planner's copy of the metadata up to date.
func (p *planner) observe(updates iter.Seq[*metaapi.Update]) {
	for update := range updates {
		if update.Full {
			p.reviewAllNext()
		}
		for _, c := range update.Changes {
			switch {
			case c.Ledger != nil:
				p.stale[c.Ledger.ID] = true
			case c.Topic != nil:
				if old := p.state.Topic(c.Topic.ID); old != nil && old.Replicas != c.Topic.Replicas {
					p.reviewAllNext()
				}
			case c.RemovedNode != nil:
				delete(p.scans, *c.RemovedNode)
			}
		}
		p.state.Merge(update)
	}
}

// reviewAllNext makes the next round review every ledger.
func (p *planner) reviewAllNext() { p.states = nil }

// A round is one turn of a planner. Its commands are to be applied and observed before the next round, and each of its
// jobs is to be run and given its result.
type round struct {
	*planner
	bookies bookies
	now     time.Time

	commands []*metaapi.Command
	started  []*job
	failed   []Task
}

func (p *planner) plan(all bookies, now time.Time) *round {
	r := &round{planner: p, bookies: all, now: now}
	if states := all.states(); p.states == nil || !slices.Equal(states, p.states) {
		p.states = states
		r.reviewAll()
	}
	for _, b := range all {
		b.stored = p.state.Usage(b.ID).Bytes
		b.capacity += b.stored
		b.failing = r.queueOf(b.ID).failing(now)
		r.markDamaged(b)
	}
	r.finishJobs()
	r.retry()
	for _, id := range slices.Sorted(maps.Keys(p.stale)) {
		r.review(id)
	}
	p.stale = make(map[int64]bool)
	for _, b := range all {
		r.fill(b)
	}
	for _, b := range all {
		r.rebalance(b)
		// A dead bookie's disk may come back, so its record goes only if it was drained.
		if b.Draining && !b.Live && !b.drainPolled && p.state.Usage(b.ID).Ledgers == 0 {
			r.command(metaapi.Command{RemoveNode: &metaapi.RemoveNode{Node: b.ID}})
		}
	}
	return r
}

func (r *round) command(c metaapi.Command) { r.commands = append(r.commands, &c) }

// reviewAll marks as stale every ledger whose placement needs something. It also ends every wait, since what was waited
// for may have happened.
func (r *round) reviewAll() {
	clear(r.queues)
	clear(r.queued)
	for _, retry := range r.retries {
		retry.retryAt = time.Time{}
	}
	needy := make(map[meta.PartitionKey]bool)
	for placement := range r.state.Placements() {
		// Damage is a matter of one ledger, so the example must not be taken for the ledger that it once was.
		example := *placement.Example
		example.ID = 0
		needsWork := make(map[int32]bool)
		for key := range placement.Partitions {
			replicas := r.state.Topic(key.Topic).Replicas
			if _, known := needsWork[replicas]; !known {
				n := r.bookies.assess(&example, int(replicas), func(string) bool { return false })
				needsWork[replicas] = len(n.targets)+len(n.surplus) > 0
			}
			if needsWork[replicas] {
				needy[key] = true
			}
		}
	}
	for key := range needy {
		for _, l := range r.state.Chain(key) {
			r.stale[l.ID] = true
		}
	}
}

func (r *round) queueOf(bookie string) *copyQueue {
	if r.queues[bookie] == nil {
		r.queues[bookie] = &copyQueue{}
	}
	return r.queues[bookie]
}

func (r *round) markDamaged(b *bookieInfo) {
	for _, id := range slices.Sorted(maps.Keys(b.damaged)) {
		if machine.IsNewDamage(r.state, id, b.ID) {
			r.command(metaapi.Command{MarkDamaged: &metaapi.MarkDamaged{Ledger: id, Bookie: b.ID}})
		}
	}
}

func (r *round) replicas(l *metaapi.Ledger) int { return int(r.state.Topic(l.Topic).Replicas) }

// need returns a ledger and what it needs. The ledger is nil if it has been trimmed.
func (r *round) need(id int64) (*metaapi.Ledger, need) {
	l := r.state.Ledger(id)
	if l == nil {
		return nil, need{}
	}
	failing := func(bookie string) bool { return r.retries[Task{id, bookie}].targetFailing() }
	return l, r.bookies.assess(l, r.replicas(l), failing)
}

// review drops a ledger's surplus copies, and queues it for its targets. A target is recorded only when its turn comes,
// so a bookie that returns in the middle of its repair leaves little to undo.
func (r *round) review(id int64) {
	l, n := r.need(id)
	for _, b := range n.surplus {
		stamp := meta.CopyOn(l, b.ID).Stamp
		r.command(metaapi.Command{DropCopy: &metaapi.DropCopy{Ledger: id, Bookie: b.ID, Stamp: stamp}})
		b.stored -= l.Extent.Bytes
	}
	for _, b := range n.targets {
		r.enqueue(Task{id, b.ID}, n.safety)
	}
}

func (r *round) enqueue(t Task, safety int) {
	if !r.queued[t] && r.jobs[t] == nil && !r.retries[t].waiting() {
		q := r.queueOf(t.Bookie)
		r.queued[t] = true
		q.waiting[safety] = append(q.waiting[safety], t.Ledger)
	}
}

func (r *round) running(bookie string) (jobs int) {
	for t := range r.jobs {
		if t.Bookie == bookie {
			jobs++
		}
	}
	return jobs
}

// fill takes ledgers from a bookie's queue while it has room for jobs. A copy that has first to be recorded comes back
// in the next round, as any changed ledger does.
func (r *round) fill(b *bookieInfo) {
	q := r.queueOf(b.ID)
	for room := maxJobsPerBookie - r.running(b.ID); room > 0 && !r.now.Before(q.resumeAt); {
		id, ok := q.pop()
		if !ok {
			return
		}
		delete(r.queued, Task{id, b.ID})
		switch l, n := r.need(id); {
		case !slices.Contains(n.targets, b):
			r.stale[id] = true
		case meta.CopyOn(l, b.ID) == nil:
			r.beginCopy(l, b)
			room--
		case !meta.CopyOn(l, b.ID).Whole:
			r.start(l, b)
			room--
		}
	}
}

func (r *round) beginCopy(l *metaapi.Ledger, b *bookieInfo) {
	r.command(metaapi.Command{BeginCopy: &metaapi.BeginCopy{Ledger: l.ID, Bookie: b.ID}})
	b.stored += l.Extent.Bytes
}

// A scan offers every ledger in turn to a bookie that is rebalancing.
type scan struct {
	// ahead is taken from its end, so the newest ledgers, which have the longest to live, go first.
	ahead []int64
	moved bool
}

// rebalance gives a bookie that is rebalancing one more ledger, once it has nothing else to copy and no repair is
// waiting. The copy that this makes surplus is dropped like any other. The bookie has its share after a scan that moves
// nothing.
func (r *round) rebalance(b *bookieInfo) {
	if !b.Rebalancing {
		delete(r.scans, b.ID)
		return
	}
	begun := slices.ContainsFunc(r.commands, func(c *metaapi.Command) bool {
		return c.BeginCopy != nil && c.BeginCopy.Bookie == b.ID
	})
	busy := begun || r.running(b.ID) > 0 || len(r.queued) > 0 || r.now.Before(r.queueOf(b.ID).resumeAt)
	if busy || !b.stable || !b.takesCopies() || r.bookies.anyAway() {
		return
	}
	t := r.scans[b.ID]
	if t == nil {
		t = &scan{}
		for l := range r.state.Ledgers() {
			t.ahead = append(t.ahead, l.ID)
		}
		r.scans[b.ID] = t
	}
	for i, id := range slices.Backward(t.ahead) {
		if l := r.state.Ledger(id); l != nil && r.bookies.evensOut(l, r.replicas(l), b) {
			t.ahead = t.ahead[:i]
			t.moved = true
			r.beginCopy(l, b)
			return
		}
	}
	delete(r.scans, b.ID)
	if !t.moved {
		r.command(metaapi.Command{EndRebalance: &metaapi.EndRebalance{Node: b.ID}})
	}
}
