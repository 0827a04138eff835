package kafka

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/quire-mq/quire/broker/internal/access"
	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/record"
)

func (c *call) initProducerID(
	ctx context.Context, r *kmsg.InitProducerIDRequest, out *kmsg.InitProducerIDResponse,
) error {
	out.ProducerID, out.ProducerEpoch = -1, -1
	if r.TransactionalID != nil {
		c.initTransactor(ctx, r, out)
		return nil
	}
	id, err := c.Guard.IssueProducer(ctx, 0)
	switch f, _ := errors.AsType[*fault.Error](err); {
	case err == nil:
		out.ProducerID, out.ProducerEpoch = id, 0
	case fault.Is(f, fault.Forbidden):
		out.ErrorCode = clusterAuthorizationFailed
	default:
		out.ErrorCode = coordinatorLoadInProgress
	}
	return nil
}

// A write is one batch of a request, with the place for its outcome.
type write struct {
	topic   *metaapi.Topic
	outcome *kmsg.ProduceResponseTopicPartition
}

func (c *call) produce(ctx context.Context, r *kmsg.ProduceRequest, out *kmsg.ProduceResponse) error {
	// A client that gets no response could not learn of a move, so its batches are forwarded.
	request := &brokerapi.ProduceRequest{Direct: r.Acks != 0 && !c.forwards()}
	if r.Acks == 0 {
		request.Acks = brokerapi.Acks_NONE
	}
	var requestRefused refusal
	transactor := valueOf(r.TransactionID)
	if transactor != "" && !c.lookup.MayUseTransactor(transactor) {
		requestRefused = errTransactorForbidden(transactor)
	}
	var writes []write
	out.Topics = make([]kmsg.ProduceResponseTopic, len(r.Topics))
	for i, t := range r.Topics {
		topic, err := c.lookup.ToProduce(ctx, t.Topic)
		outcomes := make([]kmsg.ProduceResponseTopicPartition, len(t.Partitions))
		out.Topics[i] = kmsg.ProduceResponseTopic{Topic: t.Topic, Partitions: outcomes}
		topicRefused := cmp.Or(requestRefused, forPartitions.of(err))
		for j, p := range t.Partitions {
			outcome := &outcomes[j]
			outcome.Default()
			outcome.Partition, outcome.BaseOffset = p.Partition, -1
			if refused := cmp.Or(topicRefused, checkWrite(r, p.Records)); refused.code != 0 {
				outcome.ErrorCode, outcome.ErrorMessage = refused.code, refused.message
				continue
			}
			writes = append(writes, write{topic, outcome})
			request.Batches = append(request.Batches, &brokerapi.PartitionBatch{
				Topic: topic.Name, TopicID: topic.ID, Partition: p.Partition, Batch: p.Records, MayReturn: true,
				TransactionalID: transactor, AlreadyAdded: transactor != "" && r.Version < produceAdds,
			})
		}
	}

	var throttled time.Duration
	receipts, err := c.Guard.Produce(access.WithDelayTotal(ctx, &throttled), request)
	out.ThrottleMillis = int32(throttled.Milliseconds())
	for i, w := range writes {
		refused := forPartitions.of(err)
		if err == nil {
			w.outcome.BaseOffset, refused = receipts[i].Offset, c.refusalFor(w, receipts[i].Error)
		}
		w.outcome.ErrorCode, w.outcome.ErrorMessage = refused.code, refused.message
	}
	c.fillStarts(writes)
	if r.Acks == 0 {
		return outcomeWithoutResponse(out)
	}
	dropLaterMessages(out)
	return nil
}

// maxExplained bounds the refusals in a response that have a message, which may be a hundred times what it refuses.
const maxExplained = 256

func dropLaterMessages(out *kmsg.ProduceResponse) {
	explained := 0
	for _, t := range out.Topics {
		for i := range t.Partitions {
			if outcome := &t.Partitions[i]; explained == maxExplained {
				outcome.ErrorMessage = nil
			} else if outcome.ErrorMessage != nil {
				explained++
			}
		}
	}
}

var (
	badAcks      = refuse(invalidRequiredAcks, "acks must be 0, 1 or -1")
	legacyFormat = refuse(unsupportedForMessageFormat, "messages must be in the format of Kafka 0.11 and later")
)

func checkWrite(r *kmsg.ProduceRequest, batch []byte) refusal {
	switch {
	case r.Acks < -1 || r.Acks > 1:
		return badAcks
	case record.IsLegacy(batch):
		return legacyFormat
	}
	return refusal{}
}

func (c *call) refusalFor(w write, err *fault.Error) refusal {
	refused := forPartitions.of(err)
	switch {
	case err == nil:
	case err.OutcomeUnknown:
		// Every other code tells the client that its batch was not stored.
		refused.code = requestTimedOut //mutant:kafka-unknown
	case err.Code == fault.TransactionEnded, err.Code == fault.TransactorNotFound:
		refused.code = c.endedCode()
	case err.Code == fault.Invalid && 0 <= w.outcome.Partition && w.outcome.Partition < w.topic.Partitions:
		refused.code = invalidRecord
	}
	return refused
}

// fillStarts tells the client where each partition starts. Without that, Java retries UNKNOWN_PRODUCER_ID for ever.
func (c *call) fillStarts(writes []write) {
	c.Mirror.View(func(s *meta.State) {
		for _, w := range writes {
			if p := s.Partition(meta.PartitionKey{Topic: w.topic.ID, Partition: w.outcome.Partition}); p != nil {
				w.outcome.LogStartOffset = p.StartOffset
			}
		}
	})
}

// outcomeWithoutResponse ends the connection if any batch has failed, which is how Kafka tells a client that asked for
// no acknowledgement.
func outcomeWithoutResponse(out *kmsg.ProduceResponse) error {
	for _, t := range out.Topics {
		for _, p := range t.Partitions {
			if p.ErrorCode != 0 {
				return fmt.Errorf("a write with acks=0 has failed: %s", *p.ErrorMessage)
			}
		}
	}
	return errNoResponse
}
