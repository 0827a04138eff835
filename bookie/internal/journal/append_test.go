package journal

import (
	"bytes"
	"errors"
	"slices"
	"sync"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/quire-mq/quire/internal/disk"
	"github.com/quire-mq/quire/internal/disk/disktest"
)

func TestOnlyTheNextEntryIsAccepted(t *testing.T) {
	r := newFixture(t)
	r.wantErr(r.tryAppend(entries(1, 1, 2)...), ErrOutOfOrder)
	r.fill(1, 0, 2)
	completion, refusals, err := r.Append(t.Context(), slices.Concat(entries(1, 1, 3), entries(1, 4, 5), entries(2, 0, 1)))
	r.must(errors.Join(err, completion.Wait(t.Context())))
	if len(refusals) != 2 || refusals[0].Index != 0 || refusals[1].Index != 2 {
		t.Fatalf("refused %v; want the repeat and the one after a gap", refusals)
	}
	r.wantLength(1, 1, 3, true)
	r.wantLength(2, 1, 1, true)
}

func TestEntryMayBeEmptyOrLargerThanASegment(t *testing.T) {
	r := newFixture(t)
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

func TestFullQueueSlowsSendersAndDrainsAsOneGroup(t *testing.T) {
	bubble(t, func(r *fixture) {
		r.fill(1, 0, 1)
		synctest.Wait()
		hold := r.disk.HoldSyncs(segmentSuffix)
		var completions []*Completion
		var sender sync.WaitGroup
		sender.Go(func() {
			for _, e := range entries(1, 1, 100) {
				completion, _, _ := r.Append(r.t.Context(), []Entry{e})
				completions = append(completions, completion)
				<-hold.Reached()
			}
		})
		synctest.Wait()
		if admitted, groups := len(completions), len(slices.Compact(slices.Clone(completions))); admitted < 10 || admitted > 40 || groups != 2 {
			r.t.Errorf("%d entries were admitted to %d groups while the disk hung", admitted, groups)
		}
		hold.Release()
		sender.Wait()
		r.must(completions[len(completions)-1].Wait(r.t.Context()))
		r.wantEntries(1, 0, 100)
	})
}

func TestFailedSyncIsNeverRetriedAndLeavesReadsAndFences(t *testing.T) {
	for seed := range uint64(10) {
		synctest.Test(t, func(t *testing.T) {
			r := newStoppedFixture(t, seed)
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
			r.wantErr(r.ReadOnlyErr(), syscall.EIO)
			r.wantErr(r.tryAppend(entries(2, 0, 1)...), ErrReadOnly)
			r.wantErr(r.Delete(t.Context(), []Tombstone{{1, 2}}), ErrReadOnly)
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

func buffered(within time.Duration, batch []Entry) []Entry {
	for i := range batch {
		batch[i].SyncWithin = within
	}
	return batch
}

// buffer appends buffered entries, each in a group of its own.
func (r *fixture) buffer(within time.Duration, ledger, first, limit int64) {
	r.t.Helper()
	for _, e := range buffered(within, entries(ledger, first, limit)) {
		r.must(r.tryAppend(e))
	}
}

func (r *fixture) wantUnsynced(want bool) {
	r.t.Helper()
	if synctest.Wait(); r.Unsynced() > 0 != want {
		r.t.Fatalf("%d bytes are unsynced", r.Unsynced())
	}
}

func TestBufferedEntriesAreSyncedByTheEarliestDeadline(t *testing.T) {
	bubble(t, func(r *fixture) {
		r.buffer(time.Hour, 1, 0, 2)
		r.buffer(time.Second, 2, 0, 1)
		time.Sleep(time.Second - time.Millisecond)
		r.buffer(time.Second, 2, 1, 2)
		r.wantUnsynced(true)
		r.wantEntries(2, 0, 2)
		time.Sleep(time.Millisecond)
		r.wantUnsynced(false)
		r.cutPower()
		r.start()
		r.wantEntries(1, 0, 2)
		r.wantEntries(2, 0, 2)
	})
}

func TestWhateverNeedsBufferedEntriesDurableSyncsThem(t *testing.T) {
	for name, need := range map[string]func(*fixture) error{
		"a synced entry": func(r *fixture) error { return r.tryAppend(entries(2, 0, 1)...) },
		"a fence":        func(r *fixture) error { return r.Fence(1).Wait(r.t.Context()) },
		"a copy":         func(r *fixture) error { return r.tryCopy(1, 1, 3) },
		"a clean stop":   func(r *fixture) error { r.stop(); return nil },
	} {
		t.Run(name, func(t *testing.T) {
			bubble(t, func(r *fixture) {
				r.buffer(time.Hour, 1, 0, 3)
				r.wantUnsynced(true)
				r.must(need(r))
				r.wantUnsynced(false)
				r.cutPower()
				r.start()
				r.wantEntries(1, 0, 3)
			})
		})
	}
}

func TestBufferedEntriesThatAnIdleJournalHasSyncedGetASyncMarker(t *testing.T) {
	bubble(t, func(r *fixture) {
		r.fill(1, 0, 1)
		r.buffer(time.Hour, 1, 1, 3)
		idle()
		r.wantUnsynced(false)
		r.cutPower()
		r.flipBit(1, 1, inData)
		r.start()
		r.wantDamaged(1)
		r.wantEntries(1, 2, 3)
	})
}

// largeCount is how many of the tests' entries make a large group.
const largeCount = 800

// The real disk, since it alone has a cache to keep in step with direct writes.
func TestLargeAndSmallGroupsMixOnARealDisk(t *testing.T) {
	r := &fixture{t: t}
	opts := options(disk.OS{}, t.TempDir(), 8*largeGroup)
	var length int64
	for range 2 {
		var err error
		r.Journal, err = Open(opts)
		r.must(err)
		r.run, err = r.Runs.Begin(r.run)
		r.must(err)
		r.wantEntries(r.run-1, 0, length)
		length = 0
		for i := range 24 {
			count := []int64{largeCount, largeCount + 1, 2 * largeCount, 1}[i%4]
			r.must(r.tryAppend(entries(r.run, length, length+count)...))
			// A small read has the cache read ahead, over what is yet to be written.
			r.wantEntries(r.run, length+count-1, length+count)
			r.wantEntries(r.run, length, length+count)
			length += count
		}
		r.Close()
	}
}
