package record

import (
	"encoding/binary"
	"iter"
	"unicode/utf8"

	"github.com/golang/snappy"

	"github.com/quire-mq/quire/internal/limits"
)

// maxExpansion bounds how far snappy expands: its densest element turns 3 bytes into 64.
const maxExpansion = 22

// Validate checks all of a batch: its header, its checksum, the limits and every record, none of which may be over
// maxMessage bytes. The result is data itself. An error matches ErrCorrupt, ErrTooLarge or ErrHeaderKey.
func Validate(data []byte, maxMessage int) (Batch, error) {
	buf := scratch.Get().(*[]byte)
	defer scratch.Put(buf)
	b := Batch(data)
	d, err := b.open(func(size int) []byte { return resized(buf, size) })
	if err != nil {
		return nil, err
	}
	// Only a dead-letter topic's limit is higher.
	deadLetterTopic := maxMessage > limits.MessageBytes
	if !deadLetterTopic {
		d.maxHeaders = limits.Headers
	}
	for d.more() {
		var r Record
		size, err := d.next(&r, deadLetterTopic)
		if err != nil {
			return nil, err
		}
		if d.binaryKey {
			return nil, ErrHeaderKey
		}
		if size > maxMessage {
			return nil, messageTooLarge(size, maxMessage)
		}
		if deadLetterTopic {
			if err := r.checkOwnSize(); err != nil {
				return nil, err
			}
		}
	}
	return b, nil
}

// Records checks the checksum and then yields each record, ending at the first error. Keys and values point into the
// batch, or into new memory if it is compressed, so they outlive the loop.
func (b Batch) Records() iter.Seq2[Record, error] {
	return func(yield func(Record, error) bool) {
		d, err := b.open(func(size int) []byte { return make([]byte, size) })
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

// open checks the header and the checksum, and decompresses into memory from alloc if need be.
func (b Batch) open(alloc func(size int) []byte) (decoder, error) {
	if err := b.checkHeader(); err != nil {
		return decoder{}, err
	}
	body := []byte(b[HeaderSize:])
	if b.attributes() == snappyBlock {
		size, err := snappy.DecodedLen(body)
		if size > limits.BatchBytes {
			return decoder{}, batchTooLarge(size)
		}
		if err == nil && size <= maxExpansion*len(body) {
			body, err = snappy.Decode(alloc(size), body)
		}
		if err != nil || len(body) != size {
			return decoder{}, corrupt("its records are not one raw snappy block")
		}
	}
	return decoder{
		body: body, count: int64(b.Count()), offset: b.BaseOffset(), timestamp: b.int64(atBaseTimestamp),
		maxHeaders: limits.Headers + limits.DeadLetterHeaders,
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
	case b.attributes() != uncompressed && b.attributes() != snappyBlock:
		return corrupt("its attributes are %#x; only 0 (uncompressed) and 2 (snappy) are supported", b.attributes())
	case b.Count() < 1 || b.int32(atLastDelta) != b.Count()-1:
		return corrupt("it counts %d records with a last offset delta of %d", b.Count(), b.int32(atLastDelta))
	case b.Producer() < -1 || b.Producer() >= 0 && b.Sequence() < 0:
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
	maxHeaders        int64
	// binaryKey is set by a header that is not kept and whose key is not UTF-8. Record.Check finds those that are kept.
	// Format 1 stored such keys, so a reader accepts them.
	binaryKey bool
}

func (d *decoder) more() bool { return d.index < d.count }

// next decodes a record into r and returns its size. It allocates only to keep headers.
func (d *decoder) next(r *Record, keepHeaders bool) (int, error) {
	length := d.varint()
	start := d.at
	d.take(1) // attributes
	r.Timestamp = d.timestamp + d.varint()
	r.Offset = d.offset + d.index
	offsetDelta := d.varint()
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
				d.binaryKey = true
			}
		}
	}

	switch {
	case d.bad || length != int64(d.at-start):
		return 0, corrupt("record %d is malformed", d.index)
	case offsetDelta != d.index:
		return 0, corrupt("record %d has offset delta %d", d.index, offsetDelta)
	case d.index == d.count-1 && d.at != len(d.body):
		return 0, corrupt("%d bytes follow its last record", len(d.body)-d.at)
	}
	d.index++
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
