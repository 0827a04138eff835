// Package kafka_test checks Kafka's protocol request by request, where a real client would hide a wrong answer by
// trying again. integration/kafkaclients runs the real clients.
package kafka_test

import (
	"fmt"
	"os"
	"slices"
	"testing"

	"github.com/twmb/franz-go/pkg/kmsg"
	"go.uber.org/goleak"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/record"
	"github.com/quire-mq/quire/internal/testcluster"
	"github.com/quire-mq/quire/internal/testkit"
)

func TestMain(m *testing.M) {
	testkit.SetParallel(12, 6)
	goleak.VerifyTestMain(m)
}

type (
	config = testcluster.Config
	conn   = testcluster.KafkaConn
)

// These are Kafka's error codes.
const (
	offsetOutOfRange, unknownTopic, notLeader, timedOut                 = 1, 3, 6, 7
	illegalGeneration, inconsistentProtocol, unknownMember, rebalancing = 22, 23, 25, 27
	topicForbidden, groupForbidden, unsupportedMechanism, badVersion    = 29, 30, 33, 35
	topicExists, invalidPartitions, invalidReplicas, invalidConfig      = 36, 37, 38, 40
	legacyFormat, outOfOrder, oldEpoch, transactorForbidden, saslFailed = 43, 45, 47, 53, 58
	invalidRequest, nonEmptyGroup, invalidRecord, unknownTopicID        = 42, 68, 87, 100
	policyViolation, noCoordinator, invalidTopic, invalidTxnState       = 44, 15, 17, 48
	invalidTimeout, notAttempted, unknownProducer, unstableOffsets      = 50, 55, 59, 88
	fenced, abortable                                                   = 90, 120
)

// A fixture is a cluster with a topic, "orders", and a connection to the owner of its first partition.
type fixture struct {
	*testcluster.Cluster
	t     *testing.T
	topic client.Topic
	owner *testcluster.Node
	conn  *conn
}

func start(t *testing.T, cfg config, settings client.TopicSettings) *fixture {
	t.Helper()
	t.Parallel()
	cfg.Bookies = max(cfg.Bookies, 1)
	settings.Replicas = cfg.Bookies
	f := &fixture{Cluster: testcluster.Start(t, cfg), t: t}
	f.topic = f.CreateTopic("orders", settings)
	f.owner = f.Owner(f.topic, 0)
	for _, b := range f.Brokers {
		_ = b.DialKafka().Close() // This waits for the broker's id.
	}
	f.conn = f.owner.DialKafka()
	return f
}

// other returns the second of two brokers.
func (f *fixture) other() *testcluster.Node {
	return f.Brokers[slices.IndexFunc(f.Brokers, func(b *testcluster.Node) bool { return b != f.owner })]
}

func (f *fixture) want(what string, got, want any) {
	f.t.Helper()
	if fmt.Sprint(got) != fmt.Sprint(want) {
		f.t.Fatalf("%s: got %v, want %v", what, got, want)
	}
}

func batchOf(records ...record.Record) record.Batch {
	var builder record.Builder
	for _, r := range records {
		builder.Add(r)
	}
	return builder.Build(record.Uncompressed)
}

func batch(values ...string) record.Batch {
	var records []record.Record
	for _, value := range values {
		records = append(records, record.Record{Value: []byte(value)})
	}
	return batchOf(records...)
}

func produceRequest(topic string, partition int32, b []byte) *kmsg.ProduceRequest {
	return &kmsg.ProduceRequest{Version: 9, Acks: -1, Topics: []kmsg.ProduceRequestTopic{{
		Topic: topic, Partitions: []kmsg.ProduceRequestTopicPartition{{Partition: partition, Records: b}},
	}}}
}

func produce(c *conn, b []byte) kmsg.ProduceResponseTopicPartition {
	return testcluster.Ask[*kmsg.ProduceResponse](c, produceRequest("orders", 0, b)).Topics[0].Partitions[0]
}

// store writes a batch to the first partition, trying again while that is changing hands.
func (f *fixture) store(b record.Batch) (offset int64) {
	f.t.Helper()
	f.Until("the batch is stored", func() bool {
		outcome := produce(f.conn, b)
		if offset = outcome.BaseOffset; outcome.ErrorCode == timedOut {
			f.t.Fatal(*outcome.ErrorMessage)
		}
		return outcome.ErrorCode == 0
	})
	return offset
}

// fetchRequest reads from an offset in each of the first partitions.
func fetchRequest(offsets ...int64) *kmsg.FetchRequest {
	r := kmsg.NewPtrFetchRequest()
	r.Version, r.Topics = 12, []kmsg.FetchRequestTopic{{Topic: "orders"}}
	for i, offset := range offsets {
		p := kmsg.NewFetchRequestTopicPartition()
		p.Partition, p.FetchOffset, p.PartitionMaxBytes = int32(i), offset, 1<<20
		r.Topics[0].Partitions = append(r.Topics[0].Partitions, p)
	}
	return r
}

// fetch describes each partition of a response as "code start-end [offset:value ...]". Values are cut to one byte.
func (f *fixture) fetch(c *conn, r *kmsg.FetchRequest) (partitions []string) {
	f.t.Helper()
	for _, p := range testcluster.Ask[*kmsg.FetchResponse](c, r).Topics[0].Partitions {
		messages := f.messagesIn(p.RecordBatches)
		f.want("the last stable offset", p.LastStableOffset, p.HighWatermark)
		partitions = append(partitions, fmt.Sprintf("%d %d-%d %v", p.ErrorCode, p.LogStartOffset, p.HighWatermark, messages))
	}
	return partitions
}

func (f *fixture) messagesIn(batches []byte) (messages []string) {
	f.t.Helper()
	for len(batches) > 0 {
		var header kmsg.RecordBatch
		testkit.Check(f.t, header.ReadFrom(batches))
		b := record.Batch(batches[:12+header.Length])
		for m, err := range b.Records() {
			if testkit.Check(f.t, err); b.IsMarker() {
				m.Value = []byte("|")
			}
			messages = append(messages, fmt.Sprintf("%d:%.1s", m.Offset, m.Value))
		}
		batches = batches[len(b):]
	}
	return messages
}

// listOffset returns an offset of the first partition, and its timestamp.
func (f *fixture) listOffset(timestamp int64) [2]int64 {
	f.t.Helper()
	r := &kmsg.ListOffsetsRequest{Version: 6, Topics: []kmsg.ListOffsetsRequestTopic{{
		Topic: "orders", Partitions: []kmsg.ListOffsetsRequestTopicPartition{{Timestamp: timestamp}},
	}}}
	p := testcluster.Ask[*kmsg.ListOffsetsResponse](f.conn, r).Topics[0].Partitions[0]
	f.want("the code of ListOffsets", p.ErrorCode, 0)
	return [2]int64{p.Offset, p.Timestamp}
}

func metadata(c *conn, topics ...string) *kmsg.MetadataResponse {
	r := &kmsg.MetadataRequest{Version: 12, AllowAutoTopicCreation: true}
	for _, name := range topics {
		r.Topics = append(r.Topics, kmsg.MetadataRequestTopic{Topic: &name})
	}
	return testcluster.Ask[*kmsg.MetadataResponse](c, r)
}

func (f *fixture) wantClosed(c *conn) {
	f.t.Helper()
	if frame, err := c.ReadFrame(); err == nil || os.IsTimeout(err) {
		f.t.Fatalf("the connection is open, and gave %q and %v", frame, err)
	}
}
