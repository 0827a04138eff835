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

const (
	// Space is freed a ledger at a time, so a topic's ledgers are kept to a
	// fraction of its retention, within reason.
	ledgersRetained   = 8
	smallestLedger    = 64 << 10
	youngestLedger    = time.Second
	segmentsPerLedger = 2
	largestLedger     = 128 << 20
	// expiryPace is the most time between two advances of a partition's start
	// while one ledger's messages are expiring.
	expiryPace = 20 * time.Second
)

func retentionOf(topic *metaapi.Topic) time.Duration {
	return time.Duration(topic.RetentionMs) * time.Millisecond
}

// ledgerSize is by default in proportion to the bookies' segments, so that small
// disks are not tied up by one ledger.
func (h *Config) ledgerSize(topic *metaapi.Topic, l *metaapi.Ledger) int64 {
	size := h.LedgerSize
	if size == 0 {
		size = largestLedger
		h.Mirror.View(func(s *meta.State) {
			for _, member := range l.WriteSet {
				if n := s.Node(member.Bookie); n != nil {
					size = min(size, segmentsPerLedger*n.SegmentBytes)
				}
			}
		})
	}
	if topic.RetentionBytes == 0 {
		return size
	}
	return min(size, max(topic.RetentionBytes/ledgersRetained, smallestLedger))
}

func (h *Config) ledgerAge(topic *metaapi.Topic) time.Duration {
	if topic.RetentionMs == 0 {
		return h.LedgerAge
	}
	return min(h.LedgerAge, max(retentionOf(topic)/ledgersRetained, youngestLedger))
}

// keepTidy trims the chain until ctx ends. It needs no open ledger, so that
// expiry frees space on bookies that are too full to give one.
func (p *Partition) keepTidy(ctx context.Context) error {
	timer := time.NewTimer(expiryPace)
	defer timer.Stop()
	for {
		next, err := p.trim(ctx)
		if err != nil && ctx.Err() == nil {
			return err
		}
		if timer.Stop(); next > 0 {
			timer.Reset(next)
		}
		select {
		case <-p.untidy:
		case <-timer.C:
		case <-ctx.Done():
			return nil
		}
	}
}

// trim removes what has expired, and ledgers that hold nothing of use, so that
// moves do not lengthen the chain. It returns how long it is until more may
// expire, or 0 if time alone will change nothing.
func (p *Partition) trim(ctx context.Context) (time.Duration, error) {
	partition, chain, err := p.ownChain()
	if err != nil {
		return 0, err
	}
	if i := slices.IndexFunc(chain, func(l *metaapi.Ledger) bool { return l.State != metaapi.LedgerState_CLOSED }); i >= 0 {
		chain = chain[:i]
	}
	start, next := p.retained(ctx, chain, partition.StartOffset)
	trim := &metaapi.Trim{Claim: p.claim, StartOffset: start}

	// The ledger with the latest snapshot stays until there is a later one, unless
	// none can be written: the bookies are full, or the partition is removed and empty.
	snapshotted := p.snapshotted.Load()
	if p.removed && start >= partition.NextOffset {
		snapshotted = math.MaxInt64
	}
	for _, l := range slices.Backward(chain) {
		e := l.Extent
		empty := e.FirstOffset == e.EndOffset
		if (empty || e.EndOffset <= start) && (e.Length == 0 || l.ID < snapshotted || !empty && p.cramped()) {
			trim.Ledgers = append(trim.Ledgers, l.ID)
		}
		if e.Length > 0 {
			snapshotted = max(snapshotted, l.ID)
		}
	}
	if len(trim.Ledgers) == 0 && start == partition.StartOffset {
		return next, nil
	}
	// Readers are turned away before the ledgers go from under them.
	p.log.expire(start)
	return next, p.propose(ctx, metaapi.Command{Trim: trim})
}

// cramped reports whether read-only bookies leave too few for a new ledger.
func (p *Partition) cramped() (readOnly bool) {
	p.host.Mirror.View(func(s *meta.State) {
		readOnly = slices.ContainsFunc(s.Nodes(metaapi.Role_BOOKIE), func(n *metaapi.Node) bool { return n.Live && n.ReadOnly != "" })
	})
	return readOnly && p.host.Ledgers.Shortage(int(p.topic().Quorum)) != nil
}

// retained returns the first offset to keep of some closed ledgers, and how long
// it is until that may change.
func (p *Partition) retained(ctx context.Context, closed []*metaapi.Ledger, start int64) (int64, time.Duration) {
	topic := p.topic()
	retention := retentionOf(topic)
	p.noteClosings(closed)
	// An entry is kept if it is no older than oldest, and ends past the excess.
	var oldest, excess int64
	cutoff, timed := p.host.Clock.Cutoff(retention)
	if retention > 0 && timed {
		oldest = cutoff.UnixMilli()
	}
	if topic.RetentionBytes > 0 {
		excess = p.log.bytes() - topic.RetentionBytes //mutant:retention-size
	}
	// Age takes nothing that a queue has yet to finish.
	var floor int64
	p.host.Mirror.View(func(s *meta.State) { floor = s.QueueFloor(p.key()) })
	for _, l := range closed {
		e, oldest := l.Extent, oldest
		// However wrong its stamps may be, a ledger's messages are as old as the time for which it has been closed.
		untilAll := retention - p.closedFor(l)
		if retention > 0 && untilAll < 0 {
			oldest = e.LastTime + 1
		}
		switch {
		case e.FirstOffset == e.EndOffset:
			continue
		case e.LastTime < oldest && e.EndOffset <= floor || e.Bytes <= excess:
			start, excess = max(start, e.EndOffset), excess-e.Bytes
			continue
		case e.FirstTime < oldest && start < floor || excess > 0:
			kept := func(h entry.Header) bool { return (h.Time >= oldest || h.End() > floor) && h.LedgerBytes > excess }
			_, offset, err := p.search(ctx, span{ledger: l.ID, Extent: e}, kept)
			if err != nil {
				return start, expiryPace
			}
			start = max(start, offset)
		}
		pace := min(expiryPace, retention/ledgersRetained)
		if retention == 0 || !timed {
			return start, pace
		}
		untilFirst := time.UnixMilli(e.FirstTime + topic.RetentionMs + 1).Sub(p.host.Clock.Now())
		return start, max(min(untilFirst, untilAll), pace)
	}
	return start, 0
}

// A closing is when, by the monotonic clock, this owner first saw every ledger up to one closed.
type closing struct {
	ledger int64
	at     time.Time
}

// noteClosings is given the closed ledgers with which the chain begins.
func (p *Partition) noteClosings(closed []*metaapi.Ledger) {
	if len(closed) == 0 {
		return
	}
	p.closings = p.closings[p.closingOf(closed[0]):]
	if last := closed[len(closed)-1]; p.closingOf(last) == len(p.closings) {
		p.closings = append(p.closings, closing{last.ID, time.Now()})
	}
}

func (p *Partition) closingOf(l *metaapi.Ledger) int {
	return sort.Search(len(p.closings), func(i int) bool { return p.closings[i].ledger >= l.ID })
}

// closedFor returns how long a ledger that has been noted is known to have been closed.
func (p *Partition) closedFor(l *metaapi.Ledger) time.Duration {
	return time.Since(p.closings[p.closingOf(l)].at)
}
