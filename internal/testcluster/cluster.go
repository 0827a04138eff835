// Package testcluster runs a whole cluster in one test process, on links that can be cut and on disks in memory that
// can lose power. Everything else is real. It is how any test in this repository gets an in-process cluster:
//
//	c := testcluster.Start(t, testcluster.Config{Brokers: 2})
//	topic := c.CreateTopic("orders", client.TopicSettings{})
//	c.Owner(topic, 0).Kill()
//
// It imports all three roles, so their own tests can use it only from a package named with _test. To run the real
// binary as separate processes, see integration/internal/procs.
package testcluster

import (
	"cmp"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/quire-mq/quire/bookie"
	"github.com/quire-mq/quire/broker"
	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/backoff"
	"github.com/quire-mq/quire/internal/gen/bookieapi"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/limits"
	"github.com/quire-mq/quire/internal/node"
	"github.com/quire-mq/quire/internal/rpc"
	"github.com/quire-mq/quire/internal/testcluster/faultnet"
	"github.com/quire-mq/quire/internal/testcluster/secrets"
	"github.com/quire-mq/quire/internal/testkit"
	"github.com/quire-mq/quire/metastore"
)

// None is a number of bookies or brokers that leaves that role out.
const None = -1

// Config is the shape of a cluster. The zero value has one metastore node, three
// bookies and one broker.
type Config struct {
	Metastores, Bookies, Brokers int
	// These are templates; addresses, directories and the like are filled in.
	Metastore metastore.Config
	Bookie    bookie.Config
	Broker    broker.Config
	// Secure turns TLS and tokens on. Clients are then admins, and bare Thrift clients nodes.
	Secure bool
	// OneMachine has the nodes say that they share a wall clock, as the roles of an all-in-one server do.
	OneMachine bool
	// ShortTimeouts has the nodes detect failures three times sooner: a silent node is dead after 1 s. It is for a
	// test that waits for such a timeout. One that must finish some steps before a timeout keeps the real ones.
	ShortTimeouts bool
	// Capacity replaces the limits of a cluster, unless it is zero.
	Capacity limits.Capacity
	// Seed decides what the disks lose.
	Seed uint64
	// Log returns where a node logs; by default, to the test's output.
	Log func(node string) io.Writer
	// Dir returns a new real directory for a metastore node. Without it, each has a Disk, as a bookie does.
	Dir func() string
}

func (cfg Config) speedup() backoff.Speedup {
	// The race detector can starve a live node for a second.
	if cfg.ShortTimeouts && !testkit.Race() {
		return 3
	}
	return 1
}

// clientTimeout is how long a client tries a call. It is below testkit.Timeout, so that a test that hangs fails with
// the client's own reason.
const clientTimeout = time.Minute

// A Cluster is a running cluster. Its methods fail its test if they cannot do
// what they say, so call them from the test's own goroutine.
type Cluster struct {
	Net *faultnet.Network
	// Clients is the host of every client, and of the test's own calls.
	Clients *faultnet.Host
	// The nodes ever added, running or not.
	Metastores, Bookies, Brokers []*Node

	// Secrets is nil unless the cluster is secure.
	Secrets *secrets.Secrets

	t    testing.TB
	cfg  Config
	dial rpc.DialFunc
	pool *rpc.Pool
	// crashed waits for the servers of killed nodes, which are cut off and stop in the background.
	crashed sync.WaitGroup
}

// Start returns a cluster whose nodes are all ready. It stops with the test.
func Start(tb testing.TB, cfg Config) *Cluster {
	tb.Helper()
	c := New(tb, cfg)
	c.StartAll()
	return c
}

// New returns a cluster whose nodes are yet to be started. It stops with the test.
func New(tb testing.TB, cfg Config) *Cluster {
	tb.Helper()
	c := &Cluster{t: tb, cfg: cfg, Net: faultnet.New()}
	tb.TempDir() // This registers the removal of the test's directories, which must follow the nodes' stop.
	c.Clients = c.NewHost()
	c.dial = c.Clients.NewProcess().Dial
	if cfg.Secure {
		c.Secrets = secrets.New(tb)
	}
	c.pool = c.Env().NewPool()
	tb.Cleanup(c.close)

	for range cmp.Or(cfg.Metastores, 1) {
		c.add(metaapi.Role_METASTORE, &c.Metastores)
	}
	for range cmp.Or(cfg.Bookies, 3) {
		c.add(metaapi.Role_BOOKIE, &c.Bookies)
	}
	for range cmp.Or(cfg.Brokers, 1) {
		c.add(metaapi.Role_BROKER, &c.Brokers)
	}
	return c
}

// Env returns the environment for a test that calls nodes as another node would. It dials from the Clients host, and
// keeps the real timeouts.
func (c *Cluster) Env() node.Env {
	c.t.Helper()
	return testkit.Must(node.Env{Dial: c.dial}.Secured(c.Secrets.NodeDir(), slog.New(slog.DiscardHandler)))(c.t)
}

func (c *Cluster) close() {
	for _, n := range slices.Backward(c.Nodes()) {
		if n.Running() && c.t.Failed() {
			n.Kill()
		} else if n.Running() {
			n.Stop()
		}
	}
	c.crashed.Wait()
	c.pool.Close()
	c.Net.Close()
	// Package testing keeps a finished test's cleanups, and through them every cluster's disks would stay in memory.
	for _, n := range c.Nodes() {
		n.Disk, n.fs, n.metrics, n.Configure = nil, nil, nil, nil
	}
}

func (c *Cluster) check(err error) {
	c.t.Helper()
	testkit.Check(c.t, err)
}

// NewHost adds a host that no node is on.
func (c *Cluster) NewHost() *faultnet.Host {
	host, err := c.Net.AddHost()
	c.check(err)
	return host
}

var roleNames = map[metaapi.Role]string{
	metaapi.Role_METASTORE: "meta", metaapi.Role_BOOKIE: "bookie", metaapi.Role_BROKER: "broker",
}

func (c *Cluster) add(role metaapi.Role, to *[]*Node) *Node {
	n := &Node{Name: fmt.Sprint(roleNames[role], len(*to)+1), Host: c.NewHost(), cluster: c, role: role}
	*to = append(*to, n)
	n.Wipe()
	return n
}

// NewBroker adds a broker that is yet to be started.
func (c *Cluster) NewBroker() *Node { return c.add(metaapi.Role_BROKER, &c.Brokers) }

// NewBookie adds a bookie that is yet to be started.
func (c *Cluster) NewBookie() *Node { return c.add(metaapi.Role_BOOKIE, &c.Bookies) }

// AddBroker starts another broker, and waits until it is ready.
func (c *Cluster) AddBroker() *Node { return c.NewBroker().Start().AwaitReady() }

// AddBookie starts another bookie, and waits until it is ready.
func (c *Cluster) AddBookie() *Node { return c.NewBookie().Start().AwaitReady() }

// NewMetastore adds a metastore node that is yet to be started, and will join through the given ones.
func (c *Cluster) NewMetastore(through ...*Node) *Node {
	n := c.add(metaapi.Role_METASTORE, &c.Metastores)
	n.Join = Addrs(through)
	return n
}

// AddMetastore has another metastore node join through the given ones, and waits until it votes.
func (c *Cluster) AddMetastore(through ...*Node) *Node {
	return c.NewMetastore(through...).Start().AwaitReady()
}

// Nodes returns every node: the metastore's, the bookies, then the brokers.
func (c *Cluster) Nodes() []*Node { return slices.Concat(c.Metastores, c.Bookies, c.Brokers) }

// StartAll starts the nodes that are not running, and waits until all are ready.
func (c *Cluster) StartAll() {
	c.t.Helper()
	for _, n := range c.Nodes() {
		if !n.Running() {
			n.Start()
		}
	}
	for _, n := range c.Nodes() {
		n.AwaitReady()
	}
}

// Cut holds back all traffic between a node and the others given.
func (c *Cluster) Cut(n *Node, others ...*Node) {
	for _, other := range others {
		if other != n {
			c.Net.Cut(n.Host, other.Host)
			c.Net.Cut(other.Host, n.Host)
		}
	}
}

// Freeze cuts a node off from everything, which is how a paused one looks.
func (c *Cluster) Freeze(n *Node) {
	c.Cut(n, c.Nodes()...)
	c.Net.Cut(n.Host, c.Clients)
	c.Net.Cut(c.Clients, n.Host)
}

// Addrs returns the nodes' addresses.
func Addrs(nodes []*Node) []string {
	addrs := make([]string, len(nodes))
	for i, n := range nodes {
		addrs[i] = n.Addr()
	}
	return addrs
}

// Client returns a new client of the given brokers, or else of all.
func (c *Cluster) Client(brokers ...*Node) *client.Client {
	c.t.Helper()
	if len(brokers) == 0 {
		brokers = c.Brokers
	}
	return c.newClient(c.dial, brokers)
}

func (c *Cluster) newClient(dial rpc.DialFunc, brokers []*Node) *client.Client {
	c.t.Helper()
	cfg := client.Config{Brokers: Addrs(brokers), Dial: dial, Timeout: clientTimeout}
	cl, err := client.New(c.Secrets.Admin(cfg))
	c.check(err)
	c.t.Cleanup(cl.Close)
	return cl
}

// IsolatedClient returns a client on a host of its own, which can be cut off or crashed alone.
func (c *Cluster) IsolatedClient() (*client.Client, *faultnet.Host, *faultnet.Process) {
	c.t.Helper()
	host := c.NewHost()
	process := host.NewProcess()
	return c.newClient(process.Dial, c.Brokers), host, process
}

// CreateTopic makes a topic.
func (c *Cluster) CreateTopic(name string, settings client.TopicSettings) client.Topic {
	c.t.Helper()
	topic, err := c.Client().CreateTopic(c.t.Context(), name, settings)
	c.check(err)
	return topic
}

// BrokerAPI returns a bare Thrift client of a broker, for one goroutine.
func (n *Node) BrokerAPI() *brokerapi.BrokerClient {
	return brokerapi.NewBrokerClient(n.cluster.pool.Conn(n.Addr()))
}

// Console returns a running broker's web console.
func (n *Node) Console() http.Handler { return n.server.(*broker.Server).Console() }

// BookieAPI returns a bare Thrift client of a bookie, for one goroutine.
func (n *Node) BookieAPI() *bookieapi.BookieClient {
	return bookieapi.NewBookieClient(n.cluster.pool.Conn(n.Addr()))
}
