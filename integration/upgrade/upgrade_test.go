//go:build upgrade

// Package upgrade builds the last release from the repository's history, and
// upgrades a cluster of it to this build, one node at a time and under load.
package upgrade

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/integration/internal/procs"
	"github.com/quire-mq/quire/internal/node"
	"github.com/quire-mq/quire/internal/testkit"
)

// A cluster is a secure cluster that begins on the release, and a client of this build.
type cluster struct {
	*procs.Cluster
	t              *testing.T
	release, build procs.Binary
	client         *client.Client
}

func TestAClusterOfTheReleaseUpgradesUnderLoad(t *testing.T) {
	release := buildRelease(t)
	build := procs.Build(t)
	t.Run("in the documented order", func(t *testing.T) {
		t.Parallel()
		c := startCluster(t, release, build)
		c.upgrade(slices.Concat(c.Metastore, c.Bookies, c.Brokers), syscall.SIGTERM)
	})
	t.Run("backwards, with each node killed", func(t *testing.T) {
		t.Parallel()
		c := startCluster(t, release, build)
		c.upgrade(slices.Concat(c.Brokers, c.Bookies, c.Metastore), os.Kill)
	})
}

func startCluster(t *testing.T, release, build procs.Binary) *cluster {
	t.Helper()
	c := &cluster{Cluster: release.NewCluster(t, 3, 3, 2).Secure(), t: t, release: release, build: build}
	for _, n := range c.Brokers {
		n.Args = append(n.Args, "--ledger-size", "64KiB")
	}
	c.Start()
	c.client = c.Client()
	return c
}

func (c *cluster) upgrade(order []*procs.Node, stop os.Signal) {
	load := c.startLoad()
	for i, n := range order {
		if i == len(order)-1 {
			c.checkFormatWaits(n)
		}
		n.Binary = c.build
		c.restart(n, stop)
		load.flow()
		c.administer(c.release, i)
		c.administer(c.build, i)
	}
	c.Brokers[0].Await("the format is raised", func() bool { return c.status().Format == node.Format })
	c.run(c.build, "token create exact --produce orders")
	load.flow()

	// Each metastore node now replays a log that has both formats, and leads in turn.
	for _, n := range c.Metastore {
		c.restart(n, stop)
		load.flow()
	}
	c.checkReleaseIsRefused()
	load.finish()
}

func (c *cluster) restart(n *procs.Node, stop os.Signal) {
	c.t.Helper()
	c.t.Logf("restarting %v", n.Args[:4])
	n.Signal(stop)
	if result := n.Wait(); stop != os.Kill && result.Code != 0 {
		c.t.Fatalf("it ended with %d", result.Code)
	}
	n.Start()
	n.AwaitReady()
	c.run(c.release, "cluster status --wait")
}

// administer makes each kind of change with a build's command line, whichever nodes answer it.
func (c *cluster) administer(binary procs.Binary, step int) {
	c.t.Helper()
	for _, words := range []string{
		"topic create NAME",
		"topic alter NAME --retention 3h",
		"topic resize NAME --partitions 2",
		"group seek NAME NAME --to latest --create",
		"queue create NAME --topic NAME",
		"queue delete NAME --yes",
		"group delete NAME",
		"topic delete NAME --yes",
	} {
		c.run(binary, strings.ReplaceAll(words, "NAME", fmt.Sprint("scratch", step)))
	}
}

// checkFormatWaits requires a feature of the next format to be refused by name while one node is left.
func (c *cluster) checkFormatWaits(last *procs.Node) {
	// Only an upgraded broker knows of the feature.
	cmd := c.command(c.build, "token create exact --produce orders --brokers "+c.Brokers[0].Addr)
	result := cmd.Run()
	want := fmt.Sprintf("needs cluster format %d, and the format is %d", node.Format, releaseFormat)
	if result.Code == 0 || !strings.Contains(result.Stderr, want) || !strings.Contains(result.Stderr, last.Addr) {
		c.t.Errorf("with the node at %s still to be upgraded, an exact name in a token gave %+v", last.Addr, result)
	}
}

func (c *cluster) checkReleaseIsRefused() {
	for role, flag := range map[string]string{"broker": "--metastore", "bookie": "--metastore", "metastore": "--id m4 --join"} {
		flags := append(strings.Fields(flag), procs.Addrs(c.Metastore), "--tls-dir", c.Secrets.NodeDir())
		n := c.release.NewNode(c.t, role, flags...)
		n.Start()
		want := fmt.Sprintf("the cluster has format %d", node.Format)
		if result := n.Wait(); result.Code != 1 || !strings.Contains(result.Stderr, want) {
			c.t.Errorf("a %s of the release ended with %+v", role, result)
		}
	}
}

func (c *cluster) status() client.ClusterStatus {
	status, err := c.client.ClusterStatus(c.t.Context())
	c.check(err)
	return status
}

// command prepares a build's client command, as the admin.
func (c *cluster) command(binary procs.Binary, words string) *procs.Command {
	cmd := c.Command(c.t, strings.Fields(words)...)
	cmd.Path = string(binary)
	return cmd
}

func (c *cluster) run(binary procs.Binary, words string) string {
	c.t.Helper()
	return c.command(binary, words).Output()
}

func (c *cluster) check(err error) {
	c.t.Helper()
	testkit.Check(c.t, err)
}
