package access

import (
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"github.com/quire-mq/quire/internal/backoff"
	"github.com/quire-mq/quire/internal/gen/bookieapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/rpc"
)

const (
	// pollInterval is how often a broker that is disconnected asks the bookies for revocations.
	pollInterval = 500 * time.Millisecond
	// staleTime is how long a broker accepts tokens without news of revocations.
	staleTime = 10 * time.Second
)

// Revocations knows which tokens have been revoked, and whether that knowledge is current.
//
// A broker that is disconnected from the metastore cannot tell an outage from its own isolation, during which tokens
// can still be revoked. So it asks the bookies. A revocation is confirmed only once all bookies but one have it, so a
// broker that hears from two misses none, however many have been added since it was cut off.
type Revocations struct {
	mirror    *meta.Mirror
	staleTime time.Duration

	mu sync.RWMutex
	// reported holds the hashes that bookies have reported as revoked.
	reported map[string]bool
	// askedAt holds, for each bookie's id, when the last call that it answered was made.
	askedAt map[string]time.Time
}

// NewRevocations returns the revocations of a mirror. Poll adds those of the bookies.
func NewRevocations(mirror *meta.Mirror, speedup backoff.Speedup) *Revocations {
	return &Revocations{
		mirror: mirror, staleTime: speedup.ShortenInTests(staleTime),
		reported: make(map[string]bool), askedAt: make(map[string]time.Time),
	}
}

func (r *Revocations) has(token *metaapi.Token) bool {
	r.mu.RLock()
	defer r.mu.RUnlock()
	return token.Revoked || r.reported[token.Hash]
}

// CheckCurrent fails if the broker may have missed a revocation that was confirmed more than staleTime ago.
func (r *Revocations) CheckCurrent() error {
	if r.mirror.Silence() < r.staleTime {
		return nil
	}
	bookies := r.bookies()
	r.mu.RLock()
	defer r.mu.RUnlock()
	heard := 0
	for _, bookie := range bookies {
		if time.Since(r.askedAt[bookie.ID]) < r.staleTime {
			heard++
		}
	}
	if heard > 0 && heard >= min(2, len(bookies)) {
		return nil
	}
	return errors.New("the broker cannot check tokens, because it reaches neither the metastore nor two bookies")
}

// Poll asks the bookies for revocations whenever the broker is disconnected from the metastore, until ctx ends.
func (r *Revocations) Poll(ctx context.Context, pool *rpc.Pool) {
	var calls sync.WaitGroup
	defer calls.Wait()
	// Each bookie has one call at a time, and one that is silent holds up no other.
	var inFlight sync.Map
	for backoff.Sleep(ctx, backoff.UntilTick(pollInterval)) {
		if r.mirror.Connected() {
			continue
		}
		known := r.count()
		for _, bookie := range r.bookies() {
			if _, busy := inFlight.LoadOrStore(bookie.ID, true); !busy {
				calls.Go(func() {
					defer inFlight.Delete(bookie.ID)
					r.ask(ctx, pool.Conn(bookie.Address), bookie.ID, known)
				})
			}
		}
	}
}

// ask takes in a bookie's revocations. The bookie lists none if it has as many as are known here.
func (r *Revocations) ask(ctx context.Context, conn *rpc.Conn, bookie string, known int64) {
	asked := time.Now()
	hashes, err := bookieapi.NewBookieClient(conn).ListRevoked(ctx, bookie, known)
	if err != nil {
		return // The bookie is asked again at the next interval.
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, hash := range hashes {
		r.reported[hash] = true
	}
	r.askedAt[bookie] = asked
}

// bookies returns the bookies that keep revocations. That includes those that were down, which may have returned.
func (r *Revocations) bookies() (bookies []*metaapi.Node) {
	r.mirror.View(func(s *meta.State) { bookies = s.Nodes(metaapi.Role_BOOKIE) })
	return slices.DeleteFunc(bookies, func(bookie *metaapi.Node) bool { return !meta.KeepsRevoked(bookie) })
}

// count returns how many revocations the broker knows of, from the mirror and from bookies.
func (r *Revocations) count() (count int64) {
	r.mirror.View(func(s *meta.State) {
		r.mu.RLock()
		defer r.mu.RUnlock()
		count = int64(len(s.RevokedHashes()))
		for hash := range r.reported {
			if token := s.Token(hash); token == nil || !token.Revoked {
				count++
			}
		}
	})
	return count
}
