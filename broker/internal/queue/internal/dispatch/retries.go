package dispatch

// This file keeps the messages that wait for a retry. They are closed, and packed as the metastore packs them, so that
// millions can wait. Each is opened and read again when it falls due.

import (
	"cmp"
	"math"
	"slices"
	"time"

	"github.com/quire-mq/quire/internal/limits"
	"github.com/quire-mq/quire/internal/meta"
)

const (
	// While over allReasonsKept messages wait, a reason is kept only if it is one of maxSharedReasons that have been given
	// twice in a row. A reason of its own would take forty times the room of the rest of a retry.
	allReasonsKept   = 10_000
	maxSharedReasons = 8
	// packedAtOnce bounds the spans that a retryPacker holds.
	packedAtOnce = 8192
)

type retries struct {
	// The due times of packed retries are in milliseconds since epoch, so that they too go by the monotonic clock.
	epoch time.Time
	// count is the number of packed retries.
	count int64
	// delayed has the messages that have yet to be packed. It may also hold some that have since been finished.
	delayed []*message

	lastReason    string
	sharedReasons []string
}

func (r *retries) timeOf(due int64) time.Time {
	return r.epoch.Add(time.Duration(due) * time.Millisecond)
}

func (r *retries) elapsed(now time.Time) int64 { return now.Sub(r.epoch).Milliseconds() }

// inheritedDelay returns the milliseconds until a stored due time. They are capped, because the time may have been
// stored by a clock that was ahead.
func inheritedDelay(due, now int64) int64 {
	return min(max(due-now, 0), limits.RetryDelay.Milliseconds())
}

// keptReason returns what is kept of the reason for a message that is about to wait.
func (r *retries) keptReason(reason string) string {
	repeated := reason == r.lastReason
	r.lastReason = reason
	switch {
	case r.count+int64(len(r.delayed)) < allReasonsKept:
		r.sharedReasons = nil
	case slices.Contains(r.sharedReasons, reason):
	case repeated && len(r.sharedReasons) < maxSharedReasons:
		r.sharedReasons = append(r.sharedReasons, reason)
	default:
		return ""
	}
	return reason
}

func (d *Dispatcher) delay(m *message, until time.Time) {
	d.setState(m, delayed)
	m.due = until
	d.retries.delayed = append(d.retries.delayed, m)
}

// bringBack makes a leased message ready again. If there are many such, it waits as a retry that is due, so that jobs
// which keep coming back leave room for those that have yet to be read.
func (d *Dispatcher) bringBack(m *message, now time.Time) {
	if d.readyAgain <= d.bounds.retries/4 && d.bodies.mayPin(m, forRereads, maxRereadBytes/2) {
		d.setState(m, ready)
	} else {
		d.delay(m, now)
	}
}

// Advance does what the passing of time calls for, apart from ExpireLeases. It returns when it must next be called,
// or the zero time.
func (d *Dispatcher) Advance(now time.Time) (next time.Time) {
	d.trackIdleTime(now)
	d.packDelayed(now)
	d.openDueRetries(now)
	next = d.trimFollowers(now)
	// Retries that are due and have no room wait for a lease or a read, which leads to the next call.
	elapsed, earliest := d.retries.elapsed(now), int64(math.MaxInt64)
	for _, s := range d.sources {
		if s.earliestRetry > elapsed {
			earliest = min(earliest, s.earliestRetry)
		}
	}
	if earliest < math.MaxInt64 && (next.IsZero() || d.retries.timeOf(earliest).Before(next)) {
		return d.retries.timeOf(earliest)
	}
	return next
}

// packDelayed packs the delayed messages whose keys are known.
func (d *Dispatcher) packDelayed(now time.Time) {
	var packable []*message
	d.retries.delayed = slices.DeleteFunc(d.retries.delayed, func(m *message) bool {
		if m.state == delayed && m.key != meta.UnknownKey {
			packable = append(packable, m)
			return true
		}
		return m.state != delayed
	})
	slices.SortFunc(packable, byPlace)
	packer := retryPacker{d: d}
	for _, m := range packable {
		if m.source != packer.source {
			packer.flush()
			packer.source = m.source
		}
		span := d.spanOf(m)
		span.State, span.Due = meta.Retrying, m.due.Sub(d.retries.epoch).Milliseconds()
		if m.due.After(now) {
			span.Due = (m.due.Sub(d.retries.epoch) + time.Millisecond - 1).Milliseconds()
		}
		packer.add(span)
		d.close(m)
		d.headPacked(m)
	}
	packer.flush()
}

// A retryPacker adds spans to a source's retries, in order of offset.
type retryPacker struct {
	d      *Dispatcher
	source *source
	spans  []meta.Span
}

func (p *retryPacker) add(span meta.Span) {
	p.source.earliestRetry = min(p.source.earliestRetry, span.Due)
	p.d.retries.count += span.Limit - span.First
	if span.Key > meta.NoKey {
		p.d.keys.retrying[span.Key] = struct{}{}
	}
	if p.spans = append(p.spans, span); len(p.spans) == packedAtOnce {
		p.flush()
	}
}

func (p *retryPacker) flush() {
	if len(p.spans) > 0 {
		p.source.retries, p.spans = p.source.retries.Overlay(p.spans), p.spans[:0]
	}
}

// A retryBlock is some neighbouring retries, and the earliest of their due times.
type retryBlock struct {
	source *source
	spans  meta.SpanList
	due    int64
}

// openDueRetries makes ready as many due retries as there is room for.
func (d *Dispatcher) openDueRetries(now time.Time) {
	most, elapsed := d.bounds.retries, d.retries.elapsed(now)
	// Any ready message that is not an ordinary job with its body at hand takes room.
	if room := most - (d.counts[ready] - len(d.ready)); room > most/2 {
		d.openRetries(d.sources, room, elapsed)
	}
	// The messages that take the room may be in sources that cannot be read, so each of the others gets a share beyond it.
	for i, s := range d.sources {
		if s.earliestRetry > elapsed || len(d.readyRetries)+len(d.readyAlone) >= most/2 {
			continue
		}
		if _, reading := d.firstToReread(s); !reading {
			d.openRetries(d.sources[i:i+1], max(most/len(d.sources), 1), elapsed)
		}
	}
}

// openRetries makes ready up to so many of some sources' due retries, beginning with those longest overdue.
func (d *Dispatcher) openRetries(sources []*source, room int, elapsed int64) {
	var due []retryBlock
	for _, s := range sources {
		if s.earliestRetry > elapsed {
			continue
		}
		s.earliestRetry = math.MaxInt64
		for earliest, spans := range s.retries.Blocks() {
			if earliest <= elapsed {
				due = append(due, retryBlock{s, spans, earliest})
			} else {
				s.earliestRetry = min(s.earliestRetry, earliest)
			}
		}
	}
	slices.SortStableFunc(due, func(a, b retryBlock) int { return cmp.Compare(a.due, b.due) })
	opened := make(map[*source][]meta.Span)
	for _, block := range due {
		s := block.source
		if room == 0 {
			s.earliestRetry = min(s.earliestRetry, block.due)
			continue
		}
		for span := range block.spans.From(0) {
			offset := span.First
			for ; span.Due <= elapsed && offset < span.Limit && room > 0; offset, room = offset+1, room-1 {
				m := d.openFrom(s, &span, offset)
				d.makeHead(m)
				m.retryDue = true
				d.setState(m, ready)
			}
			if offset < span.Limit {
				s.earliestRetry = min(s.earliestRetry, span.Due)
			}
			if offset > span.First {
				d.retries.count -= offset - span.First
				opened[s] = append(opened[s], meta.Span{First: span.First, Limit: offset})
			}
		}
	}
	for s, spans := range opened {
		s.retries = s.retries.Overlay(meta.Flatten(spans))
	}
}

// countDueRetries counts the packed retries that wait only for room.
func (d *Dispatcher) countDueRetries(now time.Time) (n int64) {
	elapsed := d.retries.elapsed(now)
	for _, s := range d.sources {
		for earliest, spans := range s.retries.Blocks() {
			if earliest > elapsed {
				continue
			}
			for span := range spans.From(0) {
				if span.Due <= elapsed {
					n += span.Limit - span.First
				}
			}
		}
	}
	return n
}

// firstRetry returns the packed retry that is due first, as a message that is not open. There must be one.
func (d *Dispatcher) firstRetry() *message {
	first := retryBlock{due: math.MaxInt64}
	for _, s := range d.sources {
		for earliest, spans := range s.retries.Blocks() {
			if earliest < first.due {
				first = retryBlock{s, spans, earliest}
			}
		}
	}
	spans := slices.Collect(first.spans.From(0))
	span := spans[slices.IndexFunc(spans, func(s meta.Span) bool { return s.Due == first.due })]
	m := &message{source: first.source, offset: span.First, due: d.retries.timeOf(span.Due)}
	m.failures, m.reason, m.keyQueue = span.Failures, span.Reason, d.keys.queues[span.Key]
	m.origin.partition, m.origin.offset, m.hasOrigin = span.OriginOf(first.source.partition, span.First)
	return m
}
