package bench

import (
	"context"
	"fmt"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/integration/internal/procs"
)

// A quireCluster has every default, in its servers and its client.
type quireCluster struct {
	*procs.Cluster
	b      *testing.B
	client *client.Client
	names  int
}

func startQuire(b *testing.B) *quireCluster {
	b.Helper()
	return newQuire(b).start()
}

func newQuire(b *testing.B) *quireCluster {
	b.Helper()
	path, err := filepath.Abs(*quireFlag)
	check(b, err)
	c := &quireCluster{Cluster: procs.Binary(path).NewCluster(b, 3, 3, 2), b: b}
	for _, n := range c.Bookies {
		n.Args = append(n.Args, "--segment-size", "64MiB") // the default, which tests lower
	}
	return c
}

func (c *quireCluster) start() *quireCluster {
	var err error
	c.client, err = client.New(c.Start().ClientConfig())
	check(c.b, err)
	c.b.Cleanup(c.client.Close)
	return c
}

func (c *quireCluster) newName() string {
	c.names++
	return fmt.Sprint("bench-", c.names)
}

func (c *quireCluster) awaitHealthy() { c.Command(c.b, "cluster", "status", "--wait").Output() }

func (c *quireCluster) metric(n *procs.Node, name string) float64 {
	_, page := n.Get("/metrics")
	_, rest, _ := strings.Cut(page, "\n"+name+" ")
	text, _, _ := strings.Cut(rest, "\n")
	value, err := strconv.ParseFloat(text, 64)
	check(c.b, err)
	return value
}

type quireTopic struct {
	*quireCluster
	client.Topic
	producer *client.Producer
	// scattered has a flood give each message to the next partition, as keys would.
	scattered bool
}

func (c *quireCluster) create(partitions int) topic { return c.createTopic(partitions) }

func (c *quireCluster) createTopic(partitions int) *quireTopic {
	topic, err := c.client.CreateTopic(c.b.Context(), c.newName(), client.TopicSettings{Partitions: partitions})
	check(c.b, err)
	producer, err := c.client.NewProducer(c.b.Context(), topic.Name, client.ProducerConfig{})
	check(c.b, err)
	return &quireTopic{quireCluster: c, Topic: topic, producer: producer}
}

func (t *quireTopic) flood(p payloads, more func(int64) bool) (serial int64) {
	ctx := t.b.Context()
	var err error
	for m := (client.Message{}); err == nil && more(serial); serial++ {
		if m.Value = p.append(m.Value[:0], serial); t.scattered {
			err = t.producer.SendToAsync(ctx, int(serial)%t.Partitions, m, nil)
		} else {
			err = t.producer.SendAsync(ctx, m, nil)
		}
	}
	check(t.b, err)
	check(t.b, t.producer.Flush(ctx))
	return serial
}

func (t *quireTopic) send(payload []byte, done func()) {
	err := t.producer.SendAsync(t.b.Context(), client.Message{Value: payload}, func(_ client.Receipt, err error) {
		note(t.b, err)
		done()
	})
	if err != nil {
		t.b.Fatal(err)
	}
}

func (t *quireTopic) consume(ctx context.Context, handle func([]byte)) {
	consumer, err := t.client.NewConsumer(ctx, client.ConsumerConfig{Group: t.newName(), Topics: []string{t.Name}})
	if note(t.b, err); err != nil {
		return
	}
	err = consumer.Run(ctx, func(_ context.Context, m client.Message) error {
		handle(m.Value)
		return nil
	})
	if ctx.Err() == nil {
		note(t.b, err)
	}
	note(t.b, consumer.Close())
}

// work counts a message only once its ack is confirmed.
func (t *quireTopic) work(ctx context.Context, handle func([]byte)) {
	queue, err := t.client.CreateQueue(ctx, t.newName(), client.QueueSettings{Topic: t.Name})
	if note(t.b, err); err != nil {
		return
	}
	settled := func(job client.Job, _, err error) {
		note(t.b, err)
		handle(job.Value)
	}
	err = t.client.Work(ctx, queue.Name, client.WorkerConfig{OnSettled: settled}, func(context.Context, client.Job) error { return nil })
	if ctx.Err() == nil {
		note(t.b, err)
	}
	note(t.b, t.client.DeleteQueue(t.b.Context(), queue.Name))
	note(t.b, t.client.DeleteTopic(t.b.Context(), queue.DeadLetter))
}

func (t *quireTopic) remove() {
	check(t.b, t.producer.Close(t.b.Context()))
	check(t.b, t.client.DeleteTopic(t.b.Context(), t.Name))
	if others, err := t.client.ListTopics(t.b.Context()); err != nil || len(others) > 0 {
		check(t.b, err)
		return
	}
	for _, n := range t.Bookies {
		n.Await("it has freed the topic's space", func() bool {
			return t.metric(n, "quire_bookie_ledgers") == 0 && t.metric(n, "quire_bookie_segments") <= 3
		})
	}
}
