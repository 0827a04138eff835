package guarantees_test

import (
	"context"
	"fmt"
	"io"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/quire-mq/quire/broker"
	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/disk/disktest"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/record"
	"github.com/quire-mq/quire/internal/testkit"
)

var compacted = client.TopicSettings{Compact: true}

// keyed builds a batch. A value's key is its first letter, and a letter by itself is a tombstone.
func keyed(values ...string) record.Batch {
	var builder record.Builder
	for _, value := range values {
		r := record.Record{Key: []byte(value[:1]), Timestamp: 1}
		if len(value) > 1 {
			r.Value = []byte(value)
		}
		builder.Add(r)
	}
	return builder.Build(record.Uncompressed)
}

func (f fixture) compact() {
	f.t.Helper()
	f.check(f.Client().CompactTopic(f.t.Context(), f.topic.Name))
}

func (f fixture) output() *metaapi.Ledger {
	return f.State().Output(meta.PartitionKey{Topic: f.topic.ID})
}

// fetchedOffsets returns the offsets of all the messages in the answer to one fetch.
func (f fixture) fetchedOffsets(b *node, from int64) (offsets []int64) {
	f.t.Helper()
	for _, result := range testkit.Must(b.BrokerAPI().Fetch(f.t.Context(), f.fetchRequest(from, 0)))(f.t).Results {
		for _, stored := range result.Batches {
			for r, err := range record.Batch(stored.Batch).Records() {
				f.check(err)
				offsets = append(offsets, r.Offset)
			}
		}
	}
	return offsets
}

// holdOutput calls begin, and returns once the rewrite that this starts has written to a bookie, which cannot sync.
func (f fixture) holdOutput(begin func()) (release func()) {
	f.t.Helper()
	var holds []*disktest.Hold
	for _, bookie := range f.Bookies {
		holds = append(holds, bookie.Disk.HoldSyncs(""))
	}
	begin()
	f.Until("the output is being written", func() bool {
		select {
		case <-holds[0].Reached():
			return f.output() != nil
		default:
			return false
		}
	})
	return func() {
		for _, hold := range holds {
			hold.Release()
		}
	}
}

// storeAndRoll stores a batch that fills its ledger, and waits until that is closed.
func (f fixture) storeAndRoll(b record.Batch) {
	f.t.Helper()
	offset := f.store(f.owner(), b)
	f.Until("the ledger is closed", func() bool {
		return f.State().Partition(meta.PartitionKey{Topic: f.topic.ID}).NextOffset > offset
	})
}

// awaitDeletions waits until the bookies have carried out every tombstone.
func (f fixture) awaitDeletions() {
	f.t.Helper()
	f.Until("the inputs are deleted", func() bool {
		s := f.State()
		return !slices.ContainsFunc(s.Nodes(metaapi.Role_BOOKIE), func(n *metaapi.Node) bool { return s.TombstoneCount(n.ID) > 0 })
	})
}

func TestCompactionKeepsEachKeysLastMessageAtItsOffset(t *testing.T) {
	f := start(t, config{Brokers: 2}, compacted)
	b := f.owner()
	f.store(b, keyed("a1", "b1", "a2", "c1", "d1"))
	f.store(b, keyed("b2", "c2"))
	f.store(b, keyed("b3", "c"))
	before := f.ReadAll(f.topic)
	f.compact()
	want := []string{"2:a2", "4:d1", "7:b3", "8:"}
	f.wantReading(want...)
	for _, m := range f.ReadAll(f.topic) {
		if was := before[m.Offset]; !m.AppendTime.Equal(was.AppendTime) || !m.Timestamp.Equal(was.Timestamp) {
			t.Errorf("%+v was %+v", m, was)
		}
	}
	for from, lag := range []int64{4, 4, 4, 3, 3, 2, 2, 2, 1, 0} {
		f.wantLag(int64(from), lag)
	}
	f.wantLast(3, "d1", "b3", "")

	b.Kill()
	f.store(f.owner(b), keyed("a3"))
	f.compact()
	f.wantReading(append(want[1:], "9:a3")...)
	if d := testkit.Must(f.Client().DescribeTopic(t.Context(), f.topic.Name))(t); len(d.Partitions[0].Gaps) > 0 || d.Topic.Retention != client.Forever {
		t.Errorf("the topic is described as %+v", d)
	}
}

func TestATombstoneIsKeptForItsRetentionFromWhenItsKeyWasCompacted(t *testing.T) {
	const retention = 2 * time.Second
	f := start(t, config{}, client.TopicSettings{Compact: true, TombstoneRetention: retention})
	b := f.owner()
	f.store(b, keyed("a1", "b1", "b"))
	began := time.Now()
	f.compact()
	f.store(b, keyed("a"))
	f.Until("both tombstones are gone", func() bool {
		f.compact()
		held := f.ReadAll(f.topic)
		if len(held) < 2 && time.Since(began) < retention {
			t.Fatalf("after %v the topic holds %+v", time.Since(began), held)
		}
		return len(held) == 0
	})

	// Only removed offsets are left, and nobody takes them for a loss or waits for them.
	f.wantReading()
	f.wantLag(0, 0)
	cl := f.Client()
	consumer := testkit.Must(cl.NewConsumer(t.Context(), client.ConsumerConfig{Group: "g", Topics: []string{f.topic.Name}, UntilEnd: true}))(t)
	wantIs(t, errorOf(consumer.Next(t.Context())), io.EOF)
	f.check(consumer.Close())
	if p := testkit.Must(cl.DescribeGroup(t.Context(), "g"))(t).Partitions[0]; p.Committed != 4 || p.Skipped != 0 {
		t.Errorf("the group has %+v", p)
	}
	received := testkit.Must(b.BrokerAPI().Receive(t.Context(), f.fetchRequest(0, 0)))(t)[0]
	if received.Gap != nil || received.NextOffset == 0 {
		t.Errorf("received %v", received)
	}
	f.wantOffset(f.produce(b, keyed("c1")), 4)
	f.wantReading("4:c1")
}

func TestATopicIsCompactedAtItsIntervalUnasked(t *testing.T) {
	f := start(t, config{}, client.TopicSettings{})
	f.store(f.owner(), batch(0, 0, "no key"))
	f.store(f.owner(), keyed("a1", "a2"))
	f.alter(client.TopicSettings{Compact: true, CompactInterval: time.Second})
	f.Until("the topic is compacted", func() bool { return len(f.ReadAll(f.topic)) == 2 })
	f.wantReading("0:no key", "2:a2")
}

func TestAConsumerEndsAtAnEndThatCompactionHasRemoved(t *testing.T) {
	f := start(t, config{}, compacted)
	f.store(f.owner(), keyed("a1", "b1"))
	cfg := client.ConsumerConfig{Group: "g", Topics: []string{f.topic.Name}, UntilEnd: true}
	consumer := testkit.Must(f.Client().NewConsumer(t.Context(), cfg))(t)
	f.store(f.owner(), keyed("b2"))
	f.compact()
	if m := testkit.Must(consumer.Next(t.Context()))(t); m.Offset != 0 {
		t.Errorf("got %+v", m)
	}
	wantIs(t, errorOf(consumer.Next(t.Context())), io.EOF)
	f.check(consumer.Close())
}

func TestWhatCompactionCannotHonourIsRefused(t *testing.T) {
	f := start(t, config{}, compacted)
	ctx, cl := t.Context(), f.Client()
	f.store(f.owner(), keyed("a1"))
	wantCode(t, f.produce(f.owner(), batch(0, 0, "no key")).Error, brokerapi.ErrorCode_INVALID, "needs a key")
	producer := testkit.Must(cl.NewProducer(ctx, f.topic.Name, client.ProducerConfig{}))(t)
	wantErrorText(t, errorOf(producer.Send(ctx, client.Message{Value: []byte("no key")})), "needs a key")
	wantErrorText(t, errorOf(cl.ResizeTopic(ctx, f.topic.Name, 2)), "is compacted")

	plain := f.CreateTopic("plain", client.TopicSettings{})
	wantErrorText(t, cl.CompactTopic(ctx, plain.Name), "is not compacted")
	wantErrorText(t, errorOf(cl.AlterTopic(ctx, plain.Name, client.TopicSettings{CompactInterval: time.Hour})), "only a compacted topic")
	wantErrorText(t, errorOf(cl.CreateQueue(ctx, "q", client.QueueSettings{Topic: plain.Name, DeadLetter: f.topic.Name})), "is compacted")
	testkit.Must(cl.CreateQueue(ctx, "q", client.QueueSettings{Topic: plain.Name}))(t)
	wantErrorText(t, errorOf(cl.AlterTopic(ctx, "q.dead", compacted)), "dead letters")

	testkit.Must(cl.StopCompaction(ctx, f.topic.Name))(t)
	testkit.Must(producer.Send(ctx, client.Message{Value: []byte("no key")}))(t)
	f.check(producer.Close(ctx))
	testkit.Must(cl.ResizeTopic(ctx, f.topic.Name, 2))(t)
	wantErrorText(t, errorOf(cl.AlterTopic(ctx, f.topic.Name, compacted)), "before a resize")
	testkit.Must(cl.TruncateTopic(ctx, f.topic.Name, client.Latest()))(t)
	f.alter(compacted)
}

// workAll acks a queue's jobs until it has had so many, and returns their values.
func (f fixture) workAll(queue string, count int) (values []string) {
	f.t.Helper()
	ctx, stop := context.WithCancel(f.t.Context())
	defer stop()
	cfg := client.WorkerConfig{Concurrency: 1, OnSettled: func(job client.Job, _, _ error) {
		if values = append(values, string(job.Value)); len(values) == count {
			stop()
		}
	}}
	wantIs(f.t, f.Client().Work(ctx, queue, cfg, func(context.Context, client.Job) error { return nil }), context.Canceled)
	slices.Sort(values)
	return values
}

func (f fixture) awaitEmptyQueue(queue string) (d client.QueueDescription) {
	f.t.Helper()
	cl := f.Client()
	f.Until("the queue is empty", func() bool {
		d = testkit.Must(cl.DescribeQueue(f.t.Context(), queue))(f.t)
		return d.Ready+d.Leased+d.Waiting == 0 && f.State().QueueFloor(meta.PartitionKey{Topic: f.topic.ID}) >= f.seek(f.owner(), nil).EndOffset
	})
	return d
}

func TestCompactionWaitsForAQueueAndALaterQueueSkipsNothing(t *testing.T) {
	f := start(t, config{}, client.TopicSettings{Compact: true, CompactInterval: time.Second})
	ctx, cl := t.Context(), f.Client()
	settings := client.QueueSettings{Topic: f.topic.Name, Ordered: true}
	testkit.Must(cl.CreateQueue(ctx, "first", settings))(t)
	f.store(f.owner(), keyed("a1", "b1", "a2", "c1", "a3"))
	f.Until("the ledger is closed", func() bool { return len(f.closedLedgers()) > 0 })
	wantErrorText(t, cl.CompactTopic(ctx, f.topic.Name), `queue "first" has yet to finish offset 0`)
	if values := f.workAll("first", 5); len(values) != 5 {
		t.Errorf("the queue ran %q", values)
	}
	f.Until("the topic is compacted", func() bool { return len(f.ReadAll(f.topic)) == 3 })

	testkit.Must(cl.CreateQueue(ctx, "later", settings))(t)
	if values := f.workAll("later", 3); !slices.Equal(values, []string{"a3", "b1", "c1"}) || f.awaitEmptyQueue("later").Skipped != 0 {
		t.Errorf("the later queue ran %q, or skipped some", values)
	}
}

func TestARetryIsRecognisedAfterItsBatchHasBeenCompactedAway(t *testing.T) {
	f := start(t, config{Brokers: 2}, compacted)
	b := f.owner()
	first := keyed("a1")
	first.SetProducer(f.issueProducer(b), 0)
	f.store(b, first)
	f.store(b, keyed("a2"))
	f.compact()
	b.Kill()
	if offset := f.store(f.owner(b), first); offset != 0 {
		t.Errorf("the retry was stored at %d", offset)
	}
	f.wantReading("1:a2")
}

// interruptCompaction starts a compaction, and returns once its output is open and cannot be synced.
func (f fixture) interruptCompaction() (release func()) {
	f.t.Helper()
	b := f.owner()
	f.store(b, keyed("a1", "b1", "a2"))
	// The queue holds the compaction back until the ledger has been rolled.
	testkit.Must(f.Client().CreateQueue(f.t.Context(), "q", client.QueueSettings{Topic: f.topic.Name}))(f.t)
	f.Propose(&metaapi.Command{WantCompaction: &metaapi.TopicOffsets{Topic: f.topic.ID, Offsets: []*metaapi.PartitionOffset{{Offset: 3}}}})
	f.Until("the ledger is closed", func() bool { return len(f.closedLedgers()) > 0 })
	f.store(b, keyed("c1"))
	return f.holdOutput(func() { f.check(f.Client().DeleteQueue(f.t.Context(), "q")) })
}

func TestAnOutputThatIsAbandonedIsDeletedAndItsInputsStay(t *testing.T) {
	t.Parallel()
	for name, interrupt := range map[string]func(fixture, func()){
		"the owner dies": func(f fixture, release func()) {
			output := f.output().ID
			f.owner().Kill()
			f.Until("the next epoch has begun", func() bool { return f.State().Ledger(output) == nil })
			release()
		},
		"the bookies lose power": func(f fixture, release func()) {
			f.CutPower(f.Bookies...)
			release()
			f.StartAll()
		},
	} {
		t.Run(name, func(t *testing.T) {
			f := start(t, config{Brokers: 2}, compacted)
			interrupt(f, f.interruptCompaction())
			f.compact()
			f.wantReading("1:b1", "2:a2", "3:c1")
			if f.output() != nil || f.Brokers[0].Running() && f.Brokers[1].Running() && f.owner().Metric("quire_broker_failed_rewrites_total") == 0 {
				t.Errorf("the output is %v, or no rewrite failed", f.output())
			}
			f.AwaitHealthy()
		})
	}
}

func TestARestoreFindsWhatWasCompactedSinceTheBackup(t *testing.T) {
	t.Parallel()
	for _, duringCompaction := range []bool{false, true} {
		t.Run(fmt.Sprint("during a compaction: ", duringCompaction), func(t *testing.T) {
			f := start(t, config{}, compacted)
			var backup string
			if duringCompaction {
				release := f.interruptCompaction()
				backup = f.backup()
				release()
				f.Until("the output has replaced its input", func() bool { return f.Chain(f.topic, 0)[0].Rewritten })
			} else {
				f.store(f.owner(), keyed("a1", "b1"))
				f.compact()
				f.store(f.owner(), keyed("a2"))
				backup = f.backup()
				f.store(f.owner(), keyed("c1"))
				f.compact()
			}
			f.awaitDeletions()
			// The second restore finds the ledgers that the first has made, too.
			for era := int64(1); era <= 2; era++ {
				f.Metastores[0].Kill()
				f.restore(f.Metastores[0], backup)
				f.awaitEra(era)
				f.AwaitHealthy()
				f.compact()
				f.wantReading("1:b1", "2:a2", "3:c1", fmt.Sprint("restored 4-", era*secondEra))
			}
		})
	}
}

// finishOutputWithoutMetastore lets an output that is held be completed, but not replace its inputs.
func (f fixture) finishOutputWithoutMetastore(owner *node, release func()) {
	f.t.Helper()
	const metric = "quire_broker_rewritten_bytes_total"
	before := owner.Metric(metric)
	f.Metastores[0].Kill()
	release()
	f.Until("the output is complete", func() bool { return owner.Metric(metric) > before })
}

// The next owner would bring back what the output lacks.
func TestAnOutputIsNotReadUntilTheMetastoreHasIt(t *testing.T) {
	f := start(t, config{}, compacted)
	b := f.owner()
	f.finishOutputWithoutMetastore(b, f.interruptCompaction())
	if offsets := f.fetchedOffsets(b, 0); !slices.Equal(offsets, []int64{0, 1, 2}) {
		t.Errorf("the first ledger has the offsets %v", offsets)
	}
	f.Metastores[0].Start()
	f.compact()
	f.wantReading("1:b1", "2:a2", "3:c1")
}

func TestARestoreInTheMiddleOfAPassKeepsAValueOfEveryKey(t *testing.T) {
	f := start(t, config{Broker: broker.Config{LedgerSize: paddedSize}}, compacted)
	b := f.owner()
	f.storeAndRoll(keyed("a1", padded("b1")))
	f.compact()
	backup := f.backup()
	// The key's next value is in a ledger that the backup does not know, and that is too large to be merged.
	f.storeAndRoll(keyed(padded("c1")))
	f.storeAndRoll(keyed(padded("a2")))
	f.store(b, keyed("d1"))

	wanted := &metaapi.TopicOffsets{Topic: f.topic.ID, Offsets: []*metaapi.PartitionOffset{{Offset: 4}}}
	release := f.holdOutput(func() { f.Propose(&metaapi.Command{WantCompaction: wanted}) })
	f.finishOutputWithoutMetastore(b, release)

	f.restore(f.Metastores[0], backup)
	f.awaitEra(1)
	f.AwaitHealthy()
	cfg := client.ReaderConfig{Topics: []string{f.topic.Name}, UntilEnd: true}
	var keys []string
	for m, err := range testkit.Must(f.Client().NewReader(t.Context(), cfg))(t).All(t.Context()) {
		if err == nil {
			keys = append(keys, string(m.Key))
		}
	}
	if !slices.Contains(keys, "a") {
		t.Errorf("the backup held the keys a and b, and none was deleted, but the topic has only %q", keys)
	}
}

func TestAQueueThatARestoreTakesBackSkipsWhatWasCompacted(t *testing.T) {
	f := start(t, config{}, compacted)
	testkit.Must(f.Client().CreateQueue(t.Context(), "q", client.QueueSettings{Topic: f.topic.Name, Ordered: true, Backoff: time.Hour}))(t)
	f.store(f.owner(), keyed("a1", "a2", "b1", "a3"))
	api := f.owner().BrokerAPI()
	job := testkit.Must(api.Lease(t.Context(), &brokerapi.LeaseRequest{Queue: "q", Worker: "w", WaitMs: 30_000}))(t).Jobs[0]
	retry := &brokerapi.Settlement{Ticket: job.Ticket, Action: brokerapi.Action_RETRY, DelayMs: new(int64(1))}
	testkit.Must(api.Settle(t.Context(), &brokerapi.SettleRequest{Queue: "q", Settlements: []*brokerapi.Settlement{retry}}))(t)
	backup := f.backup()
	f.workAll("q", 4)
	f.compact()
	f.Metastores[0].Kill()
	f.restore(f.Metastores[0], backup)
	f.awaitEra(1)
	if values := f.workAll("q", 2); !slices.Equal(values, []string{"a3", "b1"}) {
		t.Errorf("the queue ran %q", values)
	}
}

func TestLostEntriesStayAGapThroughACompaction(t *testing.T) {
	f := start(t, config{Bookies: 1}, client.TopicSettings{Compact: true, Replicas: 1})
	b, first := f.Brokers[0], f.Bookies[0]
	f.store(b, keyed("x1", "y1"))
	f.compact()
	f.AddBookie()
	first.Kill()
	f.store(b, keyed("a1", "a2"))
	f.check(f.Client().Forget(t.Context(), f.deadNode(first.Addr())))
	f.compact()
	f.wantReading("lost 0-2", "3:a2")
	f.wantLag(0, 1)
	if gaps := testkit.Must(f.Client().DescribeTopic(t.Context(), f.topic.Name))(t).Partitions[0].Gaps; len(gaps) != 1 || gaps[0].Next != 2 {
		t.Errorf("the gaps are %v", gaps)
	}
}

func TestACompactedLedgerIsRepairedAndDrainedLikeAnyOther(t *testing.T) {
	f := start(t, config{Metastore: shortGrace}, compacted)
	old := slices.Clone(f.Bookies)
	release := f.interruptCompaction()
	// The drain begins while the bookie has the inputs, and is in the write set of the output.
	added := f.AddBookie()
	testkit.Must(f.Brokers[0].BrokerAPI().DrainNode(t.Context(), old[0].Addr(), false))(t)
	release()
	f.compact()
	f.drainAndStop(old[0])

	f.replaceDisk(old[1])
	f.awaitWhole(4, old[1], old[2], added)
	if ledgers := f.closedLedgers(); slices.ContainsFunc(ledgers, func(l *metaapi.Ledger) bool { return !l.Rewritten }) {
		t.Fatalf("not all of %v are compacted", ledgers)
	}
	// A new owner has nothing cached, so the next compaction reads the copies that repair has made.
	f.Kill(f.Brokers[0], old[2])
	b := f.Brokers[0].Start().AwaitReady()
	f.wantReading("1:b1", "2:a2", "3:c1")
	f.store(b, keyed("b2"))
	f.compact()
	f.wantReading("2:a2", "3:c1", "4:b2")
}

func TestCompactionsAndTruncationsLeaveWhatAModelDoes(t *testing.T) {
	t.Parallel()
	for seed := range uint64(3) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			// Ledgers are small and so is the table of keys, so that a compaction takes many groups and passes.
			f := start(t, config{Brokers: 2, Broker: broker.Config{LedgerSize: 2 << 10, CompactedKeys: 12}}, compacted)
			r, cl := rand.New(rand.NewPCG(seed, 0)), f.Client()
			var log []string
			var first int
			for range 6 {
				for range r.IntN(10) {
					var values []string
					for range 1 + r.IntN(8) {
						key := string(rune('a' + r.IntN(20)))
						values = append(values, []string{key, key + fmt.Sprint(len(log)), key + strings.Repeat("x", 300)}[r.IntN(3)])
					}
					f.store(f.owner(), keyed(values...))
					log = append(log, values...)
				}
				if r.IntN(3) == 0 {
					first += r.IntN((len(log)-first)/2 + 1)
					testkit.Must(cl.TruncateTopic(t.Context(), f.topic.Name, client.AtOffset(int64(first))))(t)
				}
				if r.IntN(3) == 0 {
					f.check(cl.MovePartition(t.Context(), f.topic.Name, 0, f.otherBroker(f.owner()).Addr()))
				}
				f.compact()
				var want []string
				for offset := first; offset < len(log); offset++ {
					value := log[offset]
					if !slices.ContainsFunc(log[offset+1:], func(later string) bool { return later[0] == value[0] }) {
						want = append(want, fmt.Sprint(offset, ":", value[:len(value)*min(len(value)-1, 1)]))
					}
				}
				f.wantReading(want...)
				f.wantLag(int64(first), int64(len(want)))
			}
		})
	}
}

func TestAReaderGetsEveryLastValueWhileTheTopicIsCompacted(t *testing.T) {
	f := start(t, config{Broker: broker.Config{LedgerSize: 4 << 10}}, compacted)
	ctx, cl := t.Context(), f.Client()
	compactions := make(chan error, 1)
	go func() {
		var err error
		for i := 0; i < 10 && err == nil; i++ {
			f.produce(f.Brokers[0], keyed(padded("a"), "b1", padded("c")))
			err = cl.CompactTopic(ctx, f.topic.Name)
		}
		compactions <- err
	}()
	for len(compactions) == 0 {
		seen := make(map[string]bool)
		held := f.ReadAll(f.topic)
		for _, m := range held {
			seen[string(m.Key)] = true
		}
		if !slices.IsSortedFunc(held, func(a, b client.Message) int { return int(a.Offset - b.Offset) }) || len(seen)%3 != 0 {
			t.Fatalf("read %d messages, of the keys %v", len(held), seen)
		}
	}
	f.check(<-compactions)
}
