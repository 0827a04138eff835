package rpc

import (
	"bufio"
	"bytes"
	"context"
	"encoding/binary"
	"fmt"
	"io"
	"net"
	"runtime/debug"
	"slices"
	"sync"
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
	// flushTime is how long the last replies may take once a session ends.
	flushTime = time.Second
	// readBuffer gathers small frames; large ones are read past it.
	readBuffer = 16 << 10

	pingMethod = "ping"
)

// A session is the server's side of one connection.
//
// One goroutine at a time is its reader. The reader runs each handler itself,
// and starts a successor when the handler no longer needs to hold its place in
// the order, so a call is never passed between goroutines.
type session struct {
	server *Server
	conn   net.Conn
	in     *bufio.Reader
	out    *outbox
	room   *semaphore.Weighted
	end    context.CancelFunc
	calls  sync.WaitGroup
}

func runSession(ctx context.Context, server *Server, conn net.Conn, first byte) {
	ctx, end := context.WithCancel(ctx)
	defer end()
	s := &session{
		server: server,
		conn:   conn,
		in:     bufio.NewReaderSize(io.MultiReader(bytes.NewReader([]byte{first}), conn), readBuffer),
		out:    newOutbox(),
		room:   semaphore.NewWeighted(sessionBytes),
		end:    end,
	}
	var writer sync.WaitGroup
	writer.Go(func() { s.out.drain(conn, func(error) { end() }) })
	s.calls.Go(func() { s.read(ctx) })

	<-ctx.Done()
	_ = conn.SetReadDeadline(time.Now())
	s.calls.Wait()
	_ = conn.SetWriteDeadline(time.Now().Add(flushTime))
	s.out.close()
	writer.Wait()
	_ = conn.Close()
}

type turnKey struct{}

// A turn is a handler's hold on the reading of its connection.
type turn struct {
	pass   func()
	passed bool
}

// Release lets the connection go on to its next request. An ordered handler
// calls it, from its own goroutine, once its work is queued. Elsewhere, and the
// second time, it does nothing.
func Release(ctx context.Context) {
	if t, ok := ctx.Value(turnKey{}).(*turn); ok && !t.passed {
		t.passed = true
		t.pass()
	}
}

func (s *session) read(ctx context.Context) {
	t := &turn{pass: func() { s.calls.Go(func() { s.read(ctx) }) }}
	callCtx := context.WithValue(ctx, turnKey{}, t)
	for !t.passed {
		frame, err := s.next(ctx)
		if err != nil {
			s.end()
			return
		}
		reply, _ := s.handle(callCtx, frame).frame()
		s.out.put(reply, func() {
			s.room.Release(int64(len(frame) + callOverhead))
			s.server.frames.put(frame)
		})
	}
}

// next reads a frame, once there is room for it.
func (s *session) next(ctx context.Context) ([]byte, error) {
	var prefix [prefixSize]byte
	if _, err := io.ReadFull(s.in, prefix[:]); err != nil {
		return nil, err
	}
	size := int64(binary.BigEndian.Uint32(prefix[:]))
	if size > limits.FrameBytes {
		return nil, s.refuse(prefix, size)
	}
	if err := s.room.Acquire(ctx, size+callOverhead); err != nil {
		return nil, err
	}
	frame := s.server.frames.get(int(size))
	_, err := io.ReadFull(s.in, frame)
	return frame, err
}

const httpRefusal = "HTTP/1.0 400 Bad Request\r\nContent-Type: text/plain\r\n\r\n" +
	"This is Quire's Thrift port. Health and metrics are on the node's HTTP port.\n"

// refuse explains an impossible frame size in the terms the sender will most
// likely understand.
func (s *session) refuse(prefix [prefixSize]byte, size int64) error {
	err := fmt.Errorf("frame of %d bytes is over the limit of %d MiB", size, limits.FrameBytes>>20)
	reply := net.Buffers{[]byte(httpRefusal)}
	if !slices.Contains([]string{"GET ", "HEAD", "POST", "PUT "}, string(prefix[:])) {
		reply, _ = exception("", 0, thrift.PROTOCOL_ERROR, err.Error()).frame()
	}
	s.out.put(reply, nil)
	// Closing with input unread would reset the connection and lose the reply.
	_ = s.conn.SetReadDeadline(time.Now().Add(flushTime / 4))
	_, _ = io.CopyN(io.Discard, s.in, size)
	return err
}

// handle runs one call and returns its reply.
func (s *session) handle(ctx context.Context, frame []byte) (reply *encoder) {
	request := newDecoder(frame, limits.FrameElements)
	method, _, seq, err := request.ReadMessageBegin(ctx)
	if err != nil {
		return exception("", 0, thrift.PROTOCOL_ERROR, "not a message in Thrift's binary protocol: "+err.Error())
	}
	reply = newEncoder()
	if method == pingMethod {
		_ = reply.message(method, thrift.REPLY, seq, empty{})
		return reply
	}
	handler, ok := s.server.cfg.Processor.ProcessorMap()[method]
	if !ok {
		return exception(method, seq, thrift.UNKNOWN_METHOD,
			fmt.Sprintf("this node has no call %.64q; is the address that of another kind of node?", method))
	}
	if !slices.Contains(s.server.cfg.Ordered, method) {
		Release(ctx)
	}

	defer func() {
		if r := recover(); r != nil {
			s.server.cfg.Logger.Error("call panicked", "method", method, "panic", r, "stack", string(debug.Stack()))
			reply = exception(method, seq, thrift.INTERNAL_ERROR, "internal error in "+method)
		}
	}()
	// Generated code encodes whatever goes wrong into the reply.
	_, _ = handler.Process(ctx, seq, request, reply)
	return reply
}

func exception(method string, seq, kind int32, message string) *encoder {
	e := newEncoder()
	_ = e.message(method, thrift.EXCEPTION, seq, thrift.NewTApplicationException(kind, message))
	return e
}
