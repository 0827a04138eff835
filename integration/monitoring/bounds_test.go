package monitoring

import (
	"errors"
	"fmt"
	"testing"
	"time"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/testcluster"
	"github.com/quire-mq/quire/internal/testkit"
)

func TestEveryGroupCountsBeyondTheNamedOnes(t *testing.T) {
	t.Parallel()
	const groups = 1100
	c := testcluster.Start(t, testcluster.Config{})
	topic := c.CreateTopic("orders", client.TopicSettings{})
	fill(t, c, topic, 3)
	id := c.State().TopicNamed(topic.Name).ID
	var seeks []*metaapi.Command
	for i := range groups {
		seeks = append(seeks, &metaapi.Command{Seek: &metaapi.Seek{
			GroupName: fmt.Sprint("g", i), Topic: id, After: 1 << 62, Moves: []*metaapi.CursorMove{{Offset: 1}},
		}})
	}
	testkit.Check(t, errors.Join(c.Mirror().ProposeAll(t.Context(), seeks)...))
	awaitTotal(c, lagMessages, 2*groups)
	awaitTotal(c, "quire_broker_group_skipping", 0)

	testkit.Must(c.Client().AlterTopic(t.Context(), topic.Name, client.TopicSettings{Retention: time.Second}))(t)
	awaitTotal(c, "quire_broker_group_skipped_messages", 2*groups)
	awaitTotal(c, "quire_broker_group_skipping", 501)
}

func TestQueuesThatAreMeasuredTogetherKeepTheirOwnCounts(t *testing.T) {
	t.Parallel()
	const queues = 20
	c := testcluster.Start(t, testcluster.Config{Bookies: 1})
	cl, api := c.Client(), c.Brokers[0].BrokerAPI()
	full := c.CreateTopic("full", client.TopicSettings{Replicas: 1})
	c.CreateTopic("empty", client.TopicSettings{Replicas: 1, Partitions: 2})
	fill(t, c, full, 3)
	for i := range queues {
		testkit.Must(cl.CreateQueue(t.Context(), fmt.Sprint("q", i), client.QueueSettings{Topic: []string{"full", "empty"}[i%2]}))(t)
	}
	awaitTotal(c, queueMetric+"ready_messages", 3*queues/2)
	awaitTotal(c, queueMetric+"dead_lettering", 0)

	leased := testkit.Must(api.Lease(t.Context(), &brokerapi.LeaseRequest{Queue: "q0", Worker: "w", WaitMs: 10_000}))(t)
	reject := &brokerapi.Settlement{Ticket: leased.Jobs[0].Ticket, Action: brokerapi.Action_REJECT}
	testkit.Must(api.Settle(t.Context(), &brokerapi.SettleRequest{Queue: "q0", Settlements: []*brokerapi.Settlement{reject}}))(t)
	awaitTotal(c, queueMetric+"dead_messages", 1)
	awaitTotal(c, queueMetric+"dead_lettering", 1)
}
