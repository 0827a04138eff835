package partition

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"github.com/quire-mq/quire/broker/internal/entry"
	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/internal/backoff"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/ledger"
)

const (
	// offsetsPerLedger is how many offsets a ledger may use, and so the size of the gap that a doubtful one leaves. A
	// ledger is rolled half way. The other half lasts half an hour without the metastore, at a million messages a second.
	offsetsPerLedger = 1 << 32
	// reviewInterval is how often an owner looks for a better write set while it has a poor one. It also spaces out
	// attempts to roll.
	reviewInterval = time.Second
	// stragglerWait is how long closeNow waits for the slowest bookie. If that is not enough, its copy is repaired.
	stragglerWait = 50 * time.Millisecond

	// A ledger's default size is in proportion to its bookies' segments, so that one ledger cannot tie up a small disk.
	segmentsPerLedger = 2
	maxLedgerSize     = 128 << 20
	// Space is freed a ledger at a time, so a ledger is kept to a fraction of its topic's retention, down to a minimum.
	ledgersPerRetention = 8
	minLedgerSize       = 64 << 10
	minLedgerAge        = time.Second
)

// writeChain writes one ledger after another until the term ends or the owner fails.
func (o *owner) writeChain(ctx context.Context) (err error) {
	var next *metaapi.Ledger
	var pause backoff.Backoff
	for o.term.Err() == nil {
		if next == nil {
			if next, err = o.awaitLedger(ctx); err != nil {
				return err
			}
		}
		if err := o.awaitClock(); err != nil {
			return err
		}
		a := o.newAppender(next)
		next, err = a.run(ctx)
		stopped := a.stop()
		if err != nil {
			return err
		}
		if a.acked == a.length && o.term.Err() == nil {
			// Recovery could find no entry here that was not acknowledged, so the next ledger need not wait.
			o.inBackground(func() error { return o.closeLedger(ctx, o.term, stopped) })
		} else if err := o.closeNow(ctx, stopped); err != nil {
			return err
		}
		o.shared.Metrics.rolls.Inc()

		// If a ledger acknowledged nothing, the next is likely to fail too.
		if a.acked == 0 {
			pause.Wait(o.term)
		} else {
			pause = backoff.Backoff{}
		}
	}
	return o.term.Err()
}

// awaitLedger opens a ledger, for an owner that has none to write to.
func (o *owner) awaitLedger(ctx context.Context) (*metaapi.Ledger, error) {
	var pause backoff.Backoff
	for {
		var shortage *fault.Error
		if o.opening == nil {
			shortage = o.startOpening(ctx)
		}
		o.stall(cmp.Or(shortage, o.errWaitingFor("the metastore to give it a ledger")))
		select {
		case result := <-o.opening:
			o.opening = nil
			refusal, ok := errors.AsType[*metaapi.MetaError](result.err)
			if !ok || refusal.Code != metaapi.Code_NOT_ENOUGH_BOOKIES {
				o.stall(o.errWaitingFor("a quorum of its bookies to answer"))
				return result.ledger, result.err
			}
			o.stall(o.errTooFewBookies(refusal.Message))
			pause.Wait(o.term)
		case <-o.metadataChanged:
		case <-o.term.Done():
			return nil, o.term.Err()
		}
	}
}

// awaitClock returns once the broker has the cluster time, with which it stamps entries.
func (o *owner) awaitClock() error {
	if o.shared.Clock.IsReady() {
		return nil
	}
	o.stall(o.errWaitingFor("the metastore to tell it the time"))
	select {
	case <-o.shared.Clock.Ready():
		return nil
	case <-o.term.Done():
		return o.term.Err()
	}
}

type openResult struct {
	ledger *metaapi.Ledger
	err    error
}

// startOpening asks the metastore to add a ledger to the chain, unless that is sure to be refused. The outcome arrives
// on o.opening.
func (o *owner) startOpening(ctx context.Context) *fault.Error {
	if err := o.shared.Ledgers.CheckWritable(int(o.topic().Quorum)); err != nil {
		return o.errTooFewBookies(err.Error())
	}
	open := &metaapi.OpenLedger{
		Claim: o.claim, After: o.lastLedger,
		OffsetLimit: o.stored.nextOffset + offsetsPerLedger, Avoid: o.shared.Ledgers.Suspects(),
	}
	opening := make(chan openResult, 1)
	o.opening = opening
	o.background.Go(func() {
		id, err := o.shared.Mirror.Propose(ctx, &metaapi.Command{OpenLedger: open})
		l := o.shared.ledgerRecord(id)
		if err == nil && (l == nil || l.State != metaapi.LedgerState_OPEN) {
			err = errFenced
		}
		opening <- openResult{l, err}
	})
	return nil
}

func (p *Partition) errTooFewBookies(why string) *fault.Error {
	return fault.New(fault.NotEnoughBookies, "%s cannot take writes: %s", p.name, why)
}

// A roller decides when an appender's ledger should give way to the next. It runs on the owner's goroutine.
type roller struct {
	*appender
	// A review makes the checks that cost too much to make for each append. It is due when timer fires, when a member
	// is dropped, and when the bookies or the topic change.
	reviewDue bool
	timer     *time.Timer
	// members is how many members the ledger had left at the last look.
	members int
	// maxSize is the ledger's limit, as of the last review.
	maxSize int64
	// firstMessageAt is when the ledger was first seen to have a message.
	firstMessageAt time.Time
	// refused is true after a failed attempt to open a ledger. The next attempt waits for a review.
	refused bool
}

func newRoller(a *appender) *roller {
	size := a.shared.ledgerSize(a.topic(), a.ledger)
	return &roller{appender: a, timer: time.NewTimer(reviewInterval), members: len(a.ledger.WriteSet), maxSize: size}
}

// startIfDue starts to open the next ledger if this one is large, old, or could have better bookies. Appends go on
// meanwhile, for as long as that takes.
func (r *roller) startIfDue(ctx context.Context, progress ledger.Progress) {
	hasMessages := r.sent.nextOffset > r.lastSent.LedgerOffset
	if hasMessages && r.firstMessageAt.IsZero() {
		r.firstMessageAt = time.Now()
		r.timer.Reset(min(reviewInterval, r.shared.LedgerAge))
	}
	if progress.Remaining < r.members {
		r.members = progress.Remaining
		r.reviewDue = true
	}
	if r.opening != nil || r.refused && !r.reviewDue {
		return
	}

	outdated := r.reviewDue && r.reviewLedger()
	full := hasMessages && r.lastSent.LedgerBytes >= r.maxSize
	if outdated || full || r.ledger.OffsetLimit-r.sent.nextOffset < offsetsPerLedger/2 {
		r.refused = r.startOpening(ctx) != nil
	}
}

// reviewLedger reports whether the ledger is too old, is badly placed or no longer fits its topic's settings. It sets
// the time of the next review. A healthy ledger without messages needs none, so idle partitions cost nothing.
func (r *roller) reviewLedger() (outdated bool) {
	l, topic := r.ledger, r.topic()
	r.reviewDue, r.refused = false, false
	r.maxSize = r.shared.ledgerSize(topic, l)
	latest := r.shared.ledgerRecord(l.ID)
	replicas := int(topic.Replicas)
	settingsChanged := l.Quorum != topic.Quorum || l.Buffered != topic.Buffered || len(l.WriteSet) > replicas
	outdated = latest != nil && latest.Roll || settingsChanged || r.writer.Improvable(replicas)
	if !r.firstMessageAt.IsZero() {
		left := r.shared.ledgerAge(topic) - time.Since(r.firstMessageAt)
		outdated = outdated || left <= 0
		r.timer.Reset(left)
	}
	if outdated || r.members < replicas {
		r.timer.Reset(reviewInterval)
	}
	return outdated
}

// opened returns the next ledger, or nil if there were too few bookies for one and this ledger has to go on.
func (r *roller) opened(result openResult) (*metaapi.Ledger, error) {
	r.opening = nil
	if meta.Refused(result.err, metaapi.Code_NOT_ENOUGH_BOOKIES) {
		r.refused = true
		r.timer.Reset(reviewInterval)
		return nil, nil
	}
	return result.ledger, result.err
}

func (s *shared) ledgerSize(topic *metaapi.Topic, l *metaapi.Ledger) int64 {
	size := s.LedgerSize
	if size == 0 {
		size = maxLedgerSize
		s.Mirror.View(func(state *meta.State) {
			for _, member := range l.WriteSet {
				if n := state.Node(member.Bookie); n != nil {
					size = min(size, segmentsPerLedger*n.SegmentBytes)
				}
			}
		})
	}
	if topic.RetentionBytes == 0 {
		return size
	}
	return min(size, max(topic.RetentionBytes/ledgersPerRetention, minLedgerSize))
}

func (s *shared) ledgerAge(topic *metaapi.Topic) time.Duration {
	if topic.RetentionMs == 0 {
		return s.LedgerAge
	}
	return min(s.LedgerAge, max(retentionOf(topic)/ledgersPerRetention, minLedgerAge))
}

// A stoppedLedger has its final extent, and has yet to be closed in the metastore. Any goroutine may close it.
type stoppedLedger struct {
	id     int64
	extent *metaapi.Extent
	writer *ledger.Writer
}

// stop fixes the ledger's length, and returns the appends beyond it to the queue.
func (a *appender) stop() stoppedLedger {
	a.writer.Stop()
	a.acknowledge(a.writer.Progress())
	var unacked []*PendingAppend
	for _, f := range a.inflights {
		if pa := f.pending; pa != nil {
			// The next ledger stamps the entry again, while the original may still be on its way to a bookie.
			pa.entry = slices.Clone(pa.entry)
			unacked = append(unacked, pa)
		}
	}
	a.appends.putBack(unacked)
	return stoppedLedger{a.ledger.ID, extentOf(a.acked, a.lastAcked), a.writer}
}

// closeNow closes a ledger before the owner goes on. Once the close is committed, no recovery can revive the ledger's
// unacknowledged entries, so their appends may go to another ledger or be reported as not stored.
func (o *owner) closeNow(ctx context.Context, l stoppedLedger) error {
	o.stall(o.errWaitingFor("the metastore to close a ledger"))
	stragglers, cancel := context.WithTimeout(ctx, stragglerWait)
	defer cancel()
	if err := o.closeLedger(ctx, stragglers, l); err != nil {
		return err
	}
	o.appends.markNotStored()
	return nil
}

// closeLedger records a ledger's end. It first waits for the slower bookies, until the context stragglers ends, so that
// their copies count as whole.
func (p *Partition) closeLedger(ctx, stragglers context.Context, l stoppedLedger) error {
	_ = l.writer.AwaitMembers(stragglers, l.extent.Length)
	command := &metaapi.CloseLedger{Claim: p.claim, Ledger: l.id, Extent: l.extent, Holders: l.writer.Holders(ctx)}
	err := p.propose(ctx, metaapi.Command{CloseLedger: command})
	p.trimDue.Notify()
	return err
}

// extentOf describes a ledger by its length and last entry.
func extentOf(length int64, last entry.Header) *metaapi.Extent {
	return &metaapi.Extent{
		Length:      length,
		Bytes:       last.LedgerBytes,
		FirstOffset: last.LedgerOffset,
		EndOffset:   last.End(),
		FirstTime:   last.LedgerTime,
		LastTime:    last.Time,
	}
}
