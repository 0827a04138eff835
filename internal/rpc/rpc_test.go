package rpc_test

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"io"
	"log/slog"
	"net"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/apache/thrift/lib/go/thrift"
	"go.uber.org/goleak"

	"github.com/quire-mq/quire/internal/gen/bookieapi"
	"github.com/quire-mq/quire/internal/limits"
	"github.com/quire-mq/quire/internal/rpc"
	"github.com/quire-mq/quire/internal/rpc/rpcserver"
)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// service borrows the bookie's protocol: append records its order, read returns
// as many bytes as it is asked for, fence panics, and copy waits for its context.
type service struct {
	bookieapi.Bookie
	mu      sync.Mutex
	order   []int64
	parked  chan struct{}
	hungUp  chan struct{}
	payload []byte
	reads   atomic.Int64
}

func (s *service) Append(ctx context.Context, r *bookieapi.AppendRequest) ([]*bookieapi.Refusal, error) {
	s.mu.Lock()
	s.order = append(s.order, r.Run)
	for _, e := range r.Entries {
		s.payload = append(s.payload, e.Data...)
	}
	s.mu.Unlock()
	if r.Bookie == "full" {
		<-ctx.Done()
	}
	rpcserver.AllowNextRequest(ctx)
	return []*bookieapi.Refusal{}, nil
}

func (s *service) Read(_ context.Context, r *bookieapi.ReadRequest) ([][]byte, error) {
	s.reads.Add(1)
	return [][]byte{bytes.Repeat([]byte{byte(r.First)}, int(r.MaxBytes))}, nil
}

func (s *service) Fence(context.Context, *bookieapi.FenceRequest) (*bookieapi.FenceAnswer, error) {
	panic("a bug")
}

func (s *service) Probe(_ context.Context, _ string, ledgers []int64) ([]int64, error) {
	return ledgers, nil
}

func (s *service) Copy(ctx context.Context, _ *bookieapi.CopyRequest) error {
	rpcserver.Park(ctx, func() {
		s.parked <- struct{}{}
		<-ctx.Done()
	})
	s.hungUp <- struct{}{}
	return &bookieapi.BookieError{Code: bookieapi.Code_UNAVAILABLE}
}

// manyCalls is far more than the bulky calls that one connection may run.
const manyCalls = 100

type fixture struct {
	*service
	server *rpcserver.Server
	addr   string
	pool   *rpc.Pool
}

func listen(t *testing.T) net.Listener {
	t.Helper()
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { _ = listener.Close() })
	return listener
}

func newPool(t *testing.T, silence time.Duration) *rpc.Pool {
	t.Helper()
	pool := rpc.NewPool(nil, silence)
	t.Cleanup(pool.Close)
	return pool
}

func start(t *testing.T) fixture {
	t.Helper()
	listener := listen(t)
	s := &service{parked: make(chan struct{}, 1), hungUp: make(chan struct{}, manyCalls)}
	server := rpcserver.Serve(listener, rpcserver.Config{
		Processor: bookieapi.NewBookieProcessor(s),
		Ordered:   []string{"append"},
		Bulky:     []string{"read", "copy"},
		Logger:    slog.New(slog.DiscardHandler),
	})
	t.Cleanup(server.Close)
	return fixture{s, server, listener.Addr().String(), newPool(t, time.Minute)}
}

func (f fixture) client() *bookieapi.BookieClient {
	return bookieapi.NewBookieClient(f.pool.Conn(f.addr))
}

func (f fixture) checkServing(t *testing.T) {
	t.Helper()
	if got, err := f.client().Probe(t.Context(), "", []int64{7}); err != nil || !slices.Equal(got, []int64{7}) {
		t.Fatalf("the server answers %v, %v", got, err)
	}
}

func wantError(t *testing.T, err error, text string) {
	t.Helper()
	if err == nil || !strings.Contains(err.Error(), text) {
		t.Fatalf("got error %v, want one with %q", err, text)
	}
}

func TestOrderedCallsKeepTheirOrderAndTheirBytes(t *testing.T) {
	f := start(t)
	conn := f.pool.Conn(f.addr)
	var wg sync.WaitGroup
	var order []int64
	var payload []byte
	for i := range int64(5000) {
		// Sizes on both sides of those at which fields are spliced and frames pooled.
		data := bytes.Repeat([]byte{byte(i)}, []int{0, 10, 5000, 20000}[i%4])
		order, payload = append(order, i), append(payload, data...)
		wg.Add(1)
		args := &bookieapi.BookieAppendArgs{Request: &bookieapi.AppendRequest{Run: i, Entries: []*bookieapi.Entry{{Data: data}}}}
		conn.Go("append", args, new(bookieapi.BookieAppendResult), func(err error) {
			if err != nil {
				t.Error(err)
			}
			wg.Done()
		})
	}
	wg.Wait()
	f.mu.Lock()
	defer f.mu.Unlock()
	if !slices.Equal(f.order, order) || !bytes.Equal(f.payload, payload) {
		t.Fatal("calls were reordered or their bytes changed")
	}
}

func TestRepliesFindTheirCallers(t *testing.T) {
	f := start(t)
	var wg sync.WaitGroup
	for i := range 200 {
		wg.Go(func() {
			got, err := f.client().Read(t.Context(), &bookieapi.ReadRequest{First: int64(i), MaxBytes: int32(i * 100)})
			if err != nil || !bytes.Equal(got[0], bytes.Repeat([]byte{byte(i)}, i*100)) || got[0] == nil {
				t.Errorf("call %d got another's reply, or %v", i, err)
			}
		})
	}
	wg.Wait()
}

func TestParkedCallHoldsUpNoOtherAndCanBeAbandoned(t *testing.T) {
	f := start(t)
	ctx, cancel := context.WithCancel(t.Context())
	result := make(chan error)
	go func() { result <- f.client().Copy(ctx, &bookieapi.CopyRequest{}) }()
	<-f.parked
	f.checkServing(t)
	cancel()
	if err := <-result; !errors.Is(err, context.Canceled) || errors.Is(err, rpc.ErrNotSent) {
		t.Fatalf("got %v, want a cancellation of a call that was sent", err)
	}
	f.pool.Close()
	<-f.hungUp
}

func TestParkedCallsLeaveRoomForBulkyOnes(t *testing.T) {
	f := start(t)
	for range manyCalls {
		f.pool.Conn(f.addr).Go("copy", &bookieapi.BookieCopyArgs{Request: &bookieapi.CopyRequest{}}, new(bookieapi.BookieCopyResult), func(error) {})
		<-f.parked
	}
	if _, err := f.client().Read(t.Context(), &bookieapi.ReadRequest{}); err != nil {
		t.Fatal(err)
	}
}

func TestUnreadRepliesDoNotPileUp(t *testing.T) {
	f := start(t)
	// A callback holds up its connection, so nothing after the first reply is read.
	reading, conn := make(chan struct{}), f.pool.Conn(f.addr)
	defer close(reading)
	for range manyCalls {
		args := &bookieapi.BookieReadArgs{Request: &bookieapi.ReadRequest{MaxBytes: 4 << 20}}
		conn.Go("read", args, new(bookieapi.BookieReadResult), func(error) { <-reading })
	}
	args := &bookieapi.BookieAppendArgs{Request: &bookieapi.AppendRequest{Entries: []*bookieapi.Entry{{Data: []byte("last")}}}}
	conn.Go("append", args, new(bookieapi.BookieAppendResult), func(error) {})
	other := f
	other.pool = newPool(t, time.Minute)
	for arrived := false; !arrived || f.reads.Load() < 8; {
		other.checkServing(t)
		f.mu.Lock()
		arrived = len(f.order) > 0
		f.mu.Unlock()
	}
	// The kernel's buffers take a few replies too.
	if n := f.reads.Load(); n > manyCalls/4 {
		t.Fatalf("%d replies were made for a client that reads none", n)
	}
}

func TestClosingServerAnswersParkedCalls(t *testing.T) {
	f := start(t)
	result := make(chan error)
	go func() { result <- f.client().Copy(t.Context(), &bookieapi.CopyRequest{}) }()
	<-f.parked
	f.server.Close()
	if _, ok := errors.AsType[*bookieapi.BookieError](<-result); !ok {
		t.Fatal("the handler's last reply was lost")
	}
}

func TestStockClientIsServed(t *testing.T) {
	f := start(t)
	transport := thrift.NewTFramedTransportConf(thrift.NewTSocketConf(f.addr, nil), nil)
	if err := transport.Open(); err != nil {
		t.Fatal(err)
	}
	defer func() { _ = transport.Close() }()
	client := bookieapi.NewBookieClientFactory(transport, thrift.NewTBinaryProtocolFactoryConf(nil))
	for range 2 {
		got, err := client.Read(t.Context(), &bookieapi.ReadRequest{First: 'x', MaxBytes: 100_000})
		if err != nil || string(got[0]) != strings.Repeat("x", 100_000) {
			t.Fatalf("wrong reply, or %v", err)
		}
	}
}

func TestBadCallsFailAloneAndLeaveTheConnectionUp(t *testing.T) {
	f := start(t)
	conn := f.pool.Conn(f.addr)

	_, err := f.client().Fence(t.Context(), &bookieapi.FenceRequest{})
	wantError(t, err, "internal error in fence")
	_, err = f.client().Probe(t.Context(), "", make([]int64, limits.FrameElements+1))
	wantError(t, err, "limit of 262144 list elements")
	_, err = conn.Call(t.Context(), "produce", &bookieapi.BookieProbeArgs{}, &bookieapi.BookieProbeResult{})
	wantError(t, err, "another kind of node")
	_, err = f.client().Append(t.Context(), &bookieapi.AppendRequest{Entries: []*bookieapi.Entry{{Data: make([]byte, limits.FrameBytes)}}})
	wantError(t, err, "frame limit of 16 MiB")
	if !errors.Is(err, rpc.ErrNotSent) {
		t.Error("an oversized request does not count as not sent")
	}

	f.checkServing(t)
	if f.pool.Conn(f.addr) != conn {
		t.Error("the connection was replaced")
	}
}

func TestOversizedFrameIsRefusedByName(t *testing.T) {
	f := start(t)
	conn, err := net.Dial("tcp", f.addr)
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = conn.Close() }()
	if _, err := conn.Write(binary.BigEndian.AppendUint32(nil, limits.FrameBytes+1)); err != nil {
		t.Fatal(err)
	}
	if reply, _ := io.ReadAll(conn); !bytes.Contains(reply, []byte("over the limit of 16 MiB")) {
		t.Errorf("got %q", reply)
	}
	f.checkServing(t)
}

func TestHTTPOnTheThriftPortIsToldSo(t *testing.T) {
	f := start(t)
	response, err := http.Get("http://" + f.addr + "/metrics")
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = response.Body.Close() }()
	if body, _ := io.ReadAll(response.Body); response.StatusCode != http.StatusBadRequest || !bytes.Contains(body, []byte("Thrift port")) {
		t.Errorf("got %d %q", response.StatusCode, body)
	}
	f.checkServing(t)
}

func TestCallToClosedPortIsNotSent(t *testing.T) {
	listener := listen(t)
	_ = listener.Close()
	_, err := bookieapi.NewBookieClient(newPool(t, time.Minute).Conn(listener.Addr().String())).Probe(t.Context(), "", nil)
	wantError(t, err, "cannot reach "+listener.Addr().String()+": connection refused")
	if !errors.Is(err, rpc.ErrNotSent) {
		t.Error("the call does not count as not sent")
	}
}

func TestSilentPeerIsGivenUpOn(t *testing.T) {
	// The kernel accepts the connection, and nobody reads it. It is made beforehand,
	// since the pool would allow a dial no longer than the silence.
	addr := listen(t).Addr().String()
	conn, err := net.Dial("tcp", addr)
	if err != nil {
		t.Fatal(err)
	}
	pool := rpc.NewPool(func(context.Context, string, string) (net.Conn, error) { return conn, nil }, 200*time.Millisecond)
	defer pool.Close()
	_, err = bookieapi.NewBookieClient(pool.Conn(addr)).Probe(t.Context(), "", nil)
	wantError(t, err, "has been silent")
	if errors.Is(err, rpc.ErrNotSent) {
		t.Error("a call that was written counts as not sent")
	}
}

func TestSlowCallsOutlastTheSilenceLimit(t *testing.T) {
	for name, call := range map[string]func(context.Context, *bookieapi.BookieClient) error{
		"parked": func(ctx context.Context, c *bookieapi.BookieClient) error {
			return c.Copy(ctx, &bookieapi.CopyRequest{})
		},
		"holding up the connection": func(ctx context.Context, c *bookieapi.BookieClient) error {
			_, err := c.Append(ctx, &bookieapi.AppendRequest{Bookie: "full"})
			return err
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			f := start(t)
			// The client waits three quarters of this after its ping, and a busy server speaks every 500 ms.
			const silence = 1400 * time.Millisecond
			ctx, cancel := context.WithTimeout(t.Context(), 2*silence)
			defer cancel()
			if err := call(ctx, bookieapi.NewBookieClient(newPool(t, silence).Conn(f.addr))); !errors.Is(err, context.DeadlineExceeded) {
				t.Fatalf("got %v, want the caller's own deadline", err)
			}
		})
	}
}
