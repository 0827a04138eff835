package board

import "github.com/quire-mq/quire/internal/gen/brokerapi"

// acksKept is how many of the latest acks are sure to be known when they are repeated.
const acksKept = 50_000

// acks holds the tickets under which a board has lately taken acks. A lease's are mostly
// neighbours, so each key stands for 64 positions, and its value has a bit for each.
type acks struct {
	newer, older map[ackBlock]uint64
	// count is of those in newer.
	count int
}

type ackBlock struct{ lease, source, index int64 }

func blockOf(t brokerapi.Ticket) (_ ackBlock, bit uint64) {
	return ackBlock{t.Lease, int64(t.Source), t.Position >> 6}, 1 << (t.Position & 63)
}

func (a *acks) add(t brokerapi.Ticket) {
	if a.newer == nil || a.count == acksKept {
		*a = acks{newer: make(map[ackBlock]uint64), older: a.newer}
	}
	block, bit := blockOf(t)
	a.newer[block] |= bit
	a.count++
}

func (a *acks) has(t brokerapi.Ticket) bool {
	block, bit := blockOf(t)
	return (a.newer[block]|a.older[block])&bit != 0
}
