package disktest_test

import (
	"bytes"
	"errors"
	"io"
	"io/fs"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/quire-mq/quire/internal/disk"
	"github.com/quire-mq/quire/internal/disk/disktest"
)

const seeds = 300

func must(t *testing.T, errs ...error) {
	t.Helper()
	if err := errors.Join(errs...); err != nil {
		t.Fatal(err)
	}
}

func wantErr(t *testing.T, err, want error) {
	t.Helper()
	if !errors.Is(err, want) {
		t.Fatalf("got error %v, want %v", err, want)
	}
}

// sectors makes a sector of each letter.
func sectors(letters string) (data []byte) {
	for _, letter := range []byte(letters) {
		data = append(data, bytes.Repeat([]byte{letter}, disktest.SectorSize)...)
	}
	return data
}

// letters undoes sectors, for the file /f.
func letters(t *testing.T, d *disktest.Disk) string {
	t.Helper()
	data, err := disk.ReadFile(d.Mount(), "/f")
	must(t, err)
	var letters []byte
	for sector := range slices.Chunk(data, disktest.SectorSize) {
		letters = append(letters, sector[0])
	}
	if !bytes.Equal(data, sectors(string(letters))) {
		t.Fatal("a sector is torn")
	}
	return strings.ReplaceAll(string(letters), "\x00", "0")
}

// withFile returns a disk whose file /f durably has the given sectors.
func withFile(t *testing.T, seed uint64, letters string) (*disktest.Disk, disk.File) {
	t.Helper()
	d := disktest.New(seed)
	must(t, disk.Replace(d.Mount(), "/f", sectors(letters)))
	f, err := d.Mount().Open("/f")
	must(t, err)
	return d, f
}

func write(f disk.File, letters string, sector int64) error {
	_, err := f.WriteAt(sectors(letters), sector*disktest.SectorSize)
	return err
}

func wantOutcomes(t *testing.T, outcome func(seed uint64) string, want ...string) {
	t.Helper()
	var got []string
	for seed := range uint64(seeds) {
		got = append(got, outcome(seed))
		if again := outcome(seed); again != got[seed] {
			t.Fatalf("seed %d gave %q and then %q", seed, got[seed], again)
		}
	}
	slices.Sort(got)
	if got = slices.Compact(got); !slices.Equal(got, want) {
		t.Errorf("outcomes are %q; want %q", got, want)
	}
}

func TestPowerCutKeepsAnyMixOfUnsyncedSectors(t *testing.T) {
	wantOutcomes(t, func(seed uint64) string {
		d, f := withFile(t, seed, "aaa")
		must(t, write(f, "bb", 1), write(f, "c", 2))
		d.CutPower()
		return letters(t, d)
	}, "aaa", "aab", "aac", "aba", "abb", "abc")
}

func TestPowerCutMayKeepASizeWithoutItsData(t *testing.T) {
	wantOutcomes(t, func(seed uint64) string {
		d, f := withFile(t, seed, "a")
		must(t, write(f, "b", 1))
		d.CutPower()
		return letters(t, d)
	}, "a", "a0", "ab")
}

func TestPowerCutKeepsAnyMixOfUnsyncedNames(t *testing.T) {
	wantOutcomes(t, func(seed uint64) string {
		d, _ := withFile(t, seed, "a")
		_, err := d.Mount().Create("/new")
		must(t, err, d.Mount().Rename("/f", "/g"))
		d.CutPower()
		names, err := d.Mount().List("/")
		must(t, err)
		return strings.Join(names, " ")
	}, "f", "f new", "g", "g new")
}

func TestReplaceIsAtomicWhereverPowerIsCut(t *testing.T) {
	wantOutcomes(t, func(seed uint64) string {
		d, _ := withFile(t, seed, "aa")
		d.Inject(disktest.Nth(1+int(seed%5), disktest.ErrPowerCut))
		wantErr(t, disk.Replace(d.Mount(), "/f", sectors("bbb")), disktest.ErrPowerCut)
		return letters(t, d)
	}, "aa", "bbb")
}

func TestKillKeepsTheCacheUntilPowerIsCut(t *testing.T) {
	wantOutcomes(t, func(seed uint64) string {
		d, f := withFile(t, seed, "a")
		must(t, write(f, "b", 0))
		d.Kill()
		cached := letters(t, d)
		d.CutPower()
		return cached + letters(t, d)
	}, "ba", "bb")
}

func TestSecondSyncDoesNotMakeUpForAFailedOne(t *testing.T) {
	wantOutcomes(t, func(seed uint64) string {
		d, f := withFile(t, seed, "a")
		d.Inject(disktest.Nth(1, syscall.EIO, disktest.Sync))
		must(t, write(f, "b", 0))
		wantErr(t, f.Sync(), syscall.EIO)
		must(t, f.Sync())
		cached := letters(t, d)
		d.CutPower()
		return cached + letters(t, d)
	}, "ba", "bb")
}

func TestEvictionDropsOnlyWhatAFailedSyncDidNotWrite(t *testing.T) {
	wantOutcomes(t, func(seed uint64) string {
		d, f := withFile(t, seed, "a")
		d.Inject(disktest.Nth(1, syscall.EIO, disktest.Sync))
		must(t, write(f, "b", 0))
		f.Evict()
		unsynced := letters(t, d)
		wantErr(t, f.Sync(), syscall.EIO)
		f.Evict()
		evicted := letters(t, d)
		d.CutPower()
		return unsynced + evicted + letters(t, d)
	}, "baa", "bbb")
}

func TestNothingFromBeforeACrashWorksAfterIt(t *testing.T) {
	d, f := withFile(t, 1, "a")
	old := d.Mount()
	lock, err := old.Lock("/")
	must(t, err)
	_, err = d.Mount().Lock("/")
	wantErr(t, err, disk.ErrLocked)
	hold, synced := d.HoldSyncs("/f"), make(chan error)
	go func() { synced <- f.Sync() }()
	<-hold.Reached()
	d.CutPower()

	_, err = d.Mount().Lock("/")
	must(t, err)
	for _, err := range []error{<-synced, write(f, "b", 0), old.Remove("/f"), lock.Close()} {
		wantErr(t, err, disktest.ErrPowerCut)
	}
	_, err = d.Mount().Lock("/")
	wantErr(t, err, disk.ErrLocked)
}

func TestFullDiskRefusesOnlyGrowth(t *testing.T) {
	d, f := withFile(t, 1, "aa")
	d.SetCapacity(3 * disktest.SectorSize)
	wantErr(t, write(f, "bb", 2), syscall.ENOSPC)
	wantErr(t, f.Allocate(4*disktest.SectorSize), syscall.ENOSPC)
	must(t, write(f, "bb", 1), f.Truncate(disktest.SectorSize))
	if free, err := d.Mount().Free("/"); err != nil || free != 2*disktest.SectorSize {
		t.Errorf("%d bytes are free, %v", free, err)
	}
	must(t, f.Allocate(2*disktest.SectorSize))
	if got := letters(t, d); got != "a0" {
		t.Errorf("the file has %q", got)
	}
}

func TestDamageIsDurable(t *testing.T) {
	d, _ := withFile(t, 1, "aa")
	must(t, d.FlipBit("/f", 9), d.Shorten("/f", 3))
	wantErr(t, d.FlipBit("/g", 0), fs.ErrNotExist)
	d.CutPower()
	f, err := d.Mount().Open("/f")
	must(t, err)
	data := make([]byte, 4)
	if n, err := f.ReadAt(data, 0); string(data[:n]) != "aca" || !errors.Is(err, io.EOF) {
		t.Errorf("read %q, %v", data[:n], err)
	}
}
