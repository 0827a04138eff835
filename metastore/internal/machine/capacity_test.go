package machine

import (
	"testing"

	"github.com/quire-mq/quire/internal/gen/metaapi"
)

// firstCursors are the commands by which a group that has not joined gets a cursor.
var firstCursors = map[string]func(group string, topic int64, partition int32) command{
	"a consumer's initial seek": func(group string, topic int64, partition int32) command {
		moves := []*metaapi.CursorMove{{Partition: partition, Initial: true}}
		return &metaapi.Command{Seek: &metaapi.Seek{GroupName: group, Topic: topic, Moves: moves}}
	},
	"a Kafka client's commit": func(group string, topic int64, partition int32) command {
		offsets := []*metaapi.OffsetCommit{{Topic: topic, Partition: partition}}
		return &metaapi.Command{CommitOffsets: &metaapi.CommitOffsets{GroupName: group, Generation: -1, Offsets: offsets}}
	},
}

func TestAGroupWithoutMembersIsHeldToTheLimits(t *testing.T) {
	for name, addCursor := range firstCursors {
		t.Run(name, func(t *testing.T) {
			s := newScript(t)
			other := s.do(create("other", 3, 2))
			s.machine.Capacity.Groups, s.machine.Capacity.Cursors = 1, 2
			s.do(addCursor("g", s.topic, 0))
			s.refused(addCursor("h", s.topic, 0), metaapi.Code_OVER_CAPACITY, "has 1 groups, and 1 more would pass")
			s.do(addCursor("g", s.topic, 1))
			s.refused(addCursor("g", other, 0), metaapi.Code_OVER_CAPACITY, "has 2 cursors, and 1 more would pass")
		})
	}
}

func TestAKafkaGroupRebalancesAtTheLimitOfCursorsAndGetsNoMore(t *testing.T) {
	s := newScript(t)
	other := s.do(create("other", 3, 2))
	s.machine.Capacity.Cursors = 2
	id := s.do(&metaapi.Command{CreateGroup: &metaapi.CreateGroup{Name: "g"}})
	rebalance := func(member string, topics ...int64) {
		c := &metaapi.StoreGeneration{
			Group: id, Epoch: s.Group(id).Epoch, After: s.Group(id).Generation, Kafka: &metaapi.KafkaGeneration{},
			Members: []*metaapi.GroupMember{{ID: member, Topics: topics, Kafka: &metaapi.KafkaMember{}}},
		}
		for _, topic := range topics {
			for partition := range int32(2) {
				c.Shares = append(c.Shares, &metaapi.Share{Topic: topic, Partition: partition, Member: member})
			}
		}
		s.do(&metaapi.Command{StoreGeneration: c})
	}
	rebalance("a", s.topic)
	rebalance("b", s.topic, other)
	equal(s, "the number of cursors", s.Totals().Cursors, 2)
	equal(s, "the holder", s.Cursors(id)[0].Holder, "b")
}
