package machine

import (
	"slices"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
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
	case old == nil:
	case old.Role != n.Role:
		return refuse(metaapi.Code_REJECTED, "id %s belongs to a node of another role", n.ID)
	case old.Run > n.Run:
		return refuse(metaapi.Code_REJECTED, "bookie %s is at run %d, but has already been at run %d", n.ID, n.Run, old.Run)
	}
	return nil
}

// Registered reports whether a node is recorded as it describes itself, and as live.
func Registered(state *meta.State, n *metaapi.Node) bool {
	return withLive(n, true).Equals(state.Node(n.ID))
}

func withLive(n *metaapi.Node, live bool) *metaapi.Node {
	record := *n
	record.Live = live
	return &record
}

func (d *decision) register(n *metaapi.Node) refusal {
	if refusal := CheckNode(d.state, n); refusal != nil {
		return refusal
	}
	if !Registered(d.state, n) {
		d.change(metaapi.Change{Node: withLive(n, true)})
	}
	return nil
}

func (d *decision) markDead(id string) {
	if n := d.state.Node(id); n != nil && n.Live {
		d.change(metaapi.Change{Node: withLive(n, false)})
	}
}

// removeNode also disowns the node's partitions, so an owner always has a record.
func (d *decision) removeNode(id string) {
	if n := d.state.Node(id); n == nil || n.Live {
		return
	}
	var owned []meta.PartitionKey
	for p := range d.state.Partitions() {
		if p.Owner == id {
			owned = append(owned, meta.KeyOf(p))
		}
	}
	slices.SortFunc(owned, meta.PartitionKey.Compare)
	for _, key := range owned {
		d.startEpoch(*d.state.Partition(key), "")
	}
	d.change(metaapi.Change{RemovedNode: &id})
}
