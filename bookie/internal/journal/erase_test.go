package journal

import (
	"bytes"
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/quire-mq/quire/internal/disk"
	"github.com/quire-mq/quire/internal/disk/disktest"
)

// marker fills the entries that are to be erased, so that any part of one can be recognised.
const marker = "SECRET!!"

func marked(ledger, first, limit int64) (all []Entry) {
	for entry := first; entry < limit; entry++ {
		all = append(all, Entry{Ledger: ledger, ID: entry, Data: bytes.Repeat([]byte(marker), 70)})
	}
	return all
}

// share spreads the marked entries of ledger 2 among those of ledger 1, too thinly for compaction. Each group has one
// marked entry and five others.
func (r *fixture) share(groups int64) {
	r.t.Helper()
	for i := range groups {
		r.must(r.tryAppend(slices.Concat(entries(1, 5*i, 5*i+2), marked(2, i, i+1), entries(1, 5*i+2, 5*i+5))...))
	}
}

func (r *fixture) markedFiles() []string {
	r.t.Helper()
	synctest.Wait()
	return slices.DeleteFunc(r.files(""), func(path string) bool { return !bytes.Contains(r.contents(path), []byte(marker)) })
}

func (r *fixture) wantErased() {
	r.t.Helper()
	if paths := r.markedFiles(); len(paths) > 0 {
		r.t.Fatalf("deleted data is still in %v", paths)
	}
}

// wantIntact checks that a ledger of the first run is whole, and that the journal is sure of it and finds no damage.
func (r *fixture) wantIntact(ledger, length int64) {
	r.t.Helper()
	r.scrub()
	r.wantEntries(ledger, 0, length)
	r.wantLength(ledger, 1, length, true)
	r.wantDamaged()
}

// wantErasedAround lets the first pass run, and checks that it erases what is deleted and leaves a ledger intact.
func (r *fixture) wantErasedAround(ledger, length int64) {
	r.t.Helper()
	elapse(firstEraseDelay)
	r.wantErased()
	r.wantIntact(ledger, length)
}

// elapse moves the bubble's clock on, and gives a pass that is then due the time to finish.
func elapse(d time.Duration) {
	time.Sleep(d)
	awaitSpace()
}

// lingerEverywhere leaves the data of deleted ledgers in shared segments, in the active segment, in spares and behind
// the writes to reused files. Ledger 1 stays, with 50 entries.
func (r *fixture) lingerEverywhere() {
	r.t.Helper()
	r.share(8)
	for i := range int64(6) {
		r.must(r.tryAppend(marked(3, 15*i, 15*i+15)...))
	}
	r.delete(3, 4)
	synctest.Wait()
	for entry := int64(40); entry < 50; entry++ {
		r.must(r.tryAppend(append(entries(1, entry, entry+1), marked(5, 3*entry-120, 3*entry-117)...)...))
		synctest.Wait()
	}
	r.delete(2, 6)
	r.delete(5, 7)
	synctest.Wait()
}

func TestSharedSegmentsAreErasedWithoutMovingLiveEntries(t *testing.T) {
	bubble(t, func(r *fixture) {
		r.share(20)
		elapse(firstEraseDelay)
		if erased := r.Counts.ErasedBytes.Load(); erased != 0 {
			r.t.Fatalf("erased %d bytes before anything was deleted", erased)
		}
		r.delete(2, 3)
		elapse(testEraseInterval)
		r.wantErased()
		if moved, erased := r.Counts.CompactedBytes.Load(), r.Counts.ErasedBytes.Load(); moved != 0 || erased != 20*560 {
			r.t.Errorf("moved %d bytes and erased %d", moved, erased)
		}
		r.wantIntact(1, 100)
	})
}

func TestIdleJournalErasesEveryFileAndThenRests(t *testing.T) {
	bubble(t, func(r *fixture) {
		r.lingerEverywhere()
		if paths := strings.Join(r.markedFiles(), " "); !strings.Contains(paths, spareSuffix) {
			r.t.Fatalf("no spare has old contents: %s", paths)
		}
		elapse(firstEraseDelay + testEraseInterval)
		r.wantErased()
		elapse(testEraseInterval)
		r.disk.Inject(func(op disktest.Op) error {
			r.t.Errorf("with nothing to erase, the journal did %v", op)
			return nil
		})
		elapse(2 * testEraseInterval)
		r.disk.Inject(nil)
		r.wantIntact(1, 50)
	})
}

func TestOldContentsBehindLiveEntriesAreErased(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newStoppedFixture(t, 1)
		// In a smaller segment, the zeros that are written ahead would cover the old contents.
		r.segmentSize = 2 * zeroAheadBytes
		r.start()
		fillSegments := func(ledger, count int64, text string) {
			for entry := range count {
				r.must(r.tryAppend(Entry{Ledger: ledger, ID: entry, Data: bytes.Repeat([]byte(text), int(r.segmentSize)/len(text))}))
				idle()
			}
		}
		fillSegments(1, 3, marker)
		r.delete(1, 2)
		synctest.Wait()
		fillSegments(3, 2, "stays...")
		r.fill(4, 0, 1)
		if path, _ := r.locate(4, 0); !slices.Contains(r.markedFiles(), path) {
			t.Fatal("the active segment has no old contents")
		}
		r.wantErasedAround(4, 1)
	})
}

func TestCopiesThatCompactionLeftAreErased(t *testing.T) {
	bubble(t, func(r *fixture) {
		for i := range int64(12) {
			r.must(r.tryAppend(slices.Concat(entries(1, i, i+1), marked(2, i, i+1), entries(3, 8*i, 8*i+8))...))
		}
		r.delete(3, 4)
		if awaitSpace(); r.Counts.CompactedBytes.Load() == 0 {
			r.t.Fatal("nothing was compacted")
		}
		r.delete(2, 5)
		elapse(firstEraseDelay + testEraseInterval)
		r.wantErased()
		r.wantIntact(1, 12)
	})
}

func TestErasureSparesALedgerThatIsCopiedBack(t *testing.T) {
	bubble(t, func(r *fixture) {
		r.share(7)
		r.delete(2, 3)
		r.must(r.tryCopy(2, 4, 7))
		elapse(firstEraseDelay)
		r.wantErased()
		r.wantEntries(2, 0, 7)
		r.wantEntries(1, 0, 35)
	})
}

func TestErasureGoesPastDamage(t *testing.T) {
	for _, distance := range []int64{inData, inRecordHeader, inGroupHeader} {
		bubble(t, func(r *fixture) {
			r.must(r.tryAppend(append(marked(2, 0, 2), entries(1, 0, 30)...)...))
			idle()
			path := r.markedFiles()[0]
			r.must(r.disk.FlipBit(path, 8*(int64(bytes.Index(r.contents(path), []byte(marker)))+distance)))
			r.delete(2, 3)
			r.wantErasedAround(1, 30)
		})
	}
}

func TestErasureReturnsToASegmentThatTheDiskFailedToRead(t *testing.T) {
	bubble(t, func(r *fixture) {
		r.share(8)
		r.delete(2, 3)
		r.failReads(segmentSuffix)
		elapse(firstEraseDelay)
		r.disk.Inject(nil)
		r.must(r.ReadOnlyErr())
		elapse(time.Minute)
		r.wantErased()
		r.wantIntact(1, 40)
	})
}

func TestFullDiskIsErased(t *testing.T) {
	bubble(t, func(r *fixture) {
		r.share(20)
		idle()
		r.disk.SetCapacity(r.disk.Used())
		if awaitSpace(); r.Shortage() == nil {
			r.t.Fatal("the disk is not full")
		}
		r.delete(2, 3)
		elapse(firstEraseDelay)
		r.wantErased()
		r.must(r.ReadOnlyErr())
		r.wantIntact(1, 100)
	})
}

func TestManifestOfTheLastReleaseHasEverySegmentErased(t *testing.T) {
	bubble(t, func(r *fixture) {
		r.lingerEverywhere()
		r.stop()
		m := manifest{History: r.History()}
		for _, s := range r.segments {
			m.Segments = append(m.Segments, segmentInfo{segmentID: s.segmentID, Size: s.Size, End: s.End})
		}
		data, err := json.Marshal(m)
		r.must(err)
		r.must(disk.Replace(r.disk.Mount(), r.dir.path(manifestFile), manifestFormat.At(1).Wrap(data)))
		r.start()
		r.wantErasedAround(1, 50)
	})
}

func TestEntriesThatTheManifestHadNotCountedAreErasedAfterACrash(t *testing.T) {
	bubble(t, func(r *fixture) {
		r.fill(1, 0, 10)
		r.must(r.stateFiles.saveManifest())
		r.must(r.tryAppend(marked(2, 0, 1)...))
		r.delete(2, 3)
		r.cutPower()
		r.start()
		r.wantErasedAround(1, 10)
	})
}

func TestRestartDoesNotEraseASegmentAgain(t *testing.T) {
	bubble(t, func(r *fixture) {
		r.share(8)
		r.delete(2, 3)
		elapse(firstEraseDelay)
		r.wantErased()
		first := r.files(segmentSuffix)[0]
		r.cutPower()
		r.disk.Inject(func(op disktest.Op) error {
			if op.Path == first {
				r.t.Errorf("the journal did %v", op)
			}
			return nil
		})
		r.start()
		elapse(firstEraseDelay)
	})
}

func TestErasedSegmentsAloneGiveBackEveryLiveEntry(t *testing.T) {
	for _, lost := range [][]string{{indexSuffix}, {manifestFile}, {checkpointFile}, {indexSuffix, manifestFile, checkpointFile}} {
		bubble(t, func(r *fixture) {
			// The segments that follow this group are freed, and with them the record of its sync.
			r.must(r.tryAppend(append(marked(2, 0, 1), entries(1, 0, 30)...)...))
			r.fill(3, 0, 30)
			r.delete(2, 4)
			r.delete(3, 5)
			elapse(firstEraseDelay + testEraseInterval)
			r.wantErased()
			r.stop()
			for _, suffix := range lost {
				for _, path := range r.files(suffix) {
					r.must(r.disk.Mount().Remove(path))
				}
			}
			r.start()
			r.wantEntries(1, 0, 30)
			if r.readErr(2, 0) == nil {
				r.t.Errorf("without %v, an erased entry can be read", lost)
			}
		})
	}
}

func TestCrashAtEveryChangeOfErasureLosesNothingAndErasureGoesOn(t *testing.T) {
	for seed, fault := range []error{disktest.ErrPowerCut, disktest.ErrPowerCut, disktest.ErrKilled, syscall.EIO, syscall.ENOSPC} {
		t.Run(fmt.Sprint(fault, " ", seed), func(t *testing.T) {
			t.Parallel()
			for n, injected := 1, true; injected && !t.Failed(); n++ {
				synctest.Test(t, func(t *testing.T) {
					defer func() {
						if t.Failed() {
							t.Logf("at change %d", n)
						}
					}()
					r := newStoppedFixture(t, uint64(seed<<16|n))
					r.start()
					r.lingerEverywhere()
					idle()
					injected = false
					nth := disktest.Nth(n, fault)
					r.disk.Inject(func(op disktest.Op) error {
						err := nth(op)
						injected = injected || err != nil
						return err
					})
					elapse(firstEraseDelay)
					r.kill()
					r.disk.Inject(nil)
					r.start()
					elapse(firstEraseDelay)
					r.wantErased()
					// What has been erased must stay so.
					r.cutPower()
					r.start()
					r.wantErased()
					r.wantIntact(1, 50)
				})
			}
		})
	}
}
