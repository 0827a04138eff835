package record

import (
	"encoding/binary"
	"errors"
	"fmt"
	"iter"
	"math"
	"runtime"
	"unicode/utf8"

	"github.com/quire-mq/quire/internal/limits"
)

// validating bounds the compressed batches that are being validated, since a few bytes may expand to megabytes.
var validating = make(chan struct{}, runtime.GOMAXPROCS(0))

// Validate checks all of a batch: its header, its checksum, the limits and every record, none of which may be over
// maxMessage bytes. It returns the greatest timestamp of the records, which the header may not have. An error matches
// ErrCorrupt, ErrTooLarge or ErrHeaderKey.
func (b Batch) Validate(maxMessage int) (maxTimestamp int64, _ error) {
	if len(b) >= HeaderSize && b.codec() != Uncompressed {
		validating <- struct{}{}
		defer func() { <-validating }()
	}
	buf := scratch.Get().(*[]byte)
	defer scratch.Put(buf)
	d, err := b.open(buf)
	if err != nil {
		return 0, err
	}
	if b.IsMarker() || b.IsTransactional() && b.Producer() < 0 {
		return 0, corrupt("its attributes are %#x; only a broker writes markers, and a transaction needs a producer",
			b.attributes())
	}
	if d.lastDelta != d.count-1 {
		return 0, corrupt("it counts %d records with a last offset delta of %d", d.count, d.lastDelta)
	}
	maxTimestamp = math.MinInt64
	// Only a dead-letter topic has a limit above limits.MessageBytes.
	deadLetterTopic := maxMessage > limits.MessageBytes
	if !deadLetterTopic {
		d.maxHeaders = limits.Headers
	}
	for d.more() {
		var r Record
		size, err := d.next(&r, deadLetterTopic)
		if err != nil {
			return 0, err
		}
		maxTimestamp = max(maxTimestamp, r.Timestamp)
		if d.badHeaderKey {
			return 0, ErrHeaderKey
		}
		if size > maxMessage {
			return 0, messageTooLarge(size, maxMessage)
		}
		if deadLetterTopic {
			if err := r.checkOwnSize(); err != nil {
				return 0, err
			}
		}
	}
	return maxTimestamp, nil
}

// Records checks the checksum and then yields each record, ending at the first error. Keys and values point into the
// batch, or into new memory if it is compressed, so they outlive the loop.
func (b Batch) Records() iter.Seq2[Record, error] {
	return func(yield func(Record, error) bool) {
		d, err := b.open(new([]byte))
		for err == nil && d.more() {
			var r Record
			if _, err = d.next(&r, true); err == nil && !yield(r, nil) {
				return
			}
		}
		if err != nil {
			yield(Record{}, err)
		}
	}
}

// open checks the header and the checksum. If need be it decompresses into a buffer, which it grows.
func (b Batch) open(buf *[]byte) (decoder, error) {
	err := b.checkHeader()
	if err != nil {
		return decoder{}, err
	}
	body := []byte(b[HeaderSize:])
	if b.codec() != Uncompressed {
		*buf, err = b.codec().decompress((*buf)[:0], body)
		body = *buf
	}
	if errors.Is(err, errExpandsTooFar) {
		return decoder{}, fmt.Errorf("batch is %w: its records take over the limit of %d MiB to decompress",
			ErrTooLarge, limits.BatchBytes>>20)
	}
	if err != nil {
		return decoder{}, corrupt("its records are not valid %s: %v", b.codec(), err)
	}
	return decoder{
		body: body, count: int64(b.Count()), offset: b.BaseOffset(), timestamp: b.int64(atBaseTimestamp),
		delta: -1, lastDelta: int64(b.int32(atLastDelta)), maxHeaders: limits.Headers + limits.DeadLetterHeaders,
	}, nil
}

func (b Batch) checkHeader() error {
	switch {
	case len(b) < HeaderSize:
		return corrupt("%d bytes are too few for its header", len(b))
	case len(b)-HeaderSize > limits.BatchBytes:
		return batchTooLarge(len(b) - HeaderSize)
	case b[atMagic] != magic:
		return corrupt("its magic is %d, not %d", b[atMagic], magic)
	case int(b.int32(atLength)) != len(b)-atLeaderEpoch:
		return corrupt("its length is given as %d but is %d", b.int32(atLength), len(b)-atLeaderEpoch)
	case uint32(b.int32(atCRC)) != b.checksum():
		return corrupt("it fails its checksum")
	case b.attributes()&^(transactionalBit|controlBit) > uint16(Zstd):
		return corrupt("its attributes are %#x; they may only name one of the five codecs, and a transaction",
			b.attributes())
	case b.Count() < 1 || b.int32(atLastDelta) < b.Count()-1:
		return corrupt("it counts %d records with a last offset delta of %d", b.Count(), b.int32(atLastDelta))
	case b.Producer() < -1 || b.Producer() >= 0 && b.Sequence() < 0 && !b.IsMarker():
		return corrupt("it has producer %d and sequence %d", b.Producer(), b.Sequence())
	}
	return nil
}

// A decoder walks a batch's records. On malformed input its field readers set bad and return zero, so that next checks
// only once.
type decoder struct {
	body              []byte
	at                int
	bad               bool
	index, count      int64
	offset, timestamp int64
	// delta is the offset delta of the latest record, and lastDelta that of the batch's last.
	delta, lastDelta int64
	maxHeaders       int64
	// badHeaderKey is set if next skips a header whose key is not UTF-8. When next keeps the headers, Record.Check checks
	// their keys instead. Records accepts such keys, because clusters of format 1 stored them.
	badHeaderKey bool
}

func (d *decoder) more() bool { return d.index < d.count }

// next decodes a record into r and returns its size. It allocates and fills r.Headers only if keepHeaders is set.
func (d *decoder) next(r *Record, keepHeaders bool) (int, error) {
	length := d.varint()
	start := d.at
	d.take(1) // attributes
	r.Timestamp = d.timestamp + d.varint()
	offsetDelta := d.varint()
	r.Offset = d.offset + offsetDelta
	r.Key = d.field()
	r.Value = d.field()
	size := len(r.Key) + len(r.Value)

	headers := d.varint()
	if headers < 0 || headers > int64(len(d.body)-d.at)/2 {
		d.bad = true
	}
	if headers != 0 && !d.bad {
		if headers > d.maxHeaders {
			return 0, tooManyHeaders(headers)
		}
		if keepHeaders {
			r.Headers = make([]Header, headers)
		}
		for i := range headers {
			key := d.take(d.varint())
			value := d.field()
			size += len(key) + len(value)
			if keepHeaders {
				r.Headers[i] = Header{string(key), value}
			} else if !utf8.Valid(key) {
				d.badHeaderKey = true
			}
		}
	}

	switch {
	case d.bad || length != int64(d.at-start):
		return 0, corrupt("record %d is malformed", d.index)
	case offsetDelta <= d.delta || offsetDelta > d.lastDelta-(d.count-1-d.index):
		return 0, corrupt("record %d has offset delta %d", d.index, offsetDelta)
	case d.index == d.count-1 && d.at != len(d.body):
		return 0, corrupt("%d bytes follow its last record", len(d.body)-d.at)
	}
	d.index, d.delta = d.index+1, offsetDelta
	return size, nil
}

func (d *decoder) varint() int64 {
	if d.at < len(d.body) && d.body[d.at] < 0x80 {
		v := int64(d.body[d.at])
		d.at++
		return v>>1 ^ -(v & 1)
	}
	v, n := binary.Varint(d.body[d.at:])
	if n <= 0 {
		d.bad = true
		return 0
	}
	d.at += n
	return v
}

func (d *decoder) field() []byte {
	length := d.varint()
	if length == -1 {
		return nil
	}
	return d.take(length)
}

// take caps its result, so that appending to one field cannot overwrite the next.
func (d *decoder) take(length int64) []byte {
	if length < 0 || length > int64(len(d.body)-d.at) {
		d.bad = true
		return nil
	}
	start := d.at
	d.at += int(length)
	return d.body[start:d.at:d.at]
}
