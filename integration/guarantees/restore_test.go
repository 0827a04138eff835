package guarantees_test

import (
	"fmt"
	"os"
	"slices"
	"testing"
	"time"

	"github.com/quire-mq/quire/bookie"
	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	qnode "github.com/quire-mq/quire/internal/node"
)

// refuseWrite has a write reach only the third of three bookies, and then be refused.
func (f fixture) refuseWrite(owner *node) {
	f.t.Helper()
	reached := f.Bookies[2]
	appended := reached.Metric("quire_bookie_appended_entries_total")
	f.mute(owner, f.Bookies[:2]...)
	receipt := f.submit(owner, brokerapi.Acks_QUORUM, batch(0, 0, bulky("refused")))
	f.Until("the write has reached one bookie", func() bool {
		return reached.Metric("quire_bookie_appended_entries_total") > appended
	})
	f.Kill(f.Bookies[:2]...)
	if r := <-receipt; r.Error == nil {
		f.t.Fatalf("the write was stored at offset %d", r.Offset)
	}
	f.Net.Heal()
	f.StartAll()
}

func TestRestoreDoesNotReviveARefusedWriteAtAnOffsetThatWasSeen(t *testing.T) {
	f := start(t, config{}, client.TopicSettings{})
	owner := f.owner()
	f.stock(1)
	backup := f.backup()
	f.refuseWrite(owner)
	f.store(owner, batch(0, 0, "seen"))
	f.wantReading("0:0", "1:seen")

	f.Metastores[0].Kill()
	f.restore(f.Metastores[0], backup)
	f.awaitEra(1)
	f.wantReading("0:0", fmt.Sprint("restored 1-", secondEra))
}

func TestRestoreDoesNotReviveAWriteThatRecoveryWentOnWithout(t *testing.T) {
	f := start(t, config{}, client.TopicSettings{})
	owner, away := f.owner(), f.Bookies[2]
	f.awaitLength(1, f.Bookies...)
	backup := f.backup()
	// The ledger has no other message, so it is deleted from all but the bookie that is away.
	f.mute(owner, f.Bookies[:2]...)
	<-f.submit(owner, brokerapi.Acks_ONE, batch(0, 0, "unacknowledged"))
	f.Kill(owner, away)
	f.Net.Heal()
	owner.Start().AwaitReady()
	f.store(owner, batch(0, 0, "seen"))
	f.wantReading("0:seen")

	f.Metastores[0].Kill()
	away.Start()
	f.restore(f.Metastores[0], backup)
	f.awaitEra(1)
	f.wantReading(fmt.Sprint("restored 0-", secondEra))
}

func TestRestoreOfANewerBackupAfterAnOlderOneKeepsItsOpenLedger(t *testing.T) {
	f := start(t, config{Broker: smallLedgers}, client.TopicSettings{})
	owner, m := f.owner(), f.Metastores[0]
	older := f.backup()
	f.stockLedgers(1)
	f.store(owner, batch(0, 0, "paid"))
	newer := f.backup()

	m.Kill()
	f.restore(m, older)
	f.awaitEra(1)
	f.store(owner, batch(0, 0, "between"))
	m.Kill()
	f.restore(m, newer)
	f.awaitEra(2)
	f.wantReading("0:0", "1:paid", fmt.Sprint("restored 2-", 2*secondEra))
}

// returnToFormat1 restores the cluster as one of format 1. It keeps that format until
// the bookie that is returned, a dead one of the earlier release, has been forgotten.
func (f fixture) returnToFormat1() *metaapi.Node {
	f.t.Helper()
	m, path := f.Metastores[0], f.backup()
	export := must(meta.DecodeBackup(must(os.ReadFile(path))(f.t)))(f.t).Export()
	meta.Restrict(export, 1)
	emptied := func(c *metaapi.Change) bool { return c.CountSetFieldsChange() == 0 }
	export.Changes = slices.DeleteFunc(export.Changes, emptied)
	f.succeed(os.WriteFile(path, must(meta.EncodeBackup(export))(f.t), 0o600))
	// The format cannot rise before this bookie has reported.
	f.Bookies[0].Stop()
	m.Kill()
	m.Wipe()
	m.Restore = path
	m.Start()

	host := must(f.Net.AddHost())(f.t)
	pool := qnode.Env{Dial: host.NewProcess().Dial}.NewPool()
	defer pool.Close()
	old := &metaapi.Node{ID: "old", Role: metaapi.Role_BOOKIE, Address: host.Addr(), Run: 1, Offline: "it has no disk"}
	beat := func() *metaapi.Heartbeat { return &metaapi.Heartbeat{Node: old} }
	must(meta.NewClient(pool, []string{m.Addr()}, "").Heartbeat(f.t.Context(), beat))(f.t)
	f.StartAll()
	f.awaitEra(1)
	return old
}

func TestRestoreOfABackupFromBeforeTheUpgradeKeepsItsOpenLedger(t *testing.T) {
	f := start(t, config{Broker: smallLedgers}, client.TopicSettings{})
	old := f.returnToFormat1()
	owner := f.owner()
	f.store(owner, batch(0, 0, "paid"))
	backup := f.backup()
	fillLedger := func() {
		closed := len(f.stocked())
		f.store(owner, batch(0, 0, bulky("later")))
		f.Until("its ledger is closed", func() bool { return len(f.stocked()) > closed })
	}
	fillLedger()
	fillLedger()
	if format := f.State().Format(); format != 1 {
		t.Fatalf("the cluster has format %d already", format)
	}
	f.succeed(f.Client().Forget(t.Context(), must(f.Client().PreviewForget(t.Context(), old.ID))(t)))
	f.Until("the format is raised", func() bool { return f.State().Format() == 2 })
	fillLedger()
	fillLedger()

	f.Metastores[0].Kill()
	f.restore(f.Metastores[0], backup)
	f.succeed(f.Client().Forget(t.Context(), must(f.Client().PreviewForget(t.Context(), old.ID))(t)))
	f.awaitEra(2)
	f.wantReading(fmt.Sprint("restored 0-", secondEra), fmt.Sprint(secondEra, ":paid"), fmt.Sprint(secondEra+1, ":later"),
		fmt.Sprint("restored ", secondEra+2, "-", 2*secondEra))
}

func TestDamageToALedgerThatARestoreAbandonedAwaitsNoRepair(t *testing.T) {
	f := start(t, config{Bookie: bookie.Config{ScrubInterval: 200 * time.Millisecond}}, client.TopicSettings{})
	b, backup := f.Bookies[0], f.backup()
	// Each takeover opens a ledger, and the backup does not know this one.
	f.owner().Stop()
	f.StartAll()
	f.stock(6)
	f.Metastores[0].Kill()
	f.restore(f.Metastores[0], backup)
	f.awaitEra(1)

	f.spoil(b, 3)
	f.Until("the scrub finds the damage", func() bool { return b.Metric("quire_bookie_damaged_entries_total") > 0 })
	f.Until("no ledger awaits repair", func() bool { return b.Metric("quire_bookie_damaged_ledgers") == 0 })
}
