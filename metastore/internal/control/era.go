package control

import (
	"context"
	"time"

	"github.com/quire-mq/quire/internal/backoff"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
)

// gatherTime gives bookies that are newer than a backup a chance to report too.
const gatherTime = 5 * meta.HeartbeatInterval

// Restoring reports whether the metadata is from a backup whose era has yet to begin.
func (c *Controller) Restoring() (restoring bool) {
	c.raft.Read(func(s *meta.State) { restoring = s.Cluster().Restoring })
	return restoring
}

// finishRestore returns once the cluster is not restoring, or ctx ends. The same
// backup may have been restored before, and only the bookies and the brokers can tell.
func (c *Controller) finishRestore(ctx context.Context) {
	for began := time.Now(); c.Restoring() && backoff.Sleep(ctx, tick); {
		// Whatever fails is tried again at the next tick.
		_, _, _ = c.judge(ctx), c.regroup(ctx), c.upgrade(ctx)
		var era int64
		var silent []string
		c.view(func(s *meta.State) { era, silent = nextEra(s, c.liveness) })
		if len(silent) == 0 && time.Since(began) >= gatherTime &&
			c.command(ctx, &metaapi.Command{BeginEra: &metaapi.BeginEra{Era: era}}) == nil {
			c.logger.Info("the restore is complete", "era", era)
		}
	}
}

// nextEra returns the era after all that have been heard of, and the addresses
// of the bookies that have not been heard from, or whose revoked tokens have not.
func nextEra(s *meta.State, live *liveness) (era int64, silent []string) {
	era = meta.Era(s.Cluster().Sequence)
	for _, bookie := range s.Nodes(metaapi.Role_BOOKIE) {
		if p := live.pulses[bookie.ID]; p != nil && live.collected(s, p.node) {
			era = max(era, p.era)
		} else {
			silent = append(silent, bookie.Address)
		}
	}
	// A broker may have seen an era begin that ended before any bookie heard of it.
	for _, p := range live.pulses {
		era = max(era, meta.Era(p.applied))
	}
	return era + 1, silent
}
