// Package serve runs servers as a process: it serves their HTTP endpoints, stops them all if one fails, and stops them
// in order.
//
// A process logs nothing of its own until it is ready or has been kept waiting, so a failure to start is the only line
// that its operator sees.
package serve

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/quire-mq/quire/bookie"
	"github.com/quire-mq/quire/broker"
	"github.com/quire-mq/quire/internal/backoff"
	"github.com/quire-mq/quire/internal/disk"
	"github.com/quire-mq/quire/internal/node"
	"github.com/quire-mq/quire/metastore"
)

// unreadyWarning is how long a process may be unready before it says why.
const unreadyWarning = 2 * time.Second

// A server is a running role.
type server interface {
	Addr() string
	Ready() error
	Done() <-chan struct{}
	Close() error
}

// A Process holds what any set of roles needs. Each of its methods that names a role runs until ctx ends, which is no
// error, or until a server fails.
type Process struct {
	// HTTP is where to serve /healthz, /readyz and /metrics.
	HTTP string
	// TLSDir, if set, secures that port and every role's.
	TLSDir string
	Logger *slog.Logger
	// OnReady, if set, is called once with the Thrift address that clients use.
	OnReady func(addr string)
}

// These two are stored in the all-in-one server's directory.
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
		return g.add(startBookie(ctx, cfg, restartInterval))
	})
}

// Broker runs a broker.
func (p Process) Broker(ctx context.Context, cfg broker.Config) error {
	return p.run(ctx, func(g *group) error {
		cfg.TLSDir, cfg.Logger, cfg.Metrics = p.TLSDir, p.Logger, g.metrics
		return g.add(broker.Start(ctx, cfg))
	})
}

// AllInOne runs one of each role under one directory. It joins the two configs to a metastore of its own, and only the
// broker has a fixed port. If restore is not empty, that metastore begins from it.
func (p Process) AllInOne(
	ctx context.Context, path, restore string, bookieCfg bookie.Config, brokerCfg broker.Config,
) error {
	dir, err := node.OpenDir(disk.OS{}, path, allInOneRole)
	if err != nil {
		return err
	}
	defer func() { _ = dir.Close() }()

	// The broker starts last, but a port in use should fail before anything has.
	listener, _, err := node.Env{}.Bind(ctx, brokerCfg.Listen, brokerCfg.Advertise)
	if err != nil {
		return err
	}
	defer func() { _ = listener.Close() }()
	brokerCfg.Env.Listen = func(context.Context, string, string) (net.Listener, error) { return listener, nil }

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

		bookieCfg.Dir = filepath.Join(path, "bookie")
		bookieCfg.Metastore = meta
		bookieCfg.TLSDir, bookieCfg.Logger, bookieCfg.Metrics = p.TLSDir, p.Logger.With("role", "bookie"), g.metrics
		if err := g.add(startBookie(ctx, bookieCfg, restartInterval)); err != nil {
			return err
		}

		brokerCfg.Metastore = meta
		brokerCfg.DefaultReplicas = 1
		brokerCfg.TLSDir, brokerCfg.Logger, brokerCfg.Metrics = p.TLSDir, p.Logger.With("role", "broker"), g.metrics
		return g.add(broker.Start(ctx, brokerCfg))
	})
}

// checkUnused finds a directory in use before any port is opened. A server started twice clashes over both, and the
// directory is what matters. Other faults are left for the role to report.
func checkUnused(dir string) error {
	lock, err := disk.OS{}.Lock(dir)
	if err == nil {
		return lock.Close()
	}
	if errors.Is(err, disk.ErrLocked) {
		return fmt.Errorf("data directory %s: %w", dir, err)
	}
	return nil
}

// run serves HTTP from before start is called, since a start may be long and must not fail a liveness probe.
func (p Process) run(ctx context.Context, start func(*group) error) error {
	defer limitGarbage()()
	g := &group{metrics: node.NewRegistry()}
	env, err := node.Env{}.Secured(p.TLSDir, p.Logger)
	if err != nil {
		return err
	}
	endpoints, err := node.ServeHTTP(ctx, p.HTTP, node.Endpoints{
		Metrics: g.metrics, Ready: g.ready, Other: http.HandlerFunc(g.console), Trust: env.Trust,
	})
	if err != nil {
		return fmt.Errorf("%w; give another --http", err)
	}
	defer endpoints.Close()

	if err := start(g); err != nil {
		if ctx.Err() != nil {
			return g.close()
		}
		return cmp.Or(err, g.close())
	}
	g.started.Store(true)

	running, stop := context.WithCancel(ctx)
	defer stop()
	var wg sync.WaitGroup
	for _, s := range g.servers {
		wg.Go(func() {
			select {
			case <-s.Done():
				stop()
			case <-running.Done():
			}
		})
	}
	p.awaitReady(running, g, endpoints.Addr())
	wg.Wait()
	return g.close()
}

// awaitReady waits until the servers are ready, and says so.
func (p Process) awaitReady(ctx context.Context, g *group, httpAddr string) {
	began := time.Now()
	warned := false
	for err := g.ready(); err != nil; err = g.ready() {
		if !warned && time.Since(began) > unreadyWarning {
			p.Logger.Warn("not ready yet; waiting", "reason", err)
			warned = true
		}
		if !backoff.Sleep(ctx, 20*time.Millisecond) {
			return
		}
	}
	p.Logger.Info("ready", "address", g.last().Addr(), "http", httpAddr, "version", node.Version())
	if p.OnReady != nil {
		p.OnReady(g.last().Addr())
	}
}

// A group is the servers of one process. Each needs those before it.
type group struct {
	metrics *prometheus.Registry
	servers []server
	// started publishes servers to the HTTP handlers.
	started atomic.Bool
}

// add takes the results of a role's Start.
func (g *group) add(s server, err error) error {
	if err == nil {
		g.servers = append(g.servers, s)
	}
	return err
}

func (g *group) last() server { return g.servers[len(g.servers)-1] }

func (g *group) ready() error {
	if !g.started.Load() {
		return errors.New("starting")
	}
	for _, s := range g.servers {
		if err := s.Ready(); err != nil {
			return err
		}
	}
	return nil
}

// console answers with the console, if the process has a broker.
func (g *group) console(w http.ResponseWriter, r *http.Request) {
	if !g.started.Load() {
		http.Error(w, "starting", http.StatusServiceUnavailable)
	} else if b, ok := g.last().(*broker.Server); ok {
		b.Console().ServeHTTP(w, r)
	} else {
		http.NotFound(w, r)
	}
}

// close stops each server while those that it hands work to still run.
func (g *group) close() error {
	var first error
	for _, s := range slices.Backward(g.servers) {
		first = cmp.Or(first, s.Close())
	}
	return first
}
