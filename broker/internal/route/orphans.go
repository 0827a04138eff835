package route

// The controller gives out a dead broker's partitions a round at a time. It assigns one that has no owner at once, so a
// broker that is asked for an orphan takes it from the dead owner, and the client need not wait for its round.

import (
	"context"
	"slices"
	"sync"
	"time"

	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
)

// releaseInterval is how often a broker may ask for the release of one orphan.
const releaseInterval = time.Second

// ReleaseIfOrphan hurries a partition to a live broker if its owner is dead, and then returns the error for the call
// that wants it. Otherwise it returns nil.
func (r *Router) ReleaseIfOrphan(ctx context.Context, topic string, key meta.PartitionKey) *fault.Error {
	var claim *metaapi.Claim
	r.Mirror.View(func(s *meta.State) { claim = orphanClaim(s, key) })
	if claim == nil || !r.Mirror.Connected() {
		return nil
	}
	r.releases.ask(ctx, r.Mirror, claim)
	return fault.New(fault.NotOwner, "the owner of partition %d of %s has died", key.Partition, topic)
}

// orphanClaim returns the claim to a partition if its owner is dead and another broker could take it. Otherwise it
// returns nil.
func orphanClaim(s *meta.State, key meta.PartitionKey) *metaapi.Claim {
	p := s.Partition(key)
	if p == nil || !s.IsOrphan(p) || !slices.ContainsFunc(s.Nodes(metaapi.Role_BROKER), meta.TakesPartitions) {
		return nil
	}
	return &metaapi.Claim{Topic: p.Topic, Partition: p.ID, Epoch: p.Epoch}
}

// releases remembers the claims whose release has been asked for lately. It is safe for concurrent use.
type releases struct {
	mu    sync.Mutex
	since time.Time
	asked map[metaapi.Claim]bool
}

// ask asks the metastore to end a claim and leave its partition without an owner. It does not wait.
func (r *releases) ask(ctx context.Context, mirror *meta.Mirror, claim *metaapi.Claim) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if time.Since(r.since) > releaseInterval {
		r.since, r.asked = time.Now(), make(map[metaapi.Claim]bool)
	}
	if !r.asked[*claim] {
		r.asked[*claim] = true
		// The call that asked is refused at once, and its context may end before the command is sent.
		mirror.Submit(context.WithoutCancel(ctx), &metaapi.Command{Assign: &metaapi.Assign{Claim: claim}})
	}
}
