package client

import (
	"slices"
	"sync/atomic"
	"time"

	"github.com/quire-mq/quire/client/internal/sequence"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/record"
	"github.com/quire-mq/quire/internal/rpc"
)

const (
	// requestBytes is where a request is cut, unless it is one larger batch. It
	// keeps far inside the limits on a frame's bytes and elements.
	requestBytes = 1 << 20
	// partOverhead bounds what a batch adds to a request beside its topic's name.
	partOverhead = 64

	// Batches that are not full wait while their broker has this many requests
	// with such batches to answer. That is what makes batches grow with load.
	earlyRequests = 3
	// A request stops counting after this long, so that a partition in trouble
	// does not hold up its neighbours.
	earlyPatience = 100 * time.Millisecond
)

// A request is one produce call.
type request struct {
	via    path
	parts  []part
	args   brokerapi.ProduceRequest
	result brokerapi.BrokerProduceResult
	size   int
	early  bool
	sent   time.Time
}

type part struct {
	lane    *lane
	attempt sequence.Attempt[*batch]
	// unwritten is the batch's, which may itself have been used again by the time of the write.
	unwritten *atomic.Int32
}

// requests packs a sender's attempts into produce calls.
type requests struct {
	pool *rpc.Pool
	// topic has the layout that every attempt is routed by.
	topic Topic
	acks  brokerapi.Acks
	done  func(*request, error)

	packing map[packingKey]*request
	// early holds each address's unanswered requests with batches that were not
	// full, oldest first. Those in unlisted join it at the next flush, so that
	// every lane gets the same answer from busyUntil during one step.
	early    map[string][]*request
	unlisted []*request
}

// A reply waits for its slowest partition, so retries travel apart.
type packingKey struct {
	via   path
	retry bool
}

func newRequests(pool *rpc.Pool, topic Topic, acks Acks, done func(*request, error)) *requests {
	return &requests{
		pool:  pool,
		topic: topic,
		acks: [...]brokerapi.Acks{
			AcksQuorum: brokerapi.Acks_QUORUM,
			AcksNone:   brokerapi.Acks_NONE,
			AcksOne:    brokerapi.Acks_ONE,
			AcksAll:    brokerapi.Acks_ALL,
		}[acks],
		done:    done,
		packing: make(map[packingKey]*request),
		early:   make(map[string][]*request),
	}
}

// add puts an attempt in a request along its lane's path.
func (q *requests) add(l *lane, a sequence.Attempt[*batch]) {
	key := packingKey{l.via, l.cause != nil}
	size := len(a.Data) + len(q.topic.Name) + partOverhead + 8*len(a.Replaces)
	r := q.packing[key]
	if r != nil && r.size+size > requestBytes {
		q.send(r)
		r = nil
	}
	if r == nil {
		r = &request{via: l.via, args: brokerapi.ProduceRequest{Acks: q.acks, Direct: l.via.direct}}
		q.packing[key] = r
	}
	r.size += size
	r.early = r.early || a.Payload.early && !key.retry
	a.Payload.unwritten.Add(1)
	r.parts = append(r.parts, part{l, a, a.Payload.unwritten})
	addressed := q.address(l.partition, a.Data)
	addressed.InDoubt, addressed.Replaces = a.InDoubt, a.Replaces
	r.args.Batches = append(r.args.Batches, addressed)
}

func (q *requests) address(partition int, data record.Batch) *brokerapi.PartitionBatch {
	return &brokerapi.PartitionBatch{
		Topic:     q.topic.Name,
		TopicID:   q.topic.ID,
		Partition: int32(partition),
		Layout:    q.topic.layout,
		Batch:     data,
	}
}

// flush sends the requests being packed.
func (q *requests) flush() {
	for _, r := range q.packing {
		q.send(r)
	}
	clear(q.packing)
	for _, r := range q.unlisted {
		q.early[r.via.addr] = append(q.early[r.via.addr], r)
	}
	q.unlisted = nil
}

func (q *requests) send(r *request) {
	r.sent = time.Now()
	if r.early {
		q.unlisted = append(q.unlisted, r)
	}
	written := func() {
		for _, p := range r.parts {
			p.unwritten.Add(-1)
		}
	}
	args := &brokerapi.BrokerProduceArgs{Request: &r.args}
	q.pool.Conn(r.via.addr).Lend("produce", args, &r.result, written, func(err error) { q.done(r, err) })
}

// forget notes that a request has been answered.
func (q *requests) forget(r *request) {
	addr := r.via.addr
	if q.early[addr] = slices.DeleteFunc(q.early[addr], func(other *request) bool { return other == r }); len(q.early[addr]) == 0 {
		delete(q.early, addr)
	}
}

// busyUntil returns the time before which only full batches should go to addr.
func (q *requests) busyUntil(addr string) time.Time {
	early := q.early[addr]
	if len(early) < earlyRequests {
		return time.Time{}
	}
	return early[len(early)-earlyRequests].sent.Add(earlyPatience)
}
