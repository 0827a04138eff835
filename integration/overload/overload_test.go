//go:build overload && linux

// Package overload floods a real server with misbehaving clients. The server's memory is capped, and a normal client
// must still be served.
package overload

import (
	"bytes"
	"context"
	"crypto/tls"
	"encoding/binary"
	"fmt"
	"io"
	"net"
	"os"
	"regexp"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/apache/thrift/lib/go/thrift"
	"golang.org/x/sys/unix"

	"github.com/quire-mq/quire/client"
	"github.com/quire-mq/quire/integration/internal/procs"
	"github.com/quire-mq/quire/internal/gen/brokerapi"
	"github.com/quire-mq/quire/internal/limits"
	"github.com/quire-mq/quire/internal/record"
	"github.com/quire-mq/quire/internal/rpc"
	"github.com/quire-mq/quire/internal/testkit"
	"github.com/quire-mq/quire/internal/tlsconn"
)

const (
	// memoryCap bounds all that the process maps to write to, touched or not. Go ends a
	// process that is refused memory.
	memoryCap = 1 << 30
	// With a limit of descriptors on its open files, the server keeps at most mostOpen connections. This process needs
	// about as many descriptors.
	descriptors = 16_384
	mostOpen    = descriptors - 4096
	topic       = "orders"
)

func TestAServerUnderAMemoryCapServesThroughAFlood(t *testing.T) {
	quire := procs.Build(t)
	t.Run("plain", func(t *testing.T) { overload(t, quire.NewAllInOne(t)) })
	t.Run("secure", func(t *testing.T) { overload(t, quire.NewAllInOne(t).Secure()) })
}

func overload(t *testing.T, c *procs.Cluster) {
	t.Helper()
	server := c.Start().Brokers[0]
	testkit.Check(t, unix.Prlimit(server.Pid(), unix.RLIMIT_DATA, &unix.Rlimit{Cur: memoryCap, Max: memoryCap}, nil))
	testkit.Check(t, unix.Prlimit(server.Pid(), unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: descriptors, Max: descriptors}, nil))
	c.Command(t, "topic", "create", topic).Output()
	f := &flood{t: t, Cluster: c}
	defer f.close()
	served := f.useNormally(0)

	// Each kind stays while the next comes.
	for _, kind := range []struct {
		name  string
		count int
		act   func(net.Conn)
	}{
		{"oversized frames", 200, f.expect("over the limit of 16 MiB", prefix(1<<30))},
		{"batches that decompress past the limit", 200, f.expect("over the limit of 9 MiB", produce(t, highlyCompressed(t)))},
		{"idle connections", mostOpen + 200, send()},
		{"frames that are barely begun", 1000, send(prefix(limits.FrameBytes), make([]byte, 20<<10))},
		{"frames that stop short", 70, send(prefix(limits.FrameBytes), make([]byte, limits.FrameBytes-1))},
		{"replies that are never read", 50, send(bytes.Repeat(fetch(t), 16))},
	} {
		f.connect(kind.count, kind.act)
		served = f.useNormally(served)
		t.Logf("with %d %s: %s", kind.count, kind.name, peak(t, server))
	}
	for range 1000 {
		conn, err := new(net.Dialer).DialContext(t.Context(), "tcp", server.HTTP)
		testkit.Check(t, err)
		f.keep(conn)
	}

	server.AwaitReady()
	for _, reason := range []string{"oversized", "crowded", "stalled"} {
		server.Await("it has dismissed connections as "+reason, func() bool {
			return server.Metric(`quire_broker_dismissed_connections_total{reason="`+reason+`"}`) > 0
		})
	}
	if open := server.Metric("quire_broker_connections"); open > mostOpen {
		t.Errorf("%v connections are open", open)
	}
	f.useNormally(served)
	f.close()
	if f.refused.Load() != 400 {
		t.Errorf("%d of 400 bad requests were refused by name", f.refused.Load())
	}
}

// A flood is the misbehaving clients. On a secure server they have a valid token, since
// without one they could do little.
type flood struct {
	*procs.Cluster
	t       *testing.T
	acting  sync.WaitGroup
	refused atomic.Int64

	mu    sync.Mutex
	conns []net.Conn
}

// connect connects some clients, and leaves them acting.
func (f *flood) connect(count int, act func(net.Conn)) {
	dial, greeting := rpc.DialFunc(new(net.Dialer).DialContext), []byte(nil)
	if f.Secrets != nil {
		dial = tlsconn.Dial(nil, &tls.Config{RootCAs: f.Secrets.Roots})
		greeting = call(f.t, "authenticate", &brokerapi.BrokerAuthenticateArgs{Token: f.Secrets.Token})
	}
	for range count {
		conn, err := dial(f.t.Context(), "tcp", f.Brokers[0].Addr)
		testkit.Check(f.t, err)
		f.keep(conn)
		f.acting.Go(func() {
			_, _ = conn.Write(greeting)
			act(conn)
		})
	}
}

func (f *flood) keep(conn net.Conn) {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.conns = append(f.conns, conn)
}

func (f *flood) close() {
	for _, conn := range f.conns {
		_ = conn.Close()
	}
	f.acting.Wait()
}

// send returns an act that sends some bytes, for as long as the server takes them.
func send(parts ...[]byte) func(net.Conn) {
	data := slices.Concat(parts...)
	return func(conn net.Conn) { _, _ = conn.Write(data) }
}

// expect returns an act that sends a request, and counts a reply that has some text.
func (f *flood) expect(text string, request []byte) func(net.Conn) {
	return func(conn net.Conn) {
		_, _ = conn.Write(request)
		for size := uint32(0); binary.Read(conn, binary.BigEndian, &size) == nil; {
			if reply, _ := io.ReadAll(io.LimitReader(conn, int64(size))); bytes.Contains(reply, []byte(text)) {
				f.refused.Add(1)
				return
			}
		}
	}
}

// useNormally has a new, normal client write some megabytes after those before, and read them back.
func (f *flood) useNormally(before int) (after int) {
	f.t.Helper()
	ctx, cancel := context.WithTimeout(f.t.Context(), testkit.Timeout)
	defer cancel()
	cfg := f.ClientConfig()
	cfg.Timeout = client.Forever
	c, err := client.New(cfg)
	testkit.Check(f.t, err)
	defer c.Close()
	producer, err := c.NewProducer(ctx, topic, client.ProducerConfig{Compression: client.CompressionNone})
	testkit.Check(f.t, err)
	value := func(i int) []byte { return fmt.Appendf(nil, "%1024d", i) }
	after = before + 5000
	for i := before; i < after; i++ {
		testkit.Check(f.t, producer.SendAsync(ctx, client.Message{Value: value(i)}, nil))
	}
	testkit.Check(f.t, producer.Close(ctx))
	reader, err := c.NewReader(ctx, client.ReaderConfig{Topics: []string{topic}, From: client.AtOffset(int64(before))})
	testkit.Check(f.t, err)
	for i := before; i < after; i++ {
		got, err := reader.Next(ctx)
		testkit.Check(f.t, err)
		if !bytes.Equal(got.Value, value(i)) {
			f.t.Fatalf("message %d is %s", i, bytes.TrimSpace(got.Value))
		}
	}
	return after
}

func prefix(size int) []byte { return binary.BigEndian.AppendUint32(nil, uint32(size)) }

func call(t *testing.T, method string, args thrift.TStruct) []byte {
	t.Helper()
	buffer := thrift.NewTMemoryBuffer()
	protocol := thrift.NewTBinaryProtocolConf(buffer, nil)
	testkit.Check(t, protocol.WriteMessageBegin(t.Context(), method, thrift.CALL, 1))
	testkit.Check(t, args.Write(t.Context(), protocol))
	return append(prefix(buffer.Len()), buffer.Bytes()...)
}

func produce(t *testing.T, batch []byte) []byte {
	t.Helper()
	return call(t, "produce", &brokerapi.BrokerProduceArgs{Request: &brokerapi.ProduceRequest{
		Batches: []*brokerapi.PartitionBatch{{Topic: topic, Batch: batch}},
	}})
}

func fetch(t *testing.T) []byte {
	t.Helper()
	return call(t, "fetch", &brokerapi.BrokerFetchArgs{Request: &brokerapi.FetchRequest{
		Positions: []*brokerapi.Position{{Topic: topic}}, MaxBytes: limits.FetchBytes,
	}})
}

// highlyCompressed returns a sound batch that is a twentieth of the size of its records.
func highlyCompressed(t *testing.T) []byte {
	t.Helper()
	var builder record.Builder
	for range 3 {
		builder.Add(record.Record{Value: make([]byte, limits.MessageBytes)})
	}
	return builder.Build(record.Snappy)
}

func peak(t *testing.T, server *procs.Node) string {
	t.Helper()
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", server.Pid()))
	testkit.Check(t, err)
	return strings.Join(strings.Fields(strings.Join(regexp.MustCompile(`Vm(HWM|Data):.*`).FindAllString(string(status), -1), " ")), " ")
}
