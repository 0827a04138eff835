package journal

import (
	"context"
	"errors"
	"slices"
	"sync"
	"testing"
	"testing/synctest"
)

func TestFenceOutlivesTheData(t *testing.T) {
	r := newFixture(t)
	r.fill(3, 0, 1)
	r.fill(5, 0, 2)
	r.Fence(5)
	r.delete(5, 6)
	r.wantErr(r.tryAppend(entries(5, 2, 3)...), ErrFenced)
	r.wantLength(5, 1, 0, false)
	if len(r.Fenced([]int64{5})) != 1 {
		t.Error("a probe does not show the deleted ledger as fenced")
	}
	// Once the tombstone is forgotten there is still the floor.
	var others []Tombstone
	for ledger := range int64(maxTombstones) {
		others = append(others, Tombstone{10 + ledger, 1 << 20})
	}
	r.must(r.Delete(t.Context(), others))
	r.wantErr(r.tryAppend(entries(5, 0, 1)...), ErrBelowFloor)
	r.fill(3, 1, 2)
	if len(r.table.tombstones) != maxTombstones || len(r.admission.ledgers) != 1 {
		t.Errorf("%d tombstones and %d write states are left", len(r.table.tombstones), len(r.admission.ledgers))
	}
}

func TestOldTombstoneSparesANewerCopy(t *testing.T) {
	r := newFixture(t)
	r.fill(1, 0, 8)
	r.delete(1, 5)
	r.wantErr(r.tryCopy(1, 4, 8), ErrBelowFloor)
	r.must(r.tryCopy(1, 6, 40))
	// This copy fetches nothing, and must still take its stamp.
	r.fill(7, 0, 3)
	r.must(r.tryCopy(7, 9, 3))
	for range 2 {
		r.delete(1, 5)
		r.delete(7, 8)
		r.wantEntries(1, 0, 40)
		r.wantEntries(7, 0, 3)
		r.cutPower()
		r.start()
	}
	r.delete(1, 10)
	r.wantErr(r.readErr(1, 0), ErrNoEntry)
}

func TestTombstoneLastsThoughItsSegmentHasNoLiveEntry(t *testing.T) {
	bubble(t, func(r *fixture) {
		r.must(r.tryAppend(slices.Concat(entries(1, 0, 1), entries(2, 0, 30))...))
		idle()
		hold := r.disk.HoldSyncs(checkpointFile)
		r.delete(1, 5)
		r.fill(3, 0, 70)
		r.delete(3, 6)
		idle()
		r.cutPower()
		hold.Release()
		r.start()
		r.wantErr(r.readErr(1, 0), ErrNoEntry)
	})
}

func TestFenceWaitsForEarlierAppendsWhichNobodySeesUnsynced(t *testing.T) {
	bubble(t, func(r *fixture) {
		r.fill(1, 0, 1)
		synctest.Wait()
		hold := r.disk.HoldSyncs(segmentSuffix)
		_, _, err := r.Append(r.t.Context(), entries(1, 1, 2))
		r.must(err)
		<-hold.Reached()
		earlier := r.Fence(1)
		r.must(r.Fence(2).Wait(r.t.Context()))
		ctx, cancel := context.WithCancel(r.t.Context())
		cancel()
		r.wantErr(earlier.Wait(ctx), context.Canceled)
		r.wantErr(r.readErr(1, 1), ErrNoEntry)
		hold.Release()
		r.must(earlier.Wait(r.t.Context()))
		r.wantLength(1, 1, 2, true)
	})
}

func TestFenceRacingAFirstAppendIsFirstOrSecondForBoth(t *testing.T) {
	r := newFixture(t)
	for ledger := int64(1); ledger <= 200; ledger++ {
		var refused error
		var length int64
		racers := []func(){
			func() { refused = r.tryAppend(entries(ledger, 0, 1)...) },
			func() {
				_ = r.Fence(ledger).Wait(t.Context())
				length, _ = r.Length(ledger, 1)
			},
		}
		var wg sync.WaitGroup
		wg.Go(racers[ledger%2])
		wg.Go(racers[1-ledger%2])
		wg.Wait()
		if length == 0 && !errors.Is(refused, ErrFenced) || length == 1 && refused != nil {
			t.Fatalf("the fence saw %d entries, and the append got %v", length, refused)
		}
	}
}

func TestRepeatAfterAFenceOrACopyIsRefused(t *testing.T) {
	r := newFixture(t)
	r.fill(1, 0, 2)
	r.fill(2, 0, 2)
	r.fill(3, 0, 1)
	r.Fence(1)
	r.must(r.tryCopy(2, 5, 3))
	r.must(r.tryCopy(4, 6, 0))
	for _, ledger := range []int64{1, 2, 4} {
		for entry := range int64(4) {
			r.wantErr(r.tryAppend(entries(ledger, entry, entry+1)...), ErrFenced)
		}
	}
	if got := r.Fenced([]int64{1, 2, 3, 4, 5}); !slices.Equal(got, []int64{1, 2, 4}) {
		t.Errorf("fenced ledgers are %v", got)
	}
	r.fill(3, 1, 2)
}
