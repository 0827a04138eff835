package machine

import (
	"testing"

	"github.com/quire-mq/quire/internal/gen/metaapi"
)

func TestTwoCopiesOfABookiesDirectoryCannotShareARun(t *testing.T) {
	s := newScript(t)
	second := bookie("k1", 1)
	second.Address = "elsewhere:1"
	s.refused(register(second), metaapi.Code_REJECTED, "has begun run 1 at k1:1, from another copy")
	second.Run++
	s.do(register(second))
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

func TestANodeRebalancesOnlyWhenItArrivesToFindTopics(t *testing.T) {
	s := newScript(t)
	owed := func(when, id string, want bool) {
		t.Helper()
		equal(s, id+" being owed a share "+when, s.Node(id).Rebalancing, want)
	}
	owed("from before any topic", "r2", false)
	for _, n := range []*metaapi.Node{broker("r3"), bookie("k5", 1)} {
		s.twice(register(n))
		owed("when new", n.ID, true)
		s.twice(endRebalance(n.ID))
		s.do(markDead(n.ID))
		s.do(register(n))
		owed("when back", n.ID, n.Role == metaapi.Role_BROKER)
		s.do(drain(n.ID, false))
		owed("when draining", n.ID, false)
		s.do(drain(n.ID, true))
		owed("when no longer draining", n.ID, true)
	}
}
