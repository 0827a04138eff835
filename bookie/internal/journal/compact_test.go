package journal

import (
	"math/rand/v2"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/quire-mq/quire/internal/disk/disktest"
)

// settle lets compaction finish, and whatever waits for space try again.
func settle() {
	time.Sleep(5 * spaceInterval)
	synctest.Wait()
}

// interleave spreads a ledger that is to stay thinly among one that is to go.
func (r *rig) interleave(stays, goes, length int64) {
	r.t.Helper()
	for entry := range length {
		r.must(r.tryAppend(append(entries(stays, entry, entry+1), entries(goes, 5*entry, 5*entry+5)...)...))
	}
}

func TestDiskUseStaysWithinTwiceTheLiveData(t *testing.T) {
	const segment, retention, longLived = 32 << 10, 16 * 32 << 10, 3
	// In each group, the short-lived ledger has so many entries to the others' one.
	for _, share := range []int64{1, 3, 30} {
		synctest.Test(t, func(t *testing.T) {
			r := newStoppedRig(t, 1)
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
				if settle(); r.disk.Used() > 2*live+6*segment {
					t.Fatalf("share %d: %d bytes hold %d of live data", share, r.disk.Used(), live)
				}
			}
			id := int64(longLived + 1)
			for ; passed < 10*retention; id++ {
				for sizes[id] < retention/4 {
					r.must(r.tryAppend(append(next(1+random.Int64N(longLived), 1), next(id, share)...)...))
				}
				if passed += sizes[id]; id-4 > longLived {
					r.bury(id-4, id)
					live -= sizes[id-4]
				}
				check()
			}
			for old := id - 4; old < id; old++ {
				r.bury(old, id)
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
	bubble(t, func(r *rig) {
		for entry := range int64(200) {
			r.must(r.tryAppend(slices.Concat(entries(2, entry, entry+1), entries(3, 12*entry, 12*entry+12), entries(1, entry, entry+1))...))
		}
		r.bury(3, 4)
		settle()
		for ledger := int64(1); ledger <= 2; ledger++ {
			r.wantEntries(ledger, 0, 200)
			together := 0
			for entry := range int64(199) {
				_, at := r.place(ledger, entry)
				if _, next := r.place(ledger, entry+1); next == at+int64(len(payload(ledger, entry)))+recordHeaderSize {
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
	bubble(t, func(r *rig) {
		r.fill(1, 0, 2)
		r.Fence(1)
		r.fill(2, 0, 3)
		r.must(r.tryCopy(2, 9, 3))
		r.flip(2, 1, inData)
		r.interleave(3, 5, 30)
		first := r.files(segmentSuffix)[0]
		r.bury(5, 6)
		if settle(); slices.Contains(r.files(segmentSuffix), first) {
			r.t.Fatal("nothing was compacted")
		}
		r.wantErr(r.tryAppend(entries(1, 2, 3)...), ErrFenced)
		r.wantErr(r.tryAppend(entries(2, 3, 4)...), ErrFenced)
		r.wantErr(r.tryAppend(entries(4, 0, 1)...), ErrBelowFloor)
		// Moving its entries does not fence a ledger that is being written.
		r.fill(3, 30, 31)
		for range 2 {
			r.bury(2, 8)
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

func TestCompactionDoesNotBringBackALedgerDroppedMeanwhile(t *testing.T) {
	for _, synced := range []bool{false, true} {
		synctest.Test(t, func(t *testing.T) {
			r := newStoppedRig(t, 1)
			fsys := interrupter{r.disk.Mount(), new(atomic.Pointer[func()])}
			var err error
			r.Journal, err = Open(options(fsys, testDir, testSegmentSize))
			r.must(err)
			r.interleave(1, 2, 8)
			idle()
			// The compactor has looked up its first entries, and is about to read them.
			reading, resume := make(chan struct{}), make(chan struct{})
			fsys.next.Store(new(func() { close(reading); <-resume }))
			r.bury(2, 3)
			<-reading
			hold := r.disk.HoldSyncs(segmentSuffix)
			go func() { _ = r.Bury(t.Context(), []Tombstone{{1, 4}}) }()
			if <-hold.Reached(); synced {
				hold.Release()
			}
			synctest.Wait()
			close(resume)
			synctest.Wait()
			hold.Release()
			if settle(); r.Usage().Ledgers != 0 {
				t.Error("a dropped ledger is back")
			}
		})
	}
}

func TestCompactionLeavesWhatTheDiskFailsToRead(t *testing.T) {
	bubble(t, func(r *rig) {
		r.interleave(1, 2, 40)
		first := r.files(segmentSuffix)[0]
		r.disk.Inject(func(op disktest.Op) error {
			if op.Kind == disktest.Read && strings.HasSuffix(op.Path, first) {
				return syscall.EIO
			}
			return nil
		})
		r.bury(2, 3)
		settle()
		if left := r.files(segmentSuffix); left[0] != first || len(left) > 6 {
			r.t.Errorf("left %v", left)
		}
		r.wantDamaged(1)
		r.disk.Inject(nil)
		r.wantEntries(1, 0, 40)
	})
}

func TestCompactedSegmentsAloneGiveBackEveryEntry(t *testing.T) {
	bubble(t, func(r *rig) {
		r.interleave(1, 2, 40)
		r.fill(1, 40, 80)
		r.bury(2, 3)
		if settle(); r.Counts.Compacted.Load() == 0 {
			r.t.Fatal("nothing was compacted")
		}
		r.stop()
		r.must(r.disk.Mount().Remove(r.path(checkpointFile)))
		r.start()
		r.wantEntries(1, 0, 80)
		r.wantLength(1, 1, 80, false)
	})
}

func TestMovedEntryJoinsNoSpanThatReachesItsOldRecord(t *testing.T) {
	l := new(ledger)
	for entry, segment := range []int64{1, 2, 3, 5} {
		l.put(int64(entry), segment)
	}
	l.move(0, 1, 6)
	l.move(1, 2, 7)
	l.move(3, 5, 8)
	want := []span{{interval{0, 2}, 6, 7}, {interval{2, 3}, 2, 5}, {interval{3, 4}, 8, 8}}
	if l.move(0, 1, 9) || !slices.Equal(l.spans, want) {
		t.Errorf("the spans are %v", l.spans)
	}
}
