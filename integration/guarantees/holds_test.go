package guarantees_test

import (
	"strings"
	"testing"
	"time"

	"github.com/quire-mq/quire/bookie"
	"github.com/quire-mq/quire/broker"
	"github.com/quire-mq/quire/client"
)

func TestAQueueThatHoldsBackRetentionIsNamedUntilItIsDeleted(t *testing.T) {
	cfg := config{Bookie: bookie.Config{MaxDisk: 24 * segmentSize}, Broker: broker.Config{LedgerSize: 2 * segmentSize}}
	f := start(t, cfg, client.TopicSettings{Retention: time.Second})
	c, owner := f.Client(), f.owner()
	bystander := f
	bystander.topic = f.CreateTopic("bystander", client.TopicSettings{})
	must(c.CreateQueue(t.Context(), "forgotten", client.QueueSettings{Topic: f.topic.Name}))(t)
	must(c.CreateQueue(t.Context(), "innocent", client.QueueSettings{Topic: bystander.topic.Name}))(t)
	bystander.store(owner, batch(0, 0, "within its retention"))
	for sent := 0; f.produce(owner, batch(0, 0, string(noise(128<<10)))).Error == nil; sent++ {
		if sent > 1000 {
			t.Fatal("the disks never filled")
		}
	}

	for _, writer := range []fixture{f, bystander} {
		f.Until("a write to "+writer.topic.Name+" names the queue", func() bool {
			err := writer.produce(owner, batch(0, 0, "x")).Error
			return err != nil && strings.Contains(err.Message, "queue forgotten keeps ") &&
				strings.Contains(err.Message, "of topic orders") && !strings.Contains(err.Message, "innocent")
		})
	}
	holds := func(topic string) []client.RetentionHold { return must(c.DescribeTopic(t.Context(), topic))(t).Holds }
	if got := holds(f.topic.Name); len(got) != 1 || got[0].Queue != "forgotten" || got[0].Bytes < 128<<10 {
		t.Errorf("the topic is held by %+v", got)
	}
	if got := holds(bystander.topic.Name); len(got) > 0 {
		t.Errorf("a topic with nothing past its retention is held by %+v", got)
	}

	f.succeed(c.DeleteQueue(t.Context(), "forgotten"))
	if got := holds(f.topic.Name); len(got) > 0 {
		t.Errorf("without its queue the topic is held by %+v", got)
	}
	f.store(owner, batch(0, 0, "resumed"))
}
