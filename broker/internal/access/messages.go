package access

import (
	"context"

	"github.com/quire-mq/quire/internal/gen/brokerapi"
)

// What a plain message and a header count beside their bytes, so that empty ones are not free.
const (
	messageOverhead = 8
	headerOverhead  = 2
)

// IssueProducer takes the right to produce to something.
func (g *Guard) IssueProducer(ctx context.Context, floor int64) (int64, error) {
	t, err := g.identify(ctx)
	if err != nil {
		return 0, err
	}
	if len(t.Produce)+len(t.ProduceNames)+len(t.Admin)+len(t.AdminNames) == 0 {
		return 0, g.forbid(t, "produce")
	}
	return g.next.IssueProducer(ctx, floor)
}

// Produce takes the right to produce to every topic named.
func (g *Guard) Produce(ctx context.Context, request *brokerapi.ProduceRequest) ([]*brokerapi.Receipt, error) {
	batches := orZero(request).Batches
	t, err := allowTopics(ctx, g, produce, batches)
	if err != nil {
		return nil, err
	}
	if err := paceWrite(ctx, g, t, batches, func(b *brokerapi.PartitionBatch) int { return len(b.Batch) }); err != nil {
		return nil, err
	}
	return g.next.Produce(ctx, request)
}

// Send takes the right to produce to the topic.
func (g *Guard) Send(ctx context.Context, request *brokerapi.SendRequest) ([]*brokerapi.Receipt, error) {
	t, err := g.allow(ctx, produce, "topic", orZero(request).Topic)
	if err != nil {
		return nil, err
	}
	if err := paceWrite(ctx, g, t, orZero(request).Messages, sizeOf); err != nil {
		return nil, err
	}
	return g.next.Send(ctx, request)
}

// Fetch takes the right to consume from every topic named, until it is answered.
func (g *Guard) Fetch(ctx context.Context, request *brokerapi.FetchRequest) (response *brokerapi.FetchResponse, _ error) {
	t, err := allowTopics(ctx, g, consume, orZero(request).Positions)
	if err != nil {
		return nil, err
	}
	err = g.paceRead(ctx, t, request, func(request *brokerapi.FetchRequest) (_ int, err error) {
		if response, err = g.next.Fetch(ctx, request); err != nil {
			return 0, err
		}
		return total(response.Results, func(f *brokerapi.Fetched) int {
			return total(f.Batches, func(b *brokerapi.StoredBatch) int { return len(b.Batch) })
		}), g.confirm(t)
	})
	if err != nil {
		return nil, err
	}
	if response == nil {
		response = &brokerapi.FetchResponse{OutOfTouch: !g.mirror.Connected()}
	}
	return response, nil
}

// Receive takes what Fetch does.
func (g *Guard) Receive(ctx context.Context, request *brokerapi.FetchRequest) ([]*brokerapi.Received, error) {
	t, err := allowTopics(ctx, g, consume, orZero(request).Positions)
	if err != nil {
		return nil, err
	}
	received := []*brokerapi.Received{}
	err = g.paceRead(ctx, t, request, func(request *brokerapi.FetchRequest) (_ int, err error) {
		if received, err = g.next.Receive(ctx, request); err != nil {
			return 0, err
		}
		return total(received, func(r *brokerapi.Received) int {
			return total(r.Messages, func(m *brokerapi.StoredMessage) int { return sizeOf(m.Message) })
		}), g.confirm(t)
	})
	if err != nil {
		return nil, err
	}
	return received, nil
}

func sizeOf(m *brokerapi.Message) int {
	headers := total(m.Headers, func(h *brokerapi.Header) int { return headerOverhead + len(h.Key) + len(h.Value) })
	return messageOverhead + len(m.Key) + len(m.Value) + headers
}

func total[T any](items []T, size func(T) int) (sum int) {
	for _, item := range items {
		sum += size(item)
	}
	return sum
}
