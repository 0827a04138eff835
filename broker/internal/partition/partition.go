// Package partition serves the partitions that a broker owns.
//
// A Partition lasts for one epoch. One goroutine, its owner, takes it over and
// then writes a chain of ledgers. Writers reach the owner through the intake,
// and readers see what it has acknowledged through the log. The owner keeps
// these invariants:
//
//   - It serves nothing until every earlier ledger is closed.
//   - A message is readable only once a quorum has confirmed it and all before it.
//   - It writes to a new ledger only when the old one can gain no more entries:
//     either all of them are acknowledged, or its close has been committed.
//   - Every ledger begins with a snapshot of the producers.
//
// On any doubt it stops, and asks for a new epoch. Nothing is carried over.
package partition

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"

	"github.com/quire-mq/quire/broker/internal/cache"
	"github.com/quire-mq/quire/broker/internal/clock"
	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/ledger"
)

// Config is what all of a broker's partitions share.
type Config struct {
	// Broker is this broker's id.
	Broker  string
	Mirror  *meta.Mirror
	Ledgers *ledger.Client
	Cache   *cache.Cache
	Clock   *clock.Clock
	// AppendBudget bounds the bytes that have been submitted and not yet acknowledged.
	AppendBudget *semaphore.Weighted
	Metrics      *Metrics
	Logger       *slog.Logger

	// A ledger is rolled at this size, unless it is 0, or when its first message is this old.
	LedgerSize int64
	LedgerAge  time.Duration

	// takeovers counts the epochs that have yet to get a ledger that works.
	takeovers atomic.Int64
	stalls    stalls
	origins   originIndex
}

// A Partition is one epoch of a broker's ownership. Its exported methods are
// safe for concurrent use.
type Partition struct {
	host  *Config
	claim *metaapi.Claim
	name  string
	// layout is the topic's when the epoch began. A resize ends the epoch, so the
	// cut is made by a takeover, when every earlier ledger is closed anyway.
	layout  int32
	removed bool
	traffic *traffic

	intake intake
	log    log
	// wake tells the owner of new writes and progress; review, that the
	// bookies or the topic have changed.
	wake, review signal
	// untidy says that the chain may have something to trim. snapshotted is the
	// latest ledger of this epoch whose first snapshot is acknowledged.
	untidy      signal
	snapshotted atomic.Int64
	// closings is in order of ledger. Only the goroutine that trims uses it.
	closings []closing

	// resign asks the owner to finish its writes and hand over. depose stops it at once.
	resign, depose context.CancelFunc
}

// A signal wakes a goroutine. Several raised before it looks count as one.
type signal chan struct{}

func (s signal) raise() {
	select {
	case s <- struct{}{}:
	default:
	}
}

// errFenced ends an epoch whose ledger somebody else has fenced.
var errFenced = errors.New("its ledger has been fenced")

// newPartition returns a partition, and the body of its owner's goroutine.
func newPartition(ctx context.Context, host *Config, topic *metaapi.Topic, record *metaapi.Partition) (*Partition, func()) {
	p := &Partition{
		host:    host,
		claim:   &metaapi.Claim{Topic: record.Topic, Partition: record.ID, Epoch: record.Epoch},
		name:    fmt.Sprintf("partition %d of %s", record.ID, topic.Name),
		layout:  topic.Layout,
		removed: meta.Removed(topic, record),
		wake:    make(signal, 1),
		review:  make(signal, 1),
		untidy:  make(signal, 1),
	}
	ctx, p.depose = context.WithCancel(ctx)
	tenure, resign := context.WithCancel(ctx)
	p.resign = resign
	return p, func() {
		defer p.depose()
		p.run(ctx, tenure)
	}
}

// run serves until tenure ends or doubt arises, and then passes the partition on.
func (p *Partition) run(ctx, tenure context.Context) {
	p.host.Metrics.owned.Inc()
	err := serve(ctx, tenure, p)
	p.host.Metrics.owned.Dec()
	moving := p.moving()
	p.intake.refuse(moving)
	p.log.refuse(moving)
	if ctx.Err() != nil {
		return
	}

	if tenure.Err() == nil {
		p.host.Metrics.abandoned.Inc()
		p.host.Logger.Info("giving up an epoch", "partition", p.name, "reason", err)
	}
	// The metastore gives a broker that is leaving nothing, even if it names itself.
	var successor string
	p.host.Mirror.View(func(s *meta.State) { successor = cmp.Or(p.record(s).NextOwner, p.host.Broker) })
	// A refusal means that the partition has been passed on already.
	_ = p.propose(ctx, metaapi.Command{Assign: &metaapi.Assign{Claim: p.claim, Owner: successor}})
}

func (p *Partition) propose(ctx context.Context, command metaapi.Command) error {
	_, err := p.host.Mirror.Propose(ctx, &command)
	return err
}

func (p *Partition) moving() *fault.Error {
	return fault.New(fault.NotOwner, "%s is changing hands", p.name)
}

func (p *Partition) key() meta.PartitionKey {
	return meta.PartitionKey{Topic: p.claim.Topic, Partition: p.claim.Partition}
}

// record returns the partition's record, which is blank if its topic has gone.
func (p *Partition) record(s *meta.State) *metaapi.Partition {
	if record := s.Partition(p.key()); record != nil {
		return record
	}
	return &metaapi.Partition{}
}

// topic returns the topic's record, which is blank if it has gone.
func (p *Partition) topic() (topic *metaapi.Topic) {
	p.host.Mirror.View(func(s *meta.State) { topic = s.Topic(p.claim.Topic) })
	if topic == nil {
		return &metaapi.Topic{}
	}
	return topic
}
