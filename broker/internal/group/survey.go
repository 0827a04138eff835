package group

import (
	"encoding/binary"
	"hash/fnv"
	"maps"
	"slices"

	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
)

// A Survey is a group as the metadata has it at one version.
type Survey struct {
	*metaapi.Group
	// Places has the partitions of the topics that the group subscribes to or has
	// cursors in, in order, except those of which nothing is left to tell.
	Places []Place

	version int64
	members []*brokerapi.Member
}

// A Place is a group's standing in one partition.
type Place struct {
	Topic     *metaapi.Topic
	Partition *metaapi.Partition
	// Cursor is blank, with an offset of -1, if the group has none there yet.
	Cursor *metaapi.Cursor
	// Unsubscribed says that the group keeps its cursor here, but no longer reads the topic.
	Unsubscribed bool
	// wanted says that the plan should give it to somebody.
	wanted bool
	// layout is the latest that the group may read of the topic, and blocker is a
	// partition that keeps it from being later.
	layout, blocker int32
}

// SurveyOf surveys a group.
func SurveyOf(s *meta.State, g *metaapi.Group) *Survey {
	v := &Survey{Group: g, version: s.Version()}
	subscribed := make(map[int64]bool)
	for _, c := range s.Cursors(g.ID) {
		subscribed[c.Topic] = false
	}
	for _, m := range g.Members {
		member := &brokerapi.Member{ID: m.ID}
		for _, id := range m.Topics {
			if topic := s.Topic(id); topic != nil {
				subscribed[id], member.Topics = true, append(member.Topics, topic.Name)
			}
		}
		v.members = append(v.members, member)
	}
	for _, id := range slices.Sorted(maps.Keys(subscribed)) {
		v.addTopic(s, s.Topic(id), subscribed[id])
	}
	return v
}

func (v *Survey) addTopic(s *meta.State, topic *metaapi.Topic, subscribed bool) {
	first, layout, blocker := len(v.Places), topic.Layout, int32(0)
	for id := range topic.Width {
		key := meta.PartitionKey{Topic: topic.ID, Partition: id}
		p, c := s.Partition(key), s.Cursor(v.ID, key)
		if c == nil {
			c = &metaapi.Cursor{Topic: topic.ID, Partition: id, Offset: -1}
		}
		if reached := meta.LayoutReached(p, c.Offset); reached < layout {
			layout, blocker = reached, id
		}
		// A partition that has gone is read once more by a group that had not
		// finished it, so that the group is told of the gap.
		finished := meta.Gone(topic, p) && (c.Offset < 0 || c.Offset >= p.NextOffset)
		if !finished || c.Planned != "" || c.Holder != "" {
			v.Places = append(v.Places, Place{Topic: topic, Partition: p, Cursor: c, wanted: subscribed && !finished})
		}
	}
	unsubscribed := !subscribed && (len(v.Members) > 0 || len(v.LastTopics) > 0 && !slices.Contains(v.LastTopics, topic.ID))
	for i := first; i < len(v.Places); i++ {
		v.Places[i].layout, v.Places[i].blocker, v.Places[i].Unsubscribed = layout, blocker, unsubscribed
	}
}

// Roster lists the members, oldest first, with the names of their topics.
func (v *Survey) Roster() []*brokerapi.Member { return v.members }

// planRequest returns nil if the plan is current. Equal requests have equal ids.
func (v *Survey) planRequest() *brokerapi.PlanRequest {
	if v.Planned == v.Generation && !slices.ContainsFunc(v.Places, func(p Place) bool { return p.wanted != (p.Cursor.Planned != "") }) {
		return nil
	}
	request := &brokerapi.PlanRequest{Members: v.members}
	id := []int64{v.Generation}
	for _, p := range v.Places {
		if p.wanted {
			request.Shares = append(request.Shares,
				&share{Topic: p.Topic.Name, Partition: p.Partition.ID, Member: p.Cursor.Planned, Removed: meta.Removed(p.Topic, p.Partition)})
			id = append(id, p.Topic.ID, int64(p.Partition.ID), int64(p.Topic.Layout))
		}
	}
	request.ID = digest(id)
	return request
}

// command returns what puts a plan for the survey's request into effect.
func (v *Survey) command(p plan) *metaapi.Command {
	change := &metaapi.Plan{Group: v.ID, Epoch: v.Epoch, Generation: v.Generation}
	for _, place := range v.Places {
		member := ""
		if place.wanted {
			member, p = p[0], p[1:]
		}
		if member != place.Cursor.Planned {
			change.Shares = append(change.Shares, &metaapi.Share{Topic: place.Topic.ID, Partition: place.Partition.ID, Member: member})
		}
	}
	return &metaapi.Command{Plan: change}
}

// assignments returns what each member is to be told, given the plan that is wanted, if one is.
func (v *Survey) assignments(request *brokerapi.PlanRequest, coordinator string) map[string]*brokerapi.Assignment {
	all := make(map[string]*brokerapi.Assignment, len(v.Members))
	for i, m := range v.Members {
		all[m.ID] = &brokerapi.Assignment{Coordinator: coordinator, Settled: request == nil}
		if i == 0 && m.Plans {
			all[m.ID].PlanRequest = request
		}
	}
	for _, p := range v.Places {
		c := p.Cursor
		if a := all[c.Holder]; a != nil {
			a.Grants = append(a.Grants, &brokerapi.Grant{
				Topic: p.Topic.Name, TopicID: p.Topic.ID, Partition: p.Partition.ID,
				Number: c.Grant, Offset: c.Offset, Layout: p.layout, Revoked: c.Planned != c.Holder,
			})
		}
		if a := all[c.Planned]; a != nil && c.Planned != c.Holder {
			a.Settled = false
		}
	}
	for _, a := range all {
		a.Version = versionOf(a, v.Epoch)
	}
	return all
}

// versionOf derives an assignment's version from its contents, so that a
// coordinator has no counter to keep or lose.
func versionOf(a *brokerapi.Assignment, epoch int64) int64 {
	flag := map[bool]int64{true: 1}
	fields := []int64{epoch, flag[a.Settled]}
	if a.PlanRequest != nil {
		fields = append(fields, a.PlanRequest.ID)
	}
	for _, g := range a.Grants {
		fields = append(fields, g.Number, int64(g.Layout), flag[g.Revoked])
	}
	return digest(fields)
}

// digest is never 0.
func digest(fields []int64) int64 {
	h := fnv.New64a()
	_ = binary.Write(h, binary.BigEndian, fields) // A hash takes any bytes.
	return int64(h.Sum64() | 1)
}
