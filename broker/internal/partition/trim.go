package partition

import (
	"context"

	"github.com/quire-mq/quire/internal/gen/metaapi"
)

// trim removes the ledgers before current that hold no messages, so that moves
// and failed rolls do not lengthen the chain. One of them may hold the last
// snapshot, so current's own must have been acknowledged.
func (o *owner) trim(ctx context.Context, current int64) {
	partition, chain := o.chain()
	trim := &metaapi.Trim{Claim: o.claim, StartOffset: partition.StartOffset}
	for _, l := range chain {
		if l.ID < current && l.State == metaapi.LedgerState_CLOSED && l.Extent.FirstOffset == l.Extent.EndOffset {
			trim.Ledgers = append(trim.Ledgers, l.ID)
		}
	}
	if len(trim.Ledgers) > 0 {
		o.chore(func() error { return o.propose(ctx, metaapi.Command{Trim: trim}) })
	}
}
