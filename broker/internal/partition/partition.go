// Package partition serves the partitions that a broker owns.
//
// A Partition lasts for one epoch, and its state is divided by task. A task (task.go) is run by one goroutine at a
// time, and by none while it is idle.
//
//   - Any goroutine may use the Partition itself. Producers add to its append queue, and readers look at its log, the
//     index of what is acknowledged. Each of the two has a lock.
//   - The owner's task runs the takeover (takeover.go), and then writes a chain of ledgers (roll.go), each through an
//     appender (appender.go). Only it touches the owner, takeover, appender and roller, so they have no lock.
//   - The trimmer (retention.go) has a task and state of its own. So has the cleaner (cleaner.go), in a partition that
//     is compacted or has been truncated.
//
// The owner keeps these invariants:
//
//   - It serves nothing until every earlier ledger is closed.
//   - A message is readable only once a quorum has confirmed it and all before it.
//   - It writes to a new ledger only when the old one can gain no more entries: either all of them are acknowledged,
//     or its close has been committed.
//   - Every ledger that it appends to begins with a snapshot of the producers.
//
// If the owner is fenced or the metastore refuses it, it stops and asks for a new epoch, which reloads all its state.
package partition

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/quire-mq/quire/broker/internal/cache"
	"github.com/quire-mq/quire/broker/internal/clock"
	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/internal/backoff"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/ledger"
)

// These errors end an epoch.
var (
	errFenced  = errors.New("its ledger has been fenced")
	errDeposed = errors.New("its epoch has passed")
	// errHandOver is the only one that the owner is asked for.
	errHandOver = errors.New("it is to be handed over")
)

// errIdle does not end an epoch. It returns from the owner's task, which goes on where it was when it is next woken.
var errIdle = errors.New("the owner has nothing to do")

// Config is what a broker gives its partitions.
type Config struct {
	// Broker is this broker's id.
	Broker  string
	Mirror  *meta.Mirror
	Ledgers *ledger.Client
	Cache   *cache.Cache
	Clock   *clock.Clock
	// AppendBudget bounds the bytes that have been appended and not yet acknowledged.
	AppendBudget *semaphore.Weighted
	Metrics      *Metrics
	Logger       *slog.Logger

	// A ledger is rolled at LedgerSize bytes, or when its first message is LedgerAge old. 0 is the default of each.
	LedgerSize int64
	LedgerAge  time.Duration
	// MaxLedgers is the cluster's capacity for ledgers.
	MaxLedgers int
	// CompactedKeys bounds the keys that one pass of compaction remembers. 0 is the default.
	CompactedKeys int
}

// shared is what all of a broker's partitions have in common. It is safe for concurrent use.
type shared struct {
	*Config
	// takeovers counts the takeovers in progress. Each lasts until its first ledger has acknowledged an entry.
	takeovers atomic.Int64
	scheduler scheduler
	// epochs counts the partitions that have yet to end.
	epochs  sync.WaitGroup
	stalls  stallRegistry
	origins originIndex
	// compacting has room for one compaction at a time, and erasing for a few rewrites after truncations.
	compacting, erasing *semaphore.Weighted
}

// A Partition is one epoch of a broker's ownership. It is safe for concurrent use.
type Partition struct {
	shared *shared
	claim  *metaapi.Claim
	name   string
	// layout is the topic's layout when the epoch began. A resize ends the epoch, so the cut is always made by a
	// takeover, when every earlier ledger is closed anyway.
	layout int32
	// removed is true if a resize has removed the partition. It can then be read, but takes no new batches.
	removed bool
	traffic *traffic

	appends appendQueue
	log     log
	// lastSnapshotted is the latest ledger of this epoch whose first snapshot is acknowledged.
	lastSnapshotted atomic.Int64
	// ownershipCheck is the latest one that a read has asked for, or nil.
	ownershipCheck atomic.Pointer[PendingAppend]

	// owning is woken by appends, confirmations and the end of the epoch. trimming is woken when there may be something
	// to trim.
	owning, trimming *task
	// reviewDue makes the owner check whether its ledger should be rolled.
	reviewDue   atomic.Bool
	stopServing context.CancelCauseFunc
	hurryOnce   sync.Once
}

// startPartition returns a partition whose takeover waits for its turn. The partition stops at once when ctx ends.
func startPartition(
	ctx context.Context, s *shared, t *metaapi.Topic, record *metaapi.Partition, traffic *traffic,
) *Partition {
	p := &Partition{
		shared:  s,
		claim:   &metaapi.Claim{Topic: record.Topic, Partition: record.ID, Epoch: record.Epoch},
		name:    fmt.Sprintf("partition %d of %s", record.ID, t.Name),
		layout:  t.Layout,
		removed: meta.Removed(t, record),
		traffic: traffic,
	}
	o := &owner{Partition: p, assigned: ctx}
	o.epoch, o.endEpoch = context.WithCancelCause(ctx)
	// A context that has children takes 400 bytes more, so serving is not derived from epoch. fail ends them both.
	o.serving, p.stopServing = context.WithCancelCause(context.Background())
	o.trimmer = &trimmer{Partition: p}
	p.owning = newTask(&s.scheduler, o.work)
	p.trimming = newTask(&s.scheduler, func() { o.trimmer.work(o.serving, o.fail) })
	s.epochs.Add(1)
	s.Metrics.owned.Inc()
	context.AfterFunc(ctx, func() { o.fail(ctx.Err()) })
	p.owning.wakeInTurn()
	return p
}

// Hurry says that a call is waiting for the partition, so that its takeover should not wait for those of others.
func (p *Partition) Hurry() { p.hurryOnce.Do(p.owning.wakeNow) }

// handOver stops the owner from taking new work. It finishes the appends in flight and passes the partition on.
func (p *Partition) handOver() {
	p.stopServing(errHandOver)
	p.owning.wakeInTurn()
}

// review has the owner check whether its ledger should be rolled.
func (p *Partition) review() {
	p.reviewDue.Store(true)
	p.owning.wakeInTurn()
}

// An owner is the state that the owner's task keeps from one ledger to the next.
type owner struct {
	*Partition
	// Each of these contexts ends with the one before it. assigned lasts while the metadata gives this broker the epoch.
	// epoch ends sooner if the owner fails. serving is for taking new work: it ends when the owner is to hand over, and
	// the appends in flight then finish under epoch.
	assigned, epoch, serving context.Context
	endEpoch                 context.CancelCauseFunc
	background               sync.WaitGroup
	trimmer                  *trimmer

	tookOver, ended bool
	// current writes the open ledger. It is nil between two ledgers.
	current *roller
	// pause spaces out ledgers that fail.
	pause backoff.Backoff

	// ackedState is the partition's state after its acknowledged entries.
	ackedState partitionState
	// appendTime is the time of the latest entry, in Unix milliseconds. It never goes back.
	appendTime int64
	// stalled is set when the owner finds itself without a ledger, and cleared when a new ledger acknowledges an entry.
	stalled *stall

	// lastLedger is the latest ledger that this owner knows to be in the chain. OpenLedger asks for the ledger after
	// it. If a delayed command has opened that ledger already, the owner adopts it. Reading lastLedger from the mirror
	// would skip such a ledger, and leave it open.
	lastLedger int64
	// opening gives the outcome of the OpenLedger command in progress. It is nil if there is none.
	opening <-chan openResult
}

// work is the owner's task. It takes the partition over, and writes to it until it is to hand over or fails.
func (o *owner) work() {
	if o.ended {
		return
	}
	if err := o.serve(); !errors.Is(err, errIdle) {
		o.end(err)
	}
}

func (o *owner) serve() error {
	if !o.tookOver {
		o.tookOver = true
		if err := o.takeOver(); err != nil {
			return err
		}
	}
	if o.removed {
		return o.serveRemoved()
	}
	return o.writeChain(o.epoch)
}

// fail ends the epoch. Background work calls it if the metastore refuses it.
func (o *owner) fail(err error) {
	o.endEpoch(err)
	o.stopServing(err)
	o.owning.wakeNow()
}

// end waits for the background work, and then asks the metastore for the partition's next epoch.
func (o *owner) end(err error) {
	defer o.shared.epochs.Done()
	o.ended = true
	o.fail(err)
	o.endStall()
	o.trimmer.stop()
	o.background.Wait()
	o.shared.Metrics.owned.Dec()
	moving := o.errMoving()
	o.appends.refuse(moving)
	o.log.refuse(moving)
	if o.assigned.Err() != nil {
		return
	}

	if !errors.Is(context.Cause(o.serving), errHandOver) {
		o.shared.Metrics.abandoned.Inc()
		o.shared.Logger.Info("giving up an epoch", "partition", o.name, "reason", context.Cause(o.epoch))
	}
	// A broker that is leaving may name itself here. The metastore then leaves the partition without an owner.
	var nextOwner string
	o.shared.Mirror.View(func(s *meta.State) { nextOwner = cmp.Or(o.record(s).NextOwner, o.shared.Broker) })
	// A refusal means that the partition has been passed on already.
	_ = o.propose(o.assigned, metaapi.Command{Assign: &metaapi.Assign{Claim: o.claim, Owner: nextOwner}})
}

// inBackground runs a function on another goroutine, and ends the epoch if it fails.
func (o *owner) inBackground(run func() error) {
	o.background.Go(func() {
		if err := run(); err != nil {
			o.fail(err)
		}
	})
}

func (p *Partition) propose(ctx context.Context, command metaapi.Command) error {
	_, err := p.shared.Mirror.Propose(ctx, &command)
	return err
}

func (p *Partition) errMoving() *fault.Error {
	return fault.New(fault.NotOwner, "%s is changing hands", p.name)
}

func (p *Partition) key() meta.PartitionKey {
	return meta.PartitionKey{Topic: p.claim.Topic, Partition: p.claim.Partition}
}

// record returns the partition's record, which is blank if its topic has been deleted.
func (p *Partition) record(s *meta.State) *metaapi.Partition {
	return cmp.Or(s.Partition(p.key()), &metaapi.Partition{})
}

// topic returns the topic's record, which is blank if it has been deleted.
func (p *Partition) topic() (topic *metaapi.Topic) {
	p.shared.Mirror.View(func(s *meta.State) { topic = s.Topic(p.claim.Topic) })
	if topic == nil {
		return &metaapi.Topic{}
	}
	return topic
}

// chain returns the partition's record and ledgers, or errDeposed if the mirror has moved on to another epoch.
func (p *Partition) chain() (record *metaapi.Partition, chain []*metaapi.Ledger, err error) {
	p.shared.Mirror.View(func(s *meta.State) { record, chain = p.record(s), s.Chain(p.key()) })
	if record.Epoch != p.claim.Epoch {
		return nil, nil, errDeposed
	}
	return record, chain, nil
}
