package bookie

// This file has what a bookie does before it serves. It makes sure that no other process is running as this bookie,
// takes a run, and checks that its disk has not been rolled back.

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"path/filepath"
	"syscall"
	"time"

	"github.com/quire-mq/quire/internal/backoff"
	"github.com/quire-mq/quire/internal/disk"
	"github.com/quire-mq/quire/internal/gen/bookieapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
)

const (
	// duplicateProbeTime is how long a process at the bookie's recorded address has to answer.
	duplicateProbeTime = time.Second
	// duplicateFile is left in a directory that was refused as a copy. It holds the other process's address.
	duplicateFile   = "duplicate"
	duplicateAdvice = "empty it to join as a new bookie, or to keep this copy, " +
		"stop the other process and remove the file " + duplicateFile
)

// join binds the disk to the cluster and takes a run. The caller finishes the check that it returns.
func (m *membership) join(ctx context.Context) (*rollbackCheck, error) {
	info, err := m.ruleOutDuplicate(ctx)
	if err != nil {
		return nil, err
	}
	check := &rollbackCheck{Server: m.Server, state: meta.NewState()}
	// A bookie that the metastore has no record of has nothing to check.
	for info.Node != nil && check.state.Version() < info.Version {
		if err := check.refresh(ctx); err != nil {
			return nil, err
		}
	}
	run, err := m.beginRun(info)
	if err != nil {
		return nil, err
	}
	check.begin(run) //mutant:audit-at-start
	// A write set may name the run before the heartbeat that records it is answered, so serving begins now.
	m.run.Store(run)
	return check, nil
}

// ruleOutDuplicate returns what the metastore knows of the bookie, once no other process is running under its id from a
// copy of its directory. A new run would evict that process, and lose the entries that only it holds.
func (m *membership) ruleOutDuplicate(ctx context.Context) (*metaapi.ClusterInfo, error) {
	if addr, err := disk.ReadFile(m.cfg.Env.FS, filepath.Join(m.cfg.Dir, duplicateFile)); err == nil {
		return nil, fmt.Errorf("is a copy of the one that bookie %s was using at %s; %s", m.id, addr, duplicateAdvice)
	} else if !errors.Is(err, fs.ErrNotExist) {
		return nil, err
	}
	defer m.duplicate.Store(nil)
	for {
		info, err := callUntilAnswered(ctx, m, func(ctx context.Context) (*metaapi.ClusterInfo, error) {
			return m.meta.ClusterInfo(ctx, m.id)
		})
		if err != nil || info.Node == nil || info.Node.Leaving {
			return info, err
		}
		last := info.Node
		probeCtx, cancel := context.WithTimeout(ctx, duplicateProbeTime)
		_, err = bookieapi.NewBookieClient(m.pool.Conn(last.Address)).Probe(probeCtx, m.id, nil)
		cancel()
		if err == nil {
			return nil, m.refuseDuplicate(last.Address)
		}
		// A refusal comes from another bookie, or from this process, which has no run yet.
		_, refused := errors.AsType[*bookieapi.BookieError](err)
		if refused || errors.Is(err, syscall.ECONNREFUSED) || !last.Live {
			return info, nil
		}
		// If that process has ended, the controller will soon say so.
		reason := fmt.Errorf("the metastore still has bookie %s as live at %s, which does not answer", m.id, last.Address)
		if m.duplicate.Swap(&reason) == nil {
			m.cfg.Logger.Warn("waiting for the last run to end", "reason", reason, "error", err)
		}
		if !backoff.Sleep(ctx, meta.HeartbeatInterval) {
			return nil, ctx.Err()
		}
	}
}

// refuseDuplicate returns why the directory is refused, and leaves a file so that it stays refused. Otherwise a
// supervisor would restart it again and again, until it met a restart of the other process and took its place.
func (m *membership) refuseDuplicate(addr string) error {
	if err := disk.Replace(m.cfg.Env.FS, filepath.Join(m.cfg.Dir, duplicateFile), []byte(addr)); err != nil {
		m.cfg.Logger.Warn("cannot mark the directory as a copy", "error", err)
	}
	return fmt.Errorf("is a copy of that of bookie %s, which is already running at %s; %s", m.id, addr, duplicateAdvice)
}

func (m *membership) beginRun(info *metaapi.ClusterInfo) (int64, error) {
	if identity := m.dir.Identity; identity.Cluster == "" {
		identity.Cluster = info.Cluster
		if err := m.dir.Save(identity); err != nil {
			return 0, err
		}
	}
	var recorded int64
	if last := info.Node; last != nil {
		recorded = last.Run
		if last.ReadOnly != "" || last.Offline != "" {
			m.journal.Runs.NoteDiskTrouble()
		}
	}
	if err := m.journal.Runs.EnterEra(meta.Era(info.Version)); err != nil {
		return 0, err
	}
	return m.journal.Runs.Begin(recorded)
}

// A rollbackCheck compares a starting bookie's disk with the metadata, without reading any entry. A disk that was put
// back to some moment of its last run looks like one that crashed at that moment. Only what the cluster has recorded
// since can show the difference. One goroutine uses it at a time.
type rollbackCheck struct {
	*Server
	state *meta.State
	// pending has the ledgers whose copy here is still to be checked. A copy that is not yet recorded as whole may become
	// so because of what an earlier run confirmed, as when the ledger's writer closes it.
	pending []int64
}

// begin checks all that it can at once, before the run serves any call.
func (c *rollbackCheck) begin(run int64) {
	c.reportOrphans()
	sureSince := c.journal.History().SureSince()
	if sureSince == run {
		return // Every copy is to be verified anyway.
	}
	if self := c.state.Node(c.id); self != nil && self.SureSince > sureSince {
		c.rolledBack("unsure_before_run", self.SureSince)
		return
	}
	for l := range c.state.Ledgers() {
		if !c.check(l) {
			return
		}
	}
}

// finish follows the metadata until every copy has been checked, or ctx ends.
func (c *rollbackCheck) finish(ctx context.Context) {
	for len(c.pending) > 0 && backoff.Sleep(ctx, meta.HeartbeatInterval) {
		checked := c.state.Version()
		if c.refresh(ctx) == nil && c.state.Version() != checked {
			c.checkPending()
		}
	}
}

func (c *rollbackCheck) refresh(ctx context.Context) error {
	update, all, err := c.meta.Watch(ctx, c.state.Version(), meta.HeartbeatInterval)
	if all != nil {
		c.state = all
	} else if err == nil {
		c.state.Merge(update)
	}
	return err
}

func (c *rollbackCheck) checkPending() {
	ids := c.pending
	c.pending = nil
	for _, id := range ids {
		if !c.check(c.state.Ledger(id)) {
			return
		}
	}
}

// check compares a ledger with the disk, or leaves it pending. It reports false if the disk has been rolled back. The
// ledger may be nil.
func (c *rollbackCheck) check(l *metaapi.Ledger) bool {
	switch own := c.ownCopy(l); {
	case own == nil:
	case !own.Whole:
		c.pending = append(c.pending, l.ID)
	case c.diskIsBehind(l, own):
		c.rolledBack("ledger", l.ID)
		return false
	}
	return true
}

// ownCopy returns the record of this bookie's copy of a ledger, or nil. The ledger may be nil.
func (c *rollbackCheck) ownCopy(l *metaapi.Ledger) *metaapi.Copy {
	if l == nil {
		return nil
	}
	return meta.CopyOn(l, c.id)
}

// diskIsBehind reports whether the disk has less of a ledger than a whole copy should.
func (c *rollbackCheck) diskIsBehind(l *metaapi.Ledger, own *metaapi.Copy) bool {
	stored := c.journal.LedgerInfo(l.ID)
	length := l.Extent.Length
	if n := len(l.Lost); n > 0 && l.Lost[n-1].Limit == length {
		length = l.Lost[n-1].First
	}
	if length == 0 || stored.Tombstone > own.Stamp {
		return false // The copy has nothing to hold, or has been deleted since the metadata was read.
	}
	// A copy that was made again must have the stamp that protects it from the previous copy's tombstone.
	tombstone := c.state.Tombstone(c.id, l.ID)
	return stored.Length < length || tombstone != nil && stored.Stamp < tombstone.Stamp
}

// rolledBack ends the check. The next heartbeat makes the controller verify and repair every copy.
func (c *rollbackCheck) rolledBack(evidence ...any) {
	c.cfg.Logger.Warn("the disk is older than the metastore knows it to be; unsure of all earlier runs", evidence...)
	c.pending = nil
	_ = c.journal.Runs.NoteRollback() // The journal logs a failure, and stays unsure all the same.
}

// reportOrphans reports the ledgers for which the metadata has neither a copy here nor a tombstone. A rollback brings
// back ledgers that had been deleted, and the controller then deletes them again.
func (c *rollbackCheck) reportOrphans() {
	for _, id := range c.journal.Ledgers() {
		recorded := c.ownCopy(c.state.Ledger(id)) != nil || c.state.Tombstone(c.id, id) != nil
		if !recorded && meta.Issued(c.state.Cluster(), id) {
			c.journal.Damage.Report(id)
		}
	}
}
