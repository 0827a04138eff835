package group

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"github.com/quire-mq/quire/internal/gen/brokerapi"
)

func newRequest(partitions map[string]int32) *brokerapi.PlanRequest {
	request := new(brokerapi.PlanRequest)
	for _, topic := range slices.Sorted(maps.Keys(partitions)) {
		for p := range partitions[topic] {
			request.Shares = append(request.Shares, &brokerapi.Share{Topic: topic, Partition: p})
		}
	}
	return request
}

// adopt makes the sticky plan the current one, and returns how many partitions
// it took from members that remain, and what each member has.
func adopt(t *testing.T, request *brokerapi.PlanRequest) (taken int, sizes map[string]int) {
	t.Helper()
	sizes = make(map[string]int)
	for _, m := range request.Members {
		sizes[m.ID] = 0
	}
	for i, member := range stickyPlan(request) {
		s := request.Shares[i]
		if _, remains := sizes[s.Member]; remains && s.Member != member {
			taken++
		}
		s.Member = member
		sizes[member]++
	}
	if _, err := leadersPlan(request, request.Shares); err != nil {
		t.Fatal(err)
	}
	return taken, sizes
}

func TestStickyPlanIsEvenAndMovesTheLeast(t *testing.T) {
	r := rand.New(rand.NewPCG(1, 1))
	request := newRequest(map[string]int32{"a": 150, "b": 50})
	for step := range 300 {
		least := 0
		if n := len(request.Members); n > 1 && r.IntN(5) < 2 {
			i := r.IntN(n)
			request.Members = slices.Delete(request.Members, i, i+1)
		} else {
			request.Members = append(request.Members, &brokerapi.Member{ID: fmt.Sprint(step), Topics: []string{"a", "b"}})
			least = min(n, 1) * 200 / (n + 1)
		}
		taken, sizes := adopt(t, request)
		counts := slices.Sorted(maps.Values(sizes))
		if taken != least || counts[len(counts)-1]-counts[0] > 1 {
			t.Fatalf("step %d moved %d partitions, not %d, and left %v", step, taken, least, counts)
		}
	}
}

func TestStickyPlanRespectsSubscriptions(t *testing.T) {
	request := newRequest(map[string]int32{"a": 6, "b": 2})
	request.Members = []*brokerapi.Member{{ID: "both", Topics: []string{"a", "b"}}}
	adopt(t, request)
	request.Members = append(request.Members, &brokerapi.Member{ID: "b", Topics: []string{"b"}})
	if _, sizes := adopt(t, request); sizes["both"] != 6 || sizes["b"] != 2 {
		t.Fatalf("got %v", sizes)
	}
}

func TestNobodyIsLeftWithOnlyRemovedPartitions(t *testing.T) {
	request := newRequest(map[string]int32{"a": 4})
	request.Members = []*brokerapi.Member{{ID: "x", Topics: []string{"a"}}, {ID: "y", Topics: []string{"a"}}}
	for i, s := range request.Shares {
		s.Member, s.Removed = request.Members[i/2].ID, i >= 2
	}
	if p := stickyPlan(request); p[0] == p[1] {
		t.Fatalf("got %v", p)
	}
}

func TestLeadersPlanMustGiveEachPartitionToOneSubscriber(t *testing.T) {
	request := newRequest(map[string]int32{"a": 2})
	request.Members = []*brokerapi.Member{{ID: "x", Topics: []string{"a"}}, {ID: "y", Topics: []string{"b"}}}
	first := &brokerapi.Share{Topic: "a", Member: "x"}
	for text, answer := range map[string][]*brokerapi.Share{
		"given to nobody": {first},
		"given twice":     {first, first},
		"does not read":   {first, {Topic: "a", Partition: 2, Member: "x"}},
		`"y" is not`:      {first, {Topic: "a", Partition: 1, Member: "y"}},
		`"z" is not`:      {first, {Topic: "a", Partition: 1, Member: "z"}},
	} {
		if _, err := leadersPlan(request, answer); err == nil || !strings.Contains(err.Error(), text) {
			t.Errorf("got %v, want an error with %q", err, text)
		}
	}
}
