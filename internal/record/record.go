package record

import (
	"encoding/binary"
	"fmt"
	"math"
	"slices"
	"strings"
	"unicode/utf8"

	"github.com/quire-mq/quire/internal/limits"
)

// A Header is a named value. A nil value is null, which differs from empty.
type Header struct {
	Key   string
	Value []byte
}

// A Record is one message. A nil key or value is null, which differs from empty.
type Record struct {
	// Timestamp is in milliseconds since the Unix epoch.
	Offset, Timestamp int64
	Key, Value        []byte
	Headers           []Header
}

// Size returns the bytes in the key, value and headers, which is what a topic's message limit bounds.
func (r Record) Size() int {
	size := len(r.Key) + len(r.Value)
	for _, h := range r.Headers {
		size += len(h.Key) + len(h.Value)
	}
	return size
}

// Check returns an error that matches ErrTooLarge if the record is over maxMessage bytes or has too many headers. Only
// a dead letter's added headers may take it past limits.MessageBytes. The only other error is ErrHeaderKey.
func (r Record) Check(maxMessage int) error {
	if len(r.Headers) > limits.Headers {
		return tooManyHeaders(int64(len(r.Headers)))
	}
	for _, h := range r.Headers {
		if !utf8.ValidString(h.Key) {
			return ErrHeaderKey
		}
	}
	if size := r.Size(); size > maxMessage {
		return messageTooLarge(size, maxMessage)
	}
	if maxMessage > limits.MessageBytes {
		return r.checkOwnSize()
	}
	return nil
}

func tooManyHeaders(count int64) error {
	return fmt.Errorf("message is %w: it has %d headers and the limit is %d", ErrTooLarge, count, limits.Headers)
}

func messageTooLarge(size, limit int) error {
	return fmt.Errorf("message is %w: it has %d bytes and the limit is %d", ErrTooLarge, size, limit)
}

func batchTooLarge(size int) error {
	return fmt.Errorf("batch is %w: its records take %d bytes and the limit is %d MiB",
		ErrTooLarge, size, limits.BatchBytes>>20)
}

func corrupt(format string, args ...any) error {
	return fmt.Errorf("%w: %s", ErrCorrupt, fmt.Sprintf(format, args...))
}

// A dead letter is its message with deadLetterHeaders more headers. Their keys all begin with DeadLetterPrefix, and the
// first is DeadLetterQueueHeader.
const (
	DeadLetterPrefix      = "quire-dead-"
	DeadLetterQueueHeader = DeadLetterPrefix + "queue"
	deadLetterHeaders     = 6
)

// SplitHeaders returns a message's own headers, and those that made it a dead letter, if it is one.
func SplitHeaders(headers []Header) (own, added []Header) {
	at := len(headers) - deadLetterHeaders
	lacksPrefix := func(h Header) bool { return !strings.HasPrefix(h.Key, DeadLetterPrefix) }
	if at < 0 || headers[at].Key != DeadLetterQueueHeader || slices.ContainsFunc(headers[at:], lacksPrefix) {
		return headers, nil
	}
	return headers[:at], headers[at:]
}

// checkOwnSize checks a message, without any dead-letter headers, against the usual limits. A dead-letter topic's extra
// room is only for those headers: a queue may read that topic too, and a message that filled it could never be
// dead-lettered.
func (r Record) checkOwnSize() error {
	r.Headers, _ = SplitHeaders(r.Headers)
	return r.Check(limits.MessageBytes)
}

// Partition returns the partition for a key: the one that Kafka's Java client picks.
func Partition(key []byte, partitions int32) int32 {
	return int32(murmur2(key)&math.MaxInt32) % partitions
}

// murmur2 is Austin Appleby's 32-bit MurmurHash2, with Kafka's seed.
func murmur2(data []byte) uint32 {
	const (
		seed = 0x9747b28c
		m    = 0x5bd1e995
	)
	h := seed ^ uint32(len(data))
	for ; len(data) >= 4; data = data[4:] {
		k := binary.LittleEndian.Uint32(data) * m
		h = h*m ^ (k^k>>24)*m
	}
	if len(data) > 0 {
		for i, b := range data {
			h ^= uint32(b) << (8 * i)
		}
		h *= m
	}
	h = (h ^ h>>13) * m
	return h ^ h>>15
}
