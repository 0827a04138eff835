package nemesis

import (
	"math/rand/v2"
	"slices"
	"time"
)

// A step is a fault with its timing, counted from the start of its round.
type step struct {
	Fault
	delay, hold time.Duration
	// role is what Scale adds.
	role Role
	// crash is how OldDisk and TornWrite stop their node.
	crash crash
	// eraBookie is the bookie that confirms a Restore, and resize says to have the topic resized after its backup.
	eraBookie Node
	resize    bool
}

// A crash is a fault that stops nodes. If it stops them all, two peers of the node whose disk is harmed may have faults
// of their links too: one is behind when they stop, and the other is late when they start. The last writes are then
// only on the harmed disk and the late node.
type crash struct{ stop, behind, late Fault }

// A planner draws rounds of faults. They depend on nothing but its seed, its
// kinds and the nodes that the cluster began with.
type planner struct {
	random *rand.Rand
	nodes  []Node
	// kinds are those to draw, and supported those that a crash may be made of.
	kinds, supported []Kind
	hold             time.Duration
	// pending holds the kinds yet to come before any comes round again.
	pending []Kind
}

func newPlanner(seed uint64, nodes []Node, kinds, supported []Kind, hold time.Duration) *planner {
	return &planner{random: rand.New(rand.NewPCG(seed, 0)), nodes: nodes, kinds: kinds, supported: supported, hold: hold}
}

func (p *planner) shuffle() {
	p.pending = slices.Clone(p.kinds)
	for _, frequent := range []Kind{Orphan, Orphan, Resize, Resize} {
		if slices.Contains(p.kinds, frequent) {
			p.pending = append(p.pending, frequent)
		}
	}
	p.random.Shuffle(len(p.pending), func(i, j int) { p.pending[i], p.pending[j] = p.pending[j], p.pending[i] })
}

// round returns from one to four faults that may overlap.
func (p *planner) round() (steps []step) {
	for range 1 + p.random.IntN(4) {
		if len(p.pending) == 0 {
			p.shuffle()
		}
		s := p.draw(p.pending[0])
		if slices.ContainsFunc(steps, s.conflictsWith) {
			break
		}
		if len(steps) > 0 {
			s.delay = p.upTo(p.hold)
		}
		steps, p.pending = append(steps, s), p.pending[1:]
	}
	return steps
}

func (s step) conflictsWith(other step) bool {
	switch {
	case s.Kind == Restore || other.Kind == Restore:
		return true
	case s.Kind == other.Kind && (s.Kind == Scale || s.Kind == Resize || s.Kind == WrongClock):
		return true
	case s.Kind == Scale && other.stopsAll(), s.stopsAll() && other.Kind == Scale:
		return true
	case s.Kind.onDisk() && other.Kind.onDisk(), s.Kind.onCalls() && other.Kind.onCalls():
		return true
	}
	return slices.ContainsFunc(s.occupiedNodes(), func(n Node) bool { return slices.Contains(other.occupiedNodes(), n) })
}

// occupiedNodes returns the nodes that a step stops, or whose disks it touches.
func (s step) occupiedNodes() []Node {
	switch {
	case s.Kind.onNetwork() || s.Kind == WrongClock:
		return nil
	case s.crash.stop.Kind != "":
		return s.crash.stop.Nodes
	}
	return s.Nodes
}

func (s step) stopsAll() bool { return s.Kind == Blackout || len(s.crash.stop.Nodes) > 1 }

func (k Kind) onDisk() bool {
	return slices.Contains([]Kind{Wipe, FlipBits, Shorten, FullDisk, OldDisk, TornWrite}, k)
}

func (k Kind) onCalls() bool { return k == LateCalls || k == RepeatedCalls }

func (k Kind) onNetwork() bool {
	return slices.Contains([]Kind{Partition, OneWay, Partial, Orphan, Loss, Delay, Reset}, k)
}

func (p *planner) draw(kind Kind) step {
	s := step{Fault: Fault{Kind: kind, Seed: p.random.Uint64()}, hold: p.hold/10 + p.upTo(p.hold)}
	// Only a long silence gets a node declared dead, and replaced while it still runs.
	if silent := slices.Contains([]Kind{Pause, Partition, OneWay, Partial}, kind); kind == Orphan || silent && p.chance(2) {
		s.hold = 3 * p.hold
	}
	role := []Role{Metastore, Bookie, Broker}[p.random.IntN(3)]
	switch kind {
	case Kill, Restart, Pause, PowerCut:
		s.Nodes = p.pick(1, p.of(role))
		if p.chance(4) {
			s.Nodes = p.pick(2, p.nodes)
		}
	case Blackout:
		s.Nodes = p.nodes
	case Partition:
		s.Nodes = p.pick(1+p.random.IntN(len(p.nodes)/2), p.nodes)
		s.Peers, s.Clients = p.except(s.Nodes), p.chance(2)
	case OneWay:
		s.Nodes = p.pick(1, p.of(role))
		s.Peers, s.Clients = p.except(s.Nodes), p.chance(2)
		if p.chance(2) {
			s.Nodes, s.Peers, s.Clients = s.Peers, s.Nodes, false
		}
	case Partial:
		s.Nodes = p.pick(1, p.of(role))
		others := p.except(s.Nodes)
		s.Peers = p.pick(2+p.random.IntN(len(others)-2), others)
	case Orphan:
		s.Nodes, s.Peers = p.pick(1, p.of(Broker)), p.of(Metastore)
	case Loss, Delay, Reset:
		s.Nodes = p.pick(1, p.of(role))
		s.Peers, s.Clients = p.except(s.Nodes), true
	case Wipe:
		s.Nodes = p.pick(1, p.of(Bookie))
		if p.chance(3) {
			s.Nodes = p.pick(1, p.of(Metastore))
		}
	case FlipBits, Shorten, FullDisk:
		s.Nodes = p.pick(1, p.of(Bookie))
	case OldDisk, TornWrite:
		s.Nodes = p.pick(1, p.of(p.storingRole()))
		s.crash = p.drawCrash(s.Nodes[0])
	case WrongClock:
		// Owners see to retention, and do so when a ledger is closed.
		s.Nodes, s.hold = p.pick(1, p.of(role)), 2*p.hold
	case SlowSync:
		s.hold += p.hold / 2
		s.Nodes = p.of(p.storingRole())
		if p.chance(3) {
			s.Nodes = p.pick(1, s.Nodes)
		}
	case Restore:
		s.Nodes, s.eraBookie, s.resize = p.of(Metastore), p.pick(1, p.of(Bookie))[0], p.chance(2)
		s.hold += p.hold / 2
	case Scale:
		s.role = []Role{Bookie, Broker}[p.random.IntN(2)]
	}
	return s
}

func (p *planner) storingRole() Role { return []Role{Metastore, Bookie}[p.random.IntN(2)] }

// drawCrash stops a node alone, or in two cases of three with all the others.
func (p *planner) drawCrash(target Node) (c crash) {
	fault := func(nodes []Node, kinds ...Kind) Fault {
		kinds = slices.DeleteFunc(kinds, func(k Kind) bool { return !slices.Contains(p.supported, k) })
		return Fault{Kind: kinds[p.random.IntN(len(kinds))], Nodes: nodes, Seed: p.random.Uint64()}
	}
	if p.chance(3) {
		return crash{stop: fault([]Node{target}, Kill, PowerCut)}
	}
	c.stop = fault(p.nodes, Kill, Blackout, Blackout, Blackout)
	if p.chance(4) {
		return c
	}
	peers := slices.DeleteFunc(p.of(target.Role), func(n Node) bool { return n == target })
	order := p.random.Perm(len(peers))
	c.behind, c.late = fault([]Node{peers[order[0]]}, Partition), fault([]Node{peers[order[1]]}, Partition, Delay)
	c.behind.Peers, c.late.Peers = p.except(c.behind.Nodes), p.except(c.late.Nodes)
	return c
}

func (p *planner) chance(oneIn int) bool { return p.random.IntN(oneIn) == 0 }

func (p *planner) upTo(d time.Duration) time.Duration {
	return time.Duration(p.random.Int64N(int64(d)))
}

func (p *planner) of(role Role) []Node {
	return slices.DeleteFunc(slices.Clone(p.nodes), func(n Node) bool { return n.Role != role })
}

func (p *planner) except(nodes []Node) []Node {
	return slices.DeleteFunc(slices.Clone(p.nodes), func(n Node) bool { return slices.Contains(nodes, n) })
}

func (p *planner) pick(count int, from []Node) (picked []Node) {
	for _, i := range slices.Sorted(slices.Values(p.random.Perm(len(from))[:count])) {
		picked = append(picked, from[i])
	}
	return picked
}
