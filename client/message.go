package client

import (
	"fmt"
	"math"
	"time"

	"github.com/quire-mq/quire/client/internal/fetch"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/record"
	"github.com/quire-mq/quire/internal/xslices"
)

// A Message is what a producer sends and a reader returns.
type Message struct {
	// Key and Value may be nil, which is kept distinct from empty. Messages with equal keys, other than nil, go to the
	// same partition.
	Key, Value []byte
	// Headers keep their order, and their keys may repeat.
	Headers []Header
	// Timestamp is the producer's, kept to the millisecond. If zero, it is set to the time of sending.
	Timestamp time.Time

	// Topic, Partition and Offset name the message for ever. Readers set them and AppendTime; producers ignore them.
	Topic     string
	Partition int
	Offset    int64
	// AppendTime is when the message was stored. It never goes back within a partition, and AtTime searches by it.
	AppendTime time.Time
}

// A Header is a named value attached to a message. A nil value is kept distinct from an empty one.
type Header struct {
	// Key must be UTF-8, or a send fails with ErrInvalid.
	Key   string
	Value []byte
}

// A Gap is a range of offsets that holds nothing to read. [Reader.Next] returns a *Gap as its error, so that it cannot
// be missed, and goes on from the end of the range when called again.
type Gap struct {
	Topic     string
	Partition int
	// The range runs from First up to, not including, Next.
	First, Next int64
	Reason      GapReason
}

// Error describes the gap in one line.
func (g *Gap) Error() string {
	fate := "are " + string(g.Reason)
	if g.Reason == GapLost && g.Next-g.First > math.MaxInt32/2 {
		fate += " (an upper bound: most were never written)"
	}
	if g.Reason == GapRestored {
		fate = "were skipped by a restore, with any messages that its backup did not know"
	}
	return fmt.Sprintf("gap in topic %q partition %d: offsets %d to %d %s", g.Topic, g.Partition, g.First, g.Next-1, fate)
}

// A GapReason says why there is a gap.
type GapReason string

const (
	// GapExpired means that retention or a truncation removed the messages.
	GapExpired GapReason = "expired"
	// GapLost means that storage failed. The range is an upper bound on the loss: much of it may never have been written.
	GapLost GapReason = "lost"
	// GapRestored means that the metastore was restored from a backup, and offsets jumped so that none is reused. Messages
	// written after the backup may be in the range.
	GapRestored GapReason = "restored"
)

// messageFrom returns a fetched message, or else a gap as an error.
func messageFrom(item *fetch.Item) (Message, error) {
	if item.Gap != nil {
		return Message{}, new(gapFrom(item.Topic, item.Partition, item.Gap))
	}
	r := &item.Record
	return Message{
		Key: r.Key, Value: r.Value, Headers: headersFrom(r.Headers), Timestamp: time.UnixMilli(r.Timestamp),
		Topic: item.Topic, Partition: item.Partition, Offset: r.Offset, AppendTime: time.UnixMilli(item.AppendTime),
	}, nil
}

func headersFrom(headers []record.Header) []Header {
	return xslices.Map(headers, func(h record.Header) Header { return Header(h) })
}

func gapFrom(topic string, partition int, g *brokerapi.Gap) Gap {
	reason := GapLost
	switch g.Reason {
	case brokerapi.GapReason_EXPIRED:
		reason = GapExpired
	case brokerapi.GapReason_RESTORED:
		reason = GapRestored
	}
	return Gap{topic, partition, g.FirstOffset, g.NextOffset, reason}
}
