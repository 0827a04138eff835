package guarantees_test

import (
	"errors"
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/quire-mq/quire/broker"
	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/gen/bookieapi"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/testkit"
)

// A deposedOwner is an owner that has been deposed without knowing it, with an append
// on its way to every bookie.
type deposedOwner struct {
	*node
	receipt <-chan *brokerapi.Receipt
}

// deliverLateAppend delivers the append, which must not be acknowledged.
func (f fixture) deliverLateAppend(s deposedOwner) {
	f.t.Helper()
	for _, b := range f.Bookies {
		f.Net.HealLink(s.Host, b.Host)
	}
	if receipt := <-s.receipt; receipt.Error == nil {
		f.t.Fatalf("the old owner acknowledged offset %d", receipt.Offset)
	}
	f.Net.Heal()
}

// append offers a bookie an entry as the ledger's writer would, and returns its refusal.
func (f fixture) append(b *node, l *metaapi.Ledger, id int64) error {
	f.t.Helper()
	record := b.Record()
	for _, m := range l.WriteSet {
		if m.Bookie == record.ID {
			refusals, err := b.BookieAPI().Append(f.t.Context(), &bookieapi.AppendRequest{
				Bookie: m.Bookie, Run: m.Run, Entries: []*bookieapi.Entry{{Ledger: l.ID, ID: id, Data: []byte("late")}},
			})
			if len(refusals) > 0 {
				return refusals[0].Error
			}
			return err
		}
	}
	f.t.Fatalf("%s is not in the write set", b.Name)
	return nil
}

func wantRefusal(t *testing.T, err error, codes ...bookieapi.Code) {
	t.Helper()
	if refusal, ok := errors.AsType[*bookieapi.BookieError](err); !ok || !slices.Contains(codes, refusal.Code) {
		t.Fatalf("got %v, want one of %v", err, codes)
	}
}

func TestOldOwnerIsRefusedAfterItsLedgerIsFencedAndDeleted(t *testing.T) {
	f := start(t, config{Brokers: 2}, client.TopicSettings{})
	old := f.owner()
	f.awaitLength(1, f.Bookies...)
	stale := f.Chain(f.topic, 0)[0]
	f.Cut(old, f.Metastores...)
	f.cutRequests(old, f.Bookies...)
	s := deposedOwner{old, f.submit(old, brokerapi.Acks_QUORUM, batch(0, 0, padded("late")))}
	f.AwaitHeld(old, f.Bookies[0], paddedSize)
	// The ledger has no messages, so the next owner trims it.
	f.depose(f.otherBroker(old))
	f.Until("the ledger is deleted everywhere", func() bool { return f.State().Ledger(stale.ID) == nil && f.metadataSize() == 1 })

	for _, b := range f.Bookies {
		wantRefusal(t, f.append(b, stale, 0), bookieapi.Code_BELOW_FLOOR, bookieapi.Code_FENCED)
	}
	f.deliverLateAppend(s)
	f.wantValues()
}

func TestEntryCopiedByRecoveryIsNotConfirmedToItsOldWriter(t *testing.T) {
	f := start(t, config{Brokers: 2}, client.TopicSettings{})
	old := f.owner()
	next := f.otherBroker(old)
	f.cutRequests(old, f.Bookies[1:]...)
	stale := f.Chain(f.topic, 0)[0]
	f.Cut(old, f.Metastores...)
	s := deposedOwner{old, f.submit(old, brokerapi.Acks_QUORUM, batch(0, 0, "a"))}
	f.awaitLength(2, f.Bookies[0])
	f.Cut(next, f.Bookies[2])
	f.depose(next)
	f.store(next, batch(0, 0, "b"))

	wantRefusal(t, f.append(f.Bookies[1], stale, 1), bookieapi.Code_FENCED)
	// The third bookie was never fenced, and would make a true quorum with the first.
	f.Bookies[2].Kill()
	f.deliverLateAppend(s)
	f.wantValues("a", "b")
}

func TestRestartedBookieStillRefusesAFencedLedger(t *testing.T) {
	f := start(t, config{}, client.TopicSettings{})
	b := f.Bookies[0]
	f.awaitLength(1, b)
	l, record := f.Chain(f.topic, 0)[0], b.Record()
	testkit.Must(b.BookieAPI().Fence(t.Context(), &bookieapi.FenceRequest{Bookie: record.ID, Run: record.Run, Ledger: l.ID}))(t)
	b.CutPower()
	b.Start().AwaitReady()
	wantRefusal(t, f.append(b, l, 1), bookieapi.Code_WRONG_RUN)
}

func TestRecoveryFinishesWhenTheLongestAnswerIsUnreadable(t *testing.T) {
	f := start(t, config{Brokers: 2}, client.TopicSettings{})
	old := f.owner()
	next := f.otherBroker(old)
	f.wantOffset(<-f.submit(old, brokerapi.Acks_ALL, batch(0, 0, "a")), 0)
	f.cutRequests(old, f.Bookies[1:]...)
	f.submit(old, brokerapi.Acks_QUORUM, batch(0, 0, padded("unreadable")))
	f.awaitLength(3, f.Bookies[0])
	if err := f.Bookies[0].Disk.FlipBit(f.segments(f.Bookies[0])[0], 8*paddedSize/2); err != nil {
		t.Fatal(err)
	}
	// Until the bookie has found the damage, recovery cannot do without its answer.
	f.Cut(next, f.Bookies[2])
	old.Kill()
	f.Until("the bookie finds the damage", func() bool { return f.Bookies[0].Metric("quire_bookie_damaged_entries_total") > 0 })
	f.Net.Heal()

	f.store(next, batch(0, 0, "b"))
	f.wantValues("a", "b")
}

func TestLedgerRecoveredInDoubtChangesNoOffsetOfTheNext(t *testing.T) {
	f := start(t, config{Broker: broker.Config{LedgerSize: paddedSize}}, client.TopicSettings{})
	b := f.Brokers[0]
	// The close of the first ledger waits for this bookie, so the next is written meanwhile.
	f.cutRequests(b, f.Bookies[2])
	f.store(b, batch(0, 0, padded("lost")))
	f.Until("the owner has rolled", func() bool { return b.Metric("quire_broker_rolls_total") > 0 })
	f.store(b, batch(0, 0, "kept"))
	b.Kill()
	first := f.Chain(f.topic, 0)[0]
	for _, holder := range f.Bookies[:2] {
		if err := holder.Disk.FlipBit(f.segments(holder)[0], 8*paddedSize/2); err != nil {
			t.Fatal(err)
		}
	}
	f.Net.Heal()
	b.Start().AwaitReady()
	after := f.store(b, batch(0, 0, "after"))

	if closed := f.State().Ledger(first.ID); closed != nil && !closed.Extent.Doubtful || after < first.OffsetLimit {
		t.Fatalf("the first ledger closed as %v, and writing resumed at %d", closed, after)
	}
	f.wantReading("lost 0-1", "1:kept", fmt.Sprint("lost 2-", after), fmt.Sprint(after, ":after"))
}

func TestSlowThirdBookieIsDroppedBeforeItsBacklogGrowsLarge(t *testing.T) {
	f := startHeavy(t, config{})
	b, slow := f.Brokers[0], f.Bookies[2]
	f.awaitLength(1, slow)
	hold := slow.Disk.HoldSyncs("")
	defer hold.Release()
	value := batch(0, 0, string(randomBytes(1<<20)))
	var peak float64
	for i := 0; b.Metric("quire_broker_rolls_total") == 0; i++ {
		if i == 100 {
			t.Fatal("the slow bookie is still being written to")
		}
		f.store(b, value)
		peak = max(peak, b.Metric("quire_broker_unconfirmed_bytes"))
	}
	// The other two owe at most one entry each.
	if peak < 1<<20 || peak > 59<<20 {
		t.Fatalf("the broker held up to %.0f bytes for its bookies", peak)
	}
}

func TestCommandsWhoseRepliesAreLostApplyOnce(t *testing.T) {
	f := start(t, config{Broker: broker.Config{LedgerSize: paddedSize}}, client.TopicSettings{})
	b, metastore := f.Brokers[0], f.Metastores[0]
	const replyDelay = 300 * time.Millisecond
	// unanswered has a command commit, and loses its reply.
	unanswered := func(what string, cause func(), applied func() bool) {
		t.Helper()
		f.Net.Delay(metastore.Host, b.Host, replyDelay)
		cause()
		f.Until(what, applied)
		f.Net.Reset(metastore.Host, b.Host)
		f.Net.Heal()
	}

	unanswered("the roll commits", func() { f.store(b, batch(0, 0, padded("a"))) },
		func() bool { return len(f.Chain(f.topic, 0)) > 1 })
	f.Until("the first ledger is closed", func() bool { return f.Chain(f.topic, 0)[0].State == metaapi.LedgerState_CLOSED })
	f.store(b, batch(0, 0, "b"))
	f.wantValues("a", "b")
	if records := f.metadataSize(); records != 2 {
		t.Fatalf("one roll left %v", f.Chain(f.topic, 0))
	}

	first := f.Chain(f.topic, 0)[0].ID
	unanswered("the trim commits", func() {
		f.Propose(&metaapi.Command{AlterTopic: &metaapi.AlterTopic{Topic: f.topic.ID, RetentionBytes: new(int64(1))}})
	}, func() bool { return f.State().Ledger(first) == nil })
	f.Until("the trimmed ledger is deleted", func() bool { return f.metadataSize() == 1 })
	f.wantValues("b")

	deleted := make(chan error, 1)
	cl := f.Client()
	unanswered("the deletion commits", func() { go func() { deleted <- cl.DeleteTopic(t.Context(), "orders") }() },
		func() bool { return f.State().Topic(f.topic.ID) == nil })
	if err := <-deleted; err != nil {
		t.Fatal(err)
	}
	f.Until("nothing is left of the topic", func() bool {
		return f.metadataSize() == 0 && f.Bookies[0].Metric("quire_bookie_ledgers") == 0
	})
}

func TestTakeoverKeepsTheProducersOfALedgerThatExpiresMeanwhile(t *testing.T) {
	f := start(t, config{}, client.TopicSettings{})
	b := f.Brokers[0]
	id := f.issueProducer(b)
	f.store(b, batch(id, 0, "a"))
	// The chain must end in a closed ledger. Stop would leave it open if the metastore were slow, so a takeover closes
	// it instead, while too few bookies are up to begin another.
	b.Kill()
	down := f.Bookies[0].Record().ID
	f.Bookies[0].Stop()
	f.Until("the bookie is known to be down", func() bool { return !f.State().Node(down).Live })
	f.Propose(&metaapi.Command{AlterTopic: &metaapi.AlterTopic{Topic: f.topic.ID, Quorum: new(int32(3))}})
	b.Start().AwaitReady()
	key := meta.PartitionKey{Topic: f.topic.ID}
	f.Until("every ledger is closed", func() bool { return len(f.State().Unclosed(key)) == 0 })
	b.Kill()
	for _, bookie := range f.Bookies[1:] {
		bookie.Stop()
	}
	// This takeover opens the log, and then waits for the bookies to give it the producers.
	b.Start().AwaitReady()
	f.awaitStart(0)
	f.alter(client.TopicSettings{Retention: time.Second})
	f.awaitStart(1)
	f.StartAll()
	if offset := f.store(b, batch(id, 1, "b")); offset != 1 {
		t.Fatalf("writing resumed at %d", offset)
	}
}

func TestRecoveryWaitsForADistantBookieThatItNeeds(t *testing.T) {
	f := start(t, config{Brokers: 2}, client.TopicSettings{Quorum: 3})
	old := f.owner()
	next := f.otherBroker(old)
	f.store(old, batch(0, 0, "a"))
	f.Net.Delay(next.Host, f.Bookies[0].Host, 200*time.Millisecond)
	old.Kill()
	f.store(next, batch(0, 0, "b"))
	f.wantValues("a", "b")
}

func TestPartitionWhoseLedgersKeepFailingRefusesWritesAndSparesItsNeighbours(t *testing.T) {
	f := startHeavy(t, config{ShortTimeouts: true})
	b, strict := f.Brokers[0], f
	strict.topic = f.CreateTopic("strict", client.TopicSettings{Quorum: 3})
	strict.store(b, batch(0, 0, "a"))
	// The controller still finds the bookie live, and goes on handing it out.
	f.Cut(b, f.Bookies[0])
	var stuck []<-chan *brokerapi.Receipt
	for range 4 {
		stuck = append(stuck, strict.submit(b, brokerapi.Acks_QUORUM, batch(0, 0, string(randomBytes(7<<20)))))
	}
	for _, receipt := range stuck {
		f.Until("the write is refused", func() bool { return len(receipt) > 0 })
		if (<-receipt).Error == nil {
			t.Fatal("a write was acknowledged without its quorum")
		}
	}
	f.store(b, batch(0, 0, string(randomBytes(7<<20))))
	f.Net.Heal()
	strict.store(b, batch(0, 0, "b"))
	strict.wantValues("a", "b")
}

func TestDeposedOwnerConfirmsNeitherItsEndNorItsSequences(t *testing.T) {
	f := start(t, config{Brokers: 2, ShortTimeouts: true}, client.TopicSettings{})
	old := f.owner()
	id := f.issueProducer(old)
	f.store(old, batch(id, 0, "a"))
	f.Cut(old, f.Nodes()...)
	next := f.owner(old)
	f.store(next, batch(id, 1, "b"))

	receipt := f.submit(old, brokerapi.Acks_QUORUM, batch(id, 2, "c"))
	if got := f.seek(old, nil); got.Error == nil {
		t.Fatalf("the old owner says that the partition ends at %d", got.EndOffset)
	}
	if err := (<-receipt).Error; err == nil || err.Code == brokerapi.ErrorCode_OUT_OF_SEQUENCE {
		t.Fatalf("the old owner answered a producer's next batch with %v", err)
	}
	if got := testkit.Must(f.Client(old, next).Offsets(t.Context(), "orders"))(t); got[0].End != 2 {
		t.Fatalf("a client that asks the old owner first got %v", got)
	}
	f.Net.Heal()
}
