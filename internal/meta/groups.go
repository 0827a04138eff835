package meta

import (
	"cmp"
	"iter"
	"slices"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/xslices"
)

// Group returns a group, or nil.
func (s *State) Group(id int64) *metaapi.Group { return s.groupsByID[id] }

// GroupNamed returns a group, or nil.
func (s *State) GroupNamed(name string) *metaapi.Group { return s.groups.get(name) }

// Groups returns the groups in order of name.
func (s *State) Groups() []*metaapi.Group { return slices.Collect(s.groups.values()) }

// GroupsFrom yields the groups in order of name, from a name on.
func (s *State) GroupsFrom(name string) iter.Seq[*metaapi.Group] { return s.groups.valuesFrom(name) }

// Coordinated returns how many groups a broker coordinates.
func (s *State) Coordinated(broker string) int { return int(s.coordinated[broker]) }

// A cursorKey names the cursor of a group or a queue. A queue's cursors leave the topic out.
type cursorKey struct {
	reader int64
	PartitionKey
}

func (k cursorKey) compare(other cursorKey) int {
	if k.reader != other.reader {
		return cmp.Compare(k.reader, other.reader)
	}
	return k.Compare(other.PartitionKey)
}

// cursorsOf returns the range of keys that holds all the cursors of a group or a queue.
func cursorsOf(reader int64) (first, limit cursorKey) {
	lowest := PartitionKey{Partition: DeadLetters}
	return cursorKey{reader, lowest}, cursorKey{reader + 1, lowest}
}

// cursorsIn returns the range of keys that holds a group's cursors in one topic.
func cursorsIn(group, topic int64) (first, limit cursorKey) {
	return cursorKey{group, PartitionKey{Topic: topic}}, cursorKey{group, PartitionKey{Topic: topic + 1}}
}

// Cursor returns a group's cursor in a partition, or nil.
func (s *State) Cursor(group int64, key PartitionKey) *metaapi.Cursor {
	return s.cursors.get(cursorKey{group, key})
}

// Cursors returns a group's cursors, in order of topic id and partition.
func (r *records) Cursors(group int64) []*metaapi.Cursor {
	return r.cursors.valuesBetween(cursorsOf(group))
}

// CursorTopics returns the ids of the topics in which a group has cursors, in order. It reads one cursor of each.
func (s *State) CursorTopics(group int64) (topics []int64) {
	first, limit := cursorsOf(group)
	for found := true; found; {
		found = false
		for key := range s.cursors.between(first, limit) {
			topics, found = append(topics, key.Topic), true
			_, first = cursorsIn(group, key.Topic)
			break
		}
	}
	return topics
}

// CountCursors returns how many cursors a group has in a topic.
func (s *State) CountCursors(group, topic int64) (count int) {
	for range s.cursors.between(cursorsIn(group, topic)) {
		count++
	}
	return count
}

// HasCursors reports whether a group has any cursor in a topic.
func (s *State) HasCursors(group, topic int64) bool {
	for range s.cursors.between(cursorsIn(group, topic)) {
		return true
	}
	return false
}

// detached returns a group whose binary fields do not point into the frame that it came in, which they would keep in
// memory.
func detached(g *metaapi.Group) *metaapi.Group {
	if !HasKafkaMembers(g) {
		return g
	}
	g = new(*g)
	g.Members = xslices.Map(g.Members, func(m *metaapi.GroupMember) *metaapi.GroupMember {
		m = new(*m)
		m.Kafka = new(*cmp.Or(m.Kafka, &metaapi.KafkaMember{}))
		m.Kafka.Metadata, m.Kafka.Assignment = slices.Clone(m.Kafka.Metadata), slices.Clone(m.Kafka.Assignment)
		return m
	})
	return g
}

func (s *State) putGroup(g *metaapi.Group) {
	s.countGroup(s.groups.put(g.Name, g), -1)
	s.countGroup(g, 1)
	s.groupsByID[g.ID] = g
}

func (s *State) changeMember(c *metaapi.MemberChange) {
	g := s.Group(c.Group)
	if g == nil {
		return
	}
	g = new(*g)
	g.Generation = c.Generation
	if c.Joined != nil {
		g.Members = append(slices.Clip(g.Members), c.Joined)
	} else {
		hasLeft := func(m *metaapi.GroupMember) bool { return m.ID == c.GetLeft() }
		g.Members = slices.DeleteFunc(slices.Clone(g.Members), hasLeft)
	}
	s.putGroup(g)
}

func (s *State) removeGroup(id int64) {
	if g := s.groupsByID[id]; g != nil {
		s.countGroup(s.groups.remove(g.Name), -1)
	}
	delete(s.groupsByID, id)
	s.cursors.removeRange(cursorsOf(id))
}

func (s *State) countGroup(g *metaapi.Group, sign int32) {
	if g != nil {
		s.totals.Members += int(sign) * len(g.Members)
		addCount(s.coordinated, g.Coordinator, sign)
	}
}
