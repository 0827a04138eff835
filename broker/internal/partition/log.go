package partition

import (
	"slices"
	"sort"
	"sync"

	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/internal/gen/metaapi"
)

// A log is what readers may see of a partition: its acknowledged messages.
type log struct {
	mu sync.Mutex
	// A log is neither ready nor refusing while its partition is taken over.
	ready   bool
	refusal *fault.Error
	// The offsets from start up to end that are in no span are a gap.
	start, end int64
	spans      []span
	watchers   map[chan<- struct{}]struct{}

	// hints says where recent reads left off, so that a reader who goes on from
	// there needs no search.
	hints    [8]hint
	nextHint int
}

// A span is the acknowledged part of a ledger that has messages.
type span struct {
	ledger int64
	layout int32
	*metaapi.Extent
}

// A hint says that an offset is in a given entry of a ledger, or soon after.
type hint struct {
	ledger, offset, entry int64
}

// A view is the log at one moment, as it bears on one request.
type view struct {
	ready      bool
	refusal    *fault.Error
	start, end int64
	// span is the first that matched. Its extent is nil if none did.
	span span
}

// open shows a chain of closed ledgers.
func (g *log) open(start, end int64, chain []*metaapi.Ledger) {
	g.update(func() {
		g.ready, g.refusal, g.start, g.end = true, nil, start, end
		for _, l := range chain {
			if l.Extent.EndOffset > l.Extent.FirstOffset {
				g.spans = append(g.spans, span{l.ID, l.Layout, l.Extent})
			}
		}
	})
}

// extend shows more of the ledger being written.
func (g *log) extend(ledger int64, layout int32, extent *metaapi.Extent) {
	if extent.EndOffset == extent.FirstOffset {
		return
	}
	g.update(func() {
		if n := len(g.spans); n > 0 && g.spans[n-1].ledger == ledger {
			g.spans = g.spans[:n-1]
		}
		g.spans = append(g.spans, span{ledger, layout, extent})
		g.end = extent.EndOffset
	})
}

// expire hides the offsets below start.
func (g *log) expire(start int64) {
	g.update(func() {
		g.start = start
		g.spans = slices.DeleteFunc(g.spans, func(s span) bool { return s.EndOffset <= start })
	})
}

// bytes returns the size of the ledgers that have messages.
func (g *log) bytes() (size int64) {
	g.mu.Lock()
	defer g.mu.Unlock()
	for _, s := range g.spans {
		size += s.Bytes
	}
	return size
}

// between returns the spans that have offsets from first up to end.
func (g *log) between(first, end int64) (spans []span) {
	g.mu.Lock()
	defer g.mu.Unlock()
	for _, s := range g.spans {
		if s.EndOffset > first && s.FirstOffset < end {
			spans = append(spans, s)
		}
	}
	return spans
}

// delay tells readers why the log has not opened, unless it has.
func (g *log) delay(reason *fault.Error) {
	g.update(func() {
		if !g.ready {
			g.refusal = reason
		}
	})
}

func (g *log) refuse(err *fault.Error) {
	g.update(func() { g.refusal = err })
}

func (g *log) update(change func()) {
	g.mu.Lock()
	defer g.mu.Unlock()
	change()
	for watcher := range g.watchers {
		select {
		case watcher <- struct{}{}:
		default:
		}
	}
}

// find returns a view with the first span that matches. Every later one must too.
func (g *log) find(match func(span) bool) view {
	g.mu.Lock()
	defer g.mu.Unlock()
	v := view{ready: g.ready, refusal: g.refusal, start: g.start, end: g.end}
	if i := sort.Search(len(g.spans), func(i int) bool { return match(g.spans[i]) }); i < len(g.spans) {
		v.span = g.spans[i]
	}
	return v
}

func (g *log) remember(h hint) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.hints[g.nextHint] = h
	g.nextHint = (g.nextHint + 1) % len(g.hints)
}

func (g *log) recall(ledger, offset int64) (entry int64, ok bool) {
	g.mu.Lock()
	defer g.mu.Unlock()
	for _, h := range g.hints {
		if h.ledger == ledger && h.offset == offset {
			return h.entry, true
		}
	}
	return 0, false
}

// Watch has changed signalled, without blocking, whenever a read might give
// something new, until Unwatch. One channel may watch many partitions.
func (p *Partition) Watch(changed chan<- struct{}) {
	p.log.mu.Lock()
	defer p.log.mu.Unlock()
	if p.log.watchers == nil {
		p.log.watchers = make(map[chan<- struct{}]struct{})
	}
	p.log.watchers[changed] = struct{}{}
}

// Unwatch undoes Watch.
func (p *Partition) Unwatch(changed chan<- struct{}) {
	p.log.mu.Lock()
	defer p.log.mu.Unlock()
	delete(p.log.watchers, changed)
}
