// Package control is the controller: what the metastore's leader does beyond ordering commands. It finds dead nodes,
// gives partitions and groups to brokers, places ledgers, hands out tombstones, keeps the Raft group's members, aborts
// abandoned transactions, ends a restore and answers operators. It runs package repair too.
//
// A controller lasts for one term as leader, and starts knowing nothing but the metadata. Its decisions are functions
// of a view, do no I/O, and take effect only as commands that the state machine checks again, so a wrong or late one
// costs a move and never data. While nothing changes it proposes nothing.
package control

import (
	"context"
	"log/slog"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/quire-mq/quire/internal/backoff"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/node"
	"github.com/quire-mq/quire/internal/rpc"
	"github.com/quire-mq/quire/internal/wake"
	"github.com/quire-mq/quire/metastore/internal/consensus"
	"github.com/quire-mq/quire/metastore/internal/liveness"
	"github.com/quire-mq/quire/metastore/internal/placement"
	"github.com/quire-mq/quire/metastore/internal/repair"
)

const (
	// tick is how often the timers are checked, and idleTick how often while the metadata does not change and every node
	// is well. Waking is most of what an idle controller costs.
	tick     = 50 * time.Millisecond
	idleTick = meta.HeartbeatInterval
)

// Config is what a node's controllers share from one term to the next.
type Config struct {
	// Self is the node's id.
	Self string
	// RepairGrace is how long a bookie may be gone before its copies are made again.
	RepairGrace time.Duration
	// Speedup shortens the time that it takes to find a node dead, or stable.
	Speedup backoff.Speedup
	// MaxLedgers is the cluster's capacity for ledgers.
	MaxLedgers int
	// Pool is for calling bookies.
	Pool    *rpc.Pool
	Metrics Metrics
	Logger  *slog.Logger
}

// Metrics counts what a node's controllers have done, over all its terms.
type Metrics struct {
	Deaths, Moves, Overruled prometheus.Counter
	Repair                   repair.Metrics
}

// A Controller runs the cluster for one term.
type Controller struct {
	*leader
	// Operator answers the calls that drain and forget nodes.
	Operator *Operator

	assigner    assigner
	membership  membership
	tombstones  tombstones
	revocations revocations
	timeouts    transactionTimeouts
	// jumps is guarded by the leader's lock.
	jumps jumpTimer

	cluster string
	done    <-chan struct{}
	// disconnects is signalled when a connection that has carried heartbeats closes.
	disconnects wake.Signal
}

// New returns the controller for a term, which lasts as long as ctx. It waits for the entries of earlier terms to be
// applied, and gives a new cluster its id.
func New(ctx context.Context, raftNode *consensus.Node, cfg Config) (*Controller, error) {
	if err := raftNode.Barrier(ctx); err != nil {
		return nil, err
	}
	l := &leader{cfg: cfg, raft: raftNode}
	c := &Controller{
		leader: l, Operator: &Operator{leader: l}, assigner: assigner{leader: l}, membership: membership{leader: l},
		tombstones:  tombstones{l, make(map[metaapi.Tombstone]bool)},
		revocations: revocations{l, make(exchanges)},
		timeouts:    transactionTimeouts{leader: l},
		done:        ctx.Done(), disconnects: wake.NewSignal(),
	}
	for {
		raftNode.Read(func(s *meta.State) { c.cluster = s.Cluster().ID })
		if c.cluster != "" {
			break
		}
		begin := &metaapi.Command{BeginCluster: &metaapi.BeginCluster{Cluster: node.NewID()}}
		if err := l.propose(ctx, begin, raiseFormat()); err != nil {
			return nil, err
		}
	}
	l.live = liveness.New(time.Now(), cfg.Speedup)
	l.repairer = repair.New(repair.Config{
		Raft: raftNode, WithLiveness: l.withLiveness, Grace: cfg.RepairGrace,
		Pool: cfg.Pool, Metrics: cfg.Metrics.Repair, Logger: cfg.Logger,
	})
	return c, nil
}

// Cluster returns the cluster's id.
func (c *Controller) Cluster() string { return c.cluster }

// Done returns a channel that is closed when the term ends.
func (c *Controller) Done() <-chan struct{} { return c.done }

// Run does the controller's own work until ctx ends.
func (c *Controller) Run(ctx context.Context) {
	var wg sync.WaitGroup
	defer wg.Wait()
	wg.Go(func() { c.revocations.run(ctx) })
	c.finishRestore(ctx)
	wg.Go(func() { c.repairer.Run(ctx) })

	timer := time.NewTimer(tick)
	defer timer.Stop()
	periodic, idle := true, false
	for {
		_, changed := c.raft.Version()
		if err := c.step(ctx, periodic); err != nil {
			c.cfg.Logger.Debug("the controller will try again", "error", err)
			changed = nil
		}
		if periodic {
			c.view(func(v view) { idle = changed != nil && v.live.AllPunctual(v.AllNodes(), v.now) })
			if idle {
				timer.Reset(backoff.UntilTick(idleTick))
			} else {
				timer.Reset(tick)
			}
		}
		periodic = true
		select {
		case <-changed:
			periodic = false
			if idle {
				idle = false
				timer.Reset(tick)
			}
		case <-c.disconnects:
		case <-timer.C:
		case <-ctx.Done():
			return
		}
	}
}

// step does what is urgent after any change, and on a periodic step also what gains from being batched.
func (c *Controller) step(ctx context.Context, periodic bool) error {
	steps := []func(context.Context) error{c.markDead, c.assigner.assign}
	if periodic {
		steps = append(steps, c.assigner.balance, c.tombstones.removeDeleted, c.timeouts.abortOverdue,
			c.membership.reconfigure, c.membership.prune, c.membership.upgrade)
	}
	for _, step := range steps {
		if err := step(ctx); err != nil {
			return err
		}
	}
	return nil
}

// Place fills in the write set of each command that opens a ledger. One that is short is left for the state machine to
// refuse, since the command may be a repeat.
func (c *Controller) Place(commands []*metaapi.Command) {
	if !slices.ContainsFunc(commands, (*metaapi.Command).IsSetOpenLedger) {
		return
	}
	random := rand.New(rand.NewPCG(rand.Uint64(), rand.Uint64()))
	c.view(func(v view) {
		bookies := v.Nodes(metaapi.Role_BOOKIE)
		for _, command := range commands {
			if open := command.OpenLedger; open != nil && open.Claim != nil {
				if topic := v.Topic(open.Claim.Topic); topic != nil {
					open.WriteSet = placement.WriteSet(topic, bookies, open.Avoid, v.live, random)
				}
			}
		}
	})
}

// leader is what the controller's jobs share: their way to see the cluster, and their way to change it.
type leader struct {
	cfg      Config
	raft     *consensus.Node
	repairer *repair.Repairer

	// mu guards live, and whatever else the jobs use within a view. It is taken inside a read of the metadata, never
	// around one.
	mu   sync.Mutex
	live *liveness.Tracker
}

// A view is the cluster as the leader sees it at one moment.
type view struct {
	*meta.State
	live *liveness.Tracker
	// members is the Raft group, and self is the leader's own id.
	members []consensus.Member
	self    string
	repairs repair.Status
	now     time.Time
}

// view calls f with a view, in which nothing else changes until f returns.
func (l *leader) view(f func(view)) {
	members := l.raft.Members()
	l.raft.Read(func(s *meta.State) {
		l.withLiveness(func(live *liveness.Tracker) {
			f(view{s, live, members, l.cfg.Self, l.repairer.Status(), time.Now()})
		})
	})
}

func (l *leader) withLiveness(f func(*liveness.Tracker)) {
	l.mu.Lock()
	defer l.mu.Unlock()
	f(l.live)
}

// propose applies commands in as few entries as it can. It ignores refusals: they mean that the metadata has moved on,
// which the next step will see.
func (l *leader) propose(ctx context.Context, commands ...*metaapi.Command) error {
	for batch := range slices.Chunk(commands, consensus.MaxEntryCommands) {
		if _, err := l.raft.Propose(ctx, batch); err != nil {
			return err
		}
	}
	return nil
}

// apply applies one command, and returns its refusal as an error.
func (l *leader) apply(ctx context.Context, command *metaapi.Command) error {
	outcomes, err := l.raft.Propose(ctx, []*metaapi.Command{command})
	if err == nil && outcomes.Outcomes[0].Refusal != nil {
		return outcomes.Outcomes[0].Refusal
	}
	return err
}

// logAttrs describes a node in a log line, followed by any other attributes.
func logAttrs(n *metaapi.Node, more ...any) []any {
	return append([]any{"kind", strings.ToLower(n.Role.String()), "id", n.ID, "address", n.Address}, more...)
}
