package testcluster

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/quire-mq/quire/bookie"
	"github.com/quire-mq/quire/broker"
	"github.com/quire-mq/quire/integration/internal/faultnet"
	"github.com/quire-mq/quire/internal/disk/disktest"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/node"
	"github.com/quire-mq/quire/metastore"
)

// A Node is a host and its disk, and the server that runs there, if any does.
type Node struct {
	Name string
	Host *faultnet.Host
	// Dir is the data directory: it is on Disk, unless Config.Dir gives a metastore node a real one.
	Dir  string
	Disk *disktest.Disk
	// Join and Restore say how a metastore node starts, if not with the founders as its peers.
	Join    []string
	Restore string
	// Machine, if it is set, names the machine that the node says that it is on from its next start.
	Machine string

	cluster *Cluster
	role    metaapi.Role
	boot    *faultnet.Boot
	clock   wallClock
	supply  *supply
	server  server
	metrics *prometheus.Registry
}

type server interface {
	Ready() error
	Done() <-chan struct{}
	Close() error
}

// Addr returns the node's address.
func (n *Node) Addr() string { return n.Host.Addr() }

// Running reports whether the node has been started and not stopped since.
func (n *Node) Running() bool { return n.server != nil }

// Wipe gives a stopped node an empty disk.
func (n *Node) Wipe() {
	switch n.role {
	case metaapi.Role_BOOKIE:
		n.Dir, n.Disk = "/bookie", disktest.New(n.cluster.cfg.Seed+uint64(len(n.cluster.Bookies)))
	case metaapi.Role_METASTORE:
		if n.cluster.cfg.Dir != nil {
			n.Dir = n.cluster.cfg.Dir()
		} else {
			n.Dir, n.Disk = "/metastore", disktest.New(^n.cluster.cfg.Seed-uint64(len(n.cluster.Metastores)))
		}
	}
}

// Relocate gives a stopped node a new address.
func (n *Node) Relocate() { n.Host = n.cluster.addHost() }

// Start starts the node's server.
func (n *Node) Start() *Node {
	n.cluster.t.Helper()
	n.cluster.check(n.TryStart())
	return n
}

// TryStart starts the node's server, or says why it cannot.
func (n *Node) TryStart() error {
	c := n.cluster
	c.t.Logf("starting %s at %s", n.Name, n.Addr())
	n.boot, n.metrics = n.Host.Boot(), prometheus.NewRegistry()
	log := c.t.Output()
	if c.cfg.Log != nil {
		log = c.cfg.Log(n.Name)
	}
	env := node.Env{Dial: n.boot.Dial, Listen: n.boot.Listen, WallClock: n.clock.now, Machine: n.machine()}
	started, err := n.launch(env, slog.New(slog.NewTextHandler(log, nil)).With("node", n.Name))
	if err == nil {
		n.server = started
	}
	return err
}

func (n *Node) launch(env node.Env, logger *slog.Logger) (server, error) {
	c := n.cluster
	switch n.role {
	case metaapi.Role_BROKER:
		cfg := c.cfg.Broker
		cfg.Metastore, cfg.Env, cfg.Logger, cfg.Metrics = Addrs(c.Metastores), env, logger, n.metrics
		// The bookies' segments are small, and most tests want no rolls that they did not ask for.
		cfg.LedgerSize = cmp.Or(cfg.LedgerSize, 128<<20)
		return broker.Start(c.t.Context(), cfg)
	case metaapi.Role_BOOKIE:
		cfg := c.cfg.Bookie
		n.supply = &supply{FS: n.Disk.Mount()}
		env.FS = n.supply
		cfg.Metastore, cfg.Env, cfg.Logger, cfg.Metrics = Addrs(c.Metastores), env, logger, n.metrics
		cfg.Dir, cfg.SegmentSize = n.Dir, cmp.Or(cfg.SegmentSize, 1<<20)
		return bookie.Start(c.t.Context(), cfg)
	}
	if n.Disk != nil {
		n.supply = &supply{FS: n.Disk.Mount()}
		env.FS = n.supply
	}
	cfg := c.cfg.Metastore
	cfg.Dir, cfg.ID, cfg.Env, cfg.Logger, cfg.Metrics = n.Dir, n.Name, env, logger, n.metrics
	if cfg.Join, cfg.Restore = n.Join, n.Restore; n.Join == nil && n.Restore == "" {
		cfg.Peers = make(map[string]string)
		for _, peer := range c.Metastores[:cmp.Or(c.cfg.Metastores, 1)] {
			cfg.Peers[peer.Name] = peer.Addr()
		}
	}
	return metastore.Start(c.t.Context(), cfg)
}

// Ready returns nil if the node is running and can do its job.
func (n *Node) Ready() error {
	if !n.Running() {
		return errors.New("it is not running")
	}
	return n.server.Ready()
}

// AwaitReady waits until the node can do its job.
func (n *Node) AwaitReady() *Node {
	n.cluster.t.Helper()
	n.cluster.Await(n.Name+" is ready", n.server.Ready)
	return n
}

// Stop shuts the node down as SIGTERM does.
func (n *Node) Stop() {
	n.cluster.t.Helper()
	n.cluster.t.Logf("stopping %s", n.Name)
	if err := n.server.Close(); err != nil {
		n.cluster.t.Errorf("%s: %v", n.Name, err)
	}
	n.server = nil
}

// AwaitExit waits until the node stops of its own accord, and returns why it did.
func (n *Node) AwaitExit() error {
	n.cluster.t.Helper()
	select {
	case <-n.server.Done():
	case <-time.After(patience):
		n.cluster.t.Fatalf("%s is still running", n.Name)
	}
	defer func() { n.server = nil }()
	return n.server.Close()
}

// Kill ends the node as SIGKILL does: its disk keeps what it had not synced.
func (n *Node) Kill() { n.cluster.Kill(n) }

// CutPower ends the node, and its Disk loses or tears what was not synced.
func (n *Node) CutPower() { n.cluster.CutPower(n) }

// Kill kills nodes together, so that none can act on the end of another.
func (c *Cluster) Kill(nodes ...*Node) { c.crash(nodes, (*disktest.Disk).Kill) }

// CutPower cuts the power of nodes together.
func (c *Cluster) CutPower(nodes ...*Node) { c.crash(nodes, (*disktest.Disk).CutPower) }

func (c *Cluster) crash(nodes []*Node, disk func(*disktest.Disk)) {
	for _, n := range nodes {
		n.boot.Crash()
		if n.Disk != nil {
			disk(n.Disk)
		}
	}
	// A metastore node's real directory stays locked until it has stopped.
	var unlocking sync.WaitGroup
	defer unlocking.Wait()
	for _, n := range nodes {
		c.t.Logf("crashed %s", n.Name)
		dead, waiter := n.server, &c.dying
		if n.server = nil; n.role == metaapi.Role_METASTORE {
			waiter = &unlocking
		}
		waiter.Go(func() { _ = dead.Close() })
	}
}

// Metric returns the sum of a counter or gauge, or the count of a histogram, of the
// node's latest server.
func (n *Node) Metric(name string) float64 {
	n.cluster.t.Helper()
	sum, err := n.TryMetric(name)
	n.cluster.check(err)
	return sum
}

// TryMetric is Metric, or says why there is none.
func (n *Node) TryMetric(name string) (sum float64, err error) {
	families, err := n.metrics.Gather()
	if err != nil {
		return 0, err
	}
	for _, family := range families {
		if family.GetName() == name {
			for _, m := range family.GetMetric() {
				sum += m.GetCounter().GetValue() + m.GetGauge().GetValue() + float64(m.GetHistogram().GetSampleCount())
			}
			return sum, nil
		}
	}
	return 0, fmt.Errorf("%s has no metric %s", n.Name, name)
}
