package rpcserver

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"io"
	"log/slog"
	"maps"
	"net"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/apache/thrift/lib/go/thrift"
	"github.com/prometheus/client_golang/prometheus"
	"go.uber.org/goleak"

	"github.com/quire-mq/quire/internal/gen/bookieapi"
	"github.com/quire-mq/quire/internal/limits"
	"github.com/quire-mq/quire/internal/netserve"
	"github.com/quire-mq/quire/internal/rpc"
	"github.com/quire-mq/quire/internal/rpc/wire"
)

// serverReplies is how many bulky calls of clients can run at once.
const serverReplies = serverReplyBytes / ReplyShare

var largeReply = make([]byte, limits.MessageBytes)

func TestMain(m *testing.M) { goleak.VerifyTestMain(m) }

// A pipeServer is a server on pipes, which hold no bytes and let time be faked. It borrows the
// bookie's protocol: read has a large reply, probe parks, and fence authenticates its caller.
type pipeServer struct {
	bookieapi.Bookie
	t       *testing.T
	server  *Server
	arrive  chan net.Conn
	running atomic.Int64
	metrics *prometheus.Registry
	// silence is that of the pools made from now on.
	silence time.Duration
}

func withPipeServer(t *testing.T, cfg Config, test func(*pipeServer)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		s := &pipeServer{t: t, arrive: make(chan net.Conn), metrics: prometheus.NewRegistry(), silence: time.Hour}
		cfg.Processor, cfg.Bulky, cfg.Logger = bookieapi.NewBookieProcessor(s), []string{"read"}, slog.New(slog.DiscardHandler)
		cfg.Metrics = s.metrics
		s.server = Serve(s, cfg)
		defer s.server.Close()
		test(s)
	})
}

func (s *pipeServer) Accept() (net.Conn, error) {
	if conn, ok := <-s.arrive; ok {
		return conn, nil
	}
	return nil, net.ErrClosed
}

func (s *pipeServer) Close() error { close(s.arrive); return nil }
func (*pipeServer) Addr() net.Addr { return nil }

func (*pipeServer) Append(context.Context, *bookieapi.AppendRequest) ([]*bookieapi.Refusal, error) {
	return []*bookieapi.Refusal{}, nil
}

// Read replies with the request's MaxBytes or more, once it has reserved them.
func (s *pipeServer) Read(ctx context.Context, r *bookieapi.ReadRequest) ([][]byte, error) {
	size := max(int(r.MaxBytes), 2*smallFrame)
	if err := ReserveReply(ctx, size); err != nil {
		return nil, err
	}
	s.running.Add(1)
	return [][]byte{largeReply[:size]}, nil
}

// Probe waits for its connection to end. It does so within Park if its bookie's name begins with "park".
func (s *pipeServer) Probe(ctx context.Context, bookie string, _ []int64) ([]int64, error) {
	s.running.Add(1)
	if strings.HasPrefix(bookie, "park") {
		Park(ctx, func() { <-ctx.Done() })
	}
	<-ctx.Done()
	return nil, ctx.Err()
}

func (*pipeServer) Fence(ctx context.Context, _ *bookieapi.FenceRequest) (*bookieapi.FenceAnswer, error) {
	netserve.CallerOf(ctx).MarkAuthenticated()
	return new(bookieapi.FenceAnswer), nil
}

// connect opens a connection, on which the bytes are sent as they can be. It reads nothing.
func (s *pipeServer) connect(bytes ...[]byte) net.Conn {
	near, far := net.Pipe()
	s.t.Cleanup(func() { _ = near.Close() })
	s.arrive <- far
	if len(bytes) > 0 {
		go func() { _, _ = near.Write(slices.Concat(bytes...)) }()
	}
	synctest.Wait()
	return near
}

func (s *pipeServer) pool(first ...[]byte) *rpc.Pool {
	pool := rpc.NewPool(func(context.Context, string, string) (net.Conn, error) {
		near, far := net.Pipe()
		s.arrive <- far
		for _, bytes := range first {
			_, _ = near.Write(bytes)
		}
		return near, nil
	}, s.silence)
	s.t.Cleanup(pool.Close)
	return pool
}

func (s *pipeServer) wantClosedAfter(d time.Duration, want map[string]int) {
	s.t.Helper()
	time.Sleep(d)
	synctest.Wait()
	families, err := s.metrics.Gather()
	s.must(err)
	closed := make(map[string]int)
	for _, family := range families {
		for _, metric := range family.GetMetric() {
			if count := int(metric.GetCounter().GetValue()); count > 0 {
				closed[metric.GetLabel()[0].GetValue()] = count
			}
		}
	}
	if !maps.Equal(closed, want) {
		s.t.Fatalf("the connections closed are %v, want %v", closed, want)
	}
}

func (s *pipeServer) append(conn *rpc.Conn, size int) error {
	_, err := bookieapi.NewBookieClient(conn).Append(s.t.Context(), &bookieapi.AppendRequest{Entries: []*bookieapi.Entry{{Data: make([]byte, size)}}})
	return err
}

func (s *pipeServer) must(err error) {
	s.t.Helper()
	if err != nil {
		s.t.Fatal(err)
	}
}

// fakeTLS is a handshake of one byte, which lets in anybody as a client.
func fakeTLS(_ context.Context, raw net.Conn) (net.Conn, bool, error) {
	_, err := raw.Read(make([]byte, 1))
	return raw, false, err
}

func frameOf(method string, args thrift.TStruct) []byte {
	parts, _, _ := wire.Encode(method, thrift.CALL, 1, args)
	return slices.Concat(parts...)
}

func parking(elements int) []byte {
	return frameOf("probe", &bookieapi.BookieProbeArgs{Ledgers: make([]int64, elements)})
}

// begun is the beginning of a frame of the largest size.
func begun(size int) []byte {
	return append(binary.BigEndian.AppendUint32(nil, limits.FrameBytes), make([]byte, size)...)
}

func TestIdleConnectionsAreClosedButNotNodesOrParkedCalls(t *testing.T) {
	withPipeServer(t, Config{}, func(s *pipeServer) {
		s.connect()
		used, node := s.pool().Conn(""), s.pool().AsPeer().Conn("")
		s.must(s.append(used, 1))
		s.connect(parking(0))
		s.wantClosedAfter(netserve.IdleTimeout-time.Second, map[string]int{})
		s.wantClosedAfter(2*time.Second, map[string]int{"idle": 2})
		s.must(s.append(node, 1))
	})
}

func TestAFrameMustKeepMoving(t *testing.T) {
	withPipeServer(t, Config{}, func(s *pipeServer) {
		s.connect([]byte{0})
		s.connect(begun(1))
		s.connect(frameOf(wire.PingMethod, wire.Empty{})) // whose reply it does not read
		dripping, slow := s.connect(begun(smallFrame)), s.connect(begun(0))
		for range 4 {
			s.wantClosedAfter(0, map[string]int{})
			_, _ = dripping.Write([]byte{0})
			_, err := slow.Write(make([]byte, chunkBytes))
			s.must(err)
			time.Sleep(stallTimeout / 4)
		}
		s.wantClosedAfter(time.Second, map[string]int{"stalled": 4})
	})
}

func TestAClaimedSizeTakesNoRoom(t *testing.T) {
	withPipeServer(t, Config{}, func(s *pipeServer) {
		for range 100 {
			s.connect(begun(smallFrame))
		}
		began := time.Now()
		if s.must(s.append(s.pool().Conn(""), limits.MessageBytes)); time.Since(began) > 0 {
			s.t.Error("a whole request had to wait")
		}
	})
}

func TestStalledFramesMakeWayForOthers(t *testing.T) {
	withPipeServer(t, Config{}, func(s *pipeServer) {
		const hogs = serverBytes / limits.FrameBytes
		for range hogs {
			s.connect(begun(limits.FrameBytes - 1))
		}
		s.must(s.append(s.pool().Conn(""), 1))
		s.must(s.append(s.pool().AsPeer().Conn(""), 1<<20))
		s.wantClosedAfter(2*contendedStallTimeout, map[string]int{})
		began := time.Now()
		if s.must(s.append(s.pool().Conn(""), 1<<20)); time.Since(began) == 0 || time.Since(began) > contendedStallTimeout {
			s.t.Errorf("a large request waited %v", time.Since(began))
		}
	})
}

func TestUnreadRepliesAreBoundedAndMakeWay(t *testing.T) {
	withPipeServer(t, Config{}, func(s *pipeServer) {
		read := frameOf("read", &bookieapi.BookieReadArgs{})
		for range 2 * serverReplies {
			s.connect(read)
		}
		if got := s.running.Load(); got != serverReplies {
			s.t.Fatalf("%d replies have been made", got)
		}
		began := time.Now()
		_, err := bookieapi.NewBookieClient(s.pool().Conn("")).Read(s.t.Context(), nil)
		if s.must(err); time.Since(began) >= stallTimeout {
			s.t.Errorf("a read waited %v", time.Since(began))
		}
	})
}

func largeRead() []byte {
	return frameOf("read", &bookieapi.BookieReadArgs{Request: &bookieapi.ReadRequest{MaxBytes: limits.MessageBytes}})
}

func (s *pipeServer) readLarge(conn *rpc.Conn) error {
	_, err := bookieapi.NewBookieClient(conn).Read(s.t.Context(), &bookieapi.ReadRequest{MaxBytes: limits.MessageBytes})
	return err
}

func TestLargeRepliesAreBoundedInBytesAndConnectionsTakeTurns(t *testing.T) {
	withPipeServer(t, Config{}, func(s *pipeServer) {
		const fit = serverReplyBytes / limits.MessageBytes
		for range fit {
			s.connect(largeRead())
		}
		for range fit / 2 {
			s.connect(bytes.Repeat(largeRead(), connBulkyCalls))
		}
		if got := s.running.Load(); got != fit {
			s.t.Fatalf("%d replies have been made", got)
		}
		// The first connections are closed together. This call is then behind only one call of each of the others, once
		// for its share and once for its size.
		began := time.Now()
		if s.must(s.readLarge(s.pool().Conn(""))); time.Since(began) > 2*(contendedStallTimeout+2*monitorInterval) {
			s.t.Errorf("a read waited %v", time.Since(began))
		}
	})
}

func TestNodesShareABoundButNoneWaitsForAnother(t *testing.T) {
	const size, nodes = limits.MessageBytes, 3
	parkingLarge := frameOf("probe", &bookieapi.BookieProbeArgs{Bookie: strings.Repeat("x", size-smallFrame)})
	for name, frame := range map[string][]byte{"requests": parkingLarge, "replies": largeRead()} {
		t.Run(name, func(t *testing.T) {
			withPipeServer(t, Config{}, func(s *pipeServer) {
				for range nodes {
					s.connect(frameOf(wire.PeerMethod, wire.Empty{}), frame, frame, frame)
				}
				if got := s.running.Load(); got > peerBytes/size+nodes {
					s.t.Errorf("%d calls hold memory", got)
				}
				began := time.Now()
				for _, conn := range []*rpc.Conn{s.pool().AsPeer().Conn(""), s.pool().Conn("")} {
					for range 2 {
						s.must(errors.Join(s.append(conn, size), s.readLarge(conn)))
					}
				}
				if time.Since(began) > 0 {
					s.t.Errorf("the calls waited %v", time.Since(began))
				}
				s.wantClosedAfter(2*stallTimeout, map[string]int{})
			})
		})
	}
}

func TestANodesParkedCallsLeaveItsConnectionFreeForOthers(t *testing.T) {
	withPipeServer(t, Config{}, func(s *pipeServer) {
		const calls = 4 * connBytes / limits.GroupBytes
		frame := frameOf("probe", &bookieapi.BookieProbeArgs{Bookie: "park" + strings.Repeat("x", limits.GroupBytes)})
		s.connect(frameOf(wire.PeerMethod, wire.Empty{}), bytes.Repeat(frame, calls))
		if got := s.running.Load(); got != calls {
			s.t.Errorf("%d of %d calls have been read", got, calls)
		}
	})
}

func TestParkedCallsAreBoundedAndLeaveEachConnectionItsGuarantee(t *testing.T) {
	withPipeServer(t, Config{}, func(s *pipeServer) {
		const hogs = 2
		for range hogs {
			s.connect(bytes.Repeat(parking(0), serverCalls))
		}
		if got, free := s.running.Load(), int64(guaranteedBytes/callOverhead-1); got != serverCalls+hogs*free {
			s.t.Errorf("%d calls are running", got)
		}
		s.must(s.append(s.pool().Conn(""), 1<<20))
	})
}

func TestLongListsAreBoundedAcrossConnections(t *testing.T) {
	withPipeServer(t, Config{}, func(s *pipeServer) {
		var hog net.Conn
		for range serverElements / limits.FrameElements {
			hog = s.connect(parking(limits.FrameElements))
		}
		long := func() error {
			_, err := bookieapi.NewBookieClient(s.pool().Conn("")).Append(s.t.Context(), &bookieapi.AppendRequest{
				Entries: slices.Repeat([]*bookieapi.Entry{{}}, 1000),
			})
			return err
		}
		if err := long(); err == nil || !strings.Contains(err.Error(), "try again") {
			s.t.Fatalf("got %v", err)
		}
		s.must(hog.Close())
		synctest.Wait()
		s.must(long())
	})
}

func (s *pipeServer) wantRefused(conn *rpc.Conn) {
	s.t.Helper()
	err := s.append(conn, 1)
	if !errors.Is(err, rpc.ErrNotSent) || !strings.Contains(err.Error(), "too many connections") {
		s.t.Fatalf("got %v, want a refusal", err)
	}
}

func TestOnlyAConnectionThatIsLongUnusedMakesWay(t *testing.T) {
	withPipeServer(t, Config{MaxConnections: 3}, func(s *pipeServer) {
		s.connect(parking(0))
		older, newer := s.pool().Conn(""), s.pool().Conn("")
		for _, conn := range []*rpc.Conn{newer, older} {
			time.Sleep(time.Second)
			s.must(s.append(conn, 1))
		}
		s.wantRefused(s.pool().Conn(""))
		s.wantClosedAfter(netserve.EvictableAfter, map[string]int{"refused": 1})
		s.connect(parking(0))
		s.wantClosedAfter(0, map[string]int{"refused": 1, "crowded": 1})
		if !newer.Failed() || older.Failed() {
			s.t.Fatal("the wrong connection made way")
		}
		s.connect(parking(0))
		s.wantRefused(s.pool().Conn(""))
		s.must(s.append(s.pool().AsPeer().Conn(""), 1))
	})
}

func TestACallThatRanBeforeItsConnectionWasRefusedIsNotCalledUnsent(t *testing.T) {
	withPipeServer(t, Config{TLS: fakeTLS, MaxConnections: 2}, func(s *pipeServer) {
		authenticated := func(conn *rpc.Conn) *rpc.Conn {
			_, err := bookieapi.NewBookieClient(conn).Fence(s.t.Context(), nil)
			s.must(err)
			return conn
		}
		hello := []byte{netserve.TLSFirstByte}
		for range 2 {
			s.must(s.append(authenticated(s.pool(hello).Conn("")), 1))
		}
		// A connection needs no slot until its token is known, and any of its calls may find that out.
		conn, ended := s.pool(hello).Conn(""), make(chan error, 1)
		conn.Go("probe", &bookieapi.BookieProbeArgs{}, &bookieapi.BookieProbeResult{}, func(err error) { ended <- err })
		if err := s.append(authenticated(conn), 1); err == nil || !strings.Contains(err.Error(), "too many connections") {
			s.t.Fatalf("got %v, want a refusal", err)
		}
		if err := <-ended; s.running.Load() != 1 || err == nil || errors.Is(err, rpc.ErrNotSent) {
			s.t.Errorf("a call that ran %d times gave %v, which must leave its outcome unknown", s.running.Load(), err)
		}
	})
}

func TestAClientsConnectionsAreServedOrRefusedTogether(t *testing.T) {
	withPipeServer(t, Config{MaxConnections: 5}, func(s *pipeServer) {
		controls := []*rpc.Pool{s.pool().OfClient(1, true), s.pool().OfClient(2, true)}
		for _, pool := range controls {
			s.must(s.append(pool.Conn(""), 1))
		}
		time.Sleep(2 * netserve.EvictableAfter)
		s.wantRefused(s.pool().OfClient(3, true).Conn(""))
		var data *rpc.Pool
		for _, id := range []int64{1, 1, 2} {
			data = s.pool().OfClient(id, false)
			s.must(s.append(data.Conn(""), 1))
		}
		// The slot of a closed connection is kept while its client has another.
		controls[1].Close()
		synctest.Wait()
		s.wantRefused(s.pool().Conn(""))
		data.Close()
		synctest.Wait()
		s.must(s.append(s.pool().OfClient(3, true).Conn(""), 1))
	})
}

func TestConnectionsWithoutCallsAreBoundedAndDisplaceNobody(t *testing.T) {
	withPipeServer(t, Config{MaxConnections: 2}, func(s *pipeServer) {
		used := s.pool().Conn("")
		s.must(s.append(used, 1))
		for range 2 * netserve.SpareConnections {
			s.connect()
		}
		if open := s.server.Connections(); open != 2+netserve.SpareConnections {
			s.t.Errorf("%d connections are open", open)
		}
		s.must(s.append(used, 1))
		time.Sleep(time.Millisecond)
		s.must(s.append(s.pool().Conn(""), 1))
	})
}

func TestAnUnauthenticatedCallerGetsLittleTimeAndRoom(t *testing.T) {
	withPipeServer(t, Config{TLS: fakeTLS}, func(s *pipeServer) {
		hello := []byte{netserve.TLSFirstByte}
		s.connect()
		s.connect(hello, parking(0))
		// Its word is not taken.
		if err := s.append(s.pool(hello).AsPeer().Conn(""), 2*smallFrame); err == nil || !strings.Contains(err.Error(), "valid token") {
			s.t.Errorf("a large frame gave %v", err)
		}
		known := s.pool(hello).Conn("")
		_, err := bookieapi.NewBookieClient(known).Fence(s.t.Context(), nil)
		s.must(err)
		s.wantClosedAfter(netserve.AuthTimeout-time.Second, map[string]int{"unauthenticated": 1})
		s.wantClosedAfter(2*time.Second+netserve.FlushTimeout, map[string]int{"unauthenticated": 3})
		s.must(s.append(known, 1<<20))
	})
}

func TestUnauthenticatedCallersTakeNothingThatClientsNeed(t *testing.T) {
	const elements = 2000
	hello := []byte{netserve.TLSFirstByte}
	for name, c := range map[string]struct {
		callers int
		frame   []byte
	}{
		"replies":  {serverReplies, frameOf("read", &bookieapi.BookieReadArgs{})},
		"elements": {serverElements/(elements-guaranteedElements) + 1, parking(elements)},
	} {
		t.Run(name, func(t *testing.T) {
			withPipeServer(t, Config{TLS: fakeTLS}, func(s *pipeServer) {
				for range c.callers {
					s.connect(hello, c.frame)
				}
				known := bookieapi.NewBookieClient(s.pool(hello).Conn(""))
				_, err := known.Fence(s.t.Context(), nil)
				s.must(err)
				_, err = known.Append(s.t.Context(), &bookieapi.AppendRequest{Entries: slices.Repeat([]*bookieapi.Entry{{}}, elements)})
				s.must(err)
				_, err = known.Read(s.t.Context(), nil)
				s.must(err)
				// Nobody has had to make way.
				s.wantClosedAfter(0, map[string]int{})
			})
		})
	}
}

// An answering connection writes as it reads, as TLS does to send an alert or change keys.
type answering struct{ net.Conn }

func (a answering) Read(p []byte) (int, error) {
	n, err := a.Conn.Read(p)
	if bytes.Contains(p[:n], []byte("?")) {
		_, err = a.Write([]byte("!"))
	}
	return n, err
}

func TestATimeoutEndsAReadThatIsWriting(t *testing.T) {
	handshake := func(ctx context.Context, raw net.Conn) (net.Conn, bool, error) {
		return fakeTLS(ctx, answering{raw})
	}
	withPipeServer(t, Config{TLS: handshake}, func(s *pipeServer) {
		conn := s.connect([]byte{netserve.TLSFirstByte, 0, '?'})
		defer func() { _ = conn.Close() }()
		s.wantClosedAfter(netserve.AuthTimeout+2*monitorInterval+2*netserve.FlushTimeout, map[string]int{"unauthenticated": 1})
	})
}

func TestFramesThatHaveSharedOutAllTheRoomStillArrive(t *testing.T) {
	withPipeServer(t, Config{}, func(s *pipeServer) {
		// Each is given room for share bytes, and needs more.
		const share = frameGrowth * frameGrowth * frameGrowth * smallFrame
		frame := frameOf("append", &bookieapi.BookieAppendArgs{
			Request: &bookieapi.AppendRequest{Entries: []*bookieapi.Entry{{Data: make([]byte, limits.MessageBytes/4)}}},
		})
		var conns []net.Conn
		for range serverBytes / share {
			conns = append(conns, s.connect(frame[:share/2]))
		}
		var senders sync.WaitGroup
		for _, conn := range conns {
			senders.Go(func() {
				if _, err := conn.Write(frame[share/2:]); err == nil {
					_, _ = io.CopyN(io.Discard, conn, wire.PrefixSize)
					go func() { _, _ = io.Copy(io.Discard, conn) }()
				}
			})
		}
		senders.Wait()
		synctest.Wait()
		s.wantClosedAfter(0, map[string]int{})
	})
}
