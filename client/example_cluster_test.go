package client_test

import (
	"context"
	"log"
	"os"

	"github.com/quire-mq/quire/bookie"
	"github.com/quire-mq/quire/broker"
	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/testcluster/assembly"
	"github.com/quire-mq/quire/metastore"
)

// exampleClient returns a client of a new cluster with the topic "orders". Examples have no test to give quiretest.
func exampleClient() (c *client.Client, stop func()) {
	ctx := context.Background()
	dir := orExit(os.MkdirTemp("", "quire-client"))
	cluster := orExit(assembly.Start(ctx, dir, 1, 1, assembly.Config{
		Metastore: metastore.Config{ID: "a"},
		Bookie:    bookie.Config{SegmentSize: 1 << 20},
		Broker:    broker.Config{DefaultReplicas: 1},
	}))
	c = orExit(client.New(client.Config{Brokers: cluster.Brokers}))
	orExit(c.CreateTopic(ctx, "orders", client.TopicSettings{}))
	return c, func() {
		c.Close()
		_ = cluster.Close()
		_ = os.RemoveAll(dir)
	}
}

func orExit[T any](v T, err error) T {
	if err != nil {
		log.Panic(err)
	}
	return v
}
