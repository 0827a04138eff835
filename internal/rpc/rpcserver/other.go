package rpcserver

import (
	"cmp"
	"context"
	"errors"
	"net"
	"runtime/debug"

	"github.com/quire-mq/quire/internal/rpc/wire"
)

// A Protocol is one connection's side of a protocol other than Thrift. Its frames begin with their length as Thrift's
// do, so it has the same bounds. Its replies are sent in the order of the requests.
type Protocol interface {
	// Decode reads a frame, which stays valid until the call has been served. An error ends the connection.
	Decode(frame []byte, quota wire.ElementQuota) (Call, error)
}

// A Call is a decoded request of a Protocol.
type Call struct {
	// A Pipelined call begins while earlier ones are unanswered, and may call AllowNextRequest. Any other begins once they
	// have been answered, and the connection is not read while it runs.
	Pipelined bool
	// Bulky is as in Config. A pipelined call must not be bulky.
	Bulky bool
	// Waits is set if the call may take any time. If it holds memory that other connections wait for, its connection is
	// ended as a stalled one is. A pipelined call must not wait.
	Waits bool
	// Serve returns the reply's frame, or nil if there is none. An error ends the connection, after any reply.
	Serve func(context.Context) (net.Buffers, error)
}

var errPanicked = errors.New("a call panicked")

// dispatchOther is dispatch for a Protocol. It returns only when the reply is the next to be queued.
func (s *session) dispatchOther(ctx context.Context, rd *reader, r *request) (reply net.Buffers, size int) {
	earlier := s.lastQueued
	r.queued = make(chan struct{})
	s.lastQueued = r.queued
	awaitEarlier := func() {
		if earlier != nil {
			<-earlier
		}
	}
	reply, err := s.serveOther(ctx, rd, r, awaitEarlier)
	awaitEarlier()
	if err != nil {
		s.server.cfg.Logger.Debug("closing a connection", "from", s.conn.Socket.RemoteAddr(), "error", err)
		s.conn.Cancel(err)
	}
	for _, part := range reply {
		size += len(part)
	}
	return reply, size
}

func (s *session) serveOther(
	ctx context.Context, rd *reader, r *request, awaitEarlier func(),
) (_ net.Buffers, err error) {
	defer func() {
		if p := recover(); p != nil {
			s.server.cfg.Logger.Error("call panicked", "panic", p, "stack", string(debug.Stack()))
			err = errPanicked
		}
	}()
	// Requests that were read before the connection ended must not run, since an earlier one may have had no reply.
	if err := cmp.Or(context.Cause(ctx), s.conn.AcquireSlot()); err != nil {
		return nil, err
	}
	call, err := s.other.Decode(r.frame, r)
	if err != nil {
		return nil, err
	}
	if !call.Pipelined {
		awaitEarlier()
	}
	if call.Bulky && !rd.acquireBulkySlot(ctx, s.expectedReply()) {
		return nil, context.Cause(ctx)
	}
	if call.Waits && r.bytes.amount+r.overflow.amount+r.call.amount+r.elements.amount > 0 {
		s.waiting.start()
		defer s.waiting.stop()
	}
	return call.Serve(ctx)
}
