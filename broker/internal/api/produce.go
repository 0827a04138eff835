package api

import (
	"context"
	"errors"
	"slices"
	"sync"

	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/broker/internal/partition"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/limits"
	"github.com/quire-mq/quire/internal/record"
	"github.com/quire-mq/quire/internal/rpc"
	"github.com/quire-mq/quire/internal/rpc/rpcserver"
)

// Produce stores batches. It holds its place on the connection until each has
// been queued, here or for its owner, so that they keep their order.
func (h *Handler) Produce(ctx context.Context, request *brokerapi.ProduceRequest) ([]*brokerapi.Receipt, error) {
	if request == nil {
		return nil, errNoRequest()
	}
	if err := checkAcks(request.Acks); err != nil {
		return nil, err
	}
	return h.produce(ctx, request), nil
}

func checkAcks(acks brokerapi.Acks) *fault.Error {
	if acks < brokerapi.Acks_QUORUM || acks > brokerapi.Acks_ALL {
		return fault.New(fault.Invalid, "acks %d is none of QUORUM, NONE, ONE and ALL", acks)
	}
	return nil
}

func (h *Handler) produce(ctx context.Context, request *brokerapi.ProduceRequest) []*brokerapi.Receipt {
	receipts := make([]*brokerapi.Receipt, len(request.Batches))
	writes := make([]*partition.PendingAppend, len(request.Batches))
	elsewhere := shares[*brokerapi.PartitionBatch]{}
	locator := locator{Handler: h, direct: request.Direct}
	for i, b := range request.Batches {
		t, err := locator.partition(ctx, b.Topic, b.TopicID, b.Partition)
		switch {
		case err != nil:
		case t.local != nil:
			writes[i], err = locator.submit(ctx, t, b, request.Acks)
		default:
			// The copy outlives this request's frame, if the call is abandoned.
			forward := *b
			forward.TopicID, forward.Batch = t.topic.ID, slices.Clone(b.Batch)
			elsewhere.add(t.addr, i, &forward)
		}
		receipts[i] = &brokerapi.Receipt{Partition: b.Partition, Offset: -1, Error: err}
	}
	var forwards sync.WaitGroup
	for addr, share := range elsewhere {
		forwards.Add(1)
		h.forwardProduce(ctx, addr, share, request.Acks, receipts, forwards.Done)
	}
	rpcserver.Release(ctx)

	for i, w := range writes {
		if w != nil {
			offset, err := w.Wait(ctx)
			receipts[i].Offset, receipts[i].Error = offset, h.withHolds(ctx, err)
		}
	}
	forwards.Wait()
	return receipts
}

func (l *locator) submit(ctx context.Context, t target, b *brokerapi.PartitionBatch, acks brokerapi.Acks) (*partition.PendingAppend, *fault.Error) {
	batch, err := record.Validate(b.Batch, int(t.topic.MaxMessageBytes))
	if err != nil {
		return nil, batchFault(err)
	}
	// An id that was never issued would, once expired, shut out those that are.
	if id := batch.Producer(); id >= 0 && !l.issued(id) {
		if !l.fresh(ctx) {
			return nil, errNoMetastore()
		}
		if !l.issued(id) {
			return nil, errNeverIssued(id)
		}
	}
	misplaced := func(id int64) bool { return id <= 0 || id >= batch.Producer() }
	if len(b.Replaces) > limits.ReplacedProducers || slices.ContainsFunc(b.Replaces, misplaced) {
		return nil, fault.New(fault.Invalid, "a batch replaces at most %d producer ids, each lower than its own",
			limits.ReplacedProducers)
	}
	return t.local.Append(ctx, batch, b, acks)
}

func batchFault(err error) *fault.Error {
	if errors.Is(err, record.ErrTooLarge) {
		return fault.New(fault.TooLarge, "%v", err)
	}
	if errors.Is(err, record.ErrHeaderKey) {
		return fault.New(fault.Invalid, "%v", err)
	}
	return fault.New(fault.CorruptBatch, "%v", err)
}

// forwardProduce sends a share without waiting, and fills in its receipts before
// it calls done.
func (h *Handler) forwardProduce(
	ctx context.Context, addr string, share *share[*brokerapi.PartitionBatch], acks brokerapi.Acks,
	receipts []*brokerapi.Receipt, done func(),
) {
	args := &brokerapi.BrokerProduceArgs{Request: &brokerapi.ProduceRequest{Batches: share.items, Acks: acks, Direct: true}}
	var result brokerapi.BrokerProduceResult
	h.Peers.Conn(addr).Go("produce", rpcserver.Forwarding(ctx, args), &result, func(err error) {
		defer done()
		failure := result.Error
		if errors.Is(err, rpc.ErrNotSent) {
			failure = forwardFault(err)
		} else if err != nil {
			failure = fault.Unknown(forwardFault(err))
		}
		for i, place := range share.places {
			if failure != nil {
				receipts[place].Error = failure
			} else {
				receipts[place] = result.Success[i]
			}
		}
	})
}
