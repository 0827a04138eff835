package metastore

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"slices"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/quire-mq/quire/internal/limits"
	"github.com/quire-mq/quire/internal/node"
)

// Config says how to run a metastore node.
type Config struct {
	// Listen is the Thrift port, which carries Raft too, and Advertise is how
	// others reach it. Both default to this node's address in Peers; without
	// peers, to a free port on loopback.
	Listen, Advertise string
	// Dir is the data directory. It is made if it is missing.
	Dir string
	// ID is the node's name among its peers, and must stay the same for as long
	// as Dir does. A cluster of one may leave it empty.
	ID string
	// Peers gives the Thrift address of each of the cluster's 1, 3 or 5 nodes,
	// this one included, by ID. If it is empty, the node is a cluster of one.
	// Addresses may differ from one start to the next.
	Peers map[string]string
	// Logger, if nil, discards.
	Logger *slog.Logger
	// Metrics, if not nil, has the node's metrics for as long as it runs.
	Metrics prometheus.Registerer
	// Env is for Quire's own tests. The Raft log is always on the operating
	// system's file system.
	Env node.Env
}

// soleName is the name of a cluster's only node, unless it is given one.
const soleName = "local"

// resolved checks the settings and fills in the defaults.
func (c Config) resolved() (Config, error) {
	if len(c.Peers) == 0 {
		c.ID = cmp.Or(c.ID, soleName)
	} else if err := c.checkPeers(); err != nil {
		return c, err
	}
	c.Peers = maps.Clone(c.Peers)
	c.Listen = cmp.Or(c.Listen, c.Peers[c.ID])
	c.Advertise = cmp.Or(c.Advertise, c.Peers[c.ID])
	c.Logger = cmp.Or(c.Logger, slog.New(slog.DiscardHandler))
	c.Env = c.Env.WithDefaults()
	return c, limits.CheckName("metastore node", c.ID)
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
