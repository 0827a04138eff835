// Package serve runs servers as a process: their HTTP endpoints, their shared
// fate and their orderly end.
//
// A process logs nothing of its own until it is ready or has been kept waiting,
// so a failure to start is the only line that its operator sees.
package serve

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"

	"github.com/quire-mq/quire/broker"
	"github.com/quire-mq/quire/internal/backoff"
	"github.com/quire-mq/quire/internal/disk"
	"github.com/quire-mq/quire/internal/node"
)

// patience is how long a process may be unready before it says why.
const patience = 3 * time.Second

// A server is a running role.
type server interface {
	Addr() string
	Ready() error
	Done() <-chan struct{}
	Close() error
}

// A Process holds what any set of roles needs. Each of its methods that names a
// role runs until ctx ends, which is no error, or until a server fails.
type Process struct {
	// HTTP is where to serve /healthz, /readyz and /metrics.
	HTTP string
	// TLSDir, if set, secures that port and every role's.
	TLSDir string
	Logger *slog.Logger
	// OnReady, if set, is called once with the Thrift address that clients use.
	OnReady func(addr string)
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
	} else if front, ok := g.last().(*broker.Server); ok {
		front.Console().ServeHTTP(w, r)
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

// run serves HTTP from before start is called, since a start may be long and
// must not look like death.
func (p Process) run(ctx context.Context, start func(*group) error) error {
	g := &group{metrics: node.NewRegistry()}
	env, err := node.Env{}.Secured(p.TLSDir, p.Logger)
	if err != nil {
		return err
	}
	endpoints, err := node.ServeHTTP(ctx, p.HTTP, node.Endpoints{Metrics: g.metrics, Ready: g.ready, Rest: http.HandlerFunc(g.console), Trust: env.Trust})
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
	p.announce(running, g, endpoints.Addr())
	wg.Wait()
	return g.close()
}

// announce waits until the servers are ready, and says so.
func (p Process) announce(ctx context.Context, g *group, httpAddr string) {
	began, reported := time.Now(), false
	for err := g.ready(); err != nil; err = g.ready() {
		if !reported && time.Since(began) > patience {
			p.Logger.Warn("not ready yet; waiting", "reason", err)
			reported = true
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

// checkUnused finds a directory in use before any port is opened. A server
// started twice clashes over both, and the directory is what matters. Other
// faults are left for the role to report.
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
