package bookie_test

import (
	"bytes"
	"errors"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/quire-mq/quire/internal/disk"
	"github.com/quire-mq/quire/internal/disk/disktest"
	"github.com/quire-mq/quire/internal/gen/bookieapi"
	"github.com/quire-mq/quire/internal/testcluster/assembly"
	"github.com/quire-mq/quire/internal/testkit"
)

func lost(bounds ...int64) (ranges []*bookieapi.Range) {
	for pair := range slices.Chunk(bounds, 2) {
		ranges = append(ranges, &bookieapi.Range{First: pair[0], Limit: pair[1]})
	}
	return ranges
}

func (b *testBookie) repair(ledger, stamp, length int64, lost []*bookieapi.Range, sources ...*bookieapi.Source) error {
	return b.api().Copy(b.t.Context(), &bookieapi.CopyRequest{
		Bookie: b.id, Ledger: ledger, Stamp: stamp, Length: length, Sources: sources, Lost: lost, Repair: true,
	})
}

// addScrubbing adds a bookie that makes one pass after another. Any other makes
// only one, soon after its start, which may be over before the damage is done.
func (c *cluster) addScrubbing() *testBookie {
	c.t.Helper()
	return c.launch(disktest.New(1), func(cfg *assembly.Config) { cfg.Bookie.ScrubInterval = time.Millisecond }).ready()
}

// flipBit damages an entry in the first segment.
func (b *testBookie) flipBit(ledger, entry int64) {
	b.t.Helper()
	segment, err := disk.ReadFile(b.disk.Mount(), firstSegment)
	must(b.t, err)
	must(b.t, b.disk.FlipBit(firstSegment, 8*int64(bytes.LastIndex(segment, payload(ledger, entry)))))
}

func (b *testBookie) wantDamaged(want ...int64) {
	b.t.Helper()
	if got := b.Status().Damaged; !slices.Equal(got, want) {
		b.t.Fatalf("reports damage in %v, want %v", got, want)
	}
}

func wantEntry(t *testing.T, err error, code bookieapi.Code, entry int64) {
	t.Helper()
	if refused, ok := errors.AsType[*bookieapi.BookieError](err); !ok || refused.Code != code || refused.Entry != entry {
		t.Fatalf("got %v, want %v at entry %d", err, code, entry)
	}
}

func TestRepairReadsBackWhatIsHeld(t *testing.T) {
	t.Parallel()
	c := newCluster(t)
	target, source := c.add(), c.add()
	must(t, errors.Join(target.append(1, 1, 0, 12), source.append(1, 1, 0, 10)))
	for _, entry := range []int64{4, 5, 11} {
		target.flipBit(1, entry)
	}
	wantEntry(t, target.repair(1, 2, 10, nil), bookieapi.Code_NO_SOURCE, 4)
	_, err := target.read(1, 4, 5)
	wantEntry(t, err, bookieapi.Code_DAMAGED, 6)
	_, err = target.read(1, 11, 12)
	wantEntry(t, err, bookieapi.Code_DAMAGED, 0)
	target.wantDamaged(1)

	// What is left of the damage lies past the ledger's end.
	must(t, target.repair(1, 2, 10, nil, source.source()))
	target.wantEntries(1, 10)
	target.wantDamaged()
}

func TestRepairReplacesWhatTheDiskFailsToRead(t *testing.T) {
	t.Parallel()
	c := newCluster(t)
	target, source := c.addScrubbing(), c.add()
	must(t, errors.Join(target.append(1, 1, 0, 40), source.append(1, 1, 0, 40)))
	target.disk.Inject(func(op disktest.Op) error {
		if op.Kind == disktest.Read && op.Path == firstSegment {
			return syscall.EIO
		}
		return nil
	})
	testkit.Until(t, "the scrub reports the ledger", func() bool { return len(target.Status().Damaged) > 0 })
	must(t, target.repair(1, 2, 40, nil, source.source()))
	target.wantEntries(1, 40)
	target.wantDamaged()
}

func TestCopyGoesOnPastLostEntriesDurably(t *testing.T) {
	t.Parallel()
	c := newCluster(t)
	target, source := c.add(), c.add()
	must(t, source.append(1, 1, 0, 10))
	for _, entry := range []int64{0, 1, 5, 9} {
		source.flipBit(1, entry)
	}
	wantCode(t, target.repair(1, 2, 10, lost(3, 2)), bookieapi.Code_INVALID)
	wantEntry(t, target.repair(1, 2, 10, lost(0, 2), source.source()), bookieapi.Code_NO_SOURCE, 5)
	target.wantDamaged()
	source.wantDamaged(1)
	gaps := lost(9, 50, 0, 2, 5, 6, 0, 1)
	must(t, errors.Join(target.repair(1, 2, 10, gaps, source.source()), source.repair(1, 2, 10, gaps)))
	must(t, target.repair(2, 3, 4, lost(0, 4)))

	for _, b := range []*testBookie{target, source} {
		b.cutPower()
		b = c.start(b.disk)
		b.wantDamaged()
		for entry, next := range map[int64]int64{0: 2, 5: 6, 9: 0} {
			_, err := b.read(1, entry, 10)
			wantEntry(t, err, bookieapi.Code_DAMAGED, next)
		}
		for _, first := range []int64{2, 6} {
			if got, err := b.read(1, first, 10); err != nil || len(got) != 3 || !slices.Equal(got[0], payload(1, first)) {
				t.Errorf("read %d entries from %d, and %v", len(got), first, err)
			}
		}
	}
}

func TestOnlyRepairsAreThrottled(t *testing.T) {
	t.Parallel()
	c := newCluster(t)
	target := c.launch(disktest.New(1), func(cfg *assembly.Config) { cfg.Bookie.RepairRate = 1 }).ready()
	source := c.add()
	must(t, errors.Join(source.append(1, 1, 0, 10), source.append(1, 2, 0, 10)))
	repaired := make(chan error)
	go func() { repaired <- target.repair(1, 3, 10, nil, source.source()) }()
	testkit.Until(t, "the repair has begun", func() bool { _, err := target.read(1, 0, 1); return err == nil })
	must(t, target.copy(2, 4, 10, source.source()))
	target.wantFence(1, 1, 1, true)
	if must(t, target.Close()); <-repaired == nil {
		t.Error("the repair finished")
	}
}

func TestScrubReportsDamageUntilItIsRepaired(t *testing.T) {
	t.Parallel()
	c := newCluster(t)
	target, source := c.addScrubbing(), c.add()
	must(t, errors.Join(target.append(1, 1, 0, 5), source.append(1, 1, 0, 5)))
	testkit.Until(t, "a pass has ended", func() bool { return target.Journal().Counts.ScrubPasses.Load() > 0 })
	target.flipBit(1, 3)
	testkit.Until(t, "the damage is found", func() bool { return len(target.Status().Damaged) > 0 })
	target.wantDamaged(1)
	must(t, target.repair(1, 2, 5, nil, source.source()))
	target.wantDamaged()
}

func TestCopyFencesExtendsAndRepairsFromWhoeverHasEachEntry(t *testing.T) {
	t.Parallel()
	c := newCluster(t)
	target, short, damaged, gone := c.add(), c.add(), c.add(), c.add()
	must(t, target.append(1, 1, 0, 10))
	must(t, short.append(1, 1, 0, 20))
	must(t, damaged.append(1, 1, 0, 40))
	must(t, gone.Close())
	// The first flip is in entry 0, and the second in one past the target's end.
	must(t, target.disk.FlipBit(firstSegment, 8*1000))
	must(t, damaged.disk.FlipBit(firstSegment, 8*500_000))
	_, err := target.read(1, 0, 1)
	wantCode(t, err, bookieapi.Code_DAMAGED)
	target.wantFence(1, 1, 0, false)

	wantCode(t, target.copy(1, 2, 40, gone.source(), damaged.source()), bookieapi.Code_NO_SOURCE)
	target.wantEntries(1, 12)
	must(t, target.copy(1, 2, 40, gone.source(), damaged.source(), short.source()))
	target.wantEntries(1, 40)
	target.wantFence(1, 1, 40, true)

	// The old writer's delayed append of an entry that has been copied.
	must(t, short.copy(1, 3, 21, target.source()))
	wantCode(t, short.append(1, 1, 20, 21), bookieapi.Code_FENCED)
	wantCode(t, short.append(1, 1, 21, 22), bookieapi.Code_FENCED)
}
