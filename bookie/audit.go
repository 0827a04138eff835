package bookie

import (
	"context"
	"maps"
	"slices"

	"github.com/quire-mq/quire/internal/backoff"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
)

// An audit compares a starting bookie's disk with the metadata, and reads no entry. A disk that
// has been put back to some moment of its last run looks like one that crashed then. Only what
// the cluster has recorded since can show the difference.
type audit struct {
	*Server
	state *meta.State
	// pending holds the ledgers whose copy here has yet to be checked. One that is not whole
	// may still be recorded so on the word of an earlier run, as when its writer closes it.
	pending map[int64]bool
}

// newAudit reads the metadata, as of the standing or later. A bookie without a record has nothing to check.
func (s *Server) newAudit(ctx context.Context, standing *metaapi.ClusterInfo) (*audit, error) {
	a := &audit{Server: s, state: meta.NewState(), pending: make(map[int64]bool)}
	for standing.Node != nil && a.state.Version() < standing.Version {
		if err := a.refresh(ctx); err != nil {
			return nil, err
		}
	}
	return a, nil
}

func (a *audit) refresh(ctx context.Context) error {
	update, err := meta.Call(ctx, a.meta, func(api *metaapi.MetastoreClient, cluster string) (*metaapi.Update, error) {
		return api.Watch(ctx, cluster, a.state.Version(), int32(meta.HeartbeatInterval.Milliseconds()))
	})
	if err == nil {
		a.state.Merge(update)
	}
	return err
}

// begin checks all that it can at once, in a run that has yet to serve anybody.
func (a *audit) begin(run int64) {
	a.reportStrays()
	sureSince := a.journal.SureSince()
	if sureSince == run {
		// Every copy is to be verified anyway.
		return
	}
	if self := a.state.Node(a.id); self != nil && self.SureSince > sureSince {
		a.fail("unsure_before_run", self.SureSince)
		return
	}
	for l := range a.state.Ledgers() {
		if a.copyOf(l) != nil {
			a.pending[l.ID] = true
		}
	}
	a.check()
}

// finish follows the metadata until every copy has been checked, or ctx ends.
func (a *audit) finish(ctx context.Context) {
	for len(a.pending) > 0 && backoff.Sleep(ctx, meta.HeartbeatInterval) {
		if a.refresh(ctx) == nil {
			a.check()
		}
	}
}

func (a *audit) check() {
	for _, id := range slices.Sorted(maps.Keys(a.pending)) {
		l := a.state.Ledger(id)
		held := a.copyOf(l)
		if held != nil && !held.Whole {
			continue
		}
		if held != nil && a.lacks(l, held) {
			a.fail("ledger", id)
			return
		}
		delete(a.pending, id)
	}
}

// copyOf returns the record of this bookie's copy of a ledger, or nil. The ledger may be nil.
func (a *audit) copyOf(l *metaapi.Ledger) *metaapi.Copy {
	if l == nil {
		return nil
	}
	if i := slices.IndexFunc(l.Copies, func(c *metaapi.Copy) bool { return c.Bookie == a.id }); i >= 0 {
		return l.Copies[i]
	}
	return nil
}

// lacks reports whether the disk has less of a ledger than its whole copy was recorded with.
func (a *audit) lacks(l *metaapi.Ledger, held *metaapi.Copy) bool {
	stored, length := a.journal.Holding(l.ID), l.Extent.Length
	if n := len(l.Lost); n > 0 && l.Lost[n-1].Limit == length {
		length = l.Lost[n-1].First
	}
	if length == 0 || stored.Dropped > held.Stamp {
		// The copy has nothing to hold, or has been deleted since the metadata was read.
		return false
	}
	// A copy that was made again has a stamp that protects it from the tombstone of the last.
	tombstone := a.state.Tombstone(a.id, l.ID)
	return stored.Length < length || tombstone != nil && stored.Stamp < tombstone.Stamp
}

// fail ends the audit. The next heartbeat has the controller verify and repair every copy.
func (a *audit) fail(evidence ...any) {
	a.cfg.Logger.Warn("the disk is older than the metastore knows it to be; unsure of all earlier runs", evidence...)
	clear(a.pending)
	// A journal that cannot save that says so itself, and keeps to it all the same.
	_ = a.journal.DoubtEarlierRuns()
}

// reportStrays names the copies that the metadata has neither a record of nor a tombstone for.
// An older disk brings back those that were deleted since, and the controller deletes them again.
func (a *audit) reportStrays() {
	for _, id := range a.journal.Ledgers() {
		recorded := a.copyOf(a.state.Ledger(id)) != nil || a.state.Tombstone(a.id, id) != nil
		if !recorded && meta.Issued(a.state.Cluster(), id) {
			a.journal.Report(id)
		}
	}
}
