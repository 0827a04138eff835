// Package metastore runs a node of Quire's metastore: a Raft group that records topics, partition owners, ledgers,
// groups, queues and nodes, and whose leader is the cluster's controller. metastore.thrift describes the protocol.
//
// Every change is a command that is atomic and safe to repeat, and is checked against its caller's epoch as it is
// applied. Only the leader answers, and only once it has applied everything from earlier terms. A node's identity
// belongs to its disk: it may come back at any address, and if it is wiped it rejoins as a new node.
//
// A command, such as a group's commit or a queue's ack, is batched by a broker's meta.Mirror and arrives at
// service.Propose. Package consensus puts it in the Raft log, and package machine decides what it changes. The changes
// go back through service.Watch to the mirror, which then answers its caller.
package metastore

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/quire-mq/quire/internal/backoff"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/node"
	"github.com/quire-mq/quire/internal/paging"
	"github.com/quire-mq/quire/internal/rpc"
	"github.com/quire-mq/quire/internal/rpc/rpcserver"
	"github.com/quire-mq/quire/internal/versioned"
	"github.com/quire-mq/quire/metastore/internal/consensus"
	"github.com/quire-mq/quire/metastore/internal/control"
	"github.com/quire-mq/quire/metastore/internal/machine"
)

// snapshotEvery is the number of Raft entries between snapshots. Only this package's tests change it.
var snapshotEvery uint64 = 4096

var errClosed = errors.New("the metastore node has stopped")

// A Server is a running metastore node.
type Server struct {
	id, addr  string
	cfg       Config
	dir       *node.Dir
	clock     *clockLog
	directory *consensus.Directory
	raft      *consensus.Node
	discovery *discovery
	pool      *rpc.Pool
	metrics   *metrics
	// pages holds the full updates that are being sent.
	pages paging.Sessions[*metaapi.Update]

	// controller is set while this node leads.
	controller atomic.Pointer[control.Controller]
	// response is the answer to this node's latest heartbeat, or nil if it got none.
	response atomic.Pointer[metaapi.HeartbeatResponse]

	// running ends with errClosed or a fatal error as its cause.
	running context.Context
	stop    context.CancelCauseFunc
	done    chan struct{}
	err     error
}

// Start opens the data directory and starts a node. It returns once the node is listening, without waiting for its
// peers. ctx bounds only the start.
func Start(ctx context.Context, cfg Config) (_ *Server, err error) {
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

	if len(cfg.Peers) == 0 {
		cfg.Peers = map[string]string{cfg.ID: addr}
	}
	s := &Server{id: dir.Identity.ID, addr: addr, cfg: cfg, dir: dir, done: make(chan struct{})}
	s.discovery = &discovery{Server: s}
	if s.discovery.addresses, err = openAddressList(cfg.Env.FS, dir.Path); err != nil {
		return nil, s.dirError(err)
	}
	if s.clock, err = openClockLog(cfg.Env, dir.Path); err != nil {
		return nil, s.dirError(err)
	}
	s.running, s.stop = context.WithCancelCause(context.Background())
	self := metaapi.Greeting{Cluster: dir.Identity.Cluster, ID: s.id, Name: cfg.ID, Address: addr}
	s.directory = consensus.NewDirectory(self, cfg.Peers)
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
	if s.metrics, err = registerMetrics(s); err != nil {
		return nil, err
	}
	s.pool = cfg.Env.NewPool()
	go s.run(listener)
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

// restore fills an empty directory from a backup. One that was filled from the same backup is left as it is, so a
// restart need not change its settings.
func restore(cfg Config, dir *node.Dir) error {
	backup, err := readBackup(cfg, dir)
	if err != nil {
		return fmt.Errorf("cannot restore from %s: %w", cfg.Restore, err)
	}
	contents := sha256.New()
	for page := range backup.Snapshot().Pages() {
		encoded, err := rpc.Marshal(page)
		if err != nil {
			return err
		}
		contents.Write(encoded)
	}
	identity := dir.Identity
	digest := fmt.Sprintf("%x", contents.Sum(nil))
	present, err := consensus.ReadStopped(dir, cfg.Env)
	switch {
	case err != nil:
		return fmt.Errorf("data directory %s: %w", dir.Path, err)
	case present.Version() > 0 && identity.RestoredFrom == digest:
		return nil
	case present.Version() > 0:
		return fmt.Errorf("data directory %s already holds metadata; restore into an empty one", dir.Path)
	}
	identity.RestoredFrom = digest
	if err := dir.Save(identity); err != nil {
		return err
	}
	cfg.Logger.Info("restoring; the cluster resumes once every bookie has reported or been forgotten",
		"from", cfg.Restore, "topics", backup.Totals().Topics)
	return consensus.InitFromBackup(dir, cfg.Env, machine.Restored(backup, node.NewID()))
}

func readBackup(cfg Config, into *node.Dir) (*meta.State, error) {
	info, err := os.Stat(cfg.Restore)
	if err != nil {
		return nil, errors.Unwrap(err)
	}
	if !info.IsDir() {
		data, err := os.ReadFile(cfg.Restore)
		if err != nil {
			return nil, err
		}
		return meta.DecodeBackup(data)
	}

	if own, err := os.Stat(into.Path); err == nil && os.SameFile(info, own) {
		return nil, errors.New("it is the data directory too; restore into an empty one")
	}
	// Opening an empty directory would format it.
	if _, err := os.Stat(filepath.Join(cfg.Restore, node.IdentityFile)); err != nil {
		return nil, errors.New("it is not a metastore node's data directory")
	}
	source, err := node.OpenDir(cfg.Env.FS, cfg.Restore, "metastore")
	if err != nil {
		return nil, err
	}
	defer func() { _ = source.Close() }()
	state, err := consensus.ReadStopped(source, cfg.Env)
	if err == nil && state.Version() == 0 {
		err = errors.New("it holds no metadata")
	}
	return state, err
}

// run owns the node's goroutines, and takes it apart once it is told to stop.
func (s *Server) run(listener net.Listener) {
	defer close(s.done)
	// The goroutines outlast s.running a little, so that a leader can hand over.
	ctx, cancel := context.WithCancel(context.Background())
	server := rpcserver.Serve(listener, rpcserver.Config{
		Processor: metaapi.NewPeerProcessor(service{s}),
		Divert:    func(conn net.Conn) { s.raft.Accept(ctx, conn) },
		TLS:       s.cfg.Env.Trust.AcceptNodes(),
		Logger:    s.cfg.Logger,
	})
	var wg sync.WaitGroup
	wg.Go(func() { s.raft.Lead(ctx, s.lead) })
	wg.Go(func() { s.discovery.run(ctx) })
	wg.Go(func() { s.sendHeartbeats(ctx) })

	<-s.running.Done()
	if c := s.controller.Load(); c != nil {
		c.TransferLeadership()
	}
	cancel()
	wg.Wait()
	s.pool.Close()
	server.Close()
	s.pages.Close()
	s.metrics.unregister()
	s.err = errors.Join(s.raft.Close(), s.dir.Close())
	if cause := context.Cause(s.running); !errors.Is(cause, errClosed) {
		s.err = cause
	}
}

// lead runs the controller for one term as leader.
func (s *Server) lead(ctx context.Context) {
	var pause backoff.Backoff
	cfg := control.Config{
		Self: s.id, RepairGrace: s.cfg.RepairGrace, Speedup: s.cfg.Env.Speedup, MaxLedgers: s.cfg.Env.Capacity.Ledgers,
		Pool: s.pool, Metrics: s.metrics.control, Logger: s.cfg.Logger,
	}
	c, err := control.New(ctx, s.raft, cfg)
	for ; err != nil; c, err = control.New(ctx, s.raft, cfg) {
		if !pause.Wait(ctx) {
			return
		}
	}
	s.cfg.Logger.Info("leading the metastore", "cluster", c.Cluster(), "term", s.raft.Term())
	s.controller.Store(c)
	c.Run(ctx)
	s.controller.Store(nil)
	if s.running.Err() == nil {
		s.cfg.Logger.Info("no longer leading the metastore")
	}
}

// fail stops the node for something wrong with its data directory.
func (s *Server) fail(err error) { s.stop(s.dirError(err)) }

func (s *Server) dirError(err error) error {
	advice := ""
	switch damaged := errors.Is(err, versioned.ErrDamaged); {
	case errors.Is(err, consensus.ErrRolledBack):
		advice = "; stop every metastore node, and start one with --restore on the latest backup or directory"
	case damaged && len(s.cfg.Peers)+len(s.cfg.Join) > 1:
		advice = "; if the other metastore nodes have a leader, empty the directory and this one will rejoin them"
	case damaged:
		advice = "; move the directory aside, and start again with --restore on it or on a newer backup"
	}
	return fmt.Errorf("data directory %s: %w%s", s.dir.Path, err, advice)
}

// Addr returns the address that the node advertises.
func (s *Server) Addr() string { return s.addr }

// Ready returns nil if the metastore has a leader and this node is a voter that has caught up with it, and otherwise
// says why not.
func (s *Server) Ready() error {
	switch response := s.response.Load(); {
	case s.running.Err() != nil:
		return context.Cause(s.running)
	case !s.raft.HasLog():
		return errors.New(s.discovery.withMismatch("waiting for the other metastore nodes"))
	case s.raft.Doubt() != "":
		return fmt.Errorf("waiting for a leader to catch this node up: %s", s.raft.Doubt())
	case s.raft.Leader() == "":
		return errors.New(s.discovery.withMismatch("the metastore has no leader that this node can reach"))
	case response == nil:
		return errors.New("the metastore's leader has not answered this node")
	case response.Behind || !slices.Contains(s.raft.Members(), consensus.Member{ID: s.id, Voter: true}):
		return errors.New("catching up with the metastore's leader")
	}
	return nil
}

// Done returns a channel that is closed once the node has stopped, whether by Close or by a fatal error.
func (s *Server) Done() <-chan struct{} { return s.done }

// Close stops the node, first trying briefly to pass on the leadership if it has it. It returns the error that stopped
// the node, if one did, and may be called again.
func (s *Server) Close() error {
	s.stop(errClosed)
	<-s.done
	return s.err
}
