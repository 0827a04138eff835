package machine

import (
	"fmt"
	"testing"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
)

// closed adds a ledger of 10 entries that is whole on k1 to k3.
func (s *script) closed() int64 {
	s.Helper()
	ledger := s.open()
	s.do(closeAt(s.claim(), ledger, 10, "k1", "k2", "k3"))
	return ledger
}

func (s *script) lost(ledger int64) (ranges string) {
	for _, r := range s.Ledger(ledger).Lost {
		ranges += fmt.Sprintf("[%d,%d)", r.First, r.Limit)
	}
	return ranges
}

func TestACopyIsDroppedOnlyOnceAnotherIsWhole(t *testing.T) {
	s := newScript(t)
	ledger := s.closed()
	stamp := s.twice(beginCopy(ledger, "k4"))
	s.refused(dropCopy(ledger, "k1", ledger), metaapi.Code_NOT_ENOUGH_BOOKIES, "2 of its 3")
	s.twice(confirm(ledger, "k4", stamp, 1))

	s.do(markDead("k2"))
	s.refused(dropCopy(ledger, "k1", ledger), metaapi.Code_NOT_ENOUGH_BOOKIES, "2 of its 3")
	s.do(register(bookie("k2", 1)))
	s.do(drain("k2", false))
	s.refused(dropCopy(ledger, "k1", ledger), metaapi.Code_NOT_ENOUGH_BOOKIES, "2 of its 3")

	s.twice(dropCopy(ledger, "k2", ledger))
	equal(s, "the whole copies", s.whole(ledger), "k1 k3 k4")
	equal(s, "the tombstone being later", s.Tombstone("k2", ledger).Stamp > stamp, true)
}

func TestACopyMadeAgainIsNewerThanItsTombstoneAndItsOldCommands(t *testing.T) {
	s := newScript(t)
	ledger := s.closed()
	first := s.do(beginCopy(ledger, "k4"))
	s.do(dropCopy(ledger, "k4", first))
	second := s.do(beginCopy(ledger, "k4"))
	equal(s, "the copy being later", second > s.Tombstone("k4", ledger).Stamp, true)
	s.idle(dropCopy(ledger, "k4", first))
	s.refused(confirm(ledger, "k4", first, 1), metaapi.Code_INVALID, "no copy with stamp")
}

func TestRepairTouchesOnlyClosedLedgersAndWritableBookies(t *testing.T) {
	s := newScript(t)
	closed, unclosed := s.closed(), s.open()
	for _, c := range []command{beginCopy(unclosed, "k4"), confirm(unclosed, "k1", unclosed, 1), dropCopy(unclosed, "k1", unclosed), lose(unclosed, 0, 1, nil)} {
		s.refused(c, metaapi.Code_INVALID, "no closed ledger")
	}
	s.do(drain("k4", false))
	s.refused(beginCopy(closed, "k4"), metaapi.Code_INVALID, "takes writes")
}

func TestDamageOvertakesAConfirmationAndRollsAnOpenLedger(t *testing.T) {
	s := newScript(t)
	closed, unclosed := s.closed(), s.open()
	s.twice(damage(closed, "k2"))
	equal(s, "the whole copies", s.whole(closed), "k1 k3")
	s.refused(confirm(closed, "k2", closed, 1), metaapi.Code_INVALID, "no copy with stamp")
	s.do(confirm(closed, "k2", meta.CopyOn(s.Ledger(closed), "k2").Stamp, 1))

	s.idle(damage(unclosed, "k4"))
	s.twice(damage(unclosed, "k2"))
	equal(s, "a roll being asked for", s.Ledger(unclosed).Roll, true)
}

func TestDamagedCopyThatIsNotOnRecordIsDeletedOnlyIfItsLedgerIsKnownToBeRemoved(t *testing.T) {
	s := newScript(t)
	kept, removed := s.closed(), s.closed()
	s.do(trim(s.claim(), 0, removed))
	s.twice(damage(removed, "k4"))
	equal(s, "the removed ledger having a tombstone", s.Tombstone("k4", removed) != nil, true)
	s.twice(damage(kept, "k4"))
	equal(s, "the stray copy being on record", meta.CopyOn(s.Ledger(kept), "k4") != nil && s.Tombstone("k4", kept) == nil, true)
	equal(s, "the whole copies", s.whole(kept), "k1 k2 k3")

	afterBackup := s.Cluster().Sequence + 1
	s.idle(damage(afterBackup, "k4"))
	s.idle(damage(removed, "unknown"))
	s.machine.Restore(Restored(s.State, "lineage"))
	s.State = s.machine.State()
	s.do(&metaapi.Command{BeginEra: &metaapi.BeginEra{Era: 1}})
	s.idle(damage(afterBackup, "k4"))
	s.twice(damage(removed, "k4"))
}

func TestABookieThatBecomesUnsureConfirmsNothingEarlier(t *testing.T) {
	s := newScript(t)
	closed, unclosed := s.closed(), s.open()
	s.twice(register(unsure("k2", 2)))
	equal(s, "the whole copies", s.whole(closed), "k1 k3")
	s.refused(confirm(closed, "k2", closed, 1), metaapi.Code_INVALID, "run 1")
	s.do(closeAt(s.claim(), unclosed, 20, "k1", "k2"))
	equal(s, "the holders that count", s.whole(unclosed), "k1")

	s.do(confirm(closed, "k2", closed, 2))
	s.do(register(bookie("k2", 3)))
	equal(s, "since when it is sure", s.Node("k2").SureSince, 2)
	equal(s, "the whole copies after a plain restart", s.whole(closed), "k1 k2 k3")
}

func TestLossIsRecordedOnlyAgainstTheCopiesThatWereAsked(t *testing.T) {
	s := newScript(t)
	ledger := s.closed()
	asked := s.Ledger(ledger).Copies
	s.twice(lose(ledger, 6, 8, asked))
	s.do(lose(ledger, 1, 2, asked))
	equal(s, "what is lost", s.lost(ledger), "[1,2)[6,8)")
	s.do(lose(ledger, 2, 6, asked))
	equal(s, "what is lost", s.lost(ledger), "[1,8)")
	s.refused(lose(ledger, 9, 11, asked), metaapi.Code_INVALID, "not among")
	s.do(beginCopy(ledger, "k4"))
	s.refused(lose(ledger, 0, 10, asked), metaapi.Code_INVALID, "have changed")

	s.do(lose(ledger, 0, 10, s.Ledger(ledger).Copies))
	s.do(dropCopy(ledger, "k1", ledger))
}

func TestForgettingTakesANodesCopiesAndBarsItsID(t *testing.T) {
	s := newScript(t)
	trimmed, closed, unclosed := s.closed(), s.closed(), s.open()
	s.do(trim(s.claim(), 0, trimmed))
	s.refused(forget("k1"), metaapi.Code_INVALID, "is live")
	for _, id := range []string{"k1", "k2", "k3"} {
		equal(s, "what is lost before "+id+" goes", s.lost(closed), "")
		s.do(markDead(id))
		s.idle(remove(id))
		s.twice(forget(id))
		equal(s, "its tombstone", s.Tombstone(id, trimmed), nil)
		s.refused(register(bookie(id, 2)), metaapi.Code_REJECTED, "empty its data directory")
	}
	equal(s, "what is lost", s.lost(closed), "[0,10)")
	equal(s, "the write set", len(s.Ledger(unclosed).WriteSet), 3)

	s.do(closeAt(s.claim(), unclosed, 20, "k1", "k2"))
	equal(s, "what is lost of a ledger closed since", s.lost(unclosed), "[0,20)")
}

func TestAWriteSetPassesOverBookiesThatWentAfterItWasChosen(t *testing.T) {
	s := newScript(t)
	s.do(drain("k1", false))
	s.do(markDead("k2"))
	s.do(forget("k2"))
	s.refused(open(s.claim(), 0, "k1", "k2", "k3"), metaapi.Code_NOT_ENOUGH_BOOKIES, "k1:1 is being drained")
	ledger := s.do(open(s.claim(), 0, "k2", "k3", "k4"))
	equal(s, "the write set", len(s.Ledger(ledger).WriteSet), 2)
	s.refused(addCopy(s.claim(), ledger, "k2"), metaapi.Code_NOT_ENOUGH_BOOKIES, "no longer")

	s.do(alter(s.topic, 1))
	equal(s, "a write set chosen for more replicas", len(s.Ledger(s.do(open(s.claim(), ledger, "k3", "k4"))).WriteSet), 1)
}

func TestATombstoneIsRemovedOnlyUnderItsOwnStamp(t *testing.T) {
	s := newScript(t)
	ledger := s.open()
	s.do(drop(s.topic))
	tombstone := s.Tombstone("k1", ledger)
	s.idle(removeTombstones(&metaapi.Tombstone{Bookie: "k1", Ledger: ledger, Stamp: tombstone.Stamp - 1}))
	s.twice(removeTombstones(tombstone))
	equal(s, "the tombstone", s.Tombstone("k1", ledger), nil)
}
