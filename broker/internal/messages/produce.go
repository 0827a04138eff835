// Package messages writes and reads partitions, wherever their owners are.
//
// Produce and Fetch carry record batches. If a partition is changing owner, they leave it to the client to retry. Send
// and Receive carry plain messages and, like Seek, do the retrying themselves. The batches of one connection reach each
// partition in the order that they were sent, even when they are forwarded.
package messages

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/quire-mq/quire/broker/internal/catalog"
	"github.com/quire-mq/quire/broker/internal/clock"
	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/broker/internal/partition"
	"github.com/quire-mq/quire/broker/internal/route"
	"github.com/quire-mq/quire/internal/backoff"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/limits"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/record"
	"github.com/quire-mq/quire/internal/rpc"
	"github.com/quire-mq/quire/internal/rpc/rpcserver"
)

// A Service serves the calls that write and read messages. Every exported field is required.
type Service struct {
	Mirror     *meta.Mirror
	Clock      *clock.Clock
	Router     *route.Router
	Partitions *partition.Set
	// CanSee reports whether an error may name a topic to the caller of a context.
	CanSee func(ctx context.Context, topic string) bool

	producerIDs producerIDs
	holds       holdCache
}

// Produce stores batches. The server reads no further request from the connection until each batch has been queued, at
// a local partition or for forwarding, so that a client's batches keep their order.
func (s *Service) Produce(ctx context.Context, request *brokerapi.ProduceRequest) ([]*brokerapi.Receipt, error) {
	if request == nil {
		return nil, fault.NoRequest()
	}
	if err := checkAcks(request.Acks); err != nil {
		return nil, err
	}
	return s.produce(ctx, request), nil
}

func checkAcks(acks brokerapi.Acks) *fault.Error {
	if acks < brokerapi.Acks_QUORUM || acks > brokerapi.Acks_ALL {
		return fault.New(fault.Invalid, "acks %d is none of QUORUM, NONE, ONE and ALL", acks)
	}
	return nil
}

func (s *Service) produce(ctx context.Context, request *brokerapi.ProduceRequest) []*brokerapi.Receipt {
	cat := catalog.New(s.Mirror)
	receipts := make([]*brokerapi.Receipt, len(request.Batches))
	appends := make([]*partition.PendingAppend, len(request.Batches))
	remote := route.Split[*brokerapi.PartitionBatch]{}
	for i, b := range request.Batches {
		owner, err := s.Router.Owner(ctx, cat, b, request.Direct)
		if owner.Local != nil {
			appends[i], err = s.append(ctx, cat, owner, b, request)
		} else if err == nil {
			// The bytes stay in this request's frame, so the call waits for every forward even if its caller has gone.
			forward := *b
			forward.TopicID = owner.Topic.ID
			remote.Add(owner, i, &forward)
		}
		receipts[i] = receiptWithoutOffset(b, err)
	}
	var forwards sync.WaitGroup
	for addr, batches := range remote {
		forwards.Add(1)
		s.forwardProduce(ctx, addr, batches, request.Acks, receipts, forwards.Done)
	}
	// Every batch now has its place in the order, so the connection's next request may be read.
	rpcserver.AllowNextRequest(ctx)

	for i, pending := range appends {
		if pending != nil {
			offset, err := pending.Wait(ctx)
			receipts[i].Offset = offset
			receipts[i].Error = s.explainFullBookies(ctx, err)
		}
	}
	forwards.Wait()
	return receipts
}

// receiptWithoutOffset returns the receipt of a batch that has failed, or has yet to be stored.
func receiptWithoutOffset(b *brokerapi.PartitionBatch, err *fault.Error) *brokerapi.Receipt {
	return &brokerapi.Receipt{Partition: b.Partition, Offset: -1, Error: err}
}

// append validates one of a request's batches and queues it at a partition of this broker's.
func (s *Service) append(
	ctx context.Context, cat *catalog.Catalog, owner route.Owner, b *brokerapi.PartitionBatch,
	request *brokerapi.ProduceRequest,
) (*partition.PendingAppend, *fault.Error) {
	batch := record.Batch(b.Batch)
	maxTimestamp, err := batch.Validate(int(owner.Topic.MaxMessageBytes))
	if err != nil {
		return nil, batchFault(err)
	}
	if owner.Topic.Compact && !hasKeys(batch) {
		return nil, fault.New(fault.Invalid, "topic %q is compacted, so every message needs a key", owner.Topic.Name)
	}
	if err := cat.RequireFormat(batch.Format(), "a batch with this codec, a producer epoch or a transaction"); err != nil {
		return nil, err
	}
	// A partition refuses every producer id up to the highest that it has forgotten. If it took an id that was never
	// issued and later forgot it, it would refuse real producers with lower ids.
	if id := batch.Producer(); id >= 0 && !s.issued(id) {
		if !cat.Refresh(ctx) {
			return nil, fault.NoMetastore()
		}
		if !s.issued(id) {
			return nil, errNeverIssued(id)
		}
	}
	invalid := func(id int64) bool { return id <= 0 || id >= batch.Producer() }
	if len(b.Replaces) > limits.ReplacedProducers || slices.ContainsFunc(b.Replaces, invalid) {
		return nil, fault.New(fault.Invalid, "a batch replaces at most %d producer ids, each lower than its own",
			limits.ReplacedProducers)
	}
	transaction, refusal := s.findTransaction(ctx, cat, owner.Topic, b, request)
	if refusal != nil {
		return nil, refusal
	}
	return owner.Local.Append(ctx, b, maxTimestamp, transaction, request.Acks)
}

// hasKeys reports whether every message of a valid batch has a key.
func hasKeys(batch record.Batch) bool {
	for r, err := range batch.Records() {
		if err != nil || r.Key == nil {
			return false
		}
	}
	return true
}

func batchFault(err error) *fault.Error {
	switch {
	case errors.Is(err, record.ErrTooLarge):
		return fault.New(fault.TooLarge, "%v", err)
	case errors.Is(err, record.ErrHeaderKey):
		return fault.New(fault.Invalid, "%v", err)
	}
	return fault.New(fault.CorruptBatch, "%v", err)
}

// forwardProduce queues batches for their owner without waiting. It fills in their receipts and then calls done.
func (s *Service) forwardProduce(
	ctx context.Context, addr string, batches *route.Subset[*brokerapi.PartitionBatch], acks brokerapi.Acks,
	receipts []*brokerapi.Receipt, done func(),
) {
	request := &brokerapi.ProduceRequest{Batches: batches.Items, Acks: acks, Direct: true}
	var result brokerapi.BrokerProduceResult
	s.Router.Go(ctx, addr, "produce", &brokerapi.BrokerProduceArgs{Request: request}, &result, func(err error) {
		defer done()
		failure := result.Error
		if errors.Is(err, rpc.ErrNotSent) {
			failure = route.Fault(err)
		} else if err != nil {
			failure = fault.Unknown(route.Fault(err))
		}
		route.Merge(receipts, batches, result.Success, failure, receiptWithoutOffset)
	})
}

const (
	// maxHoldsNamed bounds the queues that one error names.
	maxHoldsNamed = 3
	// holdsTTL is how long the list of holds is reused, since making it walks the ledgers.
	holdsTTL = time.Second
)

// explainFullBookies adds to a NOT_ENOUGH_BOOKIES error the queues that may be keeping the disks full. All topics share
// the disks, so the queues may belong to any topic. A queue is named only if the caller has a right on its topic.
func (s *Service) explainFullBookies(ctx context.Context, err *fault.Error) *fault.Error {
	if !fault.Is(err, fault.NotEnoughBookies) {
		return err
	}
	holds := s.holds.get(s.Mirror, s.Clock.Now())
	explained := *err
	hidden := false
	for _, hold := range holds[:min(len(holds), maxHoldsNamed)] {
		if !s.CanSee(ctx, hold.Topic) {
			hidden = true
			continue
		}
		explained.Message += fmt.Sprintf(
			"; queue %s keeps %s of topic %s past its retention, until it is worked on or deleted",
			hold.Queue, humanize.IBytes(uint64(hold.Bytes)), hold.Topic)
	}
	if hidden {
		explained.Message += "; a queue keeps messages past their retention, in a topic that the caller has no right on"
	}
	return &explained
}

// A holdCache has the latest list of holds. A hold is the messages that a queue keeps past their topic's retention.
type holdCache struct {
	mu       sync.Mutex
	holds    []meta.Hold
	listedAt time.Time
}

// get returns the holds on all topics if a bookie is read-only, and else none. They must not be modified.
func (c *holdCache) get(mirror *meta.Mirror, now time.Time) []meta.Hold {
	c.mu.Lock()
	defer c.mu.Unlock()
	if time.Since(c.listedAt) > holdsTTL {
		c.holds = nil
		mirror.View(func(s *meta.State) {
			if slices.ContainsFunc(s.Nodes(metaapi.Role_BOOKIE), func(n *metaapi.Node) bool { return n.ReadOnly != "" }) {
				c.holds = s.Holds(now.UnixMilli(), func(*metaapi.Topic) bool { return true })
			}
		})
		c.listedAt = time.Now()
	}
	return c.holds
}

const (
	// idBlockSize is how many producer ids a broker leases at a time.
	idBlockSize = 1 << 20
	// idBlockAge is how often a broker takes a new block. That keeps ids roughly in order of issue across brokers, so
	// that a new producer's id is seldom below one that a partition has expired.
	idBlockAge = 10 * time.Minute
)

// IssueProducer returns a new producer id that is greater than floor.
func (s *Service) IssueProducer(ctx context.Context, floor int64) (int64, error) {
	if id, ok := s.producerIDs.take(floor); ok {
		return id, nil
	}
	if !catalog.New(s.Mirror).Refresh(ctx) {
		return 0, fault.NoMetastore()
	}
	if floor > 0 && !s.issued(floor) {
		return 0, errNeverIssued(floor)
	}
	ctx, cancel := s.Mirror.WithTimeout(ctx, catalog.RefreshTimeout)
	defer cancel()
	_ = s.producerIDs.lease(ctx, s.Mirror) // If this fails, so does take.
	if id, ok := s.producerIDs.take(floor); ok {
		return id, nil
	}
	return 0, fault.NoMetastore()
}

// LeaseProducerIDs keeps a block of ids leased until ctx ends, so that producers can start while the metastore is down.
func (s *Service) LeaseProducerIDs(ctx context.Context) {
	for s.producerIDs.lease(ctx, s.Mirror) == nil {
		backoff.Sleep(ctx, idBlockAge)
	}
}

// issued reports whether the mirror shows that some broker has leased a producer id.
func (s *Service) issued(producer int64) (issued bool) {
	s.Mirror.View(func(state *meta.State) { issued = producer > 0 && producer <= state.Cluster().Producers })
	return issued
}

func errNeverIssued(producer int64) *fault.Error {
	return fault.New(fault.Invalid, "producer id %d was never issued; take one from issueProducer", producer)
}

// producerIDs is what is left of the block that the broker has leased.
type producerIDs struct {
	mu          sync.Mutex
	next, limit int64
}

func (p *producerIDs) take(floor int64) (int64, bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.next <= floor || p.next == p.limit {
		return 0, false
	}
	p.next++
	return p.next - 1, true
}

func (p *producerIDs) lease(ctx context.Context, mirror *meta.Mirror) error {
	first, err := mirror.Propose(ctx, &metaapi.Command{LeaseProducers: &metaapi.LeaseProducers{Count: idBlockSize}})
	p.mu.Lock()
	defer p.mu.Unlock()
	if err == nil && first > p.next {
		p.next, p.limit = first, first+idBlockSize
	}
	return err
}
