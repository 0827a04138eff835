package trust

import (
	"bufio"
	"cmp"
	"context"
	"crypto/tls"
	"net"
	"sync"
)

const (
	// recordBytes is the most that a TLS record holds.
	recordBytes = 16 << 10
	// gatherBytes is how much of a large write goes into one system call.
	gatherBytes = 256 << 10
)

// A conn is a TLS connection that makes up for having no writev: by itself it would
// make a record of every small buffer, and a system call for every record.
type conn struct {
	*tls.Conn
	wire *wire
}

// handshake closes raw if it fails.
func handshake(ctx context.Context, raw net.Conn, side func(net.Conn, *tls.Config) *tls.Conn, cfg *tls.Config) (*conn, error) {
	w := &wire{Conn: raw}
	c := &conn{side(w, cfg), w}
	if err := c.HandshakeContext(ctx); err != nil {
		_ = raw.Close()
		return nil, err
	}
	return c, nil
}

// Close says no farewell, which would wait for a peer that is not reading. Whatever is
// cut short shows by its frame.
func (c *conn) Close() error { return c.wire.Close() }

// buffers are borrowed for one write, so that an idle connection has none.
type buffers struct{ plain, sealed *bufio.Writer }

var bufferPool = sync.Pool{New: func() any {
	return &buffers{bufio.NewWriterSize(nil, recordBytes), bufio.NewWriterSize(nil, gatherBytes)}
}}

// WriteBuffers writes parts in few records and fewer system calls.
func (c *conn) WriteBuffers(parts net.Buffers) error {
	b := bufferPool.Get().(*buffers)
	defer bufferPool.Put(b)
	defer b.plain.Reset(nil)
	b.plain.Reset(c.Conn)
	c.wire.hold(b.sealed)
	for _, part := range parts {
		_, _ = b.plain.Write(part) // Flush has the error.
	}
	return cmp.Or(b.plain.Flush(), c.wire.release())
}

// A wire is what lies beneath TLS. Reading may write to it too, to change keys.
type wire struct {
	net.Conn
	mu   sync.Mutex
	held *bufio.Writer
}

func (w *wire) Write(p []byte) (int, error) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.held != nil {
		return w.held.Write(p)
	}
	return w.Conn.Write(p)
}

// hold gathers writes in a buffer until release.
func (w *wire) hold(buffer *bufio.Writer) {
	w.mu.Lock()
	defer w.mu.Unlock()
	buffer.Reset(w.Conn)
	w.held = buffer
}

func (w *wire) release() error {
	w.mu.Lock()
	defer w.mu.Unlock()
	err := w.held.Flush()
	w.held.Reset(nil)
	w.held = nil
	return err
}
