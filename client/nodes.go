package client

import (
	"context"
	"errors"
	"strings"
	"time"

	"github.com/quire-mq/quire/internal/backoff"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
)

// drainPoll is how often a drain is asked how far it has got.
const drainPoll = 200 * time.Millisecond

// DrainProgress says how far the emptying of a node has got.
type DrainProgress struct {
	// Role is "broker", "bookie" or "metastore".
	Role, ID, Address string
	// Remaining counts the partitions that a broker still owns, or the ledgers
	// that a bookie still holds, and RemainingBytes what is in those ledgers.
	Remaining, RemainingBytes int64
	// Note says why the drain is not advancing, if it is not.
	Note string
}

// Drain empties a node, named by its address or id, and returns once it is safe
// to stop for good. If the cluster cannot do without the node, the error is
// ErrInvalid or ErrNotEnoughBookies and says why. Unless progress is nil, it is
// called with the first state and each one that differs, the last included.
//
// Config.Timeout bounds the time without an answer, not the drain. The cluster
// goes on draining if the call ends early: call again to wait, or CancelDrain.
// If the drain is cancelled meanwhile, the error is ErrInvalid.
func (c *Client) Drain(ctx context.Context, node string, progress func(DrainProgress)) error {
	var reported DrainProgress
	// Every poll is a try of one call, so that none starts the drain again.
	var call brokerapi.Call
	var d *brokerapi.Drain
	poll := func(ctx context.Context, a *brokerapi.AdminClient, call *brokerapi.Call) (err error) {
		d, err = a.DrainNode(ctx, node, false, call)
		return err
	}
	for {
		switch err := c.changeAs(ctx, &call, poll); {
		case errors.Is(err, ErrOutcomeUnknown) && reported.ID != "":
			// The drain has outlasted the cluster's memory of the call that started it.
			continue
		case err != nil:
			return err
		case d.Cancelled:
			return errorf(ErrInvalid, "the drain of %s has been cancelled", d.Address)
		}
		now := DrainProgress{roleName(d.Role), d.ID, d.Address, d.Remaining, d.RemainingBytes, d.Note}
		if progress != nil && now != reported {
			progress(now)
		}
		if d.Done {
			return nil
		}
		// Another node may take the address, and must not be drained in its turn.
		reported, node = now, d.ID
		backoff.Sleep(ctx, drainPoll)
	}
}

// CancelDrain lets a draining node take work again.
func (c *Client) CancelDrain(ctx context.Context, node string) error {
	return c.change(ctx, func(ctx context.Context, a *brokerapi.AdminClient, call *brokerapi.Call) error {
		_, err := a.DrainNode(ctx, node, true, call)
		return err
	})
}

// A DeadNode is a bookie or metastore node that may be forgotten.
type DeadNode struct {
	// Role is "bookie" or "metastore".
	Role, ID, Address string
	// Losses bounds from above the messages that no other node holds.
	Losses []Gap
}

// PreviewForget says what would be lost with a dead node, named by its address
// or id. It changes nothing.
func (c *Client) PreviewForget(ctx context.Context, node string) (DeadNode, error) {
	return c.forgetNode(ctx, node, false)
}

// Forget declares a node from PreviewForget gone for ever. The messages that
// only it holds become gaps, and its data directory is refused if it comes back.
// This cannot be undone. It is safe to repeat.
func (c *Client) Forget(ctx context.Context, node DeadNode) error {
	_, err := c.forgetNode(ctx, node.ID, true)
	return err
}

func (c *Client) forgetNode(ctx context.Context, node string, confirm bool) (dead DeadNode, err error) {
	err = c.change(ctx, func(ctx context.Context, a *brokerapi.AdminClient, call *brokerapi.Call) error {
		f, err := a.ForgetNode(ctx, node, confirm, call)
		if err == nil {
			dead = DeadNode{roleName(f.Role), f.ID, f.Address, convert(f.Losses, lossFrom)}
		}
		return err
	})
	return dead, err
}

func lossFrom(l *brokerapi.Loss) Gap {
	return Gap{Topic: l.Topic, Partition: int(l.Partition), First: l.FirstOffset, Next: l.NextOffset, Reason: GapLost}
}

func roleName(role brokerapi.Role) string { return strings.ToLower(role.String()) }
