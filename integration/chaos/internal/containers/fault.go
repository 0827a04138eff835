package containers

import (
	"context"
	"fmt"
	"math/rand/v2"
	"strings"

	"golang.org/x/sync/errgroup"

	"github.com/quire-mq/quire/integration/chaos/internal/nemesis"
)

// killed is the exit code of a process that SIGKILL ended.
const killed = 128 + 9

// Kinds lists the faults that containers can suffer. A killed one keeps its page
// cache, so power cuts are not among them.
func Kinds() []nemesis.Kind {
	return []nemesis.Kind{
		nemesis.Kill, nemesis.Restart, nemesis.Pause,
		nemesis.Partition, nemesis.OneWay, nemesis.Partial, nemesis.Orphan, nemesis.Loss,
		nemesis.Wipe, nemesis.FlipBits, nemesis.Shorten, nemesis.FullDisk, nemesis.Scale, nemesis.Resize,
		nemesis.OldDisk, nemesis.TornWrite, nemesis.WrongClock, nemesis.SlowSync,
		nemesis.LateCalls, nemesis.RepeatedCalls, nemesis.Restore,
	}
}

// Kinds implements nemesis.Cluster.
func (*Cluster) Kinds() []nemesis.Kind { return Kinds() }

// Inject implements nemesis.Cluster.
func (c *Cluster) Inject(ctx context.Context, fault nemesis.Fault) (nemesis.Effect, error) {
	nodes, rng := c.lookup(fault.Nodes...), rand.New(rand.NewPCG(fault.Seed, 0))
	switch fault.Kind {
	case nemesis.Kill:
		return halt(ctx, nodes, (*node).kill, exited(killed), c.start)
	case nemesis.Restart:
		return halt(ctx, nodes, (*node).terminate, exited(0), c.start)
	case nemesis.Pause:
		return halt(ctx, nodes, (*node).pause, "paused", func(ctx context.Context, n *node) error { return n.unpause(ctx) })
	case nemesis.Partition, nemesis.OneWay, nemesis.Partial, nemesis.Orphan, nemesis.Loss:
		return c.addFilter(ctx, fault, rng)
	case nemesis.Wipe:
		return c.wipe(ctx, nodes[0])
	case nemesis.FlipBits:
		return flipBits(nodes[0], rng), nil
	case nemesis.Shorten:
		return c.shorten(ctx, nodes[0], rng)
	case nemesis.FullDisk:
		return c.fillDisk(ctx, nodes[0])
	case nemesis.OldDisk:
		return c.oldDisk(ctx, nodes[0])
	case nemesis.TornWrite:
		return tornWrite(nodes[0], fault.Bits(), rng), nil
	case nemesis.WrongClock:
		offset := fault.ClockOffset()
		return clockOffset.set(nodes, int64(offset.Seconds()), fmt.Sprint("readings of the clock were off by ", offset))
	case nemesis.SlowSync:
		return syncDelay.set(nodes, int64(fault.SyncDelay()), fmt.Sprint("syncs were delayed by ", fault.SyncDelay()))
	case nemesis.Restore:
		return c.restore(ctx, nodes, fault.Backup)
	default:
		return nil, fmt.Errorf("containers cannot suffer %s", fault.Kind)
	}
}

// An effect is a nemesis.Effect made of two functions.
type effect struct {
	confirm func(context.Context) (string, error)
	heal    func(context.Context) error
}

func (e effect) Confirm(ctx context.Context) (string, error) { return e.confirm(ctx) }
func (e effect) Heal(ctx context.Context) error              { return e.heal(ctx) }

// halt stops nodes in one way, which should leave them with the given status.
func halt(ctx context.Context, nodes []*node, stop func(*node, context.Context) error, want string, resume func(context.Context, *node) error) (nemesis.Effect, error) {
	if err := inParallel(nodes, func(n *node) error { return stop(n, ctx) }); err != nil {
		return nil, err
	}
	return effect{
		confirm: func(ctx context.Context) (string, error) {
			var all []string
			for _, n := range nodes {
				evidence, err := n.expect(ctx, want)
				if err != nil {
					return "", err
				}
				all = append(all, evidence)
			}
			return strings.Join(all, ", "), nil
		},
		heal: func(ctx context.Context) error {
			return inParallel(nodes, func(n *node) error { return resume(ctx, n) })
		},
	}, nil
}

// inParallel does something to some nodes at once.
func inParallel(nodes []*node, do func(*node) error) error {
	var group errgroup.Group
	for _, n := range nodes {
		group.Go(func() error { return do(n) })
	}
	return group.Wait()
}

func (n *node) pause(ctx context.Context) error {
	_, err := docker(ctx, "pause", n.container)
	return err
}

func (n *node) unpause(ctx context.Context) error {
	_, err := docker(ctx, "unpause", n.container)
	return err
}
