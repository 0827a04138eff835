package client_test

import (
	"slices"
	"strconv"
	"testing"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
)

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
	p := f.producer(f.connect(client.Config{}), client.ProducerConfig{BatchBytes: 100})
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

func TestUnkeyedMessageStaysWhenEveryOtherPartitionHasALaterOne(t *testing.T) {
	f := setUp(t, 2)
	p := f.producer(f.connect(client.Config{Timeout: 2 * shortTimeout}), client.ProducerConfig{})
	for partition := range 2 {
		_, err := p.SendTo(f.ctx, partition, text(strconv.Itoa(partition)))
		f.check(err)
	}
	// A refusal for the rate is no sign of trouble, so the message waits while a later one is stored elsewhere.
	chosen, passed := make(chan int32, 1), make(chan struct{})
	failing := int32(-1)
	f.answerInstead(func(r *brokerapi.ProduceRequest) bool {
		if failing < 0 {
			failing = r.Batches[0].Partition
			chosen <- failing
		}
		return reaches(failing)(r)
	}, refusing(brokerapi.ErrorCode_OVER_RATE))
	f.check(p.SendAsync(f.ctx, text("2"), func(client.Receipt, error) { close(passed) }))
	stuck := <-chosen
	_, err := p.SendTo(f.ctx, int(1-stuck), text("3"))
	f.check(err)
	f.answerInstead(reaches(stuck), refusing(brokerapi.ErrorCode_UNAVAILABLE))
	f.wait(passed, "the message's outcome")
	f.heal()
	f.wantAscending(3)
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
