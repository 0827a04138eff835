package guarantees_test

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/quire-mq/quire/bookie"
	"github.com/quire-mq/quire/broker"
	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	qnode "github.com/quire-mq/quire/internal/node"
	"github.com/quire-mq/quire/internal/testkit"
)

const secondEra = 1 << meta.EraShift

// backup saves a backup through the first broker, and returns its path.
func (f fixture) backup() string {
	f.t.Helper()
	path := filepath.Join(f.t.TempDir(), "backup")
	if err := os.WriteFile(path, testkit.Must(f.Brokers[0].BrokerAPI().Backup(f.t.Context()))(f.t).Data, 0o600); err != nil {
		f.t.Fatal(err)
	}
	return path
}

// restore starts a stopped metastore node on an empty disk, from a backup.
func (f fixture) restore(n *node, from string) {
	f.t.Helper()
	n.Wipe()
	n.Restore = from
	n.Start().AwaitReady()
}

func (f fixture) awaitEra(era int64) {
	f.t.Helper()
	for _, b := range f.Brokers {
		f.Until(b.Name+" is in the new era", func() bool {
			route, err := b.BrokerAPI().Route(f.t.Context(), f.topic.Name, f.topic.ID)
			return err == nil && meta.Era(route.Owners[0].Epoch) == era
		})
	}
}

func TestRestoringAnOldBackupReusesNothingAndDeletesNothingNewer(t *testing.T) {
	f := start(t, config{Broker: broker.Config{LedgerSize: paddedSize}}, client.TopicSettings{})
	b, m := f.Brokers[0], f.Metastores[0]
	f.store(b, batch(0, 0, "before"))
	backup := f.backup()
	f.store(b, batch(0, 0, padded("same ledger")))
	f.Until("the owner has rolled", func() bool { return b.Metric("quire_broker_rolls_total") > 0 })
	f.wantOffset(<-f.submit(b, brokerapi.Acks_ALL, batch(0, 0, "unknown ledger")), 2)
	newer, producer := f.Chain(f.topic, 0)[1], f.issueProducer(b)

	// The second restore of the same backup must not reuse what the first issued.
	for era := int64(1); era <= 2; era++ {
		m.Kill()
		f.restore(m, backup)
		f.awaitEra(era)
		if offset := f.store(b, batch(0, 0, "after")); offset != era*secondEra {
			t.Fatalf("era %d resumed at offset %d", era, offset)
		}
		f.wantReading("0:before", "1:same ledger", fmt.Sprint("restored 2-", era*secondEra), fmt.Sprint(era*secondEra, ":after"))
		if topic := f.CreateTopic("later", client.TopicSettings{}); meta.Era(topic.ID) != era {
			t.Fatalf("era %d issued topic id %d", era, topic.ID)
		}
		if id := testkit.Must(b.BrokerAPI().IssueProducer(t.Context(), era*secondEra))(t); id <= producer {
			t.Fatalf("era %d issued producer id %d", era, id)
		}
		f.AwaitHealthy()
	}
	for _, bookie := range f.Bookies {
		testkit.Must(bookie.BookieAPI().Read(t.Context(), readRequest(bookie, newer.ID, 1)))(t)
		if f.append(bookie, newer, 2) == nil {
			t.Fatalf("%s took an append of an earlier era", bookie.Name)
		}
	}
}

func TestRestoreReportsWhatWasTrimmedSinceTheBackupAsAGap(t *testing.T) {
	f := start(t, config{Broker: smallLedgers}, client.TopicSettings{})
	f.storeClosedLedgers(2)
	backup := f.backup()
	f.alter(client.TopicSettings{Retention: time.Second})
	f.Until("the messages are deleted", func() bool { return f.metadataSize() == 1 && len(f.closedLedgers()) == 0 })
	f.Brokers[0].Kill()
	f.Metastores[0].Kill()
	f.restore(f.Metastores[0], backup)
	f.StartAll()
	f.AwaitHealthy()
	f.wantReading("lost 0-1", "lost 1-2", fmt.Sprint("restored 2-", secondEra))
}

func TestRestoreFindsLedgersThatHaveMovedSinceTheBackup(t *testing.T) {
	f := start(t, config{Broker: smallLedgers}, client.TopicSettings{})
	f.storeClosedLedgers(1)
	f.store(f.owner(), batch(0, 0, "open"))
	backup := f.backup()
	var replaced []string
	for _, old := range f.Bookies[:3] {
		replaced = append(replaced, old.Record().ID)
		f.AddBookie()
		f.drainAndStop(old)
	}
	f.Brokers[0].Kill()
	f.Metastores[0].Kill()
	f.restore(f.Metastores[0], backup)
	f.Brokers[0].Start().AwaitReady()
	for _, id := range replaced {
		testkit.Must(f.Brokers[0].BrokerAPI().ForgetNode(t.Context(), id, true))(t)
	}
	f.AwaitHealthy()
	f.wantReading("0:0", "1:open", fmt.Sprint("restored 2-", secondEra))
}

func TestRestoreWaitsForEveryBookieOrItsForgetting(t *testing.T) {
	f := start(t, config{Bookies: 4}, client.TopicSettings{})
	b, m, absent := f.Brokers[0], f.Metastores[0], f.Bookies[3]
	f.store(b, batch(0, 0, "a"))
	backup := f.backup()
	b.Kill()
	m.Kill()
	absent.Kill()
	f.restore(m, backup)
	b.Start().AwaitReady()
	f.Until("the status names the bookie", func() bool {
		problems := strings.Join(f.Health().Problems, "\n")
		return strings.Contains(problems, "restore is waiting for bookies "+absent.Addr()+" to")
	})
	if cluster := f.State().Cluster(); !cluster.Restoring || meta.Era(cluster.Sequence) != 0 {
		t.Fatalf("the cluster has become %v", cluster)
	}

	testkit.Must(b.BrokerAPI().ForgetNode(t.Context(), absent.Addr(), true))(t)
	f.awaitEra(1)
	f.wantReading("0:a", fmt.Sprint("restored 1-", secondEra))
}

func TestClusterComesBackFromALostMajority(t *testing.T) {
	t.Parallel()
	for name, source := range map[string]func(fixture, *node) string{
		"by a broker's last knowledge": func(f fixture, _ *node) string { return f.backup() },
		"by the survivor's directory":  func(_ fixture, survivor *node) string { return survivor.Dir },
	} {
		t.Run(name, func(t *testing.T) {
			f := start(t, config{Metastores: 3, Dir: t.TempDir}, client.TopicSettings{})
			b, survivor := f.Brokers[0], f.Leader()
			f.store(b, batch(0, 0, "a"))
			var lost []*node
			for _, m := range f.Metastores {
				if m != survivor {
					m.Kill()
					lost = append(lost, m)
				}
			}
			f.store(b, batch(0, 0, "during"))
			survivor.Stop()
			f.restore(survivor, source(f, survivor))
			f.awaitEra(1)
			f.store(b, batch(0, 0, "after"))

			for _, m := range lost {
				m.Join = []string{survivor.Addr()}
				wantErrorText(t, m.Start().AwaitExit(), "give an empty directory")
				m.Wipe()
				m.Start().AwaitReady()
			}
			f.AwaitHealthy()
			// Its settings still name the backup, which it must not restore again.
			survivor.Kill()
			f.CreateTopic("later", client.TopicSettings{})
			survivor.Start().AwaitReady()
			f.AwaitHealthy()
			f.wantReading("0:a", "1:during", fmt.Sprint("restored 2-", secondEra), fmt.Sprint(secondEra, ":after"))
		})
	}
}

func TestBadRestoreIsRefusedAndHarmsNothing(t *testing.T) {
	f := start(t, config{Dir: t.TempDir}, client.TopicSettings{})
	m := f.Metastores[0]
	f.store(f.Brokers[0], batch(0, 0, "a"))
	backup := f.backup()
	damaged := backup + ".damaged"
	data := testkit.Must(os.ReadFile(backup))(t)
	if err := os.WriteFile(damaged, data[:len(data)-1], 0o600); err != nil {
		t.Fatal(err)
	}
	m.Stop()
	for source, text := range map[string]string{
		backup:           "already holds metadata",
		damaged:          "backup is damaged",
		backup + ".none": "no such file",
		m.Dir:            "restore into an empty one",
		t.TempDir():      "not a metastore node's data directory",
	} {
		m.Restore = source
		wantErrorText(t, m.TryStart(), text)
	}
	m.Restore = ""
	m.Start().AwaitReady()
	f.wantReading("0:a")
}

// refuseWrite has a write reach only the third of three bookies, and then be refused.
func (f fixture) refuseWrite(owner *node) {
	f.t.Helper()
	reached := f.Bookies[2]
	appended := reached.Metric("quire_bookie_appended_entries_total")
	f.cutRequests(owner, f.Bookies[:2]...)
	receipt := f.submit(owner, brokerapi.Acks_QUORUM, batch(0, 0, padded("refused")))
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
	f := start(t, config{ShortTimeouts: true}, client.TopicSettings{})
	owner := f.owner()
	f.storeOnEveryReplica(1)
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
	f.cutRequests(owner, f.Bookies[:2]...)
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
	f.storeClosedLedgers(1)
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
	export := testkit.Must(meta.DecodeBackup(testkit.Must(os.ReadFile(path))(f.t)))(f.t).Export()
	meta.Restrict(export, 1)
	emptied := func(c *metaapi.Change) bool { return c.CountSetFieldsChange() == 0 }
	export.Changes = slices.DeleteFunc(export.Changes, emptied)
	// The old bookie is in the backup, since the format may rise as soon as the metastore starts.
	host := testkit.Must(f.Net.AddHost())(f.t)
	old := &metaapi.Node{ID: "old", Role: metaapi.Role_BOOKIE, Address: host.Addr(), Run: 1, Offline: "it has no disk"}
	export.Changes = append(export.Changes, &metaapi.Change{Node: old})
	state := meta.NewState()
	state.Merge(export)
	f.check(os.WriteFile(path, testkit.Must(meta.EncodeBackup(state.Snapshot()))(f.t), 0o600))
	m.Kill()
	m.Wipe()
	m.Restore = path
	m.Start()

	// A restore waits to hear from every bookie.
	pool := qnode.Env{Dial: host.NewProcess().Dial}.NewPool()
	defer pool.Close()
	beat := func() *metaapi.Heartbeat { return &metaapi.Heartbeat{Node: old} }
	testkit.Must(meta.NewClient(pool, []string{m.Addr()}, "").Heartbeat(f.t.Context(), beat))(f.t)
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
		closed := len(f.closedLedgers())
		f.store(owner, batch(0, 0, padded("later")))
		f.Until("its ledger is closed", func() bool { return len(f.closedLedgers()) > closed })
	}
	fillLedger()
	fillLedger()
	if format := f.State().Format(); format != 1 {
		t.Fatalf("the cluster has format %d already", format)
	}
	f.check(f.Client().Forget(t.Context(), testkit.Must(f.Client().PreviewForget(t.Context(), old.ID))(t)))
	f.Until("the format is raised", func() bool { return f.State().Format() == 2 })
	fillLedger()
	fillLedger()

	f.Metastores[0].Kill()
	f.restore(f.Metastores[0], backup)
	f.check(f.Client().Forget(t.Context(), testkit.Must(f.Client().PreviewForget(t.Context(), old.ID))(t)))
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
	f.storeOnEveryReplica(6)
	f.Metastores[0].Kill()
	f.restore(f.Metastores[0], backup)
	f.awaitEra(1)

	f.corrupt(b, 3)
	f.Until("the scrub finds the damage", func() bool { return b.Metric("quire_bookie_damaged_entries_total") > 0 })
	f.Until("no ledger awaits repair", func() bool { return b.Metric("quire_bookie_damaged_ledgers") == 0 })
}
