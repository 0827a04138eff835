package partition

// This file serves reads, on their callers' goroutines: batches by offset, offsets by time, backlogs and gaps. Each
// finds its ledger in the log, and then its entries in the cache or on a bookie.

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/quire-mq/quire/broker/internal/cache"
	"github.com/quire-mq/quire/broker/internal/entry"
	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/record"
	"github.com/quire-mq/quire/internal/wake"
)

// Read returns batches from the one that holds an offset, until they pass maxBytes or their ledger ends; or the gap at
// that offset; or an error. It returns nil if there is nothing to report yet, and waits only for bookies. With maxBytes
// 0 it leaves the batches out. Unless layout is 0, it does not report batches of a later layout.
func (p *Partition) Read(ctx context.Context, offset int64, layout int32, maxBytes int) *brokerapi.Fetched {
	result := p.read(ctx, offset, layout, maxBytes)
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
func (p *Partition) read(ctx context.Context, offset int64, layout int32, maxBytes int) *brokerapi.Fetched {
	log, s := p.log.find(func(s span) bool { return s.EndOffset > offset })
	if log.refusal == nil && (!log.ready || offset == log.end) {
		return nil
	}
	result := &brokerapi.Fetched{EndOffset: log.end}
	switch {
	case log.refusal != nil:
		result.Error = log.refusal
	case offset > log.end:
		result.Error = fault.New(fault.OffsetOutOfRange,
			"offset %d is past the end of %s, which is %d", offset, p.name, log.end)
	case offset < log.start:
		result.Gap = &brokerapi.Gap{FirstOffset: offset, NextOffset: log.start, Reason: brokerapi.GapReason_EXPIRED}
	case s.Extent == nil:
		result.Gap = lostGap(offset, log.end)
	case offset < s.FirstOffset:
		result.Gap = lostGap(offset, s.FirstOffset)
	case layout != 0 && s.layout > layout:
		return nil
	case maxBytes != 0:
		if result.Batches = p.readCache(s, offset, maxBytes); result.Batches == nil {
			result.Batches, result.Gap, result.Error = p.readBookies(ctx, s, offset, maxBytes)
		}
	}
	return result
}

// readCache returns nil if the batch that begins at an offset is not cached.
func (p *Partition) readCache(s span, offset int64, maxBytes int) (batches []*brokerapi.StoredBatch) {
	// Entries that have been declared lost must be a gap for every reader, even if they are still cached.
	if len(p.shared.lostEntries(s.ledger)) > 0 {
		return nil
	}
	var nextEntry int64
	for size := 0; size < maxBytes && offset < s.EndOffset; {
		item, ok := p.shared.Cache.Get(cache.Key{Ledger: s.ledger, Offset: offset})
		if !ok {
			break
		}
		batches = append(batches, item.Batch)
		size += len(item.Batch.Batch)
		offset += int64(record.Batch(item.Batch.Batch).Count())
		nextEntry = item.Entry + 1
	}
	// A reader who is behind may find its next batch evicted, and then needs the entry's id.
	if batches != nil && offset < s.EndOffset {
		p.log.addHint(hint{s.ledger, offset, nextEntry})
	}
	return batches
}

// readBookies returns the batches from an offset, or the gap that lost entries have left there.
func (p *Partition) readBookies(
	ctx context.Context, s span, offset int64, maxBytes int,
) (batches []*brokerapi.StoredBatch, _ *brokerapi.Gap, _ *fault.Error) {
	next, known := p.log.findHint(s.ledger, offset)
	if !known && offset > s.FirstOffset {
		var err error
		if next, _, err = p.search(ctx, s, func(h entry.Header) bool { return h.End() > offset }); err != nil {
			return nil, nil, p.errUnreadable(err)
		}
	}
	// A read may bring only snapshots, so this goes on until there is a batch.
	for batches == nil {
		entries, err := p.shared.readEntries(ctx, s.ledger, next, s.Length, maxBytes)
		switch {
		case err != nil:
			return nil, nil, p.errUnreadable(err)
		case len(entries) == 0:
			return nil, lostGap(offset, s.EndOffset), nil
		case entries[0].Offset > offset:
			return nil, lostGap(offset, entries[0].Offset), nil
		}
		for _, e := range entries {
			if e.Kind == entry.Batch {
				batches = append(batches, &brokerapi.StoredBatch{Batch: e.payload, AppendTime: e.Time, Layout: s.layout})
				p.shared.Metrics.missedBytes.Add(float64(len(e.payload)))
			}
			next, offset = e.id+1, e.End()
		}
	}
	p.log.addHint(hint{s.ledger, offset, next})
	return batches, nil, nil
}

func (p *Partition) errUnreadable(err error) *fault.Error {
	return fault.New(fault.Unavailable, "cannot read %s: %v", p.name, err)
}

// search finds where a span's entries begin to match, by bisection. It returns the entry id and the offset at which to
// read from there. Lost entries just before the first match are included, so that the reader meets their gap. The
// span's last entry must match, and so must every entry after one that does.
func (p *Partition) search(ctx context.Context, s span, match func(entry.Header) bool) (id, offset int64, err error) {
	offset = s.FirstOffset
	low, high := int64(0), s.Length-1
	for low < high {
		middle := low + (high-low)/2
		switch entries, err := p.shared.readEntries(ctx, s.ledger, middle, high, 0); {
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
	id      int64
	payload []byte
}

// readEntries returns consecutive entries below limit. It begins at first or, if that is lost, at the next entry that
// is not. It returns none only if all are lost.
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
		entries[i] = storedEntry{header, first + int64(i), entry.Entry(data).Payload()}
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

// Seek returns the partition's bounds and, if the query asks, the offset of a time or a backlog. It waits for the
// takeover to open the log.
func (p *Partition) Seek(ctx context.Context, query *brokerapi.SeekQuery) *brokerapi.Offsets {
	log, s, ok := p.awaitLog(ctx, func(s span) bool { return query.Time != nil && s.LastTime >= *query.Time })
	if !ok {
		return &brokerapi.Offsets{Error: p.errMoving()}
	}
	result := &brokerapi.Offsets{StartOffset: log.start, EndOffset: log.end, Offset: log.end, Error: log.refusal}
	result.Stall = p.shared.stalls.reason(p)
	if log.refusal != nil {
		return result
	}
	if s.Extent != nil {
		id, offset, err := p.search(ctx, s, func(h entry.Header) bool { return h.Time >= *query.Time })
		if err != nil {
			result.Error = p.errUnreadable(err)
			return result
		}
		p.log.addHint(hint{s.ledger, offset, id})
		result.Offset = max(offset, log.start)
	}
	if query.BacklogFrom != nil {
		p.fillBacklog(ctx, result, max(*query.BacklogFrom, log.start))
	}
	return result
}

// awaitLog is log.find, once the log is either ready or refusing. It reports false if ctx ends first.
func (p *Partition) awaitLog(ctx context.Context, match func(span) bool) (logStatus, span, bool) {
	changed := wake.NewSignal()
	p.Watch(changed)
	defer p.Unwatch(changed)
	for {
		if log, s := p.log.find(match); log.ready || log.refusal != nil {
			return log, s, true
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return logStatus{}, span{}, false
		}
	}
}

// A Backlog is what a partition holds from some offset on.
type Backlog struct {
	// Messages leaves out gaps. Bytes is an estimate.
	Messages, Bytes int64
	// The messages lie from First up to End.
	First, End int64
	// Earliest is an append time that none of them is older than.
	Earliest int64
}

// Backlog measures from an offset. It reads from bookies only around lost entries, and reports false at once if the
// partition is changing owner.
func (p *Partition) Backlog(ctx context.Context, from int64) (Backlog, bool) {
	log := p.log.current()
	if !log.ready || log.refusal != nil {
		return Backlog{}, false
	}
	return p.backlog(ctx, max(from, log.start), log.end), true
}

func (p *Partition) backlog(ctx context.Context, from, end int64) Backlog {
	b := Backlog{First: end, End: end}
	if from >= end {
		return b
	}
	for _, s := range p.log.between(from, end) {
		first := max(s.FirstOffset, from)
		if b.Messages == 0 {
			b.First, b.Earliest = first, s.FirstTime
		}
		b.Messages += p.countMessages(ctx, s, first, min(s.EndOffset, end))
		// The estimate takes the span's messages to be of one size.
		share := float64(s.EndOffset-first) / float64(s.EndOffset-s.FirstOffset)
		b.Bytes += int64(share * float64(s.Bytes))
	}
	return b
}

// countMessages returns how many messages a span has from first up to end, less those that are lost.
func (p *Partition) countMessages(ctx context.Context, s span, first, end int64) int64 {
	messages := end - first
	l := p.shared.ledgerRecord(s.ledger)
	if l == nil {
		return messages
	}
	for _, lost := range l.Lost {
		from, next := p.shared.narrowGap(ctx, meta.Gap{First: first, Next: s.EndOffset, Ledger: l, Entries: lost})
		if next = min(next, end); from < next {
			messages -= next - from
			first = next
		}
	}
	return messages
}

// AppendTime returns the append time of a backlog's first message, which may take a search on a bookie.
func (p *Partition) AppendTime(ctx context.Context, b Backlog) (int64, error) {
	found := brokerapi.Offsets{EndOffset: b.End}
	p.fillBacklog(ctx, &found, b.First)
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
func (p *Partition) fillBacklog(ctx context.Context, result *brokerapi.Offsets, from int64) {
	for from < result.EndOffset {
		first := p.read(ctx, from, 0, 1)
		if first.Gap != nil {
			from = first.Gap.NextOffset
			continue
		}
		b := p.backlog(ctx, from, result.EndOffset)
		result.Backlog, result.BacklogBytes = b.Messages, b.Bytes
		if result.Error = first.Error; result.Error == nil {
			result.BacklogTime = first.Batches[0].AppendTime
		} else if spans := p.log.between(from, result.EndOffset); len(spans) > 0 {
			result.BacklogTime = spans[0].FirstTime
		}
		return
	}
}

// Gaps returns what a partition has lost, in order, whichever broker owns it. It may leave out the gaps that lie wholly
// outside the offsets from one up to another.
func (s *Set) Gaps(ctx context.Context, key meta.PartitionKey, from, to int64) (gaps []*brokerapi.Gap) {
	var recorded []meta.Gap
	s.shared.Mirror.View(func(state *meta.State) {
		if p := state.Partition(key); p != nil && from < p.NextOffset {
			recorded = meta.Gaps(p, state.Chain(key))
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
