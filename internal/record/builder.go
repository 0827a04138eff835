package record

import (
	"bytes"
	"encoding/binary"
	"math/bits"
	"sync"

	"github.com/golang/snappy"
)

// sampleSize is how much of a large batch is compressed as a trial. It is long enough to span several records.
const sampleSize = 32 << 10

// scratch recycles the buffers that batches are compressed into and checked in.
var scratch = sync.Pool{New: func() any { return new([]byte) }}

func resized(buf *[]byte, size int) []byte {
	if cap(*buf) < size {
		*buf = make([]byte, size+size/8)
	}
	return (*buf)[:size]
}

// A Builder gathers records into a batch. The zero value is ready. It enforces no limits: see Record.Check and Size.
type Builder struct {
	// batch is room for the header, and then the records.
	batch         []byte
	count         int
	first, latest int64
}

// Add appends a copy of r. Its offset is ignored.
func (b *Builder) Add(r Record) {
	if b.count == 0 {
		b.first, b.latest = r.Timestamp, r.Timestamp
	}
	b.latest = max(b.latest, r.Timestamp)
	timeDelta, offsetDelta := r.Timestamp-b.first, int64(b.count)
	b.count++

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

// Build returns the records, of which there must be at least one, as a new batch with no producer. It is compressed if
// asked and if that shrinks it.
func (b *Builder) Build(compress bool) Batch {
	batch, shared := b.BuildNoCopy(compress)
	if shared {
		return bytes.Clone(batch)
	}
	return batch
}

// BuildNoCopy is Build, but shares the builder's memory if it can. It then reports true, and the batch is valid only
// until the builder is next changed. A batch that would pin mostly unused memory is copied.
func (b *Builder) BuildNoCopy(compress bool) (batch Batch, shared bool) {
	batch, attributes := b.batch, int16(uncompressed)
	var compressed Batch
	if compress {
		compressed = compressRecords(batch[HeaderSize:])
	}
	switch {
	case compressed != nil:
		batch, attributes = compressed, snappyBlock
	case len(batch) < cap(batch)/3:
		batch = bytes.Clone(batch)
	default:
		shared = true
	}
	batch.putInt64(atBaseOffset, 0)
	batch.putInt32(atLength, int32(len(batch)-atLeaderEpoch))
	batch.putInt32(atLeaderEpoch, -1)
	batch[atMagic] = magic
	batch.putInt16(atAttributes, attributes)
	batch.putInt32(atLastDelta, int32(b.count-1))
	batch.putInt64(atBaseTimestamp, b.first)
	batch.putInt64(atMaxTimestamp, b.latest)
	batch.putInt32(atCount, int32(b.count))
	batch.SetProducer(-1, -1)
	return batch, shared
}

// compressRecords returns room for a header and then the compressed records, or nil if they do not shrink. For a large
// batch it first tries a sample from each end.
func compressRecords(records []byte) Batch {
	buf := scratch.Get().(*[]byte)
	defer scratch.Put(buf)
	encode := func(data []byte) (block []byte, shrunk bool) {
		block = snappy.Encode(resized(buf, snappy.MaxEncodedLen(len(data))), data)
		return block, len(block) < len(data)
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

// fieldSize is right for null too, whose length of -1 takes one byte as 0 does.
func fieldSize(length int) int { return varintSize(int64(length)) + length }

func varintSize(v int64) int {
	zigzag := uint64(v<<1) ^ uint64(v>>63)
	return (bits.Len64(zigzag|1) + 6) / 7
}
