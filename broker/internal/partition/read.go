package partition

import (
	"context"

	"github.com/quire-mq/quire/broker/internal/cache"
	"github.com/quire-mq/quire/broker/internal/entry"
	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/record"
)

// Read returns batches from the one that holds an offset, until they pass
// maxBytes or their ledger ends; or the gap at that offset; or an error. It
// returns nil if there is nothing to report yet, and waits only for bookies.
// With maxBytes 0 it leaves the batches out.
// Unless layout is 0, batches of a later one are not reported.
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

// read is Read for the broker's own use, which is no consumer's traffic.
func (p *Partition) read(ctx context.Context, offset int64, layout int32, maxBytes int) *brokerapi.Fetched {
	v := p.log.find(func(s span) bool { return s.EndOffset > offset })
	if v.refusal == nil && (!v.ready || offset == v.end) {
		return nil
	}
	result := &brokerapi.Fetched{EndOffset: v.end}
	switch {
	case v.refusal != nil:
		result.Error = v.refusal
	case offset > v.end:
		result.Error = fault.New(fault.OffsetOutOfRange, "offset %d is past the end of %s, which is %d", offset, p.name, v.end)
	case offset < v.start:
		result.Gap = &brokerapi.Gap{FirstOffset: offset, NextOffset: v.start, Reason: brokerapi.GapReason_EXPIRED}
	case v.span.Extent == nil:
		result.Gap = lost(offset, v.end)
	case offset < v.span.FirstOffset:
		result.Gap = lost(offset, v.span.FirstOffset)
	case layout != 0 && v.span.layout > layout:
		return nil
	case maxBytes == 0:
	default:
		if result.Batches = p.readCache(v.span, offset, maxBytes); result.Batches == nil {
			if err := p.readBookies(ctx, result, v.span, offset, maxBytes); err != nil {
				result.Error = p.unreadable(err)
			}
		}
	}
	return result
}

func lost(first, next int64) *brokerapi.Gap {
	gap := &brokerapi.Gap{FirstOffset: first, NextOffset: next, Reason: brokerapi.GapReason_LOST}
	if meta.Era(next) > meta.Era(first) {
		gap.Reason = brokerapi.GapReason_RESTORED
	}
	return gap
}

// NotReady returns why the partition cannot be read yet, or nil.
func (p *Partition) NotReady() *fault.Error {
	if v := p.log.find(func(span) bool { return true }); !v.ready {
		return p.moving()
	}
	return nil
}

func (p *Partition) unreadable(err error) *fault.Error {
	return fault.New(fault.Unavailable, "cannot read %s: %v", p.name, err)
}

func (p *Partition) readCache(s span, offset int64, maxBytes int) (batches []*brokerapi.StoredBatch) {
	// What has been declared lost is a gap for every reader, not only for the unlucky.
	if p.host.lossy(s.ledger) != nil {
		return nil
	}
	var next int64
	for size := 0; size < maxBytes && offset < s.EndOffset; {
		item, ok := p.host.Cache.Get(cache.Key{Ledger: s.ledger, Offset: offset})
		if !ok {
			break
		}
		batches = append(batches, item.Batch)
		size += len(item.Batch.Batch)
		offset += int64(record.Batch(item.Batch.Batch).Count())
		next = item.Entry + 1
	}
	// A reader who is behind may find its next batch evicted.
	if batches != nil && offset < s.EndOffset {
		p.log.remember(hint{s.ledger, offset, next})
	}
	return batches
}

// readBookies gives a result its batches, or the gap that lost entries have left.
func (p *Partition) readBookies(ctx context.Context, result *brokerapi.Fetched, s span, offset int64, maxBytes int) (err error) {
	next, known := p.log.recall(s.ledger, offset)
	if !known && offset > s.FirstOffset {
		if next, _, err = p.search(ctx, s, func(h entry.Header) bool { return h.End() > offset }); err != nil {
			return err
		}
	}
	// The first entries read may be no more than a snapshot.
	for result.Batches == nil {
		entries, err := p.host.readEntries(ctx, s.ledger, next, s.Length, maxBytes)
		switch {
		case err != nil:
			return err
		case len(entries) == 0:
			result.Gap = lost(offset, s.EndOffset)
			return nil
		case entries[0].Offset > offset:
			result.Gap = lost(offset, entries[0].Offset)
			return nil
		}
		for _, e := range entries {
			if e.Kind == entry.Batch {
				result.Batches = append(result.Batches, &brokerapi.StoredBatch{Batch: e.payload, AppendTime: e.Time, Layout: s.layout})
				p.host.Metrics.missedBytes.Add(float64(len(e.payload)))
			}
			next, offset = e.id+1, e.End()
		}
	}
	p.log.remember(hint{s.ledger, offset, next})
	return nil
}
