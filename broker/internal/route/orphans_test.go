package route_test

import (
	"context"
	"errors"
	"testing"

	"github.com/quire-mq/quire/broker/internal/catalog"
	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/broker/internal/partition"
	"github.com/quire-mq/quire/broker/internal/queue"
	"github.com/quire-mq/quire/broker/internal/route"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/limits"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/testcluster"
	"github.com/quire-mq/quire/internal/testkit"
)

func TestAnOrphanThatIsAskedForGetsAnOwnerBeforeTheOthers(t *testing.T) {
	c := testcluster.Start(t, testcluster.Config{Brokers: testcluster.None, Bookies: 1})
	kill := c.JoinAs(testcluster.FakeRecord(metaapi.Role_BROKER, "old"))
	var last meta.PartitionKey
	for _, name := range []string{"first", "last"} {
		topic := &metaapi.Topic{Name: name, Partitions: limits.Partitions, Replicas: 1, Quorum: 1, MaxMessageBytes: 1}
		id := c.Propose(&metaapi.Command{CreateTopic: &metaapi.CreateTopic{Topic: topic}}).Value
		last = meta.PartitionKey{Topic: id, Partition: limits.Partitions - 1}
	}
	jobs := &metaapi.Queue{Name: "jobs", Topic: last.Topic, LeaseMs: 1000, MaxAttempts: 1}
	dead := &metaapi.Topic{Name: "dead", Partitions: 1, Replicas: 1, Quorum: 1, MaxMessageBytes: 1}
	c.Propose(&metaapi.Command{CreateQueue: &metaapi.CreateQueue{Queue: jobs, DeadLetter: dead}})
	mirror := c.Mirror()
	ctx, cancel := context.WithTimeout(t.Context(), testkit.Timeout)
	defer cancel()
	await := func(holds func(*meta.State) bool) { testkit.Check(t, mirror.Await(ctx, holds)) }
	await(func(s *meta.State) bool { return s.Owned("old") == 2*limits.Partitions+1 })
	c.JoinAs(testcluster.FakeRecord(metaapi.Role_BROKER, "new"))
	kill()
	await(func(s *meta.State) bool { return s.IsOrphan(s.Partition(last)) })

	partitions := partition.NewSet(&partition.Config{Mirror: mirror})
	router := &route.Router{Mirror: mirror, Partitions: partitions, Peers: c.NewPool()}
	fetch := func(ctx context.Context, partition int32) error {
		_, err := router.Owner(ctx, catalog.New(mirror), &brokerapi.Position{Topic: "last", Partition: partition}, false)
		return fault.OrNil(err)
	}
	// An HTTP request, or a queue's read, has a context that ends with it.
	ended, end := context.WithCancel(ctx)
	end()
	queues := &queue.Service{Mirror: mirror, Router: router}
	_, leaseErr := queues.Lease(ctx, &brokerapi.LeaseRequest{Queue: "jobs", Worker: "w"})
	calls := []struct {
		name      string
		partition int32
		err       error
	}{
		{"a fetch", last.Partition, fetch(ctx, last.Partition)},
		{"a fetch whose context has ended", 2, fetch(ended, 2)},
		{"a lease", 0, leaseErr},
	}
	for _, call := range calls {
		if refusal, _ := errors.AsType[*fault.Error](call.err); !fault.Is(refusal, fault.NotOwner) {
			t.Errorf("%s got %v", call.name, call.err)
		}
		await(func(s *meta.State) bool { return s.PartitionsOf(last.Topic)[call.partition].Owner == "new" })
		mirror.View(func(s *meta.State) {
			if !s.IsOrphan(s.PartitionsOf(last.Topic)[1]) {
				t.Errorf("the orphan that %s asked for got an owner no sooner than the others", call.name)
			}
		})
	}
}
