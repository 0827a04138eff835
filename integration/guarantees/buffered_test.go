package guarantees_test

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/testkit"
)

// bufferedSingle is a buffered topic of one replica, which no timer syncs while a test lasts.
var bufferedSingle = client.TopicSettings{Replicas: 1, Durability: client.DurabilityBuffered, SyncInterval: time.Hour}

// holder returns the first bookie that partition 0 is written to.
func (f fixture) holder() *node {
	f.t.Helper()
	f.owner()
	addr := testkit.Must(f.Client().DescribeTopic(f.t.Context(), f.topic.Name))(f.t).Partitions[0].Bookies[0]
	return f.Bookies[slices.IndexFunc(f.Bookies, func(b *node) bool { return b.Addr() == addr })]
}

// awaitFirstSyncs waits for the two syncs that a new ledger costs a bookie: of its first
// entry, and of the journal group that records that sync.
func (f fixture) awaitFirstSyncs(bookies ...*node) {
	f.t.Helper()
	for _, b := range bookies {
		f.Until(b.Name+" has no sync to come", func() bool { return b.Metric("quire_bookie_sync_duration_seconds") >= 2 })
	}
}

func unsynced(b *node) float64 { return b.Metric("quire_bookie_unsynced_bytes") }

// wantGaps checks what describing the topic and the metric tell of partition 0.
func (f fixture) wantGaps(want ...string) {
	f.t.Helper()
	var got []string
	for _, g := range testkit.Must(f.Client().DescribeTopic(f.t.Context(), f.topic.Name))(f.t).Partitions[0].Gaps {
		got = append(got, fmt.Sprint(g.Reason, " ", g.First, "-", g.Next))
	}
	if count := f.Metastores[0].Metric("quire_metastore_gaps"); !slices.Equal(got, want) || int(count) != len(want) {
		f.t.Fatalf("the topic has the gaps %q and the metric counts %v; want %q", got, count, want)
	}
}

func TestBufferedWritesWaitForNoSyncAndOutliveEveryProcess(t *testing.T) {
	t.Parallel()
	for _, replicas := range []int{1, 3} {
		t.Run(fmt.Sprint(replicas, " replicas"), func(t *testing.T) {
			settings := bufferedSingle
			settings.Replicas = replicas
			f := start(t, config{Bookies: replicas}, settings)
			f.awaitFirstSyncs(f.Bookies...)
			var holds []func()
			for _, b := range f.Bookies {
				holds = append(holds, b.Disk.HoldSyncs("").Release)
			}
			for i, value := range []string{"a", "b"} {
				f.wantOffset(<-f.submit(f.Brokers[0], brokerapi.Acks_ALL, batch(0, 0, padded(value))), int64(i))
			}
			if bytes := unsynced(f.Bookies[0]); bytes < 2*paddedSize {
				t.Fatalf("%v bytes are unsynced", bytes)
			}
			f.Kill(f.Nodes()...)
			for _, release := range holds {
				release()
			}
			f.StartAll()
			f.store(f.Brokers[0], batch(0, 0, "c"))
			f.wantReading("0:a", "1:b", "2:c")
			f.wantGaps()
		})
	}
}

func TestBufferedTopicIsSyncedByCountSizeOrTime(t *testing.T) {
	t.Parallel()
	for name, limit := range map[string]client.TopicSettings{
		"count": {SyncCount: 4},
		"size":  {SyncBytes: 4*paddedSize - 100},
		"time":  {SyncInterval: 50 * time.Millisecond},
	} {
		t.Run(name, func(t *testing.T) {
			f := start(t, config{Bookies: 1}, bufferedSingle)
			b := f.Bookies[0]
			f.awaitFirstSyncs(b)
			f.store(f.Brokers[0], batch(0, 0, padded("a"), padded("b")))
			f.alter(limit)
			if unsynced(b) == 0 {
				t.Fatal("it was synced before its limit")
			}
			f.store(f.Brokers[0], batch(0, 0, padded("c"), padded("d")))
			if name == "time" {
				f.Until("it is synced", func() bool { return unsynced(b) == 0 })
			} else if bytes := unsynced(b); bytes != 0 {
				t.Fatalf("the limit was acknowledged with %v bytes unsynced", bytes)
			}
			b.CutPower()
			b.Start().AwaitReady()
			f.wantValues("a", "b", "c", "d")
		})
	}
}

func TestPowerCutThatErasesABufferedLedgerIsAGapAndReusesNoOffset(t *testing.T) {
	f := start(t, config{Bookies: 1}, bufferedSingle)
	b := f.Bookies[0]
	f.awaitFirstSyncs(b)
	producer := testkit.Must(f.Client().NewProducer(t.Context(), f.topic.Name, client.ProducerConfig{}))(t)
	hold := b.LoseWrites()
	testkit.Must(producer.Send(t.Context(), client.Message{Value: []byte("lost")}))(t)
	f.CutPower(f.Nodes()...)
	hold.Release()
	f.StartAll()

	after := testkit.Must(producer.Send(t.Context(), client.Message{Value: []byte("after")}))(t).Offset
	if after < 1 {
		t.Fatalf("offset %d was used again", after)
	}
	wantIs(t, producer.Close(t.Context()), client.ErrLost)
	f.wantReading(fmt.Sprint("lost 0-", after), fmt.Sprint(after, ":after"))
	f.wantGaps(fmt.Sprint("lost 0-", after))
}

func TestSingleCopyGoesOnElsewhereAndWhatItsBookieLostIsAGap(t *testing.T) {
	f := start(t, config{Bookies: 2}, bufferedSingle)
	b, owner := f.holder(), f.owner()
	f.awaitFirstSyncs(b)
	f.store(owner, batch(0, 0, "kept"))
	hold := b.LoseWrites()
	f.store(owner, batch(0, 0, "lost", "lost"))
	b.Kill()
	hold.Release()
	f.wantOffset(f.produce(owner, batch(0, 0, "after")), 3)

	b.Start().AwaitReady()
	f.awaitCount("lost_entries_total")
	f.AwaitHealthy()
	f.wantGaps("lost 1-3")
	f.wantReading("0:kept", "lost 1-3", "3:after")
}

func TestPowerCutOnOneOfThreeBufferedCopiesLosesNothing(t *testing.T) {
	settings := bufferedSingle
	settings.Replicas = 3
	f := start(t, config{}, settings)
	f.awaitFirstSyncs(f.Bookies...)
	hold := f.Bookies[0].LoseWrites()
	f.wantOffset(<-f.submit(f.Brokers[0], brokerapi.Acks_ALL, batch(0, 0, "a")), 0)
	f.CutPower(f.Brokers[0], f.Bookies[0])
	hold.Release()
	f.StartAll()
	f.store(f.Brokers[0], batch(0, 0, "b"))
	f.wantReading("0:a", "1:b")
	f.awaitWhole(1, f.Bookies...)
}

func TestBufferedLedgerIsSyncedWhenItIsClosed(t *testing.T) {
	f := start(t, config{Bookies: 1}, bufferedSingle)
	b := f.Bookies[0]
	f.awaitFirstSyncs(b)
	f.store(f.Brokers[0], batch(0, 0, "a"))
	f.Brokers[0].Stop()
	if l := f.closedLedgers()[0]; unsynced(b) != 0 || wholeCopies(l) != 1 {
		t.Fatalf("%v bytes are unsynced, and the ledger has the copies %v", unsynced(b), l.Copies)
	}
	b.CutPower()
	f.StartAll()
	f.wantReading("0:a")
}

func TestSyncedTopicKeepsItsGuaranteeBesideABufferedOne(t *testing.T) {
	f := start(t, config{Bookies: 1}, client.TopicSettings{Replicas: 1})
	logs := fixture{f.Cluster, t, f.CreateTopic("logs", bufferedSingle)}
	var want []string
	for i := range 20 {
		logs.store(f.Brokers[0], batch(0, 0, padded("log")))
		f.store(f.Brokers[0], batch(0, 0, "order"))
		want = append(want, fmt.Sprint(i, ":order"))
	}
	logs.store(f.Brokers[0], batch(0, 0, padded("log")))
	f.CutPower(f.Nodes()...)
	f.StartAll()
	f.store(f.Brokers[0], batch(0, 0, "after"))
	f.wantReading(append(want, "20:after")...)
}

func TestDurabilityChangesWhileATopicIsWritten(t *testing.T) {
	f := start(t, config{Bookies: 1}, bufferedSingle)
	b := f.Bookies[0]
	f.awaitFirstSyncs(b)
	f.store(f.Brokers[0], batch(0, 0, "a"))
	f.alter(client.TopicSettings{Durability: client.DurabilitySynced})
	f.store(f.Brokers[0], batch(0, 0, "b"))
	if bytes := unsynced(b); bytes != 0 {
		t.Fatalf("%v bytes are unsynced", bytes)
	}
	f.Until("no open ledger is buffered", func() bool {
		return !slices.ContainsFunc(f.Chain(f.topic, 0), func(l *metaapi.Ledger) bool { return l.Buffered && l.Extent == nil })
	})
	f.CutPower(f.Nodes()...)
	f.StartAll()
	f.store(f.Brokers[0], batch(0, 0, "c"))
	f.wantReading("0:a", "1:b", "2:c")

	_, err := f.Client().AlterTopic(t.Context(), f.topic.Name, client.TopicSettings{SyncCount: 5})
	wantIs(t, err, client.ErrInvalid)
	got := testkit.Must(f.Client().AlterTopic(t.Context(), f.topic.Name, client.TopicSettings{Durability: client.DurabilityBuffered}))(t)
	if got.SyncInterval != time.Second || got.SyncCount != client.Unlimited || got.SyncBytes != client.Unlimited {
		t.Fatalf("the settings are %+v", got.TopicSettings)
	}
}
