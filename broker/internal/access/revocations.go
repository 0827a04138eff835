package access

import (
	"context"
	"sync"
	"time"

	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/internal/authtoken"
	"github.com/quire-mq/quire/internal/backoff"
	"github.com/quire-mq/quire/internal/gen/bookieapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/rpc"
)

// askInterval is how often a broker without the metastore asks the bookies for revocations.
const askInterval = 500 * time.Millisecond

func (g *Guard) isRevoked(token *metaapi.Token) bool {
	_, reported := g.reported.Load(token.Hash)
	return token.Revoked || reported
}

// duringRestore judges a token while the bookies have yet to say which were revoked after the
// backup. Only the one in admin.sha256 gets in, since an operator may have to forget a bookie.
func (g *Guard) duringRestore(hash authtoken.Hash) (*metaapi.Token, error) {
	if admin, ok := g.credentials.AdminHash(); ok && admin == hash {
		return g.trusted, nil
	}
	return nil, fault.New(fault.Unavailable, "the metastore is being restored; until then only the admin token works")
}

// FollowBookies learns of revocations from the bookies whenever the metastore is out of reach,
// until ctx ends. A broker cannot tell its own isolation from an outage, so it goes on serving;
// but if it is only isolated, tokens can still be revoked.
func (g *Guard) FollowBookies(ctx context.Context, pool *rpc.Pool) {
	if g.credentials == nil {
		return
	}
	var calls sync.WaitGroup
	defer calls.Wait()
	// A bookie has one call at a time, and one that is silent holds up no other.
	var asking sync.Map
	for backoff.Sleep(ctx, backoff.UntilTick(askInterval)) {
		if g.mirror.Connected() {
			continue
		}
		var bookies []*metaapi.Node
		var known int64
		g.mirror.View(func(s *meta.State) { bookies, known = s.Nodes(metaapi.Role_BOOKIE), g.countRevoked(s) })
		for _, bookie := range bookies {
			if _, busy := asking.LoadOrStore(bookie.ID, true); busy {
				continue
			}
			calls.Go(func() {
				defer asking.Delete(bookie.ID)
				// A bookie that does not answer has nothing to tell.
				hashes, _ := bookieapi.NewBookieClient(pool.Conn(bookie.Address)).ListRevoked(ctx, bookie.ID, known)
				for _, hash := range hashes {
					g.reported.Store(hash, true)
				}
			})
		}
	}
}

// countRevoked returns how many revocations the broker knows of, from the mirror and from bookies.
func (g *Guard) countRevoked(s *meta.State) int64 {
	count := int64(len(s.RevokedHashes()))
	for hash := range g.reported.Range {
		if token := s.Token(hash.(string)); token == nil || !token.Revoked {
			count++
		}
	}
	return count
}
