package guarantees_test

import (
	"fmt"
	"slices"
	"testing"

	"github.com/quire-mq/quire/broker"
	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/testkit"
)

func (f fixture) truncate(before client.Position) client.Offsets {
	f.t.Helper()
	return testkit.Must(f.Client().TruncateTopic(f.t.Context(), f.topic.Name, before, 0))(f.t)[0]
}

// awaitErased waits until no ledger has an offset below one.
func (f fixture) awaitErased(offset int64) {
	f.t.Helper()
	f.Until("no ledger has the truncated messages", func() bool {
		chain := f.Chain(f.topic, 0)
		return !slices.ContainsFunc(chain, func(l *metaapi.Ledger) bool {
			return l.Extent == nil && l.OffsetLimit-1<<32 < offset || l.Extent != nil && l.Extent.FirstOffset < offset
		})
	})
}

func TestATruncationHoldsAtOnceAndLeavesNoLedgerWithWhatItDropped(t *testing.T) {
	f := start(t, config{Brokers: 2}, client.TopicSettings{})
	b := f.owner()
	f.store(b, batch(0, 0, "a", "b"))
	f.store(b, batch(0, 0, "c", "d", "e"))
	if held := f.truncate(client.AtOffset(3)); held.Start != 3 || held.End != 5 {
		t.Errorf("the partition holds %+v", held)
	}
	f.wantReading("3:d", "4:e")
	fetched := testkit.Must(b.BrokerAPI().Fetch(t.Context(), f.fetchRequest(2, 0)))(t).Results[0]
	if g := fetched.Gap; g == nil || g.Reason != brokerapi.GapReason_EXPIRED || g.NextOffset != 3 {
		t.Errorf("fetched %v", fetched)
	}
	if held := f.truncate(client.AtOffset(1)); held.Start != 3 {
		t.Errorf("an earlier offset left %+v", held)
	}
	wantIs(t, errorOf(f.Client().TruncateTopic(t.Context(), f.topic.Name, client.AtOffset(6))), client.ErrOffsetOutOfRange)
	past := []*brokerapi.PartitionOffset{{Offset: 6}}
	wantCode(t, errorOf(b.BrokerAPI().TruncateTopic(t.Context(), f.topic.Name, 0, past)), brokerapi.ErrorCode_OFFSET_OUT_OF_RANGE, "ends at offset 5")

	f.awaitErased(3)
	b.Kill()
	f.store(f.owner(b), batch(0, 0, "f"))
	f.wantReading("3:d", "4:e", "5:f")
	f.truncate(client.Latest())
	f.awaitErased(6)
	f.wantOffset(f.produce(f.owner(), batch(0, 0, "g")), 6)
	f.wantReading("6:g")
	f.AwaitHealthy()
}

func TestAQueueRunsNoTruncatedJobThatItHadRead(t *testing.T) {
	f := start(t, config{}, client.TopicSettings{})
	testkit.Must(f.Client().CreateQueue(t.Context(), "q", client.QueueSettings{Topic: f.topic.Name}))(t)
	f.store(f.owner(), batch(0, 0, "a", "b", "c"))
	peek := &brokerapi.LeaseRequest{Queue: "q", Worker: "w", Peek: true, WaitMs: 30_000}
	testkit.Must(f.owner().BrokerAPI().Lease(t.Context(), peek))(t)
	f.truncate(client.AtOffset(2))
	if values := f.workAll("q", 1); !slices.Equal(values, []string{"c"}) || f.awaitEmptyQueue("q").Skipped != 2 {
		t.Errorf("the queue ran %q, or did not skip two", values)
	}
}

func TestARestoreFindsWhatATruncationKept(t *testing.T) {
	f := start(t, config{}, client.TopicSettings{})
	f.store(f.owner(), batch(0, 0, "a", "b", "c"))
	backup := f.backup()
	f.truncate(client.AtOffset(2))
	f.awaitErased(2)
	f.awaitDeletions()
	f.Metastores[0].Kill()
	f.restore(f.Metastores[0], backup)
	f.awaitEra(1)
	f.wantReading("2:c", fmt.Sprint("restored 3-", secondEra))
}

func TestAnOutputThatALaterTruncationOvertakesIsDeleted(t *testing.T) {
	f := start(t, config{Broker: broker.Config{LedgerSize: paddedSize}}, client.TopicSettings{})
	f.storeAndRoll(batch(0, 0, padded("a"), "secret"))
	f.store(f.owner(), batch(0, 0, "kept"))
	input := f.Chain(f.topic, 0)[0].ID

	release := f.holdOutput(func() { f.truncate(client.AtOffset(1)) })
	output := f.output().ID
	f.truncate(client.AtOffset(2))
	f.Until("the input is trimmed", func() bool { return f.State().Ledger(input) == nil })
	release()
	f.Until("the output is deleted", func() bool { return f.State().Ledger(output) == nil })
}

func TestATruncationHoldsOnAnOwnerThatIsCutOffFromTheMetastore(t *testing.T) {
	f := start(t, config{Brokers: 2}, client.TopicSettings{})
	owner := f.owner()
	f.store(owner, batch(0, 0, "a"))
	f.store(owner, batch(0, 0, "b"))
	other := f.otherBroker(owner)
	// Its heartbeats still arrive, so it stays the owner for a while.
	f.Net.Cut(f.Metastores[0].Host, owner.Host)
	f.Await("the topic is truncated", func() error {
		return errorOf(other.BrokerAPI().TruncateTopic(t.Context(), f.topic.Name, f.topic.ID, []*brokerapi.PartitionOffset{{Offset: 1}}))
	})
	if offsets := f.fetchedOffsets(other, 0); slices.Contains(offsets, 0) {
		t.Errorf("after a truncation to offset 1 has returned, a fetch gives offsets %v", offsets)
	}
}

func TestATruncationHoldsOnADeposedOwnerThatIsCutOff(t *testing.T) {
	t.Parallel()
	for name, isolate := range map[string]func(f fixture, old, next *node){
		"from every node": func(f fixture, old, next *node) {
			f.Cut(old, f.Nodes()...)
			f.depose(next)
		},
		// Its bookies confirm it until long after its epoch has ended.
		"from the metastore, and fenced late": func(f fixture, old, next *node) {
			f.Cut(old, f.Metastores...)
			f.Cut(next, f.Bookies...)
			f.depose(next)
			f.Until("the old owner is disconnected", func() bool { return old.Metric("quire_broker_metastore_reachable") == 0 })
			f.Until("the old owner serves", func() bool { return len(f.fetchedOffsets(old, 0)) > 0 })
			f.Cut(old, f.Bookies...)
			for _, bookie := range f.Bookies {
				f.Net.HealLink(next.Host, bookie.Host)
				f.Net.HealLink(bookie.Host, next.Host)
			}
		},
	} {
		t.Run(name, func(t *testing.T) {
			f := start(t, config{Brokers: 2, ShortTimeouts: true}, client.TopicSettings{})
			old := f.owner()
			next := f.otherBroker(old)
			f.store(old, batch(0, 0, "a", "b"))
			isolate(f, old, next)
			f.Await("the topic is truncated", func() error {
				before := []*brokerapi.PartitionOffset{{Offset: 1}}
				return errorOf(next.BrokerAPI().TruncateTopic(t.Context(), f.topic.Name, f.topic.ID, before))
			})
			if offsets := f.fetchedOffsets(old, 0); len(offsets) > 0 {
				t.Errorf("after a truncation to offset 1 has returned, the old owner gives offsets %v", offsets)
			}
			f.Net.Heal()
		})
	}
}

func TestAnOwnerServesReadsWithoutTheMetastoreWhileItsBookiesConfirmIt(t *testing.T) {
	f := start(t, config{ShortTimeouts: true}, client.TopicSettings{})
	b := f.owner()
	f.store(b, batch(0, 0, "a"))
	f.Metastores[0].Kill()
	f.Until("the broker is disconnected", func() bool { return b.Metric("quire_broker_metastore_reachable") == 0 })
	if offsets := f.fetchedOffsets(b, 0); len(offsets) != 1 {
		t.Errorf("a fetch gives offsets %v", offsets)
	}
	f.Kill(f.Bookies...)
	f.Until("the lease has ended", func() bool { return len(f.fetchedOffsets(b, 0)) == 0 })
}

func TestAFetchGivesNoTruncatedMessageOfABatchThatWasCut(t *testing.T) {
	f := start(t, config{}, client.TopicSettings{})
	b := f.owner()
	f.store(b, batch(0, 0, "a", "b", "c"))
	f.truncate(client.AtOffset(1))
	f.awaitErased(1)
	// The next rewrite is not due for five minutes.
	f.truncate(client.AtOffset(2))
	if offsets := f.fetchedOffsets(b, 2); !slices.Equal(offsets, []int64{2}) {
		t.Errorf("after a truncation to offset 2 has returned, a fetch gives offsets %v", offsets)
	}
}
