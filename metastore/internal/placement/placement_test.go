package placement

import (
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/metastore/internal/liveness"
	"github.com/quire-mq/quire/metastore/internal/simtest"
)

func place(w *simtest.World, random *rand.Rand, replicas int32, avoid ...*metaapi.Member) []*metaapi.Member {
	topic := &metaapi.Topic{Replicas: replicas, Quorum: replicas/2 + 1}
	return WriteSet(topic, w.State.Nodes(metaapi.Role_BOOKIE), avoid, w.Live, random)
}

// placed returns every bookie that a hundred write sets use between them.
func placed(w *simtest.World, replicas int32, avoid ...*metaapi.Member) (ids []string) {
	random := rand.New(rand.NewPCG(1, 0))
	for range 100 {
		for _, m := range place(w, random, replicas, avoid...) {
			ids = append(ids, m.Bookie)
		}
	}
	slices.Sort(ids)
	return slices.Compact(ids)
}

func TestAWriteSetTakesOnlyBookiesThatCanWrite(t *testing.T) {
	full, leaving := simtest.Bookie("full", ""), simtest.Bookie("leaving", "")
	full.ReadOnly, leaving.Leaving = "disk full", true
	w := simtest.New(t, simtest.Bookie("a", ""), simtest.Bookie("b", ""), simtest.Bookie("dead", ""), simtest.Bookie("disconnected", ""), full, leaving)
	w.Kill("dead")
	w.Pass(liveness.SilenceLimit)
	w.Kill("disconnected")
	w.Want("with a choice", placed(w, 2), "a", "b")
	w.Want("without one", placed(w, 5), "a", "b", "disconnected")
}

func TestAvoidedBookiesAreUsedOnlyForTheQuorum(t *testing.T) {
	w := simtest.New(t, simtest.Bookie("a", ""), simtest.Bookie("b", ""), simtest.Bookie("c", ""))
	b, c := &metaapi.Member{Bookie: "b", Run: 1}, &metaapi.Member{Bookie: "c", Run: 1}
	w.Want("avoiding c", placed(w, 3, c), "a", "b")
	w.Want("avoiding an earlier run of c", placed(w, 3, &metaapi.Member{Bookie: "c"}), "a", "b", "c")
	if set := place(w, rand.New(rand.NewPCG(1, 0)), 3, b, c); len(set) != 2 || set[0].Bookie != "a" {
		t.Errorf("avoiding b and c: %v", set)
	}
}

func TestAWriteSetSpansRacksAndFavoursFreeSpace(t *testing.T) {
	w := simtest.New(t, simtest.Bookie("roomy", "x"), simtest.Bookie("tight", "x"), simtest.Bookie("alone", "y"))
	w.Beating["roomy"].FreeBytes, w.Beating["tight"].FreeBytes, w.Beating["alone"].FreeBytes = 3000, 1000, 1
	w.Pass(simtest.Tick)
	random, counts := rand.New(rand.NewPCG(1, 0)), make(map[string]int)
	for range 1000 {
		for _, m := range place(w, random, 2) {
			counts[m.Bookie]++
		}
	}
	if counts["alone"] != 1000 || counts["roomy"] < 700 || counts["roomy"] > 800 {
		t.Errorf("of 1000 write sets: %v", counts)
	}
}
