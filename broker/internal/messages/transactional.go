package messages

import (
	"context"
	"fmt"
	"time"

	"github.com/quire-mq/quire/broker/internal/catalog"
	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/record"
)

// findTransaction returns the number of a valid batch's transaction, or 0 if it is in none. At the transaction's first
// batch for a partition, it adds the partition to the transaction.
func (s *Service) findTransaction(
	ctx context.Context, cat *catalog.Catalog, topic *metaapi.Topic, b *brokerapi.PartitionBatch,
	request *brokerapi.ProduceRequest,
) (int64, *fault.Error) {
	batch := record.Batch(b.Batch)
	switch {
	case batch.IsTransactional() != (b.TransactionalID != ""):
		return 0, fault.New(fault.Invalid, "a batch must have a transactional id if it is transactional, and not otherwise")
	case !batch.IsTransactional() || b.Partition >= topic.Partitions:
		return 0, nil // A removed partition stores nothing, and says why.
	case request.Acks == brokerapi.Acks_NONE || request.Acks == brokerapi.Acks_ONE:
		return 0, fault.New(fault.Invalid, "a transaction's messages need acks QUORUM or ALL")
	}
	writer := &metaapi.ProducerEpoch{Producer: batch.Producer(), Epoch: batch.Epoch()}
	if number := s.openNumber(topic, b, writer); number != 0 {
		return number, nil
	}
	add := &metaapi.AddToTransaction{Name: b.TransactionalID, Writer: writer, Time: s.Clock.Now().UnixMilli()}
	if b.AlreadyAdded {
		// The mirror is usually just behind.
		if !cat.Refresh(ctx) {
			return 0, fault.NoMetastore()
		}
		if number := s.openNumber(topic, b, writer); number != 0 {
			return number, nil
		}
		add.OnlyIfOpen = true // The command changes nothing, and finds out whether the epoch has passed.
	} else {
		add.Partitions = partitionsWith(topic, b, request)
	}
	if _, err := cat.Propose(ctx, &metaapi.Command{AddToTransaction: add}); err != nil {
		// Whatever has become of the command, the batch has not been stored.
		return 0, fault.New(err.Code, "%s", err.Message)
	}
	switch number := s.openNumber(topic, b, writer); {
	case number != 0:
		return number, nil
	case b.AlreadyAdded:
		return 0, fault.New(fault.Invalid, "partition %d of %s has not been added to the transaction",
			b.Partition, topic.Name)
	}
	return 0, fault.New(fault.TransactionEnded, "the batch's transaction has just ended")
}

// openNumber returns the number of a batch's transaction, if the mirror shows that as open in the batch's partition.
func (s *Service) openNumber(
	topic *metaapi.Topic, b *brokerapi.PartitionBatch, writer *metaapi.ProducerEpoch,
) (number int64) {
	s.Mirror.View(func(state *meta.State) {
		t, key := state.Transactor(b.TransactionalID), meta.PartitionKey{Topic: topic.ID, Partition: b.Partition}
		if t != nil && t.Open && t.Current.Equals(writer) && state.Participant(key, t.Number) != nil {
			number = t.Number
		}
	})
	return number
}

// partitionsWith returns the partitions of a request's batches that have the same topic and transactional id as one of
// them, so that one command adds them all.
func partitionsWith(
	topic *metaapi.Topic, b *brokerapi.PartitionBatch, request *brokerapi.ProduceRequest,
) (partitions []*metaapi.TopicPartition) {
	named := make(map[int32]bool)
	for _, other := range request.Batches {
		id := other.Partition
		alike := other.Topic == b.Topic && other.TransactionalID == b.TransactionalID
		if alike && 0 <= id && id < topic.Partitions && !named[id] {
			partitions, named[id] = append(partitions, &metaapi.TopicPartition{Topic: topic.ID, Partition: id}), true
		}
	}
	return partitions
}

// WaitingFor returns the note of a group or a queue that has read up to an open transaction.
func WaitingFor(open *brokerapi.OpenTransaction) string {
	age := time.Duration(open.AgeMs) * time.Millisecond
	return fmt.Sprintf("waiting for a transaction of %q, which has been open for %v", open.ID,
		age.Round(100*time.Millisecond))
}
