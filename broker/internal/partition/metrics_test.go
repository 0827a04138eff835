package partition

import (
	"fmt"
	"testing"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/telemetry"
)

func TestTopicsPastTheCapShareASeriesUntilOthersAreDeleted(t *testing.T) {
	var topics topicTraffic
	first := topics.of("0")
	for i := range 3 * telemetry.MaxNamedSeries {
		topics.of(fmt.Sprint(i))
	}
	labels := topics.labels()
	if len(labels) != telemetry.MaxNamedSeries+1 || labels[topics.of("0")] != "0" || labels[topics.of("late")] != telemetry.OtherLabel {
		t.Fatalf("%d series; the first topic's is %q and a late one's %q", len(labels), labels[topics.of("0")], labels[topics.of("late")])
	}

	state := meta.NewState()
	state.Merge(&metaapi.Update{Version: 1, Changes: []*metaapi.Change{{Topic: &metaapi.Topic{ID: 1, Name: "0"}}}})
	topics.prune(state)
	fresh := topics.of("fresh")
	if labels = topics.labels(); len(labels) != 3 || labels[first] != "0" || labels[fresh] != "fresh" {
		t.Fatalf("after the deletions the series are %v", labels)
	}
}
