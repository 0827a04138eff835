package guarantees_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/quire-mq/quire/bookie"
	"github.com/quire-mq/quire/broker"
	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
)

func TestAcknowledgedMessagesSurvivePowerLossOnEveryNode(t *testing.T) {
	t.Parallel()
	for seed := range uint64(3) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			f := start(t, config{Metastores: 3, Brokers: 2, Broker: smallLedgers, Seed: seed}, client.TopicSettings{Partitions: 3})
			load := f.StartLoad(f.topic)
			for range 2 {
				for _, n := range slices.Concat(f.Bookies, f.Brokers, f.Metastores) {
					n.CutPower()
				}
				f.StartAll()
				load.AwaitProgress()
			}
			load.Verify()
		})
	}
}

func TestLedgerRollsByAgeOnlyIfItHasMessages(t *testing.T) {
	f := start(t, config{Broker: broker.Config{LedgerAge: 50 * time.Millisecond}}, client.TopicSettings{Partitions: 2})
	idle := f.Chain(f.topic, 1)[0]
	for i := range 3 {
		f.store(f.Brokers[0], batch(0, 0, "m"))
		f.Until("the ledger is closed on all its bookies", func() bool {
			chain := f.Chain(f.topic, 0)
			return len(chain) == i+2 && wholeCopies(chain[i]) == 3
		})
	}
	if chain := f.Chain(f.topic, 1); len(chain) != 1 || chain[0].ID != idle.ID {
		t.Fatalf("the idle partition's chain is %v", chain)
	}
}

func TestWritesAndTakeoversGoOnWithOneOfThreeBookiesDown(t *testing.T) {
	f := start(t, config{Brokers: 2, Broker: smallLedgers}, client.TopicSettings{Partitions: 2})
	load := f.StartLoad(f.topic)
	f.Bookies[0].Kill()
	load.AwaitProgress()
	f.owner().Kill()
	load.AwaitProgress()

	f.Bookies[0].Start()
	f.Until("the write set is full again", func() bool {
		chain := f.Chain(f.topic, 0)
		return len(chain[len(chain)-1].WriteSet) == 3
	})
	load.Verify()
}

func TestReadsFallBackToAnyReplica(t *testing.T) {
	f := start(t, config{}, client.TopicSettings{})
	b := f.Brokers[0]
	f.wantOffset(<-f.submit(b, brokerapi.Acks_ALL, batch(0, 0, "a")), 0)
	b.Stop()
	b.Start().AwaitReady()
	f.owner()
	for i := range f.Bookies {
		f.Cut(b, f.Bookies[i])
		f.Bookies[(i+1)%3].Kill()
		f.wantValues("a")
		f.Net.Heal()
		f.StartAll()
	}
}

func TestDelayedAppendIsNotAcknowledgedPastTheRecoveredEnd(t *testing.T) {
	t.Parallel()
	// Recovery fences the first two bookies, and never reaches the third.
	for name, reached := range map[string][]int{"both fenced": {0, 1}, "one not fenced": {1, 2}} {
		t.Run(name, func(t *testing.T) {
			f := start(t, config{Brokers: 2}, client.TopicSettings{})
			old := f.owner()
			next := f.otherBroker(old)
			f.wantOffset(<-f.submit(old, brokerapi.Acks_ALL, batch(0, 0, "a")), 0)
			f.Cut(next, f.Bookies[2])
			f.Cut(old, f.Metastores...)
			f.cutRequests(old, f.Bookies...)
			delayed := f.submit(old, brokerapi.Acks_QUORUM, batch(0, 0, padded("late")))
			f.AwaitHeld(old, f.Bookies[2], paddedSize)
			f.depose(next)
			f.store(next, batch(0, 0, "b"))

			for _, i := range reached {
				f.Net.HealLink(old.Host, f.Bookies[i].Host)
			}
			if receipt := <-delayed; receipt.Error == nil {
				t.Fatalf("the old owner acknowledged offset %d", receipt.Offset)
			}
			f.Net.Heal()
			f.wantValues("a", "b")
		})
	}
}

func TestRecoveryCopiesAnEntryThatOneBookieHasBeforeServingIt(t *testing.T) {
	// Repair is all but stopped, so that it cannot do recovery's work.
	f := start(t, config{Brokers: 2, Bookie: bookie.Config{RepairRate: 1}}, client.TopicSettings{})
	old := f.owner()
	next := f.otherBroker(old)
	f.wantOffset(<-f.submit(old, brokerapi.Acks_ALL, batch(0, 0, "a")), 0)
	f.cutRequests(old, f.Bookies[1:]...)
	f.submit(old, brokerapi.Acks_QUORUM, batch(0, 0, "b"))
	f.awaitLength(3, f.Bookies[0])
	// Recovery cannot do without the first bookie's answer, which is the longest.
	f.Cut(next, f.Bookies[2])
	old.Kill()
	f.owner()
	if first := f.Chain(f.topic, 0)[0]; wholeCopies(first) < 2 {
		t.Fatalf("the ledger was closed as %v", first)
	}
	f.Bookies[0].Kill()
	f.wantValues("a", "b")
}

func TestRecoveryUsesASpareWhenTooFewOfTheWriteSetAreUp(t *testing.T) {
	f := start(t, config{Brokers: 2}, client.TopicSettings{Replicas: 2, Quorum: 2})
	old := f.owner()
	f.store(old, batch(0, 0, "a"))
	members := slices.DeleteFunc(slices.Clone(f.Bookies), func(b *node) bool {
		return !slices.ContainsFunc(f.Chain(f.topic, 0)[0].WriteSet, func(m *metaapi.Member) bool { return m.Bookie == b.Record().ID })
	})
	old.Kill()
	members[0].Kill()
	f.store(f.owner(), batch(0, 0, "b"))

	members[1].Kill()
	f.wantValues("a", "b")
}

func TestTakeoverFinishesWhileOneBookieHangs(t *testing.T) {
	f := start(t, config{Brokers: 2}, client.TopicSettings{})
	old := f.owner()
	f.store(old, batch(0, 0, "a"))
	// It answers pings and heartbeats, and never finishes a sync.
	hold := f.Bookies[0].Disk.HoldSyncs("")
	defer hold.Release()
	f.store(old, batch(0, 0, "b"))
	<-hold.Reached()
	old.Kill()
	f.store(f.owner(), batch(0, 0, "c"))
	f.wantValues("a", "b", "c")
}

func TestRecoveryWaitsForTheOtherHolderWhenOneIsWiped(t *testing.T) {
	f := start(t, config{Brokers: 2}, client.TopicSettings{})
	old := f.owner()
	next := f.otherBroker(old)
	f.cutRequests(old, f.Bookies[2])
	f.store(old, batch(0, 0, "a"))
	f.Cut(next, f.Bookies...)
	old.Kill()
	f.Bookies[0].Kill()
	f.Bookies[1].Kill()
	f.Bookies[1].Wipe()
	f.Bookies[1].Start().AwaitReady()
	f.Net.Heal()

	f.Await("the new owner says what it waits for", func() error {
		if got := f.seek(next, nil); got.Error == nil {
			t.Fatalf("the partition is served, up to offset %d, without its only holder", got.EndOffset)
		} else if !strings.Contains(got.Error.Message, f.Bookies[0].Addr()) {
			return got.Error
		}
		return nil
	})
	f.Bookies[0].Start()
	f.wantValues("a")
}

func TestLossOfTheOnlyCopyIsAGapAndReusesNoOffset(t *testing.T) {
	f := start(t, config{Bookies: 1}, client.TopicSettings{Replicas: 1})
	b, bookie := f.Brokers[0], f.Bookies[0]
	for i := range 4 {
		f.store(b, batch(0, 0, padded(fmt.Sprint(i))))
	}
	b.Kill()
	bookie.Kill()
	f.shortenSegments(bookie, 2*paddedSize+paddedSize/2)
	f.StartAll()
	after := f.store(b, batch(0, 0, "after"))

	if after < 4 {
		t.Fatalf("offset %d was used again", after)
	}
	f.wantReading("0:0", "1:1", fmt.Sprint("lost 2-", after), fmt.Sprint(after, ":after"))
}

func TestNothingIsAcknowledgedBeforeItIsSynced(t *testing.T) {
	f := start(t, config{ShortTimeouts: true}, client.TopicSettings{})
	b := f.Brokers[0]
	f.wantOffset(<-f.submit(b, brokerapi.Acks_ALL, batch(0, 0, "a")), 0)
	for _, bookie := range f.Bookies[1:] {
		defer bookie.Disk.HoldSyncs("").Release()
	}
	// The writer gives up on the two bookies, and no later ledger can start without one.
	if receipt := f.produce(b, batch(0, 0, "b")); receipt.Error == nil {
		t.Fatalf("offset %d was acknowledged while only one bookie could sync", receipt.Offset)
	}
}
