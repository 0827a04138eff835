package machine

import (
	"cmp"
	"slices"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/limits"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/node"
)

// A decision gathers what one command would do. The state does not change until the decision is complete, so a command
// can be refused at any point.
type decision struct {
	state    *meta.State
	capacity limits.Capacity
	changes  []*metaapi.Change
	result   int64
	// recordedRefusal is set if a call's command is refused. The changes are then kept, since they hold its receipt.
	recordedRefusal refusal
	// issued counts the numbers that the command has taken from the cluster's sequence, and issuedProducers the
	// producer ids that it has given to transactors.
	issued, issuedProducers int64
}

// A refusal says why a command changes nothing. It is nil if the command is accepted.
type refusal = *metaapi.MetaError

// The rules refuse so often that these have short names.
var refuse, invalid = meta.Refuse, meta.Invalid

// IsKnown reports whether a command is exactly one of those in this release.
func IsKnown(c *metaapi.Command) bool {
	if c == nil || c.CountSetFieldsCommand() != 1 {
		return false
	}
	if c.Call == nil || c.Call.Command == nil {
		return true
	}
	return c.Call.Command.Call == nil && IsKnown(c.Call.Command) // A call may not enclose another call.
}

// IsReserved reports whether a command is one that only the controller may give.
func IsReserved(c *metaapi.Command) bool {
	if c.Call != nil && c.Call.Command != nil {
		return IsReserved(c.Call.Command)
	}
	return c.BeginCluster != nil || c.BeginEra != nil || c.RaiseFormat != nil || c.BumpVersion != nil ||
		c.RegisterNode != nil || c.MarkDead != nil || c.RemoveNode != nil || c.Drain != nil || c.Forget != nil ||
		c.EndRebalance != nil || c.AssignGroup != nil || c.RemoveTombstones != nil || c.ExpireTransaction != nil ||
		c.BeginCopy != nil || c.ConfirmCopy != nil || c.DropCopy != nil || c.MarkDamaged != nil || c.DeclareLost != nil
}

// decideInFormat decides a command as a node of the cluster's format would. During an upgrade such nodes apply the same
// entries, and all replicas must come to the same state.
func (d *decision) decideInFormat(c *metaapi.Command) refusal {
	format := d.state.Format()
	if format == node.Format || c.RaiseFormat != nil {
		return d.decideWithinCapacity(c)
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
		return withClaim(d, c.Assign, d.assign)
	case c.OpenLedger != nil:
		return withClaim(d, c.OpenLedger, d.openLedger)
	case c.AddCopy != nil:
		return withClaim(d, c.AddCopy, d.addCopy)
	case c.CloseLedger != nil:
		return withClaim(d, c.CloseLedger, d.closeLedger)
	case c.Trim != nil:
		return withClaim(d, c.Trim, d.trim)
	case c.ReplaceLedgers != nil:
		return withClaim(d, c.ReplaceLedgers, d.replaceLedgers)
	case c.AdoptLedger != nil:
		return withClaim(d, c.AdoptLedger, d.adoptLedger)
	case c.EndCompaction != nil:
		return withClaim(d, c.EndCompaction, d.endCompaction)
	case c.Truncate != nil:
		return d.truncate(c.Truncate)
	case c.WantCompaction != nil:
		return d.wantCompaction(c.WantCompaction)
	case c.LeaseProducers != nil:
		return d.leaseProducers(c.LeaseProducers.Count)
	case c.AlterTopic != nil:
		return d.alterTopic(c.AlterTopic)
	case c.Move != nil:
		return withClaim(d, c.Move, d.move)
	case c.Resize != nil:
		return d.resize(c.Resize)
	case c.MakeCut != nil:
		return withClaim(d, c.MakeCut, d.makeCut)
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
	case c.StoreGeneration != nil:
		return d.storeGeneration(c.StoreGeneration)
	case c.CommitOffsets != nil:
		return d.commitOffsets(c.CommitOffsets)
	case c.DeleteCursors != nil:
		return d.deleteCursors(c.DeleteCursors)
	case c.InitTransactor != nil:
		return d.initTransactor(c.InitTransactor)
	case c.AddToTransaction != nil:
		return d.addToTransaction(c.AddToTransaction)
	case c.EndTransaction != nil:
		return d.endTransaction(c.EndTransaction)
	case c.ExpireTransaction != nil:
		d.expireTransaction(c.ExpireTransaction)
	case c.RemoveParticipants != nil:
		return withClaim(d, c.RemoveParticipants, d.removeParticipants)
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
	case c.AlterQueue != nil:
		return d.alterQueue(c.AlterQueue)
	case c.PurgeQueue != nil:
		return d.purgeQueue(c.PurgeQueue)
	case c.ChangeJobs != nil:
		return d.changeJobs(c.ChangeJobs)
	case c.AdvanceQueue != nil:
		return withClaim(d, c.AdvanceQueue, d.advanceQueue)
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
		return withClosed(d, c.BeginCopy, d.beginCopy)
	case c.ConfirmCopy != nil:
		return withClosed(d, c.ConfirmCopy, d.confirmCopy)
	case c.DropCopy != nil:
		return withClosed(d, c.DropCopy, d.dropCopy)
	case c.MarkDamaged != nil:
		d.markDamaged(c.MarkDamaged)
	case c.DeclareLost != nil:
		return withClosed(d, c.DeclareLost, d.declareLost)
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

// editCluster adds a copy of the cluster's record to the changes, and returns it for the caller to modify. The copy
// counts the numbers issued so far. It is made from the state, so it replaces any other change that this decision has
// made to the record.
func (d *decision) editCluster() *metaapi.Cluster {
	cluster := new(*d.state.Cluster())
	cluster.Sequence += d.issued
	cluster.Producers += d.issuedProducers
	d.change(metaapi.Change{Cluster: cluster})
	return cluster
}

// keptReceipts is how many calls are remembered. Every replica must use the same number, so to change it takes a new
// format.
const keptReceipts = 8192

// call decides the command of a client's call at most once, and never lets it undo a later call.
func (d *decision) call(c *metaapi.Call) refusal {
	if first := d.state.Receipt(c); first != nil {
		d.result = first.Value
		return first.Refusal
	}
	if c.Index < d.state.ReceiptFloor() {
		return meta.ForgottenCall()
	}
	receipt := &metaapi.Receipt{
		Index: d.state.ChangeIndex() + 1, Floor: d.state.ReceiptFloor(), ID: c.ID, Subject: c.Subject,
	}
	if kept := d.state.Receipts(); len(kept) >= keptReceipts {
		receipt.Floor = kept[0].Index
	}
	if c.Command != nil {
		d.recordedRefusal = d.decideWithinCapacity(c.Command)
	}
	switch {
	case d.recordedRefusal != nil && d.recordedRefusal.Code == metaapi.Code_STALE_EPOCH:
		// This refusal leaves no receipt. The broker used stale metadata, and builds a new command for the next try.
		return d.recordedRefusal
	case d.recordedRefusal != nil:
		// The caller is told that nothing has changed, so a try that is still on its way must fail too.
		d.changes, d.result = nil, 0
	case len(d.changes) > 0 && d.state.ChangedSince(c.Index, c.Subject): //mutant:overtaken
		return refuse(metaapi.Code_CALL_OVERTAKEN, "%s has been changed by another call since this one began", c.Subject)
	case c.Command != nil:
		receipt.Topic, receipt.Node = d.topicAfter(c.Command), d.nodeBefore(c.Command)
	}
	receipt.Value, receipt.Refusal = d.result, d.recordedRefusal
	d.change(metaapi.Change{Receipt: receipt})
	return nil
}

// topicAfter returns the topic that an accepted command has made or changed, or nil if the reply needs no topic.
func (d *decision) topicAfter(c *metaapi.Command) *metaapi.Topic {
	var id int64
	switch {
	case c.CreateTopic != nil:
		id = d.result
	case c.AlterTopic != nil:
		id = c.AlterTopic.Topic
	case c.Resize != nil:
		id = c.Resize.Topic
	}
	for _, change := range slices.Backward(d.changes) {
		if change.Topic != nil && change.Topic.ID == id {
			return change.Topic
		}
	}
	return d.state.Topic(id)
}

// nodeBefore returns the node that an operator's command is about, if it is about one.
func (d *decision) nodeBefore(c *metaapi.Command) *metaapi.Node {
	switch {
	case c.Drain != nil:
		return d.state.Node(c.Drain.Node)
	case c.Forget != nil:
		return cmp.Or(d.state.Node(c.Forget.Node), &metaapi.Node{ID: c.Forget.Node})
	}
	return nil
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
	// Their coordinators start again, and use what the format adds.
	for _, q := range d.state.Queues() {
		d.reviseQueue(*q)
	}
	return nil
}
