package control

import (
	"context"
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/node"
	"github.com/quire-mq/quire/metastore/internal/consensus"
	"github.com/quire-mq/quire/metastore/internal/machine"
)

// deadBrokerTime is how long a dead broker's record is kept. Its id names a process, which will most likely never
// return.
const deadBrokerTime = time.Minute

// membership keeps the Raft group's members, the records of nodes and the cluster's format up to date.
type membership struct {
	*leader
	// version is a version of the metadata that came after the last change to the Raft group, or versionPending until
	// there is one. A node that has applied it has the change. The leader's lock guards it.
	version int64
}

const versionPending = math.MaxInt64

// reconfigure makes the next change to the Raft group, if one is due.
func (m *membership) reconfigure(ctx context.Context) error {
	var next groupChange
	var pending bool
	m.view(func(v view) {
		pending = m.version == versionPending
		if next = nextGroupChange(v); next != (groupChange{}) {
			m.version = versionPending
		}
	})
	switch {
	case next.remove == m.cfg.Self:
		// The next leader removes this node.
		m.TransferLeadership()
	case next.remove != "":
		m.cfg.Logger.Info("removing a metastore node that is drained, forgotten or replaced", "id", next.remove)
		return m.raft.Remove(ctx, next.remove)
	case next.add != "":
		m.cfg.Logger.Info("adding a new metastore node", "id", next.add)
		return m.raft.AddNonvoter(ctx, next.add)
	case next.promote != "":
		m.cfg.Logger.Info("a new metastore node has caught up, and now votes", "id", next.promote)
		return m.raft.Promote(ctx, next.promote)
	case pending:
		if err := m.propose(ctx, &metaapi.Command{BumpVersion: &metaapi.BumpVersion{}}); err != nil {
			return err
		}
		m.view(func(v view) { m.version = v.Version() })
	}
	return nil
}

// TransferLeadership tries, briefly, to make another connected voter the leader.
func (l *leader) TransferLeadership() {
	var candidates []string
	l.view(func(v view) {
		for _, m := range v.members {
			if m.Voter && m.ID != v.self && v.live.Connected(m.ID) && !v.isDraining(m.ID) {
				candidates = append(candidates, m.ID)
			}
		}
	})
	l.raft.TransferLeadership(candidates)
}

// A groupChange is one change to the Raft group. At most one of its ids is set.
type groupChange struct{ remove, add, promote string }

// nextGroupChange removes members that are forgotten or draining, and adds metastore nodes that send heartbeats but are
// not members. A dead member with the new node's name goes first, which costs nothing since it casts no vote.
func nextGroupChange(v view) groupChange {
	if id := nextToRemove(v); id != "" {
		return groupChange{remove: id}
	}
	for _, m := range v.members {
		if !m.Voter && v.live.CaughtUp(m.ID) {
			return groupChange{promote: m.ID}
		}
	}
	for _, n := range v.Nodes(metaapi.Role_METASTORE) {
		if !n.Live || n.Draining || !v.live.Connected(n.ID) || v.isMember(n.ID) {
			continue
		}
		switch id, dead := predecessor(v, n.Name); {
		case id == "":
			return groupChange{add: n.ID}
		case dead:
			return groupChange{remove: id}
		}
	}
	return groupChange{}
}

// nextToRemove returns a member that is to go and can be spared, if any. Those that are not connected go first, so that
// no group on the way is worse off than the last.
func nextToRemove(v view) (id string) {
	for _, m := range v.members {
		switch {
		case machine.Forgotten(v.State, m.ID):
			return m.ID
		case !v.isDraining(m.ID) || whyNeeded(v, m.ID) != "":
		case id == "" || !v.live.Connected(m.ID):
			id = m.ID
		}
	}
	return id
}

// whyNeeded says why the voters that are staying cannot do without a node, or returns "" if they can.
func whyNeeded(v view, id string) string {
	if !v.isVoter(id) {
		return ""
	}
	rest, up := 0, 0
	for _, m := range v.members {
		if m.Voter && m.ID != id && !v.isDraining(m.ID) {
			rest++
			if n := v.Node(m.ID); n != nil && n.Live && v.live.Connected(m.ID) {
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

// predecessor returns the member whose place a new node would take, if any. A member that was wiped before its first
// heartbeat has no record, and so may have any name.
func predecessor(v view, name string) (id string, dead bool) {
	for _, m := range v.members {
		switch record := v.Node(m.ID); {
		case record == nil:
			id, dead = m.ID, v.live.TimedOut(m.ID, v.now)
		case record.Name == name:
			return m.ID, !record.Live
		}
	}
	return id, dead
}

func (v view) isMember(id string) bool {
	return slices.ContainsFunc(v.members, func(m consensus.Member) bool { return m.ID == id })
}

func (v view) isVoter(id string) bool {
	return slices.Contains(v.members, consensus.Member{ID: id, Voter: true})
}

func (v view) isDraining(id string) bool { return v.Node(id) != nil && v.Node(id).Draining }

// prune removes the records of dead nodes that serve no purpose.
func (m *membership) prune(ctx context.Context) error {
	var commands []*metaapi.Command
	m.view(func(v view) {
		for _, id := range obsoleteNodes(v) {
			commands = append(commands, &metaapi.Command{RemoveNode: &metaapi.RemoveNode{Node: id}})
		}
	})
	return m.propose(ctx, commands...)
}

// obsoleteNodes returns brokers and metastore nodes only. A bookie's record is for repair to remove.
func obsoleteNodes(v view) (ids []string) {
	for _, n := range v.Nodes(metaapi.Role_BROKER) {
		// To remove an owner would release all its orphans in one entry.
		if n.Live || v.Owned(n.ID) > 0 {
			continue
		}
		if n.Draining || v.live.Replaced(n) || v.live.Silence(n.ID, v.now) >= deadBrokerTime {
			ids = append(ids, n.ID)
		}
	}
	for _, n := range v.Nodes(metaapi.Role_METASTORE) {
		if !n.Live && !v.isMember(n.ID) {
			ids = append(ids, n.ID)
		}
	}
	return slices.DeleteFunc(ids, func(id string) bool { return v.live.DrainPolled(id, v.now) })
}

// upgrade raises the cluster's format to this release's, once every node supports it.
func (m *membership) upgrade(ctx context.Context) error {
	var due bool
	m.view(func(v view) {
		// A member of the Raft group that has no record may be of any release.
		unrecorded := slices.ContainsFunc(v.members, func(member consensus.Member) bool { return v.Node(member.ID) == nil })
		due = v.Format() < node.Format && len(v.NodesBelowFormat(node.Format)) == 0 && !unrecorded
	})
	if !due {
		return nil
	}
	if err := m.apply(ctx, raiseFormat()); err != nil {
		return err
	}
	m.cfg.Logger.Info("every node is upgraded, so the cluster's format is raised", "format", node.Format)
	return nil
}

func raiseFormat() *metaapi.Command {
	return &metaapi.Command{RaiseFormat: &metaapi.RaiseFormat{Format: node.Format}}
}
