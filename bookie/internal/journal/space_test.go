package journal

import (
	"errors"
	"strings"
	"syscall"
	"testing"
	"testing/synctest"

	"github.com/quire-mq/quire/internal/disk/disktest"
)

// exhaust interleaves two ledgers until there is no room, and returns the length of
// the one that is to stay.
func (r *fixture) exhaust(stays, goes int64) (length int64) {
	r.t.Helper()
	for ; ; length++ {
		err := r.tryAppend(append(entries(stays, length, length+1), entries(goes, 3*length, 3*length+3)...)...)
		if synctest.Wait(); err != nil {
			r.wantErr(err, ErrReadOnly)
			r.wantShortage(true)
			return length
		}
	}
}

func (r *fixture) wantShortage(want bool) {
	r.t.Helper()
	r.must(r.ReadOnlyErr())
	if err := r.Shortage(); (err != nil) != want || want && !strings.Contains(err.Error(), "out of space") {
		r.t.Fatalf("the shortage is %v, with %+v", err, r.Usage())
	}
}

// fillDisk has something else take all that is free.
func (r *fixture) fillDisk() {
	synctest.Wait()
	r.disk.SetCapacity(r.disk.Used())
}

func TestFullDiskStillFencesRecoversRestartsAndFreesSpace(t *testing.T) {
	const size = 24 * testSegmentSize
	for name, restart := range map[string]func(*fixture){
		"running":   func(*fixture) {},
		"stopped":   func(r *fixture) { r.stop(); r.fillDisk(); r.start() },
		"power cut": func(r *fixture) { r.cutPower(); r.fillDisk(); r.start() },
	} {
		t.Run(name, func(t *testing.T) {
			bubble(t, func(r *fixture) {
				r.disk.SetCapacity(size)
				length := r.exhaust(1, 2)
				r.fillDisk()
				restart(r)
				r.wantShortage(true)
				r.must(r.Fence(1).Wait(r.t.Context()))
				r.wantLength(1, 1, length, true)
				r.wantErr(r.NewCopy(1, 3, true).Begin(r.t.Context()), ErrReadOnly)
				r.must(r.tryCopy(1, 3, length+8))
				r.fillDisk()
				restart(r)

				// No segment dies of this: space comes only from compaction.
				r.delete(2, 4)
				awaitSpace()
				r.wantShortage(false)
				r.fill(5, 0, 100)
				r.cutPower()
				r.start()
				r.wantEntries(1, 0, length+8)
				r.wantEntries(5, 0, 100)
			})
		})
	}
}

func TestSpaceThatIsHeldBackOutlastsAPowerCut(t *testing.T) {
	for seed := range uint64(20) {
		synctest.Test(t, func(t *testing.T) {
			r := newStoppedFixture(t, seed)
			r.disk.SetCapacity(24 * testSegmentSize)
			r.start()
			length := r.exhaust(1, 2)
			r.cutPower()
			r.fillDisk()
			r.start()
			r.wantEntries(1, 0, length)
		})
	}
}

func TestRecoveryCopiesLeaveRoomToFreeSpace(t *testing.T) {
	bubble(t, func(r *fixture) {
		r.interleave(1, 2, 60)
		r.fillDisk()
		awaitSpace()
		r.wantShortage(true)
		r.wantErr(r.tryCopy(3, 4, 1000), ErrReadOnly)
		copied, _ := r.Length(3, 1)
		if copied < 20 {
			r.t.Errorf("there was room for only %d entries", copied)
		}
		r.fillDisk()
		r.cutPower()
		r.start()
		r.delete(2, 5)
		awaitSpace()
		r.wantShortage(false)
		r.wantEntries(1, 0, 60)
		r.wantEntries(3, 0, copied)
	})
}

func TestMaxDiskIsKeptToAndHasHysteresis(t *testing.T) {
	for _, segments := range []int64{MinSegments, 40} {
		synctest.Test(t, func(t *testing.T) {
			r := newStoppedFixture(t, 1)
			r.maxDisk = segments * testSegmentSize
			r.start()
			most := int64(0)
			for round := range int64(3) {
				stays, goes := 3*round+1, 3*round+2
				r.exhaust(stays, goes)
				most = max(most, r.disk.Used())
				awaitSpace()
				r.wantShortage(true)
				if u := r.Usage(); u.Free != r.maxDisk-r.disk.Used() {
					t.Errorf("%+v, with %d of %d used", u, r.disk.Used(), r.maxDisk)
				}
				r.delete(goes, goes+1)
				awaitSpace()
				r.wantShortage(false)
				r.delete(stays, goes+1)
				awaitSpace()
			}
			if most > r.maxDisk || most < r.maxDisk-2*testSegmentSize {
				t.Errorf("used %d bytes of %d", most, r.maxDisk)
			}
		})
	}
}

func TestLittleSpaceFreedDoesNotResumeAppends(t *testing.T) {
	bubble(t, func(r *fixture) {
		const size = 16 * testSegmentSize
		r.disk.SetCapacity(size)
		r.exhaust(1, 2)
		r.disk.SetCapacity(size + testSegmentSize/3)
		awaitSpace()
		r.wantShortage(true)
		r.disk.SetCapacity(size + testSegmentSize)
		awaitSpace()
		r.wantShortage(false)
	})
}

func TestLoweredMaxDiskDoesNotBlockFreeingSpace(t *testing.T) {
	bubble(t, func(r *fixture) {
		r.interleave(1, 2, 80)
		r.stop()
		r.maxDisk = 12 * testSegmentSize
		r.start()
		r.wantShortage(true)
		r.delete(2, 3)
		awaitSpace()
		r.wantShortage(false)
		r.wantEntries(1, 0, 80)
	})
}

func TestGroupThatFindsNoRoomIsRefusedAndNothingFails(t *testing.T) {
	bubble(t, func(r *fixture) {
		r.fill(1, 0, 2)
		r.fill(2, 0, 2)
		// The journal has yet to notice, so it admits more than any segment holds.
		r.fillDisk()
		hold := r.disk.HoldSyncs(segmentSuffix)
		_, _, err := r.Append(r.t.Context(), entries(2, 2, 3))
		r.must(err)
		<-hold.Reached()
		large, _, err := r.Append(r.t.Context(), append(entries(1, 2, 100), entries(2, 3, 5)...))
		r.must(err)
		fence := r.Fence(1)
		hold.Release()
		r.wantErr(large.Wait(r.t.Context()), ErrReadOnly)
		r.wantErr(fence.Wait(r.t.Context()), ErrReadOnly)
		r.wantShortage(true)
		r.wantLength(1, 1, 2, true)
		r.must(r.tryCopy(1, 3, 4))

		r.disk.SetCapacity(1 << 30)
		awaitSpace()
		r.wantErr(r.tryAppend(entries(1, 4, 5)...), ErrFenced)
		r.fill(2, 3, 50)
		r.cutPower()
		r.start()
		r.wantLength(1, 1, 4, true)
		r.wantEntries(2, 0, 50)
	})
}

func TestDiskThatTakesNothingAtAllForAWhileIsSurvived(t *testing.T) {
	for name, full := range map[string]func(*fixture){
		"capacity": func(r *fixture) { r.disk.SetCapacity(0) },
		"quota": func(r *fixture) {
			r.disk.Inject(func(op disktest.Op) error {
				if op.Kind == disktest.Create || op.Kind == disktest.Resize {
					return syscall.EDQUOT
				}
				return nil
			})
		},
	} {
		t.Run(name, func(t *testing.T) {
			bubble(t, func(r *fixture) {
				r.interleave(1, 2, 20)
				synctest.Wait()
				full(r)
				length := r.exhaust(3, 4)
				if err := r.Delete(r.t.Context(), []Tombstone{{2, 5}}); !errors.Is(err, ErrReadOnly) {
					r.must(err)
				}
				awaitSpace()
				r.must(r.ReadOnlyErr())

				r.disk.SetCapacity(1 << 30)
				r.disk.Inject(nil)
				awaitSpace()
				r.wantShortage(false)
				r.fill(3, length, length+50)
				r.cutPower()
				r.start()
				r.wantEntries(1, 0, 20)
				r.wantLength(3, 1, length+50, true)
			})
		})
	}
}

func TestSparesThatAreRemovedAreMadeAgain(t *testing.T) {
	bubble(t, func(r *fixture) {
		synctest.Wait()
		before := r.disk.Used()
		for _, path := range r.files(spareSuffix) {
			r.must(r.disk.Mount().Remove(path))
		}
		if awaitSpace(); r.disk.Used() != before || before < (1+minSpares)*testSegmentSize {
			r.t.Errorf("used %d bytes, and now %d", before, r.disk.Used())
		}
	})
}
