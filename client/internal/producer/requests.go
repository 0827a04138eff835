package producer

import (
	"slices"
	"sync/atomic"
	"time"

	"github.com/quire-mq/quire/client/internal/conn"
	"github.com/quire-mq/quire/client/internal/sequence"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/record"
)

const (
	// requestBytes bounds a request, except that a larger batch goes alone. It is far below the limit on a frame.
	requestBytes = 1 << 20
	// partOverhead bounds what a batch adds to a request beside its topic's name.
	partOverhead = 64

	// A batch that is still open waits while its broker has this many unanswered requests with partial batches. That is
	// what makes batches grow with the load.
	maxPartialRequests = 3
	// A request this old no longer counts towards maxPartialRequests, so that a failing partition holds up no others.
	partialRequestAge = 100 * time.Millisecond
)

// requests packs attempts into produce calls.
type requests struct {
	loop *conn.Loop
	// topic is the sender's, and has the layout that every attempt is routed by.
	topic   *conn.Topic
	acks    brokerapi.Acks
	onReply func(*request, error)

	packing map[packingKey]*request
	// partial holds each address's unanswered requests with partial batches, oldest first. Those in newlyPartial join it
	// at the next flush, so that every partition gets the same answer from busyUntil during one step.
	partial      map[string][]*request
	newlyPartial []*request
}

// A packingKey is what the batches of one request share. A reply waits for its slowest partition, so retries go in
// separate requests from first attempts.
type packingKey struct {
	via   conn.Path
	retry bool
}

// A request is one produce call.
type request struct {
	via     conn.Path
	parts   []part
	args    brokerapi.ProduceRequest
	result  brokerapi.BrokerProduceResult
	size    int
	partial bool
	sentAt  time.Time
}

type part struct {
	partition *partitionState
	attempt   sequence.Attempt[*batch]
	// unwritten is copied from the batch, which may have been recycled by the time that the request is written.
	unwritten *atomic.Int32
}

// add puts an attempt in a request along its partition's path.
func (q *requests) add(p *partitionState, a sequence.Attempt[*batch], transactionalID string) {
	key := packingKey{p.via, p.Cause != nil}
	size := len(a.Data) + len(q.topic.Name) + len(transactionalID) + partOverhead + 8*len(a.Replaces)
	r := q.packing[key]
	if r != nil && r.size+size > requestBytes {
		q.send(r)
		r = nil
	}
	if r == nil {
		r = &request{via: p.via, args: brokerapi.ProduceRequest{Acks: q.acks, Direct: p.via.Direct}}
		q.packing[key] = r
	}
	r.size += size
	r.partial = r.partial || a.Payload.partial && !key.retry
	a.Payload.unwritten.Add(1)
	r.parts = append(r.parts, part{p, a, a.Payload.unwritten})
	labelled := q.partitionBatch(p.Partition, a.Data)
	labelled.InDoubt, labelled.Replaces, labelled.TransactionalID = a.InDoubt, a.Replaces, transactionalID
	r.args.Batches = append(r.args.Batches, labelled)
}

// partitionBatch labels a batch with the topic, partition and layout that it is for.
func (q *requests) partitionBatch(partition int, data record.Batch) *brokerapi.PartitionBatch {
	return &brokerapi.PartitionBatch{
		Topic: q.topic.Name, TopicID: q.topic.ID, Partition: int32(partition), Layout: q.topic.Layout, Batch: data,
	}
}

// flush sends the requests that are being packed.
func (q *requests) flush() {
	for _, r := range q.packing {
		q.send(r)
	}
	clear(q.packing)
	for _, r := range q.newlyPartial {
		q.partial[r.via.Addr] = append(q.partial[r.via.Addr], r)
	}
	q.newlyPartial = nil
}

func (q *requests) send(r *request) {
	r.sentAt = time.Now()
	if r.partial {
		q.newlyPartial = append(q.newlyPartial, r)
	}
	written := func() {
		for _, p := range r.parts {
			p.unwritten.Add(-1)
		}
	}
	q.loop.Go(r.via.Addr, "produce", &brokerapi.BrokerProduceArgs{Request: &r.args}, &r.result, written, func(err error) {
		addr := r.via.Addr
		q.partial[addr] = slices.DeleteFunc(q.partial[addr], func(other *request) bool { return other == r })
		if len(q.partial[addr]) == 0 {
			delete(q.partial, addr)
		}
		q.onReply(r, err)
	})
}

// busyUntil returns the time before which only full batches should go to addr.
func (q *requests) busyUntil(addr string) time.Time {
	partial := q.partial[addr]
	if len(partial) < maxPartialRequests {
		return time.Time{}
	}
	return partial[len(partial)-maxPartialRequests].sentAt.Add(partialRequestAge)
}
