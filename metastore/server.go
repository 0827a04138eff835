// Package metastore runs a node of Quire's metastore: a Raft group that records
// topics, partition owners, ledgers and nodes, and whose leader is the cluster's
// controller.
//
// Every change is a command that is atomic and safe to repeat, and is checked
// against its caller's epoch as it is applied. Only the leader answers, and only
// once it has applied everything from earlier terms. A node's identity belongs to
// its disk: it may come back at any address, and if it is wiped it rejoins as a
// new node. metastore.thrift describes the protocol.
package metastore

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/quire-mq/quire/internal/backoff"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/netserve"
	"github.com/quire-mq/quire/internal/node"
	"github.com/quire-mq/quire/internal/rpc"
	"github.com/quire-mq/quire/internal/rpc/rpcserver"
	"github.com/quire-mq/quire/internal/versioned"
	"github.com/quire-mq/quire/metastore/internal/consensus"
	"github.com/quire-mq/quire/metastore/internal/control"
)

// snapshotEvery is the number of Raft entries between snapshots.
const snapshotEvery = 4096

var errClosed = errors.New("the metastore node has stopped")

// A Server is a running metastore node.
type Server struct {
	id, addr  string
	peers     map[string]string
	join      []string
	addresses *addressList
	logger    *slog.Logger
	clock     *clockLog
	dir       *node.Dir
	directory *consensus.Directory
	raft      *consensus.Node
	pool      *rpc.Pool
	metrics   *metrics
	control   control.Config

	// controller is set while this node leads.
	controller atomic.Pointer[control.Controller]
	// orders is the answer to this node's latest heartbeat; nil if it got none.
	orders atomic.Pointer[metaapi.HeartbeatResponse]
	// referral is the leader's address according to the peers, for a node that
	// Raft has not told.
	referral atomic.Pointer[string]
	// mismatch is how a peer and this node disagreed over TLS at the latest greeting, if they did.
	mismatch atomic.Pointer[string]
	// confirmed is set once most of the configured nodes are seen to be of this one's cluster.
	confirmed atomic.Bool

	// running ends with errClosed or a fatal error as its cause.
	running context.Context
	stop    context.CancelCauseFunc
	done    chan struct{}
	err     error
}

// Start opens the data directory and starts a node. It returns once the node is
// listening, without waiting for its peers. ctx bounds only the start.
func Start(ctx context.Context, cfg Config) (*Server, error) { return start(ctx, cfg, snapshotEvery) }

func start(ctx context.Context, cfg Config, snapshotEvery uint64) (_ *Server, err error) {
	if cfg, err = cfg.resolved(); err != nil {
		return nil, err
	}
	var undo []func()
	defer func() {
		if err != nil {
			for _, f := range slices.Backward(undo) {
				f()
			}
		}
	}()

	dir, err := openDir(cfg)
	if err != nil {
		return nil, err
	}
	undo = append(undo, func() { _ = dir.Close() })
	listener, addr, err := cfg.Env.Bind(ctx, cfg.Listen, cfg.Advertise)
	if err != nil {
		return nil, err
	}
	undo = append(undo, func() { _ = listener.Close() })

	if cfg.Restore != "" {
		if err := restore(cfg, dir); err != nil {
			return nil, err
		}
	}

	s := &Server{id: dir.Identity.ID, addr: addr, peers: cfg.Peers, join: cfg.Join, logger: cfg.Logger, dir: dir, done: make(chan struct{})}
	if len(s.peers) == 0 {
		s.peers = map[string]string{cfg.ID: addr}
	}
	if s.addresses, err = openAddressList(cfg.Env.FS, dir.Path); err != nil {
		return nil, s.dirError(err)
	}
	if s.clock, err = openClockLog(cfg.Env, dir.Path); err != nil {
		return nil, s.dirError(err)
	}
	s.running, s.stop = context.WithCancelCause(context.Background())
	s.directory = consensus.NewDirectory(metaapi.Greeting{Cluster: dir.Identity.Cluster, ID: s.id, Name: cfg.ID, Address: addr}, s.peers)
	s.raft, err = consensus.Open(consensus.Config{
		Dir: dir, Directory: s.directory, SnapshotEvery: snapshotEvery, Fail: s.fail, Env: cfg.Env, Logger: cfg.Logger,
	})
	if err != nil {
		return nil, s.dirError(err)
	}
	undo = append(undo, func() { _ = s.raft.Close() })
	if err := dir.MarkUpgraded(); err != nil {
		// A node must be able to start on a full disk. The next start tries again.
		cfg.Logger.Warn("cannot mark the data directory as upgraded", "error", err)
	}
	if s.metrics, err = registerMetrics(cfg.Metrics, s, cfg.Env.FS); err != nil {
		return nil, err
	}
	s.pool = cfg.Env.NewPool()
	s.control = control.Config{
		Self: s.id, RepairGrace: cfg.RepairGrace, Speedup: cfg.Env.Speedup,
		Pool: s.pool, Metrics: s.metrics.control, Logger: cfg.Logger,
	}
	go s.run(listener, cfg.Env.Trust.AcceptNodes())
	return s, nil
}

func openDir(cfg Config) (*node.Dir, error) {
	dir, err := node.OpenDir(cfg.Env.FS, cfg.Dir, "metastore")
	if err != nil {
		return nil, err
	}
	switch identity := dir.Identity; identity.Name {
	case cfg.ID:
	case "":
		identity.Name = cfg.ID
		err = dir.Save(identity)
	default:
		err = fmt.Errorf("belongs to metastore node %q, not %q", identity.Name, cfg.ID)
	}
	if err != nil {
		_ = dir.Close()
		return nil, fmt.Errorf("data directory %s: %w", cfg.Dir, err)
	}
	return dir, nil
}

// run owns the node's goroutines, and takes it apart once it is told to stop.
func (s *Server) run(listener net.Listener, handshake netserve.Handshake) {
	defer close(s.done)
	// Work goes on a little longer than running does, to hand over.
	ctx, cancel := context.WithCancel(context.Background())
	server := rpcserver.Serve(listener, rpcserver.Config{
		Processor: metaapi.NewPeerProcessor(service{s}),
		Divert:    func(conn net.Conn) { s.raft.Accept(ctx, conn) },
		TLS:       handshake,
		Logger:    s.logger,
	})
	var wg sync.WaitGroup
	wg.Go(func() { s.raft.Lead(ctx, s.lead) })
	wg.Go(func() { s.meetPeers(ctx) })
	wg.Go(func() { s.heartbeats(ctx) })

	<-s.running.Done()
	if c := s.controller.Load(); c != nil {
		s.raft.TransferLeadership(c.Heirs())
	}
	cancel()
	wg.Wait()
	s.pool.Close()
	server.Close()
	s.metrics.unregister()
	s.err = errors.Join(s.raft.Close(), s.dir.Close())
	if cause := context.Cause(s.running); !errors.Is(cause, errClosed) {
		s.err = cause
	}
}

// lead runs the controller for one tenure as leader.
func (s *Server) lead(ctx context.Context) {
	var pause backoff.Backoff
	c, err := control.New(ctx, s.raft, s.control)
	for ; err != nil; c, err = control.New(ctx, s.raft, s.control) {
		if !pause.Wait(ctx) {
			return
		}
	}
	term := s.raft.Term()
	s.logger.Info("leading the metastore", "cluster", c.Cluster(), "term", term)
	s.controller.Store(c)
	c.Run(ctx)
	s.controller.Store(nil)
	if s.running.Err() == nil {
		s.logger.Info("no longer leading the metastore")
	}
}

// fail stops the node for something wrong with its data directory.
func (s *Server) fail(err error) { s.stop(s.dirError(err)) }

func (s *Server) dirError(err error) error {
	advice := ""
	switch damaged := errors.Is(err, versioned.ErrDamaged); {
	case errors.Is(err, consensus.ErrRolledBack):
		advice = "; stop every metastore node, and start one with --restore on the latest backup or directory"
	case damaged && len(s.peers)+len(s.join) > 1:
		advice = "; if the other metastore nodes have a leader, empty the directory and this one will rejoin them"
	case damaged:
		advice = "; move the directory aside, and start again with --restore on it or on a newer backup"
	}
	return fmt.Errorf("data directory %s: %w%s", s.dir.Path, err, advice)
}

// Addr returns the address that the node advertises.
func (s *Server) Addr() string { return s.addr }

// Ready returns nil if the metastore has a leader and this node is a voter that
// has caught up with it, and otherwise says why not.
func (s *Server) Ready() error {
	switch orders := s.orders.Load(); {
	case s.running.Err() != nil:
		return context.Cause(s.running)
	case !s.raft.HasLog():
		return errors.New(s.withMismatch("waiting for the other metastore nodes"))
	case s.raft.Doubt() != "":
		return fmt.Errorf("waiting for a leader to catch this node up: %s", s.raft.Doubt())
	case s.raft.Leader() == "":
		return errors.New(s.withMismatch("the metastore has no leader that this node can reach"))
	case orders == nil:
		return errors.New("the metastore's leader has not answered this node")
	case orders.Behind || !slices.Contains(s.raft.Members(), consensus.Member{ID: s.id, Voter: true}):
		return errors.New("catching up with the metastore's leader")
	}
	return nil
}

// Done returns a channel that is closed once the node has stopped, whether by
// Close or by a fatal error.
func (s *Server) Done() <-chan struct{} { return s.done }

// Close stops the node, first trying briefly to pass on the leadership if it has
// it. It returns the error that stopped the node, if one did, and may be called again.
func (s *Server) Close() error {
	s.stop(errClosed)
	<-s.done
	return s.err
}
