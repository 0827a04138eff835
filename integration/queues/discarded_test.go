package queues_test

import (
	"testing"
	"time"

	"github.com/quire-mq/quire/client"
)

func TestAPurgedQueueHasNoOldestJob(t *testing.T) {
	f := start(t, client.TopicSettings{}, client.QueueSettings{Ordered: true, Lease: time.Hour})
	f.send(0, 1, keyed("a"))
	f.next(0, 1)
	f.check(f.client.PurgeQueue(t.Context(), queue))
	if d := f.awaitCounts(counts{}); d.Oldest != 0 {
		t.Errorf("the queue has no job, and its oldest is %v old", d.Oldest)
	}
}
