package client_test

import (
	"math/rand/v2"
	"slices"
	"sync/atomic"
	"testing"
	"time"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/record"
)

// answerInstead keeps the produce calls that match from storing anything, and
// gives each of their batches the receipt.
func (f *fixture) answerInstead(match func(*brokerapi.ProduceRequest) bool, receipt brokerapi.Receipt) {
	f.answerInsteadWith(match, func() brokerapi.Receipt { return receipt })
}

// answerInsteadWith is answerInstead for an answer that changes. Calling answerInstead again would let the real reply to
// a request in flight through, and that refuses the emptied batch for good.
func (f *fixture) answerInsteadWith(match func(*brokerapi.ProduceRequest) bool, receipt func() brokerapi.Receipt) {
	replaced := map[string]bool{}
	f.setTap(func(fr *frame) {
		call := fr.addr + string(fr.head[len(fr.head)-4:])
		switch {
		case fr.isCall("produce"):
			var args brokerapi.BrokerProduceArgs
			fr.edit(&args, func() {
				if replaced[call] = match(args.Request); replaced[call] {
					for _, b := range args.Request.Batches {
						b.Batch = nil
					}
				}
			})
		case fr.isReply("produce") && replaced[call]:
			var result brokerapi.BrokerProduceResult
			fr.edit(&result, func() {
				for i := range result.Success {
					result.Success[i] = new(receipt())
				}
			})
		}
	})
}

func always(*brokerapi.ProduceRequest) bool { return true }

func refusing(code brokerapi.ErrorCode) brokerapi.Receipt {
	return brokerapi.Receipt{Offset: -1, Error: &brokerapi.QuireError{Code: code, Message: "refused by the test"}}
}

func TestCutConnectionsCauseNoLossDuplicateOrReordering(t *testing.T) {
	f := setUp(t, 3)
	c := f.connect(client.Config{})
	rng, cuts := rand.New(rand.NewPCG(1, 1)), new(atomic.Int32)
	f.setTap(func(fr *frame) {
		if fr.cut = fr.method != "ping" && rng.IntN(12) == 0; fr.cut {
			cuts.Add(1)
		}
	})
	p := f.producer(c, client.ProducerConfig{BatchBytes: 200})
	const each = 1000
	for i, value := range numbers(0, each) {
		for partition := range 3 {
			f.check(p.SendToAsync(f.ctx, partition, text(value), func(r client.Receipt, err error) {
				if err != nil || r.Offset != int64(i) {
					t.Errorf("message %d got %+v, %v", i, r, err)
				}
			}))
		}
	}
	f.check(p.Close(f.ctx))
	byPartition := make([][]client.Message, 3)
	for _, m := range f.drain(f.reader(c, client.ReaderConfig{UntilEnd: true, BufferBytes: 2000})) {
		byPartition[m.Partition] = append(byPartition[m.Partition], m)
	}
	for _, messages := range byPartition {
		f.wantValues(messages, numbers(0, each)...)
	}
	if cuts.Load() == 0 {
		t.Error("no connection was cut")
	}
}

func TestSendsThatWereOnlyRefusedFailTogetherAsNotStored(t *testing.T) {
	f := setUp(t, 1)
	p := f.producer(f.connect(client.Config{Timeout: shortTimeout}), client.ProducerConfig{BatchBytes: 1})
	f.send(p, "before")
	f.answerInstead(always, refusing(brokerapi.ErrorCode_NOT_ENOUGH_BOOKIES))
	var failures []error
	for _, value := range numbers(0, 20) {
		f.check(p.SendAsync(f.ctx, text(value), func(_ client.Receipt, err error) { failures = append(failures, err) }))
	}
	for _, err := range append([]error{p.Flush(f.ctx)}, failures...) {
		wantError(t, err, client.ErrNotStored, client.ErrUnavailable, client.ErrNotEnoughBookies)
	}
	f.heal()
	f.send(p, "after")
	wantError(t, p.Close(f.ctx), client.ErrFailedEarlier)
	f.wantValues(f.stored(), "before", "after")
}

func TestOneLostReplyLeavesTheOutcomeUnknownWhateverFollows(t *testing.T) {
	f := setUp(t, 1)
	p := f.producer(f.connect(client.Config{Timeout: shortTimeout}), client.ProducerConfig{})
	f.send(p, "before")
	f.setResolve(func(string) string { return refused })
	f.setTap(func(fr *frame) { fr.cut = fr.isReply("produce") })
	_, err := p.Send(f.ctx, text("stored"))
	wantError(t, err, client.ErrOutcomeUnknown, client.ErrUnavailable)
	_, err = p.Send(f.ctx, text("never sent"))
	wantError(t, err, client.ErrNotStored, client.ErrUnavailable)
	wantText(t, err, "connection refused")
	f.heal()
	f.send(p, "after")
	f.wantValues(f.stored(), "before", "stored", "after")
}

func TestBatchThatTheBrokerRejectsFailsWithoutRetries(t *testing.T) {
	f := setUp(t, 1)
	p := f.producer(f.connect(client.Config{Timeout: client.Forever}), client.ProducerConfig{})
	f.onProduce(func(_ *frame, r *brokerapi.ProduceRequest) { r.Batches[0].Batch[record.HeaderSize]++ })
	_, err := p.Send(f.ctx, text("damaged"))
	wantError(t, err, client.ErrCorrupt, client.ErrNotStored)
	f.heal()
	f.send(p, "sound")
	f.wantValues(f.stored(), "sound")
}

func TestExpiredProducerTakesANewIDUnnoticed(t *testing.T) {
	f := setUp(t, 1)
	p := f.producer(f.connect(client.Config{}), client.ProducerConfig{})
	f.send(p, "before")
	expired := int64(0)
	f.answerInstead(func(r *brokerapi.ProduceRequest) bool {
		id := record.Batch(r.Batches[0].Batch).Producer()
		if expired == 0 {
			expired = id
		}
		return id == expired
	}, refusing(brokerapi.ErrorCode_PRODUCER_EXPIRED))
	f.send(p, "after")
	f.check(p.Close(f.ctx))
	f.wantValues(f.stored(), "before", "after")
}

func TestLossOfAnAcknowledgedMessageIsReportedAndTheProducerCarriesOn(t *testing.T) {
	f := setUp(t, 1)
	p := f.producer(f.connect(client.Config{}), client.ProducerConfig{Acks: client.AcksOne})
	f.answerInstead(always, brokerapi.Receipt{Offset: -1})
	f.send(p, "lost")
	f.heal()
	f.send(p, "kept")
	wantError(t, p.Flush(f.ctx), client.ErrLost)
	f.wantValues([]client.Message{f.next(f.reader(f.client, client.ReaderConfig{}))}, "kept")
}

func TestUnkeyedMessagesAvoidAFailingPartition(t *testing.T) {
	f := setUp(t, 2)
	p := f.producer(f.connect(client.Config{}), client.ProducerConfig{})
	retried, attempts := make(chan struct{}), 0
	f.answerInstead(func(r *brokerapi.ProduceRequest) bool {
		if r.Batches[0].Partition != 0 {
			return false
		}
		if attempts++; attempts == 2 {
			close(retried)
		}
		return true
	}, refusing(brokerapi.ErrorCode_UNAVAILABLE))
	f.check(p.SendToAsync(f.ctx, 0, text("stuck"), nil))
	f.wait(retried, "a retry")
	for range 4 {
		if r := f.send(p, "v"); r.Partition != 1 {
			t.Fatalf("a message went to partition %d", r.Partition)
		}
	}
}

func TestMessageOfUnknownOutcomeIsNeverStoredAfterALaterOne(t *testing.T) {
	f := setUp(t, 1)
	p := f.producer(f.connect(client.Config{Timeout: shortTimeout}), client.ProducerConfig{})
	f.send(p, "0")
	var delayed *brokerapi.PartitionBatch
	f.onProduce(func(fr *frame, r *brokerapi.ProduceRequest) {
		delayed, fr.drop = r.Batches[0], true
		delayed.Batch = slices.Clone(delayed.Batch)
	})
	_, err := p.Send(f.ctx, text("1"))
	wantError(t, err, client.ErrOutcomeUnknown, client.ErrUnavailable)

	// The lost attempt arrives at last, right behind the next message.
	f.onProduce(func(_ *frame, r *brokerapi.ProduceRequest) {
		if record.Batch(r.Batches[0].Batch).Producer() != record.Batch(delayed.Batch).Producer() {
			r.Batches = append(r.Batches, delayed)
		}
	})
	watch := f.tap
	f.setTap(func(fr *frame) {
		watch(fr)
		if fr.isReply("produce") {
			var result brokerapi.BrokerProduceResult
			fr.edit(&result, func() { result.Success = result.Success[:min(len(result.Success), 1)] })
		}
	})
	f.send(p, "2")
	f.wantValues(f.stored(), "0", "2")
}

func TestLongIdleProducerTakesANewIDBeforeItSends(t *testing.T) {
	f := setUp(t, 2)
	const idle = 300 * time.Millisecond
	c := f.connect(client.Config{})
	c.ShortenProducerIdle(idle)
	p := f.producer(c, client.ProducerConfig{})
	var ids recorder[int64]
	f.onProduce(func(_ *frame, r *brokerapi.ProduceRequest) { ids.add(record.Batch(r.Batches[0].Batch).Producer()) })
	var last int64
	for _, partition := range []int{0, 0, 1} {
		_, err := p.SendTo(f.ctx, partition, text("v"))
		f.check(err)
		id := slices.Max(ids.all())
		if id == last {
			t.Fatalf("partition %d was sent the id %d again", partition, id)
		}
		last = id
		time.Sleep(idle)
	}
}
