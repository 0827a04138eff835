// Package limits holds the bounds that clients and servers must agree on. docs/reference/limits.md and broker.thrift
// state them for users.
package limits

import (
	"fmt"
	"strings"
	"time"
	"unicode"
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
	// KafkaAdminElements takes the place of FrameElements in the Kafka requests that administer topics and groups.
	KafkaAdminElements = 1 << 15
	// LongPoll bounds how long a call waits for something to return.
	LongPoll = 30 * time.Second
	// FetchBytes bounds a fetch's reply, apart from its first batch.
	FetchBytes = 4 << 20
	// Partitions bounds the partitions of one topic.
	Partitions = 10_000
	// Replicas bounds a ledger's write set.
	Replicas = 9
	// DefaultRetention is how long a topic keeps its messages, unless it is told otherwise.
	DefaultRetention = 7 * 24 * time.Hour
	// DefaultCompactInterval is how often a compacted topic is compacted, unless it is told otherwise.
	DefaultCompactInterval = time.Hour
	// DefaultTombstoneRetention is how long it keeps a tombstone, unless it is told otherwise.
	DefaultTombstoneRetention = 24 * time.Hour
	// Retention bounds a retention by age. It keeps sums of times far from overflow.
	Retention = 100 * 365 * 24 * time.Hour
	// SyncInterval bounds how long a buffered topic goes without a sync.
	SyncInterval = time.Hour
	// Members bounds a group's members.
	Members = 1000
	// Subscriptions bounds the topics of one member.
	Subscriptions = 1000
	// GroupBytes bounds what the members of a Kafka group tell its leader, and separately what the leader tells them.
	GroupBytes = 4 << 20
	// CursorMetadataBytes bounds the text that a Kafka client commits with an offset.
	CursorMetadataBytes = 4096
	// Jobs bounds the jobs of one lease.
	Jobs = 4096
	// NamedJobs bounds the jobs that one call lists or changes.
	NamedJobs = 1000
	// JobStartDelay is how long a leased job may wait for a handler in its worker.
	JobStartDelay = time.Second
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
	// DefaultTransactionTimeout is how long a transaction may be open, unless its producer says otherwise.
	DefaultTransactionTimeout = time.Minute
	// TransactionTimeout bounds what it may say.
	TransactionTimeout = 15 * time.Minute
	// TransactionCursors bounds the cursors that one transaction moves.
	TransactionCursors = Partitions
	// EraShift is the position of the era, which rises at each restore, in epochs and offsets.
	EraShift = 50
)

// A Capacity bounds what a whole cluster holds. Cursors counts those of groups and of queues.
type Capacity struct{ Partitions, Groups, Cursors, Ledgers, Transactors int }

// Cluster is the capacity of a cluster. Every metastore node must use the same, so to change it takes a new format.
var Cluster = Capacity{
	Partitions: 200_000, Groups: 200_000, Cursors: 2_000_000, Ledgers: 4_000_000, Transactors: 100_000,
}

// CheckName applies Kafka's rules for topic names. A group's name and a transactional id may have any printable text,
// as in Kafka. The error calls the name a "<kind> name".
func CheckName(kind, name string) error {
	switch {
	case name == "":
		return fmt.Errorf("%s name is empty", kind)
	case len(name) > NameLength:
		return fmt.Errorf("%s name has %d bytes; the limit is %d", kind, len(name), NameLength)
	case name == "." || name == "..":
		return fmt.Errorf("%s name cannot be %q", kind, name)
	}
	if kind != "group" && kind != "transactor" {
		return CheckPlainName(kind, name)
	}
	if !utf8.ValidString(name) || strings.ContainsFunc(name, func(r rune) bool { return !unicode.IsPrint(r) }) {
		return fmt.Errorf("%s name %q has a character that cannot be printed", kind, name)
	}
	return nil
}

// CheckPlainName checks only that a name has no character which a topic's name may not have.
func CheckPlainName(kind, name string) error {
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
	return strings.ToValidUTF8(text, "?")
}
