package journal

import (
	"errors"
	"slices"
	"syscall"
	"testing"
	"time"
)

func TestOnlyADiskThatCanReadNothingForAWhileGoesOffline(t *testing.T) {
	bubble(t, func(r *fixture) {
		r.fill(1, 0, 60)
		idle()
		readRepeatedly := func(times int, pause time.Duration) {
			for range times {
				r.wantErr(r.readErr(1, 0), syscall.EIO)
				time.Sleep(pause)
			}
		}
		path, _ := r.locate(1, 0)
		r.failReads(path)
		readRepeatedly(10*failedReads, failingTime)
		r.must(r.Offline())

		r.wantEntries(1, 59, 60)
		r.failReads(segmentSuffix)
		readRepeatedly(10*failedReads, 0)
		r.must(r.Offline())
		readRepeatedly(2, failingTime)
		r.wantErr(r.Offline(), syscall.EIO)
	})
}

func TestEveryDamagedLedgerHasItsTurnUntilItIsDeleted(t *testing.T) {
	bubble(t, func(r *fixture) {
		for ledger := int64(1); ledger <= 5; ledger++ {
			r.fill(ledger, 0, 1)
			r.flipBit(ledger, 0, inData)
		}
		r.scrub()
		seen := slices.Concat(r.Damage.Next(2), r.Damage.Next(2), r.Damage.Next(1))
		if slices.Sort(seen); !slices.Equal(seen, []int64{1, 2, 3, 4, 5}) {
			r.t.Errorf("reported %v", seen)
		}
		r.delete(3, 6)
		r.wantDamaged(1, 2, 4, 5)
	})
}

func TestIgnoredDamageStaysIgnoredUntilTheEntryIsBack(t *testing.T) {
	for _, restart := range []func(*fixture){(*fixture).stop, (*fixture).cutPower} {
		bubble(t, func(r *fixture) {
			ctx, c := r.t.Context(), r.NewCopy(1, 2, true)
			r.fill(1, 0, 10)
			r.flipBit(1, 2, inData)
			r.flipBit(1, 8, inData)
			r.scrub()
			r.must(errors.Join(c.Begin(ctx), c.Skip(ctx, 2, 4)))
			r.wantDamaged(1)
			r.must(c.FinishRepair(ctx, 7))
			restart(r)
			r.start()
			r.flipBit(1, 9, inData)
			r.scrub()
			r.wantDamaged()
			r.wantEntries(1, 3, 7)

			r.must(r.tryCopy(1, 3, 7))
			r.flipBit(1, 2, inData)
			r.scrub()
			r.wantDamaged(1)
		})
	}
}
