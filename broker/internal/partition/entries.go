package partition

import (
	"context"
	"fmt"

	"github.com/quire-mq/quire/broker/internal/entry"
)

// A storedEntry is an entry that has been read and checked.
type storedEntry struct {
	entry.Header
	id      int64
	payload []byte
}

// readEntries returns consecutive entries below limit, from the first at or
// after first that is not lost. There are none only if all are.
func (h *Config) readEntries(ctx context.Context, ledger, first, limit int64, maxBytes int) ([]storedEntry, error) {
	if l := h.lossy(ledger); l != nil {
		for _, lost := range l.Lost {
			if lost.First <= first {
				first = max(first, lost.Limit)
			} else {
				limit = min(limit, lost.First)
			}
		}
	}
	if first >= limit {
		return nil, nil
	}
	raw, err := h.Ledgers.Read(ctx, ledger, first, limit, maxBytes)
	if err != nil {
		return nil, err
	}
	entries := make([]storedEntry, len(raw))
	for i, data := range raw {
		header, err := entry.Entry(data).Open()
		if err != nil {
			return nil, fmt.Errorf("ledger %d: %w", ledger, err)
		}
		entries[i] = storedEntry{header, first + int64(i), entry.Entry(data).Payload()}
	}
	return entries, nil
}

// search finds where a span's entries begin to match: just after the last that
// can be read and does not. The span's last entry must match, and so must all
// that follow one that does.
func (p *Partition) search(ctx context.Context, s span, match func(entry.Header) bool) (id, offset int64, err error) {
	low, high, offset := int64(0), s.Length-1, s.FirstOffset
	for low < high {
		middle := low + (high-low)/2
		entries, err := p.host.readEntries(ctx, s.ledger, middle, high, 0)
		switch {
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
