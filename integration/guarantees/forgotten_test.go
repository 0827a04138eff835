package guarantees_test

import (
	"fmt"
	"testing"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
)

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
	must(owner.BrokerAPI().Produce(f.t.Context(), request))(f.t)
	// A refusal waits for a snapshot, which is when producers are forgotten.
	wantCode(f.t, f.produce(owner, batch(first+others, 1, "")).Error, brokerapi.ErrorCode_OUT_OF_SEQUENCE, "")
}

func TestForgottenProducerWhoseReplyIsLostStoresItsMessageOnce(t *testing.T) {
	for _, storedFirst := range []bool{false, true} {
		t.Run(fmt.Sprint("stored before it was forgotten: ", storedFirst), func(t *testing.T) {
			f := startAlone(t, config{}, client.TopicSettings{})
			owner := f.owner()
			_, host, boot := f.IsolatedClient()
			c := must(client.New(client.Config{Brokers: []string{owner.Addr()}, Dial: boot.Dial}))(t)
			defer c.Close()
			p := must(c.NewProducer(t.Context(), f.topic.Name, client.ProducerConfig{}))(t)
			must(p.Send(t.Context(), client.Message{Value: []byte("first")}))(t)
			if !storedFirst {
				f.forgetProducers(owner)
			}

			const refusals = "quire_broker_failed_batches_total"
			refused := owner.Metric(refusals)
			f.Net.Cut(owner.Host, host)
			var receipt client.Receipt
			done := func(r client.Receipt, _ error) { receipt = r }
			f.succeed(p.SendAsync(t.Context(), client.Message{Value: []byte("second")}, done))
			if storedFirst {
				f.Until("the message is stored", func() bool { return f.seek(owner, nil).EndOffset == 2 })
				f.forgetProducers(owner)
			} else {
				f.Until("the message is refused", func() bool { return owner.Metric(refusals) > refused })
			}
			f.Net.Reset(owner.Host, host)
			f.Net.Heal()
			f.succeed(p.Close(t.Context()))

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
