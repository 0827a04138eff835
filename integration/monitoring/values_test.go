package monitoring

import (
	"fmt"
	"math"
	"testing"
	"time"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/testcluster"
	"github.com/quire-mq/quire/internal/testkit"
)

const (
	lagMessages = "quire_broker_group_lag_messages"
	lagSeconds  = "quire_broker_group_lag_seconds"
)

// total sums a metric over the running brokers, of which some may not have it.
func total(c *testcluster.Cluster, name string) (sum float64) {
	for _, b := range c.Brokers {
		if b.Running() {
			value, _ := b.TryMetric(name)
			sum += value
		}
	}
	return sum
}

func awaitTotal(c *testcluster.Cluster, name string, want float64) {
	c.Await(fmt.Sprint(name, " is ", want), func() error {
		if got := total(c, name); got != want {
			return fmt.Errorf("it is %v", got)
		}
		return nil
	})
}

// fill gives each partition so many batches of one message, no two of which have
// the same append time.
func fill(t *testing.T, c *testcluster.Cluster, topic client.Topic, count int) {
	t.Helper()
	producer, err := c.Client().NewProducer(t.Context(), topic.Name, client.ProducerConfig{})
	testkit.Check(t, err)
	for i := range count * topic.Partitions {
		_, err := producer.SendTo(t.Context(), i%topic.Partitions, client.Message{Value: []byte("m")})
		testkit.Check(t, err)
		stored := time.Now().UnixMilli()
		c.Until("the clock has moved", func() bool { return time.Now().UnixMilli() > stored })
	}
	testkit.Check(t, producer.Close(t.Context()))
}

func seek(t *testing.T, c *testcluster.Cluster, topic client.Topic, to client.Position) {
	t.Helper()
	_, err := c.Client().SeekGroup(t.Context(), "billing", topic.Name, to)
	testkit.Check(t, err)
}

func TestEachMessageCountsOnceInTrafficAndLag(t *testing.T) {
	t.Parallel()
	c := testcluster.Start(t, testcluster.Config{Brokers: 2})
	topic := c.CreateTopic("orders", client.TopicSettings{Partitions: 4})
	fill(t, c, topic, 5)
	seek(t, c, topic, client.AtOffset(2))
	awaitTotal(c, lagMessages, 12)
	seek(t, c, topic, client.Latest())
	awaitTotal(c, lagMessages, 0)
	awaitTotal(c, lagSeconds, 0)

	// Looking at lag reads messages, but not for a consumer.
	awaitTotal(c, "quire_broker_stored_messages_total", 20)
	awaitTotal(c, "quire_broker_read_messages_total", 0)
	c.ReadAll(topic)
	awaitTotal(c, "quire_broker_read_messages_total", 20)
	awaitTotal(c, "quire_broker_read_bytes_total", total(c, "quire_broker_stored_bytes_total"))

	testkit.Check(t, c.Client().DeleteTopic(t.Context(), topic.Name))
	awaitTotal(c, "quire_broker_stored_messages_total", 0)
}

func TestLagOfAGroupWithoutMembersOutlivesItsBrokerAndItsBookies(t *testing.T) {
	t.Parallel()
	c := testcluster.Start(t, testcluster.Config{})
	topic := c.CreateTopic("orders", client.TopicSettings{})
	fill(t, c, topic, 9)
	messages := c.ReadAll(topic)
	// The age is that of an offset at some moment of the scrape, however long that takes.
	wantAgeOf := func(offset int) {
		t.Helper()
		appended := messages[offset].AppendTime.UnixMilli()
		least := time.Now().UnixMilli() - appended
		got := int64(math.Round(1000 * total(c, lagSeconds)))
		if most := time.Now().UnixMilli() - appended; got < least || got > most {
			t.Fatalf("the lag is %d ms; offset %d was from %d to %d ms old", got, offset, least, most)
		}
	}
	seek(t, c, topic, client.AtOffset(3))
	awaitTotal(c, lagMessages, 6)
	wantAgeOf(3)

	// The new owner has nothing in its cache.
	c.Brokers[0].Kill()
	c.AddBroker()
	awaitTotal(c, lagMessages, 6)
	c.Until("the message has been looked up", func() bool { return total(c, "quire_broker_cache_miss_bytes_total") > 0 })
	wantAgeOf(3)
	awaitTotal(c, "quire_broker_takeovers_total", 1)
	c.Until("the failure is counted", func() bool { return c.Metastores[0].Metric("quire_metastore_node_failures_total") > 0 })

	// What cannot be dated is taken to be as old as it may be. Seeking reads nothing.
	c.Kill(c.Bookies...)
	seek(t, c, topic, client.AtOffset(7))
	awaitTotal(c, lagMessages, 2)
	wantAgeOf(3)
	c.Until("the ledger counts as unreadable", func() bool { return c.Metastores[0].Metric("quire_metastore_unreadable_ledgers") > 0 })
}
