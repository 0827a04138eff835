package journal

import (
	"bytes"
	"context"
	"errors"
	"math"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"testing/synctest"

	"github.com/quire-mq/quire/internal/disk/disktest"
)

func TestOnlyTheNextEntryIsAccepted(t *testing.T) {
	r := newRig(t)
	r.wantErr(r.tryAppend(entries(1, 1, 2)...), ErrOutOfOrder)
	r.fill(1, 0, 2)
	commit, refusals, err := r.Append(t.Context(), slices.Concat(entries(1, 1, 3), entries(1, 4, 5), entries(2, 0, 1)))
	r.must(errors.Join(err, commit.Wait(t.Context())))
	if len(refusals) != 2 || refusals[0].Index != 0 || refusals[1].Index != 2 {
		t.Fatalf("refused %v; want the repeat and the one after a gap", refusals)
	}
	r.wantLength(1, 1, 3, true)
	r.wantLength(2, 1, 1, true)
}

func TestReadStaysWithinItsBounds(t *testing.T) {
	r := newRig(t)
	r.fill(1, 0, 50)
	two := len(payload(1, 7)) + len(payload(1, 8))
	for _, c := range []struct {
		first, limit   int64
		maxBytes, want int
	}{{7, 50, -1, 1}, {7, 50, two - 1, 1}, {7, 50, two, 2}, {7, 10, 1 << 20, 3}, {0, math.MaxInt64, 1 << 20, 50}} {
		got, err := r.Read(1, c.first, c.limit, c.maxBytes)
		if err != nil || !slices.EqualFunc(got, payloads(1, c.first, c.first+int64(c.want)), bytes.Equal) {
			t.Errorf("%+v: read %d entries and %v", c, len(got), err)
		}
	}
	r.wantErr(r.readErr(1, 50), ErrNoEntry)
	r.wantErr(r.readErr(2, 0), ErrNoEntry)
	r.wantErr(r.readErr(1, -1), ErrInvalid)
}

func TestEntryMayBeEmptyOrLargerThanASegment(t *testing.T) {
	r := newRig(t)
	data := [][]byte{{}, bytes.Repeat([]byte("large"), 2<<20), []byte("small")}
	for i := range data {
		r.must(r.tryAppend(Entry{Ledger: 1, ID: int64(i), Data: data[i]}))
	}
	r.wantErr(r.tryAppend(Entry{Ledger: 1, ID: 3, Data: make([]byte, MaxEntry+1)}), ErrInvalid)
	r.cutPower()
	r.start()
	for i := range data {
		if got, err := r.Read(1, int64(i), 3, 0); err != nil || !bytes.Equal(got[0], data[i]) {
			t.Fatalf("entry %d is wrong: %v", i, err)
		}
	}
}

func TestFenceWaitsForEarlierAppendsWhichNobodySeesUnsynced(t *testing.T) {
	bubble(t, func(r *rig) {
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
	r := newRig(t)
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
	r := newRig(t)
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

func TestTableAndReplayDoNotGrowWithTheBytesStored(t *testing.T) {
	measure := func(rounds int64) (spans, segmentsRead int) {
		bubble(t, func(r *rig) {
			for round := range rounds {
				// Each ledger is in some segments and not in others.
				for ledger := int64(1); ledger <= 50; ledger++ {
					r.fill(ledger, round, round+1)
				}
			}
			synctest.Wait()
			r.cutPower()
			read := make(map[string]bool)
			r.disk.Inject(func(op disktest.Op) error {
				if op.Kind == disktest.Read && strings.HasSuffix(op.Path, segmentSuffix) {
					read[op.Path] = true
				}
				return nil
			})
			r.start()
			r.disk.Inject(nil)
			segmentsRead = len(read)
			for ledger, l := range r.table.ledgers {
				spans += len(l.spans)
				r.wantEntries(ledger, 0, rounds)
			}
		})
		return spans, segmentsRead
	}
	for _, rounds := range []int64{3, 30} {
		if spans, read := measure(rounds); spans != 50 || read != 2 {
			t.Errorf("after %d rounds there are %d spans, and recovery reads %d segments", rounds, spans, read)
		}
	}
}

func TestSealingDoesNotStallAppends(t *testing.T) {
	bubble(t, func(r *rig) {
		hold := r.disk.HoldSyncs(indexSuffix)
		r.fill(1, 0, 60)
		<-hold.Reached()
		r.wantEntries(1, 0, 60)
	})
}

func TestFullQueueSlowsSendersAndDrainsAsOneGroup(t *testing.T) {
	bubble(t, func(r *rig) {
		r.fill(1, 0, 1)
		synctest.Wait()
		hold := r.disk.HoldSyncs(segmentSuffix)
		var commits []*Commit
		var sender sync.WaitGroup
		sender.Go(func() {
			for _, e := range entries(1, 1, 100) {
				commit, _, _ := r.Append(r.t.Context(), []Entry{e})
				commits = append(commits, commit)
				<-hold.Reached()
			}
		})
		synctest.Wait()
		if admitted, groups := len(commits), len(slices.Compact(slices.Clone(commits))); admitted < 10 || admitted > 40 || groups != 2 {
			r.t.Errorf("%d entries were admitted to %d groups while the disk hung", admitted, groups)
		}
		hold.Release()
		sender.Wait()
		r.must(commits[len(commits)-1].Wait(r.t.Context()))
		r.wantEntries(1, 0, 100)
	})
}

func TestFailedSyncIsNeverRetriedAndLeavesReadsAndFences(t *testing.T) {
	for seed := range uint64(10) {
		synctest.Test(t, func(t *testing.T) {
			r := newStoppedRig(t, seed)
			r.start()
			r.fill(1, 0, 3)
			synctest.Wait()
			changes, fail := 0, disktest.Nth(1, syscall.EIO, disktest.Sync)
			r.disk.Inject(func(op disktest.Op) error {
				if op.Kind != disktest.Read {
					changes++
				}
				return fail(op)
			})
			r.wantErr(r.tryAppend(entries(1, 3, 6)...), ErrReadOnly)
			r.wantErr(r.ReadOnly(), syscall.EIO)
			r.wantErr(r.tryAppend(entries(2, 0, 1)...), ErrReadOnly)
			r.wantErr(r.Bury(t.Context(), []Tombstone{{1, 2}}), ErrReadOnly)
			r.wantErr(r.Fence(1).Wait(t.Context()), ErrReadOnly)
			r.wantLength(1, 1, 3, true)
			r.wantEntries(1, 0, 3)
			idle()
			if r.stop(); changes != 2 {
				t.Fatalf("%d changes to the disk; want the write and its sync", changes)
			}
			// The cache still shows the failed group, so the next run must make it last.
			r.start()
			r.wantLength(1, 1, 6, true)
			r.cutPower()
			r.start()
			r.wantEntries(1, 0, 6)
		})
	}
}
