package rpc

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"time"

	"github.com/apache/thrift/lib/go/thrift"
)

// handshakeByte begins every TLS connection.
const handshakeByte = 0x16

// ErrNeedsTLS matches the error of a call that was made without TLS to a port that needs it.
var ErrNeedsTLS = errors.New("the port needs TLS")

// needsTLS adds the remedy, which differs for a node and a client.
func needsTLS(node bool) error {
	if node {
		return fmt.Errorf("%w: start every node with --tls-dir", ErrNeedsTLS)
	}
	return fmt.Errorf("%w: give the cluster's CA certificate and a token", ErrNeedsTLS)
}

// A Gate makes a TLS handshake with a new connection, and reports whether that is
// a node's. It fails for a caller that may not come in.
type Gate func(ctx context.Context, raw net.Conn) (conn net.Conn, node bool, err error)

// pass takes a connection through the gate. One that is not speaking TLS is told why it cannot.
func (g Gate) pass(ctx context.Context, raw net.Conn) (net.Conn, bool, error) {
	first, err := firstByte(ctx, raw)
	if err != nil {
		return nil, false, err
	}
	if first == handshakeByte {
		return g(ctx, &rewound{raw, []byte{first}})
	}
	_ = raw.SetDeadline(time.Now().Add(flushTime))
	reply, _ := exception("", unasked, thrift.INVALID_PROTOCOL, needsTLS(false).Error()).frame()
	_, _ = reply.WriteTo(raw)
	// Closing with input unread would reset the connection and lose the reply.
	_, _ = io.Copy(io.Discard, raw)
	return nil, false, ErrNeedsTLS
}

// firstByte closes the connection if ctx ends first.
func firstByte(ctx context.Context, conn net.Conn) (byte, error) {
	var first [1]byte
	disarm := context.AfterFunc(ctx, func() { _ = conn.Close() })
	_, err := io.ReadFull(conn, first[:])
	if !disarm() {
		return 0, context.Cause(ctx)
	}
	return first[0], err
}

// A rewound connection first gives again what has been read of it.
type rewound struct {
	net.Conn
	read []byte
}

func (r *rewound) Read(p []byte) (int, error) {
	if len(r.read) == 0 {
		return r.Conn.Read(p)
	}
	n := copy(p, r.read)
	r.read = r.read[n:]
	return n, nil
}
