package queue

import (
	"context"
	"fmt"
	"math"

	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/broker/internal/queue/internal/dispatch"
	"github.com/quire-mq/quire/internal/backoff"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/meta"
)

// A deadLetterWriter writes the messages that have failed for good to the dead-letter topic, once each.
//
// Each write is refused if the topic has a letter at or beyond the offset up to which the dispatcher has checked it.
// After a failure the writer reads from that offset, and so finds what an earlier try or an earlier coordinator stored.
// Of two writes of one letter, only the first can succeed. The coordinator's mutex guards the writer's fields.
type deadLetterWriter struct {
	*coordinator
	running bool
	// problem says why letters cannot be written, for as long as they cannot.
	problem string
}

// start starts the writer if there are letters to write, unless it is running. The caller holds the mutex.
func (w *deadLetterWriter) start(ctx context.Context) {
	if !w.running && w.dispatcher.HasDeadLetters() {
		w.running = true
		w.tasks.Go(func() { w.writeAll(ctx) })
	}
}

func (w *deadLetterWriter) writeAll(ctx context.Context) {
	var pause backoff.Backoff
	for {
		var letters *dispatch.DeadLetterBatch
		var sequence int64
		w.update(func() {
			letters = w.dispatcher.NextDeadLetters(w.topic.Name)
			sequence = w.dispatcher.Sequence()
			if letters == nil {
				w.running = false
				w.problem = ""
			}
		})
		// awaitRecorded stops a deposed coordinator, whose changes the metastore refuses. It might otherwise write a letter
		// that its successor has already written, if retention removed that letter before the check reached it.
		if letters == nil || w.awaitRecorded(ctx, sequence) != nil {
			return
		}
		offset, err := w.write(ctx, letters)
		if err == nil {
			w.update(func() {
				w.dispatcher.DeadLettersStored(letters, offset)
				w.problem = ""
			})
			pause = backoff.Backoff{}
			continue
		}
		if err.Code != fault.OutOfSequence {
			w.setProblem(letters, err)
		}
		if err := w.checkFrom(ctx, letters.ReadTo); err != nil {
			w.setProblem(letters, err)
		}
		if !pause.Wait(ctx) {
			return
		}
	}
}

// write stores letters, and returns the offset of the first.
func (w *deadLetterWriter) write(ctx context.Context, letters *dispatch.DeadLetterBatch) (int64, *fault.Error) {
	ctx, cancel := context.WithTimeout(ctx, topicTimeout)
	defer cancel()
	batch := &brokerapi.PartitionBatch{Topic: w.deadLetterTopic.Name, TopicID: w.deadLetterTopic.ID, Batch: letters.Batch}
	batch.ReadTo = &letters.ReadTo //mutant:conditional-letter
	request := &brokerapi.ProduceRequest{Batches: []*brokerapi.PartitionBatch{batch}}
	receipts, err := w.service.Messages.Produce(ctx, request)
	if err != nil {
		return 0, fault.New(fault.Unavailable, "%v", err)
	}
	return receipts[0].Offset, receipts[0].Error
}

// checkFrom shows the dispatcher the dead-letter topic from an offset to its present end.
func (w *deadLetterWriter) checkFrom(ctx context.Context, offset int64) *fault.Error {
	for end := int64(math.MaxInt64); offset < end; {
		request := &brokerapi.FetchRequest{Positions: []*brokerapi.Position{w.position(meta.DeadLetters, offset, 0)}}
		fetched := w.service.fetchPositions(ctx, request)[0]
		if fetched == nil {
			return nil
		}
		if fetched.Error != nil || fetched.Gap == nil && len(fetched.Batches) == 0 {
			return fetched.Error
		}
		var err error
		w.update(func() { offset, err = w.dispatcher.CheckDeadLetters(w.topic.Name, fetched) })
		if err != nil {
			return fault.New(fault.CorruptBatch, "%v", err)
		}
		end = min(end, fetched.EndOffset)
	}
	return nil
}

func (w *deadLetterWriter) setProblem(letters *dispatch.DeadLetterBatch, err *fault.Error) {
	w.update(func() {
		w.problem = fmt.Sprintf("dead letters cannot be written to topic %s, and %s is the first that waits: %s",
			w.deadLetterTopic.Name, letters.First, err.Message)
	})
}
