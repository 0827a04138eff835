package consensus

import (
	"errors"

	"github.com/hashicorp/raft"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/node"
	"github.com/quire-mq/quire/metastore/internal/machine"
)

// withStores lends out the stores of a node that is not running.
func withStores(dir *node.Dir, env node.Env, use func(log *logStore, snapshots *snapshotStore) error) error {
	// What would stop a running node is returned as an error too.
	log, snapshots, err := openStores(Config{Dir: dir, Env: env, Fail: func(error) {}})
	if err != nil {
		return err
	}
	return errors.Join(use(log, snapshots), log.Close())
}

// Salvage returns the metadata in a stopped node's directory, which is blank if
// the node never had any. It applies the whole log, since a lone survivor cannot
// tell how much was committed, and any prefix is a state that could have been.
func Salvage(dir *node.Dir, env node.Env) (*meta.State, error) {
	r := newReplica(func(error) {})
	err := withStores(dir, env, func(log *logStore, snapshots *snapshotStore) error {
		covered, err := restoreLatest(r, snapshots)
		if err != nil {
			return err
		}
		last, err := log.LastIndex()
		for index := covered + 1; err == nil && index <= last; index++ {
			var entry raft.Log
			if err = log.GetLog(index, &entry); err == nil && entry.Type == raft.LogCommand {
				r.Apply(&entry)
				err = r.failure()
			}
		}
		return err
	})
	return r.machine.State(), err
}

func restoreLatest(r *replica, snapshots *snapshotStore) (index uint64, err error) {
	latest, err := snapshots.List()
	if err != nil || len(latest) == 0 {
		return 0, err
	}
	_, source, err := snapshots.Open(latest[0].ID)
	if err != nil {
		return 0, err
	}
	return latest[0].Index, r.Restore(source)
}

// Seed makes a directory without a log that of a group of one, with the given metadata.
func Seed(dir *node.Dir, env node.Env, export *metaapi.Update) error {
	state, err := machine.EncodeSnapshot(export)
	if err != nil {
		return err
	}
	return withStores(dir, env, func(log *logStore, snapshots *snapshotStore) error {
		// A term without a snapshot is taken for a bootstrap that was cut short.
		if err := log.SetUint64([]byte(termKey), 1); err != nil {
			return err
		}
		return snapshots.save(snapshotName(1),
			&metaapi.Snapshot{Index: 1, Term: 1, Voters: []string{dir.Identity.ID}, MembersIndex: 1, State: state})
	})
}
