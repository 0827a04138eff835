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
	"github.com/quire-mq/quire/metastore"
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
	g, logger, disk := new(group), slog.New(slog.NewTextHandler(t.Output(), nil)), disktest.New(1)
	defer func() { check(g.close()) }()
	check(g.add(metastore.Start(ctx, metastore.Config{Dir: t.TempDir(), ID: "only"})))
	meta := []string{g.last().Addr()}
	check(g.add(startBookie(ctx, bookie.Config{
		Dir: "/bookie", Metastore: meta, SegmentSize: 1 << 20,
		Env: node.Env{FS: disk.Mount()}, Logger: logger, Metrics: prometheus.NewRegistry(),
	}, 50*time.Millisecond)))
	check(g.add(broker.Start(ctx, broker.Config{Metastore: meta, DefaultReplicas: 1})))
	cl, err := client.New(client.Config{Brokers: []string{g.last().Addr()}, Timeout: client.Forever})
	check(err)
	defer cl.Close()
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
