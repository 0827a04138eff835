package partition

import (
	"context"

	"github.com/quire-mq/quire/broker/internal/entry"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
)

// Seek answers a query. It waits for a takeover to finish.
func (p *Partition) Seek(ctx context.Context, query *brokerapi.SeekQuery) *brokerapi.Offsets {
	v, ok := p.awaitView(ctx, func(s span) bool { return query.Time != nil && s.LastTime >= *query.Time })
	if !ok {
		return &brokerapi.Offsets{Error: p.moving()}
	}
	result := &brokerapi.Offsets{StartOffset: v.start, EndOffset: v.end, Offset: v.end, Error: v.refusal}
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

// measure fills in the backlog from an offset. Gaps between ledgers do not count.
func (p *Partition) measure(ctx context.Context, result *brokerapi.Offsets, from int64) {
	for offset := from; offset < result.EndOffset; {
		first := p.Read(ctx, offset, 0, 1)
		switch {
		case first.Error != nil:
			result.Error = first.Error
			return
		case first.Gap == nil:
			result.Backlog, result.BacklogTime = p.log.count(offset, result.EndOffset), first.Batches[0].AppendTime
			return
		}
		offset = first.Gap.NextOffset
	}
}
