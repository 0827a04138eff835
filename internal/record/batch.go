// Package record encodes messages as Kafka record batches (magic 2), the form in which Quire moves and stores them.
//
// A batch is built and compressed once, by its producer. Its checksum leaves out the base offset, so a broker can set
// that and a consumer can still verify the producer's own checksum. No length in a batch is trusted until it has been
// compared with the bytes present and with the limits.
package record

import (
	"encoding/binary"
	"errors"
	"hash/crc32"
	"math"
)

// Where the fields of a batch's header lie. All are big-endian. The length counts from atLeaderEpoch, and the CRC-32C
// covers all from atAttributes.
const (
	atBaseOffset    = 0  // int64
	atLength        = 8  // int32
	atLeaderEpoch   = 12 // int32, unused
	atMagic         = 16 // int8
	atCRC           = 17 // uint32
	atAttributes    = 21 // int16
	atLastDelta     = 23 // int32
	atBaseTimestamp = 27 // int64
	atMaxTimestamp  = 35 // int64
	atProducer      = 43 // int64
	atProducerEpoch = 51 // int16
	atSequence      = 53 // int32
	atCount         = 57 // int32

	// HeaderSize is how many bytes of a batch come before its records.
	HeaderSize = 61
)

const magic = 2

// These are the attributes that a batch may have. Kafka's others are for a broker's timestamps and its compaction.
const (
	codecBits        = 0x07
	transactionalBit = 0x10
	controlBit       = 0x20
)

var (
	// ErrCorrupt matches the error for a batch that fails its checksum or cannot be decoded.
	ErrCorrupt = errors.New("corrupt batch")
	// ErrTooLarge matches the error for a batch or message that is over a limit.
	ErrTooLarge = errors.New("too large")
	// ErrHeaderKey is the error for a header key that is not UTF-8, which a Thrift string could not carry to a reader.
	ErrHeaderKey = errors.New("a header's key is not valid UTF-8")
)

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// A Batch is one encoded record batch. Records is safe on a batch of any length; other methods need HeaderSize bytes.
type Batch []byte

// BaseOffset returns the offset of the first record.
func (b Batch) BaseOffset() int64 { return b.int64(atBaseOffset) }

// SetBaseOffset stamps the offset of the first record, in place. It also clears the leader epoch, which some producers
// leave at 0. A Kafka consumer would ask its broker about any epoch that it finds.
func (b Batch) SetBaseOffset(offset int64) {
	b.putInt64(atBaseOffset, offset)
	b.putInt32(atLeaderEpoch, -1)
}

// IsLegacy reports whether some bytes begin as one of the message sets that Kafka had before record batches.
func IsLegacy(data []byte) bool { return len(data) > atMagic && data[atMagic] < magic }

// Format returns the first cluster format whose brokers can all store and read a valid batch.
func (b Batch) Format() int32 {
	plain := b.codec() == Uncompressed || b.codec() == Snappy && !isXerial(b[HeaderSize:])
	if plain && b.Epoch() == 0 && !b.IsTransactional() {
		return 1
	}
	return 2
}

// Epoch returns how many times the producer has begun its sequences again under its id.
func (b Batch) Epoch() int16 { return max(int16(binary.BigEndian.Uint16(b[atProducerEpoch:])), 0) }

// Count returns the number of records.
func (b Batch) Count() int32 { return b.int32(atCount) }

// End returns the offset after the last record's. Unless compaction has removed records, it is Count past the first.
func (b Batch) End() int64 { return b.BaseOffset() + int64(b.int32(atLastDelta)) + 1 }

// Producer returns the producer's id, or -1 if there is none.
func (b Batch) Producer() int64 { return b.int64(atProducer) }

// Sequence returns the producer's number for the first record.
func (b Batch) Sequence() int32 { return b.int32(atSequence) }

// SetProducer stamps the producer and sequence in place, and renews the checksum.
func (b Batch) SetProducer(id int64, sequence int32) {
	// For no producer, Kafka has -1 in the epoch too.
	b.stamp(id, int16(min(id, 0)), sequence)
}

func (b Batch) stamp(id int64, epoch int16, sequence int32) {
	b.putInt64(atProducer, id)
	b.putInt16(atProducerEpoch, epoch)
	b.putInt32(atSequence, sequence)
	binary.BigEndian.PutUint32(b[atCRC:], b.checksum())
}

// NextSequence returns the sequence that follows a batch of count records. It wraps to 0 after 2^31-1.
func NextSequence(sequence, count int32) int32 {
	return (sequence + count) & math.MaxInt32
}

func (b Batch) attributes() uint16 { return binary.BigEndian.Uint16(b[atAttributes:]) }

func (b Batch) codec() Codec { return Codec(b.attributes() & codecBits) }

func (b Batch) checksum() uint32 { return crc32.Checksum(b[atAttributes:], castagnoli) }

func (b Batch) int32(at int) int32 { return int32(binary.BigEndian.Uint32(b[at:])) }
func (b Batch) int64(at int) int64 { return int64(binary.BigEndian.Uint64(b[at:])) }

func (b Batch) putInt16(at int, v int16) { binary.BigEndian.PutUint16(b[at:], uint16(v)) }
func (b Batch) putInt32(at int, v int32) { binary.BigEndian.PutUint32(b[at:], uint32(v)) }
func (b Batch) putInt64(at int, v int64) { binary.BigEndian.PutUint64(b[at:], uint64(v)) }
