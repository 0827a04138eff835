package access

// This file has the rules for the cluster and its tokens.

import (
	"context"

	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
)

// ChangeIndex needs any token.
func (g *Guard) ChangeIndex(ctx context.Context) (int64, error) {
	if _, err := g.allow(ctx); err != nil {
		return 0, err
	}
	return g.next.Cluster.ChangeIndex(ctx)
}

// ClusterStatus needs some right on every name, since its problems may name any topic.
func (g *Guard) ClusterStatus(ctx context.Context) (*brokerapi.ClusterStatus, error) {
	if err := g.allowCluster(ctx, see); err != nil {
		return nil, err
	}
	return g.next.Cluster.Status(ctx), nil
}

// MovePartition needs admin on every name.
func (g *Guard) MovePartition(ctx context.Context, topic string, topicID int64, partition int32, broker string) error {
	if err := g.allowCluster(ctx, admin); err != nil {
		return err
	}
	return g.next.Cluster.MovePartition(ctx, topic, topicID, partition, broker)
}

// DrainNode needs admin on every name.
func (g *Guard) DrainNode(ctx context.Context, node string, cancel bool) (*brokerapi.Drain, error) {
	if err := g.allowCluster(ctx, admin); err != nil {
		return nil, err
	}
	return g.next.Cluster.DrainNode(ctx, node, cancel)
}

// ForgetNode needs admin on every name.
func (g *Guard) ForgetNode(ctx context.Context, node string, confirm bool) (*brokerapi.Forgetting, error) {
	if err := g.allowCluster(ctx, admin); err != nil {
		return nil, err
	}
	return g.next.Cluster.ForgetNode(ctx, node, confirm)
}

// Backup needs admin on every name, for each of its parts.
func (g *Guard) Backup(ctx context.Context, inParts bool, continuation int64) (*brokerapi.Backup, error) {
	if err := g.allowCluster(ctx, admin); err != nil {
		return nil, err
	}
	if continuation != 0 {
		return g.next.Cluster.NextBackupPart(continuation)
	}
	return g.next.Cluster.Backup(ctx, inParts)
}

// CreateToken needs admin on every name.
func (g *Guard) CreateToken(ctx context.Context, token *brokerapi.Token, hash []byte) (*brokerapi.Token, error) {
	if err := g.allowCluster(ctx, admin); err != nil {
		return nil, err
	}
	if g.auth.credentials == nil {
		// Anybody could leave a token behind for the day that the cluster is secured.
		return nil, fault.New(fault.Invalid,
			"the cluster runs without TLS, and so has no use for tokens; see quire security init")
	}
	return g.next.Tokens.Create(ctx, token, hash)
}

// ListTokens needs admin on every name.
func (g *Guard) ListTokens(ctx context.Context) ([]*brokerapi.Token, error) {
	if err := g.allowCluster(ctx, admin); err != nil {
		return nil, err
	}
	return g.next.Tokens.List(ctx)
}

// RevokeToken needs admin on every name.
func (g *Guard) RevokeToken(ctx context.Context, name string, id int64) error {
	if err := g.allowCluster(ctx, admin); err != nil {
		return err
	}
	return g.next.Tokens.Revoke(ctx, name, id)
}
