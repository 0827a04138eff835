package control

import (
	"cmp"
	"slices"
	"time"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
)

// A standing is all about a bookie that decides what ledgers need. While no
// standing changes, only a ledger that changes has to be looked at.
type standing struct {
	*metaapi.Node
	// present means live and connected; gone, that its copies no longer count.
	present, gone bool
}

// A site is a bookie as one round of repair sees it.
type site struct {
	standing
	steady, watched bool
	// heard is when its last heartbeat came, and damaged is what that named.
	heard   time.Time
	damaged map[int64]bool
	// stored is the size of its recorded copies, and capacity is that and its free space.
	stored, capacity int64
	// failing means that copies to it have lately failed for reasons of its own.
	failing bool
}

// A fleet is the bookies, in order of id.
type fleet []*site

func surveyBookies(s *meta.State, live *liveness, grace time.Duration, now time.Time) fleet {
	var f fleet
	for _, n := range s.Nodes(metaapi.Role_BOOKIE) {
		b := &site{
			standing: standing{
				Node:    n,
				present: n.Live && live.present(n.ID),
				gone:    !n.Live && (n.Offline != "" || live.absence(n.ID, now) >= grace || live.succeeded(n)),
			},
			steady:   live.steady(n.ID, now),
			watched:  live.watched(n.ID, now),
			damaged:  make(map[int64]bool),
			capacity: live.freeBytes(n.ID),
		}
		if p := live.pulses[n.ID]; b.present {
			b.heard = p.at
			for _, id := range p.damaged {
				b.damaged[id] = true
			}
		}
		f = append(f, b)
	}
	return f
}

// site returns a bookie. One without a record is gone.
func (f fleet) site(id string) *site {
	if i, found := slices.BinarySearchFunc(f, id, func(b *site, id string) int { return cmp.Compare(b.ID, id) }); found {
		return f[i]
	}
	return &site{standing: standing{Node: &metaapi.Node{ID: id}, gone: true}}
}

func (f fleet) standings() []standing {
	standings := make([]standing, len(f))
	for i, b := range f {
		standings[i] = b.standing
	}
	return standings
}

// inDoubt reports whether a bookie is away, and may yet be back.
func (f fleet) inDoubt() bool {
	return slices.ContainsFunc(f, func(b *site) bool { return !b.present && !b.gone && !b.Draining })
}

func (b *site) takesCopies() bool { return b.present && meta.TakesWrites(b.Node) }

func (b *site) free() int64 { return b.capacity - b.stored }

// fill is the part of its capacity that a bookie would use with so many more bytes.
func (b *site) fill(more int64) float64 { return float64(b.stored+more) / float64(max(b.capacity, 1)) }

// mostSpare returns the holder that a ledger can best do without: one in its
// most crowded rack, so that the spread gets no worse, and the fullest there.
// One that is still owed its share goes last, or a move to it would be undone.
func mostSpare(holders []*site) *site {
	inRack := make(map[string]int)
	for _, b := range holders {
		inRack[b.Rack]++
	}
	settled := func(b *site) int {
		if b.Rebalancing {
			return 0
		}
		return 1
	}
	return slices.MaxFunc(holders, func(a, b *site) int {
		return cmp.Or(cmp.Compare(inRack[a.Rack], inRack[b.Rack]), cmp.Compare(settled(a), settled(b)), cmp.Compare(a.fill(0), b.fill(0)))
	})
}
