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

// Topic has the default settings, and is the one that Quire's own groups and queues read.
const Topic = "orders"

// KafkaTopic has the default settings, and is the one that Kafka's clients use. It is never resized.
const KafkaTopic = "events"

const (
	churnTopic = "churn"
	// dailyTopic keeps messages for longer than any trial, and for less than any wrong clock is off by.
	dailyTopic = "daily"
	// These three are named for their durability and replicas.
	bufferedSingle = "buffered-1"
	syncedSingle   = "synced-1"
	bufferedTriple = "buffered-3"

	// syncInterval is short, so that even a brief trial has messages outside its window.
	syncInterval = 250 * time.Millisecond
)

// Topics lists what a workload creates, with Topic first. The settings say all that
// a trial is judged by, so that the cluster's word need not be taken for them.
func Topics() []client.Topic {
	topic := func(name string, replicas int, s client.TopicSettings) client.Topic {
		s.Replicas, s.Quorum = replicas, replicas/2+1
		return client.Topic{Name: name, TopicSettings: s}
	}
	buffered := client.TopicSettings{Durability: client.DurabilityBuffered, SyncInterval: syncInterval}
	topics := []client.Topic{
		topic(Topic, 3, client.TopicSettings{Partitions: 3}),
		topic(KafkaTopic, 3, client.TopicSettings{Partitions: 3}),
		topic(churnTopic, 3, client.TopicSettings{RetentionBytes: 256 << 10}),
		topic(dailyTopic, 3, client.TopicSettings{Partitions: 2, Retention: 24 * time.Hour}),
		topic(bufferedSingle, 1, buffered),
		topic(syncedSingle, 1, client.TopicSettings{}),
		topic(bufferedTriple, 3, buffered),
		topic(CompactedTopic, 3, client.TopicSettings{Compact: true, CompactInterval: time.Second, TombstoneRetention: TombstoneRetention}),
		topic(checkingTopic, 3, client.TopicSettings{Partitions: 2}),
		topic(savingsTopic, 3, client.TopicSettings{Compact: true, CompactInterval: time.Second}),
		topic(CopyTopic, 3, client.TopicSettings{}),
	}
	for _, q := range Queues() {
		topics = append(topics, topic(q.DeadLetter, 3, client.TopicSettings{}))
	}
	return topics
}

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
	steered := queue(SteeredQueue, true)
	steered.JobTimeout = time.Second
	return []client.Queue{queue("ordered", true), queue("unordered", false), steered}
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

// unfinished frees the steered queue, and counts the queues' jobs, or is 0 if it cannot. It has an error unless the
// queues are empty and well.
func (w *Workload) unfinished(ctx context.Context) (jobs int64, undrained error) {
	steerer := Steerer{Client: w.admin, Log: w.log}
	if err := steerer.free(ctx); err != nil {
		return 0, err
	}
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
	for _, spec := range m.Headers {
		headers[strings.TrimPrefix(spec.Key, letterPrefix)] = string(spec.Value)
	}
	number := func(name string) int {
		n, err := strconv.Atoi(headers[name])
		if err != nil {
			return -1
		}
		return n
	}
	e.Op, e.Queue, e.Attempt, e.Note = history.Letter, strings.TrimSuffix(m.Topic, deadSuffix), number("attempts"), headers["reason"]
	e.Topic, e.Partition, e.Offset = headers["topic"], number("partition"), int64(number("offset"))
	if headers["queue"] != e.Queue {
		e.Topic = ""
	}
	return e
}
