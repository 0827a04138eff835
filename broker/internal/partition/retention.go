package partition

import (
	"context"
	"math"
	"slices"
	"sort"
	"time"

	"github.com/quire-mq/quire/broker/internal/entry"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
)

// trimInterval is the most time between two advances of a partition's start while one ledger's messages are expiring.
const trimInterval = 20 * time.Second

// A trimmer applies the topic's retention, on a goroutine of its own. It needs no open ledger, so it frees space even
// on bookies that are too full to give one.
type trimmer struct {
	*Partition
	// closeTimes is in order of ledger.
	closeTimes []closeTime
}

// A closeTime is when, by the monotonic clock, this owner first saw that every ledger up to one was closed.
type closeTime struct {
	ledger int64
	at     time.Time
}

// run trims the chain until ctx ends.
func (t *trimmer) run(ctx context.Context) error {
	for {
		wait, err := t.trim(ctx)
		if err != nil && ctx.Err() == nil {
			return err
		}
		var due <-chan time.Time
		if wait > 0 {
			due = time.After(wait)
		}
		select {
		case <-t.trimDue:
		case <-due:
		case <-ctx.Done():
			return nil
		}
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
		if (empty || e.EndOffset <= start) && (e.Length == 0 || l.ID < snapshotted || !empty && t.bookiesFull()) {
			trim.Ledgers = append(trim.Ledgers, l.ID)
		}
		if e.Length > 0 {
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
	// Retention by age takes the entries stamped before oldest. Retention by size takes the first excess bytes.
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
		// However wrong their stamps may be, a ledger's messages are at least as old as the time since it was closed.
		untilAllExpire := retention - time.Since(t.closeTimes[t.closeTimeIndex(l)].at)
		if retention > 0 && untilAllExpire < 0 {
			oldest = e.LastTime + 1
		}
		switch {
		case e.FirstOffset == e.EndOffset:
			continue
		case e.LastTime < oldest && e.EndOffset <= queueFloor || e.Bytes <= excess:
			// All of the ledger goes.
			start = max(start, e.EndOffset)
			excess -= e.Bytes
			continue
		case e.FirstTime < oldest && start < queueFloor || excess > 0:
			// Part of it goes.
			_, offset, err := t.search(ctx, span{ledger: l.ID, Extent: e}, func(h entry.Header) bool {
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
	if last := closed[len(closed)-1]; t.closeTimeIndex(last) == len(t.closeTimes) {
		t.closeTimes = append(t.closeTimes, closeTime{last.ID, time.Now()})
	}
}

func (t *trimmer) closeTimeIndex(l *metaapi.Ledger) int {
	return sort.Search(len(t.closeTimes), func(i int) bool { return t.closeTimes[i].ledger >= l.ID })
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
