package control

import (
	"cmp"
	"slices"
	"time"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/metastore/internal/machine"
)

const (
	// movingLimit bounds the partitions that have heirs at one time.
	movingLimit = 64
	// handoverLimit is how long an owner has to hand over before it is overruled.
	handoverLimit = 4 * time.Second
)

// A balancer moves partitions between live brokers, and does no I/O. It moves
// them only off a broker that is draining or on to one that is owed its share,
// so that a new leader moves nothing and an operator's move stays put.
type balancer struct {
	// since holds when each claim was first seen to have an heir.
	since map[metaapi.Claim]time.Time
	// due is set while there may be work. Otherwise there is none until the takers change.
	due    bool
	takers []taker
}

// A taker is a connected broker that may be given partitions.
type taker struct {
	id           string
	owed, steady bool
}

// stirs reports whether an update may have given a balancer work.
func stirs(update *metaapi.Update) bool {
	return update.Full || slices.ContainsFunc(update.Changes, func(c *metaapi.Change) bool {
		return c.Node != nil && c.Node.Role == metaapi.Role_BROKER || c.Partition != nil && c.Partition.NextOwner != ""
	})
}

// A roster is all that a balancer plans from, so that it can do so without a lock.
type roster struct {
	brokers    map[string]*metaapi.Node
	takers     []taker
	partitions []*metaapi.Partition
	// complete means that every broker that may be given partitions is connected.
	complete bool
}

// survey returns nil if there is nothing to do.
func (b *balancer) survey(s *meta.State, live *liveness, now time.Time) *roster {
	r := &roster{brokers: make(map[string]*metaapi.Node), complete: true}
	for _, n := range s.Nodes(metaapi.Role_BROKER) {
		r.brokers[n.ID] = n
		if machine.TakesPartitions(n) && live.present(n.ID) {
			r.takers = append(r.takers, taker{n.ID, n.Rebalancing, n.Rebalancing && live.steady(n.ID, now)})
		} else if machine.TakesPartitions(n) {
			r.complete = false
		}
	}
	if !b.due && slices.Equal(r.takers, b.takers) {
		return nil
	}
	b.takers, r.partitions = r.takers, slices.Collect(s.Partitions())
	return r
}

// A deal is one plan in the making. Its loads count partitions where they are bound.
type deal struct {
	*roster
	loads    []*load
	moving   int
	commands []*metaapi.Command
}

func (b *balancer) plan(r *roster, now time.Time) []*metaapi.Command {
	d := &deal{roster: r}
	loads := make(map[string]*load)
	for _, t := range r.takers {
		loads[t.id] = newLoad(t.id)
		d.loads = append(d.loads, loads[t.id])
	}
	// What has stayed longest moves first, and so what an operator has moved, last.
	slices.SortFunc(r.partitions, func(a, b *metaapi.Partition) int { return cmp.Compare(a.Epoch, b.Epoch) })

	since := make(map[metaapi.Claim]time.Time)
	var astray, evicted []*metaapi.Partition
	for _, p := range r.partitions {
		owner := r.brokers[p.Owner]
		if l := loads[cmp.Or(p.NextOwner, p.Owner)]; l != nil {
			l.add(p.Topic)
		}
		switch claim := claimOf(p); {
		case owner == nil || !owner.Live:
		case p.NextOwner != "":
			d.moving++
			since[*claim] = cmp.Or(b.since[*claim], now)
			if now.Sub(since[*claim]) >= handoverLimit {
				d.commands = append(d.commands, &metaapi.Command{Assign: &metaapi.Assign{Claim: claim, Owner: p.NextOwner}})
			} else if !machine.TakesPartitions(r.brokers[p.NextOwner]) {
				astray = append(astray, p)
			}
		case owner.Draining:
			evicted = append(evicted, p)
		case loads[p.Owner] != nil:
			l := loads[p.Owner]
			l.movable[p.Topic] = append(l.movable[p.Topic], p)
		}
	}

	if len(d.loads) > 0 {
		for _, p := range astray {
			d.name(p, cmp.Or(loads[p.Owner], leastLoaded(d.loads, p.Topic)))
		}
		for _, p := range evicted[:min(len(evicted), max(movingLimit-d.moving, 0))] {
			d.name(p, leastLoaded(d.loads, p.Topic))
			d.moving++
		}
		if len(evicted) == 0 && r.complete {
			d.share()
		}
	}
	b.since, b.due = since, d.moving > 0 || len(d.commands) > 0
	return d.commands
}

func (d *deal) name(p *metaapi.Partition, heir *load) {
	heir.add(p.Topic)
	d.commands = append(d.commands, &metaapi.Command{Move: &metaapi.Move{Claim: claimOf(p), NextOwner: heir.broker}})
}

// share fills up the steady brokers that are owed a share. It leaves the others
// theirs, so that no partition has to move twice.
func (d *deal) share() {
	var owed []*load
	total, unsteady := 0, false
	for i, t := range d.takers {
		total += d.loads[i].total
		if unsteady = unsteady || t.owed && !t.steady; t.steady {
			owed = append(owed, d.loads[i])
		}
	}
	if len(owed) == 0 {
		return
	}
	most := total / len(d.loads)
	if !unsteady && total%len(d.loads) > 0 {
		most++
	}
	for ; d.moving < movingLimit; d.moving++ {
		to := slices.MinFunc(owed, func(a, b *load) int { return cmp.Compare(a.total, b.total) })
		from, topic := d.donor(to)
		if from == nil || to.total >= most {
			break
		}
		d.name(from.take(topic), to)
	}
	if d.moving == 0 && !unsteady {
		for _, l := range owed {
			d.commands = append(d.commands, &metaapi.Command{EndRebalance: &metaapi.EndRebalance{Node: l.broker}})
		}
	}
}

// donor returns the busiest broker, if a move from it would even things out, and
// the topic of which it has the most more than the receiver.
func (d *deal) donor(to *load) (from *load, topic int64) {
	busiest := slices.MaxFunc(d.loads, func(a, b *load) int { return cmp.Compare(a.total, b.total) }).total
	var gap int
	var epoch int64
	for _, l := range d.loads {
		if l.total != busiest || l.total-to.total < 2 {
			continue
		}
		for t, ps := range l.movable {
			if g := l.byTopic[t] - to.byTopic[t]; from == nil || g > gap || g == gap && ps[0].Epoch < epoch {
				from, topic, gap, epoch = l, t, g, ps[0].Epoch
			}
		}
	}
	return from, topic
}

// take removes the partition of a topic that has stayed longest.
func (l *load) take(topic int64) *metaapi.Partition {
	p := l.movable[topic][0]
	if l.movable[topic] = l.movable[topic][1:]; len(l.movable[topic]) == 0 {
		delete(l.movable, topic)
	}
	l.total--
	l.byTopic[topic]--
	return p
}
