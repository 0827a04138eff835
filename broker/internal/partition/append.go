package partition

// This file has an append as its caller sees it. The caller's goroutine queues it and waits. The owner's task checks it
// (admit.go), stores it and answers (appender.go).

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/quire-mq/quire/broker/internal/dedup"
	"github.com/quire-mq/quire/broker/internal/entry"
	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/record"
	"github.com/quire-mq/quire/ledger"
)

// appendOverhead is the memory that an append is counted as taking beside its batch, here and on its way to bookies.
const appendOverhead = 512

// A PendingAppend is a batch on its way to being acknowledged. The append queue's lock guards it while it is queued,
// and after that it belongs to the owner's task.
type PendingAppend struct {
	partition  *Partition
	receivedAt time.Time
	acks       brokerapi.Acks
	layout     int32
	batch      dedup.Batch
	// maxTimestamp is the greatest timestamp of the batch's messages.
	maxTimestamp int64
	// readTo is set only for a conditional append, such as a dead letter. Its producer has read the partition up to
	// this offset. The batch is refused if another conditional batch may lie at or beyond it.
	readTo *int64
	// replaces lists the producer ids to retire before the batch is stored.
	replaces []int64
	// inDoubt is true if the producer says that an earlier attempt may have stored the batch.
	inDoubt bool
	// entry is nil for an append that ConfirmOwnership made.
	entry entry.Entry
	// cost is what the append has taken from the AppendBudget.
	cost int64
	// mayBeStored is true while the batch is in a ledger that may keep it. A failure then has an unknown outcome.
	mayBeStored bool

	// answered is set, and done is closed, once result is set.
	answered bool
	done     chan struct{}
	result   appendResult
}

type appendResult struct {
	offset int64
	err    *fault.Error
	// writer and length let Wait serve Acks_ALL: it waits until each remaining bookie has confirmed length entries of
	// the writer's ledger. writer is nil if there is nothing more to wait for.
	writer *ledger.Writer
	length int64
}

// Append queues a copy of a valid batch, behind those appended before. It waits while the broker has too many bytes
// unacknowledged. The request has the batch, and the conditions of the append that broker.thrift describes. A
// transactional batch comes with its transaction's number.
func (p *Partition) Append(
	ctx context.Context, request *brokerapi.PartitionBatch, maxTimestamp, transaction int64, acks brokerapi.Acks,
) (*PendingAppend, *fault.Error) {
	batch := record.Batch(request.Batch)
	if batch.IsTransactional() && transaction == 0 && !p.removed {
		return nil, p.errMoving() // The caller has seen a resize that has yet to reach this owner.
	}
	pa := &PendingAppend{
		partition:  p,
		receivedAt: time.Now(),
		acks:       acks,
		layout:     request.Layout,
		batch:      dedup.Describe(batch, transaction),
		readTo:     request.ReadTo,
		replaces:   request.Replaces,
		inDoubt:    request.InDoubt,
		cost:       int64(len(batch) + appendOverhead),
		done:       make(chan struct{}),
	}
	pa.maxTimestamp, pa.batch.MayReturn = maxTimestamp, request.MayReturn //mutant:kafka-producer
	if err := p.shared.AppendBudget.Acquire(ctx, pa.cost); err != nil {
		return nil, p.errMoving()
	}
	if transaction == 0 {
		pa.entry = entry.New(p.shared.Mirror.Format(), batch)
	} else {
		// A transactional id keeps its producer id for ever, and its epoch tells a retry from a new batch.
		pa.entry, pa.batch.MayReturn = entry.NewInTransaction(transaction, batch), true
	}
	p.appends.add(pa)
	p.owning.wakeNow()
	return pa, nil
}

// ConfirmOwnership queues an append of nothing, which succeeds only if no later owner has fenced this one. It is for a
// broker that cannot ask the metastore.
func (p *Partition) ConfirmOwnership() *PendingAppend {
	pa := &PendingAppend{partition: p, receivedAt: time.Now(), done: make(chan struct{})}
	pa.batch.Producer = -1
	p.appends.add(pa)
	p.owning.wakeNow()
	return pa
}

func (pa *PendingAppend) isOwnershipCheck() bool { return pa.entry == nil }

// Wait returns the batch's first offset once as many bookies have confirmed it as its acks setting requires. The offset
// is -1 for Acks_NONE and Acks_ONE.
func (pa *PendingAppend) Wait(ctx context.Context) (int64, *fault.Error) {
	select {
	case <-pa.done:
	case <-ctx.Done():
	}
	// If both are ready, the answer wins.
	select {
	case <-pa.done:
	default:
		return -1, errShuttingDown()
	}
	switch r := pa.result; {
	case r.err != nil && r.err.Code == fault.ProducerExpired && pa.inDoubt:
		offset, err := pa.partition.findExpiredBatch(ctx, pa.batch, r.err)
		return pa.reportedOffset(offset), err
	case r.err != nil:
		return -1, r.err
	case pa.acks == brokerapi.Acks_ALL && r.writer != nil && r.writer.AwaitMembers(ctx, r.length) != nil:
		return -1, errShuttingDown()
	}
	return pa.result.offset, nil
}

func errShuttingDown() *fault.Error {
	return fault.Unknown(fault.New(fault.NotOwner, "the broker is shutting down"))
}

// An appendQueue passes appends from their callers to the owner. The AppendBudget bounds it.
type appendQueue struct {
	mu     sync.Mutex
	queued []*PendingAppend
	// refusal fails each new append at once, so that a stalled partition does not use up the budget of the others.
	refusal *fault.Error
}

func (q *appendQueue) add(pa *PendingAppend) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.refusal != nil {
		pa.fail(q.refusal)
		return
	}
	q.queued = append(q.queued, pa)
}

func (q *appendQueue) takeAll() []*PendingAppend {
	q.mu.Lock()
	defer q.mu.Unlock()
	queued := q.queued
	q.queued = nil
	return queued
}

// putBack returns appends to the front of the queue.
func (q *appendQueue) putBack(appends []*PendingAppend) {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.queued = slices.Concat(appends, q.queued)
}

// markNotStored records that no ledger will keep any of the queued appends.
func (q *appendQueue) markNotStored() {
	q.mu.Lock()
	defer q.mu.Unlock()
	for _, pa := range q.queued {
		pa.mayBeStored = false
	}
}

// refuse fails the queued appends, and all that come until accept is called.
func (q *appendQueue) refuse(err *fault.Error) {
	q.mu.Lock()
	defer q.mu.Unlock()
	for _, pa := range q.queued {
		pa.fail(err)
	}
	q.queued = nil
	q.refusal = err
}

func (q *appendQueue) accept() {
	q.mu.Lock()
	defer q.mu.Unlock()
	q.refusal = nil
}

// reportedOffset hides the offset from a producer that asked for less than the quorum.
func (pa *PendingAppend) reportedOffset(offset int64) int64 {
	if pa.acks == brokerapi.Acks_NONE || pa.acks == brokerapi.Acks_ONE {
		return -1
	}
	return offset
}

// answer gives Wait its result. Only the first call has any effect.
func (pa *PendingAppend) answer(result appendResult) {
	if !pa.answered {
		pa.answered, pa.result = true, result
		close(pa.done)
	}
}

// finish answers, and returns the append's cost to the budget. It is called once for each append.
func (pa *PendingAppend) finish(result appendResult) {
	pa.answer(result)
	pa.partition.shared.AppendBudget.Release(pa.cost)
}

func (pa *PendingAppend) fail(err *fault.Error) {
	if pa.mayBeStored {
		err = fault.Unknown(err)
	}
	if !pa.isOwnershipCheck() {
		pa.partition.shared.Metrics.failures.WithLabelValues(fault.Label(err.Code)).Inc()
	}
	pa.finish(appendResult{err: err})
}
