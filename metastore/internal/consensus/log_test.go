package consensus

import (
	"bytes"
	"context"
	"errors"
	"path/filepath"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/hashicorp/raft"

	"github.com/quire-mq/quire/internal/backoff"
	"github.com/quire-mq/quire/internal/disk"
	"github.com/quire-mq/quire/internal/disk/disktest"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/node"
	"github.com/quire-mq/quire/internal/versioned"
)

// configOn is newConfig for a new process on a test disk.
func configOn(t *testing.T, d *disktest.Disk) (Config, context.Context) {
	t.Helper()
	d.Kill()
	fsys := d.Mount()
	dir, err := node.OpenDir(fsys, "/meta", "metastore")
	must(t, err)
	cfg, running := configIn(t, dir)
	cfg.Env.FS = fsys
	return cfg, running
}

func openLog(t *testing.T, cfg Config) *logStore {
	t.Helper()
	log, _, err := openStores(cfg, func(time.Time) {})
	must(t, err)
	return log
}

// groupLog returns the first entries of a group of voters.
func groupLog(voters, length int) []*raft.Log {
	group := raft.Configuration{Servers: servers([]string{"a", "b", "c"}[:voters], raft.Voter)}
	entries := []*raft.Log{{Index: 1, Term: 1, Type: raft.LogConfiguration, Data: raft.EncodeConfiguration(group)}}
	for i := 2; i <= length; i++ {
		entries = append(entries, &raft.Log{Index: uint64(i), Term: 2, Data: bytes.Repeat([]byte{byte(i)}, 300)})
	}
	return entries
}

func wantEntries(t *testing.T, log *logStore, want []*raft.Log) {
	t.Helper()
	for _, entry := range want {
		if got := log.entry(int64(entry.Index)); !got.Equals(storedEntry(entry)) {
			t.Fatalf("entry %d is %v", entry.Index, got)
		}
	}
}

func TestAPowerCutAtAnyStepLosesNothingAcknowledgedAndRaisesNoDoubt(t *testing.T) {
	entries := groupLog(1, 8)
	for step, finished := 1, false; !finished; step++ {
		for seed := range uint64(8) {
			d := disktest.New(seed)
			cfg, _ := configOn(t, d)
			cfg.SnapshotEvery = 2
			d.Inject(disktest.Nth(step, disktest.ErrPowerCut))
			log, snapshots, err := openStores(cfg, func(time.Time) {})
			acknowledged := 0
			for err == nil && acknowledged < len(entries) {
				if err = log.StoreLogs(entries[acknowledged : acknowledged+2]); err == nil {
					acknowledged += 2
				}
				if err == nil && acknowledged == 6 {
					snapshot := &metaapi.Snapshot{Index: 5, Term: 2, Voters: []string{"a"}}
					err = errors.Join(snapshots.save(snapshotName(5), snapshot), log.DeleteRange(1, 5))
				}
			}
			finished = err == nil
			d.Inject(nil)
			d.CutPower()

			// A node that is alone refuses to start in doubt.
			cfg, _ = configOn(t, d)
			log = openLog(t, cfg)
			wantEntries(t, log, entries[log.snapshot.index:acknowledged])
		}
	}
}

func TestAWriteWhoseSyncFailedIsMadeAgainBeforeItCounts(t *testing.T) {
	entries := groupLog(1, 9)
	for seed := range uint64(10) {
		d := disktest.New(seed)
		cfg, _ := configOn(t, d)
		log := openLog(t, cfg)
		d.Inject(disktest.Nth(1, syscall.EIO, disktest.Sync))
		if err := log.StoreLogs(entries); !errors.Is(err, syscall.EIO) {
			t.Fatalf("got %v", err)
		}
		for range 2 {
			cfg, _ = configOn(t, d)
			wantEntries(t, openLog(t, cfg), entries)
			d.CutPower()
		}
	}
}

func TestNoFlippedBitInTheLogGoesUnnoticed(t *testing.T) {
	for _, voters := range []int{1, 3} {
		validTree, entries := disktest.New(0), groupLog(voters, 3)
		cfg, _ := configOn(t, validTree)
		log := openLog(t, cfg)
		for _, entry := range entries {
			must(t, log.StoreLog(entry))
		}
		for at := range log.file.end {
			if at < recordsStart && at%disk.Block > 32 || at%3 != 0 {
				continue
			}
			d := validTree.Clone()
			must(t, d.FlipBit(filepath.Join(cfg.Dir.Path, logName), at*8+at%8))
			cfg, _ := configOn(t, d)
			log, _, err := openStores(cfg, func(time.Time) {})
			switch {
			case at < recordsStart:
				must(t, err)
				wantEntries(t, log, entries)
			case err == nil && (log.state.Doubt == "" || voters == 1 && len(log.entries) > 0):
				t.Fatalf("with byte %d flipped, one of %d voters starts with %d entries", at, voters, len(log.entries))
			case err == nil:
				if cfg, _ = configOn(t, d); openLog(t, cfg).state.Doubt == "" {
					t.Fatalf("with byte %d flipped, a restart ends the doubt", at)
				}
			case !errors.Is(err, versioned.ErrDamaged):
				t.Fatal(err)
			}
		}
	}
}

// leadOn starts a group of one on a test disk. It is closed when the test ends, whatever has become of the disk.
func leadOn(t *testing.T, cfg Config) *Node {
	t.Helper()
	n, err := Open(cfg)
	must(t, err)
	t.Cleanup(func() { _ = n.Close() })
	if !n.HasLog() {
		lead(t, n)
	}
	n.ComparePeers(nil)
	await(t, func() bool { return n.Barrier(t.Context()) == nil })
	return n
}

func await(t *testing.T, holds func() bool) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	defer cancel()
	for !holds() {
		if !backoff.Sleep(ctx, time.Millisecond) {
			t.Fatal("it never came to pass")
		}
	}
}

// proposeBulk proposes an entry of 72 KB that leaves the metadata no larger.
func proposeBulk(t *testing.T, n *Node) error {
	t.Helper()
	command := &metaapi.Command{MarkDead: &metaapi.MarkDead{Node: strings.Repeat("x", 72_000)}}
	_, err := n.Propose(t.Context(), []*metaapi.Command{command})
	return err
}

func TestTheLogIsBoundedInBytesAndNeedsNoRoomToStart(t *testing.T) {
	d := disktest.New(0)
	cfg, _ := configOn(t, d)
	n := leadOn(t, cfg)
	const bound = reserveBytes + snapshotAfterBytes + trailingBytes + 1<<20
	for range 500 {
		must(t, proposeBulk(t, n))
		await(t, func() bool { return d.Used() < bound })
	}
	last := n.LastIndex()
	must(t, n.Close())

	d.SetCapacity(d.Used())
	d.Inject(func(op disktest.Op) error {
		if op.Kind == disktest.Create {
			t.Errorf("a start made %s", op.Path)
		}
		return nil
	})
	cfg, _ = configOn(t, d)
	if _, end := openLog(t, cfg).current(); end.index != int64(last) {
		t.Errorf("the log ends at %d, not %d", end.index, last)
	}
}

func TestANodeGoesOnAndRestartsOnADiskThatIsKeptFull(t *testing.T) {
	d := disktest.New(0)
	for range 2 {
		cfg, running := configOn(t, d)
		n := leadOn(t, cfg)
		d.SetCapacity(d.Used())
		// That is twice the reserve.
		for range 2 * reserveBytes / 72_000 {
			must(t, proposeBulk(t, n))
			await(t, func() bool { return len(n.log.snapshotDue) == 0 })
		}
		must(t, errors.Join(context.Cause(running), n.Close()))
	}
}

func TestAFailedWriteStopsTheNodeWithItsReason(t *testing.T) {
	for text, fault := range map[string]error{"input/output error": syscall.EIO, "the disk is full": syscall.ENOSPC} {
		d := disktest.New(0)
		cfg, _ := configOn(t, d)
		must(t, leadOn(t, cfg).Close())

		// Its election is the first that it writes.
		cfg, running := configOn(t, d)
		d.Inject(disktest.Nth(3, fault, disktest.Sync))
		open(t, cfg).ComparePeers(nil)
		<-running.Done()
		if err := context.Cause(running); !strings.Contains(err.Error(), text) || strings.Contains(err.Error(), "\n") {
			t.Errorf("got %v", err)
		}
	}
}

func TestAShortageOfDescriptorsPasses(t *testing.T) {
	// A snapshot makes and names a file, and then the log does.
	for step := 1; step <= 4; step++ {
		d := disktest.New(0)
		cfg, running := configOn(t, d)
		n := leadOn(t, cfg)
		var struck atomic.Bool
		fault := disktest.Nth(step, syscall.EMFILE, disktest.Create, disktest.SyncDir)
		d.Inject(func(op disktest.Op) error {
			err := fault(op)
			struck.CompareAndSwap(false, err != nil)
			return err
		})
		for !struck.Load() {
			must(t, proposeBulk(t, n))
		}
		must(t, proposeBulk(t, n))
		must(t, context.Cause(running))
		last := n.LastIndex()
		d.CutPower()
		cfg, _ = configOn(t, d)
		if _, end := openLog(t, cfg).current(); end.index != int64(last) {
			t.Errorf("the log ends at %d, not %d", end.index, last)
		}
	}
}
