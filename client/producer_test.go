package client_test

import (
	"bytes"
	"context"
	"errors"
	"reflect"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/record"
)

// onProduce has see look at, and perhaps change, every produce call.
func (f *fixture) onProduce(see func(*frame, *brokerapi.ProduceRequest)) {
	f.setTap(func(fr *frame) {
		if fr.isCall("produce") {
			var args brokerapi.BrokerProduceArgs
			fr.edit(&args, func() { see(fr, args.Request) })
		}
	})
}

func TestMessagesComeBackAsSent(t *testing.T) {
	f := setUp(t, 1)
	stamp := time.UnixMilli(1_234_567_890_123)
	sent := []client.Message{
		{},
		{Key: []byte{}, Value: []byte{}},
		{Key: []byte("k"), Value: []byte{0xff, 0}, Headers: []client.Header{{Key: "a"}, {Key: "a", Value: []byte{}}, {Value: []byte("v")}}},
		{Value: bytes.Repeat([]byte("x"), 8<<20)},
	}
	for _, compression := range []client.Compression{client.CompressionSnappy, client.CompressionNone} {
		p := f.producer(f.client, client.ProducerConfig{Compression: compression})
		for _, m := range sent {
			m.Timestamp = stamp
			f.check(p.SendAsync(f.ctx, m, nil))
		}
		f.check(p.Close(f.ctx))
	}
	got := f.stored()
	if len(got) != 2*len(sent) {
		t.Fatalf("read %d messages", len(got))
	}
	for i, m := range got {
		want := sent[i%len(sent)]
		want.Timestamp, want.Topic, want.Offset, want.AppendTime = stamp, topic, int64(i), m.AppendTime
		if !reflect.DeepEqual(m, want) || !m.AppendTime.After(stamp) {
			t.Errorf("message %d came back changed", i)
		}
	}
}

func TestMessagesGoToThePartitionThatIsChosenForThem(t *testing.T) {
	f := setUp(t, 7)
	c := f.connect(client.Config{})
	var layout atomic.Int32
	f.onProduce(func(_ *frame, r *brokerapi.ProduceRequest) { layout.Store(r.Batches[0].Layout) })
	want := func(partition int, routedBy int32) func(client.Receipt, error) {
		return func(r client.Receipt, err error) {
			t.Helper()
			if err != nil || r.Partition != partition || layout.Load() != routedBy {
				t.Errorf("got %+v, %v with layout %d; want partition %d with layout %d", r, err, layout.Load(), partition, routedBy)
			}
		}
	}
	keyed := client.Message{Key: []byte("abc")}
	p := f.producer(c, client.ProducerConfig{})
	want(479470107%7, 1)(p.Send(f.ctx, keyed))
	want(6, 1)(p.SendTo(f.ctx, 6, keyed))
	_, err := p.SendTo(f.ctx, 7, keyed)
	wantError(t, err, client.ErrInvalid, client.ErrNotStored)

	custom := f.producer(c, client.ProducerConfig{Partitioner: func(m client.Message, n int) int { return n - len(m.Key) }})
	want(4, 1)(custom.Send(f.ctx, keyed))
	_, err = custom.Send(f.ctx, client.Message{})
	wantError(t, err, client.ErrInvalid, client.ErrNotStored)
}

func TestUnkeyedMessagesFillABatchForOnePartitionAtATime(t *testing.T) {
	f := setUp(t, 3)
	p := f.producer(f.client, client.ProducerConfig{BatchBytes: 4500, Linger: time.Hour})
	partitions := make([]int, 12)
	for i := range partitions {
		f.check(p.SendAsync(f.ctx, client.Message{Value: make([]byte, 1000)}, func(r client.Receipt, _ error) { partitions[i] = r.Partition }))
	}
	f.check(p.Flush(f.ctx))
	for i, partition := range partitions {
		if partition != (partitions[0]+i/4)%3 {
			t.Fatalf("messages went to the partitions %v", partitions)
		}
	}
}

func TestBatchesOfManyPartitionsShareRequests(t *testing.T) {
	f := setUp(t, 20)
	p := f.producer(f.connect(client.Config{}), client.ProducerConfig{Linger: time.Hour})
	var requests, messages atomic.Int32
	f.onProduce(func(_ *frame, r *brokerapi.ProduceRequest) {
		requests.Add(1)
		for _, b := range r.Batches {
			messages.Add(record.Batch(b.Batch).Count())
		}
	})
	for i := range 100 {
		f.check(p.SendToAsync(f.ctx, i%20, text("v"), nil))
	}
	f.check(p.Flush(f.ctx))
	if requests.Load() > 10 || messages.Load() < 100 {
		t.Errorf("%d requests carried %d messages for 20 partitions", requests.Load(), messages.Load())
	}
}

func TestLingeringBatchIsSentWithoutAFlush(t *testing.T) {
	f := setUp(t, 1)
	f.send(f.producer(f.client, client.ProducerConfig{Linger: 5 * time.Millisecond}), "v")
}

func TestConcurrentSendersKeepTheirKeysInOrder(t *testing.T) {
	f := setUp(t, 5)
	p := f.producer(f.client, client.ProducerConfig{BatchBytes: 2000, BufferBytes: 20_000})
	const senders, each = 8, 2000
	nextOffset := make([]int64, 5)
	inOrder := func(r client.Receipt, err error) {
		if err != nil || r.Offset != nextOffset[r.Partition] {
			t.Errorf("callback got %+v, %v; want offset %d", r, err, nextOffset[r.Partition])
		}
		nextOffset[r.Partition]++
	}
	var wg sync.WaitGroup
	for key := range byte(senders) {
		wg.Go(func() {
			for _, value := range numbers(0, each) {
				if err := p.SendAsync(f.ctx, client.Message{Key: []byte{key}, Value: []byte(value)}, inOrder); err != nil {
					t.Error(err)
				}
			}
		})
	}
	wg.Wait()
	f.check(p.Close(f.ctx))
	byKey := make([][]client.Message, senders)
	for _, m := range f.stored() {
		byKey[m.Key[0]] = append(byKey[m.Key[0]], m)
	}
	for _, messages := range byKey {
		f.wantValues(messages, numbers(0, each)...)
	}
}

func TestOnlyQuorumAndAllGiveOffsets(t *testing.T) {
	f := setUp(t, 1)
	for i, c := range []struct {
		acks   client.Acks
		offset int64
	}{{client.AcksNone, -1}, {client.AcksOne, -1}, {client.AcksQuorum, 2}, {client.AcksAll, 3}} {
		if r := f.send(f.producer(f.client, client.ProducerConfig{Acks: c.acks}), strconv.Itoa(i)); r.Offset != c.offset {
			t.Errorf("acks %d gave offset %d, want %d", c.acks, r.Offset, c.offset)
		}
	}
	f.wantValues(f.stored(), numbers(0, 4)...)
}

func TestOversizedMessageIsRefusedAtOnceWithTheTopicsLimit(t *testing.T) {
	f := setUp(t, 1)
	f.create("small", client.TopicSettings{MaxMessageBytes: 100})
	p, err := f.client.NewProducer(f.ctx, "small", client.ProducerConfig{})
	f.check(err)
	err = p.SendAsync(f.ctx, client.Message{Key: []byte("k"), Value: make([]byte, 100)}, nil)
	wantError(t, err, client.ErrTooLarge, client.ErrNotStored)
	wantText(t, err, "101", "100", "small")
	f.send(p, string(make([]byte, 100)))
}

func TestFullBufferBlocksUntilThereIsRoom(t *testing.T) {
	f := setUp(t, 1)
	p := f.producer(f.connect(client.Config{}), client.ProducerConfig{BufferBytes: 1})
	f.unplug()
	f.check(p.SendAsync(f.ctx, text("first"), nil))
	ctx, cancel := context.WithTimeout(f.ctx, 50*time.Millisecond)
	defer cancel()
	wantError(t, p.SendAsync(ctx, text("refused"), nil), context.DeadlineExceeded, client.ErrNotStored)
	f.heal()
	f.send(p, "second")
	f.wantValues(f.stored(), "first", "second")
}

func TestCancelledSendHasAnUnknownOutcome(t *testing.T) {
	f := setUp(t, 1)
	p := f.producer(f.connect(client.Config{}), client.ProducerConfig{})
	ctx, cancel := context.WithCancel(f.ctx)
	defer cancel()
	f.onProduce(func(fr *frame, _ *brokerapi.ProduceRequest) { fr.cut = true; cancel() })
	_, err := p.Send(ctx, text("v"))
	wantError(t, err, context.Canceled, client.ErrOutcomeUnknown)
	f.heal()
	f.check(p.Flush(f.ctx))
	f.wantValues(f.stored(), "v")
}

func TestClosingTheClientSettlesEveryMessage(t *testing.T) {
	f := setUp(t, 1)
	c := f.connect(client.Config{})
	p := f.producer(c, client.ProducerConfig{BatchBytes: 100, Linger: time.Hour})
	sent := make(chan struct{})
	f.onProduce(func(fr *frame, _ *brokerapi.ProduceRequest) { fr.drop = true; close(sent) })
	var inFlight, lingering error
	f.check(p.SendAsync(f.ctx, client.Message{Value: make([]byte, 100)}, func(_ client.Receipt, err error) { inFlight = err }))
	f.check(p.SendAsync(f.ctx, text("v"), func(_ client.Receipt, err error) { lingering = err }))
	f.wait(sent, "the full batch")
	c.Close()
	wantError(t, inFlight, client.ErrClosed, client.ErrOutcomeUnknown)
	wantError(t, lingering, client.ErrClosed, client.ErrNotStored)
	wantError(t, p.SendAsync(f.ctx, text("v"), nil), client.ErrClosed, client.ErrNotStored)
	wantError(t, p.Close(f.ctx), client.ErrClosed, client.ErrOutcomeUnknown)
}

func TestEveryConcurrentFlushReportsAMessageThatWasNotStored(t *testing.T) {
	f := setUp(t, 1)
	p := f.producer(f.connect(client.Config{Timeout: shortTimeout}), client.ProducerConfig{})
	f.answerInstead(always, refusing(brokerapi.ErrorCode_NOT_ENOUGH_BOOKIES))
	// All the messages go before any flush, so that every flush waits for the same failures.
	values := numbers(0, 8)
	for _, value := range values {
		f.check(p.SendAsync(f.ctx, text(value), nil))
	}
	var callers sync.WaitGroup
	for _, value := range values {
		callers.Go(func() {
			if err := p.Flush(f.ctx); !errors.Is(err, client.ErrNotStored) {
				t.Errorf("the sender of message %s was told %v", value, err)
			}
		})
	}
	callers.Wait()
	f.wantValues(f.stored())
}

func TestFlushAndCloseAreNotNilAfterAnotherFlushHasReportedAFailure(t *testing.T) {
	f := setUp(t, 1)
	p := f.producer(f.connect(client.Config{}), client.ProducerConfig{})
	refuseOne := func() {
		f.answerInstead(always, refusing(brokerapi.ErrorCode_TOO_LARGE))
		f.check(p.SendAsync(f.ctx, text("refused"), nil))
		wantError(t, p.Flush(f.ctx), client.ErrNotStored, client.ErrTooLarge)
		f.heal()
	}
	refuseOne()
	f.send(p, "stored")
	wantError(t, p.Flush(f.ctx), client.ErrFailedEarlier)
	refuseOne()
	err := p.Close(f.ctx)
	wantError(t, err, client.ErrFailedEarlier)
	wantText(t, err, "refused by the test")
	f.wantValues(f.stored(), "stored")
}
