package meta

import "github.com/quire-mq/quire/internal/gen/metaapi"

// A Gap is offsets of a partition, from First up to Next, that hold nothing.
type Gap struct {
	First, Next int64
	// Entries is set if the gap is no more than these lost entries of Ledger. The
	// offsets are then the ledger's, and only its other entries can narrow them.
	Ledger  *metaapi.Ledger
	Entries *metaapi.Range
}

// Gaps returns what a partition has lost from its start on, in order, as far as
// its chain is closed.
func Gaps(p *metaapi.Partition, chain []*metaapi.Ledger) (gaps []Gap) {
	next, unclosed := p.StartOffset, false
	for _, l := range chain {
		e := l.Extent
		switch {
		case e == nil:
			unclosed = true
			continue
		case unclosed:
			// What seems to be missing may be in the ledger that is still open.
			return gaps
		case e.FirstOffset == e.EndOffset || e.EndOffset <= next:
			continue
		case e.FirstOffset > next:
			gaps = append(gaps, Gap{First: next, Next: e.FirstOffset})
		}
		for _, lost := range l.Lost {
			gaps = append(gaps, Gap{max(next, e.FirstOffset), e.EndOffset, l, lost})
		}
		next = e.EndOffset
	}
	if p.NextOffset > next {
		gaps = append(gaps, Gap{First: next, Next: p.NextOffset})
	}
	return gaps
}
