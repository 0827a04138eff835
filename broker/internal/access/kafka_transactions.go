package access

// This file has the rules of the calls on transactions that only Kafka's protocol needs.

import (
	"context"
	"slices"

	"github.com/quire-mq/quire/broker/internal/catalog"
	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/broker/internal/txn"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
)

// MayUseTransactor reports whether the caller has the right to a transactional id.
func (l *Lookup) MayUseTransactor(id string) bool {
	return l.guard.requireTransactor(l.token, id) == nil
}

// InitKafkaTransactor needs produce on the transactional id. If resume is set, the caller has that epoch already.
func (g *Guard) InitKafkaTransactor(
	ctx context.Context, id string, timeoutMs int32, resume *metaapi.ProducerEpoch,
) (*brokerapi.Transactor, error) {
	if err := g.allowTransactor(ctx, id); err != nil {
		return nil, err
	}
	request := &brokerapi.InitTransactorRequest{ID: id, TimeoutMs: timeoutMs, Nonce: catalog.RandomID()}
	transactor, refusal := g.next.Transactions.Init(ctx, request, resume)
	return transactor, fault.OrNil(refusal)
}

// AddToTransaction needs produce on the transactional id and on the partitions' topics, and what CommitOffsets does for
// any offsets. Its error may be a *metaapi.MetaError.
func (g *Guard) AddToTransaction(ctx context.Context, add metaapi.AddToTransaction) (number int64, _ error) {
	t, err := g.allow(ctx)
	if err == nil {
		err = g.requireTransactor(t, add.Name)
	}
	if err == nil && add.Offsets != nil {
		err = g.allowOffsets(ctx, add.Offsets)
	}
	if err != nil {
		return 0, err
	}
	var denied bool
	g.mirror.View(func(s *meta.State) {
		denied = slices.ContainsFunc(add.Partitions, func(p *metaapi.TopicPartition) bool {
			topic := s.Topic(p.Topic)
			return p.Topic > s.Cluster().Sequence || topic != nil && !has(t, produce, topic.Name)
		})
	})
	if denied {
		return 0, g.forbid(t, "produce to every topic in the transaction")
	}
	return g.next.Transactions.Add(ctx, add)
}

// EndKafkaTransaction needs produce on the transactional id. latestNumber is as in txn.Service.End.
func (g *Guard) EndKafkaTransaction(
	ctx context.Context, transactor *brokerapi.Transactor, commit bool, latestNumber *int64,
) (*brokerapi.TransactionOutcome, error) {
	if err := g.allowTransactor(ctx, transactor.ID); err != nil {
		return nil, err
	}
	request := &brokerapi.EndTransactionRequest{Transactor: transactor, Commit: commit}
	outcome, refusal := g.next.Transactions.End(ctx, request, latestNumber)
	return outcome, fault.OrNil(refusal)
}

// A TransactorRecord is a transactional id as the metadata has it.
type TransactorRecord = txn.Record

// TransactorRecords needs produce on each transactional id. It leaves out the topics that the caller may not see.
func (g *Guard) TransactorRecords(ctx context.Context, ids []string) ([]*TransactorRecord, error) {
	t, err := g.allow(ctx)
	for i := 0; err == nil && i < len(ids); i++ {
		err = g.requireTransactor(t, ids[i])
	}
	if err != nil {
		return nil, err
	}
	records, err := g.next.Transactions.Records(ctx, ids)
	hidePartitions(t, records)
	return records, err
}

// ListTransactorRecords is TransactorRecords for every transactional id that the token may use.
func (g *Guard) ListTransactorRecords(ctx context.Context) ([]*TransactorRecord, error) {
	t, err := g.allow(ctx)
	if err != nil {
		return nil, err
	}
	selected := selection(t, produce, nil)
	if mayProduce(t) {
		selected.Prefixes = append(selected.Prefixes, ownIDPrefix(t))
	}
	records, err := g.next.Transactions.ListRecords(ctx, selected)
	hidePartitions(t, records)
	return records, err
}

func hidePartitions(t *metaapi.Token, records []*TransactorRecord) {
	for _, r := range records {
		if r != nil {
			r.Partitions = slices.DeleteFunc(r.Partitions, func(p txn.Partition) bool { return !has(t, see, p.Topic) })
		}
	}
}
