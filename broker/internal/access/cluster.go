package access

import (
	"context"

	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
)

// ClusterStatus takes any right on every name, since its problems may name any topic.
func (g *Guard) ClusterStatus(ctx context.Context) (*brokerapi.ClusterStatus, error) {
	if err := g.allowCluster(ctx, see); err != nil {
		return nil, err
	}
	return g.next.ClusterStatus(ctx)
}

// MovePartition takes admin on every name.
func (g *Guard) MovePartition(ctx context.Context, topic string, topicID int64, partition int32, broker string) error {
	if err := g.allowCluster(ctx, admin); err != nil {
		return err
	}
	return g.next.MovePartition(ctx, topic, topicID, partition, broker)
}

// DrainNode takes admin on every name.
func (g *Guard) DrainNode(ctx context.Context, node string, cancel bool) (*brokerapi.Drain, error) {
	if err := g.allowCluster(ctx, admin); err != nil {
		return nil, err
	}
	return g.next.DrainNode(ctx, node, cancel)
}

// ForgetNode takes admin on every name.
func (g *Guard) ForgetNode(ctx context.Context, node string, confirm bool) (*brokerapi.Forgetting, error) {
	if err := g.allowCluster(ctx, admin); err != nil {
		return nil, err
	}
	return g.next.ForgetNode(ctx, node, confirm)
}

// Backup takes admin on every name.
func (g *Guard) Backup(ctx context.Context) (*brokerapi.Backup, error) {
	if err := g.allowCluster(ctx, admin); err != nil {
		return nil, err
	}
	return g.next.Backup(ctx)
}

// CreateToken takes admin on every name.
func (g *Guard) CreateToken(ctx context.Context, token *brokerapi.Token, hash []byte) (*brokerapi.Token, error) {
	if err := g.allowCluster(ctx, admin); err != nil {
		return nil, err
	}
	if g.credentials == nil {
		// Anybody could leave one behind for the day that the cluster is secured.
		return nil, fault.New(fault.Invalid, "the cluster runs without TLS, and so has no use for tokens; see quire security init")
	}
	return g.next.CreateToken(ctx, token, hash)
}

// ListTokens takes admin on every name.
func (g *Guard) ListTokens(ctx context.Context) ([]*brokerapi.Token, error) {
	if err := g.allowCluster(ctx, admin); err != nil {
		return nil, err
	}
	return g.next.ListTokens(ctx)
}

// RevokeToken takes admin on every name.
func (g *Guard) RevokeToken(ctx context.Context, name string, id int64) error {
	if err := g.allowCluster(ctx, admin); err != nil {
		return err
	}
	return g.next.RevokeToken(ctx, name, id)
}
