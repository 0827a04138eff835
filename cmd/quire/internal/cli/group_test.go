package cli

import (
	"encoding/json"
	"strings"
	"testing"
	"text/tabwriter"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/testkit"
)

func TestAGroupsReportShowsWhatItSkippedAndIsNotBehindInATopicThatItHasLeft(t *testing.T) {
	d := describeGroup(client.GroupDescription{Name: "billing", Partitions: []client.GroupPartition{
		{Topic: "orders", Lag: 2, Skipped: 7, Subscribed: true},
		{Topic: "payments", Lag: 40},
	}})

	var text strings.Builder
	p := &page{tabwriter.NewWriter(&text, 0, 0, 2, ' ', 0)}
	d.text(p)
	testkit.Check(t, p.columns.Flush())
	if !strings.Contains(text.String(), " 2 messages behind") {
		t.Errorf("the report is\n%s", &text)
	}

	data := string(testkit.Must(json.Marshal(d))(t))
	for _, want := range []string{`"skipped":7,"subscribed":true`, `"skipped":0,"subscribed":false`} {
		if !strings.Contains(data, want) {
			t.Errorf("%s is missing from %s", want, data)
		}
	}
}
