// Package tlsconn makes the TLS connections of clients and nodes. The certificates behind them are in package trust,
// which a client does not link.
package tlsconn

import (
	"bufio"
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"fmt"
	"net"
	"sync"

	"github.com/quire-mq/quire/internal/rpc"
)

// NodeName is the DNS name in every node's certificate, wherever the node runs.
const NodeName = "quire-node"

// ErrUntrusted matches the error of dialling something that did not prove to be a node.
var ErrUntrusted = errors.New("not trusted")

// An untrustedError does not unwrap, since rpc reports an error's root cause, and this says more than its cause does.
type untrustedError string

func (e untrustedError) Error() string      { return string(e) }
func (untrustedError) Is(target error) bool { return target == ErrUntrusted }

// Dial returns a dial that speaks TLS over another, or over the system's if that is nil. Unless cfg has a ServerName,
// it expects NodeName.
func Dial(dial rpc.DialFunc, cfg *tls.Config) rpc.DialFunc {
	cfg = cfg.Clone()
	cfg.ServerName = cmp.Or(cfg.ServerName, NodeName)
	return DialWith(dial, func() *tls.Config { return cfg })
}

// DialWith is like Dial, but asks for the configuration at each connection, and uses it as it is.
func DialWith(dial rpc.DialFunc, config func() *tls.Config) rpc.DialFunc {
	if dial == nil {
		dial = new(net.Dialer).DialContext
	}
	return func(ctx context.Context, network, addr string) (net.Conn, error) {
		raw, err := dial(ctx, network, addr)
		if err != nil {
			return nil, err
		}
		c, err := Handshake(ctx, raw, tls.Client, config())
		if refused, ok := errors.AsType[*tls.CertificateVerificationError](err); ok {
			return nil, untrustedError(fmt.Sprintf("its certificate is not trusted: %v", refused.Err))
		}
		if header, ok := errors.AsType[tls.RecordHeaderError](err); ok && header.Conn != nil {
			return nil, untrustedError("it does not speak TLS")
		}
		if err != nil {
			return nil, err
		}
		return c, nil
	}
}

// A Conn is a TLS connection that makes up for having no writev. By itself, crypto/tls would make a record of every
// small buffer, and a system call for every record.
type Conn struct {
	*tls.Conn
	socket *corkedConn
}

// A Side is tls.Client or tls.Server.
type Side func(net.Conn, *tls.Config) *tls.Conn

// Handshake begins TLS on a connection, and closes the connection if that fails.
func Handshake(ctx context.Context, raw net.Conn, side Side, cfg *tls.Config) (*Conn, error) {
	socket := &corkedConn{Conn: raw}
	c := &Conn{side(socket, cfg), socket}
	if err := c.HandshakeContext(ctx); err != nil {
		_ = raw.Close()
		return nil, err
	}
	return c, nil
}

// Close sends no close_notify, which would wait for a peer that is not reading. A truncated frame shows by its length.
func (c *Conn) Close() error { return c.socket.Close() }

const (
	// recordBytes is the most that a TLS record holds.
	recordBytes = 16 << 10
	// syscallBytes is how much of a large write goes into one system call.
	syscallBytes = 256 << 10
)

// writeBuffers are taken from a pool for one write, so that an idle connection has none.
type writeBuffers struct{ plain, encrypted *bufio.Writer }

var bufferPool = sync.Pool{New: func() any {
	return &writeBuffers{bufio.NewWriterSize(nil, recordBytes), bufio.NewWriterSize(nil, syscallBytes)}
}}

// WriteBuffers writes parts in few records and fewer system calls.
func (c *Conn) WriteBuffers(parts net.Buffers) error {
	b := bufferPool.Get().(*writeBuffers)
	defer bufferPool.Put(b)
	defer b.plain.Reset(nil)
	b.plain.Reset(c.Conn)
	c.socket.cork(b.encrypted)
	for _, part := range parts {
		_, _ = b.plain.Write(part) // Flush returns the error.
	}
	return cmp.Or(b.plain.Flush(), c.socket.uncork())
}

// A corkedConn lies beneath TLS, and gathers its writes between cork and uncork, as TCP_CORK does. It needs a lock
// because a TLS read may write too, to change keys.
type corkedConn struct {
	net.Conn
	mu     sync.Mutex
	buffer *bufio.Writer
}

func (c *corkedConn) Write(p []byte) (int, error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.buffer != nil {
		return c.buffer.Write(p)
	}
	return c.Conn.Write(p)
}

func (c *corkedConn) cork(buffer *bufio.Writer) {
	c.mu.Lock()
	defer c.mu.Unlock()
	buffer.Reset(c.Conn)
	c.buffer = buffer
}

func (c *corkedConn) uncork() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	err := c.buffer.Flush()
	c.buffer.Reset(nil)
	c.buffer = nil
	return err
}
