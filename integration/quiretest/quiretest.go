// Package quiretest starts a real Quire cluster inside a Go test.
//
//	func TestOrders(t *testing.T) {
//		cluster := quiretest.Start(t)
//		// Point the code under test at cluster.Brokers(), or use cluster.Client().
//	}
//
// The nodes are the ones that run in production. They listen on free loopback
// ports and sync to files in the test's temporary directory, so any number of
// clusters can run in parallel. A test can stop and start them, to see how its
// code gets through a failover or an outage.
package quiretest

import (
	"context"
	"log/slog"
	"slices"
	"testing"
	"time"

	"github.com/quire-mq/quire/bookie"
	"github.com/quire-mq/quire/broker"
	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/testcluster/assembly"
	"github.com/quire-mq/quire/metastore"
)

const (
	startTime = time.Minute
	// Small segments keep a test's disk use small.
	segmentSize = 4 << 20
)

// An Option changes the shape of a cluster.
type Option func(*shape)

type shape struct{ brokers, bookies int }

// Brokers sets the number of brokers, which is 1 by default.
func Brokers(n int) Option { return func(s *shape) { s.brokers = n } }

// Bookies sets the number of bookies, which is 3 by default. With fewer, topics
// default to as many replicas as there are bookies.
func Bookies(n int) Option { return func(s *shape) { s.bookies = n } }

// A Cluster is a running cluster.
type Cluster struct {
	tb      testing.TB
	brokers []string
	client  *client.Client

	metastore                *assembly.Node
	bookieNodes, brokerNodes []*assembly.Node
}

// Start returns a cluster that is ready for use, or fails the test. The cluster
// stops when the test ends. Its errors go to the test's log.
func Start(tb testing.TB, options ...Option) *Cluster {
	tb.Helper()
	s := shape{brokers: 1, bookies: 3}
	for _, option := range options {
		option(&s)
	}
	if s.brokers < 1 || s.bookies < 1 {
		tb.Fatal("quiretest: a cluster needs at least one broker and one bookie")
	}
	ctx, cancel := context.WithTimeout(tb.Context(), startTime)
	defer cancel()
	logger := slog.New(slog.NewTextHandler(tb.Output(), &slog.HandlerOptions{Level: slog.LevelError}))

	nodes, err := assembly.Start(ctx, tb.TempDir(), s.bookies, s.brokers, assembly.Config{
		Metastore: metastore.Config{ID: "test"},
		Bookie:    bookie.Config{SegmentSize: segmentSize},
		Broker:    broker.Config{DefaultReplicas: min(s.bookies, 3)},
		Logger:    logger,
	})
	if err != nil {
		tb.Fatalf("quiretest: %v", err)
	}
	tb.Cleanup(func() {
		if err := nodes.Close(); err != nil {
			tb.Errorf("quiretest: %v", err)
		}
	})

	c := &Cluster{
		tb: tb, brokers: nodes.Brokers,
		metastore: nodes.Nodes[0], bookieNodes: nodes.Nodes[1 : 1+s.bookies], brokerNodes: nodes.Nodes[1+s.bookies:],
	}
	c.client, err = client.New(client.Config{Brokers: c.Brokers()})
	if err != nil {
		tb.Fatalf("quiretest: %v", err)
	}
	tb.Cleanup(c.client.Close)
	return c
}

// Brokers returns the brokers' addresses.
func (c *Cluster) Brokers() []string { return slices.Clone(c.brokers) }

// Client returns a client of the cluster, which is closed with it.
func (c *Cluster) Client() *client.Client { return c.client }

// Broker returns a broker, counting from 0 in the order of Brokers.
func (c *Cluster) Broker(i int) *Node {
	c.tb.Helper()
	return c.node("broker", c.brokerNodes, i)
}

// Bookie returns a bookie, counting from 0.
func (c *Cluster) Bookie(i int) *Node {
	c.tb.Helper()
	return c.node("bookie", c.bookieNodes, i)
}

// Metastore returns the one metastore node.
func (c *Cluster) Metastore() *Node { return &Node{c, c.metastore} }

func (c *Cluster) node(role string, nodes []*assembly.Node, i int) *Node {
	c.tb.Helper()
	if i < 0 || i >= len(nodes) {
		c.tb.Fatalf("quiretest: there is no %s %d in a cluster of %d", role, i, len(nodes))
	}
	return &Node{c, nodes[i]}
}

// Coordinator returns the broker that hands out a queue's jobs now.
func (c *Cluster) Coordinator(queue string) *Node {
	c.tb.Helper()
	description, err := c.client.DescribeQueue(c.tb.Context(), queue)
	if err != nil {
		c.tb.Fatalf("quiretest: %v", err)
	}
	return c.Broker(slices.Index(c.brokers, description.Coordinator))
}

// A Node is a broker, a bookie or the metastore node. It keeps its address and its data while it is stopped. Call its
// methods from the test's own goroutine.
type Node struct {
	cluster *Cluster
	node    *assembly.Node
}

// Addr returns the node's address.
func (n *Node) Addr() string { return n.node.Addr() }

// Stop stops the node as SIGTERM does, if it is running. A broker first hands its partitions and queues to the others.
func (n *Node) Stop() {
	n.cluster.tb.Helper()
	if err := n.node.Stop(); err != nil {
		n.cluster.tb.Fatalf("quiretest: %v", err)
	}
}

// Start starts the node, if it is stopped. It returns once the node is ready, or at once while the metastore is
// stopped.
func (n *Node) Start() {
	tb := n.cluster.tb
	tb.Helper()
	ctx, cancel := context.WithTimeout(context.Background(), startTime)
	defer cancel()
	err := n.node.Start(ctx)
	if err == nil && n.cluster.metastore.Running() {
		err = n.node.AwaitReady(ctx)
	}
	if err != nil {
		tb.Fatalf("quiretest: %v", err)
	}
}
