package control

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/quire-mq/quire/internal/backoff"
	"github.com/quire-mq/quire/internal/gen/bookieapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
)

// restoreWait gives bookies that are newer than a backup a chance to report too.
const restoreWait = 5 * meta.HeartbeatInterval

// Restoring reports whether the metadata is from a backup whose era has yet to begin.
func (c *Controller) Restoring() (restoring bool) {
	c.raft.Read(func(s *meta.State) { restoring = s.Cluster().Restoring })
	return restoring
}

// finishRestore returns once the cluster is not restoring, or ctx ends. It waits to hear from every bookie, because the
// same backup may have been restored before, and only the bookies and brokers can tell which eras have been used.
func (c *Controller) finishRestore(ctx context.Context) {
	began := time.Now()
	for c.Restoring() && backoff.Sleep(ctx, tick) {
		// Whatever fails is tried again at the next tick.
		_, _, _ = c.markDead(ctx), c.membership.reconfigure(ctx), c.membership.upgrade(ctx)
		var era int64
		var silent []string
		c.view(func(v view) { era, silent = nextEra(v, c.revocations.exchanges) })
		if len(silent) == 0 && time.Since(began) >= restoreWait &&
			c.apply(ctx, &metaapi.Command{BeginEra: &metaapi.BeginEra{Era: era}}) == nil {
			c.cfg.Logger.Info("the restore is complete", "era", era)
		}
	}
}

// nextEra returns the era after all that any node has seen. It also returns the addresses of the bookies that have not
// been heard from, or whose revoked tokens have not been collected.
func nextEra(v view, last exchanges) (era int64, silent []string) {
	era = meta.Era(v.Cluster().Sequence)
	for _, bookie := range v.Nodes(metaapi.Role_BOOKIE) {
		if beat := v.live.Last(bookie.ID); beat != nil && last.collected(v, beat.Node) {
			era = max(era, beat.Era)
		} else {
			silent = append(silent, bookie.Address)
		}
	}
	// A broker may have seen an era begin that ended before any bookie heard of it.
	for beat := range v.live.All() {
		era = max(era, meta.Era(beat.Applied))
	}
	return era + 1, silent
}

// revocations keeps the same revoked tokens in the metadata and on every bookie. The bookies' disks outlast a restore,
// so that is how a revocation does.
type revocations struct {
	*leader
	// exchanges is guarded by the leader's lock.
	exchanges exchanges
}

// exchanges holds the last exchange with each bookie, by id.
type exchanges map[string]exchange

// maxCallHashes bounds the hashes in one call to a bookie, well within a frame.
const maxCallHashes = 1 << 16

// An exchange is the last comparison of a bookie's revoked tokens with the metadata's.
type exchange struct {
	// The metadata has every revocation that the bookie had in this run, as far as this format can record them.
	run    int64
	format int32
	// kept is how many of the metadata's revocations the bookie is known to have. They only grow in number.
	kept int
}

// collected reports whether the metadata has a bookie's revocations.
func (e exchanges) collected(v view, bookie *metaapi.Node) bool {
	last := e[bookie.ID]
	return !meta.KeepsRevoked(bookie) || last.run == bookie.Run && last.format == v.Format()
}

func (r *revocations) run(ctx context.Context) {
	var calls sync.WaitGroup
	defer calls.Wait()
	// A bookie has one exchange at a time, and one that is silent holds up no other.
	var exchanging sync.Map
	var revoked int
	for version := int64(-1); backoff.Sleep(ctx, backoff.UntilTick(idleTick)); {
		var due []*metaapi.Node
		r.view(func(v view) {
			if v.Version() != version {
				version, revoked = v.Version(), len(v.RevokedHashes())
			}
			maps.DeleteFunc(r.exchanges, func(id string, _ exchange) bool { return v.live.Last(id) == nil })
			due = r.due(v, revoked)
		})
		for _, bookie := range due {
			if _, busy := exchanging.LoadOrStore(bookie.ID, true); busy {
				continue
			}
			calls.Go(func() {
				defer exchanging.Delete(bookie.ID)
				if err := r.exchangeWith(ctx, bookie); err != nil {
					r.cfg.Logger.Debug("cannot compare revoked tokens with a bookie", logAttrs(bookie, "error", err)...)
				}
			})
		}
	}
}

// due returns the bookies whose revoked tokens may differ from the metadata's, of which there are so many.
func (r *revocations) due(v view, revoked int) []*metaapi.Node {
	return slices.DeleteFunc(v.Nodes(metaapi.Role_BOOKIE), func(n *metaapi.Node) bool {
		current := r.exchanges.collected(v, n) && (!n.Live || r.exchanges[n.ID].kept == revoked)
		return current || !v.live.Connected(n.ID) || !meta.KeepsRevoked(n)
	})
}

// exchangeWith revokes the tokens that a bookie has as revoked, and then gives the bookie those that it lacks.
func (r *revocations) exchangeWith(ctx context.Context, bookie *metaapi.Node) error {
	api := bookieapi.NewBookieClient(r.cfg.Pool.Conn(bookie.Address))
	theirs, err := api.ListRevoked(ctx, bookie.ID, 0)
	if err != nil {
		return err
	}
	done := exchange{run: bookie.Run}
	var ours []string
	var commands []*metaapi.Command
	r.raft.Read(func(s *meta.State) {
		done.format, ours = s.Format(), s.RevokedHashes()
		for _, hash := range theirs {
			if token := s.Token(hash); token == nil || !token.Revoked {
				commands = append(commands, &metaapi.Command{RevokeToken: &metaapi.RevokeToken{Hash: hash}})
			}
		}
	})
	if err := r.propose(ctx, commands...); err != nil {
		return err
	}
	// The exchange counts even if the rest fails, so that a bookie that cannot save hashes does not hold up a restore.
	defer r.view(func(view) { r.exchanges[bookie.ID] = done })

	revoked := len(ours)
	missing := slices.DeleteFunc(ours, func(hash string) bool {
		_, kept := slices.BinarySearch(theirs, hash)
		return kept
	})
	for hashes := range slices.Chunk(missing, maxCallHashes) {
		if err := api.KeepRevoked(ctx, bookie.ID, hashes); err != nil {
			return err
		}
	}
	done.kept = revoked
	return nil
}
