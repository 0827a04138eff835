package consensus

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/hashicorp/raft"

	"github.com/quire-mq/quire/internal/disk"
	"github.com/quire-mq/quire/internal/seal"
)

// termKey is where Raft keeps its current term.
const termKey = "CurrentTerm"

// openStores opens the log and the snapshots, and checks that they are whole
// and fit together. Raft itself would panic at some damage and overlook the rest.
func openStores(cfg Config) (*logStore, *snapshotStore, error) {
	snapshots := &snapshotStore{fs: cfg.Env.FS, dir: cfg.Dir.Path, fail: cfg.Fail}
	latest, err := snapshots.List()
	if err != nil {
		return nil, nil, err
	}
	var covered uint64
	if len(latest) > 0 {
		covered = latest[0].Index
	}

	// The log is used from a fresh copy, which replaces it only if all is well.
	path := filepath.Join(cfg.Dir.Path, logFile)
	fresh := path + disk.TempSuffix
	if err := copyBolt(path, fresh); err != nil {
		return nil, nil, err
	}
	log, err := openLog(fresh, cfg.Fail)
	if err != nil {
		return nil, nil, err
	}
	if err = checkLog(log, covered, cfg.Dir.Identity.Cluster != ""); err == nil {
		err = os.Rename(fresh, path)
	}
	if err == nil {
		err = cfg.Env.FS.SyncDir(cfg.Dir.Path)
	}
	if err != nil {
		return nil, nil, errors.Join(err, log.Close())
	}
	return log, snapshots, nil
}

// checkLog reads every entry. Those up to covered are in a snapshot, so they
// may be absent. A node that has joined a cluster cannot have nothing.
func checkLog(log *logStore, covered uint64, joined bool) error {
	term, err := log.GetUint64([]byte(termKey))
	if err != nil {
		return err
	}
	last, err := log.LastIndex()
	if err != nil {
		return err
	}
	empty := max(last, covered) == 0
	switch {
	case empty && joined, !empty && term == 0:
		return fmt.Errorf("%s %w: it has lost its contents", logFile, seal.ErrDamaged)
	case empty && term == 1:
		// A bootstrap was cut short, and Raft would refuse another. Nobody votes
		// or leads in the first term, so no promise is forgotten.
		return log.SetUint64([]byte(termKey), 0)
	}
	for index := last; index > 0; index-- {
		switch err := log.GetLog(index, new(raft.Log)); {
		case err == nil:
		case !errors.Is(err, raft.ErrLogNotFound):
			return err
		case index > covered:
			return fmt.Errorf("%s %w: entry %d is neither in it nor in a snapshot", logFile, seal.ErrDamaged, index)
		default:
			return nil
		}
	}
	return nil
}
