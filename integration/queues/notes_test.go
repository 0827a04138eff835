package queues_test

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/testcluster"
)

func (f *fixture) awaitNote(parts ...string) {
	f.t.Helper()
	f.Await(fmt.Sprintf("the queue's note has %q", parts), func() error {
		d, err := f.client.DescribeQueue(f.t.Context(), queue)
		for _, part := range parts {
			if err == nil && !strings.Contains(d.Note, part) {
				return fmt.Errorf("it is %q", d.Note)
			}
		}
		return err
	})
}

func TestAPlainBacklogHasNoNoteAndRaisesNoAlert(t *testing.T) {
	const total = 60_000
	f := start(t, client.TopicSettings{}, client.QueueSettings{})
	f.send(0, total, nil)
	coordinator := f.Owner(f.topic, 0)
	for done := range int64(20) {
		job := f.lease("worker", 1)
		if d := f.awaitCounts(counts{ready: total - done - 1, leased: 1}); d.Note != "" {
			t.Fatalf("the note is %q", d.Note)
		}
		if coordinator.Metric("quire_broker_queue_troubled") != 0 {
			t.Fatal("the queue is reported as troubled")
		}
		f.settle(brokerapi.Action_ACK, job...)
	}
}

func TestAHungHandlerIsNamedEvenByTheNextCoordinator(t *testing.T) {
	settings := client.QueueSettings{Lease: 2 * time.Second}
	f := startWith(t, testcluster.Config{ShortTimeouts: true}, client.TopicSettings{}, settings)
	f.send(0, 3, func(i int) string { return fmt.Sprint("key-", i) })
	hung := make(chan struct{}, 3)
	f.work(1, func(ctx context.Context, _ client.Job) error {
		hung <- struct{}{}
		<-ctx.Done()
		return ctx.Err()
	})
	<-hung
	f.moveQueue()
	f.awaitNote("nothing has been finished", "worker worker-", "has had job 0:0")
}

func TestADeadLetterThatCannotBeWrittenIsNamed(t *testing.T) {
	r := startRejection(t, 0)
	r.Kill(r.Bookies...)
	r.reject()
	r.awaitNote("job 0:1", "cannot be written to topic jobs.dead")
}

func TestAPartitionThatCannotBeReadIsNamed(t *testing.T) {
	f := startWith(t, testcluster.Config{ShortTimeouts: true}, client.TopicSettings{}, client.QueueSettings{})
	f.send(0, 1, nil)
	f.Kill(append([]*testcluster.Node{f.Owner(f.topic, 0)}, f.Bookies...)...)
	f.awaitNote("partition 0 of topic orders cannot be read")
}
