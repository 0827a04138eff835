package consensus

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"

	"github.com/hashicorp/raft"
	raftboltdb "github.com/hashicorp/raft-boltdb/v2"

	"github.com/quire-mq/quire/internal/seal"
)

const logFile = "raft.db"

var valueFormat = seal.Format{Name: logFile, Magic: [4]byte{'Q', 'L', 'O', 'G'}, Version: 1}

// A logStore is Raft's log, term and vote, in Bolt. Bolt has no checksums over
// what it stores, so each value is sealed together with a label that says which
// value it is.
type logStore struct {
	*raftboltdb.BoltStore
	fail func(error)
}

func openLog(path string, fail func(error)) (*logStore, error) {
	store, err := raftboltdb.New(raftboltdb.Options{Path: path, BoltOptions: boltOptions(), MsgpackUseNewTimeFormat: true})
	if err != nil {
		return nil, fmt.Errorf("cannot open %s: %w", logFile, err)
	}
	return &logStore{store, fail}, nil
}

func sealValue(label, value []byte) []byte { return valueFormat.Seal(append(label, value...)) }

func (s *logStore) openValue(label, sealed []byte) ([]byte, error) {
	payload, err := valueFormat.Open(sealed)
	value, labelled := bytes.CutPrefix(payload, label)
	if err == nil && !labelled {
		err = fmt.Errorf("%s %w", logFile, seal.ErrDamaged)
	}
	if err != nil {
		s.fail(err)
		return nil, err
	}
	return value, nil
}

func entryLabel(index uint64, entry *raft.Log) []byte {
	label := binary.BigEndian.AppendUint64([]byte{byte(entry.Type)}, index)
	return binary.BigEndian.AppendUint64(label, entry.Term)
}

func (s *logStore) StoreLog(entry *raft.Log) error { return s.StoreLogs([]*raft.Log{entry}) }

func (s *logStore) StoreLogs(entries []*raft.Log) error {
	sealed := make([]*raft.Log, len(entries))
	for i, entry := range entries {
		sealed[i] = new(*entry)
		sealed[i].Data = sealValue(entryLabel(entry.Index, entry), entry.Data)
	}
	return s.BoltStore.StoreLogs(sealed)
}

func (s *logStore) GetLog(index uint64, entry *raft.Log) error {
	err := s.BoltStore.GetLog(index, entry)
	if errors.Is(err, raft.ErrLogNotFound) {
		return err
	}
	if err != nil || entry.Index != index {
		// What cannot be decoded fails below, like any other damage.
		entry.Data = nil
	}
	entry.Data, err = s.openValue(entryLabel(index, entry), entry.Data)
	return err
}

func (s *logStore) Set(key, value []byte) error {
	return s.BoltStore.Set(key, sealValue(bytes.Clone(key), value))
}

// Get returns nil for a key that has not been set.
func (s *logStore) Get(key []byte) ([]byte, error) {
	sealed, err := s.BoltStore.Get(key)
	if errors.Is(err, raftboltdb.ErrKeyNotFound) {
		return nil, nil
	}
	if err != nil {
		return nil, err
	}
	return s.openValue(key, sealed)
}

func (s *logStore) SetUint64(key []byte, n uint64) error {
	return s.Set(key, binary.AppendUvarint(nil, n))
}

// GetUint64 returns 0 for a key that has not been set.
func (s *logStore) GetUint64(key []byte) (uint64, error) {
	value, err := s.Get(key)
	n, _ := binary.Uvarint(value)
	return n, err
}
