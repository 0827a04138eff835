package machine

import (
	"slices"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/node"
)

// CheckNode returns why a node may not be recorded as it describes itself, or nil.
func CheckNode(state *meta.State, n *metaapi.Node) *metaapi.MetaError {
	if n == nil || n.ID == "" || n.Address == "" {
		return invalid("a node needs an id and an address")
	}
	if n.Role < metaapi.Role_BROKER || n.Role > metaapi.Role_METASTORE {
		return invalid("node %s has the unknown role %d", n.ID, int64(n.Role))
	}
	switch old := state.Node(n.ID); {
	case n.Format < state.Cluster().Format:
		return refuse(metaapi.Code_REJECTED,
			"the cluster has format %d, and this node's release, %s, supports up to %d; upgrade it",
			state.Format(), n.Version, n.Format)
	case old == nil && Forgotten(state, n.ID):
		advice := "empty its data directory, and it will join as a new one"
		if n.Role == metaapi.Role_BROKER {
			advice = "start it again, and it will join as a new one"
		}
		return refuse(metaapi.Code_REJECTED, "node %s has been drained or forgotten; %s", n.ID, advice)
	case old == nil:
	case old.Role != n.Role:
		return refuse(metaapi.Code_REJECTED, "id %s belongs to a node of another role", n.ID)
	case old.Run > n.Run:
		return refuse(metaapi.Code_REJECTED, "bookie %s is at run %d, but has already been at run %d", n.ID, n.Run, old.Run)
	case state.Format() >= 2 && n.Role == metaapi.Role_BOOKIE && old.Run == n.Run && old.Address != n.Address:
		return refuse(metaapi.Code_REJECTED, "bookie %s has begun run %d at %s, from another copy of its directory",
			n.ID, n.Run, old.Address)
	}
	return nil
}

// Forgotten reports whether an operator has given a node up for good.
func Forgotten(state *meta.State, id string) bool {
	return slices.Contains(state.Cluster().Forgotten, id)
}

// Registered reports whether a node is recorded as it describes itself, and as live unless it is offline.
func Registered(state *meta.State, n *metaapi.Node) bool {
	old := state.Node(n.ID)
	if old == nil {
		return false
	}
	record := recordOf(n, old)
	if state.Format() < node.Format {
		meta.Restrict(record, state.Format())
	}
	return record.Equals(old)
}

// recordOf combines a node's description of itself with the fields that only the metastore sets.
func recordOf(n, old *metaapi.Node) *metaapi.Node {
	record := new(*n)
	record.Live = n.Offline == ""
	record.Draining, record.Rebalancing, record.KafkaID = old.Draining, old.Rebalancing, old.KafkaID
	record.SureSince = max(n.SureSince, old.SureSince)
	return record
}

// whyUnavailable says why a node is given no new work, as in "is down". It returns "" for a node that takes work.
func whyUnavailable(n *metaapi.Node) string {
	switch {
	case n.Offline != "":
		return "is offline: " + n.Offline
	case !n.Live:
		return "is down"
	case n.Leaving:
		return "is shutting down"
	case n.Draining:
		return "is being drained"
	case n.ReadOnly != "":
		return "is read-only: " + n.ReadOnly
	}
	return ""
}

func (d *decision) register(n *metaapi.Node) refusal {
	if refusal := CheckNode(d.state, n); refusal != nil || Registered(d.state, n) {
		return refusal
	}
	old := d.state.Node(n.ID)
	// A broker loses its share when it dies. A bookie's is still on its disk.
	arriving := old == nil || !old.Live && old.Role == metaapi.Role_BROKER
	if old == nil {
		old = &metaapi.Node{}
	}
	record := recordOf(n, old)
	if arriving {
		record.Rebalancing = d.needsRebalance(record)
	}
	if record.KafkaAddress != "" {
		record.KafkaID = d.kafkaID(record.KafkaAddress)
	}
	d.change(metaapi.Change{Node: record})
	if record.SureSince > old.SureSince {
		d.unconfirmCopies(n.ID)
	}
	return nil
}

// needsRebalance reports whether a node that has just arrived may have partitions or ledgers to take a share of.
func (d *decision) needsRebalance(n *metaapi.Node) bool {
	return n.Role != metaapi.Role_METASTORE && !n.Draining && d.state.Totals().Topics > 0
}

// editNode changes a node's record, if it has one.
func (d *decision) editNode(id string, edit func(*metaapi.Node)) {
	if old := d.state.Node(id); old != nil {
		n := new(*old)
		edit(n)
		if !n.Equals(old) {
			d.change(metaapi.Change{Node: n})
		}
	}
}

func (d *decision) markDead(id string) { d.editNode(id, func(n *metaapi.Node) { n.Live = false }) }

func (d *decision) endRebalance(id string) {
	d.editNode(id, func(n *metaapi.Node) { n.Rebalancing = false })
}

func (d *decision) drain(c *metaapi.Drain) refusal {
	n := d.state.Node(c.Node)
	if n == nil {
		return invalid("the cluster has no node %q", c.Node)
	}
	if n.Draining != c.Cancel {
		return nil
	}
	if !c.Cancel {
		if refusal := d.checkRemaining(n); refusal != nil {
			return refusal
		}
	}
	d.editNode(n.ID, func(n *metaapi.Node) {
		n.Draining = !c.Cancel
		n.Rebalancing = d.needsRebalance(n)
	})
	return nil
}

// checkRemaining makes sure that the live brokers or bookies can do without one.
func (d *decision) checkRemaining(going *metaapi.Node) refusal {
	remaining := len(slices.DeleteFunc(d.state.Nodes(going.Role), func(n *metaapi.Node) bool {
		return n == going || !n.Live || n.Leaving || n.Draining
	}))
	if going.Role == metaapi.Role_BROKER && going.Live && remaining == 0 {
		return invalid("cannot drain the broker at %s: no other could take its partitions; start another first",
			going.Address)
	}
	if going.Role != metaapi.Role_BOOKIE {
		return nil
	}
	for _, t := range d.state.Topics() {
		if remaining < int(t.Replicas) {
			return refuse(metaapi.Code_NOT_ENOUGH_BOOKIES,
				"cannot drain the bookie at %s: topic %q needs a live bookie for each of its replicas (%d), "+
					"and %d would remain; add a bookie or lower the replicas first",
				going.Address, t.Name, t.Replicas, remaining)
		}
	}
	return nil
}

// removeNode leaves no partition, copy or tombstone whose node has no record.
func (d *decision) removeNode(id string) {
	n := d.state.Node(id)
	if n == nil || n.Live || d.state.Usage(id).Ledgers > 0 || !n.Draining && d.state.TombstoneCount(id) > 0 {
		return
	}
	if n.Draining && n.Role != metaapi.Role_BROKER {
		// The operator was told that the node is safe to destroy, so it must not come back as a new one.
		_ = d.forget(id) // It is dead, so this is not refused.
		return
	}
	d.releasePartitions(id)
	d.change(metaapi.Change{RemovedNode: &id})
}

func (d *decision) releasePartitions(broker string) {
	for p := range d.state.Partitions() {
		if p.Owner == broker {
			d.startEpoch(*p, "")
		}
	}
}

// forget leaves write sets alone: recovery must know how many members there were.
func (d *decision) forget(id string) refusal {
	n := d.state.Node(id)
	switch {
	case id == "":
		return invalid("the command names no node")
	case Forgotten(d.state, id):
		return nil
	case n != nil && n.Live:
		return invalid("the node at %s is live, and only a dead one can be forgotten", n.Address)
	}
	d.releasePartitions(id)
	for _, l := range d.ledgersOn(id) {
		d.setCopies(l, withoutCopyOn(l.Copies, id))
	}
	for t := range d.state.Tombstones(id) {
		d.change(metaapi.Change{RemovedTombstone: t})
	}
	if n != nil {
		d.change(metaapi.Change{RemovedNode: &id})
	}
	cluster := d.editCluster()
	cluster.Forgotten = append(slices.Clip(cluster.Forgotten), id)
	return nil
}
