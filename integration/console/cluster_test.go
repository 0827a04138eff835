package console

import (
	"context"
	"fmt"
	"sync"
	"testing"
	"time"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/integration/internal/procs"
	"github.com/quire-mq/quire/internal/testkit"
)

// A cluster is real processes, and an admin's client of them.
type cluster struct {
	*procs.Cluster
	client *client.Client
	t      *testing.T
}

func start(t *testing.T, c *procs.Cluster) cluster {
	t.Helper()
	return cluster{c, c.Start().Client(), t}
}

// console returns the address of the first broker's.
func (c cluster) console() string {
	if c.Secrets != nil {
		return "https://" + c.Brokers[0].HTTP + "/"
	}
	return "http://" + c.Brokers[0].HTTP + "/"
}

func (c cluster) create(topic string, partitions int) {
	c.t.Helper()
	_, err := c.client.CreateTopic(c.t.Context(), topic, client.TopicSettings{Partitions: partitions, Replicas: min(max(len(c.Bookies), 1), 3)})
	testkit.Check(c.t, err)
}

// send stores messages in a partition, and returns the last one's offset.
func (c cluster) send(topic string, partition int, messages ...client.Message) int64 {
	c.t.Helper()
	ctx, last := c.t.Context(), len(messages)-1
	producer, err := c.client.NewProducer(ctx, topic, client.ProducerConfig{})
	testkit.Check(c.t, err)
	for _, m := range messages[:last] {
		testkit.Check(c.t, producer.SendToAsync(ctx, partition, m, nil))
	}
	receipt, err := producer.SendTo(ctx, partition, messages[last])
	testkit.Check(c.t, err)
	testkit.Check(c.t, producer.Close(ctx))
	return receipt.Offset
}

// numbered returns "message N." from first up to, not including, end.
func numbered(first, end int) (messages []client.Message) {
	for i := first; i < end; i++ {
		messages = append(messages, client.Message{Value: fmt.Appendf(nil, "message %d.", i)})
	}
	return messages
}

// background runs work until the test ends.
func (c cluster) background(work func(context.Context) error) {
	var wg sync.WaitGroup
	c.t.Cleanup(wg.Wait)
	wg.Go(func() {
		if err := work(c.t.Context()); c.t.Context().Err() == nil {
			c.t.Errorf("the load ended early: %v", err)
		}
	})
}

// stream writes to a topic at a rate that depends on how long it has been writing.
func (c cluster) stream(topic string, perSecond func(seconds float64) float64) {
	const beats = 10
	c.background(func(ctx context.Context) error {
		producer, err := c.client.NewProducer(ctx, topic, client.ProducerConfig{})
		if err != nil {
			return err
		}
		defer func() { _ = producer.Close(ctx) }() // The cluster is about to go.
		began, serial := time.Now(), 0
		for beat := time.Tick(time.Second / beats); ctx.Err() == nil; <-beat {
			for range int(perSecond(time.Since(began).Seconds()) / beats) {
				serial++
				m := client.Message{Key: fmt.Appendf(nil, "customer-%d", serial%997), Value: fmt.Appendf(nil, `{"id":%d,"total":%d.99}`, serial, serial%89)}
				if err := producer.SendAsync(ctx, m, nil); err != nil {
					return err
				}
			}
		}
		return nil
	})
}

func (c cluster) consume(group, member string, topics ...string) {
	c.background(func(ctx context.Context) error {
		consumer, err := c.client.NewConsumer(ctx, client.ConsumerConfig{Group: group, Member: member, Topics: topics})
		if err != nil {
			return err
		}
		defer func() { _ = consumer.Close() }() // The cluster is about to go.
		return consumer.Run(ctx, func(context.Context, client.Message) error { return nil })
	})
}
