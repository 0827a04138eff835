package workload

import (
	"context"
	"fmt"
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

func (w *Workload) drained(ctx context.Context) error {
	for _, q := range Queues() {
		d, err := w.admin.DescribeQueue(ctx, q.Name)
		if err != nil {
			return err
		}
		if d.Ready+d.Leased+d.Waiting > 0 || d.Note != "" {
			return fmt.Errorf("queue %s has %d ready, %d leased and %d waiting (%s)", q.Name, d.Ready, d.Leased, d.Waiting, d.Note)
		}
	}
	return nil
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
