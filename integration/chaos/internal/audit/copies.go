package audit

import (
	"context"
	"errors"
	"fmt"
	"hash/crc32"

	"github.com/quire-mq/quire/integration/chaos/internal/history"
	"github.com/quire-mq/quire/internal/gen/bookieapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
)

// A finding is what came of reading one ledger's copies.
type finding struct {
	history.Event
	// short says that too few could be read.
	short bool
	// hidden is damage to a copy that is on record as whole.
	hidden error
}

// examineAll reads the copies of closed ledgers that the chosen bookies hold.
func (a *Auditor) examineAll(ctx context.Context, state *meta.State, chosen func(*metaapi.Node) bool) (findings []finding) {
	for l := range state.Ledgers() {
		if l.Extent != nil && l.Extent.EndOffset > l.Extent.FirstOffset && len(surviving(l)) > 0 {
			findings = append(findings, a.examine(ctx, state, l, chosen))
		}
	}
	return findings
}

func (a *Auditor) examine(ctx context.Context, state *meta.State, l *metaapi.Ledger, chosen func(*metaapi.Node) bool) finding {
	topic := state.Topic(l.Topic)
	f := finding{Event: history.Event{
		Op: history.Audit, Ledger: l.ID, Topic: topic.Name, Partition: int(l.Partition),
		Offset: l.Extent.FirstOffset, Next: l.Extent.EndOffset,
	}}
	for _, c := range l.Copies {
		bookie := state.Node(c.Bookie)
		if !chosen(bookie) {
			continue
		}
		sum, err := a.readCopy(ctx, bookie, l)
		if err == nil {
			f.Copies = append(f.Copies, sum)
			continue
		}
		f.Note += fmt.Sprintf("bookie %s: %v; ", c.Bookie, err)
		if refusal, ok := errors.AsType[*bookieapi.BookieError](err); ok && refusal.Code == bookieapi.Code_DAMAGED && c.Whole {
			f.hidden = fmt.Errorf("the copy at %s is on record as whole: %s", bookie.Address, refusal.Message)
		}
	}
	f.short = len(f.Copies) < int(topic.Replicas)
	return f
}

// surviving returns the entries of a closed ledger that are not on record as lost.
// Those that are show as gaps, which the checker judges.
func surviving(l *metaapi.Ledger) (ranges []metaapi.Range) {
	var next int64
	for _, lost := range l.Lost {
		if lost.First > next {
			ranges = append(ranges, metaapi.Range{First: next, Limit: lost.First})
		}
		next = lost.Limit
	}
	if next < l.Extent.Length {
		ranges = append(ranges, metaapi.Range{First: next, Limit: l.Extent.Length})
	}
	return ranges
}

// readCopy returns the checksum of a ledger as one bookie has it.
func (a *Auditor) readCopy(ctx context.Context, bookie *metaapi.Node, l *metaapi.Ledger) (sum uint32, err error) {
	if bookie == nil || !bookie.Live {
		return 0, errors.New("it is gone")
	}
	api := bookieapi.NewBookieClient(a.pool.Conn(bookie.Address))
	for _, r := range surviving(l) {
		request := &bookieapi.ReadRequest{Bookie: bookie.ID, Ledger: l.ID, First: r.First, Limit: r.Limit, MaxBytes: 1 << 20}
		for request.First < request.Limit {
			entries, err := api.Read(ctx, request)
			if err != nil {
				return 0, err
			}
			if len(entries) == 0 {
				return 0, fmt.Errorf("it ends at entry %d", request.First)
			}
			for _, entry := range entries {
				sum = crc32.Update(sum, crc32.IEEETable, entry)
			}
			request.First += int64(len(entries))
		}
	}
	return sum, nil
}
