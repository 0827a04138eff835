package metastore_test

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"testing"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/testcluster"
	"github.com/quire-mq/quire/internal/testkit"
)

func (c *fixture) createTopic(partitions, replicas int32) int64 {
	c.t.Helper()
	topic := &metaapi.Topic{Name: "t", Partitions: partitions, Replicas: replicas, Quorum: replicas/2 + 1}
	return c.propose(&metaapi.Command{CreateTopic: &metaapi.CreateTopic{Topic: topic}})
}

// follow feeds a state from watches until it passes a test.
func (c *fixture) follow(s *meta.State, test func() bool) {
	c.t.Helper()
	for !test() {
		update, err := meta.CallLeader(c.ctx, c.client, func(api *metaapi.MetastoreClient, cluster string) (*metaapi.Update, error) {
			return api.Watch(c.ctx, cluster, s.Version(), 3_600_000)
		})
		testkit.Check(c.t, err)
		s.Merge(update)
	}
}

func owns(s *meta.State, want map[string]int) func() bool {
	return func() bool {
		got := make(map[string]int)
		for p := range s.Partitions() {
			got[p.Owner]++
		}
		return maps.Equal(got, want)
	}
}

func (c *fixture) awaitProblems(want ...string) {
	c.t.Helper()
	c.Await("the problems are as expected", func() error {
		health, err := c.client.Health(c.ctx)
		if err == nil && !slices.Equal(health.Problems, want) {
			err = fmt.Errorf("problems are %q, not %q", health.Problems, want)
		}
		return err
	})
}

func TestPartitionsFollowTheLiveBrokers(t *testing.T) {
	t.Parallel()
	c := start(t, 3)
	c.JoinAs(bookie("k1"))
	killFirst, killSecond := c.JoinAs(broker("r1")), c.JoinAs(broker("r2"))
	c.createTopic(5000, 1)
	s := meta.NewState()
	c.follow(s, owns(s, map[string]int{"r1": 2500, "r2": 2500}))
	c.awaitProblems()

	killFirst()
	c.follow(s, owns(s, map[string]int{"r2": 5000}))

	killSecond()
	successor := broker("r3")
	successor.Address = broker("r2").Address
	c.JoinAs(successor)
	c.follow(s, owns(s, map[string]int{"r3": 5000}))
	c.follow(s, func() bool { return s.Node("r2") == nil })
	c.awaitProblems()
}

func TestANewLeaderMovesNothing(t *testing.T) {
	t.Parallel()
	c := start(t, 3)
	c.JoinAs(bookie("k1"))
	c.JoinAs(broker("r1"))
	c.JoinAs(broker("r2"))
	c.createTopic(4, 1)
	s := meta.NewState()
	c.follow(s, owns(s, map[string]int{"r1": 2, "r2": 2}))
	sequence := s.Cluster().Sequence

	old := c.leader()
	id := server(old).ID()
	old.Kill()
	// By the time that the old leader is found dead, every timer has had time to run out.
	c.follow(s, func() bool { return !s.Node(id).Live })
	if s.Cluster().Sequence != sequence {
		t.Errorf("%d new epochs", s.Cluster().Sequence-sequence)
	}
	c.awaitProblems(fmt.Sprintf("metastore node %s at %s is not live", old.Name, old.Addr()))
}

func TestALedgerIsPlacedAndAtLastDeleted(t *testing.T) {
	t.Parallel()
	c := start(t, 1)
	c.JoinAs(broker("r1"))
	c.JoinAs(bookie("k1"))
	killSecond, killThird := c.JoinAs(bookie("k2")), c.JoinAs(bookie("k3"))
	topic := c.createTopic(1, 3)
	s := meta.NewState()
	c.follow(s, owns(s, map[string]int{"r1": 1}))

	claim := &metaapi.Claim{Topic: topic, Epoch: s.Partition(meta.PartitionKey{Topic: topic}).Epoch}
	open := func(after int64) *metaapi.Command {
		return &metaapi.Command{OpenLedger: &metaapi.OpenLedger{Claim: claim, After: after, OffsetLimit: 100}}
	}
	ledger := c.propose(open(0))
	c.awaitProblems()

	killSecond()
	killThird()
	c.follow(s, func() bool { return !s.Node("k2").Live && !s.Node("k3").Live })
	c.awaitProblems(
		"topic t cannot take writes: a quorum needs 2 writable bookies, and the cluster has 1 (2 down, 0 read-only)",
		"1 ledger is short of replicas on live bookies (topic t, partition 0)")
	if again := c.propose(open(0)); again != ledger {
		t.Errorf("the repeat gave ledger %d, not %d", again, ledger)
	}
	outcomes, err := c.tryPropose(open(ledger))
	testkit.Check(t, err)
	if refusal := outcomes.Outcomes[0].Refusal; refusal == nil || refusal.Code != metaapi.Code_NOT_ENOUGH_BOOKIES {
		t.Errorf("with one bookie of three, got %v", refusal)
	}

	c.propose(&metaapi.Command{DeleteTopic: &metaapi.DeleteTopic{Topic: topic}})
	beat := &metaapi.Heartbeat{Node: bookie("k2")}
	for _, want := range []int{1, 0} {
		response, err := c.client.Heartbeat(c.ctx, func() *metaapi.Heartbeat { return beat })
		testkit.Check(t, err)
		if len(response.Tombstones) != want {
			t.Fatalf("got tombstones %v, not %d", response.Tombstones, want)
		}
		beat.Deleted = response.Tombstones
	}
	c.follow(s, func() bool { return s.Topic(topic) == nil && s.Tombstone("k2", ledger) == nil })
	if s.Tombstone("k3", ledger) == nil {
		t.Error("the absent bookie's tombstone is gone")
	}
}

func TestHeartbeatsWriteNothing(t *testing.T) {
	t.Parallel()
	c := start(t, 1)
	beat := func() {
		_, err := c.client.Heartbeat(c.ctx, func() *metaapi.Heartbeat { return &metaapi.Heartbeat{Node: bookie("k1")} })
		testkit.Check(t, err)
	}
	beat()
	only := c.Metastores[0]
	version, _ := server(only).Raft().Version()
	before := server(only).Raft().LastIndex()
	for range 3 {
		beat()
		update, err := c.api(only).Watch(c.ctx, "", version, 100)
		testkit.Check(t, err)
		if update.Full || len(update.Changes) > 0 || update.Version != version {
			t.Fatalf("an idle watch got %v", update)
		}
	}
	if after := server(only).Raft().LastIndex(); after != before {
		t.Errorf("the log grew from %d to %d", before, after)
	}
}

func TestBadCallsAreRefused(t *testing.T) {
	t.Parallel()
	c := start(t, 3)
	restarted := bookie("k1")
	restarted.Run = 2
	c.JoinAs(restarted)
	refused := func(what string, code metaapi.Code, err error) {
		t.Helper()
		if !meta.Refused(err, code) {
			t.Errorf("%s: got %v, not %v", what, err, code)
		}
	}
	heartbeat := func(beat *metaapi.Heartbeat) error {
		_, err := meta.CallLeader(c.ctx, c.client, func(api *metaapi.MetastoreClient, cluster string) (*metaapi.HeartbeatResponse, error) {
			return api.Heartbeat(c.ctx, cluster, beat)
		})
		return err
	}

	_, err := c.tryPropose(&metaapi.Command{MarkDead: &metaapi.MarkDead{Node: "k1"}})
	refused("the controller's command", metaapi.Code_INVALID, err)
	refused("an empty heartbeat", metaapi.Code_INVALID, heartbeat(nil))
	refused("an earlier run", metaapi.Code_REJECTED, heartbeat(&metaapi.Heartbeat{Node: bookie("k1")}))
	_, err = meta.NewClient(c.NewPool(), testcluster.Addrs(c.Metastores[:1]), "another").ClusterInfo(c.ctx, "")
	refused("another cluster", metaapi.Code_WRONG_CLUSTER, err)

	c.Await("a follower names the leader", func() error {
		_, err := c.api(c.follower()).Standing(c.ctx, "", "")
		if refusal, ok := errors.AsType[*metaapi.MetaError](err); !ok || refusal.Leader != c.leader().Addr() {
			return fmt.Errorf("a follower did not name the leader: %w", err)
		}
		return nil
	})
}
