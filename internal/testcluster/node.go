package testcluster

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/quire-mq/quire/internal/disk/disktest"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/node"
	"github.com/quire-mq/quire/internal/testcluster/assembly"
	"github.com/quire-mq/quire/internal/testcluster/faultnet"
	"github.com/quire-mq/quire/internal/testkit"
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
	// Configure, if it is set, has the last word on the node's settings at each start.
	Configure func(*assembly.Config)

	cluster *Cluster
	role    metaapi.Role
	process *faultnet.Process
	clock   wallClock
	fs      *lossyFS
	server  assembly.Server
	metrics *prometheus.Registry
}

// Addr returns the node's address.
func (n *Node) Addr() string { return n.Host.Addr() }

// Running reports whether the node has been started and not stopped since.
func (n *Node) Running() bool { return n.server != nil }

// Server returns the running server, for a role's own tests to look into.
func (n *Node) Server() assembly.Server { return n.server }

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
func (n *Node) Relocate() { n.Host = n.cluster.NewHost() }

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
	if n.process != nil {
		// The test's own connection to the last server may not have noticed yet that it is closed.
		c.pool.Conn(n.Addr()).Abort(errors.New("the node has been restarted"))
	}
	n.process = n.Host.NewProcess()
	n.metrics = prometheus.NewRegistry()
	server, err := assembly.Launch(c.t.Context(), n.settings(), n.role, n.Dir, Addrs(c.Metastores))
	if err == nil {
		n.server = server
	}
	return err
}

// settings returns what the node's next server starts with, and mounts its disk.
func (n *Node) settings() assembly.Config {
	c := n.cluster
	log := c.t.Output()
	if c.cfg.Log != nil {
		log = c.cfg.Log(n.Name)
	}
	cfg := assembly.Config{
		Metastore: c.cfg.Metastore, Bookie: c.cfg.Bookie, Broker: c.cfg.Broker,
		TLSDir:  c.Secrets.NodeDir(),
		Logger:  slog.New(slog.NewTextHandler(log, nil)).With("node", n.Name),
		Metrics: n.metrics,
		Env: node.Env{
			Dial: n.process.Dial, Listen: n.process.Listen,
			WallClock: n.clock.now, Machine: n.machine(), Speedup: c.cfg.speedup(), Capacity: c.cfg.Capacity,
		},
	}
	if n.Disk != nil {
		n.fs = &lossyFS{FS: n.Disk.Mount()}
		cfg.Env.FS = n.fs
	}
	// Small segments would make for small ledgers, and most tests want no rolls that they did not ask for.
	// Erasure ends segments early, which would surprise a test that damages a chosen byte.
	cfg.Bookie.EraseInterval = cmp.Or(cfg.Bookie.EraseInterval, 30*24*time.Hour)
	cfg.Bookie.SegmentSize = cmp.Or(cfg.Bookie.SegmentSize, 1<<20)
	cfg.Broker.LedgerSize = cmp.Or(cfg.Broker.LedgerSize, 128<<20)

	cfg.Metastore.ID, cfg.Metastore.Join, cfg.Metastore.Restore = n.Name, n.Join, n.Restore
	if n.Join == nil && n.Restore == "" {
		cfg.Metastore.Peers = make(map[string]string)
		for _, peer := range c.Metastores[:cmp.Or(c.cfg.Metastores, 1)] {
			cfg.Metastore.Peers[peer.Name] = peer.Addr()
		}
	}
	if n.Configure != nil {
		n.Configure(&cfg)
	}
	return cfg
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
	case <-time.After(testkit.Timeout):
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
		n.process.Crash()
		if n.Disk != nil {
			disk(n.Disk)
		}
	}
	// A metastore node's real directory stays locked until it has stopped.
	var unlocking sync.WaitGroup
	defer unlocking.Wait()
	for _, n := range nodes {
		c.t.Logf("crashed %s", n.Name)
		dead, waiter := n.server, &c.crashed
		n.server = nil
		if n.role == metaapi.Role_METASTORE {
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

// SetClockOffset sets a node's wall clock ahead of the true time, or behind it if offset is negative. Zero puts it
// right. The setting lasts across restarts, and any goroutine may make it. The monotonic clock is not affected.
func (n *Node) SetClockOffset(offset time.Duration) { n.clock.offset.Store(int64(offset)) }

// WrongClockReadings returns how often the node has read its wall clock while that was off.
func (n *Node) WrongClockReadings() int64 { return n.clock.wrongReadings.Load() }

// A wallClock is one host's date and time.
type wallClock struct {
	offset, wrongReadings atomic.Int64
}

func (c *wallClock) now() time.Time {
	offset := time.Duration(c.offset.Load())
	if offset != 0 {
		c.wrongReadings.Add(1)
	}
	return time.Now().Round(0).Add(offset)
}

func (n *Node) machine() string {
	switch {
	case n.Machine != "":
		return n.Machine
	case n.cluster.cfg.OneMachine:
		return "only"
	}
	return n.Name
}
