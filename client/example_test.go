package client_test

import (
	"context"
	"errors"
	"fmt"
	"log"

	"github.com/quire-mq/quire/client"
)

func Example() {
	ctx := context.Background()
	c, stop := exampleClient() // in a program: client.New(client.Config{Brokers: ...})
	defer stop()

	p, err := c.NewProducer(ctx, "orders", client.ProducerConfig{})
	if err != nil {
		log.Panic(err)
	}
	for _, order := range []string{"one lamp", "two chairs"} {
		if err := p.SendAsync(ctx, client.Message{Key: []byte("ada"), Value: []byte(order)}, nil); err != nil {
			log.Panic(err)
		}
	}
	if err := p.Close(ctx); err != nil {
		log.Panic(err)
	}

	r, err := c.NewReader(ctx, client.ReaderConfig{Topics: []string{"orders"}, UntilEnd: true})
	if err != nil {
		log.Panic(err)
	}
	defer r.Close()
	for m, err := range r.All(ctx) {
		if gap, ok := errors.AsType[*client.Gap](err); ok {
			log.Print(gap)
			continue
		}
		if err != nil {
			log.Panic(err)
		}
		fmt.Printf("%d: %s ordered %s\n", m.Offset, m.Key, m.Value)
	}
	// Output:
	// 0: ada ordered one lamp
	// 1: ada ordered two chairs
}

func ExampleProducer_Send() {
	ctx := context.Background()
	c, stop := exampleClient()
	defer stop()

	p, err := c.NewProducer(ctx, "orders", client.ProducerConfig{})
	if err != nil {
		log.Panic(err)
	}
	for _, value := range [][]byte{[]byte("one lamp"), make([]byte, 9<<20)} {
		switch receipt, err := p.Send(ctx, client.Message{Value: value}); {
		case err == nil:
			fmt.Println("stored at offset", receipt.Offset)
		case errors.Is(err, client.ErrOutcomeUnknown):
			fmt.Println("sending this again may duplicate it:", err)
		default:
			fmt.Println(err)
		}
	}
	// Output:
	// stored at offset 0
	// not stored: message is too large: it has 9437184 bytes and the limit is 8388608 in topic "orders"
}

func ExampleClient_CreateTopic() {
	c, stop := exampleClient()
	defer stop()

	for range 2 {
		topic, err := c.CreateTopic(context.Background(), "clicks", client.TopicSettings{Partitions: 8})
		switch {
		case errors.Is(err, client.ErrTopicExists):
			fmt.Println("it is there already")
		case err != nil:
			log.Panic(err)
		default:
			fmt.Println("made", topic.Name, "with", topic.Partitions, "partitions")
		}
	}
	// Output:
	// made clicks with 8 partitions
	// it is there already
}
