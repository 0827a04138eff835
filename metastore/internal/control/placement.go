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
	lot  float64
}

func (c *candidate) member() *metaapi.Member { return &metaapi.Member{Bookie: c.ID, Run: c.Run} }

// drawLot returns a number whose chance of being the least is in proportion to free space.
func drawLot(random *rand.Rand, free int64) float64 {
	return random.ExpFloat64() / float64(max(free, 1))
}

// A choice picks the bookies for one ledger.
type choice struct {
	candidates []*candidate
	inRack     map[string]int
}

func newChoice() *choice { return &choice{inRack: make(map[string]int)} }

// next takes a candidate: by rank, then from the racks used least, then by lot.
func (c *choice) next() *candidate {
	best := slices.MinFunc(c.candidates, func(a, b *candidate) int {
		return cmp.Or(cmp.Compare(a.rank, b.rank), cmp.Compare(c.inRack[a.Rack], c.inRack[b.Rack]), cmp.Compare(a.lot, b.lot))
	})
	c.inRack[best.Rack]++
	c.candidates = slices.DeleteFunc(c.candidates, func(other *candidate) bool { return other == best })
	return best
}

// place chooses a write set.
func place(topic *metaapi.Topic, bookies []*metaapi.Node, avoid []*metaapi.Member, live *liveness, random *rand.Rand) []*metaapi.Member {
	choice := newChoice()
	for _, b := range bookies {
		if !meta.TakesWrites(b) {
			continue
		}
		c := &candidate{Node: b, rank: sound, lot: drawLot(random, live.freeBytes(b.ID))}
		if slices.ContainsFunc(avoid, c.member().Equals) {
			c.rank = avoided
		} else if !live.present(b.ID) {
			c.rank = absent
		}
		choice.candidates = append(choice.candidates, c)
	}

	var members []*metaapi.Member
	for range min(int(topic.Replicas), len(choice.candidates)) {
		best := choice.next()
		if best.rank == avoided && len(members) >= int(topic.Quorum) {
			break
		}
		members = append(members, best.member())
	}
	return members
}
