package api

import (
	"context"

	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
)

// ClusterStatus passes on the controller's view of the cluster.
func (h *Handler) ClusterStatus(ctx context.Context) (*brokerapi.ClusterStatus, error) {
	health := h.health(ctx)
	status := &brokerapi.ClusterStatus{
		Healthy: len(health.Problems) == 0, Problems: health.Problems, UnderReplicated: health.UnderReplicated,
	}
	h.Mirror.View(func(s *meta.State) { status.Format = s.Format() })
	for _, n := range health.Nodes {
		node := &brokerapi.NodeStatus{
			ID: n.Node.ID, Address: n.Node.Address, Version: n.Node.Version, Live: n.Node.Live, Draining: n.Node.Draining, Note: n.Note,
			Format: n.Node.Format,
		}
		switch n.Node.Role {
		case metaapi.Role_BROKER:
			status.Brokers = append(status.Brokers, node)
		case metaapi.Role_BOOKIE:
			node.Writable = meta.TakesWrites(n.Node)
			status.Bookies = append(status.Bookies, node)
		case metaapi.Role_METASTORE:
			node.ID, node.Leader = n.Node.Name, n.Leader
			status.Metastore = append(status.Metastore, node)
		}
	}
	return status, nil
}

func (h *Handler) health(ctx context.Context) *metaapi.Health {
	if h.Mirror.Connected() {
		ctx, cancel := h.Mirror.WithTimeout(ctx, syncTime)
		defer cancel()
		if health, err := h.Metastore.Health(ctx); err == nil {
			return health
		}
	}
	health := &metaapi.Health{Problems: []string{"the broker can reach no metastore leader; nodes are shown as it last knew them"}}
	h.Mirror.View(func(s *meta.State) {
		for _, role := range []metaapi.Role{metaapi.Role_BROKER, metaapi.Role_BOOKIE, metaapi.Role_METASTORE} {
			for _, n := range s.Nodes(role) {
				health.Nodes = append(health.Nodes, &metaapi.NodeHealth{Node: n, Note: "as last known"})
			}
		}
	})
	return health
}
