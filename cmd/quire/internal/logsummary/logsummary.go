// Package logsummary keeps a server's log readable when one event is logged for each of thousands of partitions or
// members. It passes on the first few records that have one message, and replaces the rest with a count.
package logsummary

import (
	"context"
	"log/slog"
	"sync"
	"time"
)

// In each interval, the first burst records that have one message are logged. An interval begins with such a record.
const (
	burst    = 20
	interval = 10 * time.Second
)

// A Handler summarises the records that it is given. The handlers that are derived from it share its counts.
type Handler struct {
	slog.Handler
	*counts
}

type counts struct {
	// summaries takes the summaries. It has none of the attributes of derived handlers, since a summary may cover several.
	summaries slog.Handler

	mu sync.Mutex
	// seen counts each event in its present interval. Messages are constants, so there are few.
	seen map[event]int
}

type event struct {
	level   slog.Level
	message string
}

// New returns a handler that passes records on to next. Call Flush before the process exits.
func New(next slog.Handler) Handler {
	return Handler{next, &counts{summaries: next, seen: make(map[event]int)}}
}

// Handle implements slog.Handler.
func (h Handler) Handle(ctx context.Context, record slog.Record) error {
	if h.add(event{record.Level, record.Message}) > burst {
		return nil
	}
	return h.Handler.Handle(ctx, record)
}

// WithAttrs implements slog.Handler.
func (h Handler) WithAttrs(attrs []slog.Attr) slog.Handler {
	return Handler{h.Handler.WithAttrs(attrs), h.counts}
}

// WithGroup implements slog.Handler.
func (h Handler) WithGroup(name string) slog.Handler {
	return Handler{h.Handler.WithGroup(name), h.counts}
}

// add counts an event, and returns how often it has happened in its present interval.
func (c *counts) add(e event) int {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.seen[e]++; c.seen[e] == 1 {
		time.AfterFunc(interval, func() {
			c.mu.Lock()
			defer c.mu.Unlock()
			c.endInterval(e)
		})
	}
	return c.seen[e]
}

// Flush logs the summaries that are not yet due.
func (c *counts) Flush() {
	c.mu.Lock()
	defer c.mu.Unlock()
	for e := range c.seen {
		c.endInterval(e)
	}
}

// endInterval logs how many records of an event were left out, if any were. The caller holds mu.
func (c *counts) endInterval(e event) {
	if omitted := c.seen[e] - burst; omitted > 0 {
		slog.New(c.summaries).Log(context.Background(), e.level, e.message, "omitted_repeats", omitted)
	}
	delete(c.seen, e)
}
