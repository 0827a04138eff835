package console

import (
	"cmp"
	"slices"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
)

type ledgerRow struct {
	ID     int64     `json:"id,string"`
	State  string    `json:"state"`
	Copies []copyRow `json:"copies"`
	// Short says that it has fewer sound copies than its topic has replicas.
	Short bool `json:"short"`
	// Lossy says that some of its entries are lost, or may be.
	Lossy  bool       `json:"lossy"`
	Extent *extentRow `json:"extent,omitempty"`
}

type extentRow struct {
	First    int64 `json:"first,string"`
	Next     int64 `json:"next,string"`
	Bytes    int64 `json:"bytes"`
	LastTime int64 `json:"last_time"`
}

type copyRow struct {
	Address string `json:"address"`
	// Fault is empty for a sound copy.
	Fault string `json:"fault,omitempty"`
}

func newLedgerRow(s *meta.State, l *metaapi.Ledger, replicas int32) ledgerRow {
	row := ledgerRow{ID: l.ID, State: l.State.String(), Copies: []copyRow{}, Lossy: len(l.Lost) > 0}
	e := l.Extent
	if e == nil {
		for _, m := range l.WriteSet {
			n := s.Node(m.Bookie)
			row.Copies = append(row.Copies, newCopyRow(n, n != nil && n.Run == m.Run))
		}
	} else {
		row.Extent, row.Lossy = &extentRow{e.FirstOffset, e.EndOffset, e.Bytes, e.LastTime}, row.Lossy || e.Doubtful
		for _, held := range l.Copies {
			row.Copies = append(row.Copies, newCopyRow(s.Node(held.Bookie), held.Whole))
		}
	}
	slices.SortFunc(row.Copies, func(a, b copyRow) int { return cmp.Compare(a.Address, b.Address) })
	// A ledger that is empty, or wholly lost, has nothing to copy.
	hollow := e != nil && (e.Length == 0 || len(l.Lost) == 1 && l.Lost[0].Limit-l.Lost[0].First == e.Length)
	row.Short = !hollow && sound(row.Copies) < replicas
	return row
}

func newCopyRow(bookie *metaapi.Node, whole bool) copyRow {
	switch {
	case bookie == nil:
		return copyRow{Fault: "forgotten"}
	case !bookie.Live:
		return copyRow{bookie.Address, "down"}
	case !whole:
		return copyRow{bookie.Address, "partial"}
	}
	return copyRow{Address: bookie.Address}
}

func sound(copies []copyRow) (count int32) {
	for _, c := range copies {
		if c.Fault == "" {
			count++
		}
	}
	return count
}
