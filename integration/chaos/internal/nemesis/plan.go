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
}

// A planner draws rounds of faults. They depend on nothing but its seed, its
// kinds and the nodes that the cluster began with.
type planner struct {
	random *rand.Rand
	nodes  []Node
	kinds  []Kind
	hold   time.Duration
	// deck holds the kinds yet to come before any comes round again.
	deck []Kind
}

func newPlanner(seed uint64, nodes []Node, kinds []Kind, hold time.Duration) *planner {
	return &planner{random: rand.New(rand.NewPCG(seed, 0)), nodes: nodes, kinds: kinds, hold: hold}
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
	case m.Kind == other.Kind && (m.Kind == Scale || m.Kind == Resize):
		return true
	case m.Kind == Scale && other.Kind == Blackout, m.Kind == Blackout && other.Kind == Scale:
		return true
	case m.Kind.onDisk() && other.Kind.onDisk():
		return true
	case m.Kind.onNetwork() || other.Kind.onNetwork():
		return false
	}
	return slices.ContainsFunc(m.Nodes, func(n Node) bool { return slices.Contains(other.Nodes, n) })
}

func (k Kind) onDisk() bool { return slices.Contains([]Kind{Wipe, FlipBits, Shorten, FullDisk}, k) }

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
	case Scale:
		m.role = []Role{Bookie, Broker}[p.random.IntN(2)]
	}
	return m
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
