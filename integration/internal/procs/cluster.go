package procs

import (
	"fmt"
	"io"
	"net/http"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/spawn"
	"github.com/quire-mq/quire/internal/testcluster/secrets"
	"github.com/quire-mq/quire/internal/testkit"
)

// ReserveAddr returns a loopback address on which nothing listens, and which no
// other test gets until this one ends.
func ReserveAddr(tb testing.TB) string {
	tb.Helper()
	addr, lock, err := spawn.ReserveAddr()
	if err != nil {
		tb.Fatal(err)
	}
	tb.Cleanup(func() { _ = lock.Close() })
	return addr
}

// A Node is a server that keeps its addresses and its directory across
// restarts. Its Process is the latest one.
type Node struct {
	*Process
	// Addr and HTTP are its Thrift and HTTP addresses.
	Addr, HTTP string
	// Dir is its data directory. A broker has none.
	Dir string
	// Args is its command line, which a test may change between starts.
	Args []string
	// Binary is what it runs, which a test may change too.
	Binary Binary
	// secrets is nil unless the node is secure.
	secrets *secrets.Secrets

	t testing.TB
}

// NewNode prepares a server without starting it. The role is "metastore",
// "bookie" or "broker", or empty for the all-in-one server.
func (b Binary) NewNode(tb testing.TB, role string, flags ...string) *Node {
	tb.Helper()
	n := &Node{Addr: ReserveAddr(tb), HTTP: ReserveAddr(tb), Binary: b, t: tb}
	n.Args = append(strings.Fields("serve "+role), "--listen", n.Addr, "--http", n.HTTP)
	if role != "broker" {
		n.Dir = tb.TempDir()
		n.Args = append(n.Args, "--data", n.Dir)
	}
	n.Args = append(n.Args, flags...)
	return n
}

// Start starts the server, for the first time or after it has ended.
func (n *Node) Start() {
	n.t.Helper()
	n.Process = n.Binary.Command(n.t, n.Args...).Start()
}

// Get fetches a path from the HTTP port, as a monitor. The status is 0 if nothing answers.
func (n *Node) Get(path string) (status int, body string) {
	transport := &http.Transport{DisableKeepAlives: true, DialContext: n.secrets.Monitor(nil)}
	web := http.Client{Transport: transport, Timeout: testkit.Timeout}
	response, err := web.Get("http://" + n.HTTP + path)
	if err != nil {
		return 0, err.Error()
	}
	defer func() { _ = response.Body.Close() }()
	data, err := io.ReadAll(response.Body)
	if err != nil {
		return 0, err.Error()
	}
	return response.StatusCode, string(data)
}

// Metric returns the value of one series, such as `quire_broker_partitions` or `name{label="value"}`.
func (n *Node) Metric(series string) float64 {
	n.t.Helper()
	_, page := n.Get("/metrics")
	_, rest, _ := strings.Cut(page, "\n"+series+" ")
	text, _, _ := strings.Cut(rest, "\n")
	value, err := strconv.ParseFloat(text, 64)
	if err != nil {
		n.t.Fatalf("metric %s: %v", series, err)
	}
	return value
}

// AwaitReady waits until the server says that it can do its job.
func (n *Node) AwaitReady() {
	n.t.Helper()
	n.Await("it is ready", func() bool {
		status, _ := n.Get("/readyz")
		return status == http.StatusOK
	})
}

// A Cluster is a set of servers. An all-in-one server counts as a broker.
type Cluster struct {
	Metastore, Bookies, Brokers []*Node
	// Secrets is nil unless the cluster is secure.
	Secrets *secrets.Secrets

	t      testing.TB
	binary Binary
}

// NewAllInOne prepares an all-in-one server without starting it.
func (b Binary) NewAllInOne(tb testing.TB, flags ...string) *Cluster {
	tb.Helper()
	return &Cluster{Brokers: []*Node{b.NewNode(tb, "", flags...)}, t: tb, binary: b}
}

// NewCluster prepares a process for each node without starting any.
func (b Binary) NewCluster(tb testing.TB, metastore, bookies, brokers int) *Cluster {
	tb.Helper()
	c := &Cluster{t: tb, binary: b}
	var peers []string
	for i := range metastore {
		id := fmt.Sprint("m", i+1)
		n := b.NewNode(tb, "metastore", "--id", id)
		c.Metastore, peers = append(c.Metastore, n), append(peers, id+"="+n.Addr)
	}
	for _, n := range c.Metastore {
		n.Args = append(n.Args, "--peers", strings.Join(peers, ","))
	}
	for range bookies {
		c.Bookies = append(c.Bookies, b.NewNode(tb, "bookie", "--metastore", Addrs(c.Metastore), "--segment-size", "1MiB"))
	}
	for range brokers {
		c.Brokers = append(c.Brokers, b.NewNode(tb, "broker", "--metastore", Addrs(c.Metastore)))
	}
	return c
}

// Secure turns TLS and tokens on, for servers that have yet to start. Commands are then an admin's.
func (c *Cluster) Secure() *Cluster {
	c.t.Helper()
	c.Secrets = secrets.New(c.t)
	for _, n := range c.Nodes() {
		n.Args, n.secrets = append(n.Args, "--tls-dir", c.Secrets.NodeDir()), c.Secrets
	}
	return c
}

// ClientConfig returns the settings of a client of this cluster.
func (c *Cluster) ClientConfig() client.Config {
	return c.Secrets.Admin(client.Config{Brokers: strings.Split(Addrs(c.Brokers), ",")})
}

// Client returns a new client of this cluster, which is closed with the test.
func (c *Cluster) Client() *client.Client {
	c.t.Helper()
	cl := testkit.Must(client.New(c.ClientConfig()))(c.t)
	c.t.Cleanup(cl.Close)
	return cl
}

// Addrs lists the nodes' Thrift addresses as a flag takes them.
func Addrs(nodes []*Node) string {
	addrs := make([]string, len(nodes))
	for i, n := range nodes {
		addrs[i] = n.Addr
	}
	return strings.Join(addrs, ",")
}

// Nodes returns every server, those that depend on others first.
func (c *Cluster) Nodes() []*Node { return slices.Concat(c.Brokers, c.Bookies, c.Metastore) }

// Start starts every server and waits until the cluster is healthy. The servers
// start in the worst order, so each has to wait for those that it needs.
func (c *Cluster) Start() *Cluster {
	c.t.Helper()
	for _, n := range c.Nodes() {
		n.Start()
	}
	for _, n := range c.Nodes() {
		n.AwaitReady()
	}
	c.Command(c.t, "cluster", "status", "--wait").Output()
	return c
}

// Kill ends every server with SIGKILL, all at once.
func (c *Cluster) Kill() {
	for _, n := range c.Nodes() {
		n.Signal(os.Kill)
	}
	for _, n := range c.Nodes() {
		n.Kill()
	}
}

// Command prepares a client command whose variables point it at this cluster.
func (c *Cluster) Command(tb testing.TB, args ...string) *Command {
	tb.Helper()
	cmd := c.binary.Command(tb, args...)
	cmd.Env = append(cmd.Env, "QUIRE_BROKERS="+Addrs(c.Brokers), "QUIRE_TIMEOUT="+(testkit.Timeout/2).String())
	cmd.Env = append(cmd.Env, c.Secrets.Environ()...)
	return cmd
}
