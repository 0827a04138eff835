package control

import (
	"cmp"
	"slices"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/metastore/internal/machine"
)

// unsettles reports whether an update may have left a partition in need of an
// owner, or brought one for it. Most do neither, and so cost no pass over the partitions.
func unsettles(update *metaapi.Update) bool {
	return update.Full || slices.ContainsFunc(update.Changes, func(c *metaapi.Change) bool {
		return c.Node != nil && c.Node.Role == metaapi.Role_BROKER || c.Partition != nil && c.Partition.Owner == ""
	})
}

// A load counts a broker's partitions.
type load struct {
	broker  string
	total   int
	byTopic map[int64]int
}

func (l *load) add(topic int64) {
	l.total++
	l.byTopic[topic]++
}

// assignOrphans finds owners for the partitions that have no live one. Each goes
// to the broker with the fewest of its topic, and among those the fewest in all.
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
		if l := loads[p.Owner]; l != nil {
			l.add(p.Topic)
		} else if owner := s.Node(p.Owner); owner == nil || !owner.Live {
			orphans = append(orphans, p)
		}
	}
	slices.SortFunc(orphans, func(a, b *metaapi.Partition) int { return meta.KeyOf(a).Compare(meta.KeyOf(b)) })

	commands := make([]*metaapi.Command, len(orphans))
	for i, p := range orphans {
		least := slices.MinFunc(takers, func(a, b *load) int {
			return cmp.Or(cmp.Compare(a.byTopic[p.Topic], b.byTopic[p.Topic]), cmp.Compare(a.total, b.total))
		})
		least.add(p.Topic)
		claim := &metaapi.Claim{Topic: p.Topic, Partition: p.ID, Epoch: p.Epoch}
		commands[i] = &metaapi.Command{Assign: &metaapi.Assign{Claim: claim, Owner: least.broker}}
	}
	return commands
}

// takers returns an empty load for each broker that may be given partitions.
// One that has just hung up is probably dead, so it is a last resort.
func takers(s *meta.State, live *liveness) []*load {
	var likely, doubtful []*load
	for _, n := range s.Nodes(metaapi.Role_BROKER) {
		switch l := (&load{broker: n.ID, byTopic: make(map[int64]int)}); {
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
