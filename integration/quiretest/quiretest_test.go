package quiretest_test

import (
	"context"
	"errors"
	"slices"
	"testing"

	"go.uber.org/goleak"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/integration/quiretest"
	"github.com/quire-mq/quire/internal/testkit"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

func TestAClusterHasTheShapeAskedForAndKeepsMessages(t *testing.T) {
	for _, bookies := range []int{1, 3} {
		ctx, cluster := t.Context(), quiretest.Start(t, quiretest.Brokers(2), quiretest.Bookies(bookies))
		c := cluster.Client()
		testkit.Must(c.CreateTopic(ctx, "orders", client.TopicSettings{}))(t)
		producer := testkit.Must(c.NewProducer(ctx, "orders", client.ProducerConfig{}))(t)
		testkit.Must(producer.Send(ctx, client.Message{Value: []byte("a")}))(t)
		reader := testkit.Must(c.NewReader(ctx, client.ReaderConfig{Topics: []string{"orders"}}))(t)
		if m := testkit.Must(reader.Next(ctx))(t); string(m.Value) != "a" {
			t.Errorf("read %q", m.Value)
		}
		p := testkit.Must(c.DescribeTopic(ctx, "orders"))(t).Partitions[0]
		if len(cluster.Brokers()) != 2 || !slices.Contains(cluster.Brokers(), p.Owner) || len(p.Bookies) != bookies {
			t.Errorf("with %d bookies and the brokers %v, the partition is %+v", bookies, cluster.Brokers(), p)
		}
	}
}

func TestAWorkerOutlastsNodesThatStopAndStart(t *testing.T) {
	cluster := quiretest.Start(t, quiretest.Brokers(2), quiretest.Bookies(3))
	ctx, cancel := context.WithCancel(t.Context())
	c := cluster.Client()
	testkit.Must(c.CreateTopic(ctx, "orders", client.TopicSettings{}))(t)
	testkit.Must(c.CreateQueue(ctx, "mail", client.QueueSettings{Topic: "orders"}))(t)
	producer := testkit.Must(c.NewProducer(ctx, "orders", client.ProducerConfig{}))(t)
	settled, ended := make(chan error, 1), make(chan error)
	cfg := client.WorkerConfig{OnSettled: func(_ client.Job, _, err error) { settled <- err }}
	go func() { ended <- c.Work(ctx, "mail", cfg, func(context.Context, client.Job) error { return nil }) }()
	runJob := func() {
		t.Helper()
		testkit.Must(producer.Send(ctx, client.Message{}))(t)
		testkit.Check(t, <-settled)
	}

	coordinator := cluster.Coordinator("mail")
	coordinator.Stop()
	runJob()
	if now := cluster.Coordinator("mail").Addr(); now == coordinator.Addr() {
		t.Errorf("the stopped broker %s still coordinates", now)
	}
	coordinator.Start()
	for _, n := range []*quiretest.Node{cluster.Bookie(0), cluster.Metastore()} {
		n.Stop()
		n.Start()
		runJob()
	}
	cancel()
	if err := <-ended; !errors.Is(err, context.Canceled) {
		t.Errorf("the worker ended with %v", err)
	}
}
