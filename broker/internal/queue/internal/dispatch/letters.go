package dispatch

import (
	"slices"
	"strconv"

	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/limits"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/record"
)

// A dead letter is its message with these headers added, in this order.
const (
	queueHeader     = record.DeadLetterQueueHeader
	topicHeader     = record.DeadLetterPrefix + "topic"
	partitionHeader = record.DeadLetterPrefix + "partition"
	offsetHeader    = record.DeadLetterPrefix + "offset"
	attemptsHeader  = record.DeadLetterPrefix + "attempts"
	reasonHeader    = record.DeadLetterPrefix + "reason"

	// burialBytes is where a batch of dead letters is cut.
	burialBytes = 512 << 10
)

// A DeadLetterBatch is a batch for the dead-letter topic.
type DeadLetterBatch struct {
	Batch record.Batch
	// ReadTo is the condition of the write: no letter may be stored at this offset or later.
	ReadTo int64
	// First names the first of its jobs.
	First string
}

// HasDeadLetters reports whether DeadLetterBatch would return one.
func (b *Dispatcher) HasDeadLetters() bool { return len(b.doomed) > 0 }

// NextDeadLetters returns the letters of the first doomed messages, or nil if there are none. It is to be
// written once the changes so far are recorded. Call Buried if that succeeds, and else CheckLetters.
func (b *Dispatcher) NextDeadLetters(topic string) *DeadLetterBatch {
	if !b.HasDeadLetters() {
		return nil
	}
	var builder record.Builder
	for _, m := range b.doomed {
		if builder.Count() > 0 && builder.Size()+m.body.size() >= burialBytes {
			break
		}
		builder.Add(m.letter(b.queue.Name, topic))
		if m.source.partition == meta.DeadLetters {
			// It may have been recorded as doomed before its origin was read.
			b.changes.note(m)
		}
	}
	return &DeadLetterBatch{Batch: builder.Build(true), ReadTo: b.checked, First: b.doomed[0].String()}
}

// DeadLettersStored makes done the messages of the latest burial, which is stored at an offset.
func (b *Dispatcher) DeadLettersStored(burial *DeadLetterBatch, offset int64) {
	count := burial.Batch.Count()
	for range count {
		b.finish(pop(&b.doomed))
	}
	b.checkTo(offset + int64(count))
}

// CheckDeadLetters takes in a read of the dead-letter topic from where it is checked, and makes done
// the doomed messages whose letters are there. It returns how far the topic is now checked.
func (b *Dispatcher) CheckDeadLetters(topic string, fetched *brokerapi.Fetched) (checked int64, _ error) {
	if fetched.Gap != nil {
		b.checkTo(fetched.Gap.NextOffset)
		return b.checked, nil
	}
	waiting := make(map[origin]*message)
	for _, s := range b.sources {
		for m := range s.open.all() {
			if m.state == doomed && m.hasOrigin {
				waiting[m.origin] = m
			}
		}
	}
	defer func() { b.doomed = slices.DeleteFunc(b.doomed, func(m *message) bool { return m.state == done }) }()
	for _, stored := range fetched.Batches {
		batch := record.Batch(stored.Batch)
		for r, err := range batch.Records() {
			if err != nil {
				return b.checked, err
			}
			letter := body{Record: r}
			from, ours := letter.unseal(b.queue.Name)
			if m := waiting[from]; ours && m != nil && m.isLetter(r, topic) {
				b.finish(m)
				delete(waiting, from)
			}
		}
		b.checkTo(batch.BaseOffset() + int64(batch.Count()))
	}
	return b.checked, nil
}

// isLetter reports whether a letter with a doomed message's origin was written for it. It may instead be
// one that the message has been redriven from, or the late write of a deleted queue of the same name.
func (m *message) isLetter(letter record.Record, topic string) bool {
	_, added := record.SplitHeaders(letter.Headers)
	redrivenFrom := m.source.partition == meta.DeadLetters && letter.Offset <= m.offset
	return !redrivenFrom && string(added[1].Value) == topic && (m.body == nil || m.body.Timestamp == letter.Timestamp)
}

// checkTo notes that each letter below an offset is of a message that is done.
func (b *Dispatcher) checkTo(offset int64) {
	if offset > b.checked {
		b.checked = offset
		b.changes.list = append(b.changes.list, change{limit: offset})
	}
	b.source(meta.DeadLetters).end = min(b.queue.Redriven, b.checked)
}

// admitRedriven lets the redriven letters be read, as far as they are checked. If a letter were redriven,
// acked and removed by retention while its message was still doomed, it would be written again.
func (b *Dispatcher) admitRedriven() {
	checked := b.checked
	if b.counts[doomed] == 0 {
		checked = max(checked, b.queue.Redriven)
	}
	b.checkTo(checked)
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
	letter.Headers = own
	letter.Headers = append(letter.Headers,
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
