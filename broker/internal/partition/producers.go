package partition

// This file reads the producers' state back from the ledgers: for a takeover, and to learn whether a retried batch was
// stored before its producer expired.

import (
	"context"
	"errors"
	"fmt"
	"math"
	"slices"
	"sort"

	"github.com/quire-mq/quire/broker/internal/dedup"
	"github.com/quire-mq/quire/broker/internal/entry"
	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/internal/record"
)

// replayBytes is how much of a ledger a replay reads at a time.
const replayBytes = 1 << 20

// errNoRecord means that the entries which would give the producers' state have expired or been lost.
var errNoRecord = errors.New("the log has no record of it")

// findExpiredBatch looks in the log for a batch that was refused because its producer has expired. It returns the
// batch's first offset, or else the refusal, with NeverStored set if the batch was certainly never stored.
func (p *Partition) findExpiredBatch(ctx context.Context, b dedup.Batch, expired *fault.Error) (int64, *fault.Error) {
	producers, err := p.producersBeforeExpiry(ctx, b)
	if errors.Is(err, errNoRecord) {
		return -1, expired
	}
	if err != nil {
		return -1, p.errUnreadable(err)
	}
	if verdict := producers.Check(b); verdict.Kind == dedup.Repeat {
		return verdict.Offset, nil
	}
	never := *expired
	never.NeverStored = true
	return -1, &never
}

// producersBeforeExpiry returns the producers as they were just before a batch's own producer expired. A producer
// expires at a snapshot and never returns, so the snapshots can be bisected: first over ledgers, then within one.
func (p *Partition) producersBeforeExpiry(ctx context.Context, batch dedup.Batch) (*dedup.Table, error) {
	end := p.log.current().end
	// A rewritten ledger has no snapshots.
	ledgers := slices.DeleteFunc(p.log.between(0, math.MaxInt64), func(r readableLedger) bool { return r.rewritten })
	var err error
	hasExpired := func(r readableLedger, id int) bool {
		var producers *dedup.Table
		if err == nil {
			producers, err = p.shared.snapshotAt(ctx, r.id, int64(id))
		}
		return err != nil || producers.Check(batch).Kind == dedup.Expired
	}

	// The producer had expired by the start of ledgers[next], or else by the log's end. nextStart is that offset.
	next := sort.Search(len(ledgers), func(i int) bool { return hasExpired(ledgers[i], 0) })
	nextStart := end
	if next < len(ledgers) {
		nextStart = ledgers[next].FirstOffset
	}
	switch {
	case err != nil:
		return nil, err
	case next == 0 && nextStart == 0:
		return dedup.NewTable(0), nil
	case next == 0:
		return nil, errNoRecord
	}
	r := ledgers[next-1]
	expiry := int64(sort.Search(int(r.Length), func(id int) bool { return hasExpired(r, id) }))
	switch {
	case err != nil:
		return nil, err
	case expiry == r.Length && nextStart > r.EndOffset:
		// The batch may have been in the gap that follows the ledger.
		return nil, errNoRecord
	}
	return p.shared.producersBefore(ctx, r.id, expiry)
}

// snapshotAt returns the latest snapshot as of one of a ledger's entries.
func (s *shared) snapshotAt(ctx context.Context, ledger, id int64) (*dedup.Table, error) {
	e, err := s.readEntry(ctx, ledger, id)
	if err == nil && e.Kind != entry.Snapshot {
		e, err = s.readEntry(ctx, ledger, e.LastSnapshot)
	}
	if err != nil {
		return nil, err
	}
	return dedup.Restore(e.payload)
}

// producersBefore returns the producers as of a ledger's entries below limit.
func (s *shared) producersBefore(ctx context.Context, ledger, limit int64) (*dedup.Table, error) {
	last, err := s.readEntry(ctx, ledger, limit-1)
	if err != nil {
		return nil, err
	}
	return s.replay(ctx, ledger, last.LastSnapshot, limit)
}

// replay restores the snapshot with a given entry id, and adds the batches that follow it, up to limit.
func (s *shared) replay(ctx context.Context, ledger, snapshot, limit int64) (producers *dedup.Table, _ error) {
	for next := snapshot; next < limit; {
		entries, err := s.readEntries(ctx, ledger, next, limit, replayBytes)
		if err != nil {
			return nil, err
		}
		if len(entries) == 0 || entries[0].id != next {
			return nil, errNoRecord
		}
		for _, e := range entries {
			if e.Kind == entry.Batch {
				producers.Record(dedup.Describe(record.Batch(e.payload), e.transaction), e.Offset, e.Time)
			} else if producers, err = dedup.Restore(e.payload); err != nil {
				return nil, fmt.Errorf("ledger %d: %w", ledger, err)
			}
		}
		next += int64(len(entries))
	}
	return producers, nil
}
