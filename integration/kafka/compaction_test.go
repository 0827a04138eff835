package kafka_test

import (
	"strings"
	"testing"
	"time"

	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/record"
	"github.com/quire-mq/quire/internal/testcluster"
	"github.com/quire-mq/quire/internal/testkit"
)

// alter takes configs as "name=value", "name+=value" or "name-=value".
func (f *fixture) alter(topic string, configs ...string) int16 {
	resource := kmsg.IncrementalAlterConfigsRequestResource{ResourceType: kmsg.ConfigResourceTypeTopic, ResourceName: topic}
	for _, config := range configs {
		name, value, _ := strings.Cut(config, "=")
		op := map[byte]kmsg.IncrementalAlterConfigOp{'+': kmsg.IncrementalAlterConfigOpAppend, '-': kmsg.IncrementalAlterConfigOpSubtract}[name[len(name)-1]]
		resource.Configs = append(resource.Configs, kmsg.IncrementalAlterConfigsRequestResourceConfig{Name: strings.TrimRight(name, "+-"), Op: op, Value: &value})
	}
	request := &kmsg.IncrementalAlterConfigsRequest{Resources: []kmsg.IncrementalAlterConfigsRequestResource{resource}}
	return testcluster.Ask[*kmsg.IncrementalAlterConfigsResponse](f.conn, request).Resources[0].ErrorCode
}

func TestACleanupPolicyDeletesNothingThatKafkaWouldKeep(t *testing.T) {
	f := start(t, config{}, client.TopicSettings{})
	const week = 7 * 24 * time.Hour
	want := func(topic string, compact bool, retention, interval, tombstones time.Duration) {
		t.Helper()
		s := f.settings(topic)
		f.want(topic, []any{s.Compact, s.Retention, s.CompactInterval, s.TombstoneRetention}, []any{compact, retention, interval, tombstones})
	}
	f.want("compact", f.create("table", 1, 1, false, "retention.ms=60000", "cleanup.policy=compact", "delete.retention.ms=0", "segment.ms=90000"), 0)
	want("table", true, client.Forever, 90*time.Second, time.Second)
	f.want("both", f.create("both", 1, 1, false, "cleanup.policy=delete, compact", "segment.bytes=1073741824"), 0)
	want("both", true, week, time.Hour, 24*time.Hour)
	f.want("a minimum lag", f.create("lag", 1, 1, false, "min.compaction.lag.ms=1"), invalidConfig)

	f.want("a retention alone", f.alter("table", "retention.ms=60000"), invalidConfig)
	f.want("with the policy", f.alter("table", "retention.ms=60000", "cleanup.policy+=delete", "max.compaction.lag.ms=20000"), 0)
	want("table", true, time.Minute, 10*time.Second, time.Second)
	f.want("without delete", f.alter("table", "cleanup.policy-=delete"), 0)
	want("table", true, client.Forever, 10*time.Second, time.Second)
	f.want("no policy", f.alter("table", "cleanup.policy-=compact"), invalidConfig)
	f.want("only delete", f.alter("table", "cleanup.policy=delete"), 0)
	want("table", false, client.Forever, 0, time.Second)
	f.want("a tombstone retention in advance", f.alter("orders", "delete.retention.ms=604800000"), 0)
	f.want("compact too", f.alter("orders", "cleanup.policy+=compact"), 0)
	want("orders", true, week, time.Hour, week)
}

func TestAFetchPassesWhatCompactionHasRemoved(t *testing.T) {
	f := start(t, config{}, client.TopicSettings{Compact: true, TombstoneRetention: time.Second})
	f.want("no key", produce(f.conn, batch("a")).ErrorCode, invalidRecord)
	entry := func(key, value string) record.Record { return record.Record{Key: []byte(key), Value: []byte(value)} }
	f.store(batchOf(entry("x", "a"), entry("y", "b"), entry("x", "c"), entry("z", "d"), entry("x", "e"), record.Record{Key: []byte("z")}))
	f.Until("the tombstone is gone", func() bool {
		testkit.Check(t, f.Client().CompactTopic(t.Context(), "orders"))
		f.want("the latest offset", f.listOffset(-1)[0], 6)
		return len(f.ReadAll(f.topic)) == 2
	})
	f.want("from the start", f.fetch(f.conn, fetchRequest(0)), "[0 0-6 [1:b 4:e]]")
	filler := testcluster.Ask[*kmsg.FetchResponse](f.conn, fetchRequest(5)).Topics[0].Partitions[0]
	f.want("at the last message's end", filler.RecordBatches, []byte(record.NewFiller(5, 6)))
	f.want("at the end", f.fetch(f.conn, fetchRequest(6)), "[0 0-6 []]")
	f.store(batchOf(entry("w", "f")))
	f.want("after the next message", f.fetch(f.conn, fetchRequest(5)), "[0 0-7 [6:f]]")
	f.want("gaps crossed", f.owner.Metric("quire_broker_kafka_gaps_total"), 0)
}

func TestDeleteRecordsAnswersForEachPartition(t *testing.T) {
	f := start(t, config{}, client.TopicSettings{})
	f.store(batch("a", "b", "c"))
	deleteRecords := func(topic string, partition int32, offset int64) []any {
		p := testcluster.Ask[*kmsg.DeleteRecordsResponse](f.conn, &kmsg.DeleteRecordsRequest{Version: 2, Topics: []kmsg.DeleteRecordsRequestTopic{{
			Topic: topic, Partitions: []kmsg.DeleteRecordsRequestTopicPartition{{Partition: partition, Offset: offset}},
		}}}).Topics[0].Partitions[0]
		return []any{p.ErrorCode, p.LowWatermark}
	}
	f.want("past the end", deleteRecords("orders", 0, 4), []any{offsetOutOfRange, -1})
	f.want("a negative offset", deleteRecords("orders", 0, -2), []any{offsetOutOfRange, -1})
	f.want("no such partition", deleteRecords("orders", 1, 0), []any{unknownTopic, -1})
	f.want("no such topic", deleteRecords("absent", 0, 0), []any{unknownTopic, -1})
	f.CreateTopic("table", client.TopicSettings{Compact: true, Replicas: 1})
	f.want("a topic that is only compacted", deleteRecords("table", 0, 0), []any{policyViolation, -1})
	f.want("some", deleteRecords("orders", 0, 2), "[0 2]")
	f.want("fewer", deleteRecords("orders", 0, 1), "[0 2]")
	f.want("a fetch below the start", f.fetch(f.conn, fetchRequest(1)), "[1 2-3 []]")
	f.want("all", deleteRecords("orders", 0, -1), "[0 3]")
	f.want("the earliest offset", f.listOffset(-2)[0], 3)
}
