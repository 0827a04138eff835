package bookie

import (
	"context"

	"github.com/quire-mq/quire/bookie/internal/journal"
	"github.com/quire-mq/quire/internal/gen/metaapi"
)

// A graveyard carries out tombstones away from the heartbeats that bring them.
// It ignores others until one batch is done and taken: the metastore repeats each
// tombstone until it is reported buried.
type graveyard struct {
	journal *journal.Journal
	orders  chan []*metaapi.Tombstone
	done    chan []*metaapi.Tombstone
}

func newGraveyard(j *journal.Journal) *graveyard {
	return &graveyard{journal: j, orders: make(chan []*metaapi.Tombstone), done: make(chan []*metaapi.Tombstone)}
}

func (g *graveyard) run(ctx context.Context) {
	for {
		var orders []*metaapi.Tombstone
		select {
		case orders = <-g.orders:
		case <-ctx.Done():
			return
		}
		tombstones := make([]journal.Tombstone, len(orders))
		for i, t := range orders {
			tombstones[i] = journal.Tombstone{Ledger: t.Ledger, Stamp: t.Stamp}
		}
		// A journal that fails says so itself.
		if g.journal.Bury(ctx, tombstones) != nil {
			continue
		}
		select {
		case g.done <- orders:
		case <-ctx.Done():
			return
		}
	}
}

// order never waits.
func (g *graveyard) order(tombstones []*metaapi.Tombstone) {
	if len(tombstones) == 0 {
		return
	}
	select {
	case g.orders <- tombstones:
	default:
	}
}

// buried takes the tombstones that have been durably carried out. It never waits.
func (g *graveyard) buried() []*metaapi.Tombstone {
	select {
	case buried := <-g.done:
		return buried
	default:
		return nil
	}
}
