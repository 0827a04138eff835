package control

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/metastore/internal/consensus"
	"github.com/quire-mq/quire/metastore/internal/machine"
)

// Drain starts or cancels the emptying of a node, and says how far it has got.
// A refusal is a *metaapi.MetaError.
func (c *Controller) Drain(
	ctx context.Context, name string, cancel bool, call *metaapi.Call,
) (*metaapi.DrainStatus, error) {
	// Two metastore nodes that could each be spared might not both be.
	c.operating.Lock()
	defer c.operating.Unlock()

	var (
		n       *metaapi.Node
		receipt *metaapi.Receipt
		err     error
	)
	members := c.raft.Members()
	c.view(func(s *meta.State) {
		call = admitted(s, call)
		if receipt = s.Receipt(call); receipt != nil {
			n, err = firstOutcome(receipt)
		} else {
			n, err = resolve(s, name, true)
		}
		if err != nil || cancel {
			return
		}
		c.liveness.watch(n.ID, time.Now())
		if why := indispensable(s, members, n.ID, c.liveness); why != "" && !n.Draining && receipt == nil {
			err = invalid("cannot drain %s: %s", title(n), why)
		}
	})
	if err != nil {
		return nil, c.refuse(ctx, call, err)
	}
	changes := receipt == nil && n.Draining == cancel
	// A call that changes nothing must still leave a receipt, to overtake earlier ones.
	if changes || receipt == nil && call != nil {
		drain := &metaapi.Command{Drain: &metaapi.Drain{Node: n.ID, Cancel: cancel}}
		if err := c.command(ctx, meta.WrapInCall(call, drain)); err != nil {
			return nil, err
		}
	}
	if changes {
		c.logger.Info("an operator has started or cancelled a drain", append(describe(n), "draining", !cancel)...)
	}

	var progress *metaapi.DrainStatus
	c.view(func(s *meta.State) {
		progress = drainProgress(s, members, n, c.liveness)
		if progress.Done {
			c.liveness.unwatch(n.ID)
		} else if progress.Note == "" && progress.RemainingBytes > 0 {
			progress.Note = c.repairs.trouble
		}
	})
	if progress.Done && n.Role == metaapi.Role_METASTORE {
		// The change of members that was seen may not have been committed yet.
		err = c.raft.Barrier(ctx)
	}
	return progress, err
}

// drainProgress says what a node still has. One whose record has gone has nothing.
func drainProgress(s *meta.State, members []consensus.Member, n *metaapi.Node, live *liveness) *metaapi.DrainStatus {
	record := s.Node(n.ID)
	if record == nil {
		return &metaapi.DrainStatus{Node: n, Done: true}
	}
	d := &metaapi.DrainStatus{Node: record}
	switch {
	case !record.Draining:
	case record.Role == metaapi.Role_BROKER:
		brokerProgress(s, d)
	case record.Role == metaapi.Role_BOOKIE:
		bookieProgress(s, d)
	default:
		d.Done, d.Note = !isMember(members, n.ID), indispensable(s, members, n.ID, live)
	}
	return d
}

func brokerProgress(s *meta.State, d *metaapi.DrainStatus) {
	for p := range s.Partitions() {
		if p.Owner == d.Node.ID {
			d.Remaining++
		}
	}
	d.Done = d.Remaining == 0
	if !d.Done && !slices.ContainsFunc(s.Nodes(metaapi.Role_BROKER), machine.TakesPartitions) {
		d.Note = "no other broker can take its partitions"
	}
}

func bookieProgress(s *meta.State, d *metaapi.DrainStatus) {
	var unclosed int64
	var replicas int32
	for l := range s.Ledgers() {
		if machine.CopyOn(l, d.Node.ID) == nil {
			continue
		}
		d.Remaining++
		replicas = max(replicas, s.Topic(l.Topic).Replicas)
		if l.State == metaapi.LedgerState_CLOSED {
			d.RemainingBytes += l.Extent.Bytes
		} else {
			unclosed++
		}
	}
	// Nothing depends on the copies that are left to delete, if it cannot.
	d.Done = d.Remaining == 0 && (!hasTombstones(s, d.Node.ID) || !d.Node.Live || d.Node.ReadOnly != "")

	others := slices.DeleteFunc(s.Nodes(metaapi.Role_BOOKIE), (*metaapi.Node).GetDraining)
	unfit := slices.DeleteFunc(slices.Clone(others), meta.TakesWrites)
	switch writable := len(others) - len(unfit); {
	case d.Done:
	case !d.Node.Live:
		d.Note = "it is down; start it, or forget it"
	case writable < int(replicas):
		d.Note = fmt.Sprintf("its ledgers need %d other bookies that take writes, and there are %d", replicas, writable)
		if len(unfit) > 0 {
			d.Note += "; down or read-only: " + list(unfit, (*metaapi.Node).GetAddress)
		}
	case unclosed > 0 && unclosed == d.Remaining && !slices.ContainsFunc(s.Nodes(metaapi.Role_BROKER), (*metaapi.Node).GetLive):
		d.Note = "no broker is live to close its open ledgers"
	}
}

func hasTombstones(s *meta.State, bookie string) bool {
	for range s.Tombstones(bookie) {
		return true
	}
	return false
}
