package group

import (
	"slices"
	"testing"
	"time"

	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/gen/metaapi"
)

func TestOnlyMembersThatArriveTogetherWaitForTheirPlan(t *testing.T) {
	const soon = time.Millisecond
	for name, c := range map[string]struct {
		members               int
		shares                []string
		sinceLast, sinceFirst time.Duration
		want                  time.Duration
	}{
		"a lone join":                  {100, []string{"a", "b"}, time.Minute, 0, 0},
		"joins in a small group":       {2, []string{"", ""}, soon, 0, 2 * joinGapPerMember},
		"joins in a large group":       {1000, []string{"a", "b"}, soon, 0, maxJoinGap},
		"joins that go on":             {1000, []string{"a", "b"}, soon, maxPlanDelay - soon, soon},
		"a partition without a member": {1000, []string{"a", ""}, soon, 0, 0},
	} {
		now, request := time.Now(), new(brokerapi.PlanRequest)
		for _, member := range c.shares {
			request.Shares = append(request.Shares, &brokerapi.Share{Member: member})
		}
		co := &coordinator{planRequest: request, requestedAt: now.Add(-c.sinceLast), outdatedAt: now.Add(-c.sinceFirst)}
		co.schedulePlan(now, slices.Repeat([]*metaapi.GroupMember{{}}, c.members), request)
		if got := co.planDue.Sub(now); got != c.want {
			t.Errorf("%s: the plan waits %v, want %v", name, got, c.want)
		}
	}
}
