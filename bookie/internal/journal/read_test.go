package journal

import (
	"bytes"
	"context"
	"errors"
	"math"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/quire-mq/quire/internal/disk"
	"github.com/quire-mq/quire/internal/disk/disktest"
)

func TestDamagedEntryIsRememberedUntilACopyReplacesIt(t *testing.T) {
	for name, entry := range map[string]int64{"sealed": 3, "being written": 58, "last": 59} {
		t.Run(name, func(t *testing.T) {
			bubble(t, func(r *fixture) {
				r.fill(1, 0, 60)
				r.fill(2, 0, 1)
				r.flipBit(1, entry, inData)
				if got, err := r.Read(1, 0, 60, 1<<20); err != nil || int64(len(got)) != entry {
					r.t.Fatalf("read %d entries and %v; want the %d before the damage", len(got), err, entry)
				}
				for range 2 {
					r.wantLength(1, 1, entry, false)
					r.wantLength(2, 1, 1, true)
					r.wantErr(r.readErr(1, entry), ErrDamaged)
					r.wantEntries(1, entry+1, 60)
					idle()
					r.cutPower()
					r.start()
				}
				r.must(r.tryCopy(1, 5, 60))
				for range 2 {
					r.wantEntries(1, 0, 60)
					r.wantLength(1, 1, 60, true)
					r.cutPower()
					r.start()
				}
			})
		})
	}
}

func TestRepairInTheSameSegmentSupersedesTheDamage(t *testing.T) {
	bubble(t, func(r *fixture) {
		r.fill(1, 0, 5)
		r.flipBit(1, 2, inData)
		r.wantErr(r.readErr(1, 2), ErrDamaged)
		r.must(r.tryCopy(1, 5, 6))
		r.wantEntries(1, 0, 6)
		r.stop()
		r.start()
		r.wantEntries(1, 0, 6)
		r.wantLength(1, 1, 6, true)
	})
}

func TestReadErrorIsNotDamage(t *testing.T) {
	for _, suffix := range []string{segmentSuffix, indexSuffix} {
		r := newFixture(t)
		r.fill(1, 0, 2)
		r.stop()
		r.start()
		r.disk.Inject(func(op disktest.Op) error {
			if op.Kind == disktest.Read && strings.HasSuffix(op.Path, suffix) {
				return syscall.EIO
			}
			return nil
		})
		r.wantErr(r.readErr(1, 0), syscall.EIO)
		r.disk.Inject(nil)
		r.wantLength(1, 1, 2, true)
		r.wantEntries(1, 0, 2)
	}
}

func TestReadsRacingDeletesAndReuseSeeNoDamageOnARealDisk(t *testing.T) {
	j, err := Open(options(disk.OS{}, t.TempDir(), testSegmentSize))
	if err != nil {
		t.Fatal(err)
	}
	defer j.Close()
	r := &fixture{Journal: j, t: t}
	ctx, stop := context.WithCancel(t.Context())
	var readers sync.WaitGroup
	defer readers.Wait()
	defer stop()
	readers.Go(func() {
		for ctx.Err() == nil {
			got, err := r.Read(1, 0, 30, 1<<20)
			if !errors.Is(err, ErrNoEntry) && (err != nil || !slices.EqualFunc(got, payloads(1, 0, int64(len(got))), bytes.Equal)) {
				t.Errorf("read %d entries, wrong or with %v", len(got), err)
				return
			}
		}
	})
	for round := range int64(15) {
		r.must(r.tryCopy(1, 2*round+2, 30))
		r.wantEntries(1, 0, 30)
		r.delete(1, 2*round+3)
	}
}

func TestLedgerCopiedBackIsNotConfusedWithItsDeletedRecords(t *testing.T) {
	r := newFixture(t)
	r.must(r.tryAppend(entries(1, 0, 60)...))
	r.fill(1, 60, 62)
	r.delete(1, 2)
	// The copy begins in the segment that has the old entries 60 and 61, and
	// goes on far enough away that a search for the rest looks there first.
	r.must(r.tryCopy(1, 3, 2))
	r.fill(4, 0, 120)
	r.must(r.tryCopy(1, 3, 62))
	for entry := range int64(62) {
		r.wantEntries(1, entry, entry+1)
	}
}

func TestSlowReaderDoesNotUndoARepair(t *testing.T) {
	r := newStoppedFixture(t, 1)
	fsys := interrupter{r.disk.Mount(), new(atomic.Pointer[func()])}
	var err error
	r.Journal, err = Open(options(fsys, testDir, testSegmentSize))
	r.must(err)
	r.fill(1, 0, 3)
	r.flipBit(1, 1, inData)
	fsys.next.Store(new(func() {
		r.wantErr(r.readErr(1, 1), ErrDamaged)
		r.must(r.tryCopy(1, 2, 3))
	}))
	r.wantEntries(1, 1, 3)
}

func TestReadStaysWithinItsBounds(t *testing.T) {
	r := newFixture(t)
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

func TestAReadReservesWhatItReturnsAndMayBeCancelled(t *testing.T) {
	r := newFixture(t)
	r.fill(1, 0, 70)
	for _, maxBytes := range []int{0, 1000, 1 << 20} {
		var reserved []int
		got, err := r.ReadReserving(1, 7, 70, maxBytes, func(bytes int) error {
			reserved = append(reserved, bytes)
			return nil
		})
		r.must(err)
		if size := len(slices.Concat(got...)); len(reserved) != 1 || reserved[0] < size || reserved[0] > max(size, maxBytes) {
			t.Errorf("a read of up to %d bytes reserved %v, and returned %d", maxBytes, reserved, size)
		}
	}
	_, err := r.ReadReserving(1, 0, 70, 0, func(int) error { return context.Canceled })
	if r.wantErr(err, context.Canceled); r.reader.health.failures.Load() > 0 {
		t.Error("a cancelled read counts against the disk")
	}
}

func (r *fixture) wantNext(entry, want int64) {
	r.t.Helper()
	err := r.readErr(1, entry)
	if damage, ok := errors.AsType[*DamageError](err); !ok || damage.Next != want {
		r.t.Fatalf("entry %d gave %v, %+v; want damage up to %d", entry, err, damage, want)
	}
}

func TestDamageSaysWhereItEnds(t *testing.T) {
	bubble(t, func(r *fixture) {
		r.fill(1, 0, 60)
		for _, entry := range []int64{10, 11, 12, 14, 58, 59} {
			r.flipBit(1, entry, inData)
		}
		r.wantNext(10, 13)
		r.wantNext(12, 13)
		r.wantNext(14, 15)
		r.wantNext(58, 0)
	})
}
