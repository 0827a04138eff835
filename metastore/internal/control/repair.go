package control

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/quire-mq/quire/internal/backoff"
	"github.com/quire-mq/quire/internal/gen/metaapi"
)

// complaintInterval spaces out the log lines about copies that keep failing.
const complaintInterval = 10 * time.Second

// repairStatus is what the rest of the controller knows of repair.
type repairStatus struct {
	// copying holds the tasks under way. Their tombstones are held back, since a
	// copy that arrived after its tombstone would stay for ever.
	copying map[task]bool
	// waiting counts the tasks yet to be begun, or to be tried again.
	waiting int
	// trouble is the latest of the failures that keep recurring, if any do.
	trouble string
}

// A repairer drives a backlog: it proposes its commands and carries out its jobs.
type repairer struct {
	*Controller
	backlog    *backlog
	workers    sync.WaitGroup
	ended      chan ending
	complained time.Time
	trouble    string
}

type ending struct {
	job    *job
	result result
}

// repair runs until ctx ends. It is apart from the controller's other work, so
// that no amount of it delays a verdict or a takeover.
func (c *Controller) repair(ctx context.Context) {
	r := &repairer{Controller: c, backlog: newBacklog(), ended: make(chan ending)}
	defer r.workers.Wait()
	for {
		_, changed := c.raft.Version()
		if err := r.turn(ctx); err != nil {
			c.logger.Debug("repair will try again", "error", err)
			r.backlog.distrust()
			changed = nil
		}
		select {
		case <-changed:
		case <-time.After(backoff.UntilTick(restTick)):
		case e := <-r.ended:
			r.collect(e)
		case <-ctx.Done():
			return
		}
	}
}

// collect takes back a job, and any others that have ended.
func (r *repairer) collect(e ending) {
	for {
		e.job.result, e.job.ended = e.result, time.Now()
		select {
		case e = <-r.ended:
		default:
			return
		}
	}
}

func (r *repairer) turn(ctx context.Context) error {
	b := r.backlog
	if version, _ := r.raft.Version(); version != b.state.Version() {
		b.observe(r.raft.Since(b.state.Version()))
	}
	now := time.Now()
	r.mu.Lock()
	f := surveyBookies(b.state, r.liveness, r.grace, now)
	r.mu.Unlock()

	round := b.plan(f, now)
	r.complain(round)
	r.publish()
	for _, j := range round.started {
		r.workers.Go(func() {
			e := ending{j, j.carryOut(ctx, r.pool)}
			select {
			case r.ended <- e:
			case <-ctx.Done():
			}
		})
	}
	for batch := range slices.Chunk(round.commands, entryCommands) {
		outcomes, err := r.raft.Propose(ctx, batch)
		if err != nil {
			return err
		}
		for i, outcome := range outcomes.Outcomes {
			if outcome.Refusal == nil {
				r.record(batch[i])
			}
		}
	}
	return nil
}

func (r *repairer) complain(round *round) {
	if len(round.setbacks) == 0 {
		r.trouble = ""
	}
	for _, t := range round.failed {
		r.metrics.failures.Inc()
		s := round.setbacks[t]
		if s == nil || s.failures < patience {
			continue
		}
		r.trouble = fmt.Sprintf("cannot copy ledger %d to the bookie at %s: %v", t.ledger, round.fleet.site(t.bookie).Address, s.err)
		if round.now.Sub(r.complained) >= complaintInterval {
			r.complained = round.now
			r.logger.Warn("repair is held up", "copies", len(round.setbacks), "latest", r.trouble)
		}
	}
}

func (r *repairer) publish() {
	status := repairStatus{copying: make(map[task]bool), waiting: len(r.backlog.queued) + len(r.backlog.setbacks), trouble: r.trouble}
	for t := range r.backlog.jobs {
		status.copying[t] = true
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.repairs = status
}

// record counts a command that has been applied, and logs one that is bad news.
func (r *repairer) record(c *metaapi.Command) {
	s := r.backlog.state
	switch {
	case c.ConfirmCopy != nil:
		r.metrics.copied.Inc()
		r.metrics.copiedBytes.Add(float64(r.backlog.jobs[task{c.ConfirmCopy.Ledger, c.ConfirmCopy.Bookie}].record.Extent.Bytes))
	case c.DropCopy != nil:
		r.metrics.dropped.Inc()
	case c.MarkDamaged != nil:
		r.metrics.damaged.Inc()
		r.logger.Warn("a copy is damaged, and will be repaired or deleted", "ledger", c.MarkDamaged.Ledger, "bookie", s.Node(c.MarkDamaged.Bookie).Address)
	case c.DeclareLost != nil:
		l, entries := s.Ledger(c.DeclareLost.Ledger), c.DeclareLost.Entries
		r.metrics.lost.Add(float64(entries.Limit - entries.First))
		r.logger.Error("messages are lost: no bookie has these entries; readers will be told of a gap",
			"topic", s.Topic(l.Topic).Name, "partition", l.Partition, "ledger", l.ID, "first", entries.First, "limit", entries.Limit)
	}
}
