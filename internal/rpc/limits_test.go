package rpc

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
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

	"github.com/quire-mq/quire/internal/gen/bookieapi"
	"github.com/quire-mq/quire/internal/limits"
)

// A venue is a server on pipes, which hold no bytes and let time be faked. It borrows the
// bookie's protocol: read has a large reply, probe parks, and fence admits its caller.
type venue struct {
	bookieapi.Bookie
	t       *testing.T
	server  *Server
	arrive  chan net.Conn
	running atomic.Int64

	mu        sync.Mutex
	dismissed map[string]int
}

func inVenue(t *testing.T, cfg ServerConfig, test func(*venue)) {
	t.Helper()
	synctest.Test(t, func(t *testing.T) {
		v := &venue{t: t, arrive: make(chan net.Conn), dismissed: make(map[string]int)}
		cfg.Processor, cfg.Bulky, cfg.Logger = bookieapi.NewBookieProcessor(v), []string{"read"}, slog.New(slog.DiscardHandler)
		cfg.Dismissed = func(reason string) {
			v.mu.Lock()
			defer v.mu.Unlock()
			v.dismissed[reason]++
		}
		v.server = Serve(v, cfg)
		defer v.server.Close()
		test(v)
	})
}

func (v *venue) Accept() (net.Conn, error) {
	if conn, ok := <-v.arrive; ok {
		return conn, nil
	}
	return nil, net.ErrClosed
}

func (v *venue) Close() error { close(v.arrive); return nil }
func (*venue) Addr() net.Addr { return nil }

func (*venue) Append(context.Context, *bookieapi.AppendRequest) ([]*bookieapi.Refusal, error) {
	return []*bookieapi.Refusal{}, nil
}

func (v *venue) Read(context.Context, *bookieapi.ReadRequest) ([][]byte, error) {
	v.running.Add(1)
	return [][]byte{make([]byte, 2*smallFrame)}, nil
}

func (v *venue) Probe(ctx context.Context, _ string, _ []int64) ([]int64, error) {
	v.running.Add(1)
	<-ctx.Done()
	return nil, ctx.Err()
}

func (*venue) Fence(ctx context.Context, _ *bookieapi.FenceRequest) (*bookieapi.FenceAnswer, error) {
	CallerOf(ctx).Admit()
	return new(bookieapi.FenceAnswer), nil
}

// connect opens a connection, on which the bytes are sent as they can be. It reads nothing.
func (v *venue) connect(bytes ...[]byte) net.Conn {
	near, far := net.Pipe()
	v.t.Cleanup(func() { _ = near.Close() })
	v.arrive <- far
	if len(bytes) > 0 {
		go func() { _, _ = near.Write(slices.Concat(bytes...)) }()
	}
	synctest.Wait()
	return near
}

func (v *venue) pool(first ...[]byte) *Pool {
	pool := NewPool(func(context.Context, string, string) (net.Conn, error) {
		near, far := net.Pipe()
		v.arrive <- far
		for _, bytes := range first {
			_, _ = near.Write(bytes)
		}
		return near, nil
	}, time.Hour)
	v.t.Cleanup(pool.Close)
	return pool
}

func (v *venue) wantAfter(d time.Duration, want map[string]int) {
	v.t.Helper()
	time.Sleep(d)
	synctest.Wait()
	v.mu.Lock()
	defer v.mu.Unlock()
	if !maps.Equal(v.dismissed, want) {
		v.t.Fatalf("the dismissals are %v, want %v", v.dismissed, want)
	}
}

func (v *venue) append(conn *Conn, size int) error {
	_, err := bookieapi.NewBookieClient(conn).Append(v.t.Context(), &bookieapi.AppendRequest{Entries: []*bookieapi.Entry{{Data: make([]byte, size)}}})
	return err
}

func (v *venue) must(err error) {
	v.t.Helper()
	if err != nil {
		v.t.Fatal(err)
	}
}

func frameOf(method string, args thrift.TStruct) []byte {
	e := newEncoder()
	_ = e.message(method, thrift.CALL, 1, args)
	parts, _ := e.frame()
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
	inVenue(t, ServerConfig{}, func(v *venue) {
		v.connect()
		used, node := v.pool().Conn(""), v.pool().AsPeer().Conn("")
		v.must(v.append(used, 1))
		v.connect(parking(0))
		v.wantAfter(idleTime-time.Second, map[string]int{})
		v.wantAfter(2*time.Second, map[string]int{"idle": 2})
		v.must(v.append(node, 1))
	})
}

func TestAFrameMustKeepMoving(t *testing.T) {
	inVenue(t, ServerConfig{}, func(v *venue) {
		v.connect([]byte{0})
		v.connect(begun(1))
		v.connect(frameOf(pingMethod, empty{})) // whose reply it does not read
		dripping, slow := v.connect(begun(smallFrame)), v.connect(begun(0))
		for range 4 {
			v.wantAfter(0, map[string]int{})
			_, _ = dripping.Write([]byte{0})
			_, err := slow.Write(make([]byte, stride))
			v.must(err)
			time.Sleep(stallTime / 4)
		}
		v.wantAfter(time.Second, map[string]int{"stalled": 4})
	})
}

func TestAClaimedSizeTakesNoRoom(t *testing.T) {
	inVenue(t, ServerConfig{}, func(v *venue) {
		for range 100 {
			v.connect(begun(smallFrame))
		}
		began := time.Now()
		if v.must(v.append(v.pool().Conn(""), limits.MessageBytes)); time.Since(began) > 0 {
			v.t.Error("a whole request had to wait")
		}
	})
}

func TestStalledFramesMakeWayForOthers(t *testing.T) {
	inVenue(t, ServerConfig{}, func(v *venue) {
		const hogs = serverBytes / limits.FrameBytes
		for range hogs {
			v.connect(begun(limits.FrameBytes - 1))
		}
		v.must(v.append(v.pool().Conn(""), 1))
		v.must(v.append(v.pool().AsPeer().Conn(""), 1<<20))
		v.wantAfter(2*pressedTime, map[string]int{})
		began := time.Now()
		if v.must(v.append(v.pool().Conn(""), 1<<20)); time.Since(began) == 0 || time.Since(began) > pressedTime {
			v.t.Errorf("a large request waited %v", time.Since(began))
		}
	})
}

func TestUnreadRepliesAreBoundedAndMakeWay(t *testing.T) {
	inVenue(t, ServerConfig{}, func(v *venue) {
		read := frameOf("read", &bookieapi.BookieReadArgs{})
		for range 2 * serverReplies {
			v.connect(read)
		}
		if got := v.running.Load(); got != serverReplies {
			v.t.Fatalf("%d replies have been made", got)
		}
		began := time.Now()
		_, err := bookieapi.NewBookieClient(v.pool().Conn("")).Read(v.t.Context(), nil)
		if v.must(err); time.Since(began) >= stallTime {
			v.t.Errorf("a read waited %v", time.Since(began))
		}
	})
}

func TestParkedCallsAreBoundedAndLeaveEachConnectionItsAllowance(t *testing.T) {
	inVenue(t, ServerConfig{}, func(v *venue) {
		const hogs = 2
		for range hogs {
			v.connect(bytes.Repeat(parking(0), serverCalls))
		}
		if got, free := v.running.Load(), int64(allowance/callOverhead-1); got != serverCalls+hogs*free {
			v.t.Errorf("%d calls are running", got)
		}
		v.must(v.append(v.pool().Conn(""), 1<<20))
	})
}

func TestLongListsAreBoundedAcrossConnections(t *testing.T) {
	inVenue(t, ServerConfig{}, func(v *venue) {
		var hog net.Conn
		for range serverElements / limits.FrameElements {
			hog = v.connect(parking(limits.FrameElements))
		}
		long := func() error {
			_, err := bookieapi.NewBookieClient(v.pool().Conn("")).Append(v.t.Context(), &bookieapi.AppendRequest{
				Entries: slices.Repeat([]*bookieapi.Entry{{}}, 1000),
			})
			return err
		}
		if err := long(); err == nil || !strings.Contains(err.Error(), "try again") {
			v.t.Fatalf("got %v", err)
		}
		v.must(hog.Close())
		synctest.Wait()
		v.must(long())
	})
}

func (v *venue) wantRefused(conn *Conn) {
	v.t.Helper()
	err := v.append(conn, 1)
	if !errors.Is(err, ErrNotSent) || !strings.Contains(err.Error(), "too many connections") {
		v.t.Fatalf("got %v, want a refusal", err)
	}
}

func TestOnlyAConnectionThatIsLongUnusedMakesWay(t *testing.T) {
	inVenue(t, ServerConfig{MaxConnections: 3}, func(v *venue) {
		v.connect(parking(0))
		older, newer := v.pool().Conn(""), v.pool().Conn("")
		for _, conn := range []*Conn{newer, older} {
			time.Sleep(time.Second)
			v.must(v.append(conn, 1))
		}
		v.wantRefused(v.pool().Conn(""))
		v.wantAfter(unusedTime, map[string]int{"refused": 1})
		v.connect(parking(0))
		v.wantAfter(0, map[string]int{"refused": 1, "crowded": 1})
		if !newer.broken() || older.broken() {
			v.t.Fatal("the wrong connection made way")
		}
		v.connect(parking(0))
		v.wantRefused(v.pool().Conn(""))
		v.must(v.append(v.pool().AsPeer().Conn(""), 1))
	})
}

func TestACallThatRanBeforeItsConnectionWasRefusedIsNotCalledUnsent(t *testing.T) {
	inVenue(t, ServerConfig{Gate: openGate, MaxConnections: 2}, func(v *venue) {
		admitted := func(conn *Conn) *Conn {
			_, err := bookieapi.NewBookieClient(conn).Fence(v.t.Context(), nil)
			v.must(err)
			return conn
		}
		hello := []byte{handshakeByte}
		for range 2 {
			v.must(v.append(admitted(v.pool(hello).Conn("")), 1))
		}
		// A connection needs no place until its token is known, and any of its calls may find that out.
		conn, ended := v.pool(hello).Conn(""), make(chan error, 1)
		conn.Go("probe", &bookieapi.BookieProbeArgs{}, &bookieapi.BookieProbeResult{}, func(err error) { ended <- err })
		if err := v.append(admitted(conn), 1); err == nil || !strings.Contains(err.Error(), "too many connections") {
			v.t.Fatalf("got %v, want a refusal", err)
		}
		if err := <-ended; v.running.Load() != 1 || err == nil || errors.Is(err, ErrNotSent) {
			v.t.Errorf("a call that ran %d times gave %v, which must leave its outcome unknown", v.running.Load(), err)
		}
	})
}

func TestAClientsConnectionsAreServedOrRefusedTogether(t *testing.T) {
	inVenue(t, ServerConfig{MaxConnections: 5}, func(v *venue) {
		controls := []*Pool{v.pool().OfClient(1, true), v.pool().OfClient(2, true)}
		for _, pool := range controls {
			v.must(v.append(pool.Conn(""), 1))
		}
		time.Sleep(2 * unusedTime)
		v.wantRefused(v.pool().OfClient(3, true).Conn(""))
		var data *Pool
		for _, id := range []int64{1, 1, 2} {
			data = v.pool().OfClient(id, false)
			v.must(v.append(data.Conn(""), 1))
		}
		// The place of a closed connection is kept while its client has another.
		controls[1].Close()
		synctest.Wait()
		v.wantRefused(v.pool().Conn(""))
		data.Close()
		synctest.Wait()
		v.must(v.append(v.pool().OfClient(3, true).Conn(""), 1))
	})
}

func TestConnectionsWithoutCallsAreBoundedAndDisplaceNobody(t *testing.T) {
	inVenue(t, ServerConfig{MaxConnections: 2}, func(v *venue) {
		used := v.pool().Conn("")
		v.must(v.append(used, 1))
		for range 2 * SpareConnections {
			v.connect()
		}
		if open := v.server.Connections(); open != 2+SpareConnections {
			v.t.Errorf("%d connections are open", open)
		}
		v.must(v.append(used, 1))
		time.Sleep(time.Millisecond)
		v.must(v.append(v.pool().Conn(""), 1))
	})
}

func TestAStrangerGetsLittleTimeAndRoom(t *testing.T) {
	gate := func(_ context.Context, raw net.Conn) (net.Conn, bool, error) {
		_, err := raw.Read(make([]byte, 1))
		return raw, false, err
	}
	inVenue(t, ServerConfig{Gate: gate}, func(v *venue) {
		hello := []byte{handshakeByte}
		v.connect()
		v.connect(hello, parking(0))
		// Its word is not taken.
		if err := v.append(v.pool(hello).AsPeer().Conn(""), 2*smallFrame); err == nil || !strings.Contains(err.Error(), "valid token") {
			v.t.Errorf("a large frame gave %v", err)
		}
		known := v.pool(hello).Conn("")
		_, err := bookieapi.NewBookieClient(known).Fence(v.t.Context(), nil)
		v.must(err)
		v.wantAfter(strangerTime-time.Second, map[string]int{"unauthenticated": 1})
		v.wantAfter(2*time.Second+flushTime, map[string]int{"unauthenticated": 3})
		v.must(v.append(known, 1<<20))
	})
}
