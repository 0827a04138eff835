package guarantees_test

import (
	"fmt"
	"slices"
	"syscall"
	"testing"

	"github.com/quire-mq/quire/broker"
	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/disk/disktest"
	"github.com/quire-mq/quire/internal/gen/bookieapi"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/testcluster"
	"github.com/quire-mq/quire/internal/testkit"
)

func (f fixture) awaitShares(counts ...float64) {
	f.t.Helper()
	f.Until("the brokers have their shares", func() bool {
		return slices.EqualFunc(f.Brokers, counts, func(b *node, n float64) bool { return b.Metric("quire_broker_partitions") == n })
	})
}

// awaitSettled waits until a node is owed nothing more.
func (f fixture) awaitSettled(n *node) {
	f.t.Helper()
	f.Until(n.Name+" has its share", func() bool { return !n.Record().Rebalancing })
}

func TestNewBrokerTakesItsShareAndNothingFlaps(t *testing.T) {
	f := start(t, config{Metastores: 3, Brokers: 2}, client.TopicSettings{Partitions: 6})
	load := f.StartLoad(f.topic)
	before := f.epochs()
	f.awaitSettled(f.AddBroker())
	f.awaitShares(2, 2, 2)
	moved := 0
	for key, epoch := range f.epochs() {
		if epoch != before[key] {
			moved++
		}
	}
	if moved != 2 {
		t.Errorf("%d partitions moved, for a share of 2", moved)
	}

	// An operator's lopsided choice outlasts a change of leader. A new bookie is
	// settled only after as long as a broker would have had to wait for a share.
	for p := range 6 {
		f.check(f.Client().MovePartition(t.Context(), f.topic.Name, p, f.Brokers[0].Addr()))
	}
	f.Leader().Stop()
	f.awaitSettled(f.AddBookie())
	f.awaitShares(6, 0, 0)
	load.Verify()
}

func (f fixture) carried() (bytes int64) {
	for _, from := range f.Nodes() {
		for _, to := range f.Nodes() {
			_, carried := f.Net.Traffic(from.Host, to.Host)
			bytes += carried
		}
	}
	return bytes
}

func TestBytesMovedDoNotGrowWithTheBacklog(t *testing.T) {
	f := startHeavy(t, config{Brokers: 2})
	value, cl := batch(0, 0, string(randomBytes(1<<20))), f.Client()
	move := func(mebibytes int) int64 {
		owner := f.owner()
		for range mebibytes {
			f.store(owner, value)
		}
		// Every replica has caught up once this is acknowledged.
		if receipt := <-f.submit(owner, brokerapi.Acks_ALL, batch(0, 0, "last")); receipt.Error != nil {
			t.Fatal(receipt.Error)
		}
		before, next := f.carried(), f.otherBroker(owner)
		f.check(cl.MovePartition(t.Context(), f.topic.Name, 0, next.Addr()))
		f.AwaitHealthy()
		return f.carried() - before
	}
	// The next owner reads back to the producers' last snapshot, and no further.
	const replay = 4 << 20
	if none, large := move(0), move(32); large > none+replay {
		t.Fatalf("a move took %d bytes with no backlog, and %d with 32 MiB", none, large)
	}
}

func TestNewBookieTakesAShareOfOldLedgers(t *testing.T) {
	f := start(t, config{Bookies: 1, Broker: smallLedgers}, client.TopicSettings{Replicas: 1})
	values := f.storeClosedLedgers(20)
	added := f.AddBookie()
	f.awaitSettled(added)
	f.awaitCopies(1)
	id := added.Record().ID
	share := len(slices.DeleteFunc(f.closedLedgers(), func(l *metaapi.Ledger) bool { return l.Copies[0].Bookie != id }))
	if copied := f.Metastores[0].Metric("quire_metastore_repaired_copies_total"); share < 9 || share > 11 || copied != float64(share) {
		t.Errorf("it has %d of 20 ledgers, after %v were copied", share, copied)
	}
	f.wantValues(values...)
}

func TestBrokerIsDrainedUnlessItIsTheLast(t *testing.T) {
	f := start(t, config{Brokers: 2}, client.TopicSettings{Partitions: 4})
	load, cl := f.StartLoad(f.topic), f.Client()
	f.check(cl.Drain(t.Context(), f.Brokers[0].Addr(), nil))
	f.awaitShares(0, 4)
	wantIs(t, cl.Drain(t.Context(), f.Brokers[1].Addr(), nil), client.ErrInvalid)
	wantIs(t, cl.MovePartition(t.Context(), f.topic.Name, 0, f.Brokers[0].Addr()), client.ErrInvalid)
	wantErrorText(t, cl.Drain(t.Context(), "nobody", nil), f.Brokers[0].Addr())

	f.check(cl.CancelDrain(t.Context(), f.Brokers[0].Addr()))
	f.awaitShares(2, 2)
	load.Verify()
}

func TestBookieIsDrainedOnlyIfEnoughRemain(t *testing.T) {
	f := start(t, config{Broker: smallLedgers}, client.TopicSettings{})
	old, cl := f.Bookies[0], f.Client()
	values, id := f.storeOnEveryReplica(5), old.Record().ID
	err := cl.Drain(t.Context(), old.Addr(), nil)
	wantIs(t, err, client.ErrNotEnoughBookies)
	wantErrorText(t, err, f.topic.Name)

	added := f.AddBookie()
	f.check(cl.Drain(t.Context(), old.Addr(), nil))
	for _, l := range f.closedLedgers() {
		_, err := old.BookieAPI().Read(t.Context(), readRequest(old, l.ID, 0))
		wantRefusal(t, err, bookieapi.Code_NO_ENTRY)
	}
	old.Stop()
	f.Until("its record is gone", func() bool { return f.State().Node(id) == nil })
	f.awaitWhole(5, added)
	f.AwaitHealthy()
	f.wantValues(values...)
}

func TestMetastoreNodesAreDrainedDownToOneAndTakenBack(t *testing.T) {
	f := start(t, config{Metastores: 3}, client.TopicSettings{})
	load, cl := f.StartLoad(f.topic), f.Client()
	first := f.Leader()
	rest := slices.DeleteFunc(slices.Clone(f.Metastores), func(n *node) bool { return n == first })
	f.check(cl.Drain(t.Context(), first.Name, nil))
	f.check(cl.Drain(t.Context(), rest[0].Addr(), nil))
	f.AwaitHealthy()
	if leader := f.Leader(); leader != rest[1] {
		t.Fatalf("%s leads, though it is drained", leader.Name)
	}
	wantErrorText(t, cl.Drain(t.Context(), rest[1].Name, nil), "last voter")

	for _, n := range []*node{first, rest[0]} {
		f.check(cl.CancelDrain(t.Context(), n.Name))
	}
	f.AwaitHealthy()
	rest[1].Kill()
	load.AwaitProgress()
	f.Until("the killed node is missed", func() bool { return len(f.Health().Problems) > 0 })
	dead := f.deadNode(rest[1].Name)
	wantErrorText(t, cl.Drain(t.Context(), first.Name, nil), "live majority")
	f.check(cl.Forget(t.Context(), dead))
	f.AwaitHealthy()
	load.Verify()
}

func TestDrainedNodeDoesNotComeBackToWorkAfterAnOutage(t *testing.T) {
	f := start(t, config{Metastores: 3, Bookies: 4, ShortTimeouts: true}, client.TopicSettings{})
	f.AwaitHealthy()
	for _, n := range []*node{f.Bookies[0], f.Metastores[2]} {
		id := n.Record().ID
		f.check(f.Client().Drain(t.Context(), n.Addr(), nil))
		f.Cut(n, f.Metastores...)
		f.Until("its record has gone", func() bool { return f.State().Node(id) == nil })
		f.Net.Heal()
		wantErrorText(t, n.AwaitExit(), "drained or forgotten")
	}
}

func TestBookieWhoseDiskHasFailedCanBeDrained(t *testing.T) {
	f := start(t, config{Broker: smallLedgers}, client.TopicSettings{})
	f.storeClosedLedgers(2)
	failed := f.Bookies[0]
	failed.Disk.Inject(disktest.Nth(1, syscall.EIO))
	f.store(f.owner(), batch(0, 0, "2"))
	f.Until("it is read-only", func() bool { return failed.Record().ReadOnly != "" })
	f.AddBookie()
	f.drainAndStop(failed)
	f.wantValues("0", "1", "2")
}

func TestRepairPassesOverABookieWhoseDiskHangs(t *testing.T) {
	f := start(t, config{Metastore: shortGrace, Broker: smallLedgers, ShortTimeouts: true}, client.TopicSettings{})
	f.storeClosedLedgers(4)
	hold := f.AddBookie().Disk.HoldSyncs("")
	defer hold.Release()
	f.Bookies[0].Kill()
	<-hold.Reached()
	f.AddBookie()
	f.AwaitHealthy()
}

func TestForgettingDoesNotCountOnAnotherDeadBookiesCopy(t *testing.T) {
	f := start(t, config{Bookies: 2, Broker: smallLedgers}, client.TopicSettings{Replicas: 2})
	f.storeClosedLedgers(1)
	id := f.Bookies[0].Record().ID
	f.Bookies[0].Kill()
	f.replaceDisk(f.Bookies[1])
	if dead := f.deadNode(id); len(dead.Losses) == 0 || dead.Losses[0].First != 0 {
		t.Fatalf("for the only disk that has the messages, the losses are %v", dead.Losses)
	}
}

// drainAndStop drains a node through the first broker, and stops it for good.
func (f fixture) drainAndStop(n *node) {
	f.t.Helper()
	f.Await(n.Name+" is drained", func() error {
		drain, err := f.Brokers[0].BrokerAPI().DrainNode(f.t.Context(), n.Addr(), false)
		if err == nil && !drain.Done {
			err = fmt.Errorf("%d left: %s", drain.Remaining, drain.Note)
		}
		return err
	})
	n.Stop()
	f.AwaitHealthy()
}

func TestEveryNodeIsReplacedAndRestartedUnderLoad(t *testing.T) {
	f := start(t, config{Metastores: 3, Broker: broker.Config{LedgerSize: 64 << 10}}, client.TopicSettings{Partitions: 6})
	load := f.StartLoad(f.topic)

	f.AddBroker()
	f.AddBroker()
	f.Until("each broker has its share", func() bool {
		return !slices.ContainsFunc(f.Brokers, func(b *node) bool { return b.Metric("quire_broker_partitions") != 2 })
	})
	load.AwaitProgress()
	f.drainAndStop(f.Brokers[1])
	f.Brokers[2].Stop()
	load.AwaitProgress()

	for _, old := range f.Bookies[:3] {
		f.AddBookie()
		f.drainAndStop(old)
		load.AwaitProgress()
	}
	for _, old := range f.Metastores[:3] {
		f.AddMetastore(slices.DeleteFunc(slices.Clone(f.Metastores), func(m *node) bool { return !m.Running() })...)
		f.drainAndStop(old)
		load.AwaitProgress()
	}

	current := slices.DeleteFunc(f.Nodes(), func(n *node) bool { return !n.Running() })
	for _, n := range current {
		n.Stop()
		n.Start().AwaitReady()
		f.AwaitHealthy()
		load.AwaitProgress()
	}
	load.Verify()

	for _, role := range []metaapi.Role{metaapi.Role_BOOKIE, metaapi.Role_METASTORE} {
		f.Until("the old nodes' records are gone", func() bool {
			return !slices.ContainsFunc(f.State().Nodes(role), func(n *metaapi.Node) bool {
				return !slices.Contains(testcluster.Addrs(current), n.Address)
			})
		})
	}
}

func TestNodeThatTheStatusShowsAsDownCanBeForgotten(t *testing.T) {
	f := start(t, config{Bookies: 4}, client.TopicSettings{})
	dead := f.Bookies[0]
	dead.Kill()
	f.Until("the status shows it as down", func() bool {
		return slices.ContainsFunc(f.Health().Nodes, func(n *metaapi.NodeHealth) bool { return n.Node.Address == dead.Addr() && !n.Node.Live })
	})
	testkit.Must(f.Brokers[0].BrokerAPI().ForgetNode(t.Context(), dead.Addr(), true))(t)
}
