package control

import (
	"slices"
	"time"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/metastore/internal/consensus"
)

// brokerMemory is how long a dead broker's record is kept. Its id names a
// process, which will most likely never return.
const brokerMemory = time.Minute

// A move is one change to the Raft group. At most one of its ids is set.
type move struct{ dismiss, admit, promote string }

// nextMove takes in metastore nodes that heartbeat but are not members. A
// newcomer's dead namesake goes first, which costs nothing since it casts no vote.
func nextMove(s *meta.State, members []consensus.Member, live *liveness, now time.Time) move {
	for _, m := range members {
		if !m.Voter && live.caughtUp(m.ID) {
			return move{promote: m.ID}
		}
	}
	for _, n := range s.Nodes(metaapi.Role_METASTORE) {
		if !n.Live || !live.present(n.ID) || isMember(members, n.ID) {
			continue
		}
		switch id, dead := predecessor(s, members, n.Name, live, now); {
		case id == "":
			return move{admit: n.ID}
		case dead:
			return move{dismiss: id}
		}
	}
	return move{}
}

// predecessor returns the member whose place a newcomer would take, if any. One
// that was wiped before its first heartbeat has no record, and so may have any name.
func predecessor(s *meta.State, members []consensus.Member, name string, live *liveness, now time.Time) (id string, dead bool) {
	for _, m := range members {
		switch record := s.Node(m.ID); {
		case record == nil:
			id, dead = m.ID, live.silence(m.ID, now) >= silenceLimit
		case record.Name == name:
			return m.ID, !record.Live
		}
	}
	return id, dead
}

func isMember(members []consensus.Member, id string) bool {
	return slices.ContainsFunc(members, func(m consensus.Member) bool { return m.ID == id })
}

// obsolete returns the dead nodes whose records serve no purpose. A bookie's
// always does, since its disk may come back.
func obsolete(s *meta.State, members []consensus.Member, live *liveness, now time.Time) []string {
	var ids []string
	for _, n := range s.Nodes(metaapi.Role_BROKER) {
		if !n.Live && (live.succeeded(n) || live.silence(n.ID, now) >= brokerMemory) {
			ids = append(ids, n.ID)
		}
	}
	for _, n := range s.Nodes(metaapi.Role_METASTORE) {
		if !n.Live && !isMember(members, n.ID) {
			ids = append(ids, n.ID)
		}
	}
	return ids
}
