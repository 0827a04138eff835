package nemesis

import (
	"math/rand/v2"
	"slices"
	"time"
)

// A move is a fault with its timing, counted from the start of its round.
type move struct {
	Fault
	delay, hold time.Duration
	// role is what Scale adds.
	role Role
	// crash is how OldDisk and TornWrite stop their node.
	crash crash
	// witness is the bookie that confirms a Restore, and resize has the topic resized after its backup.
	witness Node
	resize  bool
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
	// deck holds the kinds yet to come before any comes round again.
	deck []Kind
}

func newPlanner(seed uint64, nodes []Node, kinds, supported []Kind, hold time.Duration) *planner {
	return &planner{random: rand.New(rand.NewPCG(seed, 0)), nodes: nodes, kinds: kinds, supported: supported, hold: hold}
}

func (p *planner) shuffle() {
	p.deck = slices.Clone(p.kinds)
	for _, favourite := range []Kind{Orphan, Orphan, Resize, Resize} {
		if slices.Contains(p.kinds, favourite) {
			p.deck = append(p.deck, favourite)
		}
	}
	p.random.Shuffle(len(p.deck), func(i, j int) { p.deck[i], p.deck[j] = p.deck[j], p.deck[i] })
}

// round returns from one to four faults that may overlap.
func (p *planner) round() (moves []move) {
	for range 1 + p.random.IntN(4) {
		if len(p.deck) == 0 {
			p.shuffle()
		}
		m := p.draw(p.deck[0])
		if slices.ContainsFunc(moves, m.clashes) {
			break
		}
		if len(moves) > 0 {
			m.delay = p.upTo(p.hold)
		}
		moves, p.deck = append(moves, m), p.deck[1:]
	}
	return moves
}

func (m move) clashes(other move) bool {
	switch {
	case m.Kind == Restore || other.Kind == Restore:
		return true
	case m.Kind == other.Kind && (m.Kind == Scale || m.Kind == Resize || m.Kind == WrongClock):
		return true
	case m.Kind == Scale && other.stopsAll(), m.stopsAll() && other.Kind == Scale:
		return true
	case m.Kind.onDisk() && other.Kind.onDisk(), m.Kind.onCalls() && other.Kind.onCalls():
		return true
	}
	return slices.ContainsFunc(m.takes(), func(n Node) bool { return slices.Contains(other.takes(), n) })
}

// takes returns the nodes that a move stops, or whose disks it touches.
func (m move) takes() []Node {
	switch {
	case m.Kind.onNetwork() || m.Kind == WrongClock:
		return nil
	case m.crash.stop.Kind != "":
		return m.crash.stop.Nodes
	}
	return m.Nodes
}

func (m move) stopsAll() bool { return m.Kind == Blackout || len(m.crash.stop.Nodes) > 1 }

func (k Kind) onDisk() bool {
	return slices.Contains([]Kind{Wipe, FlipBits, Shorten, FullDisk, OldDisk, TornWrite}, k)
}

func (k Kind) onCalls() bool { return k == LateCalls || k == RepeatedCalls }

func (k Kind) onNetwork() bool {
	return slices.Contains([]Kind{Partition, OneWay, Partial, Orphan, Loss, Delay, Reset}, k)
}

func (p *planner) draw(kind Kind) move {
	m := move{Fault: Fault{Kind: kind, Seed: p.random.Uint64()}, hold: p.hold/10 + p.upTo(p.hold)}
	// Only a long silence gets a node declared dead, and replaced behind its back.
	if silent := slices.Contains([]Kind{Pause, Partition, OneWay, Partial}, kind); kind == Orphan || silent && p.chance(2) {
		m.hold = 3 * p.hold
	}
	role := []Role{Metastore, Bookie, Broker}[p.random.IntN(3)]
	switch kind {
	case Kill, Restart, Pause, PowerCut:
		m.Nodes = p.pick(1, p.of(role))
		if p.chance(4) {
			m.Nodes = p.pick(2, p.nodes)
		}
	case Blackout:
		m.Nodes = p.nodes
	case Partition:
		m.Nodes = p.pick(1+p.random.IntN(len(p.nodes)/2), p.nodes)
		m.Peers, m.Clients = p.except(m.Nodes), p.chance(2)
	case OneWay:
		m.Nodes = p.pick(1, p.of(role))
		if m.Peers, m.Clients = p.except(m.Nodes), p.chance(2); p.chance(2) {
			m.Nodes, m.Peers, m.Clients = m.Peers, m.Nodes, false
		}
	case Partial:
		m.Nodes = p.pick(1, p.of(role))
		others := p.except(m.Nodes)
		m.Peers = p.pick(2+p.random.IntN(len(others)-2), others)
	case Orphan:
		m.Nodes, m.Peers = p.pick(1, p.of(Broker)), p.of(Metastore)
	case Loss, Delay, Reset:
		m.Nodes = p.pick(1, p.of(role))
		m.Peers, m.Clients = p.except(m.Nodes), true
	case Wipe:
		if m.Nodes = p.pick(1, p.of(Bookie)); p.chance(3) {
			m.Nodes = p.pick(1, p.of(Metastore))
		}
	case FlipBits, Shorten, FullDisk:
		m.Nodes = p.pick(1, p.of(Bookie))
	case OldDisk, TornWrite:
		m.Nodes = p.pick(1, p.of(p.storingRole()))
		m.crash = p.drawCrash(m.Nodes[0])
	case WrongClock:
		// Owners see to retention, and do so when a ledger is closed.
		m.Nodes, m.hold = p.pick(1, p.of(role)), 2*p.hold
	case SlowSync:
		m.hold += p.hold / 2
		if m.Nodes = p.of(p.storingRole()); p.chance(3) {
			m.Nodes = p.pick(1, m.Nodes)
		}
	case Restore:
		m.Nodes, m.witness, m.resize = p.of(Metastore), p.pick(1, p.of(Bookie))[0], p.chance(2)
		m.hold += p.hold / 2
	case Scale:
		m.role = []Role{Bookie, Broker}[p.random.IntN(2)]
	}
	return m
}

func (p *planner) storingRole() Role { return []Role{Metastore, Bookie}[p.random.IntN(2)] }

// drawCrash stops a node alone, or in two cases of three with all the others.
func (p *planner) drawCrash(victim Node) (c crash) {
	fault := func(nodes []Node, kinds ...Kind) Fault {
		kinds = slices.DeleteFunc(kinds, func(k Kind) bool { return !slices.Contains(p.supported, k) })
		return Fault{Kind: kinds[p.random.IntN(len(kinds))], Nodes: nodes, Seed: p.random.Uint64()}
	}
	if p.chance(3) {
		return crash{stop: fault([]Node{victim}, Kill, PowerCut)}
	}
	if c.stop = fault(p.nodes, Kill, Blackout, Blackout, Blackout); p.chance(4) {
		return c
	}
	peers := slices.DeleteFunc(p.of(victim.Role), func(n Node) bool { return n == victim })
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
