package group

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/quire-mq/quire/internal/gen/brokerapi"
)

type (
	// A share gives a partition to a member.
	share = brokerapi.Share
	// A plan gives each partition of a request to a member, in the request's order.
	plan []string
)

// A hand is what a member has been dealt.
type hand struct {
	*brokerapi.Member
	size int
	// byTopic holds indexes into the request's shares.
	byTopic map[string][]int
}

func (h *hand) reads(topic string) bool { return slices.Contains(h.Topics, topic) }

// sticky evens the members out, and moves as few partitions as that takes.
// Removed partitions are dealt apart, so that nobody is left with only those.
func sticky(request *brokerapi.PlanRequest) plan {
	p := make(plan, len(request.Shares))
	for _, removed := range []bool{false, true} {
		d := dealer{plan: p}
		for _, m := range request.Members {
			d.hands = append(d.hands, &hand{Member: m, byTopic: make(map[string][]int)})
		}
		d.deal(request.Shares, removed)
		d.level()
	}
	return p
}

type dealer struct {
	plan  plan
	hands []*hand
}

func (d dealer) give(h *hand, topic string, i int) {
	d.plan[i], h.byTopic[topic] = h.ID, append(h.byTopic[topic], i)
	h.size++
}

// smallest returns the hand that a partition of the topic would best go to.
func (d dealer) smallest(topic string) (best *hand) {
	for _, h := range d.hands {
		if (best == nil || cmp.Or(cmp.Compare(h.size, best.size), cmp.Compare(len(h.byTopic[topic]), len(best.byTopic[topic]))) < 0) && h.reads(topic) {
			best = h
		}
	}
	return best
}

// deal leaves each partition where it is, and then hands out those that are nobody's.
func (d dealer) deal(shares []*share, removed bool) {
	byID := make(map[string]*hand)
	for _, h := range d.hands {
		byID[h.ID] = h
	}
	var orphans []int
	for i, s := range shares {
		switch h := byID[s.Member]; {
		case s.Removed != removed:
		case h != nil && h.reads(s.Topic):
			d.give(h, s.Topic, i)
		default:
			orphans = append(orphans, i)
		}
	}
	for _, i := range orphans {
		d.give(d.smallest(shares[i].Topic), shares[i].Topic, i)
	}
}

// level passes partitions down from the largest hands, until none could go to a
// hand that is two smaller.
func (d dealer) level() {
	donors := slices.Clone(d.hands)
	for moved := true; moved; {
		slices.SortStableFunc(donors, func(a, b *hand) int { return cmp.Compare(b.size, a.size) })
		moved = slices.ContainsFunc(donors, d.donate)
	}
}

// donate gives away a partition of the topic that a hand has most of, if it can.
func (d dealer) donate(from *hand) bool {
	var to *hand
	var topic string
	for _, t := range from.Topics {
		if len(from.byTopic[t]) > len(from.byTopic[topic]) {
			if h := d.smallest(t); h.size+1 < from.size {
				to, topic = h, t
			}
		}
	}
	if to == nil {
		return false
	}
	held := from.byTopic[topic]
	from.byTopic[topic] = held[:len(held)-1]
	from.size--
	d.give(to, topic, held[len(held)-1])
	return true
}

// validate turns a leader's answer into a plan, if it gives each partition to
// exactly one member that subscribes to it.
func validate(request *brokerapi.PlanRequest, answer []*share) (plan, error) {
	places := make(map[share]int, len(request.Shares))
	for i, s := range request.Shares {
		places[share{Topic: s.Topic, Partition: s.Partition}] = i
	}
	topics := make(map[string][]string)
	for _, m := range request.Members {
		topics[m.ID] = m.Topics
	}
	p := make(plan, len(request.Shares))
	for _, s := range answer {
		i, asked := places[share{Topic: s.Topic, Partition: s.Partition}]
		switch {
		case !asked:
			return nil, fmt.Errorf("the group does not read partition %d of %.249s", s.Partition, s.Topic)
		case p[i] != "":
			return nil, fmt.Errorf("partition %d of %s is given twice", s.Partition, s.Topic)
		case !slices.Contains(topics[s.Member], s.Topic):
			return nil, fmt.Errorf("%.249q is not a member that subscribes to %s", s.Member, s.Topic)
		}
		p[i] = s.Member
	}
	if i := slices.Index(p, ""); i >= 0 {
		return nil, fmt.Errorf("partition %d of %s is given to nobody", request.Shares[i].Partition, request.Shares[i].Topic)
	}
	return p, nil
}
