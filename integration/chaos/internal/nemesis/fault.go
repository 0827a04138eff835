package nemesis

import (
	"fmt"
	"slices"
	"strings"
)

// A Kind is a kind of fault.
type Kind string

// Faults of the processes in Fault.Nodes, of any role.
const (
	// Kill is SIGKILL.
	Kill Kind = "kill"
	// Restart is SIGTERM, and a wait for the exit.
	Restart Kind = "restart"
	// Pause freezes a process.
	Pause Kind = "pause"
	// PowerCut is Kill, and the loss of what was not synced.
	PowerCut Kind = "power-cut"
	// Blackout is a PowerCut of every node at once.
	Blackout Kind = "blackout"
)

// Faults of the links between Fault.Nodes and Fault.Peers, and the clients too if
// Fault.Clients is set. All but OneWay act in both directions.
const (
	// Partition cuts some nodes off from all the others.
	Partition Kind = "partition"
	// OneWay stops only what Nodes send.
	OneWay Kind = "one-way"
	// Partial cuts a node off from some of the others.
	Partial Kind = "partial"
	// Orphan cuts a broker off from the metastore, but not from bookies and clients.
	Orphan Kind = "orphan"
	// Loss drops a share of the packets.
	Loss Kind = "loss"
	// Delay slows the links.
	Delay Kind = "delay"
	// Reset breaks the connections that are open.
	Reset Kind = "reset"
)

// Faults of the disk of the one node in Fault.Nodes, which is a bookie unless
// stated. The schedule waits for the repair.
const (
	// Wipe kills a bookie or metastore node and empties its disk. The schedule has
	// the cluster forget a metastore node before Heal, which starts it with --join.
	Wipe Kind = "wipe"
	// FlipBits inverts bits in what a segment holds, short of the journal's last group.
	FlipBits Kind = "flip-bits"
	// Shorten kills a bookie, and cuts a segment off within what it holds.
	Shorten Kind = "shorten"
	// FullDisk leaves no free space.
	FullDisk Kind = "full-disk"
)

// Changes that an operator makes, which the schedule carries out itself.
const (
	// Scale adds a bookie or broker, and later drains and removes it.
	Scale Kind = "scale"
	// Resize changes how many partitions the workload's topic has.
	Resize Kind = "resize"
)

// Kinds lists every kind.
func Kinds() []Kind {
	return []Kind{
		Kill, Restart, Pause, PowerCut, Blackout,
		Partition, OneWay, Partial, Orphan, Loss, Delay, Reset,
		Wipe, FlipBits, Shorten, FullDisk, Scale, Resize,
	}
}

// ParseKinds reads a list with commas, of kinds that a cluster supports. For "" and
// "all" it returns nil, which stands for all of those.
func ParseKinds(list string, supported []Kind) ([]Kind, error) {
	if list == "" || list == "all" {
		return nil, nil
	}
	var kinds []Kind
	for name := range strings.SplitSeq(list, ",") {
		kind := Kind(strings.TrimSpace(name))
		if !slices.Contains(supported, kind) {
			return nil, fmt.Errorf("this cluster has no fault %q: choose from %v", kind, supported)
		}
		if !slices.Contains(kinds, kind) {
			kinds = append(kinds, kind)
		}
	}
	return kinds, nil
}

// A Fault is one thing to do to a cluster.
type Fault struct {
	Kind  Kind
	Nodes []Node
	// Peers and Clients are the far side of a network fault.
	Peers   []Node
	Clients bool
	// Seed decides whatever is left open, such as which bits or how long a delay.
	Seed uint64
}

// Target names what the fault strikes.
func (f Fault) Target() string {
	far := names(f.Peers)
	if f.Clients {
		far = append(far, "clients")
	}
	near := strings.Join(names(f.Nodes), ",")
	if len(far) == 0 {
		return near
	}
	if f.Kind == OneWay {
		return near + " -> " + strings.Join(far, ",")
	}
	return near + " / " + strings.Join(far, ",")
}

func (f Fault) bookies() []string {
	return names(slices.DeleteFunc(slices.Clone(f.Nodes), func(n Node) bool { return n.Role != Bookie }))
}

func names(nodes []Node) []string {
	list := make([]string, len(nodes))
	for i, n := range nodes {
		list[i] = n.Name
	}
	return list
}
