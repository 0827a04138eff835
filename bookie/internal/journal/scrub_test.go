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

func (r *rig) scrub() { r.newScrubber(r.t.Context(), time.Hour).pass() }

// scrubFor runs the scrub as a bookie does.
func (r *rig) scrubFor(d, interval time.Duration) {
	ctx, cancel := context.WithCancel(r.t.Context())
	var scrub sync.WaitGroup
	scrub.Go(func() { r.Scrub(ctx, interval) })
	time.Sleep(d)
	cancel()
	scrub.Wait()
}

func (r *rig) wantDamaged(want ...int64) {
	r.t.Helper()
	if got := slices.Sorted(slices.Values(r.Damaged(100))); !slices.Equal(got, want) {
		r.t.Fatalf("reports damage in %v, want %v", got, want)
	}
}

func (r *rig) wantNext(entry, want int64) {
	r.t.Helper()
	err := r.readErr(1, entry)
	if damage, ok := errors.AsType[*DamageError](err); !ok || damage.Next != want {
		r.t.Fatalf("entry %d gave %v, %+v; want damage up to %d", entry, err, damage, want)
	}
}

func indexOf(segment string) string { return strings.TrimSuffix(segment, segmentSuffix) + indexSuffix }

func TestScrubFindsDamageThatNobodyHasRead(t *testing.T) {
	harms := map[string]func(r *rig, path string, at int64) error{
		"flipped data":   func(r *rig, path string, at int64) error { return r.disk.FlipBit(path, 8*(at+inData)) },
		"flipped header": func(r *rig, path string, at int64) error { return r.disk.FlipBit(path, 8*(at+inRecordHeader)) },
		"short":          func(r *rig, path string, at int64) error { return r.disk.Shorten(path, at) },
		"removed":        func(r *rig, path string, _ int64) error { return r.disk.Mount().Remove(path) },
		"removed with its index": func(r *rig, path string, _ int64) error {
			return errors.Join(r.disk.Mount().Remove(path), r.remove(indexOf(path)))
		},
	}
	for name, harm := range harms {
		for _, when := range []string{"sealed", "being written", "stopped"} {
			t.Run(name+", "+when, func(t *testing.T) {
				bubble(t, func(r *rig) {
					r.must(r.tryAppend(entries(1, 0, 30)...))
					r.fill(2, 0, 70)
					idle()
					r.scrub()
					r.wantDamaged()
					entry := int64(30)
					if when == "being written" {
						entry = 69
					}
					path, at := r.place(2, entry)
					if when == "stopped" {
						r.stop()
					}
					if r.must(harm(r, path, at)); when == "stopped" {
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

func TestScrubMendsDerivedFilesBeforeAStartNeedsThem(t *testing.T) {
	for _, suffix := range []string{indexSuffix, manifestFile, checkpointFile} {
		bubble(t, func(r *rig) {
			r.fill(1, 0, 60)
			idle()
			path := r.files(suffix)[0]
			want := r.contents(path)
			r.must(r.disk.FlipBit(path, 8*int64(len(want)-6)))
			if r.scrub(); !slices.Equal(r.contents(path), want) {
				r.t.Errorf("%s was not mended", path)
			}
			r.wantDamaged()
			r.cutPower()
			r.start()
			r.wantLength(1, 1, 60, true)
		})
	}
}

func TestScrubReportsWhatTheDiskCannotReadAndGivesNothingUp(t *testing.T) {
	bubble(t, func(r *rig) {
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
		r.must(r.Settle(r.t.Context(), Copy{1, 2, true}, 5))
		r.wantDamaged()
	})
}

func TestScrubKeepsToItsIntervalAndRestartsStarveNoSegment(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newStoppedRig(t, 1)
		r.segmentSize = 1 << 20
		r.start()
		for ledger := int64(1); ledger <= 4; ledger++ {
			r.must(r.tryAppend(Entry{Ledger: ledger, ID: 0, Data: make([]byte, 1<<20)}))
		}
		r.scrubFor(150*time.Minute, time.Hour)
		if passes := r.Counts.Scrubs.Load(); passes != 3 {
			t.Errorf("%d passes in two and a half intervals", passes)
		}
		r.must(r.disk.FlipBit(r.pathOf(4, segmentSuffix), 8*5000))
		// Each scrub lasts long enough for one segment, and not for all.
		for tries := 0; len(r.Damaged(1)) == 0; tries++ {
			if r.scrubFor(scrubDelay+200*time.Millisecond, time.Hour); tries == 100 || r.Counts.Scrubs.Load() != 3 {
				t.Fatalf("after %d starts and %d passes, the damage is not found", tries, r.Counts.Scrubs.Load())
			}
		}
	})
}

func TestScrubRacingCompactionAndDropsSeesNoDamage(t *testing.T) {
	r := newRig(t)
	ctx, cancel := context.WithCancel(t.Context())
	var scrub sync.WaitGroup
	scrub.Go(func() {
		for ctx.Err() == nil {
			r.newScrubber(ctx, time.Nanosecond).pass()
		}
	})
	for round := range int64(30) {
		r.interleave(2*round+1, 2*round+2, 15)
		r.bury(2*round+2, 100)
		r.wantEntries(round|1, 0, 15)
	}
	cancel()
	scrub.Wait()
	r.wantDamaged()
}

func TestDamageSaysWhereItEnds(t *testing.T) {
	bubble(t, func(r *rig) {
		r.fill(1, 0, 60)
		for _, entry := range []int64{10, 11, 12, 14, 58, 59} {
			r.flip(1, entry, inData)
		}
		r.wantNext(10, 13)
		r.wantNext(12, 13)
		r.wantNext(14, 15)
		r.wantNext(58, 0)
	})
}

func TestEveryDamagedLedgerHasItsTurnUntilItIsDropped(t *testing.T) {
	bubble(t, func(r *rig) {
		for ledger := int64(1); ledger <= 5; ledger++ {
			r.fill(ledger, 0, 1)
			r.flip(ledger, 0, inData)
		}
		r.scrub()
		seen := slices.Concat(r.Damaged(2), r.Damaged(2), r.Damaged(1))
		if slices.Sort(seen); !slices.Equal(seen, []int64{1, 2, 3, 4, 5}) {
			r.t.Errorf("reported %v", seen)
		}
		r.bury(3, 6)
		r.wantDamaged(1, 2, 4, 5)
	})
}

func TestExcusedDamageStaysExcusedUntilTheEntryIsBack(t *testing.T) {
	for _, restart := range []func(*rig){(*rig).stop, (*rig).cutPower} {
		bubble(t, func(r *rig) {
			ctx, c := r.t.Context(), Copy{1, 2, true}
			r.fill(1, 0, 10)
			r.flip(1, 2, inData)
			r.flip(1, 8, inData)
			r.scrub()
			r.must(errors.Join(r.Adopt(ctx, c), r.Skip(ctx, c, 2, 4)))
			r.wantDamaged(1)
			r.must(r.Settle(ctx, c, 7))
			restart(r)
			r.start()
			r.flip(1, 9, inData)
			r.scrub()
			r.wantDamaged()
			r.wantEntries(1, 3, 7)

			r.must(r.tryCopy(1, 3, 7))
			r.flip(1, 2, inData)
			r.scrub()
			r.wantDamaged(1)
		})
	}
}

func TestScrubIsQuietAboutASegmentThatIsFreedAndShrunkUnderIt(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newStoppedRig(t, 1)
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
		r.bury(1, 2)
		synctest.Wait()
		r.must(r.reserve.release(maxSpares * 2 * r.segmentSize))
		scrub.Wait()
		if freed := r.Counts.Freed.Load(); freed == 0 || log.Len() > 0 {
			t.Errorf("freed %d segments, and logged %q", freed, log.String())
		}
	})
}
