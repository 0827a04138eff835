// Package broker runs a Quire broker: the node that clients talk to.
//
// A broker stores nothing. It owns partitions for an epoch at a time, writes
// their batches to bookies, and forwards calls for the partitions of others.
// broker.thrift defines its protocol.
package broker

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"golang.org/x/sync/semaphore"

	"github.com/quire-mq/quire/broker/internal/access"
	"github.com/quire-mq/quire/broker/internal/api"
	"github.com/quire-mq/quire/broker/internal/cache"
	"github.com/quire-mq/quire/broker/internal/clock"
	"github.com/quire-mq/quire/broker/internal/console"
	"github.com/quire-mq/quire/broker/internal/group"
	"github.com/quire-mq/quire/broker/internal/partition"
	"github.com/quire-mq/quire/broker/internal/queue"
	"github.com/quire-mq/quire/internal/limits"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/node"
	"github.com/quire-mq/quire/internal/rpc"
	"github.com/quire-mq/quire/internal/rpc/rpcserver"
	"github.com/quire-mq/quire/ledger"
)

const (
	cacheBytes = 32 << 20
	// roomBytes bounds the batches accepted and not yet acknowledged.
	roomBytes = 24 << 20
)

// Config configures a broker. Only Metastore is required.
type Config struct {
	// Listen is the address of the Thrift port; by default a free one on loopback.
	Listen string
	// Advertise is the address that others use for it; by default Listen's.
	Advertise string
	// Metastore holds the addresses of one or more metastore nodes.
	Metastore []string

	// DefaultReplicas is for topics that are created here and do not say; by default 3.
	DefaultReplicas int
	// LedgerSize is the size in bytes at which a ledger is rolled; by default
	// twice its bookies' segment size, and at most 128 MiB.
	LedgerSize int64
	// LedgerAge is how long after its first message a ledger is rolled; by default an hour.
	LedgerAge time.Duration
	// RecoveryWait is how long a takeover waits for a bookie that is down, if another of the
	// ledger's bookies has crashed too; by default 30 seconds. It then goes on with a gap.
	RecoveryWait time.Duration
	// MaxConnections is how many connections are served before more are refused; by default 4,096.
	MaxConnections int

	// TLSDir holds the node's certificates, as made by "quire security init". Without
	// it nothing is encrypted, and whoever reaches the port has full access.
	TLSDir string
	// Logger may be nil, for no logs.
	Logger *slog.Logger
	// Metrics may be nil, for no metrics.
	Metrics prometheus.Registerer
	// Env is for Quire's own tests.
	Env node.Env
}

func (c Config) check() error {
	switch {
	case len(c.Metastore) == 0:
		return errors.New("a broker needs the address of the metastore")
	case c.DefaultReplicas < 0 || c.DefaultReplicas > limits.Replicas:
		return fmt.Errorf("the default replicas must be from 1 to %d", limits.Replicas)
	case c.MaxConnections < 0:
		return errors.New("the most connections cannot be negative")
	case c.LedgerSize < 0 || c.LedgerAge < 0:
		return errors.New("a ledger's size and age cannot be negative")
	case c.RecoveryWait < 0:
		return errors.New("the recovery wait cannot be negative")
	}
	for _, addr := range c.Metastore {
		if err := node.CheckAddress(addr); err != nil {
			return fmt.Errorf("metastore %w", err)
		}
	}
	return nil
}

// A Server is a running broker.
type Server struct {
	id, addr string
	logger   *slog.Logger
	env      node.Env
	clock    *clock.Clock

	rpc        *rpcserver.Server
	pool       *rpc.Pool
	metastore  *meta.Client
	mirror     *meta.Mirror
	ledgers    *ledger.Client
	partitions *partition.Set
	groups     *group.Set
	queues     *queue.Set
	handler    *api.Handler
	guard      *access.Guard
	console    *console.Console

	registered, leaving atomic.Bool
	leave               sync.Once
	stop                context.CancelFunc
	done                chan struct{}
	err                 error
}

// Start starts a broker, and returns once it is listening. It joins the cluster
// when the metastore can be reached. ctx bounds only the start.
func Start(ctx context.Context, cfg Config) (*Server, error) {
	if err := cfg.check(); err != nil {
		return nil, err
	}
	logger := cmp.Or(cfg.Logger, slog.New(slog.DiscardHandler))
	var err error
	if cfg.Env, err = cfg.Env.Secured(cfg.TLSDir, logger); err != nil {
		return nil, err
	}
	listener, addr, err := cfg.Env.Bind(ctx, cfg.Listen, cfg.Advertise)
	if err != nil {
		return nil, err
	}
	s := &Server{
		id:     node.NewID(),
		addr:   addr,
		logger: logger,
		env:    cfg.Env.WithDefaults(),
		pool:   cfg.Env.NewPool(),
		done:   make(chan struct{}),
	}
	s.clock = clock.New(s.env.WallClock, logger)
	s.metastore = meta.NewClient(s.pool, cfg.Metastore, "").WithSpeedup(cfg.Env.Speedup)
	s.mirror = meta.NewMirror(s.metastore)
	s.ledgers = ledger.NewClient(cfg.Env, s.mirror, cmp.Or(cfg.RecoveryWait, 30*time.Second))
	s.partitions = partition.NewSet(&partition.Config{
		Broker:       s.id,
		Mirror:       s.mirror,
		Ledgers:      s.ledgers,
		Cache:        cache.New(cacheBytes),
		Clock:        s.clock,
		AppendBudget: semaphore.NewWeighted(roomBytes),
		Metrics:      partition.NewMetrics(cfg.Metrics, s.ledgers),
		Logger:       s.logger,
		LedgerSize:   cfg.LedgerSize,
		LedgerAge:    cmp.Or(cfg.LedgerAge, time.Hour),
	})
	s.groups = group.NewSet(group.Host{Broker: s.id, Address: addr, Mirror: s.mirror, Logger: s.logger}, cfg.Metrics)
	s.handler = &api.Handler{
		Metastore:       s.metastore,
		Mirror:          s.mirror,
		Clock:           s.clock,
		Partitions:      s.partitions,
		Groups:          s.groups,
		Peers:           s.pool,
		DefaultReplicas: int32(cmp.Or(cfg.DefaultReplicas, 3)),
	}
	s.queues = queue.NewSet(queue.Host{
		Broker: s.id, Mirror: s.mirror, Clock: s.clock, Topics: s.handler, Logger: s.logger,
	})
	s.handler.Queues = s.queues
	s.export(cfg.Metrics)
	s.guard = access.NewGuard(s.handler, s.mirror, cfg.Env.Trust, s.logger, cfg.Metrics)
	s.handler.Sees = s.guard.Sees
	s.console = console.New(s.guard, s.mirror, s.partitions)
	s.rpc = rpcserver.Serve(listener, rpcserver.Config{
		Processor: api.Measured(api.NewProcessor(s.guard), cfg.Metrics),
		Ordered:   api.Ordered(),
		Bulky:     api.Bulky(),
		TLS:       cfg.Env.Trust.AcceptAll(),
		Metrics:   prometheus.WrapRegistererWithPrefix("quire_broker_", cfg.Metrics),
		Logger:    s.logger,

		MaxConnections: cfg.MaxConnections,
	})
	ctx, s.stop = context.WithCancel(context.WithoutCancel(ctx))
	go s.run(ctx)
	return s, nil
}

func (s *Server) run(ctx context.Context) {
	defer close(s.done)
	if err := s.takePart(ctx); ctx.Err() == nil {
		s.err = err
	}
	s.partitions.Wait()
	s.groups.Wait()
	s.queues.Wait()
	// Forwarded calls end with the pool, and their handlers with them.
	s.pool.Close()
	s.rpc.Close()
	s.ledgers.Close()
}

// Addr returns the address that the broker advertises.
func (s *Server) Addr() string { return s.addr }

// Ready returns nil if the broker can serve clients, or else why not. Once it
// has joined it stays ready without the metastore, since it goes on serving.
func (s *Server) Ready() error {
	known := false
	s.mirror.View(func(state *meta.State) { known = state.Node(s.id) != nil })
	switch {
	case s.leaving.Load():
		return errors.New("the broker is shutting down")
	case !known || !s.registered.Load():
		return fmt.Errorf("the broker is waiting for the metastore: %w", s.metastore.LastError())
	}
	return nil
}

// Done is closed once the broker has stopped, by Close or by a fatal error.
func (s *Server) Done() <-chan struct{} { return s.done }

// Close hands the broker's partitions over, if the metastore can be reached,
// and stops it. It returns the fatal error that stopped it first, if any.
func (s *Server) Close() error {
	s.leave.Do(s.handOver)
	s.stop()
	<-s.done
	return s.err
}
