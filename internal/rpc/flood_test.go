package rpc

import (
	"context"
	"net"
	"sync"
	"sync/atomic"
	"testing"
)

// A countedConn takes itself off a count of open connections when it is first closed.
type countedConn struct {
	net.Conn
	closed func()
}

func (c countedConn) Close() error {
	c.closed()
	return c.Conn.Close()
}

func TestAFloodIsClosedAsFastAsItIsAccepted(t *testing.T) {
	const places, flood = 4, 1000
	inVenue(t, ServerConfig{MaxConnections: places}, func(v *venue) {
		ctx, cancel := context.WithCancel(v.t.Context())
		defer cancel()
		var open atomic.Int64
		var most int64
		// The server never pauses between two connections, as when the listener has a backlog.
		for range flood {
			_, conn := net.Pipe()
			open.Add(1)
			v.server.welcome(ctx, countedConn{conn, sync.OnceFunc(func() { open.Add(-1) })})
			most = max(most, open.Load())
		}
		if most != places+SpareConnections {
			v.t.Errorf("%d connections were open at once, want %d", most, places+SpareConnections)
		}
	})
}
