package machine

import (
	"testing"

	"github.com/quire-mq/quire/internal/gen/metaapi"
)

// newKafkaScript returns a group of one Kafka member, the static "a", at generation 1.
func newKafkaScript(t *testing.T) groupScript {
	t.Helper()
	s := groupScript{script: newScript(t)}
	s.id = s.do(&metaapi.Command{CreateGroup: &metaapi.CreateGroup{Name: "g"}})
	s.do(s.coordinate("r1"))
	s.do(s.store(1, "a-1"))
	return s
}

func (s groupScript) store(generation int32, member string) command {
	g := s.Group(s.id)
	return &metaapi.Command{StoreGeneration: &metaapi.StoreGeneration{
		Group: s.id, Epoch: g.Epoch, After: g.Generation, Kafka: &metaapi.KafkaGeneration{Generation: generation},
		Members: []*metaapi.GroupMember{{ID: member, Topics: []int64{s.topic}, Kafka: &metaapi.KafkaMember{Instance: "a"}}},
		Shares:  []*metaapi.Share{{Topic: s.topic, Member: member}},
	}}
}

func (s groupScript) commitOffset(generation int32, member string, offset int64) command {
	return &metaapi.Command{CommitOffsets: &metaapi.CommitOffsets{
		GroupName: "g", Generation: generation, Member: member, Instance: "a", After: s.Cluster().Sequence,
		Offsets: []*metaapi.OffsetCommit{{Topic: s.topic, Offset: offset}},
	}}
}

func TestALateCopyOfAKafkaCommitOrGenerationUndoesNothing(t *testing.T) {
	s := newKafkaScript(t)
	first := s.commitOffset(1, "a-1", 5)
	s.do(first)
	s.do(s.commitOffset(1, "a-1", 9))
	s.refused(first, metaapi.Code_STALE_EPOCH, "later commit")

	replacement := s.store(1, "a-2")
	s.do(replacement)
	s.do(s.store(1, "a-3"))
	s.refused(replacement, metaapi.Code_STALE_EPOCH, "has changed")
	equal(s.script, "the holder", s.cursor().Holder, "a-3")
	equal(s.script, "the offset", s.cursor().Offset, 9)
}

func TestOnlyTheLatestProcessOfAStaticMemberMayCommit(t *testing.T) {
	s := newKafkaScript(t)
	s.do(s.commitOffset(2, "a-1", 1)) // Its rebalance has yet to be stored.
	s.do(s.store(2, "a-2"))
	s.refused(s.commitOffset(2, "a-1", 2), metaapi.Code_FENCED_INSTANCE, "another process")
	s.refused(s.commitOffset(1, "a-2", 2), metaapi.Code_OLD_GENERATION, "generation 2")
}

func TestASeekFencesAKafkaGroupsCoordinator(t *testing.T) {
	s := newKafkaScript(t)
	pending := s.store(2, "a-1")
	s.do(s.seek(0))
	s.refused(pending, metaapi.Code_STALE_EPOCH, "another coordinator")
	equal(s.script, "the holder", s.cursor().Holder, "")
}

func TestAGroupHasMembersOfOneProtocol(t *testing.T) {
	kafka, quire := newKafkaScript(t), newGroupScript(t)
	kafka.refused(kafka.join("b", 1), metaapi.Code_GROUP_IN_USE, "Kafka clients")
	quire.refused(quire.store(1, "a-1"), metaapi.Code_GROUP_IN_USE, "Quire clients")
}

func TestAKafkaAddressKeepsItsIDWhileAnyBrokerIsRecordedWithIt(t *testing.T) {
	s := newScript(t)
	idOf := func(name, address string) int32 {
		n := broker(name)
		n.KafkaAddress = address
		s.twice(register(n))
		return s.Node(name).KafkaID
	}
	equal(s, "the first id", idOf("a", "one:1"), 1)
	equal(s, "the second id", idOf("b", "two:1"), 2)
	s.do(&metaapi.Command{MarkDead: &metaapi.MarkDead{Node: "a"}})
	equal(s, "a new address's id", idOf("c", "three:1"), 3)
	equal(s, "a restarted broker's id", idOf("d", "one:1"), 1)
}
