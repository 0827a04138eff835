package guarantees_test

import (
	"context"
	"fmt"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/quire-mq/quire/bookie"
	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/disk/disktest"
	"github.com/quire-mq/quire/internal/gen/bookieapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/rpc/rpcserver"
	"github.com/quire-mq/quire/internal/testkit"
	"github.com/quire-mq/quire/metastore"
)

var shortGrace = metastore.Config{RepairGrace: time.Millisecond}

func (f fixture) awaitCount(counter string) {
	f.t.Helper()
	f.Until(counter+" has risen", func() bool { return f.Metastores[0].Metric("quire_metastore_"+counter) > 0 })
}

func (f fixture) replaceDisk(b *node) {
	f.t.Helper()
	b.Kill()
	b.Wipe()
	b.Start().AwaitReady()
}

func (f fixture) deadNode(name string) (dead client.DeadNode) {
	f.t.Helper()
	cl := f.Client()
	f.Await(name+" may be forgotten", func() (err error) {
		dead, err = cl.PreviewForget(f.t.Context(), name)
		return err
	})
	return dead
}

func TestFlippedBitsAreReadRightAndRepaired(t *testing.T) {
	f := start(t, config{Broker: smallLedgers}, client.TopicSettings{})
	values := f.storeClosedLedgers(6)
	f.Brokers[0].Stop()
	for message := range int64(6) {
		f.corrupt(f.Bookies[0], message)
	}
	f.StartAll()
	f.wantValues(values...)
	f.awaitWhole(6, f.Bookies[0])
	f.awaitCount("repaired_copies_total")
}

func TestDamageThatNobodyReadsIsRepairedEvenInAnOpenLedger(t *testing.T) {
	f := start(t, config{Bookie: bookie.Config{ScrubInterval: 200 * time.Millisecond}}, client.TopicSettings{})
	f.storeOnEveryReplica(3)
	f.corrupt(f.Bookies[0], 1)
	f.awaitCount("damaged_copies_total")
	f.awaitCount("repaired_copies_total")
	f.awaitWhole(3, f.Bookies[0])
}

func TestFileCutShortIsReadRightAndRepaired(t *testing.T) {
	f := start(t, config{Broker: smallLedgers}, client.TopicSettings{})
	values := f.storeClosedLedgers(6)
	f.Brokers[0].Stop()
	f.Bookies[0].Kill()
	f.shortenSegments(f.Bookies[0], 2*paddedSize+paddedSize/2)
	f.StartAll()
	// Nothing has read the lost ledgers yet, so the bookie itself has to tell.
	f.awaitCount("repaired_copies_total")
	f.wantValues(values...)
	f.awaitWhole(6, f.Bookies[0])
}

func TestEntryDamagedOnEveryCopyBecomesAGapOnlyOnceAllHaveAnswered(t *testing.T) {
	f := start(t, config{Bookies: 2, Broker: smallLedgers, Bookie: bookie.Config{ScrubInterval: 200 * time.Millisecond}},
		client.TopicSettings{Replicas: 2})
	f.storeClosedLedgers(3)
	f.Brokers[0].Stop()
	f.Bookies[1].Stop()
	f.corrupt(f.Bookies[0], 1)
	f.corrupt(f.Bookies[1], 1)
	f.awaitCount("repair_failures_total")
	if lost := f.closedLedgers()[1].Lost; len(lost) > 0 {
		t.Fatalf("%v was declared lost with a holder away", lost)
	}

	f.StartAll()
	f.awaitCount("lost_entries_total")
	f.AwaitHealthy()
	f.wantReading("0:0", "lost 1-2", "2:2")
}

func TestEmptyBookieAtADeadOnesAddressAnswersForNothingAndIsFilled(t *testing.T) {
	f := start(t, config{Metastore: metastore.Config{RepairGrace: time.Hour}}, client.TopicSettings{})
	values := f.storeOnEveryReplica(3)
	b, ledger := f.Bookies[0], f.Chain(f.topic, 0)[0].ID
	old := b.Record()
	f.replaceDisk(b)

	_, err := b.BookieAPI().Fence(t.Context(), &bookieapi.FenceRequest{Bookie: old.ID, Run: old.Run, Ledger: ledger})
	wantRefusal(t, err, bookieapi.Code_WRONG_BOOKIE)
	_, err = b.BookieAPI().Append(t.Context(), &bookieapi.AppendRequest{
		Bookie: old.ID, Run: old.Run, Entries: []*bookieapi.Entry{{Ledger: ledger, Data: []byte("x")}},
	})
	wantRefusal(t, err, bookieapi.Code_WRONG_BOOKIE)

	f.Until("the old bookie is dead", func() bool { return !f.State().Node(old.ID).Live })
	f.awaitWhole(3, b)
	f.AwaitHealthy()
	if dead := f.deadNode(b.Addr()); dead.ID != old.ID || len(dead.Losses) > 0 {
		t.Fatalf("the node to forget is %+v", dead)
	}
	f.wantValues(values...)
}

func TestIdlePartitionOutlivesAllThreeOfItsBookies(t *testing.T) {
	f := start(t, config{Metastore: shortGrace}, client.TopicSettings{})
	values := f.storeOnEveryReplica(3)
	for _, old := range f.Bookies[:3] {
		old.Kill()
		f.awaitWhole(3, f.AddBookie())
	}
	f.Brokers[0].Kill()
	f.Brokers[0].Start().AwaitReady()
	f.wantValues(values...)
}

func TestOldDiskThatComesBackLeavesNoSurplus(t *testing.T) {
	f := start(t, config{Metastore: shortGrace, Broker: smallLedgers}, client.TopicSettings{})
	values := f.storeClosedLedgers(4)
	f.Bookies[0].Kill()
	f.awaitWhole(4, f.AddBookie())
	f.awaitCopies(4)

	f.Bookies[0].Start()
	f.awaitCopies(3)
	f.Until("the surplus is deleted", func() bool { return f.Metastores[0].Metric("quire_metastore_tombstones") == 0 })
	f.wantValues(values...)
}

func TestOnlyForgettingTheOnlyCopyMakesAGap(t *testing.T) {
	f := start(t, config{Bookies: 1, Metastore: shortGrace, Broker: smallLedgers}, client.TopicSettings{Replicas: 1})
	old, cl := f.Bookies[0], f.Client()
	f.storeClosedLedgers(1)
	_, err := cl.PreviewForget(t.Context(), old.Addr())
	wantIs(t, err, client.ErrInvalid)
	f.Brokers[0].Stop()
	old.Kill()
	f.AddBookie()
	f.Brokers[0].Start().AwaitReady()
	f.awaitCount("repair_failures_total")

	dead := f.deadNode(old.Addr())
	if len(dead.Losses) != 1 || dead.Losses[0].First != 0 || dead.Losses[0].Next != 1 || f.State().Node(dead.ID) == nil {
		t.Fatalf("the preview is %+v", dead)
	}
	f.check(cl.Forget(t.Context(), dead))
	f.check(cl.Forget(t.Context(), dead))
	f.AwaitHealthy()
	f.store(f.Brokers[0], batch(0, 0, "after"))
	f.wantReading("lost 0-1", "1:after")

	wantErrorText(t, old.Start().AwaitExit(), "empty its data directory")
}

func TestChangingReplicasAppliesToStoredMessages(t *testing.T) {
	f := start(t, config{}, client.TopicSettings{Replicas: 1})
	values := f.storeOnEveryReplica(3)
	f.alter(client.TopicSettings{Replicas: 3})
	f.awaitWhole(3, f.Bookies...)
	_, err := f.Client().AlterTopic(t.Context(), f.topic.Name, client.TopicSettings{Replicas: 4})
	wantIs(t, err, client.ErrNotEnoughBookies)
	f.alter(client.TopicSettings{Replicas: 2})
	f.awaitCopies(2)
	f.wantValues(values...)
}

// A replayer stands in for the metastore, to deliver one tombstone again.
type replayer struct {
	metaapi.Metastore
	tombstone *metaapi.Tombstone
	onDeleted func()
}

func (r replayer) Heartbeat(_ context.Context, _ string, beat *metaapi.Heartbeat) (*metaapi.HeartbeatResponse, error) {
	if beat.Node.ID != r.tombstone.Bookie {
		return &metaapi.HeartbeatResponse{}, nil
	}
	if slices.ContainsFunc(beat.Deleted, r.tombstone.Equals) {
		r.onDeleted()
	}
	return &metaapi.HeartbeatResponse{Tombstones: []*metaapi.Tombstone{r.tombstone}}, nil
}

func TestLedgerMovedAwayAndBackSurvivesItsFirstTombstone(t *testing.T) {
	f := start(t, config{Bookies: 1, Broker: smallLedgers}, client.TopicSettings{Replicas: 1})
	home, cl := f.Bookies[0], f.Client()
	values := f.storeClosedLedgers(1)
	id, ledger := home.Record().ID, f.closedLedgers()[0].ID

	// The tombstone stays in sight for as long as the bookie cannot sync.
	hold := home.Disk.HoldSyncs("")
	defer hold.Release()
	away := f.AddBookie()
	testkit.Must(f.Brokers[0].BrokerAPI().DrainNode(t.Context(), id, false))(t)
	var first *metaapi.Tombstone
	f.Until("the ledger has moved away", func() bool {
		first = f.State().Tombstone(id, ledger)
		return first != nil
	})
	hold.Release()
	f.check(cl.Drain(t.Context(), id, nil))
	f.check(cl.CancelDrain(t.Context(), id))
	f.check(cl.Drain(t.Context(), away.Addr(), nil))
	away.Stop()

	f.Brokers[0].Stop()
	f.Metastores[0].Stop()
	onDeleted := make(chan struct{})
	listener := testkit.Must(f.Metastores[0].Host.NewProcess().Listen(t.Context(), "tcp", "127.0.0.1:0"))(t)
	server := rpcserver.Serve(listener, rpcserver.Config{
		Processor: metaapi.NewMetastoreProcessor(replayer{tombstone: first, onDeleted: sync.OnceFunc(func() { close(onDeleted) })}),
	})
	stop := sync.OnceFunc(server.Close)
	defer stop()
	f.Until("the tombstone is carried out again", func() bool {
		select {
		case <-onDeleted:
			return true
		default:
			return false
		}
	})
	stop()

	f.Metastores[0].Start()
	f.Brokers[0].Start().AwaitReady()
	f.wantValues(values...)
}

func TestLedgersThatALostTombstoneBringsBackAreDeletedAgain(t *testing.T) {
	f := start(t, config{}, client.TopicSettings{})
	f.storeOnEveryReplica(6)
	b := f.Bookies[0]
	f.check(f.Client().DeleteTopic(t.Context(), f.topic.Name))
	empty := func() bool {
		return b.Metric("quire_bookie_ledgers") == 0 && b.Metric("quire_bookie_damaged_ledgers") == 0
	}
	id := b.Record().ID
	f.Until("the tombstones are carried out", func() bool { return empty() && len(slices.Collect(f.State().Tombstones(id))) == 0 })

	// The cut takes the tombstone, and leaves a prefix that shows no damage.
	b.Kill()
	f.check(b.Disk.Shorten(f.segments(b)[0], 3*paddedSize))
	b.Start().AwaitReady()
	f.Until("the ledger is deleted again", empty)
	f.awaitCount("damaged_copies_total")
}

func failing(kind disktest.Kind) disktest.Fault {
	return func(op disktest.Op) error {
		if op.Kind == kind {
			return syscall.EIO
		}
		return nil
	}
}

// awaitNote waits until the cluster's status has a bookie as live or not, taking no
// writes, and with a note that has the given words.
func (f fixture) awaitNote(b *node, live bool, words ...string) {
	f.t.Helper()
	cl := f.Client()
	f.Await("the status gives the reason", func() error {
		bookies := testkit.Must(cl.ClusterStatus(f.t.Context()))(f.t).Bookies
		s := bookies[slices.IndexFunc(bookies, func(s client.NodeStatus) bool { return s.Address == b.Addr() })]
		if s.Live != live || s.Writable || slices.ContainsFunc(words, func(w string) bool { return !strings.Contains(s.Note, w) }) {
			return fmt.Errorf("it has %+v", s)
		}
		return nil
	})
}

func TestBookieThatFailsASyncTurnsReadOnlyAndItsBufferedCopyMoves(t *testing.T) {
	settings := bufferedSingle
	settings.SyncInterval = 50 * time.Millisecond
	f := start(t, config{Bookies: 2}, settings)
	b, owner := f.holder(), f.owner()
	f.awaitFirstSyncs(b)
	b.Disk.Inject(failing(disktest.Sync))
	f.store(owner, batch(0, 0, "a"))
	f.awaitNote(b, true, "read-only", syscall.EIO.Error())
	f.store(owner, batch(0, 0, "b"))

	other := f.Bookies[1-slices.Index(f.Bookies, b)]
	f.awaitWhole(1, other)
	b.CutPower()
	owner.Stop()
	owner.Start().AwaitReady()
	f.wantReading("0:a", "1:b")
}

func TestBookieThatFailedASyncIsSureOfNoBufferedLedger(t *testing.T) {
	f := start(t, config{Bookies: 1}, bufferedSingle)
	b := f.Bookies[0]
	f.awaitFirstSyncs(b)
	// These writes stand for pages that the cache lets go of after the failed sync.
	b.LoseWrites().Release()
	f.store(f.Brokers[0], batch(0, 0, "lost"))
	b.Disk.Inject(failing(disktest.Sync))
	f.Brokers[0].Kill()
	f.Brokers[0].Start().AwaitReady()
	f.awaitNote(b, true, "read-only")
	if l := f.Chain(f.topic, 0)[0]; l.State != metaapi.LedgerState_RECOVERING {
		t.Fatalf("the ledger is %v", l)
	}

	b.Kill()
	b.Disk.Inject(nil)
	b.Start().AwaitReady()
	after := f.store(f.Brokers[0], batch(0, 0, "after"))
	f.wantReading(fmt.Sprint("lost 0-", after), fmt.Sprint(after, ":after"))
}

func TestBookieWhoseReadsKeepFailingGoesOfflineAndIsReplaced(t *testing.T) {
	f := start(t, config{Broker: smallLedgers, Bookie: bookie.Config{ScrubInterval: time.Millisecond}}, client.TopicSettings{})
	values := f.storeClosedLedgers(3)
	b, others := f.Bookies[0], []*node{f.Bookies[1], f.Bookies[2], f.AddBookie()}
	b.Disk.Inject(failing(disktest.Read))
	f.awaitNote(b, false, "offline", syscall.EIO.Error())
	if err := b.Ready(); err == nil || b.Metric("quire_bookie_offline") != 1 {
		t.Fatalf("its readiness is %v, and its metric %v", err, b.Metric("quire_bookie_offline"))
	}
	f.awaitWhole(3, others...)
	f.wantValues(values...)

	b.Stop()
	b.Disk.Inject(nil)
	b.Start().AwaitReady().Record()
	f.AwaitHealthy()
}
