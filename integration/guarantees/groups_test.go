package guarantees_test

import (
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/testkit"
)

func (c *testGroup) wantNoRepeats() {
	c.t.Helper()
	if _, repeats := c.progress(); repeats > 0 {
		c.t.Fatalf("%d messages were handled again", repeats)
	}
}

func TestCleanJoinsAndLeavesRepeatNothing(t *testing.T) {
	f := start(t, config{Brokers: 2}, client.TopicSettings{Partitions: 8})
	load, c, bystander := f.startKeyedLoad(), f.newGroup("g"), f.newGroup("other")
	bystander.join(client.ConsumerConfig{})
	for _, change := range []int{+1, +1, +1, -1, +1, +1, -1, -1, -1} {
		if change > 0 {
			c.join(client.ConsumerConfig{})
		} else {
			c.leave(c.members[0])
		}
		c.awaitShares(c.members...)
		c.awaitCaughtUp(load)
	}
	sent := load.finish()
	for _, g := range []*testGroup{c, bystander} {
		g.awaitHandled(sent)
		g.wantNoRepeats()
	}
	if terms := len(bystander.terms[0]); terms != 1 {
		t.Fatalf("the other group's partition changed members %d times", terms)
	}
}

func TestGroupOutlivesKilledAndFrozenMembersAndCoordinators(t *testing.T) {
	f := start(t, config{Metastores: 3, Brokers: 3, ShortTimeouts: true}, client.TopicSettings{Partitions: 6})
	load, c := f.startKeyedLoad(), f.newGroup("g")
	cfg := client.ConsumerConfig{Commit: client.CommitManual, SessionTimeout: 2 * time.Second}
	settle := func() {
		t.Helper()
		c.awaitShares(c.members...)
		c.awaitCaughtUp(load)
	}
	for range 3 {
		c.join(cfg)
	}
	settle()
	c.kill(c.members[0])
	settle()

	// A frozen member wakes in the middle of a message, long after it has been replaced.
	frozen, unfreeze := c.members[0], make(chan struct{})
	frozen.unfreeze.Store(&unfreeze)
	f.Until("the member is in the middle of a message", frozen.stuck.Load)
	for _, b := range f.Brokers {
		f.Net.Cut(frozen.host, b.Host)
		f.Net.Cut(b.Host, frozen.host)
	}
	c.awaitShares(c.members[1:]...)
	c.awaitCaughtUp(load)
	frozen.MarkAll()
	f.Net.Heal()
	wantIs(t, frozen.Commit(t.Context()), client.ErrNotHeld)
	frozen.unfreeze.Store(nil)
	close(unfreeze)
	settle()

	f.Coordinator("g").Kill()
	c.join(cfg)
	c.leave(c.members[0])
	settle()
	f.Leader().Kill()
	f.Coordinator("g").Kill()
	c.kill(c.members[0])
	c.join(cfg)
	settle()

	sent := load.finish()
	c.awaitHandled(sent)
	confirmed := c.checkTerms()
	if _, repeats := c.progress(); confirmed < int64(sent)/2 {
		t.Fatalf("of %d messages, with %d repeats, only %d were confirmed as committed", sent, repeats, confirmed)
	}
}

func TestMembersLeaveACoordinatorThatIsCutFromTheMetastore(t *testing.T) {
	f := start(t, config{Brokers: 2, ShortTimeouts: true}, client.TopicSettings{Partitions: 4})
	load, c := f.startKeyedLoad(), f.newGroup("g")
	c.join(client.ConsumerConfig{})
	c.join(client.ConsumerConfig{})
	c.awaitShares(c.members...)
	c.awaitHandled(load.finish())
	f.awaitNoLag("g")

	// With nothing to commit, they move only because the coordinator says that it is disconnected.
	old := f.Coordinator("g")
	f.Cut(old, f.Metastores...)
	f.Until("the group has another coordinator", func() bool { return f.Coordinator("g") != old })
	c.join(client.ConsumerConfig{})
	c.awaitShares(c.members...)
	if expired := f.otherBroker(old).Metric("quire_broker_expired_members_total"); expired > 0 {
		t.Fatalf("%v members expired", expired)
	}
	f.Net.Heal()
}

func TestMemberWithAFixedIDRestartsWithoutARebalance(t *testing.T) {
	f := start(t, config{}, client.TopicSettings{Partitions: 4})
	load, c := f.startKeyedLoad(), f.newGroup("g")
	cfg := client.ConsumerConfig{Member: "fixed", SessionTimeout: time.Minute}
	c.join(client.ConsumerConfig{})
	first := c.join(cfg)
	c.awaitShares(c.members...)
	held, plans := c.holdings(first), f.Brokers[0].Metric("quire_broker_group_plans_total")

	c.kill(first)
	second := c.join(cfg)
	c.awaitShares(c.members...)
	c.awaitCaughtUp(load)
	if now := f.Brokers[0].Metric("quire_broker_group_plans_total"); !slices.Equal(c.holdings(second), held) || now != plans {
		t.Fatalf("it held %v and now holds %v, after %v more plans", held, c.holdings(second), now-plans)
	}
}

func TestGroupRunsOnWithoutTheMetastoreAndNobodyExpires(t *testing.T) {
	f := start(t, config{ShortTimeouts: true}, client.TopicSettings{Partitions: 4})
	load, c := f.startKeyedLoad(), f.newGroup("g")
	c.join(client.ConsumerConfig{SessionTimeout: 3 * time.Second})
	c.join(client.ConsumerConfig{SessionTimeout: 3 * time.Second})
	c.awaitShares(c.members...)
	generation := f.State().GroupNamed("g").Generation

	f.Metastores[0].Kill()
	f.Until("the broker knows that it is disconnected", func() bool {
		return testkit.Must(f.Brokers[0].BrokerAPI().Route(t.Context(), "orders", f.topic.ID))(t).OutOfTouch
	})
	c.awaitCaughtUp(load)
	_, err := f.Brokers[0].BrokerAPI().Commit(t.Context(), "g", []*brokerapi.Commit{{TopicID: f.topic.ID}})
	wantCode(t, err, brokerapi.ErrorCode_UNAVAILABLE, "metastore")

	f.StartAll()
	c.awaitHandled(load.finish())
	f.awaitNoLag("g")
	c.wantNoRepeats()
	if now := f.State().GroupNamed("g").Generation; now != generation {
		t.Fatal("the group was rebalanced")
	}
}

func (f fixture) awaitNoLag(group string) {
	f.t.Helper()
	cl := f.Client()
	f.Await("the group has committed everything", func() error {
		for _, p := range testkit.Must(cl.DescribeGroup(f.t.Context(), group))(f.t).Partitions {
			if p.Lag != 0 {
				return fmt.Errorf("%+v", p)
			}
		}
		return nil
	})
}

func TestCommitsOfManyGroupsShareRaftEntries(t *testing.T) {
	const groups = 20
	f := start(t, config{}, client.TopicSettings{})
	b := f.Brokers[0]
	var grants []*brokerapi.Grant
	for i := range groups {
		beat := &brokerapi.Heartbeat{Group: fmt.Sprint(i), Member: "m", Token: 1, Topics: []string{"orders"}, SessionMs: 60_000, WaitMs: 1000}
		for len(grants) == i {
			assignment := testkit.Must(b.BrokerAPI().Heartbeat(t.Context(), beat))(t)
			beat.Version, grants = assignment.Version, append(grants, assignment.Grants...)
		}
	}

	// The commits gather behind the first, which takes a while to reach the metastore.
	f.Net.Delay(b.Host, f.Metastores[0].Host, 300*time.Millisecond)
	before := f.State().Version()
	errs := make(chan error, groups)
	for i, grant := range grants {
		go func() {
			_, err := b.BrokerAPI().Commit(t.Context(), fmt.Sprint(i), []*brokerapi.Commit{{TopicID: f.topic.ID, Grant: grant.Number}})
			errs <- err
		}()
	}
	for range groups {
		if err := <-errs; err != nil {
			t.Fatal(err)
		}
	}
	state := f.State()
	for _, g := range state.Groups() {
		if offset := state.Cursors(g.ID)[0].Offset; offset != 0 {
			t.Fatalf("group %s is at %d", g.Name, offset)
		}
	}
	if entries := state.Version() - before; entries > groups/4 {
		t.Fatalf("%d commits took %d entries", groups, entries)
	}
}

func TestCursorInExpiredDataGivesAGapAndGoesOn(t *testing.T) {
	f := start(t, config{}, client.TopicSettings{})
	cl := f.Client()
	f.store(f.Brokers[0], batch(0, 0, "a", "b", "c"))
	testkit.Must(cl.SeekGroup(t.Context(), "g", "orders", client.AtOffset(1)))(t)
	f.alter(client.TopicSettings{Retention: time.Second})
	f.awaitStart(3)
	f.alter(client.TopicSettings{Retention: client.Forever})
	f.store(f.Brokers[0], batch(0, 0, "d"))
	if p := testkit.Must(cl.DescribeGroup(t.Context(), "g"))(t).Partitions[0]; p.Committed != 1 || p.Lag != 1 || p.Skipped != 2 ||
		p.Note != "up to 2 messages expired or were lost before the group read them; the group has no members" {
		t.Fatalf("got %+v", p)
	}

	consumer := testkit.Must(cl.NewConsumer(t.Context(), client.ConsumerConfig{Group: "g", Topics: []string{"orders"}}))(t)
	_, err := consumer.Next(t.Context())
	if gap, _ := errors.AsType[*client.Gap](err); gap == nil || gap.First != 1 || gap.Next != 3 {
		t.Fatalf("got %v, want a gap", err)
	}
	if m := testkit.Must(consumer.Next(t.Context()))(t); string(m.Value) != "d" {
		t.Fatalf("after the gap came %q", m.Value)
	}
}

func TestOldCursorsSkipNothingOfATopicMadeAgain(t *testing.T) {
	f := start(t, config{}, client.TopicSettings{})
	cl, cfg := f.Client(), client.ConsumerConfig{Group: "g", Topics: []string{"orders"}}
	f.store(f.Brokers[0], batch(0, 0, "a", "b"))
	testkit.Must(cl.SeekGroup(t.Context(), "g", "orders", client.Latest()))(t)
	running := testkit.Must(cl.NewConsumer(t.Context(), cfg))(t)

	if err := cl.DeleteTopic(t.Context(), "orders"); err != nil {
		t.Fatal(err)
	}
	f.CreateTopic("orders", client.TopicSettings{})
	f.store(f.Brokers[0], batch(0, 0, "x", "y", "z"))
	_, err := running.Next(t.Context())
	wantIs(t, err, client.ErrTopicNotFound)
	if m := testkit.Must(testkit.Must(cl.NewConsumer(t.Context(), cfg))(t).Next(t.Context()))(t); string(m.Value) != "x" {
		t.Fatalf("a new member began at %q", m.Value)
	}
}
