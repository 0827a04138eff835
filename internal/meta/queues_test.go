package meta

import (
	"math/rand/v2"
	"testing"

	"github.com/quire-mq/quire/internal/gen/metaapi"
)

// A cursorModel holds, for each offset of a cursor, its span without the bounds.
type cursorModel [64]metaapi.Span

func (f *cursorModel) lay(c *metaapi.QueueCursor) {
	for offset := range c.Offset {
		f[offset] = metaapi.Span{State: metaapi.SpanState_DONE}
	}
	for _, span := range c.Spans {
		for offset := span.First; offset < span.Limit; offset++ {
			f[offset] = *span
			f[offset].First, f[offset].Limit = 0, 0
		}
	}
}

func (f *cursorModel) firstUndone() (offset int64) {
	for offset < int64(len(f)) && f[offset].State == metaapi.SpanState_DONE {
		offset++
	}
	return offset
}

func randomChange(r *rand.Rand) *metaapi.QueueCursor {
	c := &metaapi.QueueCursor{Queue: 1}
	for first := r.Int64N(12); first < int64(len(cursorModel{})); first += r.Int64N(2) * r.Int64N(20) {
		span := &metaapi.Span{First: first, Limit: min(first+1+r.Int64N(8), int64(len(cursorModel{}))), State: metaapi.SpanState(r.IntN(5))}
		if span.State == metaapi.SpanState_LEASED {
			span.Lease = r.Int64N(2)
		}
		c.Spans, first = append(c.Spans, span), span.Limit
	}
	return c
}

func TestAQueueCursorIsItsChangesLaidOverEachOther(t *testing.T) {
	for seed := range uint64(200) {
		r, s := rand.New(rand.NewPCG(seed, 0)), NewState()
		s.putQueue(&metaapi.Queue{ID: 1})
		s.advanceQueue(&metaapi.QueueCursor{Queue: 1})
		var want cursorModel
		for step := range 40 {
			old, change, before := s.QueueCursor(1, 0), randomChange(r), want
			s.advanceQueue(change)
			want.lay(change)
			want.lay(&metaapi.QueueCursor{Offset: before.firstUndone()})

			var got, kept cursorModel
			c := s.QueueCursor(1, 0)
			if got.lay(c); got != want || c.Offset != want.firstUndone() {
				t.Fatalf("seed %d, step %d: %v over %v made %v", seed, step, change, old, c)
			}
			if kept.lay(old); kept != before {
				t.Fatalf("seed %d, step %d: a published record was modified", seed, step)
			}
			last := &metaapi.Span{Limit: c.Offset}
			for _, span := range c.Spans {
				if span.First < last.Limit || span.Limit <= span.First || span.State == metaapi.SpanState_UNTRIED || Continues(last, span) {
					t.Fatalf("seed %d, step %d: %v is not in its shortest form", seed, step, c)
				}
				last = span
			}
		}
	}
}
