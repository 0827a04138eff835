package client_test

import (
	"context"
	"log"
	"os"
	"path/filepath"
	"slices"

	"github.com/quire-mq/quire/bookie"
	"github.com/quire-mq/quire/broker"
	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/metastore"
)

// servers is a cluster for the examples, which have no test to give quiretest,
// and for tests that stop a broker.
type servers struct {
	dir     string
	brokers []*broker.Server
	stops   []func() error
}

func startServers(brokers int) *servers {
	ctx := context.Background()
	s := &servers{dir: orExit(os.MkdirTemp("", "quire-client"))}
	meta := orExit(metastore.Start(ctx, metastore.Config{Dir: filepath.Join(s.dir, "metastore"), ID: "a"}))
	peers := []string{meta.Addr()}
	store := orExit(bookie.Start(ctx, bookie.Config{Dir: filepath.Join(s.dir, "bookie"), Metastore: peers, SegmentSize: 1 << 20}))
	s.stops = append(s.stops, meta.Close, store.Close)
	for range brokers {
		b := orExit(broker.Start(ctx, broker.Config{Metastore: peers, DefaultReplicas: 1}))
		s.brokers, s.stops = append(s.brokers, b), append(s.stops, b.Close)
	}
	return s
}

func (s *servers) stop() {
	for _, stop := range slices.Backward(s.stops) {
		_ = stop()
	}
	_ = os.RemoveAll(s.dir)
}

// exampleClient returns a client of a new cluster with the topic "orders".
func exampleClient() (c *client.Client, stop func()) {
	s := startServers(1)
	c = orExit(client.New(client.Config{Brokers: []string{s.brokers[0].Addr()}}))
	orExit(c.CreateTopic(context.Background(), "orders", client.TopicSettings{}))
	return c, func() { c.Close(); s.stop() }
}

func orExit[T any](v T, err error) T {
	if err != nil {
		log.Panic(err)
	}
	return v
}
