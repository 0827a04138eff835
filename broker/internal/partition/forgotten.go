package partition

import (
	"context"
	"errors"
	"math"
	"sort"

	"github.com/quire-mq/quire/broker/internal/dedup"
	"github.com/quire-mq/quire/broker/internal/entry"
	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/internal/record"
)

// errNoRecord means that the part of the log which would answer a search has expired or been lost.
var errNoRecord = errors.New("the log has no record of it")

// searchForgotten says what became of a batch whose producer has been refused as expired.
// It returns the batch's first offset, or else that refusal, with NeverStored set if that is certain.
func (p *Partition) searchForgotten(
	ctx context.Context, batch dedup.Batch, expired *fault.Error,
) (int64, *fault.Error) {
	producers, err := p.lastRemembered(ctx, batch)
	if errors.Is(err, errNoRecord) {
		return -1, expired
	}
	if err != nil {
		return -1, p.unreadable(err)
	}
	if verdict := producers.Check(batch); verdict.Kind == dedup.Repeat {
		return verdict.Offset, nil
	}
	never := *expired
	never.NeverStored = true
	return -1, &never
}

// lastRemembered returns the producers as they were just before a batch's own was forgotten.
// A producer is forgotten at a snapshot and for good, so the snapshots can be bisected.
func (p *Partition) lastRemembered(ctx context.Context, batch dedup.Batch) (*dedup.Table, error) {
	end := p.log.find(func(span) bool { return false }).end
	spans := p.log.between(0, math.MaxInt64)
	// startOf is where the messages go on after those of the span before.
	startOf := func(i int) int64 {
		if i == len(spans) {
			return end
		}
		return spans[i].FirstOffset
	}
	var failure error
	forgottenBy := func(s span, id int64) bool {
		if failure != nil {
			return true
		}
		var producers *dedup.Table
		producers, _, failure = p.snapshotAt(ctx, s, id)
		return failure != nil || producers.Check(batch).Kind == dedup.Expired
	}

	next := sort.Search(len(spans), func(i int) bool { return forgottenBy(spans[i], 0) })
	switch {
	case failure != nil:
		return nil, failure
	case next == 0 && startOf(0) == 0:
		return dedup.NewTable(0), nil
	case next == 0:
		return nil, errNoRecord
	}
	s := spans[next-1]
	forgotten := int64(sort.Search(int(s.Length), func(id int) bool { return forgottenBy(s, int64(id)) }))
	switch {
	case failure != nil:
		return nil, failure
	case forgotten == s.Length && startOf(next) > s.EndOffset:
		return nil, errNoRecord
	}
	return p.producersBefore(ctx, s, forgotten)
}

// snapshotAt returns the latest snapshot as of one of a span's entries, and that snapshot's entry id.
func (p *Partition) snapshotAt(ctx context.Context, s span, id int64) (*dedup.Table, int64, error) {
	entries, err := p.readFrom(ctx, s, id, id+1)
	if err == nil && entries[0].Kind != entry.Snapshot {
		id = entries[0].LastSnapshot
		entries, err = p.readFrom(ctx, s, id, id+1)
	}
	if err != nil {
		return nil, 0, err
	}
	producers, err := dedup.Restore(entries[0].payload)
	return producers, id, err
}

// producersBefore returns the producers as of a span's entries below limit.
func (p *Partition) producersBefore(ctx context.Context, s span, limit int64) (*dedup.Table, error) {
	producers, snapshot, err := p.snapshotAt(ctx, s, limit-1)
	for next := snapshot + 1; err == nil && next < limit; {
		var entries []storedEntry
		entries, err = p.readFrom(ctx, s, next, limit)
		for _, e := range entries {
			producers.Record(dedup.Describe(record.Batch(e.payload)), e.Offset, e.Time)
		}
		next += int64(len(entries))
	}
	return producers, err
}

// readFrom returns some of a span's entries, beginning with first.
func (p *Partition) readFrom(ctx context.Context, s span, first, limit int64) ([]storedEntry, error) {
	entries, err := p.host.readEntries(ctx, s.ledger, first, limit, replayBytes)
	if err == nil && (len(entries) == 0 || entries[0].id != first) {
		return nil, errNoRecord
	}
	return entries, err
}
