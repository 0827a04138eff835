package inprocess

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"syscall"
	"time"

	"github.com/quire-mq/quire/integration/chaos/internal/nemesis"
	"github.com/quire-mq/quire/internal/testcluster"
)

type effect struct {
	confirm func(context.Context) (string, error)
	heal    func() error
}

func (e effect) Confirm(ctx context.Context) (string, error) { return e.confirm(ctx) }

func (e effect) Heal(context.Context) error { return e.heal() }

// Inject implements nemesis.Cluster.
func (c *Cluster) Inject(ctx context.Context, f nemesis.Fault) (nemesis.Effect, error) {
	nodes, random := c.findAll(f.Nodes), rand.New(rand.NewPCG(f.Seed, 0))
	switch f.Kind {
	case nemesis.Kill:
		c.cluster.Kill(nodes...)
		return down("", nodes...), nil
	case nemesis.Restart:
		for _, n := range nodes {
			n.Stop()
		}
		return down("", nodes...), nil
	case nemesis.PowerCut, nemesis.Blackout:
		// Recovery makes do with any one copy, so chance alone would seldom expose a blackout's loss.
		return c.cutPower(ctx, nodes, f.Kind == nemesis.Blackout && random.IntN(4) > 0), nil
	case nemesis.Pause:
		f.Peers, f.Clients = c.nodes, true
		return c.cut(c.links(f)), nil
	case nemesis.Partition, nemesis.OneWay, nemesis.Partial, nemesis.Orphan:
		return c.cut(c.links(f)), nil
	case nemesis.Delay:
		return c.delay(c.links(f), time.Duration(5+random.IntN(200))*time.Millisecond), nil
	case nemesis.Reset:
		return c.reset(c.links(f)), nil
	case nemesis.Wipe:
		return c.wipe(nodes[0]), nil
	case nemesis.FlipBits:
		return flipBits(nodes[0], random), nil
	case nemesis.Shorten:
		return shorten(nodes[0], random), nil
	case nemesis.FullDisk:
		return fill(nodes[0]), nil
	case nemesis.OldDisk:
		return oldDisk(nodes[0]), nil
	case nemesis.TornWrite:
		return tornWrite(nodes[0], f.Bits(), random), nil
	case nemesis.WrongClock:
		return wrongClock(nodes[0], f.ClockOffset()), nil
	case nemesis.SlowSync:
		return slowSyncs(nodes, f.SyncDelay()), nil
	case nemesis.Restore:
		return c.restore(nodes, f.Backup)
	}
	return nil, fmt.Errorf("cannot inject %s", f.Kind)
}

// down is the effect of having stopped nodes.
func down(detail string, nodes ...*testcluster.Node) effect {
	return effect{
		confirm: func(ctx context.Context) (string, error) {
			for _, n := range nodes {
				// No fault cuts a host off from itself.
				if err := probe(ctx, link{n.Host, n.Host}); !errors.Is(err, syscall.ECONNREFUSED) {
					return "", fmt.Errorf("%s does not refuse connections", n.Name)
				}
			}
			return "connections refused" + detail, nil
		},
		heal: func() (err error) {
			for _, n := range nodes {
				err = errors.Join(err, n.TryStart())
			}
			return err
		},
	}
}

func (c *Cluster) wipe(n *testcluster.Node) effect {
	n.Kill()
	n.Wipe()
	if slices.Contains(c.cluster.Metastores, n) {
		n.Join = c.peersOf(n)
	}
	return down("; the disk is a new one", n)
}

func (c *Cluster) peersOf(n *testcluster.Node) []string {
	return slices.DeleteFunc(testcluster.Addrs(c.cluster.Metastores), func(addr string) bool { return addr == n.Addr() })
}

func (c *Cluster) restore(nodes []*testcluster.Node, backup []byte) (nemesis.Effect, error) {
	if err := os.WriteFile(c.backup, backup, 0o600); err != nil {
		return nil, err
	}
	c.cluster.Kill(nodes...)
	for _, n := range nodes {
		n.Wipe()
		n.Join = c.peersOf(n)
	}
	first, others := nodes[0], down("", nodes[1:]...)
	first.Join, first.Restore = nil, c.backup
	return effect{
		confirm: func(context.Context) (string, error) { return first.Name + " is ready on a new disk", first.Ready() },
		heal: func() error {
			first.Join, first.Restore = c.peersOf(first), ""
			return others.heal()
		},
	}, first.TryStart()
}

func wrongClock(n *testcluster.Node, offset time.Duration) effect {
	before := n.WrongClockReadings()
	n.SetClockOffset(offset)
	return effect{
		confirm: func(context.Context) (string, error) {
			if count := n.WrongClockReadings() - before; count > 0 {
				return fmt.Sprintf("%d readings of the clock were off by %v", count, offset), nil
			}
			return "", errors.New("the node has not read its clock")
		},
		heal: func() error {
			n.SetClockOffset(0)
			return nil
		},
	}
}
