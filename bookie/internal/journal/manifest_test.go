package journal

import (
	"testing"
	"time"

	"github.com/quire-mq/quire/internal/disk"
)

func (r *fixture) wantKept(run int64, want bool) {
	r.t.Helper()
	if r.History().KeptBuffered(run) != want {
		r.t.Fatalf("is sure of the buffered entries of run %d: %t", run, !want)
	}
}

func TestOnlyARebootAfterACrashMakesBufferedEntriesUnsure(t *testing.T) {
	bubble(t, func(r *fixture) {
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

type noBootID struct{ disk.FS }

func (noBootID) BootID() string { return "" }

func TestACrashOnAMachineWithoutABootIDCountsAsAReboot(t *testing.T) {
	r := newStoppedFixture(t, 1)
	for recorded := range int64(2) {
		r.kill()
		var err error
		r.Journal, err = Open(options(noBootID{r.disk.Mount()}, testDir, r.segmentSize))
		r.must(err)
		_, err = r.Runs.Begin(recorded)
		r.must(err)
	}
	r.wantKept(1, false)
}

func TestACrashIsRememberedUntilTheNextRunBegins(t *testing.T) {
	bubble(t, func(r *fixture) {
		r.kill()
		var err error
		for range 2 {
			r.stop()
			r.Journal, err = Open(options(r.disk.Mount(), testDir, r.segmentSize))
			r.must(err)
		}
		r.Runs.NoteDiskTrouble()
		r.wantKept(1, false)
	})
}

func TestDiskOlderThanTheMetastoreKnowsIsUnsure(t *testing.T) {
	r := newFixture(t)
	r.fill(1, 0, 2)
	r.stop()
	r.run = 3
	for range 2 {
		r.start()
		r.wantLength(1, 1, 2, false)
		r.wantLength(2, 3, 0, false)
		r.wantLength(3, 4, 0, true)
		r.cutPower()
	}
}

func TestOnlyARecordedRunThatWasClosedHasEndedCleanly(t *testing.T) {
	r := newFixture(t)
	for _, c := range []struct {
		name    string
		end     func()
		crashed bool
	}{
		{"closed", r.stop, false},
		{"killed", r.kill, true},
		{"without power", r.cutPower, true},
		{"abandoned", func() { r.Runs.Abandon(); r.stop() }, true},
	} {
		run := r.run
		c.end()
		// A clean run that follows changes nothing.
		r.start()
		r.stop()
		r.start()
		if r.History().CrashedSince(run) != c.crashed || r.History().CrashedSince(run+1) {
			t.Errorf("a run that was %s counts as crashed: %t, and the next: %t",
				c.name, r.History().CrashedSince(run), r.History().CrashedSince(run+1))
		}
	}
}

// A disk that has gone back may have lost a tombstone, so a ledger that shows no damage may be one that was deleted.
func TestADiskThatIsOlderThanItsRecordedRunReportsEveryLedger(t *testing.T) {
	r := newFixture(t)
	r.fill(1, 0, 3)
	r.fill(2, 0, 3)
	r.stop()
	r.start()
	r.wantDamaged()

	_, err := r.Runs.Begin(r.run + 1)
	r.must(err)
	r.wantDamaged(1, 2)
}
