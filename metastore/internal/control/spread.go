package control

import (
	"slices"

	"github.com/quire-mq/quire/internal/gen/metaapi"
)

// A tour offers every ledger in turn to a bookie that is owed its share.
type tour struct {
	// ahead is taken from its end, so the ledgers with the longest to live go first.
	ahead []int64
	moved bool
}

// spread gives a bookie that is owed its share one more ledger, once it has
// nothing else to copy and no repair is waiting. The copy that this makes surplus
// is dropped like any other. The bookie has its share after a tour with no move.
func (r *round) spread(s *site) {
	if !s.Rebalancing {
		delete(r.tours, s.ID)
		return
	}
	ordered := slices.ContainsFunc(r.commands, func(c *metaapi.Command) bool { return c.BeginCopy != nil && c.BeginCopy.Bookie == s.ID })
	busy := ordered || r.running(s.ID) > 0 || len(r.queued) > 0 || r.now.Before(r.lane(s.ID).resume)
	if busy || !s.steady || !s.takesCopies() || r.fleet.inDoubt() {
		return
	}
	t := r.tours[s.ID]
	if t == nil {
		t = &tour{}
		for l := range r.state.Ledgers() {
			t.ahead = append(t.ahead, l.ID)
		}
		slices.Sort(t.ahead)
		r.tours[s.ID] = t
	}
	for i, id := range slices.Backward(t.ahead) {
		if l := r.state.Ledger(id); l != nil && r.fleet.evensOut(l, r.replicas(l), s) {
			t.ahead, t.moved = t.ahead[:i], true
			r.order(l, s)
			return
		}
	}
	delete(r.tours, s.ID)
	if !t.moved {
		r.command(metaapi.Command{EndRebalance: &metaapi.EndRebalance{Node: s.ID}})
	}
}
