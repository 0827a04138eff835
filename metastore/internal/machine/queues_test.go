package machine

import (
	"bytes"
	"fmt"
	"math"
	"math/rand/v2"
	"testing"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
)

func createQueue(name string, topic int64, deadLetter string, nonce int64) command {
	return &metaapi.Command{CreateQueue: &metaapi.CreateQueue{
		Queue: &metaapi.Queue{Name: name, Topic: topic, Nonce: nonce}, DeadLetter: create(deadLetter, 3, nonce).CreateTopic.Topic,
	}}
}

func dropQueue(id int64) command {
	return &metaapi.Command{DeleteQueue: &metaapi.DeleteQueue{Queue: id}}
}

func redrive(id, limit int64) command {
	return &metaapi.Command{Redrive: &metaapi.Redrive{Queue: id, Limit: limit}}
}

// advance counts one offset as skipped, so that doing it twice would show.
func advance(claim *metaapi.Claim, id, sequence int64, partition int32, spans ...*metaapi.Span) command {
	return &metaapi.Command{AdvanceQueue: &metaapi.AdvanceQueue{
		Claim: claim, Queue: id, Revision: 1, Sequence: sequence, Skipped: 1, Changes: []*metaapi.QueueCursor{{Queue: id, Partition: partition, Spans: spans}},
	}}
}

func acked(first, limit int64) *metaapi.Span {
	return &metaapi.Span{First: first, Limit: limit, State: metaapi.SpanState_DONE}
}

func resize(topic *metaapi.Topic, partitions int32) command {
	return &metaapi.Command{Resize: &metaapi.Resize{Topic: topic.ID, Layout: topic.Layout, Partitions: partitions}}
}

func randomQueueCommand(r *rand.Rand, s *meta.State) command {
	creation := createQueue(pick(r, "p", "q"), pick(r, s.Topics()...).ID, pick(r, "u", "dead"), r.Int64N(2))
	if len(s.Queues()) == 0 {
		return creation
	}
	q := pick(r, s.Queues()...)
	if r.IntN(4) == 0 {
		return pick(r, creation, dropQueue(q.ID), redrive(q.ID, r.Int64N(9)), resize(s.Topic(q.Topic), 2+r.Int32N(3)))
	}
	if r.IntN(4) == 0 {
		jobs := changeJobs(q.ID, metaapi.JobAction(r.IntN(4)), r.Int32N(3)-1, r.Int64N(9), r.Int64N(9))
		return pick(r, jobs, purge(q.ID, r.Int64N(9)), &metaapi.Command{AlterQueue: &metaapi.AlterQueue{Queue: q.ID, Paused: new(!q.Paused)}})
	}
	claim := &metaapi.Claim{Topic: q.Topic, Epoch: s.Partition(meta.PartitionKey{Topic: q.Topic}).Epoch}
	first := r.Int64N(9)
	span := &metaapi.Span{First: first, Limit: first + r.Int64N(5), State: metaapi.SpanState(r.IntN(5))}
	next := advance(claim, q.ID, q.Sequence+r.Int64N(4), r.Int32N(4)-1, span)
	next.AdvanceQueue.Revision = q.Revision
	return next
}

func newQueueScript(t *testing.T) (_ *script, queue int64) {
	t.Helper()
	s := newScript(t)
	return s, s.twice(createQueue("q", s.topic, "dead", 1))
}

func TestAQueueHasItsNameAndItsDeadLettersToItself(t *testing.T) {
	s, q := newQueueScript(t)
	equal(s, "the dead-letter topic", s.Queue(q).DeadLetter, s.TopicNamed("dead").ID)
	s.refused(createQueue("q", s.topic, "other", 2), metaapi.Code_QUEUE_EXISTS, "already exists")
	s.refused(createQueue("p", s.topic, "dead", 2), metaapi.Code_INVALID, "another queue's")
	s.refused(createQueue("p", s.topic, "t", 2), metaapi.Code_INVALID, "that it reads")
	s.refused(createQueue("p", 999, "other", 2), metaapi.Code_STALE_EPOCH, "deleted")
	s.twice(dropQueue(q))
	s.do(createQueue("p", s.topic, "dead", 2))
}

func TestAnAdvanceCountsOnceAndOnlyInItsEpoch(t *testing.T) {
	s, q := newQueueScript(t)
	first := advance(s.claim(), q, 5, 0, &metaapi.Span{First: 1, Limit: 2, State: metaapi.SpanState_LEASED})
	s.twice(first)
	s.twice(advance(s.claim(), q, 6, 0, acked(1, 2)))
	s.idle(first)
	late := advance(s.claim(), q, 7, 0, acked(0, 1))
	s.do(assign(s.claim(), "r2"))
	s.refused(late, metaapi.Code_STALE_EPOCH, "epoch")
	s.twice(advance(s.claim(), q, 1, 0, acked(0, 1)))
	equal(s, "the cursor", s.QueueCursor(q, 0).Offset, 2)
	equal(s, "the count of skipped", s.Queue(q).Skipped, 3)
}

func TestAMalformedAdvanceChangesNothing(t *testing.T) {
	s, q := newQueueScript(t)
	s.refused(advance(s.claim(), q, 1, 2, acked(0, 1)), metaapi.Code_INVALID, "malformed")
	s.refused(advance(s.claim(), q, 1, 0, acked(0, 2), acked(1, 3)), metaapi.Code_INVALID, "malformed")
	other := s.Partition(meta.PartitionKey{Topic: s.topic, Partition: 1})
	s.refused(advance(&metaapi.Claim{Topic: s.topic, Partition: 1, Epoch: other.Epoch}, q, 1, 0), metaapi.Code_INVALID, "partition 0")
}

func TestARedriveNeverGoesBack(t *testing.T) {
	s, q := newQueueScript(t)
	s.twice(redrive(q, 5))
	s.idle(redrive(q, 3))
	s.do(dropQueue(q))
	s.refused(redrive(q, 9), metaapi.Code_STALE_EPOCH, "deleted")
	s.refused(advance(s.claim(), q, 1, 0), metaapi.Code_STALE_EPOCH, "deleted")
}

func TestAQueueGoesWithItsTopicAndKeepsItsDeadLetters(t *testing.T) {
	s, q := newQueueScript(t)
	dead := s.Queue(q).DeadLetter
	s.do(createQueue("of-dead", dead, "deader", 2))
	s.refused(drop(dead), metaapi.Code_INVALID, `dead letters of queue "q"`)
	s.twice(drop(s.topic))
	equal(s, "the count of its cursors", len(s.QueueCursors(q)), 0)
	s.twice(drop(dead))
	equal(s, "the count of queues", len(s.Queues()), 0)
}

func TestTheFloorIsTheSlowestQueuesEvenInANewPartition(t *testing.T) {
	s, q := newQueueScript(t)
	p := s.do(createQueue("p", s.topic, "other", 2))
	s.do(resize(s.Topic(s.topic), 3))
	s.do(advance(s.claim(), q, 1, 2, acked(0, 9)))
	s.do(advance(s.claim(), p, 1, 2, acked(0, 4), acked(5, 20)))
	s.do(advance(s.claim(), q, 2, meta.DeadLetters, acked(0, 2)))
	dead := s.Queue(q).DeadLetter
	equal(s, "the floor", s.QueueFloor(meta.PartitionKey{Topic: s.topic, Partition: 2}), 4)
	equal(s, "that of the dead letters", s.QueueFloor(meta.PartitionKey{Topic: dead}), 2)
	equal(s, "that beside them", s.QueueFloor(meta.PartitionKey{Topic: dead, Partition: 1}), math.MaxInt64)
}

func TestARestoredQueueKeepsItsAcksAndFencesItsCoordinator(t *testing.T) {
	s, q := newQueueScript(t)
	s.do(advance(s.claim(), q, 9, 0, acked(1, 5)))
	late := advance(s.claim(), q, 10, 0, acked(0, 1))
	s.machine.Restore(Restored(must(meta.DecodeBackup(must(meta.EncodeBackup(s.Snapshot())))), "lineage"))
	s.State = s.machine.State()
	s.do(&metaapi.Command{BeginEra: &metaapi.BeginEra{Era: 1}})
	s.refused(late, metaapi.Code_STALE_EPOCH, "epoch")
	s.do(advance(s.claim(), q, 1, 0, acked(0, 1)))
	equal(s, "the cursor", s.QueueCursor(q, 0).Offset, 5)
}

// receiptsOf has one for each lease from first up to limit.
func receiptsOf(first, limit int64) (packed []byte) {
	for lease := first; lease < limit; lease++ {
		packed = meta.PackQueueReceipt(packed, meta.QueueReceiptKey{Lease: lease, Source: meta.DeadLetters}, 1)
	}
	return packed
}

func answered(s *script, queue, sequence int64, receipts []byte) command {
	c := advance(s.claim(), queue, sequence, 0)
	c.AdvanceQueue.Receipts = receipts
	return c
}

func TestAQueueKeepsItsShareOfTheLatestReceipts(t *testing.T) {
	const kept = meta.QueueReceiptsKept
	s, q := newQueueScript(t)
	wantReceipts := func(first, limit int64) {
		t.Helper()
		restored := must(meta.DecodeBackup(must(meta.EncodeBackup(s.Snapshot()))))
		if got := restored.QueueReceipts(q); !bytes.Equal(got, receiptsOf(first, limit)) {
			t.Fatalf("%d receipts are kept, and not those from %d to %d", len(got)/meta.QueueReceiptBytes, first, limit)
		}
	}
	s.twice(answered(s, q, 1, receiptsOf(0, kept-1)))
	s.twice(answered(s, q, 2, receiptsOf(kept-1, kept+5)))
	wantReceipts(5, kept+5)
	s.refused(answered(s, q, 3, []byte{1}), metaapi.Code_INVALID, "malformed")

	for i := range int64(2*totalQueueReceipts/kept - 1) {
		s.do(createQueue(fmt.Sprint("q", i), s.topic, fmt.Sprint("dead", i), 2+i))
	}
	s.do(answered(s, q, 3, receiptsOf(kept+5, kept+6)))
	wantReceipts(kept/2+6, kept+6)
	s.do(dropQueue(q))
	wantReceipts(0, 0)
}
