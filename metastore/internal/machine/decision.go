package machine

import (
	"fmt"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
)

// A decision gathers what one command would do. The state does not change while
// it is being made, so a command can be refused at any point.
type decision struct {
	state   *meta.State
	changes []*metaapi.Change
	result  int64
	// refusal is the outcome of a call whose command is refused. Its receipt is put all the same.
	refusal refusal
	drawn   int64
}

// A refusal is why a command changes nothing; nil if it is accepted.
type refusal = *metaapi.MetaError

func refuse(code metaapi.Code, format string, args ...any) refusal {
	return &metaapi.MetaError{Code: code, Message: fmt.Sprintf(format, args...)}
}

func invalid(format string, args ...any) refusal {
	return refuse(metaapi.Code_INVALID, format, args...)
}

// Known reports whether a command is exactly one of those in this release.
func Known(c *metaapi.Command) bool {
	if c == nil || c.CountSetFieldsCommand() != 1 {
		return false
	}
	return c.Call == nil || c.Call.Command == nil || c.Call.Command.Call == nil && Known(c.Call.Command)
}

// Reserved reports whether a command is one that only the controller may give.
func Reserved(c *metaapi.Command) bool {
	if c.Call != nil && c.Call.Command != nil {
		return Reserved(c.Call.Command)
	}
	return c.BeginCluster != nil || c.RegisterNode != nil || c.MarkDead != nil || c.RemoveNode != nil || c.RemoveTombstones != nil || c.BeginEra != nil ||
		c.Drain != nil || c.Forget != nil || c.EndRebalance != nil || c.BumpVersion != nil || c.AssignGroup != nil || c.RaiseFormat != nil ||
		c.BeginCopy != nil || c.ConfirmCopy != nil || c.DropCopy != nil || c.MarkDamaged != nil || c.DeclareLost != nil
}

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
		d.begin(c.BeginCluster.Cluster)
	case c.RegisterNode != nil:
		return d.register(c.RegisterNode.Node)
	case c.MarkDead != nil:
		d.markDead(c.MarkDead.Node)
	case c.RemoveNode != nil:
		d.removeNode(c.RemoveNode.Node)
	case c.RemoveTombstones != nil:
		d.bury(c.RemoveTombstones.Tombstones)
	case c.BeginEra != nil:
		return d.beginEra(c.BeginEra.Era)
	case c.Drain != nil:
		return d.drain(c.Drain)
	case c.Forget != nil:
		return d.forget(c.Forget.Node)
	case c.EndRebalance != nil:
		d.settle(c.EndRebalance.Node)
	case c.BumpVersion != nil:
		d.draw()
	case c.RaiseFormat != nil:
		return d.raiseFormat(c.RaiseFormat.Format)
	case c.BeginCopy != nil:
		return d.orderCopy(c.BeginCopy)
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

// draw takes the next number from the cluster's sequence.
func (d *decision) draw() int64 {
	d.drawn++
	cluster := *d.state.Cluster()
	cluster.Sequence += d.drawn
	d.change(metaapi.Change{Cluster: &cluster})
	return cluster.Sequence
}

// claimed returns a copy of a partition, if the claim to it still holds.
func (d *decision) claimed(claim *metaapi.Claim) (*metaapi.Partition, refusal) {
	if claim == nil {
		return nil, invalid("the command names no partition")
	}
	p := d.state.Partition(meta.PartitionKey{Topic: claim.Topic, Partition: claim.Partition})
	if p == nil {
		return nil, refuse(metaapi.Code_STALE_EPOCH, "partition %d of topic %d does not exist", claim.Partition, claim.Topic)
	}
	if p.Epoch != claim.Epoch {
		return nil, refuse(metaapi.Code_STALE_EPOCH, "partition %d of topic %q is at epoch %d, not %d",
			p.ID, d.state.Topic(p.Topic).Name, p.Epoch, claim.Epoch)
	}
	return new(*p), nil
}

// putPartition records a partition, if it differs from its record.
func (d *decision) putPartition(p *metaapi.Partition) {
	if !p.Equals(d.state.Partition(meta.KeyOf(p))) {
		d.change(metaapi.Change{Partition: p})
	}
}

func (d *decision) begin(id string) {
	if cluster := *d.state.Cluster(); cluster.ID == "" {
		cluster.ID = id
		d.change(metaapi.Change{Cluster: &cluster})
	}
}

func (d *decision) leaseProducers(count int32) refusal {
	if count < 1 {
		return invalid("cannot lease %d producer ids", count)
	}
	cluster := *d.state.Cluster()
	d.result = cluster.Producers + 1
	cluster.Producers += int64(count)
	d.change(metaapi.Change{Cluster: &cluster})
	return nil
}
