// Package consensus replicates the state machine with Raft. It owns a metastore node's log and snapshots, and its Raft
// connections. propose.go has a command's path: from Propose, through the log, to the state machine.
//
// Raft knows a node only by the random id of its disk, which serves as its Raft address too. A Directory turns ids into
// network addresses, and a handshake makes sure that the right node has answered. So nodes may move freely, and a wiped
// node cannot act under its old id.
//
// Whatever is read from disk is checked first. A node whose log has lost its end, or is behind what its peers remember
// of it, does not vote until a leader has caught it up. Other damage, a failed write, or an entry that this release
// cannot read stops the node. No wait on Raft is unbounded.
package consensus

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/raft"

	"github.com/quire-mq/quire/internal/backoff"
	"github.com/quire-mq/quire/internal/node"
)

const (
	// electionTimeout is how long a follower waits for its leader before an election, and a leader for its quorum before
	// it steps down. Both wait longer if the cluster has lately been slow. The timeout also paces heartbeats, which are
	// much of what an idle cluster does.
	electionTimeout = 500 * time.Millisecond
	// commitNoticeTime is how long it may be before the followers of an idle leader are told what it has committed.
	commitNoticeTime = 300 * time.Millisecond
	// raftTimeout bounds one exchange with a peer, and one wait on Raft.
	raftTimeout = 5 * time.Second
	// batchEntries is the most entries that a leader sends at once. Followers rely on its being the same in every release.
	batchEntries = 64
	// saveInterval is how often a node saves what it has learned of its peers' progress.
	saveInterval = time.Second
)

// Config says where a node keeps its log and how it reaches its peers.
type Config struct {
	// Dir is the node's data directory.
	Dir       *node.Dir
	Directory *Directory
	// SnapshotEvery is the most entries between small snapshots, and the most that a snapshot leaves in the log. Both
	// are bounded in bytes too.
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

	// barrierTurn is held while a barrier is under way. It guards barrierPassed, the number of the latest to succeed.
	barrierTurn   chan struct{}
	barriersBegun atomic.Uint64
	barrierPassed uint64
}

// Open starts a node from what its directory holds. If the directory is empty, the node does nothing until it is
// bootstrapped or a leader adds it. Otherwise it takes no part in elections until ComparePeers is called.
func Open(cfg Config) (*Node, error) {
	timing := newTiming()
	log, snapshots, err := openStores(cfg, timing.answered)
	if err != nil {
		return nil, err
	}
	n := &Node{id: cfg.Dir.Identity.ID, log: log, barrierTurn: make(chan struct{}, 1)}
	n.replica = newReplica(cfg.Env.Capacity, cfg.Fail)
	n.stream = newStream(cfg.Directory, cfg.Env.Dial, n.Record)
	logger := newLogger(cfg.Logger)
	n.timing = timing
	n.rollback = newRollbackCheck(n.id, log, cfg.Logger)
	n.transport = newTransport(n.stream, n.timing, n.allow, logger)

	conf := raft.DefaultConfig()
	conf.LocalID = raft.ServerID(n.id)
	conf.HeartbeatTimeout, conf.ElectionTimeout = electionTimeout, electionTimeout
	conf.LeaderLeaseTimeout = electionTimeout
	if log.soleVoter {
		timing.suspendElections(conf)
	}
	// The log store chooses when to take a snapshot, and what to keep.
	conf.SnapshotThreshold, conf.TrailingLogs = math.MaxUint64, 0
	conf.MaxAppendEntries = batchEntries
	conf.CommitTimeout = commitNoticeTime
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

// maintain takes the snapshots that the log's size calls for, and saves what has been learned since the last write. It
// reports no errors: a failure has either stopped the node already, or is a shortage that may pass.
func (n *Node) maintain(ctx context.Context) {
	var pause backoff.Backoff
	for ctx.Err() == nil {
		next := time.Now().Add(backoff.UntilTick(saveInterval))
		select {
		case <-n.log.snapshotDue:
			if err := n.snapshot(ctx); err != nil {
				pause.Wait(ctx)
			}
		case <-time.After(time.Until(next)):
			// A timer that is late shows that the process is starved.
			n.timing.answered(next)
			_ = n.log.save()
			n.log.refillIfShort()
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
		case <-n.log.snapshotDue:
		default:
		}
		return err
	case <-ctx.Done():
		return ctx.Err()
	}
}

// Accept takes over a connection that a peer has opened for Raft. ctx bounds its handshake.
func (n *Node) Accept(ctx context.Context, conn net.Conn) { n.stream.answerHandshake(ctx, conn) }

// HasLog reports whether the node holds any of a log.
func (n *Node) HasLog() bool { return n.raft.LastIndex() > 0 }

// Leader returns the leader's id, or "" if it is not known.
func (n *Node) Leader() string {
	_, id := n.raft.LeaderWithID()
	return string(id)
}

// Slack returns how much longer than usual an answer should be awaited, because the metastore has lately been slow. It
// is 0 in a healthy cluster.
func (n *Node) Slack() time.Duration { return n.timing.timeout(time.Now()) - electionTimeout }

// Term returns the current Raft term.
func (n *Node) Term() uint64 { return n.raft.CurrentTerm() }

// LastIndex returns the index of the log's last entry.
func (n *Node) LastIndex() uint64 { return n.raft.LastIndex() }

// Committed returns the index of the last entry that this node knows a quorum to have.
func (n *Node) Committed() uint64 { return n.raft.CommitIndex() }

// Close stops the node. No other call may be in progress.
func (n *Node) Close() error {
	// Raft may never answer a future that is still pending when it shuts down.
	within(2*electionTimeout, n.futures.Wait)
	shutdown := n.raft.Shutdown()
	_ = n.transport.Close()
	stopped := within(raftTimeout, func() {
		_ = shutdown.Error()
		n.stream.serving.Wait()
		n.maintaining.Wait()
	})
	if !stopped {
		// The log stays open, since a write to it may be what hangs.
		return fmt.Errorf("raft did not stop within %v", raftTimeout)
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

// Lead calls lead each time this node becomes the leader, with a context that ends when it stops being so. It returns
// once ctx has ended and lead has returned.
func (n *Node) Lead(ctx context.Context, lead func(context.Context)) {
	for leading := false; ctx.Err() == nil; {
		term, end := context.WithCancel(ctx)
		var wg sync.WaitGroup
		if leading {
			wg.Go(func() { lead(term) })
		}
		select {
		case leading = <-n.raft.LeaderCh():
		case <-ctx.Done():
		}
		end()
		wg.Wait()
	}
}

// TransferLeadership tries, briefly, to make one of the given nodes the leader in this one's place.
func (n *Node) TransferLeadership(candidates []string) {
	ctx, cancel := context.WithTimeout(context.Background(), 2*(electionTimeout+n.Slack()))
	defer cancel()
	for _, id := range candidates {
		err := n.await(ctx, func() raft.Future {
			return n.raft.LeadershipTransferToServer(raft.ServerID(id), raft.ServerAddress(id))
		})
		if err == nil {
			return
		}
	}
}

// A Member is a node that the leader replicates to.
type Member struct {
	ID    string
	Voter bool
}

// Members returns the group as of this node's latest entry, committed or not.
func (n *Node) Members() []Member {
	// This future, unlike the others, is complete when it is returned.
	return membersOf(n.raft.GetConfiguration().Configuration())
}

func membersOf(group raft.Configuration) []Member {
	members := make([]Member, len(group.Servers))
	for i, s := range group.Servers {
		members[i] = Member{ID: string(s.ID), Voter: s.Suffrage == raft.Voter}
	}
	return members
}

func voters(members []Member) (ids []string) {
	for _, m := range members {
		if m.Voter {
			ids = append(ids, m.ID)
		}
	}
	return ids
}

// admitCandidate lets a candidate whose log is longer than this node's pass as a voter, since the rest of that log may
// make it one. The Raft dissertation requires that (section 4.1), but the library refuses such a candidate. So if the
// leader died before this node had heard of a promotion, a live majority might elect nobody. The library uses the
// header's id only for that check, and records a vote by the candidate's address.
func (n *Node) admitCandidate(candidate *raft.RPCHeader, end position) {
	running := n.transport.raft.Load()
	if _, own := n.log.current(); running == nil || !own.before(end) {
		return
	}
	if group := voters(membersOf(running.GetConfiguration().Configuration())); len(group) > 0 {
		candidate.ID = []byte(group[0])
	}
}

// Bootstrap begins a new group of voters. Only one of them may call it.
func (n *Node) Bootstrap(ctx context.Context, voters []string) error {
	group := raft.Configuration{Servers: servers(voters, raft.Voter)}
	if err := n.await(ctx, func() raft.Future { return n.raft.BootstrapCluster(group) }); err != nil {
		return err
	}
	n.timing.campaign(n.raft)
	return nil
}

// AddNonvoter adds a member without a vote. A voter that lacked the log could cost the group its quorum.
func (n *Node) AddNonvoter(ctx context.Context, id string) error {
	return n.await(ctx, func() raft.Future {
		return n.raft.AddNonvoter(raft.ServerID(id), raft.ServerAddress(id), 0, raftTimeout)
	})
}

// Promote gives a member a vote.
func (n *Node) Promote(ctx context.Context, id string) error {
	return n.await(ctx, func() raft.Future {
		return n.raft.AddVoter(raft.ServerID(id), raft.ServerAddress(id), 0, raftTimeout)
	})
}

// Remove removes a member.
func (n *Node) Remove(ctx context.Context, id string) error {
	return n.await(ctx, func() raft.Future { return n.raft.RemoveServer(raft.ServerID(id), 0, raftTimeout) })
}

func servers(ids []string, suffrage raft.ServerSuffrage) []raft.Server {
	servers := make([]raft.Server, len(ids))
	for i, id := range ids {
		servers[i] = raft.Server{ID: raft.ServerID(id), Address: raft.ServerAddress(id), Suffrage: suffrage}
	}
	return servers
}

// A logger passes Raft's log to slog. Elections and absent peers are part of normal life, and the node reports on them
// itself, so most of it is for debugging.
type logger struct {
	hclog.Logger
	out *slog.Logger
}

func newLogger(out *slog.Logger) logger { return logger{hclog.NewNullLogger(), out} }

func (l logger) Info(msg string, args ...any) { l.log(slog.LevelDebug, msg, args) }
func (l logger) Warn(msg string, args ...any) { l.log(slog.LevelDebug, msg, args) }

func (l logger) Error(msg string, args ...any) {
	level := slog.LevelWarn
	switch msg {
	case "failed to make requestVote RPC", "failed to appendEntries to", "failed to heartbeat to",
		"failed to decode incoming command", "failed to flush response", "failed to accept connection",
		"peer has newer term, stopping replication", "failed to get log",
		"failed to commit logs", "failed to append to logs", "failed to persist vote":
		level = slog.LevelDebug
	case "failed to take snapshot":
		if slices.ContainsFunc(args, isTransient) {
			level = slog.LevelDebug
		}
	}
	l.log(level, msg, args)
}

// isTransient reports whether a logged value is an error that says only "not now".
func isTransient(value any) bool {
	err, _ := value.(error)
	return errors.Is(err, raft.ErrNothingNewToSnapshot) || errors.Is(err, raft.ErrLeadershipTransferInProgress) ||
		errors.Is(err, raft.ErrRaftShutdown)
}

func (l logger) With(args ...any) hclog.Logger { return newLogger(l.out.With(args...)) }

func (l logger) log(level slog.Level, msg string, args []any) {
	ctx := context.Background()
	if !l.out.Enabled(ctx, level) {
		return
	}
	// Values become text here, since some are Raft's live structures.
	attrs := make([]slog.Attr, 0, len(args)/2)
	for i := 0; i+1 < len(args); i += 2 {
		value := fmt.Sprint(args[i+1])
		if f, ok := args[i+1].(hclog.Format); ok {
			value = fmt.Sprintf(fmt.Sprint(f[0]), f[1:]...)
		}
		attrs = append(attrs, slog.String(fmt.Sprint(args[i]), value))
	}
	l.out.LogAttrs(ctx, level, "raft: "+msg, attrs...)
}
