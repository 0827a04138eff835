package client

import (
	"context"
	"errors"
	"slices"
	"strings"
	"time"

	"github.com/quire-mq/quire/client/internal/errs"
	"github.com/quire-mq/quire/internal/backoff"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/xslices"
)

// drainPollInterval is how often a drain is asked how far it has got.
const drainPollInterval = 200 * time.Millisecond

// ClusterStatus is the state of a cluster's nodes.
type ClusterStatus struct {
	// Healthy means that every metastore voter is live and caught up, every partition is served and every ledger has its
	// replicas on live bookies, so one node may be stopped.
	Healthy bool
	// Problems says why not, in words.
	Problems []string
	// UnderReplicated counts the ledgers that lack a replica.
	UnderReplicated int64
	// Format is the cluster's format. It rises by itself once every node supports the next.
	Format int

	Brokers, Bookies, Metastore []NodeStatus
}

// NodeStatus is the state of one node.
type NodeStatus struct {
	ID, Address, Version string
	Live                 bool
	// Writable is set only for bookies, and Leader only for a metastore node.
	Writable, Leader bool
	// Draining is set from the start of a drain until it is cancelled.
	Draining bool
	// Note is what an operator should know, such as why the node is read-only.
	Note string
	// Format is the highest cluster format that the node supports.
	Format int
}

// ClusterStatus returns the state of the cluster. Ill health is not an error: while the metastore is down, a broker
// answers from what it last knew.
func (c *Client) ClusterStatus(ctx context.Context) (ClusterStatus, error) {
	status, err := get(ctx, c.conn, brokerClient.ClusterStatus)
	if err != nil {
		return ClusterStatus{}, err
	}
	return statusFrom(status), nil
}

// MovePartition hands a partition to the broker at an address, and returns once that broker serves it. No message is
// copied. After ErrUnavailable or cancellation the move may still happen.
func (c *Client) MovePartition(ctx context.Context, topic string, partition int, broker string) error {
	route, err := c.conn.UpToDate().LookupTopic(ctx, topic, 0)
	if err != nil {
		return err
	}
	// A partition that has been removed still has an owner.
	if err := errs.CheckPartition(topic, partition, len(route.Owners)); err != nil {
		return err
	}
	return c.conn.Change(ctx, func(ctx context.Context, a *brokerapi.AdminClient, call *brokerapi.Call) error {
		return a.MovePartition(ctx, topic, route.Topic.ID, int32(partition), broker, call)
	})
}

// DrainProgress says how far the emptying of a node has got.
type DrainProgress struct {
	// Role is "broker", "bookie" or "metastore".
	Role, ID, Address string
	// Remaining counts the partitions that a broker still owns, or the ledgers that a bookie still holds, and
	// RemainingBytes what is in those ledgers.
	Remaining, RemainingBytes int64
	// Note says why the drain is not advancing, if it is not.
	Note string
}

// Drain empties a node, named by its address or id, and returns once it is safe to stop for good. If the cluster cannot
// do without the node, the error is ErrInvalid or ErrNotEnoughBookies and says why. Unless progress is nil, it is
// called with the first state and each one that differs, the last included.
//
// Config.Timeout bounds the time without an answer, not the drain. The cluster goes on draining if the call ends early:
// call again to wait, or CancelDrain. If the drain is cancelled meanwhile, the error is ErrInvalid.
func (c *Client) Drain(ctx context.Context, node string, progress func(DrainProgress)) error {
	var reported DrainProgress
	// Every poll is an attempt of one call, so that none starts the drain again.
	var call brokerapi.Call
	var d *brokerapi.Drain
	poll := func(ctx context.Context, a *brokerapi.AdminClient, call *brokerapi.Call) (err error) {
		d, err = a.DrainNode(ctx, node, false, call)
		return err
	}
	for {
		switch err := c.conn.ChangeAs(ctx, &call, poll); {
		case errors.Is(err, ErrOutcomeUnknown) && reported.ID != "":
			// The drain has outlasted the cluster's memory of the call that started it.
			continue
		case err != nil:
			return err
		case d.Cancelled:
			return errs.New(ErrInvalid, "the drain of %s has been cancelled", d.Address)
		}
		now := DrainProgress{roleName(d.Role), d.ID, d.Address, d.Remaining, d.RemainingBytes, d.Note}
		if progress != nil && now != reported {
			progress(now)
		}
		if d.Done {
			return nil
		}
		// Another node may take the address, and must not be drained in its turn.
		node = d.ID
		reported = now
		backoff.Sleep(ctx, drainPollInterval)
	}
}

// CancelDrain lets a draining node take work again.
func (c *Client) CancelDrain(ctx context.Context, node string) error {
	return c.conn.Change(ctx, func(ctx context.Context, a *brokerapi.AdminClient, call *brokerapi.Call) error {
		_, err := a.DrainNode(ctx, node, true, call)
		return err
	})
}

// A DeadNode is a bookie or metastore node that may be forgotten.
type DeadNode struct {
	// Role is "bookie" or "metastore".
	Role, ID, Address string
	// Losses is an upper bound on the messages that no other node holds.
	Losses []Gap
}

// PreviewForget says what would be lost with a dead node, named by its address or id. It changes nothing.
func (c *Client) PreviewForget(ctx context.Context, node string) (DeadNode, error) {
	return c.forgetNode(ctx, node, false)
}

// Forget declares a node from PreviewForget gone for ever. The messages that only it holds become gaps, and its data
// directory is refused if it comes back. This cannot be undone. It is safe to repeat.
func (c *Client) Forget(ctx context.Context, node DeadNode) error {
	_, err := c.forgetNode(ctx, node.ID, true)
	return err
}

func (c *Client) forgetNode(ctx context.Context, node string, confirm bool) (dead DeadNode, err error) {
	err = c.conn.Change(ctx, func(ctx context.Context, a *brokerapi.AdminClient, call *brokerapi.Call) error {
		f, err := a.ForgetNode(ctx, node, confirm, call)
		if err == nil {
			dead = DeadNode{roleName(f.Role), f.ID, f.Address, xslices.Map(f.Losses, lossFrom)}
		}
		return err
	})
	return dead, err
}

// Backup returns the contents of a file for "quire serve metastore --restore": the cluster's metadata, and none of its
// messages. If stale is true the broker could not reach the metastore, and gave what it last knew.
func (c *Client) Backup(ctx context.Context) (data []byte, stale bool, err error) {
	// Only the broker that began a backup can go on with it, so each attempt starts from the first part.
	err = c.conn.Call(ctx, func(ctx context.Context, b brokerClient) error {
		var parts [][]byte
		for continuation := int64(0); ; {
			part, err := brokerapi.NewPagedClient(b.Client_()).Backup(ctx, true, continuation)
			if err != nil {
				return err
			}
			parts, continuation = append(parts, part.Data), part.Continuation
			if continuation == 0 {
				data, stale = slices.Concat(parts...), part.OutOfTouch
				return nil
			}
		}
	})
	return data, stale, err
}

func statusFrom(s *brokerapi.ClusterStatus) ClusterStatus {
	return ClusterStatus{
		Healthy:         s.Healthy,
		Problems:        s.Problems,
		UnderReplicated: s.UnderReplicated,
		Format:          formatFrom(s.Format),
		Brokers:         xslices.Map(s.Brokers, nodeFrom),
		Bookies:         xslices.Map(s.Bookies, nodeFrom),
		Metastore:       xslices.Map(s.Metastore, nodeFrom),
	}
}

// formatFrom takes a missing format for 1, because brokers of format 1 report none.
func formatFrom(format int32) int { return int(max(format, 1)) }

func nodeFrom(n *brokerapi.NodeStatus) NodeStatus {
	return NodeStatus{
		ID: n.ID, Address: n.Address, Version: n.Version, Format: formatFrom(n.Format),
		Live: n.Live, Writable: n.Writable, Leader: n.Leader, Draining: n.Draining, Note: n.Note,
	}
}

func lossFrom(l *brokerapi.Loss) Gap {
	return Gap{Topic: l.Topic, Partition: int(l.Partition), First: l.FirstOffset, Next: l.NextOffset, Reason: GapLost}
}

func roleName(role brokerapi.Role) string { return strings.ToLower(role.String()) }
