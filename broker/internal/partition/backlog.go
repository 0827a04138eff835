package partition

// This file measures what a partition holds from some offset on.

import (
	"context"
	"errors"

	"github.com/quire-mq/quire/broker/internal/entry"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/record"
)

// A Backlog is what a partition holds from some offset on.
type Backlog struct {
	// Messages leaves out gaps. Bytes is an estimate.
	Messages, Bytes int64
	// The messages lie from First up to End.
	First, End int64
	// Earliest is a lower bound on their append times.
	Earliest int64
}

// Backlog measures the committed messages from an offset. It reads from bookies only around lost entries, within a
// compacted ledger and among transactions. It reports false at once if the partition is changing owner.
func (p *Partition) Backlog(ctx context.Context, from int64) (Backlog, bool) {
	status := p.log.current()
	if !status.ready || status.refusal != nil {
		return Backlog{}, false
	}
	return p.backlog(ctx, max(from, status.start), status.stable(), brokerapi.Isolation_COMMITTED), true
}

func (p *Partition) backlog(ctx context.Context, from, end int64, isolation brokerapi.Isolation) Backlog {
	b := Backlog{First: end, End: end}
	if from >= end {
		return b
	}
	for _, r := range p.log.between(from, end) {
		first := max(r.FirstOffset, from)
		if b.Messages == 0 {
			b.First, b.Earliest = first, r.FirstTime
		}
		b.Messages += p.countMessages(ctx, r, first, min(r.EndOffset, end))
		// The estimate assumes that all the ledger's messages have the same size.
		share := float64(r.EndOffset-first) / float64(r.EndOffset-r.FirstOffset)
		b.Bytes += int64(share * float64(r.Bytes))
	}
	if isolation == brokerapi.Isolation_COMMITTED {
		b.Messages = max(b.Messages-p.countHidden(ctx, from, end), 0)
	}
	return b
}

// countMessages returns how many messages a ledger has from first up to end, less those that are lost.
func (p *Partition) countMessages(ctx context.Context, r readableLedger, first, end int64) int64 {
	messages := end - first - p.removedBelow(ctx, r, end) + p.removedBelow(ctx, r, first)
	l := p.shared.ledgerRecord(r.id)
	if l == nil {
		return messages
	}
	for _, lost := range l.Lost {
		from, next := p.shared.narrowGap(ctx, meta.Gap{First: first, Next: r.EndOffset, Ledger: l, Entries: lost})
		if next = min(next, end); from < next {
			messages -= next - from
			first = next
		}
	}
	return max(messages, 0)
}

// removedBelow counts a ledger's offsets below one whose messages compaction has removed. If the ledger cannot be read,
// it returns an estimate.
func (p *Partition) removedBelow(ctx context.Context, r readableLedger, offset int64) int64 {
	switch {
	case offset >= r.messageEnd():
		return r.Removed - (r.EndOffset - offset)
	case offset <= r.FirstOffset || r.Removed == r.RemovedAtEnd:
		return 0
	}
	estimate := (r.Removed - r.RemovedAtEnd) * (offset - r.FirstOffset) / (r.messageEnd() - r.FirstOffset)
	id, _, err := p.search(ctx, r, func(h entry.Header) bool { return h.End() > offset })
	if err != nil {
		return estimate
	}
	e, err := p.shared.readEntry(ctx, r.id, id)
	if err != nil || !e.HasBatch() {
		return estimate
	}
	removed := e.Removed - (e.End() - offset)
	for m, err := range record.Batch(e.payload).Records() {
		if err == nil && m.Offset >= offset {
			removed++
		}
	}
	return removed
}

// AppendTime returns the append time of a backlog's first message, which may take a search on a bookie.
func (p *Partition) AppendTime(ctx context.Context, b Backlog) (int64, error) {
	found := brokerapi.Offsets{EndOffset: b.End}
	p.fillBacklog(ctx, &found, b.First, brokerapi.Isolation_COMMITTED)
	switch {
	case found.Error != nil:
		return 0, found.Error
	case found.Backlog == 0:
		return 0, errors.New("the backlog has expired")
	}
	return found.BacklogTime, nil
}

// fillBacklog gives a result the backlog from an offset up to its EndOffset, with the time of the first message. If
// that message cannot be read, the result has the error too, and the time at which the message's ledger begins.
func (p *Partition) fillBacklog(
	ctx context.Context, result *brokerapi.Offsets, from int64, isolation brokerapi.Isolation,
) {
	// After the first read it may be passing a long aborted transaction.
	for maxBytes := 1; from < result.EndOffset; maxBytes = replayBytes {
		first := p.read(ctx, &brokerapi.Position{Offset: from, Isolation: isolation}, maxBytes)
		if first.Gap != nil {
			from = first.Gap.NextOffset
			continue
		}
		b := p.backlog(ctx, from, result.EndOffset, isolation)
		result.Backlog, result.BacklogBytes = b.Messages, b.Bytes
		if result.Error = first.Error; result.Error == nil {
			result.BacklogTime = first.Batches[0].AppendTime
		} else if ledgers := p.log.between(from, result.EndOffset); len(ledgers) > 0 {
			result.BacklogTime = ledgers[0].FirstTime
		}
		return
	}
}

// countHidden counts the markers and the aborted messages between two offsets, the second of which is stable. Those
// that a rewrite has removed are not counted. If it cannot read what it needs, it returns 0.
func (p *Partition) countHidden(ctx context.Context, from, end int64) int64 {
	if !p.log.hasTransactions() {
		return 0
	}
	_, r := p.log.find(func(r readableLedger) bool { return !r.rewritten && r.EndOffset > from })
	if r.Extent == nil || r.FirstOffset >= end {
		return 0
	}
	from = max(from, r.FirstOffset)
	if hidden, ok := p.countHiddenInCache(ctx, r, from, end); ok {
		return hidden
	}
	first, errFirst := p.hiddenBelow(ctx, from)
	last, errLast := p.hiddenBelow(ctx, end)
	if errFirst != nil || errLast != nil {
		return 0
	}
	return max(last-first, 0)
}

// countHiddenInCache is countHidden for a reader that keeps up. It reports false unless the cache has every batch.
func (p *Partition) countHiddenInCache(ctx context.Context, r readableLedger, from, end int64) (hidden int64, ok bool) {
	for _, stored := range p.readCache(r, from, replayBytes) {
		batch := record.Batch(stored.Batch)
		if from >= end {
			break
		}
		outcome, err := p.outcomeOf(ctx, r.id, batch)
		if err != nil {
			return 0, false
		}
		if from = batch.End(); outcome != record.Committed {
			hidden += int64(batch.Count())
		}
	}
	return hidden, from >= end
}

// hiddenBelow counts the markers and the aborted messages that the partition has ever had below a stable offset.
func (p *Partition) hiddenBelow(ctx context.Context, offset int64) (int64, error) {
	if hidden, ok := p.log.hiddenIfEndsAt(offset); ok {
		return hidden, nil
	}
	_, r := p.log.find(func(r readableLedger) bool { return r.EndOffset >= offset && !r.rewritten })
	if r.Extent == nil {
		return 0, errNoRecord
	}
	// The state is replayed up to the entry that has the message before the offset, which may have later messages too.
	id, _, err := p.search(ctx, r, func(h entry.Header) bool { return h.End() >= offset })
	if err != nil {
		return 0, err
	}
	last, err := p.shared.readEntry(ctx, r.id, id)
	if err != nil {
		return 0, err
	}
	producers, err := p.shared.replay(ctx, r.id, last.LastSnapshot, id+1)
	if err != nil {
		return 0, err
	}
	hidden := producers.Transactions.Hidden
	for _, open := range producers.Transactions.Open {
		outcome, err := p.outcomeAt(ctx, r.id, open.Producer, max(open.First, r.FirstOffset))
		if err != nil {
			return 0, err
		}
		if open.Number == last.transaction {
			open.Messages -= last.End() - offset
		}
		if outcome != record.Committed {
			hidden += open.Messages
		}
	}
	return hidden, nil
}
