// Package access decides who may make each call, and how fast. Every protocol reaches the services through its Guard.
//
// A connection keeps only the hash of its token, and every call looks the hash up in the mirror, so a revocation needs
// no list of connections. Rights and rates are checked at the broker that the client reached. A forwarded call names
// the token, and the next broker checks only that it is still in force. A refusal comes before the call has any effect,
// and reveals no name that the caller did not give.
package access

import (
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/quire-mq/quire/broker/internal/catalog"
	"github.com/quire-mq/quire/broker/internal/cluster"
	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/broker/internal/group"
	"github.com/quire-mq/quire/broker/internal/messages"
	"github.com/quire-mq/quire/broker/internal/queue"
	"github.com/quire-mq/quire/broker/internal/route"
	"github.com/quire-mq/quire/broker/internal/tokens"
	"github.com/quire-mq/quire/broker/internal/topics"
	"github.com/quire-mq/quire/broker/internal/txn"
	"github.com/quire-mq/quire/internal/authtoken"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/limits"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/netserve"
)

// Services are what a Guard stands in front of.
type Services struct {
	Topics   *topics.Service
	Messages *messages.Service
	Groups   *group.Service
	Queues   *queue.Service
	Cluster  *cluster.Service
	Tokens   *tokens.Service

	Transactions *txn.Service
}

// A Guard has a method for each call, which checks the call's rule and then passes it to its
// service. It gives no other way to the services, so a call without a rule cannot be served.
type Guard struct {
	next   Services
	auth   *Authenticator
	rates  *rateLimiter
	mirror *meta.Mirror
}

// NewGuard returns a guard for the services.
func NewGuard(auth *Authenticator, next Services) *Guard {
	return &Guard{next: next, auth: auth, rates: newRateLimiter(auth), mirror: auth.mirror}
}

// SetToken sets the token for a caller's later calls. An empty secret leaves the caller unauthenticated.
func SetToken(caller *netserve.Caller, secret string) {
	var hash *[32]byte
	if secret != "" {
		hash = new([32]byte(authtoken.HashOf(secret)))
	}
	caller.Token.Store(hash)
}

// WithToken is SetToken for a protocol that sends the secret with each request.
func WithToken(ctx context.Context, secret string) context.Context {
	caller := new(netserve.Caller)
	SetToken(caller, secret)
	return netserve.WithCaller(ctx, caller)
}

// WithCall returns the context for a change that came with a Call, which lets it be retried safely. call may be nil.
func WithCall(ctx context.Context, call *brokerapi.Call) context.Context {
	return catalog.WithCall(ctx, call)
}

// CheckToken refuses a caller whose token is not in force.
func (g *Guard) CheckToken(ctx context.Context) error {
	_, err := g.auth.identify(ctx)
	return err
}

// A right is what a call needs. Its text completes "the token may not".
type right string

const (
	produce right = "produce to"
	consume right = "consume from"
	admin   right = "administer"
	// A token may see any name on which it has one of the other rights.
	see right = "see"
)

// everything stands for all names: only a right on the empty prefix, which users write as '*', covers it.
const everything = ""

// has reports whether a token has a right on the name of a topic, group or queue.
func has(t *metaapi.Token, r right, name string) bool {
	return covers(t.AdminNames, t.Admin, name) ||
		(r == produce || r == see) && covers(t.ProduceNames, t.Produce, name) ||
		(r == consume || r == see) && covers(t.ConsumeNames, t.Consume, name)
}

func covers(names, prefixes []string, name string) bool {
	for _, prefix := range prefixes {
		if strings.HasPrefix(name, prefix) {
			return true
		}
	}
	return slices.Contains(names, name)
}

// selection selects the names of a page for which has is true. A nil page is the whole list.
func selection(t *metaapi.Token, r right, page *brokerapi.ListPage) catalog.Selection {
	s := catalog.Selection{ListPage: *orZero(page), Names: t.AdminNames, Prefixes: t.Admin}
	if r == produce || r == see {
		s.Names, s.Prefixes = slices.Concat(s.Names, t.ProduceNames), slices.Concat(s.Prefixes, t.Produce)
	}
	if r == consume || r == see {
		s.Names, s.Prefixes = slices.Concat(s.Names, t.ConsumeNames), slices.Concat(s.Prefixes, t.Consume)
	}
	return s
}

// A need is a right on a name that the caller gave.
type need struct {
	right right
	// kind is "topic", "group", "queue" or "transactional id".
	kind, name string
}

func (r right) onTopic(name string) need { return need{r, "topic", name} }
func (r right) onGroup(name string) need { return need{r, "group", name} }
func (r right) onQueue(name string) need { return need{r, "queue", name} }

// allow returns the caller's token, if that is in force and meets every need.
func (g *Guard) allow(ctx context.Context, needs ...need) (*metaapi.Token, error) {
	t, err := g.auth.identify(ctx)
	for i := 0; err == nil && i < len(needs); i++ {
		err = g.require(t, needs[i])
	}
	return t, err
}

// allowTopics is allow for a right on the topic of each item.
func allowTopics[T route.PartitionRef](ctx context.Context, g *Guard, r right, items []T) (*metaapi.Token, error) {
	t, err := g.auth.identify(ctx)
	for i := 0; err == nil && i < len(items); i++ {
		err = g.require(t, r.onTopic(items[i].GetTopic()))
	}
	return t, err
}

// allowCluster is allow for a right on every name.
func (g *Guard) allowCluster(ctx context.Context, r right) error {
	t, err := g.auth.identify(ctx)
	if err == nil && !has(t, r, everything) {
		return g.forbid(t, "%s the cluster, which takes a right on '*'", r)
	}
	return err
}

func (g *Guard) require(t *metaapi.Token, n need) error {
	if has(t, n.right, n.name) {
		return nil
	}
	return g.forbid(t, "%s %s %.*q", n.right, n.kind, limits.NameLength, n.name)
}

func (g *Guard) forbid(t *metaapi.Token, format string, args ...any) error {
	g.auth.metrics.forbidden.Inc()
	return fault.New(fault.Forbidden, "token %q may not %s", t.Name, fmt.Sprintf(format, args...))
}

// orZero lets a missing request be checked like an empty one. Its service then refuses it.
func orZero[T any](request *T) *T {
	if request == nil {
		return new(T)
	}
	return request
}

// metrics have no label for the token, since there is no bound on the number of tokens.
type metrics struct {
	noToken, unknownToken, revokedToken, forbidden, overRate prometheus.Counter
	produceWait, consumeWait                                 prometheus.Counter
}

func newMetrics(registerer prometheus.Registerer) metrics {
	factory := promauto.With(registerer)
	denied := factory.NewCounterVec(prometheus.CounterOpts{
		Name: "quire_broker_denied_calls_total",
		Help: "Calls refused because of the caller's token, by reason.",
	}, []string{"reason"})
	throttled := factory.NewCounterVec(prometheus.CounterOpts{
		Name: "quire_broker_throttled_seconds_total",
		Help: "Time that calls have waited for their tokens' rates, by direction.",
	}, []string{"direction"})
	return metrics{
		noToken:      denied.WithLabelValues("no_token"),
		unknownToken: denied.WithLabelValues("unknown_token"),
		revokedToken: denied.WithLabelValues("revoked_token"),
		forbidden:    denied.WithLabelValues("forbidden"),
		overRate:     denied.WithLabelValues("over_rate"),
		produceWait:  throttled.WithLabelValues("produce"),
		consumeWait:  throttled.WithLabelValues("consume"),
	}
}
