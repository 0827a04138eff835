package record

import (
	"bytes"
	"encoding/binary"
	"math/bits"
	"sync"
)

// sampleSize is how much of a large batch is compressed as a trial. It is long enough to span several records.
const sampleSize = 32 << 10

// scratch recycles the buffers that batches are compressed into and checked in.
var scratch = sync.Pool{New: func() any { return new([]byte) }}

// A Builder gathers records into a batch. The zero value is ready. It enforces no limits: see Record.Check and Size.
type Builder struct {
	// batch is room for the header, and then the records.
	batch                       []byte
	count                       int
	baseTimestamp, maxTimestamp int64
	// lastDelta is the offset delta of the last record.
	lastDelta int64
}

// Add appends a copy of r. Its offset is ignored.
func (b *Builder) Add(r Record) {
	if b.count == 0 {
		b.baseTimestamp = r.Timestamp
	}
	b.add(&r, int64(b.count))
}

func (b *Builder) add(r *Record, offsetDelta int64) {
	if b.count == 0 {
		b.maxTimestamp = r.Timestamp
	}
	b.maxTimestamp = max(b.maxTimestamp, r.Timestamp)
	timeDelta := r.Timestamp - b.baseTimestamp
	b.count, b.lastDelta = b.count+1, offsetDelta

	length := 1 + varintSize(timeDelta) + varintSize(offsetDelta) +
		fieldSize(len(r.Key)) + fieldSize(len(r.Value)) + varintSize(int64(len(r.Headers)))
	for _, h := range r.Headers {
		length += fieldSize(len(h.Key)) + fieldSize(len(h.Value))
	}
	out, at := b.batch, max(len(b.batch), HeaderSize)
	if need := at + binary.MaxVarintLen32 + length; need > cap(out) {
		// append would grow a large buffer by only a quarter each time.
		out = append(make([]byte, 0, max(need, 2*cap(out))), out...)
	}
	out = out[:at]
	out = binary.AppendVarint(out, int64(length))
	out = append(out, 0) // attributes, of which a record has none
	out = binary.AppendVarint(out, timeDelta)
	out = binary.AppendVarint(out, offsetDelta)
	out = appendField(out, r.Key)
	out = appendField(out, r.Value)
	out = binary.AppendVarint(out, int64(len(r.Headers)))
	for _, h := range r.Headers {
		out = append(binary.AppendVarint(out, int64(len(h.Key))), h.Key...)
		out = appendField(out, h.Value)
	}
	b.batch = out
}

// Count returns the number of records added.
func (b *Builder) Count() int { return b.count }

// Size returns the bytes that the records take before compression, which is what limits.BatchBytes bounds.
func (b *Builder) Size() int { return max(len(b.batch)-HeaderSize, 0) }

// Reset empties the builder and keeps its memory.
func (b *Builder) Reset() { *b = Builder{batch: b.batch[:0]} }

// Build returns the records, of which there must be at least one, as a new batch with no producer. It is left
// uncompressed if the codec does not shrink it.
func (b *Builder) Build(codec Codec) Batch {
	batch, shared := b.BuildNoCopy(codec)
	if shared {
		return bytes.Clone(batch)
	}
	return batch
}

// BuildNoCopy is Build, but shares the builder's memory if it can. It then reports true, and the batch is valid only
// until the builder is next changed. A batch that would pin mostly unused memory is copied.
func (b *Builder) BuildNoCopy(codec Codec) (batch Batch, shared bool) {
	batch, attributes := b.batch, Uncompressed
	var compressed Batch
	if codec != Uncompressed {
		compressed = compressRecords(codec, batch[HeaderSize:])
	}
	switch {
	case compressed != nil:
		batch, attributes = compressed, codec
	case len(batch) < cap(batch)/3:
		batch = bytes.Clone(batch)
	default:
		shared = true
	}
	batch.putInt64(atBaseOffset, 0)
	batch.putInt32(atLength, int32(len(batch)-atLeaderEpoch))
	batch.putInt32(atLeaderEpoch, -1)
	batch[atMagic] = magic
	batch.putInt16(atAttributes, int16(attributes))
	batch.putInt32(atLastDelta, int32(b.lastDelta))
	batch.putInt64(atBaseTimestamp, b.baseTimestamp)
	batch.putInt64(atMaxTimestamp, b.maxTimestamp)
	batch.putInt32(atCount, int32(b.count))
	batch.SetProducer(-1, -1)
	return batch, shared
}

// Filter returns a batch of the records that keep accepts, at their offsets and in the same codec. That is the batch
// itself if it accepts all, and nil if it accepts none. keep is called once for each record, in order.
func (b Batch) Filter(keep func(*Record) bool) (Batch, error) {
	var builder Builder
	var first int64
	for r, err := range b.Records() {
		if err != nil {
			return nil, err
		}
		if !keep(&r) {
			continue
		}
		if builder.count == 0 {
			// With another base timestamp the records could grow, and pass the limit.
			first, builder.baseTimestamp = r.Offset, b.int64(atBaseTimestamp)
		}
		builder.add(&r, r.Offset-first)
	}
	switch builder.count {
	case 0:
		return nil, nil
	case int(b.Count()):
		return b, nil
	}
	kept, _ := builder.BuildNoCopy(b.codec())
	kept.SetBaseOffset(first)
	return kept, nil
}

// compressRecords returns room for a header and then the compressed records, or nil if they do not shrink. For a large
// batch it first tries a sample from each end.
func compressRecords(codec Codec, records []byte) Batch {
	buf := scratch.Get().(*[]byte)
	defer scratch.Put(buf)
	encode := func(data []byte) (block []byte, shrunk bool) {
		*buf = codec.compress((*buf)[:0], data)
		return *buf, len(*buf) < len(data)
	}
	if len(records) > 4*sampleSize {
		if _, shrunk := encode(records[:sampleSize]); !shrunk {
			if _, shrunk = encode(records[len(records)-sampleSize:]); !shrunk {
				return nil
			}
		}
	}
	block, shrunk := encode(records)
	if !shrunk {
		return nil
	}
	// Unlike make, Join does not clear the memory that it is about to fill.
	var header [HeaderSize]byte
	return bytes.Join([][]byte{header[:], block}, nil)
}

func appendField(out, field []byte) []byte {
	if field == nil {
		return binary.AppendVarint(out, -1)
	}
	return append(binary.AppendVarint(out, int64(len(field))), field...)
}

// fieldSize returns the encoded size of a key or value. A null's length of -1 takes one byte, as an empty one's does.
func fieldSize(length int) int { return varintSize(int64(length)) + length }

func varintSize(v int64) int {
	zigzag := uint64(v<<1) ^ uint64(v>>63)
	return (bits.Len64(zigzag|1) + 6) / 7
}
