package nemesis

import (
	"fmt"
	"slices"
	"strings"
	"time"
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

// Faults that take the disk of the one bookie or metastore node in Fault.Nodes back in time. The schedule stops the
// node between Inject and Confirm, which does the harm, and starts it again itself. It waits for the repair.
const (
	// OldDisk copies the disk at Inject, and puts that copy back.
	OldDisk Kind = "old-disk"
	// TornWrite inverts Fault.Bits bits in the last thing that was written.
	TornWrite Kind = "torn-write"
)

// Faults of the machines of Fault.Nodes, which last through restarts.
const (
	// WrongClock sets one wall clock off by Fault.ClockOffset.
	WrongClock Kind = "wrong-clock"
	// SlowSync adds Fault.SyncDelay to each sync of bookies or metastore nodes.
	SlowSync Kind = "slow-sync"
)

// Faults of admin calls, which the schedule has its Operator carry out.
const (
	// LateCalls delivers a call's first try only after a later change of the same thing.
	LateCalls Kind = "late-calls"
	// RepeatedCalls loses a call's reply, and delivers the call once more after a later change.
	RepeatedCalls Kind = "repeated-calls"
)

// Restore kills and wipes the metastore's nodes, which are Fault.Nodes, and starts the first from Fault.Backup. Heal
// has the others join it.
const Restore Kind = "restore"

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
		OldDisk, TornWrite, WrongClock, SlowSync, LateCalls, RepeatedCalls, Restore,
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
	// Backup is what Restore restores.
	Backup []byte
}

// ClockOffset is from 2 to 30 whole days, ahead in two cases of three.
func (f Fault) ClockOffset() time.Duration {
	offset := time.Duration(2+f.Seed%29) * 24 * time.Hour
	if f.Seed%3 == 0 {
		return -offset
	}
	return offset
}

// Bits is 1 in one case of three, and otherwise from 2 to 17. A checksum can tell one wrong bit from a torn write, but
// no more than one.
func (f Fault) Bits() int {
	if f.Seed%3 == 0 {
		return 1
	}
	return int(2 + f.Seed%16)
}

// SyncDelay is from 150 to 199 ms.
func (f Fault) SyncDelay() time.Duration { return time.Duration(150+f.Seed%50) * time.Millisecond }

// Target names the nodes and links that the fault affects.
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

// leavesDamage reports whether a bookie is left with bad bytes, which its scrub may be the first to find.
func (f Fault) leavesDamage() bool {
	return f.Kind == FlipBits || f.Kind == Shorten || f.Kind == TornWrite && f.Nodes[0].Role == Bookie
}
