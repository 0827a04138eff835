// Package repair keeps each closed ledger whole on as many bookies as its topic has replicas. The same steps replace a
// dead bookie's copies, fix damage, drain a bookie and give a new one its share. Open ledgers are never copied.
//
// A copy is recorded, then made, then marked whole, and only then is another dropped. Entries are declared lost only
// when every bookie that might have them has said that it does not. The decisions are made by a planner that does no
// I/O, and take effect only as commands that the state machine checks again. No data passes through the metastore.
package repair

import (
	"context"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/quire-mq/quire/internal/backoff"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/rpc"
	"github.com/quire-mq/quire/metastore/internal/consensus"
	"github.com/quire-mq/quire/metastore/internal/liveness"
)

// warningInterval spaces out the log lines about copies that keep failing.
const warningInterval = 10 * time.Second

// Config is what repair needs of the leader.
type Config struct {
	Raft *consensus.Node
	// WithLiveness calls a function that has the tracker to itself.
	WithLiveness func(func(*liveness.Tracker))
	// Grace is how long a bookie may be gone before its copies are made again.
	Grace time.Duration
	// Pool is for calling bookies.
	Pool    *rpc.Pool
	Metrics Metrics
	Logger  *slog.Logger
}

// Metrics counts what repair has done.
type Metrics struct {
	Copied, CopiedBytes, Failures, Dropped, Damaged, Lost prometheus.Counter
}

// A Task is to make one bookie's copy of a ledger whole.
type Task struct {
	Ledger int64
	Bookie string
}

// Status is what repair is doing. It is never modified once it is published.
type Status struct {
	// Copying holds the tasks under way. Their tombstones must be held back, since a copy that arrived after its tombstone
	// would stay for ever.
	Copying map[Task]bool
	// Waiting counts the tasks yet to be begun, or to be tried again.
	Waiting int
	// Stuck describes the latest of the failures that keep recurring, or is empty.
	Stuck string
}

// A Repairer drives a planner for one term: it proposes the planner's commands and runs its jobs.
type Repairer struct {
	cfg    Config
	status atomic.Pointer[Status]

	// Only Run uses these.
	planner  *planner
	workers  sync.WaitGroup
	ended    chan *job
	warnedAt time.Time
	stuck    string
}

// New returns a repairer, which does nothing until Run.
func New(cfg Config) *Repairer {
	r := &Repairer{cfg: cfg, planner: newPlanner(), ended: make(chan *job)}
	r.status.Store(&Status{})
	return r
}

// Status returns what the latest round left under way. Any goroutine may call it.
func (r *Repairer) Status() Status { return *r.status.Load() }

// Run repairs until ctx ends. It has its own goroutine, so that no amount of repair delays a takeover.
func (r *Repairer) Run(ctx context.Context) {
	defer r.workers.Wait()
	for {
		_, changed := r.cfg.Raft.Version()
		if err := r.runRound(ctx); err != nil {
			r.cfg.Logger.Debug("repair will try again", "error", err)
			r.planner.reviewAllNext()
			changed = nil
		}
		select {
		case <-changed:
		case <-time.After(backoff.UntilTick(meta.HeartbeatInterval)):
		case j := <-r.ended:
			r.collect(j)
		case <-ctx.Done():
			return
		}
	}
}

// collect marks a job as ended, and any others that have. Only then does the planner read their results.
func (r *Repairer) collect(j *job) {
	for {
		j.ended = time.Now()
		select {
		case j = <-r.ended:
		default:
			return
		}
	}
}

func (r *Repairer) runRound(ctx context.Context) error {
	p := r.planner
	if version, _ := r.cfg.Raft.Version(); version != p.state.Version() {
		p.observe(r.cfg.Raft.Updates(p.state.Version()))
	}
	now := time.Now()
	var all bookies
	r.cfg.WithLiveness(func(live *liveness.Tracker) { all = surveyBookies(p.state, live, r.cfg.Grace, now) })

	round := p.plan(all, now)
	r.reportFailures(round)
	r.publish()
	for _, j := range round.started {
		r.workers.Go(func() {
			j.result = j.run(ctx, r.cfg.Pool)
			select {
			case r.ended <- j:
			case <-ctx.Done():
			}
		})
	}
	for batch := range slices.Chunk(round.commands, consensus.MaxEntryCommands) {
		outcomes, err := r.cfg.Raft.Propose(ctx, batch)
		if err != nil {
			return err
		}
		for i, outcome := range outcomes.Outcomes {
			if outcome.Refusal == nil {
				r.reportApplied(batch[i])
			}
		}
	}
	return nil
}

func (r *Repairer) publish() {
	p := r.planner
	status := &Status{Copying: make(map[Task]bool), Waiting: len(p.queued) + len(p.retries), Stuck: r.stuck}
	for t := range p.jobs {
		status.Copying[t] = true
	}
	r.status.Store(status)
}

func (r *Repairer) reportFailures(round *round) {
	if len(round.retries) == 0 {
		r.stuck = ""
	}
	for _, t := range round.failed {
		r.cfg.Metrics.Failures.Inc()
		retry := round.retries[t]
		if retry == nil || retry.failures < maxTargetFailures {
			continue
		}
		r.stuck = fmt.Sprintf("cannot copy ledger %d to the bookie at %s: %v",
			t.Ledger, round.bookies.find(t.Bookie).Address, retry.err)
		if round.now.Sub(r.warnedAt) >= warningInterval {
			r.warnedAt = round.now
			r.cfg.Logger.Warn("repair is held up", "copies", len(round.retries), "latest", r.stuck)
		}
	}
}

// reportApplied counts a command that has been applied, and logs one that is bad news.
func (r *Repairer) reportApplied(c *metaapi.Command) {
	s, metrics := r.planner.state, r.cfg.Metrics
	switch {
	case c.ConfirmCopy != nil:
		j := r.planner.jobs[Task{c.ConfirmCopy.Ledger, c.ConfirmCopy.Bookie}]
		metrics.Copied.Inc()
		metrics.CopiedBytes.Add(float64(j.record.Extent.Bytes))
	case c.DropCopy != nil:
		metrics.Dropped.Inc()
	case c.MarkDamaged != nil:
		metrics.Damaged.Inc()
		r.cfg.Logger.Warn("a copy is damaged, and will be repaired or deleted",
			"ledger", c.MarkDamaged.Ledger, "bookie", s.Node(c.MarkDamaged.Bookie).Address)
	case c.DeclareLost != nil:
		l, entries := s.Ledger(c.DeclareLost.Ledger), c.DeclareLost.Entries
		metrics.Lost.Add(float64(entries.Limit - entries.First))
		r.cfg.Logger.Error("messages are lost: no bookie has these entries; readers will be told of a gap",
			"topic", s.Topic(l.Topic).Name, "partition", l.Partition, "ledger", l.ID,
			"first", entries.First, "limit", entries.Limit)
	}
}
