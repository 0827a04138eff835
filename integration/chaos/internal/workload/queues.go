package workload

import (
	"context"
	"fmt"
	"math"
	"strconv"
	"strings"
	"time"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/integration/chaos/internal/history"
)

const (
	// lease is the shortest that there can be, so that faults cost workers their jobs.
	lease           = time.Second
	maxAttempts     = 4
	workersPerQueue = 3

	deadSuffix   = history.DeadSuffix
	letterPrefix = "quire-dead-"
)

// Queues lists the queues that read Topic.
func Queues() []client.Queue {
	queue := func(name string, ordered bool) client.Queue {
		return client.Queue{Name: name, QueueSettings: client.QueueSettings{
			Topic: Topic, Ordered: ordered, Lease: lease, MaxAttempts: maxAttempts,
			Backoff: 2 * time.Millisecond, MaxBackoff: 10 * time.Millisecond, DeadLetter: name + deadSuffix,
		}}
	}
	return []client.Queue{queue("ordered", true), queue("unordered", false)}
}

// awaitDrained waits until the queues are empty. A long trial may leave a backlog that takes
// longer than the patience, so that begins again whenever a quarter of what is left has been done.
func (w *Workload) awaitDrained(ctx context.Context) {
	for left := int64(math.MaxInt64); left > 0; {
		err := w.log.Await(ctx, w.cfg.Patience, "the queues have drained", func(ctx context.Context) error {
			jobs, err := w.unfinished(ctx)
			if err == nil || jobs > 0 && jobs < left-left/4 {
				left, err = jobs, nil
			}
			return err
		})
		if err != nil {
			return
		}
	}
}

// unfinished counts the queues' jobs, or is 0 if it cannot. It has an error unless the queues are empty and well.
func (w *Workload) unfinished(ctx context.Context) (jobs int64, undrained error) {
	for _, q := range Queues() {
		d, err := w.admin.DescribeQueue(ctx, q.Name)
		if err != nil {
			return 0, err
		}
		if count := d.Ready + d.Leased + d.Waiting; count > 0 || d.Note != "" {
			jobs += count
			undrained = fmt.Errorf("queue %s has %d ready, %d leased and %d waiting (%s)", q.Name, d.Ready, d.Leased, d.Waiting, d.Note)
		}
	}
	return jobs, undrained
}

// asLetter turns the read of a dead letter into what its headers say. One that is
// missing or garbled gives a topic, place or count that no message has.
func asLetter(e history.Event, m client.Message) history.Event {
	headers := make(map[string]string)
	for _, h := range m.Headers {
		headers[strings.TrimPrefix(h.Key, letterPrefix)] = string(h.Value)
	}
	number := func(name string) int {
		n, err := strconv.Atoi(headers[name])
		if err != nil {
			return -1
		}
		return n
	}
	e.Op, e.Queue, e.Attempt, e.Note = history.Letter, strings.TrimSuffix(m.Topic, deadSuffix), number("attempts"), headers["reason"]
	if e.Topic, e.Partition, e.Offset = headers["topic"], number("partition"), int64(number("offset")); headers["queue"] != e.Queue {
		e.Topic = ""
	}
	return e
}
