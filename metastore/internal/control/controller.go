// Package control is the controller: what the metastore's leader does beyond
// ordering commands. It judges which nodes live, gives partitions owners and
// heirs, places ledgers, has their copies repaired and moved, hands out
// tombstones and keeps the Raft group's members.
//
// A controller lasts for one tenure as leader, and starts knowing nothing but
// the metadata. Its decisions are made by functions that do no I/O, and take
// effect only as commands that the state machine checks again, so a wrong or
// late one costs a move and never data. While nothing changes it proposes nothing.
//
// A copy is recorded, then made, then marked whole, and only then is another
// dropped. Entries are declared lost only when every bookie that might have them
// has said that it does not.
package control

import (
	"context"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/quire-mq/quire/internal/backoff"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/node"
	"github.com/quire-mq/quire/internal/rpc"
	"github.com/quire-mq/quire/metastore/internal/consensus"
)

const (
	// tick is how often the timers are looked at, and restTick how often while the
	// metadata stands still and every node is well. Waking is most of what rest costs.
	tick     = 50 * time.Millisecond
	restTick = meta.HeartbeatInterval
	// entryCommands bounds the commands that the controller puts in one entry.
	entryCommands = 2048
)

// Config is what a node's controllers share from one tenure to the next.
type Config struct {
	// Self is the node's id.
	Self string
	// RepairGrace is how long a bookie may be gone before its copies are made again.
	RepairGrace time.Duration
	// Speedup shortens the time that it takes to find a node dead, or steady.
	Speedup backoff.Speedup
	// Pool is for calling bookies.
	Pool    *rpc.Pool
	Metrics *Metrics
	Logger  *slog.Logger
}

// A Controller runs the cluster for one tenure.
type Controller struct {
	raft    *consensus.Node
	self    string
	cluster string
	grace   time.Duration
	pool    *rpc.Pool
	metrics *Metrics
	logger  *slog.Logger
	// over is closed when the tenure ends.
	over <-chan struct{}

	// hangUps is signalled when a connection that has carried heartbeats closes.
	hangUps chan struct{}

	// operating is held for one of an operator's calls.
	operating sync.Mutex

	// mu is taken inside a read of the metadata, never around one.
	mu       sync.Mutex
	liveness *liveness
	// buried holds the tombstones that are carried out, but still in the metadata.
	buried  map[metaapi.Tombstone]bool
	repairs repairStatus

	// planned is the version at which every partition that could have an owner
	// had one. Only Run uses it and the balancer.
	planned  int64
	balancer balancer
}

// New returns the controller for a tenure, which lasts as long as ctx. It waits
// for the entries of earlier terms to be applied, and gives a new cluster its id.
func New(ctx context.Context, raft *consensus.Node, cfg Config) (*Controller, error) {
	if err := raft.Barrier(ctx); err != nil {
		return nil, err
	}
	c := &Controller{
		raft: raft, self: cfg.Self, grace: cfg.RepairGrace, pool: cfg.Pool, metrics: cfg.Metrics, logger: cfg.Logger,
		over: ctx.Done(), hangUps: make(chan struct{}, 1), buried: make(map[metaapi.Tombstone]bool),
	}
	for {
		raft.Read(func(s *meta.State) { c.cluster = s.Cluster().ID })
		if c.cluster != "" {
			c.liveness = newLiveness(time.Now())
			c.liveness.speedup = cfg.Speedup
			return c, nil
		}
		begin := &metaapi.Command{BeginCluster: &metaapi.BeginCluster{Cluster: node.NewID()}}
		if err := c.propose(ctx, begin, raiseFormat()); err != nil {
			return nil, err
		}
	}
}

// Cluster returns the cluster's id.
func (c *Controller) Cluster() string { return c.cluster }

// Over returns a channel that is closed when the tenure ends.
func (c *Controller) Over() <-chan struct{} { return c.over }

// Run does the controller's own work until ctx ends.
func (c *Controller) Run(ctx context.Context) {
	var wg sync.WaitGroup
	defer wg.Wait()
	wg.Go(func() { c.shareRevocations(ctx) })
	c.finishRestore(ctx)
	wg.Go(func() { c.repair(ctx) })
	timer := time.NewTimer(tick)
	defer timer.Stop()
	for chores, resting := true, false; ; {
		_, changed := c.raft.Version()
		if err := c.step(ctx, chores); err != nil {
			c.logger.Debug("the controller will try again", "error", err)
			changed = nil
		}
		if chores {
			c.view(func(s *meta.State) { resting = changed != nil && c.liveness.calm(allNodes(s), time.Now()) })
			if resting {
				timer.Reset(backoff.UntilTick(restTick))
			} else {
				timer.Reset(tick)
			}
		}
		select {
		case <-changed:
			if chores = false; resting {
				resting = false
				timer.Reset(tick)
			}
		case <-c.hangUps:
			chores = true
		case <-timer.C:
			chores = true
		case <-ctx.Done():
			return
		}
	}
}

// step does what is urgent, and then, if asked, what gains from being batched.
func (c *Controller) step(ctx context.Context, chores bool) error {
	steps := []func(context.Context) error{c.judge, c.assign}
	if chores {
		steps = append(steps, c.balance, c.bury, c.regroup, c.prune, c.upgrade)
	}
	for _, step := range steps {
		if err := step(ctx); err != nil {
			return err
		}
	}
	return nil
}

// view calls f with the metadata and the controller's memory standing still.
func (c *Controller) view(f func(*meta.State)) {
	c.raft.Read(func(s *meta.State) {
		c.mu.Lock()
		defer c.mu.Unlock()
		f(s)
	})
}

// propose applies commands in as few entries as may be. A refusal means that
// the metadata moved on, which the next step will see.
func (c *Controller) propose(ctx context.Context, commands ...*metaapi.Command) error {
	for batch := range slices.Chunk(commands, entryCommands) {
		if _, err := c.raft.Propose(ctx, batch); err != nil {
			return err
		}
	}
	return nil
}

// command applies one command, and returns its refusal as an error.
func (c *Controller) command(ctx context.Context, command *metaapi.Command) error {
	outcomes, err := c.raft.Propose(ctx, []*metaapi.Command{command})
	if err == nil && outcomes.Outcomes[0].Refusal != nil {
		return outcomes.Outcomes[0].Refusal
	}
	return err
}

func (c *Controller) judge(ctx context.Context) error {
	var dead []*metaapi.Node
	c.view(func(s *meta.State) {
		c.liveness.slack = c.raft.Slack()
		dead = c.liveness.judge(allNodes(s), time.Now())
	})
	var commands []*metaapi.Command
	for _, n := range dead {
		if n.ID == c.self {
			continue
		}
		level := slog.LevelWarn
		if n.Leaving || n.Draining {
			level = slog.LevelInfo
		} else {
			c.metrics.deaths.Inc()
		}
		c.logger.Log(ctx, level, "a node is down", describe(n)...)
		commands = append(commands, &metaapi.Command{MarkDead: &metaapi.MarkDead{Node: n.ID}})
	}
	return c.propose(ctx, commands...)
}

func (c *Controller) assign(ctx context.Context) error {
	if version, _ := c.raft.Version(); version == c.planned {
		return nil
	}
	update := c.raft.Since(c.planned)
	c.balancer.due = c.balancer.due || stirs(update)
	if unsettles(update) {
		var commands []*metaapi.Command
		c.view(func(s *meta.State) { commands = append(assignGroups(s, c.liveness), assignOrphans(s, c.liveness)...) })
		if err := c.propose(ctx, commands...); err != nil {
			return err
		}
	}
	c.planned = update.Version
	return nil
}

func (c *Controller) balance(ctx context.Context) error {
	var r *roster
	c.view(func(s *meta.State) { r = c.balancer.survey(s, c.liveness, time.Now()) })
	if r == nil {
		return nil
	}
	commands := c.balancer.plan(r, time.Now())
	if err := c.propose(ctx, commands...); err != nil {
		return err
	}
	overruled := 0
	for _, command := range commands {
		if command.Move != nil {
			c.metrics.moves.Inc()
		} else if command.Assign != nil {
			overruled++
		}
	}
	if overruled > 0 {
		c.metrics.overruled.Add(float64(overruled))
		c.logger.Warn("owners did not hand over in time, so their heirs take over", "partitions", overruled)
	}
	return nil
}

func (c *Controller) regroup(ctx context.Context) error {
	var next move
	var unmarked bool
	members := c.raft.Members()
	c.view(func(s *meta.State) {
		next, unmarked = nextMove(s, members, c.liveness, time.Now()), c.liveness.regrouped == regrouping
		if next != (move{}) {
			c.liveness.regrouped = regrouping
		}
	})
	switch {
	case next.dismiss == c.self:
		// The next leader dismisses this node.
		c.raft.TransferLeadership(c.Heirs())
	case next.dismiss != "":
		c.logger.Info("letting go of a metastore node that is drained, forgotten or replaced", "id", next.dismiss)
		return c.raft.Remove(ctx, next.dismiss)
	case next.admit != "":
		c.logger.Info("taking in a new metastore node", "id", next.admit)
		return c.raft.AddNonvoter(ctx, next.admit)
	case next.promote != "":
		c.logger.Info("a new metastore node has caught up, and now votes", "id", next.promote)
		return c.raft.Promote(ctx, next.promote)
	case unmarked:
		if err := c.propose(ctx, &metaapi.Command{BumpVersion: &metaapi.BumpVersion{}}); err != nil {
			return err
		}
		c.view(func(s *meta.State) { c.liveness.regrouped = s.Version() })
	}
	return nil
}

func (c *Controller) prune(ctx context.Context) error {
	var commands []*metaapi.Command
	members := c.raft.Members()
	c.view(func(s *meta.State) {
		for _, id := range obsolete(s, members, c.liveness, time.Now()) {
			commands = append(commands, &metaapi.Command{RemoveNode: &metaapi.RemoveNode{Node: id}})
		}
	})
	return c.propose(ctx, commands...)
}

// Heirs returns the voters that could lead in this node's place.
func (c *Controller) Heirs() []string {
	members := c.raft.Members()
	var heirs []string
	c.view(func(s *meta.State) {
		for _, m := range members {
			if m.Voter && m.ID != c.self && c.liveness.present(m.ID) && !draining(s, m.ID) {
				heirs = append(heirs, m.ID)
			}
		}
	})
	return heirs
}

func allNodes(s *meta.State) []*metaapi.Node {
	return slices.Concat(s.Nodes(metaapi.Role_BROKER), s.Nodes(metaapi.Role_BOOKIE), s.Nodes(metaapi.Role_METASTORE))
}

func describe(n *metaapi.Node) []any {
	return []any{"kind", strings.ToLower(n.Role.String()), "id", n.ID, "address", n.Address}
}
