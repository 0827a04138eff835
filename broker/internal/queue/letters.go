package queue

import (
	"context"
	"fmt"
	"math"
	"time"

	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/broker/internal/queue/internal/dispatch"
	"github.com/quire-mq/quire/internal/backoff"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
)

// letterTime bounds one call to the dead-letter topic.
const letterTime = 10 * time.Second

// bury starts to write the doomed messages to the dead-letter topic, unless that is under way.
func (c *Coordinator) bury(ctx context.Context) {
	if !c.burying && c.dispatcher.HasDeadLetters() {
		c.burying = true
		c.chores.Go(func() { c.keepBurying(ctx) })
	}
}

// keepBurying writes letters until none is left. Each write is conditional on there being no letter
// beyond those that the board has checked. After a failure the board reads on, and so finds what an
// earlier try or an earlier coordinator stored. Of two writes of one letter, only the first can succeed.
func (c *Coordinator) keepBurying(ctx context.Context) {
	for pause := (backoff.Backoff{}); ; {
		var burial *dispatch.DeadLetterBatch
		var mark int64
		c.update(func() {
			burial, mark = c.dispatcher.NextDeadLetters(c.topic.Name), c.dispatcher.Sequence()
			if burial == nil {
				c.burying, c.buryTrouble = false, ""
			}
		})
		// A deposed coordinator may have read past its successor's letter after retention took it.
		// It stops here, since the metastore refuses to record how far it has read.
		if burial == nil || c.await(ctx, mark) != nil {
			return
		}
		offset, err := c.writeLetters(ctx, burial)
		if err == nil {
			c.update(func() {
				c.dispatcher.DeadLettersStored(burial, offset)
				c.buryTrouble = ""
			})
			pause = backoff.Backoff{}
			continue
		}
		if err.Code != fault.OutOfSequence {
			c.failBurial(burial, err)
		}
		if err := c.checkLetters(ctx, burial.ReadTo); err != nil {
			c.failBurial(burial, err)
		}
		if !pause.Wait(ctx) {
			return
		}
	}
}

func (c *Coordinator) failBurial(burial *dispatch.DeadLetterBatch, err *fault.Error) {
	c.update(func() {
		c.buryTrouble = fmt.Sprintf("dead letters cannot be written to topic %s, and %s is the first that waits: %s",
			c.deadLetter.Name, burial.First, err.Message)
	})
}

func (c *Coordinator) writeLetters(ctx context.Context, burial *dispatch.DeadLetterBatch) (offset int64, _ *fault.Error) {
	ctx, cancel := context.WithTimeout(ctx, letterTime)
	defer cancel()
	batch := &brokerapi.PartitionBatch{Topic: c.deadLetter.Name, TopicID: c.deadLetter.ID, Batch: burial.Batch}
	batch.ReadTo = &burial.ReadTo //mutant:conditional-letter
	receipts, err := c.host.Topics.Produce(ctx, &brokerapi.ProduceRequest{Batches: []*brokerapi.PartitionBatch{batch}})
	if err != nil {
		return 0, fault.New(fault.Unavailable, "%v", err)
	}
	return receipts[0].Offset, receipts[0].Error
}

// checkLetters gives the board the dead-letter topic from an offset to its present end.
func (c *Coordinator) checkLetters(ctx context.Context, offset int64) *fault.Error {
	for end := int64(math.MaxInt64); offset < end; {
		fetched, failure := c.fetchLetters(ctx, offset)
		if fetched == nil {
			return failure
		}
		var err error
		c.update(func() { offset, err = c.dispatcher.CheckDeadLetters(c.topic.Name, fetched) })
		if err != nil {
			return fault.New(fault.CorruptBatch, "%v", err)
		}
		end = min(end, fetched.EndOffset)
	}
	return nil
}

// fetchLetters returns neither letters nor an error at the topic's end.
func (c *Coordinator) fetchLetters(ctx context.Context, offset int64) (*brokerapi.Fetched, *fault.Error) {
	ctx, cancel := context.WithTimeout(ctx, letterTime)
	defer cancel()
	response, err := c.host.Topics.Fetch(ctx, &brokerapi.FetchRequest{Positions: []*brokerapi.Position{
		{Topic: c.deadLetter.Name, TopicID: c.deadLetter.ID, Offset: offset},
	}})
	switch {
	case err != nil:
		return nil, fault.New(fault.Unavailable, "%v", err)
	case len(response.Results) == 0:
		return nil, nil
	}
	fetched := response.Results[0]
	if fetched.Error != nil || fetched.Gap == nil && len(fetched.Batches) == 0 {
		return nil, fetched.Error
	}
	return fetched, nil
}
