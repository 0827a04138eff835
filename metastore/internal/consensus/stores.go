package consensus

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/hashicorp/raft"

	"github.com/quire-mq/quire/internal/disk"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/node"
	"github.com/quire-mq/quire/internal/rpc"
	"github.com/quire-mq/quire/internal/versioned"
	"github.com/quire-mq/quire/internal/wake"
	"github.com/quire-mq/quire/metastore/internal/machine"
)

// openStores opens the log and the snapshots to be written. noteWrite is called after each write to the log.
func openStores(cfg Config, noteWrite func(time.Time)) (*logStore, *snapshotStore, error) {
	snapshots := &snapshotStore{fs: cfg.Env.FS, dir: cfg.Dir.Path, fail: cfg.Fail}
	found, err := readStores(snapshots, cfg.Dir.Identity.Cluster != "")
	switch {
	case err != nil:
		return nil, nil, err
	case found.state.Loss != "":
		return nil, nil, lossError(found.state.Loss)
	case found.state.Doubt != "" && found.soleVoter():
		return nil, nil, fmt.Errorf("the log %w, and no other node has it: %s", versioned.ErrDamaged, found.state.Doubt)
	}
	reserve, err := openReserve(cfg.Env.FS, cfg.Dir.Path, cfg.Logger)
	if err != nil {
		return nil, nil, diskError(err)
	}
	log := &logStore{
		reserve: reserve, trailing: int(cfg.SnapshotEvery), fail: cfg.Fail, noteWrite: noteWrite,
		snapshotDue: wake.NewSignal(), logContents: found.logContents,
	}
	log.soleVoter = found.soleVoter()
	log.noteSnapshot(position{int64(found.snapshot.Term), int64(found.snapshot.Index)}, found.snapshot.Size)
	snapshots.log = log
	if err := log.resume(found); err != nil {
		return nil, nil, errors.Join(diskError(err), log.Close())
	}
	return log, snapshots, nil
}

// resume readies the log file for appends, and removes the files that it has replaced or that were never finished.
func (s *logStore) resume(found *stored) (err error) {
	if found.image == nil {
		err = s.rewrite(found.logContents)
	} else if s.file, err = resumeLogFile(s.reserve, found.image); err == nil {
		err = s.file.syncDirOnce()
	}
	if err == nil {
		err = s.dropContradicted()
	}
	if err != nil {
		return err
	}
	for _, name := range found.names {
		if name == boltName || filepath.Ext(name) == disk.TempSuffix {
			// One that stays costs only space, and is tried again at the next start.
			_ = s.reserve.fs.Remove(filepath.Join(s.reserve.dir, name))
		}
	}
	return s.refill()
}

// ReadStopped returns the metadata in a stopped node's directory, which is blank if the node never had any. It applies
// every valid entry of the log, since one node alone cannot tell how much was committed, and any prefix gives a state
// that the cluster could have had.
func ReadStopped(dir *node.Dir, env node.Env) (*meta.State, error) {
	r := newReplica(env.Capacity, func(error) {})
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

// InitFromBackup fills a directory that has no log, so that its node starts as a group of one with the given metadata.
func InitFromBackup(dir *node.Dir, env node.Env, backup *meta.State) error {
	state, err := machine.EncodeSnapshot(backup.Snapshot())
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

// stored is what a node's directory holds.
type stored struct {
	logContents
	// snapshot is the latest one's description. It is all zero if there is none.
	snapshot raft.SnapshotMeta
	// image is nil unless there is a log file that can be appended to.
	image *logImage
	names []string
}

// readStores reads the log and the snapshot, and checks that they fit together. It changes nothing. A log whose end is
// damaged is read as far as it is valid, and is in doubt.
func readStores(snapshots *snapshotStore, joined bool) (*stored, error) {
	latest, err := snapshots.List()
	if err != nil {
		return nil, err
	}
	s := new(stored)
	if len(latest) > 0 {
		s.snapshot = *latest[0]
	}
	covered := int64(s.snapshot.Index)
	if s.names, err = snapshots.fs.List(snapshots.dir); err != nil {
		return nil, err
	}
	switch {
	case slices.Contains(s.names, logName):
		err = s.readLog(snapshots.fs, filepath.Join(snapshots.dir, logName))
	case slices.Contains(s.names, boltName):
		s.logContents, err = readBolt(filepath.Join(snapshots.dir, boltName), covered)
	case covered > 0 || joined:
		err = fmt.Errorf("%s %w: it is missing", logName, versioned.ErrDamaged)
	}
	switch empty := len(s.entries) == 0; {
	case err != nil:
		return nil, err
	case empty && covered == 0 && joined:
		return nil, fmt.Errorf("%s %w: it has lost its contents", logName, versioned.ErrDamaged)
	case !empty && s.entries[0].Index > covered+1:
		return nil, fmt.Errorf("%s %w: entry %d is neither in it nor in a snapshot", logName, versioned.ErrDamaged, covered+1)
	case empty && covered == 0 && s.state.Term == 1:
		// A bootstrap was cut short, and Raft would refuse another. Nobody votes or leads in the first term, so no promise is
		// forgotten.
		s.state.Term = 0
	}
	// A leader's snapshot may have been saved before its term was.
	s.state.Term = max(s.state.Term, int64(s.snapshot.Term))
	return s, nil
}

func (s *stored) readLog(fsys disk.FS, path string) error {
	data, err := disk.ReadFile(fsys, path)
	if err != nil {
		return err
	}
	image, err := parseLog(data)
	if err != nil {
		return err
	}
	for _, payload := range image.payloads {
		var record metaapi.LogRecord
		if err := rpc.Unmarshal(payload, &record); err != nil {
			return fmt.Errorf("%s %w: %w", logName, versioned.ErrDamaged, err)
		}
		s.state = *record.State
		s.add(record.Entries)
	}
	if image.damaged {
		s.state.Doubt = fmt.Sprintf("%s cannot be read from byte %d on", logName, image.end)
	} else {
		s.image = image
	}
	return nil
}

// soleVoter reports whether the Raft group has one voter, as far as the directory tells.
func (s *stored) soleVoter() bool {
	group := s.snapshot.Configuration
	for _, e := range s.entries {
		if raft.LogType(e.Kind) == raft.LogConfiguration && uint64(e.Index) > s.snapshot.Index {
			group = raft.DecodeConfiguration(e.Data)
		}
	}
	return len(voters(membersOf(group))) == 1
}

const snapshotPrefix = "snapshot-"

var snapshotFormat = versioned.Format{Name: "snapshot", Magic: [4]byte{'Q', 'S', 'N', 'P'}, Version: 1}

// A snapshotStore is a raft.SnapshotStore that keeps only the latest snapshot, as one checksummed file named for its
// index. Raft's own store has no checksum over a snapshot's index and members, and skips a snapshot whose description
// it cannot read.
type snapshotStore struct {
	fs   disk.FS
	dir  string
	fail func(error)
	// log is nil in a store that is only read.
	log *logStore
	// mu orders the saving of this node's own snapshot and of one sent by the leader.
	mu sync.Mutex
}

func (s *snapshotStore) Create(_ raft.SnapshotVersion, index, term uint64, members raft.Configuration,
	membersIndex uint64, _ raft.Transport,
) (raft.SnapshotSink, error) {
	snapshot := &metaapi.Snapshot{Index: int64(index), Term: int64(term), MembersIndex: int64(membersIndex)}
	for _, m := range members.Servers {
		if m.Suffrage == raft.Voter {
			snapshot.Voters = append(snapshot.Voters, string(m.ID))
		} else {
			snapshot.Nonvoters = append(snapshot.Nonvoters, string(m.ID))
		}
	}
	return &snapshotSink{store: s, name: snapshotName(index), snapshot: snapshot}, nil
}

func snapshotName(index uint64) string { return fmt.Sprintf("%s%020d", snapshotPrefix, index) }

func (s *snapshotStore) List() ([]*raft.SnapshotMeta, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	names, err := s.fs.List(s.dir)
	if err != nil {
		return nil, err
	}
	for _, name := range slices.Backward(names) {
		if strings.HasPrefix(name, snapshotPrefix) && !strings.HasSuffix(name, disk.TempSuffix) {
			latest, _, err := s.Open(name)
			return []*raft.SnapshotMeta{latest}, err
		}
	}
	return nil, nil
}

func (s *snapshotStore) Open(name string) (*raft.SnapshotMeta, io.ReadCloser, error) {
	data, err := disk.ReadFile(s.fs, filepath.Join(s.dir, name))
	if err != nil {
		return nil, nil, err
	}
	var snapshot metaapi.Snapshot
	if err := meta.Decode(snapshotFormat, data, &snapshot); err != nil {
		s.fail(err)
		return nil, nil, err
	}
	members := append(servers(snapshot.Voters, raft.Voter), servers(snapshot.Nonvoters, raft.Nonvoter)...)
	return &raft.SnapshotMeta{
		Version:            1,
		ID:                 name,
		Index:              uint64(snapshot.Index),
		Term:               uint64(snapshot.Term),
		Configuration:      raft.Configuration{Servers: members},
		ConfigurationIndex: uint64(snapshot.MembersIndex),
		Size:               int64(len(snapshot.State)),
	}, io.NopCloser(bytes.NewReader(snapshot.State)), nil
}

// save writes a snapshot durably, then removes the earlier ones, finished or not.
func (s *snapshotStore) save(name string, snapshot *metaapi.Snapshot) error {
	data, err := meta.Encode(snapshotFormat, snapshot)
	if err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	path := filepath.Join(s.dir, name)
	err = s.log.reserve.withSpace(int64(len(data)), func() error { return disk.Replace(s.fs, path, data) })
	if err != nil {
		return err
	}
	s.log.noteSnapshot(position{snapshot.Term, snapshot.Index}, int64(len(snapshot.State)))
	if err := s.log.dropContradicted(); err != nil {
		return err
	}
	names, err := s.fs.List(s.dir)
	for _, old := range names {
		if err == nil && strings.HasPrefix(old, snapshotPrefix) && old < name {
			err = s.fs.Remove(filepath.Join(s.dir, old))
		}
	}
	return err
}

// A snapshotSink gathers a snapshot in memory, where the whole state is anyway.
type snapshotSink struct {
	store *snapshotStore
	name  string
	// snapshot is nil once the sink is closed or cancelled. Raft closes twice.
	snapshot *metaapi.Snapshot
}

func (s *snapshotSink) ID() string { return s.name }

func (s *snapshotSink) Write(p []byte) (int, error) {
	s.snapshot.State = append(s.snapshot.State, p...)
	return len(p), nil
}

func (s *snapshotSink) Cancel() error {
	s.snapshot = nil
	return nil
}

func (s *snapshotSink) Close() error {
	snapshot := s.snapshot
	s.snapshot = nil
	if snapshot == nil {
		return nil
	}
	err := s.store.save(s.name, snapshot)
	if err != nil && !isShortage(err) {
		// Raft would only try again, while the log grew without bound.
		s.store.fail(err)
	}
	return err
}
