package control

import (
	"cmp"
	"math/rand/v2"
	"slices"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
)

// Place fills in the write set of each command that opens a ledger. One that is
// short is left for the state machine to refuse, since it may be a repeat.
func (c *Controller) Place(commands []*metaapi.Command) {
	random := rand.New(rand.NewPCG(rand.Uint64(), rand.Uint64()))
	c.view(func(s *meta.State) {
		bookies := s.Nodes(metaapi.Role_BOOKIE)
		for _, command := range commands {
			if open := command.OpenLedger; open != nil && open.Claim != nil {
				if topic := s.Topic(open.Claim.Topic); topic != nil {
					open.WriteSet = place(topic, bookies, open.Avoid, c.liveness, random)
				}
			}
		}
	})
}

// A rank says how willingly a bookie is used; lower is better.
type rank int

const (
	// sound is the rank of a bookie that is heartbeating.
	sound rank = iota
	// absent is that of one recorded as live, but not connected to this leader.
	absent
	// avoided is that of one that has just failed the caller.
	avoided
)

type candidate struct {
	*metaapi.Node
	rank rank
	// lot is drawn so that its chance of being the least is in proportion to free space.
	lot float64
}

// place chooses a write set: by rank, then from the racks used least, then by lot.
func place(topic *metaapi.Topic, bookies []*metaapi.Node, avoid []*metaapi.Member, live *liveness, random *rand.Rand) []*metaapi.Member {
	var candidates []*candidate
	for _, b := range bookies {
		if !meta.TakesWrites(b) {
			continue
		}
		c := &candidate{Node: b, rank: sound, lot: random.ExpFloat64() / float64(max(live.freeBytes(b.ID), 1))}
		if slices.ContainsFunc(avoid, c.member().Equals) {
			c.rank = avoided
		} else if !live.present(b.ID) {
			c.rank = absent
		}
		candidates = append(candidates, c)
	}

	var members []*metaapi.Member
	inRack := make(map[string]int)
	for len(members) < int(topic.Replicas) && len(candidates) > 0 {
		best := slices.MinFunc(candidates, func(a, b *candidate) int {
			return cmp.Or(cmp.Compare(a.rank, b.rank), cmp.Compare(inRack[a.Rack], inRack[b.Rack]), cmp.Compare(a.lot, b.lot))
		})
		if best.rank == avoided && len(members) >= int(topic.Quorum) {
			break
		}
		members = append(members, best.member())
		inRack[best.Rack]++
		candidates = slices.DeleteFunc(candidates, func(c *candidate) bool { return c == best })
	}
	return members
}

func (c *candidate) member() *metaapi.Member { return &metaapi.Member{Bookie: c.ID, Run: c.Run} }
