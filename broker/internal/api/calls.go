package api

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

// The subjects of calls. One call overtakes another if either's subject is, or is part of, the other's.

func topicSubject(name string, part ...string) string { return subject("topic", name, part) }
func groupSubject(name string, part ...string) string { return subject("group", name, part) }
func memberSubject(group, member string) string       { return groupSubject(group, "member", member) }
func queueSubject(name string) string                 { return meta.Subject("queue", name) }
func tokenSubject(name string) string                 { return meta.Subject("token", name) }

// nodesSubject is that of every drain and forget, since an address may come to mean another node.
const nodesSubject = "nodes"

func subject(kind, name string, part []string) string {
	return meta.Subject(append([]string{kind, name}, part...)...)
}

type callKey struct{}

// withCall notes the Call that came with a request. It is nil if none did.
func withCall(ctx context.Context, call *brokerapi.Call) context.Context {
	return context.WithValue(ctx, callKey{}, call)
}

func givenCall(ctx context.Context) *brokerapi.Call {
	call, _ := ctx.Value(callKey{}).(*brokerapi.Call)
	return cmp.Or(call, &brokerapi.Call{})
}

// ChangeIndex returns an index that every change confirmed so far is at or below.
func (h *Handler) ChangeIndex(ctx context.Context) (int64, error) {
	if !h.sync(ctx) {
		return 0, errNoMetastore()
	}
	return h.changeIndex(), nil
}

func (h *Handler) changeIndex() (index int64) {
	h.Mirror.View(func(s *meta.State) { index = s.ChangeIndex() })
	return index
}

// call returns the request's call, with what the client left out filled in. It is nil at format 1.
func (l *locator) call(ctx context.Context, subject string) (*metaapi.Call, *fault.Error) {
	if !l.fresh(ctx) {
		return nil, errNoMetastore()
	}
	if l.index == 0 {
		l.index = l.changeIndex()
	}
	if l.index == 0 {
		return nil, nil
	}
	given := givenCall(ctx)
	return &metaapi.Call{ID: cmp.Or(given.ID, newID()), Index: cmp.Or(given.Index, l.index), Subject: subject}, nil
}

// newID returns a random number that is not 0.
func newID() int64 { return rand.Int64() | 1 }

// change has the command of a client's call applied, at most once and not after a later change
// of its subject. It returns the receipt of the try that was applied, which at format 1 has only a value.
//
// prepare makes the command from an up-to-date mirror, or returns nil if there is nothing to do.
func (l *locator) change(
	ctx context.Context, subject string, prepare func() (*metaapi.Command, *fault.Error),
) (*metaapi.Receipt, *fault.Error) {
	call, err := l.call(ctx, subject)
	if err != nil {
		return nil, err
	}
	var value int64
	receipt, floor := l.recall(call)
	if receipt == nil {
		var command *metaapi.Command
		command, err = prepare()
		if command = meta.WrapInCall(call, command); err == nil && command != nil {
			value, err = l.command(ctx, command)
		} else if err != nil {
			err = l.refuse(ctx, call, err)
		}
		// Even after an error: another try may be the very reason why this one could not be prepared.
		receipt, floor = l.recall(call)
	}
	switch {
	case receipt != nil && receipt.Refusal != nil:
		return nil, metastoreFault(receipt.Refusal)
	case receipt != nil:
		return receipt, nil
	case err == nil:
		return &metaapi.Receipt{Value: value}, nil
	case call != nil && call.Index < floor:
		err = metastoreFault(meta.ForgottenCall())
	}
	return nil, forCaller(ctx, err)
}

// refuse makes the broker's own refusal of a call hold for its other tries, where time might cure it.
// A missing queue or token needs none of that: the call that makes one overtakes those tries. A group
// can be made by a join, which overtakes no change of its cursors.
func (h *Handler) refuse(ctx context.Context, call *metaapi.Call, refusal *fault.Error) *fault.Error {
	curable := []brokerapi.ErrorCode{fault.Invalid, fault.TopicNotFound, fault.GroupNotFound, fault.OffsetOutOfRange}
	if !slices.Contains(curable, refusal.Code) {
		return refusal
	}
	return cmp.Or(h.withdraw(ctx, call), refusal)
}

// withdraw overtakes every try of a call. A call that came without an id has no other tries.
func (h *Handler) withdraw(ctx context.Context, call *metaapi.Call) *fault.Error {
	if call == nil || givenCall(ctx).ID == 0 {
		return nil
	}
	_, err := h.command(ctx, meta.CancelCall(call))
	return err
}

// WithdrawGroupCall keeps every try of the request's change of a group from being applied.
func (h *Handler) WithdrawGroupCall(ctx context.Context, group string) error {
	locator := locator{Handler: h}
	call, err := locator.call(ctx, groupSubject(group))
	if err == nil {
		err = h.withdraw(ctx, call)
	}
	return thrown(err)
}

// recall returns a call's receipt, or nil, and the floor of the receipts.
func (h *Handler) recall(call *metaapi.Call) (receipt *metaapi.Receipt, floor int64) {
	h.Mirror.View(func(s *meta.State) { receipt, floor = s.Receipt(call), s.ReceiptFloor() })
	return receipt, floor
}

// forCaller keeps STALE_CALL from a client that has no Call to renew, and for which any retry is a new
// call. The broker cannot retry in its place: the client may have given up, and made the later change itself.
func forCaller(ctx context.Context, err *fault.Error) *fault.Error {
	if given := givenCall(ctx); err.Code != fault.StaleCall || given.ID != 0 && given.Index != 0 {
		return err
	}
	plain := *err
	plain.Code = fault.Unavailable
	return &plain
}
