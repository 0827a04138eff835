package control

import (
	"cmp"
	"context"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
)

// admitted returns an operator's call, or nil if its command must go without it. Until a restore is
// over, brokers take their indexes from the metadata that was lost, and to end it a bookie may have
// to be forgotten.
func admitted(s *meta.State, call *metaapi.Call) *metaapi.Call {
	if s.Cluster().Restoring || s.ChangeIndex() == 0 {
		return nil
	}
	return call
}

// refuse makes the controller's refusal of a call, which may be nil, hold for its other tries.
func (c *Controller) refuse(ctx context.Context, call *metaapi.Call, refusal error) error {
	if call == nil {
		return refusal
	}
	return cmp.Or(c.command(ctx, meta.CancelCall(call)), refusal)
}

// firstOutcome returns the node that an earlier try of a call was about, or why it was refused.
func firstOutcome(receipt *metaapi.Receipt) (*metaapi.Node, error) {
	if receipt.Refusal != nil {
		return nil, receipt.Refusal
	}
	return receipt.Node, nil
}
