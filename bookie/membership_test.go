package bookie_test

import (
	"errors"
	"slices"
	"strings"
	"testing"

	"github.com/quire-mq/quire/bookie"
	"github.com/quire-mq/quire/internal/disk/disktest"
	"github.com/quire-mq/quire/internal/gen/bookieapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/testcluster/assembly"
	"github.com/quire-mq/quire/internal/testkit"
)

const secondEra = 1 << meta.EraShift

func TestEarlierErasTakeCopiesButNoAppends(t *testing.T) {
	t.Parallel()
	c := newCluster(t)
	b, source := c.add(), c.add()
	must(t, source.append(1, 1, 0, 3))
	must(t, b.append(1, 1, 0, 1))
	must(t, b.Journal().Runs.EnterEra(1))
	wantCode(t, b.append(1, 1, 1, 2), bookieapi.Code_BELOW_FLOOR)
	wantCode(t, b.append(1, secondEra-1, 0, 1), bookieapi.Code_BELOW_FLOOR)
	if fenced, err := b.api().Probe(t.Context(), b.id, []int64{1, secondEra}); err != nil || !slices.Equal(fenced, []int64{1}) {
		t.Errorf("the probe gave %v, %v", fenced, err)
	}
	must(t, b.copy(1, 2, 3, source.source()))

	b.cutPower()
	b = c.start(b.disk)
	wantCode(t, b.append(2, 5, 0, 1), bookieapi.Code_BELOW_FLOOR)
	if era := b.Status().Era; era != 1 {
		t.Errorf("reports era %d", era)
	}
	must(t, b.append(2, secondEra, 0, 1))
	b.wantEntries(1, 3)
}

func TestTombstonesOfAnEarlierEraAreIgnoredWhileHeartbeatsGoOn(t *testing.T) {
	t.Parallel()
	c := newCluster(t)
	b := c.add()
	topic, ledger := c.openLedger()
	must(t, b.append(1, ledger, 0, 3))
	// It has the era from this alone, and only the segment says so.
	must(t, b.append(1, secondEra, 0, 1))
	b.cutPower()
	_, err := c.propose(metaapi.Command{DeleteTopic: &metaapi.DeleteTopic{Topic: topic}})
	must(t, err)

	b = c.start(b.disk)
	for range 3 {
		b.Recorded().Store(false)
		testkit.Until(t, "another heartbeat is answered", b.Recorded().Load)
	}
	if c.State().Tombstone(b.id, ledger) == nil {
		t.Error("the tombstone was reported deleted")
	}
	b.wantEntries(ledger, 3)
}

func TestBookieOutOfSpaceSaysSoStaysReadyAndResumes(t *testing.T) {
	const size = 12 * bookie.MinSegmentSize
	for name, maxDisk := range map[string]int64{"full disk": 0, "max disk": size} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			c, d := newCluster(t), disktest.New(1)
			if maxDisk == 0 {
				d.SetCapacity(size)
			}
			limit := func(cfg *assembly.Config) { cfg.Bookie.MaxDisk = maxDisk }
			b := c.launch(d, limit).ready()
			topic, goes := c.openLedger()
			source, stays, length := c.add(), goes+1000, int64(0)
			for b.append(1, stays, length, length+1) == nil {
				_ = b.append(1, goes, 4*length, 4*length+4)
				length++
			}
			must(t, source.append(1, stays, 0, length+2))
			testkit.Until(t, "the metastore has the reason", func() bool { return strings.HasPrefix(c.record(b).ReadOnly, "out of space") })
			if report := b.Status(); d.Used() > size || report.FreeBytes > 2*bookie.MinSegmentSize {
				t.Errorf("%d bytes are used, and it reports %v", d.Used(), report)
			}
			must(t, b.Ready())
			wantCode(t, b.append(1, stays, length, length+1), bookieapi.Code_READ_ONLY)
			wantCode(t, b.repair(stays, stays+1, length, nil), bookieapi.Code_READ_ONLY)

			b.cutPower()
			if maxDisk == 0 {
				d.SetCapacity(d.Used())
			}
			b = c.launch(d, limit).ready()
			b.wantFence(1, stays, length, true)
			must(t, b.copy(stays, stays+1, length+2, source.source()))
			_, err := c.propose(metaapi.Command{DeleteTopic: &metaapi.DeleteTopic{Topic: topic}})
			must(t, err)
			testkit.Until(t, "it has compacted and takes appends", func() bool { return b.Status().UsedBytes < 8*bookie.MinSegmentSize && c.record(b).ReadOnly == "" })
			must(t, b.append(2, stays+2, 0, 20))
			wantCode(t, b.append(2, stays, length+2, length+3), bookieapi.Code_FENCED)
			b.wantEntries(stays, length+2)
		})
	}
}

func TestCloseTellsTheMetastore(t *testing.T) {
	t.Parallel()
	c := newCluster(t)
	b := c.add()
	must(t, errors.Join(b.Close(), b.Close()))
	testkit.Until(t, "the bookie is recorded as leaving", func() bool { return c.record(b).Leaving })
}

func TestTombstoneIsReportedOnlyOnceDurableAndHeartbeatsDoNotWaitForIt(t *testing.T) {
	t.Parallel()
	c := newCluster(t)
	b := c.add()
	topic, ledger := c.openLedger()
	must(t, b.append(1, ledger, 0, 3))
	b.wantEntries(ledger, 3)

	hold := b.disk.HoldSyncs(firstSegment)
	defer hold.Release()
	_, err := c.propose(metaapi.Command{DeleteTopic: &metaapi.DeleteTopic{Topic: topic}})
	must(t, err)
	testkit.Until(t, "the tombstone has arrived", func() bool { return len(b.Journal().Fenced([]int64{ledger})) > 0 })
	for range 2 {
		b.Recorded().Store(false)
		testkit.Until(t, "another heartbeat is answered", b.Recorded().Load)
	}
	if c.State().Tombstone(b.id, ledger) == nil {
		t.Fatal("reported deleted before it was synced")
	}
	hold.Release()
	testkit.Until(t, "the tombstone is reported deleted", func() bool { return c.State().Tombstone(b.id, ledger) == nil })

	wantCode(t, b.append(1, ledger, 0, 1), bookieapi.Code_BELOW_FLOOR)
	b.cutPower()
	_, err = c.start(b.disk).read(ledger, 0, 1)
	wantCode(t, err, bookieapi.Code_NO_ENTRY)
}

func TestABookieThatIsResumedFromASnapshotStopsAndCountsAsCrashed(t *testing.T) {
	t.Parallel()
	c := newCluster(t)
	// The metastore hears the heartbeats that were sent after the snapshot was taken, and then those of the snapshot.
	c.extraBeats.Store(1000)
	b := c.add()
	c.extraBeats.Store(0)
	testkit.Until(t, "the bookie stops", func() bool { return b.Ready() != nil })
	if err := b.Close(); err == nil || !strings.Contains(err.Error(), "gone back in time") {
		t.Fatalf("it stopped with %v", err)
	}
	if b = c.start(b.disk); !b.Journal().History().CrashedSince(1) {
		t.Error("the next run takes the resumed one for a clean one")
	}
}
