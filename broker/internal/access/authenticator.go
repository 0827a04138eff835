package access

import (
	"context"
	"encoding/hex"
	"log/slog"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/quire-mq/quire/broker/internal/catalog"
	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/internal/authtoken"
	"github.com/quire-mq/quire/internal/backoff"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/netserve"
	"github.com/quire-mq/quire/internal/rpc/rpcserver"
	"github.com/quire-mq/quire/internal/trust"
)

const (
	// refreshSpacing is the least time between the refreshes that unknown tokens cause.
	refreshSpacing = 100 * time.Millisecond
	// seedInterval is how often a broker checks that the metastore has the admin token.
	seedInterval = time.Second
)

// An Authenticator finds the token of a call's caller, and knows which tokens are in force.
type Authenticator struct {
	mirror *meta.Mirror
	// credentials is nil without TLS, and then every caller is trusted.
	credentials *trust.Credentials
	logger      *slog.Logger
	metrics     metrics

	// trusted stands in for the token of a caller that needs none.
	trusted   *metaapi.Token
	refreshes sharedRefresh
	revoked   *Revocations
}

// NewAuthenticator returns an authenticator. The credentials and the registerer may be nil.
func NewAuthenticator(
	revoked *Revocations, credentials *trust.Credentials, logger *slog.Logger, registerer prometheus.Registerer,
) *Authenticator {
	return &Authenticator{
		mirror: revoked.mirror, revoked: revoked, credentials: credentials, logger: logger, metrics: newMetrics(registerer),
		trusted:   &metaapi.Token{Admin: []string{everything}},
		refreshes: sharedRefresh{lock: make(chan struct{}, 1)},
	}
}

// identify returns the caller's token, if that is in force.
func (a *Authenticator) identify(ctx context.Context) (*metaapi.Token, error) {
	if a.credentials == nil {
		return a.trusted, nil
	}
	caller := netserve.CallerOf(ctx)
	hash := clientHash(ctx, caller)
	if caller != nil && caller.Node {
		return a.identifyForwarded(ctx, hash)
	}
	if hash == nil {
		a.metrics.noToken.Inc()
		return nil, fault.New(fault.Unauthenticated, "the cluster needs a token, and none was given")
	}
	token, err := a.inForce(ctx, *hash)
	if err != nil {
		return nil, err
	}
	if token == nil {
		return nil, fault.New(fault.Unavailable, "the broker does not know the token, and cannot reach the metastore")
	}
	if err := a.revoked.CheckCurrent(); err != nil {
		return nil, fault.New(fault.Unavailable, "%v", err)
	}
	caller.MarkAuthenticated()
	return token, nil
}

// clientHash returns the hash of the token that a call is made or forwarded with, or nil.
func clientHash(ctx context.Context, caller *netserve.Caller) *[32]byte {
	switch {
	case caller == nil:
		return nil
	case caller.Node:
		return rpcserver.BearerOf(ctx)
	}
	return caller.Token.Load()
}

// identifyForwarded is identify for a node's call. It checks only that the token is in force. The forwarding broker has
// checked rights and rates, but if it is disconnected it may have missed a revocation.
func (a *Authenticator) identifyForwarded(ctx context.Context, hash *[32]byte) (*metaapi.Token, error) {
	if hash == nil {
		return a.trusted, nil
	}
	token, err := a.inForce(ctx, *hash)
	if err != nil || token == nil || token == a.trusted {
		return a.trusted, err
	}
	// The hash is kept so that a revocation still ends a long poll.
	return &metaapi.Token{Hash: token.Hash, Admin: a.trusted.Admin}, nil
}

// inForce returns the token that has a hash, or the reason to refuse it. It returns
// neither if the broker does not know the token and cannot reach the metastore.
func (a *Authenticator) inForce(ctx context.Context, hash authtoken.Hash) (*metaapi.Token, error) {
	token, restoring := a.lookUp(hash)
	sure := true
	if token == nil && !restoring {
		sure = a.refreshFor(ctx, hash)
		token, restoring = a.lookUp(hash)
	}
	switch {
	case token != nil && a.revoked.has(token):
		return nil, a.refuseRevoked()
	case restoring && a.isAdmin(hash):
		// The admin gets in because a restore may need an operator to forget a bookie.
		return a.trusted, nil
	case restoring:
		// The bookies have yet to say which tokens were revoked after the backup.
		return nil, fault.New(fault.Unavailable, "the metastore is being restored; until then only the admin token works")
	case token == nil && sure:
		a.metrics.unknownToken.Inc()
		return nil, fault.New(fault.Unauthenticated, "the token is not one of this cluster's")
	}
	return token, nil
}

// lookUp returns the mirror's record of a token, or nil, and whether the mirror is of an unfinished restore.
func (a *Authenticator) lookUp(hash authtoken.Hash) (token *metaapi.Token, restoring bool) {
	var text [2 * len(hash)]byte
	hex.Encode(text[:], hash[:])
	a.mirror.View(func(s *meta.State) { token, restoring = s.Token(string(text[:])), s.Cluster().Restoring })
	return token, restoring
}

// CanSee reports whether the client that a call is made or forwarded for has any right on a topic. A node's
// own call has none here, since its errors may be shown to any client, as in a queue's description.
func (a *Authenticator) CanSee(ctx context.Context, topic string) bool {
	if a.credentials == nil {
		return true
	}
	hash := clientHash(ctx, netserve.CallerOf(ctx))
	if hash == nil {
		return false
	}
	token, _ := a.lookUp(*hash)
	return token != nil && has(token, see, topic)
}

// refreshFor gives the mirror the chance to learn of a token that was created a moment ago. It reports whether a token
// that is still missing is certainly unknown.
func (a *Authenticator) refreshFor(ctx context.Context, hash authtoken.Hash) bool {
	if !a.mirror.Connected() {
		return false
	}
	ctx, cancel := a.mirror.WithTimeout(ctx, catalog.RefreshTimeout)
	defer cancel()
	if a.isAdmin(hash) {
		return a.proposeAdmin(ctx, hash)
	}
	return a.refreshes.do(ctx, func() bool { return catalog.New(a.mirror).Refresh(ctx) })
}

// A sharedRefresh lets callers with unknown tokens share refreshes, and spaces
// those out. Each refresh is an entry in Raft's log, and anybody can cause one.
type sharedRefresh struct {
	// lock is held by the caller that is refreshing, and guards the rest. It is a channel so that a waiter can give up.
	lock chan struct{}
	// These are when the last refresh began, and when the last that succeeded did.
	began, succeeded time.Time
}

// do reports whether a refresh that began after this call has succeeded. It runs one if no other caller has.
func (s *sharedRefresh) do(ctx context.Context, run func() bool) bool {
	arrived := time.Now()
	select {
	case s.lock <- struct{}{}:
		defer func() { <-s.lock }()
	case <-ctx.Done():
		return false
	}
	if s.succeeded.After(arrived) {
		return true
	}
	if !backoff.Sleep(ctx, time.Until(s.began.Add(refreshSpacing))) {
		return false
	}
	s.began = time.Now()
	if !run() {
		return false
	}
	s.succeeded = s.began
	return true
}

// SeedAdmin proposes the hash in the broker's admin.sha256 whenever the metastore lacks it, until ctx ends.
func (a *Authenticator) SeedAdmin(ctx context.Context) {
	for a.credentials != nil && backoff.Sleep(ctx, backoff.UntilTick(seedInterval)) {
		hash, ok := a.credentials.AdminHash()
		if token, restoring := a.lookUp(hash); ok && token == nil && !restoring && a.mirror.Connected() {
			a.proposeAdmin(ctx, hash)
		}
	}
}

func (a *Authenticator) isAdmin(hash authtoken.Hash) bool {
	adminHash, ok := a.credentials.AdminHash()
	return ok && adminHash == hash
}

func (a *Authenticator) proposeAdmin(ctx context.Context, hash authtoken.Hash) bool {
	_, err := a.mirror.Propose(ctx, &metaapi.Command{SeedAdmin: &metaapi.SeedAdmin{Hash: hex.EncodeToString(hash[:])}})
	if err == nil {
		a.logger.Info("took the admin token from admin.sha256")
	}
	return err == nil
}

// recheck is for the end of a wait. It fails if the token may have been revoked since identify returned it.
func (a *Authenticator) recheck(token *metaapi.Token) error {
	if token == a.trusted {
		return nil
	}
	var revoked bool
	a.mirror.View(func(s *meta.State) { revoked = a.revokedIn(s, token) })
	if revoked {
		return a.refuseRevoked()
	}
	if err := a.revoked.CheckCurrent(); err != nil {
		return fault.New(fault.Unavailable, "%v", err)
	}
	return nil
}

// revokedIn reports whether a token has been revoked, or removed by a restore from backup.
func (a *Authenticator) revokedIn(s *meta.State, token *metaapi.Token) bool {
	latest := s.Token(token.Hash)
	return latest == nil || a.revoked.has(latest)
}

func (a *Authenticator) refuseRevoked() error {
	a.metrics.revokedToken.Inc()
	return fault.New(fault.Unauthenticated, "the token has been revoked")
}
