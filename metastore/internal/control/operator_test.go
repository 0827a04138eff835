package control

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/metastore/internal/consensus"
)

func at(n *metaapi.Node, address string) *metaapi.Node {
	n.Address = address
	return n
}

func voters(ids ...string) (members []consensus.Member) {
	for _, id := range ids {
		members = append(members, consensus.Member{ID: id, Voter: true})
	}
	return members
}

func TestAnOperatorNamesANodeByIDAddressOrName(t *testing.T) {
	w := newWorld(t, peer("m1", "m"), at(bookie("old", ""), "k:1"), at(bookie("d1", ""), "d:1"), at(bookie("d2", ""), "d:1"))
	for _, id := range []string{"old", "d1", "d2"} {
		w.kill(id)
	}
	w.join(at(bookie("new", ""), "k:1"))
	w.pass(silenceLimit)
	for _, c := range []struct{ name, drain, forget string }{
		{"k:1", "new", "old"},
		{"old", "old", "old"},
		{"m", "m1", "metastore node m at m1 is live"},
		{"d:1", "any of 2 nodes", "give an id: d1 (bookie d:1), d2 (bookie d:1)"},
		{"", "no node has", "no node has"},
		{"unheard", "the cluster has bookie d:1,", "unheard"},
	} {
		word := func(n *metaapi.Node, err error) string {
			if err != nil {
				return strings.Replace(err.Error(), `"unheard"`, "", 1)
			}
			return n.ID
		}
		drain, forget := word(resolve(w.state, c.name, true)), word(forgettable(w.state, voters("m1", "unheard"), c.name, "m1", w.live))
		if !strings.Contains(drain, c.drain) || !strings.Contains(forget, c.forget) {
			t.Errorf("%+v: to drain, got %q; to forget, %q", c, drain, forget)
		}
	}
}

func TestWhatOnlyOneBookieHoldsIsListed(t *testing.T) {
	w := newWorkshop(t, 2, "x1", "y1", "z1")
	w.ledger("x1", "y1?")
	w.ledger("x1", "z1?")
	w.ledger("x1", "y1")
	w.ledger("x1", "y1?")
	w.ledger("y1", "z1")
	w.opening("x1", "y1")
	listed := func() (ranges []string) {
		for _, l := range losses(w.state, "x1") {
			ranges = append(ranges, fmt.Sprint(l.Topic, " ", l.FirstOffset, "-", l.EndOffset))
		}
		return ranges
	}
	w.want("losses", listed(), "t0 0-20", "t0 30-40")
	w.kill("y1")
	w.pass(silenceLimit)
	w.apply(&metaapi.Command{Forget: &metaapi.Forget{Node: "y1"}})
	w.want("with y1 forgotten", listed(), "t0 0-40", fmt.Sprint("t0 50-", 1<<30))
}

func TestAnOpenBufferedLedgerCannotCountOnABookieThatHasRestarted(t *testing.T) {
	for _, buffered := range []bool{false, true} {
		w := newWorkshop(t, 3, "x1", "y1", "z1")
		if buffered {
			w.apply(&metaapi.Command{AlterTopic: &metaapi.AlterTopic{Topic: w.topic, Buffered: new(true), SyncIntervalMs: new(int64(1000))}})
		}
		w.opening("x1", "y1", "z1")
		if listed := losses(w.state, "x1"); len(listed) > 0 {
			t.Errorf("buffered %t: %v is listed before the restart", buffered, listed)
		}
		restarted := bookie("y1", "y")
		restarted.Run++
		w.join(restarted)
		if listed := losses(w.state, "x1"); (len(listed) > 0) != buffered {
			t.Errorf("buffered %t: %v is listed after the restart", buffered, listed)
		}
	}
}

func TestAMetastoreNodeGoesOnlyIfTheRestHaveALiveMajority(t *testing.T) {
	w := newWorld(t, peer("a", "a"), peer("b", "b"), peer("c", "c"))
	all := voters("a", "b", "c")
	next := func(when string, members []consensus.Member, want move) {
		t.Helper()
		if got := nextMove(w.state, members, w.live, w.now); got != want {
			t.Errorf("%s: got %+v, want %+v", when, got, want)
		}
	}
	w.drain("a", false)
	next("when draining", all, move{dismiss: "a"})
	next("once out", all[1:], move{})
	w.kill("c")
	w.pass(silenceLimit)
	next("with another down", all, move{})
	w.want("why", []string{indispensable(w.state, all, "a", w.live), indispensable(w.state, all[1:2], "b", w.live)},
		"the voters that remain would lack a live majority (1 of 2)", "it is the metastore's last voter; have another node join first")
	w.drain("c", false)
	next("with that draining too", all, move{dismiss: "c"})

	w.drain("a", true)
	w.apply(&metaapi.Command{Forget: &metaapi.Forget{Node: "c"}})
	next("with it forgotten", all, move{dismiss: "c"})
	next("once cancelled", all[1:2], move{admit: "a"})
	delete(w.live.pulses, "a")
	w.want("before the leader hears from it", w.problems(all[1:2]...)[2:], "metastore node a at a is joining, and has no vote yet")
}

func TestHealthWaitsForEveryVoterToLearnOfAChangeToTheGroup(t *testing.T) {
	w := newWorld(t, bookie("k", ""), broker("r"), peer("a", "a"), peer("b", "b"))
	w.beating["b"].Applied = w.state.Version()
	w.apply(&metaapi.Command{BumpVersion: &metaapi.BumpVersion{}})
	w.live.regrouped = w.state.Version()
	w.pass(tick)
	w.want("problems", w.problems(voters("a", "b")...), "metastore node b at b is catching up")
}

func TestADrainedNodesRecordWaitsForTheOperator(t *testing.T) {
	w := newWorld(t, broker("a"), broker("b"))
	w.drain("a", false)
	w.live.watch("a", w.now)
	w.kill("a")
	w.pass(silenceLimit)
	w.want("while watched", obsolete(w.state, nil, w.live, w.now))
	w.pass(watchTime)
	w.want("later", obsolete(w.state, nil, w.live, w.now), "a")
}

func TestHealthSaysWhatIsBeingDoneAboutEachNode(t *testing.T) {
	w := newWorkshop(t, 2, "x1", "y1", "z1")
	ledger := w.ledger("x1", "y1")
	w.drain("x1", false)
	w.add("z2", diskBytes)
	w.kill("y1")
	w.pass(4 * time.Second)
	r := examine(w.state, nil, "", w.live)
	r.annotate(w.live, func(*metaapi.Node) bool { return false }, repairStatus{copying: map[task]bool{{ledger, "z1"}: true}, waiting: 2}, grace, w.now)
	var notes []string
	for _, n := range r.Nodes {
		notes = append(notes, n.Note)
	}
	w.want("notes", notes, "draining", "gone for 4s; its copies will be made again in 6s", "copies being made on it: 1", "taking its share")
	w.want("the last problem", r.Problems[len(r.Problems)-1:], "repair is under way (copies to make: 3)")
}
