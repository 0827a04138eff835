package access

import (
	"context"
	"slices"
	"strings"

	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/limits"
	"github.com/quire-mq/quire/internal/netserve"
	"github.com/quire-mq/quire/internal/rpc/rpcserver"
)

// A right is what a call takes. Its text completes "the token may not".
type right string

const (
	produce right = "produce to"
	consume right = "consume from"
	admin   right = "administer"
	// see comes with any of the others.
	see right = "see"
)

// everything is the name that only the empty prefix covers.
const everything = ""

// has reports whether a token has a right on the name of a topic or group.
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

// Sees reports whether the client that a call is made or forwarded for has any right on a topic. A node's own
// call has none here, since its errors may be shown to any client, as in a queue's description.
func (g *Guard) Sees(ctx context.Context, topic string) bool {
	caller := netserve.CallerOf(ctx)
	if g.credentials == nil || caller == nil {
		return g.credentials == nil
	}
	hash := caller.Token.Load()
	if caller.Node {
		hash = rpcserver.BearerOf(ctx)
	}
	if hash == nil {
		return false
	}
	token, _ := g.lookUp(*hash)
	return token != nil && has(token, see, topic)
}

func (g *Guard) forbid(t *metaapi.Token, format string, args ...any) error {
	g.metrics.forbidden.Inc()
	return fault.New(fault.Forbidden, "token %q may not "+format, append([]any{t.Name}, args...)...)
}

// require checks a right on a name that the caller gave. kind is "topic" or "group".
func (g *Guard) require(t *metaapi.Token, r right, kind, name string) error {
	if has(t, r, name) {
		return nil
	}
	return g.forbid(t, "%s %s %.*q", r, kind, limits.NameLength, name)
}

// allow identifies the caller, and checks a right on a name.
func (g *Guard) allow(ctx context.Context, r right, kind, name string) (*metaapi.Token, error) {
	t, err := g.identify(ctx)
	if err != nil {
		return nil, err
	}
	return t, g.require(t, r, kind, name)
}

// allowTopics identifies the caller, and checks a right on the topic of each item.
func allowTopics[Item interface{ GetTopic() string }](ctx context.Context, g *Guard, r right, items []Item) (*metaapi.Token, error) {
	t, err := g.identify(ctx)
	for i := 0; err == nil && i < len(items); i++ {
		err = g.require(t, r, "topic", items[i].GetTopic())
	}
	return t, err
}

// allowCluster identifies the caller, and checks a right on every name.
func (g *Guard) allowCluster(ctx context.Context, r right) error {
	t, err := g.identify(ctx)
	if err == nil && !has(t, r, everything) {
		return g.forbid(t, "%s the cluster, which takes a right on '*'", r)
	}
	return err
}

// orZero lets a missing request be checked like an empty one. The handler refuses it.
func orZero[T any](request *T) *T {
	if request == nil {
		return new(T)
	}
	return request
}
