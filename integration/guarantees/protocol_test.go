package guarantees_test

import (
	"bytes"
	"fmt"
	"math"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/quire-mq/quire/broker"
	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/limits"
	"github.com/quire-mq/quire/internal/record"
)

func TestPlainMessagesComeBackExactlyThroughAnyBroker(t *testing.T) {
	f := start(t, config{Brokers: 2}, client.TopicSettings{Partitions: 4})
	sent := []*brokerapi.Message{
		{Key: []byte{}, Value: nil, Headers: []*brokerapi.Header{}},
		{Key: nil, Value: []byte{}, Headers: []*brokerapi.Header{{Key: "b", Value: []byte{0xFF}}, {Key: "a"}, {Key: "b", Value: []byte{}}}},
	}
	for i := range 20 {
		sent = append(sent, &brokerapi.Message{Key: fmt.Append(nil, "key", i), Value: noise(i), Headers: []*brokerapi.Header{}})
	}
	for i, m := range sent {
		m.Timestamp = new(int64(1000 - i))
	}
	receipts := must(f.Brokers[0].BrokerAPI().Send(t.Context(), &brokerapi.SendRequest{Topic: "orders", Messages: sent}))(t)

	request := new(brokerapi.FetchRequest)
	for p := range int32(4) {
		request.Positions = append(request.Positions, &brokerapi.Position{Topic: "orders", Partition: p})
	}
	got := make(map[[2]int64]*brokerapi.Message)
	for _, r := range must(f.Brokers[1].BrokerAPI().Receive(t.Context(), request))(t) {
		for _, m := range r.Messages {
			got[[2]int64{int64(r.Position), m.Offset}] = m.Message
		}
	}
	for i, m := range sent {
		r := receipts[i]
		if m.Key != nil && r.Partition != record.Partition(m.Key, 4) {
			t.Errorf("key %q went to partition %d", m.Key, r.Partition)
		}
		if back := got[[2]int64{int64(r.Partition), r.Offset}]; !reflect.DeepEqual(back, m) {
			t.Errorf("sent %v, got %v", m, back)
		}
	}
}

func TestBatchIsServedAsItWasProducedButForItsOffset(t *testing.T) {
	f := start(t, config{Brokers: 2}, client.TopicSettings{})
	owner := f.owner()
	var builder record.Builder
	builder.Add(record.Record{Value: bytes.Repeat([]byte("compressible "), 1000)})
	want := builder.Build(true)
	f.store(owner, batch(0, 0, "a", "b"))
	f.store(f.otherBroker(owner), want)
	want.SetBaseOffset(2)

	// The first owner reads from its cache, and the second from a bookie.
	for range 2 {
		got := must(f.otherBroker(owner).BrokerAPI().Fetch(t.Context(), f.fetchRequest(2, 0)))(t).Results[0]
		if len(got.Batches) != 1 || !bytes.Equal(got.Batches[0].Batch, want) || got.Batches[0].Layout != 1 || got.EndOffset != 3 {
			t.Fatalf("got %v", got)
		}
		owner.Stop()
		next := f.owner()
		owner.Start().AwaitReady()
		owner = next
	}
}

func TestLongPollWakesForAnyOfItsPartitions(t *testing.T) {
	f := start(t, config{Brokers: 2}, client.TopicSettings{Partitions: 4})
	request := &brokerapi.FetchRequest{WaitMs: 30_000}
	for p := range int32(4) {
		request.Positions = append(request.Positions, &brokerapi.Position{Topic: "orders", Partition: p})
	}
	for p := range int32(4) {
		polled := make(chan *brokerapi.FetchResponse)
		go func() {
			response, _ := f.Brokers[0].BrokerAPI().Fetch(t.Context(), request)
			polled <- response
		}()
		must(f.Brokers[0].BrokerAPI().Send(t.Context(), &brokerapi.SendRequest{Topic: "orders", Partition: &p, Messages: []*brokerapi.Message{{}}}))(t)
		if got := <-polled; got == nil || len(got.Results) != 1 || got.Results[0].Position != p || len(got.Results[0].Batches) != 1 {
			t.Fatalf("after a write to partition %d, got %v", p, got)
		}
		request.Positions[p].Offset = 1
	}
	request.WaitMs = 10
	if got := must(f.Brokers[1].BrokerAPI().Fetch(t.Context(), request))(t); len(got.Results) != 0 {
		t.Fatalf("at the end, got %v", got)
	}
}

func TestSeeksFindEveryOffsetAndTimeAcrossLedgers(t *testing.T) {
	f := start(t, config{Broker: broker.Config{LedgerSize: 400 << 10}}, client.TopicSettings{})
	b := f.Brokers[0]
	for i := range 40 {
		f.store(b, batch(0, 0, bulky(fmt.Sprint(3*i)), fmt.Sprint(3*i+1), fmt.Sprint(3*i+2)))
		if i == 15 || i == 30 {
			f.Until("the ledger has rolled by size", func() bool { return len(f.stocked()) >= i/15 })
		}
	}
	// A new broker has no cache, and no hints if the offsets are asked for backwards.
	b.Stop()
	b.Start().AwaitReady()
	times := make([]int64, 120)
	for offset := int64(119); offset >= 0; offset-- {
		request := f.fetchRequest(offset, 0)
		request.MaxBytes = 1
		got := must(b.BrokerAPI().Receive(t.Context(), request))(t)[0]
		if len(got.Messages) != 1 || strings.TrimSpace(string(got.Messages[0].Message.Value)) != fmt.Sprint(offset) || got.NextOffset != offset+1 {
			t.Fatalf("at offset %d got %.200v", offset, got)
		}
		times[offset] = got.Messages[0].AppendTime
	}
	if !slices.IsSorted(times) {
		t.Fatalf("append times go back: %v", times)
	}
	for _, at := range slices.Compact(slices.Clone(times)) {
		for _, time := range []int64{at - 1, at, at + 1} {
			want, _ := slices.BinarySearch(times, time)
			if got := f.seek(b, &time); got.Offset != int64(want) || got.StartOffset != 0 || got.EndOffset != 120 {
				t.Fatalf("seeking time %d got %v, want offset %d", time, got, want)
			}
		}
	}
}

func TestBadBatchesAreRefusedAndTheirNeighboursStored(t *testing.T) {
	f := start(t, config{}, client.TopicSettings{MaxMessageBytes: 100})
	flipped := batch(0, 0, "x")
	flipped[len(flipped)-2] ^= 1
	cases := []struct {
		batch brokerapi.PartitionBatch
		code  brokerapi.ErrorCode
		text  string
	}{
		{brokerapi.PartitionBatch{Topic: "orders", Batch: flipped}, brokerapi.ErrorCode_CORRUPT_BATCH, "checksum"},
		{brokerapi.PartitionBatch{Topic: "orders"}, brokerapi.ErrorCode_CORRUPT_BATCH, ""},
		{brokerapi.PartitionBatch{Topic: "orders", Batch: batch(0, 0, strings.Repeat("x", 101))}, brokerapi.ErrorCode_TOO_LARGE, "100"},
		{brokerapi.PartitionBatch{Topic: "orders", Batch: batch(math.MaxInt64, 0, "x")}, brokerapi.ErrorCode_INVALID, "never issued"},
		{brokerapi.PartitionBatch{Topic: "orders", Layout: 2, Batch: batch(0, 0, "x")}, brokerapi.ErrorCode_UNAVAILABLE, "layout 1"},
		{brokerapi.PartitionBatch{Topic: "orders", Partition: 1}, brokerapi.ErrorCode_INVALID, "no partition 1"},
		{brokerapi.PartitionBatch{Topic: "orders", Partition: -1}, brokerapi.ErrorCode_INVALID, "no partition -1"},
		{brokerapi.PartitionBatch{Topic: "other"}, brokerapi.ErrorCode_TOPIC_NOT_FOUND, `"other"`},
		{brokerapi.PartitionBatch{Topic: "a/b"}, brokerapi.ErrorCode_INVALID, "'/'"},
	}
	request := new(brokerapi.ProduceRequest)
	for _, c := range cases {
		request.Batches = append(request.Batches, &c.batch)
	}
	request.Batches = append(request.Batches, &brokerapi.PartitionBatch{Topic: "orders", Batch: batch(0, 0, "good")})
	receipts := must(f.Brokers[0].BrokerAPI().Produce(t.Context(), request))(t)
	for i, c := range cases {
		wantCode(t, receipts[i].Error, c.code, c.text)
	}
	f.wantValues("good")

	api := f.Brokers[0].BrokerAPI()
	wantCode(t, must(api.Fetch(t.Context(), f.fetchRequest(2, 0)))(t).Results[0].Error, brokerapi.ErrorCode_OFFSET_OUT_OF_RANGE, "which is 1")
	wantCode(t, must(api.Fetch(t.Context(), f.fetchRequest(-1, 0)))(t).Results[0].Error, brokerapi.ErrorCode_INVALID, "negative")
	_, err := api.Produce(t.Context(), &brokerapi.ProduceRequest{Acks: 9})
	wantCode(t, err, brokerapi.ErrorCode_INVALID, "acks 9")
}

func TestTopicLimitsAreNamed(t *testing.T) {
	f := start(t, config{}, client.TopicSettings{})
	for _, c := range []struct {
		name     string
		settings brokerapi.TopicSettings
		code     brokerapi.ErrorCode
		text     string
	}{
		{"orders", brokerapi.TopicSettings{}, brokerapi.ErrorCode_TOPIC_EXISTS, "orders"},
		{"..", brokerapi.TopicSettings{}, brokerapi.ErrorCode_INVALID, `".."`},
		{strings.Repeat("n", 250), brokerapi.TopicSettings{}, brokerapi.ErrorCode_INVALID, "249"},
		{"t", brokerapi.TopicSettings{Partitions: 10_001}, brokerapi.ErrorCode_INVALID, "10000"},
		{"t", brokerapi.TopicSettings{Replicas: 2, Quorum: 3}, brokerapi.ErrorCode_INVALID, "replicas"},
		{"t", brokerapi.TopicSettings{MaxMessageBytes: limits.MessageBytes + 1}, brokerapi.ErrorCode_INVALID, "8 MiB"},
		{"t", brokerapi.TopicSettings{Replicas: 4}, brokerapi.ErrorCode_NOT_ENOUGH_BOOKIES, "4"},
	} {
		_, err := f.Brokers[0].BrokerAPI().CreateTopic(t.Context(), &brokerapi.CreateTopicRequest{Name: c.name, Settings: &c.settings})
		wantCode(t, err, c.code, c.text)
	}
}

func TestLargestMessageMakesTheWholeTrip(t *testing.T) {
	f := startAlone(t, config{Brokers: 2}, client.TopicSettings{})
	owner := f.owner()
	other := f.otherBroker(owner)
	value := noise(limits.MessageBytes)
	request := &brokerapi.SendRequest{Topic: "orders", Messages: []*brokerapi.Message{{Value: value}}}
	f.wantOffset(must(other.BrokerAPI().Send(t.Context(), request))(t)[0], 0)
	request.Messages[0].Key = []byte("k")
	_, err := other.BrokerAPI().Send(t.Context(), request)
	wantCode(t, err, brokerapi.ErrorCode_TOO_LARGE, "8")

	owner.Kill()
	if got := f.ReadAll(f.topic); len(got) != 1 || !bytes.Equal(got[0].Value, value) {
		t.Fatal("the message came back changed")
	}
}

func TestTopicMadeAgainInheritsNothing(t *testing.T) {
	f := start(t, config{Brokers: 2}, client.TopicSettings{})
	cl := f.Client()
	producer := must(cl.NewProducer(t.Context(), "orders", client.ProducerConfig{}))(t)
	reader := must(cl.NewReader(t.Context(), client.ReaderConfig{Topics: []string{"orders"}, From: client.Latest()}))(t)
	id := f.issueProducer(f.Brokers[0])
	f.store(f.Brokers[0], batch(id, 0, "old"))
	must(reader.Next(t.Context()))(t)

	if err := cl.DeleteTopic(t.Context(), "orders"); err != nil {
		t.Fatal(err)
	}
	f.topic = f.CreateTopic("orders", client.TopicSettings{})
	if offset := f.store(f.owner(), batch(id, 0, "new")); offset != 0 {
		t.Fatalf("the new topic starts at %d", offset)
	}
	_, err := producer.Send(t.Context(), client.Message{Value: []byte("stray")})
	wantIs(t, err, client.ErrTopicNotFound, client.ErrNotStored)
	_, err = reader.Next(t.Context())
	wantIs(t, err, client.ErrTopicNotFound)
	f.wantValues("new")
}
