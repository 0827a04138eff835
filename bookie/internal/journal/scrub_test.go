package journal

import (
	"context"
	"errors"
	"log/slog"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/quire-mq/quire/internal/disk/disktest"
)

// scrubFor runs the scrub as a bookie does.
func (r *fixture) scrubFor(d, interval time.Duration) {
	ctx, cancel := context.WithCancel(r.t.Context())
	var scrub sync.WaitGroup
	scrub.Go(func() { r.Scrub(ctx, interval) })
	time.Sleep(d)
	cancel()
	scrub.Wait()
}

func indexOf(segment string) string { return strings.TrimSuffix(segment, segmentSuffix) + indexSuffix }

func TestScrubFindsDamageThatNobodyHasRead(t *testing.T) {
	corruptions := map[string]func(r *fixture, path string, at int64) error{
		"flipped data":   func(r *fixture, path string, at int64) error { return r.disk.FlipBit(path, 8*(at+inData)) },
		"flipped header": func(r *fixture, path string, at int64) error { return r.disk.FlipBit(path, 8*(at+inRecordHeader)) },
		"short":          func(r *fixture, path string, at int64) error { return r.disk.Shorten(path, at) },
		"removed":        func(r *fixture, path string, _ int64) error { return r.disk.Mount().Remove(path) },
		"removed with its index": func(r *fixture, path string, _ int64) error {
			return errors.Join(r.disk.Mount().Remove(path), r.dir.remove(indexOf(path)))
		},
	}
	for name, corruption := range corruptions {
		for _, when := range []string{"sealed", "being written", "stopped"} {
			t.Run(name+", "+when, func(t *testing.T) {
				bubble(t, func(r *fixture) {
					r.must(r.tryAppend(entries(1, 0, 30)...))
					r.fill(2, 0, 70)
					idle()
					r.scrub()
					r.wantDamaged()
					entry := int64(30)
					if when == "being written" {
						entry = 69
					}
					path, at := r.locate(2, entry)
					if when == "stopped" {
						r.stop()
					}
					if r.must(corruption(r, path, at)); when == "stopped" {
						r.start()
					}
					r.scrubFor(2*scrubDelay, 24*time.Hour)
					for range 2 {
						r.wantDamaged(2)
					}
					r.must(r.tryCopy(2, 3, 70))
					r.scrub()
					r.wantDamaged()
					r.wantEntries(2, 0, 70)
				})
			})
		}
	}
}

func TestEntriesThatWereRewrittenOutOfOrderAreNotTakenForUnindexed(t *testing.T) {
	bubble(t, func(r *fixture) {
		const ledgers = 3
		for ledger := int64(1); ledger <= ledgers; ledger++ {
			r.fill(ledger, 0, 6)
			c := r.NewCopy(ledger, ledgers+1, true)
			for _, e := range []interval{{3, 5}, {1, 5}} {
				r.must(c.Store(r.t.Context(), e.first, payloads(ledger, e.first, e.limit)))
			}
		}
		unindexed, err := r.store.findUnindexed(func(int64) error { return nil })
		r.must(err)
		for ledger, set := range unindexed {
			if len(set) > 0 {
				t.Errorf("ledger %d is said to lack %v", ledger, set)
			}
		}
	})
}

func TestScrubRewritesDerivedFilesBeforeAStartNeedsThem(t *testing.T) {
	for _, suffix := range []string{indexSuffix, manifestFile, checkpointFile} {
		bubble(t, func(r *fixture) {
			r.fill(1, 0, 60)
			idle()
			path := r.files(suffix)[0]
			want := r.contents(path)
			r.must(r.disk.FlipBit(path, 8*int64(len(want)-6)))
			if r.scrub(); !slices.Equal(r.contents(path), want) {
				r.t.Errorf("%s was not rewritten", path)
			}
			r.wantDamaged()
			r.cutPower()
			r.start()
			r.wantLength(1, 1, 60, true)
		})
	}
}

func TestScrubReportsWhatTheDiskCannotReadAndGivesNothingUp(t *testing.T) {
	bubble(t, func(r *fixture) {
		r.fill(1, 0, 5)
		r.disk.Inject(func(op disktest.Op) error {
			if op.Kind == disktest.Read && strings.HasSuffix(op.Path, segmentSuffix) {
				return syscall.EIO
			}
			return nil
		})
		r.scrub()
		r.wantDamaged(1)
		r.disk.Inject(nil)
		r.wantLength(1, 1, 5, true)
		r.must(r.NewCopy(1, 2, true).FinishRepair(r.t.Context(), 5))
		r.wantDamaged()
	})
}

func TestScrubKeepsToItsIntervalAndRestartsStarveNoSegment(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newStoppedFixture(t, 1)
		r.segmentSize = 1 << 20
		r.start()
		for ledger := int64(1); ledger <= 4; ledger++ {
			r.must(r.tryAppend(Entry{Ledger: ledger, ID: 0, Data: make([]byte, 1<<20)}))
		}
		r.scrubFor(150*time.Minute, time.Hour)
		if passes := r.Counts.ScrubPasses.Load(); passes != 3 {
			t.Errorf("%d passes in two and a half intervals", passes)
		}
		r.must(r.disk.FlipBit(r.dir.pathOf(4, segmentSuffix), 8*5000))
		// Each scrub lasts long enough for one segment, and not for all.
		for tries := 0; len(r.Damage.Next(1)) == 0; tries++ {
			if r.scrubFor(scrubDelay+200*time.Millisecond, time.Hour); tries == 100 || r.Counts.ScrubPasses.Load() != 3 {
				t.Fatalf("after %d starts and %d passes, the damage is not found", tries, r.Counts.ScrubPasses.Load())
			}
		}
	})
}

func TestScrubRacingCompactionAndDeletesSeesNoDamage(t *testing.T) {
	r := newFixture(t)
	ctx, cancel := context.WithCancel(t.Context())
	var scrub sync.WaitGroup
	scrub.Go(func() {
		for ctx.Err() == nil {
			newScrubber(r.Journal, time.Nanosecond).pass(ctx)
		}
	})
	for round := range int64(30) {
		r.interleave(2*round+1, 2*round+2, 15)
		r.delete(2*round+2, 100)
		r.wantEntries(round|1, 0, 15)
	}
	cancel()
	scrub.Wait()
	r.wantDamaged()
}

func TestScrubIsQuietAboutASegmentThatIsFreedAndShrunkUnderIt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newStoppedFixture(t, 1)
		r.segmentSize = 4 << 20
		r.start()
		for entry := range int64(4) {
			r.must(r.tryAppend(Entry{Ledger: 1, ID: entry, Data: make([]byte, 1<<20)}))
		}
		r.stop()
		var log strings.Builder
		opts := options(r.disk.Mount(), testDir, r.segmentSize)
		opts.Logger = slog.New(slog.NewTextHandler(&log, nil))
		j, err := Open(opts)
		r.must(err)
		r.Journal = j

		var scrub sync.WaitGroup
		scrub.Go(r.scrub)
		synctest.Wait() // It is part of the way through, and keeping to its rate.
		r.delete(1, 2)
		synctest.Wait()
		r.must(r.space.reserve.release(maxSpares * 2 * r.segmentSize))
		scrub.Wait()
		if freed := r.Counts.FreedSegments.Load(); freed == 0 || log.Len() > 0 {
			t.Errorf("freed %d segments, and logged %q", freed, log.String())
		}
	})
}
