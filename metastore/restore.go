package metastore

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/node"
	"github.com/quire-mq/quire/internal/rpc"
	"github.com/quire-mq/quire/metastore/internal/consensus"
	"github.com/quire-mq/quire/metastore/internal/machine"
)

// restore fills an empty directory from a backup. One that was filled from the
// same backup is left as it is, so a restart need not change its settings.
func restore(cfg Config, dir *node.Dir) error {
	backup, err := readBackup(cfg, dir)
	if err != nil {
		return fmt.Errorf("cannot restore from %s: %w", cfg.Restore, err)
	}
	contents, err := rpc.Marshal(backup.Export())
	if err != nil {
		return err
	}
	identity := dir.Identity
	digest := fmt.Sprintf("%x", sha256.Sum256(contents))
	present, err := consensus.ReadStopped(dir, cfg.Env)
	switch {
	case err != nil:
		return fmt.Errorf("data directory %s: %w", dir.Path, err)
	case present.Version() > 0 && identity.RestoredFrom == digest:
		return nil
	case present.Version() > 0:
		return fmt.Errorf("data directory %s already holds metadata; restore into an empty one", dir.Path)
	}
	identity.RestoredFrom = digest
	if err := dir.Save(identity); err != nil {
		return err
	}
	cfg.Logger.Info("restoring; the cluster resumes once every bookie has reported or been forgotten",
		"from", cfg.Restore, "topics", len(backup.Topics()))
	return consensus.InitFromBackup(dir, cfg.Env, machine.Restored(backup, node.NewID()))
}

func readBackup(cfg Config, into *node.Dir) (*meta.State, error) {
	info, err := os.Stat(cfg.Restore)
	if err != nil {
		return nil, errors.Unwrap(err)
	}
	if !info.IsDir() {
		data, err := os.ReadFile(cfg.Restore)
		if err != nil {
			return nil, err
		}
		return meta.DecodeBackup(data)
	}

	if own, err := os.Stat(into.Path); err == nil && os.SameFile(info, own) {
		return nil, errors.New("it is the data directory too; restore into an empty one")
	}
	// Opening an empty directory would format it.
	if _, err := os.Stat(filepath.Join(cfg.Restore, node.IdentityFile)); err != nil {
		return nil, errors.New("it is not a metastore node's data directory")
	}
	source, err := node.OpenDir(cfg.Env.FS, cfg.Restore, "metastore")
	if err != nil {
		return nil, err
	}
	defer func() { _ = source.Close() }()
	state, err := consensus.ReadStopped(source, cfg.Env)
	if err == nil && state.Version() == 0 {
		err = errors.New("it holds no metadata")
	}
	return state, err
}
