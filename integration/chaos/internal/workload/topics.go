package workload

import (
	"time"

	"github.com/quire-mq/quire/client"
)

// Topic has the default settings, and is the one that groups and queues read.
const Topic = "orders"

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
		topic(churnTopic, 3, client.TopicSettings{RetentionBytes: 256 << 10}),
		topic(dailyTopic, 3, client.TopicSettings{Partitions: 2, Retention: 24 * time.Hour}),
		topic(bufferedSingle, 1, buffered),
		topic(syncedSingle, 1, client.TopicSettings{}),
		topic(bufferedTriple, 3, buffered),
	}
	for _, q := range Queues() {
		topics = append(topics, topic(q.DeadLetter, 3, client.TopicSettings{}))
	}
	return topics
}
