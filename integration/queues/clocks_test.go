package queues_test

import (
	"slices"
	"testing"
	"time"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
)

func TestRetriesAreDueByTheClusterTime(t *testing.T) {
	const (
		ahead   = 8 * 24 * time.Hour
		backoff = 3 * time.Second
	)
	f := start(t, client.TopicSettings{}, client.QueueSettings{Backoff: backoff})
	// The other nodes agree on a later time, so it is the brokers' clocks that are wrong.
	for _, n := range f.Brokers {
		n.Stop()
	}
	for _, n := range slices.Concat(f.Bookies, f.Metastores) {
		n.Stop()
		n.SetClockOffset(ahead)
	}
	f.StartAll()
	f.send(0, 1, nil)
	f.settle(brokerapi.Action_RETRY, f.lease("first", 1)...)

	state := f.State()
	var due time.Time
	for _, cursor := range state.QueueCursors(state.Queues()[0].ID) {
		for _, span := range cursor.Spans {
			due = time.UnixMilli(span.Due)
		}
	}
	if off := time.Until(due) - ahead; off.Abs() > time.Minute {
		t.Fatalf("the retry is due at %v, which is %v from the cluster time", due, off)
	}
	f.Owner(f.topic, 0).Stop()
	if job := f.lease("second", 1)[0]; job.Attempt != 2 {
		t.Fatalf("the job came back as attempt %d", job.Attempt)
	}
	if d := f.awaitCounts(counts{leased: 1}); d.Oldest <= 0 || d.Oldest > time.Hour {
		t.Fatalf("the oldest message is %v old", d.Oldest)
	}
}
