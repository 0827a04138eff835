package control

import (
	"context"
	"log/slog"

	"github.com/quire-mq/quire/internal/gen/bookieapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/metastore/internal/machine"
	"github.com/quire-mq/quire/metastore/internal/repair"
)

// maxResponseTombstones bounds the tombstones in one answer to a heartbeat.
const maxResponseTombstones = 1024

// Heartbeat notes that a node is alive, and answers once the metadata says so too. conn ends when the connection that
// carried the heartbeat closes. A refusal is a *metaapi.MetaError.
func (c *Controller) Heartbeat(ctx, conn context.Context, beat *metaapi.Heartbeat) (*metaapi.HeartbeatResponse, error) {
	var (
		refusal    *metaapi.MetaError
		registered bool
		old        *metaapi.Node
		response   *metaapi.HeartbeatResponse
	)
	c.view(func(v view) {
		if refusal = machine.CheckNode(v.State, beat.GetNode()); refusal != nil {
			return
		}
		if !v.live.UsedConn(beat.Node.ID, conn.Done()) {
			c.wakeOnClose(conn)
		}
		v.live.Record(beat, conn.Done(), v.Version(), v.now)
		c.tombstones.noteDeleted(v, beat)
		registered, old = machine.Registered(v.State, beat.Node), v.Node(beat.Node.ID)
		response = c.respond(v, beat.Node)
	})
	if refusal != nil {
		return nil, refusal
	}
	if beat.Unreached {
		response.Probing = true
		c.probe(beat.Node)
	}
	if registered {
		return response, nil
	}

	if err := c.apply(ctx, &metaapi.Command{RegisterNode: &metaapi.Register{Node: beat.Node}}); err != nil {
		return nil, err
	}
	if reason := beat.Node.Offline; reason != "" {
		c.cfg.Logger.Error("a bookie has taken itself offline", logAttrs(beat.Node, "reason", reason)...)
	} else if old == nil || !old.Live {
		c.cfg.Logger.Info("a node is up", logAttrs(beat.Node)...)
	}
	return response, nil
}

func (c *Controller) respond(v view, n *metaapi.Node) *metaapi.HeartbeatResponse {
	response := &metaapi.HeartbeatResponse{Era: meta.Era(v.Cluster().Sequence), Tombstones: c.tombstones.due(v, n.ID)}
	switch n.Role {
	case metaapi.Role_METASTORE:
		response.Behind = !v.live.CaughtUp(n.ID)
	case metaapi.Role_BOOKIE:
		response.Abandoned = v.Cluster().Abandoned
	case metaapi.Role_BROKER:
		response.Time = clusterTime(v)
		response.Time.SteadyMillis = c.jumps.note(response.Time, v.now).Milliseconds()
	}
	for _, peer := range v.Nodes(metaapi.Role_METASTORE) {
		response.Metastore = append(response.Metastore, peer.Address)
	}
	return response
}

// probe calls a bookie at its advertised address. Only the call's arrival matters, and the bookie asks for another
// with each heartbeat until one arrives.
func (c *Controller) probe(bookie *metaapi.Node) {
	args := &bookieapi.BookieProbeArgs{Bookie: bookie.ID}
	c.cfg.Pool.Conn(bookie.Address).Go("probe", args, new(bookieapi.BookieProbeResult), func(error) {})
}

// wakeOnClose has Run woken when a connection closes, so that an idle controller is no slower to find a node dead.
func (c *Controller) wakeOnClose(conn context.Context) {
	// The connection may outlast the term, and must not keep the whole controller in memory.
	disconnects := c.disconnects
	context.AfterFunc(conn, func() {
		select {
		case disconnects <- struct{}{}:
		default:
		}
	})
}

// markDead records as dead the nodes whose heartbeats have stopped.
func (c *Controller) markDead(ctx context.Context) error {
	var dead []*metaapi.Node
	c.view(func(v view) {
		v.live.Slack = c.raft.Slack()
		dead = v.live.FindDead(v.AllNodes(), v.now)
	})
	var commands []*metaapi.Command
	for _, n := range dead {
		if n.ID == c.cfg.Self {
			continue
		}
		level := slog.LevelWarn
		if n.Leaving || n.Draining {
			level = slog.LevelInfo
		} else {
			c.cfg.Metrics.Deaths.Inc()
		}
		c.cfg.Logger.Log(ctx, level, "a node is down", logAttrs(n)...)
		commands = append(commands, &metaapi.Command{MarkDead: &metaapi.MarkDead{Node: n.ID}})
	}
	return c.propose(ctx, commands...)
}

// tombstones hands each bookie its tombstones, and removes those that it has carried out.
type tombstones struct {
	*leader
	// deleted holds the tombstones that are carried out, but still in the metadata. The leader's lock guards it.
	deleted map[metaapi.Tombstone]bool
}

func (ts *tombstones) due(v view, bookie string) (due []*metaapi.Tombstone) {
	for t := range v.Tombstones(bookie) {
		if len(due) == maxResponseTombstones {
			break
		}
		if !ts.deleted[*t] && !v.repairs.Copying[repair.Task{Ledger: t.Ledger, Bookie: t.Bookie}] {
			due = append(due, t)
		}
	}
	return due
}

func (ts *tombstones) noteDeleted(v view, beat *metaapi.Heartbeat) {
	for _, t := range beat.Deleted {
		if t.Equals(v.Tombstone(beat.Node.ID, t.Ledger)) {
			ts.deleted[*t] = true
		}
	}
}

// removeDeleted takes the deleted tombstones out of the metadata, all in one command. If the term ends first, the
// bookies are merely asked again.
func (ts *tombstones) removeDeleted(ctx context.Context) error {
	remove := &metaapi.RemoveTombstones{}
	ts.mu.Lock()
	for t := range ts.deleted {
		remove.Tombstones = append(remove.Tombstones, &t)
	}
	ts.mu.Unlock()
	if len(remove.Tombstones) == 0 {
		return nil
	}
	if err := ts.propose(ctx, &metaapi.Command{RemoveTombstones: remove}); err != nil {
		return err
	}
	ts.mu.Lock()
	defer ts.mu.Unlock()
	for _, t := range remove.Tombstones {
		delete(ts.deleted, *t)
	}
	return nil
}
