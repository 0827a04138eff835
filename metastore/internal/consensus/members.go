package consensus

import (
	"context"

	"github.com/hashicorp/raft"
)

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

// Bootstrap begins a new group of voters. Only one of them may call it.
func (n *Node) Bootstrap(ctx context.Context, voters []string) error {
	group := raft.Configuration{Servers: servers(voters, raft.Voter)}
	if err := n.await(ctx, func() raft.Future { return n.raft.BootstrapCluster(group) }); err != nil {
		return err
	}
	n.timing.campaign(n.raft)
	return nil
}

// Admit adds a member without a vote. One that had a vote before it had the log
// could cost the group its quorum.
func (n *Node) Admit(ctx context.Context, id string) error {
	return n.await(ctx, func() raft.Future { return n.raft.AddNonvoter(raft.ServerID(id), raft.ServerAddress(id), 0, patience) })
}

// Promote gives a member a vote.
func (n *Node) Promote(ctx context.Context, id string) error {
	return n.await(ctx, func() raft.Future { return n.raft.AddVoter(raft.ServerID(id), raft.ServerAddress(id), 0, patience) })
}

// Dismiss removes a member.
func (n *Node) Dismiss(ctx context.Context, id string) error {
	return n.await(ctx, func() raft.Future { return n.raft.RemoveServer(raft.ServerID(id), 0, patience) })
}

func servers(ids []string, suffrage raft.ServerSuffrage) []raft.Server {
	servers := make([]raft.Server, len(ids))
	for i, id := range ids {
		servers[i] = raft.Server{ID: raft.ServerID(id), Address: raft.ServerAddress(id), Suffrage: suffrage}
	}
	return servers
}
