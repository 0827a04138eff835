package metastore_test

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/quire-mq/quire/internal/disk"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/testcluster"
	"github.com/quire-mq/quire/internal/testcluster/assembly"
	"github.com/quire-mq/quire/internal/testkit"
	"github.com/quire-mq/quire/internal/versioned"
	"github.com/quire-mq/quire/metastore"
	"github.com/quire-mq/quire/metastore/internal/consensus"
)

func TestMetadataSurvivesARestartOfEveryNodeAtNewAddresses(t *testing.T) {
	t.Parallel()
	for _, size := range []int{1, 3, 5} {
		t.Run(fmt.Sprint(size), func(t *testing.T) {
			t.Parallel()
			c := start(t, size)
			before, err := c.client.ClusterInfo(c.ctx, "")
			testkit.Check(t, err)
			leased := c.lease()
			c.stopAll()

			addrs := make(map[string]string)
			for _, n := range c.Metastores {
				n.Relocate()
				addrs[n.Name] = n.Addr()
			}
			c.StartAll()
			c.awaitLeased(leased)
			c.awaitState("each node is recorded once, at its new address", func(s *meta.State) bool {
				nodes := s.Nodes(metaapi.Role_METASTORE)
				return len(nodes) == size && !slices.ContainsFunc(nodes, func(n *metaapi.Node) bool { return n.Address != addrs[n.Name] })
			})
			after, err := c.MetaClient(c.NewPool()).ClusterInfo(c.ctx, "")
			testkit.Check(t, err)
			if after.Cluster != before.Cluster {
				t.Errorf("cluster %s became %s", before.Cluster, after.Cluster)
			}
		})
	}
}

func TestANodeWithoutPeersNeedsOnlyADirectory(t *testing.T) {
	t.Parallel()
	c := newFixture(t, 1)
	only := c.Metastores[0]
	only.Configure = func(cfg *assembly.Config) { cfg.Metastore = metastore.Config{} }
	var leased int64
	for range 2 {
		c.StartAll()
		c.awaitLeased(leased)
		leased = c.lease()
		only.Stop()
		only.Relocate()
		c.client = c.MetaClient(c.NewPool())
	}
}

func TestAMinorityMayCrash(t *testing.T) {
	t.Parallel()
	for _, size := range []int{3, 5} {
		t.Run(fmt.Sprint(size), func(t *testing.T) {
			t.Parallel()
			c := start(t, size)
			leased := c.lease()
			for range size / 2 {
				c.leader().Kill()
				next := c.lease()
				if next <= leased {
					t.Fatalf("leased %d after %d", next, leased)
				}
				leased = next
			}
			c.StartAll()
			c.awaitLeased(leased)
		})
	}
}

func TestAClosingLeaderHandsOver(t *testing.T) {
	t.Parallel()
	c := start(t, 3)
	leader := c.leader()
	old := server(leader).Raft()
	term := old.Term()
	leader.Stop()
	// Left to themselves, its peers would call no election while it still ran.
	if after := old.Term(); after == term {
		t.Errorf("the leader stopped in its own term, %d", term)
	}
}

func TestADeposedLeaderEndsItsWatchesAndAnswersNoReads(t *testing.T) {
	t.Parallel()
	c := start(t, 3)
	old := c.leader()
	api := c.api(old)
	c.Cut(old, c.Metastores...)
	if _, err := api.Watch(c.ctx, "", 1<<40, 0); !meta.Refused(err, metaapi.Code_NOT_LEADER) {
		t.Errorf("a watch from a later version got %v", err)
	}
	if _, err := api.Standing(c.ctx, "", ""); !meta.Refused(err, metaapi.Code_NOT_LEADER) {
		t.Errorf("a read got %v", err)
	}
	c.Net.Heal()
	c.lease()
	c.awaitReady()

	old = c.leader()
	api = c.api(old)
	c.Cut(old, c.Metastores...)
	var update metaapi.Update
	for {
		next, err := api.Watch(c.ctx, "", update.Version, 3_600_000)
		if meta.Refused(err, metaapi.Code_NOT_LEADER) {
			break
		}
		testkit.Check(t, err)
		update = *next
	}
}

func TestOneNodeMayMoveWithoutTheOthersBeingTold(t *testing.T) {
	t.Parallel()
	c := start(t, 3)
	moved := c.follower()
	moved.Stop()
	moved.Relocate()
	moved.Start()
	c.awaitLeased(c.lease())
	c.awaitReady()
}

// snapshot makes entries until a node has a snapshot and has dropped the start
// of its log. It returns the last producer id leased.
func (c *fixture) snapshot(n *testcluster.Node) (leased int64) {
	c.t.Helper()
	for range 4 * snapshotEvery {
		leased = c.lease()
	}
	c.Until(n.Name+" has a recent snapshot", func() bool {
		return snapshotFile(n) >= fmt.Sprintf("snapshot-%020d", 3*snapshotEvery)
	})
	return leased
}

func snapshotFile(n *testcluster.Node) string {
	files, _ := filepath.Glob(filepath.Join(n.Dir, "snapshot-*[0-9]"))
	if len(files) == 0 {
		return ""
	}
	return filepath.Base(files[len(files)-1])
}

func TestAFollowerFarBehindIsSentASnapshot(t *testing.T) {
	t.Parallel()
	c := start(t, 3)
	behind := c.follower()
	behind.Stop()
	var leased int64
	for _, n := range c.running() {
		leased = c.snapshot(n)
	}
	behind.Start()
	c.awaitLeased(leased)

	c.stopAll()
	behind.Start()
	c.awaitState("the snapshot is there without a leader", func(s *meta.State) bool { return s.Cluster().Producers > snapshotEvery })
}

func TestAWipedNodeRejoinsAsANewOne(t *testing.T) {
	t.Parallel()
	c := start(t, 3)
	leased := c.lease()
	// The first is the one that would begin a cluster.
	for _, n := range c.Metastores {
		old := server(n).ID()
		n.Stop()
		n.Wipe()
		c.StartAll()
		c.awaitLeased(leased)
		c.awaitState("the old node is forgotten", func(s *meta.State) bool { return s.Node(old) == nil })
	}
	members := server(c.Metastores[2]).Raft().Members()
	for _, n := range c.Metastores {
		id := server(n).ID()
		if len(members) != 3 || !slices.Contains(members, consensus.Member{ID: id, Voter: true}) {
			t.Errorf("%s, with id %s, is not one of three voters: %v", n.Name, id, members)
		}
	}
}

func TestAWipedNodeCannotHelpAStaleOneLoseACommand(t *testing.T) {
	t.Parallel()
	c := start(t, 3)
	wiped, stale := c.Metastores[0], c.Metastores[2]
	stale.Stop()
	leased := c.lease()
	c.stopAll()
	wiped.Wipe()

	// Only meta2 has the lease. With the wiped node's old vote, the stale one would lead without it.
	awaitLog := c.startWatchingLog(stale, "for peers [meta2] to answer")
	wiped.Start()
	awaitLog()
	if server(wiped).Raft().HasLog() || server(stale).Raft().Leader() != "" {
		t.Fatal("the others went on without meta2")
	}
	c.StartAll()
	c.awaitLeased(leased)
}

func TestANewClusterWaitsForAllItsNodes(t *testing.T) {
	t.Parallel()
	c := newFixture(t, 3)
	first := c.Metastores[0]
	awaitLog := c.startWatchingLog(first, "for peers [meta3] to answer")
	c.Metastores[1].Start()
	awaitLog()
	if server(first).Raft().HasLog() || first.Ready() == nil {
		t.Fatal("meta1 went on without meta3")
	}
	c.StartAll()
}

func TestANodeOnAnotherClustersDirectoryStops(t *testing.T) {
	t.Parallel()
	for _, size := range []int{1, 3} {
		t.Run(fmt.Sprintf("from a cluster of %d", size), func(t *testing.T) {
			t.Parallel()
			other := start(t, size)
			other.stopAll()
			c := start(t, 3)
			misplaced := c.Metastores[0]
			misplaced.Stop()

			misplaced.Dir = other.Metastores[0].Dir
			wantLine(t, misplaced.Start().AwaitExit(), misplaced.Dir, "belongs to cluster")
			c.awaitLeased(c.lease())
			c.awaitReady()
		})
	}
}

func TestDamageIsRefusedInOneLine(t *testing.T) {
	t.Parallel()
	c := start(t, 1)
	only := c.Metastores[0]
	leased := c.snapshot(only)
	only.Stop()
	snapshot := snapshotFile(only)

	flip := func(data []byte) []byte { data[len(data)/2] ^= 1; return data }
	flipLast := func(data []byte) []byte { data[len(bytes.TrimRight(data, "\x00"))-1] ^= 1; return data }
	remove := func([]byte) []byte { return nil }
	for name, tc := range map[string]struct {
		file   string
		damage func([]byte) []byte
	}{
		"a bit of the snapshot": {snapshot, flip},
		"half the snapshot":     {snapshot, func(data []byte) []byte { return data[:len(data)/2] }},
		"no snapshot":           {snapshot, remove},
		"no log":                {"raft.log", remove},
		"the log cut short":     {"raft.log", func(data []byte) []byte { return data[:2*disk.Block+10] }},
		"the log's headers":     {"raft.log", func(data []byte) []byte { clear(data[:2*disk.Block]); return data }},
		"the log's records":     {"raft.log", func(data []byte) []byte { clear(data[2*disk.Block:]); return data }},
		"the log's last record": {"raft.log", flipLast},
	} {
		t.Run(name, func(t *testing.T) {
			cfg := metastore.Config{Dir: t.TempDir(), ID: only.Name}
			testkit.Check(t, os.CopyFS(cfg.Dir, os.DirFS(only.Dir)))
			path := filepath.Join(cfg.Dir, tc.file)
			data, err := os.ReadFile(path)
			testkit.Check(t, err)
			testkit.Check(t, os.Remove(path))
			if data = tc.damage(data); data != nil {
				testkit.Check(t, os.WriteFile(path, data, 0o600))
			}
			s, err := metastore.Start(c.ctx, cfg)
			if err == nil {
				_ = s.Close()
			}
			if !errors.Is(err, versioned.ErrDamaged) {
				t.Fatalf("got %v", err)
			}
			wantLine(t, err, cfg.Dir)
		})
	}
	only.Start()
	c.awaitLeased(leased)
}
