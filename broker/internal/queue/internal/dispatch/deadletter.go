package dispatch

import (
	"slices"
	"strconv"

	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/limits"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/record"
)

// deadLetterBatchBytes is where a batch of dead letters ends.
const deadLetterBatchBytes = 512 << 10

// A DeadLetterBatch is a batch for the dead-letter topic.
type DeadLetterBatch struct {
	Batch record.Batch
	// ReadTo is the condition of the append: the topic must have no letter at this offset or later.
	ReadTo int64
	// First names the first of its jobs.
	First string
}

// HasDeadLetters reports whether NextDeadLetters would return a batch.
func (d *Dispatcher) HasDeadLetters() bool { return len(d.deadLettering) > 0 }

// NextDeadLetters returns the letters of the first messages to be dead-lettered, or nil if there are none. The caller
// appends them once the changes so far are recorded. It then calls DeadLettersStored or, if the append failed,
// CheckDeadLetters.
func (d *Dispatcher) NextDeadLetters(topic string) *DeadLetterBatch {
	if !d.HasDeadLetters() {
		return nil
	}
	var builder record.Builder
	for _, m := range d.deadLettering {
		if builder.Count() > 0 && builder.Size()+m.body.size() >= deadLetterBatchBytes {
			break
		}
		builder.Add(m.letter(d.queue.Name, topic))
		if m.source.partition == meta.DeadLetters {
			// A redriven message is recorded again, since it may have been recorded before its origin was read.
			d.changes.addMessage(m)
		}
	}
	return &DeadLetterBatch{Batch: builder.Build(true), ReadTo: d.lettersChecked, First: d.deadLettering[0].String()}
}

// DeadLettersStored finishes the messages of the latest batch, which has been stored at an offset.
func (d *Dispatcher) DeadLettersStored(letters *DeadLetterBatch, offset int64) {
	count := letters.Batch.Count()
	for range count {
		d.finish(pop(&d.deadLettering))
	}
	d.markChecked(offset + int64(count))
}

// CheckDeadLetters takes in a read of the dead-letter topic from the offset up to which it is checked, and finishes the
// messages whose letters are there already. It returns the offset up to which the topic is now checked.
func (d *Dispatcher) CheckDeadLetters(topic string, fetched *brokerapi.Fetched) (checked int64, _ error) {
	if fetched.Gap != nil {
		d.markChecked(fetched.Gap.NextOffset)
		return d.lettersChecked, nil
	}
	waiting := make(map[origin]*message)
	for _, s := range d.sources {
		for m := range s.open.all() {
			if m.state == deadLettering && m.hasOrigin {
				waiting[m.origin] = m
			}
		}
	}
	isDone := func(m *message) bool { return m.state == done }
	defer func() { d.deadLettering = slices.DeleteFunc(d.deadLettering, isDone) }()
	for _, stored := range fetched.Batches {
		batch := record.Batch(stored.Batch)
		for r, err := range batch.Records() {
			if err != nil {
				return d.lettersChecked, err
			}
			letter := body{Record: r}
			from, ours := letter.unwrapLetter(d.queue.Name)
			if m := waiting[from]; ours && m != nil && m.ownsLetter(r, topic) {
				d.finish(m)
				delete(waiting, from)
			}
		}
		d.markChecked(batch.BaseOffset() + int64(batch.Count()))
	}
	return d.lettersChecked, nil
}

// ownsLetter reports whether a letter with the message's origin was written for this message. It may instead be the
// letter that the message was redriven from, or the late append of a deleted queue of the same name.
func (m *message) ownsLetter(letter record.Record, topic string) bool {
	_, added := record.SplitHeaders(letter.Headers)
	redrivenFrom := m.source.partition == meta.DeadLetters && letter.Offset <= m.offset
	return !redrivenFrom && string(added[1].Value) == topic && (m.body == nil || m.body.Timestamp == letter.Timestamp)
}

// markChecked records that each letter below an offset is of a message that is done.
func (d *Dispatcher) markChecked(offset int64) {
	if offset > d.lettersChecked {
		d.lettersChecked = offset
		d.changes.list = append(d.changes.list, change{limit: offset})
	}
	d.source(meta.DeadLetters).end = min(d.queue.Redriven, d.lettersChecked)
}

// admitRedriven lets the redriven letters be read, but only as far as they are checked. Otherwise a letter could be
// redriven, acked and removed by retention while its message was still dead-lettering, and would be written again.
func (d *Dispatcher) admitRedriven() {
	checked := d.lettersChecked
	// While no message is being dead-lettered, every redriven letter is of a message that is done, and needs no check.
	if d.counts[deadLettering] == 0 {
		checked = max(checked, d.queue.Redriven)
	}
	d.markChecked(checked)
}

// letter returns the message with six headers added. Readers find them by position, so their order is fixed.
func (m *message) letter(queue, topic string) record.Record {
	letter := m.body.Record
	// The message may be another queue's dead letter. That queue's headers are dropped, so that they do not pile up.
	own, _ := record.SplitHeaders(letter.Headers)
	letter.Headers = slices.Clone(own)
	// Format 1 stored header keys that are not UTF-8, which the dead-letter topic would refuse.
	for i, h := range letter.Headers {
		letter.Headers[i].Key = limits.ValidText(h.Key)
	}
	const prefix = record.DeadLetterPrefix
	letter.Headers = append(letter.Headers,
		record.Header{Key: record.DeadLetterQueueHeader, Value: []byte(queue)},
		record.Header{Key: prefix + "topic", Value: []byte(topic)},
		record.Header{Key: prefix + "partition", Value: strconv.AppendInt(nil, int64(m.origin.partition), 10)},
		record.Header{Key: prefix + "offset", Value: strconv.AppendInt(nil, m.origin.offset, 10)},
		record.Header{Key: prefix + "attempts", Value: strconv.AppendInt(nil, int64(m.failures), 10)},
		record.Header{Key: prefix + "reason", Value: []byte(m.reason)})
	return letter
}

// unwrapLetter turns a dead letter back into its message. It reports false if the letter is not one of the queue's.
func (b *body) unwrapLetter(queue string) (origin, bool) {
	own, added := record.SplitHeaders(b.Headers)
	if added == nil || string(added[0].Value) != queue {
		return origin{}, false
	}
	partition, partitionErr := strconv.ParseInt(string(added[2].Value), 10, 32)
	offset, offsetErr := strconv.ParseInt(string(added[3].Value), 10, 64)
	b.Headers = own
	return origin{int32(partition), offset}, partitionErr == nil && offsetErr == nil
}
