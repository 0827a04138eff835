package consensus

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"time"

	"github.com/hashicorp/raft"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/node"
)

// ErrGoneBack matches the error of a node that has found the metastore to lack confirmed changes.
var ErrGoneBack = errors.New("the metastore has gone back in time")

func lossError(evidence string) error { return fmt.Errorf("%w: %s", ErrGoneBack, evidence) }

// A rollbackCheck finds out whether this node's disk has gone back in time, and keeps the
// guard that limits the node meanwhile. Each node counts its writes, and the others remember the count.
type rollbackCheck struct {
	id, process string
	started     time.Time
	log         *logStore
	logger      *slog.Logger

	mu    sync.Mutex
	guard guard
	// inherited is the count of writes that earlier processes can account for.
	inherited int64
}

func newRollbackCheck(id string, log *logStore, logger *slog.Logger) *rollbackCheck {
	state, _ := log.current()
	c := &rollbackCheck{
		id: id, process: node.NewID(), started: time.Now(), log: log, logger: logger,
		guard: guard{heard: make(map[string]bool)}, inherited: state.Writes,
	}
	if state.Doubt != "" {
		c.doubt(state.Doubt)
	}
	return c
}

// doubt needs no write of its own. The next write carries it, and until then the evidence stands.
func (c *rollbackCheck) doubt(reason string) {
	c.logger.Warn("this metastore node's log is not whole; it will not vote until a leader has caught it up",
		"reason", reason)
	c.guard.doubt()
	c.log.amend(func(state *metaapi.LogState) { state.Doubt = reason })
}

// ask puts a question to the guard.
func (c *rollbackCheck) ask(question func(*guard) error) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	return question(&c.guard)
}

// follow returns nil if a leader's request may go to Raft, and sees whether the node has been caught up.
func (c *rollbackCheck) follow(request *raft.AppendEntriesRequest) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	err := c.guard.allowLeader(request.Term)
	if err != nil || c.guard.proven {
		return err
	}
	state, end := c.log.current()
	if int64(request.Term) >= state.Term {
		c.guard.follow(request, end)
	}
	if c.guard.proven && state.Doubt != "" {
		c.logger.Info("the leader has caught this metastore node up, and it votes again")
		c.log.amend(func(state *metaapi.LogState) { state.Doubt = "" })
	}
	return nil
}

// Proven reports whether the node has led, or been caught up by a leader, since it started or was last in doubt.
// Until then it must be given rounds of answers by Survey.
func (n *Node) Proven() bool {
	c := n.rollback
	c.mu.Lock()
	defer c.mu.Unlock()
	if n.raft.State() == raft.Leader && !c.guard.doubted {
		c.guard.proven = true
	}
	n.standIfAllowed()
	return c.guard.proven
}

// standIfAllowed ends the hold on a node that started as the only voter, once the guard allows. The
// group may have grown since its directory was copied. The caller holds the guard's lock.
func (n *Node) standIfAllowed() {
	if _, end := n.log.current(); n.rollback.guard.allowElection(end) == nil {
		n.timing.release(n.raft)
	}
}

// Doubt says why the node's log may lack what it has acknowledged, or is empty.
func (n *Node) Doubt() string {
	state, _ := n.log.current()
	return state.Doubt
}

// Describe adds to this node's greeting what its peers check their own logs against.
func (n *Node) Describe(self *metaapi.Greeting) {
	state, end := n.log.current()
	self.Process, self.UptimeMs = n.rollback.process, time.Since(n.rollback.started).Milliseconds()
	self.Term, self.LastTerm, self.LastIndex = state.Term, end.term, end.index
	self.Electable = state.Doubt == "" && slices.Contains(voters(n.Members()), n.id)
	self.Progress = n.DiskProgress()
}

// Survey takes in one round of answers from the other nodes of this cluster that hold a log.
func (n *Node) Survey(answers []*metaapi.Greeting) {
	for _, peer := range answers {
		n.Learn(peer.Progress...)
	}
	group := voters(n.Members())
	n.rollback.mu.Lock()
	defer n.rollback.mu.Unlock()
	n.rollback.guard.survey(answers, group)
	n.standIfAllowed()
}

// DiskProgress returns how far this node's disk has got, and then how far it has seen the others get.
func (n *Node) DiskProgress() []*metaapi.DiskProgress {
	state, _ := n.log.current()
	own := &metaapi.DiskProgress{Node: n.id, Process: n.rollback.process, Writes: state.Writes}
	return append([]*metaapi.DiskProgress{own}, state.Peers...)
}

// Learn remembers how far the other members have got, and checks what is said of this one.
func (n *Node) Learn(reports ...*metaapi.DiskProgress) {
	members := n.Members()
	n.log.amend(func(state *metaapi.LogState) {
		all := slices.Concat(state.Peers, reports)
		state.Peers = nil
		for _, m := range members {
			of := slices.DeleteFunc(slices.Clone(all), func(p *metaapi.DiskProgress) bool { return p.Node != m.ID })
			if m.ID != n.id && len(of) > 0 {
				state.Peers = append(state.Peers, slices.MaxFunc(of, byWrites))
			}
		}
	})

	c := n.rollback
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, p := range reports {
		// Nobody could catch a leader up. If it lacks anything, the brokers and bookies will tell.
		if p.Node != n.id || p.Process == c.process || p.Writes <= c.inherited || n.raft.State() == raft.Leader {
			continue
		}
		c.doubt(fmt.Sprintf("its directory is an old copy: it had made %d writes, and its peers have seen it make %d",
			c.inherited, p.Writes))
		c.inherited = p.Writes
		n.log.amend(func(state *metaapi.LogState) { state.Writes = max(state.Writes, p.Writes) })
	}
}

func byWrites(a, b *metaapi.DiskProgress) int { return cmp.Compare(a.Writes, b.Writes) }

// Abandon stops the node for good, because the metastore has lost changes that it had confirmed.
// If it went on, it would issue their numbers again. Its directory can still be restored from.
func (n *Node) Abandon(evidence string) {
	n.log.amend(func(state *metaapi.LogState) { state.Loss = evidence })
	n.log.fail(lossError(evidence))
	// If this fails, the evidence will be found again.
	_ = n.log.save()
}

// admit returns nil if a peer's request may go to Raft, or this node's request for a vote to a peer.
func (n *Node) admit(request any) error {
	switch r := request.(type) {
	case *raft.AppendEntriesRequest:
		running := n.transport.raft.Load()
		if running != nil && r.Term >= running.CurrentTerm() && n.log.contradicts(r.Entries, running.CommitIndex()) {
			n.Abandon("its leader lacks entries that this node knows to be committed")
			return ErrGoneBack
		}
		err := n.rollback.follow(r)
		if running != nil && running.AppliedIndex() >= r.PrevLogEntry && n.log.followsSnapshot(r) {
			// The snapshot is the match that Raft looks for. But Raft looks in the log, where an entry that the
			// snapshot contradicts would make it refuse the request, and the leader send the snapshot for ever.
			r.PrevLogTerm, r.PrevLogEntry = 0, 0
		}
		return err
	case *raft.InstallSnapshotRequest:
		return n.rollback.ask(func(g *guard) error { return g.allowLeader(r.Term) })
	case *raft.RequestPreVoteRequest:
		end := position{int64(r.LastLogTerm), int64(r.LastLogIndex)}
		return n.rollback.ask(func(g *guard) error { return g.allowElection(end) })
	case *raft.RequestVoteRequest:
		end := position{int64(r.LastLogTerm), int64(r.LastLogIndex)}
		return n.rollback.ask(func(g *guard) error { return g.allowVote(r.Term, end) })
	}
	// What is left is a leader's request that this node stand at once.
	_, end := n.log.current()
	return n.rollback.ask(func(g *guard) error { return g.allowElection(end) })
}
