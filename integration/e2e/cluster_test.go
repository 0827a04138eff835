package e2e

import (
	"net/http"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/quire-mq/quire/integration/internal/procs"
)

func TestClusterOfProcesses(t *testing.T) {
	t.Parallel()
	c := quire.NewCluster(t, 3, 3, 2)
	for _, broker := range c.Brokers {
		broker.Args = append(broker.Args, "--ledger-size", "2MiB")
	}
	c.Start()

	checkStatus(t, c)
	checkDescription(t, c)
	checkMessagesSurviveKill(t, c)
	checkEndpoints(t, c.Metastore[0], "quire_metastore_")
	checkEndpoints(t, c.Bookies[0], "quire_bookie_")
	checkEndpoints(t, c.Brokers[0], "quire_broker_")

	c.Command(t, "topic", "create", "bench", "--partitions", "4").Output()
	c.Command(t, "bench", "bench", "--duration", "300ms").Output()

	c.Bookies[0].Kill()
	c.Brokers[0].Await("the cluster is unhealthy", func() bool {
		result := c.Command(t, "cluster", "status", "--json").Run()
		return result.Code == 1 && !decode[status](t, result.Stdout).Healthy
	})
	checkStopsCleanly(t, slices.Concat(c.Brokers, c.Bookies[1:], c.Metastore))
}

func TestAllInOneServer(t *testing.T) {
	t.Parallel()
	c := newServer(t, "--ledger-size", "2MiB").Start()
	server := c.Brokers[0]

	server.Await("it says what to type next", func() bool { return strings.Contains(server.Stderr(), "consume") })
	wantParts(t, server.Stderr(), "topic create", "--brokers "+server.Addr)
	checkMessagesSurviveKill(t, c)
	checkEndpoints(t, server, "quire_metastore_", "quire_bookie_", "quire_broker_")

	before := c.Command(t, "consume", "api", "--until-end").Output()
	checkStopsCleanly(t, c.Nodes())
	wantText(t, c.Start().Command(t, "consume", "api", "--until-end").Output(), before)
}

func checkMessagesSurviveKill(t *testing.T, c *procs.Cluster) {
	t.Helper()
	lists := goAPILists(t)
	c.Command(t, "topic", "create", "api").Output()
	c.Command(t, "produce", "api").Input(lists).Output()
	wantText(t, c.Command(t, "consume", "api", "--until-end").Output(), lists)

	c.Kill()
	c.Start()
	wantText(t, c.Command(t, "consume", "api", "--until-end").Output(), lists)

	c.Command(t, "produce", "api").Input("one more\n").Output()
	wantText(t, c.Command(t, "consume", "api", "--until-end").Output(), lists+"one more\n")
}

// goAPILists returns 8 MB of real text that every Go installation has.
func goAPILists(t *testing.T) string {
	t.Helper()
	paths, err := filepath.Glob(filepath.Join(tool(t, ".", "go", "env", "GOROOT"), "api", "go1*.txt"))
	if err != nil {
		t.Fatal(err)
	}
	if len(paths) == 0 {
		// A toolchain that the go command fetched for itself has no api directory.
		t.Log("this Go has no API lists; using numbered lines")
		return numbers(1e9, 1e9+700_000)
	}
	var lists strings.Builder
	for _, path := range paths {
		lists.WriteString(read(t, path))
	}
	return lists.String()
}

func checkEndpoints(t *testing.T, n *procs.Node, metrics ...string) {
	t.Helper()
	for _, path := range []string{"/healthz", "/readyz", "/metrics"} {
		if code, body := n.Get(path); code != http.StatusOK {
			t.Errorf("%v: %s gave %d: %s", n.Args, path, code, body)
		}
	}
	_, body := n.Get("/metrics")
	wantParts(t, body, append(metrics, "quire_build_info")...)
	quire.Command(t, "health", "--http", n.HTTP).Output()
}

type status struct {
	Healthy                     bool
	UnderReplicated             *int `json:"under_replicated"`
	Brokers, Bookies, Metastore []nodeStatus
}

type nodeStatus struct {
	ID, Address, Version string
	Live, Draining       bool
	Writable, Leader     *bool
}

func checkStatus(t *testing.T, c *procs.Cluster) {
	t.Helper()
	text := c.Command(t, "cluster", "status", "--wait", "--json").Output()
	got := decode[status](t, text)
	if !got.Healthy || got.UnderReplicated == nil || *got.UnderReplicated != 0 {
		t.Errorf("the cluster is not whole: %s", text)
	}
	count := func(nodes []nodeStatus, want []*procs.Node, also func(nodeStatus) bool) (n int) {
		for _, s := range nodes {
			known := slices.ContainsFunc(want, func(n *procs.Node) bool { return n.Addr == s.Address })
			if known && s.Live && s.ID != "" && s.Version != "" && also(s) {
				n++
			}
		}
		return n
	}
	if count(got.Brokers, c.Brokers, func(s nodeStatus) bool { return s.Writable == nil && s.Leader == nil }) != 2 ||
		count(got.Bookies, c.Bookies, func(s nodeStatus) bool { return s.Writable != nil && *s.Writable }) != 3 ||
		count(got.Metastore, c.Metastore, func(s nodeStatus) bool { return s.Leader != nil && !*s.Leader }) != 2 ||
		count(got.Metastore, c.Metastore, func(s nodeStatus) bool { return s.Leader != nil && *s.Leader }) != 1 {
		t.Errorf("want 2 brokers, 3 writable bookies, 2 followers and a leader: %s", text)
	}
	table := c.Command(t, "cluster", "status", "--wait").Output()
	for _, n := range c.Nodes() {
		wantParts(t, table, n.Addr)
	}
}

type description struct {
	Name       string
	Partitions []struct {
		ID         int
		Owner      string
		Start, End int
		Bookies    []string
	}
}

func checkDescription(t *testing.T, c *procs.Cluster) {
	t.Helper()
	wantParts(t, c.Command(t, "topic", "create", "three").Output(), "3 replicas", "quorum 2")
	c.Command(t, "produce", "three").Input("a\nb\n").Output()
	text := c.Command(t, "topic", "describe", "three", "--json").Output()
	got := decode[description](t, text)
	if got.Name != "three" || len(got.Partitions) != 1 {
		t.Fatalf("got %s", text)
	}
	p := got.Partitions[0]
	if p.Start != 0 || p.End != 2 || len(p.Bookies) != 3 || p.Owner != c.Brokers[0].Addr && p.Owner != c.Brokers[1].Addr {
		t.Errorf("got %s", text)
	}
}

func checkStopsCleanly(t *testing.T, nodes []*procs.Node) {
	t.Helper()
	for _, n := range nodes {
		n.Signal(syscall.SIGTERM)
		if result := n.Wait(); result.Code != 0 || result.Stdout != "" {
			t.Errorf("%v: SIGTERM gave exit %d and output %q", n.Args, result.Code, result.Stdout)
		}
	}
}
