package partition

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

// writeOverhead stands for what a write costs beside its batch, here and on the
// way to each bookie.
const writeOverhead = 512

// A PendingAppend is a batch on its way to being acknowledged. It belongs to the intake
// while it is queued, and then to the owner.
type PendingAppend struct {
	host      *Config
	submitted time.Time
	acks      brokerapi.Acks
	layout    int32
	batch     dedup.Batch
	// readTo is nil unless the write is conditional.
	readTo *int64
	// replaces lists the ids to retire before the batch is stored.
	replaces []int64
	// searchIn is set if an earlier attempt may have stored the batch.
	searchIn *Partition
	// entry is nil for a write that only confirms ownership.
	entry entry.Entry
	cost  int64
	// exposed is set while the batch is in a ledger that may keep it.
	exposed bool

	answered bool
	done     chan struct{}
	outcome  outcome
}

type outcome struct {
	offset int64
	err    *fault.Error
	// The batch is within this length of this writer's ledger, if there is one.
	writer *ledger.Writer
	length int64
}

// Append queues a copy of a valid batch, behind those submitted before. It waits
// while the broker has too much unacknowledged. The request gives the conditions
// of the write, as broker.thrift describes them.
func (p *Partition) Append(
	ctx context.Context, batch record.Batch, request *brokerapi.PartitionBatch, acks brokerapi.Acks,
) (*PendingAppend, *fault.Error) {
	w := &PendingAppend{
		host:      p.host,
		submitted: time.Now(),
		acks:      acks,
		layout:    request.Layout,
		batch:     dedup.Describe(batch),
		readTo:    request.ReadTo,
		replaces:  request.Replaces,
		cost:      int64(len(batch) + writeOverhead),
		done:      make(chan struct{}),
	}
	if request.InDoubt {
		w.searchIn = p
	}
	if err := p.host.AppendBudget.Acquire(ctx, w.cost); err != nil {
		return nil, p.moving()
	}
	w.entry = entry.New(batch)
	p.intake.add(w)
	p.wake.raise()
	return w, nil
}

// ConfirmOwnership queues a write of nothing, which succeeds only if no successor has
// fenced this owner. It is for an owner that cannot ask the metastore.
func (p *Partition) ConfirmOwnership() *PendingAppend {
	w := &PendingAppend{host: p.host, submitted: time.Now(), batch: dedup.Batch{Producer: -1}, done: make(chan struct{})}
	p.intake.add(w)
	p.wake.raise()
	return w
}

// Wait returns the batch's first offset once it is as safe as its acks ask. The
// offset is -1 if they ask for less than the quorum.
func (w *PendingAppend) Wait(ctx context.Context) (int64, *fault.Error) {
	select {
	case <-w.done:
	case <-ctx.Done():
	}
	select {
	case <-w.done:
		if err := w.outcome.err; err != nil && err.Code == fault.ProducerExpired && w.searchIn != nil {
			offset, err := w.searchIn.searchForgotten(ctx, w.batch, err)
			return w.stored(offset).offset, err
		}
		if w.outcome.err != nil {
			return -1, w.outcome.err
		}
		if w.acks != brokerapi.Acks_ALL || w.outcome.writer == nil || w.outcome.writer.Settle(ctx, w.outcome.length) == nil {
			return w.outcome.offset, nil
		}
	default:
	}
	return -1, fault.Unknown(fault.New(fault.NotOwner, "the broker is shutting down"))
}

// stored is the outcome of a batch that a quorum has.
func (w *PendingAppend) stored(offset int64) outcome {
	if w.acks == brokerapi.Acks_NONE || w.acks == brokerapi.Acks_ONE {
		offset = -1
	}
	return outcome{offset: offset}
}

// answer gives the producer an outcome, unless it has had one.
func (w *PendingAppend) answer(o outcome) {
	if !w.answered {
		w.answered, w.outcome = true, o
		close(w.done)
	}
}

// finish ends the write's time in the broker.
func (w *PendingAppend) finish(o outcome) {
	w.answer(o)
	w.host.AppendBudget.Release(w.cost)
}

func (w *PendingAppend) fail(err *fault.Error) {
	if w.exposed {
		err = fault.Unknown(err)
	}
	if w.entry != nil {
		w.host.Metrics.failures.WithLabelValues(fault.Label(err.Code)).Inc()
	}
	w.finish(outcome{err: err})
}

// An intake queues a partition's writes for its owner. The broker's room bounds it.
type intake struct {
	mu    sync.Mutex
	queue []*PendingAppend
	// refusal fails each new write at once, so that a partition that is stuck
	// does not use up the room of those that are not.
	refusal *fault.Error
}

func (in *intake) add(w *PendingAppend) {
	in.mu.Lock()
	defer in.mu.Unlock()
	if in.refusal != nil {
		w.fail(in.refusal)
		return
	}
	in.queue = append(in.queue, w)
}

func (in *intake) take() []*PendingAppend {
	in.mu.Lock()
	defer in.mu.Unlock()
	queue := in.queue
	in.queue = nil
	return queue
}

// putBack returns writes to the front of the queue.
func (in *intake) putBack(writes []*PendingAppend) {
	in.mu.Lock()
	defer in.mu.Unlock()
	in.queue = slices.Concat(writes, in.queue)
}

// conceal records that no ledger will keep any of the queued writes.
func (in *intake) conceal() {
	in.mu.Lock()
	defer in.mu.Unlock()
	for _, w := range in.queue {
		w.exposed = false
	}
}

// refuse fails the queued writes, and all that come until accept is called.
func (in *intake) refuse(err *fault.Error) {
	in.mu.Lock()
	defer in.mu.Unlock()
	for _, w := range in.queue {
		w.fail(err)
	}
	in.queue, in.refusal = nil, err
}

func (in *intake) accept() {
	in.mu.Lock()
	defer in.mu.Unlock()
	in.refusal = nil
}
