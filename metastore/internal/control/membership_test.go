package control

import (
	"testing"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/metastore/internal/consensus"
	"github.com/quire-mq/quire/metastore/internal/liveness"
	"github.com/quire-mq/quire/metastore/internal/simtest"
)

func TestABrokerWhoseAddressIsTakenIsDeadAtOnce(t *testing.T) {
	w := newWorld(t, simtest.Broker("old"), simtest.Broker("twin"), simtest.Bookie("disk", ""))
	w.Freeze("old")
	w.Freeze("disk")
	w.NewLeader()
	for _, addr := range []string{"old", "twin", "disk"} {
		successor := simtest.Broker("new " + addr)
		successor.Address = addr
		w.Join(successor)
	}
	w.Want("dead", w.Pass(simtest.Tick), "old")
	w.Want("obsolete", obsoleteNodes(w.view()), "old")
}

func TestDeadBrokersAreForgottenAndBookiesAndMembersAreNot(t *testing.T) {
	w := newWorld(t, simtest.Broker("r"), simtest.Bookie("k", ""), peer("member", "a"), peer("former", "b"))
	clear(w.Beating)
	members := []consensus.Member{{ID: "member", Voter: true}}
	w.Pass(deadBrokerTime - simtest.Tick)
	w.Want("at first", obsoleteNodes(w.view(members...)), "former")
	w.Pass(simtest.Tick)
	w.Want("later", obsoleteNodes(w.view(members...)), "r", "former")
}

func (w *world) wantChange(members []consensus.Member, want groupChange) {
	w.Helper()
	if got := nextGroupChange(w.view(members...)); got != want {
		w.Errorf("the next change is %+v, not %+v", got, want)
	}
}

func TestANewNodeReplacesTheDeadOneOfItsNameAndVotesOnceCaughtUp(t *testing.T) {
	w := newWorld(t, peer("a1", "a"), peer("b1", "b"))
	members := []consensus.Member{{ID: "a1", Voter: true}, {ID: "b1", Voter: true}}
	w.Freeze("b1")
	w.Join(peer("b2", "b"))
	w.Beating["b2"].Applied = 0
	w.wantChange(members, groupChange{})

	w.Pass(liveness.SilenceLimit)
	w.wantChange(members, groupChange{remove: "b1"})
	w.wantChange(members[:1], groupChange{add: "b2"})
	members[1] = consensus.Member{ID: "b2"}
	w.wantChange(members, groupChange{})

	w.Beating["b2"].Applied = w.State.Version()
	w.Pass(simtest.Tick)
	w.wantChange(members, groupChange{promote: "b2"})
}

func TestAMemberThatWasNeverHeardFromCanBeReplaced(t *testing.T) {
	w := newWorld(t, peer("a1", "a"), peer("b2", "b"))
	members := []consensus.Member{{ID: "a1", Voter: true}, {ID: "b1", Voter: true}}
	w.wantChange(members, groupChange{})
	w.Pass(liveness.SilenceLimit)
	w.wantChange(members, groupChange{remove: "b1"})
}

func TestAMetastoreNodeGoesOnlyIfTheRestHaveALiveMajority(t *testing.T) {
	w := newWorld(t, peer("a", "a"), peer("b", "b"), peer("c", "c"))
	all := voters("a", "b", "c")
	next := func(when string, members []consensus.Member, want groupChange) {
		t.Helper()
		if got := nextGroupChange(w.view(members...)); got != want {
			t.Errorf("%s: got %+v, want %+v", when, got, want)
		}
	}
	w.Drain("a", false)
	next("when draining", all, groupChange{remove: "a"})
	next("once out", all[1:], groupChange{})
	w.Kill("c")
	w.Pass(liveness.SilenceLimit)
	next("with another down", all, groupChange{})
	w.Want("why", []string{whyNeeded(w.view(all...), "a"), whyNeeded(w.view(all[1:2]...), "b")},
		"the voters that remain would lack a live majority (1 of 2)", "it is the metastore's last voter; have another node join first")
	w.Drain("c", false)
	next("with that draining too", all, groupChange{remove: "c"})

	w.Drain("a", true)
	w.Apply(&metaapi.Command{Forget: &metaapi.Forget{Node: "c"}})
	next("with it forgotten", all, groupChange{remove: "c"})
	next("once cancelled", all[1:2], groupChange{add: "a"})
	w.NewLeader()
	w.Beat("b")
	w.Want("before the leader hears from it", w.problems(all[1:2]...)[2:], "metastore node a at a is joining, and has no vote yet")
}

func TestADrainedNodesRecordWaitsForTheOperator(t *testing.T) {
	w := newWorld(t, simtest.Broker("a"), simtest.Broker("b"))
	w.Drain("a", false)
	w.Live.NoteDrainPoll("a", w.Now)
	w.Kill("a")
	w.Pass(liveness.SilenceLimit)
	w.Want("while watched", obsoleteNodes(w.view()))
	w.Pass(liveness.DrainPollTime)
	w.Want("later", obsoleteNodes(w.view()), "a")
}
