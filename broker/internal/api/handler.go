// Package api answers the public protocol. It checks each request, finds the
// owner of each partition that it names, and serves or forwards that part.
//
// A request is forwarded at most once. Nothing here outlives a call but the
// lease of producer ids.
package api

import (
	"context"
	"errors"
	"time"

	"github.com/quire-mq/quire/broker/internal/clock"
	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/broker/internal/group"
	"github.com/quire-mq/quire/broker/internal/partition"
	"github.com/quire-mq/quire/broker/internal/queue"
	"github.com/quire-mq/quire/internal/backoff"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/rpc"
	"github.com/quire-mq/quire/internal/rpc/rpcserver"
)

const (
	// syncTime bounds the wait for a consistent reading. It outlasts an election.
	syncTime = 2 * time.Second
	// persistence is how long a call that hides moves from its client goes on trying.
	persistence = 10 * time.Second
)

// Handler implements the Broker service.
type Handler struct {
	Metastore  *meta.Client
	Mirror     *meta.Mirror
	Clock      *clock.Clock
	Partitions *partition.Set
	Groups     *group.Set
	Queues     *queue.Set
	// Peers reaches the other brokers.
	Peers           *rpc.Pool
	DefaultReplicas int32
	// Sees reports whether an error may name a topic to the caller of a context.
	Sees func(ctx context.Context, topic string) bool

	producers   producerIDs
	latestHolds holdCache
}

var _ brokerapi.Broker = (*Handler)(nil)

// Ordered names the calls that must keep their order on a connection.
func Ordered() []string { return []string{"authenticate", "produce"} }

// Bulky names the calls whose replies may be large.
func Bulky() []string {
	return []string{"fetch", "receive", "route", "describeTopic", "listTopics", "describeGroup", "listGroups", "listTokens", "listQueues", "lease", "backup"}
}

func errNoRequest() *fault.Error { return fault.New(fault.Invalid, "the request is missing") }

func errNoMetastore() *fault.Error {
	return fault.New(fault.Unavailable, "the broker cannot reach the metastore")
}

// thrown makes an error of a fault, taking care that nil stays nil.
func thrown(err *fault.Error) error {
	if err == nil {
		return nil
	}
	return err
}

// sync brings the mirror up to date, and reports whether it could. During an
// outage it gives up at once, so that what the mirror knows is served promptly.
func (h *Handler) sync(ctx context.Context) bool {
	if !h.Mirror.Connected() {
		return false
	}
	ctx, cancel := h.Mirror.WithTimeout(ctx, syncTime)
	defer cancel()
	return h.Mirror.Sync(ctx) == nil
}

// peer returns a client of another broker. Its calls name the token of their context's caller,
// so that one which only that broker knows to be revoked is refused.
func (h *Handler) peer(addr string) *brokerapi.BrokerClient {
	return brokerapi.NewBrokerClient(rpcserver.Forwarder{Conn: h.Peers.Conn(addr)})
}

// forwardFault is the error of a forwarded call that failed as a whole.
func forwardFault(err error) *fault.Error {
	if refusal, ok := errors.AsType[*fault.Error](err); ok {
		return refusal
	}
	return fault.New(fault.NotOwner, "cannot forward to the broker in charge: %v", err)
}

// persist puts items to try, and shows settle each item's index and answer. It
// tries again those for which settle returns true, for up to the given time.
func persist[Item, Answer any](
	ctx context.Context, patience time.Duration, items []Item, try func([]Item) []Answer, settle func(int, Answer) (again bool),
) {
	left := share[Item]{items: items, places: make([]int, len(items))}
	for i := range items {
		left.places[i] = i
	}
	deadline := time.Now().Add(patience)
	for pause := (backoff.Backoff{}); ; {
		var again share[Item]
		for i, answer := range try(left.items) {
			if settle(left.places[i], answer) {
				again.add(left.places[i], left.items[i])
			}
		}
		if left = again; len(left.items) == 0 || time.Now().After(deadline) || !pause.Wait(ctx) {
			return
		}
	}
}
