// Produce makes a topic if need be, and sends it some keyed messages.
//
//	go run ./client/examples/produce -brokers 127.0.0.1:7650 -topic orders
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"strings"

	"github.com/quire-mq/quire/client"
)

func main() {
	brokers := flag.String("brokers", "127.0.0.1:7650", "broker addresses, separated by commas")
	topic := flag.String("topic", "orders", "topic to write to")
	flag.Parse()
	if err := produce(context.Background(), strings.Split(*brokers, ","), *topic); err != nil {
		log.Fatal(err)
	}
}

func produce(ctx context.Context, brokers []string, topic string) error {
	c, err := client.New(client.Config{Brokers: brokers})
	if err != nil {
		return err
	}
	defer c.Close()

	_, err = c.CreateTopic(ctx, topic, client.TopicSettings{Partitions: 4})
	if err != nil && !errors.Is(err, client.ErrTopicExists) {
		return err
	}
	p, err := c.NewProducer(ctx, topic, client.ProducerConfig{})
	if err != nil {
		return err
	}
	for i := range 10 {
		// One customer's orders share a key, and so stay in order.
		m := client.Message{Key: fmt.Appendf(nil, "customer-%d", i%3), Value: fmt.Appendf(nil, "order %d", i)}
		err := p.SendAsync(ctx, m, func(r client.Receipt, err error) {
			if err == nil {
				fmt.Printf("order %d is in partition %d at offset %d\n", i, r.Partition, r.Offset)
			}
		})
		if err != nil {
			return err
		}
	}
	// Close waits for every message, and returns the first failure.
	return p.Close(ctx)
}
