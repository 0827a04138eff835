package api

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/limits"
	"github.com/quire-mq/quire/internal/meta"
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
	// layout, so no partition must be taking that. Only a key has an order to lose.
	keyed := func(place int) bool { return request.Messages[place].Key != nil }
	cut := func(p *metaapi.Partition) bool { return p.Layout >= topic.Layout }
	if request.Partition == nil && topic.Layout > 1 && slices.ContainsFunc(messages, keyed) && !h.awaitPartitions(ctx, topic, cut) {
		return fault.New(fault.Unavailable, "topic %q is being resized", topic.Name)
	}
	s := sending{Handler: h, request: request, topic: topic, first: rand.N(topic.Partitions), deadline: time.Now().Add(persistence)}
	if !h.Mirror.Connected() {
		s.first = s.candidates()[0]
	}
	// Each try is of fewer messages, routed alike, so only the first can be refused whole.
	var refusal *fault.Error
	persist(ctx, persistence, messages,
		func(messages []int) (answers []*brokerapi.Receipt) {
			if answers, refusal = s.try(ctx, messages); refusal == nil && request.Partition == nil {
				s.divert(ctx, messages, answers)
			}
			return answers
		},
		func(i int, receipt *brokerapi.Receipt) bool {
			if last := receipts[messages[i]]; receipt.Error != nil && last != nil && last.Error.OutcomeUnknown {
				receipt.Error = fault.Unknown(receipt.Error)
			}
			receipts[messages[i]] = receipt
			return fault.Passing(receipt.Error) && (request.Producer != 0 || !receipt.Error.OutcomeUnknown)
		})
	return refusal
}

// A sending is a request as routed by one layout.
type sending struct {
	*Handler
	request *brokerapi.SendRequest
	topic   *metaapi.Topic
	// first is the partition to which messages without a key are first offered.
	first    int32
	deadline time.Time
}

// try offers some messages to their partitions once, and returns a receipt for each.
func (s *sending) try(ctx context.Context, messages []int) ([]*brokerapi.Receipt, *fault.Error) {
	batches, members, err := s.batchesOf(s.request, s.topic, messages, s.first)
	if err != nil {
		return nil, err
	}
	receipts := make([]*brokerapi.Receipt, len(messages))
	for i, receipt := range s.produce(ctx, &brokerapi.ProduceRequest{Batches: batches, Acks: s.request.Acks}) {
		spread(receipt, members[i], receipts)
	}
	return receipts, nil
}

// divert offers the messages without a key to one partition after another, for as
// long as they are certainly not stored.
func (s *sending) divert(ctx context.Context, messages []int, receipts []*brokerapi.Receipt) {
	refused := func(r *brokerapi.Receipt) bool { return fault.Passing(r.Error) && !r.Error.OutcomeUnknown }
	var unkeyed share[int]
	for i, place := range messages {
		if s.request.Messages[place].Key == nil && refused(receipts[i]) {
			unkeyed.add(i, place)
		}
	}
	if len(unkeyed.items) == 0 {
		return
	}
	// They were part of one batch that was within the limits.
	batches, _, _ := s.batchesOf(s.request, s.topic, unkeyed.items, s.first)
	for _, partition := range s.candidates() {
		if partition == s.first {
			continue
		}
		if ctx.Err() != nil || time.Now().After(s.deadline) {
			return
		}
		batches[0].Partition = partition
		if receipt := s.produce(ctx, &brokerapi.ProduceRequest{Batches: batches, Acks: s.request.Acks})[0]; !refused(receipt) {
			spread(receipt, unkeyed.places, receipts)
			return
		}
	}
}

// candidates lists every partition, going round from the first. This broker's own
// come before the others: what it forwards to a frozen owner is left in doubt, and
// without the metastore nothing replaces such an owner.
func (s *sending) candidates() []int32 {
	var own, others []int32
	for i := range s.topic.Partitions {
		partition := (s.first + i) % s.topic.Partitions
		if s.Partitions.Get(meta.PartitionKey{Topic: s.topic.ID, Partition: partition}) != nil {
			own = append(own, partition)
		} else {
			others = append(others, partition)
		}
	}
	return append(own, others...)
}

// spread gives each message of a batch its own copy of the batch's receipt.
func spread(first *brokerapi.Receipt, members []int, receipts []*brokerapi.Receipt) {
	for n, i := range members {
		receipt := *first
		if receipt.Offset >= 0 {
			receipt.Offset += int64(n)
		}
		receipts[i] = &receipt
	}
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

// batchesOf builds a batch for each partition, and lists the messages in each by
// their indexes in messages. Those without a key go to unkeyed.
func (h *Handler) batchesOf(
	request *brokerapi.SendRequest, topic *metaapi.Topic, messages []int, unkeyed int32,
) ([]*brokerapi.PartitionBatch, [][]int, *fault.Error) {
	var (
		batches  []*brokerapi.PartitionBatch
		builders []record.Builder
		members  [][]int
		index    = make(map[int32]int)
		now      = h.Clock.Now().UnixMilli()
	)
	for member, place := range messages {
		r := recordOf(request.Messages[place], now)
		if err := r.Check(int(topic.MaxMessageBytes)); err != nil {
			return nil, nil, batchFault(fmt.Errorf("message %d: %w", place, err))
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
			builders, members = append(builders, record.Builder{}), append(members, nil)
		}
		members[i] = append(members[i], member)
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
	return batches, members, nil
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
