package control

import (
	"fmt"
	"slices"
	"time"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/metastore/internal/consensus"
	"github.com/quire-mq/quire/metastore/internal/machine"
)

// brokerMemory is how long a dead broker's record is kept. Its id names a
// process, which will most likely never return.
const brokerMemory = time.Minute

// A move is one change to the Raft group. At most one of its ids is set.
type move struct{ dismiss, admit, promote string }

// nextMove lets go of members that are forgotten or draining, and takes in
// metastore nodes that heartbeat but are not members. A newcomer's dead namesake
// goes first, which costs nothing since it casts no vote.
func nextMove(s *meta.State, members []consensus.Member, live *liveness, now time.Time) move {
	if id := departing(s, members, live); id != "" {
		return move{dismiss: id}
	}
	for _, m := range members {
		if !m.Voter && live.caughtUp(m.ID) {
			return move{promote: m.ID}
		}
	}
	for _, n := range s.Nodes(metaapi.Role_METASTORE) {
		if !n.Live || n.Draining || !live.present(n.ID) || isMember(members, n.ID) {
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

// departing returns a member that is to go and can be spared, if any. Absent ones
// go first, so that no group on the way is worse off than the last.
func departing(s *meta.State, members []consensus.Member, live *liveness) (id string) {
	for _, m := range members {
		switch {
		case machine.Forgotten(s, m.ID):
			return m.ID
		case !draining(s, m.ID) || indispensable(s, members, m.ID, live) != "":
		case id == "" || !live.present(m.ID):
			id = m.ID
		}
	}
	return id
}

func draining(s *meta.State, id string) bool { return s.Node(id) != nil && s.Node(id).Draining }

// indispensable says why the voters that are staying cannot do without a node, or "" if they can.
func indispensable(s *meta.State, members []consensus.Member, id string, live *liveness) string {
	if !slices.Contains(members, consensus.Member{ID: id, Voter: true}) {
		return ""
	}
	rest, up := 0, 0
	for _, m := range members {
		if m.Voter && m.ID != id && !draining(s, m.ID) {
			rest++
			if n := s.Node(m.ID); n != nil && n.Live && live.present(m.ID) {
				up++
			}
		}
	}
	switch {
	case rest == 0:
		return "it is the metastore's last voter; have another node join first"
	case up <= rest/2:
		return fmt.Sprintf("the voters that remain would lack a live majority (%d of %d)", up, rest)
	}
	return ""
}

// predecessor returns the member whose place a newcomer would take, if any. One
// that was wiped before its first heartbeat has no record, and so may have any name.
func predecessor(s *meta.State, members []consensus.Member, name string, live *liveness, now time.Time) (id string, dead bool) {
	for _, m := range members {
		switch record := s.Node(m.ID); {
		case record == nil:
			id, dead = m.ID, live.silence(m.ID, now) >= live.speedup.Shorten(silenceLimit)
		case record.Name == name:
			return m.ID, !record.Live
		}
	}
	return id, dead
}

// obsolete returns the dead brokers and metastore nodes whose records serve no purpose.
func obsolete(s *meta.State, members []consensus.Member, live *liveness, now time.Time) []string {
	var ids []string
	for _, n := range s.Nodes(metaapi.Role_BROKER) {
		if !n.Live && (n.Draining || live.succeeded(n) || live.silence(n.ID, now) >= brokerMemory) {
			ids = append(ids, n.ID)
		}
	}
	for _, n := range s.Nodes(metaapi.Role_METASTORE) {
		if !n.Live && !isMember(members, n.ID) {
			ids = append(ids, n.ID)
		}
	}
	return slices.DeleteFunc(ids, func(id string) bool { return live.watched(id, now) })
}
