package consensus

import (
	"errors"
	"log/slog"
	"time"

	"github.com/hashicorp/raft"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/node"
	"github.com/quire-mq/quire/metastore/internal/machine"
)

// Salvage returns the metadata in a stopped node's directory, which is blank if
// the node never had any. It applies all of the log that is sound, since a lone survivor
// cannot tell how much was committed, and any prefix is a state that could have been.
func Salvage(dir *node.Dir, env node.Env) (*meta.State, error) {
	r := newReplica(func(error) {})
	// What would stop a running node is returned as an error too.
	snapshots := &snapshotStore{fs: env.FS, dir: dir.Path, fail: func(error) {}}
	found, err := readStores(snapshots, dir.Identity.Cluster != "")
	if err != nil {
		return nil, err
	}
	if found.snapshot.ID != "" {
		_, source, err := snapshots.Open(found.snapshot.ID)
		if err == nil {
			err = r.Restore(source)
		}
		if err != nil {
			return nil, err
		}
	}
	for _, e := range found.entries {
		if entry := raftEntry(e); entry.Index > found.snapshot.Index && entry.Type == raft.LogCommand {
			r.Apply(&entry)
		}
	}
	return r.machine.State(), r.failure()
}

// Seed makes a directory without a log that of a group of one, with the given metadata.
func Seed(dir *node.Dir, env node.Env, export *metaapi.Update) error {
	state, err := machine.EncodeSnapshot(export)
	if err != nil {
		return err
	}
	cfg := Config{Dir: dir, Env: env, Fail: func(error) {}, Logger: slog.New(slog.DiscardHandler)}
	log, snapshots, err := openStores(cfg, func(time.Time) {})
	if err != nil {
		return err
	}
	first := &metaapi.Snapshot{Index: 1, Term: 1, Voters: []string{dir.Identity.ID}, MembersIndex: 1, State: state}
	return errors.Join(snapshots.save(snapshotName(1), first), log.Close())
}
