// Transform copies one topic to another in upper case, until it is interrupted. Each message is copied exactly once,
// however often the program is killed. Start several, each with its own -id, to see them share the partitions.
//
//	go run ./client/examples/transform -brokers 127.0.0.1:7650 -from orders -to loud-orders -id shouter-1
package main

import (
	"bytes"
	"context"
	"errors"
	"flag"
	"log"
	"os"
	"os/signal"
	"strings"

	"github.com/quire-mq/quire/client"
)

func main() {
	brokers := flag.String("brokers", "127.0.0.1:7650", "broker addresses, separated by commas")
	from := flag.String("from", "orders", "topic to read")
	to := flag.String("to", "loud-orders", "topic to write")
	id := flag.String("id", "shouter-1", "this process's name, which a restart keeps")
	flag.Parse()
	if err := transform(context.Background(), strings.Split(*brokers, ","), *from, *to, *id); err != nil {
		log.Fatal(err)
	}
}

func transform(ctx context.Context, brokers []string, from, to, id string) error {
	ctx, stop := signal.NotifyContext(ctx, os.Interrupt)
	defer stop()
	c, err := client.New(client.Config{Brokers: brokers})
	if err != nil {
		return err
	}
	defer c.Close()

	// Taking the id aborts any transaction that an earlier run has left open.
	transactor, err := c.NewTransactor(ctx, client.TransactorConfig{ID: id})
	if err != nil {
		return err
	}
	consumer, err := c.NewConsumer(ctx, client.ConsumerConfig{
		Group: "shouters", Member: id, Topics: []string{from}, Commit: client.CommitInTransaction,
	})
	if err != nil {
		return err
	}
	err = transactor.Process(ctx, consumer, func(tx *client.Tx, m client.Message) error {
		return tx.Send(ctx, to, client.Message{Key: m.Key, Value: bytes.ToUpper(m.Value)}, nil)
	})
	if errors.Is(err, context.Canceled) {
		err = nil
	}
	return errors.Join(err, consumer.Close())
}
