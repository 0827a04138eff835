package guarantees_test

import (
	"context"
	"errors"
	"strings"
	"testing"
	"time"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/testkit"
)

// progress returns a group's standing in partition 0 of a topic.
func (f fixture) progress(group, topic string) client.GroupPartition {
	f.t.Helper()
	for _, p := range testkit.Must(f.Client().DescribeGroup(f.t.Context(), group))(f.t).Partitions {
		if p.Topic == topic {
			return p
		}
	}
	f.t.Fatalf("group %s has no cursor in %s", group, topic)
	return client.GroupPartition{}
}

// catchUp runs a member until it has committed the ends of some topics, and has it leave.
func (f fixture) catchUp(group string, topics ...string) {
	f.t.Helper()
	passOver := func(context.Context, *client.Gap) error { return nil }
	cfg := client.ConsumerConfig{Group: group, Topics: topics, OnGap: passOver}
	consumer := testkit.Must(f.Client().NewConsumer(f.t.Context(), cfg))(f.t)
	ctx, cancel := context.WithCancel(f.t.Context())
	ended := make(chan error, 1)
	go func() { ended <- consumer.Run(ctx, func(context.Context, client.Message) error { return nil }) }()
	for _, topic := range topics {
		f.Until("the group has caught up", func() bool {
			p := f.progress(group, topic)
			return p.Member != "" && max(p.Committed, 0) == p.End
		})
	}
	cancel()
	if err := <-ended; !errors.Is(err, context.Canceled) {
		f.t.Fatal(err)
	}
	f.check(consumer.Close())
}

func (f fixture) wantSkipped(group string, want int64) {
	f.t.Helper()
	p := f.progress(group, f.topic.Name)
	if p.Skipped != want || strings.Contains(p.Note, "before the group read them") != (want > 0) {
		f.t.Fatalf("group %s is at %+v, want %d skipped", group, p, want)
	}
}

func TestAGroupCountsWhatExpiredUntilItIsSought(t *testing.T) {
	f := start(t, config{}, client.TopicSettings{})
	b := f.Brokers[0]
	f.catchUp("uncommitted", "orders")
	f.store(b, batch(0, 0, "read"))
	f.catchUp("behind", "orders")
	f.store(b, batch(0, 0, "a", "b", "c"))
	f.catchUp("prompt", "orders")
	f.alter(client.TopicSettings{Retention: time.Second})
	f.awaitStart(4)
	f.alter(client.TopicSettings{Retention: client.Forever})
	f.store(b, batch(0, 0, "kept"))

	// A group that begins after the expiry has missed nothing.
	f.catchUp("late", "orders")
	for group, want := range map[string]int64{"uncommitted": 4, "behind": 3, "prompt": 0, "late": 0} {
		f.wantSkipped(group, want)
		f.catchUp(group, "orders")
		f.wantSkipped(group, want)
	}
	if got := b.Metric("quire_broker_group_skipped_messages"); got != 7 {
		t.Errorf("the metric adds up to %v", got)
	}
	testkit.Must(f.Client().SeekGroup(t.Context(), "behind", "orders", client.Latest()))(t)
	f.wantSkipped("behind", 0)
}

func TestAGroupCountsOnlyTheLostMessagesThatItHadNotRead(t *testing.T) {
	f := start(t, config{Bookies: 1}, client.TopicSettings{Replicas: 1})
	b, first := f.Brokers[0], f.Bookies[0]
	f.store(b, batch(0, 0, "before"))
	f.catchUp("behind", "orders")
	second := f.AddBookie()
	first.Kill()
	f.store(b, batch(0, 0, "x", "y", "z"))
	f.catchUp("prompt", "orders")
	second.Kill()
	first.Start().AwaitReady()
	f.store(b, batch(0, 0, "after"))
	f.Until("a ledger is unreadable", func() bool { return strings.Contains(strings.Join(f.Health().Problems, ""), "unreadable") })
	f.check(f.Client().Forget(t.Context(), f.deadNode(second.Addr())))
	f.wantGaps("lost 1-4")

	for group, want := range map[string]int64{"behind": 3, "prompt": 0} {
		f.wantSkipped(group, want)
		f.catchUp(group, "orders")
		f.wantSkipped(group, want)
	}
}

func TestAGroupIsWarnedBeforeItsBacklogExpires(t *testing.T) {
	f := start(t, config{}, client.TopicSettings{RetentionBytes: 10 * paddedSize})
	b := f.Brokers[0]
	f.catchUp("g", "orders")
	for stored := 1; stored <= 9; stored++ {
		f.store(b, batch(0, 0, padded("m")))
		p, used := f.progress("g", "orders"), b.Metric("quire_broker_group_retention_used_ratio")
		near := stored >= 8
		if p.Skipped != 0 || strings.Contains(p.Note, "will soon expire") != near || (used >= 0.75) != near {
			t.Fatalf("with %d of 10 unread, the ratio is %.2f and the group is at %+v", stored, used, p)
		}
	}
}

func TestATopicThatAGroupHasLeftIsShownSoAndCanBeDropped(t *testing.T) {
	f := start(t, config{}, client.TopicSettings{})
	b, cl := f.Brokers[0], f.Client()
	f.CreateTopic("payments", client.TopicSettings{})
	f.store(b, batch(0, 0, "read"))
	f.catchUp("g", "orders", "payments")
	f.store(b, batch(0, 0, "a", "b"))
	want := func(subscribed bool, alerting float64) {
		t.Helper()
		p, lag := f.progress("g", "orders"), b.Metric("quire_broker_group_lag_messages")
		if p.Subscribed != subscribed || p.Committed != 1 || p.Lag != 2 || lag != alerting {
			t.Fatalf("the metric is %v, and the group is at %+v", lag, p)
		}
	}
	// A group that is merely stopped is still behind.
	want(true, 2)

	member := testkit.Must(cl.NewConsumer(t.Context(), client.ConsumerConfig{Group: "g", Topics: []string{"payments"}}))(t)
	want(false, 0)
	wantIs(t, cl.DeleteCursors(t.Context(), "g", "payments"), client.ErrGroupInUse)
	f.check(member.Close())
	want(false, 0)

	f.check(cl.DeleteCursors(t.Context(), "g", "orders"))
	left := testkit.Must(cl.DescribeGroup(t.Context(), "g"))(t).Partitions
	if len(left) != 1 || left[0].Topic != "payments" || !left[0].Subscribed {
		t.Errorf("the group is left with %+v", left)
	}
	wantIs(t, cl.DeleteCursors(t.Context(), "other", "orders"), client.ErrGroupNotFound)
}
