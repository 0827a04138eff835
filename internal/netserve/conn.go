package netserve

import (
	"context"
	"errors"
	"io"
	"net"
	"sync/atomic"
	"time"
)

// A Conn is a connection that a Server has accepted. Its Handler calls AcquireSlot before it runs a request, and
// BeginRequest and EndRequest around each, so that the server knows which connections it may close to make room.
type Conn struct {
	Caller
	// Socket is the connection, above any TLS. FirstByte has already been read from it.
	Socket    net.Conn
	FirstByte byte

	server *Server
	// raw is the connection beneath any TLS.
	raw        net.Conn
	acceptedAt time.Time
	cancel     context.CancelCauseFunc
	hijacked   bool

	peer atomic.Bool
	// inProgress is the total cost of the requests that have begun and not ended.
	inProgress atomic.Int64
	// lastActive is the time from acceptedAt to the end of the latest request.
	lastActive atomic.Int64
	// Once hasSlot or refused is set, it stays set.
	hasSlot, refused atomic.Bool
	// clientID and control are set before hasSlot, and never after.
	clientID int64
	control  bool
}

// Reader returns all that the caller sends, beginning with FirstByte.
func (c *Conn) Reader() io.Reader { return &replayConn{c.Socket, []byte{c.FirstByte}} }

// Hijack returns the socket, which then stays open, outside the limit, when the Handler returns.
func (c *Conn) Hijack() net.Conn {
	c.hijacked = true
	return c.Socket
}

// Cancel ends the Handler's context. If the cause is a CloseReason, the connection is counted under it.
func (c *Conn) Cancel(cause error) { c.cancel(cause) }

// closeNow also frees the descriptor at once. If that were left to the connection's goroutine, a flood could be
// accepted faster than it is closed.
func (c *Conn) closeNow(cause error) {
	c.cancel(cause)
	_ = c.raw.Close()
}

// MarkPeer says that the connection is a node's, which always has a slot. Without TLS, a caller's word is taken for it.
func (c *Conn) MarkPeer() {
	c.peer.Store(true)
	c.server.limiter.acquireSlot(c)
}

// IsPeer reports whether MarkPeer has been called.
func (c *Conn) IsPeer() bool { return c.peer.Load() }

// SetClient says which client the connection belongs to, so that a client's connections are served or refused
// together. It does nothing once the connection has a slot, and must not be called concurrently with AcquireSlot.
func (c *Conn) SetClient(id int64, control bool) {
	if !c.hasSlot.Load() {
		c.clientID, c.control = id, control
	}
}

var errTooMany = errors.New("too many connections")

// AcquireSlot returns an error, for the client, if the server is full. A connection needs no slot until it is
// authenticated. It keeps the one that it gets, and if it is refused one it is refused for good.
func (c *Conn) AcquireSlot() error {
	switch {
	case c.Refused():
		return errTooMany
	case !c.Authenticated() || c.server.limiter.acquireSlot(c):
		return nil
	}
	return c.server.refuse(c)
}

// Refused reports whether the connection has been refused a slot. Its Handler should end it, once it has said why.
func (c *Conn) Refused() bool { return c.refused.Load() }

// BeginRequest marks the connection as in use. The cost is positive, in whatever unit the Handler counts.
func (c *Conn) BeginRequest(cost int64) { c.inProgress.Add(cost) }

// EndRequest undoes BeginRequest, once the reply has been written.
func (c *Conn) EndRequest(cost int64) {
	c.lastActive.Store(int64(time.Since(c.acceptedAt)))
	c.inProgress.Add(-cost)
}

// InProgress returns the total cost of the requests that have begun and not ended.
func (c *Conn) InProgress() int64 { return c.inProgress.Load() }

// LastActive returns when the latest request ended, or else when the connection was accepted.
func (c *Conn) LastActive() time.Time { return c.acceptedAt.Add(time.Duration(c.lastActive.Load())) }

// A CloseReason is why a server has closed a connection. It is the value of a metric's label.
type CloseReason string

// The reasons for closing a connection.
const (
	Evicted         CloseReason = "crowded"
	Refused         CloseReason = "refused"
	Unauthenticated CloseReason = "unauthenticated"
	Idle            CloseReason = "idle"
	Stalled         CloseReason = "stalled"
	Oversized       CloseReason = "oversized"
)

func (r CloseReason) Error() string { return "the connection is " + string(r) }

// A Caller is what is known of whoever is at the other end of a connection.
type Caller struct {
	// Node says that the caller has proved, by its certificate, to be one of the cluster's nodes.
	Node bool
	// Token is the hash of the token that the caller has presented. The service sets it and checks it.
	Token atomic.Pointer[[32]byte]

	authenticated atomic.Bool
}

// MarkAuthenticated says that the caller has shown valid credentials.
func (c *Caller) MarkAuthenticated() { c.authenticated.Store(true) }

// Authenticated reports whether the caller has ever shown valid credentials, or needs none.
func (c *Caller) Authenticated() bool { return c.authenticated.Load() }

type callerKey struct{}

// CallerOf returns the caller of a request's context, or nil.
func CallerOf(ctx context.Context) *Caller {
	caller, _ := ctx.Value(callerKey{}).(*Caller)
	return caller
}

// WithCaller returns a context for calling a service on someone's behalf.
func WithCaller(ctx context.Context, caller *Caller) context.Context {
	return context.WithValue(ctx, callerKey{}, caller)
}

// A replayConn first gives again the bytes that have already been read from it.
type replayConn struct {
	net.Conn
	replay []byte
}

func (r *replayConn) Read(p []byte) (int, error) {
	if len(r.replay) == 0 {
		return r.Conn.Read(p)
	}
	n := copy(p, r.replay)
	r.replay = r.replay[n:]
	return n, nil
}
