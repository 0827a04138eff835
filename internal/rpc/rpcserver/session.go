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
// call. A call is thus never passed between goroutines. Replies are queued, and written by the goroutine in run.
type session struct {
	server *Server
	conn   *netserve.Conn
	in     *bufio.Reader
	out    *wire.WriteQueue
	// memory bounds the cost of the connection's requests in progress.
	memory *semaphore.Weighted
	// bulkySlots holds an element for each bulky call whose reply may take memory.
	bulkySlots chan struct{}
	// replyTurn is held by the one call that waits for the server's quota of replies.
	replyTurn *semaphore.Weighted
	// lastReply is the size of the latest bulky call's reply.
	lastReply atomic.Int64
	// peerQuotas is set at a node's first request. Only the reader uses it.
	peerQuotas *quotas
	readers    sync.WaitGroup
	// largestFrame is the size of the largest frame so far. Only the reader uses it.
	largestFrame int
	// allowsHolds is set if the client has said so. Only the reader uses it.
	allowsHolds bool
	holder      holder
	// other is set if the first frame was not Thrift's. Only the reader uses these.
	other Protocol
	begun bool
	// lastQueued is closed once the latest reply in the other protocol has been queued.
	lastQueued chan struct{}
	// unanswered counts the calls that have been read, and whose replies have yet to be queued.
	unanswered atomic.Int32

	// pinged is set once the client has pinged.
	pinged atomic.Bool
	// pongQueued lets only one unsolicited reply be queued, so that they do not pile up for a client that reads nothing.
	pongQueued atomic.Bool
	// busy is set while the reader is not waiting for input.
	busy atomic.Bool
	// holdsPartialFrame is set while the reader has reserved bytes of the server's for a frame that is not yet whole.
	holdsPartialFrame atomic.Bool
	reading, writing  stallTimer
	// waiting runs while a call that Waits holds some of what all clients share.
	waiting stallTimer
	checks  checks
}

// firstReadBuffer is the size of a session's read buffer, until its client sends more than that at a time.
const firstReadBuffer = 512

func newSession(server *Server, conn *netserve.Conn) *session {
	return &session{
		server:     server,
		conn:       conn,
		in:         bufio.NewReaderSize(conn.Reader(), firstReadBuffer),
		out:        wire.NewWriteQueue(),
		memory:     semaphore.NewWeighted(connBytes),
		bulkySlots: make(chan struct{}, connBulkyCalls),
		replyTurn:  semaphore.NewWeighted(1),
		checks:     checks{lastActive: conn.LastActive()},
	}
}

// run serves the connection until ctx ends, and then until its handlers have returned and their replies are written.
func (s *session) run(ctx context.Context) {
	s.server.addSession(s)
	s.startReader(ctx)
	context.AfterFunc(ctx, func() { s.end(context.Cause(ctx)) })
	s.out.Run(s.writeReplies, s.conn.Cancel)
}

// end stops the reading, waits for the handlers, and then lets run return.
func (s *session) end(cause error) {
	s.server.removeSession(s)
	socket := s.conn.Socket
	_ = socket.SetReadDeadline(time.Now())
	// With TLS a read may be writing, to send an alert or change keys.
	_ = socket.SetWriteDeadline(time.Now().Add(netserve.FlushTimeout))
	if errors.Is(cause, netserve.Stalled) {
		_ = socket.Close()
	}
	s.readers.Wait()
	_ = socket.SetWriteDeadline(time.Now().Add(netserve.FlushTimeout))
	s.out.Close()
}

func (s *session) startReader(ctx context.Context) {
	s.readers.Go(func() { s.serveCalls(ctx) })
}

// A reader is the state of one goroutine in serveCalls. AllowNextRequest, Park and Hold find it in the
// handler's context.
type reader struct {
	session *session
	// ctx is the session's, for starting the next reader.
	ctx context.Context
	// replaced is set once the next reader has been started.
	replaced bool
	// request is the one that is being served. bulky is set while it holds one of the session's bulky slots.
	request *request
	bulky   bool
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
		rd.request = r
		if !s.begun && s.server.cfg.Other != nil {
			s.other = s.server.cfg.Other(r.frame, s.conn.Socket.RemoteAddr())
		}
		s.begun = true
		dispatch := s.dispatch
		if s.other != nil {
			dispatch = s.dispatchOther
		}
		reply, size := dispatch(callCtx, rd, r)
		s.holder.answered(rd)
		rd.request = nil // The frame must not stay in memory while the connection is idle.
		r.trimReply(size)
		holdsBulkySlot := rd.bulky
		rd.bulky = false
		if holdsBulkySlot {
			s.lastReply.Store(int64(size))
		}
		s.out.Put(reply, func() {
			if holdsBulkySlot {
				<-s.bulkySlots
			}
			r.release()
			s.conn.EndRequest(r.cost())
			s.releaseMemory(r)
			s.server.frames.put(r.frame)
		})
		if r.queued != nil {
			close(r.queued)
		}
		s.unanswered.Add(-1)
	}
}

// releaseMemory gives back a request's share of the connection's memory. The second time it does nothing.
func (s *session) releaseMemory(r *request) {
	if !r.memoryReleased {
		r.memoryReleased = true
		s.memory.Release(r.cost())
	}
}

// readRequest reads the next request, once the connection and the server have memory for it.
func (s *session) readRequest(ctx context.Context) (*request, error) {
	prefix, err := s.readPrefix()
	if err != nil {
		return nil, err
	}
	size := int64(binary.BigEndian.Uint32(prefix[:]))
	// Each connection may have a few small requests in progress without a token, and without using the shared limits.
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
	s.growReadBuffer(int(size))
	r := s.newRequest()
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

// growReadBuffer makes room for a frame, or for several if they arrive together. The new buffer reads from the old one,
// which gives up what it has and is bypassed from then on.
func (s *session) growReadBuffer(frameSize int) {
	if wanted := 2 * max(frameSize, s.in.Buffered()); wanted > s.in.Size() {
		s.in = bufio.NewReaderSize(s.in, min(2*wanted, wire.ReadBuffer))
	}
}

// readFrame reserves memory as the frame's bytes arrive, so that a false length reserves next to none. Each
// reservation is a multiple of the bytes received of this frame, or of the connection's largest earlier frame if that
// is more. So if a client's frames are of similar size, each gets its whole buffer at once and is never copied.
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
	if !r.peer && r.bytes.amount+r.overflow.amount > 0 {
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
	if s.other != nil {
		return // Only Thrift can say why.
	}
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
	// A held call must have nothing that other connections may be waiting for.
	if s.allowsHolds && len(r.frame) <= smallFrame && r.call.amount == 0 {
		s.holder.setLatest(rd, seq)
	} else {
		s.holder.setLatest(nil, 0)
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
	if bulky && !rd.acquireBulkySlot(ctx, s.expectedReply()) {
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
		s.allowsHolds = hello.AllowsHolds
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
// waiting. The handler calls it from its own goroutine, and should build its reply only afterwards. A lease call parks
// too, but takes its jobs during the wait, so only the queue's limit on leased messages bounds their memory.
//
// A node's call also gives up its request's memory, since all the calls that the node forwards share one connection.
// That node goes on counting its client's request.
func Park(ctx context.Context, wait func()) {
	rd, ok := ctx.Value(readerKey{}).(*reader)
	if ok && rd.request.peer {
		rd.request.bytes.release()
		rd.request.overflow.release()
		rd.session.releaseMemory(rd.request)
	}
	if ok && rd.bulky {
		reserved := max(rd.request.reply.amount, ReplyShare)
		<-rd.session.bulkySlots
		rd.bulky = false
		rd.request.releaseReply()
		defer rd.acquireBulkySlot(ctx, reserved)
	}
	wait()
}

// acquireBulkySlot waits for one of the connection's slots, and then for size bytes of the server's. It gives up when
// ctx ends, since the reply will then not be kept.
func (rd *reader) acquireBulkySlot(ctx context.Context, size int64) bool {
	select {
	case rd.session.bulkySlots <- struct{}{}:
		rd.bulky = true
		return rd.reserveReply(ctx, size) == nil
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
