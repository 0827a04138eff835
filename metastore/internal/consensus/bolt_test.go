package consensus

import (
	"bytes"
	"encoding/binary"
	"errors"
	"io/fs"
	"math/rand/v2"
	"os"
	"path/filepath"
	"testing"

	"github.com/hashicorp/raft"
	raftboltdb "github.com/hashicorp/raft-boltdb/v2"

	"github.com/quire-mq/quire/internal/versioned"
)

// writeBolt writes a log of format 1, with a vote for "b" and then one write for each entry, and returns its path.
func writeBolt(t *testing.T, cfg Config, term uint64, entries []*raft.Log) string {
	t.Helper()
	path := filepath.Join(cfg.Dir.Path, boltName)
	store, err := raftboltdb.New(raftboltdb.Options{Path: path, NoSync: true, MsgpackUseNewTimeFormat: true})
	must(t, err)
	number := binary.AppendUvarint(nil, term)
	for key, value := range map[string][]byte{termKey: number, voteTermKey: number, voteKey: []byte("b")} {
		must(t, store.Set([]byte(key), boltFormat.Wrap(append([]byte(key), value...))))
	}
	for _, e := range entries {
		label := binary.BigEndian.AppendUint64(binary.BigEndian.AppendUint64([]byte{byte(e.Type)}, e.Index), e.Term)
		data := boltFormat.Wrap(append(label, e.Data...))
		must(t, store.StoreLog(&raft.Log{Index: e.Index, Term: e.Term, Type: e.Type, Data: data}))
	}
	must(t, store.Close())
	return path
}

func TestALogOfFormat1IsCarriedOverWhole(t *testing.T) {
	cfg, _ := newConfig(t)
	entries := groupLog(3, 20)
	path := writeBolt(t, cfg, 2, entries)
	for range 2 {
		log := openLog(t, cfg)
		wantEntries(t, log, entries)
		if state, _ := log.current(); state.Term != 2 || state.VoteTerm != 2 || state.Vote != "b" || state.Doubt != "" {
			t.Errorf("the state is %+v", state)
		}
		must(t, log.Close())
		if _, err := os.Stat(path); !errors.Is(err, fs.ErrNotExist) {
			t.Errorf("the old log is still there: %v", err)
		}
	}
}

func TestABitInBoltsNewerMetaPageIsNotPassedOver(t *testing.T) {
	for _, voters := range []int{1, 3} {
		cfg, _ := newConfig(t)
		path := writeBolt(t, cfg, 2, groupLog(voters, 5))
		data, err := os.ReadFile(path)
		must(t, err)
		const transaction = 64
		newer, other := data[transaction:], data[os.Getpagesize()+transaction:]
		if binary.NativeEndian.Uint64(other) > binary.NativeEndian.Uint64(newer) {
			newer = other
		}
		newer[8] ^= 1
		must(t, os.WriteFile(path, data, 0o600))

		n, err := Open(cfg)
		if err == nil && n.Doubt() == "" || errors.Is(err, versioned.ErrDamaged) != (voters == 1) {
			t.Errorf("one of %d voters starts with error %v, or with no doubt", voters, err)
		}
		if err == nil {
			must(t, n.Close())
		}
	}
}

func TestABootstrapThatWasCutShortCanBeRepeated(t *testing.T) {
	cfg, _ := newConfig(t)
	writeBolt(t, cfg, 1, nil)
	lead(t, open(t, cfg))
}

func TestNoFlippedBitInBoltsPagesCausesAPanicOrAWrongEntry(t *testing.T) {
	cfg, _ := newConfig(t)
	entries := groupLog(3, 100)
	path := writeBolt(t, cfg, 2, entries)
	validTree, err := os.ReadFile(path)
	must(t, err)

	r, page := rand.New(rand.NewPCG(1, 0)), os.Getpagesize()
	for i := range 300 {
		// A page begins with its header and the sizes of what it holds.
		data, reach := bytes.Clone(validTree), []int{64, page}[i%2]
		data[page*r.IntN(len(data)/page)+r.IntN(reach)] ^= 1 << r.IntN(8)
		must(t, os.WriteFile(path, data, 0o600))
		contents, err := readBolt(path, 0)
		if err != nil && !errors.Is(err, versioned.ErrDamaged) {
			t.Error(err)
		}
		for i, e := range contents.entries {
			if !e.Equals(storedEntry(entries[i])) {
				t.Fatalf("entry %d became %v", i+1, e)
			}
		}
	}
}
