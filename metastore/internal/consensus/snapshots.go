package consensus

import (
	"bytes"
	"fmt"
	"io"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"github.com/hashicorp/raft"

	"github.com/quire-mq/quire/internal/disk"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/versioned"
)

const snapshotPrefix = "snapshot-"

var snapshotFormat = versioned.Format{Name: "snapshot", Magic: [4]byte{'Q', 'S', 'N', 'P'}, Version: 1}

// A snapshotStore keeps the latest snapshot, as one checksummed file named for its
// index. Raft's own store has no checksum over a snapshot's index and members,
// and skips a snapshot whose description it cannot read.
type snapshotStore struct {
	fs   disk.FS
	dir  string
	fail func(error)
	// log is nil in a store that is only read.
	log *logStore
	// mu orders the saving of this node's own snapshot and of one sent by the leader.
	mu sync.Mutex
}

// Create implements raft.SnapshotStore.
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

// List implements raft.SnapshotStore.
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

// Open implements raft.SnapshotStore.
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
