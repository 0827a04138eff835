package journal

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/quire-mq/quire/internal/backoff"
	"github.com/quire-mq/quire/internal/disk/disktest"
)

// failAll makes some kinds of operation fail from now on.
func (r *fixture) failAll(shortage error, kinds ...disktest.Kind) {
	r.disk.Inject(func(op disktest.Op) error {
		if slices.Contains(kinds, op.Kind) {
			return shortage
		}
		return nil
	})
}

// awaitShortage waits until the journal reports want.
func (r *fixture) awaitShortage(want error) {
	r.t.Helper()
	ctx, cancel := context.WithTimeout(r.t.Context(), 30*time.Second)
	defer cancel()
	for pause := new(backoff.Backoff); !errors.Is(r.Shortage(), want); {
		if !pause.Wait(ctx) {
			r.t.Fatalf("the shortage is %v, want %v", r.Shortage(), want)
		}
	}
}

// These tests run in real time. A call that waits may hold the manifest's lock,
// and synctest's clock stands still while another goroutine waits for a lock.

func TestAShortageOfDescriptorsOrMemoryOnlyDelaysWrites(t *testing.T) {
	t.Parallel()
	for kind, shortage := range map[disktest.Kind]error{
		disktest.Create: syscall.EMFILE, disktest.SyncDir: syscall.ENFILE,
		disktest.Write: syscall.ENOMEM, disktest.Resize: syscall.ENOMEM, disktest.Rename: syscall.ENOMEM,
	} {
		t.Run(fmt.Sprint(kind), func(t *testing.T) {
			t.Parallel()
			const count = 200
			r := newFixture(t)
			r.fill(1, 0, 1)
			r.failAll(shortage, kind)
			appended := make(chan error, 1)
			go func() {
				var err error
				for _, e := range entries(1, 1, count) {
					err = errors.Join(err, r.tryAppend(e))
				}
				appended <- err
			}()
			r.awaitShortage(errExhausted)
			r.must(r.ReadOnlyErr())
			r.wantEntries(1, 0, 1)

			r.disk.Inject(nil)
			r.must(<-appended)
			r.awaitShortage(nil)
			r.cutPower()
			r.start()
			r.wantEntries(1, 0, count)
		})
	}
}

func TestAJournalThatWaitsForDescriptorsCanBeClosed(t *testing.T) {
	t.Parallel()
	r := newFixture(t)
	r.fill(1, 0, 5)
	r.failAll(syscall.EMFILE, disktest.Create)
	r.fill(1, 5, 6)
	r.stop()
	r.disk.Inject(nil)
	r.start()
	r.wantEntries(1, 0, 6)
}
