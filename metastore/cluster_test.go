package metastore

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"net"
	"path/filepath"
	"slices"
	"sync"
	"testing"
	"time"

	"go.uber.org/goleak"

	"github.com/quire-mq/quire/internal/backoff"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/node"
	"github.com/quire-mq/quire/internal/rpc"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// testSnapshotEvery is low so that a few dozen entries make a snapshot.
const testSnapshotEvery = 16

// testSpeedup has a silent node found dead in a second.
const testSpeedup = 3

// A cluster is metastore nodes named a, b, c..., on real files and sockets.
//
// Nodes are known by made-up addresses, which its Dial maps to the loopback
// ports that they now have. So a node can come back at its old address without
// a race for the port, and links can be cut.
type cluster struct {
	t       *testing.T
	ctx     context.Context
	root    string
	peers   map[string]string
	servers map[string]*Server
	client  *meta.Client

	mu    sync.Mutex
	ports map[string]string
	// conns holds the connections between nodes, under the addresses of both ends.
	conns    map[string][]net.Conn
	isolated map[string]bool
}

func newCluster(t *testing.T, size int) *cluster {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), time.Minute)
	c := &cluster{
		t: t, ctx: ctx, root: t.TempDir(), peers: map[string]string{}, servers: map[string]*Server{},
		ports: map[string]string{}, conns: map[string][]net.Conn{}, isolated: map[string]bool{},
	}
	for _, name := range []string{"a", "b", "c", "d", "e"}[:size] {
		c.peers[name] = name + ".test:1"
	}
	c.client = c.newClient(c.newPool())
	t.Cleanup(func() {
		cancel()
		c.stop(slices.Collect(maps.Keys(c.servers))...)
	})
	return c
}

// startCluster returns a cluster whose nodes are all ready.
func startCluster(t *testing.T, size int) *cluster {
	t.Helper()
	c := newCluster(t, size)
	c.start(c.names()...)
	c.awaitReady()
	return c
}

func (c *cluster) names() []string { return slices.Sorted(maps.Keys(c.peers)) }

func (c *cluster) dir(name string) string { return filepath.Join(c.root, name) }

func (c *cluster) newPool() *rpc.Pool {
	pool := node.Env{Dial: c.dialer(""), Speedup: testSpeedup}.NewPool()
	c.t.Cleanup(pool.Close)
	return pool
}

func (c *cluster) newClient(pool *rpc.Pool) *meta.Client {
	return meta.NewClient(pool, slices.Sorted(maps.Values(c.peers)), "").WithSpeedup(testSpeedup)
}

// dialer dials for the node at an address, or for a client if that is empty.
func (c *cluster) dialer(from string) rpc.DialFunc {
	return func(ctx context.Context, network, to string) (net.Conn, error) {
		c.mu.Lock()
		defer c.mu.Unlock()
		if c.ports[to] == "" || from != "" && (c.isolated[from] || c.isolated[to]) {
			return nil, errors.New("no route")
		}
		conn, err := new(net.Dialer).DialContext(ctx, network, c.ports[to])
		if err == nil && from != "" {
			c.conns[from], c.conns[to] = append(c.conns[from], conn), append(c.conns[to], conn)
		}
		return conn, err
	}
}

// isolate cuts a node off from the others, though not from clients, or ends that.
func (c *cluster) isolate(name string, isolated bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.isolated[c.peers[name]] = isolated; isolated {
		for _, conn := range c.conns[c.peers[name]] {
			_ = conn.Close()
		}
	}
}

func (c *cluster) route(addr, port string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.ports[addr] = port
}

func (c *cluster) config(name string) Config {
	addr := c.peers[name]
	listen := func(ctx context.Context, network, _ string) (net.Listener, error) {
		listener, err := new(net.ListenConfig).Listen(ctx, network, "127.0.0.1:0")
		if err != nil {
			return nil, err
		}
		c.route(addr, listener.Addr().String())
		return routed{listener, func() { c.route(addr, "") }}, nil
	}
	return Config{
		Dir: c.dir(name), ID: name, Peers: c.peers,
		Logger: slog.New(slog.NewTextHandler(c.t.Output(), nil)).With("node", name),
		Env:    node.Env{Dial: c.dialer(addr), Listen: listen, Speedup: testSpeedup},
	}
}

// A routed listener gives up its address before its port can go to another test.
type routed struct {
	net.Listener
	unroute func()
}

func (r routed) Close() error {
	r.unroute()
	return r.Listener.Close()
}

func (c *cluster) start(names ...string) {
	c.t.Helper()
	for _, name := range names {
		c.startWith(c.config(name))
	}
}

func (c *cluster) startWith(cfg Config) {
	c.t.Helper()
	s, err := start(c.ctx, cfg, testSnapshotEvery)
	must(c.t, err)
	c.servers[cfg.ID] = s
}

func (c *cluster) stop(names ...string) {
	c.t.Helper()
	for _, name := range names {
		if err := c.servers[name].Close(); err != nil {
			c.t.Errorf("closing %s: %v", name, err)
		}
		delete(c.servers, name)
	}
}

// crash stops a node without letting it hand over.
func (c *cluster) crash(name string) {
	c.t.Helper()
	c.isolate(name, true)
	c.stop(name)
	c.isolate(name, false)
}

// fatal waits for a node to stop by itself, and returns why it did.
func (c *cluster) fatal(name string) error {
	c.t.Helper()
	s := c.servers[name]
	select {
	case <-s.Done():
	case <-c.ctx.Done():
		c.t.Fatalf("%s did not stop", name)
	}
	delete(c.servers, name)
	return s.Close()
}

func (c *cluster) await(condition func() error) {
	c.t.Helper()
	for err := condition(); err != nil; err = condition() {
		if !backoff.Sleep(c.ctx, 10*time.Millisecond) {
			c.t.Fatal(err)
		}
	}
}

func (c *cluster) awaitReady() {
	c.t.Helper()
	c.await(func() error {
		for name, s := range c.servers {
			if err := s.Ready(); err != nil {
				return fmt.Errorf("%s: %w", name, err)
			}
		}
		return nil
	})
}

func (c *cluster) leader() (leader string) {
	c.t.Helper()
	c.await(func() error {
		for name, s := range c.servers {
			if s.controller.Load() != nil {
				leader = name
				return nil
			}
		}
		return errors.New("no leader")
	})
	return leader
}

func (c *cluster) follower() string {
	c.t.Helper()
	leader := c.leader()
	return slices.DeleteFunc(slices.Sorted(maps.Keys(c.servers)), func(name string) bool { return name == leader })[0]
}

// awaitState waits until every running node's own copy of the metadata passes a test.
func (c *cluster) awaitState(what string, test func(*meta.State) bool) {
	c.t.Helper()
	c.await(func() (err error) {
		for name, s := range c.servers {
			s.raft.Read(func(state *meta.State) {
				if !test(state) {
					err = fmt.Errorf("on %s, it is not so that %s", name, what)
				}
			})
		}
		return err
	})
}

func (c *cluster) tryPropose(commands ...*metaapi.Command) (*metaapi.Outcomes, error) {
	return meta.Call(c.ctx, c.client, func(api *metaapi.MetastoreClient, cluster string) (*metaapi.Outcomes, error) {
		return api.Propose(c.ctx, cluster, commands)
	})
}

// propose returns the result of a command that must be accepted.
func (c *cluster) propose(command *metaapi.Command) int64 {
	c.t.Helper()
	outcomes, err := c.tryPropose(command)
	must(c.t, err)
	if refusal := outcomes.Outcomes[0].Refusal; refusal != nil {
		c.t.Fatal(refusal)
	}
	return outcomes.Outcomes[0].Value
}

func (c *cluster) lease() int64 {
	c.t.Helper()
	return c.propose(&metaapi.Command{LeaseProducers: &metaapi.LeaseProducers{Count: 1}})
}

// awaitLeased waits until every running node has applied a lease.
func (c *cluster) awaitLeased(producer int64) {
	c.t.Helper()
	c.awaitState("the producer id is leased", func(s *meta.State) bool { return s.Cluster().Producers >= producer })
}

// join heartbeats as a broker or a bookie, until the result is called.
func (c *cluster) join(n *metaapi.Node) (kill func()) {
	c.t.Helper()
	pool := c.newPool()
	client := c.newClient(pool)
	report := func() *metaapi.Heartbeat { return &metaapi.Heartbeat{Node: n} }
	_, err := client.Heartbeat(c.ctx, report)
	must(c.t, err)

	ctx, cancel := context.WithCancel(c.ctx)
	var wg sync.WaitGroup
	wg.Go(func() {
		for backoff.Sleep(ctx, meta.HeartbeatInterval) {
			_, _ = client.Heartbeat(ctx, report)
		}
	})
	kill = func() {
		cancel()
		wg.Wait()
		pool.Close()
	}
	c.t.Cleanup(kill)
	return kill
}

func broker(id string) *metaapi.Node {
	return &metaapi.Node{ID: id, Role: metaapi.Role_BROKER, Address: id + ".test:1", Format: node.Format}
}

func bookie(id string) *metaapi.Node {
	return &metaapi.Node{ID: id, Role: metaapi.Role_BOOKIE, Address: id + ".test:1", Run: 1, Format: node.Format}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
