package serve

import (
	"context"
	"net"
	"path/filepath"

	"github.com/quire-mq/quire/bookie"
	"github.com/quire-mq/quire/broker"
	"github.com/quire-mq/quire/internal/disk"
	"github.com/quire-mq/quire/internal/node"
	"github.com/quire-mq/quire/metastore"
)

// Both of these are stored in the all-in-one server's directory.
const (
	allInOneRole        = "standalone (all-in-one) server"
	allInOneMetastoreID = "local"
)

// Metastore runs a metastore node.
func (p Process) Metastore(ctx context.Context, cfg metastore.Config) error {
	if err := checkUnused(cfg.Dir); err != nil {
		return err
	}
	return p.run(ctx, func(g *group) error {
		cfg.TLSDir, cfg.Logger, cfg.Metrics = p.TLSDir, p.Logger, g.metrics
		return g.add(metastore.Start(ctx, cfg))
	})
}

// Bookie runs a bookie.
func (p Process) Bookie(ctx context.Context, cfg bookie.Config) error {
	if err := checkUnused(cfg.Dir); err != nil {
		return err
	}
	return p.run(ctx, func(g *group) error {
		cfg.TLSDir, cfg.Logger, cfg.Metrics = p.TLSDir, p.Logger, g.metrics
		return g.add(startBookie(ctx, cfg, reopenInterval))
	})
}

// Broker runs a broker.
func (p Process) Broker(ctx context.Context, cfg broker.Config) error {
	return p.run(ctx, func(g *group) error {
		cfg.TLSDir, cfg.Logger, cfg.Metrics = p.TLSDir, p.Logger, g.metrics
		return g.add(broker.Start(ctx, cfg))
	})
}

// AllInOne runs one of each role under one directory. It joins the two configs
// to a metastore of its own, and only the broker has a fixed port. If restore is
// not empty, that metastore begins from it.
func (p Process) AllInOne(ctx context.Context, path, restore string, store bookie.Config, front broker.Config) error {
	dir, err := node.OpenDir(disk.OS{}, path, allInOneRole)
	if err != nil {
		return err
	}
	defer func() { _ = dir.Close() }()

	// The broker starts last, but a port in use should fail before anything has.
	listener, _, err := node.Env{}.Bind(ctx, front.Listen, front.Advertise)
	if err != nil {
		return err
	}
	defer func() { _ = listener.Close() }()
	front.Env.Listen = func(context.Context, string, string) (net.Listener, error) { return listener, nil }

	return p.run(ctx, func(g *group) error {
		if err := g.add(metastore.Start(ctx, metastore.Config{
			Dir:     filepath.Join(path, "metastore"),
			ID:      allInOneMetastoreID,
			Restore: restore,
			TLSDir:  p.TLSDir,
			Logger:  p.Logger.With("role", "metastore"),
			Metrics: g.metrics,
		})); err != nil {
			return err
		}
		meta := []string{g.last().Addr()}

		store.Dir, store.Metastore = filepath.Join(path, "bookie"), meta
		store.TLSDir, store.Logger, store.Metrics = p.TLSDir, p.Logger.With("role", "bookie"), g.metrics
		if err := g.add(startBookie(ctx, store, reopenInterval)); err != nil {
			return err
		}

		front.Metastore, front.DefaultReplicas = meta, 1
		front.TLSDir, front.Logger, front.Metrics = p.TLSDir, p.Logger.With("role", "broker"), g.metrics
		return g.add(broker.Start(ctx, front))
	})
}
