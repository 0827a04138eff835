package control

import (
	"context"
	"slices"
	"sync"

	"github.com/quire-mq/quire/internal/backoff"
	"github.com/quire-mq/quire/internal/gen/bookieapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
)

// callHashes bounds the hashes in one call to a bookie, well within a frame.
const callHashes = 1 << 16

// An exchange is the last comparison of a bookie's revoked tokens with the metadata's.
type exchange struct {
	// The metadata has every revocation that the bookie had in this run, as far as this format can record them.
	run    int64
	format int32
	// kept is how many of the metadata's revocations the bookie is known to have. They only grow in number.
	kept int
}

// collected reports whether the metadata has the revocations of a bookie that has been heard from.
func (l *liveness) collected(s *meta.State, bookie *metaapi.Node) bool {
	last := l.exchanges[bookie.ID]
	return !meta.KeepsRevoked(bookie) || last.run == bookie.Run && last.format == s.Format()
}

// shareRevocations keeps the same revoked tokens in the metadata and on every bookie, until ctx
// ends. The bookies' disks outlast a restore, so that is how a revocation does.
func (c *Controller) shareRevocations(ctx context.Context) {
	var calls sync.WaitGroup
	defer calls.Wait()
	// A bookie has one exchange at a time, and one that is silent holds up no other.
	var exchanging sync.Map
	var revoked []string
	for version := int64(-1); backoff.Sleep(ctx, backoff.UntilTick(restTick)); {
		var due []*metaapi.Node
		c.view(func(s *meta.State) {
			if s.Version() != version {
				version, revoked = s.Version(), s.RevokedHashes()
			}
			due = dueExchanges(s, c.liveness, len(revoked))
		})
		for _, bookie := range due {
			if _, busy := exchanging.LoadOrStore(bookie.ID, true); busy {
				continue
			}
			calls.Go(func() {
				defer exchanging.Delete(bookie.ID)
				if err := c.exchangeRevocations(ctx, bookie); err != nil {
					c.logger.Debug("cannot compare revoked tokens with a bookie", append(describe(bookie), "error", err)...)
				}
			})
		}
	}
}

// dueExchanges returns the bookies whose revoked tokens may differ from the metadata's.
func dueExchanges(s *meta.State, live *liveness, revoked int) []*metaapi.Node {
	return slices.DeleteFunc(s.Nodes(metaapi.Role_BOOKIE), func(n *metaapi.Node) bool {
		current := live.collected(s, n) && (!n.Live || live.exchanges[n.ID].kept == revoked)
		return current || !live.present(n.ID) || !meta.KeepsRevoked(n)
	})
}

func (c *Controller) exchangeRevocations(ctx context.Context, bookie *metaapi.Node) error {
	api := bookieapi.NewBookieClient(c.pool.Conn(bookie.Address))
	theirs, err := api.ListRevoked(ctx, bookie.ID, 0)
	if err != nil {
		return err
	}
	done := exchange{run: bookie.Run}
	var ours []string
	var commands []*metaapi.Command
	c.raft.Read(func(s *meta.State) {
		done.format, ours = s.Format(), s.RevokedHashes()
		for _, hash := range theirs {
			if token := s.Token(hash); token == nil || !token.Revoked {
				commands = append(commands, &metaapi.Command{RevokeToken: &metaapi.RevokeToken{Hash: hash}})
			}
		}
	})
	if err := c.propose(ctx, commands...); err != nil {
		return err
	}
	// A bookie that cannot save the others must not hold up a restore.
	defer c.view(func(*meta.State) { c.liveness.exchanges[bookie.ID] = done })

	revoked := len(ours)
	missing := slices.DeleteFunc(ours, func(hash string) bool {
		_, kept := slices.BinarySearch(theirs, hash)
		return kept
	})
	for hashes := range slices.Chunk(missing, callHashes) {
		if err := api.KeepRevoked(ctx, bookie.ID, hashes); err != nil {
			return err
		}
	}
	done.kept = revoked
	return nil
}
