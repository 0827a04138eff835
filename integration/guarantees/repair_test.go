package guarantees_test

import (
	"context"
	"fmt"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/quire-mq/quire/bookie"
	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/gen/bookieapi"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/rpc/rpcserver"
	"github.com/quire-mq/quire/metastore"
)

var shortGrace = metastore.Config{RepairGrace: time.Millisecond}

// stock stores so many bulky messages on every replica, and returns their values.
func (f fixture) stock(count int) (values []string) {
	f.t.Helper()
	f.AwaitHealthy()
	owner := f.owner()
	for i := range count {
		values = append(values, fmt.Sprint(i))
		f.wantOffset(<-f.submit(owner, brokerapi.Acks_ALL, batch(0, 0, bulky(values[i]))), int64(i))
	}
	return values
}

// stockLedgers is stock for small ledgers, and gives each message one of its own.
func (f fixture) stockLedgers(count int) (values []string) {
	f.t.Helper()
	f.AwaitHealthy()
	for i := range count {
		values = append(values, fmt.Sprint(i))
		f.store(f.owner(), batch(0, 0, bulky(values[i])))
		f.Until("its ledger is closed", func() bool { return len(f.stocked()) > i })
	}
	f.awaitWhole(count, f.Bookies...)
	return values
}

// stocked returns the closed ledgers that hold messages.
func (f fixture) stocked() []*metaapi.Ledger {
	f.t.Helper()
	return slices.DeleteFunc(f.Chain(f.topic, 0), func(l *metaapi.Ledger) bool {
		return l.Extent == nil || l.Extent.EndOffset == l.Extent.FirstOffset
	})
}

// awaitWhole waits until the first so many messages are in closed ledgers that
// are recorded as whole on the given bookies, and those supply every entry.
func (f fixture) awaitWhole(messages int, bookies ...*node) {
	f.t.Helper()
	for _, b := range bookies {
		id := b.Record().ID
		f.Await(b.Name+" holds everything", func() error {
			var end int64
			for _, l := range f.stocked() {
				if !slices.ContainsFunc(l.Copies, func(c *metaapi.Copy) bool { return c.Bookie == id && c.Whole }) {
					return fmt.Errorf("ledger %d has the copies %v", l.ID, l.Copies)
				}
				for entry := range l.Extent.Length {
					request := &bookieapi.ReadRequest{Bookie: id, Ledger: l.ID, First: entry, Limit: entry + 1}
					if _, err := b.BookieAPI().Read(f.t.Context(), request); err != nil {
						return err
					}
				}
				end = l.Extent.EndOffset
			}
			if end < int64(messages) {
				return fmt.Errorf("the closed ledgers end at offset %d", end)
			}
			return nil
		})
	}
}

func (f fixture) awaitCopies(count int) {
	f.t.Helper()
	f.Until(fmt.Sprint("every ledger has ", count, " copies"), func() bool {
		return !slices.ContainsFunc(f.stocked(), func(l *metaapi.Ledger) bool { return len(l.Copies) != count || wholeCopies(l) != count })
	})
}

func (f fixture) awaitCount(counter string) {
	f.t.Helper()
	f.Until(counter+" has risen", func() bool { return f.Metastores[0].Metric("quire_metastore_"+counter) > 0 })
}

// spoil flips a bit in the middle of one of the messages that stock stored.
func (f fixture) spoil(b *node, message int64) {
	f.t.Helper()
	if err := b.Disk.FlipBit(f.segments(b)[0], 8*(message*bulkySize+bulkySize/2)); err != nil {
		f.t.Fatal(err)
	}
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

func (f fixture) succeed(err error) {
	f.t.Helper()
	if err != nil {
		f.t.Fatal(err)
	}
}

func TestFlippedBitsAreReadRightAndRepaired(t *testing.T) {
	f := start(t, config{Broker: smallLedgers}, client.TopicSettings{})
	values := f.stockLedgers(6)
	f.Brokers[0].Stop()
	for message := range int64(6) {
		f.spoil(f.Bookies[0], message)
	}
	f.StartAll()
	f.wantValues(values...)
	f.awaitWhole(6, f.Bookies[0])
	f.awaitCount("repaired_copies_total")
}

func TestDamageThatNobodyReadsIsRepairedEvenInAnOpenLedger(t *testing.T) {
	f := start(t, config{Bookie: bookie.Config{ScrubInterval: 200 * time.Millisecond}}, client.TopicSettings{})
	f.stock(3)
	f.spoil(f.Bookies[0], 1)
	f.awaitCount("damaged_copies_total")
	f.awaitCount("repaired_copies_total")
	f.awaitWhole(3, f.Bookies[0])
}

func TestFileCutShortIsReadRightAndRepaired(t *testing.T) {
	f := start(t, config{Broker: smallLedgers}, client.TopicSettings{})
	values := f.stockLedgers(6)
	f.Brokers[0].Stop()
	f.Bookies[0].Kill()
	f.shortenSegments(f.Bookies[0], 2*bulkySize+bulkySize/2)
	f.StartAll()
	// Nothing has read the lost ledgers yet, so the bookie itself has to tell.
	f.awaitCount("repaired_copies_total")
	f.wantValues(values...)
	f.awaitWhole(6, f.Bookies[0])
}

func TestEntryDamagedOnEveryCopyBecomesAGapOnlyOnceAllHaveAnswered(t *testing.T) {
	f := start(t, config{Bookies: 2, Broker: smallLedgers, Bookie: bookie.Config{ScrubInterval: 200 * time.Millisecond}},
		client.TopicSettings{Replicas: 2})
	f.stockLedgers(3)
	f.Brokers[0].Stop()
	f.Bookies[1].Stop()
	f.spoil(f.Bookies[0], 1)
	f.spoil(f.Bookies[1], 1)
	f.awaitCount("repair_failures_total")
	if lost := f.stocked()[1].Lost; len(lost) > 0 {
		t.Fatalf("%v was declared lost with a holder away", lost)
	}

	f.StartAll()
	f.awaitCount("lost_entries_total")
	f.AwaitHealthy()
	f.wantReading("0:0", "lost 1-2", "2:2")
}

func TestEmptyBookieAtADeadOnesAddressVouchesForNothingAndIsFilled(t *testing.T) {
	f := start(t, config{Metastore: metastore.Config{RepairGrace: time.Hour}}, client.TopicSettings{})
	values := f.stock(3)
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
	values := f.stock(3)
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
	values := f.stockLedgers(4)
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
	f.stockLedgers(1)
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
	f.succeed(cl.Forget(t.Context(), dead))
	f.succeed(cl.Forget(t.Context(), dead))
	f.AwaitHealthy()
	f.store(f.Brokers[0], batch(0, 0, "after"))
	f.wantReading("lost 0-1", "1:after")

	wantErrorText(t, old.Start().AwaitExit(), "empty its data directory")
}

func TestChangingReplicasAppliesToStoredMessages(t *testing.T) {
	f := start(t, config{}, client.TopicSettings{Replicas: 1})
	values := f.stock(3)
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
	buried    func()
}

func (r replayer) Heartbeat(_ context.Context, _ string, beat *metaapi.Heartbeat) (*metaapi.HeartbeatResponse, error) {
	if beat.Node.ID != r.tombstone.Bookie {
		return &metaapi.HeartbeatResponse{}, nil
	}
	if slices.ContainsFunc(beat.Deleted, r.tombstone.Equals) {
		r.buried()
	}
	return &metaapi.HeartbeatResponse{Tombstones: []*metaapi.Tombstone{r.tombstone}}, nil
}

func TestLedgerMovedAwayAndBackSurvivesItsFirstTombstone(t *testing.T) {
	f := start(t, config{Bookies: 1, Broker: smallLedgers}, client.TopicSettings{Replicas: 1})
	home, cl := f.Bookies[0], f.Client()
	values := f.stockLedgers(1)
	id, ledger := home.Record().ID, f.stocked()[0].ID

	// The tombstone stays in sight for as long as the bookie cannot sync.
	hold := home.Disk.HoldSyncs("")
	defer hold.Release()
	away := f.AddBookie()
	must(f.Brokers[0].BrokerAPI().DrainNode(t.Context(), id, false))(t)
	var first *metaapi.Tombstone
	f.Until("the ledger has moved away", func() bool {
		first = f.State().Tombstone(id, ledger)
		return first != nil
	})
	hold.Release()
	f.succeed(cl.Drain(t.Context(), id, nil))
	f.succeed(cl.CancelDrain(t.Context(), id))
	f.succeed(cl.Drain(t.Context(), away.Addr(), nil))
	away.Stop()

	f.Brokers[0].Stop()
	f.Metastores[0].Stop()
	buried := make(chan struct{})
	listener := must(f.Metastores[0].Host.NewProcess().Listen(t.Context(), "tcp", "127.0.0.1:0"))(t)
	server := rpcserver.Serve(listener, rpcserver.Config{
		Processor: metaapi.NewMetastoreProcessor(replayer{tombstone: first, buried: sync.OnceFunc(func() { close(buried) })}),
	})
	stop := sync.OnceFunc(server.Close)
	defer stop()
	f.Until("the tombstone is carried out again", func() bool {
		select {
		case <-buried:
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
	f.stock(6)
	b := f.Bookies[0]
	f.succeed(f.Client().DeleteTopic(t.Context(), f.topic.Name))
	empty := func() bool {
		return b.Metric("quire_bookie_ledgers") == 0 && b.Metric("quire_bookie_damaged_ledgers") == 0
	}
	id := b.Record().ID
	f.Until("the tombstones are carried out", func() bool { return empty() && len(slices.Collect(f.State().Tombstones(id))) == 0 })

	// The cut takes the tombstone, and leaves a prefix that shows no damage.
	b.Kill()
	f.succeed(b.Disk.Shorten(f.segments(b)[0], 3*bulkySize))
	b.Start().AwaitReady()
	f.Until("the ledger is deleted again", empty)
	f.awaitCount("damaged_copies_total")
}
