package messages

import (
	"context"
	"fmt"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/quire-mq/quire/broker/internal/catalog"
	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/broker/internal/route"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/limits"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/record"
	"github.com/quire-mq/quire/internal/xslices"
)

// Send does for plain messages what a client library would: it picks their
// partitions, builds their batches, and retries for as long as that is safe.
func (s *Service) Send(ctx context.Context, request *brokerapi.SendRequest) ([]*brokerapi.Receipt, error) {
	if err := checkSend(request); err != nil {
		return nil, err
	}
	topic, err := catalog.New(s.Mirror).Topic(ctx, request.Topic, request.TopicID)
	if err != nil {
		return nil, err
	}
	receipts := make([]*brokerapi.Receipt, len(request.Messages))
	pending := xslices.Range(len(request.Messages))
	if err := s.send(ctx, request, topic, pending, receipts); err != nil {
		return nil, err
	}
	// Every message now has an answer, so the messages that a resize refused can be sent again by the new layout.
	for {
		pending = slices.DeleteFunc(pending, func(i int) bool { return !fault.Is(receipts[i].Error, fault.WrongLayout) })
		cat := catalog.New(s.Mirror)
		if len(pending) == 0 || !cat.Refresh(ctx) {
			return receipts, nil
		}
		if topic, err = cat.Topic(ctx, request.Topic, topic.ID); err == nil {
			err = s.send(ctx, request, topic, pending, receipts)
		}
		if err != nil {
			for _, i := range pending {
				receipts[i].Error = err
			}
			return receipts, nil
		}
	}
}

func checkSend(request *brokerapi.SendRequest) *fault.Error {
	switch {
	case request == nil:
		return fault.NoRequest()
	case request.Producer < 0 || request.Sequence < 0:
		return fault.New(fault.Invalid, "producer and sequence cannot be negative")
	case request.Producer != 0 && request.Transactor != nil:
		return fault.New(fault.Invalid, "a send has a producer id or a transactor, not both")
	case hasSequence(request) && request.Partition == nil:
		return fault.New(fault.Invalid,
			"sequences count within a partition, so a send with a producer id or a transactor must name one")
	}
	return checkAcks(request.Acks)
}

// hasSequence reports whether a request is safe to retry.
func hasSequence(request *brokerapi.SendRequest) bool {
	return request.Producer != 0 || request.Transactor != nil
}

// A sender sends a request's messages by one layout of their topic. Its methods
// name messages by their indexes in the request.
type sender struct {
	*Service
	request *brokerapi.SendRequest
	topic   *metaapi.Topic
	// unkeyed is the partition that is tried first for messages without a key.
	unkeyed  int32
	deadline time.Time
}

// send stores some of a request's messages and fills in their receipts. If it returns an error, it has stored none.
func (s *Service) send(
	ctx context.Context, request *brokerapi.SendRequest, topic *metaapi.Topic,
	messages []int, receipts []*brokerapi.Receipt,
) (refusal *fault.Error) {
	// The client's next call may reach a broker that still routes by the old layout. For a key
	// to keep its order, every partition must by then refuse that layout.
	keyed := func(i int) bool { return request.Messages[i].Key != nil }
	needsCut := request.Partition == nil && topic.Layout > 1 && slices.ContainsFunc(messages, keyed)
	if needsCut && !catalog.New(s.Mirror).AwaitLayout(ctx, topic) {
		return fault.New(fault.Unavailable, "topic %q is being resized", topic.Name)
	}
	limit := s.Mirror.ShortenInTests(route.MoveTimeout)
	sender := sender{s, request, topic, rand.N(topic.Partitions), time.Now().Add(limit)}
	if !s.Mirror.Connected() {
		sender.unkeyed = sender.candidates()[0]
	}
	try := func(messages []int) (answers []*brokerapi.Receipt) {
		// Only the first try can be refused as a whole, since a later try sends a subset to the same partitions.
		answers, refusal = sender.try(ctx, messages)
		return answers
	}
	route.RetryEach(ctx, limit, messages, try, func(i int, receipt *brokerapi.Receipt) bool {
		if previous := receipts[messages[i]]; receipt.Error != nil && previous != nil && previous.Error.OutcomeUnknown {
			receipt.Error = fault.Unknown(receipt.Error)
		}
		receipts[messages[i]] = receipt
		return fault.Retriable(receipt.Error) && (hasSequence(request) || !receipt.Error.OutcomeUnknown)
	})
	return refusal
}

// try offers some messages to their partitions once, and returns a receipt for each.
func (s *sender) try(ctx context.Context, messages []int) ([]*brokerapi.Receipt, *fault.Error) {
	batches, contents, err := s.batches(messages)
	if err != nil {
		return nil, err
	}
	receipts := make([]*brokerapi.Receipt, len(messages))
	for i, receipt := range s.produce(ctx, &brokerapi.ProduceRequest{Batches: batches, Acks: s.request.Acks}) {
		copyReceipt(receipts, contents[i], receipt)
	}
	if s.request.Partition == nil {
		s.tryOtherPartitions(ctx, messages, receipts)
	}
	return receipts, nil
}

// tryOtherPartitions offers the messages without a key to one partition after
// another, for as long as it is certain that they have not been stored.
func (s *sender) tryOtherPartitions(ctx context.Context, messages []int, receipts []*brokerapi.Receipt) {
	refused := func(r *brokerapi.Receipt) bool { return fault.Retriable(r.Error) && !r.Error.OutcomeUnknown }
	var unkeyed route.Subset[int]
	for i, message := range messages {
		if s.request.Messages[message].Key == nil && refused(receipts[i]) {
			unkeyed.Add(i, message)
		}
	}
	if len(unkeyed.Items) == 0 {
		return
	}
	// This cannot fail, since these messages were part of one batch that was within the limits.
	batches, _, _ := s.batches(unkeyed.Items)
	for _, partition := range s.candidates() {
		if partition == s.unkeyed {
			continue
		}
		if ctx.Err() != nil || time.Now().After(s.deadline) {
			return
		}
		batches[0].Partition = partition
		receipt := s.produce(ctx, &brokerapi.ProduceRequest{Batches: batches, Acks: s.request.Acks})[0]
		if !refused(receipt) {
			copyReceipt(receipts, unkeyed.Indexes, receipt)
			return
		}
	}
}

// candidates lists every partition, going round from s.unkeyed, with this broker's own first. Local partitions are
// safer: a batch that is forwarded to a frozen owner has an unknown outcome, and while the metastore is down nothing
// replaces that owner.
func (s *sender) candidates() []int32 {
	var own, others []int32
	for i := range s.topic.Partitions {
		partition := (s.unkeyed + i) % s.topic.Partitions
		if s.Partitions.Get(meta.PartitionKey{Topic: s.topic.ID, Partition: partition}) != nil {
			own = append(own, partition)
		} else {
			others = append(others, partition)
		}
	}
	return append(own, others...)
}

// batches builds a batch for each partition. contents lists what each holds, as indexes into messages.
func (s *sender) batches(messages []int) (batches []*brokerapi.PartitionBatch, contents [][]int, _ *fault.Error) {
	var builders []record.Builder
	batchOf := make(map[int32]int)
	now := s.Clock.Now().UnixMilli()
	for n, message := range messages {
		r := recordOf(s.request.Messages[message], now)
		if err := r.Check(int(s.topic.MaxMessageBytes)); err != nil {
			return nil, nil, batchFault(fmt.Errorf("message %d: %w", message, err))
		}
		partition, layout := s.partitionFor(r.Key)
		i, ok := batchOf[partition]
		if !ok {
			i = len(batches)
			batchOf[partition] = i
			batches = append(batches,
				&brokerapi.PartitionBatch{Topic: s.topic.Name, TopicID: s.topic.ID, Partition: partition, Layout: layout})
			builders = append(builders, record.Builder{})
			contents = append(contents, nil)
		}
		contents[i] = append(contents[i], n)
		builders[i].Add(r)
		if builders[i].Size() > limits.BatchBytes {
			return nil, nil, fault.New(fault.TooLarge,
				"the messages for partition %d are over the limit of %d MiB in one call", partition, limits.BatchBytes>>20)
		}
	}
	for i := range builders {
		batch := builders[i].Build(record.Snappy)
		if s.request.Producer != 0 {
			batch.SetProducer(s.request.Producer, s.request.Sequence)
			// The broker cannot tell a first request from a retry.
			batches[i].InDoubt, batches[i].Replaces = true, s.request.Replaces
		}
		if t := s.request.Transactor; t != nil {
			batch.SetTransactional(t.Producer, t.Epoch, s.request.Sequence)
			batches[i].TransactionalID = t.ID
		}
		batches[i].Batch = batch
	}
	return batches, contents, nil
}

// partitionFor returns a message's partition, and the layout that the choice depends on, or 0 for none.
func (s *sender) partitionFor(key []byte) (partition, layout int32) {
	switch {
	case s.request.Partition != nil:
		return *s.request.Partition, 0
	case key != nil:
		return record.Partition(key, s.topic.Partitions), s.topic.Layout
	}
	return s.unkeyed, s.topic.Layout
}

// copyReceipt gives each message of a batch its own copy of the batch's receipt, with its own offset.
func copyReceipt(receipts []*brokerapi.Receipt, indexes []int, batch *brokerapi.Receipt) {
	for n, i := range indexes {
		receipt := *batch
		if receipt.Offset >= 0 {
			receipt.Offset += int64(n)
		}
		receipts[i] = &receipt
	}
}

func recordOf(message *brokerapi.Message, now int64) record.Record {
	r := record.Record{Timestamp: now, Key: message.Key, Value: message.Value}
	if message.Timestamp != nil {
		r.Timestamp = *message.Timestamp
	}
	r.Headers = xslices.Map(message.Headers, func(h *brokerapi.Header) record.Header { return record.Header(*h) })
	return r
}

// These are about what a plain message and a header take in a reply beside their bytes.
const (
	messageOverhead = 64
	headerOverhead  = 16
)

// Receive is Fetch for a client that cannot decode batches. It reports partitions that are moving
// only if no other has anything to report, and only once it has waited for them.
func (s *Service) Receive(ctx context.Context, request *brokerapi.FetchRequest) ([]*brokerapi.Received, error) {
	if err := checkFetch(request); err != nil {
		return nil, err
	}
	if slices.ContainsFunc(request.Positions, (*brokerapi.Position).IsSetIsolation) {
		return nil, fault.New(fault.Invalid, "receive gives only committed messages; use fetch for another isolation")
	}
	deadline := time.Now().Add(route.WaitTime(request.WaitMs))
	return buildReply(ctx, request, func(budget int) ([]*brokerapi.Received, int) {
		results := s.fetchServed(ctx, request, budget, deadline)
		received, size := decode(request, results, budget)
		// Messages may point into their batches, and so keep those in memory.
		return received, max(size, batchBytes(results))
	})
}

// fetchServed repeats a fetch for as long as all that it reports is partitions that are moving.
func (s *Service) fetchServed(
	ctx context.Context, request *brokerapi.FetchRequest, budget int, deadline time.Time,
) (results []*brokerapi.Fetched) {
	moving := func(f *brokerapi.Fetched) bool { return fault.Is(f.Error, fault.NotOwner) }
	route.Retry(ctx, route.MoveTimeout, func() bool {
		results = s.fetch(ctx, request, budget, deadline).Results
		if served := slices.DeleteFunc(slices.Clone(results), moving); len(served) > 0 {
			results = served
			return false
		}
		return len(results) > 0
	})
	return results
}

// decode unpacks batches until the budget is spent, and returns the size of the messages. Plain messages may take many
// times the bytes of their batch.
func decode(request *brokerapi.FetchRequest, results []*brokerapi.Fetched, budget int) ([]*brokerapi.Received, int) {
	left := budget
	received := make([]*brokerapi.Received, 0, len(results))
	for _, f := range results {
		r := &brokerapi.Received{
			Position: f.Position, Gap: f.Gap, Error: f.Error, EndOffset: f.EndOffset,
			NextOffset: request.Positions[f.Position].Offset,
		}
		if f.Gap != nil {
			r.NextOffset = f.Gap.NextOffset
			if f.Gap.Reason == brokerapi.GapReason_COMPACTED {
				r.Gap = nil
			}
		}
		received = append(received, r)
		if left = unpack(r, f.Batches, left); left <= 0 {
			break
		}
	}
	return received, budget - left
}

// unpack adds messages to r from its next offset on, and returns what is left of the budget.
func unpack(r *brokerapi.Received, batches []*brokerapi.StoredBatch, budget int) (left int) {
	// The messages before the offset stay in memory with those of their batch that follow, so they count in the end.
	skipped := 0
	defer func() { left -= skipped }()
	for _, batch := range batches {
		for m, err := range record.Batch(batch.Batch).Records() {
			if err != nil {
				// The messages so far are good. If there are any, the error is left for the next call to meet.
				if len(r.Messages) == 0 {
					r.Error = batchFault(err)
				}
				return budget
			}
			if m.Offset < r.NextOffset {
				skipped += m.Size()
				continue
			}
			stored := &brokerapi.StoredMessage{Offset: m.Offset, AppendTime: batch.AppendTime, Message: messageOf(m)}
			r.Messages = append(r.Messages, stored)
			r.NextOffset = m.Offset + 1
			budget -= m.Size() + messageOverhead + headerOverhead*len(m.Headers)
			if budget <= 0 {
				return budget
			}
		}
	}
	return budget
}

func messageOf(r record.Record) *brokerapi.Message {
	headers := xslices.Map(r.Headers, func(h record.Header) *brokerapi.Header { return new(brokerapi.Header(h)) })
	return &brokerapi.Message{Key: r.Key, Value: r.Value, Headers: headers, Timestamp: &r.Timestamp}
}
