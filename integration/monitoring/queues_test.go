package monitoring

import (
	"math"
	"slices"
	"testing"
	"time"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/testcluster"
	"github.com/quire-mq/quire/internal/testkit"
)

const queueMetric = "quire_broker_queue_"

// holdUp leaves the queue "emails" with 5 messages ready, 1 leased, 4 waiting and 2 dead, and 3 keys blocked.
func holdUp(t *testing.T, c *testcluster.Cluster, topic client.Topic) {
	t.Helper()
	_, err := c.Client().CreateQueue(t.Context(), "emails", client.QueueSettings{Topic: topic.Name, Ordered: true, Lease: time.Hour, Backoff: time.Hour})
	testkit.Check(t, err)
	producer, err := c.Client().NewProducer(t.Context(), topic.Name, client.ProducerConfig{})
	testkit.Check(t, err)
	send := func(keys ...string) {
		for _, key := range keys {
			_, err := producer.SendTo(t.Context(), 0, client.Message{Key: []byte(key)})
			testkit.Check(t, err)
		}
	}
	send("dead", "dead too", "retried", "retried too", "leased", "leased", "retried")
	api := c.Brokers[0].BrokerAPI()
	for _, action := range []brokerapi.Action{
		brokerapi.Action_REJECT, brokerapi.Action_REJECT, brokerapi.Action_RETRY, brokerapi.Action_RETRY, brokerapi.Action_EXTEND,
	} {
		var leased *brokerapi.Leased
		c.Until("a job is leased", func() bool {
			leased, err = api.Lease(t.Context(), &brokerapi.LeaseRequest{Queue: "emails", Worker: "mailer", WaitMs: 200})
			return err == nil && len(leased.Jobs) > 0
		})
		_, err = api.Settle(t.Context(), &brokerapi.SettleRequest{Queue: "emails", Settlements: []*brokerapi.Settlement{{Ticket: leased.Jobs[0].Ticket, Action: action}}})
		testkit.Check(t, err)
	}
	send("a", "b", "c", "d", "e")
	testkit.Check(t, producer.Close(t.Context()))
}

func TestAQueueCountsOnceAndSaysWhenItIsTroubled(t *testing.T) {
	t.Parallel()
	c := testcluster.Start(t, testcluster.Config{Brokers: 2, ShortTimeouts: true})
	topic := c.CreateTopic("orders", client.TopicSettings{})
	holdUp(t, c, topic)
	for name, want := range map[string]float64{
		"ready_messages": 5, "leased_messages": 1, "waiting_messages": 4, "dead_messages": 2, "blocked_keys": 3, "skipped_offsets": 0, "troubled": 0,
	} {
		awaitTotal(c, queueMetric+name, want)
	}
	// The first two messages are done.
	appended := c.ReadAll(topic)[2].AppendTime.UnixMilli()
	least := time.Now().UnixMilli() - appended
	got := int64(math.Round(1000 * total(c, queueMetric+"oldest_seconds")))
	if most := time.Now().UnixMilli() - appended; got < least || got > most {
		t.Errorf("the oldest is %d ms old; offset 2 was from %d to %d ms old", got, least, most)
	}

	c.Kill(c.Metastores...)
	awaitTotal(c, queueMetric+"troubled", 1)
	awaitTotal(c, queueMetric+"waiting_messages", 4)
}

func TestDeadLettersThatCannotBeCountedAreNotReportedAsNone(t *testing.T) {
	t.Parallel()
	c := testcluster.Start(t, testcluster.Config{Brokers: 2, ShortTimeouts: true})
	topic, dead := c.CreateTopic("orders", client.TopicSettings{}), c.CreateTopic("emails.dead", client.TopicSettings{})
	holdUp(t, c, topic)
	coordinator := c.Owner(topic, 0)
	other := c.Brokers[1-slices.Index(c.Brokers, coordinator)]
	testkit.Check(t, c.Client().MovePartition(t.Context(), dead.Name, 0, other.Addr()))
	awaitTotal(c, queueMetric+"dead_messages", 2)

	c.Cut(coordinator, other)
	c.Until("the queue is troubled", func() bool { return coordinator.Metric(queueMetric+"troubled") == 1 })
	if got, err := coordinator.TryMetric(queueMetric + "dead_messages"); err == nil {
		t.Errorf("%v dead letters are reported", got)
	}
	awaitTotal(c, queueMetric+"waiting_messages", 4)
}
