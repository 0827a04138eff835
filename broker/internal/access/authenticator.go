package access

import (
	"context"
	"encoding/hex"
	"log/slog"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/quire-mq/quire/broker/internal/catalog"
	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/internal/authtoken"
	"github.com/quire-mq/quire/internal/backoff"
	"github.com/quire-mq/quire/internal/gen/bookieapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/netserve"
	"github.com/quire-mq/quire/internal/rpc"
	"github.com/quire-mq/quire/internal/rpc/rpcserver"
	"github.com/quire-mq/quire/internal/trust"
)

const (
	// syncSpacing is the least time between the syncs that unknown tokens cause.
	syncSpacing = 100 * time.Millisecond
	// seedInterval is how often a broker checks that the metastore has the admin token.
	seedInterval = time.Second
	// revocationInterval is how often a broker that is disconnected asks the bookies for revocations.
	revocationInterval = 500 * time.Millisecond
)

// An Authenticator finds the token of a call's caller, and knows which tokens are in force.
type Authenticator struct {
	mirror *meta.Mirror
	// credentials is nil without TLS, and then every caller is trusted.
	credentials *trust.Credentials
	logger      *slog.Logger
	metrics     metrics

	// trusted stands in for the token of a caller that needs none.
	trusted *metaapi.Token
	syncs   sharedSync
	// revokedAtBookies holds, as keys, the hashes that bookies have reported as revoked.
	revokedAtBookies sync.Map
}

// NewAuthenticator returns an authenticator. The credentials and the registerer may be nil.
func NewAuthenticator(
	mirror *meta.Mirror, credentials *trust.Credentials, logger *slog.Logger, registerer prometheus.Registerer,
) *Authenticator {
	return &Authenticator{
		mirror: mirror, credentials: credentials, logger: logger, metrics: newMetrics(registerer),
		trusted: &metaapi.Token{Admin: []string{everything}},
		syncs:   sharedSync{lock: make(chan struct{}, 1)},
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

// identifyForwarded is identify for a node's call. A broker that forwards a call has checked its rights
// and rates, but may be disconnected from the metastore, and so not know that the token is revoked.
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
		sure = a.syncFor(ctx, hash)
		token, restoring = a.lookUp(hash)
	}
	switch {
	case token != nil && a.isRevoked(token):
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

// syncFor gives the mirror the chance to learn of a token that was created a
// moment ago. It reports whether one that is still missing is certainly unknown.
func (a *Authenticator) syncFor(ctx context.Context, hash authtoken.Hash) bool {
	if !a.mirror.Connected() {
		return false
	}
	ctx, cancel := a.mirror.WithTimeout(ctx, catalog.SyncTimeout)
	defer cancel()
	if a.isAdmin(hash) {
		return a.proposeAdmin(ctx, hash)
	}
	return a.syncs.do(ctx, func() bool { return catalog.New(a.mirror).Sync(ctx) })
}

// A sharedSync lets callers with unknown tokens share syncs, and spaces
// those out. Each sync is an entry in Raft's log, and anybody can cause one.
type sharedSync struct {
	// lock is held by the caller that is syncing, and guards the rest. It is a channel so that a waiter can give up.
	lock chan struct{}
	// These are when the last sync began, and when the last that succeeded did.
	began, succeeded time.Time
}

// do reports whether a sync that began after this call has succeeded. It runs one if no other caller has.
func (s *sharedSync) do(ctx context.Context, run func() bool) bool {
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
	if !backoff.Sleep(ctx, time.Until(s.began.Add(syncSpacing))) {
		return false
	}
	s.began = time.Now()
	if !run() {
		return false
	}
	s.succeeded = s.began
	return true
}

// SeedAdmin gives the metastore the hash in the broker's admin.sha256 whenever that lacks it, until ctx ends.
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

// recheck is for the end of a wait. It fails if the token has been revoked since identify returned it.
func (a *Authenticator) recheck(token *metaapi.Token) (err error) {
	if token == a.trusted {
		return nil
	}
	a.mirror.View(func(s *meta.State) {
		if a.revokedIn(s, token) {
			err = a.refuseRevoked()
		}
	})
	return err
}

// revokedIn is also true of a token that a restore from backup has taken away.
func (a *Authenticator) revokedIn(s *meta.State, token *metaapi.Token) bool {
	latest := s.Token(token.Hash)
	return latest == nil || a.isRevoked(latest)
}

func (a *Authenticator) isRevoked(token *metaapi.Token) bool {
	_, reported := a.revokedAtBookies.Load(token.Hash)
	return token.Revoked || reported
}

func (a *Authenticator) refuseRevoked() error {
	a.metrics.revokedToken.Inc()
	return fault.New(fault.Unauthenticated, "the token has been revoked")
}

// PollRevocations learns of revocations from the bookies whenever the broker is disconnected from the metastore,
// until ctx ends. A broker cannot tell its own isolation from an outage, so it goes on serving. But if it is only
// isolated, tokens can still be revoked.
func (a *Authenticator) PollRevocations(ctx context.Context, pool *rpc.Pool) {
	var calls sync.WaitGroup
	defer calls.Wait()
	// Each bookie has one call at a time, and one that is silent holds up no other.
	var inFlight sync.Map
	for a.credentials != nil && backoff.Sleep(ctx, backoff.UntilTick(revocationInterval)) {
		if a.mirror.Connected() {
			continue
		}
		var bookies []*metaapi.Node
		var known int64
		a.mirror.View(func(s *meta.State) {
			bookies = s.Nodes(metaapi.Role_BOOKIE)
			known = a.countRevoked(s)
		})
		for _, bookie := range bookies {
			if _, busy := inFlight.LoadOrStore(bookie.ID, true); busy {
				continue
			}
			calls.Go(func() {
				defer inFlight.Delete(bookie.ID)
				// A bookie that does not answer is asked again at the next interval.
				hashes, _ := bookieapi.NewBookieClient(pool.Conn(bookie.Address)).ListRevoked(ctx, bookie.ID, known)
				for _, hash := range hashes {
					a.revokedAtBookies.Store(hash, true)
				}
			})
		}
	}
}

// countRevoked returns how many revocations the broker knows of, from the mirror and from bookies.
func (a *Authenticator) countRevoked(s *meta.State) int64 {
	count := int64(len(s.RevokedHashes()))
	for hash := range a.revokedAtBookies.Range {
		if token := s.Token(hash.(string)); token == nil || !token.Revoked {
			count++
		}
	}
	return count
}
