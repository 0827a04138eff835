package journal

import (
	"bytes"
	"context"
	"errors"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"

	"github.com/quire-mq/quire/internal/disk"
	"github.com/quire-mq/quire/internal/disk/disktest"
)

func TestFenceOutlivesTheData(t *testing.T) {
	r := newRig(t)
	r.fill(3, 0, 1)
	r.fill(5, 0, 2)
	r.Fence(5)
	r.bury(5, 6)
	r.wantErr(r.tryAppend(entries(5, 2, 3)...), ErrFenced)
	r.wantLength(5, 1, 0, false)
	if len(r.Fenced([]int64{5})) != 1 {
		t.Error("a probe does not show the dropped ledger as fenced")
	}
	// Once the grave is forgotten there is still the floor.
	var others []Tombstone
	for ledger := range int64(maxGraves) {
		others = append(others, Tombstone{10 + ledger, 1 << 20})
	}
	r.must(r.Bury(t.Context(), others))
	r.wantErr(r.tryAppend(entries(5, 0, 1)...), ErrBelowFloor)
	r.fill(3, 1, 2)
	if len(r.table.graves) != maxGraves || len(r.gates) != 1 {
		t.Errorf("%d graves and %d gates are left", len(r.table.graves), len(r.gates))
	}
}

func TestOldTombstoneSparesANewerCopy(t *testing.T) {
	r := newRig(t)
	r.fill(1, 0, 8)
	r.bury(1, 5)
	r.wantErr(r.tryCopy(1, 4, 8), ErrBelowFloor)
	r.must(r.tryCopy(1, 6, 40))
	// This copy fetches nothing, and must still take its stamp.
	r.fill(7, 0, 3)
	r.must(r.tryCopy(7, 9, 3))
	for range 2 {
		r.bury(1, 5)
		r.bury(7, 8)
		r.wantEntries(1, 0, 40)
		r.wantEntries(7, 0, 3)
		r.cutPower()
		r.start()
	}
	r.bury(1, 10)
	r.wantErr(r.readErr(1, 0), ErrNoEntry)
}

func TestDeadSegmentsAreFreedWithoutWritingData(t *testing.T) {
	bubble(t, func(r *rig) {
		// The ledger that stays fills the first segment and ends the last.
		r.must(r.tryAppend(entries(1, 0, 30)...))
		r.fill(2, 0, 250)
		r.fill(1, 30, 31)
		idle()
		before, written := r.Usage(), 0
		r.disk.Inject(func(op disktest.Op) error {
			if op.Kind == disktest.Write && strings.HasSuffix(op.Path, segmentSuffix) {
				written++
			}
			return nil
		})
		r.bury(2, 3)
		synctest.Wait()
		after := r.Usage()
		if before.Segments < 12 || after.Segments != 3 || written != 1 || len(r.files(segmentSuffix)) != 3 || len(r.files(spareSuffix)) != maxSpares {
			r.t.Errorf("went from %d to %d segments, with %d writes, leaving %v", before.Segments, after.Segments, written, r.files(""))
		}
		if r.disk.Used() != after.Bytes {
			r.t.Errorf("reports %d bytes used of the disk's %d", after.Bytes, r.disk.Used())
		}
		r.wantEntries(1, 0, 31)
	})
}

func TestReadsRacingDropsAndReuseSeeNoDamageOnARealDisk(t *testing.T) {
	j, err := Open(options(disk.OS{}, t.TempDir(), testSegmentSize))
	if err != nil {
		t.Fatal(err)
	}
	defer j.Close()
	r := &rig{Journal: j, t: t}
	ctx, stop := context.WithCancel(t.Context())
	var readers sync.WaitGroup
	defer readers.Wait()
	defer stop()
	readers.Go(func() {
		for ctx.Err() == nil {
			got, err := r.Read(1, 0, 30, 1<<20)
			if !errors.Is(err, ErrNoEntry) && (err != nil || !slices.EqualFunc(got, payloads(1, 0, int64(len(got))), bytes.Equal)) {
				t.Errorf("read %d entries, wrong or with %v", len(got), err)
				return
			}
		}
	})
	for round := range int64(15) {
		r.must(r.tryCopy(1, 2*round+2, 30))
		r.wantEntries(1, 0, 30)
		r.bury(1, 2*round+3)
	}
}

func TestTombstoneLastsThoughItsSegmentHasNoLiveEntry(t *testing.T) {
	bubble(t, func(r *rig) {
		r.must(r.tryAppend(slices.Concat(entries(1, 0, 1), entries(2, 0, 30))...))
		idle()
		hold := r.disk.HoldSyncs(checkpointFile)
		r.bury(1, 5)
		r.fill(3, 0, 70)
		r.bury(3, 6)
		idle()
		r.cutPower()
		hold.Release()
		r.start()
		r.wantErr(r.readErr(1, 0), ErrNoEntry)
	})
}

func TestLedgerCopiedBackIsNotConfusedWithItsDroppedRecords(t *testing.T) {
	r := newRig(t)
	r.must(r.tryAppend(entries(1, 0, 60)...))
	r.fill(1, 60, 62)
	r.bury(1, 2)
	// The copy begins in the segment that has the old entries 60 and 61, and
	// goes on far enough away that a search for the rest looks there first.
	r.must(r.tryCopy(1, 3, 2))
	r.fill(4, 0, 120)
	r.must(r.tryCopy(1, 3, 62))
	for entry := range int64(62) {
		r.wantEntries(1, entry, entry+1)
	}
}

// An interrupter runs a function once, before the next segment is opened.
type interrupter struct {
	disk.FS
	next *atomic.Pointer[func()]
}

func (i interrupter) Open(path string) (disk.File, error) {
	if strings.HasSuffix(path, segmentSuffix) {
		if interrupt := i.next.Swap(nil); interrupt != nil {
			(*interrupt)()
		}
	}
	return i.FS.Open(path)
}

func TestSlowReaderDoesNotUndoARepair(t *testing.T) {
	r := newStoppedRig(t, 1)
	fsys := interrupter{r.disk.Mount(), new(atomic.Pointer[func()])}
	var err error
	r.Journal, err = Open(options(fsys, testDir, testSegmentSize))
	r.must(err)
	r.fill(1, 0, 3)
	r.flip(1, 1, inData)
	fsys.next.Store(new(func() {
		r.wantErr(r.readErr(1, 1), ErrDamaged)
		r.must(r.tryCopy(1, 2, 3))
	}))
	r.wantEntries(1, 1, 3)
}
