package guarantees_test

import (
	"errors"
	"testing"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/record"
	"github.com/quire-mq/quire/internal/testcluster"
)

func TestAHeaderKeyThatIsNotUTF8IsRefused(t *testing.T) {
	t.Parallel()
	const bad, good = "caf\xe9", "café"
	ctx, c := t.Context(), testcluster.Start(t, testcluster.Config{Bookies: 1})
	c.CreateTopic("orders", client.TopicSettings{Replicas: 1})
	b := c.Brokers[0].BrokerAPI()
	invalid := func(err error) bool {
		refusal, ok := errors.AsType[*brokerapi.QuireError](err)
		return ok && refusal != nil && refusal.Code == brokerapi.ErrorCode_INVALID
	}

	p := must(c.Client().NewProducer(ctx, "orders", client.ProducerConfig{}))(t)
	_, err := p.Send(ctx, client.Message{Headers: []client.Header{{Key: bad}}})
	if !errors.Is(err, client.ErrInvalid) || !errors.Is(err, client.ErrNotStored) {
		t.Errorf("the Go client's send: got %v", err)
	}
	messages := []*brokerapi.Message{{}, {Headers: []*brokerapi.Header{{Key: bad}}}}
	if _, err := b.Send(ctx, &brokerapi.SendRequest{Topic: "orders", Messages: messages}); !invalid(err) {
		t.Errorf("Thrift's send: got %v", err)
	}
	for _, compress := range []bool{false, true} {
		var builder record.Builder
		builder.Add(record.Record{Value: make([]byte, 1000), Headers: []record.Header{{Key: good}, {Key: bad}}})
		batches := []*brokerapi.PartitionBatch{{Topic: "orders", Batch: builder.Build(compress)}}
		if receipt := must(b.Produce(ctx, &brokerapi.ProduceRequest{Batches: batches}))(t)[0]; !invalid(receipt.Error) {
			t.Errorf("a batch: got %v", receipt)
		}
	}

	receipt := must(p.Send(ctx, client.Message{Headers: []client.Header{{Key: good, Value: []byte(bad)}}}))(t)
	if receipt.Offset != 0 {
		t.Errorf("%d refused messages were stored", receipt.Offset)
	}
}
