package partition

import (
	"slices"
	"sort"
	"sync"

	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/wake"
)

// A log is the index of what readers may see of a partition: which ledger holds each acknowledged offset. The owner
// extends it, the trimmer advances its start, and any goroutine may read it.
type log struct {
	mu sync.Mutex
	logStatus
	spans    []span
	watchers map[wake.Signal]struct{}

	// hints is a ring of the places where recent reads left off, so that a reader who goes on needs no search.
	hints    [8]hint
	nextHint int
}

type logStatus struct {
	// ready is true once the takeover has opened the log. refusal is set if the takeover stalls before that, and when
	// the epoch ends.
	ready   bool
	refusal *fault.Error
	// The offsets from start up to end that are in no span are a gap.
	start, end int64
}

// A span is the acknowledged part of a ledger that has messages.
type span struct {
	ledger int64
	layout int32
	*metaapi.Extent
}

// A hint says that an offset is in a given entry of a ledger, or soon after.
type hint struct{ ledger, offset, entry int64 }

// Watch makes the partition notify changed whenever a read might give something new. One signal may
// watch many partitions.
func (p *Partition) Watch(changed wake.Signal) {
	p.log.mu.Lock()
	defer p.log.mu.Unlock()
	if p.log.watchers == nil {
		p.log.watchers = make(map[wake.Signal]struct{})
	}
	p.log.watchers[changed] = struct{}{}
}

// Unwatch undoes Watch.
func (p *Partition) Unwatch(changed wake.Signal) {
	p.log.mu.Lock()
	defer p.log.mu.Unlock()
	delete(p.log.watchers, changed)
}

// update makes a change under the lock, and signals the watchers.
func (l *log) update(change func()) {
	l.mu.Lock()
	defer l.mu.Unlock()
	change()
	for watcher := range l.watchers {
		watcher.Notify()
	}
}

// open makes a chain of closed ledgers readable.
func (l *log) open(start, end int64, chain []*metaapi.Ledger) {
	l.update(func() {
		l.logStatus = logStatus{ready: true, start: start, end: end}
		for _, closed := range chain {
			if closed.Extent.EndOffset > closed.Extent.FirstOffset {
				l.spans = append(l.spans, span{closed.ID, closed.Layout, closed.Extent})
			}
		}
	})
}

// extend makes more of the ledger being written readable.
func (l *log) extend(s span) {
	if s.EndOffset == s.FirstOffset {
		return
	}
	l.update(func() {
		if n := len(l.spans); n > 0 && l.spans[n-1].ledger == s.ledger {
			l.spans = l.spans[:n-1]
		}
		l.spans = append(l.spans, s)
		l.end = s.EndOffset
	})
}

// advanceStart hides the offsets below start.
func (l *log) advanceStart(start int64) {
	l.update(func() {
		l.start = start
		l.spans = slices.DeleteFunc(l.spans, func(s span) bool { return s.EndOffset <= start })
	})
}

func (l *log) refuse(err *fault.Error) {
	l.update(func() { l.refusal = err })
}

// refuseUntilOpen does nothing to a log that has been opened.
func (l *log) refuseUntilOpen(err *fault.Error) {
	l.update(func() {
		if !l.ready {
			l.refusal = err
		}
	})
}

func (l *log) current() logStatus {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.logStatus
}

// find returns the log's status and its first span that matches, whose Extent is nil if none does. Every span after one
// that matches must match too.
func (l *log) find(match func(span) bool) (logStatus, span) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if i := sort.Search(len(l.spans), func(i int) bool { return match(l.spans[i]) }); i < len(l.spans) {
		return l.logStatus, l.spans[i]
	}
	return l.logStatus, span{}
}

// between returns the spans that have offsets from first up to end.
func (l *log) between(first, end int64) (spans []span) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, s := range l.spans {
		if s.EndOffset > first && s.FirstOffset < end {
			spans = append(spans, s)
		}
	}
	return spans
}

// bytes returns the size of the ledgers that have messages.
func (l *log) bytes() (size int64) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, s := range l.spans {
		size += s.Bytes
	}
	return size
}

// lastLedger returns the id and the length of the last ledger that has messages, or zeros.
func (l *log) lastLedger() (id, length int64) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.spans) == 0 {
		return 0, 0
	}
	last := l.spans[len(l.spans)-1]
	return last.ledger, last.Length
}

func (l *log) addHint(h hint) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.hints[l.nextHint] = h
	l.nextHint = (l.nextHint + 1) % len(l.hints)
}

func (l *log) findHint(ledger, offset int64) (entry int64, ok bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	for _, h := range l.hints {
		if h.ledger == ledger && h.offset == offset {
			return h.entry, true
		}
	}
	return 0, false
}
