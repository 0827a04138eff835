package partition

import (
	"context"

	"github.com/quire-mq/quire/broker/internal/entry"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/meta"
)

// Seek answers a query. It waits for a takeover to finish.
func (p *Partition) Seek(ctx context.Context, query *brokerapi.SeekQuery) *brokerapi.Offsets {
	v, ok := p.awaitView(ctx, func(s span) bool { return query.Time != nil && s.LastTime >= *query.Time })
	if !ok {
		return &brokerapi.Offsets{Error: p.moving()}
	}
	result := &brokerapi.Offsets{StartOffset: v.start, EndOffset: v.end, Offset: v.end, Error: v.refusal}
	result.Stall = p.host.stalls.reason(p)
	if v.refusal == nil && v.span.Extent != nil {
		id, offset, err := p.search(ctx, v.span, func(h entry.Header) bool { return h.Time >= *query.Time })
		if err != nil {
			result.Error = p.unreadable(err)
			return result
		}
		p.log.remember(hint{v.span.ledger, offset, id})
		result.Offset = max(offset, v.start)
	}
	if v.refusal == nil && query.BacklogFrom != nil {
		p.measure(ctx, result, max(*query.BacklogFrom, v.start))
	}
	return result
}

func (p *Partition) awaitView(ctx context.Context, match func(span) bool) (view, bool) {
	changed := make(chan struct{}, 1)
	p.Watch(changed)
	defer p.Unwatch(changed)
	for {
		if v := p.log.find(match); v.ready || v.refusal != nil {
			return v, true
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return view{}, false
		}
	}
}

// measure fills in the backlog from an offset. Gaps do not count. If the first
// message cannot be read, the result has both the backlog and that error.
func (p *Partition) measure(ctx context.Context, result *brokerapi.Offsets, from int64) {
	for offset := from; offset < result.EndOffset; {
		first := p.read(ctx, offset, 0, 1)
		if first.Gap != nil {
			offset = first.Gap.NextOffset
			continue
		}
		spans := p.log.between(offset, result.EndOffset)
		for _, s := range spans {
			result.Backlog += p.count(ctx, s, max(s.FirstOffset, offset), min(s.EndOffset, result.EndOffset))
			result.BacklogBytes += s.bytesFrom(offset)
		}
		if result.Error = first.Error; first.Error == nil {
			result.BacklogTime = first.Batches[0].AppendTime
		} else if len(spans) > 0 {
			result.BacklogTime = spans[0].FirstTime
		}
		return
	}
}

// count returns how many messages a span has from first up to end, less those lost.
func (p *Partition) count(ctx context.Context, s span, first, end int64) int64 {
	l, messages := p.host.lossy(s.ledger), end-first
	if l == nil {
		return messages
	}
	for _, lost := range l.Lost {
		from, next := p.host.narrow(ctx, meta.Gap{First: first, Next: s.EndOffset, Ledger: l, Entries: lost})
		if next = min(next, end); from < next {
			messages, first = messages-(next-from), next
		}
	}
	return messages
}
