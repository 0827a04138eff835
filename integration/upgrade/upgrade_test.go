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
)

// A rig is a secure cluster that begins on the release, and a client of this build.
type rig struct {
	*procs.Cluster
	t              *testing.T
	release, build procs.Binary
	client         *client.Client
}

func TestAClusterOfTheReleaseUpgradesUnderLoad(t *testing.T) {
	release := buildRelease(t)
	build, err := procs.Build(t.TempDir())
	if err != nil {
		t.Fatal(err)
	}
	t.Run("in the documented order", func(t *testing.T) {
		r := newRig(t, release, build)
		r.upgrade(slices.Concat(r.Metastore, r.Bookies, r.Brokers), syscall.SIGTERM)
	})
	t.Run("backwards, with each node killed", func(t *testing.T) {
		r := newRig(t, release, build)
		r.upgrade(slices.Concat(r.Brokers, r.Bookies, r.Metastore), os.Kill)
	})
}

func newRig(t *testing.T, release, build procs.Binary) *rig {
	t.Helper()
	r := &rig{Cluster: release.NewCluster(t, 3, 3, 2).Secure(), t: t, release: release, build: build}
	for _, n := range r.Brokers {
		n.Args = append(n.Args, "--ledger-size", "64KiB")
	}
	r.Start()
	var err error
	r.client, err = client.New(r.ClientConfig())
	r.check(err)
	t.Cleanup(r.client.Close)
	return r
}

func (r *rig) upgrade(order []*procs.Node, stop os.Signal) {
	load := r.startLoad()
	for i, n := range order {
		if i == len(order)-1 {
			r.checkFormatWaits(n)
		}
		n.Binary = r.build
		r.restart(n, stop)
		load.flow()
		r.administer(r.release, i)
		r.administer(r.build, i)
	}
	r.Brokers[0].Await("the format is raised", func() bool { return r.status().Format == node.Format })
	r.run(r.build, "token create exact --produce orders")
	load.flow()

	// Each metastore node now replays a log that has both formats, and leads in turn.
	for _, n := range r.Metastore {
		r.restart(n, stop)
		load.flow()
	}
	r.checkReleaseIsRefused()
	load.finish()
}

func (r *rig) restart(n *procs.Node, stop os.Signal) {
	r.t.Helper()
	r.t.Logf("restarting %v", n.Args[:4])
	n.Signal(stop)
	if result := n.Wait(); stop != os.Kill && result.Code != 0 {
		r.t.Fatalf("it ended with %d", result.Code)
	}
	n.Start()
	n.AwaitReady()
	r.run(r.release, "cluster status --wait")
}

// administer makes each kind of change with a build's command line, whichever nodes answer it.
func (r *rig) administer(binary procs.Binary, step int) {
	r.t.Helper()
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
		r.run(binary, strings.ReplaceAll(words, "NAME", fmt.Sprint("scratch", step)))
	}
}

// checkFormatWaits requires a feature of the next format to be refused by name while one node is left.
func (r *rig) checkFormatWaits(last *procs.Node) {
	// Only an upgraded broker knows of the feature.
	cmd := r.command(r.build, "token create exact --produce orders --brokers "+r.Brokers[0].Addr)
	result := cmd.Run()
	want := fmt.Sprintf("needs cluster format %d, and the format is %d", node.Format, releaseFormat)
	if result.Code == 0 || !strings.Contains(result.Stderr, want) || !strings.Contains(result.Stderr, last.Addr) {
		r.t.Errorf("with the node at %s still to be upgraded, an exact name in a token gave %+v", last.Addr, result)
	}
}

func (r *rig) checkReleaseIsRefused() {
	for role, flag := range map[string]string{"broker": "--metastore", "bookie": "--metastore", "metastore": "--id m4 --join"} {
		flags := append(strings.Fields(flag), procs.Addrs(r.Metastore), "--tls-dir", r.Secrets.NodeDir())
		n := r.release.NewNode(r.t, role, flags...)
		n.Start()
		want := fmt.Sprintf("the cluster has format %d", node.Format)
		if result := n.Wait(); result.Code != 1 || !strings.Contains(result.Stderr, want) {
			r.t.Errorf("a %s of the release ended with %+v", role, result)
		}
	}
}

func (r *rig) status() client.ClusterStatus {
	status, err := r.client.ClusterStatus(r.t.Context())
	r.check(err)
	return status
}

// command prepares a build's client command, as the admin.
func (r *rig) command(binary procs.Binary, words string) *procs.Command {
	cmd := r.Command(r.t, strings.Fields(words)...)
	cmd.Path = string(binary)
	return cmd
}

func (r *rig) run(binary procs.Binary, words string) string {
	r.t.Helper()
	return r.command(binary, words).Output()
}

func (r *rig) check(err error) {
	r.t.Helper()
	if err != nil {
		r.t.Fatal(err)
	}
}
