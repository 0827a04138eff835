package consensus

import (
	"context"
	"errors"
	"testing"

	"github.com/hashicorp/raft"

	"github.com/quire-mq/quire/internal/disk/disktest"
	"github.com/quire-mq/quire/internal/gen/metaapi"
)

var three = []string{"a", "b", "c"}

func answer(id string, term int64, end position) *metaapi.Greeting {
	return &metaapi.Greeting{ID: id, Term: term, LastTerm: end.term, LastIndex: end.index, Electable: true}
}

func wantIs(t *testing.T, what string, got, want error) {
	t.Helper()
	if !errors.Is(got, want) {
		t.Errorf("%s: got %v, want %v", what, got, want)
	}
}

func TestAStartingNodeKeepsThePromisesThatItMayHaveForgotten(t *testing.T) {
	g, short, long := guard{heard: map[string]bool{}}, position{4, 9}, position{4, 10}
	wantIs(t, "a vote before any answers", g.allowVote(9, long), errUnchecked)
	wantIs(t, "a leader before any answers", g.allowLeader(9), errUnchecked)

	g.comparePeers([]*metaapi.Greeting{answer("b", 5, long), answer("c", 4, short)}, three)
	wantIs(t, "a shorter log", g.allowVote(6, short), errBehindPeer)
	wantIs(t, "a term that it may have voted in", g.allowVote(5, long), errBehindPeer)
	wantIs(t, "a leader that it may have replaced", g.allowLeader(4), laterTermError(5))
	wantIs(t, "the longest log", g.allowVote(6, long), nil)

	g.comparePeers([]*metaapi.Greeting{answer("c", 6, short)}, three)
	wantIs(t, "the longest log that is still up", g.allowVote(6, short), nil)
}

func TestANodeInDoubtVotesOnlyOnceItHasAllOfTheLeadersLog(t *testing.T) {
	g := guard{heard: map[string]bool{}}
	g.doubt()
	g.comparePeers([]*metaapi.Greeting{answer("b", 4, position{4, 100})}, three)
	wantIs(t, "a leader, with one peer unheard", g.allowLeader(4), errUnchecked)
	g.comparePeers([]*metaapi.Greeting{answer("c", 4, position{4, 100})}, three)
	wantIs(t, "a leader", g.allowLeader(4), nil)

	// The leader has committed nothing that the node lacks, but counts it as holding entries up to 100.
	send := func(after, to uint64) {
		request := &raft.AppendEntriesRequest{Term: 4, PrevLogTerm: 4, PrevLogEntry: after, LeaderCommitIndex: 10}
		for index := after + 1; index <= to; index++ {
			request.Entries = append(request.Entries, &raft.Log{Term: 4, Index: index})
		}
		g.follow(request, position{4, int64(after)})
	}
	send(10, 10+batchEntries)
	send(10+batchEntries, 100)
	wantIs(t, "a vote before it has stored the last entries", g.allowVote(5, position{4, 100}), errDoubted)
	send(100, 100)
	wantIs(t, "a vote afterwards", g.allowVote(5, position{4, 100}), nil)
}

func TestANodeStopsRatherThanReplaceACommittedEntry(t *testing.T) {
	cfg, running := configOn(t, disktest.New(0))
	n := leadOn(t, cfg)
	term, last := n.Term(), n.LastIndex()
	err := n.allow(&raft.AppendEntriesRequest{Term: term + 1, Entries: []*raft.Log{{Index: last, Term: term + 1}}})
	wantIs(t, "the request", err, ErrRolledBack)
	wantIs(t, "the node", context.Cause(running), ErrRolledBack)
}
