// Package partition serves the partitions that a broker owns.
//
// A Partition lasts for one epoch, and its state is divided by goroutine:
//
//   - Any goroutine may use the Partition itself. Producers add to its append queue, and readers look at its log, the
//     index of what is acknowledged. Each of the two has a lock.
//   - The owner's goroutine runs the takeover (takeover.go), and then writes a chain of ledgers (roll.go), each through
//     an appender (append.go). Only it touches the owner, takeover, appender and roller, so they have no lock.
//   - The trimmer (retention.go) has a goroutine and state of its own.
//
// The owner keeps these invariants:
//
//   - It serves nothing until every earlier ledger is closed.
//   - A message is readable only once a quorum has confirmed it and all before it.
//   - It writes to a new ledger only when the old one can gain no more entries: either all of them are acknowledged,
//     or its close has been committed.
//   - Every ledger begins with a snapshot of the producers.
//
// If the owner is fenced or the metastore refuses it, it stops and asks for a new epoch, which inherits no memory.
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
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/wake"
	"github.com/quire-mq/quire/ledger"
)

// These errors end an epoch.
var (
	errFenced  = errors.New("its ledger has been fenced")
	errDeposed = errors.New("its epoch has passed")
)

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

	// A ledger is rolled at LedgerSize bytes, or when its first message is LedgerAge old. A size of 0 is the default.
	LedgerSize int64
	LedgerAge  time.Duration
}

// shared is what all of a broker's partitions have in common. It is safe for concurrent use.
type shared struct {
	*Config
	// takeovers counts the epochs that have yet to get a ledger that works.
	takeovers atomic.Int64
	stalls    stallRegistry
	origins   originIndex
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

	// wake tells the owner of new appends and confirmations. metadataChanged tells it that the bookies or the topic have
	// changed. trimDue tells the trimmer that there may be something to trim.
	wake, metadataChanged, trimDue wake.Signal
	// handOver ends the owner's term: it finishes the appends in flight and passes the partition on.
	handOver context.CancelFunc
}

// newPartition returns a partition, and the body of its owner's goroutine, which stops at once when ctx ends.
func newPartition(ctx context.Context, s *shared, t *metaapi.Topic, record *metaapi.Partition) (*Partition, func()) {
	term, handOver := context.WithCancel(ctx)
	p := &Partition{
		shared:          s,
		claim:           &metaapi.Claim{Topic: record.Topic, Partition: record.ID, Epoch: record.Epoch},
		name:            fmt.Sprintf("partition %d of %s", record.ID, t.Name),
		layout:          t.Layout,
		removed:         meta.Removed(t, record),
		wake:            wake.NewSignal(),
		metadataChanged: wake.NewSignal(),
		trimDue:         wake.NewSignal(),
		handOver:        handOver,
	}
	return p, func() { p.run(ctx, term) }
}

// run serves until the term ends or the owner fails, and then asks the metastore for the partition's next epoch.
func (p *Partition) run(ctx, term context.Context) {
	p.shared.Metrics.owned.Inc()
	err := p.own(ctx, term)
	p.shared.Metrics.owned.Dec()
	moving := p.errMoving()
	p.appends.refuse(moving)
	p.log.refuse(moving)
	if ctx.Err() != nil {
		return
	}

	if term.Err() == nil {
		p.shared.Metrics.abandoned.Inc()
		p.shared.Logger.Info("giving up an epoch", "partition", p.name, "reason", err)
	}
	// A broker that is leaving may name itself here. The metastore then leaves the partition without an owner.
	var nextOwner string
	p.shared.Mirror.View(func(s *meta.State) { nextOwner = cmp.Or(p.record(s).NextOwner, p.shared.Broker) })
	// A refusal means that the partition has been passed on already.
	_ = p.propose(ctx, metaapi.Command{Assign: &metaapi.Assign{Claim: p.claim, Owner: nextOwner}})
}

// An owner is the state that the owner's goroutine keeps from one ledger to the next.
type owner struct {
	*Partition
	// term is the context for taking new work. It ends when the owner is to hand over, or has failed. The epoch's own
	// context outlasts it, so that the appends in flight can finish.
	term context.Context
	// fail ends the epoch. Background tasks, which appends do not wait for, call it if the metastore refuses them.
	fail       context.CancelCauseFunc
	background sync.WaitGroup

	// stored is the partition's state after its acknowledged entries.
	stored partitionState
	// appendTime is the time of the latest entry, in Unix milliseconds. It never goes back.
	appendTime int64
	// stalled is set from when the owner has no ledger until one has acknowledged an entry.
	stalled *stall

	// lastLedger is the latest ledger that this owner knows to be in the chain. It is not read from the mirror, so that
	// a ledger opened by a delayed command is adopted at the next roll instead of being left open.
	lastLedger int64
	// opening gives the outcome of the OpenLedger command in progress. It is nil if there is none.
	opening <-chan openResult
}

// own takes the partition over, and writes to it until the term ends. It returns why it stopped, once the background
// tasks have ended too.
func (p *Partition) own(ctx, term context.Context) error {
	ctx, fail := context.WithCancelCause(ctx)
	term, endTerm := context.WithCancel(term)
	defer endTerm()
	context.AfterFunc(ctx, endTerm)
	o := &owner{Partition: p, term: term, fail: fail}

	err := o.takeOver()
	if err == nil && o.removed {
		err = o.serveRemoved()
	} else if err == nil {
		err = o.writeChain(ctx)
	}
	fail(err)
	o.endStall()
	o.background.Wait()
	return context.Cause(ctx)
}

// inBackground runs a task on another goroutine, and ends the epoch if it fails.
func (o *owner) inBackground(task func() error) {
	o.background.Go(func() {
		if err := task(); err != nil {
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
