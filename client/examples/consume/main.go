// Consume prints a topic's messages as a member of a group, until it is
// interrupted. Start several to see them share the partitions.
//
//	go run ./client/examples/consume -brokers 127.0.0.1:7650 -topic orders -group billing
package main

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"log"
	"os"
	"os/signal"
	"strings"

	"github.com/quire-mq/quire/client"
)

func main() {
	brokers := flag.String("brokers", "127.0.0.1:7650", "broker addresses, separated by commas")
	topic := flag.String("topic", "orders", "topic to read")
	group := flag.String("group", "billing", "group to join")
	flag.Parse()
	if err := consume(strings.Split(*brokers, ","), *topic, *group); err != nil {
		log.Fatal(err)
	}
}

func consume(brokers []string, topic, group string) error {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	defer stop()
	c, err := client.New(client.Config{Brokers: brokers})
	if err != nil {
		return err
	}
	defer c.Close()

	consumer, err := c.NewConsumer(ctx, client.ConsumerConfig{
		Group:  group,
		Topics: []string{topic},
		OnGained: func(_ context.Context, gained []client.Cursor) error {
			log.Print("gained ", gained)
			return nil
		},
		OnLost: func(_ context.Context, lost []client.Cursor, _ bool) error {
			log.Print("lost ", lost)
			return nil
		},
		OnGap: func(_ context.Context, gap *client.Gap) error {
			log.Print(gap)
			return nil
		},
	})
	if err != nil {
		return err
	}
	err = consumer.Run(ctx, func(_ context.Context, m client.Message) error {
		_, err := fmt.Printf("%d@%d\t%s\t%s\n", m.Partition, m.Offset, m.Key, m.Value)
		return err
	})
	if errors.Is(err, context.Canceled) {
		err = nil
	}
	return errors.Join(err, consumer.Close())
}
