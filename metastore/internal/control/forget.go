package control

import (
	"context"
	"maps"
	"slices"

	"github.com/quire-mq/quire/internal/backoff"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/metastore/internal/consensus"
	"github.com/quire-mq/quire/metastore/internal/machine"
)

// Forget lists what would be lost with a dead node and, if confirm is set, gives
// the node up for good. A refusal is a *metaapi.MetaError.
func (c *Controller) Forget(
	ctx context.Context, name string, confirm bool, call *metaapi.Call,
) (*metaapi.ForgetResponse, error) {
	c.awaitVerdict(ctx, name)
	c.operating.Lock()
	defer c.operating.Unlock()

	var (
		f      metaapi.ForgetResponse
		repeat bool
		err    error
	)
	members := c.raft.Members()
	c.view(func(s *meta.State) {
		call = admitted(s, call)
		if receipt := s.Receipt(call); receipt != nil {
			f.Node, err = firstOutcome(receipt)
		} else {
			f.Node, err = forgettable(s, members, name, c.self, c.liveness)
		}
		if err == nil {
			f.Losses, repeat = losses(s, f.Node.ID), machine.Forgotten(s, f.Node.ID)
		}
	})
	if !confirm {
		return &f, err
	}
	if err != nil {
		return nil, c.refuse(ctx, call, err)
	}
	if !repeat {
		forget := &metaapi.Command{Forget: &metaapi.Forget{Node: f.Node.ID}}
		if err := c.command(ctx, meta.WrapInCall(call, forget)); err != nil {
			return nil, err
		}
		c.logger.Warn("an operator has given a node up for good", describe(f.Node)...)
	}
	if len(f.Losses) > 0 {
		c.logger.Error("messages may have been lost with a forgotten bookie; readers will be told of gaps",
			"id", f.Node.ID, "ranges", len(f.Losses), "first_topic", f.Losses[0].Topic)
	}
	if isMember(members, f.Node.ID) {
		err = c.raft.Remove(ctx, f.Node.ID)
	}
	return &f, err
}

// awaitVerdict waits while a node is absent but still recorded as live. The
// status already shows it as down, so an operator may well be asking to forget it.
func (c *Controller) awaitVerdict(ctx context.Context, name string) {
	ctx, cancel := context.WithTimeout(ctx, silenceLimit+hangUpLimit)
	defer cancel()
	for {
		pending := false
		c.view(func(s *meta.State) {
			n, err := resolve(s, name, false)
			pending = err == nil && n.Live && !c.liveness.present(n.ID)
		})
		if !pending || !backoff.Sleep(ctx, tick) {
			return
		}
	}
}

// forgettable finds the dead node that an operator means.
func forgettable(s *meta.State, members []consensus.Member, name, leader string, live *liveness) (*metaapi.Node, error) {
	switch {
	case machine.Forgotten(s, name):
		return &metaapi.Node{ID: name}, nil
	case s.Node(name) == nil && isMember(members, name) && name != leader && !live.present(name):
		// It was lost before its first heartbeat.
		return &metaapi.Node{ID: name, Role: metaapi.Role_METASTORE}, nil
	}
	n, err := resolve(s, name, false)
	if err == nil && (n.Live || n.ID == leader) {
		return nil, invalid("%s is live, and only a dead node can be forgotten; drain it, or stop it first", title(n))
	}
	return n, err
}

// losses returns the offsets that no bookie but this one is known to hold, in order.
func losses(s *meta.State, bookie string) []*metaapi.Loss {
	stricken := make(map[meta.PartitionKey]bool)
	for l := range s.Ledgers() {
		if dependsOn(s, l, bookie) {
			stricken[meta.PartitionKey{Topic: l.Topic, Partition: l.Partition}] = true
		}
	}
	var all []*metaapi.Loss
	for _, key := range slices.SortedFunc(maps.Keys(stricken), meta.PartitionKey.Compare) {
		var last *metaapi.Loss
		floor := s.Partition(key).StartOffset
		for _, l := range s.Chain(key) {
			first, end := floor, l.OffsetLimit
			if l.State == metaapi.LedgerState_CLOSED {
				first, end = max(floor, l.Extent.FirstOffset), l.Extent.EndOffset
				floor = max(floor, end)
			}
			switch {
			case end <= first || !dependsOn(s, l, bookie):
			case last != nil && first <= last.EndOffset:
				last.EndOffset = max(last.EndOffset, end)
			default:
				last = &metaapi.Loss{Topic: s.Topic(key.Topic).Name, Partition: key.Partition, FirstOffset: first, EndOffset: end}
				all = append(all, last)
			}
		}
	}
	return all
}

// dependsOn reports whether a ledger may have acknowledged entries that only one bookie holds.
func dependsOn(s *meta.State, l *metaapi.Ledger, bookie string) bool {
	if machine.CopyOn(l, bookie) == nil {
		return false
	}
	if l.State == metaapi.LedgerState_CLOSED {
		// Another dead bookie's copy may have gone with its disk.
		return !machine.HoldsNothing(l) && !slices.ContainsFunc(l.Copies, func(c *metaapi.Copy) bool {
			return c.Whole && c.Bookie != bookie && s.Node(c.Bookie).Live
		})
	}
	var unsure int32
	for _, m := range l.WriteSet {
		// Only a bookie itself knows whether a restart has cost it its buffered entries.
		if n := s.Node(m.Bookie); n == nil || !n.Live || n.ID == bookie || m.Run < n.SureSince || l.Buffered && m.Run < n.Run {
			unsure++
		}
	}
	return unsure >= l.Quorum
}
