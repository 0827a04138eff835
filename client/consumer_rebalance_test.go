package client_test

import (
	"context"
	"errors"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
)

// planLastGetsOne is a plan that gives partition 1 to the member "b", if it is there,
// and all else to the first member.
func planLastGetsOne(members []client.GroupMember, shares []client.Share) {
	for i := range shares {
		shares[i].Member = members[0].ID
	}
	shares[1].Member = members[len(members)-1].ID
}

func TestCleanJoinsAndLeavesRepeatNothing(t *testing.T) {
	t.Parallel()
	for name, mode := range map[string]client.CommitMode{"after": client.CommitAfter, "before": client.CommitBefore, "manual": client.CommitManual} {
		t.Run(name, func(t *testing.T) {
			const partitions = 6
			f := setUp(t, partitions)
			var seen recorder[client.Message]
			join := func() (stop func()) {
				var c *client.Consumer
				cfg := client.ConsumerConfig{Commit: mode}
				if mode == client.CommitManual {
					cfg.OnLost = func(context.Context, []client.Cursor, bool) error { c.MarkAll(); return nil }
				}
				c = f.consumer(f.client, cfg)
				return f.run(c, seen.add)
			}
			p, sent := f.producer(f.client, client.ProducerConfig{}), 0
			stops := []func(){join()}
			for round := range 6 {
				// Messages flow for as long as each rebalance lasts.
				stops = append(stops, join())
				if round%3 == 2 {
					stops[0]()
					stops = stops[1:]
				}
				f.until("the group to settle", func() bool {
					for partition := range partitions {
						f.check(p.SendToAsync(f.ctx, partition, text("v"), nil))
						sent++
					}
					holders := slices.Compact(slices.Sorted(slices.Values(f.holders())))
					return len(holders) == len(stops) && holders[0] != ""
				})
			}
			f.check(p.Close(f.ctx))
			f.awaitMessages(&seen, sent)
			for _, stop := range stops {
				stop()
			}
			next := make([]int64, partitions)
			for _, m := range seen.all() {
				if m.Offset != next[m.Partition] {
					t.Fatalf("partition %d gave offset %d, want %d", m.Partition, m.Offset, next[m.Partition])
				}
				next[m.Partition]++
			}
			f.wantCursors(next...)
		})
	}
}

func TestMessageThatTakesSeveralSessionsCausesNoRebalance(t *testing.T) {
	f := setUp(t, 1)
	f.fill(0, "slow", "next")
	const session = 1500 * time.Millisecond
	var events recorder[string]
	c := f.consumer(f.client, recordEvents(client.ConsumerConfig{SessionTimeout: session}, &events))
	f.wantNext(c, "slow")
	var others recorder[client.Message]
	f.run(f.consumer(f.client, client.ConsumerConfig{}), others.add)
	<-time.After(3 * session)
	f.wantNext(c, "next")
	f.wantEvents(&events, "gained")
	f.wantValues(others.all())
}

func TestRevokedPartitionWaitsForTheMessageBeingProcessed(t *testing.T) {
	f := setUp(t, 2)
	f.fill(1, "a", "b", "c")
	a := f.consumer(f.client, client.ConsumerConfig{Member: "a", Plan: planLastGetsOne})
	f.wantNext(a, "a")
	var seen recorder[client.Message]
	f.run(f.consumer(f.client, client.ConsumerConfig{Member: "b", Plan: planLastGetsOne}), seen.add)
	// A seek that can go nowhere tells whether the member has heard.
	f.until("the revocation", func() bool { return errors.Is(a.Seek(f.ctx, topic, 1, client.AtOffset(-1)), client.ErrNotHeld) })
	f.check(a.Commit(f.ctx))
	if holder := f.holders()[1]; holder != "a" {
		t.Fatalf("while a message is being processed, the partition has gone to %q", holder)
	}
	f.fill(0, "slow")
	f.wantNext(a, "slow")
	f.wantValues(f.awaitMessages(&seen, 2), "b", "c")
}

func TestPartitionIsReleasedDuringAnothersSlowMessage(t *testing.T) {
	f := setUp(t, 2)
	f.fill(1, "a")
	a := f.consumer(f.client, client.ConsumerConfig{Member: "a", Plan: planLastGetsOne})
	f.wantNext(a, "a")
	f.fill(0, "slow")
	f.wantNext(a, "slow")
	f.fill(1, "b")
	f.wantNext(f.consumer(f.client, client.ConsumerConfig{Member: "b", Plan: planLastGetsOne}), "b")
}

func TestUnreachableMemberStopsAndThenRejoins(t *testing.T) {
	f := setUp(t, 1)
	f.fill(0, "a", "b", "c")
	var events recorder[string]
	c := f.consumer(f.connect(client.Config{Timeout: shortTimeout}), recordEvents(client.ConsumerConfig{SessionTimeout: 2 * time.Second}, &events))
	f.wantNext(c, "a")
	f.setTap(func(fr *frame) { fr.drop = fr.isCall("heartbeat") })
	f.until("the member to expire", func() bool { return len(f.describeGroup().Members) == 0 })
	_, err := c.Next(f.ctx)
	wantError(t, err, client.ErrUnavailable)
	wantError(t, c.Commit(f.ctx), client.ErrNotHeld)
	f.heal()
	f.until("the member to rejoin", func() bool { return f.holders()[0] != "" })
	f.until("the repeat", func() bool {
		m, err := c.Next(f.ctx)
		if err == nil {
			f.wantValues([]client.Message{m}, "a")
		}
		return err == nil
	})
	f.wantEvents(&events, "gained", "lost", "gained")
}

func TestMemberLeavesACoordinatorThatListsARefusedGrant(t *testing.T) {
	f := setUp(t, 1)
	f.fill(0, "a")
	var stale *brokerapi.Assignment
	f.setTap(func(fr *frame) {
		var result brokerapi.BrokerHeartbeatResult
		if fr.isReply("heartbeat") {
			fr.edit(&result, func() {
				if a := result.Success; stale == nil && a != nil && len(a.Grants) > 0 {
					stale = a
				} else if stale != nil && fr.addr == stale.Coordinator {
					result.Success, result.Error = stale, nil
				}
			})
		}
	})
	c := f.consumer(f.connect(client.Config{}), client.ConsumerConfig{})
	f.wantNext(c, "a")
	_, err := f.client.SeekGroup(f.ctx, groupName, topic, client.Earliest())
	f.check(err)
	f.wantNext(c, "a")
}

func TestRestartUnderAFixedIdMovesNoPartition(t *testing.T) {
	f := setUp(t, 2)
	var events recorder[string]
	b := f.consumer(f.client, client.ConsumerConfig{Member: "b"})
	f.until("the first plan", func() bool { return slices.Equal(f.holders(), []string{"b", "b"}) })
	f.run(f.consumer(f.client, recordEvents(client.ConsumerConfig{Member: "a"}, &events)), func(client.Message) {})
	f.until("the second plan", func() bool { return len(events.all()) > 0 })
	partition := slices.Index(f.holders(), "b")
	f.fill(partition, "one", "two")
	b.Mark(f.wantNext(b, "one"))
	f.check(b.Close())
	if holder := f.holders()[partition]; holder != "b" {
		t.Fatalf("the partition has gone to %q", holder)
	}
	f.wantNext(f.consumer(f.client, client.ConsumerConfig{Member: "b"}), "two")
	f.wantEvents(&events, "gained")
}

func TestMemberIsReplacedByAnotherWithItsId(t *testing.T) {
	f := setUp(t, 1)
	f.fill(0, "a")
	var events recorder[string]
	old := f.consumer(f.client, recordEvents(client.ConsumerConfig{Member: "m"}, &events))
	f.wantNext(old, "a")
	f.wantNext(f.consumer(f.client, client.ConsumerConfig{Member: "m"}), "a")
	for range 2 {
		_, err := old.Next(f.ctx)
		wantError(t, err, client.ErrMemberReplaced)
	}
	f.wantEvents(&events, "gained", "lost")
}

func TestWrongPlanIsReportedAndReplaced(t *testing.T) {
	f := setUp(t, 1)
	c := f.consumer(f.client, client.ConsumerConfig{Plan: func(_ []client.GroupMember, shares []client.Share) { shares[0].Member = "nobody" }})
	_, err := c.Next(f.ctx)
	wantError(t, err, client.ErrInvalid)
	wantText(t, err, "nobody")
	f.fill(0, "a")
	f.wantNext(c, "a")
}

func TestPlansSpreadEachTopicOverItsSubscribers(t *testing.T) {
	members := []client.GroupMember{{ID: "a", Topics: []string{"x", "y"}}, {ID: "b", Topics: []string{"x"}}, {ID: "c", Topics: []string{"x", "y"}}}
	for want, plan := range map[string]client.Planner{"aabbc" + "aac" + "ac": client.PlanRange, "abcab" + "cac" + "ac": client.PlanRoundRobin} {
		var shares []client.Share
		for i := range 10 {
			shares = append(shares, client.Share{Topic: string("xy"[i/5]), Partition: i % 5, Removed: i >= 8})
		}
		plan(members, shares)
		var got strings.Builder
		for _, s := range shares {
			got.WriteString(s.Member)
		}
		if got.String() != want {
			t.Errorf("the plan is %s, want %s", &got, want)
		}
	}
}
