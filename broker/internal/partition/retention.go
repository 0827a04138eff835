package partition

import (
	"cmp"
	"context"
	"math"
	"slices"
	"sort"
	"sync"
	"time"

	"github.com/quire-mq/quire/broker/internal/entry"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
)

// trimInterval is the most time between two advances of a partition's start while one ledger's messages are expiring.
const trimInterval = 20 * time.Second

// A trimmer applies the topic's retention, as a task of its own. It needs no open ledger, so it frees space even
// on bookies that are too full to give one.
type trimmer struct {
	*Partition
	// mu is held while the trimmer works, so that the end of the epoch can wait for it.
	mu sync.Mutex
	// timer is nil unless time alone will make more expire.
	timer *time.Timer
	// closeTimes is in order of offset.
	closeTimes []closeTime
	// cleaner is nil until the partition needs one.
	cleaner *cleaner
}

// A closeTime is when, by the monotonic clock, this owner first saw that the ledgers up to an offset were closed.
type closeTime struct {
	offset int64
	at     time.Time
}

// work trims the chain, unless the takeover has yet to open the log or ctx has ended. It calls fail with an error.
func (t *trimmer) work(ctx context.Context, fail func(error)) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.stopTimer()
	if ctx.Err() != nil || !t.log.current().ready {
		return
	}
	// Nothing else wakes the trimmer or the cleaner when a transaction that holds them up ends.
	heldUp := t.isHeldUp()
	t.wakeCleaner(ctx, fail)
	switch wait, err := t.trim(ctx); {
	case ctx.Err() != nil:
	case err != nil:
		fail(err)
	case heldUp:
		t.timer = time.AfterFunc(reviewInterval, t.trimming.wakeInTurn)
	case wait > 0:
		t.timer = time.AfterFunc(wait, t.trimming.wakeInTurn)
	}
}

// isHeldUp reports whether an open transaction has messages in a closed ledger.
func (t *trimmer) isHeldUp() (heldUp bool) {
	if undecided := t.log.current().undecided; undecided != nil {
		t.shared.Mirror.View(func(s *meta.State) { heldUp = undecided.First < t.record(s).NextOffset })
	}
	return heldUp
}

// wakeCleaner passes on a wake-up, since whatever may give the trimmer work may give the cleaner some.
func (t *trimmer) wakeCleaner(ctx context.Context, fail func(error)) {
	if t.cleaner == nil && t.needsCleaner() {
		t.cleaner = newCleaner(ctx, t.Partition, fail)
	}
	if t.cleaner != nil {
		t.cleaner.task.wakeNow()
	}
}

// stop waits for the work in progress. Call it once that work's context has ended.
func (t *trimmer) stop() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.stopTimer()
	if t.cleaner != nil {
		t.cleaner.stop()
	}
}

func (t *trimmer) stopTimer() {
	if t.timer != nil {
		t.timer.Stop()
		t.timer = nil
	}
}

// trim removes what has expired. It also removes ledgers without messages, so that moves do not lengthen the chain. It
// returns how long it is until more may expire, or 0 if time alone will change nothing.
func (t *trimmer) trim(ctx context.Context) (time.Duration, error) {
	record, closed, err := t.chain()
	if err != nil {
		return 0, err
	}
	unclosed := func(l *metaapi.Ledger) bool { return l.State != metaapi.LedgerState_CLOSED }
	if i := slices.IndexFunc(closed, unclosed); i >= 0 {
		closed = closed[:i]
	}
	t.noteClosed(closed)
	start, wait := t.firstRetained(ctx, closed, record.StartOffset)
	// An open transaction's messages stay, unless they fill the disks. Its marker could then never be written.
	if stable := t.log.current().stable(); start > stable && !t.bookiesFull() {
		start = max(stable, record.StartOffset)
	}
	trim := &metaapi.Trim{Claim: t.claim, StartOffset: start}

	// The ledger with the latest snapshot stays until there is a later one, unless none can be written: the bookies are
	// full, or the partition is removed and empty.
	snapshotted := t.lastSnapshotted.Load()
	if t.removed && start >= record.NextOffset {
		snapshotted = math.MaxInt64
	}
	for _, l := range slices.Backward(closed) {
		e := l.Extent
		empty := e.FirstOffset == e.EndOffset
		hasSnapshots := e.Length > 0 && !l.Rewritten
		if (empty || e.EndOffset <= start) && (!hasSnapshots || l.ID < snapshotted || !empty && t.bookiesFull()) {
			trim.Ledgers = append(trim.Ledgers, l.ID)
		}
		if hasSnapshots {
			snapshotted = max(snapshotted, l.ID)
		}
	}
	if len(trim.Ledgers) == 0 && start == record.StartOffset {
		return wait, nil
	}
	// The log's start moves first, so that no new read is sent to a ledger that is being deleted.
	t.log.advanceStart(start)
	return wait, t.propose(ctx, metaapi.Command{Trim: trim})
}

// firstRetained returns the first offset to keep of some closed ledgers, and how long it is until that may change.
func (t *trimmer) firstRetained(ctx context.Context, closed []*metaapi.Ledger, start int64) (int64, time.Duration) {
	topic := t.topic()
	retention := retentionOf(topic)
	// Retention by age takes the entries appended before oldest. Retention by size takes the first excess bytes.
	var oldest, excess int64
	cutoff, clocksAgree := t.shared.Clock.Cutoff(retention)
	if retention > 0 && clocksAgree {
		oldest = cutoff.UnixMilli()
	}
	if topic.RetentionBytes > 0 {
		excess = t.log.bytes() - topic.RetentionBytes //mutant:retention-size
	}
	// Retention by age takes nothing that a queue has yet to finish.
	var queueFloor int64
	t.shared.Mirror.View(func(s *meta.State) { queueFloor = s.QueueFloor(t.key()) })
	for _, l := range closed {
		e, oldest := l.Extent, oldest
		// Even if their append times are wrong, a ledger's messages were all stored before it was closed.
		untilAllExpire := retention - time.Since(t.closeTimes[t.closeTimeIndex(l)].at)
		if retention > 0 && untilAllExpire < 0 {
			oldest = e.LastTime + 1
		}
		switch {
		case e.FirstOffset == e.EndOffset || e.EndOffset <= start:
			continue
		case e.LastTime < oldest && e.EndOffset <= queueFloor || excess > 0 && e.Bytes <= excess:
			// All of the ledger goes.
			start = max(start, e.EndOffset)
			excess -= e.Bytes
			continue
		case e.FirstTime < oldest && start < queueFloor || excess > 0:
			// Part of it goes.
			_, offset, err := t.search(ctx, readable(l, e), func(h entry.Header) bool {
				return (h.Time >= oldest || h.End() > queueFloor) && h.LedgerBytes > excess
			})
			if err != nil {
				return start, trimInterval
			}
			start = max(start, offset)
		}
		interval := min(trimInterval, retention/ledgersPerRetention)
		if retention == 0 || !clocksAgree {
			return start, interval
		}
		untilFirstExpires := time.UnixMilli(e.FirstTime + topic.RetentionMs + 1).Sub(t.shared.Clock.Now())
		return start, max(min(untilFirstExpires, untilAllExpire), interval)
	}
	return start, 0
}

// noteClosed brings closeTimes in line with the closed ledgers that begin the chain.
func (t *trimmer) noteClosed(closed []*metaapi.Ledger) {
	if len(closed) == 0 {
		return
	}
	t.closeTimes = t.closeTimes[t.closeTimeIndex(closed[0]):]
	last := slices.MaxFunc(closed, func(a, b *metaapi.Ledger) int {
		return cmp.Compare(a.Extent.EndOffset, b.Extent.EndOffset)
	})
	if t.closeTimeIndex(last) == len(t.closeTimes) {
		t.closeTimes = append(t.closeTimes, closeTime{last.Extent.EndOffset, time.Now()})
	}
}

func (t *trimmer) closeTimeIndex(l *metaapi.Ledger) int {
	return sort.Search(len(t.closeTimes), func(i int) bool { return t.closeTimes[i].offset >= l.Extent.EndOffset })
}

// bookiesFull reports whether read-only bookies leave too few for a new ledger.
func (t *trimmer) bookiesFull() (full bool) {
	readOnly := func(n *metaapi.Node) bool { return n.Live && n.ReadOnly != "" }
	t.shared.Mirror.View(func(s *meta.State) { full = slices.ContainsFunc(s.Nodes(metaapi.Role_BOOKIE), readOnly) })
	return full && t.shared.Ledgers.CheckWritable(int(t.topic().Quorum)) != nil
}

func retentionOf(topic *metaapi.Topic) time.Duration {
	return time.Duration(topic.RetentionMs) * time.Millisecond
}
