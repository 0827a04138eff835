package netserve

import (
	"context"
	"log/slog"
	"net"
	"net/http"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"
)

// A countedConn takes itself off a count of open connections when it is first closed.
type countedConn struct {
	net.Conn
	closed func()
}

func (c *countedConn) Close() error {
	c.closed()
	return c.Conn.Close()
}

// A closedListener accepts nothing, so that a test can hand the server its connections.
type closedListener struct{}

func (closedListener) Accept() (net.Conn, error) { return nil, net.ErrClosed }
func (closedListener) Close() error              { return nil }
func (closedListener) Addr() net.Addr            { return new(net.TCPAddr) }

func TestAFloodIsClosedAsFastAsItIsAccepted(t *testing.T) {
	const slots, flood = 4, 1000
	synctest.Test(t, func(t *testing.T) {
		server := Serve(closedListener{}, Config{MaxConnections: slots, Logger: slog.New(slog.DiscardHandler)})
		defer server.Close()
		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		var open atomic.Int64
		var most int64
		// The server never pauses between two connections, as when the listener has a backlog.
		for range flood {
			_, conn := net.Pipe()
			open.Add(1)
			server.start(ctx, &countedConn{conn, sync.OnceFunc(func() { open.Add(-1) })})
			most = max(most, open.Load())
		}
		if most != slots+SpareConnections {
			t.Errorf("%d connections were open at once, want %d", most, slots+SpareConnections)
		}
	})
}

func TestAFullHTTPServerEvictsTheConnectionLongestUnchanged(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		server := ServeHTTP(closedListener{}, nil)
		defer server.Close()
		var closed []int
		var conns []net.Conn
		change := func(conn net.Conn, state http.ConnState) {
			time.Sleep(time.Second / 100)
			server.track(conn, state)
		}
		connect := func() {
			_, conn := net.Pipe()
			number := len(conns)
			conns = append(conns, &countedConn{conn, func() { closed = append(closed, number) }})
			change(conns[number], http.StateNew)
		}
		for range server.limiter.capacity().open {
			connect()
		}
		change(conns[0], http.StateActive)
		change(conns[1], http.StateClosed)
		connect()
		connect()
		if len(closed) != 1 || closed[0] != 2 {
			t.Errorf("connections %v were closed, want only 2", closed)
		}
	})
}

func TestConnectionsLeaveDescriptorsForTheRestOfTheProcess(t *testing.T) {
	for descriptors, want := range map[int]capacity{
		1024:    {open: 512, slots: 448},
		20_000:  {open: 15_904, slots: 15_840},
		1 << 20: {open: 24_064, slots: 24_000},
	} {
		if got := capacityFor(24_000, descriptors); got != want {
			t.Errorf("with %d descriptors the capacity is %+v, want %+v", descriptors, got, want)
		}
	}
}
