package control

import (
	"testing"
	"time"

	"github.com/quire-mq/quire/metastore/internal/consensus"
)

func TestSilenceKillsSlowlyAndAClosedConnectionQuickly(t *testing.T) {
	w := newWorld(t, broker("frozen"), broker("killed"), broker("reconnected"), broker("well"))
	w.freeze("frozen")
	w.kill("killed")
	w.kill("reconnected")
	w.want("before the short limit", w.pass(hangUpLimit))
	w.join(broker("reconnected"))
	w.want("at the short limit", w.pass(tick), "killed")
	w.want("before the long limit", w.pass(silenceLimit-hangUpLimit-2*tick))
	w.want("at the long limit", w.pass(tick), "frozen")
}

func TestTheControllerRestsOnlyWhileNoVerdictIsNear(t *testing.T) {
	w := newWorld(t, broker("frozen"), broker("killed"))
	want := func(when string, calm bool) {
		t.Helper()
		if w.live.calm(allNodes(w.state), w.now) != calm {
			t.Errorf("%s, calm is not %v", when, calm)
		}
	}
	want("at first", true)
	w.kill("killed")
	want("after a hang-up", false)
	w.pass(hangUpLimit + tick)
	want("after its verdict", true)
	w.freeze("frozen")
	w.pass(silenceLimit - restTick)
	want("after a silence", false)
}

func TestANewOrPausedLeaderRestartsTheTimers(t *testing.T) {
	w := newWorld(t, broker("frozen"), broker("killed"))
	w.freeze("frozen")
	w.kill("killed")
	w.pass(hangUpLimit)
	w.now = w.now.Add(time.Hour)
	w.want("after a pause", w.pass(hangUpLimit))

	w.live = newLiveness(w.now)
	w.want("under a new leader", w.pass(silenceLimit-tick))
	w.want("at last", w.pass(tick), "frozen", "killed")
}

func TestASuccessorAtANodesAddressSettlesItAtOnce(t *testing.T) {
	w := newWorld(t, broker("old"), broker("twin"), bookie("disk", ""))
	w.freeze("old")
	w.freeze("disk")
	w.live = newLiveness(w.now)
	for _, addr := range []string{"old", "twin", "disk"} {
		successor := broker("new " + addr)
		successor.Address = addr
		w.join(successor)
	}
	w.want("dead", w.pass(tick), "old")
	w.want("obsolete", obsolete(w.state, nil, w.live, w.now), "old")
}

func TestDeadBrokersAreForgottenAndBookiesAndMembersAreNot(t *testing.T) {
	w := newWorld(t, broker("r"), bookie("k", ""), peer("member", "a"), peer("former", "b"))
	clear(w.beating)
	members := []consensus.Member{{ID: "member", Voter: true}}
	w.pass(brokerMemory - tick)
	w.want("at first", obsolete(w.state, members, w.live, w.now), "former")
	w.pass(tick)
	w.want("later", obsolete(w.state, members, w.live, w.now), "r", "former")
}

func (w *world) wantMove(members []consensus.Member, want move) {
	w.Helper()
	if got := nextMove(w.state, members, w.live, w.now); got != want {
		w.Errorf("the next move is %+v, not %+v", got, want)
	}
}

func TestANewcomerReplacesItsDeadNamesakeAndVotesOnceCaughtUp(t *testing.T) {
	w := newWorld(t, peer("a1", "a"), peer("b1", "b"))
	members := []consensus.Member{{ID: "a1", Voter: true}, {ID: "b1", Voter: true}}
	w.freeze("b1")
	w.join(peer("b2", "b"))
	w.beating["b2"].Applied = 0
	w.wantMove(members, move{})

	w.pass(silenceLimit)
	w.wantMove(members, move{dismiss: "b1"})
	w.wantMove(members[:1], move{admit: "b2"})
	members[1] = consensus.Member{ID: "b2"}
	w.wantMove(members, move{})

	w.beating["b2"].Applied = w.state.Version()
	w.pass(tick)
	w.wantMove(members, move{promote: "b2"})
}

func TestAMemberThatWasNeverHeardFromCanBeReplaced(t *testing.T) {
	w := newWorld(t, peer("a1", "a"), peer("b2", "b"))
	members := []consensus.Member{{ID: "a1", Voter: true}, {ID: "b1", Voter: true}}
	w.wantMove(members, move{})
	w.pass(silenceLimit)
	w.wantMove(members, move{dismiss: "b1"})
}
