package guarantees_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"net"
	"reflect"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/quire-mq/quire/broker"
	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/limits"
	"github.com/quire-mq/quire/internal/record"
	"github.com/quire-mq/quire/internal/rpc"
	"github.com/quire-mq/quire/internal/testcluster"
	"github.com/quire-mq/quire/internal/testkit"
)

func TestPlainMessagesComeBackExactlyThroughAnyBroker(t *testing.T) {
	f := start(t, config{Brokers: 2}, client.TopicSettings{Partitions: 4})
	sent := []*brokerapi.Message{
		{Key: []byte{}, Value: nil, Headers: []*brokerapi.Header{}},
		{Key: nil, Value: []byte{}, Headers: []*brokerapi.Header{{Key: "b", Value: []byte{0xFF}}, {Key: "a"}, {Key: "b", Value: []byte{}}}},
	}
	for i := range 20 {
		sent = append(sent, &brokerapi.Message{Key: fmt.Append(nil, "key", i), Value: randomBytes(i), Headers: []*brokerapi.Header{}})
	}
	for i, m := range sent {
		m.Timestamp = new(int64(1000 - i))
	}
	receipts := testkit.Must(f.Brokers[0].BrokerAPI().Send(t.Context(), &brokerapi.SendRequest{Topic: "orders", Messages: sent}))(t)

	request := new(brokerapi.FetchRequest)
	for p := range int32(4) {
		request.Positions = append(request.Positions, &brokerapi.Position{Topic: "orders", Partition: p})
	}
	got := make(map[[2]int64]*brokerapi.Message)
	for _, r := range testkit.Must(f.Brokers[1].BrokerAPI().Receive(t.Context(), request))(t) {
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
	want := builder.Build(record.Snappy)
	f.store(owner, batch(0, 0, "a", "b"))
	f.store(f.otherBroker(owner), want)
	want.SetBaseOffset(2)

	// The first owner reads from its cache, and the second from a bookie.
	for range 2 {
		got := testkit.Must(f.otherBroker(owner).BrokerAPI().Fetch(t.Context(), f.fetchRequest(2, 0)))(t).Results[0]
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
		testkit.Must(f.Brokers[0].BrokerAPI().Send(t.Context(), &brokerapi.SendRequest{Topic: "orders", Partition: &p, Messages: []*brokerapi.Message{{}}}))(t)
		if got := <-polled; got == nil || len(got.Results) != 1 || got.Results[0].Position != p || len(got.Results[0].Batches) != 1 {
			t.Fatalf("after a write to partition %d, got %v", p, got)
		}
		request.Positions[p].Offset = 1
	}
	request.WaitMs = 10
	if got := testkit.Must(f.Brokers[1].BrokerAPI().Fetch(t.Context(), request))(t); len(got.Results) != 0 {
		t.Fatalf("at the end, got %v", got)
	}
}

func TestSeeksFindEveryOffsetAndTimeAcrossLedgers(t *testing.T) {
	f := start(t, config{Broker: broker.Config{LedgerSize: 400 << 10}}, client.TopicSettings{})
	b := f.Brokers[0]
	for i := range 40 {
		f.store(b, batch(0, 0, padded(fmt.Sprint(3*i)), fmt.Sprint(3*i+1), fmt.Sprint(3*i+2)))
		if i == 15 || i == 30 {
			f.Until("the ledger has rolled by size", func() bool { return len(f.closedLedgers()) >= i/15 })
		}
	}
	// A new broker has no cache, and no hints if the offsets are asked for backwards.
	b.Stop()
	b.Start().AwaitReady()
	times := make([]int64, 120)
	for offset := int64(119); offset >= 0; offset-- {
		request := f.fetchRequest(offset, 0)
		request.MaxBytes = 1
		got := testkit.Must(b.BrokerAPI().Receive(t.Context(), request))(t)[0]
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
	receipts := testkit.Must(f.Brokers[0].BrokerAPI().Produce(t.Context(), request))(t)
	for i, c := range cases {
		wantCode(t, receipts[i].Error, c.code, c.text)
	}
	f.wantValues("good")

	api := f.Brokers[0].BrokerAPI()
	wantCode(t, testkit.Must(api.Fetch(t.Context(), f.fetchRequest(2, 0)))(t).Results[0].Error, brokerapi.ErrorCode_OFFSET_OUT_OF_RANGE, "which is 1")
	wantCode(t, testkit.Must(api.Fetch(t.Context(), f.fetchRequest(-1, 0)))(t).Results[0].Error, brokerapi.ErrorCode_INVALID, "negative")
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
	f := startHeavy(t, config{Brokers: 2})
	owner := f.owner()
	other := f.otherBroker(owner)
	value := randomBytes(limits.MessageBytes)
	request := &brokerapi.SendRequest{Topic: "orders", Messages: []*brokerapi.Message{{Value: value}}}
	f.wantOffset(testkit.Must(other.BrokerAPI().Send(t.Context(), request))(t)[0], 0)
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
	producer := testkit.Must(cl.NewProducer(t.Context(), "orders", client.ProducerConfig{}))(t)
	reader := testkit.Must(cl.NewReader(t.Context(), client.ReaderConfig{Topics: []string{"orders"}, From: client.Latest()}))(t)
	id := f.issueProducer(f.Brokers[0])
	f.store(f.Brokers[0], batch(id, 0, "old"))
	testkit.Must(reader.Next(t.Context()))(t)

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

func TestAHeaderKeyThatIsNotUTF8IsRefused(t *testing.T) {
	t.Parallel()
	const bad, good = "caf\xe9", "café"
	ctx, c := t.Context(), testcluster.Start(t, testcluster.Config{Bookies: 1})
	c.CreateTopic("orders", client.TopicSettings{Replicas: 1})
	b := c.Brokers[0].BrokerAPI()
	invalid := func(err error) bool {
		refusal, ok := errors.AsType[*brokerapi.QuireError](err)
		return ok && refusal != nil && refusal.Code == brokerapi.ErrorCode_INVALID
	}

	p := testkit.Must(c.Client().NewProducer(ctx, "orders", client.ProducerConfig{}))(t)
	_, err := p.Send(ctx, client.Message{Headers: []client.Header{{Key: bad}}})
	if !errors.Is(err, client.ErrInvalid) || !errors.Is(err, client.ErrNotStored) {
		t.Errorf("the Go client's send: got %v", err)
	}
	messages := []*brokerapi.Message{{}, {Headers: []*brokerapi.Header{{Key: bad}}}}
	if _, err := b.Send(ctx, &brokerapi.SendRequest{Topic: "orders", Messages: messages}); !invalid(err) {
		t.Errorf("Thrift's send: got %v", err)
	}
	for _, codec := range []record.Codec{record.Uncompressed, record.Snappy} {
		var builder record.Builder
		builder.Add(record.Record{Value: make([]byte, 1000), Headers: []record.Header{{Key: good}, {Key: bad}}})
		batches := []*brokerapi.PartitionBatch{{Topic: "orders", Batch: builder.Build(codec)}}
		if receipt := testkit.Must(b.Produce(ctx, &brokerapi.ProduceRequest{Batches: batches}))(t)[0]; !invalid(receipt.Error) {
			t.Errorf("a batch: got %v", receipt)
		}
	}

	receipt := testkit.Must(p.Send(ctx, client.Message{Headers: []client.Header{{Key: good, Value: []byte(bad)}}}))(t)
	if receipt.Offset != 0 {
		t.Errorf("%d refused messages were stored", receipt.Offset)
	}
}

func TestAConditionalWriteIsRefusedOnlyIfAnotherMayLieBeyondWhatWasRead(t *testing.T) {
	f := start(t, config{Brokers: 2}, client.TopicSettings{})
	owner := f.owner()
	other := f.otherBroker(owner)
	write := func(readTo int64, value string) *brokerapi.Receipt {
		batches := []*brokerapi.PartitionBatch{{Topic: f.topic.Name, Batch: batch(0, 0, value), ReadTo: &readTo}}
		return testkit.Must(other.BrokerAPI().Produce(t.Context(), &brokerapi.ProduceRequest{Batches: batches}))(t)[0]
	}
	f.store(owner, batch(0, 0, "plain"))
	f.wantOffset(write(0, "first"), 1)
	wantCode(t, write(1, "rival").Error, brokerapi.ErrorCode_OUT_OF_SEQUENCE, "offset 1")

	owner.Kill()
	f.owner(owner)
	wantCode(t, write(1, "late").Error, brokerapi.ErrorCode_OUT_OF_SEQUENCE, "offset 1")
	f.wantOffset(write(2, "second"), 2)
	f.wantValues("plain", "first", "second")
}

// A refusalLog counts the warnings of refused connections.
type refusalLog struct {
	mu    sync.Mutex
	lines int
}

func (l *refusalLog) Write(line []byte) (int, error) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.lines += bytes.Count(line, []byte("refusing connections"))
	return len(line), nil
}

func TestReadersBeyondTheConnectionLimitAreRefusedAndTheRestStayServed(t *testing.T) {
	const served, excess = 3, 4
	log := new(refusalLog)
	// The test's own connection takes one place, and the client that makes the topic two.
	cfg := config{Broker: broker.Config{MaxConnections: 3 + 2*served}, Log: func(string) io.Writer { return log }}
	f := start(t, cfg, client.TopicSettings{})
	b, began := f.owner(), time.Now()
	f.store(b, batch(0, 0, "first"))
	wanted := client.ReaderConfig{Topics: []string{f.topic.Name}}
	var readers []*client.Reader
	for range served {
		reader := testkit.Must(f.Client().NewReader(t.Context(), wanted))(t)
		testkit.Must(reader.Next(t.Context()))(t)
		readers = append(readers, reader)
	}

	for range excess {
		// The client goes on trying until its context ends, and then gives the broker's reason.
		late := f.Client()
		f.Until("a further reader is told why it is refused", func() bool {
			ctx, cancel := context.WithTimeout(t.Context(), 200*time.Millisecond)
			defer cancel()
			_, err := late.NewReader(ctx, wanted)
			if err == nil {
				t.Fatal("a reader got in beyond the limit")
			}
			return strings.Contains(err.Error(), "too many connections: the server is serving the 9")
		})
		f.store(b, batch(0, 0, "next"))
		for _, reader := range readers {
			testkit.Must(reader.Next(t.Context()))(t)
		}
	}
	refusals := int(b.Metric("quire_broker_dismissed_connections_total"))
	log.mu.Lock()
	defer log.mu.Unlock()
	if most := 1 + int(time.Since(began)/(10*time.Second)); refusals < excess || log.lines == 0 || log.lines > most {
		t.Errorf("%d refusals were logged in %d lines", refusals, log.lines)
	}
}

// A stalledConn reads nothing until it is told to.
type stalledConn struct {
	net.Conn
	until <-chan struct{}
}

func (d stalledConn) Read(p []byte) (int, error) {
	<-d.until
	return d.Conn.Read(p)
}

func TestForwardedPollsFetchNoMoreThanTheirClientReads(t *testing.T) {
	const polls, size = 200, 1 << 20
	f := startHeavy(t, config{Brokers: 2})
	owner := f.owner()
	forwarder := f.otherBroker(owner)
	process := f.Clients.NewProcess()
	pool := rpc.NewPool(func(ctx context.Context, network, addr string) (net.Conn, error) {
		conn, err := process.Dial(ctx, network, addr)
		return stalledConn{conn, t.Context().Done()}, err
	}, time.Hour)
	t.Cleanup(pool.Close)
	request := &brokerapi.FetchRequest{Positions: []*brokerapi.Position{{Topic: f.topic.Name}}, WaitMs: 30_000}
	for range polls {
		pool.Conn(forwarder.Addr()).Go("fetch", &brokerapi.BrokerFetchArgs{Request: request}, new(brokerapi.BrokerFetchResult), func(error) {})
	}
	answered := func(least float64) func() error {
		return func() error {
			if got := owner.Metric("quire_broker_request_duration_seconds"); got < least {
				return fmt.Errorf("it has answered %v calls", got)
			}
			return nil
		}
	}
	// Each poll looks once, and then waits in short polls of its own.
	f.Await("the owner has had the polls", answered(owner.Metric("quire_broker_request_duration_seconds")+2*polls))

	f.store(owner, batch(0, 0, string(randomBytes(size))))
	f.Await("the forwarder has read for its client", func() error {
		if owner.Metric("quire_broker_read_bytes_total") < 8*size {
			return errors.New("it has yet to")
		}
		return nil
	})
	forwarder.Stop()
	if read := owner.Metric("quire_broker_read_bytes_total"); read > polls/4*size {
		t.Errorf("%.0f MiB were fetched for a client that reads nothing", read/size)
	}
}
