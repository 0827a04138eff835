package control

import (
	"cmp"
	"slices"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/metastore/internal/machine"
)

// unsettles reports whether an update may have left a partition or group in need of a
// broker, or brought one for it. Most do neither, and so cost no pass over the partitions.
func unsettles(update *metaapi.Update) bool {
	return update.Full || slices.ContainsFunc(update.Changes, func(c *metaapi.Change) bool {
		return c.Node != nil && c.Node.Role == metaapi.Role_BROKER || c.Partition != nil && c.Partition.Owner == "" ||
			c.Group != nil && c.Group.Coordinator == ""
	})
}

// A load counts a broker's partitions.
type load struct {
	broker  string
	total   int
	byTopic map[int64]int
	// movable holds, for a balancer, the partitions that are not on their way anywhere.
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

// assignOrphans finds owners for the partitions that have no live one. Each goes
// to its heir, if it has one that may take it, and otherwise to the least loaded.
func assignOrphans(s *meta.State, live *liveness) []*metaapi.Command {
	takers := takers(s, live)
	if len(takers) == 0 {
		return nil
	}
	loads := make(map[string]*load)
	for _, l := range takers {
		loads[l.broker] = l
	}
	var orphans []*metaapi.Partition
	for p := range s.Partitions() {
		if owner := s.Node(p.Owner); owner == nil || !owner.Live {
			orphans = append(orphans, p)
		} else if l := loads[cmp.Or(p.NextOwner, p.Owner)]; l != nil {
			l.add(p.Topic)
		}
	}
	slices.SortFunc(orphans, func(a, b *metaapi.Partition) int { return meta.KeyOf(a).Compare(meta.KeyOf(b)) })

	commands := make([]*metaapi.Command, len(orphans))
	for i, p := range orphans {
		owner := cmp.Or(loads[p.NextOwner], leastLoaded(takers, p.Topic))
		owner.add(p.Topic)
		commands[i] = &metaapi.Command{Assign: &metaapi.Assign{Claim: claimOf(p), Owner: owner.broker}}
	}
	return commands
}

// assignGroups finds coordinators for the groups whose own are gone or going.
// There is nothing to hand over, since all that matters of a group is in the metadata.
func assignGroups(s *meta.State, live *liveness) (commands []*metaapi.Command) {
	takers := takers(s, live)
	var orphans []*metaapi.Group
	for _, g := range s.Groups() {
		if i := slices.IndexFunc(takers, func(l *load) bool { return l.broker == g.Coordinator }); i >= 0 {
			takers[i].total++
		} else if len(takers) > 0 && !machine.TakesPartitions(s.Node(g.Coordinator)) {
			orphans = append(orphans, g)
		}
	}
	for _, g := range orphans {
		least := leastLoaded(takers, 0)
		least.total++
		commands = append(commands, &metaapi.Command{AssignGroup: &metaapi.AssignGroup{Group: g.ID, Epoch: g.Epoch, Coordinator: least.broker}})
	}
	return commands
}

// takers returns an empty load for each broker that may be given partitions.
// One that has just hung up is probably dead, so it is a last resort.
func takers(s *meta.State, live *liveness) []*load {
	var likely, doubtful []*load
	for _, n := range s.Nodes(metaapi.Role_BROKER) {
		switch l := newLoad(n.ID); {
		case !machine.TakesPartitions(n):
		case live.hungUp(n.ID):
			doubtful = append(doubtful, l)
		default:
			likely = append(likely, l)
		}
	}
	if len(likely) == 0 {
		return doubtful
	}
	return likely
}
