package control

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/metastore/internal/machine"
)

// laneWidth bounds the copies being made on one bookie.
const laneWidth = 4

// A task is to make one bookie's copy of a ledger whole.
type task struct {
	ledger int64
	bookie string
}

// compare orders tasks, so that the same events always give the same round.
func (t task) compare(other task) int {
	return cmp.Or(cmp.Compare(t.ledger, other.ledger), cmp.Compare(t.bookie, other.bookie))
}

// A lane holds the ledgers that wait to be copied to one bookie, by their safety.
type lane struct {
	waiting [stranded + 1][]int64
	// failures counts those in a row that were the bookie's own. Nothing starts before resume.
	failures int
	resume   time.Time
}

func (q *lane) pop() (ledger int64, ok bool) {
	for safety, ids := range q.waiting {
		if n := len(ids); n > 0 {
			q.waiting[safety] = ids[:n-1]
			return ids[n-1], true
		}
	}
	return 0, false
}

// A backlog decides on repair, draining and rebalancing, a round at a time, and
// does no I/O. It follows the metadata in a copy of its own, so that a look at
// every ledger holds nobody up. It takes one only when a bookie's standing or a
// topic's replicas change. Nothing in it needs to outlast the tenure.
type backlog struct {
	state *meta.State
	// held sums up each bookie's recorded copies.
	held map[string]holding
	// standings are those of the last look at every ledger; nil if another is due.
	standings []standing
	// stale ledgers are to be assessed in the next round.
	stale map[int64]bool

	lanes    map[string]*lane
	queued   map[task]bool
	jobs     map[task]*job
	setbacks map[task]*setback
	// sweepAt is when the setbacks are next looked at.
	sweepAt time.Time
	tours   map[string]*tour
}

type holding struct{ ledgers, bytes int64 }

func newBacklog() *backlog {
	return &backlog{
		state: meta.NewState(), held: make(map[string]holding), stale: make(map[int64]bool),
		lanes: make(map[string]*lane), queued: make(map[task]bool), jobs: make(map[task]*job),
		setbacks: make(map[task]*setback), tours: make(map[string]*tour),
	}
}

// observe brings the backlog's copy of the metadata up to date.
func (b *backlog) observe(update *metaapi.Update) {
	if update.Full {
		b.state = meta.NewState()
		clear(b.held)
		b.distrust()
	}
	for i, c := range update.Changes {
		switch {
		case c.Ledger != nil:
			b.account(b.state.Ledger(c.Ledger.ID), -1)
			b.account(c.Ledger, 1)
			b.stale[c.Ledger.ID] = true
		case c.RemovedLedger != nil:
			b.account(b.state.Ledger(*c.RemovedLedger), -1)
		case c.Topic != nil:
			if old := b.state.Topic(c.Topic.ID); old != nil && old.Replicas != c.Topic.Replicas {
				b.distrust()
			}
		case c.RemovedNode != nil:
			delete(b.held, *c.RemovedNode)
			delete(b.tours, *c.RemovedNode)
		}
		b.state.Merge(&metaapi.Update{Changes: update.Changes[i : i+1]})
	}
	b.state.Merge(&metaapi.Update{Version: update.Version})
}

func (b *backlog) account(l *metaapi.Ledger, sign int64) {
	if l == nil {
		return
	}
	var bytes int64
	if l.Extent != nil {
		bytes = l.Extent.Bytes
	}
	for _, c := range l.Copies {
		h := b.held[c.Bookie]
		b.held[c.Bookie] = holding{h.ledgers + sign, h.bytes + sign*bytes}
	}
}

// distrust has the next round look at every ledger.
func (b *backlog) distrust() { b.standings = nil }

// A round is one turn of a backlog. Its commands are to be applied and observed
// before the next, and each of its jobs is to be carried out and handed back.
type round struct {
	*backlog
	fleet fleet
	now   time.Time

	commands []*metaapi.Command
	started  []*job
	failed   []task
}

func (b *backlog) plan(f fleet, now time.Time) *round {
	r := &round{backlog: b, fleet: f, now: now}
	if standings := f.standings(); b.standings == nil || !slices.Equal(standings, b.standings) {
		b.standings = standings
		r.startOver()
	}
	for _, s := range f {
		s.stored = b.held[s.ID].bytes
		s.capacity += s.stored
		s.failing = r.lane(s.ID).failing(now)
		r.heedDamage(s)
	}
	r.conclude()
	r.retry()
	for _, id := range slices.Sorted(maps.Keys(b.stale)) {
		r.review(id)
	}
	b.stale = make(map[int64]bool)
	for _, s := range f {
		r.advance(s)
	}
	for _, s := range f {
		r.spread(s)
		// A dead bookie's disk may come back, so its record goes only if it was drained.
		if s.Draining && !s.Live && !s.watched && b.held[s.ID].ledgers == 0 {
			r.command(metaapi.Command{RemoveNode: &metaapi.RemoveNode{Node: s.ID}})
		}
	}
	return r
}

func (r *round) command(c metaapi.Command) { r.commands = append(r.commands, &c) }

// startOver also cuts every wait short, since what was waited for may have happened.
func (r *round) startOver() {
	clear(r.lanes)
	clear(r.queued)
	for _, s := range r.setbacks {
		s.until = time.Time{}
	}
	for l := range r.state.Ledgers() {
		r.stale[l.ID] = true
	}
}

func (r *round) lane(bookie string) *lane {
	if r.lanes[bookie] == nil {
		r.lanes[bookie] = &lane{}
	}
	return r.lanes[bookie]
}

func (r *round) heedDamage(s *site) {
	for _, id := range slices.Sorted(maps.Keys(s.damaged)) {
		if machine.IsNewDamage(r.state, id, s.ID) {
			r.command(metaapi.Command{MarkDamaged: &metaapi.MarkDamaged{Ledger: id, Bookie: s.ID}})
		}
	}
}

func (r *round) replicas(l *metaapi.Ledger) int { return int(r.state.Topic(l.Topic).Replicas) }

// need returns a ledger and its need; nil and none if it has been trimmed.
func (r *round) need(id int64) (*metaapi.Ledger, need) {
	l := r.state.Ledger(id)
	if l == nil {
		return nil, need{}
	}
	return l, r.fleet.assess(l, r.replicas(l), func(bookie string) bool { return r.setbacks[task{id, bookie}].hopeless() })
}

// review drops a ledger's surplus, and has it wait for its targets. They are
// recorded only when their turn comes, so a bookie that returns in the middle
// of its repair leaves little to undo.
func (r *round) review(id int64) {
	l, n := r.need(id)
	for _, s := range n.surplus {
		r.command(metaapi.Command{DropCopy: &metaapi.DropCopy{Ledger: id, Bookie: s.ID, Stamp: machine.CopyOn(l, s.ID).Stamp}})
		s.stored -= l.Extent.Bytes
	}
	for _, s := range n.targets {
		r.enqueue(task{id, s.ID}, n.safety)
	}
}

func (r *round) enqueue(t task, safety int) {
	if !r.queued[t] && r.jobs[t] == nil && !r.setbacks[t].waiting() {
		q := r.lane(t.bookie)
		r.queued[t], q.waiting[safety] = true, append(q.waiting[safety], t.ledger)
	}
}

func (r *round) running(bookie string) (jobs int) {
	for t := range r.jobs {
		if t.bookie == bookie {
			jobs++
		}
	}
	return jobs
}

// advance fills a bookie's lane. A copy that has first to be recorded comes back
// in the next round, as any changed ledger does.
func (r *round) advance(s *site) {
	q := r.lane(s.ID)
	for room := laneWidth - r.running(s.ID); room > 0 && !r.now.Before(q.resume); {
		id, ok := q.pop()
		if !ok {
			return
		}
		delete(r.queued, task{id, s.ID})
		switch l, n := r.need(id); {
		case !slices.Contains(n.targets, s):
			r.stale[id] = true
		case machine.CopyOn(l, s.ID) == nil:
			r.order(l, s)
			room--
		case !machine.CopyOn(l, s.ID).Whole:
			r.start(l, s)
			room--
		}
	}
}

func (r *round) order(l *metaapi.Ledger, s *site) {
	r.command(metaapi.Command{BeginCopy: &metaapi.BeginCopy{Ledger: l.ID, Bookie: s.ID}})
	s.stored += l.Extent.Bytes
}
