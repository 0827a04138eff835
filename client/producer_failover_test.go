package client_test

import (
	"context"
	"fmt"
	"slices"
	"strconv"
	"sync/atomic"
	"testing"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/record"
	"github.com/quire-mq/quire/internal/testcluster"
	"github.com/quire-mq/quire/internal/testkit"
)

// isProbe reports whether a request has nothing but a message without a value.
func isProbe(r *brokerapi.ProduceRequest) bool {
	for m, err := range record.Batch(r.Batches[0].Batch).Records() {
		if err != nil || m.Value != nil {
			return false
		}
	}
	return true
}

func TestUnkeyedMessagesTimeOutWhenEveryPartitionFails(t *testing.T) {
	t.Parallel()
	for name, match := range map[string]func(*brokerapi.ProduceRequest) bool{
		"probes fail": always,
		"probes pass": func(r *brokerapi.ProduceRequest) bool { return !isProbe(r) },
	} {
		t.Run(name, func(t *testing.T) {
			f := setUp(t, 3)
			p := f.producer(f.connect(client.Config{Timeout: shortTimeout}), client.ProducerConfig{})
			f.answerInstead(match, refusing(brokerapi.ErrorCode_NOT_ENOUGH_BOOKIES))
			_, err := p.Send(f.ctx, text("refused"))
			wantError(t, err, client.ErrNotStored, client.ErrUnavailable, client.ErrNotEnoughBookies)
			f.heal()
			f.send(p, "after")
			f.wantValues(f.stored(), "after")
		})
	}
}

func TestWaitingMessageFindsWhicheverPartitionRecovers(t *testing.T) {
	f := setUp(t, 3)
	p := f.producer(f.connect(client.Config{}), client.ProducerConfig{})
	// All refuse, until the last of them to be tried has been tried.
	var tried []int32
	f.answerInstead(func(r *brokerapi.ProduceRequest) bool {
		partition := r.Batches[0].Partition
		if !slices.Contains(tried, partition) {
			tried = append(tried, partition)
			return true
		}
		return slices.Index(tried, partition) < 2
	}, refusing(brokerapi.ErrorCode_UNAVAILABLE))
	r := f.send(p, "v")
	if f.heal(); r.Partition != int(tried[2]) {
		t.Errorf("the message went to partition %d, after the refusals of %v", r.Partition, tried)
	}
	f.wantValues(f.stored(), "v")
}

func TestMessageThatWasInDoubtBeforeItMovedIsNeverCalledNotStored(t *testing.T) {
	f := setUp(t, 2)
	p := f.producer(f.connect(client.Config{Timeout: 2 * shortTimeout}), client.ProducerConfig{AllowDuplicates: true})
	first, moved := int32(-1), false
	f.onProduce(func(fr *frame, r *brokerapi.ProduceRequest) {
		if first < 0 && !isProbe(r) {
			first = r.Batches[0].Partition
		}
		if fr.drop = r.Batches[0].Partition == first; !fr.drop && !isProbe(r) {
			moved = true
			r.Batches[0].Batch[record.HeaderSize]++
		}
	})
	_, err := p.Send(f.ctx, text("v"))
	wantError(t, err, client.ErrOutcomeUnknown, client.ErrCorrupt)
	if f.heal(); !moved {
		t.Error("the message never moved")
	}
}

func TestMessagesThatAPartitionerPlacesNeverMove(t *testing.T) {
	f := setUp(t, 2)
	p := f.producer(f.connect(client.Config{Timeout: shortTimeout}), client.ProducerConfig{
		AllowDuplicates: true,
		Partitioner:     func(client.Message, int) int { return 0 },
	})
	f.answerInstead(func(r *brokerapi.ProduceRequest) bool { return r.Batches[0].Partition == 0 }, refusing(brokerapi.ErrorCode_UNAVAILABLE))
	_, err := p.Send(f.ctx, text("v"))
	wantError(t, err, client.ErrNotStored, client.ErrUnavailable)
	f.wantValues(f.stored())
}

func TestBufferFullOfAStuckPartitionsMessagesStillTakesUnkeyedOnes(t *testing.T) {
	f := setUp(t, 2)
	const size = 1000
	p := f.producer(f.connect(client.Config{Timeout: client.Forever}), client.ProducerConfig{BufferBytes: size})
	f.answerInstead(func(r *brokerapi.ProduceRequest) bool {
		return slices.ContainsFunc(r.Batches, func(b *brokerapi.PartitionBatch) bool { return b.Partition == 0 })
	}, refusing(brokerapi.ErrorCode_UNAVAILABLE))
	f.check(p.SendToAsync(f.ctx, 0, client.Message{Value: make([]byte, size)}, nil))
	for _, value := range numbers(0, 100) {
		f.send(p, value)
	}
	brief, cancel := context.WithTimeout(f.ctx, shortTimeout/20)
	defer cancel()
	wantError(t, p.SendToAsync(brief, 0, text("no room"), nil), client.ErrNotStored, context.DeadlineExceeded)
	f.wantValues(f.stored(), numbers(0, 100)...)
}

func reaches(partition int32) func(*brokerapi.ProduceRequest) bool {
	return func(r *brokerapi.ProduceRequest) bool {
		return slices.ContainsFunc(r.Batches, func(b *brokerapi.PartitionBatch) bool { return b.Partition == partition })
	}
}

// wantAscending checks that the topic holds count numbers, and that they rise within each partition.
func (f *fixture) wantAscending(count int) {
	f.t.Helper()
	stored, last := f.stored(), map[int]int{}
	for _, m := range stored {
		n, err := strconv.Atoi(string(m.Value))
		f.check(err)
		if before, ok := last[m.Partition]; ok && n <= before {
			f.t.Fatalf("partition %d holds message %d after message %d", m.Partition, n, before)
		}
		last[m.Partition] = n
	}
	if len(stored) != count {
		f.t.Fatalf("the topic holds %d messages, want %d", len(stored), count)
	}
}

func TestUnkeyedMessagesLeaveAFailingPartitionWithoutPassingEachOther(t *testing.T) {
	f := setUp(t, 2)
	c := f.connect(client.Config{})
	c.HoldBackForever()
	p := f.producer(c, client.ProducerConfig{BatchBytes: 100})
	f.answerInstead(reaches(0), refusing(brokerapi.ErrorCode_UNAVAILABLE))
	for i, value := range numbers(0, 60) {
		if i%3 == 0 {
			f.check(p.SendToAsync(f.ctx, 1, text(value), nil))
		} else {
			f.check(p.SendAsync(f.ctx, text(value), nil))
		}
	}
	f.check(p.Close(f.ctx))
	f.wantAscending(60)
}

// startStalled returns a single-copy topic whose partition 0 has lost its owner and its bookie, and so cannot be taken
// over until the first bookie is back. Partition 1 takes writes.
func startStalled(t *testing.T) (*testcluster.Cluster, client.Topic) {
	t.Helper()
	c := testcluster.Start(t, testcluster.Config{Bookies: 1, Brokers: 2})
	created := c.CreateTopic(topic, client.TopicSettings{Partitions: 2, Replicas: 1})
	for partition, owner := range c.Brokers {
		testkit.Check(t, c.Client().MovePartition(t.Context(), topic, partition, owner.Addr()))
		c.Owner(created, partition, c.Brokers[1-partition])
	}
	c.AddBookie()
	c.Kill(c.Brokers[0], c.Bookies[0])
	c.Until("partition 1 takes writes on the other bookie", func() bool {
		request := &brokerapi.SendRequest{Topic: topic, Partition: new(int32(1)), Messages: []*brokerapi.Message{{}}}
		receipts, err := c.Brokers[1].BrokerAPI().Send(t.Context(), request)
		return err == nil && receipts[0].Error == nil
	})
	return c, created
}

func TestUnkeyedMessagesLeaveAStalledPartitionAndKeyedOnesWait(t *testing.T) {
	t.Parallel()
	c, created := startStalled(t)
	cl := c.Client()
	cl.HoldBackForever()
	p := testkit.Must(cl.NewProducer(t.Context(), topic, client.ProducerConfig{BatchBytes: 100}))(t)
	keyForZero := []byte{0}
	for record.Partition(keyForZero, 2) != 0 {
		keyForZero[0]++
	}

	// Keyed and unkeyed messages take turns, so that they share batches and both partitions get some of the unkeyed.
	const count = 40
	var receipts [count]atomic.Pointer[client.Receipt]
	for n, value := range numbers(0, count) {
		m := text(value)
		if n%2 == 0 {
			m.Key = keyForZero
		}
		testkit.Check(t, p.SendAsync(t.Context(), m, func(r client.Receipt, err error) {
			if err == nil {
				receipts[n].Store(&r)
			}
		}))
	}
	for n := 1; n < count; n += 2 {
		c.Until(fmt.Sprint("message ", n, " is acknowledged"), func() bool { return receipts[n].Load() != nil })
	}
	c.Bookies[0].Start()
	testkit.Check(t, p.Close(t.Context()))

	// Partition 0 must hold the even numbers and partition 1 the odd, once each, in order, and where the receipts say.
	next := []int{0, 1}
	for _, m := range c.ReadAll(created) {
		if m.Value == nil {
			continue
		}
		n := next[m.Partition]
		if n >= count || string(m.Value) != strconv.Itoa(n) {
			t.Fatalf("partition %d holds message %s where %d is due", m.Partition, m.Value, n)
		}
		if r := receipts[n].Load(); r == nil || r.Partition != m.Partition || r.Offset != m.Offset {
			t.Fatalf("message %d is at offset %d of partition %d, but has the receipt %+v", n, m.Offset, m.Partition, r)
		}
		next[m.Partition] += 2
	}
	if min(next[0], next[1]) < count {
		t.Fatalf("the partitions end before the messages %v", next)
	}
}

func TestUnkeyedMessageStaysWhenEveryOtherPartitionHasALaterOne(t *testing.T) {
	f := setUp(t, 2)
	p := f.producer(f.connect(client.Config{Timeout: 2 * shortTimeout}), client.ProducerConfig{})
	for partition := range 2 {
		_, err := p.SendTo(f.ctx, partition, text(strconv.Itoa(partition)))
		f.check(err)
	}
	// A refusal for the rate is no sign of trouble, so the message waits while a later one is stored elsewhere.
	var code atomic.Int64
	code.Store(int64(brokerapi.ErrorCode_OVER_RATE))
	chosen, passed := make(chan int32, 1), make(chan struct{})
	failing := int32(-1)
	f.answerInsteadWith(func(r *brokerapi.ProduceRequest) bool {
		if failing < 0 {
			failing = r.Batches[0].Partition
			chosen <- failing
		}
		return reaches(failing)(r)
	}, func() brokerapi.Receipt { return refusing(brokerapi.ErrorCode(code.Load())) })
	var outcome error
	f.check(p.SendAsync(f.ctx, text("2"), func(_ client.Receipt, err error) { outcome = err; close(passed) }))
	stuck := <-chosen
	_, err := p.SendTo(f.ctx, int(1-stuck), text("3"))
	f.check(err)
	code.Store(int64(brokerapi.ErrorCode_UNAVAILABLE))
	f.wait(passed, "the message's outcome")
	f.heal()
	f.wantAscending(3)
	wantError(t, outcome, client.ErrUnavailable, client.ErrNotStored)
}

func TestMessagesThatAResizeRoutesAgainKeepTheirOrder(t *testing.T) {
	f := setUp(t, 4)
	p := f.producer(f.connect(client.Config{}), client.ProducerConfig{})
	_, err := f.client.ResizeTopic(f.ctx, topic, 1)
	f.check(err)
	// The producer learns of the resize only once all are in its buffer.
	f.setTap(func(fr *frame) { fr.cut = fr.isCall("route") })
	for _, value := range numbers(0, 200) {
		f.check(p.SendAsync(f.ctx, client.Message{Key: []byte(value), Value: []byte(value)}, nil))
	}
	f.heal()
	f.check(p.Close(f.ctx))
	f.wantAscending(200)
}
