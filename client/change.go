package client

import (
	"context"
	"errors"
	"math"
	"math/rand/v2"

	"github.com/apache/thrift/lib/go/thrift"

	"github.com/quire-mq/quire/internal/gen/brokerapi"
)

// A changeFunc makes one try of a call that changes something.
type changeFunc func(context.Context, *brokerapi.AdminClient, *brokerapi.Call) error

// change is call for a change. However late its tries arrive, at most one is
// applied, and none after a change of the same thing that began once this had returned.
func (c *Client) change(ctx context.Context, try changeFunc) error {
	return c.changeAs(ctx, new(brokerapi.Call), try)
}

// changeAs is change under the given Call. It begins a new one in its place if that is blank or stale.
func (c *Client) changeAs(ctx context.Context, call *brokerapi.Call, try changeFunc) error {
	var forgotten error
	err := c.call(ctx, func(ctx context.Context, b *brokerapi.BrokerClient) error {
		if call.ID == 0 {
			index, err := changeIndex(ctx, b)
			if err != nil {
				return err
			}
			call.ID, call.Index = newID(), index
		}
		err := try(ctx, brokerapi.NewAdminClient(b.Client_()), new(*call))
		if !refusedWith(err, brokerapi.ErrorCode_STALE_CALL) {
			return err
		}
		*call = brokerapi.Call{}
		stale := refusal(err)
		if stale.OutcomeUnknown {
			forgotten = unknown(errorf(ErrUnavailable, "%s", stale.Message))
			return err
		}
		// No try has been applied, and the caller still waits, so this change may follow the one that overtook it.
		return &brokerapi.QuireError{Code: brokerapi.ErrorCode_UNAVAILABLE, Message: stale.Message}
	})
	if forgotten != nil {
		return forgotten
	}
	return err
}

// A caller is call or callCurrent.
type caller func(context.Context, func(context.Context, *brokerapi.BrokerClient) error) error

// callCurrent is call, through a broker that has just caught up with the metastore. A change looks its
// subject up with it: a broker that is cut off may give the id of a deleted namesake, and deleting that succeeds.
func (c *Client) callCurrent(ctx context.Context, f func(context.Context, *brokerapi.BrokerClient) error) error {
	return c.call(ctx, func(ctx context.Context, b *brokerapi.BrokerClient) error {
		if _, err := changeIndex(ctx, b); err != nil {
			return err
		}
		return f(ctx, b)
	})
}

// changeIndex returns the index for a call that begins now. A broker that has
// yet to be upgraded lacks the method, and then the cluster's format has no indexes.
func changeIndex(ctx context.Context, b *brokerapi.BrokerClient) (int64, error) {
	index, err := b.ChangeIndex(ctx)
	if unknownMethod(err) {
		return 0, nil
	}
	return index, err
}

// unknownMethod reports whether a broker has answered that it lacks the method called.
func unknownMethod(err error) bool {
	e, ok := errors.AsType[thrift.TApplicationException](err)
	return ok && e.TypeId() == thrift.UNKNOWN_METHOD
}

// newID returns a random number above 0.
func newID() int64 { return 1 + rand.Int64N(math.MaxInt64) }
