package metastore

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/quire-mq/quire/internal/limits"
	"github.com/quire-mq/quire/internal/node"
)

// Config says how to run a metastore node.
type Config struct {
	// Listen is the Thrift port, which carries Raft too, and Advertise is how others reach it. Both default to this node's
	// address in Peers; without peers, to a free port on loopback.
	Listen, Advertise string
	// Dir is the data directory. It is made if it is missing.
	Dir string
	// ID is the node's name among its peers, and must stay the same for as long as Dir does. A cluster of one may leave it
	// empty.
	ID string
	// Peers gives the Thrift address of each of the cluster's 1, 3 or 5 nodes, this one included, by ID. If it is empty,
	// the node is a cluster of one. Addresses may differ from one start to the next.
	Peers map[string]string
	// Join gives addresses of a running metastore's nodes, for this one to join them. It takes the place of Peers and
	// needs an ID. A metastore that is joined may have any number of nodes.
	Join []string
	// Restore is a backup file, or a stopped node's data directory, to begin from. It is for a cluster of one, which
	// others may then join.
	Restore string
	// RepairGrace is how long a bookie may be gone before its copies are made again on others. The default is a minute.
	RepairGrace time.Duration
	// TLSDir holds the node's certificates, as made by "quire security init". Without it nothing is encrypted, and whoever
	// reaches the port has full access.
	TLSDir string
	// Logger, if nil, discards.
	Logger *slog.Logger
	// Metrics, if not nil, has the node's metrics for as long as it runs.
	Metrics prometheus.Registerer
	// Env is for Quire's own tests.
	Env node.Env
}

const (
	// soleName is the name of a cluster's only node, unless it is given one.
	soleName           = "local"
	defaultRepairGrace = time.Minute
)

// resolved checks the settings and fills in the defaults.
func (c Config) resolved() (Config, error) {
	if err := c.checkOrigin(); err != nil {
		return c, err
	}
	if c.RepairGrace < 0 {
		return c, fmt.Errorf("the grace before repair cannot be %v", c.RepairGrace)
	}
	if len(c.Peers) == 0 {
		c.ID = cmp.Or(c.ID, soleName)
	} else if err := c.checkPeers(); err != nil {
		return c, err
	}
	c.Peers, c.Join = maps.Clone(c.Peers), slices.Clone(c.Join)
	c.RepairGrace = cmp.Or(c.RepairGrace, defaultRepairGrace)
	c.Listen = cmp.Or(c.Listen, c.Peers[c.ID])
	c.Advertise = cmp.Or(c.Advertise, c.Peers[c.ID])
	c.Logger = cmp.Or(c.Logger, slog.New(slog.DiscardHandler))
	var err error
	if c.Env, err = c.Env.WithDefaults().Secured(c.TLSDir, c.Logger); err != nil {
		return c, err
	}
	return c, limits.CheckName("metastore node", c.ID)
}

// checkOrigin makes sure that the node has only one way to find its cluster: peers, nodes to join or a backup.
func (c Config) checkOrigin() error {
	switch joining := len(c.Join) > 0; {
	case joining && len(c.Peers) > 0:
		return errors.New("a metastore node takes either peers to begin with or nodes to join, not both")
	case joining && c.Restore != "":
		return errors.New("a metastore node cannot both restore a backup and join other nodes")
	case joining && c.ID == "":
		return errors.New("a metastore node that joins others needs an id, to be known by")
	case c.Restore != "" && len(c.Peers) > 1:
		return errors.New("a backup is restored on one metastore node, without peers; the others then join it")
	}
	for _, addr := range c.Join {
		if err := node.CheckAddress(addr); err != nil {
			return fmt.Errorf("node to join: %w", err)
		}
	}
	return nil
}

func (c Config) checkPeers() error {
	if n := len(c.Peers); n != 1 && n != 3 && n != 5 {
		return fmt.Errorf("a metastore has 1, 3 or 5 nodes, but %d peers are given", n)
	}
	names := slices.Sorted(maps.Keys(c.Peers))
	at := make(map[string]string)
	for _, name := range names {
		addr := c.Peers[name]
		if err := limits.CheckName("metastore node", name); err != nil {
			return err
		}
		if err := node.CheckAddress(addr); err != nil {
			return fmt.Errorf("peer %s: %w", name, err)
		}
		if other, taken := at[addr]; taken {
			return fmt.Errorf("peers %s and %s have the same address, %s", other, name, addr)
		}
		at[addr] = name
	}
	switch {
	case c.ID == "":
		return errors.New("a metastore node with peers needs an id, to tell which of them it is")
	case c.Peers[c.ID] == "":
		return fmt.Errorf("this node's id, %q, is not among its peers %q", c.ID, names)
	}
	return nil
}
