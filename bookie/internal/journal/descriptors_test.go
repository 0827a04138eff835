package journal

import (
	"errors"
	"fmt"
	"slices"
	"syscall"
	"testing"
	"testing/synctest"
	"time"

	"github.com/quire-mq/quire/internal/disk/disktest"
)

// failAll makes some kinds of operation fail from now on.
func (r *rig) failAll(shortage error, kinds ...disktest.Kind) {
	r.disk.Inject(func(op disktest.Op) error {
		if slices.Contains(kinds, op.Kind) {
			return shortage
		}
		return nil
	})
}

func TestAShortageOfDescriptorsOrMemoryOnlyDelaysWrites(t *testing.T) {
	for kind, shortage := range map[disktest.Kind]error{
		disktest.Create: syscall.EMFILE, disktest.SyncDir: syscall.ENFILE,
		disktest.Write: syscall.ENOMEM, disktest.Resize: syscall.ENOMEM, disktest.Rename: syscall.ENOMEM,
	} {
		t.Run(fmt.Sprint(kind), func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				const count = 200
				r := newRig(t)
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
				time.Sleep(time.Minute)
				r.must(r.ReadOnly())
				r.wantErr(r.Shortage(), errExhausted)
				r.wantEntries(1, 0, 1)

				r.disk.Inject(nil)
				r.must(<-appended)
				time.Sleep(time.Second)
				r.must(r.Shortage())
				r.cutPower()
				r.start()
				r.wantEntries(1, 0, count)
			})
		})
	}
}

func TestAJournalThatWaitsForDescriptorsCanBeClosed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		r := newRig(t)
		r.fill(1, 0, 5)
		r.failAll(syscall.EMFILE, disktest.Create)
		r.fill(1, 5, 6)
		r.stop()
		r.disk.Inject(nil)
		r.start()
		r.wantEntries(1, 0, 6)
	})
}
