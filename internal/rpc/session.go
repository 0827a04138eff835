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
	"sync/atomic"
	"time"

	"github.com/apache/thrift/lib/go/thrift"
	"golang.org/x/sync/semaphore"

	"github.com/quire-mq/quire/internal/backoff"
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
	// stock one, also sends a reply that nobody asked for at each busyInterval in
	// which it is too busy to read. Thus pushing back is not taken for silence.
	pingMethod   = "ping"
	unasked      = 0
	busyInterval = 500 * time.Millisecond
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
	// bulky holds a token for each bulky call whose reply may take memory.
	bulky chan struct{}
	end   context.CancelFunc
	calls sync.WaitGroup
	// pinged is set for good. busy is set while the reader is not waiting for input.
	pinged, busy atomic.Bool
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
		bulky:  make(chan struct{}, bulkyCalls),
		end:    end,
	}
	var writer sync.WaitGroup
	writer.Go(func() { s.out.drain(conn, func(error) { end() }) })
	s.calls.Go(func() { s.read(ctx) })

	s.showLife(ctx)
	_ = conn.SetReadDeadline(time.Now())
	s.calls.Wait()
	_ = conn.SetWriteDeadline(time.Now().Add(flushTime))
	s.out.close()
	writer.Wait()
	_ = conn.Close()
}

// showLife returns when ctx ends.
func (s *session) showLife(ctx context.Context) {
	// One at a time, so that they do not pile up for a client that reads nothing.
	var queued atomic.Bool
	for backoff.Sleep(ctx, backoff.UntilBeat(busyInterval)) {
		if s.pinged.Load() && s.busy.Load() && !queued.Swap(true) {
			frame, _ := pong(unasked).frame()
			s.out.put(frame, func() { queued.Store(false) })
		}
	}
}

func pong(seq int32) *encoder {
	e := newEncoder()
	_ = e.message(pingMethod, thrift.REPLY, seq, empty{})
	return e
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
		reply, _ := s.handle(callCtx, t, frame).frame()
		bulky := t.bulky
		s.out.put(reply, func() {
			if bulky != nil {
				<-bulky
			}
			s.room.Release(int64(len(frame) + callOverhead))
			s.server.frames.put(frame)
		})
	}
}

// next reads a frame, once there is room for it.
func (s *session) next(ctx context.Context) ([]byte, error) {
	var prefix [prefixSize]byte
	if err := s.receive(prefix[:]); err != nil {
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
	return frame, s.receive(frame)
}

func (s *session) receive(into []byte) error {
	s.busy.Store(false)
	defer s.busy.Store(true)
	_, err := io.ReadFull(s.in, into)
	return err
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
func (s *session) handle(ctx context.Context, t *turn, frame []byte) (reply *encoder) {
	request := newDecoder(frame, limits.FrameElements)
	method, _, seq, err := request.ReadMessageBegin(ctx)
	if err != nil {
		return exception("", 0, thrift.PROTOCOL_ERROR, "not a message in Thrift's binary protocol: "+err.Error())
	}
	if method == pingMethod {
		s.pinged.Store(true)
		return pong(seq)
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
		t.takeToken(ctx, s.bulky)
	}

	defer func() {
		if r := recover(); r != nil {
			s.server.cfg.Logger.Error("call panicked", "method", method, "panic", r, "stack", string(debug.Stack()))
			reply = exception(method, seq, thrift.INTERNAL_ERROR, "internal error in "+method)
		}
	}()
	reply = newEncoder()
	// Generated code encodes whatever goes wrong into the reply.
	_, _ = handler.Process(ctx, seq, request, reply)
	return reply
}

func exception(method string, seq, kind int32, message string) *encoder {
	e := newEncoder()
	_ = e.message(method, thrift.EXCEPTION, seq, thrift.NewTApplicationException(kind, message))
	return e
}
