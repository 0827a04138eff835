package partition

// This file finds offsets: a partition's bounds, and the first message at a time.

import (
	"cmp"
	"context"

	"github.com/quire-mq/quire/broker/internal/entry"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/record"
	"github.com/quire-mq/quire/internal/wake"
)

// Seek returns the partition's bounds and, if the query asks, the offset of a time or a backlog. It waits for the
// takeover to open the log.
func (p *Partition) Seek(ctx context.Context, query *brokerapi.SeekQuery) *brokerapi.Offsets {
	for {
		removals := p.log.current().removals
		if result := p.trySeek(ctx, query); !p.mayHaveReadRemoved(result.Error, removals) {
			return result
		}
	}
}

func (p *Partition) trySeek(ctx context.Context, query *brokerapi.SeekQuery) *brokerapi.Offsets {
	reachesTime := func(r readableLedger) bool { return query.Time != nil && r.LastTime >= *query.Time }
	status, r, ok := p.awaitLog(ctx, reachesTime)
	if !ok {
		return &brokerapi.Offsets{Error: p.errMoving()}
	}
	end := status.endFor(query.Isolation)
	result := &brokerapi.Offsets{StartOffset: status.start, EndOffset: end, Offset: end}
	result.MessageEnd, result.StoredBytes = min(status.ledgersEnd, end), p.log.bytes()
	if status.undecided != nil {
		result.OpenTransaction, result.UncommittedEnd = p.describeOpen(status.undecided), &status.end
	}
	result.Error, result.Stall = status.refusal, p.shared.stalls.reason(p)
	if status.refusal != nil {
		return result
	}
	if r.Extent != nil {
		id, offset, err := p.search(ctx, r, func(h entry.Header) bool { return h.Time >= *query.Time })
		if err != nil {
			result.Error = p.errUnreadable(err)
			return result
		}
		p.log.addHint(hint{r.id, offset, id})
		result.Offset = min(max(offset, status.start), end)
	}
	if query.Timestamp != nil {
		p.findTimestamp(ctx, result, query)
	}
	if query.BacklogFrom != nil {
		p.fillBacklog(ctx, result, max(*query.BacklogFrom, status.start), query.Isolation)
	}
	return result
}

// findTimestamp gives a result the first message whose own timestamp is at least the one wanted, if there is one.
//
// Timestamps may be in any order, but a ledger's greatest so far only grows, so a search finds the message's batch.
// The batches after that are read only if retention has hidden that message, or the ledger is of format 1.
func (p *Partition) findTimestamp(ctx context.Context, result *brokerapi.Offsets, query *brokerapi.SeekQuery) {
	wanted := *query.Timestamp
	for _, r := range p.log.between(result.StartOffset, result.EndOffset) {
		if cmp.Or(r.MaxTimestamp, r.LastTime) < wanted {
			continue
		}
		id, offset, err := p.search(ctx, r, func(h entry.Header) bool { return h.MaxTimestamp >= wanted })
		if err != nil {
			result.Error = p.errUnreadable(err)
			return
		}
		p.log.addHint(hint{r.id, offset, id})
		p.scanForTimestamp(ctx, result, query, max(offset, result.StartOffset), min(r.EndOffset, result.EndOffset))
		if result.Timestamp != nil || result.Error != nil {
			return
		}
	}
}

// scanForTimestamp is findTimestamp by reading, from one offset up to another.
func (p *Partition) scanForTimestamp(
	ctx context.Context, result *brokerapi.Offsets, query *brokerapi.SeekQuery, next, end int64,
) {
	for maxBytes := 1; next < end && result.Error == nil; maxBytes = replayBytes {
		read := p.read(ctx, &brokerapi.Position{Offset: next, Isolation: query.Isolation}, maxBytes)
		if result.Error = read.Error; read.Gap != nil {
			next = read.Gap.NextOffset
		}
		for _, batch := range read.Batches {
			for m, err := range record.Batch(batch.Batch).Records() {
				switch {
				case err != nil:
					result.Error = p.errUnreadable(err)
					return
				case m.Offset >= next && m.Timestamp >= *query.Timestamp && !record.Batch(batch.Batch).IsMarker():
					result.Offset, result.Timestamp = m.Offset, &m.Timestamp
					return
				}
				next = max(next, m.Offset+1)
			}
		}
	}
}

// awaitLog is log.find, once the log is either ready or refusing. It reports false if ctx ends first.
func (p *Partition) awaitLog(ctx context.Context, match func(readableLedger) bool) (logStatus, readableLedger, bool) {
	var changed wake.Signal
	for {
		if status, r := p.log.find(match); status.ready || status.refusal != nil {
			return status, r, true
		}
		if changed == nil {
			changed = wake.NewSignal()
			p.Watch(changed)
			defer p.Unwatch(changed)
			continue
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return logStatus{}, readableLedger{}, false
		}
	}
}
