package rpc

import (
	"context"
	"encoding/binary"
	"fmt"
	"io"
	"net"
	"slices"
	"sync"
	"time"

	"github.com/apache/thrift/lib/go/thrift"

	"github.com/quire-mq/quire/internal/limits"
)

// growth is how many times what it has sent of a frame a client is given room for.
const growth = 4

// A request is a frame, and what has been borrowed for it.
type request struct {
	frame                                   []byte
	bytes, overdraft, call, reply, elements loan
}

func (r *request) cost() int64 { return int64(len(r.frame) + callOverhead) }

func (r *request) repay() {
	for _, l := range [...]*loan{&r.bytes, &r.overdraft, &r.call, &r.reply, &r.elements} {
		l.repay()
	}
}

// makeRoom waits until the frame may be of some size. One that already has room
// takes the overdraft instead, if that comes first.
func (r *request) makeRoom(ctx context.Context, size int64) error {
	if r.overdraft.amount > 0 || r.bytes.tryRaise(size) {
		return nil
	}
	if r.bytes.amount == 0 {
		return r.bytes.raise(ctx, size)
	}
	either, stop := context.WithCancel(ctx)
	var other sync.WaitGroup
	other.Go(func() {
		defer stop()
		_ = r.overdraft.raise(either, 1)
	})
	err := r.bytes.raise(either, size)
	stop()
	other.Wait()
	if r.overdraft.amount == 0 {
		return err
	}
	r.bytes.repay()
	return nil
}

// next reads a request, once there is room for it.
func (s *session) next(ctx context.Context) (*request, error) {
	if err := s.peek(1); err != nil {
		return nil, err
	}
	var prefix [prefixSize]byte
	if err := s.receive(prefix[:]); err != nil {
		return nil, err
	}
	size := int64(binary.BigEndian.Uint32(prefix[:]))
	beyond := size > smallFrame || s.held.Load()+size+callOverhead > allowance
	switch {
	case size > limits.FrameBytes:
		return nil, s.refuse(prefix, oversized, fmt.Sprintf("frame of %d bytes is over the limit of %d MiB", size, limits.FrameBytes>>20))
	case beyond && s.stranger():
		return nil, s.refuse(prefix, unadmitted, "a connection may send little until it has shown a valid token")
	}
	if err := s.room.Acquire(ctx, size+callOverhead); err != nil {
		return nil, err
	}
	r := new(request)
	b := s.server.budgets
	if s.stranger() {
		b = s.server.strangers
	}
	if !s.peer.Load() {
		r.bytes.from, r.call.from, r.reply.from, r.elements.from = b.bytes, b.calls, b.replies, b.elements
		r.overdraft.from = b.overdraft
	}
	var err error
	if beyond && size <= smallFrame {
		err = r.call.raise(ctx, 1)
	}
	if err == nil {
		err = s.fill(ctx, r, int(size))
	}
	if err != nil {
		r.repay()
		return nil, err
	}
	s.held.Add(r.cost())
	return r, nil
}

// fill reads a request's frame. A size is only a claim, so room is given by what the
// client has sent, of this frame or of its largest. A steady one thus costs no copying.
func (s *session) fill(ctx context.Context, r *request, size int) error {
	defer s.borrowing.Store(false)
	defer s.arrival.end()
	s.arrival.begin()
	if err := s.peek(min(size, smallFrame)); err != nil {
		return err
	}
	// To wait for room with none in hand is no fault of the client's.
	s.arrival.end()
	for len(r.frame) < size {
		room := min(size, growth*max(smallFrame, s.largest, len(r.frame)))
		if size > smallFrame {
			if err := r.makeRoom(ctx, int64(room)); err != nil {
				return err
			}
			s.borrowing.Store(true)
		}
		larger := s.server.frames.get(room)
		have := copy(larger, r.frame)
		s.server.frames.put(r.frame)
		r.frame = larger
		for part := range slices.Chunk(larger[have:], stride) {
			s.arrival.begin()
			if err := s.read(part); err != nil {
				return err
			}
		}
	}
	if s.largest = max(s.largest, size); r.bytes.amount+r.overdraft.amount > 0 {
		s.server.filled.Add(1)
	}
	return nil
}

// receive reads the rest of something that has begun to arrive.
func (s *session) receive(into []byte) error {
	s.arrival.begin()
	defer s.arrival.end()
	return s.read(into)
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

const httpRefusal = "HTTP/1.0 400 Bad Request\r\nContent-Type: text/plain\r\n\r\n" +
	"This is Quire's Thrift port. Health and metrics are on the node's HTTP port.\n"

// refuse explains, in the terms that the sender will most likely understand, why a
// frame will not be read.
func (s *session) refuse(prefix [prefixSize]byte, reason dismissal, message string) error {
	reply := net.Buffers{[]byte(httpRefusal)}
	if !slices.Contains([]string{"GET ", "HEAD", "POST", "PUT "}, string(prefix[:])) {
		reply, _ = exception("", unasked, thrift.PROTOCOL_ERROR, message).frame()
	}
	s.out.put(reply, nil)
	// Closing with input unread would reset the connection and lose the reply.
	_ = s.conn.SetReadDeadline(time.Now().Add(flushTime / 4))
	_, _ = io.CopyN(io.Discard, s.in, int64(binary.BigEndian.Uint32(prefix[:])))
	return reason
}
