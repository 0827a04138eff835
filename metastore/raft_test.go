package metastore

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
	"github.com/quire-mq/quire/internal/versioned"
	"github.com/quire-mq/quire/metastore/internal/consensus"
)

func TestMetadataSurvivesARestartOfEveryNodeAtNewAddresses(t *testing.T) {
	t.Parallel()
	for _, size := range []int{1, 3, 5} {
		t.Run(fmt.Sprint(size), func(t *testing.T) {
			t.Parallel()
			c := startCluster(t, size)
			before, err := c.client.ClusterInfo(c.ctx, "")
			must(t, err)
			leased := c.lease()
			c.stop(c.names()...)

			for name := range c.peers {
				c.peers[name] = name + ".test:2"
			}
			c.start(c.names()...)
			c.awaitReady()
			c.awaitLeased(leased)
			c.awaitState("each node is recorded once, at its new address", func(s *meta.State) bool {
				nodes := s.Nodes(metaapi.Role_METASTORE)
				return len(nodes) == size && !slices.ContainsFunc(nodes, func(n *metaapi.Node) bool { return n.Address != c.peers[n.Name] })
			})
			after, err := c.newClient(c.newPool()).ClusterInfo(c.ctx, "")
			must(t, err)
			if after.Cluster != before.Cluster {
				t.Errorf("cluster %s became %s", before.Cluster, after.Cluster)
			}
		})
	}
}

func TestANodeWithoutPeersNeedsOnlyADirectory(t *testing.T) {
	t.Parallel()
	c := newCluster(t, 1)
	var leased int64
	for range 2 {
		s, err := Start(c.ctx, Config{Dir: c.dir("only")})
		must(t, err)
		c.servers["only"] = s
		c.route("a.test:1", s.Addr())
		c.awaitReady()
		c.awaitLeased(leased)
		leased = c.lease()
		c.route("a.test:1", "")
		c.stop("only")
	}
}

func TestAMinorityMayCrash(t *testing.T) {
	t.Parallel()
	for _, size := range []int{3, 5} {
		t.Run(fmt.Sprint(size), func(t *testing.T) {
			t.Parallel()
			c := startCluster(t, size)
			leased := c.lease()
			var crashed []string
			for range size / 2 {
				leader := c.leader()
				c.crash(leader)
				crashed = append(crashed, leader)
				next := c.lease()
				if next <= leased {
					t.Fatalf("leased %d after %d", next, leased)
				}
				leased = next
			}
			c.start(crashed...)
			c.awaitReady()
			c.awaitLeased(leased)
		})
	}
}

func TestAClosingLeaderHandsOver(t *testing.T) {
	t.Parallel()
	c := startCluster(t, 3)
	old := c.servers[c.leader()]
	term := old.raft.Term()
	c.stop(c.leader())
	// Left to themselves, its peers would call no election while it still ran.
	if after := old.raft.Term(); after == term {
		t.Errorf("the leader stopped in its own term, %d", term)
	}
}

func TestADeposedLeaderEndsItsWatchesAndAnswersNoReads(t *testing.T) {
	t.Parallel()
	c := startCluster(t, 3)
	old := c.leader()
	conn := c.newPool().Conn(c.peers[old])
	c.isolate(old, true)
	if _, err := metaapi.NewMetastoreClient(conn).Watch(c.ctx, "", 1<<40, 0); !meta.Refused(err, metaapi.Code_NOT_LEADER) {
		t.Errorf("a watch from a later version got %v", err)
	}
	if _, err := metaapi.NewMetastoreClient(conn).Standing(c.ctx, "", ""); !meta.Refused(err, metaapi.Code_NOT_LEADER) {
		t.Errorf("a read got %v", err)
	}
	c.isolate(old, false)
	c.lease()
	c.awaitReady()

	old = c.leader()
	conn = c.newPool().Conn(c.peers[old])
	c.isolate(old, true)
	var update metaapi.Update
	for {
		next, err := metaapi.NewMetastoreClient(conn).Watch(c.ctx, "", update.Version, 3_600_000)
		if meta.Refused(err, metaapi.Code_NOT_LEADER) {
			break
		}
		must(t, err)
		update = *next
	}
}

func TestOneNodeMayMoveWithoutTheOthersBeingTold(t *testing.T) {
	t.Parallel()
	c := startCluster(t, 3)
	moved := c.follower()
	c.stop(moved)
	c.peers[moved] = "elsewhere.test:1"
	c.start(moved)
	c.awaitLeased(c.lease())
	c.awaitReady()
}

// snapshot makes entries until a node has a snapshot and has dropped the start
// of its log. It returns the last producer id leased.
func (c *cluster) snapshot(name string) (leased int64) {
	c.t.Helper()
	for range 4 * testSnapshotEvery {
		leased = c.lease()
	}
	c.await(func() error {
		if c.snapshotFile(name) < fmt.Sprintf("snapshot-%020d", 3*testSnapshotEvery) {
			return errors.New("no recent snapshot")
		}
		return nil
	})
	return leased
}

func (c *cluster) snapshotFile(name string) string {
	files, _ := filepath.Glob(filepath.Join(c.dir(name), "snapshot-*[0-9]"))
	if len(files) == 0 {
		return ""
	}
	return filepath.Base(files[len(files)-1])
}

func TestAFollowerFarBehindIsSentASnapshot(t *testing.T) {
	t.Parallel()
	c := startCluster(t, 3)
	behind := c.follower()
	c.stop(behind)
	var leased int64
	for name := range c.servers {
		leased = c.snapshot(name)
	}
	c.start(behind)
	c.awaitLeased(leased)

	c.stop(c.names()...)
	c.start(behind)
	c.awaitState("the snapshot is there without a leader", func(s *meta.State) bool { return s.Cluster().Producers > testSnapshotEvery })
}

func TestAWipedNodeRejoinsAsANewOne(t *testing.T) {
	t.Parallel()
	c := startCluster(t, 3)
	leased := c.lease()
	// The first is the one that would begin a cluster.
	for _, name := range c.names() {
		old := c.servers[name].id
		c.stop(name)
		must(t, os.RemoveAll(c.dir(name)))
		c.start(name)
		c.awaitReady()
		c.awaitLeased(leased)
		c.awaitState("the old node is forgotten", func(s *meta.State) bool { return s.Node(old) == nil })
	}
	members := c.servers["c"].raft.Members()
	for name, s := range c.servers {
		if len(members) != 3 || !slices.Contains(members, consensus.Member{ID: s.id, Voter: true}) {
			t.Errorf("%s, with id %s, is not one of three voters: %v", name, s.id, members)
		}
	}
}

func TestAWipedNodeCannotHelpAStaleOneLoseACommand(t *testing.T) {
	t.Parallel()
	c := startCluster(t, 3)
	c.stop("c")
	leased := c.lease()
	c.stop("a", "b")
	must(t, os.RemoveAll(c.dir("a")))

	// Only b has the lease. With a's old vote, c would lead without it.
	cfg := c.config("c")
	waiting := watchLog(&cfg, "for peers [b] to answer")
	c.startWith(cfg)
	c.start("a")
	c.await(waiting)
	if c.servers["a"].raft.HasLog() || c.servers["c"].raft.Leader() != "" {
		t.Fatal("a and c went on without b")
	}
	c.start("b")
	c.awaitReady()
	c.awaitLeased(leased)
}

func TestANewClusterWaitsForAllItsNodes(t *testing.T) {
	t.Parallel()
	c := newCluster(t, 3)
	cfg := c.config("a")
	waiting := watchLog(&cfg, "for peers [c] to answer")
	c.startWith(cfg)
	c.start("b")
	c.await(waiting)
	if c.servers["a"].raft.HasLog() || c.servers["a"].Ready() == nil {
		t.Fatal("a went on without c")
	}
	c.start("c")
	c.awaitReady()
}

func TestANodeOnAnotherClustersDirectoryStops(t *testing.T) {
	t.Parallel()
	for _, size := range []int{1, 3} {
		t.Run(fmt.Sprintf("from a cluster of %d", size), func(t *testing.T) {
			t.Parallel()
			other := startCluster(t, size)
			other.stop(other.names()...)
			c := startCluster(t, 3)
			c.stop("a")

			cfg := c.config("a")
			cfg.Dir = other.dir("a")
			c.startWith(cfg)
			wantLine(t, c.fatal("a"), cfg.Dir, "belongs to cluster")
			c.awaitLeased(c.lease())
			c.awaitReady()
		})
	}
}

func TestDamageIsRefusedInOneLine(t *testing.T) {
	t.Parallel()
	c := startCluster(t, 1)
	leased := c.snapshot("a")
	c.stop("a")
	snapshot := c.snapshotFile("a")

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
			cfg := c.config("a")
			cfg.Dir = t.TempDir()
			must(t, os.CopyFS(cfg.Dir, os.DirFS(c.dir("a"))))
			path := filepath.Join(cfg.Dir, tc.file)
			data, err := os.ReadFile(path)
			must(t, err)
			must(t, os.Remove(path))
			if data = tc.damage(data); data != nil {
				must(t, os.WriteFile(path, data, 0o600))
			}
			s, err := Start(c.ctx, cfg)
			if err == nil {
				_ = s.Close()
			}
			if !errors.Is(err, versioned.ErrDamaged) {
				t.Fatalf("got %v", err)
			}
			wantLine(t, err, cfg.Dir)
		})
	}
	c.start("a")
	c.awaitLeased(leased)
}
