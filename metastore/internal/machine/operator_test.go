package machine

import (
	"testing"

	"github.com/quire-mq/quire/internal/gen/metaapi"
)

func TestAlteringATopicChangesOnlyWhatIsNamed(t *testing.T) {
	s := newScript(t)
	want := *s.Topic(s.topic)
	s.twice(alter(s.topic, 4))
	want.Replicas, want.Quorum = 4, 3
	equal(s, "the topic", *s.Topic(s.topic), want)
	s.twice(&metaapi.Command{AlterTopic: &metaapi.AlterTopic{Topic: s.topic, Quorum: new(int32(4)), RetentionMs: new(int64(7))}})
	want.Quorum, want.RetentionMs = 4, 7
	equal(s, "the topic", *s.Topic(s.topic), want)

	s.refused(alter(s.topic, 0), metaapi.Code_INVALID, "replicas")
	s.refused(&metaapi.Command{AlterTopic: &metaapi.AlterTopic{Topic: s.topic, RetentionBytes: new(int64(-1))}}, metaapi.Code_INVALID, "retention")
	s.refused(alter(s.topic+100, 1), metaapi.Code_STALE_EPOCH, "does not exist")
}

func TestReplicasNeedBookiesThatAreNotDraining(t *testing.T) {
	s := newScript(t)
	s.do(drain("k4", false))
	s.refused(alter(s.topic, 4), metaapi.Code_NOT_ENOUGH_BOOKIES, "has 3, apart from 1 being drained")
	s.refused(create("u", 4, 1), metaapi.Code_NOT_ENOUGH_BOOKIES, "has 3")

	s.do(markDead("k3"))
	s.do(forget("k3"))
	s.do(&metaapi.Command{AlterTopic: &metaapi.AlterTopic{Topic: s.topic, RetentionMs: new(int64(7))}})
}

func TestAMoveNamesAnHeirAndKeepsTheEpoch(t *testing.T) {
	s := newScript(t)
	claim := s.claim()
	s.idle(move(claim, "r1"))
	s.twice(move(claim, "r2"))
	equal(s, "the heir", s.partition().NextOwner, "r2")
	s.twice(move(claim, "r1"))
	equal(s, "the heir", s.partition().NextOwner, "r1")

	s.refused(move(claim, "k1"), metaapi.Code_INVALID, "not a broker")
	s.do(drain("r2", false))
	s.refused(move(claim, "r2"), metaapi.Code_INVALID, "is being drained")
	s.do(assign(claim, "r2"))
	equal(s, "the owner, in place of one that is draining", s.partition().Owner, "")
	s.refused(move(claim, "r1"), metaapi.Code_STALE_EPOCH, "epoch")
	s.do(move(s.claim(), "r1"))
	equal(s, "the owner of a partition that had none", s.partition().Owner, "r1")
}

func TestADrainOutlastsHeartbeatsAndNeedsOthersToRemain(t *testing.T) {
	s := newScript(t)
	s.twice(drain("k4", false))
	s.idle(register(bookie("k4", 1)))
	s.do(register(bookie("k4", 2)))
	equal(s, "k4 draining", s.Node("k4").Draining, true)
	s.refused(drain("k3", false), metaapi.Code_NOT_ENOUGH_BOOKIES, `topic "t" needs a live bookie for each of its replicas (3), and 2 would remain`)
	s.twice(drain("k4", true))
	s.do(markDead("k4"))
	s.refused(drain("k3", false), metaapi.Code_NOT_ENOUGH_BOOKIES, "2 would remain")

	s.do(drain("r1", false))
	s.refused(drain("r2", false), metaapi.Code_INVALID, "no other")
	s.refused(drain("r9", false), metaapi.Code_INVALID, "no node")
}

func TestANodeIsOwedAShareOnlyWhenItArrivesToFindTopics(t *testing.T) {
	s := newScript(t)
	owed := func(when, id string, want bool) {
		t.Helper()
		equal(s, id+" being owed a share "+when, s.Node(id).Rebalancing, want)
	}
	owed("from before any topic", "r2", false)
	for _, n := range []*metaapi.Node{broker("r3"), bookie("k5", 1)} {
		s.twice(register(n))
		owed("when new", n.ID, true)
		s.twice(settle(n.ID))
		s.do(markDead(n.ID))
		s.do(register(n))
		owed("when back", n.ID, n.Role == metaapi.Role_BROKER)
		s.do(drain(n.ID, false))
		owed("when draining", n.ID, false)
		s.do(drain(n.ID, true))
		owed("when no longer draining", n.ID, true)
	}
}
