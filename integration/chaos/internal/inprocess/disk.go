package inprocess

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"path/filepath"
	"slices"
	"sync"
	"time"

	"github.com/quire-mq/quire/integration/chaos/internal/disks"
	"github.com/quire-mq/quire/internal/backoff"
	"github.com/quire-mq/quire/internal/disk"
	"github.com/quire-mq/quire/internal/disk/disktest"
	"github.com/quire-mq/quire/internal/testcluster"
)

const (
	// A segment's header has a mark, with which each of its groups begins.
	markStart, markEnd = 14, 22
	firstGroup         = 512

	flips     = 8
	unlimited = 1 << 40
)

// pickSegment returns one of a bookie's segments, and its bytes short of the last two
// groups. Damage there cannot pass for a torn write, even if the last is never synced.
func pickSegment(n *testcluster.Node, random *rand.Rand) (path string, held []byte, err error) {
	fs := n.Disk.Mount()
	names, err := fs.List(n.Dir)
	if err != nil {
		return "", nil, err
	}
	for _, i := range random.Perm(len(names)) {
		if path = filepath.Join(n.Dir, names[i]); filepath.Ext(path) != ".segment" {
			continue
		}
		// A running bookie may have freed it since.
		if held, err = disk.ReadFile(fs, path); err != nil || len(held) < firstGroup {
			continue
		}
		mark := held[markStart:markEnd]
		for range 2 {
			held = held[:max(bytes.LastIndex(held, mark), 0)]
		}
		if len(held) > firstGroup {
			return path, held, nil
		}
	}
	return "", nil, errors.New("the bookie stores nothing")
}

// pickBit gives each group an equal chance. Most bytes are bulk that is about to
// expire, and damage to those would seldom matter.
func pickBit(held []byte, random *rand.Rand) int64 {
	var bounds []int
	for at := firstGroup; at < len(held); at++ {
		if at == firstGroup || bytes.HasPrefix(held[at:], held[markStart:markEnd]) {
			bounds = append(bounds, 8*at)
		}
	}
	group := random.IntN(len(bounds))
	bounds = append(bounds, 8*len(held))
	return int64(bounds[group] + random.IntN(bounds[group+1]-bounds[group]))
}

// flipBits does its damage in Confirm, and so tries again until there is something to damage.
func flipBits(n *testcluster.Node, random *rand.Rand) effect {
	return effect{
		confirm: func(context.Context) (string, error) {
			path, held, err := pickSegment(n, random)
			if err != nil {
				return "", err
			}
			for range flips {
				if err := n.Disk.FlipBit(path, pickBit(held, random)); err != nil {
					return "", err
				}
			}
			if now, err := disk.ReadFile(n.Disk.Mount(), path); err != nil || bytes.HasPrefix(now, held) {
				return "", errors.Join(err, errors.New("no change can be seen"))
			}
			return fmt.Sprintf("%s reads differently after %d flips", filepath.Base(path), flips), nil
		},
		heal: func() error { return nil },
	}
}

// shorten does its damage in Confirm, as flipBits does.
func shorten(n *testcluster.Node, random *rand.Rand) effect {
	return effect{
		confirm: func(context.Context) (string, error) {
			if _, _, err := pickSegment(n, random); err != nil {
				return "", err
			}
			n.Kill()
			path, held, err := pickSegment(n, random)
			if err == nil {
				err = n.Disk.Shorten(path, firstGroup+random.Int64N(int64(len(held)-firstGroup)))
			}
			var left []byte
			if err == nil {
				left, err = disk.ReadFile(n.Disk.Mount(), path)
			}
			if err != nil {
				return "", errors.Join(err, n.TryStart())
			}
			return fmt.Sprintf("%s has %d bytes left, of over %d", filepath.Base(path), len(left), len(held)), nil
		},
		heal: func() error {
			if n.Running() {
				return nil
			}
			return n.TryStart()
		},
	}
}

// fill keeps taking whatever the bookie frees, until that has noticed.
func fill(n *testcluster.Node) effect {
	n.Disk.SetCapacity(n.Disk.Used())
	return effect{
		confirm: func(context.Context) (string, error) {
			if full, err := n.TryMetric("quire_bookie_out_of_space"); err != nil || full == 0 {
				n.Disk.SetCapacity(n.Disk.Used())
				return "", errors.Join(err, errors.New("the bookie still takes writes"))
			}
			return "the bookie reports that it is out of space", nil
		},
		heal: func() error {
			n.Disk.SetCapacity(unlimited)
			return nil
		},
	}
}

func oldDisk(n *testcluster.Node) effect {
	old := n.CopyDisk()
	return effect{
		confirm: func(context.Context) (string, error) {
			latest, err := disks.Read(n.Disk.Mount(), n.Dir)
			if err != nil {
				return "", err
			}
			n.RestoreDisk(old)
			now, err := disks.Read(n.Disk.Mount(), n.Dir)
			if err != nil {
				return "", err
			}
			return latest.LostIn(now)
		},
		heal: func() error { return nil },
	}
}

func tornWrite(n *testcluster.Node, bits int, random *rand.Rand) effect {
	return effect{
		confirm: func(context.Context) (string, error) {
			return disks.DamageLastWrite(n.Disk.Mount(), n.Dir, bits, random)
		},
		heal: func() error { return nil },
	}
}

func slowSyncs(nodes []*testcluster.Node, delay time.Duration) effect {
	slowed := func() (total int64) {
		for _, n := range nodes {
			total += n.Disk.SlowedSyncs()
		}
		return total
	}
	set := func(delay time.Duration) {
		for _, n := range nodes {
			n.Disk.SlowSyncs(delay)
		}
	}
	before := slowed()
	set(delay)
	return effect{
		confirm: func(context.Context) (string, error) {
			if count := slowed() - before; count > 0 {
				return fmt.Sprintf("%d syncs were delayed by %v", count, delay), nil
			}
			return "", errors.New("nothing has been synced")
		},
		heal: func() error {
			set(0)
			return nil
		},
	}
}

const (
	// maxWait bounds each wait for a good moment. An idle or stalled node has none.
	maxWait = time.Second
	// hangTime is how long the disks hang before their power goes: enough for every
	// producer to send something.
	hangTime = 120 * time.Millisecond
	// roundTrips take longer than an acknowledgement does, however busy the machine.
	roundTrips = 10
)

// cutPower catches the disks in the middle of a sync. In memory one takes no time, so
// a cut at a random moment would hardly ever find anything to lose. If total is set
// the last writes are all lost; otherwise each disk keeps, tears or loses its own.
func (c *Cluster) cutPower(ctx context.Context, nodes []*testcluster.Node, total bool) effect {
	storing := slices.DeleteFunc(slices.Clone(nodes), func(n *testcluster.Node) bool { return n.Disk == nil })
	holds := make([]*disktest.Hold, len(storing))
	var catching sync.WaitGroup
	for i, n := range storing {
		catching.Go(func() { holds[i] = catchSync(ctx, n, total) })
	}
	catching.Wait()
	if len(storing) > 0 {
		c.awaitAcks(ctx)
	}
	c.cluster.CutPower(nodes...)
	caught := 0
	for _, hold := range holds {
		select {
		case <-hold.Reached():
			caught++
		default:
		}
		hold.Release()
	}
	detail := fmt.Sprintf("; %d of %d disks were syncing", caught, len(storing))
	if total {
		detail += ", and kept none of it"
	}
	return down(detail, nodes...)
}

// catchSync hangs a node's disk in a sync. On a bookie, synced topics keep the buffered ones'
// window to a few milliseconds, so it lets syncs by until one has their entries in it.
// LoseWrites cannot be undone, so with total set it takes the first sync.
func catchSync(ctx context.Context, n *testcluster.Node, total bool) *disktest.Hold {
	ctx, cancel := context.WithTimeout(ctx, maxWait)
	defer cancel()
	for {
		var hold *disktest.Hold
		if total {
			hold = n.LoseWrites()
		} else {
			hold = n.Disk.HoldSyncs("")
		}
		select {
		case <-hold.Reached():
		case <-ctx.Done():
			return hold
		}
		if unsynced, err := n.TryMetric("quire_bookie_unsynced_bytes"); total || err != nil || unsynced > 0 {
			return hold
		}
		hold.Release()
	}
}

// awaitAcks gives a confirmation that came too early time to reach its producer.
func (c *Cluster) awaitAcks(ctx context.Context) {
	backoff.Sleep(ctx, hangTime)
	ctx, cancel := context.WithTimeout(ctx, maxWait)
	defer cancel()
	for range roundTrips {
		_, _ = c.client.ListTopics(ctx)
	}
}
