package classic

// A coordinator passes its members' metadata and assignments on without needing to understand them. This file reads the
// start of those that consumers send, so that Quire can show which member has which partition.

import (
	"encoding/binary"
	"iter"

	"github.com/quire-mq/quire/internal/xslices"
)

// consumerType is the protocol type of consumers. Other programs, such as Kafka Connect, have types of their own.
const consumerType = "consumer"

// Subscription returns the topics that a member's metadata names, in order.
func Subscription(protocolType string, metadata []byte) (topics []string) {
	r := newReader(protocolType, metadata)
	for range r.list() {
		topics = append(topics, r.string())
	}
	return xslices.Distinct(topics)
}

// Assigned yields the topic and the number of each partition that an assignment names.
func Assigned(protocolType string, assignment []byte) iter.Seq2[string, int32] {
	return func(yield func(string, int32) bool) {
		r := newReader(protocolType, assignment)
		for range r.list() {
			topic := r.string()
			for range r.list() {
				if !yield(topic, r.int32()) {
					return
				}
			}
		}
	}
}

// A reader gives zeros once its bytes have run out, and its lists then end.
type reader struct{ rest []byte }

// newReader skips the version, since later versions only add fields at the end.
func newReader(protocolType string, data []byte) *reader {
	if protocolType != consumerType || len(data) < 2 {
		return new(reader)
	}
	return &reader{data[2:]}
}

func (r *reader) take(n int) []byte {
	taken := make([]byte, n)
	r.rest = r.rest[copy(taken, r.rest):]
	return taken
}

func (r *reader) int32() int32 { return int32(binary.BigEndian.Uint32(r.take(4))) }

func (r *reader) string() string {
	return string(r.take(min(int(binary.BigEndian.Uint16(r.take(2))), len(r.rest))))
}

// list reads a list's length, and yields once for each element.
func (r *reader) list() func(yield func() bool) {
	return func(yield func() bool) {
		for left := r.int32(); left > 0 && len(r.rest) > 0 && yield(); {
			left--
		}
	}
}
