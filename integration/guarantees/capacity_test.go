package guarantees_test

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/quire-mq/quire/broker"
	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/limits"
	"github.com/quire-mq/quire/internal/testkit"
)

func (f fixture) wantOverCapacity(err error, words string) {
	f.t.Helper()
	if !errors.Is(err, client.ErrTooLarge) || !strings.Contains(err.Error(), words) {
		f.t.Errorf("got %v, want a refusal that says %q", err, words)
	}
}

func TestAClusterAtItsLimitsRefusesWhatIsNewAndServesWhatItHas(t *testing.T) {
	capacity := limits.Capacity{Partitions: 5, Groups: 2, Cursors: 4, Ledgers: 100, Transactors: 2}
	f := start(t, config{Capacity: capacity}, client.TopicSettings{Partitions: 1})
	ctx, c := t.Context(), f.Client()
	create := func(name string, partitions int) error {
		_, err := c.CreateTopic(ctx, name, client.TopicSettings{Partitions: partitions})
		return err
	}
	f.wantOverCapacity(create("wide", 5), "has 1 partitions, and 5 more would pass its limit of 5; delete a topic")
	f.check(create("wide", 4))
	_, err := c.ResizeTopic(ctx, "orders", 2)
	f.wantOverCapacity(err, "limit of 5")
	_, err = c.CreateQueue(ctx, "jobs", client.QueueSettings{Topic: "orders"})
	f.wantOverCapacity(err, "limit of 5")

	// consume reads one message, and commits it.
	consume := func(group, topic string) error {
		consumer, err := c.NewConsumer(ctx, client.ConsumerConfig{Group: group, Topics: []string{topic}})
		if err != nil {
			return err
		}
		defer func() { f.check(consumer.Close()) }()
		m, err := consumer.Next(ctx)
		if err != nil {
			return err
		}
		consumer.Mark(m)
		return consumer.Commit(ctx)
	}
	f.store(f.owner(), batch(0, 0, "a", "b", "c"))
	f.check(consume("billing", "orders"))
	f.wantOverCapacity(consume("audit", "wide"), "has 1 cursors, and 4 more would pass its limit of 4")
	if cursors := f.Metastores[0].Metric("quire_metastore_cursors"); cursors != 1 {
		t.Errorf("the metric counts %v cursors, want the 1 that the refusal counts", cursors)
	}
	testkit.Must(c.SeekGroup(ctx, "audit", "wide", client.Earliest(), 0))(t)
	f.wantOverCapacity(consume("audit", "wide"), "has 2 cursors, and 3 more would pass its limit of 4")
	f.check(consume("audit", "orders"))
	f.wantOverCapacity(consume("search", "orders"), "has 2 groups, and 1 more would pass its limit of 2; delete a group")
	_, err = c.NewConsumer(ctx, client.ConsumerConfig{Group: "tail", Topics: []string{"orders"}, From: client.Latest()})
	f.wantOverCapacity(err, "has 2 groups")
	f.check(consume("billing", "orders"))

	f.check(c.DeleteGroup(ctx, "audit"))
	f.check(consume("search", "orders"))
	f.check(c.DeleteTopic(ctx, "wide"))
	f.check(create("narrow", 1))
}

func TestAtTheLimitOfLedgersAPartitionWritesOnInTheLedgerThatItHas(t *testing.T) {
	capacity := limits.Cluster
	capacity.Ledgers = 20
	f := start(t, config{Capacity: capacity, Broker: broker.Config{LedgerSize: 1}}, client.TopicSettings{})
	b := f.owner()
	var want []string
	write := func() {
		want = append(want, fmt.Sprint(f.store(b, batch(0, 0, "m")), ":m"))
	}
	f.Until("the cluster has its limit of ledgers", func() bool {
		write()
		return len(f.Chain(f.topic, 0)) >= capacity.Ledgers
	})
	for range 100 {
		write()
	}
	if ledgers := len(f.Chain(f.topic, 0)); ledgers != capacity.Ledgers {
		t.Errorf("the cluster has %d ledgers", ledgers)
	}
	_, err := f.Client().CreateTopic(t.Context(), "more", client.TopicSettings{})
	f.wantOverCapacity(err, "while it has its limit of 20 ledgers")
	atLimit := func(problem string) bool { return strings.Contains(problem, "its limit of 20 ledgers") }
	if problems := f.Health().Problems; !slices.ContainsFunc(problems, atLimit) {
		t.Errorf("the status says %q", problems)
	}

	// A takeover needs a new ledger, and gets one.
	b.Kill()
	b.Start().AwaitReady()
	write()
	f.wantReading(want...)

	f.alter(client.TopicSettings{Retention: time.Second})
	f.AwaitHealthy()
	testkit.Must(f.Client().CreateTopic(t.Context(), "more", client.TopicSettings{}))(t)
}

func TestLongCommandsThatComeTogetherAreNotPutInOneFrame(t *testing.T) {
	f := start(t, config{}, client.TopicSettings{})
	moves := slices.Repeat([]*metaapi.CursorMove{{Initial: true}}, limits.Partitions)
	testkit.Must(f.Client().SeekGroup(t.Context(), "g", "orders", client.Earliest()))(t)
	seek := &metaapi.Command{Seek: &metaapi.Seek{GroupName: "g", Topic: f.State().TopicNamed("orders").ID, Moves: moves}}
	ctx, cancel := context.WithTimeout(t.Context(), testkit.Timeout)
	defer cancel()
	// The first may go alone, before the others have been queued.
	f.check(errors.Join(f.Mirror().ProposeAll(ctx, slices.Repeat([]*metaapi.Command{seek}, 2+limits.FrameElements/len(moves)))...))
}
