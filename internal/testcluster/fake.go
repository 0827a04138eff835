package testcluster

import (
	"context"
	"sync"

	"github.com/quire-mq/quire/internal/backoff"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/node"
	"github.com/quire-mq/quire/internal/rpc"
)

// NewPool returns a pool with connections of its own, which is closed with the test.
func (c *Cluster) NewPool() *rpc.Pool {
	pool := c.Env().NewPool()
	c.t.Cleanup(pool.Close)
	return pool
}

// MetaClient returns a client of the metastore's nodes at their present addresses.
func (c *Cluster) MetaClient(pool *rpc.Pool) *meta.Client {
	return meta.NewClient(pool, Addrs(c.Metastores), "").WithSpeedup(c.cfg.speedup())
}

// Mirror returns a mirror that follows the metadata until the test ends, as a broker's does.
func (c *Cluster) Mirror() *meta.Mirror {
	c.t.Helper()
	client := c.MetaClient(c.NewPool())
	_, err := client.ClusterInfo(c.t.Context(), "")
	c.check(err)
	mirror := meta.NewMirror(client)
	var running sync.WaitGroup
	running.Go(func() { _ = mirror.Run(c.t.Context(), func(*meta.State, *metaapi.Update) {}) })
	c.t.Cleanup(running.Wait)
	return mirror
}

// FakeRecord returns the record of a broker or a bookie that has no server. Its address cannot be dialled.
func FakeRecord(role metaapi.Role, id string) *metaapi.Node {
	record := &metaapi.Node{ID: id, Role: role, Address: id + ".test:1", Format: node.Format}
	if role == metaapi.Role_BOOKIE {
		record.Run = 1
	}
	return record
}

// JoinAs sends heartbeats for a node whose part the test plays, until kill is called or the test ends. It returns once
// the first is answered.
func (c *Cluster) JoinAs(record *metaapi.Node) (kill func()) {
	c.t.Helper()
	pool := c.NewPool()
	client := c.MetaClient(pool)
	ctx, cancel := context.WithCancel(c.t.Context())
	beat := func() error {
		attempt, cancel := context.WithTimeout(ctx, clientTimeout)
		defer cancel()
		_, err := client.Heartbeat(attempt, func() *metaapi.Heartbeat { return &metaapi.Heartbeat{Node: record} })
		return err
	}
	var beating sync.WaitGroup
	kill = func() {
		cancel()
		beating.Wait()
		pool.Close()
	}
	c.t.Cleanup(kill)
	c.check(beat())
	beating.Go(func() {
		for backoff.Sleep(ctx, meta.HeartbeatInterval) {
			_ = beat()
		}
	})
	return kill
}
