package catalog

import (
	"cmp"
	"context"
	"math/rand/v2"
	"slices"

	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
)

type callKey struct{}

// WithCall returns the context of a request that came with a Call. call is nil if the client sent none.
func WithCall(ctx context.Context, call *brokerapi.Call) context.Context {
	return context.WithValue(ctx, callKey{}, call)
}

func clientCall(ctx context.Context) *brokerapi.Call {
	call, _ := ctx.Value(callKey{}).(*brokerapi.Call)
	return cmp.Or(call, &brokerapi.Call{})
}

// Change proposes a command so that it is applied at most once, and not after a later change of its subject. It returns
// the receipt of the try that was applied, which at format 1 has only a value.
//
// The subject is a path from meta.Subject, such as "topic/orders/settings". One call overtakes another if
// their subjects are equal or one is under the other. prepare makes the command from a refreshed mirror, or
// returns nil if there is nothing to do.
func (c *Catalog) Change(
	ctx context.Context, subject string, prepare func() (*metaapi.Command, *fault.Error),
) (*metaapi.Receipt, *fault.Error) {
	call, err := c.BeginCall(ctx, subject)
	if err != nil {
		return nil, err
	}
	var value int64
	receipt, floor := c.receipt(call)
	if receipt == nil {
		value, err = c.apply(ctx, call, prepare)
		// Look even after an error: another try of this call may be the very reason for it.
		receipt, floor = c.receipt(call)
	}
	switch {
	case receipt != nil && receipt.Refusal != nil:
		return nil, fault.FromMetastore(receipt.Refusal)
	case receipt != nil:
		return receipt, nil
	case err == nil:
		return &metaapi.Receipt{Value: value}, nil
	case call != nil && call.Index < floor:
		err = fault.FromMetastore(meta.ForgottenCall())
	}
	return nil, ForClient(ctx, err)
}

// BeginCall refreshes the mirror and returns the request's call, with what the client left out filled in.
// The call is nil at format 1, which has none. Change does this itself.
func (c *Catalog) BeginCall(ctx context.Context, subject string) (*metaapi.Call, *fault.Error) {
	var err *fault.Error
	if c.index, err = c.ChangeIndex(ctx); c.index == 0 {
		return nil, err
	}
	given := clientCall(ctx)
	return &metaapi.Call{ID: cmp.Or(given.ID, RandomID()), Index: cmp.Or(given.Index, c.index), Subject: subject}, nil
}

// ChangeIndex returns an index that every change confirmed so far is at or below. It is 0 at format 1.
func (c *Catalog) ChangeIndex(ctx context.Context) (index int64, _ *fault.Error) {
	if !c.Refresh(ctx) {
		return 0, fault.NoMetastore()
	}
	c.mirror.View(func(s *meta.State) { index = s.ChangeIndex() })
	return index, nil
}

// InCall tells a prepare function whether its command will be wrapped in a call. At format 1 it will not.
func (c *Catalog) InCall() bool { return c.index != 0 }

// RequireFormat refuses a feature that the cluster's format does not have yet.
func (c *Catalog) RequireFormat(format int32, feature string) (err *fault.Error) {
	c.mirror.View(func(s *meta.State) {
		if refusal := s.Require(format, feature); refusal != nil {
			err = fault.FromMetastore(refusal)
		}
	})
	return err
}

// RandomID returns a random number that is not 0.
func RandomID() int64 { return rand.Int64() | 1 }

// receipt returns a call's receipt, or nil, and the index below which receipts have been dropped.
func (c *Catalog) receipt(call *metaapi.Call) (receipt *metaapi.Receipt, floor int64) {
	c.mirror.View(func(s *meta.State) { receipt, floor = s.Receipt(call), s.ReceiptFloor() })
	return receipt, floor
}

// temporaryRefusals are the broker's own refusals that a delayed try of the same call might not meet.
// A missing queue or token is not among them, because the call that creates one overtakes such tries.
// A missing group is, because a join can create it and overtakes no change of its cursors.
var temporaryRefusals = []brokerapi.ErrorCode{
	fault.Invalid, fault.TopicNotFound, fault.GroupNotFound, fault.OffsetOutOfRange, fault.JobNotFound,
}

// apply prepares and proposes one try of a call.
func (c *Catalog) apply(
	ctx context.Context, call *metaapi.Call, prepare func() (*metaapi.Command, *fault.Error),
) (int64, *fault.Error) {
	command, err := prepare()
	switch {
	case err != nil && slices.Contains(temporaryRefusals, err.Code):
		return 0, cmp.Or(c.CancelCall(ctx, call), err)
	case err != nil || command == nil && call == nil:
		return 0, err
	}
	// A call with nothing to do is proposed too, so that its receipt overtakes earlier calls.
	return c.Propose(ctx, meta.WrapInCall(call, command))
}

// CancelCall keeps every try of a call from being applied. A call that came without an id has no other tries.
func (c *Catalog) CancelCall(ctx context.Context, call *metaapi.Call) *fault.Error {
	if call == nil || clientCall(ctx).ID == 0 {
		return nil
	}
	_, err := c.Propose(ctx, meta.CancelCall(call))
	return err
}

// Propose sends a command to the metastore as it is, and returns its result. A client's change should use Change.
func (c *Catalog) Propose(ctx context.Context, command *metaapi.Command) (int64, *fault.Error) {
	if !c.mirror.Connected() {
		return 0, fault.NoMetastore()
	}
	ctx, cancel := c.mirror.WithTimeout(ctx, CommandTimeout)
	defer cancel()
	result, err := c.mirror.Propose(ctx, command)
	if err != nil {
		return 0, fault.FromMetastore(err)
	}
	return result, nil
}

// ForClient turns STALE_CALL into UNAVAILABLE for a client that sent no Call, since any retry of its is a new
// call anyway. The broker cannot retry in its place: the client may have given up and made the later change itself.
func ForClient(ctx context.Context, err *fault.Error) *fault.Error {
	if given := clientCall(ctx); err.Code != fault.StaleCall || given.ID != 0 && given.Index != 0 {
		return err
	}
	unavailable := *err
	unavailable.Code = fault.Unavailable
	return &unavailable
}
