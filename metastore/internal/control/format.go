package control

import (
	"context"
	"slices"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/node"
	"github.com/quire-mq/quire/metastore/internal/consensus"
)

func raiseFormat() *metaapi.Command {
	return &metaapi.Command{RaiseFormat: &metaapi.RaiseFormat{Format: node.Format}}
}

// upgrade raises the cluster's format to this release's, once every node supports it.
func (c *Controller) upgrade(ctx context.Context) error {
	var due bool
	members := c.raft.Members()
	c.raft.Read(func(s *meta.State) { due = upgraded(s, members) })
	if !due {
		return nil
	}
	if err := c.command(ctx, raiseFormat()); err != nil {
		return err
	}
	c.logger.Info("every node is upgraded, so the cluster's format is raised", "format", node.Format)
	return nil
}

// upgraded reports whether the format can be raised. A member of the Raft group
// that has no record may be of any release.
func upgraded(s *meta.State, members []consensus.Member) bool {
	unrecorded := func(m consensus.Member) bool { return s.Node(m.ID) == nil }
	return s.Format() < node.Format && len(s.NodesBelowFormat(node.Format)) == 0 && !slices.ContainsFunc(members, unrecorded)
}
