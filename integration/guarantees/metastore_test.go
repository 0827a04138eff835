package guarantees_test

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/disk"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/testcluster"
	"github.com/quire-mq/quire/internal/testkit"
)

// metastoreFollowers returns the metastore nodes that do not lead.
func (f fixture) metastoreFollowers() []*node {
	leader := f.Leader()
	return slices.DeleteFunc(slices.Clone(f.Metastores), func(n *node) bool { return n == leader })
}

// storeInNewTopic moves the fixture to a topic that only the running metastore nodes know of.
func (f *fixture) storeInNewTopic() {
	f.topic = f.CreateTopic("payments", client.TopicSettings{})
	f.store(f.Brokers[0], batch(0, 0, "paid"))
}

func (f fixture) cutAllPower() {
	f.CutPower(slices.DeleteFunc(f.Nodes(), func(n *node) bool { return !n.Running() })...)
}

// awaitNoVote waits until a node says that it will not vote, and its one running peer has had time to stand.
func (f fixture) awaitNoVote(doubted, peer *node, reason string) {
	f.t.Helper()
	f.Await(doubted.Name+" doubts its log", func() error {
		if err := doubted.Ready(); err == nil || !strings.Contains(err.Error(), reason) {
			return errors.Join(errors.New("it does not"), err)
		}
		return nil
	})
	// Nothing is to happen, so there is no condition to wait for. An election begins within a second.
	for end := time.Now().Add(2 * time.Second); time.Now().Before(end); time.Sleep(50 * time.Millisecond) {
		if peer.Metric("quire_metastore_has_leader") > 0 {
			f.t.Fatalf("%s and %s have elected a leader", doubted.Name, peer.Name)
		}
	}
}

func TestAMetastoreNodeWithABitFlippedInItsLogDoesNotVoteUntilCaughtUp(t *testing.T) {
	f := start(t, config{Metastores: 3}, client.TopicSettings{})
	followers := f.metastoreFollowers()
	damaged, behind := followers[0], followers[1]
	behind.Stop()
	f.storeInNewTopic()
	f.cutAllPower()
	// The power may have torn a later write, so the one to damage is known by what it holds.
	path := damaged.Dir + "/raft.log"
	at := bytes.Index(testkit.Must(disk.ReadFile(damaged.Disk.Mount(), path))(t), []byte("payments"))
	f.check(damaged.Disk.FlipBit(path, int64(at)*8))

	f.awaitNoVote(damaged.Start(), behind.Start(), "raft.log cannot be read")
	f.StartAll()
	f.wantValues("paid")

	// It counts towards a majority again.
	f.AwaitHealthy()
	slices.DeleteFunc(slices.Clone(f.Metastores), func(n *node) bool { return n == damaged || n == behind })[0].Kill()
	f.CreateTopic("later", client.TopicSettings{})
}

func TestAnOldMetastoreDiskThatAPeerRecognisesDoesNotVoteUntilCaughtUp(t *testing.T) {
	f := start(t, config{Metastores: 3}, client.TopicSettings{})
	followers := f.metastoreFollowers()
	damaged, behind := followers[0], followers[1]
	old := damaged.CopyDisk()
	f.CreateTopic("between", client.TopicSettings{})
	// Progress travels in heartbeats, and these restarts are ready only once each has had one answered.
	for _, m := range followers {
		m.Stop()
		m.Start().AwaitReady()
	}
	behind.Stop()
	f.storeInNewTopic()
	f.cutAllPower()
	damaged.RestoreDisk(old)

	f.awaitNoVote(damaged.Start(), behind.Start(), "its directory is an old copy")
	f.StartAll()
	f.wantValues("paid")
}

func TestAnOldMetastoreDiskThatOnlyASlowPeerCanTellWaitsForThatPeer(t *testing.T) {
	f := start(t, config{Metastores: 3}, client.TopicSettings{})
	leader, followers := f.Leader(), f.metastoreFollowers()
	damaged, behind := followers[0], followers[1]
	behind.Stop()
	old := damaged.CopyDisk()
	f.storeInNewTopic()
	f.cutAllPower()
	damaged.RestoreDisk(old)

	for _, m := range followers {
		f.Net.Delay(leader.Host, m.Host, 1200*time.Millisecond)
	}
	leader.Start()
	damaged.Start()
	behind.Start()
	f.Until("there is a leader", func() bool { return behind.Metric("quire_metastore_has_leader") > 0 })
	f.Net.Heal()
	f.StartAll()
	f.wantValues("paid")
}

func TestALeaderCatchesUpAFollowerWhoseDiskWasPutBack(t *testing.T) {
	f := start(t, config{Metastores: 3}, client.TopicSettings{})
	leader, followers := f.Leader(), f.metastoreFollowers()
	damaged := followers[0]
	old := damaged.CopyDisk()
	f.storeInNewTopic()
	damaged.Kill()
	damaged.RestoreDisk(old)
	damaged.Start().AwaitReady()
	leader.Kill()
	f.CreateTopic("later", client.TopicSettings{})
	f.wantValues("paid")
}

func TestASecondProcessOnACopyOfAMetastoreDirectoryIsRefused(t *testing.T) {
	f := start(t, config{Metastores: 3}, client.TopicSettings{})
	original := f.metastoreFollowers()[0]
	f.Until("it has saved its own address", func() bool {
		saved, _ := disk.ReadFile(original.Disk.Mount(), original.Dir+"/addresses")
		return bytes.Contains(saved, []byte(original.Addr()))
	})
	duplicate := f.NewMetastore(f.Leader())
	duplicate.Name = original.Name
	duplicate.RestoreDisk(original.CopyDisk())
	wantErrorText(t, duplicate.Start().AwaitExit(), "is a copy of the directory that the node at "+original.Addr())
	f.AwaitHealthy()
}

func TestALoneMetastoreNodeThatHasGoneBackStopsUntilItIsRestored(t *testing.T) {
	t.Parallel()
	for reporter, silence := range map[string]func(fixture) []*node{
		"broker": func(f fixture) []*node { return f.Bookies },
		"bookie": func(f fixture) []*node { return f.Brokers },
	} {
		t.Run(reporter, func(t *testing.T) {
			f := start(t, config{Dir: t.TempDir}, client.TopicSettings{})
			m := f.Metastores[0]
			f.store(f.Brokers[0], batch(0, 0, "a"))
			old, orders := m.CopyDisk(), f.topic
			f.storeInNewTopic()
			f.Kill(append(slices.Clone(silence(f)), m)...)
			m.RestoreDisk(old)
			wantErrorText(t, m.Start().AwaitExit(), "the metastore has gone back in time: "+reporter)
			wantErrorText(t, m.TryStart(), "--restore")

			m.Restore = m.Dir
			m.Wipe()
			f.StartAll()
			f.topic = orders
			f.awaitEra(1)
			if offset := f.store(f.Brokers[0], batch(0, 0, "b")); offset != secondEra {
				t.Errorf("the next offset is %d", offset)
			}
		})
	}
}

func TestBrokersReturnToTheOldMetastoreWhenARestoreIsGivenUp(t *testing.T) {
	f := start(t, config{Bookies: 4}, client.TopicSettings{})
	b, m, absent := f.Brokers[0], f.Metastores[0], f.Bookies[3]
	f.store(b, batch(0, 0, "a"))
	backup := f.backup()
	f.Kill(m, absent)
	sound := m.CopyDisk()
	f.restore(m, backup)
	f.Until("the broker follows the restore", func() bool {
		return testkit.Must(meta.DecodeBackup(testkit.Must(b.BrokerAPI().Backup(t.Context()))(t).Data))(t).Cluster().Restoring
	})

	m.Kill()
	m.Restore = ""
	m.RestoreDisk(sound)
	f.StartAll()
	f.store(b, batch(0, 0, "b"))
	f.CreateTopic("later", client.TopicSettings{})
	f.AwaitHealthy()
	f.wantValues("a", "b")
}

func TestACopyFromWhenAMetastoreNodeWasAloneDoesNotElectItself(t *testing.T) {
	f := start(t, config{}, client.TopicSettings{})
	first := f.Metastores[0]
	old := first.CopyDisk()
	others := []*node{f.AddMetastore(first), f.AddMetastore(first)}
	f.storeInNewTopic()
	first.Stop()
	first.RestoreDisk(old)
	first.Join = []string{others[0].Addr(), others[1].Addr()}
	first.Start().AwaitReady()
	f.AwaitHealthy()
	others[0].Kill()
	f.CreateTopic("later", client.TopicSettings{})
	f.wantValues("paid")
}

// The all-in-one server is one node of each role on one disk.
func TestOnASharedDiskThatIsFullNodesRestartAndATopicCanBeDeleted(t *testing.T) {
	f := start(t, config{Bookies: 1}, client.TopicSettings{Replicas: 1})
	m, bookie := f.Metastores[0], f.Bookies[0]
	m.Stop()
	for _, name := range testkit.Must(m.Disk.Mount().List(m.Dir))(t) {
		fsys, path := bookie.Disk.Mount(), m.Dir+"/"+name
		f.check(fsys.MkdirAll(m.Dir))
		f.check(disk.Replace(fsys, path, testkit.Must(disk.ReadFile(m.Disk.Mount(), path))(t)))
	}
	m.Disk = bookie.Disk
	m.Start().AwaitReady()
	f.store(f.owner(), batch(0, 0, "a"))

	m.Disk.SetCapacity(m.Disk.Used())
	f.Until("the disk is said to be full", func() bool { return strings.Contains(bookie.Record().ReadOnly, "full") })
	// These are refused, but go in the log, and outgrow the space that it had allocated.
	bulk := &metaapi.Topic{Name: strings.Repeat("x", 100_000)}
	for range 5 {
		f.Propose(&metaapi.Command{CreateTopic: &metaapi.CreateTopic{Topic: bulk}})
	}
	f.Kill(f.Nodes()...)
	m.Start().AwaitReady()
	bookie.Start()
	f.Brokers[0].Start().AwaitReady()
	f.check(f.Client().DeleteTopic(t.Context(), f.topic.Name))
}

func TestDamagedMetastoreNodeStaysOutThenRejoinsEmpty(t *testing.T) {
	f := start(t, config{Metastores: 3, Dir: t.TempDir}, client.TopicSettings{})
	f.store(f.Brokers[0], batch(0, 0, "a"))
	m := f.Leader()
	m.Kill()
	if err := os.WriteFile(filepath.Join(m.Dir, "snapshot-00000000000000000002"), randomBytes(100), 0o600); err != nil {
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
