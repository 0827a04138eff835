package client

import (
	"context"
	"errors"
	"io"
	"iter"
	"time"

	"github.com/quire-mq/quire/internal/record"
)

// A head is the chunk that a fetcher is handing out.
type head struct {
	source     *source
	appendTime int64
	// What is left of it is gap, or else records[next:].
	gap     *Gap
	records []record.Record
	next    int
}

func (h *head) empty() bool { return h.gap == nil && h.next == len(h.records) }

func (h *head) reset() {
	clear(h.records)
	*h = head{records: h.records[:0]}
}

// atHand reports whether there is something to return without waiting.
func (f *fetcher) atHand() bool { return !f.head.empty() || len(f.ready) > 0 }

// load takes stock, and reports whether there is something to pop. It does not
// wait. A batch is checked whole before any of it is handed out.
func (f *fetcher) load() (bool, error) {
	if err := f.step(); err != nil {
		return false, err
	}
	h := &f.head
	for h.empty() && len(f.ready) > 0 {
		c, err := f.dequeue()
		if err != nil {
			return false, err
		}
		h.reset()
		if h.source, h.appendTime, h.gap = c.source, c.appendTime, c.gap; c.gap != nil {
			break
		}
		for rec, err := range c.batch.Records() {
			if err != nil {
				f.halt(c.source, c.source.faultAt(ErrCorrupt, c.from, err.Error()))
				break
			}
			if c.from <= rec.Offset && rec.Offset < c.source.end {
				h.records = append(h.records, rec)
			}
		}
	}
	return !h.empty(), nil
}

// peek says whose message or gap pop would return, if any, and the offset after it.
func (f *fetcher) peek() (from *source, next int64, gap bool) {
	switch h := &f.head; {
	case h.empty():
		return nil, 0, false
	case h.gap != nil:
		return h.source, h.gap.Next, true
	default:
		return h.source, h.records[h.next].Offset + 1, false
	}
}

// pop returns the next message of a head that is not empty, or else its gap.
func (f *fetcher) pop() (Message, *Gap) {
	h := &f.head
	if gap := h.gap; gap != nil {
		h.gap = nil
		return Message{}, gap
	}
	rec := &h.records[h.next]
	h.next++
	return Message{
		Key:        rec.Key,
		Value:      rec.Value,
		Headers:    convert(rec.Headers, func(h record.Header) Header { return Header(h) }),
		Timestamp:  time.UnixMilli(rec.Timestamp),
		Topic:      h.source.router.topic.Name,
		Partition:  h.source.partition,
		Offset:     rec.Offset,
		AppendTime: time.UnixMilli(h.appendTime),
	}, nil
}

// messages yields what next returns, up to the first error that is not a gap.
func messages(ctx context.Context, next func(context.Context) (Message, error)) iter.Seq2[Message, error] {
	return func(yield func(Message, error) bool) {
		for {
			m, err := next(ctx)
			if err == io.EOF || !yield(m, err) { //nolint:errorlint // a callback's error that wraps it is not the end
				return
			}
			if _, gap := errors.AsType[*Gap](err); err != nil && !gap {
				return
			}
		}
	}
}
