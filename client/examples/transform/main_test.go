package main

import (
	"context"
	"strings"
	"testing"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/integration/quiretest"
	"github.com/quire-mq/quire/internal/testkit"
)

func TestEachRunCopiesOnlyWhatIsNew(t *testing.T) {
	cluster := quiretest.Start(t)
	c := cluster.Client()
	ctx, cancel := context.WithTimeout(t.Context(), testkit.Timeout)
	defer cancel()
	for _, topic := range []string{"quiet", "loud"} {
		_, err := c.CreateTopic(ctx, topic, client.TopicSettings{})
		testkit.Check(t, err)
	}
	producer, err := c.NewProducer(ctx, "quiet", client.ProducerConfig{})
	testkit.Check(t, err)
	reader, err := c.NewReader(ctx, client.ReaderConfig{Topics: []string{"loud"}})
	testkit.Check(t, err)

	for _, word := range []string{"lamp", "chair"} {
		_, err := producer.Send(ctx, client.Message{Value: []byte(word)})
		testkit.Check(t, err)
		running, stop := context.WithCancel(ctx)
		ended := make(chan error)
		go func() { ended <- transform(running, cluster.Brokers(), "quiet", "loud", "shouter") }()
		m, err := reader.Next(ctx)
		stop()
		testkit.Check(t, <-ended)
		if err != nil || string(m.Value) != strings.ToUpper(word) {
			t.Fatalf("after %q, read %q and %v", word, m.Value, err)
		}
	}
}
