package bench

import (
	"context"
	"fmt"
	"path/filepath"
	"strconv"
	"testing"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/integration/internal/procs"
	"github.com/quire-mq/quire/internal/testkit"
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
	return newQuire(b, *quireFlag).start()
}

func newQuire(b *testing.B, binary string) *quireCluster {
	b.Helper()
	path, err := filepath.Abs(binary)
	testkit.Check(b, err)
	c := &quireCluster{Cluster: procs.Binary(path).NewCluster(b, 3, 3, 2), b: b}
	for _, n := range c.Bookies {
		n.Args = append(n.Args, "--segment-size", "64MiB") // the default, which tests lower
	}
	return c
}

func (c *quireCluster) start() *quireCluster {
	c.client = c.Start().Client()
	return c
}

func (c *quireCluster) newName() string {
	c.names++
	return fmt.Sprint("bench-", c.names)
}

func (c *quireCluster) awaitHealthy() { c.Command(c.b, "cluster", "status", "--wait").Output() }

type quireTopic struct {
	*quireCluster
	client.Topic
	producer *client.Producer
	// scattered has a flood give each message to the next partition, as keys would.
	scattered bool
	// keys, unless it is 0, has a flood give its messages so many keys in turn, and makes a queue ordered.
	keys int64
}

func (c *quireCluster) create(partitions int) topic { return c.createTopic(partitions) }

func (c *quireCluster) createTopic(partitions int) *quireTopic {
	topic, err := c.client.CreateTopic(c.b.Context(), c.newName(), client.TopicSettings{Partitions: partitions})
	testkit.Check(c.b, err)
	producer, err := c.client.NewProducer(c.b.Context(), topic.Name, client.ProducerConfig{})
	testkit.Check(c.b, err)
	return &quireTopic{quireCluster: c, Topic: topic, producer: producer}
}

func (t *quireTopic) flood(p payloads, more func(int64) bool) (serial int64) {
	ctx := t.b.Context()
	var err error
	for m := (client.Message{}); err == nil && more(serial); serial++ {
		m.Value = p.append(m.Value[:0], serial)
		if t.keys > 0 {
			m.Key = strconv.AppendInt(m.Key[:0], serial%t.keys, 10)
		}
		if t.scattered {
			err = t.producer.SendToAsync(ctx, int(serial)%t.Partitions, m, nil)
		} else {
			err = t.producer.SendAsync(ctx, m, nil)
		}
	}
	testkit.Check(t.b, err)
	testkit.Check(t.b, t.producer.Flush(ctx))
	return serial
}

func (t *quireTopic) send(payload []byte, done func()) {
	err := t.producer.SendAsync(t.b.Context(), client.Message{Value: payload}, func(_ client.Receipt, err error) {
		reportError(t.b, err)
		done()
	})
	if err != nil {
		t.b.Fatal(err)
	}
}

func (t *quireTopic) consume(ctx context.Context, handle func([]byte)) {
	consumer, err := t.client.NewConsumer(ctx, client.ConsumerConfig{Group: t.newName(), Topics: []string{t.Name}})
	reportError(t.b, err)
	if err != nil {
		return
	}
	err = consumer.Run(ctx, func(_ context.Context, m client.Message) error {
		handle(m.Value)
		return nil
	})
	if ctx.Err() == nil {
		reportError(t.b, err)
	}
	reportError(t.b, consumer.Close())
}

// work counts a message only once its ack is confirmed.
func (t *quireTopic) work(ctx context.Context, handle func([]byte)) {
	queue, err := t.client.CreateQueue(ctx, t.newName(), client.QueueSettings{Topic: t.Name, Ordered: t.keys > 0})
	reportError(t.b, err)
	if err != nil {
		return
	}
	settled := func(job client.Job, _, err error) {
		reportError(t.b, err)
		handle(job.Value)
	}
	err = t.client.Work(ctx, queue.Name, client.WorkerConfig{OnSettled: settled}, func(context.Context, client.Job) error { return nil })
	if ctx.Err() == nil {
		reportError(t.b, err)
	}
	reportError(t.b, t.client.DeleteQueue(t.b.Context(), queue.Name))
	reportError(t.b, t.client.DeleteTopic(t.b.Context(), queue.DeadLetter))
}

func (t *quireTopic) remove() {
	testkit.Check(t.b, t.producer.Close(t.b.Context()))
	testkit.Check(t.b, t.client.DeleteTopic(t.b.Context(), t.Name))
	if others, err := t.client.ListTopics(t.b.Context()); err != nil || len(others) > 0 {
		testkit.Check(t.b, err)
		return
	}
	t.awaitSpaceFreed()
}

// awaitSpaceFreed waits until the bookies hold nothing, once every topic has been deleted.
func (c *quireCluster) awaitSpaceFreed() {
	for _, n := range c.Bookies {
		n.Await("it has freed the topic's space", func() bool {
			return n.Metric("quire_bookie_ledgers") == 0 && n.Metric("quire_bookie_segments") <= 3
		})
	}
}
