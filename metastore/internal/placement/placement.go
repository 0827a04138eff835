// Package placement chooses the bookies for a ledger, both for a new write set and for repair. It spreads a ledger over
// as many racks as it can, and otherwise favours bookies in proportion to their free space. It does no I/O.
package placement

import (
	"cmp"
	"math/rand/v2"
	"slices"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/metastore/internal/liveness"
)

// WriteSet chooses the members of a new ledger. It uses those to avoid only if the quorum needs them, and may return
// fewer than the quorum.
func WriteSet(
	topic *metaapi.Topic, bookies []*metaapi.Node, avoid []*metaapi.Member, live *liveness.Tracker, random *rand.Rand,
) (members []*metaapi.Member) {
	picker := Picker{InRack: make(map[string]int)}
	for _, b := range bookies {
		if !meta.TakesWrites(b) {
			continue
		}
		c := &Candidate{Node: b, Lot: DrawLot(random, live.FreeBytes(b.ID))}
		if slices.ContainsFunc(avoid, c.member().Equals) {
			c.Rank = Avoided
		} else if !live.Connected(b.ID) {
			c.Rank = Unconnected
		}
		picker.Candidates = append(picker.Candidates, c)
	}
	for range min(int(topic.Replicas), len(picker.Candidates)) {
		best := picker.Next()
		if best.Rank == Avoided && len(members) >= int(topic.Quorum) {
			break
		}
		members = append(members, best.member())
	}
	return members
}

// A Rank says how willingly a bookie is used. Lower is better.
type Rank int

const (
	// Healthy is the rank of a bookie that is sending heartbeats.
	Healthy Rank = iota
	// Unconnected is the rank of one that is recorded as live, but is not connected to this leader.
	Unconnected
	// Avoided is the rank of one that has just failed, or lacks the space.
	Avoided
)

// A Candidate is a bookie that may be chosen.
type Candidate struct {
	*metaapi.Node
	Rank Rank
	Lot  float64
}

func (c *Candidate) member() *metaapi.Member { return &metaapi.Member{Bookie: c.ID, Run: c.Run} }

// DrawLot returns a random number whose chance of being the least is in proportion to a bookie's free space.
func DrawLot(random *rand.Rand, free int64) float64 {
	return random.ExpFloat64() / float64(max(free, 1))
}

// A Picker chooses the bookies for one ledger, one at a time.
type Picker struct {
	Candidates []*Candidate
	// InRack counts the ledger's copies in each rack.
	InRack map[string]int
}

// Next removes and returns the best candidate: by rank, then from the racks used least, then by lot.
func (p *Picker) Next() *Candidate {
	best := slices.MinFunc(p.Candidates, func(a, b *Candidate) int {
		byRack := cmp.Compare(p.InRack[a.Rack], p.InRack[b.Rack])
		return cmp.Or(cmp.Compare(a.Rank, b.Rank), byRack, cmp.Compare(a.Lot, b.Lot))
	})
	p.InRack[best.Rack]++
	p.Candidates = slices.DeleteFunc(p.Candidates, func(c *Candidate) bool { return c == best })
	return best
}
