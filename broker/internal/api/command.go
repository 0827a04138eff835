package api

import (
	"context"
	"errors"
	"time"

	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
)

const (
	// commandTime bounds the wait for an operator's command.
	commandTime = 5 * time.Second
	// settleTime is how long an operator's call waits for what is about to
	// happen: bookies that are starting, partitions that are getting owners.
	settleTime = 3 * time.Second
)

// await gives a condition a moment to come true.
func (h *Handler) await(ctx context.Context, ready func(*meta.State) bool) {
	if h.Mirror.Connected() {
		ctx, cancel := context.WithTimeout(ctx, settleTime)
		defer cancel()
		_ = h.Mirror.Await(ctx, ready)
	}
}

// command has an operator's command applied.
func (h *Handler) command(ctx context.Context, command *metaapi.Command) (int64, *fault.Error) {
	if !h.Mirror.Connected() {
		return 0, errNoMetastore()
	}
	ctx, cancel := h.Mirror.WithTimeout(ctx, commandTime)
	defer cancel()
	result, err := h.Mirror.Propose(ctx, command)
	if err != nil {
		return 0, metastoreFault(err)
	}
	return result, nil
}

func metastoreFault(err error) *fault.Error {
	refusal, ok := errors.AsType[*metaapi.MetaError](err)
	if !ok {
		return fault.Unknown(errNoMetastore())
	}
	code := fault.Invalid
	switch refusal.Code {
	case metaapi.Code_CALL_FORGOTTEN:
		return fault.Unknown(fault.New(fault.StaleCall, "%s", refusal.Message))
	case metaapi.Code_CALL_OVERTAKEN:
		code = fault.StaleCall
	case metaapi.Code_TOPIC_EXISTS:
		code = fault.TopicExists
	case metaapi.Code_TOKEN_EXISTS:
		code = fault.TokenExists
	case metaapi.Code_STALE_EPOCH:
		code = fault.Unavailable
	case metaapi.Code_STALE_GRANT:
		code = fault.StaleGrant
	case metaapi.Code_QUEUE_EXISTS:
		code = fault.QueueExists
	case metaapi.Code_GROUP_IN_USE:
		code = fault.GroupInUse
	case metaapi.Code_NOT_ENOUGH_BOOKIES:
		code = fault.NotEnoughBookies
	}
	return fault.New(code, "%s", refusal.Message)
}
