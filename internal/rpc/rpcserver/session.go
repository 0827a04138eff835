package rpcserver

import (
	"bufio"
	"context"
	"encoding/binary"
	"errors"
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

	"github.com/quire-mq/quire/internal/limits"
	"github.com/quire-mq/quire/internal/netserve"
	"github.com/quire-mq/quire/internal/rpc/wire"
)

// A session is the server's side of one connection.
//
// One goroutine at a time is its reader. The reader reads a request and runs the handler itself. Once the call no
// longer needs to hold its place in the order, AllowNextRequest starts the next reader, and the old one ends with its
// call. A call is thus never passed between goroutines. Replies are queued, and written by one more goroutine.
type session struct {
	server *Server
	conn   *netserve.Conn
	in     *bufio.Reader
	out    *wire.WriteQueue
	// memory bounds the cost of the connection's requests in progress.
	memory *semaphore.Weighted
	// bulkySlots holds an element for each bulky call whose reply may take memory.
	bulkySlots chan struct{}
	readers    sync.WaitGroup
	// largestFrame is the size of the largest frame so far. Only the reader uses it.
	largestFrame int
	// unanswered counts the calls that have been read, and whose replies have yet to be queued.
	unanswered atomic.Int32

	// pinged is set once the client has pinged.
	pinged atomic.Bool
	// busy is set while the reader is not waiting for input.
	busy atomic.Bool
	// holdsPartialFrame is set while the reader has reserved bytes of the server's for a frame that is not yet whole.
	holdsPartialFrame atomic.Bool
	reading, writing  stallTimer
}

func newSession(server *Server, conn *netserve.Conn) *session {
	return &session{
		server:     server,
		conn:       conn,
		in:         bufio.NewReaderSize(conn.Reader(), wire.ReadBuffer),
		out:        wire.NewWriteQueue(),
		memory:     semaphore.NewWeighted(connBytes),
		bulkySlots: make(chan struct{}, connBulkyCalls),
	}
}

// run serves the connection until ctx ends, and then until its handlers have returned and their replies are written.
func (s *session) run(ctx context.Context) {
	var writer sync.WaitGroup
	writer.Go(func() { s.out.Run(s.writeReplies, s.conn.Cancel) })
	s.startReader(ctx)
	s.monitor(ctx)

	socket := s.conn.Socket
	_ = socket.SetReadDeadline(time.Now())
	// With TLS a read may be writing, to send an alert or change keys.
	_ = socket.SetWriteDeadline(time.Now().Add(netserve.FlushTimeout))
	if errors.Is(context.Cause(ctx), netserve.Stalled) {
		_ = socket.Close()
	}
	s.readers.Wait()
	_ = socket.SetWriteDeadline(time.Now().Add(netserve.FlushTimeout))
	s.out.Close()
	writer.Wait()
}

func (s *session) startReader(ctx context.Context) {
	s.readers.Go(func() { s.serveCalls(ctx) })
}

// A reader is the state of one goroutine in serveCalls. AllowNextRequest and Park find it in the handler's context.
type reader struct {
	session *session
	// ctx is the session's, for starting the next reader.
	ctx context.Context
	// replaced is set once the next reader has been started.
	replaced bool
	// bulky is the current request, while it holds one of the session's bulky slots.
	bulky *request
}

type readerKey struct{}

// serveCalls reads and answers calls, until one of them lets another goroutine take over the reading.
func (s *session) serveCalls(ctx context.Context) {
	rd := &reader{session: s, ctx: ctx}
	callCtx := context.WithValue(ctx, readerKey{}, rd)
	for !rd.replaced {
		r, err := s.readRequest(ctx)
		if err != nil {
			s.conn.Cancel(err)
			return
		}
		s.unanswered.Add(1)
		reply, size := s.dispatch(callCtx, rd, r)
		if size <= smallFrame {
			r.reply.release()
		}
		holdsBulkySlot := rd.bulky != nil
		s.out.Put(reply, func() {
			if holdsBulkySlot {
				<-s.bulkySlots
			}
			r.release()
			s.conn.EndRequest(r.cost())
			s.memory.Release(r.cost())
			s.server.frames.put(r.frame)
		})
		s.unanswered.Add(-1)
	}
}

// readRequest reads the next request, once the connection and the server have memory for it.
func (s *session) readRequest(ctx context.Context) (*request, error) {
	prefix, err := s.readPrefix()
	if err != nil {
		return nil, err
	}
	size := int64(binary.BigEndian.Uint32(prefix[:]))
	guaranteed := size <= smallFrame && s.conn.InProgress()+size+callOverhead <= guaranteedBytes
	switch {
	case size > limits.FrameBytes:
		s.rejectFrame(prefix, fmt.Sprintf("frame of %d bytes is over the limit of %d MiB", size, limits.FrameBytes>>20))
		return nil, netserve.Oversized
	case !guaranteed && !s.conn.Authenticated():
		s.rejectFrame(prefix, "a connection may send little until it has shown a valid token")
		return nil, netserve.Unauthenticated
	}
	if err := s.memory.Acquire(ctx, size+callOverhead); err != nil {
		return nil, err
	}
	r := s.server.newRequest(s.conn)
	if !guaranteed && size <= smallFrame {
		err = r.call.grow(ctx, 1)
	}
	if err == nil {
		err = s.readFrame(ctx, r, int(size))
	}
	if err != nil {
		r.release()
		return nil, err
	}
	s.conn.BeginRequest(r.cost())
	return r, nil
}

// readPrefix waits for a frame to begin, which may take any time, and then for the rest of its length, which may not.
func (s *session) readPrefix() (prefix [wire.PrefixSize]byte, err error) {
	if err := s.peek(1); err != nil {
		return prefix, err
	}
	s.reading.start()
	defer s.reading.stop()
	err = s.read(prefix[:])
	return prefix, err
}

// readFrame reserves memory as the frame's bytes arrive, so that a false length reserves next to none. It goes by how
// much the client has sent of this frame or of its largest so far, so a steady client's frames are never copied.
func (s *session) readFrame(ctx context.Context, r *request, size int) error {
	defer s.holdsPartialFrame.Store(false)
	defer s.reading.stop()
	s.reading.start()
	if err := s.peek(min(size, smallFrame)); err != nil {
		return err
	}
	// The wait for the first reservation is no fault of the client's, and holds nothing that others need.
	s.reading.stop()
	for len(r.frame) < size {
		capacity := min(size, frameGrowth*max(smallFrame, s.largestFrame, len(r.frame)))
		if size > smallFrame {
			if err := r.reserveBytes(ctx, int64(capacity)); err != nil {
				return err
			}
			s.holdsPartialFrame.Store(true)
		}
		larger := s.server.frames.get(capacity)
		have := copy(larger, r.frame)
		s.server.frames.put(r.frame)
		r.frame = larger
		for chunk := range slices.Chunk(larger[have:], chunkBytes) {
			s.reading.start()
			if err := s.read(chunk); err != nil {
				return err
			}
		}
	}
	s.largestFrame = max(s.largestFrame, size)
	if r.bytes.amount+r.overflow.amount > 0 {
		s.server.largeFramesRead.Add(1)
	}
	return nil
}

func (s *session) read(into []byte) error {
	s.busy.Store(false)
	defer s.busy.Store(true)
	_, err := io.ReadFull(s.in, into)
	return err
}

func (s *session) peek(n int) error {
	s.busy.Store(false)
	defer s.busy.Store(true)
	_, err := s.in.Peek(n)
	return err
}

const httpRejection = "HTTP/1.0 400 Bad Request\r\nContent-Type: text/plain\r\n\r\n" +
	"This is Quire's Thrift port. Health and metrics are on the node's HTTP port.\n"

// rejectFrame explains why a frame will not be read, in the protocol that its sender most likely speaks.
func (s *session) rejectFrame(prefix [wire.PrefixSize]byte, message string) {
	reply := exception("", wire.Unsolicited, thrift.PROTOCOL_ERROR, message)
	if slices.Contains([]string{"GET ", "HEAD", "POST", "PUT "}, string(prefix[:])) {
		reply = net.Buffers{[]byte(httpRejection)}
	}
	s.out.Put(reply, nil)
	// Closing with input unread would reset the connection and lose the reply.
	_ = s.conn.Socket.SetReadDeadline(time.Now().Add(netserve.FlushTimeout / 4))
	_, _ = io.CopyN(io.Discard, s.in, int64(binary.BigEndian.Uint32(prefix[:])))
}

// dispatch runs one call and returns its reply. The size is that of a handler's reply, and 0 for the session's own.
func (s *session) dispatch(ctx context.Context, rd *reader, r *request) (reply net.Buffers, size int) {
	cfg := &s.server.cfg
	args := wire.NewDecoder(r.frame, limits.FrameElements, r)
	method, _, seq, err := args.ReadMessageBegin(ctx)
	if err != nil {
		message := "not a message in Thrift's binary protocol: " + err.Error()
		return exception("", wire.Unsolicited, thrift.PROTOCOL_ERROR, message), 0
	}
	if method == wire.PingMethod || method == wire.PeerMethod {
		s.handlePing(ctx, method, args)
		return pong(seq), 0
	}
	if err := s.conn.AcquireSlot(); err != nil {
		return exception(method, seq, s.refusalType(), err.Error()), 0
	}
	handler, ok := cfg.Processor.ProcessorMap()[method]
	if !ok {
		message := fmt.Sprintf("this node has no call %.64q; is the address that of another kind of node?", method)
		return exception(method, seq, thrift.UNKNOWN_METHOD, message), 0
	}
	bulky := slices.Contains(cfg.Bulky, method)
	if bulky || !slices.Contains(cfg.Ordered, method) {
		rd.allowNext()
	}
	if bulky && !rd.acquireBulkySlot(ctx, r) {
		return exception(method, seq, thrift.INTERNAL_ERROR, "the connection is closing"), 0
	}

	defer func() {
		if p := recover(); p != nil {
			cfg.Logger.Error("call panicked", "method", method, "panic", p, "stack", string(debug.Stack()))
			reply = exception(method, seq, thrift.INTERNAL_ERROR, "internal error in "+method)
		}
	}()
	out := wire.NewEncoder()
	// Generated code encodes whatever goes wrong into the reply.
	_, _ = handler.Process(withBearer(ctx, args), seq, args, out)
	return out.Frame()
}

// handlePing takes in what a caller says of itself. With TLS, only a certificate makes a node.
func (s *session) handlePing(ctx context.Context, method string, args *wire.Decoder) {
	if method == wire.PeerMethod && s.server.cfg.TLS == nil {
		s.conn.MarkPeer()
	} else if !s.pinged.Swap(true) {
		var hello wire.Hello
		_ = hello.Read(ctx, args) // Without an id, the connection stands alone.
		s.conn.SetClient(hello.ClientID, hello.Control)
	}
}

// refusalType returns the type of the exception for a connection that has no slot. TooManyConnections promises the
// client that none of its unanswered calls has run. A call that began before the connection was authenticated may still
// be running, so that type is used only if the refused call is the only unanswered one.
func (s *session) refusalType() int32 {
	if s.unanswered.Load() > 1 {
		return thrift.INTERNAL_ERROR
	}
	return wire.TooManyConnections
}

// AllowNextRequest lets the connection go on to its next request. An ordered handler calls it, from its own goroutine,
// once its work is queued. Elsewhere, and the second time, it does nothing.
func AllowNextRequest(ctx context.Context) {
	if rd, ok := ctx.Value(readerKey{}).(*reader); ok {
		rd.allowNext()
	}
}

func (rd *reader) allowNext() {
	if !rd.replaced {
		rd.replaced = true
		rd.session.startReader(rd.ctx)
	}
}

// Park gives up a bulky call's slot (see Config.Bulky) while wait runs, so that an idle long poll keeps no other call
// waiting. The handler calls it from its own goroutine, and must hold no large reply meanwhile.
func Park(ctx context.Context, wait func()) {
	if rd, ok := ctx.Value(readerKey{}).(*reader); ok && rd.bulky != nil {
		r := rd.bulky
		<-rd.session.bulkySlots
		rd.bulky = nil
		r.reply.release()
		defer rd.acquireBulkySlot(ctx, r)
	}
	wait()
}

// acquireBulkySlot waits for one of the connection's slots, and then for one of the server's. It gives up when ctx
// ends, since the reply will then not be kept.
func (rd *reader) acquireBulkySlot(ctx context.Context, r *request) bool {
	select {
	case rd.session.bulkySlots <- struct{}{}:
		rd.bulky = r
		return r.reply.grow(ctx, 1) == nil
	case <-ctx.Done():
		return false
	}
}

// writeReplies writes to a client a chunk at a time, so that a slow one can be told from a stalled one.
func (s *session) writeReplies(parts net.Buffers) error {
	if s.conn.IsPeer() {
		return wire.WriteBuffers(s.conn.Socket, parts)
	}
	defer s.writing.stop()
	for len(parts) > 0 {
		var chunk net.Buffers
		chunk, parts = splitBuffers(parts, chunkBytes)
		s.writing.start()
		if err := wire.WriteBuffers(s.conn.Socket, chunk); err != nil {
			return err
		}
	}
	return nil
}

// splitBuffers splits parts after size bytes. It may modify the list.
func splitBuffers(parts net.Buffers, size int) (before, after net.Buffers) {
	for i, part := range parts {
		if len(part) > size {
			parts[i] = part[size:]
			return append(parts[:i:i], part[:size]), parts[i:]
		}
		size -= len(part)
	}
	return parts, nil
}

func pong(seq int32) net.Buffers {
	frame, _, _ := wire.Encode(wire.PingMethod, thrift.REPLY, seq, wire.Empty{})
	return frame
}

func exception(method string, seq, kind int32, message string) net.Buffers {
	frame, _, _ := wire.Encode(method, thrift.EXCEPTION, seq, thrift.NewTApplicationException(kind, message))
	return frame
}
