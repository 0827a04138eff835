// Package consensus replicates the state machine with Raft. It owns a metastore
// node's log and snapshots, and its Raft connections.
//
// Raft knows a node only by the random id of its disk, which serves as its Raft
// address too. A Directory turns ids into network addresses, and a handshake
// makes sure that the right node has answered. So nodes may move freely, and a
// wiped one cannot act for its former self.
//
// Whatever is read from disk is checked first. A node whose log has lost its end, or
// whose peers have seen it further on, does not vote until a leader has caught it up.
// Other damage, a failed write, or an entry that this release cannot read stops the
// node. No wait on Raft is unbounded.
package consensus

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/raft"

	"github.com/quire-mq/quire/internal/backoff"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/node"
)

const (
	// electionTimeout is how long a follower goes without its leader, and a
	// leader without its quorum, unless the cluster has lately been slow. It also paces
	// heartbeats, which are much of what an idle cluster does.
	electionTimeout = 500 * time.Millisecond
	// snapshotCheck is how often a node sees whether a snapshot is due.
	snapshotCheck = time.Second
	// quietTime is how long it may be before the followers of an idle leader are told
	// what it has committed.
	quietTime = 300 * time.Millisecond
	// patience bounds one exchange with a peer, and one wait on Raft.
	patience = 5 * time.Second
	// batchEntries is the most that a leader sends at once. Followers rely on its being the same in every release.
	batchEntries = 64
	// saveInterval is how long what a node has learned of its peers' progress may be only in memory.
	saveInterval = time.Second
)

// Config says where a node keeps its log and how it meets its peers.
type Config struct {
	// Dir is the node's data directory.
	Dir       *node.Dir
	Directory *Directory
	// SnapshotEvery is the most entries between snapshots, and the most that a
	// snapshot leaves in the log. Both are bounded in bytes too.
	SnapshotEvery uint64
	// Fail is called, from any goroutine, with an error that the node must stop for.
	Fail   func(error)
	Env    node.Env
	Logger *slog.Logger
}

// A Node is one member of the Raft group.
type Node struct {
	id        string
	raft      *raft.Raft
	replica   *replica
	log       *logStore
	stream    *stream
	transport *transport
	timing    *timing
	rollback  *rollbackCheck
	// maintaining waits for maintain, which ends when the stream is closed.
	maintaining sync.WaitGroup
	// futures counts the goroutines that wait on Raft for a caller.
	futures sync.WaitGroup

	// barrierTurn is held by the one caller whose barrier is under way. It
	// guards barrierPassed, the number of the latest barrier to succeed.
	barrierTurn   chan struct{}
	barriersBegun atomic.Uint64
	barrierPassed uint64
}

// Open starts a node from what its directory holds. An empty one does nothing
// until it is bootstrapped or a leader takes it in, and no other is elected before a Survey.
func Open(cfg Config) (*Node, error) {
	timing := newTiming()
	log, snapshots, err := openStores(cfg, timing.answered)
	if err != nil {
		return nil, err
	}
	n := &Node{id: cfg.Dir.Identity.ID, replica: newReplica(cfg.Fail), log: log, barrierTurn: make(chan struct{}, 1)}
	n.stream = newStream(cfg.Directory, cfg.Env.Dial, n.Record)
	logger := newLogger(cfg.Logger)
	n.timing, n.rollback = timing, newRollbackCheck(n.id, log, cfg.Logger)
	n.transport = newTransport(n.stream, n.timing, n.admit, logger)

	conf := raft.DefaultConfig()
	conf.LocalID = raft.ServerID(n.id)
	conf.HeartbeatTimeout, conf.ElectionTimeout, conf.LeaderLeaseTimeout = electionTimeout, electionTimeout, electionTimeout
	if log.alone {
		timing.hold(conf)
	}
	conf.SnapshotInterval, conf.SnapshotThreshold = snapshotCheck, cfg.SnapshotEvery
	conf.TrailingLogs = 0 // The log store chooses what to keep.
	conf.MaxAppendEntries = batchEntries
	conf.CommitTimeout = quietTime
	conf.ShutdownOnRemove = false
	conf.NoLegacyTelemetry = true
	conf.Logger = logger

	n.raft, err = raft.NewRaft(conf, n.replica, log, log, snapshots, n.transport)
	if err != nil {
		// Raft says only that it could not restore a snapshot; the replica knows why.
		if cause := n.replica.failure(); cause != nil {
			err = cause
		}
		return nil, errors.Join(err, n.transport.Close(), log.Close())
	}
	n.transport.raft.Store(n.raft)
	n.timing.start(n.raft)
	n.maintaining.Go(func() { n.maintain(n.stream.open) })
	return n, nil
}

// maintain takes the snapshots that the log's size calls for, and saves what has been learned
// since the last write. A failure of either has stopped the node, or is a shortage that may pass.
func (n *Node) maintain(ctx context.Context) {
	var pause backoff.Backoff
	for ctx.Err() == nil {
		next := time.Now().Add(backoff.UntilTick(saveInterval))
		select {
		case <-n.log.due:
			if err := n.snapshot(ctx); err != nil {
				pause.Wait(ctx)
			}
		case <-time.After(time.Until(next)):
			// A timer that is late shows that the process is starved.
			n.timing.answered(next)
			_ = n.log.save()
			n.log.regainReserve()
		case <-ctx.Done():
		}
	}
}

func (n *Node) snapshot(ctx context.Context) error {
	done := make(chan error, 1)
	go func() { done <- n.raft.Snapshot().Error() }()
	select {
	case err := <-done:
		// The writes that were made meanwhile asked for this same snapshot.
		select {
		case <-n.log.due:
		default:
		}
		return err
	case <-ctx.Done():
		return ctx.Err()
	}
}

// Accept takes over a connection that a peer has opened for Raft. ctx bounds
// its handshake.
func (n *Node) Accept(ctx context.Context, conn net.Conn) { n.stream.admit(ctx, conn) }

// Read calls f with this node's copy of the metadata, which stands still meanwhile.
func (n *Node) Read(f func(*meta.State)) { n.replica.read(f) }

// Record returns a node's record, or nil.
func (n *Node) Record(id string) (record *metaapi.Node) {
	n.Read(func(s *meta.State) { record = s.Node(id) })
	return record
}

// Version returns the version of the metadata, and a channel that is closed
// when there is a later one.
func (n *Node) Version() (int64, <-chan struct{}) { return n.replica.version() }

// Since returns the update that brings a copy at the given version up to date.
func (n *Node) Since(version int64) *metaapi.Update { return n.replica.since(version) }

// Begun reports whether the node holds any of a log.
func (n *Node) Begun() bool { return n.raft.LastIndex() > 0 }

// Leader returns the leader's id, or "" if it is not known.
func (n *Node) Leader() string {
	_, id := n.raft.LeaderWithID()
	return string(id)
}

// Slack returns how much longer than usual an answer should be awaited, because the
// metastore has lately been slow. It is 0 in a healthy cluster.
func (n *Node) Slack() time.Duration { return n.timing.timeout(time.Now()) - electionTimeout }

// Progress returns the current term and the index of the log's last entry.
func (n *Node) Progress() (term, index uint64) { return n.raft.CurrentTerm(), n.raft.LastIndex() }

// Committed returns the index of the last entry that this node knows a quorum to have.
func (n *Node) Committed() uint64 { return n.raft.CommitIndex() }

// Close stops the node. No other call may be in progress.
func (n *Node) Close() error {
	// Raft may never answer a future that its shutdown overtakes.
	within(2*electionTimeout, n.futures.Wait)
	shutdown := n.raft.Shutdown()
	_ = n.transport.Close()
	stopped := within(patience, func() {
		_ = shutdown.Error()
		n.stream.wait()
		n.maintaining.Wait()
	})
	if !stopped {
		// The log stays open, since a write to it may be what hangs.
		return fmt.Errorf("raft did not stop within %v", patience)
	}
	// What is unsaved only helps to check the peers, and is learned again.
	_ = n.log.save()
	return n.log.Close()
}

// within reports whether wait returned in time.
func within(limit time.Duration, wait func()) bool {
	done := make(chan struct{})
	go func() {
		defer close(done)
		wait()
	}()
	select {
	case <-done:
		return true
	case <-time.After(limit):
		return false
	}
}
