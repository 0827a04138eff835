package cli

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/backoff"
)

func newCluster() *cobra.Command {
	return family("cluster", "Inspect and operate the cluster",
		newClusterStatus(), newClusterMove(), newClusterDrain(), newClusterForget(), newClusterBackup())
}

func newClusterStatus() *cobra.Command {
	cmd := &cobra.Command{Use: "status", Short: "Show every node, and exit 1 unless the cluster is healthy", Args: takes()}
	wait := cmd.Flags().Bool("wait", false, "return once the cluster is healthy, or fail at --timeout")
	show := jsonFlag(cmd)
	connect(cmd, func(ctx context.Context, c *connection, _ []string) error {
		waiting, cancel := context.WithTimeout(ctx, c.patience())
		defer cancel()
		status, err := c.ClusterStatus(ctx)
		if err != nil {
			return err
		}
		// If the brokers stop answering, the last status is still worth showing.
		for pause := new(backoff.Backoff); *wait && !status.Healthy && pause.Wait(waiting); {
			if next, err := c.ClusterStatus(waiting); err == nil {
				status = next
			}
		}
		if err := show(describeCluster(status)); err != nil || status.Healthy {
			return err
		}
		return unhealthy(status.Problems)
	})
	return cmd
}

func unhealthy(problems []string) error {
	text := "the cluster is not healthy"
	if len(problems) > 0 {
		text += ": " + problems[0]
	}
	if len(problems) > 1 {
		text += fmt.Sprintf(" (and %s)", counted(len(problems)-1, "other problem"))
	}
	return errors.New(text)
}

type clusterStatus struct {
	Healthy         bool         `json:"healthy"`
	Problems        []string     `json:"problems"`
	UnderReplicated int64        `json:"under_replicated"`
	Format          int          `json:"format"`
	Brokers         []nodeStatus `json:"brokers"`
	Bookies         []nodeStatus `json:"bookies"`
	Metastore       []nodeStatus `json:"metastore"`
}

type nodeStatus struct {
	ID       string `json:"id"`
	Address  string `json:"address"`
	Version  string `json:"version"`
	Format   int    `json:"format"`
	Live     bool   `json:"live"`
	Draining bool   `json:"draining"`
	Writable *bool  `json:"writable,omitempty"`
	Leader   *bool  `json:"leader,omitempty"`
	Note     string `json:"note,omitempty"`
}

func describeCluster(s client.ClusterStatus) clusterStatus {
	status := clusterStatus{
		Healthy: s.Healthy, Problems: orEmpty(s.Problems), UnderReplicated: s.UnderReplicated, Format: s.Format,
		Brokers: describeNodes(s.Brokers), Bookies: describeNodes(s.Bookies), Metastore: describeNodes(s.Metastore),
	}
	for i, n := range s.Bookies {
		status.Bookies[i].Writable = &n.Writable
	}
	for i, n := range s.Metastore {
		status.Metastore[i].Leader = &n.Leader
	}
	return status
}

func describeNodes(nodes []client.NodeStatus) []nodeStatus {
	list := make([]nodeStatus, len(nodes))
	for i, n := range nodes {
		list[i] = nodeStatus{
			ID: n.ID, Address: n.Address, Version: n.Version, Format: n.Format,
			Live: n.Live, Draining: n.Draining, Note: n.Note,
		}
	}
	return list
}

func (s clusterStatus) text(p *page) {
	if !s.Healthy {
		p.linef("not healthy")
		for _, problem := range s.Problems {
			p.linef("  %s", problem)
		}
		p.linef("")
	}
	p.row("ROLE", "ID", "ADDRESS", "VERSION", "STATE")
	rows := func(role string, nodes []nodeStatus) {
		for _, n := range nodes {
			p.row(role, n.ID, n.Address, n.Version, n.state())
		}
	}
	rows("broker", s.Brokers)
	rows("bookie", s.Bookies)
	rows("metastore", s.Metastore)
	p.linef("")
	p.linef("cluster format %d", s.Format)
	if s.Healthy {
		p.linef("healthy")
	}
}

func (n nodeStatus) state() string {
	words := []string{"live"}
	switch {
	case !n.Live:
		words = []string{"down"}
	case n.Leader != nil && *n.Leader:
		words = append(words, "leader")
	}
	if n.Note != "" {
		words = append(words, n.Note)
	}
	return strings.Join(words, ", ")
}
