package control

import (
	"context"
	"log/slog"
	"slices"
	"time"

	"github.com/quire-mq/quire/internal/gen/bookieapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/metastore/internal/liveness"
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
		// A node sends one heartbeat at a time. So if this one has merely been delayed, nobody waits for the refusal.
		if v.live.Superseded(beat) {
			refusal = &metaapi.MetaError{Code: metaapi.Code_REJECTED, Message: "its process has gone back in time, " +
				"as when a virtual machine is resumed from a snapshot; start it again, and it will check its disk"}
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

// probe calls a bookie at its advertised address. Only the call's arrival matters, and the bookie asks for another with
// each heartbeat until one arrives.
func (c *Controller) probe(bookie *metaapi.Node) {
	args := &bookieapi.BookieProbeArgs{Bookie: bookie.ID}
	c.cfg.Pool.Conn(bookie.Address).Go("probe", args, new(bookieapi.BookieProbeResult), func(error) {})
}

// wakeOnClose wakes Run when a connection closes, so that an idle controller is no slower to find a node dead.
func (c *Controller) wakeOnClose(conn context.Context) {
	// The connection may outlast the term, and must not keep the whole controller in memory.
	context.AfterFunc(conn, c.disconnects.Notify)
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

// ClockTolerance is how far apart two clocks may be and still agree. It is well above the delay of a heartbeat.
const ClockTolerance = 10 * time.Second

// clusterTime returns the median of the machines' wall clocks, or the earlier of the middle two. A machine counts once
// however many nodes it runs, so one wrong clock among three is never chosen.
func clusterTime(v view) *metaapi.ClusterTime {
	machines := make(map[string][]time.Time)
	var hasBookie, hasMetastore, hasClockless bool
	var jumps []*metaapi.ClockJump
	for beat := range v.live.All() {
		if !v.live.Recent(beat.Node.ID, v.now) {
			continue
		}
		hasBookie = hasBookie || beat.Node.Role == metaapi.Role_BOOKIE
		hasMetastore = hasMetastore || beat.Node.Role == metaapi.Role_METASTORE
		if beat.Clock == nil {
			hasClockless = true
			continue
		}
		if totalSize(beat.Clock.Jumps) > totalSize(jumps) {
			jumps = beat.Clock.Jumps
		}
		machines[beat.Clock.Machine] = append(machines[beat.Clock.Machine], readingAt(beat, beat.Clock.WallMillis, v.now))
	}
	var clocks []time.Time
	for _, readings := range machines {
		// These differ by their heartbeats' delays, or by more if cloned virtual machines go by one name.
		slices.SortFunc(readings, time.Time.Compare)
		clocks = append(clocks, readings[len(readings)/2])
	}
	slices.SortFunc(clocks, time.Time.Compare)
	if len(clocks) == 0 {
		return &metaapi.ClusterTime{Agreement: metaapi.Agreement_PENDING}
	}
	earlier, later := clocks[(len(clocks)-1)/2], clocks[len(clocks)/2]
	result := &metaapi.ClusterTime{Millis: earlier.UnixMilli(), Agreement: metaapi.Agreement_UNCONFIRMED}
	switch {
	case hasMetastore && len(clocks) > 1 && clocks[len(clocks)-1].Sub(clocks[0]) <= ClockTolerance:
		// A new leader need not wait for the other clocks unless one differs, which may be its own.
		result.Agreement = metaapi.Agreement_AGREED
	case !hasBookie || awaitsClock(v):
		// Nothing can be written without a bookie, so it costs nothing to wait for one's clock.
		result.Agreement = metaapi.Agreement_PENDING
	case later.Sub(earlier) > ClockTolerance:
		// Either may be wrong, and the time serves only for stamps. A message that is stamped too late still expires by its
		// ledger's age. One that is stamped too early would be deleted once the clocks agree.
		result.Millis = later.UnixMilli()
	case len(clocks) > 1:
		result.Agreement = metaapi.Agreement_AGREED
	case !hasClockless:
		// The whole cluster is on one machine, so its clock can be checked only against its own past jumps.
		result.Agreement, result.Jumps = metaapi.Agreement_AGREED, jumps
	}
	return result
}

// readingAt advances a time that came with a heartbeat to the present.
func readingAt(beat *liveness.Beat, millis int64, now time.Time) time.Time {
	return time.UnixMilli(millis).Add(now.Sub(beat.At))
}

// A jumpTimer measures, by the leader's monotonic clock, how long the cluster time has run without a jump. A broker
// whose machine has been suspended sees a jump where there was none, and learns that from this.
type jumpTimer struct {
	// last is the last agreed time, and at is when it was given out. There has been no jump from since on.
	last, at, since time.Time
}

// smallestJump is well above the differences in the delays of heartbeats.
const smallestJump = time.Second

// note takes in a time that a broker is given, and returns how long the time has run without a jump.
func (j *jumpTimer) note(result *metaapi.ClusterTime, now time.Time) time.Duration {
	if result.Agreement != metaapi.Agreement_AGREED {
		return 0
	}
	expected := j.last.Add(now.Sub(j.at))
	j.last, j.at = time.UnixMilli(result.Millis), now
	if j.since.IsZero() || j.last.Sub(expected).Abs() > smallestJump {
		j.since = now
	}
	return now.Sub(j.since)
}

func totalSize(jumps []*metaapi.ClockJump) (millis int64) {
	for _, jump := range jumps {
		millis += jump.SizeMillis
	}
	return millis
}

// awaitsClock reports whether a bookie or metastore node is about to be heard from, or else found dead. Brokers are not
// waited for, since each one that restarts leaves a record behind that seems live.
func awaitsClock(v view) bool {
	return slices.ContainsFunc(v.AllNodes(), func(n *metaapi.Node) bool {
		return n.Live && n.Role != metaapi.Role_BROKER && !v.live.Recent(n.ID, v.now)
	})
}
