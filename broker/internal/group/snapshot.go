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

// A Snapshot is a group as one version of the metadata has it.
type Snapshot struct {
	*metaapi.Group
	// Partitions covers the topics that the group subscribes to or has cursors in, in order. It leaves out a removed,
	// empty partition (see meta.Gone) once the group has finished with it.
	Partitions []Progress

	version int64
	// members has the members, oldest first, with the names of their topics.
	members     []*brokerapi.Member
	membersByID map[string]*metaapi.GroupMember
	// topics has the ids of the topics that Partitions covers.
	topics []int64
}

// A Progress is how far a group has got in one partition.
type Progress struct {
	Topic     *metaapi.Topic
	Partition *metaapi.Partition
	// Cursor is blank, with an offset of -1, if the group has none there yet.
	Cursor *metaapi.Cursor
	// Unsubscribed is true if the group keeps its cursor here, but no longer reads the topic.
	Unsubscribed bool
	// needsMember is true if the plan should give the partition to a member.
	needsMember bool
	// layout is the topic's latest layout that the group may read. blocker is a partition that delays the next layout.
	layout, blocker int32
}

// SnapshotOf returns the group with an id as the mirror has it now, or nil.
func SnapshotOf(mirror *meta.Mirror, id int64) (snapshot *Snapshot) {
	mirror.View(func(state *meta.State) {
		if g := state.Group(id); g != nil {
			snapshot = newSnapshot(state, g)
		}
	})
	return snapshot
}

func newSnapshot(state *meta.State, g *metaapi.Group) *Snapshot {
	s := &Snapshot{Group: g, version: state.Version(), membersByID: make(map[string]*metaapi.GroupMember, len(g.Members))}
	subscribed := make(map[int64]bool)
	for _, c := range state.Cursors(g.ID) {
		subscribed[c.Topic] = false
	}
	for _, m := range g.Members {
		member := &brokerapi.Member{ID: m.ID}
		for _, id := range m.Topics {
			if topic := state.Topic(id); topic != nil {
				subscribed[id] = true
				member.Topics = append(member.Topics, topic.Name)
			}
		}
		s.members = append(s.members, member)
		s.membersByID[m.ID] = m
	}
	s.topics = slices.Sorted(maps.Keys(subscribed))
	for _, id := range s.topics {
		s.addTopic(state, state.Topic(id), subscribed[id])
	}
	return s
}

func (s *Snapshot) addTopic(state *meta.State, topic *metaapi.Topic, subscribed bool) {
	// A group without members counts as subscribing to its last member's topics, if they are known.
	notInLastTopics := len(s.LastTopics) > 0 && !slices.Contains(s.LastTopics, topic.ID)
	unsubscribed := !subscribed && (len(s.Members) > 0 || notInLastTopics)
	first := len(s.Partitions)
	layout, blocker := topic.Layout, int32(0)
	for id := range topic.Width {
		key := meta.PartitionKey{Topic: topic.ID, Partition: id}
		p, c := state.Partition(key), cursorOrBlank(state, s.ID, key)
		if reached := meta.LayoutReached(p, c.Offset); reached < layout {
			layout, blocker = reached, id
		}
		finished := isFinished(topic, p, c)
		if !finished || c.PlannedMember != "" || c.Holder != "" {
			s.Partitions = append(s.Partitions, Progress{
				Topic: topic, Partition: p, Cursor: c, Unsubscribed: unsubscribed, needsMember: subscribed && !finished,
			})
		}
	}
	for i := first; i < len(s.Partitions); i++ {
		s.Partitions[i].layout, s.Partitions[i].blocker = layout, blocker
	}
}

func cursorOrBlank(state *meta.State, group int64, key meta.PartitionKey) *metaapi.Cursor {
	if c := state.Cursor(group, key); c != nil {
		return c
	}
	return &metaapi.Cursor{Topic: key.Topic, Partition: key.Partition, Offset: -1}
}

// isFinished reports whether a group will read no more of a partition. If a partition is gone before the group has
// reached its end, a member still reads it, to be told of the gap.
func isFinished(topic *metaapi.Topic, p *metaapi.Partition, c *metaapi.Cursor) bool {
	return meta.Gone(topic, p) && (c.Offset < 0 || c.Offset >= p.NextOffset)
}

// outdatedAt reports whether a partition or its cursor has changed in a way that may alter the plan or an assignment.
// Most commits do not.
func (s *Snapshot) outdatedAt(state *meta.State, key meta.PartitionKey) bool {
	i, found := slices.BinarySearchFunc(s.Partitions, key, func(p Progress, key meta.PartitionKey) int {
		return meta.KeyOf(p.Partition).Compare(key)
	})
	p, c := state.Partition(key), cursorOrBlank(state, s.ID, key)
	if !found || p == nil {
		return true
	}
	old := s.Partitions[i]
	return c.Grant != old.Cursor.Grant || c.PlannedMember != old.Cursor.PlannedMember ||
		meta.LayoutReached(p, c.Offset) != meta.LayoutReached(old.Partition, old.Cursor.Offset) ||
		isFinished(old.Topic, p, c) != isFinished(old.Topic, old.Partition, old.Cursor)
}

// planRequest returns nil if the plan is up to date. Equal requests have equal ids.
func (s *Snapshot) planRequest() *brokerapi.PlanRequest {
	misplanned := func(p Progress) bool { return p.needsMember != (p.Cursor.PlannedMember != "") }
	if s.Planned == s.Generation && !slices.ContainsFunc(s.Partitions, misplanned) {
		return nil
	}
	request := &brokerapi.PlanRequest{Members: s.members}
	fields := []int64{s.Generation}
	for _, p := range s.Partitions {
		if p.needsMember {
			request.Shares = append(request.Shares, &brokerapi.Share{
				Topic: p.Topic.Name, Partition: p.Partition.ID,
				Member: p.Cursor.PlannedMember, Removed: meta.Removed(p.Topic, p.Partition),
			})
			fields = append(fields, p.Topic.ID, int64(p.Partition.ID), int64(p.Topic.Layout))
		}
	}
	request.ID = digest(fields)
	return request
}

// planCommand returns the command that puts into effect a plan for the snapshot's request.
func (s *Snapshot) planCommand(members plan) *metaapi.Command {
	change := &metaapi.Plan{Group: s.ID, Epoch: s.Epoch, Generation: s.Generation}
	for _, p := range s.Partitions {
		member := ""
		if p.needsMember {
			member, members = members[0], members[1:]
		}
		if member != p.Cursor.PlannedMember {
			change.Shares = append(change.Shares, &metaapi.Share{Topic: p.Topic.ID, Partition: p.Partition.ID, Member: member})
		}
	}
	return &metaapi.Command{Plan: change}
}

// assignments returns what each member is to be told. request is nil unless a new plan is needed.
func (s *Snapshot) assignments(request *brokerapi.PlanRequest, coordinator string) map[string]*brokerapi.Assignment {
	all := make(map[string]*brokerapi.Assignment, len(s.Members))
	for i, m := range s.Members {
		all[m.ID] = &brokerapi.Assignment{Coordinator: coordinator, Settled: request == nil}
		if i == 0 && m.Plans {
			all[m.ID].PlanRequest = request
		}
	}
	for _, p := range s.Partitions {
		c := p.Cursor
		if a := all[c.Holder]; a != nil {
			a.Grants = append(a.Grants, &brokerapi.Grant{
				Topic: p.Topic.Name, TopicID: p.Topic.ID, Partition: p.Partition.ID,
				Number: c.Grant, Offset: c.Offset, Layout: p.layout, Revoked: c.PlannedMember != c.Holder,
			})
		}
		if a := all[c.PlannedMember]; a != nil && c.PlannedMember != c.Holder {
			a.Settled = false
		}
	}
	for _, a := range all {
		a.Version = versionOf(a, s.Epoch)
	}
	return all
}

// versionOf derives an assignment's version from its contents, so that a coordinator has no counter to keep or lose.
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

// digest returns a hash that is not 0.
func digest(fields []int64) int64 {
	h := fnv.New64a()
	_ = binary.Write(h, binary.BigEndian, fields) // Writing to a hash cannot fail.
	return int64(h.Sum64() | 1)
}
