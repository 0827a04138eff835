package broker_test

import (
	"encoding/binary"
	"io"
	"math"
	"net"
	"slices"
	"testing"
	"time"

	"github.com/apache/thrift/lib/go/thrift"
	"golang.org/x/sync/errgroup"

	"github.com/quire-mq/quire/broker/internal/fault"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/limits"
	"github.com/quire-mq/quire/internal/record"
	"github.com/quire-mq/quire/internal/rpc/wire"
	"github.com/quire-mq/quire/internal/testkit"
)

// batch returns a batch for a partition of "orders".
func batch(partition int32, values ...string) *brokerapi.PartitionBatch {
	var builder record.Builder
	for _, value := range values {
		builder.Add(record.Record{Value: []byte(value)})
	}
	return &brokerapi.PartitionBatch{Topic: "orders", Partition: partition, Batch: builder.Build(record.Uncompressed)}
}

func TestEachItemOfASplitRequestIsAnsweredInItsPlace(t *testing.T) {
	f := start(t)
	f.move(1, f.otherNode)
	corrupt := batch(0, "x")
	corrupt.Batch[len(corrupt.Batch)-1]++
	receipts := testkit.Must(f.other.Produce(f.ctx, &brokerapi.ProduceRequest{Batches: []*brokerapi.PartitionBatch{
		batch(1, "a"), batch(0, "b", "c"), batch(2, "x"), corrupt, batch(0, "d"), batch(1, "e"),
	}}))(t)
	for i, want := range []int64{0, 0, -1, -1, 2, 1} {
		if receipts[i].Offset != want {
			t.Errorf("batch %d got %v, want offset %d", i, receipts[i], want)
		}
	}
	f.wantCode(receipts[2].Error, fault.Invalid)
	f.wantCode(receipts[3].Error, fault.CorruptBatch)

	received := testkit.Must(f.other.Receive(f.ctx, &brokerapi.FetchRequest{Positions: []*brokerapi.Position{
		{Topic: "orders", Partition: 1}, {Topic: "missing"}, {Topic: "orders", Offset: 1},
	}}))(t)
	var values [3]string
	for _, r := range received {
		for _, m := range r.Messages {
			values[r.Position] += string(m.Message.Value)
		}
	}
	if values != [3]string{"ae", "", "cd"} {
		t.Fatalf("the positions got %q", values)
	}
	f.wantCode(received[1].Error, fault.TopicNotFound)

	offsets := testkit.Must(f.other.Seek(f.ctx, &brokerapi.SeekRequest{Queries: []*brokerapi.SeekQuery{
		{Topic: "orders", Partition: 1}, {Topic: "orders"},
	}}))(t)
	if offsets[0].EndOffset != 2 || offsets[1].EndOffset != 3 {
		t.Errorf("the ends are %v", offsets)
	}
}

func TestALongPollWaitsForAMessageAtAnyOwner(t *testing.T) {
	f := start(t)
	f.move(1, f.otherNode)
	for partition := range int32(2) {
		request := &brokerapi.FetchRequest{WaitMs: 30_000, Positions: []*brokerapi.Position{
			{Topic: "orders", Offset: int64(partition)}, {Topic: "orders", Partition: 1},
		}}
		var poll errgroup.Group
		var response *brokerapi.FetchResponse
		poll.Go(func() (err error) {
			response, err = f.otherNode.BrokerAPI().Fetch(f.ctx, request)
			return err
		})
		// The pause lets the poll begin to wait. If it has not, it must still find the message.
		time.Sleep(50 * time.Millisecond)
		f.send(partition, "a")
		testkit.Check(t, poll.Wait())
		if r := response.Results; len(r) != 1 || r[0].Position != partition || len(r[0].Batches) != 1 {
			t.Errorf("after a message to partition %d, the poll got %v", partition, r)
		}
	}
}

func TestRepliesOfLargeMessagesWaitForMemory(t *testing.T) {
	t.Parallel()
	// Eight replies of this size are just over what a broker's clients share.
	const readers, size = 8, limits.MessageBytes
	request := &brokerapi.FetchRequest{Positions: []*brokerapi.Position{{Topic: "orders"}}}
	for method, args := range map[string]thrift.TStruct{
		"fetch":   &brokerapi.BrokerFetchArgs{Request: request},
		"receive": &brokerapi.BrokerReceiveArgs{Request: request},
	} {
		t.Run(method, func(t *testing.T) {
			f := start(t)
			// The fetch is local. The receive is forwarded, and is large only once it has been decompressed.
			server, codec := f.ownerNode, record.Uncompressed
			if method == "receive" {
				server, codec = f.otherNode, record.Snappy
			}
			var builder record.Builder
			builder.Add(record.Record{Value: make([]byte, size)})
			large := []*brokerapi.PartitionBatch{{Topic: "orders", Batch: builder.Build(codec)}}
			receipts := testkit.Must(f.other.Produce(f.ctx, &brokerapi.ProduceRequest{Batches: large}))(t)
			testkit.Check(t, fault.OrNil(receipts[0].Error))

			// Each reader stops after its reply's length. The last gets that far only once another has been disconnected.
			var unread []io.Reader
			for range readers {
				conn := testkit.Must(new(net.Dialer).DialContext(f.ctx, "tcp", server.Addr()))(t)
				defer func() { _ = conn.Close() }()
				testkit.Check(t, conn.(*net.TCPConn).SetReadBuffer(256<<10))
				frame, _, _ := wire.Encode(method, thrift.CALL, 1, args)
				testkit.Check(t, wire.WriteBuffers(conn, frame))
				var length uint32
				testkit.Check(t, binary.Read(conn, binary.BigEndian, &length))
				unread = append(unread, io.LimitReader(conn, int64(length)))
			}
			var whole []bool
			for _, reply := range unread {
				got, _ := io.Copy(io.Discard, reply)
				whole = append(whole, got > size)
			}
			if !slices.Contains(whole, false) || !whole[readers-1] {
				t.Errorf("which replies arrived whole: %v", whole)
			}
		})
	}
}

func TestARepeatedSendIsStoredOnce(t *testing.T) {
	f := start(t)
	request := &brokerapi.SendRequest{
		Topic: "orders", Partition: new(int32(0)), Messages: []*brokerapi.Message{{}, {}},
		Producer: testkit.Must(f.other.IssueProducer(f.ctx, 0))(t),
	}
	for _, b := range []*brokerapi.BrokerClient{f.other, f.owner} {
		if receipts := testkit.Must(b.Send(f.ctx, request))(t); receipts[0].Offset != 0 || receipts[1].Offset != 1 {
			t.Errorf("got %v", receipts)
		}
	}
	request.Producer = math.MaxInt64
	f.wantCode(testkit.Must(f.other.Send(f.ctx, request))(t)[0].Error, fault.Invalid)
}
