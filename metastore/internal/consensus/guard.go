package consensus

import (
	"errors"
	"fmt"
	"slices"

	"github.com/hashicorp/raft"

	"github.com/quire-mq/quire/internal/gen/metaapi"
)

var (
	errUnchecked = errors.New("this node has yet to compare its log with those of its peers")
	errDoubted   = errors.New("this node's log may lack what it has acknowledged")
	errOutdone   = errors.New("another node has a later term or a longer log")
)

// A laterTermError refuses a leader because a peer is in this later term.
type laterTermError uint64

func (e laterTermError) Error() string { return fmt.Sprintf("another node is in term %d", uint64(e)) }

// A guard keeps a node that has just started from breaking promises that its disk may have
// forgotten: a disk that was put back from a snapshot looks sound. It does no I/O.
//
// Every node first hears from the peers that are up. Until a leader has caught it up, it then
// helps to elect only a log that is as long as any of theirs, in a term that is later than theirs.
// A node in doubt is known to have forgotten something, and helps to elect nobody.
type guard struct {
	// proven is set once the node has led or been caught up. The guard then allows everything.
	proven  bool
	doubted bool
	// checked is set once enough peers have been asked.
	checked bool
	// heard holds the peers that have answered since the node started, and term is the highest in
	// their first answers. Any term that the node has forgotten is at most that, if its candidate has answered.
	heard map[string]bool
	term  int64
	// longest is the end of the longest log among the peers that could now be elected.
	longest position
	// target is where the leader's log has been seen to end.
	target position
}

// doubt notes that the node is known to have forgotten something.
func (g *guard) doubt() {
	g.proven, g.doubted, g.checked, g.target = false, true, false, position{}
}

// survey takes in one round of answers from the other nodes of the cluster.
func (g *guard) survey(answers []*metaapi.Greeting, voters []string) {
	g.longest = position{}
	for _, peer := range answers {
		if !g.heard[peer.ID] {
			g.heard[peer.ID], g.term = true, max(g.term, peer.Term)
		}
		end := position{peer.LastTerm, peer.LastIndex}
		if peer.Electable && slices.Contains(voters, peer.ID) && g.longest.before(end) {
			g.longest = end
		}
	}
	// Every majority that the node was part of has another member among so many. Without
	// them, a node in doubt could follow a leader that it has helped to replace.
	majority := len(voters)/2 + 1
	g.checked = !g.doubted || len(g.heard) > len(voters)-majority
}

// allowElection returns nil if the node may give or ask for a vote for a log that ends at the given position.
func (g *guard) allowElection(end position) error {
	switch {
	case g.proven:
		return nil
	case g.doubted:
		return errDoubted
	case !g.checked:
		return errUnchecked
	case end.before(g.longest):
		return errOutdone
	}
	return nil
}

// allowVote is allowElection for a vote that counts, as a pre-vote does not.
func (g *guard) allowVote(term uint64, end position) error {
	if !g.proven && int64(term) <= g.term {
		return errOutdone
	}
	return g.allowElection(end)
}

// allowLeader returns nil if the node may follow the leader of a term.
func (g *guard) allowLeader(term uint64) error {
	switch {
	case g.proven:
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
// A request that is not full reaches the end of the leader's log. That is past all that is committed,
// and all that this leader believes the node to hold, which it counts towards its quorum.
func (g *guard) follow(request *raft.AppendEntriesRequest, end position) {
	if g.target != (position{}) && !end.before(g.target) {
		g.proven, g.doubted = true, false
	}
	last := position{int64(request.PrevLogTerm), int64(request.PrevLogEntry)}
	if n := len(request.Entries); n > 0 {
		last = position{int64(request.Entries[n-1].Term), int64(request.Entries[n-1].Index)}
	}
	if len(request.Entries) < batchEntries && last.term == int64(request.Term) && g.target.term < last.term {
		g.target = last
	}
}
