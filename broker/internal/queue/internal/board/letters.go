package board

import (
	"slices"
	"strconv"

	"github.com/quire-mq/quire/internal/limits"
	"github.com/quire-mq/quire/internal/record"
)

// A dead letter is its message with these headers added, in this order.
const (
	queueHeader     = record.LetterQueueHeader
	topicHeader     = record.LetterPrefix + "topic"
	partitionHeader = record.LetterPrefix + "partition"
	offsetHeader    = record.LetterPrefix + "offset"
	attemptsHeader  = record.LetterPrefix + "attempts"
	reasonHeader    = record.LetterPrefix + "reason"

	// burialBytes is where a batch of dead letters is cut.
	burialBytes = 512 << 10
)

// A Burial is a batch for the dead-letter topic.
type Burial struct {
	Batch    record.Batch
	messages []*message
}

// Burial takes some doomed messages of a topic, and returns nil if there are none. It
// is to be written once the changes so far are recorded, and then given to Buried.
func (b *Board) Burial(topic string) *Burial {
	var burial Burial
	var builder record.Builder
	for len(b.doomed) > 0 && (builder.Count() == 0 || builder.Size()+b.doomed[0].body.size() < burialBytes) {
		m := pop(&b.doomed)
		builder.Add(m.letter(b.queue.Name, topic))
		burial.messages = append(burial.messages, m)
	}
	if builder.Count() == 0 {
		return nil
	}
	burial.Batch = builder.Build(true)
	return &burial
}

// Buried makes done the messages of a burial that the dead-letter topic has.
func (b *Board) Buried(burial *Burial) {
	for _, m := range burial.messages {
		b.finish(m)
	}
}

func (m *message) letter(queue, topic string) record.Record {
	letter := m.body.Record
	// One that is another queue's dead letter must not grow without bound.
	own, _ := record.SplitHeaders(letter.Headers)
	own = slices.Clone(own)
	// Format 1 stored keys that are not UTF-8, and the dead-letter topic would refuse them.
	for i := range own {
		own[i].Key = limits.ValidText(own[i].Key)
	}
	letter.Headers = append(own,
		record.Header{Key: queueHeader, Value: []byte(queue)},
		record.Header{Key: topicHeader, Value: []byte(topic)},
		record.Header{Key: partitionHeader, Value: strconv.AppendInt(nil, int64(m.origin.partition), 10)},
		record.Header{Key: offsetHeader, Value: strconv.AppendInt(nil, m.origin.offset, 10)},
		record.Header{Key: attemptsHeader, Value: strconv.AppendInt(nil, int64(m.failures), 10)},
		record.Header{Key: reasonHeader, Value: []byte(m.reason)})
	return letter
}

// unseal turns a dead letter back into its message, and reports false if it is not one of a queue's.
func (b *body) unseal(queue string) (origin, bool) {
	own, added := record.SplitHeaders(b.Headers)
	if added == nil || string(added[0].Value) != queue {
		return origin{}, false
	}
	partition, partitionErr := strconv.ParseInt(string(added[2].Value), 10, 32)
	offset, offsetErr := strconv.ParseInt(string(added[3].Value), 10, 64)
	b.Headers = own
	return origin{int32(partition), offset}, partitionErr == nil && offsetErr == nil
}
