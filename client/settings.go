package client

import (
	"math"
	"time"

	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/limits"
)

// Unlimited is the size or count that is never reached.
const Unlimited int64 = math.MaxInt64

// noLimit is the protocol's word for both Forever and Unlimited.
const noLimit = -1

// Durability says when a bookie confirms a message.
type Durability string

const (
	// DurabilitySynced confirms a message once it is synced to disk.
	DurabilitySynced Durability = "synced"
	// DurabilityBuffered confirms a message once the operating system has it, and
	// syncs it soon after. The death of a process loses nothing. A power cut may lose
	// what was not yet synced, and readers then get a Gap.
	DurabilityBuffered Durability = "buffered"
)

// TopicSettings say how a topic stores its messages. Zero takes the default in
// CreateTopic, and leaves a setting as it is in AlterTopic.
type TopicSettings struct {
	// Partitions is from 1, the default, to 10,000. ResizeTopic changes it. It
	// does not count removed partitions.
	Partitions int
	// Replicas is how many bookies store each message, from 1 to 9. The default
	// is 3, or 1 on an all-in-one server.
	Replicas int
	// Quorum is how many of them must have confirmed a message before it is
	// acknowledged. The default is a majority.
	Quorum int
	// MaxMessageBytes bounds a message's key, value and headers together. It is
	// at most, and by default, 8 MiB.
	MaxMessageBytes int
	// Retention is how long a message is kept after it is stored: from a second
	// to 100 years, or Forever. The default is 7 days.
	Retention time.Duration
	// RetentionBytes keeps at least this much of each partition's newest stored
	// data, age permitting, and little more. The default is Unlimited.
	RetentionBytes int64

	// Durability defaults to DurabilitySynced. Changing to that clears the next three.
	Durability Durability
	// A buffered partition is synced after SyncCount messages, SyncBytes stored bytes
	// or SyncInterval, whichever comes first. The first two are Unlimited by default.
	// The interval is from a millisecond to an hour, and by default a second. All are
	// zero for a synced topic.
	SyncCount, SyncBytes int64
	SyncInterval         time.Duration
}

// encode refuses only what the protocol would misread. The broker judges the rest.
func (s TopicSettings) encode() (*brokerapi.TopicSettings, error) {
	for _, n := range []int{s.Partitions, s.Replicas, s.Quorum, s.MaxMessageBytes} {
		if n != int(int32(n)) {
			return nil, errorf(ErrInvalid, "topic setting %d is out of range: the limits are %d partitions, %d replicas and %d MiB a message",
				n, limits.Partitions, limits.Replicas, limits.MessageBytes>>20)
		}
	}
	if s.Retention != 0 && s.Retention < time.Millisecond {
		return nil, errorf(ErrInvalid, "retention must be at least 1s; got %v", s.Retention)
	}
	if s.RetentionBytes < 0 {
		return nil, errorf(ErrInvalid, "the retention size cannot be %d bytes", s.RetentionBytes)
	}
	if s.SyncCount < 0 || s.SyncBytes < 0 {
		return nil, errorf(ErrInvalid, "the sync count and size cannot be negative; got %d and %d", s.SyncCount, s.SyncBytes)
	}
	if s.SyncInterval != 0 && (s.SyncInterval < time.Millisecond || s.SyncInterval > limits.SyncInterval) {
		return nil, errorf(ErrInvalid, "the sync interval must be from 1ms to 1h; got %v", s.SyncInterval)
	}
	encoded := &brokerapi.TopicSettings{
		Partitions:      int32(s.Partitions),
		Replicas:        int32(s.Replicas),
		Quorum:          int32(s.Quorum),
		MaxMessageBytes: int32(s.MaxMessageBytes),
		RetentionMs:     s.Retention.Milliseconds(),
		RetentionBytes:  encodeLimit(s.RetentionBytes),
		SyncCount:       encodeLimit(s.SyncCount),
		SyncBytes:       encodeLimit(s.SyncBytes),
		SyncIntervalMs:  s.SyncInterval.Milliseconds(),
	}
	if s.Retention == Forever {
		encoded.RetentionMs = noLimit
	}
	switch s.Durability {
	case "":
	case DurabilitySynced:
		encoded.Durability = brokerapi.Durability_SYNCED
	case DurabilityBuffered:
		encoded.Durability = brokerapi.Durability_BUFFERED
	default:
		return nil, errorf(ErrInvalid, "durability is %q or %q; got %q", DurabilitySynced, DurabilityBuffered, s.Durability)
	}
	return encoded, nil
}

func encodeLimit(limit int64) int64 {
	if limit == Unlimited {
		return noLimit
	}
	return limit
}

func limitFrom(encoded int64) int64 {
	if encoded <= 0 {
		return Unlimited
	}
	return encoded
}

func settingsFrom(encoded *brokerapi.TopicSettings) TopicSettings {
	s := TopicSettings{
		Partitions:      int(encoded.Partitions),
		Replicas:        int(encoded.Replicas),
		Quorum:          int(encoded.Quorum),
		MaxMessageBytes: int(encoded.MaxMessageBytes),
		Retention:       Forever,
		RetentionBytes:  limitFrom(encoded.RetentionBytes),
		Durability:      DurabilitySynced,
	}
	if encoded.RetentionMs > 0 {
		s.Retention = time.Duration(encoded.RetentionMs) * time.Millisecond
	}
	if encoded.Durability == brokerapi.Durability_BUFFERED {
		s.Durability, s.SyncInterval = DurabilityBuffered, time.Duration(encoded.SyncIntervalMs)*time.Millisecond
		s.SyncCount, s.SyncBytes = limitFrom(encoded.SyncCount), limitFrom(encoded.SyncBytes)
	}
	return s
}
