package partition

import (
	"context"

	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
)

// lossy returns a ledger's record if it has lost entries, or else nil.
func (h *Config) lossy(ledger int64) (record *metaapi.Ledger) {
	h.Mirror.View(func(s *meta.State) {
		if l := s.Ledger(ledger); l != nil && len(l.Lost) > 0 {
			record = l
		}
	})
	return record
}

// Gaps returns what any partition has lost, in order, whoever owns it. It may leave out
// the gaps that have no offset from one offset up to another.
func (s *Set) Gaps(ctx context.Context, key meta.PartitionKey, from, to int64) (gaps []*brokerapi.Gap) {
	var recorded []meta.Gap
	s.host.Mirror.View(func(state *meta.State) {
		if p := state.Partition(key); p != nil && from < p.NextOffset {
			recorded = meta.Gaps(p, state.Chain(key))
		}
	})
	for _, g := range recorded {
		if g.Next <= from || g.First >= to {
			continue
		}
		first, next := s.host.narrow(ctx, g)
		switch last := len(gaps) - 1; {
		case first >= next:
		case last >= 0 && first <= gaps[last].NextOffset:
			gaps[last] = lost(gaps[last].FirstOffset, max(next, gaps[last].NextOffset))
		default:
			gaps = append(gaps, lost(first, next))
		}
	}
	return gaps
}

// narrow finds the offsets of lost entries from their neighbours. If those cannot
// be read now, the gap stays an upper bound.
func (h *Config) narrow(ctx context.Context, g meta.Gap) (first, next int64) {
	first, next = g.First, g.Next
	if g.Entries == nil {
		return first, next
	}
	if before := g.Entries.First - 1; before >= 0 {
		if entries, _ := h.readEntries(ctx, g.Ledger.ID, before, before+1, 0); len(entries) > 0 {
			first = max(first, entries[0].End())
		}
	}
	if after := g.Entries.Limit; after < g.Ledger.Extent.Length {
		if entries, _ := h.readEntries(ctx, g.Ledger.ID, after, after+1, 0); len(entries) > 0 {
			next = entries[0].Offset
		}
	}
	return first, next
}
