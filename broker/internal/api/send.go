package api

import (
	"context"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/limits"
	"github.com/quire-mq/quire/internal/record"
)

// Send does for plain messages what a client library would: it routes them,
// builds their batches, and retries for as long as that is safe.
func (h *Handler) Send(ctx context.Context, request *brokerapi.SendRequest) ([]*brokerapi.Receipt, error) {
	if err := checkSend(request); err != nil {
		return nil, err
	}
	receipts := make([]*brokerapi.Receipt, len(request.Messages))
	places := make([]int, len(request.Messages))
	for i := range places {
		places[i] = i
	}
	// What a resize refuses is routed again, once all the rest has been answered.
	for id, again := request.TopicID, false; !again || len(places) > 0; again = true {
		locator := locator{Handler: h}
		if again && !locator.fresh(ctx) {
			break
		}
		topic, err := locator.topic(ctx, request.Topic, id)
		if err == nil {
			id, err = topic.ID, h.send(ctx, request, topic, places, receipts)
		}
		if err != nil && !again {
			return nil, err
		}
		places = slices.DeleteFunc(places, func(i int) bool {
			if err != nil {
				receipts[i].Error = err
			}
			return receipts[i].Error == nil || receipts[i].Error.Code != fault.WrongLayout
		})
	}
	return receipts, nil
}

// send stores some of a request's messages, and fills in their receipts.
func (h *Handler) send(
	ctx context.Context, request *brokerapi.SendRequest, topic *metaapi.Topic, messages []int, receipts []*brokerapi.Receipt,
) *fault.Error {
	// The sender's next call may reach a broker that still routes by the old
	// layout, so no partition must be taking that.
	cut := func(p *metaapi.Partition) bool { return p.Layout >= topic.Layout }
	if request.Partition == nil && topic.Layout > 1 && !h.awaitPartitions(ctx, topic, cut) {
		return fault.New(fault.Unavailable, "topic %q is being resized", topic.Name)
	}
	batches, places, err := batchesOf(request, topic, messages)
	if err != nil {
		return err
	}
	stored := make([]*brokerapi.Receipt, len(batches))
	persist(ctx, persistence, batches,
		func(batches []*brokerapi.PartitionBatch) []*brokerapi.Receipt {
			return h.produce(ctx, &brokerapi.ProduceRequest{Batches: batches, Acks: request.Acks})
		},
		func(i int, receipt *brokerapi.Receipt) bool {
			if receipt.Error != nil && stored[i] != nil && stored[i].Error.OutcomeUnknown {
				receipt.Error = fault.Unknown(receipt.Error)
			}
			stored[i] = receipt
			return fault.Passing(receipt.Error) && (request.Producer != 0 || !receipt.Error.OutcomeUnknown)
		})

	for i, first := range stored {
		for n, place := range places[i] {
			receipt := *first
			if receipt.Offset >= 0 {
				receipt.Offset += int64(n)
			}
			receipts[place] = &receipt
		}
	}
	return nil
}

func checkSend(request *brokerapi.SendRequest) *fault.Error {
	switch {
	case request == nil:
		return errNoRequest()
	case request.Producer < 0 || request.Sequence < 0:
		return fault.New(fault.Invalid, "producer and sequence cannot be negative")
	case request.Producer != 0 && request.Partition == nil:
		return fault.New(fault.Invalid, "sequences count within a partition, so a send with a producer id must name one")
	}
	return checkAcks(request.Acks)
}

// batchesOf builds a batch for each partition, and lists the messages in each.
func batchesOf(request *brokerapi.SendRequest, topic *metaapi.Topic, messages []int) ([]*brokerapi.PartitionBatch, [][]int, *fault.Error) {
	var (
		batches  []*brokerapi.PartitionBatch
		builders []record.Builder
		places   [][]int
		index    = make(map[int32]int)
		unkeyed  = rand.N(topic.Partitions)
		now      = time.Now().UnixMilli()
	)
	for _, place := range messages {
		r := recordOf(request.Messages[place], now)
		if err := r.Check(int(topic.MaxMessageBytes)); err != nil {
			return nil, nil, fault.New(fault.TooLarge, "message %d: %v", place, err)
		}
		partition, layout := unkeyed, topic.Layout
		if request.Partition != nil {
			partition, layout = *request.Partition, 0
		} else if r.Key != nil {
			partition = record.Partition(r.Key, topic.Partitions)
		}
		i, ok := index[partition]
		if !ok {
			i, index[partition] = len(batches), len(batches)
			batches = append(batches, &brokerapi.PartitionBatch{Topic: topic.Name, TopicID: topic.ID, Partition: partition, Layout: layout})
			builders, places = append(builders, record.Builder{}), append(places, nil)
		}
		places[i] = append(places[i], place)
		if builders[i].Add(r); builders[i].Size() > limits.BatchBytes {
			return nil, nil, fault.New(fault.TooLarge,
				"the messages for partition %d are over the limit of %d MiB in one call", partition, limits.BatchBytes>>20)
		}
	}
	for i := range builders {
		batch := builders[i].Build(true)
		if request.Producer != 0 {
			batch.SetProducer(request.Producer, request.Sequence)
		}
		batches[i].Batch = batch
	}
	return batches, places, nil
}

func recordOf(message *brokerapi.Message, now int64) record.Record {
	r := record.Record{Timestamp: now, Key: message.Key, Value: message.Value}
	if message.Timestamp != nil {
		r.Timestamp = *message.Timestamp
	}
	for _, h := range message.Headers {
		r.Headers = append(r.Headers, record.Header{Key: h.Key, Value: h.Value})
	}
	return r
}
