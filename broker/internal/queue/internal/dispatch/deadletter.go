package dispatch

import (
	"slices"
	"strconv"

	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/limits"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/record"
)

// deadLetterBatchBytes limits the size of a batch of dead letters, unless it has only one.
const deadLetterBatchBytes = 512 << 10

// These are positions among the headers that message.letter adds.
const queueHeader, topicHeader, partitionHeader, offsetHeader, attemptsHeader, reasonHeader = 0, 1, 2, 3, 4, 5

// A DeadLetterBatch is a batch for the dead-letter topic.
type DeadLetterBatch struct {
	Batch record.Batch
	// ReadTo is the condition of the append: the topic must have no letter at this offset or later.
	ReadTo int64
	// First names the batch's first job, for reports of a failed write.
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
			d.record(m)
		}
	}
	return &DeadLetterBatch{
		Batch: builder.Build(record.Snappy), ReadTo: d.lettersChecked, First: d.deadLettering[0].String(),
	}
}

// DeadLettersStored finishes the messages of the latest batch, which has been stored at an offset.
func (d *Dispatcher) DeadLettersStored(letters *DeadLetterBatch, offset int64) {
	count := letters.Batch.Count()
	for i := range int64(count) {
		d.finishDeadLettered(pop(&d.deadLettering), offset+i)
	}
	d.markChecked(offset + int64(count))
}

// finishDeadLettered finishes a message whose letter is at an offset. A discarded message's letter is finished too.
func (d *Dispatcher) finishDeadLettered(m *message, letter int64) {
	d.changes.together(func() {
		d.finish(m)
		if s := d.source(meta.DeadLetters); m.discarded && !s.hasRead(letter) {
			d.changes.addDone(s, letter, letter+1) //mutant:discarded-letter
			s.passOver(letter)
		}
	})
}

// CheckDeadLetters takes in a read of the dead-letter topic from the offset up to which it is checked, and finishes the
// messages whose letters are there already. It returns the offset up to which the topic is now checked.
func (d *Dispatcher) CheckDeadLetters(topic string, fetched *brokerapi.Fetched) (checked int64, _ error) {
	if fetched.Gap != nil {
		d.markChecked(fetched.Gap.NextOffset)
		return d.lettersChecked, nil
	}
	waiting := make(map[place]*message)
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
				d.finishDeadLettered(m, r.Offset)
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
	timestampFits := m.body == nil || m.inGap || m.body.Timestamp == letter.Timestamp
	return !redrivenFrom && string(added[topicHeader].Value) == topic && timestampFits
}

// markChecked records that each letter below an offset was written for a message that is now done.
func (d *Dispatcher) markChecked(offset int64) {
	if offset > d.lettersChecked {
		d.lettersChecked = offset
		d.changes.add(change{kind: lettersChange, span: meta.Span{Limit: offset}})
	}
	d.source(meta.DeadLetters).end = min(d.queue.Redriven, d.lettersChecked)
}

// admitRedriven lets the redriven letters be read, but only as far as they are checked. Otherwise a letter could be
// redriven, acked and removed by retention while its message was still dead-lettering, and would be written again.
func (d *Dispatcher) admitRedriven() {
	checked := d.lettersChecked
	// While no message is being dead-lettered, every redriven letter's message is done, so no check is needed.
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

// A Letter is what a dead letter says of its message.
type Letter struct {
	// Partition and Offset are the message's place in the queue's topic.
	Partition int32
	Offset    int64
	Failures  int32
	Reason    []byte
}

// ReadLetter reads the headers that a queue has added to a dead letter. It reports false if they are not that queue's.
func ReadLetter(r record.Record, queue string) (Letter, bool) {
	_, added := record.SplitHeaders(r.Headers)
	if added == nil || string(added[queueHeader].Value) != queue {
		return Letter{}, false
	}
	partition, partitionErr := strconv.ParseInt(string(added[partitionHeader].Value), 10, 32)
	offset, offsetErr := strconv.ParseInt(string(added[offsetHeader].Value), 10, 64)
	failures, _ := strconv.ParseInt(string(added[attemptsHeader].Value), 10, 32)
	letter := Letter{int32(partition), offset, int32(failures), added[reasonHeader].Value}
	return letter, partitionErr == nil && offsetErr == nil
}

// unwrapLetter turns a dead letter back into its message. It reports false if the letter is not one of the queue's.
func (b *body) unwrapLetter(queue string) (origin place, ours bool) {
	letter, ours := ReadLetter(b.Record, queue)
	b.Headers, _ = record.SplitHeaders(b.Headers)
	return place{letter.Partition, letter.Offset}, ours
}
