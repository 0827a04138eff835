package client_test

import (
	"slices"
	"testing"
	"time"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/record"
)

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
	var ids journal[int64]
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
