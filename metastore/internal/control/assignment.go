package control

import (
	"cmp"
	"context"
	"maps"
	"slices"
	"time"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
)

const (
	// A round gives out orphansPerRound orphans for each broker that can take them. If there are more, the first round
	// waits for orphanGrace, and the rest follow every orphanInterval. Otherwise the orphans that clients wait for would
	// queue behind the others, and a broker that was only restarting would be too late for any.
	orphansPerRound = 1024
	orphanGrace     = 1500 * time.Millisecond
	orphanInterval  = 500 * time.Millisecond
)

// An orphanQuota says how many orphans may be given out now.
type orphanQuota int

const (
	allIfOneRound orphanQuota = iota
	noOrphans
	oneRound
)

// An assigner gives partitions and groups to brokers. Only the controller's own goroutine uses it.
type assigner struct {
	*leader
	// version is that of the metadata when the assigner last looked.
	version int64
	// nextRound is when more orphans are given out. It is zero if none are waiting.
	nextRound time.Time
	balancer  balancer
}

// assign finds brokers for the partitions and groups that lack a live one.
func (a *assigner) assign(ctx context.Context) error {
	version, _ := a.raft.Version()
	quota := a.orphanQuota(time.Now())
	if version == a.version && quota != oneRound {
		return nil
	}
	review := reviewFor(a.raft.Since(a.version))
	if quota == oneRound {
		review = reviewFor(nil)
	}
	a.balancer.due = a.balancer.due || review.balance
	var commands []*metaapi.Command
	var orphansLeft bool
	if review.mayAssign() {
		a.view(func(v view) {
			commands, orphansLeft = assignPartitions(v, review.partitionsIn(v), quota)
			commands = append(commands, assignGroups(v, review.groupsIn(v))...)
		})
	}
	if err := a.propose(ctx, commands...); err != nil {
		return err
	}
	a.version = version
	switch {
	case quota == noOrphans:
	case !orphansLeft:
		a.nextRound = time.Time{}
	case quota == allIfOneRound:
		a.nextRound = time.Now().Add(orphanGrace)
	default:
		a.nextRound = time.Now().Add(orphanInterval)
	}
	return nil
}

func (a *assigner) orphanQuota(now time.Time) orphanQuota {
	switch {
	case a.nextRound.IsZero():
		return allIfOneRound
	case now.Before(a.nextRound):
		return noOrphans
	}
	return oneRound
}

// balance moves partitions between live brokers.
func (a *assigner) balance(ctx context.Context) error {
	// The orphans go to the least loaded brokers, so they may even things out without a move.
	if !a.nextRound.IsZero() {
		return nil
	}
	var input *balanceInput
	a.view(func(v view) { input = a.balancer.gather(v) })
	if input == nil {
		return nil
	}
	commands := a.balancer.plan(input, time.Now())
	if err := a.propose(ctx, commands...); err != nil {
		return err
	}
	overruled := 0
	for _, command := range commands {
		if command.Move != nil {
			a.cfg.Metrics.Moves.Inc()
		} else if command.Assign != nil {
			overruled++
		}
	}
	if overruled > 0 {
		a.cfg.Metrics.Overruled.Add(float64(overruled))
		a.cfg.Logger.Warn("owners did not hand over in time, so the next owners take over", "partitions", overruled)
	}
	return nil
}

// A review is what an update gives the assigner to look at. Most updates give it nothing.
type review struct {
	// topics and groups hold the ids of those that have been seen to lack a broker. If a broker has changed, any may.
	topics, groups map[int64]bool
	all            bool
	// balance means that the balancer may have work.
	balance bool
}

// reviewFor takes a nil update to have changed everything.
func reviewFor(update *metaapi.Update) review {
	if update == nil {
		return review{all: true, balance: true}
	}
	r := review{topics: make(map[int64]bool), groups: make(map[int64]bool)}
	for _, c := range update.Changes {
		switch {
		case c.Node != nil && c.Node.Role == metaapi.Role_BROKER:
			return reviewFor(nil)
		case c.Partition != nil && c.Partition.Owner == "":
			r.topics[c.Partition.Topic] = true
		case c.Partition != nil && c.Partition.NextOwner != "":
			r.balance = true
		case c.Group != nil && c.Group.Coordinator == "":
			r.groups[c.Group.ID] = true
		}
	}
	return r
}

func (r review) mayAssign() bool { return r.all || len(r.topics)+len(r.groups) > 0 }

// partitionsIn returns whole topics' partitions, in order.
func (r review) partitionsIn(v view) (partitions []*metaapi.Partition) {
	if r.all {
		return slices.Collect(v.Partitions())
	}
	for _, topic := range slices.Sorted(maps.Keys(r.topics)) {
		partitions = append(partitions, v.PartitionsOf(topic)...)
	}
	return partitions
}

func (r review) groupsIn(v view) (groups []*metaapi.Group) {
	if r.all {
		return v.Groups()
	}
	for _, id := range slices.Sorted(maps.Keys(r.groups)) {
		if g := v.Group(id); g != nil {
			groups = append(groups, g)
		}
	}
	return groups
}

// A load counts a broker's partitions.
type load struct {
	broker  string
	total   int
	byTopic map[int64]int
	// movable holds, for a balancer, the partitions that are not already moving.
	movable map[int64][]*metaapi.Partition
}

func newLoad(broker string) *load {
	return &load{broker: broker, byTopic: make(map[int64]int), movable: make(map[int64][]*metaapi.Partition)}
}

func (l *load) add(topic int64) {
	l.total++
	l.byTopic[topic]++
}

// leastLoaded returns the broker with the fewest of a topic, and among those the fewest in all.
func leastLoaded(loads []*load, topic int64) *load {
	return slices.MinFunc(loads, func(a, b *load) int {
		return cmp.Or(cmp.Compare(a.byTopic[topic], b.byTopic[topic]), cmp.Compare(a.total, b.total))
	})
}

func claimOf(p *metaapi.Partition) *metaapi.Claim {
	return &metaapi.Claim{Topic: p.Topic, Partition: p.ID, Epoch: p.Epoch}
}

// assignPartitions finds owners for those of some topics' partitions that have none, and for a quota of their orphans.
// Each goes to its next owner, if it has one that may take it, and otherwise to the least loaded broker. orphansLeft
// reports whether any orphans are waiting only for another round.
func assignPartitions(
	v view, partitions []*metaapi.Partition, quota orphanQuota,
) (commands []*metaapi.Command, orphansLeft bool) {
	receivers := emptyLoads(v)
	if len(receivers) == 0 {
		return nil, false
	}
	loads := make(map[string]*load)
	for _, l := range receivers {
		l.total = v.Owned(l.broker)
		loads[l.broker] = l
	}
	var unowned, orphans []*metaapi.Partition
	for _, p := range partitions {
		if p.Owner == "" {
			unowned = append(unowned, p)
		} else if v.IsOrphan(p) {
			orphans = append(orphans, p)
		} else if l := loads[cmp.Or(p.NextOwner, p.Owner)]; l != nil {
			l.byTopic[p.Topic]++
		}
	}
	round := min(len(orphans), orphansPerRound*len(receivers))
	if quota == noOrphans || quota == allIfOneRound && round < len(orphans) {
		round = 0
	}
	for _, p := range append(unowned, orphans[:round]...) {
		owner := cmp.Or(loads[p.NextOwner], leastLoaded(receivers, p.Topic))
		owner.add(p.Topic)
		commands = append(commands, &metaapi.Command{Assign: &metaapi.Assign{Claim: claimOf(p), Owner: owner.broker}})
	}
	return commands, round < len(orphans)
}

// assignGroups finds coordinators for those of some groups whose own are gone or going. There is nothing to hand over,
// since all that matters of a group is in the metadata.
func assignGroups(v view, groups []*metaapi.Group) (commands []*metaapi.Command) {
	receivers := emptyLoads(v)
	for _, l := range receivers {
		l.total = v.Coordinated(l.broker)
	}
	for _, g := range groups {
		if len(receivers) == 0 || meta.TakesPartitions(v.Node(g.Coordinator)) {
			continue
		}
		least := leastLoaded(receivers, 0)
		least.total++
		assign := &metaapi.AssignGroup{Group: g.ID, Epoch: g.Epoch, Coordinator: least.broker}
		commands = append(commands, &metaapi.Command{AssignGroup: assign})
	}
	return commands
}

// emptyLoads returns an empty load for each broker that may be given partitions. One whose connection has just closed
// is probably dead, so it is a last resort.
func emptyLoads(v view) []*load {
	var connected, disconnected []*load
	for _, n := range v.Nodes(metaapi.Role_BROKER) {
		switch {
		case !meta.TakesPartitions(n):
		case v.live.Disconnected(n.ID):
			disconnected = append(disconnected, newLoad(n.ID))
		default:
			connected = append(connected, newLoad(n.ID))
		}
	}
	if len(connected) == 0 {
		return disconnected
	}
	return connected
}

const (
	// At most minMoving partitions have a next owner at one time, or one in movingShare if that is more. Each plan is a
	// pass over the partitions, so this keeps the cost of a rebalance in proportion to them.
	minMoving   = 64
	movingShare = 100
	// maxTopicsConsidered bounds the topics among which one move is chosen. Of more, it takes a random sample.
	maxTopicsConsidered = 64
	// handoverLimit is how long an owner has to hand over before it is overruled.
	handoverLimit = 4 * time.Second
)

// A balancer moves partitions between live brokers, and does no I/O. It moves them only off a broker that is draining
// or on to one that is rebalancing, so that a new leader moves nothing and an operator's move stays put.
type balancer struct {
	// since holds when each claim was first seen to have a next owner.
	since map[metaapi.Claim]time.Time
	// due is set while there may be work. Otherwise there is none until the receivers change.
	due       bool
	receivers []receiver
}

// A receiver is a connected broker that may be given partitions.
type receiver struct {
	id                  string
	rebalancing, stable bool
}

// balanceInput is all that a balancer plans from, so that it can plan without a lock.
type balanceInput struct {
	brokers    map[string]*metaapi.Node
	receivers  []receiver
	partitions []*metaapi.Partition
	// complete means that every broker that may be given partitions is connected.
	complete bool
}

// gather takes what the balancer needs from a view. It returns nil if there is nothing to do.
func (b *balancer) gather(v view) *balanceInput {
	in := &balanceInput{brokers: make(map[string]*metaapi.Node), complete: true}
	for _, n := range v.Nodes(metaapi.Role_BROKER) {
		in.brokers[n.ID] = n
		if meta.TakesPartitions(n) && v.live.Connected(n.ID) {
			in.receivers = append(in.receivers, receiver{n.ID, n.Rebalancing, n.Rebalancing && v.live.Stable(n.ID, v.now)})
		} else if meta.TakesPartitions(n) {
			in.complete = false
		}
	}
	if !b.due && slices.Equal(in.receivers, b.receivers) {
		return nil
	}
	b.receivers = in.receivers
	in.partitions = slices.Collect(v.Partitions())
	return in
}

// A movePlan is one plan in the making. Its loads count a partition that is moving at its next owner.
type movePlan struct {
	*balanceInput
	loads []*load
	// moving counts the partitions that have a next owner, and maxMoving bounds them.
	moving, maxMoving int
	commands          []*metaapi.Command
}

func (b *balancer) plan(in *balanceInput, now time.Time) []*metaapi.Command {
	m := &movePlan{balanceInput: in, maxMoving: max(minMoving, len(in.partitions)/movingShare)}
	loads := make(map[string]*load)
	for _, t := range in.receivers {
		loads[t.id] = newLoad(t.id)
		m.loads = append(m.loads, loads[t.id])
	}
	// The partitions that have stayed longest move first, so those that an operator has moved go last.
	slices.SortFunc(in.partitions, func(a, b *metaapi.Partition) int { return cmp.Compare(a.Epoch, b.Epoch) })

	since := make(map[metaapi.Claim]time.Time)
	var misdirected, evicted []*metaapi.Partition
	for _, p := range in.partitions {
		owner := in.brokers[p.Owner]
		if l := loads[cmp.Or(p.NextOwner, p.Owner)]; l != nil {
			l.add(p.Topic)
		}
		switch {
		case owner == nil || !owner.Live:
		case p.NextOwner != "":
			m.moving++
			claim := claimOf(p)
			since[*claim] = cmp.Or(b.since[*claim], now)
			if now.Sub(since[*claim]) >= handoverLimit {
				m.commands = append(m.commands, &metaapi.Command{Assign: &metaapi.Assign{Claim: claim, Owner: p.NextOwner}})
			} else if !meta.TakesPartitions(in.brokers[p.NextOwner]) {
				misdirected = append(misdirected, p)
			}
		case owner.Draining:
			evicted = append(evicted, p)
		case loads[p.Owner] != nil:
			l := loads[p.Owner]
			l.movable[p.Topic] = append(l.movable[p.Topic], p)
		}
	}

	if len(m.loads) > 0 {
		for _, p := range misdirected {
			m.move(p, cmp.Or(loads[p.Owner], leastLoaded(m.loads, p.Topic)))
		}
		for _, p := range evicted[:min(len(evicted), max(m.maxMoving-m.moving, 0))] {
			m.move(p, leastLoaded(m.loads, p.Topic))
			m.moving++
		}
		if len(evicted) == 0 && in.complete {
			m.share()
		}
	}
	b.since = since
	b.due = m.moving > 0 || len(m.commands) > 0
	return m.commands
}

func (m *movePlan) move(p *metaapi.Partition, next *load) {
	next.add(p.Topic)
	m.commands = append(m.commands, &metaapi.Command{Move: &metaapi.Move{Claim: claimOf(p), NextOwner: next.broker}})
}

// share fills up the rebalancing brokers that are stable. It leaves room for those that are not yet, so that no
// partition has to move twice.
func (m *movePlan) share() {
	var rebalancing []*load
	total, unstable := 0, false
	for i, t := range m.receivers {
		total += m.loads[i].total
		unstable = unstable || t.rebalancing && !t.stable
		if t.stable {
			rebalancing = append(rebalancing, m.loads[i])
		}
	}
	if len(rebalancing) == 0 {
		return
	}
	most := total / len(m.loads)
	if !unstable && total%len(m.loads) > 0 {
		most++
	}
	for ; m.moving < m.maxMoving; m.moving++ {
		to := slices.MinFunc(rebalancing, func(a, b *load) int { return cmp.Compare(a.total, b.total) })
		from, topic := m.donor(to)
		if from == nil || to.total >= most {
			break
		}
		m.move(from.take(topic), to)
	}
	if m.moving == 0 && !unstable {
		for _, l := range rebalancing {
			m.commands = append(m.commands, &metaapi.Command{EndRebalance: &metaapi.EndRebalance{Node: l.broker}})
		}
	}
}

// donor returns the busiest broker, if a move from it would even things out, and the topic in which it most exceeds the
// receiver.
func (m *movePlan) donor(to *load) (from *load, topic int64) {
	busiest := slices.MaxFunc(m.loads, func(a, b *load) int { return cmp.Compare(a.total, b.total) }).total
	var gap int
	var epoch int64
	for _, l := range m.loads {
		if l.total != busiest || l.total-to.total < 2 {
			continue
		}
		considered := 0
		for t, ps := range l.movable {
			if considered++; considered > maxTopicsConsidered {
				break
			}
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
	l.movable[topic] = l.movable[topic][1:]
	if len(l.movable[topic]) == 0 {
		delete(l.movable, topic)
	}
	l.total--
	l.byTopic[topic]--
	return p
}
