package workload

import (
	"context"
	"net"
	"sync"
)

// A line is one worker's network. The cluster's faults seldom cost a worker its lease,
// since leases stand still while the cluster is at fault.
type line struct {
	next func(ctx context.Context, network, addr string) (net.Conn, error)
	// up ends when the line is cut, which is for good.
	up  context.Context
	cut context.CancelFunc
	// stalled is held to keep back all that the worker sends.
	stalled sync.RWMutex
}

func newLine(ctx context.Context, next func(context.Context, string, string) (net.Conn, error)) *line {
	l := &line{next: next}
	l.up, l.cut = context.WithCancel(ctx)
	return l
}

func (l *line) dial(ctx context.Context, network, addr string) (net.Conn, error) {
	if l.up.Err() != nil {
		return nil, net.ErrClosed
	}
	conn, err := l.next(ctx, network, addr)
	if err != nil {
		return nil, err
	}
	context.AfterFunc(l.up, func() { _ = conn.Close() })
	return lineConn{conn, l}, nil
}

type lineConn struct {
	net.Conn
	line *line
}

func (c lineConn) Write(p []byte) (int, error) {
	// The lock is not held for the write, which a fault may block for long.
	c.line.stalled.RLock()
	cut := c.line.up.Err() != nil
	c.line.stalled.RUnlock()
	if cut {
		return 0, net.ErrClosed
	}
	return c.Conn.Write(p)
}
