package meta

// This file packs a queue's spans. A job that waits for a retry takes about 7 bytes, or 15 with its key's hash.
//
// A block is a run of spans that can be read by itself. Each span begins with a varint that has its state in the low
// three bits, and above those a flag for each field that follows. The fields come in the order of the flags, as varints
// but for keys' hashes, which are 8 bytes each, big-endian. A reason or a lease is given in full at its first use in
// the block, after the index that it gets, and later by that index alone.

import (
	"bytes"
	"encoding/binary"
	"math"
	"slices"

	"github.com/quire-mq/quire/internal/gen/metaapi"
)

const spansPerBlock = 256

const stateBits = 3

const (
	hasGap    = 1 << (stateBits + iota) // The distance from the previous span's limit, or from 0.
	hasLength                           // The length, unless that is 1.
	hasLease
	hasKey
	hasFailures
	hasReason
	hasDue // The difference from the previous due time in the block, or from 0.
	hasWaiting
	hasOrigin
	hasPurgedTo
	isAlone
	isDiscarded
	hasKeys // A hash for each offset.
	flagLimit
)

type spanBlock struct {
	data         []byte
	count        int
	first, limit int64
	// earliestDue is that of the Retrying spans, or the greatest number if there is none.
	earliestDue int64
}

func flagIf(present bool, flag uint64) uint64 {
	if present {
		return flag
	}
	return 0
}

// packBlock packs one or more spans that are in order.
func packBlock(spans []Span) *spanBlock {
	b := &spanBlock{count: len(spans), first: spans[0].First, earliestDue: math.MaxInt64}
	w := blockWriter{data: make([]byte, 0, 16*len(spans))}
	for i := range spans {
		w.add(&spans[i])
		if spans[i].State == Retrying {
			b.earliestDue = min(b.earliestDue, spans[i].Due)
		}
	}
	b.data, b.limit = bytes.Clone(w.data), w.limit
	return b
}

// blockState is what the writer and the reader of a block remember from one span to the next.
type blockState struct {
	limit, due int64
	reasons    []string
	leases     []*Lease
}

type blockWriter struct {
	blockState
	data []byte
}

func (w *blockWriter) add(s *Span) {
	key, keys := s.Key, s.Keys
	if s.Limit == s.First+1 {
		key, keys = s.KeyAt(s.First), nil
	}
	flags := uint64(s.State) | flagIf(s.First != w.limit, hasGap) | flagIf(s.Limit != s.First+1, hasLength) |
		flagIf(s.Lease != nil, hasLease) | flagIf(key != UnknownKey, hasKey) | flagIf(s.Failures != 0, hasFailures) |
		flagIf(s.Reason != "", hasReason) | flagIf(s.Due != 0, hasDue) | flagIf(s.Waiting != 0, hasWaiting) |
		flagIf(s.Origin.Known, hasOrigin) | flagIf(s.PurgedTo != 0, hasPurgedTo) | flagIf(s.Alone, isAlone) |
		flagIf(s.Discarded, isDiscarded) | flagIf(keys != nil, hasKeys)
	w.data = binary.AppendUvarint(w.data, flags)
	if flags&hasGap != 0 {
		w.numbers(s.First - w.limit)
	}
	if flags&hasLength != 0 {
		w.numbers(s.Limit - s.First)
	}
	w.limit = s.Limit
	if flags&hasLease != 0 {
		w.lease(s.Lease)
	}
	if flags&hasKey != 0 {
		w.data = binary.BigEndian.AppendUint64(w.data, uint64(key))
	}
	if flags&hasFailures != 0 {
		w.numbers(int64(s.Failures))
	}
	if flags&hasReason != 0 {
		w.reason(s.Reason)
	}
	if flags&hasDue != 0 {
		w.numbers(s.Due - w.due)
		w.due = s.Due
	}
	if flags&hasWaiting != 0 {
		w.numbers(s.Waiting)
	}
	if flags&hasOrigin != 0 {
		w.numbers(int64(s.Origin.Partition), s.Origin.Shift)
	}
	if flags&hasPurgedTo != 0 {
		w.numbers(s.PurgedTo)
	}
	if flags&hasKeys != 0 {
		w.data = append(w.data, keys.between(s.First, s.Limit)...)
	}
}

func (w *blockWriter) numbers(numbers ...int64) {
	for _, n := range numbers {
		w.data = binary.AppendVarint(w.data, n)
	}
}

func (w *blockWriter) text(text string) {
	w.numbers(int64(len(text)))
	w.data = append(w.data, text...)
}

func (w *blockWriter) reason(reason string) {
	if i := slices.Index(w.reasons, reason); i >= 0 {
		w.numbers(int64(i))
		return
	}
	w.numbers(int64(len(w.reasons)))
	w.text(reason)
	w.reasons = append(w.reasons, reason)
}

func (w *blockWriter) lease(l *Lease) {
	if i := slices.IndexFunc(w.leases, func(known *Lease) bool { return known.Number == l.Number }); i >= 0 {
		w.numbers(int64(i))
		return
	}
	w.numbers(int64(len(w.leases)), l.Number, l.Call, int64(l.EarlierTries), l.DurationMs, l.JobTimeoutMs)
	w.text(l.Worker)
	w.leases = append(w.leases, l)
}

// unpackBlock appends a block's spans to some others, and reports whether the block was well formed.
func unpackBlock(spans []Span, data []byte) (_ []Span, ok bool) {
	r := blockReader{rest: data}
	for s := (Span{}); r.next(&s); {
		spans = append(spans, s)
	}
	return spans, !r.malformed
}

type blockReader struct {
	blockState
	rest      []byte
	malformed bool
}

// next reads a span. It reports false at the end of the block, or if the span is malformed.
func (r *blockReader) next(s *Span) bool {
	if len(r.rest) == 0 {
		return false
	}
	flags, size := binary.Uvarint(r.rest)
	r.take(size, size > 0 && flags < flagLimit)
	*s = Span{State: metaapi.SpanState(flags & (1<<stateBits - 1)), First: r.limit}
	s.Alone, s.Discarded = flags&isAlone != 0, flags&isDiscarded != 0
	if flags&hasGap != 0 {
		s.First += r.number()
	}
	s.Limit = s.First + 1
	if flags&hasLength != 0 {
		s.Limit = s.First + r.number()
	}
	r.limit = s.Limit
	if flags&hasLease != 0 {
		s.Lease = readIndexed(r, &r.leases, r.lease)
	}
	if flags&hasKey != 0 {
		var key [keyHashBytes]byte
		copy(key[:], r.take(len(key), true))
		s.Key = KeyHash(binary.BigEndian.Uint64(key[:]))
	}
	if flags&hasFailures != 0 {
		s.Failures = int32(r.number())
	}
	if flags&hasReason != 0 {
		s.Reason = readIndexed(r, &r.reasons, r.text)
	}
	if flags&hasDue != 0 {
		r.due += r.number()
		s.Due = r.due
	}
	if flags&hasWaiting != 0 {
		s.Waiting = r.number()
	}
	if flags&hasOrigin != 0 {
		s.Origin = Origin{Known: true, Partition: int32(r.number()), Shift: r.number()}
	}
	if flags&hasPurgedTo != 0 {
		s.PurgedTo = r.number()
	}
	if flags&hasKeys != 0 {
		count := s.Limit - s.First
		s.Keys = &KeyRun{First: s.First, hashes: r.take(int(count)*keyHashBytes, count > 0 && count <= int64(len(r.rest)))}
	}
	r.take(0, (s.Lease != nil) == (s.State == Leased))
	return !r.malformed
}

// take returns the next bytes. If there are too few, or valid is false, it marks the block as malformed.
func (r *blockReader) take(size int, valid bool) (taken []byte) {
	if !valid || size < 0 || size > len(r.rest) {
		r.rest, r.malformed = nil, true
		return nil
	}
	taken, r.rest = r.rest[:size], r.rest[size:]
	return taken
}

func (r *blockReader) number() int64 {
	n, size := binary.Varint(r.rest)
	r.take(size, size > 0)
	return n
}

func (r *blockReader) text() string { return string(r.take(int(r.number()), true)) }

func (r *blockReader) lease() *Lease {
	return &Lease{
		Number: r.number(), Call: r.number(), EarlierTries: int32(r.number()),
		DurationMs: r.number(), JobTimeoutMs: r.number(), Worker: r.text(),
	}
}

// readIndexed reads a value's index, and then the value itself if that is new to the block.
func readIndexed[T any](r *blockReader, known *[]T, read func() T) (value T) {
	i := r.number()
	if i == int64(len(*known)) {
		*known = append(*known, read())
	}
	if r.take(0, 0 <= i && i < int64(len(*known))); !r.malformed {
		value = (*known)[i]
	}
	return value
}
