package inprocess

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"syscall"
	"time"

	"github.com/quire-mq/quire/integration/chaos/internal/nemesis"
	"github.com/quire-mq/quire/integration/internal/testcluster"
	"github.com/quire-mq/quire/internal/disk/disktest"
)

const (
	// maxHang bounds how long the disks hang before their power goes.
	maxHang = 2 * time.Second
	// roundTrips take longer than an acknowledgement does, however busy the machine.
	roundTrips = 10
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
		c.real.Kill(nodes...)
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

// cutPower catches the disks in the middle of a sync. In memory one takes no time, so
// a cut at a random moment would hardly ever find anything to lose. If total is set
// the last writes are all lost; otherwise each disk keeps, tears or loses its own.
func (c *Cluster) cutPower(ctx context.Context, nodes []*testcluster.Node, total bool) effect {
	var syncing []<-chan struct{}
	for _, n := range nodes {
		if n.Disk == nil {
			continue
		}
		var hold *disktest.Hold
		if total {
			hold = n.BrownOut()
		} else {
			hold = n.Disk.HoldSyncs("")
		}
		defer hold.Release()
		syncing = append(syncing, hold.Reached())
	}
	if len(syncing) > 0 {
		c.awaitLastWords(ctx, syncing)
	}
	c.real.CutPower(nodes...)
	caught := 0
	for _, reached := range syncing {
		select {
		case <-reached:
			caught++
		default:
		}
	}
	detail := fmt.Sprintf("; %d of %d bookies were syncing", caught, len(syncing))
	if total {
		detail += ", and kept none of it"
	}
	return down(detail, nodes...)
}

// awaitLastWords waits until the bookies are syncing, and a confirmation that they
// gave too early has had time to reach its producer. A stalled cluster gets to neither.
func (c *Cluster) awaitLastWords(ctx context.Context, syncing []<-chan struct{}) {
	ctx, cancel := context.WithTimeout(ctx, maxHang)
	defer cancel()
	for _, reached := range syncing {
		select {
		case <-reached:
		case <-ctx.Done():
		}
	}
	for range roundTrips {
		_, _ = c.client.ListTopics(ctx)
	}
}

func (c *Cluster) wipe(n *testcluster.Node) effect {
	n.Kill()
	n.Wipe()
	if slices.Contains(c.real.Metastores, n) {
		n.Join = testcluster.Addrs(slices.DeleteFunc(slices.Clone(c.real.Metastores), func(peer *testcluster.Node) bool { return peer == n }))
	}
	return down("; the disk is a new one", n)
}
