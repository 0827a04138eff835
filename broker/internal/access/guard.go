// Package access decides who may make each call of the public protocol, and how fast.
//
// A connection keeps only the hash of its token, and every call looks that up in
// the mirror, so a revocation needs no list of connections. Rights and rates are
// checked at the broker that the client reached. What that forwards names the token,
// and the next broker checks only that it is still in force. A refusal comes before
// the call has any effect, and names nothing that the caller did not.
package access

import (
	"context"
	"encoding/hex"
	"log/slog"
	"sync"

	"github.com/prometheus/client_golang/prometheus"
	"golang.org/x/sync/semaphore"

	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/internal/authtoken"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/netserve"
	"github.com/quire-mq/quire/internal/rpc/rpcserver"
	"github.com/quire-mq/quire/internal/trust"
)

// A Service is what a Guard stands in front of.
type Service interface {
	brokerapi.Broker
	// WithdrawGroupCall keeps every try of the request's change of a group from being applied.
	WithdrawGroupCall(ctx context.Context, group string) error
}

// A Guard implements the Broker service in front of another implementation. It
// does not embed that, so a new call does not compile until it has a rule here.
type Guard struct {
	next   Service
	mirror *meta.Mirror
	// credentials is nil without TLS, and then everybody is let through.
	credentials *trust.Credentials
	logger      *slog.Logger
	metrics     metrics

	// trusted stands in for the token of a caller that needs none.
	trusted *metaapi.Token
	inquiry inquiry
	meters  meters
	// reported holds, as keys, the hashes that bookies have reported as revoked.
	reported sync.Map
	// holding is the room for writes that wait for their rates.
	holding *semaphore.Weighted
}

var _ brokerapi.Broker = (*Guard)(nil)

// NewGuard returns a guard for next. The credentials and the registerer may be nil.
func NewGuard(
	next Service, mirror *meta.Mirror, credentials *trust.Credentials, logger *slog.Logger, registerer prometheus.Registerer,
) *Guard {
	return &Guard{
		next: next, mirror: mirror, credentials: credentials, logger: logger, metrics: newMetrics(registerer),
		trusted: &metaapi.Token{Admin: []string{""}},
		inquiry: inquiry{turn: make(chan struct{}, 1)},
		meters:  meters{all: make(map[meterKey]meter)},
		holding: semaphore.NewWeighted(holdingBytes),
	}
}

// Present returns a context whose calls are those of a secret's bearer, or of a
// stranger if it is empty. It is for callers that have no Thrift connection.
func Present(ctx context.Context, secret string) context.Context {
	caller := new(netserve.Caller)
	show(caller, secret)
	return netserve.WithCaller(ctx, caller)
}

func show(caller *netserve.Caller, secret string) {
	var hash *[32]byte
	if secret != "" {
		hash = new([32]byte(authtoken.HashOf(secret)))
	}
	caller.Token.Store(hash)
}

// Authenticate ties a token to the connection even if it is refused, so that a
// client which ignores the answer learns the reason from its next call.
func (g *Guard) Authenticate(ctx context.Context, secret string) error {
	if caller := netserve.CallerOf(ctx); caller != nil {
		show(caller, secret)
	}
	if _, err := g.identify(ctx); err != nil {
		return err
	}
	return g.next.Authenticate(ctx, secret)
}

// identify returns the caller's token, if that is in force.
func (g *Guard) identify(ctx context.Context) (*metaapi.Token, error) {
	caller := netserve.CallerOf(ctx)
	if g.credentials == nil {
		return g.trusted, nil
	}
	if caller != nil && caller.Node {
		return g.identifyForwarded(ctx)
	}
	var hash *[32]byte
	if caller != nil {
		hash = caller.Token.Load()
	}
	if hash == nil {
		g.metrics.noToken.Inc()
		return nil, fault.New(fault.Unauthenticated, "the cluster needs a token, and none was given")
	}
	token, err := g.inForce(ctx, *hash)
	if err != nil {
		return nil, err
	}
	if token == nil {
		return nil, fault.New(fault.Unavailable, "the broker does not know the token, and cannot reach the metastore")
	}
	caller.MarkAuthenticated()
	return token, nil
}

// identifyForwarded is identify for a node's call. The broker that forwarded it has checked rights
// and rates, but may be cut off from the metastore, and so not know that the token is revoked.
func (g *Guard) identifyForwarded(ctx context.Context) (*metaapi.Token, error) {
	hash := rpcserver.BearerOf(ctx)
	if hash == nil {
		return g.trusted, nil
	}
	token, err := g.inForce(ctx, *hash)
	if err != nil || token == nil || token == g.trusted {
		return g.trusted, err
	}
	return &metaapi.Token{Hash: token.Hash, Admin: g.trusted.Admin}, nil
}

// inForce returns the token that has a hash, or the reason to refuse it. It returns
// neither if the broker does not know the token and cannot reach the metastore.
func (g *Guard) inForce(ctx context.Context, hash authtoken.Hash) (*metaapi.Token, error) {
	token, restoring := g.lookUp(hash)
	sure := true
	if token == nil && !restoring {
		sure = g.inquire(ctx, hash)
		token, restoring = g.lookUp(hash)
	}
	switch {
	case token != nil && g.isRevoked(token):
		return nil, g.refuseRevoked()
	case restoring:
		return g.duringRestore(hash)
	case token == nil && sure:
		g.metrics.unknownToken.Inc()
		return nil, fault.New(fault.Unauthenticated, "the token is not one of this cluster's")
	}
	return token, nil
}

// lookUp returns the mirror's record of a token, or nil, and whether the mirror is of an unfinished restore.
func (g *Guard) lookUp(hash authtoken.Hash) (token *metaapi.Token, restoring bool) {
	var text [2 * len(hash)]byte
	hex.Encode(text[:], hash[:])
	g.mirror.View(func(s *meta.State) { token, restoring = s.Token(string(text[:])), s.Cluster().Restoring })
	return token, restoring
}

// confirm is for the end of a wait: it fails if the token has been revoked since it was identified.
func (g *Guard) confirm(token *metaapi.Token) (err error) {
	if token == g.trusted {
		return nil
	}
	g.mirror.View(func(s *meta.State) {
		if g.revoked(s, token) {
			err = g.refuseRevoked()
		}
	})
	return err
}

func (g *Guard) refuseRevoked() error {
	g.metrics.revokedToken.Inc()
	return fault.New(fault.Unauthenticated, "the token has been revoked")
}

// revoked is also true of a token that a restore from backup has taken away.
func (g *Guard) revoked(s *meta.State, token *metaapi.Token) bool {
	now := s.Token(token.Hash)
	return now == nil || g.isRevoked(now)
}
