package client_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/testcluster"
	"github.com/quire-mq/quire/internal/testkit"
)

func TestMain(m *testing.M) {
	testkit.SetParallel(24, 8)
	goleak.VerifyTestMain(m)
}

const topic = "events"

// shortTimeout is for clients that are meant to give up. It must still outlast
// any healthy call on a busy machine.
const shortTimeout = 2 * time.Second

// A fixture is a cluster with one topic. Its client connects directly, and those from
// connect go through the network.
type fixture struct {
	*network
	t       *testing.T
	ctx     context.Context
	brokers []string
	client  *client.Client
	cluster *testcluster.Cluster
}

func setUp(t *testing.T, partitions int) *fixture {
	t.Helper()
	t.Parallel()
	cluster := testcluster.Start(t, testcluster.Config{Brokers: 2})
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	t.Cleanup(cancel)
	f := &fixture{network: newNetwork(t), t: t, ctx: ctx, brokers: testcluster.Addrs(cluster.Brokers), client: cluster.Client(), cluster: cluster}
	f.create(topic, client.TopicSettings{Partitions: partitions})
	return f
}

func (f *fixture) check(err error) {
	f.t.Helper()
	testkit.Check(f.t, err)
}

func (f *fixture) create(name string, settings client.TopicSettings) client.Topic {
	f.t.Helper()
	created, err := f.client.CreateTopic(f.ctx, name, settings)
	f.check(err)
	return created
}

// createGroups makes groups that have neither members nor cursors, and returns their names, which are long, in order.
func (f *fixture) createGroups(count int) (names []string) {
	f.t.Helper()
	var commands []*metaapi.Command
	for i := range count {
		names = append(names, fmt.Sprintf("%0249d", i))
		commands = append(commands, &metaapi.Command{CreateGroup: &metaapi.CreateGroup{Name: names[i]}})
	}
	f.check(errors.Join(f.cluster.Mirror().ProposeAll(f.ctx, commands)...))
	return names
}

func (f *fixture) connect(cfg client.Config) *client.Client {
	f.t.Helper()
	if cfg.Dial = f.dial; cfg.Brokers == nil {
		cfg.Brokers = f.brokers
	}
	c, err := client.New(cfg)
	f.check(err)
	f.t.Cleanup(c.Close)
	c.ShortenReportDelay(shortTimeout / 4)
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

const groupName = "billing"

func (f *fixture) consumer(c *client.Client, cfg client.ConsumerConfig) *client.Consumer {
	f.t.Helper()
	if cfg.Group = groupName; cfg.Topics == nil {
		cfg.Topics = []string{topic}
	}
	consumer, err := c.NewConsumer(f.ctx, cfg)
	f.check(err)
	return consumer
}

// wantNext takes as many messages as there are values, and returns the last.
func (f *fixture) wantNext(c *client.Consumer, values ...string) client.Message {
	f.t.Helper()
	var got []client.Message
	for range values {
		m, err := c.Next(f.ctx)
		f.check(err)
		got = append(got, m)
	}
	f.wantValues(got, values...)
	return got[len(got)-1]
}

// rest has a new member read to the end, and leave.
func (f *fixture) rest(cfg client.ConsumerConfig) (messages []client.Message) {
	f.t.Helper()
	cfg.UntilEnd = true
	c := f.consumer(f.client, cfg)
	for m, err := range c.All(f.ctx) {
		f.check(err)
		messages = append(messages, m)
	}
	f.check(c.Close())
	return messages
}

func (f *fixture) describeGroup() client.GroupDescription {
	f.t.Helper()
	d, err := f.client.DescribeGroup(f.ctx, groupName)
	f.check(err)
	return d
}

func (f *fixture) cursors() (offsets []int64) {
	f.t.Helper()
	for _, p := range f.describeGroup().Partitions {
		offsets = append(offsets, p.Committed)
	}
	return offsets
}

func (f *fixture) holders() (members []string) {
	f.t.Helper()
	for _, p := range f.describeGroup().Partitions {
		members = append(members, p.Member)
	}
	return members
}

func (f *fixture) wantCursors(want ...int64) {
	f.t.Helper()
	if got := f.cursors(); !slices.Equal(got, want) {
		f.t.Fatalf("the cursors are %v, want %v", got, want)
	}
}

func (f *fixture) awaitCursors(want ...int64) {
	f.t.Helper()
	f.until("the cursors", func() bool { return slices.Equal(f.cursors(), want) })
}

func (f *fixture) until(what string, holds func() bool) {
	f.t.Helper()
	for !holds() {
		select {
		case <-time.After(5 * time.Millisecond):
		case <-f.ctx.Done():
			f.t.Fatalf("gave up waiting for %s", what)
		}
	}
}

// run runs a consumer in the background, until the function returned or the end
// of the test stops and closes it.
func (f *fixture) run(c *client.Consumer, handle func(client.Message)) (stop func()) {
	ctx, cancel := context.WithCancel(context.WithoutCancel(f.ctx))
	var wg sync.WaitGroup
	wg.Go(func() {
		err := c.Run(ctx, func(_ context.Context, m client.Message) error { handle(m); return nil })
		if !errors.Is(err, context.Canceled) {
			f.t.Errorf("Run: %v", err)
		}
		if err := c.Close(); err != nil {
			f.t.Errorf("Close: %v", err)
		}
	})
	stop = func() { cancel(); wg.Wait() }
	f.t.Cleanup(stop)
	return stop
}

// A recorder collects what several goroutines see, in order.
type recorder[T any] struct {
	mu    sync.Mutex
	items []T
}

func (j *recorder[T]) add(item T) {
	j.mu.Lock()
	defer j.mu.Unlock()
	j.items = append(j.items, item)
}

func (j *recorder[T]) all() []T {
	j.mu.Lock()
	defer j.mu.Unlock()
	return slices.Clone(j.items)
}

// awaitMessages waits for at least n, and returns all that there are.
func (f *fixture) awaitMessages(j *recorder[client.Message], n int) []client.Message {
	f.t.Helper()
	f.until("messages", func() bool { return len(j.all()) >= n })
	return j.all()
}

// recordEvents has a consumer's callbacks note "gained", "released" or "lost".
func recordEvents(cfg client.ConsumerConfig, events *recorder[string]) client.ConsumerConfig {
	cfg.OnGained = func(context.Context, []client.Cursor) error { events.add("gained"); return nil }
	cfg.OnLost = func(_ context.Context, _ []client.Cursor, clean bool) error {
		events.add(map[bool]string{true: "released", false: "lost"}[clean])
		return nil
	}
	return cfg
}

func (f *fixture) wantEvents(events *recorder[string], want ...string) {
	f.t.Helper()
	if got := events.all(); !slices.Equal(got, want) {
		f.t.Fatalf("the callbacks saw %q, want %q", got, want)
	}
}
