package guarantees_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/quire-mq/quire/broker"
	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/record"
	"github.com/quire-mq/quire/internal/testkit"
)

// A bareTransactor writes transactions to partition 0 with the bare protocol.
type bareTransactor struct {
	fixture
	*brokerapi.Transactor
	sequence int32
}

func (f fixture) transactor(id string, timeout time.Duration) *bareTransactor {
	f.t.Helper()
	request := &brokerapi.InitTransactorRequest{ID: id, TimeoutMs: int32(timeout.Milliseconds()), Nonce: rand.Int64() | 1}
	return &bareTransactor{fixture: f, Transactor: testkit.Must(f.anyBroker().InitTransactor(f.t.Context(), request))(f.t)}
}

func (f fixture) anyBroker() *brokerapi.BrokerClient { return f.otherBroker(nil).BrokerAPI() }

// request returns the call that adds a batch to the open transaction.
func (x *bareTransactor) request(b record.Batch) *brokerapi.ProduceRequest {
	b.SetTransactional(x.Producer, x.Epoch, x.sequence)
	x.sequence += b.Count()
	return &brokerapi.ProduceRequest{
		Batches: []*brokerapi.PartitionBatch{{Topic: x.topic.Name, Batch: b, TransactionalID: x.ID}},
	}
}

func (x *bareTransactor) try(request *brokerapi.ProduceRequest) *brokerapi.Receipt {
	x.t.Helper()
	return testkit.Must(x.anyBroker().Produce(x.t.Context(), request))(x.t)[0]
}

func (x *bareTransactor) write(b record.Batch) (offset int64) {
	x.t.Helper()
	request := x.request(b)
	x.Await("the transaction's batch is stored", func() error {
		receipt := x.try(request)
		if offset = receipt.Offset; receipt.Error != nil {
			return receipt.Error
		}
		return nil
	})
	return offset
}

func (x *bareTransactor) end(commit bool) *brokerapi.TransactionOutcome {
	x.t.Helper()
	request := &brokerapi.EndTransactionRequest{Transactor: x.Transactor, Commit: commit}
	outcome := testkit.Must(x.anyBroker().EndTransaction(x.t.Context(), request))(x.t)
	if outcome.Following != nil {
		x.Transactor, x.sequence = outcome.Following, 0
	}
	return outcome
}

// finish ends the transaction as asked, and waits for its marker, so that the next offset is known.
func (x *bareTransactor) finish(commit bool) {
	x.t.Helper()
	if outcome := x.end(commit); outcome.Committed != commit {
		x.t.Fatalf("the transaction ended as %v", outcome)
	}
	x.awaitMarkers()
}

// awaitMarkers waits until the partition is in no transaction that has ended.
func (f fixture) awaitMarkers() {
	f.t.Helper()
	f.Until("the markers are stored", func() bool {
		s := f.State()
		for _, p := range s.Participants(meta.PartitionKey{Topic: f.topic.ID}) {
			if t := s.Transactor(p.Transactor); t == nil || !t.Open || t.Number != p.Number {
				return false
			}
		}
		return true
	})
}

func (f fixture) describePartition() *brokerapi.PartitionDescription {
	f.t.Helper()
	return testkit.Must(f.anyBroker().DescribeTopic(f.t.Context(), f.topic.Name))(f.t).Partitions[0]
}

func TestReadersStopAtAnOpenTransactionAndPassAnAbortedOne(t *testing.T) {
	f := start(t, config{}, client.TopicSettings{})
	b, x, y := f.Brokers[0], f.transactor("x", 0), f.transactor("y", 0)
	f.store(b, batch(0, 0, "plain"))
	x.write(batch(0, 0, "x1", "x2"))
	y.write(batch(0, 0, "y1"))
	f.store(b, batch(0, 0, "behind"))
	y.finish(true)
	f.wantReading("0:plain")
	f.wantLag(0, 1)
	if d := f.describePartition(); d.EndOffset != 6 || d.GetOpenTransaction().GetID() != "x" || d.OpenTransaction.FirstOffset != 1 {
		t.Fatalf("the partition is described as %v", d)
	}
	testkit.Must(f.Client().CreateQueue(t.Context(), "jobs", client.QueueSettings{Topic: f.topic.Name}))(t)
	first := f.workAll("jobs", 1)
	if d := f.awaitEmptyQueue("jobs"); !strings.Contains(d.Note, `a transaction of "x"`) {
		t.Errorf("the queue is described as %+v", d)
	}

	x.finish(false)
	f.wantReading("0:plain", "3:y1", "4:behind")
	for from, want := range []int64{3, 2, 2, 2, 1, 0, 0, 0} {
		f.wantLag(int64(from), want)
	}
	if d := f.describePartition(); d.EndOffset != 7 || d.OpenTransaction != nil {
		t.Fatalf("the partition is described as %v", d)
	}
	if got := slices.Concat(first, f.workAll("jobs", 2)); !slices.Equal(slices.Sorted(slices.Values(got)), []string{"behind", "plain", "y1"}) {
		t.Fatalf("the queue gave %q", got)
	}
	if d := f.awaitEmptyQueue("jobs"); d.Skipped != 0 {
		t.Fatalf("the queue skipped %d", d.Skipped)
	}
}

func TestAReplacedProducerIsFencedAndItsTransactionAborted(t *testing.T) {
	f := start(t, config{}, client.TopicSettings{})
	old := f.transactor("x", 0)
	old.write(batch(0, 0, "old"))
	replacement := f.transactor("x", 0)
	wantCode(t, old.try(old.request(batch(0, 0, "fenced"))).Error, brokerapi.ErrorCode_PRODUCER_FENCED, "another producer")
	outcome := old.end(true)
	wantCode(t, outcome.Reason, brokerapi.ErrorCode_PRODUCER_FENCED, "another producer")
	if outcome.Committed || outcome.Following != nil {
		t.Fatalf("the old producer was told %v", outcome)
	}
	replacement.write(batch(0, 0, "new"))
	replacement.finish(true)
	f.wantReading("2:new")
}

func TestAnAbandonedTransactionAbortsByItself(t *testing.T) {
	f := start(t, config{}, client.TopicSettings{})
	b, x := f.owner(), f.transactor("x", time.Second)
	// On a stalled machine the transaction may time out before its batch is stored.
	if err := x.try(x.request(batch(0, 0, "abandoned"))).Error; err != nil {
		wantCode(t, err, brokerapi.ErrorCode_TRANSACTION_ENDED, "")
	}
	plain := f.store(b, batch(0, 0, "plain"))
	f.Until("readers may go on", func() bool { return f.seek(b, nil).EndOffset > plain })
	f.wantValues("plain")
	wantCode(t, x.try(x.request(batch(0, 0, "late"))).Error, brokerapi.ErrorCode_TRANSACTION_ENDED, "timed out")
	wantCode(t, x.end(true).Reason, brokerapi.ErrorCode_TRANSACTION_ENDED, "timed out")
	if x.Epoch != 1 {
		t.Fatalf("the producer goes on at epoch %d", x.Epoch)
	}
}

// The batch waits in the owner's queue, because the partition has no ledger, while its transaction is aborted.
func TestABatchThatIsHeldUpPastItsTransactionsEndIsNotStored(t *testing.T) {
	f := start(t, config{}, client.TopicSettings{})
	b, x := f.Brokers[0], f.transactor("x", 0)
	x.write(batch(0, 0, "first"))
	// The owner takes the batch back when its ledger fails, and offers it to the next ledger.
	f.cutRequests(b, f.Bookies...)
	request, answered := x.request(batch(0, 0, padded("held up"))), make(chan *brokerapi.Receipt, 1)
	go func() {
		receipts, _ := b.BrokerAPI().Produce(context.WithoutCancel(t.Context()), request)
		answered <- append(receipts, nil)[0]
	}()
	f.AwaitHeld(b, f.Bookies[0], paddedSize)
	x.end(false)
	f.Kill(f.Bookies...)
	f.Net.Heal()
	f.StartAll()
	if receipt := <-answered; receipt.GetError() == nil {
		t.Fatalf("the batch was stored: %v", receipt)
	}
	f.awaitMarkers()
	x.write(batch(0, 0, "next"))
	x.finish(true)
	f.wantReading("2:next")
}

// The owner is cut off from its bookies, so the commit is confirmed while no marker can be written.
func TestACommitIsReadBeforeItsMarkerAndOutlivesItsOwner(t *testing.T) {
	f := start(t, config{Brokers: 2}, client.TopicSettings{})
	old, x, y := f.owner(), f.transactor("x", 0), f.transactor("y", 0)
	x.write(batch(0, 0, "committed"))
	y.write(batch(0, 0, "open"))
	f.cutRequests(old, f.Bookies...)
	x.end(true)
	if end := f.seek(old, nil).EndOffset; end != 1 || !slices.Equal(f.fetchedOffsets(old, 0), []int64{0}) {
		t.Fatalf("the owner ends at %d, and serves %v", end, f.fetchedOffsets(old, 0))
	}
	old.Kill()
	f.awaitMarkers()
	f.wantReading("0:committed")
	y.write(batch(0, 0, "after the takeover"))
	y.finish(true)
	f.wantValues("committed", "open", "after the takeover")
}

// Three producers interleave transactions over many small ledgers, and the broker is restarted now and then.
func TestReadsAndLagMatchAModelOfInterleavedTransactions(t *testing.T) {
	f := start(t, config{Broker: broker.Config{LedgerSize: 2 << 10}}, client.TopicSettings{})
	b, r := f.Brokers[0], rand.New(rand.NewPCG(1, 0))
	transactors := []*bareTransactor{f.transactor("x", 0), f.transactor("y", 0), f.transactor("z", 0)}
	pending, visible := make([][]int64, len(transactors)), []int64{}
	end := func(i int, commit bool) {
		if transactors[i].end(commit).Committed {
			visible = append(visible, pending[i]...)
		}
		pending[i] = nil
	}
	for step := range 150 {
		switch i := r.IntN(len(transactors)); {
		case step%50 == 49:
			b.Stop()
			b.Start().AwaitReady()
			f.owner()
		case r.IntN(8) == 0:
			visible = append(visible, f.store(b, batch(0, 0, "v")))
		case r.IntN(4) == 0:
			end(i, r.IntN(2) == 0)
		default:
			offset := transactors[i].write(batch(0, 0, "v", "v"))
			pending[i] = append(pending[i], offset, offset+1)
		}
	}
	for i := range transactors {
		end(i, i == 0)
	}
	f.awaitMarkers()
	slices.Sort(visible)
	var want []string
	for _, offset := range visible {
		want = append(want, fmt.Sprint(offset, ":v"))
	}
	f.wantReading(want...)
	for from := range f.seek(b, nil).EndOffset + 1 {
		below, _ := slices.BinarySearch(visible, from)
		f.wantLag(from, int64(len(visible)-below))
	}
}

func TestCompactionDropsAbortedValuesAndWaitsForOpenOnes(t *testing.T) {
	f := start(t, config{}, compacted)
	b, x := f.Brokers[0], f.transactor("x", 0)
	f.store(b, keyed("a1", "b1", "c1"))
	x.write(keyed("a2", "b"))
	x.finish(false)
	x.write(keyed("c2"))
	x.finish(true)
	f.compact()
	f.wantReading("0:a1", "1:b1", "6:c2")

	// The open transaction's value must not replace the one before it, although its ledger is closed and due.
	f.store(b, keyed("b2"))
	x.write(keyed("a3"))
	compacting := make(chan error, 1)
	go func() { compacting <- f.Client().CompactTopic(t.Context(), f.topic.Name) }()
	f.Until("the ledger is closed", func() bool { return f.closedUpTo(f.topic) == 10 })
	x.finish(false)
	f.check(<-compacting)
	f.wantReading("0:a1", "6:c2", "8:b2")
	f.wantLag(0, 3)
}

func TestCompactingNowCoversWhatLiesBehindAnOpenTransaction(t *testing.T) {
	f := start(t, config{}, compacted)
	x := f.transactor("x", 0)
	x.write(keyed("a1"))
	f.store(f.owner(), keyed("b1", "b2"))
	compacting := make(chan error, 1)
	go func() { compacting <- f.Client().CompactTopic(t.Context(), f.topic.Name) }()
	f.Until("the ledger is closed", func() bool { return f.closedUpTo(f.topic) == 3 })
	x.finish(true)
	f.check(<-compacting)
	f.wantReading("0:a1", "2:b2")
}

func TestATruncationFailsRatherThanStopAtAnOpenTransaction(t *testing.T) {
	f := start(t, config{}, client.TopicSettings{})
	ctx, cl, x := t.Context(), f.Client(), f.transactor("x", 0)
	f.store(f.owner(), batch(0, 0, "first"))
	x.write(batch(0, 0, "open"))
	f.store(f.owner(), batch(0, 0, "behind"))
	for _, all := range []client.Position{client.Latest(), client.AtTime(time.Now().Add(time.Hour))} {
		wantErrorText(t, errorOf(cl.TruncateTopic(ctx, f.topic.Name, all)), `an open transaction of "x" begins at offset 1`)
	}
	if start := f.describePartition().StartOffset; start != 0 {
		t.Errorf("a truncation that failed has moved the start to %d", start)
	}
	x.finish(true)
	if left := testkit.Must(cl.TruncateTopic(ctx, f.topic.Name, client.Latest()))(t)[0]; left.Start != 4 || left.End != 4 {
		t.Errorf("the partition holds %+v", left)
	}
}

func TestRetentionKeepsAnOpenTransactionsMessages(t *testing.T) {
	f := start(t, config{}, client.TopicSettings{RetentionBytes: paddedSize})
	b, x := f.Brokers[0], f.transactor("x", 0)
	f.store(b, batch(0, 0, padded("expires")))
	x.write(batch(0, 0, padded("open")))
	for range 6 {
		f.store(b, batch(0, 0, padded("later")))
	}
	f.Until("later ledgers are closed", func() bool { return f.closedUpTo(f.topic) >= 6 })
	f.awaitStart(1)
	x.finish(true)
	f.Until("retention goes on", func() bool { return f.seek(b, nil).StartOffset > 2 })
}

func TestARestoreReportsAnUndecidedTransactionAsAGap(t *testing.T) {
	f := start(t, config{}, client.TopicSettings{})
	x, y := f.transactor("x", 0), f.transactor("y", 0)
	x.write(batch(0, 0, "committed later"))
	y.write(batch(0, 0, "undecided"))
	backup := f.backup()
	x.finish(true)
	f.Metastores[0].Kill()
	f.restore(f.Metastores[0], backup)
	f.awaitEra(1)
	f.store(f.Brokers[0], batch(0, 0, "after"))
	f.wantReading("0:committed later", "lost 1-2", fmt.Sprint("restored 3-", secondEra), fmt.Sprint(secondEra+1, ":after"))

	_, err := f.anyBroker().EndTransaction(t.Context(), &brokerapi.EndTransactionRequest{Transactor: y.Transactor, Commit: true})
	wantCode(t, err, brokerapi.ErrorCode_TRANSACTOR_NOT_FOUND, "not known")
}

func TestBadTransactionalWritesAreRefused(t *testing.T) {
	f := start(t, config{}, client.TopicSettings{})
	x := f.transactor("", 0)
	if !strings.HasPrefix(x.ID, "~") {
		t.Fatalf("the made-up id is %q", x.ID)
	}
	for words, edit := range map[string]func(*brokerapi.ProduceRequest){
		"must have a transactional id": func(r *brokerapi.ProduceRequest) { r.Batches[0].TransactionalID = "" },
		"not known to have":            func(r *brokerapi.ProduceRequest) { r.Batches[0].TransactionalID = "other" },
		"no open transaction":          func(r *brokerapi.ProduceRequest) { r.Batches[0].AlreadyAdded = true },
		"need acks":                    func(r *brokerapi.ProduceRequest) { r.Acks = brokerapi.Acks_ONE },
		"only a broker writes markers": func(r *brokerapi.ProduceRequest) {
			r.Batches[0].Batch = record.NewMarker(x.Producer, x.Epoch, record.Committed, 1)
		},
	} {
		f.owner()
		request := x.request(batch(0, 0, "refused"))
		edit(request)
		wantErrorText(t, errors.Join(x.try(request).Error), words)
	}

	// The plain calls take part too.
	send := &brokerapi.SendRequest{
		Topic: f.topic.Name, Partition: new(int32), Transactor: x.Transactor, Messages: []*brokerapi.Message{{Value: []byte("sent")}},
	}
	for range 2 {
		f.wantOffset(testkit.Must(f.anyBroker().Send(t.Context(), send))(t)[0], 0)
	}
	x.finish(true)
	received := testkit.Must(f.anyBroker().Receive(t.Context(), f.fetchRequest(1, 0)))(t)[0]
	if received.Gap != nil || len(received.Messages) > 0 || received.NextOffset != 2 {
		t.Fatalf("the marker was received as %v", received)
	}
	f.wantValues("sent")
}

// The broker's first try commits, and its answer is lost. By the second try the metastore has forgotten the outcome.
func TestACommitThatABrokerRepeatsIsNeverReportedAsAborted(t *testing.T) {
	f := start(t, config{Brokers: 2}, client.TopicSettings{})
	ctx, via, metastore := t.Context(), f.Brokers[1], f.Metastores[0]
	x := f.transactor("x", 0)
	x.write(batch(0, 0, "committed"))
	f.Net.Cut(metastore.Host, via.Host)
	answered := make(chan error, 1)
	api, commit := via.BrokerAPI(), &brokerapi.EndTransactionRequest{Transactor: x.Transactor, Commit: true}
	go func() { answered <- errorOf(api.EndTransaction(ctx, commit)) }()
	// On a stalled machine the broker may give up before it has sent the command.
	f.Until("the first try has ended", func() bool { return f.State().Transactor("x").Committed || len(answered) > 0 })
	committed := f.State().Transactor("x").Committed
	f.transactor("x", 0).end(true)
	f.Net.Reset(metastore.Host, via.Host)
	f.Net.Heal()
	refusal, refused := errors.AsType[*brokerapi.QuireError](<-answered)
	if committed && refused && !refusal.OutcomeUnknown {
		t.Fatalf("the transaction has committed, and its producer was told for certain: %v", refusal)
	}
}

// The lost ledger has only a snapshot, which is the latest to list the transaction as open.
func TestATransactionStaysOpenThroughTheLossOfAnEmptyLedger(t *testing.T) {
	f := start(t, config{Bookies: 1}, client.TopicSettings{Replicas: 1})
	b, first, x := f.Brokers[0], f.Bookies[0], f.transactor("x", 0)
	x.write(batch(0, 0, "aborted"))
	second := f.AddBookie()
	first.Stop()
	f.Until("the ledger is closed", func() bool { return f.closedUpTo(f.topic) == 1 })
	f.owner()
	b.Stop()
	second.Kill()
	first.Start().AwaitReady()
	b.Start().AwaitReady()
	f.check(f.Client().Forget(t.Context(), f.deadNode(second.Addr())))
	f.store(b, batch(0, 0, "plain"))
	held := f.ReadAll(f.topic)
	x.finish(false)
	f.wantValues("plain")
	if len(held) > 0 {
		t.Errorf("while the transaction was open, a reader got %+v", held)
	}
}

func TestATransactionThatSpansManyLedgersIsLookedUpOnce(t *testing.T) {
	const batches, ledgers = 40, 10
	f := start(t, config{Broker: broker.Config{LedgerSize: paddedSize}}, client.TopicSettings{})
	x := f.transactor("x", 0)
	for range batches {
		x.write(batch(0, 0, "early"))
	}
	for range ledgers {
		f.storeAndRoll(batch(0, 0, padded("plain")))
	}
	x.finish(true)
	bytesRead := func() (sum float64) {
		for _, bookie := range f.Bookies {
			sum += bookie.Metric("quire_bookie_read_bytes_total")
		}
		return sum
	}
	before := bytesRead()
	if got := f.fetchedOffsets(f.owner(), 0); len(got) != batches+1 {
		t.Fatalf("fetched %v", got)
	}
	// One lookup reads each ledger twice, and a slow bookie makes the broker ask the others too.
	if read := bytesRead() - before; read > 10*ledgers*paddedSize {
		t.Fatalf("one fetch read %.0f bytes from a partition of %d", read, ledgers*paddedSize)
	}
}

// A plain producer's receipt, and the cursor of a Kafka client that reads uncommitted messages, are such offsets.
func TestAnOffsetBehindAnOpenTransactionIsNotPastTheEnd(t *testing.T) {
	f := start(t, config{}, client.TopicSettings{})
	ctx, cl, x := t.Context(), f.Client(), f.transactor("x", 0)
	x.write(batch(0, 0, "open"))
	behind := client.AtOffset(f.store(f.owner(), batch(0, 0, "plain")))
	reader := testkit.Must(cl.NewReader(ctx, client.ReaderConfig{Topics: []string{f.topic.Name}, From: behind}))(t)
	testkit.Must(cl.SeekGroup(ctx, "g", f.topic.Name, behind))(t)
	if p := testkit.Must(cl.DescribeGroup(ctx, "g"))(t).Partitions[0]; !strings.Contains(p.Note, "waiting for a transaction") {
		t.Errorf("the group has %+v", p)
	}
	untilEnd := client.ConsumerConfig{Group: "g", Topics: []string{f.topic.Name}, UntilEnd: true}
	consumer := testkit.Must(cl.NewConsumer(ctx, untilEnd))(t)
	wantIs(t, errorOf(consumer.Next(ctx)), io.EOF)
	f.check(consumer.Close())
	wantIs(t, errorOf(cl.SeekGroup(ctx, "g", f.topic.Name, client.AtOffset(3))), client.ErrOffsetOutOfRange)

	x.finish(true)
	if m := testkit.Must(reader.Next(ctx))(t); string(m.Value) != "plain" {
		t.Errorf("got %+v", m)
	}
}

// The owner has gone on to the next ledger, and has yet to close the one with the marker. Recovery then ends that one
// early, so the transaction is open at its end, and is not listed in the next.
func TestAnAbortWhoseMarkerIsLostBetweenLedgersIsNotTakenForACommit(t *testing.T) {
	f := start(t, config{Bookies: 2}, client.TopicSettings{Replicas: 2, Quorum: 1})
	b, fast, slow, x := f.Brokers[0], f.Bookies[0], f.Bookies[1], f.transactor("x", 0)
	x.write(batch(0, 0, "aborted"))
	f.awaitLength(2, fast, slow)
	f.AddBookie()
	f.AddBookie()
	f.cutRequests(b, slow)
	x.finish(false)
	testkit.Must(b.BrokerAPI().DrainNode(t.Context(), fast.Addr(), false))(t)
	f.Until("the next ledger is opened", func() bool { return len(f.Chain(f.topic, 0)) > 1 })
	f.store(f.owner(), batch(0, 0, "plain"))
	f.Kill(b, fast)
	f.Net.Reset(b.Host, slow.Host)
	f.Net.Heal()
	b.Start().AwaitReady()
	f.check(f.Client().Forget(t.Context(), f.deadNode(fast.Addr())))
	f.owner()
	if offsets := f.fetchedOffsets(b, 0); slices.Contains(offsets, 0) {
		t.Fatalf("the aborted message is among %v", offsets)
	}
}
