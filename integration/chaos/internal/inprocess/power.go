package inprocess

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/quire-mq/quire/internal/backoff"
	"github.com/quire-mq/quire/internal/disk/disktest"
	"github.com/quire-mq/quire/internal/testcluster"
)

const (
	// maxWait bounds each wait for a good moment. An idle or stalled node has none.
	maxWait = time.Second
	// hang is how long the disks hang before their power goes: enough for every
	// producer to send something.
	hang = 120 * time.Millisecond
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
	if catching.Wait(); len(storing) > 0 {
		c.awaitLastWords(ctx)
	}
	c.real.CutPower(nodes...)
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
// A brown-out cannot be taken back, and makes do with the first.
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

// awaitLastWords gives a confirmation that came too early time to reach its producer.
func (c *Cluster) awaitLastWords(ctx context.Context) {
	backoff.Sleep(ctx, hang)
	ctx, cancel := context.WithTimeout(ctx, maxWait)
	defer cancel()
	for range roundTrips {
		_, _ = c.client.ListTopics(ctx)
	}
}
