package journal

import (
	"math/rand/v2"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"

	"github.com/quire-mq/quire/internal/disk/disktest"
)

func TestDiskUseStaysWithinTwiceTheLiveData(t *testing.T) {
	const segment, retention, longLived = 32 << 10, 16 * 32 << 10, 3
	// In each group, the short-lived ledger has so many entries to the others' one.
	for _, share := range []int64{1, 3, 30} {
		synctest.Test(t, func(t *testing.T) {
			r := newStoppedFixture(t, 1)
			r.segmentSize = segment
			r.start()
			random := rand.New(rand.NewPCG(1, 5))
			lengths, sizes := make(map[int64]int64), make(map[int64]int64)
			var live, passed int64
			next := func(ledger, n int64) []Entry {
				batch := entries(ledger, lengths[ledger], lengths[ledger]+n)
				for _, e := range batch {
					sizes[ledger], live = sizes[ledger]+int64(len(e.Data)), live+int64(len(e.Data))
				}
				lengths[ledger] += n
				return batch
			}
			check := func() {
				// The one being written, the next, the spares, and what is not worth compacting.
				if awaitSpace(); r.disk.Used() > 2*live+6*segment {
					t.Fatalf("share %d: %d bytes hold %d of live data", share, r.disk.Used(), live)
				}
			}
			id := int64(longLived + 1)
			for ; passed < 10*retention; id++ {
				for sizes[id] < retention/4 {
					r.must(r.tryAppend(append(next(1+random.Int64N(longLived), 1), next(id, share)...)...))
				}
				if passed += sizes[id]; id-4 > longLived {
					r.delete(id-4, id)
					live -= sizes[id-4]
				}
				check()
			}
			for old := id - 4; old < id; old++ {
				r.delete(old, id)
				live -= sizes[old]
			}
			check()
			for ledger := int64(1); ledger <= longLived; ledger++ {
				r.wantEntries(ledger, 0, lengths[ledger])
			}
		})
	}
}

func TestCompactionSortsByLedgerAndKeepsTheTableSmall(t *testing.T) {
	bubble(t, func(r *fixture) {
		for entry := range int64(200) {
			r.must(r.tryAppend(slices.Concat(entries(2, entry, entry+1), entries(3, 12*entry, 12*entry+12), entries(1, entry, entry+1))...))
		}
		r.delete(3, 4)
		awaitSpace()
		for ledger := int64(1); ledger <= 2; ledger++ {
			r.wantEntries(ledger, 0, 200)
			together := 0
			for entry := range int64(199) {
				_, at := r.locate(ledger, entry)
				if _, next := r.locate(ledger, entry+1); next == at+int64(len(payload(ledger, entry)))+recordHeaderSize {
					together++
				}
			}
			if spans := len(r.table.ledgers[ledger].spans); 2*spans > r.Usage().Segments || together < 100 {
				r.t.Errorf("ledger %d has %d spans, and %d entries that the next one follows", ledger, spans, together)
			}
		}
	})
}

func TestFencesFloorsStampsAndLossesOutliveCompaction(t *testing.T) {
	bubble(t, func(r *fixture) {
		r.fill(1, 0, 2)
		r.Fence(1)
		r.fill(2, 0, 3)
		r.must(r.tryCopy(2, 9, 3))
		r.flipBit(2, 1, inData)
		r.interleave(3, 5, 30)
		first := r.files(segmentSuffix)[0]
		r.delete(5, 6)
		if awaitSpace(); slices.Contains(r.files(segmentSuffix), first) {
			r.t.Fatal("nothing was compacted")
		}
		r.wantErr(r.tryAppend(entries(1, 2, 3)...), ErrFenced)
		r.wantErr(r.tryAppend(entries(2, 3, 4)...), ErrFenced)
		r.wantErr(r.tryAppend(entries(4, 0, 1)...), ErrBelowFloor)
		// Moving its entries does not fence a ledger that is being written.
		r.fill(3, 30, 31)
		for range 2 {
			r.delete(2, 8)
			r.wantDamaged(2)
			r.wantLength(1, 1, 2, true)
			r.wantLength(2, 1, 1, false)
			r.wantEntries(2, 2, 3)
			r.wantEntries(3, 0, 31)
			r.wantErr(r.readErr(5, 149), ErrNoEntry)
			r.wantErr(r.tryCopy(5, 5, 1), ErrBelowFloor)
			r.cutPower()
			r.start()
		}
	})
}

func TestCompactionDoesNotBringBackALedgerDeletedMeanwhile(t *testing.T) {
	for _, synced := range []bool{false, true} {
		synctest.Test(t, func(t *testing.T) {
			r := newStoppedFixture(t, 1)
			fsys := interrupter{r.disk.Mount(), new(atomic.Pointer[func()])}
			var err error
			r.Journal, err = Open(options(fsys, testDir, testSegmentSize))
			r.must(err)
			r.interleave(1, 2, 8)
			idle()
			// The compactor has looked up its first entries, and is about to read them.
			reading, resume := make(chan struct{}), make(chan struct{})
			fsys.next.Store(new(func() { close(reading); <-resume }))
			r.delete(2, 3)
			<-reading
			hold := r.disk.HoldSyncs(segmentSuffix)
			go func() { _ = r.Delete(t.Context(), []Tombstone{{1, 4}}) }()
			if <-hold.Reached(); synced {
				hold.Release()
			}
			synctest.Wait()
			close(resume)
			synctest.Wait()
			hold.Release()
			if awaitSpace(); r.Usage().Ledgers != 0 {
				t.Error("a deleted ledger is back")
			}
		})
	}
}

func TestCompactionLeavesWhatTheDiskFailsToRead(t *testing.T) {
	bubble(t, func(r *fixture) {
		r.interleave(1, 2, 40)
		first := r.files(segmentSuffix)[0]
		r.disk.Inject(func(op disktest.Op) error {
			if op.Kind == disktest.Read && strings.HasSuffix(op.Path, first) {
				return syscall.EIO
			}
			return nil
		})
		r.delete(2, 3)
		awaitSpace()
		if left := r.files(segmentSuffix); left[0] != first || len(left) > 6 {
			r.t.Errorf("left %v", left)
		}
		r.wantDamaged(1)
		r.disk.Inject(nil)
		r.wantEntries(1, 0, 40)
	})
}

func TestCompactedSegmentsAloneGiveBackEveryEntry(t *testing.T) {
	bubble(t, func(r *fixture) {
		r.interleave(1, 2, 40)
		r.fill(1, 40, 80)
		r.delete(2, 3)
		if awaitSpace(); r.Counts.CompactedBytes.Load() == 0 {
			r.t.Fatal("nothing was compacted")
		}
		r.stop()
		r.must(r.disk.Mount().Remove(r.dir.path(checkpointFile)))
		r.start()
		r.wantEntries(1, 0, 80)
		r.wantLength(1, 1, 80, false)
	})
}

func TestDeadSegmentsAreFreedWithoutWritingData(t *testing.T) {
	bubble(t, func(r *fixture) {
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
		r.delete(2, 3)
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
