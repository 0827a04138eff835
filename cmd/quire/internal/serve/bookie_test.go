package serve

import (
	"context"
	"log/slog"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/quire-mq/quire/bookie"
	"github.com/quire-mq/quire/broker"
	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/backoff"
	"github.com/quire-mq/quire/internal/disk/disktest"
	"github.com/quire-mq/quire/internal/node"
	"github.com/quire-mq/quire/internal/testcluster"
)

func TestABookieWhoseSyncsFailForWantOfSpaceWritesAgainUnaided(t *testing.T) {
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	check := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	c := testcluster.New(t, testcluster.Config{Bookies: testcluster.None, Broker: broker.Config{DefaultReplicas: 1}})
	c.Metastores[0].Start()
	// The bookie is the unit under test, so the cluster gives it only a host.
	process, disk := c.NewHost().NewProcess(), disktest.New(1)
	restarting, err := startBookie(ctx, bookie.Config{
		Dir: "/bookie", Metastore: testcluster.Addrs(c.Metastores), SegmentSize: 1 << 20,
		Env:    node.Env{FS: disk.Mount(), Dial: process.Dial, Listen: process.Listen},
		Logger: slog.New(slog.NewTextHandler(t.Output(), nil)), Metrics: prometheus.NewRegistry(),
	}, 50*time.Millisecond)
	check(err)
	defer func() { check(restarting.Close()) }()
	c.StartAll()
	c.Await("the bookie is ready", restarting.Ready)
	cl := c.Client()
	_, err = cl.CreateTopic(ctx, "orders", client.TopicSettings{})
	check(err)
	producer, err := cl.NewProducer(ctx, "orders", client.ProducerConfig{})
	check(err)
	_, err = producer.Send(ctx, client.Message{})
	check(err)

	// The shortage outlasts the first attempts to restart.
	var failures atomic.Int64
	disk.Inject(func(op disktest.Op) error {
		if op.Kind == disktest.Sync && failures.Add(1) <= 4 {
			return syscall.ENOSPC
		}
		return nil
	})
	receipt, err := producer.Send(ctx, client.Message{})
	for err != nil && backoff.Sleep(ctx, 10*time.Millisecond) {
		receipt, err = producer.Send(ctx, client.Message{})
	}
	if err != nil || receipt.Offset != 1 || failures.Load() <= 4 {
		t.Fatalf("after %d syncs, a send got offset %d and error %v", failures.Load(), receipt.Offset, err)
	}
}
