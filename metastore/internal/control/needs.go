package control

import (
	"math/rand/v2"
	"slices"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/limits"
	"github.com/quire-mq/quire/metastore/internal/machine"
)

// stranded is the safety of a ledger that has no whole copy at hand, and some on
// a bookie that is away. Its repair will most likely fail, so it comes last.
const stranded = limits.Replicas + 1

// A need is what is to be done about one ledger's copies.
type need struct {
	// targets are to be made whole, and some may have yet to be recorded.
	targets []*site
	surplus []*site
	// safety orders repairs, least first. It counts whole copies on live bookies.
	safety int
}

// A census sorts a closed ledger's copies by what they are good for.
type census struct {
	// firm copies are whole and can be relied on now. away ones are whole, on
	// bookies that are expected back.
	firm, away []*site
	// partial copies can be made whole where they are, now or once their bookie is back.
	partial []*site
	// useless copies will never count, though they may serve as sources.
	useless []*site
	safety  int
}

func (f fleet) census(l *metaapi.Ledger) (c census) {
	missing := false
	for _, held := range l.Copies {
		b := f.site(held.Bookie)
		whole := held.Whole && !b.damaged[l.ID]
		missing = missing || !b.present
		if whole && b.present {
			c.safety++
		}
		switch {
		case b.Draining:
			c.useless = append(c.useless, b)
		case b.gone:
			// It stays on record, since the disk may come back.
		case whole && b.present && !b.Leaving:
			c.firm = append(c.firm, b)
		case whole:
			c.away = append(c.away, b)
		case b.present && b.ReadOnly != "":
			c.useless = append(c.useless, b)
		default:
			c.partial = append(c.partial, b)
		}
	}
	if c.safety = min(c.safety, limits.Replicas); c.safety == 0 && missing {
		c.safety = stranded
	}
	return c
}

// assess decides what a ledger needs. hopeless reports whether copying it to a
// bookie has failed so often that another is to be tried too.
func (f fleet) assess(l *metaapi.Ledger, replicas int, hopeless func(bookie string) bool) need {
	if l.State != metaapi.LedgerState_CLOSED {
		return need{}
	}
	c := f.census(l)
	n := need{safety: c.safety}
	switch {
	case machine.HoldsNothing(l):
		n.surplus = slices.Concat(c.useless, slices.DeleteFunc(c.partial, func(b *site) bool { return !b.present }))
	case len(c.firm) >= replicas:
		n.surplus = c.useless
		for _, b := range c.partial {
			// On a bookie that is owed its share, it is a move under way.
			if b.Rebalancing && b.takesCopies() && !hopeless(b.ID) {
				n.targets = append(n.targets, b)
			} else if b.present {
				n.surplus = append(n.surplus, b)
			}
		}
		for len(c.firm) > replicas {
			spare := mostSpare(c.firm)
			n.surplus, c.firm = append(n.surplus, spare), slices.DeleteFunc(c.firm, func(b *site) bool { return b == spare })
		}
	default:
		n.targets = f.targets(l, c, replicas, hopeless)
	}
	return n
}

// targets prefers to finish a copy in place, and otherwise places one as a
// member of a write set would be.
func (f fleet) targets(l *metaapi.Ledger, c census, replicas int, hopeless func(bookie string) bool) (targets []*site) {
	counted := slices.Concat(c.firm, c.away)
	for _, b := range c.partial {
		if len(counted) < replicas && b.takesCopies() {
			if targets = append(targets, b); !hopeless(b.ID) {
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
	choice := newChoice()
	for _, b := range f {
		lot := drawLot(random, b.free())
		if b.takesCopies() && machine.CopyOn(l, b.ID) == nil {
			candidate := &candidate{Node: b.Node, lot: lot}
			if b.failing || b.free() < l.Extent.Bytes {
				candidate.rank = avoided
			}
			choice.candidates = append(choice.candidates, candidate)
		}
	}
	for _, b := range counted {
		choice.inRack[b.Rack]++
	}
	for range min(replicas-len(counted), len(choice.candidates)) {
		targets = append(targets, f.site(choice.next().ID))
	}
	return targets
}

// evensOut reports whether moving a sound ledger to a bookie would leave that no
// fuller than the one that it came from. No series of such moves goes in a circle.
func (f fleet) evensOut(l *metaapi.Ledger, replicas int, to *site) bool {
	if l.State != metaapi.LedgerState_CLOSED || machine.HoldsNothing(l) || machine.CopyOn(l, to.ID) != nil {
		return false
	}
	c := f.census(l)
	if len(c.firm) != replicas || len(c.partial)+len(c.useless) > 0 {
		return false
	}
	from := mostSpare(append(c.firm, to))
	return from != to && to.fill(l.Extent.Bytes) <= from.fill(-l.Extent.Bytes)
}
