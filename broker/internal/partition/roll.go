package partition

import (
	"cmp"
	"context"
	"errors"
	"math"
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
	// ledger is rolled when it has used half of them. If the metastore is down, the other half lasts half an hour at a
	// million messages a second.
	offsetsPerLedger = 1 << 32
	// abortsPerLedger bounds a ledger's aborted transactions, which each of its snapshots lists.
	abortsPerLedger = 4096
	// reviewInterval is how often an owner looks for a better write set while it has a poor one. It also spaces out
	// attempts to roll.
	reviewInterval = time.Second
	// capacityInterval is how often it looks whether the cluster has room again, while it puts off a roll by age.
	capacityInterval = time.Minute
	// stragglerWait is how long closeNow waits for the slowest bookie. Repair completes any copy that is left short.
	stragglerWait = 50 * time.Millisecond

	// A ledger's default size is in proportion to its bookies' segments, so that one ledger cannot tie up a small disk.
	segmentsPerLedger = 2
	maxLedgerSize     = 128 << 20
	// Space is freed a ledger at a time, so a ledger is kept to a fraction of its topic's retention, down to a minimum.
	ledgersPerRetention = 8
	minLedgerSize       = 64 << 10
	minLedgerAge        = time.Second
)

// writeChain writes one ledger after another until the owner is idle, is to hand over or fails.
func (o *owner) writeChain(ctx context.Context) (err error) {
	var next *metaapi.Ledger
	for o.current != nil || o.serving.Err() == nil {
		if o.current == nil {
			if err := o.beginLedger(ctx, next); err != nil {
				return err
			}
		}
		a := o.current.appender
		if next, err = a.run(ctx, o.current); errors.Is(err, errIdle) {
			return err
		}
		o.current.timer.Stop()
		o.current = nil
		stopped := a.stop()
		if err != nil {
			return err
		}
		if a.ackedLength == a.sentLength && o.serving.Err() == nil {
			// Every entry is acknowledged, so a recovery would find the same end, and the next ledger need not wait.
			o.inBackground(func() error { return o.closeLedger(ctx, o.serving, stopped) })
		} else if err := o.closeNow(ctx, stopped); err != nil {
			return err
		}
		o.shared.Metrics.rolls.Inc()

		// If a ledger acknowledged nothing, the next is likely to fail too.
		if a.ackedLength == 0 {
			o.pause.Wait(o.serving)
		} else {
			o.pause = backoff.Backoff{}
		}
	}
	return o.serving.Err()
}

// beginLedger makes a ledger the current one. If it is given none, it opens one.
func (o *owner) beginLedger(ctx context.Context, l *metaapi.Ledger) (err error) {
	if l == nil {
		if l, err = o.awaitLedger(ctx); err != nil {
			return err
		}
	}
	if err := o.awaitClock(); err != nil {
		return err
	}
	o.current = newRoller(o.newAppender(l))
	return nil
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
			pause.Wait(o.serving)
		case <-o.owning.woken:
		case <-o.serving.Done():
			return nil, o.serving.Err()
		}
	}
}

// awaitClock returns once the broker has the cluster time, which entries take as their append time.
func (o *owner) awaitClock() error {
	if o.shared.Clock.IsReady() {
		return nil
	}
	o.stall(o.errWaitingFor("the metastore to tell it the time"))
	select {
	case <-o.shared.Clock.Ready():
		return nil
	case <-o.serving.Done():
		return o.serving.Err()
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
		OffsetLimit: o.ackedState.nextOffset + offsetsPerLedger, Avoid: o.shared.Ledgers.Suspects(),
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

// A roller decides when an appender's ledger should give way to the next. It is part of the owner's task.
//
// A review makes the checks that cost too much to make for each append. It is due when the timer fires, when the writer
// drops a bookie, and when the bookies or the topic change.
type roller struct {
	*appender
	timer *time.Timer
	// remaining is how many bookies the writer was still using at the last look.
	remaining int
	// maxSize is the ledger's limit, as of the last review.
	maxSize int64
	// firstMessageAt is when the ledger was first seen to have a message.
	firstMessageAt time.Time
	// openFailed is true after a failed attempt to open a ledger. The next attempt waits for a review.
	openFailed bool
}

func newRoller(a *appender) *roller {
	size := a.shared.ledgerSize(a.topic(), a.ledger)
	timer := time.AfterFunc(reviewInterval, a.review)
	return &roller{appender: a, timer: timer, remaining: len(a.ledger.WriteSet), maxSize: size}
}

// startIfDue starts to open the next ledger if this one is large, old, or could have better bookies. Appends go on
// meanwhile, for as long as that takes.
func (r *roller) startIfDue(ctx context.Context, progress ledger.Progress) {
	hasMessages := r.sentState.nextOffset > r.lastSent.LedgerOffset
	if hasMessages && r.firstMessageAt.IsZero() {
		r.firstMessageAt = time.Now()
		r.timer.Reset(min(reviewInterval, r.shared.ledgerAge(r.topic())))
	}
	if progress.Remaining < r.remaining {
		r.remaining = progress.Remaining
		r.reviewDue.Store(true)
	}
	if r.opening != nil || r.openFailed && !r.reviewDue.Load() {
		return
	}

	outdated := r.reviewDue.Swap(false) && r.reviewLedger()
	full := hasMessages && r.lastSent.LedgerBytes >= r.maxSize && r.mayLengthenChain()
	lowOnOffsets := r.ledger.OffsetLimit-r.sentState.nextOffset < offsetsPerLedger/2
	manyAborts := r.sentState.producers.Transactions.Aborted() >= abortsPerLedger
	if outdated || full || lowOnOffsets || manyAborts {
		r.openFailed = r.startOpening(ctx) != nil
	}
}

// reviewLedger reports whether the ledger is too old, is badly placed or no longer fits its topic's settings. It sets
// the time of the next review. A healthy ledger without messages needs none, so idle partitions cost nothing.
func (r *roller) reviewLedger() (outdated bool) {
	l, topic := r.ledger, r.topic()
	r.openFailed = false
	// A suspect may come to be trusted again. Any other change to the bookies is one to the metadata, and brings a review.
	anySuspect := len(r.shared.Ledgers.Suspects()) > 0
	r.maxSize = r.shared.ledgerSize(topic, l)
	latest := r.shared.ledgerRecord(l.ID)
	replicas := int(topic.Replicas)
	settingsChanged := l.Quorum != topic.Quorum || l.Buffered != topic.Buffered || len(l.WriteSet) > replicas
	outdated = latest != nil && latest.Roll || settingsChanged || r.writer.Improvable(replicas)
	if !r.firstMessageAt.IsZero() {
		outdated = outdated || r.lastSent.LedgerOffset < r.rewriteWanted()
		left := r.shared.ledgerAge(topic) - time.Since(r.firstMessageAt)
		if left <= 0 && !r.mayLengthenChain() {
			left = capacityInterval
		}
		outdated = outdated || left <= 0
		r.timer.Reset(left)
	}
	// Improvable has looked at the suspects too, and one may have come or gone meanwhile.
	anySuspect = anySuspect || len(r.shared.Ledgers.Suspects()) > 0
	if outdated || r.remaining < replicas && anySuspect {
		r.timer.Reset(reviewInterval)
	}
	return outdated
}

// rewriteWanted returns the offset below which an operator waits for the messages to be truncated or compacted. Only a
// closed ledger can be rewritten.
func (r *roller) rewriteWanted() (offset int64) {
	r.shared.Mirror.View(func(s *meta.State) {
		cleaning := meta.CleaningOf(r.record(s))
		offset = max(cleaning.TruncatedTo, cleaning.WantedTo)
	})
	return offset
}

// mayLengthenChain reports whether to roll a ledger that is merely large or old. In a cluster that has its limit of
// ledgers, that is only for a chain which is no longer than retention needs.
func (r *roller) mayLengthenChain() (may bool) {
	r.shared.Mirror.View(func(s *meta.State) {
		may = s.Totals().Ledgers < r.shared.MaxLedgers || s.ChainLength(r.key()) < 2*ledgersPerRetention
	})
	return may
}

// opened returns the next ledger, or nil if there were too few bookies for one and this ledger has to go on.
func (r *roller) opened(result openResult) (*metaapi.Ledger, error) {
	r.opening = nil
	if meta.Refused(result.err, metaapi.Code_NOT_ENOUGH_BOOKIES) {
		r.openFailed = true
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

// ledgerAge returns how long after its first message a ledger is rolled. Only retention and compaction need ledgers
// to be closed, and each one adds to the metadata, so by default any other topic rolls only by size.
func (s *shared) ledgerAge(topic *metaapi.Topic) time.Duration {
	age := cmp.Or(s.LedgerAge, math.MaxInt64)
	if topic.Compact {
		age = min(age, compactIntervalOf(topic))
	}
	if topic.RetentionMs == 0 {
		return age
	}
	return min(age, max(retentionOf(topic)/ledgersPerRetention, minLedgerAge))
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
			// The next ledger rewrites the header, so it needs a copy: the original may still be going to a bookie.
			pa.entry = slices.Clone(pa.entry)
			unacked = append(unacked, pa)
		}
	}
	a.appends.putBack(unacked)
	return stoppedLedger{a.ledger.ID, extentOf(a.ackedLength, a.lastAcked), a.writer}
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
	p.trimming.wakeInTurn()
	return err
}

// extentOf describes a ledger by its length and last entry.
func extentOf(length int64, last entry.Header) *metaapi.Extent {
	return &metaapi.Extent{
		Length:       length,
		Bytes:        last.LedgerBytes,
		FirstOffset:  last.LedgerOffset,
		EndOffset:    last.End(),
		FirstTime:    last.LedgerTime,
		LastTime:     last.Time,
		MaxTimestamp: last.MaxTimestamp,
	}
}
