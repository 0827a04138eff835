package machine

import (
	"cmp"
	"slices"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/limits"
	"github.com/quire-mq/quire/internal/meta"
)

func (d *decision) createQueue(c *metaapi.CreateQueue) refusal {
	if c.Queue == nil || c.DeadLetter == nil {
		return invalid("the command has no queue, or no dead-letter topic")
	}
	q := *c.Queue
	if err := limits.CheckName("queue", q.Name); err != nil {
		return invalid("%v", err)
	}
	if existing := d.state.QueueNamed(q.Name); existing != nil {
		d.result = existing.ID
		if existing.Nonce != q.Nonce {
			return refuse(metaapi.Code_QUEUE_EXISTS, "queue %q already exists", q.Name)
		}
		return nil
	}
	topic := d.state.Topic(q.Topic)
	if topic == nil {
		return refuse(metaapi.Code_STALE_EPOCH, "the queue's topic has been deleted")
	}
	start, refusal := d.attachDeadLetterTopic(&q, c.DeadLetter)
	if refusal != nil {
		return refusal
	}
	q.ID, q.Revision = d.issue(), 1
	q.Redriven = max(q.Redriven, start)
	d.change(metaapi.Change{Queue: &q})
	d.addQueueCursor(q.ID, meta.DeadLetters, q.Redriven)
	for id := range topic.Width {
		start := d.state.Partition(meta.PartitionKey{Topic: topic.ID, Partition: id}).StartOffset
		if int(id) < len(c.Starts) {
			start = max(start, c.Starts[id])
		}
		d.addQueueCursor(q.ID, id, start)
	}
	d.result = q.ID
	return nil
}

// attachDeadLetterTopic gives a queue a dead-letter topic of its own, and returns the topic's start offset.
func (d *decision) attachDeadLetterTopic(q *metaapi.Queue, wanted *metaapi.Topic) (start int64, _ refusal) {
	topic := d.state.TopicNamed(wanted.Name)
	if topic == nil {
		refusal := d.createTopic(wanted)
		q.DeadLetter = d.result
		return 0, refusal
	}
	q.DeadLetter = topic.ID
	if topic.ID == q.Topic {
		return 0, invalid("a queue's dead letters cannot go to the topic that it reads")
	}
	if d.takesDeadLetters(topic.ID) {
		return 0, invalid("topic %q already takes another queue's dead letters", topic.Name)
	}
	if topic.Compact {
		return 0, invalid("topic %q is compacted, so it would not keep every dead letter", topic.Name)
	}
	// A letter that did not fit would hold up all that came after it.
	if topic.MaxMessageBytes < wanted.MaxMessageBytes {
		enlarged := *topic
		enlarged.MaxMessageBytes = wanted.MaxMessageBytes
		if refusal := checkTopic(&enlarged); refusal != nil {
			return 0, refusal
		}
		d.change(metaapi.Change{Topic: &enlarged})
	}
	return d.state.Partition(meta.PartitionKey{Topic: topic.ID}).StartOffset, nil
}

func (d *decision) takesDeadLetters(topic int64) bool {
	return slices.ContainsFunc(d.state.QueuesOf(topic), func(q *metaapi.Queue) bool { return q.DeadLetter == topic })
}

func (d *decision) addQueueCursor(queue int64, partition int32, offset int64) {
	d.change(metaapi.Change{QueueCursor: &metaapi.QueueCursor{Queue: queue, Partition: partition, Offset: offset}})
}

func (d *decision) deleteQueue(id int64) {
	if d.state.Queue(id) != nil {
		d.change(metaapi.Change{RemovedQueue: &id})
	}
}

// queue returns a copy of a queue, if it is there.
func (d *decision) queue(id int64) (*metaapi.Queue, refusal) {
	if q := d.state.Queue(id); q != nil {
		return new(*q), nil
	}
	return nil, refuse(metaapi.Code_STALE_EPOCH, "the queue has been deleted")
}

// reviseQueue stores a queue under its next revision, which fences its coordinator.
func (d *decision) reviseQueue(q metaapi.Queue) {
	q.Revision, q.Sequence = q.Revision+1, 0
	d.change(metaapi.Change{Queue: &q})
}

func (d *decision) alterQueue(c *metaapi.AlterQueue) refusal {
	q, refusal := d.queue(c.Queue)
	if refusal != nil {
		return refusal
	}
	q.LeaseMs = *cmp.Or(c.LeaseMs, &q.LeaseMs)
	q.MaxAttempts = *cmp.Or(c.MaxAttempts, &q.MaxAttempts)
	q.BackoffMs = *cmp.Or(c.BackoffMs, &q.BackoffMs)
	q.MaxBackoffMs = *cmp.Or(c.MaxBackoffMs, &q.MaxBackoffMs)
	q.JobTimeoutMs = *cmp.Or(c.JobTimeoutMs, &q.JobTimeoutMs)
	q.Paused = *cmp.Or(c.Paused, &q.Paused)
	if q.BackoffMs > q.MaxBackoffMs {
		return invalid("the backoff, %d ms, would be over the max backoff, %d ms", q.BackoffMs, q.MaxBackoffMs)
	}
	if !q.Equals(d.state.Queue(q.ID)) {
		d.reviseQueue(*q)
	}
	return nil
}

func (d *decision) redrive(c *metaapi.Redrive) refusal {
	d.result = c.Count
	q, refusal := d.queue(c.Queue)
	if refusal == nil && c.Limit > q.Redriven {
		q.Redriven = c.Limit
		d.change(metaapi.Change{Queue: q})
	}
	return refusal
}

// advanceQueue records a coordinator's leases, acks and failures. p is the partition that the command claims. The
// caller has checked the claim's epoch, which refuses a deposed coordinator. The sequence makes a repeat harmless.
func (d *decision) advanceQueue(p *metaapi.Partition, c *metaapi.AdvanceQueue) refusal {
	q, refusal := d.queue(c.Queue)
	switch {
	case refusal != nil:
		return refusal
	case meta.KeyOf(p) != meta.PartitionKey{Topic: q.Topic}:
		return invalid("only the owner of its topic's partition 0 coordinates queue %q", q.Name)
	case c.Revision != q.Revision: //mutant:queue-revision
		return refuse(metaapi.Code_STALE_EPOCH, "queue %q has been changed since its coordinator started", q.Name)
	case p.Epoch == q.Epoch && c.Sequence <= q.Sequence:
		return nil
	}
	q.Epoch, q.Sequence = p.Epoch, c.Sequence
	q.Skipped += c.Skipped
	q.LettersChecked = max(q.LettersChecked, c.LettersChecked)
	q.Discarded = d.stillDiscarded(q, c.Discarded)
	d.change(metaapi.Change{Queue: q})
	for _, change := range c.Changes {
		_, wellFormed := meta.SpansOf(change)
		if !wellFormed || change.Queue != q.ID || d.state.QueueCursor(q.ID, change.Partition) == nil {
			return invalid("a change to partition %d of queue %q is malformed", change.Partition, q.Name)
		}
		d.change(metaapi.Change{QueueCursor: change})
	}
	return d.addQueueReceipts(q, c.Receipts)
}

// Queues share totalQueueReceipts evenly, but no queue's share is less than minQueueReceipts.
const (
	totalQueueReceipts = 10 * meta.QueueReceiptsKept
	minQueueReceipts   = 1000
)

func (d *decision) addQueueReceipts(q *metaapi.Queue, packed []byte) refusal {
	if len(packed)%meta.QueueReceiptBytes != 0 {
		return invalid("the receipts of queue %q are malformed", q.Name)
	}
	if len(packed) > 0 {
		keep := min(max(totalQueueReceipts/d.state.Totals().Queues, minQueueReceipts), meta.QueueReceiptsKept)
		d.change(metaapi.Change{QueueReceipts: &metaapi.QueueReceipts{Queue: q.ID, Packed: packed, Keep: int32(keep)}})
	}
	return nil
}
