package guarantees_test

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/quire-mq/quire/broker"
	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/testcluster"
)

const secondEra = 1 << meta.EraShift

// backup saves a backup through the first broker, and returns its path.
func (f fixture) backup() string {
	f.t.Helper()
	path := filepath.Join(f.t.TempDir(), "backup")
	if err := os.WriteFile(path, must(f.Brokers[0].BrokerAPI().Backup(f.t.Context()))(f.t).Data, 0o600); err != nil {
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

func wantErrorText(t *testing.T, err error, text string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), text) {
		t.Fatalf("got %v, want an error with %q", err, text)
	}
}

func TestRestoringAnOldBackupReusesNothingAndDeletesNothingNewer(t *testing.T) {
	f := start(t, config{Broker: broker.Config{LedgerSize: bulkySize}}, client.TopicSettings{})
	b, m := f.Brokers[0], f.Metastores[0]
	f.store(b, batch(0, 0, "before"))
	backup := f.backup()
	f.store(b, batch(0, 0, bulky("same ledger")))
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
		if id := must(b.BrokerAPI().IssueProducer(t.Context(), era*secondEra))(t); id <= producer {
			t.Fatalf("era %d issued producer id %d", era, id)
		}
		f.AwaitHealthy()
	}
	for _, bookie := range f.Bookies {
		must(bookie.BookieAPI().Read(t.Context(), readRequest(bookie, newer.ID, 1)))(t)
		if f.append(bookie, newer, 2) == nil {
			t.Fatalf("%s took an append of an earlier era", bookie.Name)
		}
	}
}

func TestRestoreReportsWhatWasTrimmedSinceTheBackupAsAGap(t *testing.T) {
	f := start(t, config{Broker: smallLedgers}, client.TopicSettings{})
	f.stockLedgers(2)
	backup := f.backup()
	f.alter(client.TopicSettings{Retention: time.Second})
	f.Until("the messages are deleted", func() bool { return f.metadataSize() == 1 && len(f.stocked()) == 0 })
	f.Brokers[0].Kill()
	f.Metastores[0].Kill()
	f.restore(f.Metastores[0], backup)
	f.StartAll()
	f.AwaitHealthy()
	f.wantReading("lost 0-1", "lost 1-2", fmt.Sprint("restored 2-", secondEra))
}

func TestRestoreFindsLedgersThatHaveMovedSinceTheBackup(t *testing.T) {
	f := start(t, config{Broker: smallLedgers}, client.TopicSettings{})
	f.stockLedgers(1)
	f.store(f.owner(), batch(0, 0, "open"))
	backup := f.backup()
	var replaced []string
	for _, old := range f.Bookies[:3] {
		replaced = append(replaced, old.Record().ID)
		f.AddBookie()
		f.retire(old)
	}
	f.Brokers[0].Kill()
	f.Metastores[0].Kill()
	f.restore(f.Metastores[0], backup)
	f.Brokers[0].Start().AwaitReady()
	for _, id := range replaced {
		must(f.Brokers[0].BrokerAPI().ForgetNode(t.Context(), id, true))(t)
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

	must(b.BrokerAPI().ForgetNode(t.Context(), absent.Addr(), true))(t)
	f.awaitEra(1)
	f.wantReading("0:a", fmt.Sprint("restored 1-", secondEra))
}

func TestClusterComesBackFromALostMajority(t *testing.T) {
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
	data := must(os.ReadFile(backup))(t)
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

func TestDamagedMetastoreNodeStaysOutThenRejoinsEmpty(t *testing.T) {
	f := start(t, config{Metastores: 3, Dir: t.TempDir}, client.TopicSettings{})
	f.store(f.Brokers[0], batch(0, 0, "a"))
	m := f.Leader()
	m.Kill()
	if err := os.WriteFile(filepath.Join(m.Dir, "snapshot-00000000000000000002"), noise(100), 0o600); err != nil {
		t.Fatal(err)
	}
	wantErrorText(t, m.TryStart(), "snapshot is damaged")
	m.Wipe()
	m.Start().AwaitReady()
	f.AwaitHealthy()
	f.wantReading("0:a")
}

func TestJoinedNodesFindEachOtherWhenTheNodeTheyJoinedIsGone(t *testing.T) {
	f := start(t, config{Dir: t.TempDir}, client.TopicSettings{})
	founder := f.Metastores[0]
	joined := []*node{f.AddMetastore(founder), f.AddMetastore(founder)}
	for _, m := range joined {
		f.Until(m.Name+" has saved the addresses", func() bool {
			saved, _ := os.ReadFile(filepath.Join(m.Dir, "addresses"))
			return strings.Contains(string(saved), joined[0].Addr()) && strings.Contains(string(saved), joined[1].Addr())
		})
	}
	for _, m := range f.Metastores {
		m.Kill()
	}
	for _, m := range joined {
		m.Start()
	}
	f.CreateTopic("later", client.TopicSettings{})
}

func TestMetastoreNodesComeBackAtNewAddresses(t *testing.T) {
	f := start(t, config{Metastores: 3}, client.TopicSettings{})
	load := f.StartLoad(f.topic)
	for _, m := range f.Metastores {
		m.Stop()
		m.Relocate()
		m.Start().AwaitReady()
		f.AwaitHealthy()
	}
	// The broker was told none of these addresses.
	f.CreateTopic("later", client.TopicSettings{})
	load.Verify()
	if got := testcluster.Addrs(f.Metastores); !strings.Contains(fmt.Sprint(f.Health().Nodes), got[0]) {
		t.Fatalf("the status does not show %s", got[0])
	}
}
