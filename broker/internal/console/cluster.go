package console

import (
	"cmp"
	"context"
	"net/http"
	"slices"

	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/meta"
)

type clusterReply struct {
	Healthy  bool     `json:"healthy"`
	Problems []string `json:"problems,omitempty"`
	// Stale is true if the nodes are as this broker last knew them.
	Stale     bool      `json:"stale"`
	Brokers   []nodeRow `json:"brokers"`
	Bookies   []nodeRow `json:"bookies"`
	Metastore []nodeRow `json:"metastore"`
}

type nodeRow struct {
	ID       string `json:"id"`
	Address  string `json:"address"`
	Version  string `json:"version"`
	Live     bool   `json:"live"`
	Writable bool   `json:"writable"`
	Leader   bool   `json:"leader"`
	Draining bool   `json:"draining"`
	Note     string `json:"note"`
	// Holds counts a broker's partitions, or a bookie's ledgers.
	Holds int `json:"holds"`
}

func (c *Console) cluster(ctx context.Context, _ *http.Request) (*clusterReply, error) {
	status, err := c.guard.ClusterStatus(ctx)
	if err != nil {
		return nil, err
	}
	counts := make(map[string]int)
	c.mirror.View(func(s *meta.State) {
		for _, n := range s.AllNodes() {
			counts[n.ID] = s.Owned(n.ID) + int(s.Usage(n.ID).Ledgers)
		}
	})
	return &clusterReply{
		Healthy:   status.Healthy,
		Problems:  status.Problems,
		Stale:     !slices.ContainsFunc(status.Metastore, (*brokerapi.NodeStatus).GetLeader),
		Brokers:   nodeRows(status.Brokers, counts),
		Bookies:   nodeRows(status.Bookies, counts),
		Metastore: nodeRows(status.Metastore, counts),
	}, nil
}

func nodeRows(nodes []*brokerapi.NodeStatus, counts map[string]int) []nodeRow {
	rows := make([]nodeRow, len(nodes))
	for i, n := range nodes {
		rows[i] = nodeRow{
			ID: n.ID, Address: n.Address, Version: n.Version, Note: n.Note, Holds: counts[n.ID],
			Live: n.Live, Writable: n.Writable, Leader: n.Leader, Draining: n.Draining,
		}
	}
	slices.SortStableFunc(rows, func(a, b nodeRow) int { return cmp.Compare(a.Address, b.Address) })
	return rows
}
