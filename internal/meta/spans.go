package meta

// This file has a queue's record of its messages. It has a span for each run of neighbouring offsets in one state, so
// it grows with the jobs that are leased or wait for a retry and with the parked keys, and not with any backlog.

import (
	"encoding/binary"
	"iter"
	"math"
	"slices"
	"sort"

	"github.com/cespare/xxhash/v2"

	"github.com/quire-mq/quire/internal/gen/metaapi"
)

// metastore.thrift documents the states of a span.
const (
	Untried       = metaapi.SpanState_UNTRIED
	Retrying      = metaapi.SpanState_RETRYING
	Leased        = metaapi.SpanState_LEASED
	DeadLettering = metaapi.SpanState_DEAD_LETTERING
	Done          = metaapi.SpanState_DONE
	Parked        = metaapi.SpanState_PARKED
	Redriven      = metaapi.SpanState_REDRIVEN
)

// A Span is the offsets from First up to, not including, Limit, whose messages are in the same state in a queue.
type Span struct {
	First, Limit int64
	State        metaapi.SpanState
	// Failures counts the failed attempts, and Reason says why the last failed.
	Reason   string
	Failures int32
	// Alone is set if the next attempt is to be its worker's only job.
	Alone bool
	// Discarded is set in a Leased or DeadLettering span whose messages an operator has discarded or purged. The span
	// stays until the worker has let go of them, or until their letters are stored and can be discarded in turn.
	Discarded bool
	// Due is when a Retrying span's next attempt is due, in milliseconds of cluster time.
	Due int64
	// Lease is set in a Leased span.
	Lease *Lease
	// Key is set in an ordered queue, except in Done and Redriven spans, and in those of format 1. A Leased span whose
	// messages have keys of their own has Keys instead.
	Key  KeyHash
	Keys *KeyRun
	// Waiting counts the messages of a Parked span's key in the partition, its own included.
	Waiting int64
	// PurgedTo is set in a Parked span whose messages below that offset have been purged. Waiting is then unknown.
	PurgedTo int64
	Origin   Origin
}

// A Lease is what one call for jobs has been granted. It never changes.
type Lease struct {
	Number int64
	// Worker, Call and EarlierTries are from the call's request.
	Worker       string
	Call         int64
	EarlierTries int32
	// DurationMs and JobTimeoutMs are the queue's settings when it granted the lease. They are 0 at format 1.
	DurationMs, JobTimeoutMs int64
}

// An Origin is the place in a queue's topic of the messages in a span of redriven letters.
type Origin struct {
	Known     bool
	Partition int32
	// Shift turns an offset of the span into the offset in that partition.
	Shift int64
}

// OriginOf returns the place in the queue's topic of the message at one of a span's offsets, if that is known.
func (s *Span) OriginOf(source int32, offset int64) (partition int32, _ int64, known bool) {
	if source != DeadLetters {
		return source, offset, true
	}
	return s.Origin.Partition, offset + s.Origin.Shift, s.Origin.Known
}

// A KeyHash stands for a message's key, which may be megabytes long. Keys that collide are taken for one key, which may
// delay their messages, but keeps their order.
type KeyHash uint64

const (
	// UnknownKey is the hash of a message that has yet to be read.
	UnknownKey KeyHash = iota
	// NoKey is the hash of a message that has no key.
	NoKey
)

// HashKey returns a key's hash. Hashes are stored, so the function can never change.
func HashKey(key []byte) KeyHash {
	if key == nil {
		return NoKey
	}
	return max(KeyHash(xxhash.Sum64(key)), NoKey+1)
}

// A KeyRun has the hashes of neighbouring messages' keys, so that a lease of them takes one span and not one each.
type KeyRun struct {
	First int64
	// hashes has keyHashBytes for each offset from First on.
	hashes []byte
}

const keyHashBytes = 8

// Add appends the key of the next offset.
func (r *KeyRun) Add(key KeyHash) { r.hashes = binary.BigEndian.AppendUint64(r.hashes, uint64(key)) }

func (r *KeyRun) between(first, limit int64) []byte {
	return r.hashes[(first-r.First)*keyHashBytes : (limit-r.First)*keyHashBytes]
}

// KeyAt returns the hash of the key at one of a span's offsets.
func (s *Span) KeyAt(offset int64) KeyHash {
	if s.Keys == nil {
		return s.Key
	}
	return KeyHash(binary.BigEndian.Uint64(s.Keys.between(offset, offset+1)))
}

// Continues reports whether a span can be joined to the end of another.
func (s *Span) Continues(before *Span) bool {
	if s.First != before.Limit || s.State != before.State {
		return false
	}
	joined := *s
	joined.First, joined.Limit = before.First, before.Limit
	if s.Lease != nil && before.Lease != nil && s.Lease.Number == before.Lease.Number {
		joined.Lease = before.Lease
	}
	return joined == *before
}

// CursorChange returns the change that lays some spans over a queue's cursor, in a cluster of a format.
func CursorChange(queue int64, partition int32, spans []Span, format int32) *metaapi.QueueCursor {
	change := &metaapi.QueueCursor{Queue: queue, Partition: partition}
	if format >= 2 {
		for some := range slices.Chunk(spans, spansPerBlock) {
			change.Blocks = append(change.Blocks, packBlock(some).data)
		}
		return change
	}
	for _, s := range spans {
		change.Spans = append(change.Spans, &metaapi.Span{
			First: s.First, Limit: s.Limit, State: s.State, Failures: s.Failures, Reason: s.Reason, Due: s.Due, Alone: s.Alone,
		})
		if s.Lease != nil {
			change.Spans[len(change.Spans)-1].Lease = s.Lease.Number
		}
	}
	return change
}

// SpansOf reverses CursorChange. It reports false unless the spans are whole, in order, and do not overlap.
func SpansOf(change *metaapi.QueueCursor) (spans []Span, wellFormed bool) {
	for _, s := range change.Spans {
		spans = append(spans, Span{
			First: s.First, Limit: s.Limit, State: s.State, Failures: s.Failures, Reason: s.Reason, Due: s.Due, Alone: s.Alone,
		})
		if s.State == Leased {
			spans[len(spans)-1].Lease = &Lease{Number: s.Lease}
		}
	}
	for _, data := range change.Blocks {
		if spans, wellFormed = unpackBlock(spans, data); !wellFormed {
			return nil, false
		}
	}
	var limit int64
	for i := range spans {
		s := &spans[i]
		if s.First < limit || s.Limit <= s.First || s.State < Untried || s.State > Redriven {
			return nil, false
		}
		limit = s.Limit
	}
	return spans, true
}

// Flatten lays spans over each other, first to last, and returns the result in order of offset.
func Flatten(spans []Span) []Span {
	inOrder := true
	for i := 1; i < len(spans) && inOrder; i++ {
		inOrder = spans[i-1].Limit <= spans[i].First
	}
	if inOrder {
		return spans
	}
	flat := make([]Span, 0, len(spans))
	m := merger{upper: Flatten(spans[len(spans)/2:]), emit: func(s *Span) { flat = appendSpan(flat, s) }}
	m.addLower(Flatten(spans[:len(spans)/2]))
	m.addUpperBelow(math.MaxInt64)
	return flat
}

func appendSpan(spans []Span, s *Span) []Span {
	if last := len(spans) - 1; last >= 0 && s.Continues(&spans[last]) {
		spans[last].Limit = s.Limit
		return spans
	}
	return append(spans, *s)
}

// A merger emits two lists of spans in order of offset. Where they overlap, the upper one wins.
type merger struct {
	// upper holds the upper spans that have yet to be emitted.
	upper []Span
	// covered is the limit of the last span emitted.
	covered int64
	emit    func(*Span)
}

// addLower takes the next of the lower spans, and may modify them.
func (m *merger) addLower(lower []Span) {
	for i := range lower {
		for s, limit := &lower[i], lower[i].Limit; m.covered < limit; {
			s.First, s.Limit = max(s.First, m.covered), limit
			if len(m.upper) > 0 && m.upper[0].First <= s.First {
				m.addUpperBelow(s.First + 1)
				continue
			}
			if len(m.upper) > 0 {
				s.Limit = min(limit, m.upper[0].First)
			}
			m.covered = s.Limit
			m.emit(s)
		}
	}
}

// addUpperBelow emits the upper spans that begin below an offset.
func (m *merger) addUpperBelow(offset int64) {
	for ; len(m.upper) > 0 && m.upper[0].First < offset; m.upper = m.upper[1:] {
		m.covered = m.upper[0].Limit
		m.emit(&m.upper[0])
	}
}

// A SpanList holds spans in order of offset, packed in blocks. It never changes: Overlay returns a new list, which
// shares the blocks that it does not touch. The zero value is empty.
type SpanList struct{ blocks []*spanBlock }

// Limit returns the limit of the last span, or 0.
func (l SpanList) Limit() int64 {
	if len(l.blocks) == 0 {
		return 0
	}
	return l.blocks[len(l.blocks)-1].limit
}

// blocksFrom returns the blocks that have an offset or later ones.
func blocksFrom(blocks []*spanBlock, offset int64) []*spanBlock {
	return blocks[sort.Search(len(blocks), func(i int) bool { return blocks[i].limit > offset }):]
}

// From yields the spans that have an offset or later ones.
func (l SpanList) From(offset int64) iter.Seq[Span] {
	return func(yield func(Span) bool) {
		for _, b := range blocksFrom(l.blocks, offset) {
			var s Span
			for r := (blockReader{rest: b.data}); r.next(&s); {
				if s.Limit > offset && !yield(s) {
					return
				}
			}
		}
	}
}

// Blocks yields the earliest due time in each block, and that block as a list.
func (l SpanList) Blocks() iter.Seq2[int64, SpanList] {
	return func(yield func(int64, SpanList) bool) {
		for i, b := range l.blocks {
			if !yield(b.earliestDue, SpanList{l.blocks[i : i+1]}) {
				return
			}
		}
	}
}

// Cut returns the list without the offsets below one.
func (l SpanList) Cut(offset int64) SpanList {
	l.blocks = blocksFrom(l.blocks, offset)
	if len(l.blocks) == 0 {
		return SpanList{}
	}
	if l.blocks[0].first >= offset {
		return l
	}
	return l.Overlay([]Span{{Limit: offset, State: Untried}})
}

// Overlay returns the list with some spans laid over it. They must be in order. An Untried span erases what is there.
func (l SpanList) Overlay(upper []Span) SpanList {
	if len(upper) == 0 {
		return l
	}
	w := listWriter{blocks: make([]*spanBlock, 0, len(l.blocks)+1)}
	m := merger{upper: upper, emit: w.add}
	var lower []Span
	for rest := l.blocks; len(rest) > 0; {
		b := rest[0]
		// A span that ends where a block begins may continue into it.
		m.addUpperBelow(b.first)
		isLast, fits := len(rest) == 1, len(w.spans) > 0 && len(w.spans)+b.count <= spansPerBlock
		touched := m.covered > b.first || len(m.upper) > 0 && (m.upper[0].First <= b.limit || isLast)
		if touched || fits || w.isContinuedBy(b) {
			if m.covered < b.limit {
				lower, _ = unpackBlock(slices.Grow(lower[:0], b.count), b.data)
				m.addLower(lower)
			}
			rest = rest[1:]
			continue
		}
		untouched := len(rest)
		if len(m.upper) > 0 {
			untouched = min(len(rest)-len(blocksFrom(rest, m.upper[0].First-1)), len(rest)-1)
		}
		w.endBlock()
		w.blocks, rest = append(w.blocks, rest[:untouched]...), rest[untouched:]
	}
	m.addUpperBelow(math.MaxInt64)
	w.endBlock()
	return SpanList{w.blocks}
}

// A listWriter packs spans that come in order, and joins those that continue each other.
type listWriter struct {
	blocks []*spanBlock
	// spans are those of the next block.
	spans []Span
}

func (w *listWriter) add(s *Span) {
	if s.State == Untried {
		return
	}
	if len(w.spans) == spansPerBlock && !s.Continues(&w.spans[spansPerBlock-1]) {
		w.endBlock()
	}
	w.spans = appendSpan(w.spans, s)
}

func (w *listWriter) isContinuedBy(b *spanBlock) bool {
	var first Span
	r := blockReader{rest: b.data}
	return len(w.spans) > 0 && r.next(&first) && first.Continues(&w.spans[len(w.spans)-1])
}

func (w *listWriter) endBlock() {
	if len(w.spans) > 0 {
		w.blocks, w.spans = append(w.blocks, packBlock(w.spans)), w.spans[:0]
	}
}
