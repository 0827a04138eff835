package machine

import (
	"strings"
	"testing"

	"github.com/quire-mq/quire/internal/gen/metaapi"
)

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

func TestAMoveNamesTheNextOwnerAndKeepsTheEpoch(t *testing.T) {
	s := newScript(t)
	claim := s.claim()
	s.idle(move(claim, "r1"))
	s.twice(move(claim, "r2"))
	equal(s, "the next owner", s.partition().NextOwner, "r2")
	s.twice(move(claim, "r1"))
	equal(s, "the next owner", s.partition().NextOwner, "r1")

	s.refused(move(claim, "k1"), metaapi.Code_INVALID, "not a broker")
	s.do(drain("r2", false))
	s.refused(move(claim, "r2"), metaapi.Code_INVALID, "is being drained")
	s.do(assign(claim, "r2"))
	equal(s, "the owner, in place of one that is draining", s.partition().Owner, "")
	s.refused(move(claim, "r1"), metaapi.Code_STALE_EPOCH, "epoch")
	s.do(move(s.claim(), "r1"))
	equal(s, "the owner of a partition that had none", s.partition().Owner, "r1")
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
