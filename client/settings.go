package client

import (
	"math"
	"time"

	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/limits"
)

// Unlimited is the retention size that is never reached.
const Unlimited int64 = math.MaxInt64

// noLimit is the protocol's word for both Forever and Unlimited.
const noLimit = -1

// TopicSettings say how a topic stores its messages. Zero takes the default in
// CreateTopic, and leaves a setting as it is in AlterTopic.
type TopicSettings struct {
	// Partitions is from 1, the default, to 10,000. ResizeTopic changes it. It
	// does not count removed partitions.
	Partitions int
	// Replicas is how many bookies store each message, from 1 to 9. The default
	// is 3, or 1 on an all-in-one server.
	Replicas int
	// Quorum is how many of them must have synced a message before it is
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
	encoded := &brokerapi.TopicSettings{
		Partitions:      int32(s.Partitions),
		Replicas:        int32(s.Replicas),
		Quorum:          int32(s.Quorum),
		MaxMessageBytes: int32(s.MaxMessageBytes),
		RetentionMs:     s.Retention.Milliseconds(),
		RetentionBytes:  s.RetentionBytes,
	}
	if s.Retention == Forever {
		encoded.RetentionMs = noLimit
	}
	if s.RetentionBytes == Unlimited {
		encoded.RetentionBytes = noLimit
	}
	return encoded, nil
}

func settingsFrom(encoded *brokerapi.TopicSettings) TopicSettings {
	s := TopicSettings{
		Partitions:      int(encoded.Partitions),
		Replicas:        int(encoded.Replicas),
		Quorum:          int(encoded.Quorum),
		MaxMessageBytes: int(encoded.MaxMessageBytes),
		Retention:       Forever,
		RetentionBytes:  Unlimited,
	}
	if encoded.RetentionMs > 0 {
		s.Retention = time.Duration(encoded.RetentionMs) * time.Millisecond
	}
	if encoded.RetentionBytes > 0 {
		s.RetentionBytes = encoded.RetentionBytes
	}
	return s
}
