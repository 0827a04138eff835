package group

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/quire-mq/quire/internal/gen/brokerapi"
)

// A plan names a member for each partition of a request, in the request's order.
type plan []string

// stickyPlan evens out the members' partitions, and moves as few as that takes. The partitions that
// a resize has removed are balanced separately, so that no member is left with only those.
func stickyPlan(request *brokerapi.PlanRequest) plan {
	p := make(plan, len(request.Shares))
	for _, removed := range []bool{false, true} {
		a := assignor{plan: p}
		for _, m := range request.Members {
			a.members = append(a.members, &memberLoad{Member: m, byTopic: make(map[string][]int)})
		}
		a.assignAll(request.Shares, removed)
		a.balance()
	}
	return p
}

// An assignor fills in a plan.
type assignor struct {
	plan    plan
	members []*memberLoad
}

// A memberLoad is the partitions that a member has been assigned so far.
type memberLoad struct {
	*brokerapi.Member
	size int
	// byTopic holds indexes into the plan.
	byTopic map[string][]int
}

func (m *memberLoad) subscribes(topic string) bool { return slices.Contains(m.Topics, topic) }

// lighter compares members by their partitions in all, and then by those of a topic.
func (m *memberLoad) lighter(other *memberLoad, topic string) bool {
	return m.size < other.size || m.size == other.size && len(m.byTopic[topic]) < len(other.byTopic[topic])
}

// assignAll leaves each partition with its member if it can, and gives each other to the least loaded.
func (a assignor) assignAll(shares []*brokerapi.Share, removed bool) {
	byID := make(map[string]*memberLoad)
	for _, m := range a.members {
		byID[m.ID] = m
	}
	var unassigned []int
	for i, s := range shares {
		switch m := byID[s.Member]; {
		case s.Removed != removed:
		case m != nil && m.subscribes(s.Topic):
			a.assign(m, s.Topic, i)
		default:
			unassigned = append(unassigned, i)
		}
	}
	for _, i := range unassigned {
		a.assign(a.leastLoaded(shares[i].Topic), shares[i].Topic, i)
	}
}

func (a assignor) assign(m *memberLoad, topic string, i int) {
	a.plan[i] = m.ID
	m.byTopic[topic] = append(m.byTopic[topic], i)
	m.size++
}

// leastLoaded returns the subscriber that a partition of a topic would best go to.
func (a assignor) leastLoaded(topic string) (best *memberLoad) {
	for _, m := range a.members {
		if (best == nil || m.lighter(best, topic)) && m.subscribes(topic) {
			best = m
		}
	}
	return best
}

// balance moves partitions off the most loaded members, until none could go to a member that has two fewer.
func (a assignor) balance() {
	byLoad := slices.Clone(a.members)
	for moved := true; moved; {
		slices.SortStableFunc(byLoad, func(x, y *memberLoad) int { return cmp.Compare(y.size, x.size) })
		moved = slices.ContainsFunc(byLoad, a.moveOne)
	}
}

// moveOne takes a partition from a member, if that evens things out. It prefers the topic that the member has most of.
func (a assignor) moveOne(from *memberLoad) bool {
	var to *memberLoad
	var topic string
	for _, t := range from.Topics {
		if len(from.byTopic[t]) > len(from.byTopic[topic]) {
			if m := a.leastLoaded(t); m.size+1 < from.size {
				to, topic = m, t
			}
		}
	}
	if to == nil {
		return false
	}
	held := from.byTopic[topic]
	from.byTopic[topic] = held[:len(held)-1]
	from.size--
	a.assign(to, topic, held[len(held)-1])
	return true
}

// leadersPlan turns a leader's answer into a plan, if it gives each partition to exactly one of its subscribers.
func leadersPlan(request *brokerapi.PlanRequest, answer []*brokerapi.Share) (plan, error) {
	indexOf := make(map[brokerapi.Share]int, len(request.Shares))
	for i, s := range request.Shares {
		indexOf[brokerapi.Share{Topic: s.Topic, Partition: s.Partition}] = i
	}
	topics := make(map[string][]string)
	for _, m := range request.Members {
		topics[m.ID] = m.Topics
	}
	p := make(plan, len(request.Shares))
	for _, s := range answer {
		switch i, asked := indexOf[brokerapi.Share{Topic: s.Topic, Partition: s.Partition}]; {
		case !asked:
			return nil, fmt.Errorf("the group does not read partition %d of %.249s", s.Partition, s.Topic)
		case p[i] != "":
			return nil, fmt.Errorf("partition %d of %s is given twice", s.Partition, s.Topic)
		case !slices.Contains(topics[s.Member], s.Topic):
			return nil, fmt.Errorf("%.249q is not a member that subscribes to %s", s.Member, s.Topic)
		default:
			p[i] = s.Member
		}
	}
	if i := slices.Index(p, ""); i >= 0 {
		return nil, fmt.Errorf("partition %d of %s is given to nobody", request.Shares[i].Partition, request.Shares[i].Topic)
	}
	return p, nil
}
