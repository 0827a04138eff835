package client_test

import (
	"context"
	"errors"
	"flag"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/integration/quiretest"
)

func TestMain(m *testing.M) {
	// These tests mostly wait, so more can run than there are cores. The command line may still say otherwise.
	_ = flag.Set("test.parallel", "8")
	goleak.VerifyTestMain(m)
}

const topic = "events"

// shortTimeout is for clients that are meant to give up. It must still outlast
// any healthy call on a busy machine.
const shortTimeout = 2 * time.Second

// A fixture is a cluster with one topic. Its client is sound, and those from
// connect go through the network.
type fixture struct {
	*network
	t       *testing.T
	ctx     context.Context
	cluster *quiretest.Cluster
	client  *client.Client
}

func setUp(t *testing.T, partitions int) *fixture {
	t.Helper()
	t.Parallel()
	cluster := quiretest.Start(t, quiretest.Brokers(2))
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	t.Cleanup(cancel)
	f := &fixture{network: newNetwork(t), t: t, ctx: ctx, cluster: cluster, client: cluster.Client()}
	f.create(topic, client.TopicSettings{Partitions: partitions})
	return f
}

func (f *fixture) check(err error) {
	f.t.Helper()
	if err != nil {
		f.t.Fatal(err)
	}
}

func (f *fixture) create(name string, settings client.TopicSettings) client.Topic {
	f.t.Helper()
	created, err := f.client.CreateTopic(f.ctx, name, settings)
	f.check(err)
	return created
}

func (f *fixture) connect(cfg client.Config) *client.Client {
	f.t.Helper()
	if cfg.Dial = f.dial; cfg.Brokers == nil {
		cfg.Brokers = f.cluster.Brokers()
	}
	c, err := client.New(cfg)
	f.check(err)
	f.t.Cleanup(c.Close)
	return c
}

func (f *fixture) producer(c *client.Client, cfg client.ProducerConfig) *client.Producer {
	f.t.Helper()
	p, err := c.NewProducer(f.ctx, topic, cfg)
	f.check(err)
	return p
}

func (f *fixture) reader(c *client.Client, cfg client.ReaderConfig) *client.Reader {
	f.t.Helper()
	if cfg.Topics == nil {
		cfg.Topics = []string{topic}
	}
	r, err := c.NewReader(f.ctx, cfg)
	f.check(err)
	return r
}

func (f *fixture) send(p *client.Producer, value string) client.Receipt {
	f.t.Helper()
	receipt, err := p.Send(f.ctx, text(value))
	f.check(err)
	return receipt
}

// fill stores the values in a partition, as one batch.
func (f *fixture) fill(partition int, values ...string) {
	f.t.Helper()
	p := f.producer(f.client, client.ProducerConfig{Linger: time.Hour})
	for _, value := range values {
		f.check(p.SendToAsync(f.ctx, partition, text(value), nil))
	}
	f.check(p.Close(f.ctx))
}

func (f *fixture) next(r *client.Reader) client.Message {
	f.t.Helper()
	m, err := r.Next(f.ctx)
	f.check(err)
	return m
}

func (f *fixture) drain(r *client.Reader) (messages []client.Message) {
	f.t.Helper()
	for m, err := range r.All(f.ctx) {
		f.check(err)
		messages = append(messages, m)
	}
	return messages
}

func (f *fixture) stored() []client.Message {
	f.t.Helper()
	return f.drain(f.reader(f.client, client.ReaderConfig{UntilEnd: true}))
}

func (f *fixture) wantValues(messages []client.Message, want ...string) {
	f.t.Helper()
	var got []string
	for _, m := range messages {
		got = append(got, string(m.Value))
	}
	if !slices.Equal(got, want) {
		f.t.Fatalf("got the values %.20q, want %.20q", got, want)
	}
}

func (f *fixture) wait(done <-chan struct{}, what string) {
	f.t.Helper()
	select {
	case <-done:
	case <-f.ctx.Done():
		f.t.Fatalf("gave up waiting for %s", what)
	}
}

func text(value string) client.Message { return client.Message{Value: []byte(value)} }

func numbers(from, to int) (values []string) {
	for i := from; i < to; i++ {
		values = append(values, strconv.Itoa(i))
	}
	return values
}

// wantError checks that err is one line that matches every target, and no
// outcome that is not among them.
func wantError(t *testing.T, err error, targets ...error) {
	t.Helper()
	for _, target := range append([]error{client.ErrNotStored, client.ErrOutcomeUnknown}, targets...) {
		if want := slices.Contains(targets, target); errors.Is(err, target) != want {
			t.Fatalf("errors.Is(%v, %v) is not %v", err, target, want)
		}
	}
	if strings.Contains(err.Error(), "\n") {
		t.Fatalf("error is not one line: %q", err)
	}
}

func wantText(t *testing.T, err error, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(err.Error(), part) {
			t.Errorf("error %q does not mention %q", err, part)
		}
	}
}
