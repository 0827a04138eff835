package machine

import (
	"testing"

	"github.com/quire-mq/quire/internal/gen/metaapi"
)

func TestCreatingATopicTellsARepeatFromARival(t *testing.T) {
	s := newScript(t)
	s.twice(create("u", 3, 7))
	s.refused(create("u", 3, 8), metaapi.Code_TOPIC_EXISTS, `"u"`)
}

func TestATopicNeedsABookieRegisteredForEachReplica(t *testing.T) {
	s := newScript(t)
	s.refused(create("u", 5, 1), metaapi.Code_NOT_ENOUGH_BOOKIES, "(5), and the cluster has 4")
	s.do(markDead("k4"))
	s.do(create("u", 4, 1))
}

func TestATopicMadeAgainInheritsNothing(t *testing.T) {
	s := newScript(t)
	old, claim, ledger := s.topic, s.claim(), s.open()
	s.twice(drop(old))
	equal(s, "the ledger", s.Ledger(ledger), nil)
	for _, bookie := range []string{"k1", "k2", "k3"} {
		equal(s, bookie+" having a later tombstone", s.Tombstone(bookie, ledger).Stamp > ledger, true)
	}

	s.topic = s.do(create("t", 3, 2))
	equal(s, "the partition being new", s.partition().Equals(&metaapi.Partition{Topic: s.topic, Layout: firstLayout}), true)
	s.idle(drop(old))
	s.refused(open(claim, ledger, "k1", "k2"), metaapi.Code_STALE_EPOCH, "does not exist")
}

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
