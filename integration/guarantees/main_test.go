// Package guarantees_test checks each of the cluster's guarantees, on an in-process cluster under faults.
package guarantees_test

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"

	"go.uber.org/goleak"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/record"
	"github.com/quire-mq/quire/internal/testcluster"
	"github.com/quire-mq/quire/internal/testkit"
)

func TestMain(m *testing.M) {
	testkit.SetParallel(16, 8)
	goleak.VerifyTestMain(m)
}

type (
	config = testcluster.Config
	node   = testcluster.Node
)

// A fixture is a cluster with one topic. Its helpers use the bare protocol and
// partition 0, so that each call is one attempt.
type fixture struct {
	*testcluster.Cluster
	t     *testing.T
	topic client.Topic
}

func start(t *testing.T, cfg config, settings client.TopicSettings) fixture {
	t.Helper()
	t.Parallel()
	return newFixture(t, cfg, settings)
}

// startHeavy is for tests that move tens of megabytes. Under the race detector they run alone: that takes the
// processors for seconds, and other tests' nodes would rightly take each other for dead.
func startHeavy(t *testing.T, cfg config) fixture {
	t.Helper()
	if !testkit.Race() {
		t.Parallel()
	}
	return newFixture(t, cfg, client.TopicSettings{})
}

func newFixture(t *testing.T, cfg config, settings client.TopicSettings) fixture {
	t.Helper()
	c := testcluster.Start(t, cfg)
	return fixture{c, t, c.CreateTopic("orders", settings)}
}

func (f fixture) owner(not ...*node) *node {
	f.t.Helper()
	return f.Owner(f.topic, 0, not...)
}

// otherBroker returns a running broker that is not n.
func (f fixture) otherBroker(n *node) *node {
	return f.Brokers[slices.IndexFunc(f.Brokers, func(b *node) bool { return b != n && b.Running() })]
}

func (f fixture) issueProducer(broker *node) int64 {
	f.t.Helper()
	return testkit.Must(broker.BrokerAPI().IssueProducer(f.t.Context(), 0))(f.t)
}

// batch builds a batch, without deduplication if producer is 0.
func batch(producer int64, sequence int32, values ...string) record.Batch {
	var builder record.Builder
	for _, value := range values {
		builder.Add(record.Record{Value: []byte(value)})
	}
	b := builder.Build(record.Uncompressed)
	if producer != 0 {
		b.SetProducer(producer, sequence)
	}
	return b
}

// padded returns a value that is large enough to tell from heartbeats and pings on a link.
func padded(name string) string { return name + strings.Repeat(" ", paddedSize) }

const paddedSize = 32 << 10

func randomBytes(size int) []byte {
	data := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{}).Read(data)
	return data
}

// submit starts a produce call. If the call itself fails, the receipt's error
// says that the outcome is unknown.
func (f fixture) submit(broker *node, acks brokerapi.Acks, b record.Batch) <-chan *brokerapi.Receipt {
	result := make(chan *brokerapi.Receipt, 1)
	api := broker.BrokerAPI()
	go func() {
		receipts, err := api.Produce(f.t.Context(), &brokerapi.ProduceRequest{
			Batches: []*brokerapi.PartitionBatch{{Topic: f.topic.Name, Batch: b}}, Acks: acks,
		})
		if err != nil {
			receipts = []*brokerapi.Receipt{{Error: &brokerapi.QuireError{Message: err.Error(), OutcomeUnknown: true}}}
		}
		result <- receipts[0]
	}()
	return result
}

func (f fixture) produce(broker *node, b record.Batch) *brokerapi.Receipt {
	return <-f.submit(broker, brokerapi.Acks_QUORUM, b)
}

// store produces a batch, trying again for as long as it is certainly not stored.
func (f fixture) store(broker *node, b record.Batch) (offset int64) {
	f.t.Helper()
	f.Await("the batch is stored", func() error {
		receipt := f.produce(broker, b)
		if receipt.Error == nil {
			offset = receipt.Offset
			return nil
		}
		passing := []brokerapi.ErrorCode{brokerapi.ErrorCode_NOT_OWNER, brokerapi.ErrorCode_UNAVAILABLE, brokerapi.ErrorCode_NOT_ENOUGH_BOOKIES}
		if receipt.Error.OutcomeUnknown || !slices.Contains(passing, receipt.Error.Code) {
			f.t.Fatal(receipt.Error)
		}
		return receipt.Error
	})
	return offset
}

func (f fixture) wantOffset(receipt *brokerapi.Receipt, want int64) {
	f.t.Helper()
	if receipt.Error != nil || receipt.Offset != want {
		f.t.Fatalf("got offset %d and error %v, want offset %d", receipt.Offset, receipt.Error, want)
	}
}

// wantValues checks all that the topic holds, ignoring the padding.
func (f fixture) wantValues(want ...string) {
	f.t.Helper()
	var got []string
	for _, m := range f.ReadAll(f.topic) {
		got = append(got, strings.TrimSpace(string(m.Value)))
	}
	if !slices.Equal(got, want) {
		f.t.Fatalf("the topic holds %q, want %q", got, want)
	}
}

// wantReading checks all that a reader finds: "offset:value" for a message, and
// "reason first-next" for a gap.
func (f fixture) wantReading(want ...string) {
	f.t.Helper()
	reader := testkit.Must(f.Client().NewReader(f.t.Context(), client.ReaderConfig{Topics: []string{f.topic.Name}, UntilEnd: true}))(f.t)
	var got []string
	for m, err := range reader.All(f.t.Context()) {
		if gap, ok := errors.AsType[*client.Gap](err); ok {
			got = append(got, fmt.Sprint(gap.Reason, " ", gap.First, "-", gap.Next))
		} else {
			got = append(got, fmt.Sprint(m.Offset, ":", strings.TrimSpace(string(testkit.Must(m, err)(f.t).Value))))
		}
	}
	if !slices.Equal(got, want) {
		f.t.Fatalf("read %q, want %q", got, want)
	}
}

func wantCode(t *testing.T, err error, code brokerapi.ErrorCode, text string) {
	t.Helper()
	got, _ := errors.AsType[*brokerapi.QuireError](err)
	if got == nil || got.Code != code || !strings.Contains(got.Message, text) || got.OutcomeUnknown {
		t.Fatalf("got %v, want a definite %v with %q", got, code, text)
	}
}

func (f fixture) fetchRequest(offset int64, waitMs int32) *brokerapi.FetchRequest {
	return &brokerapi.FetchRequest{Positions: []*brokerapi.Position{{Topic: f.topic.Name, Offset: offset}}, WaitMs: waitMs}
}

func (f fixture) seek(broker *node, time *int64) *brokerapi.Offsets {
	f.t.Helper()
	request := &brokerapi.SeekRequest{Queries: []*brokerapi.SeekQuery{{Topic: f.topic.Name, Time: time}}}
	return testkit.Must(broker.BrokerAPI().Seek(f.t.Context(), request))(f.t)[0]
}

func wantIs(t *testing.T, err error, targets ...error) {
	t.Helper()
	for _, target := range targets {
		if !errors.Is(err, target) {
			t.Fatalf("got %v, want %v", err, target)
		}
	}
}

func (f fixture) check(err error) {
	f.t.Helper()
	testkit.Check(f.t, err)
}

func wantErrorText(t *testing.T, err error, text string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), text) {
		t.Fatalf("got %v, want an error with %q", err, text)
	}
}

func errorOf[T any](_ T, err error) error { return err }

func (f fixture) alter(changes client.TopicSettings) {
	f.t.Helper()
	testkit.Must(f.Client().AlterTopic(f.t.Context(), f.topic.Name, changes))(f.t)
}
