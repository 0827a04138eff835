package control

import (
	"fmt"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/metastore/internal/liveness"
	"github.com/quire-mq/quire/metastore/internal/simtest"
)

func at(n *metaapi.Node, address string) *metaapi.Node {
	n.Address = address
	return n
}

func TestAnOperatorNamesANodeByIDAddressOrName(t *testing.T) {
	w := newWorld(t, peer("m1", "m"), at(simtest.Bookie("old", ""), "k:1"), at(simtest.Bookie("d1", ""), "d:1"), at(simtest.Bookie("d2", ""), "d:1"))
	for _, id := range []string{"old", "d1", "d2"} {
		w.Kill(id)
	}
	w.Join(at(simtest.Bookie("new", ""), "k:1"))
	w.Pass(liveness.SilenceLimit)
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
		v := w.view(voters("m1", "unheard")...)
		v.self = "m1"
		drain, forget := word(findNode(v, c.name, true)), word(findForgettable(v, c.name))
		if !strings.Contains(drain, c.drain) || !strings.Contains(forget, c.forget) {
			t.Errorf("%+v: to drain, got %q; to forget, %q", c, drain, forget)
		}
	}
}

func TestWhatOnlyOneBookieHoldsIsListed(t *testing.T) {
	w := newBookieWorld(t, 2, "x1", "y1", "z1")
	w.Ledger("x1", "y1?")
	w.Ledger("x1", "z1?")
	w.Ledger("x1", "y1")
	w.Ledger("x1", "y1?")
	w.Ledger("y1", "z1")
	w.Open("x1", "y1")
	listed := func() (ranges []string) {
		for _, l := range lostWith(w.view(), "x1") {
			ranges = append(ranges, fmt.Sprint(l.Topic, " ", l.FirstOffset, "-", l.EndOffset))
		}
		return ranges
	}
	w.Want("losses", listed(), "t0 0-20", "t0 30-40")
	w.Kill("y1")
	w.Pass(liveness.SilenceLimit)
	w.Apply(&metaapi.Command{Forget: &metaapi.Forget{Node: "y1"}})
	w.Want("with y1 forgotten", listed(), "t0 0-40", fmt.Sprint("t0 50-", 1<<30))
}

func TestAnOpenBufferedLedgerCannotCountOnABookieThatHasRestarted(t *testing.T) {
	for _, buffered := range []bool{false, true} {
		w := newBookieWorld(t, 3, "x1", "y1", "z1")
		if buffered {
			w.Apply(&metaapi.Command{AlterTopic: &metaapi.AlterTopic{Topic: w.Topic, Buffered: new(true), SyncIntervalMs: new(int64(1000))}})
		}
		w.Open("x1", "y1", "z1")
		if listed := lostWith(w.view(), "x1"); len(listed) > 0 {
			t.Errorf("buffered %t: %v is listed before the restart", buffered, listed)
		}
		restarted := simtest.Bookie("y1", "y")
		restarted.Run++
		w.Join(restarted)
		if listed := lostWith(w.view(), "x1"); (len(listed) > 0) != buffered {
			t.Errorf("buffered %t: %v is listed after the restart", buffered, listed)
		}
	}
}

func TestADrainedBookieIsDoneOnceItsTombstonesAreRemoved(t *testing.T) {
	w := newBookieWorld(t, 2, "x1", "y1", "z1")
	ledger, empty := w.Ledger("x1", "y1"), w.Open("x1", "y1")
	w.Close(empty, metaapi.Extent{})
	w.Drain("x1", false)
	progress := func(when, want string) {
		t.Helper()
		d := drainProgress(w.view(), simtest.Bookie("x1", "x"))
		w.Want(when, []string{fmt.Sprint(d.Done, " ", d.Remaining, " ", d.RemainingBytes, " ", d.Note)}, want)
	}
	drop := func(id int64) {
		w.Apply(&metaapi.Command{DropCopy: &metaapi.DropCopy{Ledger: id, Bookie: "x1", Stamp: id}})
	}
	progress("at first", "false 2 100 ")
	w.Kill("z1")
	w.Pass(time.Second)
	drop(empty)
	progress("without a target",
		"false 1 100 its ledgers need 2 other bookies that take writes, and there are 1; down or read-only: z1")

	w.AddBookie("z1", simtest.DiskBytes)
	w.copyTo(ledger, "z1")
	drop(ledger)
	progress("with tombstones", "false 0 0 ")
	remove := &metaapi.RemoveTombstones{Tombstones: slices.Collect(w.State.Tombstones("x1"))}
	w.Apply(&metaapi.Command{RemoveTombstones: remove})
	progress("at last", "true 0 0 ")
}
