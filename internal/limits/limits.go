// Package limits holds the bounds that clients and servers must agree on. docs/reference/limits.md and broker.thrift
// state them for users.
package limits

import (
	"fmt"
	"strings"
	"time"
	"unicode/utf8"
)

const (
	// MessageBytes bounds a message's key, value and headers together.
	MessageBytes = 8 << 20
	// Headers bounds the headers of one message.
	Headers = 1024
	// DeadLetterBytes is how far a dead letter may exceed MessageBytes, for its added headers.
	DeadLetterBytes = 4 << 10
	// DeadLetterHeaders is how far a dead letter may exceed Headers.
	DeadLetterHeaders = 16
	// BatchBytes bounds a batch's records, before and after compression. The largest message fits, with its framing.
	BatchBytes = 9 << 20
	// FrameBytes bounds one Thrift request.
	FrameBytes = 16 << 20
	// FrameElements bounds the list elements of one request, since a small element costs far more memory decoded than it
	// takes on the wire.
	FrameElements = 1 << 18
	// FetchBytes bounds a fetch's reply, apart from its first batch.
	FetchBytes = 4 << 20
	// Partitions bounds the partitions of one topic.
	Partitions = 10_000
	// Replicas bounds a ledger's write set.
	Replicas = 9
	// SyncInterval bounds how long a buffered topic goes without a sync.
	SyncInterval = time.Hour
	// Members bounds a group's members.
	Members = 1000
	// Subscriptions bounds the topics of one member.
	Subscriptions = 1000
	// Jobs bounds the jobs of one lease.
	Jobs = 4096
	// ReasonBytes bounds the stored reason for a failed attempt.
	ReasonBytes = 256
	// RetryDelay bounds the wait before a retry.
	RetryDelay = 30 * 24 * time.Hour
	// NameLength bounds the bytes in a name.
	NameLength = 249
	// ProducerWindow is how many batches of each producer a partition remembers, and so how many a producer may have
	// unanswered.
	ProducerWindow = 8
	// ProducerIdle is how long a partition remembers a producer that writes nothing to it.
	ProducerIdle = 6 * time.Hour
	// ReplacedProducers bounds the ids that one batch retires. A producer adds one each time that it gives up on a
	// partition with a batch in doubt, until a batch is acknowledged.
	ReplacedProducers = 1000
	// EraShift is the position of the era, which rises at each restore, in epochs and offsets.
	EraShift = 50
)

// CheckName applies Kafka's rules for topic names. The error calls the name a "<kind> name".
func CheckName(kind, name string) error {
	switch {
	case name == "":
		return fmt.Errorf("%s name is empty", kind)
	case len(name) > NameLength:
		return fmt.Errorf("%s name has %d bytes; the limit is %d", kind, len(name), NameLength)
	case name == "." || name == "..":
		return fmt.Errorf("%s name cannot be %q", kind, name)
	}
	for _, r := range name {
		if !nameRune(r) {
			return fmt.Errorf("%s name %q has %q; use only a-z, A-Z, 0-9, '.', '_' and '-'", kind, name, r)
		}
	}
	return nil
}

func nameRune(r rune) bool {
	return 'a' <= r && r <= 'z' || 'A' <= r && r <= 'Z' || '0' <= r && r <= '9' || r == '.' || r == '_' || r == '-'
}

// ValidText replaces each run of bytes that are not UTF-8 with "?". The usual U+FFFD takes three bytes, and so could
// take a message or a frame past its limit.
func ValidText(text string) string {
	if utf8.ValidString(text) {
		return text
	}
	return strings.ToValidUTF8(text, "?")
}
