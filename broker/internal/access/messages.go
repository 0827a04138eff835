package access

// This file has the rules for writing and reading messages.

import (
	"context"

	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
)

// IssueProducer needs the right to produce to something.
func (g *Guard) IssueProducer(ctx context.Context, floor int64) (int64, error) {
	t, err := g.allow(ctx)
	if err != nil {
		return 0, err
	}
	if !mayProduce(t) {
		return 0, g.forbid(t, "produce")
	}
	return g.next.Messages.IssueProducer(ctx, floor)
}

func mayProduce(t *metaapi.Token) bool {
	return len(t.Produce)+len(t.ProduceNames)+len(t.Admin)+len(t.AdminNames) > 0
}

// Produce needs produce on every topic named, and on every transactional id.
func (g *Guard) Produce(ctx context.Context, request *brokerapi.ProduceRequest) ([]*brokerapi.Receipt, error) {
	batches := orZero(request).Batches
	t, err := allowTopics(ctx, g, produce, batches)
	for i := 0; err == nil && i < len(batches); i++ {
		if id := batches[i].TransactionalID; id != "" {
			err = g.requireTransactor(t, id)
		}
	}
	if err != nil {
		return nil, err
	}
	if err := throttleWrite(ctx, g.rates, t, batches, batchSize); err != nil {
		return nil, err
	}
	return g.next.Messages.Produce(ctx, request)
}

// Send needs produce on the topic, and on any transactional id.
func (g *Guard) Send(ctx context.Context, request *brokerapi.SendRequest) ([]*brokerapi.Receipt, error) {
	t, err := g.allow(ctx, produce.onTopic(orZero(request).Topic))
	if transactor := orZero(request).Transactor; err == nil && transactor != nil {
		err = g.requireTransactor(t, transactor.ID)
	}
	if err != nil {
		return nil, err
	}
	if err := throttleWrite(ctx, g.rates, t, orZero(request).Messages, messageSize); err != nil {
		return nil, err
	}
	return g.next.Messages.Send(ctx, request)
}

// Fetch needs consume on every topic named. It fails if the token is revoked while the call waits.
func (g *Guard) Fetch(ctx context.Context, request *brokerapi.FetchRequest) (*brokerapi.FetchResponse, error) {
	t, err := allowTopics(ctx, g, consume, orZero(request).Positions)
	if err != nil {
		return nil, err
	}
	var response *brokerapi.FetchResponse
	err = g.rates.throttleFetch(ctx, t, request, func(request *brokerapi.FetchRequest) (_ int, err error) {
		if response, err = g.next.Messages.Fetch(ctx, request); err != nil {
			return 0, err
		}
		return sum(response.Results, fetchedSize), g.auth.recheck(t)
	})
	if err != nil {
		return nil, err
	}
	if response == nil {
		response = &brokerapi.FetchResponse{OutOfTouch: !g.mirror.Connected()}
	}
	return response, nil
}

// Receive needs what Fetch does.
func (g *Guard) Receive(ctx context.Context, request *brokerapi.FetchRequest) ([]*brokerapi.Received, error) {
	t, err := allowTopics(ctx, g, consume, orZero(request).Positions)
	if err != nil {
		return nil, err
	}
	received := []*brokerapi.Received{}
	err = g.rates.throttleFetch(ctx, t, request, func(request *brokerapi.FetchRequest) (_ int, err error) {
		if received, err = g.next.Messages.Receive(ctx, request); err != nil {
			return 0, err
		}
		return sum(received, receivedSize), g.auth.recheck(t)
	})
	if err != nil {
		return nil, err
	}
	return received, nil
}

// Seek needs any right on every topic named.
func (g *Guard) Seek(ctx context.Context, request *brokerapi.SeekRequest) ([]*brokerapi.Offsets, error) {
	if _, err := allowTopics(ctx, g, see, orZero(request).Queries); err != nil {
		return nil, err
	}
	return g.next.Messages.Seek(ctx, request)
}
