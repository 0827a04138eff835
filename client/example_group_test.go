package client_test

import (
	"context"
	"fmt"
	"log"

	"github.com/quire-mq/quire/client"
)

func placeOrders(c *client.Client, orders ...string) {
	ctx := context.Background()
	p := orExit(c.NewProducer(ctx, "orders", client.ProducerConfig{}))
	for _, order := range orders {
		orExit(p.Send(ctx, client.Message{Value: []byte(order)}))
	}
}

func ExampleConsumer_Run() {
	ctx := context.Background()
	c, stop := exampleClient()
	defer stop()

	// The second consumer goes on where the first left off.
	for _, order := range []string{"one lamp", "two chairs"} {
		placeOrders(c, order)
		consumer, err := c.NewConsumer(ctx, client.ConsumerConfig{Group: "billing", Topics: []string{"orders"}, UntilEnd: true})
		if err != nil {
			log.Panic(err)
		}
		err = consumer.Run(ctx, func(_ context.Context, m client.Message) error {
			_, err := fmt.Printf("billed for %s\n", m.Value)
			return err
		})
		if err != nil {
			log.Print(err)
		}
		if err := consumer.Close(); err != nil {
			log.Print(err)
		}
	}
	// Output:
	// billed for one lamp
	// billed for two chairs
}

// books stands for a database that has transactions.
type books struct {
	invoices []string
	next     map[int]int64
}

// bill is one transaction. The check is what stops a member that has lost its
// partition and does not know yet.
func (b *books) bill(m client.Message) {
	if m.Offset >= b.next[m.Partition] {
		b.invoices = append(b.invoices, string(m.Value))
		b.next[m.Partition] = m.Offset + 1
	}
}

// Storing each offset in the same transaction as the message's effect makes the
// effect happen exactly once, whatever becomes of the group's cursor.
func ExampleConsumer_exactlyOnce() {
	ctx := context.Background()
	c, stop := exampleClient()
	defer stop()
	placeOrders(c, "one lamp", "two chairs")

	// An earlier run billed the first order, and crashed before it could commit.
	db := &books{invoices: []string{"one lamp"}, next: map[int]int64{0: 1}}

	consumer, err := c.NewConsumer(ctx, client.ConsumerConfig{
		Group:    "billing",
		Topics:   []string{"orders"},
		UntilEnd: true,
		OnGained: func(_ context.Context, gained []client.Cursor) error {
			for i, cursor := range gained {
				if next, ok := db.next[cursor.Partition]; ok {
					gained[i].Offset = next
				}
			}
			return nil
		},
	})
	if err != nil {
		log.Panic(err)
	}
	err = consumer.Run(ctx, func(_ context.Context, m client.Message) error {
		db.bill(m)
		return nil
	})
	if err != nil {
		log.Print(err)
	}
	if err := consumer.Close(); err != nil {
		log.Print(err)
	}
	fmt.Printf("%q\n", db.invoices)
	// Output: ["one lamp" "two chairs"]
}
