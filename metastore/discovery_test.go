package metastore

import (
	"slices"
	"testing"

	"github.com/quire-mq/quire/internal/gen/metaapi"
)

func TestWhatANodeMakesOfItsPeers(t *testing.T) {
	// A node that has a cluster also knows of a leader, named after the cluster.
	node := func(name, cluster string) *metaapi.Greeting {
		return &metaapi.Greeting{ID: name + "1", Name: name, Cluster: cluster, HasLog: cluster != "", Leader: cluster, Peers: []string{"a", "b", "c"}}
	}
	withLog, otherPeers := node("c", ""), node("c", "")
	withLog.HasLog, otherPeers.Peers = true, []string{"c", "d", "e"}
	type nodes = map[string]*metaapi.Greeting
	for name, tc := range map[string]struct {
		self     *metaapi.Greeting
		answers  nodes
		founders []string
		leader   string
		stops    bool
	}{
		"the first of all new nodes begins": {self: node("a", ""), answers: nodes{"b": node("b", ""), "c": node("c", "")}, founders: []string{"a1", "b1", "c1"}},
		"the others wait":                   {self: node("b", ""), answers: nodes{"a": node("a", ""), "c": node("c", "")}},
		"a silent peer may have a log":      {self: node("a", ""), answers: nodes{"b": node("b", "")}},
		"a peer has a log":                  {self: node("a", ""), answers: nodes{"b": node("b", ""), "c": withLog}},
		"a peer has other peers":            {self: node("a", ""), answers: nodes{"b": node("b", ""), "c": otherPeers}},
		"a peer has another name":           {self: node("a", ""), answers: nodes{"b": node("b", ""), "c": node("b", "")}},
		"a wiped node joins the majority":   {self: node("a", ""), answers: nodes{"b": node("b", "x"), "c": node("c", "x")}, leader: "x"},
		"but not one that may be misplaced": {self: node("a", ""), answers: nodes{"b": node("b", "y")}},
		"a misplaced node stops":            {self: node("a", "y"), answers: nodes{"b": node("b", "x"), "c": node("c", "x")}, stops: true},
		"but does not stop another":         {self: node("b", "x"), answers: nodes{"a": node("a", "y")}},
	} {
		if f := assessPeers(tc.self, tc.answers); !slices.Equal(f.founders, tc.founders) || f.leader != tc.leader || (f.err != nil) != tc.stops {
			t.Errorf("%s: got %+v", name, f)
		}
	}
}
