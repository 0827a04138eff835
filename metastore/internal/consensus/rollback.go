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

// ErrRolledBack matches the error of a node that has found the metastore to lack confirmed changes.
var ErrRolledBack = errors.New("the metastore has gone back in time")

func lossError(evidence string) error { return fmt.Errorf("%w: %s", ErrRolledBack, evidence) }

// A rollbackCheck finds out whether this node's disk has gone back in time, and holds the guard that limits the node
// meanwhile. Each node counts its writes, and the others remember the count.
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

// doubt records that the log may lack something. It writes nothing: the next write carries the doubt, and a restart
// before then finds the same evidence.
func (c *rollbackCheck) doubt(reason string) {
	c.logger.Warn("this metastore node's log is not whole; it will not vote until a leader has caught it up",
		"reason", reason)
	c.guard.doubt()
	c.log.updateState(func(state *metaapi.LogState) { state.Doubt = reason })
}

// ask calls a function of the guard, under the lock.
func (c *rollbackCheck) ask(question func(*guard) error) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	return question(&c.guard)
}

// follow returns nil if a leader's request may go to Raft, and ends the doubt once the node has been caught up.
func (c *rollbackCheck) follow(request *raft.AppendEntriesRequest) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	err := c.guard.allowLeader(request.Term)
	if err != nil || c.guard.verified {
		return err
	}
	state, end := c.log.current()
	if int64(request.Term) >= state.Term {
		c.guard.follow(request, end)
	}
	if c.guard.verified && state.Doubt != "" {
		c.logger.Info("the leader has caught this metastore node up, and it votes again")
		c.log.updateState(func(state *metaapi.LogState) { state.Doubt = "" })
	}
	return nil
}

// Verified reports whether the node has led, or been caught up by a leader, since it started or was last in doubt.
// Until then its peers' greetings must be given to ComparePeers regularly.
func (n *Node) Verified() bool {
	c := n.rollback
	c.mu.Lock()
	defer c.mu.Unlock()
	if n.raft.State() == raft.Leader && !c.guard.doubted {
		c.guard.verified = true
	}
	n.campaignIfAllowed()
	return c.guard.verified
}

// campaignIfAllowed resumes the elections of a node that started as the only voter, once the guard allows. The group
// may have grown since its directory was copied. The caller holds the guard's lock.
func (n *Node) campaignIfAllowed() {
	if _, end := n.log.current(); n.rollback.guard.allowElection(end) == nil {
		n.timing.resumeElections(n.raft)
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

// ComparePeers takes in one round of answers from the other nodes of this cluster that hold a log.
func (n *Node) ComparePeers(answers []*metaapi.Greeting) {
	for _, peer := range answers {
		n.NoteProgress(peer.Progress...)
	}
	group := voters(n.Members())
	n.rollback.mu.Lock()
	defer n.rollback.mu.Unlock()
	n.rollback.guard.comparePeers(answers, group)
	n.campaignIfAllowed()
}

// DiskProgress returns how far this node's disk has got, and then how far it has seen the others get.
func (n *Node) DiskProgress() []*metaapi.DiskProgress {
	state, _ := n.log.current()
	own := &metaapi.DiskProgress{Node: n.id, Process: n.rollback.process, Writes: state.Writes}
	return append([]*metaapi.DiskProgress{own}, state.Peers...)
}

// NoteProgress remembers how far the other members have got, and checks what is said of this one.
func (n *Node) NoteProgress(reports ...*metaapi.DiskProgress) {
	members := n.Members()
	n.log.updateState(func(state *metaapi.LogState) {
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
		// A leader has nobody to catch it up. If it lacks anything, the brokers' and bookies' heartbeats will show that.
		if p.Node != n.id || p.Process == c.process || p.Writes <= c.inherited || n.raft.State() == raft.Leader {
			continue
		}
		c.doubt(fmt.Sprintf("its directory is an old copy: it had made %d writes, and its peers have seen it make %d",
			c.inherited, p.Writes))
		c.inherited = p.Writes
		n.log.updateState(func(state *metaapi.LogState) { state.Writes = max(state.Writes, p.Writes) })
	}
}

func byWrites(a, b *metaapi.DiskProgress) int { return cmp.Compare(a.Writes, b.Writes) }

// HaltOnLoss stops the node for good, because the metastore has lost changes that it had confirmed. If it went on, it
// would issue their numbers again. Its directory can still be restored from.
func (n *Node) HaltOnLoss(evidence string) {
	n.log.updateState(func(state *metaapi.LogState) { state.Loss = evidence })
	n.log.fail(lossError(evidence))
	// If this fails, the evidence will be found again.
	_ = n.log.save()
}

// allow returns nil if a peer's request may go to Raft, or if this node's request for a vote may go to a peer. It
// amends the requests that Raft's library would wrongly refuse.
func (n *Node) allow(request any) error {
	switch r := request.(type) {
	case *raft.AppendEntriesRequest:
		running := n.transport.raft.Load()
		if running != nil && r.Term >= running.CurrentTerm() && n.log.contradicts(r.Entries, running.CommitIndex()) {
			n.HaltOnLoss("its leader lacks entries that this node knows to be committed")
			return ErrRolledBack
		}
		err := n.rollback.follow(r)
		if running != nil && running.AppliedIndex() >= r.PrevLogEntry && n.log.followsSnapshot(r) {
			// The snapshot is the match that Raft looks for. But Raft looks in the log, where an entry that the snapshot
			// contradicts would make it refuse the request, and the leader send the snapshot for ever.
			r.PrevLogTerm, r.PrevLogEntry = 0, 0
		}
		return err
	case *raft.InstallSnapshotRequest:
		return n.rollback.ask(func(g *guard) error { return g.allowLeader(r.Term) })
	case *raft.RequestPreVoteRequest:
		end := position{int64(r.LastLogTerm), int64(r.LastLogIndex)}
		n.admitCandidate(&r.RPCHeader, end)
		return n.rollback.ask(func(g *guard) error { return g.allowElection(end) })
	case *raft.RequestVoteRequest:
		end := position{int64(r.LastLogTerm), int64(r.LastLogIndex)}
		n.admitCandidate(&r.RPCHeader, end)
		return n.rollback.ask(func(g *guard) error { return g.allowVote(r.Term, end) })
	}
	// The only other request is a leader's that this node campaign at once.
	_, end := n.log.current()
	return n.rollback.ask(func(g *guard) error { return g.allowElection(end) })
}

var (
	errUnchecked  = errors.New("this node has yet to compare its log with those of its peers")
	errDoubted    = errors.New("this node's log may lack what it has acknowledged")
	errBehindPeer = errors.New("another node has a later term or a longer log")
)

// A laterTermError refuses a leader because a peer is in this later term.
type laterTermError uint64

func (e laterTermError) Error() string { return fmt.Sprintf("another node is in term %d", uint64(e)) }

// A guard keeps a node that has just started from breaking promises that its disk may have forgotten: a disk that was
// put back from a snapshot looks undamaged. It does no I/O.
//
// Every node first hears from the peers that are up. Until a leader has caught it up, it then helps to elect only a log
// that is as long as any of theirs, in a term that is later than theirs. A node in doubt is known to have forgotten
// something, and helps to elect nobody.
type guard struct {
	// verified is set once the node has led or been caught up. The guard then allows everything.
	verified bool
	doubted  bool
	// checked is set once enough peers have been asked.
	checked bool
	// heard holds the peers that have answered since the node started, and term is the highest in their first answers. Any
	// term that the node has forgotten is at most that, if its candidate has answered.
	heard map[string]bool
	term  int64
	// longest is the end of the longest log among the peers that could now be elected.
	longest position
	// target is where the leader's log has been seen to end.
	target position
}

func (g *guard) doubt() {
	g.verified, g.doubted, g.checked = false, true, false
	g.target = position{}
}

// comparePeers takes in one round of answers from the other nodes of the cluster.
func (g *guard) comparePeers(answers []*metaapi.Greeting, voters []string) {
	g.longest = position{}
	for _, peer := range answers {
		if !g.heard[peer.ID] {
			g.heard[peer.ID] = true
			g.term = max(g.term, peer.Term)
		}
		end := position{peer.LastTerm, peer.LastIndex}
		if peer.Electable && slices.Contains(voters, peer.ID) && g.longest.before(end) {
			g.longest = end
		}
	}
	// This many peers include a member of every majority that the node was part of. With fewer, a node in doubt could
	// follow a leader that it has helped to replace.
	majority := len(voters)/2 + 1
	g.checked = !g.doubted || len(g.heard) > len(voters)-majority
}

// allowElection returns nil if the node may give or ask for a vote for a log that ends at the given position.
func (g *guard) allowElection(end position) error {
	switch {
	case g.verified:
		return nil
	case g.doubted:
		return errDoubted
	case !g.checked:
		return errUnchecked
	case end.before(g.longest):
		return errBehindPeer
	}
	return nil
}

// allowVote is allowElection for a real vote, which unlike a pre-vote is a promise for its term.
func (g *guard) allowVote(term uint64, end position) error {
	if !g.verified && int64(term) <= g.term {
		return errBehindPeer
	}
	return g.allowElection(end)
}

// allowLeader returns nil if the node may follow the leader of a term.
func (g *guard) allowLeader(term uint64) error {
	switch {
	case g.verified:
		return nil
	case !g.checked:
		return errUnchecked
	case int64(term) < g.term:
		return laterTermError(g.term)
	}
	return nil
}

// follow takes in a request that has been allowed, when the node's log ends at the given position.
//
// A request that is not full reaches the end of the leader's log. That is past all that is committed, and all that this
// leader believes the node to hold, which it counts towards its quorum.
func (g *guard) follow(request *raft.AppendEntriesRequest, end position) {
	if g.target != (position{}) && !end.before(g.target) {
		g.verified, g.doubted = true, false
	}
	last := position{int64(request.PrevLogTerm), int64(request.PrevLogEntry)}
	if n := len(request.Entries); n > 0 {
		last = position{int64(request.Entries[n-1].Term), int64(request.Entries[n-1].Index)}
	}
	if len(request.Entries) < batchEntries && last.term == int64(request.Term) && g.target.term < last.term {
		g.target = last
	}
}
