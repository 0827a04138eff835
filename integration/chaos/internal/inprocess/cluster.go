// Package inprocess gives the nemesis a cluster within a test's own process. It
// needs no Docker, and unlike a container its nodes can lose what they had not synced.
//
// A paused node is cut off from everything, but its clocks run on.
package inprocess

import (
	"context"
	"crypto/tls"
	"errors"
	"io"
	"maps"
	"net"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/quire-mq/quire/bookie"
	"github.com/quire-mq/quire/broker"
	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/integration/chaos/internal/nemesis"
	"github.com/quire-mq/quire/internal/testcluster"
	"github.com/quire-mq/quire/metastore"
)

// A Cluster is a nemesis.Cluster that stops with its test.
type Cluster struct {
	cluster      *testcluster.Cluster
	clientConfig client.Config
	client       *client.Client
	nodes        []nemesis.Node
	logs         map[string]*os.File
	// backup is the path of the file that a restore reads.
	backup string
	// cuts and delays count the faults on each link, which heals with the last of them.
	cuts, delays map[link]int
}

// Start returns a running cluster. An odd seed gives it a bookie to spare.
func Start(t *testing.T, seed uint64) *Cluster {
	t.Helper()
	c := &Cluster{logs: make(map[string]*os.File), cuts: make(map[link]int), delays: make(map[link]int)}
	dir := t.TempDir()
	c.backup = filepath.Join(dir, "backup")
	t.Cleanup(func() {
		for file := range maps.Values(c.logs) {
			_ = file.Close()
		}
	})
	c.cluster = testcluster.Start(t, testcluster.Config{
		Metastores: 3, Bookies: 3 + int(seed%2), Brokers: 2, Seed: seed << 8,
		Metastore: metastore.Config{RepairGrace: time.Second},
		Bookie:    bookie.Config{SegmentSize: 1 << 20, ScrubInterval: time.Second, EraseInterval: time.Second},
		Broker:    broker.Config{LedgerSize: 128 << 10, LedgerAge: time.Second},
		Log: func(node string) io.Writer {
			if c.logs[node] == nil {
				file, err := os.Create(filepath.Join(dir, node))
				if err != nil {
					t.Error(err)
					return io.Discard
				}
				c.logs[node] = file
			}
			return c.logs[node]
		},
	})
	c.clientConfig = client.Config{Brokers: testcluster.Addrs(c.cluster.Brokers), Dial: c.cluster.Clients.NewProcess().Dial}
	c.client = c.cluster.Client()
	c.register(nemesis.Metastore, c.cluster.Metastores...)
	c.register(nemesis.Bookie, c.cluster.Bookies...)
	c.register(nemesis.Broker, c.cluster.Brokers...)
	return c
}

func (c *Cluster) register(role nemesis.Role, nodes ...*testcluster.Node) {
	for _, n := range nodes {
		c.nodes = append(c.nodes, nemesis.Node{Name: n.Name, Role: role, Addr: n.Addr()})
	}
}

func (c *Cluster) find(node nemesis.Node) *testcluster.Node {
	all := c.cluster.Nodes()
	return all[slices.IndexFunc(all, func(n *testcluster.Node) bool { return n.Name == node.Name })]
}

func (c *Cluster) findAll(nodes []nemesis.Node) (found []*testcluster.Node) {
	for _, node := range nodes {
		found = append(found, c.find(node))
	}
	return found
}

// Kinds is all but the loss of packets, since links carry streams.
func (c *Cluster) Kinds() []nemesis.Kind {
	return slices.DeleteFunc(nemesis.Kinds(), func(k nemesis.Kind) bool { return k == nemesis.Loss })
}

// Nodes implements nemesis.Cluster.
func (c *Cluster) Nodes() []nemesis.Node { return slices.Clone(c.nodes) }

// ClientConfig implements nemesis.Cluster.
func (c *Cluster) ClientConfig() client.Config { return c.clientConfig }

// ServerTLS implements nemesis.Cluster.
func (*Cluster) ServerTLS() *tls.Config { return nil }

// Add implements nemesis.Cluster.
func (c *Cluster) Add(_ context.Context, role nemesis.Role) (nemesis.Node, error) {
	create := c.cluster.NewBroker
	if role == nemesis.Bookie {
		create = c.cluster.NewBookie
	}
	n := create()
	c.register(role, n)
	return c.nodes[len(c.nodes)-1], n.TryStart()
}

// Remove implements nemesis.Cluster.
func (c *Cluster) Remove(_ context.Context, node nemesis.Node) error {
	c.find(node).Stop()
	c.nodes = slices.DeleteFunc(c.nodes, func(n nemesis.Node) bool { return n == node })
	return nil
}

// Ready implements nemesis.Cluster.
func (c *Cluster) Ready(_ context.Context, node nemesis.Node) error { return c.find(node).Ready() }

// Metric implements nemesis.Cluster.
func (c *Cluster) Metric(_ context.Context, node nemesis.Node, name string) (float64, error) {
	return c.find(node).TryMetric(name)
}

// SaveLogs implements nemesis.Cluster.
func (c *Cluster) SaveLogs(_ context.Context, dir string) (failures error) {
	for node, file := range c.logs {
		text, err := os.ReadFile(file.Name())
		if err == nil {
			err = os.WriteFile(filepath.Join(dir, node+".log"), text, 0o644)
		}
		failures = errors.Join(failures, err)
	}
	return failures
}

// DialAsNode implements nemesis.Cluster.
func (c *Cluster) DialAsNode(ctx context.Context, network, addr string) (net.Conn, error) {
	return c.clientConfig.Dial(ctx, network, addr)
}
