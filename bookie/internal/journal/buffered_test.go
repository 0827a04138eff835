package journal

import (
	"strings"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/quire-mq/quire/internal/disk"
	"github.com/quire-mq/quire/internal/disk/disktest"
)

func buffered(within time.Duration, batch []Entry) []Entry {
	for i := range batch {
		batch[i].SyncWithin = within
	}
	return batch
}

// buffer appends buffered entries, each in a group of its own.
func (r *rig) buffer(within time.Duration, ledger, first, limit int64) {
	r.t.Helper()
	for _, e := range buffered(within, entries(ledger, first, limit)) {
		r.must(r.tryAppend(e))
	}
}

func (r *rig) wantUnsynced(want bool) {
	r.t.Helper()
	if synctest.Wait(); r.Unsynced() > 0 != want {
		r.t.Fatalf("%d bytes are unsynced", r.Unsynced())
	}
}

func (r *rig) wantKept(run int64, want bool) {
	r.t.Helper()
	if r.KeptBuffered(run) != want {
		r.t.Fatalf("vouches for the buffered entries of run %d: %t", run, !want)
	}
}

func TestBufferedEntriesAreSyncedByTheEarliestDeadline(t *testing.T) {
	bubble(t, func(r *rig) {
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
	for name, need := range map[string]func(*rig) error{
		"a synced entry": func(r *rig) error { return r.tryAppend(entries(2, 0, 1)...) },
		"a fence":        func(r *rig) error { return r.Fence(1).Wait(r.t.Context()) },
		"a copy":         func(r *rig) error { return r.tryCopy(1, 1, 3) },
		"a clean stop":   func(r *rig) error { r.stop(); return nil },
	} {
		t.Run(name, func(t *testing.T) {
			bubble(t, func(r *rig) {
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

func TestOnlyARebootAfterACrashPutsBufferedEntriesInDoubt(t *testing.T) {
	bubble(t, func(r *rig) {
		r.buffer(time.Hour, 1, 0, 3)
		r.kill()
		r.start()
		r.wantKept(1, true)
		r.wantLength(1, 1, 3, true)

		r.stop()
		r.cutPower()
		r.start()
		r.wantKept(2, true)

		r.fill(2, 0, 3)
		r.cutPower()
		for range 2 {
			r.start()
			r.wantKept(3, false)
			r.wantKept(r.run, true)
			r.wantLength(2, 3, 3, true)
			r.stop()
		}
	})
}

type anonymous struct{ disk.FS }

func (anonymous) BootID() string { return "" }

func TestACrashOnAMachineWithoutABootIDCountsAsAReboot(t *testing.T) {
	r := newStoppedRig(t, 1)
	for recorded := range int64(2) {
		r.kill()
		var err error
		r.Journal, err = Open(options(anonymous{r.disk.Mount()}, testDir, r.segmentSize))
		r.must(err)
		_, err = r.BeginRun(recorded)
		r.must(err)
	}
	r.wantKept(1, false)
}

func TestDamageToUnsyncedGroupsIsNoTornWriteUnlessThePowerWasCut(t *testing.T) {
	bubble(t, func(r *rig) {
		r.buffer(time.Hour, 1, 0, 3)
		r.fill(2, 0, 1)
		r.kill()
		r.flip(1, 1, inData)
		r.start()
		r.wantLength(1, 1, 1, false)
		r.wantLength(2, 1, 1, true)
	})
}

func TestBufferedEntriesThatAnIdleJournalHasSyncedAreVouchedFor(t *testing.T) {
	bubble(t, func(r *rig) {
		r.fill(1, 0, 1)
		r.buffer(time.Hour, 1, 1, 3)
		idle()
		r.wantUnsynced(false)
		r.cutPower()
		r.flip(1, 1, inData)
		r.start()
		r.wantDamaged(1)
		r.wantEntries(1, 2, 3)
	})
}

func TestACrashIsRememberedUntilTheNextRunBegins(t *testing.T) {
	bubble(t, func(r *rig) {
		r.kill()
		var err error
		for range 2 {
			r.stop()
			r.Journal, err = Open(options(r.disk.Mount(), testDir, r.segmentSize))
			r.must(err)
		}
		r.DoubtBuffered()
		r.wantKept(1, false)
	})
}

// failReads has the disk fail to read those of its files whose paths end so.
func (r *rig) failReads(suffix string) {
	r.disk.Inject(func(op disktest.Op) error {
		if op.Kind == disktest.Read && strings.HasSuffix(op.Path, suffix) {
			return syscall.EIO
		}
		return nil
	})
}

func TestOnlyADiskThatCanReadNothingForAWhileGoesOffline(t *testing.T) {
	bubble(t, func(r *rig) {
		r.fill(1, 0, 60)
		idle()
		insist := func(times int, pause time.Duration) {
			for range times {
				r.wantErr(r.readErr(1, 0), syscall.EIO)
				time.Sleep(pause)
			}
		}
		path, _ := r.place(1, 0)
		r.failReads(path)
		insist(10*failedReads, failingTime)
		r.must(r.Offline())

		r.wantEntries(1, 59, 60)
		r.failReads(segmentSuffix)
		insist(10*failedReads, 0)
		r.must(r.Offline())
		insist(2, failingTime)
		r.wantErr(r.Offline(), syscall.EIO)
	})
}
