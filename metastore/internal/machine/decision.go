package machine

import (
	"fmt"
	"slices"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/node"
)

// A decision gathers what one command would do. The state does not change while
// it is being made, so a command can be refused at any point.
type decision struct {
	state   *meta.State
	changes []*metaapi.Change
	result  int64
	// refusal is the outcome of a call whose command is refused. The call still leaves a receipt.
	refusal refusal
	// issued counts the numbers that the command has taken from the cluster's sequence.
	issued int64
}

// A refusal says why a command changes nothing. It is nil if the command is accepted.
type refusal = *metaapi.MetaError

func refuse(code metaapi.Code, format string, args ...any) refusal {
	return &metaapi.MetaError{Code: code, Message: fmt.Sprintf(format, args...)}
}

func invalid(format string, args ...any) refusal {
	return refuse(metaapi.Code_INVALID, format, args...)
}

// IsKnown reports whether a command is exactly one of those in this release.
func IsKnown(c *metaapi.Command) bool {
	if c == nil || c.CountSetFieldsCommand() != 1 {
		return false
	}
	return c.Call == nil || c.Call.Command == nil || c.Call.Command.Call == nil && IsKnown(c.Call.Command)
}

// IsReserved reports whether a command is one that only the controller may give.
func IsReserved(c *metaapi.Command) bool {
	if c.Call != nil && c.Call.Command != nil {
		return IsReserved(c.Call.Command)
	}
	return c.BeginCluster != nil || c.BeginEra != nil || c.RaiseFormat != nil || c.BumpVersion != nil ||
		c.RegisterNode != nil || c.MarkDead != nil || c.RemoveNode != nil || c.Drain != nil || c.Forget != nil ||
		c.EndRebalance != nil || c.AssignGroup != nil || c.RemoveTombstones != nil ||
		c.BeginCopy != nil || c.ConfirmCopy != nil || c.DropCopy != nil || c.MarkDamaged != nil || c.DeclareLost != nil
}

// decideInFormat decides a command as a node of the cluster's format would. During an upgrade
// such nodes apply the same entries, and all replicas must come to the same state.
func (d *decision) decideInFormat(c *metaapi.Command) refusal {
	format := d.state.Format()
	if format == node.Format || c.RaiseFormat != nil {
		return d.decide(c)
	}
	meta.Restrict(c, format)
	refusal := d.decide(c)
	d.changes = slices.DeleteFunc(d.changes, func(change *metaapi.Change) bool {
		meta.Restrict(change, format)
		return change.CountSetFieldsChange() == 0
	})
	return refusal
}

// decide dispatches a command to its rule. metastore.thrift documents each command.
func (d *decision) decide(c *metaapi.Command) refusal {
	switch {
	case c.Call != nil:
		return d.call(c.Call)
	case c.CreateTopic != nil:
		return d.createTopic(c.CreateTopic.Topic)
	case c.DeleteTopic != nil:
		return d.deleteTopic(c.DeleteTopic.Topic)
	case c.Assign != nil:
		return d.assign(c.Assign)
	case c.OpenLedger != nil:
		return d.openLedger(c.OpenLedger)
	case c.AddCopy != nil:
		return d.addCopy(c.AddCopy)
	case c.CloseLedger != nil:
		return d.closeLedger(c.CloseLedger)
	case c.Trim != nil:
		return d.trim(c.Trim)
	case c.LeaseProducers != nil:
		return d.leaseProducers(c.LeaseProducers.Count)
	case c.AlterTopic != nil:
		return d.alterTopic(c.AlterTopic)
	case c.Move != nil:
		return d.move(c.Move)
	case c.Resize != nil:
		return d.resize(c.Resize)
	case c.MakeCut != nil:
		return d.makeCut(c.MakeCut)
	case c.CreateGroup != nil:
		return d.createGroup(c.CreateGroup.Name)
	case c.DeleteGroup != nil:
		return d.deleteGroup(c.DeleteGroup.Group)
	case c.Join != nil:
		return d.join(c.Join)
	case c.Leave != nil:
		return d.leave(c.Leave)
	case c.Plan != nil:
		return d.plan(c.Plan)
	case c.Commit != nil:
		return d.commit(c.Commit)
	case c.Seek != nil:
		return d.seek(c.Seek)
	case c.DeleteCursors != nil:
		return d.deleteCursors(c.DeleteCursors)
	case c.CreateToken != nil:
		return d.createToken(c.CreateToken.Token)
	case c.RevokeToken != nil:
		d.revokeHash(c.RevokeToken.Hash)
	case c.SeedAdmin != nil:
		return d.seedAdmin(c.SeedAdmin.Hash)
	case c.CreateQueue != nil:
		return d.createQueue(c.CreateQueue)
	case c.DeleteQueue != nil:
		d.deleteQueue(c.DeleteQueue.Queue)
	case c.Redrive != nil:
		return d.redrive(c.Redrive)
	case c.AdvanceQueue != nil:
		return d.advanceQueue(c.AdvanceQueue)
	case c.AssignGroup != nil:
		return d.assignGroup(c.AssignGroup)
	case c.BeginCluster != nil:
		d.beginCluster(c.BeginCluster.Cluster)
	case c.RegisterNode != nil:
		return d.register(c.RegisterNode.Node)
	case c.MarkDead != nil:
		d.markDead(c.MarkDead.Node)
	case c.RemoveNode != nil:
		d.removeNode(c.RemoveNode.Node)
	case c.RemoveTombstones != nil:
		d.removeTombstones(c.RemoveTombstones.Tombstones)
	case c.BeginEra != nil:
		return d.beginEra(c.BeginEra.Era)
	case c.Drain != nil:
		return d.drain(c.Drain)
	case c.Forget != nil:
		return d.forget(c.Forget.Node)
	case c.EndRebalance != nil:
		d.endRebalance(c.EndRebalance.Node)
	case c.BumpVersion != nil:
		d.issue()
	case c.RaiseFormat != nil:
		return d.raiseFormat(c.RaiseFormat.Format)
	case c.BeginCopy != nil:
		return d.beginCopy(c.BeginCopy)
	case c.ConfirmCopy != nil:
		return d.confirmCopy(c.ConfirmCopy)
	case c.DropCopy != nil:
		return d.dropCopy(c.DropCopy)
	case c.MarkDamaged != nil:
		d.markDamaged(c.MarkDamaged)
	case c.DeclareLost != nil:
		return d.declareLost(c.DeclareLost)
	default:
		return invalid("the command is empty")
	}
	return nil
}

func (d *decision) change(c metaapi.Change) { d.changes = append(d.changes, &c) }

// issue takes the next number from the cluster's sequence.
func (d *decision) issue() int64 {
	d.issued++
	return d.editCluster().Sequence
}

// editCluster puts a copy of the cluster's record, with the numbers issued so far, for the caller to change.
// It is made from the state, so it replaces any other change that this decision has made to the record.
func (d *decision) editCluster() *metaapi.Cluster {
	cluster := new(*d.state.Cluster())
	cluster.Sequence += d.issued
	d.change(metaapi.Change{Cluster: cluster})
	return cluster
}

func (d *decision) beginCluster(id string) {
	if d.state.Cluster().ID == "" {
		d.editCluster().ID = id
	}
}

func (d *decision) leaseProducers(count int32) refusal {
	if count < 1 {
		return invalid("cannot lease %d producer ids", count)
	}
	d.result = d.state.Cluster().Producers + 1
	d.editCluster().Producers += int64(count)
	return nil
}

func (d *decision) raiseFormat(format int32) refusal {
	if format <= d.state.Format() {
		return nil
	}
	if older := d.state.NodesBelowFormat(format); len(older) > 0 {
		return invalid("the node at %s does not support format %d", older[0].Address, format)
	}
	d.editCluster().Format = format
	return nil
}
