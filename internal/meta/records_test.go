package meta

import (
	"fmt"
	"testing"

	"github.com/quire-mq/quire/internal/gen/metaapi"
)

func TestGapsAreWhatNoLedgerHoldsOrMayHold(t *testing.T) {
	closed := func(first, end int64, lost ...*metaapi.Range) *metaapi.Ledger {
		return &metaapi.Ledger{Extent: &metaapi.Extent{FirstOffset: first, EndOffset: end}, Lost: lost}
	}
	open := &metaapi.Ledger{}
	for name, c := range map[string]struct {
		start, next int64
		chain       []*metaapi.Ledger
		want        string
	}{
		"dense":                     {2, 9, []*metaapi.Ledger{closed(0, 5), closed(0, 0), closed(5, 9), open}, ""},
		"between ledgers":           {0, 109, []*metaapi.Ledger{closed(0, 5), closed(100, 109)}, "5-100 "},
		"at the end":                {0, 100, []*metaapi.Ledger{closed(0, 5), open}, "5-100 "},
		"with no ledger left":       {3, 100, nil, "3-100 "},
		"expired":                   {100, 109, []*metaapi.Ledger{closed(0, 5, &metaapi.Range{Limit: 1}), closed(100, 109)}, ""},
		"lost entries":              {2, 9, []*metaapi.Ledger{closed(0, 9, &metaapi.Range{First: 3, Limit: 4})}, "2-9 in entries 3-4 "},
		"closed before an open one": {0, 20, []*metaapi.Ledger{closed(0, 5), open, closed(10, 20)}, ""},
	} {
		got := ""
		for _, g := range Gaps(&metaapi.Partition{StartOffset: c.start, NextOffset: c.next}, c.chain) {
			if got += fmt.Sprintf("%d-%d ", g.First, g.Next); g.Entries != nil {
				got += fmt.Sprintf("in entries %d-%d ", g.Entries.First, g.Entries.Limit)
			}
		}
		if got != c.want {
			t.Errorf("%s: got %q, want %q", name, got, c.want)
		}
	}
}
