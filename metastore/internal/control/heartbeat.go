package control

import (
	"context"
	"time"

	"github.com/quire-mq/quire/internal/gen/bookieapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/metastore/internal/machine"
)

// ordersTombstones bounds the tombstones in one answer to a heartbeat.
const ordersTombstones = 1024

// Heartbeat notes that a node lives, and answers once the metadata says so too.
// link ends when the connection that carried the heartbeat closes. A refusal
// is a *metaapi.MetaError.
func (c *Controller) Heartbeat(ctx, link context.Context, beat *metaapi.Heartbeat) (*metaapi.HeartbeatResponse, error) {
	var (
		refusal    *metaapi.MetaError
		registered bool
		old        *metaapi.Node
		orders     *metaapi.HeartbeatResponse
	)
	c.view(func(s *meta.State) {
		if refusal = machine.CheckNode(s, beat.GetNode()); refusal != nil {
			return
		}
		if !c.liveness.linked(beat.Node.ID, link.Done()) {
			c.heedHangUp(link)
		}
		c.liveness.hear(beat, link.Done(), s.Version(), time.Now())
		for _, t := range beat.Deleted {
			if t.Equals(s.Tombstone(beat.Node.ID, t.Ledger)) {
				c.buried[*t] = true
			}
		}
		registered, old, orders = machine.Registered(s, beat.Node), s.Node(beat.Node.ID), c.orders(s, beat.Node)
	})
	if refusal != nil {
		return nil, refusal
	}
	if beat.Unreached {
		orders.Probing = true
		c.probe(beat.Node)
	}
	if registered {
		return orders, nil
	}

	if err := c.command(ctx, &metaapi.Command{RegisterNode: &metaapi.Register{Node: beat.Node}}); err != nil {
		return nil, err
	}
	if reason := beat.Node.Offline; reason != "" {
		c.logger.Error("a bookie has taken itself offline", append(describe(beat.Node), "reason", reason)...)
	} else if old == nil || !old.Live {
		c.logger.Info("a node is up", describe(beat.Node)...)
	}
	return orders, nil
}

// probe calls a bookie at its advertised address. The call's arrival is all that matters, and
// the bookie asks for another with each heartbeat until one arrives.
func (c *Controller) probe(bookie *metaapi.Node) {
	args := &bookieapi.BookieProbeArgs{Bookie: bookie.ID}
	c.pool.Conn(bookie.Address).Go("probe", args, new(bookieapi.BookieProbeResult), func(error) {})
}

// heedHangUp has the controller woken when a link closes, so that rest delays no verdict.
func (c *Controller) heedHangUp(link context.Context) {
	// The link may outlast the tenure, and is not to keep the whole controller in memory.
	hangUps := c.hangUps
	context.AfterFunc(link, func() {
		select {
		case hangUps <- struct{}{}:
		default:
		}
	})
}

func (c *Controller) orders(s *meta.State, n *metaapi.Node) *metaapi.HeartbeatResponse {
	orders := &metaapi.HeartbeatResponse{
		Era:    meta.Era(s.Cluster().Sequence),
		Behind: n.Role == metaapi.Role_METASTORE && !c.liveness.caughtUp(n.ID),
	}
	if n.Role == metaapi.Role_BOOKIE {
		orders.Abandoned = s.Cluster().Abandoned
	}
	if n.Role == metaapi.Role_BROKER {
		now := time.Now()
		orders.Time = clusterTime(s, c.liveness, now)
		orders.Time.SteadyMillis = c.liveness.jumps.note(orders.Time, now).Milliseconds()
	}
	for _, peer := range s.Nodes(metaapi.Role_METASTORE) {
		orders.Metastore = append(orders.Metastore, peer.Address)
	}
	for t := range s.Tombstones(n.ID) {
		if len(orders.Tombstones) == ordersTombstones {
			break
		}
		if !c.buried[*t] && !c.repairs.copying[task{t.Ledger, t.Bookie}] {
			orders.Tombstones = append(orders.Tombstones, t)
		}
	}
	return orders
}

// bury removes the tombstones that any bookie has reported since the last time.
// If the tenure ends first, the bookies are merely asked again.
func (c *Controller) bury(ctx context.Context) error {
	var tombstones []*metaapi.Tombstone
	c.mu.Lock()
	for t := range c.buried {
		tombstones = append(tombstones, &t)
	}
	c.mu.Unlock()
	if len(tombstones) == 0 {
		return nil
	}
	if err := c.propose(ctx, &metaapi.Command{RemoveTombstones: &metaapi.RemoveTombstones{Tombstones: tombstones}}); err != nil {
		return err
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, t := range tombstones {
		delete(c.buried, *t)
	}
	return nil
}
