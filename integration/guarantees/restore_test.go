package guarantees_test

import (
	"fmt"
	"testing"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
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
