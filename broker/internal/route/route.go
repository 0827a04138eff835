// Package route decides where a request is served: here, or at the broker that owns its partition or
// coordinates its group or queue.
//
// A request is forwarded at most once. A forwarded request is marked as direct, and a direct request for something that
// the broker does not own is refused with NOT_OWNER. So brokers that disagree about an owner cannot loop. A forwarded
// call names its client's token, so that the owner can refuse a revoked token even if the forwarding broker has missed
// the revocation.
package route

import (
	"context"
	"errors"
	"time"

	"github.com/apache/thrift/lib/go/thrift"

	"github.com/quire-mq/quire/broker/internal/catalog"
	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/broker/internal/partition"
	"github.com/quire-mq/quire/internal/backoff"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/gen/classicapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/limits"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/rpc"
	"github.com/quire-mq/quire/internal/rpc/rpcserver"
	"github.com/quire-mq/quire/internal/xslices"
)

const (
	// MoveTimeout is how long the broker retries a call whose partition is changing owner, for calls such as Send that do
	// not leave this to the client.
	MoveTimeout = 10 * time.Second
	// maxForwardedWait bounds each of the short polls that a forwarded long poll is cut into.
	maxForwardedWait = 500 * time.Millisecond
)

// A Router finds owners, and reaches those that are other brokers.
type Router struct {
	Mirror     *meta.Mirror
	Partitions *partition.Set
	Peers      *rpc.Pool

	releases releases
}

// A Target is where a partition or a coordinator is served.
type Target[T any] struct {
	// Local is nil unless this broker is the owner.
	Local *T
	// Addr is the owner's address. It is left empty for a partition of this broker's.
	Addr string

	router *Router
}

// A PartitionRef is an item of a request that names a partition, such as a batch or a position.
type PartitionRef interface {
	GetTopic() string
	GetTopicID() int64
	GetPartition() int32
}

// An Owner is the target for a partition, with the partition's topic.
type Owner struct {
	Target[partition.Partition]
	Topic *metaapi.Topic
}

// Owner finds the owner of a partition.
func (r *Router) Owner(ctx context.Context, cat *catalog.Catalog, ref PartitionRef, direct bool) (Owner, *fault.Error) {
	name, id := ref.GetTopic(), ref.GetPartition()
	topic, err := cat.TopicWithPartition(ctx, name, ref.GetTopicID(), id)
	if fault.Is(err, fault.Unavailable) && !r.Mirror.Loaded() {
		// This may be a restarted owner. The code sends its clients to other brokers, which know what has become of it.
		err = fault.New(fault.NotOwner, "%s", err.Message)
	}
	if err != nil {
		return Owner{}, err
	}
	key := meta.PartitionKey{Topic: topic.ID, Partition: id}
	target, ok := locate(r, direct, func(s *meta.State) (*partition.Partition, string) {
		if local := r.Partitions.Get(key); local != nil {
			local.Hurry()
			return local, ""
		}
		return nil, OwnerAddress(s, key)
	})
	if target.Local == nil {
		if err := r.ReleaseIfOrphan(ctx, name, key); err != nil {
			return Owner{}, err
		}
	}
	switch {
	case ok:
		return Owner{target, topic}, nil
	case target.Addr == "":
		return Owner{}, fault.New(fault.NotOwner, "partition %d of %s has no owner yet", id, name)
	}
	return Owner{}, fault.New(fault.NotOwner, "partition %d of %s is owned by %s", id, name, target.Addr)
}

// Coordinator finds the coordinator of a group or a queue. kind is "group" or "queue", for the error's text. find
// returns this broker's coordinator, or nil, and the address of the broker that the metadata names. The target has that
// address even when Coordinator returns an error.
func Coordinator[T any](
	r *Router, kind, name string, direct bool, find func(*meta.State) (local *T, addr string),
) (Target[T], *fault.Error) {
	target, ok := locate(r, direct, find)
	if !ok {
		return target, fault.New(fault.NotOwner, "%s %q is changing coordinator", kind, name)
	}
	return target, nil
}

// locate reports whether a request can be served here or forwarded. Ownership changes only while the mirror is locked,
// so within one View, what this broker is running agrees with the metadata.
func locate[T any](r *Router, direct bool, find func(*meta.State) (*T, string)) (_ Target[T], ok bool) {
	target := Target[T]{router: r}
	r.Mirror.View(func(s *meta.State) { target.Local, target.Addr = find(s) })
	return target, target.Local != nil || target.Addr != "" && !direct
}

// Call serves a request with local if this broker is the target, and else forwards it with remote,
// which must mark it as direct.
func Call[T, Reply any](
	target Target[T], local func(*T) (Reply, *fault.Error), remote func(*brokerapi.BrokerClient) (Reply, error),
) (Reply, error) {
	if target.Local != nil {
		reply, err := local(target.Local)
		return reply, fault.OrNil(err)
	}
	reply, err := remote(target.router.Peer(target.Addr))
	return reply, fault.OrNil(Fault(err))
}

// Peer returns a client of another broker, which makes each call for the caller of its context.
func (r *Router) Peer(addr string) *brokerapi.BrokerClient {
	return brokerapi.NewBrokerClient(rpcserver.Forwarder{Conn: r.Peers.Conn(addr)})
}

// ClassicPeer is Peer for the calls of Kafka's groups.
func (r *Router) ClassicPeer(addr string) *classicapi.ClassicClient {
	return classicapi.NewClassicClient(rpcserver.Forwarder{Conn: r.Peers.Conn(addr)})
}

// Go forwards a call without waiting for its reply. Calls to one broker are sent in the order in which Go was called.
func (r *Router) Go(ctx context.Context, addr, method string, args, result thrift.TStruct, done func(error)) {
	r.Peers.Conn(addr).Go(method, rpcserver.Forwarding(ctx, args), result, done)
}

// Fault returns what to tell the client when a forwarded call fails as a whole: the owner's own
// refusal, or NOT_OWNER if the owner did not answer. It is nil if err is.
func Fault(err error) *fault.Error {
	if refusal, ok := errors.AsType[*fault.Error](err); ok || err == nil {
		return refusal
	}
	return fault.New(fault.NotOwner, "cannot forward to the broker in charge: %v", err)
}

// WaitTime returns how long a long poll may wait, given what its client asked for.
func WaitTime(waitMs int32) time.Duration {
	return min(time.Duration(waitMs)*time.Millisecond, limits.LongPoll)
}

// Poll forwards a long poll as a series of short ones, until poll reports that it is done or the deadline is
// reached. The owner cannot tell when a forwarded poll is no longer wanted, so none may wait there for long.
func Poll(deadline time.Time, poll func(waitMs int32) (done bool)) {
	for {
		wait := min(max(time.Until(deadline), 0), maxForwardedWait)
		if poll(int32(wait.Milliseconds())) || wait < maxForwardedWait {
			return
		}
	}
}

// OwnerAddress returns the address of a partition's owner, or "" if it has none or is gone.
func OwnerAddress(s *meta.State, key meta.PartitionKey) string {
	if p := s.Partition(key); p != nil {
		return Address(s, p.Owner)
	}
	return ""
}

// Address returns the address of the node with an id, or "" if there is none.
func Address(s *meta.State, node string) string {
	if n := s.Node(node); n != nil {
		return n.Address
	}
	return ""
}

// LiveBrokers returns the addresses of the brokers that are live and not shutting down.
func LiveBrokers(s *meta.State) (addrs []string) {
	for _, n := range s.Nodes(metaapi.Role_BROKER) {
		if n.Live && !n.Leaving {
			addrs = append(addrs, n.Address)
		}
	}
	return addrs
}

// A Subset is some of a request's items.
type Subset[Item any] struct {
	Items []Item
	// Indexes holds each item's index in the whole request.
	Indexes []int
}

// Add appends an item that has an index in the whole request.
func (s *Subset[Item]) Add(index int, item Item) {
	s.Items = append(s.Items, item)
	s.Indexes = append(s.Indexes, index)
}

// A Split holds the items of a request that other brokers must serve, by those brokers' addresses.
type Split[Item any] map[string]*Subset[Item]

// Add sets an item aside for its owner. Each owner's items keep the order in which they are added.
func (s Split[Item]) Add(owner Owner, index int, item Item) {
	if s[owner.Addr] == nil {
		s[owner.Addr] = new(Subset[Item])
	}
	s[owner.Addr].Add(index, item)
}

// Merge copies an owner's answers for a subset into the answers for the whole request. If the forwarded call failed,
// each item instead gets the answer failed(item, err).
func Merge[Item, Answer any](
	all []Answer, subset *Subset[Item], answers []Answer, err *fault.Error, failed func(Item, *fault.Error) Answer,
) {
	for i, index := range subset.Indexes {
		if err != nil {
			all[index] = failed(subset.Items[i], err)
		} else {
			all[index] = answers[i]
		}
	}
}

// Retry calls try, with growing pauses, until it no longer asks to be called again, the timeout
// has passed or ctx ends. It always calls it once.
func Retry(ctx context.Context, timeout time.Duration, try func() (again bool)) {
	deadline := time.Now().Add(timeout)
	var pause backoff.Backoff
	for {
		if !try() || time.Now().After(deadline) || !pause.Wait(ctx) {
			return
		}
	}
}

// RetryEach is Retry for a request whose items succeed separately. try returns an answer for each item that it
// is given. accept is shown each answer with its item's index in items, and says whether to try that item again.
func RetryEach[Item, Answer any](
	ctx context.Context, timeout time.Duration, items []Item,
	try func([]Item) []Answer, accept func(index int, answer Answer) (again bool),
) {
	pending := Subset[Item]{Items: items, Indexes: xslices.Range(len(items))}
	Retry(ctx, timeout, func() bool {
		var again Subset[Item]
		for i, answer := range try(pending.Items) {
			if accept(pending.Indexes[i], answer) {
				again.Add(pending.Indexes[i], pending.Items[i])
			}
		}
		pending = again
		return len(pending.Items) > 0
	})
}
