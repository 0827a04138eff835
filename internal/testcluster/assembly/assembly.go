// Package assembly starts Quire's three roles inside one process.
//
// Start gives a plain cluster on real files and loopback ports, for quiretest, the examples and the fixtures. Package
// testcluster launches the same nodes on links and disks that can fail. Users' tests link this package through
// quiretest, so it imports nothing that the servers do not.
package assembly

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"path/filepath"
	"slices"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/quire-mq/quire/bookie"
	"github.com/quire-mq/quire/broker"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/node"
	"github.com/quire-mq/quire/metastore"
)

// A Server is a running node of any role.
type Server interface {
	Addr() string
	Ready() error
	Done() <-chan struct{}
	Close() error
}

// Config holds the settings of nodes.
type Config struct {
	// Metastore, Bookie and Broker are templates. Launch fills in the directory, the metastore's addresses, and the
	// fields below.
	Metastore metastore.Config
	Bookie    bookie.Config
	Broker    broker.Config

	TLSDir  string
	Env     node.Env
	Logger  *slog.Logger
	Metrics prometheus.Registerer
}

// Launch starts one node. A broker ignores dir, and a metastore node ignores metastores.
func Launch(ctx context.Context, cfg Config, role metaapi.Role, dir string, metastores []string) (Server, error) {
	switch role {
	case metaapi.Role_METASTORE:
		c := cfg.Metastore
		c.Dir = dir
		c.TLSDir, c.Env, c.Logger, c.Metrics = cfg.TLSDir, cfg.Env, cfg.Logger, cfg.Metrics
		return metastore.Start(ctx, c)
	case metaapi.Role_BOOKIE:
		c := cfg.Bookie
		c.Dir, c.Metastore = dir, metastores
		c.TLSDir, c.Env, c.Logger, c.Metrics = cfg.TLSDir, cfg.Env, cfg.Logger, cfg.Metrics
		return bookie.Start(ctx, c)
	default:
		c := cfg.Broker
		c.Metastore = metastores
		c.TLSDir, c.Env, c.Logger, c.Metrics = cfg.TLSDir, cfg.Env, cfg.Logger, cfg.Metrics
		return broker.Start(ctx, c)
	}
}

// A Cluster is one metastore node with its bookies and brokers.
type Cluster struct {
	// Brokers holds the brokers' addresses.
	Brokers []string
	// Nodes has the metastore node, then the bookies, and then the brokers.
	Nodes []*Node
}

// Start returns a cluster whose nodes are all ready. They keep their data under dir, in "metastore", "bookie",
// "bookie2" and so on. ctx bounds only the start.
func Start(ctx context.Context, dir string, bookies, brokers int, cfg Config) (*Cluster, error) {
	c := new(Cluster)
	if err := c.start(ctx, dir, bookies, brokers, cfg); err != nil {
		return nil, errors.Join(err, c.Close())
	}
	return c, nil
}

func (c *Cluster) start(ctx context.Context, dir string, bookies, brokers int, cfg Config) error {
	var metastores []string
	launch := func(role metaapi.Role, name string) (addr string, err error) {
		n, err := newNode(ctx, cfg, role, filepath.Join(dir, name), metastores)
		if err != nil {
			return "", err
		}
		c.Nodes = append(c.Nodes, n)
		return n.Addr(), n.Start(ctx)
	}

	addr, err := launch(metaapi.Role_METASTORE, "metastore")
	if err != nil {
		return err
	}
	metastores = []string{addr}
	for i := range bookies {
		name := "bookie"
		if i > 0 {
			name = fmt.Sprint(name, i+1)
		}
		if _, err := launch(metaapi.Role_BOOKIE, name); err != nil {
			return err
		}
	}
	for range brokers {
		addr, err := launch(metaapi.Role_BROKER, "")
		if err != nil {
			return err
		}
		c.Brokers = append(c.Brokers, addr)
	}
	for _, n := range c.Nodes {
		if err := n.AwaitReady(ctx); err != nil {
			return err
		}
	}
	return nil
}

// Close stops the nodes cleanly, the last started first. A second call does nothing.
func (c *Cluster) Close() (err error) {
	for _, n := range slices.Backward(c.Nodes) {
		err = errors.Join(err, n.Stop(), n.port.close())
	}
	c.Nodes = nil
	return err
}
