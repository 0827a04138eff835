package partition

// This file serves reads, on their callers' goroutines: batches by offset, and gaps. Each finds its ledger in the log,
// and then its entries in the cache or on a bookie.

import (
	"cmp"
	"context"
	"fmt"

	"github.com/quire-mq/quire/broker/internal/cache"
	"github.com/quire-mq/quire/broker/internal/entry"
	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/record"
)

// Read returns what is at a position: batches, a gap or an error. The batches begin with the one that holds the offset,
// and stop once they pass maxBytes or their ledger ends. Read does not wait for new messages: it returns nil if there
// is nothing to report yet. With maxBytes 0 it leaves the batches out.
func (p *Partition) Read(ctx context.Context, at *brokerapi.Position, maxBytes int) *brokerapi.Fetched {
	result := p.read(ctx, at, maxBytes)
	if result != nil {
		for _, b := range result.Batches {
			p.traffic.readMessages.Add(int64(record.Batch(b.Batch).Count()))
			p.traffic.readBytes.Add(int64(len(b.Batch)))
		}
	}
	return result
}

// NotReady returns an error until the takeover has made the partition readable.
func (p *Partition) NotReady() *fault.Error {
	if !p.log.current().ready {
		return p.errMoving()
	}
	return nil
}

// read is Read without the metrics of consumers' traffic.
func (p *Partition) read(ctx context.Context, at *brokerapi.Position, maxBytes int) *brokerapi.Fetched {
	for {
		result, removals := p.tryRead(ctx, at, maxBytes)
		if result == nil || !p.mayHaveReadRemoved(result.Error, removals) {
			return result
		}
	}
}

// mayHaveReadRemoved reports whether a read may have failed only because its ledger was trimmed or replaced meanwhile.
// The bookies may hear of a replacement before the log does, so it waits a little for one that is under way.
func (p *Partition) mayHaveReadRemoved(err *fault.Error, removals int64) bool {
	if fault.Is(err, fault.Unavailable) {
		p.log.awaitReplacement()
	}
	return err != nil && p.log.current().removals != removals
}

// tryRead also returns the log's count of removals.
func (p *Partition) tryRead(ctx context.Context, at *brokerapi.Position, maxBytes int) (*brokerapi.Fetched, int64) {
	offset := at.Offset
	status, r := p.log.find(func(r readableLedger) bool { return r.EndOffset > offset })
	end := status.endFor(at.Isolation)
	if status.refusal == nil && (!status.ready || end <= offset && offset <= status.end) {
		return nil, 0
	}
	result := &brokerapi.Fetched{EndOffset: end}
	switch {
	case status.refusal != nil:
		result.Error = status.refusal
	case offset > status.end:
		result.Error = fault.New(fault.OffsetOutOfRange,
			"offset %d is past the end of %s, which is %d", offset, p.name, status.end)
	case offset < status.start:
		result.Gap = &brokerapi.Gap{FirstOffset: offset, NextOffset: status.start, Reason: brokerapi.GapReason_EXPIRED}
	case r.Extent == nil:
		result.Gap = lostGap(offset, status.end)
	case offset < r.FirstOffset:
		result.Gap = lostGap(offset, r.FirstOffset)
	case at.Layout != 0 && r.layout > at.Layout:
		return nil, 0
	case offset >= r.messageEnd():
		result.Gap = &brokerapi.Gap{FirstOffset: offset, NextOffset: r.EndOffset, Reason: brokerapi.GapReason_COMPACTED}
	case maxBytes != 0:
		if result.Batches = p.readCache(r, offset, maxBytes); result.Batches == nil {
			result.Batches, result.Gap, result.Error = p.readBookies(ctx, r, offset, maxBytes)
		}
		if at.Isolation != brokerapi.Isolation_UNCOMMITTED {
			p.isolate(ctx, r.id, result, at)
		}
		if len(result.Batches) > 0 && record.Batch(result.Batches[0].Batch).BaseOffset() < status.start {
			p.cutFirstBatch(result, status.start)
		}
	}
	return result, status.removals
}

// cutFirstBatch takes out of a result the messages that a truncation has hidden, and that are still in their batch.
func (p *Partition) cutFirstBatch(result *brokerapi.Fetched, start int64) {
	first := *result.Batches[0]
	kept, err := record.Batch(first.Batch).Filter(func(r *record.Record) bool { return r.Offset >= start })
	if err != nil {
		result.Batches, result.Error = nil, p.errUnreadable(err)
		return
	}
	first.Batch, first.RemovedBefore = kept, kept.BaseOffset()-start
	result.Batches[0] = &first
}

// readCache returns nil if the batch that begins at an offset is not cached.
func (p *Partition) readCache(r readableLedger, offset int64, maxBytes int) (batches []*brokerapi.StoredBatch) {
	// Entries that have been declared lost must be a gap for every reader, even if they are still cached.
	if len(p.shared.lostEntries(r.id)) > 0 {
		return nil
	}
	var nextEntry int64
	for size := 0; size < maxBytes && offset < r.EndOffset; {
		item, ok := p.shared.Cache.Get(cache.Key{Ledger: r.id, Offset: offset})
		if !ok {
			break
		}
		batches = append(batches, item.Batch)
		size += len(item.Batch.Batch)
		offset += int64(record.Batch(item.Batch.Batch).Count())
		nextEntry = item.Entry + 1
	}
	// A reader who is behind may find its next batch evicted, and then needs the entry's id.
	if batches != nil && offset < r.EndOffset {
		p.log.addHint(hint{r.id, offset, nextEntry})
	}
	return batches
}

// readBookies returns the batches from an offset, or the gap that lost entries have left there.
func (p *Partition) readBookies(
	ctx context.Context, r readableLedger, offset int64, maxBytes int,
) (batches []*brokerapi.StoredBatch, _ *brokerapi.Gap, _ *fault.Error) {
	next, known := p.log.findHint(r.id, offset)
	if !known && offset > r.FirstOffset {
		var err error
		if next, _, err = p.search(ctx, r, func(h entry.Header) bool { return h.End() > offset }); err != nil {
			return nil, nil, p.errUnreadable(err)
		}
	}
	// A read may bring only snapshots, so this goes on until there is a batch.
	for batches == nil {
		entries, err := p.shared.readEntries(ctx, r.id, next, r.Length, maxBytes)
		switch {
		case err != nil:
			return nil, nil, p.errUnreadable(err)
		case len(entries) == 0:
			return nil, lostGap(offset, r.EndOffset), nil
		case entries[0].Offset > offset:
			return nil, lostGap(offset, entries[0].Offset), nil
		}
		for _, e := range entries {
			if e.HasBatch() {
				removed := record.Batch(e.payload).BaseOffset() - e.Offset
				batches = append(batches,
					&brokerapi.StoredBatch{Batch: e.payload, AppendTime: e.Time, Layout: r.layout, RemovedBefore: removed})
				p.shared.Metrics.missedBytes.Add(float64(len(e.payload)))
			}
			next, offset = e.id+1, e.End()
		}
	}
	p.log.addHint(hint{r.id, offset, next})
	return batches, nil, nil
}

func (p *Partition) errUnreadable(err error) *fault.Error {
	return fault.New(fault.Unavailable, "cannot read %s: %v", p.name, err)
}

// search finds a ledger's first matching entry by binary search, and returns the entry id and the offset to read from.
// Lost entries just before the first match are included, so that the reader meets their gap. The ledger's last entry
// must match, and so must every entry after one that does.
func (p *Partition) search(
	ctx context.Context, r readableLedger, match func(entry.Header) bool,
) (id, offset int64, err error) {
	offset = r.FirstOffset
	low, high := int64(0), r.Length-1
	for low < high {
		middle := low + (high-low)/2
		switch entries, err := p.shared.readEntries(ctx, r.id, middle, high, 0); {
		case err != nil:
			return 0, 0, err
		case len(entries) == 0 || match(entries[0].Header):
			high = middle
		default:
			low, offset = entries[0].id+1, entries[0].End()
		}
	}
	return low, offset, nil
}

// A storedEntry is an entry that has been read and has passed its checksum.
type storedEntry struct {
	entry.Header
	id, transaction int64
	payload         []byte
}

// readEntries returns consecutive entries below limit. It begins at first or, if that is lost, at the next entry that
// is not. Unless all are lost it returns at least one, however small maxBytes is.
func (s *shared) readEntries(ctx context.Context, ledger, first, limit int64, maxBytes int) ([]storedEntry, error) {
	for _, lost := range s.lostEntries(ledger) {
		if lost.First <= first {
			first = max(first, lost.Limit)
		} else {
			limit = min(limit, lost.First)
		}
	}
	if first >= limit {
		return nil, nil
	}
	raw, err := s.Ledgers.Read(ctx, ledger, first, limit, maxBytes)
	if err != nil {
		return nil, err
	}
	entries := make([]storedEntry, len(raw))
	for i, data := range raw {
		header, err := entry.Entry(data).Decode()
		if err != nil {
			return nil, fmt.Errorf("ledger %d: %w", ledger, err)
		}
		entries[i] = storedEntry{header, first + int64(i), entry.Entry(data).Transaction(), entry.Entry(data).Payload()}
	}
	return entries, nil
}

// readEntry returns errNoRecord if the entry is lost.
func (s *shared) readEntry(ctx context.Context, ledger, id int64) (storedEntry, error) {
	entries, err := s.readEntries(ctx, ledger, id, id+1, 0)
	if len(entries) == 0 {
		return storedEntry{}, cmp.Or(err, errNoRecord)
	}
	return entries[0], nil
}

// ledgerRecord returns nil for a ledger that the metadata does not have.
func (s *shared) ledgerRecord(id int64) (l *metaapi.Ledger) {
	s.Mirror.View(func(state *meta.State) { l = state.Ledger(id) })
	return l
}

// lostEntries returns the ranges of a ledger's entries that every holder has lost.
func (s *shared) lostEntries(ledger int64) []*metaapi.Range {
	if l := s.ledgerRecord(ledger); l != nil {
		return l.Lost
	}
	return nil
}

// Gaps returns what a partition has lost, in order, whichever broker owns it. It may leave out the gaps that lie wholly
// outside the offsets between from and to.
func (s *Set) Gaps(ctx context.Context, key meta.PartitionKey, from, to int64) (gaps []*brokerapi.Gap) {
	var recorded []meta.Gap
	s.shared.Mirror.View(func(state *meta.State) {
		if p := state.Partition(key); p != nil && from < p.NextOffset {
			recorded = state.Gaps(key)
		}
	})
	for _, g := range recorded {
		if g.Next <= from || g.First >= to {
			continue
		}
		first, next := s.shared.narrowGap(ctx, g)
		last := len(gaps) - 1
		switch {
		case first >= next:
		case last >= 0 && first <= gaps[last].NextOffset:
			gaps[last] = lostGap(gaps[last].FirstOffset, max(next, gaps[last].NextOffset))
		default:
			gaps = append(gaps, lostGap(first, next))
		}
	}
	return gaps
}

// narrowGap finds the offsets of lost entries from the entries on either side. If those cannot be read now, it returns
// a wider range.
func (s *shared) narrowGap(ctx context.Context, g meta.Gap) (first, next int64) {
	first, next = g.First, g.Next
	if g.Entries != nil && g.Entries.First > 0 {
		if before, err := s.readEntry(ctx, g.Ledger.ID, g.Entries.First-1); err == nil {
			first = max(first, before.End())
		}
	}
	if g.Entries != nil && g.Entries.Limit < g.Ledger.Extent.Length {
		if after, err := s.readEntry(ctx, g.Ledger.ID, g.Entries.Limit); err == nil {
			next = after.Offset
		}
	}
	return first, next
}

// lostGap describes offsets that are missing for another reason than retention.
func lostGap(first, next int64) *brokerapi.Gap {
	gap := &brokerapi.Gap{FirstOffset: first, NextOffset: next, Reason: brokerapi.GapReason_LOST}
	if meta.Era(next) > meta.Era(first) {
		gap.Reason = brokerapi.GapReason_RESTORED
	}
	return gap
}
