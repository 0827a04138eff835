// Package quiretest starts a real Quire cluster inside a Go test.
//
//	func TestOrders(t *testing.T) {
//		cluster := quiretest.Start(t)
//		// Point the code under test at cluster.Brokers(), or use cluster.Client().
//	}
//
// The nodes are the ones that run in production. They listen on free loopback
// ports and sync to files in the test's temporary directory, so any number of
// clusters can run in parallel.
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
	brokers []string
	client  *client.Client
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

	c := &Cluster{brokers: nodes.Brokers}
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
