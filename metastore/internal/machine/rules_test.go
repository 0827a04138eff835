package machine

import (
	"strings"
	"testing"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/limits"
)

func TestTheFirstClusterIDStays(t *testing.T) {
	s := newScript(t)
	s.idle(begin("another"))
	equal(s, "the id", s.Cluster().ID, "cluster")
}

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

func TestANewEpochEndsEveryOldClaim(t *testing.T) {
	s := newScript(t)
	closed, unclosed, old := s.open(), s.open(), s.claim()
	s.do(closeAt(old, closed, 10, "k1", "k2"))
	s.do(assign(old, "r2"))
	equal(s, "the owner", s.partition().Owner, "r2")
	equal(s, "the closed ledger", s.Ledger(closed).State, metaapi.LedgerState_CLOSED)
	equal(s, "the open ledger", s.Ledger(unclosed).State, metaapi.LedgerState_RECOVERING)

	for _, c := range []command{
		assign(old, "r2"), open(old, unclosed, "k1", "k2"), addCopy(old, unclosed, "k4"),
		closeAt(old, unclosed, 20), closeAt(old, closed, 10), trim(old, 10, closed),
	} {
		s.refused(c, metaapi.Code_STALE_EPOCH, "epoch")
	}
	s.do(closeAt(s.claim(), unclosed, 20, "k1", "k2"))
}

func TestOnlyALiveBrokerThatIsStayingBecomesAnOwner(t *testing.T) {
	s := newScript(t)
	leaving := broker("r3")
	leaving.Leaving = true
	s.do(register(leaving))
	s.do(markDead("r2"))
	for _, owner := range []string{"", "r2", "r3", "k1", "unknown"} {
		s.do(assign(s.claim(), "r1"))
		s.do(assign(s.claim(), owner))
		equal(s, "the owner in place of "+owner, s.partition().Owner, "")
	}
}

func TestARepeatedOpenSucceedsEvenWithoutBookiesOrItsLedger(t *testing.T) {
	s := newScript(t)
	ledger := s.twice(open(s.claim(), 0, "k1", "k2"))
	equal(s, "the first copy", *s.Ledger(ledger).Copies[0], metaapi.Copy{Bookie: "k1", Stamp: ledger})
	equal(s, "a repeat with no write set", s.idle(open(s.claim(), 0)), ledger)

	s.do(closeAt(s.claim(), ledger, 0))
	s.do(trim(s.claim(), 0, ledger))
	equal(s, "a repeat after the trim", s.idle(open(s.claim(), 0, "k1", "k2")), ledger)
}

func TestAWriteSetShortOfTheQuorumIsRefusedWithTheReason(t *testing.T) {
	s := newScript(t)
	full := bookie("k3", 1)
	full.ReadOnly = "disk full"
	s.do(register(full))
	s.do(markDead("k2"))
	s.refused(open(s.claim(), 0, "k1"), metaapi.Code_NOT_ENOUGH_BOOKIES, "needs 2 and has 1 (k2:1 is down; k3:1 is read-only: disk full)")
}

func TestACopyIsRecordedOnce(t *testing.T) {
	s := newScript(t)
	ledger := s.open()
	equal(s, "the stamp being later", s.twice(addCopy(s.claim(), ledger, "k4")) > ledger, true)
	equal(s, "a member's stamp", s.idle(addCopy(s.claim(), ledger, "k1")), ledger)
}

func (s *script) whole(ledger int64) string {
	var bookies []string
	for _, c := range s.Ledger(ledger).Copies {
		if c.Whole {
			bookies = append(bookies, c.Bookie)
		}
	}
	return strings.Join(bookies, " ")
}

func TestTheFirstCloseWins(t *testing.T) {
	s := newScript(t)
	ledger := s.open()
	s.do(addCopy(s.claim(), ledger, "k4"))
	s.twice(closeAt(s.claim(), ledger, 10, "k1", "k4"))
	s.idle(closeAt(s.claim(), ledger, 20, "k2", "k3"))
	equal(s, "the next offset", s.partition().NextOffset, 10)
	equal(s, "the whole copies", s.whole(ledger), "k1 k4")
	equal(s, "the copies recorded", len(s.Ledger(ledger).Copies), 4)

	s.do(trim(s.claim(), 10, ledger))
	s.idle(closeAt(s.claim(), ledger, 20))
}

func TestEveryCopyOfAnEmptyLedgerIsWhole(t *testing.T) {
	s := newScript(t)
	ledger := s.open()
	s.do(closeAt(s.claim(), ledger, 0))
	equal(s, "the whole copies", s.whole(ledger), "k1 k2 k3")
}

func TestADoubtfulCloseSkipsToTheOffsetLimitForGood(t *testing.T) {
	s := newScript(t)
	first, second := s.open(), s.open()
	doubtful := closeAt(s.claim(), first, 10, "k1")
	doubtful.CloseLedger.Extent.Doubtful = true
	s.twice(doubtful)
	s.do(closeAt(s.claim(), second, 20, "k1", "k2"))
	equal(s, "the next offset", s.partition().NextOffset, 1000)
}

func TestTrimTakesOnlyClosedLedgersAndNeverGoesBack(t *testing.T) {
	s := newScript(t)
	closed, unclosed := s.open(), s.open()
	s.do(closeAt(s.claim(), closed, 10, "k1", "k2"))
	s.refused(trim(s.claim(), 10, closed, unclosed), metaapi.Code_INVALID, "not closed")

	s.twice(trim(s.claim(), 10, closed, closed))
	s.idle(trim(s.claim(), 5))
	equal(s, "the start", s.partition().StartOffset, 10)
	equal(s, "the partial copy having a tombstone", s.Tombstone("k3", closed) != nil, true)
}

func TestAClaimDoesNotReachAnotherPartitionsLedger(t *testing.T) {
	s := newScript(t)
	theirs := s.do(open(&metaapi.Claim{Topic: s.topic, Partition: 1}, 0, "k1", "k2"))
	s.open()
	for _, c := range []command{addCopy(s.claim(), theirs, "k4"), closeAt(s.claim(), theirs, 0), trim(s.claim(), 0, theirs)} {
		s.refused(c, metaapi.Code_INVALID, "is not of partition 0")
	}
}

func TestATombstoneIsBuriedOnlyUnderItsOwnStamp(t *testing.T) {
	s := newScript(t)
	ledger := s.open()
	s.do(drop(s.topic))
	tombstone := s.Tombstone("k1", ledger)
	s.idle(bury(&metaapi.Tombstone{Bookie: "k1", Ledger: ledger, Stamp: tombstone.Stamp - 1}))
	s.twice(bury(tombstone))
	equal(s, "the tombstone", s.Tombstone("k1", ledger), nil)
}

func TestProducerLeasesNeverOverlap(t *testing.T) {
	s := newScript(t)
	equal(s, "the first lease", s.do(lease(10)), 1)
	equal(s, "its repeat", s.do(lease(10)), 11)
}

func TestANodeKeepsItsRoleAndABookiesRunNeverGoesBack(t *testing.T) {
	s := newScript(t)
	s.twice(register(bookie("k1", 3)))
	s.twice(markDead("k1"))
	s.refused(register(bookie("k1", 2)), metaapi.Code_REJECTED, "run 3")
	s.refused(register(broker("k1")), metaapi.Code_REJECTED, "another role")
	s.do(register(bookie("k1", 3)))
	equal(s, "k1 being live", s.Node("k1").Live, true)
}

func TestOnlyADeadNodeIsRemovedAndItsClaimsGoWithIt(t *testing.T) {
	s := newScript(t)
	claim := s.claim()
	s.idle(remove("r1"))
	s.do(markDead("r1"))
	s.twice(remove("r1"))
	equal(s, "the owner", s.partition().Owner, "")
	s.refused(open(claim, 0, "k1", "k2"), metaapi.Code_STALE_EPOCH, "epoch")
}

func TestMalformedCommandsAreRefused(t *testing.T) {
	s := newScript(t)
	ledger := s.open()
	topic := func(edit func(*metaapi.Topic)) command {
		c := create("u", 3, 1)
		edit(c.CreateTopic.Topic)
		return c
	}
	for words, c := range map[string]command{
		"empty":              {},
		"has no topic":       {CreateTopic: &metaapi.CreateTopic{}},
		"topic name":         create("a b", 1, 1),
		"partitions":         topic(func(t *metaapi.Topic) { t.Partitions = limits.Partitions + 1 }),
		"replicas":           create("u", 0, 1),
		"quorum":             topic(func(t *metaapi.Topic) { t.Quorum = 4 }),
		"largest message":    topic(func(t *metaapi.Topic) { t.MaxMessageBytes = limits.MessageBytes + limits.DeadLetterBytes + 1 }),
		"names no partition": assign(nil, "r1"),
		"offset limit":       {OpenLedger: &metaapi.OpenLedger{Claim: s.claim(), After: ledger}},
		"twice":              open(s.claim(), ledger, "k1", "k1"),
		"not a bookie":       addCopy(s.claim(), ledger, "r1"),
		"needs its extent":   {CloseLedger: &metaapi.CloseLedger{Claim: s.claim(), Ledger: ledger}},
		"cannot hold":        closeAt(s.claim(), ledger, -1),
		"past its limit":     closeAt(s.claim(), ledger, 1001),
		"no copy recorded":   closeAt(s.claim(), ledger, 1, "k4"),
		"cannot lease":       lease(0),
		"needs an id":        register(nil),
		"unknown role":       register(&metaapi.Node{ID: "x", Address: "x:1"}),
	} {
		s.refused(c, metaapi.Code_INVALID, words)
	}
}

func TestAnEntrysCommandsSeeEachOtherAndShareAVersion(t *testing.T) {
	s := newScript(t)
	before := s.Version()
	outcomes := s.machine.Apply([]command{lease(1), lease(0), lease(1)})
	equal(s, "the version", outcomes.Version, before+1)
	equal(s, "the last result", outcomes.Outcomes[2].Value, 2)
	equal(s, "the changes for watchers", len(s.machine.Since(before).Changes), 1)
}

func TestAWatcherTooFarBehindGetsAFullUpdate(t *testing.T) {
	s := newScript(t)
	start := s.Version()
	for name := range strings.SplitSeq("abcdefg", "") {
		big := create(name, 1, 1)
		big.CreateTopic.Topic.Partitions = limits.Partitions
		s.machine.Apply([]command{big})
	}
	for version, full := range map[int64]bool{0: true, start: true, start + 1: false, s.Version(): false, s.Version() + 1: true} {
		equal(s, "the update being full", s.machine.Since(version).Full, full)
	}
}
