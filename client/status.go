package client

import (
	"context"

	"github.com/quire-mq/quire/internal/gen/brokerapi"
)

// ClusterStatus is the state of a cluster's nodes.
type ClusterStatus struct {
	// Healthy means that every metastore voter is live and caught up, every
	// partition is served and every ledger has its replicas on live bookies, so
	// one node may be stopped.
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

// ClusterStatus returns the state of the cluster. Ill health is not an error:
// while the metastore is down, a broker answers from what it last knew.
func (c *Client) ClusterStatus(ctx context.Context) (ClusterStatus, error) {
	var status ClusterStatus
	err := c.call(ctx, func(ctx context.Context, b *brokerapi.BrokerClient) error {
		s, err := b.ClusterStatus(ctx)
		if err != nil {
			return err
		}
		status = statusFrom(s)
		return nil
	})
	return status, err
}

func statusFrom(s *brokerapi.ClusterStatus) ClusterStatus {
	return ClusterStatus{
		Healthy:         s.Healthy,
		Problems:        s.Problems,
		UnderReplicated: s.UnderReplicated,
		Format:          formatFrom(s.Format),
		Brokers:         convert(s.Brokers, nodeFrom),
		Bookies:         convert(s.Bookies, nodeFrom),
		Metastore:       convert(s.Metastore, nodeFrom),
	}
}

// formatFrom reads a format that is left out as 1, whose brokers report none.
func formatFrom(format int32) int { return int(max(format, 1)) }

func nodeFrom(n *brokerapi.NodeStatus) NodeStatus {
	return NodeStatus{
		ID: n.ID, Address: n.Address, Version: n.Version, Format: formatFrom(n.Format),
		Live: n.Live, Writable: n.Writable, Leader: n.Leader, Draining: n.Draining, Note: n.Note,
	}
}
