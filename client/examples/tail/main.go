// Tail prints the last messages of each partition of a topic, and then new ones
// until it is interrupted.
//
//	go run ./client/examples/tail -brokers 127.0.0.1:7650 -topic orders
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
	flag.Parse()
	if err := tail(strings.Split(*brokers, ","), *topic); err != nil && !errors.Is(err, context.Canceled) {
		log.Fatal(err)
	}
}

func tail(brokers []string, topic string) error {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt)
	defer stop()
	c, err := client.New(client.Config{Brokers: brokers})
	if err != nil {
		return err
	}
	defer c.Close()

	r, err := c.NewReader(ctx, client.ReaderConfig{Topics: []string{topic}, From: client.BeforeEnd(10)})
	if err != nil {
		return err
	}
	defer r.Close()
	for m, err := range r.All(ctx) {
		if gap, ok := errors.AsType[*client.Gap](err); ok {
			log.Print(gap)
			continue
		}
		if err != nil {
			return err
		}
		fmt.Printf("%d@%d\t%s\t%s\n", m.Partition, m.Offset, m.Key, m.Value)
	}
	return nil
}
