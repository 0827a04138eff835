package control

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"

	"github.com/quire-mq/quire/internal/backoff"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/metastore/internal/liveness"
	"github.com/quire-mq/quire/metastore/internal/machine"
)

// An Operator answers an operator's calls to drain and forget nodes.
type Operator struct {
	*leader
	// calling is held for each call, since two metastore nodes that could each be spared might not both be.
	calling sync.Mutex
}

// Drain starts or cancels the emptying of a node, and says how far it has got. A refusal is a *metaapi.MetaError.
func (o *Operator) Drain(
	ctx context.Context, name string, cancel bool, call *metaapi.Call,
) (*metaapi.DrainStatus, error) {
	o.calling.Lock()
	defer o.calling.Unlock()

	var (
		n       *metaapi.Node
		receipt *metaapi.Receipt
		err     error
	)
	o.view(func(v view) {
		call = usableCall(v, call)
		if receipt = v.Receipt(call); receipt != nil {
			n, err = firstOutcome(receipt)
		} else {
			n, err = findNode(v, name, true)
		}
		if err != nil || cancel {
			return
		}
		v.live.NoteDrainPoll(n.ID, v.now)
		if why := whyNeeded(v, n.ID); why != "" && !n.Draining && receipt == nil {
			err = meta.Invalid("cannot drain %s: %s", nodeTitle(n), why)
		}
	})
	if err != nil {
		return nil, o.refuse(ctx, call, err)
	}
	changes := receipt == nil && n.Draining == cancel
	// A call that changes nothing must still leave a receipt, to overtake earlier ones.
	if changes || receipt == nil && call != nil {
		drain := &metaapi.Command{Drain: &metaapi.Drain{Node: n.ID, Cancel: cancel}}
		if err := o.apply(ctx, meta.WrapInCall(call, drain)); err != nil {
			return nil, err
		}
	}
	if changes {
		o.cfg.Logger.Info("an operator has started or cancelled a drain", logAttrs(n, "draining", !cancel)...)
	}

	var progress *metaapi.DrainStatus
	o.view(func(v view) {
		progress = drainProgress(v, n)
		if progress.Done {
			v.live.EndDrainPoll(n.ID)
		} else if progress.Note == "" && progress.RemainingBytes > 0 {
			progress.Note = v.repairs.Stuck
		}
	})
	if progress.Done && n.Role == metaapi.Role_METASTORE {
		// The view may have shown a change of members that is not yet committed.
		err = o.raft.Barrier(ctx)
	}
	return progress, err
}

// drainProgress says what a draining node still has. One whose record has gone has nothing.
func drainProgress(v view, n *metaapi.Node) *metaapi.DrainStatus {
	record := v.Node(n.ID)
	if record == nil {
		return &metaapi.DrainStatus{Node: n, Done: true}
	}
	d := &metaapi.DrainStatus{Node: record}
	switch {
	case !record.Draining:
	case record.Role == metaapi.Role_BROKER:
		brokerProgress(v, d)
	case record.Role == metaapi.Role_BOOKIE:
		bookieProgress(v, d)
	default:
		d.Done, d.Note = !v.isMember(n.ID), whyNeeded(v, n.ID)
	}
	return d
}

func brokerProgress(v view, d *metaapi.DrainStatus) {
	d.Remaining = int64(v.Owned(d.Node.ID))
	d.Done = d.Remaining == 0
	if !d.Done && !slices.ContainsFunc(v.Nodes(metaapi.Role_BROKER), meta.TakesPartitions) {
		d.Note = "no other broker can take its partitions"
	}
}

func bookieProgress(v view, d *metaapi.DrainStatus) {
	var unclosed int64
	var replicas int32
	usage := v.Usage(d.Node.ID)
	d.Remaining, d.RemainingBytes = usage.Ledgers, usage.Bytes
	for placement := range v.Placements() {
		if meta.CopyOn(placement.Example, d.Node.ID) == nil {
			continue
		}
		for key, ledgers := range placement.Partitions {
			replicas = max(replicas, v.Topic(key.Topic).Replicas)
			if placement.Example.State != metaapi.LedgerState_CLOSED {
				unclosed += int64(ledgers)
			}
		}
	}
	// A bookie that is down or read-only cannot carry out its tombstones, and nothing depends on its doing so.
	d.Done = d.Remaining == 0 && (v.TombstoneCount(d.Node.ID) == 0 || !d.Node.Live || d.Node.ReadOnly != "")

	others := slices.DeleteFunc(v.Nodes(metaapi.Role_BOOKIE), (*metaapi.Node).GetDraining)
	unfit := slices.DeleteFunc(slices.Clone(others), meta.TakesWrites)
	writable := len(others) - len(unfit)
	switch {
	case d.Done:
	case !d.Node.Live:
		d.Note = "it is down; start it, or forget it"
	case writable < int(replicas):
		d.Note = fmt.Sprintf("its ledgers need %d other bookies that take writes, and there are %d", replicas, writable)
		if len(unfit) > 0 {
			d.Note += "; down or read-only: " + listNodes(unfit, (*metaapi.Node).GetAddress)
		}
	case unclosed > 0 && unclosed == d.Remaining &&
		!slices.ContainsFunc(v.Nodes(metaapi.Role_BROKER), (*metaapi.Node).GetLive):
		d.Note = "no broker is live to close its open ledgers"
	}
}

// Forget lists what would be lost with a dead node and, if confirm is set, gives the node up for good. A refusal is a
// *metaapi.MetaError.
func (o *Operator) Forget(
	ctx context.Context, name string, confirm bool, call *metaapi.Call,
) (*metaapi.ForgetResponse, error) {
	o.awaitDeath(ctx, name)
	o.calling.Lock()
	defer o.calling.Unlock()

	var (
		f              metaapi.ForgetResponse
		repeat, member bool
		err            error
	)
	o.view(func(v view) {
		call = usableCall(v, call)
		if receipt := v.Receipt(call); receipt != nil {
			f.Node, err = firstOutcome(receipt)
		} else {
			f.Node, err = findForgettable(v, name)
		}
		if err == nil {
			f.Losses = lostWith(v, f.Node.ID)
			repeat, member = machine.Forgotten(v.State, f.Node.ID), v.isMember(f.Node.ID)
		}
	})
	if !confirm {
		return &f, err
	}
	if err != nil {
		return nil, o.refuse(ctx, call, err)
	}
	if !repeat {
		forget := &metaapi.Command{Forget: &metaapi.Forget{Node: f.Node.ID}}
		if err := o.apply(ctx, meta.WrapInCall(call, forget)); err != nil {
			return nil, err
		}
		o.cfg.Logger.Warn("an operator has given a node up for good", logAttrs(f.Node)...)
	}
	if len(f.Losses) > 0 {
		o.cfg.Logger.Error("messages may have been lost with a forgotten bookie; readers will be told of gaps",
			"id", f.Node.ID, "ranges", len(f.Losses), "first_topic", f.Losses[0].Topic)
	}
	if member {
		err = o.raft.Remove(ctx, f.Node.ID)
	}
	return &f, err
}

// awaitDeath waits while a node is not connected but still recorded as live. The cluster's status already shows it as
// down, so an operator may well be asking to forget it.
func (o *Operator) awaitDeath(ctx context.Context, name string) {
	ctx, cancel := context.WithTimeout(ctx, liveness.SilenceLimit+liveness.DisconnectLimit)
	defer cancel()
	for {
		pending := false
		o.view(func(v view) {
			n, err := findNode(v, name, false)
			pending = err == nil && n.Live && !v.live.Connected(n.ID)
		})
		if !pending || !backoff.Sleep(ctx, tick) {
			return
		}
	}
}

// findForgettable finds the dead node that an operator means.
func findForgettable(v view, name string) (*metaapi.Node, error) {
	switch {
	case machine.Forgotten(v.State, name):
		return &metaapi.Node{ID: name}, nil
	case v.Node(name) == nil && v.isMember(name) && name != v.self && !v.live.Connected(name):
		// This member of the Raft group was lost before its first heartbeat.
		return &metaapi.Node{ID: name, Role: metaapi.Role_METASTORE}, nil
	}
	n, err := findNode(v, name, false)
	if err == nil && (n.Live || n.ID == v.self) {
		return nil, meta.Invalid("%s is live, and only a dead node can be forgotten; drain it, or stop it first",
			nodeTitle(n))
	}
	return n, err
}

// lostWith returns the offsets that no bookie but the given one is known to hold, in order.
func lostWith(v view, bookie string) []*metaapi.Loss {
	affected := make(map[meta.PartitionKey]int32)
	for placement := range v.Placements() {
		// What an unclosed ledger depends on is a matter of its quorum and durability too.
		if l := placement.Example; l.State != metaapi.LedgerState_CLOSED || dependsOn(v, l, bookie) {
			maps.Copy(affected, placement.Partitions)
		}
	}
	var all []*metaapi.Loss
	for _, key := range slices.SortedFunc(maps.Keys(affected), meta.PartitionKey.Compare) {
		var last *metaapi.Loss
		topic := v.Topic(key.Topic).Name
		floor := v.Partition(key).StartOffset
		for _, l := range v.Chain(key) {
			first, end := floor, l.OffsetLimit
			if l.State == metaapi.LedgerState_CLOSED {
				first, end = max(floor, l.Extent.FirstOffset), l.Extent.EndOffset
				floor = max(floor, end)
			}
			switch {
			case end <= first || !dependsOn(v, l, bookie):
			case last != nil && first <= last.EndOffset:
				last.EndOffset = max(last.EndOffset, end)
			default:
				last = &metaapi.Loss{Topic: topic, Partition: key.Partition, FirstOffset: first, EndOffset: end}
				all = append(all, last)
			}
		}
	}
	return all
}

// dependsOn reports whether a ledger may have acknowledged entries that only one bookie holds.
func dependsOn(v view, l *metaapi.Ledger, bookie string) bool {
	if meta.CopyOn(l, bookie) == nil {
		return false
	}
	if l.State == metaapi.LedgerState_CLOSED {
		// Another dead bookie's copy may have gone with its disk.
		return !meta.HoldsNothing(l) && !slices.ContainsFunc(l.Copies, func(c *metaapi.Copy) bool {
			return c.Whole && c.Bookie != bookie && v.Node(c.Bookie).Live
		})
	}
	var unsure int32
	for _, m := range l.WriteSet {
		// Only a bookie itself knows whether a restart has cost it its buffered entries.
		n := v.Node(m.Bookie)
		if n == nil || !n.Live || n.ID == bookie || m.Run < n.SureSince || l.Buffered && m.Run < n.Run {
			unsure++
		}
	}
	return unsure >= l.Quorum
}

// usableCall returns an operator's call, or nil if its command must go without it. Until a restore is over, brokers
// take their indexes from the metadata that was lost, and a bookie may have to be forgotten to end the restore.
func usableCall(v view, call *metaapi.Call) *metaapi.Call {
	if v.Cluster().Restoring || v.ChangeIndex() == 0 {
		return nil
	}
	return call
}

// refuse returns the controller's refusal of a call, once it has made sure that no other try of the call can be
// applied. The call may be nil.
func (o *Operator) refuse(ctx context.Context, call *metaapi.Call, refusal error) error {
	if call == nil {
		return refusal
	}
	return cmp.Or(o.apply(ctx, meta.CancelCall(call)), refusal)
}

// firstOutcome returns the node that an earlier try of a call was about, or why it was refused.
func firstOutcome(receipt *metaapi.Receipt) (*metaapi.Node, error) {
	if receipt.Refusal != nil {
		return nil, receipt.Refusal
	}
	return receipt.Node, nil
}

// findNode finds the node that an operator means by an id, an address or a metastore node's name. If several match, it
// prefers those whose liveness is as given.
func findNode(v view, name string, live bool) (*metaapi.Node, error) {
	if n := v.Node(name); n != nil {
		return n, nil
	}
	nodes := v.AllNodes()
	matches := slices.DeleteFunc(slices.Clone(nodes), func(n *metaapi.Node) bool {
		return name == "" || n.Address != name && n.Name != name
	})
	likely := slices.DeleteFunc(slices.Clone(matches), func(n *metaapi.Node) bool { return n.Live != live })
	if len(likely) > 0 {
		matches = likely
	}
	switch len(matches) {
	case 0:
		return nil, meta.Invalid("no node has the address, id or name %q; the cluster has %s",
			name, listNodes(nodes, nodeTitle))
	case 1:
		return matches[0], nil
	}
	return nil, meta.Invalid("%q could mean any of %d nodes, so give an id: %s", name, len(matches),
		listNodes(matches, func(n *metaapi.Node) string { return fmt.Sprintf("%s (%s)", n.ID, nodeTitle(n)) }))
}

func listNodes(nodes []*metaapi.Node, describe func(*metaapi.Node) string) string {
	const maxListed = 12
	var items []string
	for _, n := range nodes {
		items = append(items, describe(n))
	}
	return machine.Abridge(items, maxListed, ", ")
}

// nodeTitle names a node in a sentence.
func nodeTitle(n *metaapi.Node) string {
	if n.Role == metaapi.Role_METASTORE {
		return fmt.Sprintf("metastore node %s at %s", n.Name, n.Address)
	}
	return strings.ToLower(n.Role.String()) + " " + n.Address
}
