package record

import (
	"fmt"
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

// Size returns the bytes in the key, value and headers: what a topic's message
// limit bounds.
func (r Record) Size() int {
	size := len(r.Key) + len(r.Value)
	for _, h := range r.Headers {
		size += len(h.Key) + len(h.Value)
	}
	return size
}

// Check returns an error that matches ErrTooLarge if the record is over
// maxMessage bytes or has too many headers. Only a dead letter's added headers
// may take it past limits.MessageBytes. The only other error is ErrHeaderKey.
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
		return r.checkOwn()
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
	return fmt.Errorf("batch is %w: its records take %d bytes and the limit is %d MiB", ErrTooLarge, size, limits.BatchBytes>>20)
}

func corrupt(format string, args ...any) error {
	return fmt.Errorf("%w: %s", ErrCorrupt, fmt.Sprintf(format, args...))
}
