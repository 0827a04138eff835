package journal

import (
	"fmt"
	"strings"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/quire-mq/quire/internal/disk/disktest"
	"github.com/quire-mq/quire/internal/testkit"
)

// An account is what a workload knows of one ledger.
type account struct {
	run int64
	// The journal must hold at least confirmed entries, and at most offered.
	confirmed, offered int64
	// buffered is how many it must hold if it claims to have kept its buffered entries.
	buffered int64
	// stamp is that of the last copy to be confirmed.
	stamp int64
	// maybeDeleted says that a tombstone may have been carried out.
	maybeDeleted bool
}

// A workload does a little of everything until the disk fails it.
type workload struct {
	*fixture
	ledgers map[int64]*account
	err     error
}

func (w *workload) account(ledger int64) *account {
	if w.ledgers[ledger] == nil {
		w.ledgers[ledger] = &account{run: w.run}
	}
	return w.ledgers[ledger]
}

// step lets the background catch up, so that every crash point is reached.
func (w *workload) step(do func() error) {
	if w.err == nil {
		w.err = do()
		synctest.Wait()
	}
}

func (w *workload) append(n int64, ledgers ...int64) {
	w.step(func() error {
		var batch []Entry
		for _, ledger := range ledgers {
			a := w.account(ledger)
			batch = append(batch, entries(ledger, a.offered, a.offered+n)...)
			a.offered += n
		}
		if err := w.tryAppend(batch...); err != nil {
			return err
		}
		for _, ledger := range ledgers {
			w.account(ledger).confirmed += n
		}
		return nil
	})
}

func (w *workload) buffer(n, ledger int64) {
	w.step(func() error {
		a := w.account(ledger)
		a.offered += n
		err := w.tryAppend(buffered(time.Second, entries(ledger, a.offered-n, a.offered))...)
		if err == nil {
			a.buffered = a.offered
		}
		return err
	})
}

func (w *workload) fence(ledger int64) {
	w.step(func() error {
		err := w.Fence(ledger).Wait(w.t.Context())
		if a := w.account(ledger); err == nil {
			a.confirmed = a.offered
		}
		return err
	})
}

func (w *workload) copy(ledger, stamp, length int64) {
	w.step(func() error {
		a := w.account(ledger)
		a.offered = max(a.offered, length)
		err := w.tryCopy(ledger, stamp, length)
		if err == nil {
			a.confirmed, a.stamp = max(a.confirmed, length), stamp
		}
		return err
	})
}

func (w *workload) delete(ledger, stamp int64) {
	w.step(func() error {
		a := w.account(ledger)
		a.maybeDeleted = true
		err := w.Delete(w.t.Context(), []Tombstone{{ledger, stamp}})
		if err == nil {
			*a = account{maybeDeleted: true}
		}
		return err
	})
}

func (w *workload) play() {
	w.step(w.tryStart)
	for range 5 {
		w.append(4, 1, 2)
	}
	w.append(12, 1)
	w.append(3, 2, 3)
	w.step(func() error { time.Sleep(2 * idleTime); return nil })
	w.copy(4, 10, 9)
	w.delete(1, 11)
	w.delete(2, 12)
	w.copy(3, 13, 6)
	w.append(30, 5)
	w.append(30, 5)
	w.copy(1, 14, 7)
	w.append(3, 5, 6)
	w.step(func() error { w.stop(); return w.ReadOnlyErr() })
	w.step(w.tryStart)
	w.delete(5, 15)
	for range 3 {
		w.append(5, 16, 17)
	}
	w.copy(4, 18, 9)
	// This leaves a little of two ledgers in each of several segments, to be compacted.
	for range 4 {
		w.append(2, 19, 20)
		w.append(20, 21)
	}
	w.copy(20, 22, 8)
	w.delete(21, 23)
	w.step(func() error { time.Sleep(2 * idleTime); return nil })
	w.delete(19, 24)
	w.append(25, 25)
	for range 3 {
		w.buffer(3, 26)
		w.buffer(4, 27)
		w.append(1, 25)
		w.buffer(5, 26)
	}
	w.fence(26)
	w.buffer(2, 27)
	w.buffer(2, 27)
}

// verify also narrows the accounts: what a recovery has shown must last.
func (w *workload) verify() {
	w.t.Helper()
	for ledger, a := range w.ledgers {
		if a.stamp > 0 && (!a.maybeDeleted || ledger == 1) {
			// The stamp of a confirmed copy has lasted if this spares it.
			w.must(w.Delete(w.t.Context(), []Tombstone{{ledger, a.stamp}}))
		}
		length, sure := w.Length(ledger, a.run)
		if w.History().KeptBuffered(a.run) {
			a.confirmed = max(a.confirmed, a.buffered)
		}
		deleted := a.maybeDeleted && a.stamp == 0 && length == 0
		if length < a.confirmed && !deleted || length > a.offered {
			w.t.Fatalf("ledger %d has %d entries, of %d confirmed and %d offered", ledger, length, a.confirmed, a.offered)
		}
		if !sure && !a.maybeDeleted {
			w.t.Fatalf("unsure of ledger %d", ledger)
		}
		w.wantEntries(ledger, 0, length)
		w.wantErr(w.readErr(ledger, length), ErrNoEntry)
		a.confirmed, a.offered = length, length
	}
}

// playWithFault plays the workload with a fault at the nth change to the disk. It
// reports false if there were fewer.
func playWithFault(t *testing.T, seed uint64, n int, fault error, after func(*workload)) (injected bool) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		t.Cleanup(func() {
			if t.Failed() {
				t.Logf("seed %d, %v at change %d", seed, fault, n)
			}
		})
		w := &workload{fixture: newStoppedFixture(t, seed<<16|uint64(n)), ledgers: make(map[int64]*account)}
		nth := disktest.Nth(n, fault)
		w.disk.Inject(func(op disktest.Op) error {
			err := nth(op)
			injected = injected || err != nil
			return err
		})
		w.play()
		w.kill()
		if !injected {
			w.must(w.err)
		}
		w.disk.Inject(nil)
		w.err = nil
		after(w)
	})
	return injected
}

// recoverTwice also checks that nothing of a cut tail comes back after new writes.
func recoverTwice(w *workload) {
	w.start()
	w.verify()
	w.append(2, 100)
	w.must(w.err)
	w.cutPower()
	w.start()
	w.verify()
}

func TestCrashAtEveryChangeLosesNothingConfirmed(t *testing.T) {
	for _, c := range []struct {
		fault error
		seeds uint64
	}{{disktest.ErrPowerCut, 3}, {disktest.ErrKilled, 1}, {syscall.EIO, 1}, {syscall.ENOSPC, 1}} {
		t.Run(c.fault.Error(), func(t *testing.T) {
			t.Parallel()
			for seed := range c.seeds {
				n := 1
				for playWithFault(t, seed, n, c.fault, recoverTwice) && !t.Failed() {
					n += testkit.Stride()
				}
			}
		})
	}
}

func TestCrashAtEveryChangeOfRecoveryLosesNothingConfirmed(t *testing.T) {
	t.Parallel()
	faults := []error{disktest.ErrPowerCut, disktest.ErrKilled}
	for n, more := 1, true; more && !t.Failed(); n += 17 * testkit.Stride() {
		for m, recovered := 1, false; !recovered && !t.Failed(); m++ {
			more = playWithFault(t, uint64(m), n, faults[m%2], func(w *workload) {
				w.disk.Inject(disktest.Nth(m, disktest.ErrPowerCut))
				recovered = w.tryStart() == nil
				w.cutPower()
				w.disk.Inject(nil)
				recoverTwice(w)
			})
		}
	}
}

func TestRecoveryOutlastsCrashAfterCrash(t *testing.T) {
	t.Parallel()
	faults := []error{disktest.ErrPowerCut, disktest.ErrKilled}
	for n, more := 1, true; more && !t.Failed(); n += 3 * testkit.Stride() {
		more = playWithFault(t, 9, n, faults[n%2], func(w *workload) {
			// Each recovery gets one change further than the one before.
			for m := 1; ; m++ {
				w.disk.Inject(disktest.Nth(m, faults[(n/2+m)%2]))
				err := w.tryStart()
				w.kill()
				if err == nil {
					break
				}
			}
			w.disk.Inject(nil)
			w.start()
			w.verify()
		})
	}
}

func TestCrashWorkloadRollsFreesCompactsAndReusesSegments(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w := &workload{fixture: newStoppedFixture(t, 1), ledgers: make(map[int64]*account)}
		seen := make(map[string]int)
		w.disk.Inject(func(op disktest.Op) error {
			seen[fmt.Sprint(op.Kind, op.Path[strings.LastIndexAny(op.Path, "./"):])]++
			return nil
		})
		w.play()
		w.must(w.err)
		w.stop()
		if seen["rename.spare"] < 3 || seen["rename.segment"] < 2 || seen["remove.index"] < 2 || w.Counts.CompactedBytes.Load() < testSegmentSize/2 {
			t.Errorf("the workload did %v, and compacted %d bytes", seen, w.Counts.CompactedBytes.Load())
		}
	})
}
