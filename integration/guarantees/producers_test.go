package guarantees_test

import (
	"fmt"
	"testing"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/testkit"
)

func TestEachAckLevelWaitsForItsBookies(t *testing.T) {
	f := start(t, config{}, client.TopicSettings{})
	b := f.Brokers[0]
	f.wantOffset(<-f.submit(b, brokerapi.Acks_ALL, batch(0, 0, "first")), 0)
	f.cutReplies(b, f.Bookies...)

	levels := []brokerapi.Acks{brokerapi.Acks_NONE, brokerapi.Acks_ONE, brokerapi.Acks_QUORUM, brokerapi.Acks_ALL}
	var receipts []<-chan *brokerapi.Receipt
	for i, acks := range levels {
		receipts = append(receipts, f.submit(b, acks, batch(0, 0, acks.String())))
		f.awaitLength(int64(3+i), f.Bookies...)
	}
	for heard, want := range []int64{-1, -1, 3, 4} {
		if heard > 0 {
			f.Net.HealLink(f.Bookies[heard-1].Host, b.Host)
		}
		f.wantOffset(<-receipts[heard], want)
		if end := f.seek(b, nil).EndOffset; heard < 2 && end != 1 {
			t.Fatalf("with %d confirmations, messages up to %d are readable", heard, end)
		}
		for later := heard + 1; later < len(levels); later++ {
			if len(receipts[later]) > 0 {
				t.Fatalf("acks %v was answered with %d confirmations", levels[later], heard)
			}
		}
	}
	f.wantValues("first", "NONE", "ONE", "QUORUM", "ALL")
}

func TestRepeatOfABatchInFlightWaitsForIt(t *testing.T) {
	f := start(t, config{}, client.TopicSettings{})
	b := f.Brokers[0]
	id := f.issueProducer(b)
	f.store(b, batch(id, 0, "a"))
	f.cutReplies(b, f.Bookies...)
	first := f.submit(b, brokerapi.Acks_QUORUM, batch(id, 1, "b"))
	f.awaitLength(3, f.Bookies...)
	repeat := f.submit(b, brokerapi.Acks_QUORUM, batch(id, 1, "b"))
	f.Until("the repeat is recognised", func() bool { return b.Metric("quire_broker_repeated_batches_total") == 1 })

	f.seek(b, nil)
	if len(repeat) > 0 {
		t.Fatal("the repeat was answered before its first copy was acknowledged")
	}
	f.Net.Heal()
	f.wantOffset(<-first, 1)
	f.wantOffset(<-repeat, 1)
	wantCode(t, f.produce(b, batch(id, 3, "d")).Error, brokerapi.ErrorCode_OUT_OF_SEQUENCE, "expects sequence 2")
	f.wantValues("a", "b")
}

func TestRetryAfterTheOwnerDiesBeforeAnsweringGetsTheFirstOffset(t *testing.T) {
	f := start(t, config{Brokers: 2}, client.TopicSettings{})
	owner := f.owner()
	id := f.issueProducer(owner)
	f.store(owner, batch(id, 0, "a"))
	f.cutReplies(owner, f.Bookies...)
	unanswered := f.submit(owner, brokerapi.Acks_QUORUM, batch(id, 1, "b", "c"))
	f.awaitLength(3, f.Bookies...)
	owner.Kill()
	if receipt := <-unanswered; receipt.Error == nil {
		t.Fatal("the batch was acknowledged without confirmations")
	}

	if offset := f.store(f.owner(), batch(id, 1, "b", "c")); offset != 1 {
		t.Fatalf("the retry got offset %d", offset)
	}
	f.wantValues("a", "b", "c")
}

func TestAppendWhoseRepliesAreLostIsDeliveredOnceAfterTheRoll(t *testing.T) {
	f := start(t, config{}, client.TopicSettings{})
	b := f.Brokers[0]
	f.store(b, batch(0, 0, "a"))
	before := f.Chain(f.topic, 0)[0]
	f.cutReplies(b, f.Bookies...)
	receipt := f.submit(b, brokerapi.Acks_QUORUM, batch(0, 0, "b"))
	f.awaitLength(3, f.Bookies...)
	for _, bookie := range f.Bookies {
		f.Net.Reset(b.Host, bookie.Host)
	}
	f.Net.Heal()

	f.wantOffset(<-receipt, 1)
	if after := f.Chain(f.topic, 0)[0]; after.ID != before.ID || after.Extent.EndOffset != 1 {
		t.Fatalf("the first ledger ended as %v", after)
	}
	b.Kill()
	f.AddBroker()
	f.wantValues("a", "b")
}

func TestRetryOfAFailedWriteIsStoredNotTakenForARepeat(t *testing.T) {
	f := start(t, config{}, client.TopicSettings{})
	b := f.Brokers[0]
	id := f.issueProducer(b)
	f.store(b, batch(id, 0, "a"))
	f.cutRequests(b, f.Bookies[1:]...)
	failed := f.submit(b, brokerapi.Acks_QUORUM, batch(id, 1, "b"))
	f.awaitLength(3, f.Bookies[0])
	f.Bookies[1].Kill()
	f.Bookies[2].Kill()
	f.Net.Heal()
	wantCode(t, (<-failed).Error, brokerapi.ErrorCode_NOT_ENOUGH_BOOKIES, "cannot take writes")
	f.wantValues("a")

	f.StartAll()
	if offset := f.store(b, batch(id, 1, "b")); offset != 1 {
		t.Fatalf("the retry got offset %d", offset)
	}
	f.wantValues("a", "b")
}

func TestManyMovesLeaveAShortChainThatRemembersProducers(t *testing.T) {
	f := start(t, config{}, client.TopicSettings{})
	b := f.Brokers[0]
	id := f.issueProducer(b)
	f.store(b, batch(id, 0, "a"))
	for range 10 {
		b.Stop()
		b.Start().AwaitReady()
		f.owner()
	}
	f.Await("the empty ledgers are trimmed", func() error {
		if chain := f.Chain(f.topic, 0); len(chain) != 2 || chain[1].State != metaapi.LedgerState_OPEN {
			return fmt.Errorf("the chain is %v", chain)
		}
		return nil
	})
	f.wantOffset(f.produce(b, batch(id, 0, "a")), 0)
	f.wantValues("a")
}

func TestTakeoverReadsLittleOfALongLedger(t *testing.T) {
	f := start(t, config{Brokers: 2}, client.TopicSettings{})
	owner := f.owner()
	early, late := f.issueProducer(owner), f.issueProducer(owner)
	f.store(owner, batch(early, 0, "early"))
	for i := range int32(200) {
		f.wantOffset(<-f.submit(owner, brokerapi.Acks_ALL, batch(late, i, padded("late"))), int64(i)+1)
	}
	owner.Kill()
	next := f.owner()
	f.wantOffset(f.produce(next, batch(early, 0, "early")), 0)
	f.wantOffset(f.produce(next, batch(late, 199, padded("late"))), 200)
	var read int64
	for _, b := range f.Bookies {
		_, carried := f.Net.Traffic(b.Host, next.Host)
		read += carried
	}
	// A slow read may be asked of each bookie.
	if read > 1<<20 {
		t.Fatalf("taking over %d bytes read %d", 200*paddedSize, read)
	}
}

// forgetProducers makes partition 0 forget those that it knows, by writing as more than it remembers.
func (f fixture) forgetProducers(owner *node) {
	f.t.Helper()
	const others = 10_100
	// A broker's ids are consecutive, and nobody else takes any meanwhile.
	first := f.issueProducer(owner) + 1000
	request := new(brokerapi.ProduceRequest)
	for id := range int64(others) {
		b := &brokerapi.PartitionBatch{Topic: f.topic.Name, Batch: batch(first+id, 0, "")}
		request.Batches = append(request.Batches, b)
	}
	testkit.Must(owner.BrokerAPI().Produce(f.t.Context(), request))(f.t)
	// A refusal waits for a snapshot, which is when producers are forgotten.
	wantCode(f.t, f.produce(owner, batch(first+others, 1, "")).Error, brokerapi.ErrorCode_OUT_OF_SEQUENCE, "")
}

func TestForgottenProducerWhoseReplyIsLostStoresItsMessageOnce(t *testing.T) {
	if !testkit.Race() {
		t.Parallel()
	}
	for _, storedFirst := range []bool{false, true} {
		t.Run(fmt.Sprint("stored before it was forgotten: ", storedFirst), func(t *testing.T) {
			f := startHeavy(t, config{})
			owner := f.owner()
			_, host, process := f.IsolatedClient()
			c := testkit.Must(client.New(client.Config{Brokers: []string{owner.Addr()}, Dial: process.Dial}))(t)
			defer c.Close()
			p := testkit.Must(c.NewProducer(t.Context(), f.topic.Name, client.ProducerConfig{}))(t)
			testkit.Must(p.Send(t.Context(), client.Message{Value: []byte("first")}))(t)
			if !storedFirst {
				f.forgetProducers(owner)
			}

			const refusals = "quire_broker_failed_batches_total"
			refused := owner.Metric(refusals)
			f.Net.Cut(owner.Host, host)
			var receipt client.Receipt
			done := func(r client.Receipt, _ error) { receipt = r }
			f.check(p.SendAsync(t.Context(), client.Message{Value: []byte("second")}, done))
			if storedFirst {
				f.Until("the message is stored", func() bool { return f.seek(owner, nil).EndOffset == 2 })
				f.forgetProducers(owner)
			} else {
				f.Until("the message is refused", func() bool { return owner.Metric(refusals) > refused })
			}
			f.Net.Reset(owner.Host, host)
			f.Net.Heal()
			f.check(p.Close(t.Context()))

			var offsets []int64
			for _, m := range f.ReadAll(f.topic) {
				if string(m.Value) == "second" {
					offsets = append(offsets, m.Offset)
				}
			}
			if len(offsets) != 1 || offsets[0] != receipt.Offset {
				t.Errorf("the message is at the offsets %v, and its receipt is %+v", offsets, receipt)
			}
		})
	}
}

func TestAPlainSendIsResolvedAfterItsProducerIsForgotten(t *testing.T) {
	f := startHeavy(t, config{})
	owner := f.owner()
	send := func(producer int64, sequence int32, replaces ...int64) *brokerapi.Receipt {
		return testkit.Must(owner.BrokerAPI().Send(t.Context(), &brokerapi.SendRequest{
			Topic: f.topic.Name, Partition: new(int32(0)), Messages: []*brokerapi.Message{{}},
			Producer: producer, Sequence: sequence, Replaces: replaces,
		}))(t)[0]
	}
	old, id := f.issueProducer(owner), f.issueProducer(owner)
	f.wantOffset(send(old, 0), 0)
	f.wantOffset(send(id, 0, old), 1)
	wantCode(t, send(old, 1).Error, brokerapi.ErrorCode_OUT_OF_SEQUENCE, "")

	f.forgetProducers(owner)
	f.wantOffset(send(id, 0), 1)
	if refusal := send(id, 1).Error; refusal == nil || !refusal.NeverStored {
		t.Errorf("a message that was never stored got %v", refusal)
	}
}
