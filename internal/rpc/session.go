package rpc

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"net"
	"runtime/debug"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/apache/thrift/lib/go/thrift"
	"golang.org/x/sync/semaphore"

	"github.com/quire-mq/quire/internal/limits"
)

const (
	// sessionBytes bounds the requests that one connection has in progress.
	// Each counts as callOverhead more than its size, which bounds their number.
	sessionBytes = 2 * (limits.FrameBytes + callOverhead)
	callOverhead = 4 << 10
	bulkyCalls   = 8
	// flushTime is how long the last replies may take once a session ends.
	flushTime = time.Second
	// readBuffer gathers small frames; large ones are read past it.
	readBuffer = 16 << 10

	// Any session answers a ping. One whose client has pinged, and so is not a
	// stock one, also sends a reply that nobody asked for at each patrol in
	// which it is too busy to read. Thus pushing back is not taken for silence.
	pingMethod = "ping"
	unasked    = 0
	// peerMethod is how a node says that it is one, where no certificate does.
	peerMethod = "peer"
)

// A session is the server's side of one connection.
//
// One goroutine at a time is its reader. The reader runs each handler itself,
// and starts a successor when the handler no longer needs to hold its place in
// the order, so a call is never passed between goroutines.
type session struct {
	*guest
	server *Server
	conn   net.Conn
	in     *bufio.Reader
	out    *outbox
	room   *semaphore.Weighted
	// bulky holds a token for each bulky call whose reply may take memory.
	bulky chan struct{}
	calls sync.WaitGroup
	// largest is the size of the largest frame yet. It is the reader's.
	largest int
	// pinged is set for good. busy is set while the reader is not waiting for input, and
	// borrowing while it has some of the server's bytes for a frame that is not whole.
	pinged, busy, borrowing atomic.Bool
	arrival, departure      progress
	// unanswered counts the calls that have been read, and whose replies have yet to be queued.
	unanswered atomic.Int32
}

// runSession returns once ctx has ended, which dismissing the guest must make it do.
func runSession(ctx context.Context, server *Server, g *guest, conn net.Conn, first byte) {
	s := &session{
		guest:  g,
		server: server,
		conn:   conn,
		in:     bufio.NewReaderSize(&rewound{conn, []byte{first}}, readBuffer),
		out:    newOutbox(),
		room:   semaphore.NewWeighted(sessionBytes),
		bulky:  make(chan struct{}, bulkyCalls),
	}
	var writer sync.WaitGroup
	writer.Go(func() { s.out.drain(s.write, s.dismiss) })
	s.calls.Go(func() { s.serve(WithCaller(ctx, &g.Caller)) })

	s.patrol(ctx)
	_ = conn.SetReadDeadline(time.Now())
	// With TLS a read may be writing, to send an alert or change keys.
	_ = conn.SetWriteDeadline(time.Now().Add(flushTime))
	if errors.Is(context.Cause(ctx), stalled) {
		_ = conn.Close()
	}
	s.calls.Wait()
	_ = conn.SetWriteDeadline(time.Now().Add(flushTime))
	s.out.close()
	writer.Wait()
}

// write writes replies a stride at a time, so that a slow client can be told from a stalled one.
func (s *session) write(parts net.Buffers) error {
	if s.peer.Load() {
		return writeBuffers(s.conn, parts)
	}
	defer s.departure.end()
	for len(parts) > 0 {
		var some net.Buffers
		some, parts = cut(parts, stride)
		s.departure.begin()
		if err := writeBuffers(s.conn, some); err != nil {
			return err
		}
	}
	return nil
}

// cut splits buffers after so many bytes. It may modify the list.
func cut(parts net.Buffers, size int) (before, after net.Buffers) {
	for i, part := range parts {
		if len(part) > size {
			parts[i] = part[size:]
			return append(parts[:i:i], part[:size]), parts[i:]
		}
		size -= len(part)
	}
	return parts, nil
}

func pong(seq int32) *encoder {
	e := newEncoder()
	_ = e.message(pingMethod, thrift.REPLY, seq, empty{})
	return e
}

func (s *session) serve(ctx context.Context) {
	t := &turn{pass: func() { s.calls.Go(func() { s.serve(ctx) }) }}
	callCtx := context.WithValue(ctx, turnKey{}, t)
	for !t.passed {
		r, err := s.next(ctx)
		if err != nil {
			s.dismiss(err)
			return
		}
		s.unanswered.Add(1)
		reply, size := s.handle(callCtx, t, r).frame()
		if size <= smallFrame {
			r.reply.repay()
		}
		bulky := t.bulky
		s.out.put(reply, func() {
			if bulky != nil {
				<-bulky
			}
			r.repay()
			s.active.Store(int64(time.Since(s.came)))
			s.held.Add(-r.cost())
			s.room.Release(r.cost())
			s.server.frames.put(r.frame)
		})
		s.unanswered.Add(-1)
	}
}

// handle runs one call and returns its reply.
func (s *session) handle(ctx context.Context, t *turn, r *request) (reply *encoder) {
	args := newDecoder(r.frame, limits.FrameElements)
	args.loan = &r.elements
	method, _, seq, err := args.ReadMessageBegin(ctx)
	switch {
	case err != nil:
		return exception("", unasked, thrift.PROTOCOL_ERROR, "not a message in Thrift's binary protocol: "+err.Error())
	case method == peerMethod && s.server.cfg.Gate == nil:
		s.server.guests.admitNode(s.guest)
		return pong(seq)
	case method == pingMethod || method == peerMethod:
		if !s.pinged.Swap(true) && !s.served.Load() {
			_ = s.client.Read(ctx, args) // What cannot be read leaves the connection standing alone.
		}
		return pong(seq)
	case s.refused.Load():
		return s.refusal(method, seq, "too many connections")
	case !s.stranger() && !s.server.guests.serve(s.guest):
		return s.refusal(method, seq, s.server.refuse(s.conn.RemoteAddr()))
	}
	handler, ok := s.server.cfg.Processor.ProcessorMap()[method]
	if !ok {
		return exception(method, seq, thrift.UNKNOWN_METHOD,
			fmt.Sprintf("this node has no call %.64q; is the address that of another kind of node?", method))
	}
	if !slices.Contains(s.server.cfg.Ordered, method) {
		Release(ctx)
	}
	if slices.Contains(s.server.cfg.Bulky, method) {
		Release(ctx)
		if t.reply = &r.reply; !t.takeToken(ctx, s.bulky) {
			return exception(method, seq, thrift.INTERNAL_ERROR, "the connection is closing")
		}
	}

	defer func() {
		if r := recover(); r != nil {
			s.server.cfg.Logger.Error("call panicked", "method", method, "panic", r, "stack", string(debug.Stack()))
			reply = exception(method, seq, thrift.INTERNAL_ERROR, "internal error in "+method)
		}
	}()
	reply = newEncoder()
	// Generated code encodes whatever goes wrong into the reply.
	_, _ = handler.Process(withBearer(ctx, args), seq, args, reply)
	return reply
}

// refusal answers a call of a connection that has no place. The type tooManyConnections tells the client that
// none of its unanswered calls has run, which is untrue while one that began before its token was known goes on.
func (s *session) refusal(method string, seq int32, reason string) *encoder {
	if s.unanswered.Load() > 1 {
		return exception(method, seq, thrift.INTERNAL_ERROR, reason)
	}
	return exception(method, seq, tooManyConnections, reason)
}

func exception(method string, seq, kind int32, message string) *encoder {
	e := newEncoder()
	_ = e.message(method, thrift.EXCEPTION, seq, thrift.NewTApplicationException(kind, message))
	return e
}
