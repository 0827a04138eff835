package guarantees_test

import (
	"strings"
	"testing"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/testkit"
)

func (f fixture) unwritable(topic string) string {
	return testkit.Must(f.Client().DescribeTopic(f.t.Context(), topic))(f.t).Unwritable
}

// awaitFirstProblem waits until the cluster's status begins with a text.
func (f fixture) awaitFirstProblem(text string) {
	f.t.Helper()
	f.Until("the status begins with "+text, func() bool {
		problems := f.Health().Problems
		return len(problems) > 0 && strings.HasPrefix(problems[0], text)
	})
}

func TestReportsSayFirstWhichTopicsLackBookies(t *testing.T) {
	f := start(t, config{}, client.TopicSettings{})
	f.CreateTopic("payments", client.TopicSettings{})
	f.CreateTopic("logs", client.TopicSettings{Replicas: 1})
	f.Kill(f.Bookies[:2]...)

	why := "a quorum needs 2 writable bookies, and the cluster has 1 (2 down, 0 read-only)"
	f.awaitFirstProblem("topics orders, payments cannot take writes: " + why)
	if got := f.unwritable("orders"); got != "no partition can take writes: "+why {
		t.Errorf("orders is described with %q", got)
	}
	f.Until("logs can be written", func() bool { return f.unwritable("logs") == "" })

	f.StartAll()
	f.AwaitHealthy()
	f.Until("orders can be written", func() bool { return f.unwritable("orders") == "" })
}

func TestReportsSayWhyABookieIsReadOnly(t *testing.T) {
	f := start(t, config{}, client.TopicSettings{Replicas: 1})
	for _, bookie := range f.Bookies {
		bookie.Disk.SetCapacity(bookie.Disk.Used())
	}
	f.awaitFirstProblem("topic orders cannot take writes: a quorum needs 1 writable bookie, " +
		"and the cluster has 0 (0 down, 3 read-only); bookie ")
	f.Until("the topic's description gives the cause", func() bool {
		return strings.Contains(f.unwritable("orders"), "is read-only: out of space")
	})
}

func TestReportsNameATopicWhoseOwnerCannotReachTheBookies(t *testing.T) {
	f := start(t, config{ShortTimeouts: true}, client.TopicSettings{})
	owner := f.owner()
	f.Cut(owner, f.Bookies...)
	refused := f.produce(owner, batch(0, 0, "a"))
	if refused.Error == nil {
		t.Fatal("a write was stored without bookies")
	}

	f.awaitFirstProblem("topic orders cannot take writes in 1 of its 1 partitions: partition 0 of orders ")
	if got := f.unwritable("orders"); !strings.HasPrefix(got, "1 of 1 partitions cannot take writes: partition 0 of orders ") {
		t.Errorf("orders is described with %q", got)
	}
	f.Net.Heal()
	f.AwaitHealthy()
}
