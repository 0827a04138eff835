package repair

import (
	"cmp"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/limits"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/metastore/internal/liveness"
	"github.com/quire-mq/quire/metastore/internal/placement"
)

// A bookieState is everything about a bookie that decides what ledgers need. While no bookie's state changes, only the
// ledgers that change have to be reviewed.
type bookieState struct {
	*metaapi.Node
	// connected means live and connected to this leader. gone means that the bookie's copies no longer count.
	connected, gone bool
}

// A bookieInfo is a bookie as one round of repair sees it.
type bookieInfo struct {
	bookieState
	stable, drainPolled bool
	// heardAt is when its last heartbeat arrived, and damaged holds the ledgers that the heartbeat named.
	heardAt time.Time
	damaged map[int64]bool
	// stored is the size of its recorded copies, and capacity is that and its free space.
	stored, capacity int64
	// failing means that copies to it have lately failed for reasons of its own.
	failing bool
}

// bookies is every recorded bookie, in order of id.
type bookies []*bookieInfo

func surveyBookies(s *meta.State, live *liveness.Tracker, grace time.Duration, now time.Time) bookies {
	var all bookies
	for _, n := range s.Nodes(metaapi.Role_BOOKIE) {
		b := &bookieInfo{
			bookieState: bookieState{
				Node:      n,
				connected: n.Live && live.Connected(n.ID),
				gone:      !n.Live && (n.Offline != "" || live.Absence(n.ID, now) >= grace || live.Replaced(n)),
			},
			stable:      live.Stable(n.ID, now),
			drainPolled: live.DrainPolled(n.ID, now),
			damaged:     make(map[int64]bool),
			capacity:    live.FreeBytes(n.ID),
		}
		if b.connected {
			beat := live.Last(n.ID)
			b.heardAt = beat.At
			for _, id := range beat.Damaged {
				b.damaged[id] = true
			}
		}
		all = append(all, b)
	}
	return all
}

// find returns a bookie. One that has no record counts as gone.
func (all bookies) find(id string) *bookieInfo {
	i, found := slices.BinarySearchFunc(all, id, func(b *bookieInfo, id string) int { return cmp.Compare(b.ID, id) })
	if found {
		return all[i]
	}
	return &bookieInfo{bookieState: bookieState{Node: &metaapi.Node{ID: id}, gone: true}}
}

func (all bookies) states() []bookieState {
	states := make([]bookieState, len(all))
	for i, b := range all {
		states[i] = b.bookieState
	}
	return states
}

// anyAway reports whether a bookie is away, and may yet be back.
func (all bookies) anyAway() bool {
	return slices.ContainsFunc(all, func(b *bookieInfo) bool { return !b.connected && !b.gone && !b.Draining })
}

func (b *bookieInfo) takesCopies() bool { return b.connected && meta.TakesWrites(b.Node) }

func (b *bookieInfo) free() int64 { return b.capacity - b.stored }

// fill is the part of its capacity that a bookie would use with so many more bytes.
func (b *bookieInfo) fill(more int64) float64 {
	return float64(b.stored+more) / float64(max(b.capacity, 1))
}

// mostRedundant returns the holder that a ledger can best do without: the fullest in the rack that has the most of its
// copies, so that the spread gets no worse. One that is still rebalancing goes last, or a move to it would be undone.
func mostRedundant(holders []*bookieInfo) *bookieInfo {
	inRack := make(map[string]int)
	for _, b := range holders {
		inRack[b.Rack]++
	}
	balanced := func(b *bookieInfo) int {
		if b.Rebalancing {
			return 0
		}
		return 1
	}
	return slices.MaxFunc(holders, func(a, b *bookieInfo) int {
		return cmp.Or(cmp.Compare(inRack[a.Rack], inRack[b.Rack]),
			cmp.Compare(balanced(a), balanced(b)), cmp.Compare(a.fill(0), b.fill(0)))
	})
}

// noSource is the safety of a ledger that has no whole copy on a connected bookie, and some copy on one that is away.
// Its repair will most likely fail, so it comes last.
const noSource = limits.Replicas + 1

// A need is what is to be done about one ledger's copies.
type need struct {
	// targets are to be made whole, and some may have yet to be recorded.
	targets []*bookieInfo
	surplus []*bookieInfo
	// safety is the number of whole copies on connected bookies. Ledgers with the least are repaired first.
	safety int
}

// copiesByState sorts the holders of a closed ledger by what their copies are good for.
type copiesByState struct {
	// healthy copies are whole and can be relied on now. away ones are whole, on bookies that are expected back.
	healthy, away []*bookieInfo
	// partial copies can be made whole where they are, now or once their bookie is back.
	partial []*bookieInfo
	// unusable copies will never count, though they may serve as sources.
	unusable []*bookieInfo
	safety   int
}

func (all bookies) classify(l *metaapi.Ledger) (c copiesByState) {
	missing := false
	for _, held := range l.Copies {
		b := all.find(held.Bookie)
		whole := held.Whole && !b.damaged[l.ID]
		missing = missing || !b.connected
		if whole && b.connected {
			c.safety++
		}
		switch {
		case b.Draining:
			c.unusable = append(c.unusable, b)
		case b.gone:
			// It stays on record, since the disk may come back.
		case whole && b.connected && !b.Leaving:
			c.healthy = append(c.healthy, b)
		case whole:
			c.away = append(c.away, b)
		case b.connected && b.ReadOnly != "":
			c.unusable = append(c.unusable, b)
		default:
			c.partial = append(c.partial, b)
		}
	}
	c.safety = min(c.safety, limits.Replicas)
	if c.safety == 0 && missing {
		c.safety = noSource
	}
	return c
}

// assess decides what a ledger needs. failing reports whether copying it to a bookie has failed so often that another
// is to be tried too.
func (all bookies) assess(l *metaapi.Ledger, replicas int, failing func(bookie string) bool) need {
	if l.State != metaapi.LedgerState_CLOSED {
		return need{}
	}
	c := all.classify(l)
	n := need{safety: c.safety}
	switch {
	case meta.HoldsNothing(l):
		n.surplus = slices.Concat(c.unusable, slices.DeleteFunc(c.partial, func(b *bookieInfo) bool { return !b.connected }))
	case len(c.healthy) >= replicas:
		n.surplus = c.unusable
		for _, b := range c.partial {
			// On a bookie that is rebalancing, a partial copy is a move under way.
			if b.Rebalancing && b.takesCopies() && !failing(b.ID) {
				n.targets = append(n.targets, b)
			} else if b.connected {
				n.surplus = append(n.surplus, b)
			}
		}
		for len(c.healthy) > replicas {
			spare := mostRedundant(c.healthy)
			n.surplus = append(n.surplus, spare)
			c.healthy = slices.DeleteFunc(c.healthy, func(b *bookieInfo) bool { return b == spare })
		}
	default:
		n.targets = all.targets(l, c, replicas, failing)
	}
	return n
}

// targets returns the bookies to copy a ledger to. It prefers to finish a partial copy, and otherwise places one as a
// member of a write set would be placed.
func (all bookies) targets(l *metaapi.Ledger, c copiesByState, replicas int, failing func(string) bool) []*bookieInfo {
	var targets []*bookieInfo
	counted := slices.Concat(c.healthy, c.away)
	for _, b := range c.partial {
		if len(counted) < replicas && b.takesCopies() {
			targets = append(targets, b)
			if !failing(b.ID) {
				counted = append(counted, b)
			}
		}
	}
	for _, b := range c.partial {
		if !b.takesCopies() {
			counted = append(counted, b)
		}
	}
	if len(counted) >= replicas {
		return targets
	}

	// The lots depend only on the ledger, so that asking again gives the same answer.
	random := rand.New(rand.NewPCG(uint64(l.ID), 0))
	picker := placement.Picker{InRack: make(map[string]int)}
	for _, b := range all {
		lot := placement.DrawLot(random, b.free())
		if b.takesCopies() && meta.CopyOn(l, b.ID) == nil {
			candidate := &placement.Candidate{Node: b.Node, Lot: lot}
			if b.failing || b.free() < l.Extent.Bytes {
				candidate.Rank = placement.Avoided
			}
			picker.Candidates = append(picker.Candidates, candidate)
		}
	}
	for _, b := range counted {
		picker.InRack[b.Rack]++
	}
	for range min(replicas-len(counted), len(picker.Candidates)) {
		targets = append(targets, all.find(picker.Next().ID))
	}
	return targets
}

// evensOut reports whether moving a healthy ledger to a bookie would leave that bookie no fuller than the one that it
// came from. No series of such moves goes in a circle.
func (all bookies) evensOut(l *metaapi.Ledger, replicas int, to *bookieInfo) bool {
	if l.State != metaapi.LedgerState_CLOSED || meta.HoldsNothing(l) || meta.CopyOn(l, to.ID) != nil {
		return false
	}
	c := all.classify(l)
	if len(c.healthy) != replicas || len(c.partial)+len(c.unusable) > 0 {
		return false
	}
	from := mostRedundant(append(c.healthy, to))
	return from != to && to.fill(l.Extent.Bytes) <= from.fill(-l.Extent.Bytes)
}
