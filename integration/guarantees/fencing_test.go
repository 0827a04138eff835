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
)

// sleeper is an owner that has been deposed without knowing it, with an append
// on its way to every bookie.
type sleeper struct {
	*node
	receipt <-chan *brokerapi.Receipt
}

// wake delivers the append, which must not be acknowledged.
func (f fixture) wake(s sleeper) {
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
	f.mute(old, f.Bookies...)
	s := sleeper{old, f.submit(old, brokerapi.Acks_QUORUM, batch(0, 0, bulky("late")))}
	f.AwaitHeld(old, f.Bookies[0], bulkySize)
	// The ledger has no messages, so the next owner trims it.
	f.depose(f.otherBroker(old))
	f.Until("the ledger is deleted everywhere", func() bool { return f.State().Ledger(stale.ID) == nil && f.metadataSize() == 1 })

	for _, b := range f.Bookies {
		wantRefusal(t, f.append(b, stale, 0), bookieapi.Code_BELOW_FLOOR, bookieapi.Code_FENCED)
	}
	f.wake(s)
	f.wantValues()
}

func TestEntryCopiedByRecoveryIsNotConfirmedToItsOldWriter(t *testing.T) {
	f := start(t, config{Brokers: 2}, client.TopicSettings{})
	old := f.owner()
	next := f.otherBroker(old)
	f.mute(old, f.Bookies[1:]...)
	stale := f.Chain(f.topic, 0)[0]
	f.Cut(old, f.Metastores...)
	s := sleeper{old, f.submit(old, brokerapi.Acks_QUORUM, batch(0, 0, "a"))}
	f.awaitLength(2, f.Bookies[0])
	f.Cut(next, f.Bookies[2])
	f.depose(next)
	f.store(next, batch(0, 0, "b"))

	wantRefusal(t, f.append(f.Bookies[1], stale, 1), bookieapi.Code_FENCED)
	// The third bookie was never fenced, and would make a true quorum with the first.
	f.Bookies[2].Kill()
	f.wake(s)
	f.wantValues("a", "b")
}

func TestRestartedBookieStillRefusesAFencedLedger(t *testing.T) {
	f := start(t, config{}, client.TopicSettings{})
	b := f.Bookies[0]
	f.awaitLength(1, b)
	l, record := f.Chain(f.topic, 0)[0], b.Record()
	must(b.BookieAPI().Fence(t.Context(), &bookieapi.FenceRequest{Bookie: record.ID, Run: record.Run, Ledger: l.ID}))(t)
	b.CutPower()
	b.Start().AwaitReady()
	wantRefusal(t, f.append(b, l, 1), bookieapi.Code_WRONG_RUN)
}

func TestRecoveryFinishesWhenTheLongestAnswerIsUnreadable(t *testing.T) {
	f := start(t, config{Brokers: 2}, client.TopicSettings{})
	old := f.owner()
	next := f.otherBroker(old)
	f.wantOffset(<-f.submit(old, brokerapi.Acks_ALL, batch(0, 0, "a")), 0)
	f.mute(old, f.Bookies[1:]...)
	f.submit(old, brokerapi.Acks_QUORUM, batch(0, 0, bulky("unreadable")))
	f.awaitLength(3, f.Bookies[0])
	if err := f.Bookies[0].Disk.FlipBit(f.segments(f.Bookies[0])[0], 8*bulkySize/2); err != nil {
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
	f := start(t, config{Broker: broker.Config{LedgerSize: bulkySize}}, client.TopicSettings{})
	b := f.Brokers[0]
	// The close of the first ledger waits for this bookie, so the next is written meanwhile.
	f.mute(b, f.Bookies[2])
	f.store(b, batch(0, 0, bulky("lost")))
	f.Until("the owner has rolled", func() bool { return b.Metric("quire_broker_rolls_total") > 0 })
	f.store(b, batch(0, 0, "kept"))
	b.Kill()
	first := f.Chain(f.topic, 0)[0]
	for _, holder := range f.Bookies[:2] {
		if err := holder.Disk.FlipBit(f.segments(holder)[0], 8*bulkySize/2); err != nil {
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
	f := startAlone(t, config{}, client.TopicSettings{})
	b, slow := f.Brokers[0], f.Bookies[2]
	f.awaitLength(1, slow)
	hold := slow.Disk.HoldSyncs("")
	defer hold.Release()
	value := batch(0, 0, string(noise(1<<20)))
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
	f := start(t, config{Broker: broker.Config{LedgerSize: bulkySize}}, client.TopicSettings{})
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

	unanswered("the roll commits", func() { f.store(b, batch(0, 0, bulky("a"))) },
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
