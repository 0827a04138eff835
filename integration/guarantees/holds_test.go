package guarantees_test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/quire-mq/quire/bookie"
	"github.com/quire-mq/quire/broker"
	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/authtoken"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/netserve"
	"github.com/quire-mq/quire/internal/rpc/rpcserver"
)

func startWithSmallDisks(t *testing.T, secure bool) fixture {
	t.Helper()
	cfg := config{Bookie: bookie.Config{MaxDisk: 24 * segmentSize}, Broker: broker.Config{LedgerSize: 2 * segmentSize}}
	cfg.Secure = secure
	return start(t, cfg, client.TopicSettings{Retention: time.Second})
}

func (f fixture) fillDisks(owner *node) {
	f.t.Helper()
	for sent := 0; f.produce(owner, batch(0, 0, string(noise(128<<10)))).Error == nil; sent++ {
		if sent > 1000 {
			f.t.Fatal("the disks never filled")
		}
	}
}

func TestAQueueThatHoldsBackRetentionIsNamedUntilItIsDeleted(t *testing.T) {
	f := startWithSmallDisks(t, false)
	c, owner := f.Client(), f.owner()
	bystander := f
	bystander.topic = f.CreateTopic("bystander", client.TopicSettings{})
	must(c.CreateQueue(t.Context(), "forgotten", client.QueueSettings{Topic: f.topic.Name}))(t)
	must(c.CreateQueue(t.Context(), "innocent", client.QueueSettings{Topic: bystander.topic.Name}))(t)
	bystander.store(owner, batch(0, 0, "within its retention"))
	f.fillDisks(owner)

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

func TestAHoldIsNamedOnlyToATokenWithARightOnItsTopic(t *testing.T) {
	f := startWithSmallDisks(t, true)
	c, owner := f.Client(), f.owner()
	f.CreateTopic("bystander", client.TopicSettings{})
	must(c.CreateQueue(t.Context(), "forgotten", client.QueueSettings{Topic: f.topic.Name}))(t)
	narrow := must(c.CreateToken(t.Context(), "narrow", client.TokenSettings{Produce: []string{"bystander"}}))(t)
	wide := must(c.CreateToken(t.Context(), "wide", client.TokenSettings{Produce: []string{"bystander", "orders"}}))(t)
	f.fillDisks(owner)

	// refusal sends a message as another broker would for the bearer of a secret.
	refusal := func(secret string) string {
		var bearer netserve.Caller
		bearer.Token.Store(new([32]byte(authtoken.HashOf(secret))))
		batches := []*brokerapi.PartitionBatch{{Topic: "bystander", Batch: batch(0, 0, "a")}}
		args := &brokerapi.BrokerProduceArgs{Request: &brokerapi.ProduceRequest{Batches: batches}}
		forwarded := rpcserver.Forwarding(netserve.WithCaller(t.Context(), &bearer), args)
		var result brokerapi.BrokerProduceResult
		must(owner.BrokerAPI().Client_().Call(t.Context(), "produce", forwarded, &result))(t)
		return fmt.Sprint(result.Success, result.Error)
	}
	f.Until("the queue is named", func() bool { return strings.Contains(refusal(wide), "queue forgotten keeps") })
	var got string
	f.Until("a queue is blamed", func() bool {
		got = refusal(narrow)
		return strings.Contains(got, "retention")
	})
	if strings.Contains(got, "forgotten") || strings.Contains(got, "orders") {
		t.Errorf("a token with no right on orders is told %s", got)
	}
}
