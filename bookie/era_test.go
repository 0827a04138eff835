package bookie

import (
	"slices"
	"testing"

	"github.com/quire-mq/quire/internal/gen/bookieapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
)

const secondEra = 1 << meta.EraShift

func TestEarlierErasTakeCopiesButNoAppends(t *testing.T) {
	t.Parallel()
	c := newCluster(t)
	b, source := c.add(), c.add()
	must(t, source.append(1, 1, 0, 3))
	must(t, b.append(1, 1, 0, 1))
	must(t, b.journal.EnterEra(1))
	wantCode(t, b.append(1, 1, 1, 2), bookieapi.Code_BELOW_FLOOR)
	wantCode(t, b.append(1, secondEra-1, 0, 1), bookieapi.Code_BELOW_FLOOR)
	if fenced, err := b.api().Probe(t.Context(), b.id, []int64{1, secondEra}); err != nil || !slices.Equal(fenced, []int64{1}) {
		t.Errorf("the probe gave %v, %v", fenced, err)
	}
	must(t, b.copy(1, 2, 3, source.source()))

	b.cutPower()
	b = c.start(b.disk)
	wantCode(t, b.append(2, 5, 0, 1), bookieapi.Code_BELOW_FLOOR)
	if era := b.report(nil).Era; era != 1 {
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
		b.known.Store(false)
		eventually(t, "another heartbeat is answered", b.known.Load)
	}
	if c.state().Tombstone(b.id, ledger) == nil {
		t.Error("the tombstone was reported buried")
	}
	b.wantEntries(ledger, 3)
}
