// Package broker runs a Quire broker: the node that clients talk to.
//
// A broker stores nothing. It owns partitions for an epoch at a time, writes
// their batches to bookies, and forwards calls for the partitions of others.
// broker.thrift defines its protocol, and it speaks Kafka's on the same port.
//
// A call goes down through these packages of broker/internal, and so do imports:
//
//	thriftapi, kafka,      decode a protocol's calls, and encode the replies
//	console
//	access                 checks rights and rates
//	topics, group, queue,  do what the call asks
//	txn, cluster, tokens
//	messages               writes and reads partitions, for clients and for those services
//	route                  serves it here, or forwards it to the owner
//	catalog                looks names up in the metadata, and changes it
//	partition              is one owned partition: takeover, append, read, roll and trim
package broker

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"sync"
	"sync/atomic"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"golang.org/x/sync/semaphore"

	"github.com/quire-mq/quire/broker/internal/access"
	"github.com/quire-mq/quire/broker/internal/backlog"
	"github.com/quire-mq/quire/broker/internal/cache"
	"github.com/quire-mq/quire/broker/internal/clock"
	"github.com/quire-mq/quire/broker/internal/cluster"
	"github.com/quire-mq/quire/broker/internal/console"
	"github.com/quire-mq/quire/broker/internal/group"
	"github.com/quire-mq/quire/broker/internal/kafka"
	"github.com/quire-mq/quire/broker/internal/messages"
	"github.com/quire-mq/quire/broker/internal/partition"
	"github.com/quire-mq/quire/broker/internal/queue"
	"github.com/quire-mq/quire/broker/internal/route"
	"github.com/quire-mq/quire/broker/internal/thriftapi"
	"github.com/quire-mq/quire/broker/internal/tokens"
	"github.com/quire-mq/quire/broker/internal/topics"
	"github.com/quire-mq/quire/broker/internal/txn"
	"github.com/quire-mq/quire/internal/limits"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/node"
	"github.com/quire-mq/quire/internal/rpc"
	"github.com/quire-mq/quire/internal/rpc/rpcserver"
	"github.com/quire-mq/quire/internal/telemetry"
	"github.com/quire-mq/quire/ledger"
)

// DefaultMaxConnections is enough for 12,288 programs that each have one reader, worker, consumer or producer.
const DefaultMaxConnections = 24_576

const (
	cacheBytes = 32 << 20
	// appendBytes bounds the batches that have been accepted and not yet acknowledged.
	appendBytes = 24 << 20
)

// Config configures a broker. Only Metastore is required.
type Config struct {
	// Listen is the address of the Thrift port; by default a free one on loopback.
	Listen string
	// Advertise is the address that others use for it; by default Listen's.
	Advertise string
	// KafkaAdvertise is the address that Kafka clients are given; by default Advertise. Brokers that have the same one are
	// one broker to those clients, and forward among themselves.
	KafkaAdvertise string
	// Metastore holds the addresses of one or more metastore nodes.
	Metastore []string

	// DefaultReplicas is for topics that are created here and do not say; by default 3.
	DefaultReplicas int
	// AutoCreateTopics creates a missing topic when a Kafka client asks for it.
	AutoCreateTopics bool
	// LedgerSize is the size in bytes at which a ledger is rolled; by default
	// twice its bookies' segment size, and at most 128 MiB.
	LedgerSize int64
	// LedgerAge is how long after its first message a ledger is rolled, if that is sooner than an eighth of its topic's
	// retention. By default there is no such limit.
	LedgerAge time.Duration
	// CompactedKeys bounds the keys that one pass of compaction remembers. Only tests change it from 0, the default.
	CompactedKeys int
	// RecoveryWait is how long a takeover waits for a bookie that is down, if another of the ledger's bookies has
	// crashed too. It then goes on with a gap. By default it waits until the bookie is back or has been forgotten.
	RecoveryWait time.Duration
	// MaxConnections is how many connections are served before more are refused; by default DefaultMaxConnections.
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
	if c.KafkaAdvertise != "" {
		if err := node.CheckAddress(c.KafkaAdvertise); err != nil {
			return fmt.Errorf("the Kafka %w", err)
		}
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
	id, addr, kafkaAddr string
	logger              *slog.Logger
	env                 node.Env
	clock               *clock.Clock

	pool        *rpc.Pool
	metastore   *meta.Client
	mirror      *meta.Mirror
	ledgers     *ledger.Client
	partitions  *partition.Set
	services    access.Services
	auth        *access.Authenticator
	revocations *access.Revocations
	thrift      *rpcserver.Server
	console     *console.Console

	registered, leaving atomic.Bool
	handOverOnce        sync.Once
	stop                context.CancelFunc
	done                chan struct{}
	// err is set before done is closed.
	err error
}

// Start starts a broker, and returns once it is listening. It joins the cluster
// when the metastore can be reached. ctx bounds only the start.
func Start(ctx context.Context, cfg Config) (*Server, error) {
	if err := cfg.check(); err != nil {
		return nil, err
	}
	logger := cmp.Or(cfg.Logger, slog.New(slog.DiscardHandler))
	env, err := cfg.Env.Secured(cfg.TLSDir, logger)
	if err != nil {
		return nil, err
	}
	listener, addr, err := env.Bind(ctx, cfg.Listen, cfg.Advertise)
	if err != nil {
		return nil, err
	}
	s := &Server{
		id: node.NewID(), addr: addr, logger: logger, env: env.WithDefaults(), pool: env.NewPool(),
		kafkaAddr: cmp.Or(cfg.KafkaAdvertise, addr), done: make(chan struct{}),
	}
	s.clock = clock.New(s.env.WallClock, logger)
	s.metastore = meta.NewClient(s.pool, cfg.Metastore, "").WithSpeedup(env.Speedup)
	s.mirror = meta.NewMirror(s.metastore)
	s.ledgers = ledger.NewClient(env, s.mirror, cfg.RecoveryWait)
	s.partitions = partition.NewSet(&partition.Config{
		Broker:        s.id,
		Mirror:        s.mirror,
		Ledgers:       s.ledgers,
		Cache:         cache.New(cacheBytes),
		Clock:         s.clock,
		AppendBudget:  semaphore.NewWeighted(appendBytes),
		Metrics:       partition.NewMetrics(cfg.Metrics, s.ledgers),
		Logger:        logger,
		LedgerSize:    cfg.LedgerSize,
		LedgerAge:     cfg.LedgerAge,
		CompactedKeys: cfg.CompactedKeys,
		MaxLedgers:    s.env.Capacity.Ledgers,
	})
	s.revocations = access.NewRevocations(s.mirror, env.Speedup)
	s.auth = access.NewAuthenticator(s.revocations, env.Trust, logger, cfg.Metrics)
	s.services = s.newServices(cfg)
	s.registerCollectors(cfg.Metrics)

	// Each protocol is an adapter in front of the one guard.
	guard := access.NewGuard(s.auth, s.services)
	timer := telemetry.NewRequestTimer("quire_broker_")
	s.console = console.New(guard, s.mirror, s.clock, s.partitions.Gaps)
	kafkaAdapter := kafka.New(kafka.Config{
		Guard: guard, Mirror: s.mirror, Broker: s.id, Secure: env.Trust != nil, AutoCreateTopics: cfg.AutoCreateTopics,
		DefaultReplicas: s.services.Topics.DefaultReplicas, Timer: timer, Metrics: cfg.Metrics, Logger: logger,
	})
	s.thrift = rpcserver.Serve(listener, rpcserver.Config{
		Processor:      thriftapi.NewProcessor(guard, timer, cfg.Metrics),
		Other:          kafkaAdapter.Accept,
		Ordered:        thriftapi.Ordered(),
		Bulky:          thriftapi.Bulky(),
		TLS:            env.Trust.AcceptAll(),
		MaxConnections: cmp.Or(cfg.MaxConnections, DefaultMaxConnections),
		Metrics:        prometheus.WrapRegistererWithPrefix("quire_broker_", cfg.Metrics),
		Logger:         logger,
	})
	ctx, s.stop = context.WithCancel(context.WithoutCancel(ctx))
	go s.run(ctx)
	return s, nil
}

func (s *Server) newServices(cfg Config) access.Services {
	router := &route.Router{Mirror: s.mirror, Partitions: s.partitions, Peers: s.pool}
	messageService := &messages.Service{
		Mirror: s.mirror, Clock: s.clock, Router: router, Partitions: s.partitions, CanSee: s.auth.CanSee,
	}
	groups := &group.Service{
		Mirror: s.mirror, Clock: s.clock, Router: router, Partitions: s.partitions, Messages: messageService,
		Broker: s.id, Address: s.addr, Logger: s.logger, Metrics: group.NewMetrics(cfg.Metrics),
	}
	return access.Services{
		Messages: messageService,
		Topics: &topics.Service{
			Mirror: s.mirror, Clock: s.clock, Router: router, Partitions: s.partitions, Messages: messageService,
			DefaultReplicas: int32(cmp.Or(cfg.DefaultReplicas, 3)),
		},
		Groups: groups,
		Queues: &queue.Service{
			Mirror: s.mirror, Clock: s.clock, Router: router, Messages: messageService, Broker: s.id, Logger: s.logger,
			Metrics: queue.NewMetrics(cfg.Metrics),
		},
		Cluster: &cluster.Service{Mirror: s.mirror, Metastore: s.metastore, Router: router},
		Tokens:  &tokens.Service{Mirror: s.mirror, Router: router, Bookies: s.pool},

		Transactions: &txn.Service{Mirror: s.mirror, Clock: s.clock, Groups: groups},
	}
}

// registerCollectors registers the metrics that are worked out at each scrape, unless the registerer is nil.
func (s *Server) registerCollectors(registerer prometheus.Registerer) {
	if registerer == nil {
		return
	}
	reachable := prometheus.NewGaugeFunc(prometheus.GaugeOpts{
		Name: "quire_broker_metastore_reachable",
		Help: "1 if the broker has heard from the metastore's leader lately, else 0.",
	}, func() float64 {
		if s.mirror.Connected() {
			return 1
		}
		return 0
	})
	registerer.MustRegister(reachable, s.partitions.Collector(), &backlog.QueueCollector{Queues: s.services.Queues},
		&backlog.GroupCollector{Mirror: s.mirror, Clock: s.clock, Partitions: s.partitions})
}

func (s *Server) run(ctx context.Context) {
	defer close(s.done)
	err := s.stayInCluster(ctx)
	if ctx.Err() == nil {
		s.err = err
	}
	s.partitions.Wait()
	s.services.Groups.Wait()
	s.services.Queues.Wait()
	// Closing the pool ends the forwarded calls, whose handlers the Thrift server would wait for.
	s.pool.Close()
	s.thrift.Close()
	s.services.Cluster.Close()
	s.ledgers.Close()
}

// Console returns the broker's web console, to be served at the root of a port. It only
// reads, and takes the same tokens as the broker, so serve it over TLS if the broker has TLS.
func (s *Server) Console() http.Handler { return s.console }

// Addr returns the address that the broker advertises.
func (s *Server) Addr() string { return s.addr }

// Ready returns nil if the broker can serve clients, or else why not. Once it has joined it stays ready without the
// metastore, for as long as it goes on serving.
func (s *Server) Ready() error {
	known := false
	s.mirror.View(func(state *meta.State) { known = state.Node(s.id) != nil })
	switch {
	case s.leaving.Load():
		return errors.New("the broker is shutting down")
	case !known || !s.registered.Load():
		return fmt.Errorf("the broker is waiting for the metastore: %w", s.metastore.LastError())
	case s.env.Trust != nil:
		return s.revocations.CheckCurrent()
	}
	return nil
}

// Done is closed once the broker has stopped, by Close or by a fatal error.
func (s *Server) Done() <-chan struct{} { return s.done }

// Close hands the broker's partitions over, if the metastore can be reached,
// and stops it. It returns the fatal error that stopped it first, if any.
func (s *Server) Close() error {
	s.handOverOnce.Do(s.handOver)
	s.stop()
	<-s.done
	return s.err
}
