//go:build overload && linux

// Package overload has unruly clients of its own crowd a real server, whose memory is
// capped, while a normal client uses it.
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
	"strconv"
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
	"github.com/quire-mq/quire/internal/netserve"
	"github.com/quire-mq/quire/internal/record"
	"github.com/quire-mq/quire/internal/rpc"
	"github.com/quire-mq/quire/internal/tlsconn"
)

const (
	// memoryCap bounds all that the process maps to write to, touched or not. Go ends a
	// process that is refused memory.
	memoryCap = 1 << 30
	topic     = "orders"
)

func TestAServerUnderAMemoryCapServesThroughACrowd(t *testing.T) {
	quire, err := procs.Build(t.TempDir())
	must(t, err)
	t.Run("plain", func(t *testing.T) { crowd(t, quire.NewAllInOne(t)) })
	t.Run("secure", func(t *testing.T) { crowd(t, quire.NewAllInOne(t).Secure()) })
}

func crowd(t *testing.T, c *procs.Cluster) {
	t.Helper()
	server := c.Start().Brokers[0]
	must(t, unix.Prlimit(server.Pid(), unix.RLIMIT_DATA, &unix.Rlimit{Cur: memoryCap, Max: memoryCap}, nil))
	c.Command(t, "topic", "create", topic).Output()
	m := &mob{t: t, Cluster: c}
	defer m.disperse()
	served := m.serve(0)

	// Each kind stays while the next comes.
	for _, kind := range []struct {
		name  string
		count int
		act   func(net.Conn)
	}{
		{"oversized frames", 200, m.expect("over the limit of 16 MiB", prefix(1<<30))},
		{"batches that decompress past the limit", 200, m.expect("the limit is 9", produce(t, inflating(t)))},
		{"idle connections", netserve.DefaultConnections + 200, send()},
		{"frames that are barely begun", 1000, send(prefix(limits.FrameBytes), make([]byte, 20<<10))},
		{"frames that stop short", 70, send(prefix(limits.FrameBytes), make([]byte, limits.FrameBytes-1))},
		{"replies that are never read", 50, send(bytes.Repeat(fetch(t), 16))},
	} {
		m.gather(kind.count, kind.act)
		served = m.serve(served)
		t.Logf("with %d %s: %s", kind.count, kind.name, peak(t, server))
	}
	for range 1000 {
		conn, err := new(net.Dialer).DialContext(t.Context(), "tcp", server.HTTP)
		must(t, err)
		m.keep(conn)
	}

	server.AwaitReady()
	for _, reason := range []string{"oversized", "crowded", "stalled"} {
		server.Await("it has dismissed connections as "+reason, func() bool {
			return metric(t, server, `dismissed_connections_total{reason="`+reason+`"}`) > 0
		})
	}
	if open := metric(t, server, "connections"); open > netserve.DefaultConnections+netserve.SpareConnections {
		t.Errorf("%d connections are open", open)
	}
	m.serve(served)
	if m.disperse(); m.refused.Load() != 400 {
		t.Errorf("%d of 400 bad requests were refused by name", m.refused.Load())
	}
}

// A mob is the unruly clients. On a secure server they have a valid token, since
// without one they could do little.
type mob struct {
	*procs.Cluster
	t       *testing.T
	acting  sync.WaitGroup
	refused atomic.Int64

	mu    sync.Mutex
	conns []net.Conn
}

// gather connects some clients, and leaves them acting.
func (m *mob) gather(count int, act func(net.Conn)) {
	dial, greeting := rpc.DialFunc(new(net.Dialer).DialContext), []byte(nil)
	if m.Secrets != nil {
		dial = tlsconn.Dial(nil, &tls.Config{RootCAs: m.Secrets.Roots})
		greeting = call(m.t, "authenticate", &brokerapi.BrokerAuthenticateArgs{Token: m.Secrets.Token})
	}
	for range count {
		conn, err := dial(m.t.Context(), "tcp", m.Brokers[0].Addr)
		must(m.t, err)
		m.keep(conn)
		m.acting.Go(func() {
			_, _ = conn.Write(greeting)
			act(conn)
		})
	}
}

func (m *mob) keep(conn net.Conn) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.conns = append(m.conns, conn)
}

func (m *mob) disperse() {
	for _, conn := range m.conns {
		_ = conn.Close()
	}
	m.acting.Wait()
}

// send returns an act that sends some bytes, for as long as the server takes them.
func send(parts ...[]byte) func(net.Conn) {
	data := slices.Concat(parts...)
	return func(conn net.Conn) { _, _ = conn.Write(data) }
}

// expect returns an act that sends a request, and counts a reply that has some text.
func (m *mob) expect(text string, request []byte) func(net.Conn) {
	return func(conn net.Conn) {
		_, _ = conn.Write(request)
		for size := uint32(0); binary.Read(conn, binary.BigEndian, &size) == nil; {
			if reply, _ := io.ReadAll(io.LimitReader(conn, int64(size))); bytes.Contains(reply, []byte(text)) {
				m.refused.Add(1)
				return
			}
		}
	}
}

// serve has a new, normal client write some megabytes after those before, and read them back.
func (m *mob) serve(before int) (after int) {
	m.t.Helper()
	ctx, cancel := context.WithTimeout(m.t.Context(), procs.Patience)
	defer cancel()
	cfg := m.ClientConfig()
	cfg.Timeout = client.Forever
	c, err := client.New(cfg)
	must(m.t, err)
	defer c.Close()
	producer, err := c.NewProducer(ctx, topic, client.ProducerConfig{Compression: client.CompressionNone})
	must(m.t, err)
	value := func(i int) []byte { return fmt.Appendf(nil, "%1024d", i) }
	after = before + 5000
	for i := before; i < after; i++ {
		must(m.t, producer.SendAsync(ctx, client.Message{Value: value(i)}, nil))
	}
	must(m.t, producer.Close(ctx))
	reader, err := c.NewReader(ctx, client.ReaderConfig{Topics: []string{topic}, From: client.AtOffset(int64(before))})
	must(m.t, err)
	for i := before; i < after; i++ {
		got, err := reader.Next(ctx)
		if must(m.t, err); !bytes.Equal(got.Value, value(i)) {
			m.t.Fatalf("message %d is %s", i, bytes.TrimSpace(got.Value))
		}
	}
	return after
}

func prefix(size int) []byte { return binary.BigEndian.AppendUint32(nil, uint32(size)) }

func call(t *testing.T, method string, args thrift.TStruct) []byte {
	t.Helper()
	buffer := thrift.NewTMemoryBuffer()
	protocol := thrift.NewTBinaryProtocolConf(buffer, nil)
	must(t, protocol.WriteMessageBegin(t.Context(), method, thrift.CALL, 1))
	must(t, args.Write(t.Context(), protocol))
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

// inflating returns a sound batch that is a twentieth of the size of its records.
func inflating(t *testing.T) []byte {
	t.Helper()
	var builder record.Builder
	for range 3 {
		builder.Add(record.Record{Value: make([]byte, limits.MessageBytes)})
	}
	return builder.Build(true)
}

func metric(t *testing.T, server *procs.Node, name string) int {
	t.Helper()
	_, page := server.Get("/metrics")
	_, rest, _ := strings.Cut(page, "\nquire_broker_"+name+" ")
	text, _, _ := strings.Cut(rest, "\n")
	value, err := strconv.Atoi(text)
	must(t, err)
	return value
}

func peak(t *testing.T, server *procs.Node) string {
	t.Helper()
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", server.Pid()))
	must(t, err)
	return strings.Join(strings.Fields(strings.Join(regexp.MustCompile(`Vm(HWM|Data):.*`).FindAllString(string(status), -1), " ")), " ")
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
