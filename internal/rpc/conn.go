package rpc

import (
	"bufio"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/apache/thrift/lib/go/thrift"

	"github.com/quire-mq/quire/internal/backoff"
	"github.com/quire-mq/quire/internal/limits"
	"github.com/quire-mq/quire/internal/rpc/wire"
)

var (
	// ErrNotSent matches the error of a call that certainly did not reach its server. After any other error from a
	// Conn, the call may or may not have taken effect.
	ErrNotSent = errors.New("not sent")
	// ErrNeedsTLS matches the error of a call that was made without TLS to a port that needs it.
	ErrNeedsTLS = wire.ErrNeedsTLS
)

type notSent struct{ error }

func (e notSent) Is(target error) bool { return target == ErrNotSent }
func (e notSent) Unwrap() error        { return e.error }

// maxReply leaves room for a full copy of a large cluster's metadata. If the server speaks a text protocol, its first
// four bytes decode to a larger size, and so are refused.
const maxReply = 512 << 20

// A Conn is one connection to a server, safe for concurrent use. Calls are sent in the order they are made. After its
// first fault it fails every call, so a call is never sent unless all the earlier ones were.
//
// A call is encoded and queued by send, on its caller's goroutine. The connection's writer goroutine writes it, and its
// reader goroutine, in readReplies, hands the reply to the call's callback.
//
// Large binary fields of a call's arguments are not copied, and may be written after the call has been abandoned, so
// never modify them. The binary fields of its result belong to the caller.
type Conn struct {
	addr   string
	out    *wire.WriteQueue
	cancel context.CancelCauseFunc
	// received is set when bytes arrive, and cleared by keepAlive.
	received atomic.Bool
	// isNode is set if the caller is one of the cluster's nodes.
	isNode bool

	mu      sync.Mutex
	seq     int32
	pending map[int32]call
	// unanswered counts the replies to come, for abandoned calls too.
	unanswered int
	// held is true if a keepalive has come since the latest call was sent.
	held bool
	err  error
}

type call struct {
	result thrift.TStruct
	done   func(error)
	// held may be nil.
	held func()
}

// Call implements thrift.TClient. Generated clients are not safe to share, so make one around the Conn for each call.
func (c *Conn) Call(ctx context.Context, method string, args, result thrift.TStruct) (thrift.ResponseMeta, error) {
	if err := ctx.Err(); err != nil {
		return thrift.ResponseMeta{}, notSent{err}
	}
	done := make(chan error, 1)
	seq := c.send(method, args, nil, call{result: result, done: func(err error) { done <- err }})
	select {
	case err := <-done:
		return thrift.ResponseMeta{}, err
	case <-ctx.Done():
		if _, abandoned := c.takePending(seq); abandoned {
			return thrift.ResponseMeta{}, fmt.Errorf("no answer from %s: %w", c.addr, ctx.Err())
		}
		return thrift.ResponseMeta{}, <-done
	}
}

// Go sends a call without waiting. It calls done exactly once, with result filled in unless the error is set. A
// declared exception is part of the result. done may run before Go returns, and holds up the connection while it runs.
func (c *Conn) Go(method string, args, result thrift.TStruct, done func(error)) {
	c.send(method, args, nil, call{result: result, done: done})
}

// GoWithWritten is like Go, and also calls written once the arguments may be modified again. If the call is never sent,
// written may never be called.
func (c *Conn) GoWithWritten(method string, args, result thrift.TStruct, written func(), done func(error)) {
	c.send(method, args, written, call{result: result, done: done})
}

// KeepaliveInterval is the longest time between two calls of GoPoll's held, while all is well.
const KeepaliveInterval = wire.KeepaliveInterval

// GoPoll is Go for a long poll. A server with nothing to return may hold the poll beyond its wait, until there is
// something or the connection carries another call. held is then called when the wait ends, and in each
// KeepaliveInterval. It holds up the connection while it runs.
func (c *Conn) GoPoll(method string, args, result thrift.TStruct, held func(), done func(error)) {
	c.send(method, args, nil, call{result, done, held})
}

// EndHold makes the server answer the polls that have been sent once their waits are over.
func (c *Conn) EndHold() { c.notify(wire.PingMethod, wire.Empty{}) }

// notify sends a call and ignores its outcome.
func (c *Conn) notify(method string, args thrift.TStruct) {
	c.Go(method, args, wire.Empty{}, func(error) {})
}

// Abort closes the connection, and fails its calls with the given reason.
func (c *Conn) Abort(reason error) {
	c.mu.Lock()
	if c.err == nil {
		c.err = reason
	}
	c.mu.Unlock()
	c.cancel(reason)
}

// Failed reports whether the connection has had a fault, and so fails every call.
func (c *Conn) Failed() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.err != nil
}

// send queues a call, and returns its sequence id.
func (c *Conn) send(method string, args thrift.TStruct, written func(), call call) int32 {
	c.mu.Lock()
	c.seq = max(c.seq+1, wire.Unsolicited+1)
	seq := c.seq
	c.mu.Unlock()

	frame, size, err := wire.Encode(method, thrift.CALL, seq, args)
	if size > limits.FrameBytes {
		err = fmt.Errorf("request of %d bytes is over the frame limit of %d MiB", size, limits.FrameBytes>>20)
	}
	c.mu.Lock()
	if err == nil {
		err = c.err
	}
	if err == nil {
		c.pending[seq] = call
		c.unanswered++
		c.held = false
		c.out.Put(frame, written)
	}
	c.mu.Unlock()
	if err != nil {
		call.done(notSent{err})
	}
	return seq
}

func (c *Conn) takePending(seq int32) (call, bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	call, ok := c.pending[seq]
	delete(c.pending, seq)
	return call, ok
}

// run dials, carries calls until ctx ends, and then fails those that are left.
func (c *Conn) run(ctx context.Context, dial DialFunc, silence time.Duration) {
	dialCtx, cancel := context.WithTimeout(ctx, silence)
	conn, err := dial(dialCtx, "tcp", c.addr)
	cancel()
	if err != nil {
		c.failPending(notSent{fmt.Errorf("cannot reach %s: %w", c.addr, rootCause(err))})
		return
	}
	lost := func(err error) { c.Abort(fmt.Errorf("connection to %s lost: %w", c.addr, rootCause(err))) }
	var wg sync.WaitGroup
	wg.Go(func() { c.out.Run(func(parts net.Buffers) error { return wire.WriteBuffers(conn, parts) }, lost) })
	wg.Go(func() { lost(c.readReplies(conn)) })
	c.keepAlive(ctx, silence)
	_ = conn.Close()
	c.out.Close()
	wg.Wait()
	c.failPending(context.Cause(ctx))
}

func (c *Conn) readReplies(conn net.Conn) error {
	in := bufio.NewReaderSize(activityReader{conn, &c.received}, wire.ReadBuffer)
	for {
		var prefix [wire.PrefixSize]byte
		if _, err := io.ReadFull(in, prefix[:]); err != nil {
			return err
		}
		size := binary.BigEndian.Uint32(prefix[:])
		if size > maxReply {
			return errors.New("it does not speak Thrift")
		}
		frame := make([]byte, size)
		if _, err := io.ReadFull(in, frame); err != nil {
			return err
		}
		if err := c.deliver(frame); err != nil {
			return err
		}
	}
}

// deliver completes the call that a frame answers. An error ends the connection.
func (c *Conn) deliver(frame []byte) error {
	ctx := context.Background()
	reply := wire.NewDecoder(frame, len(frame), nil)
	_, kind, seq, err := reply.ReadMessageBegin(ctx)
	if err != nil {
		return err
	}
	if kind == wire.Keepalive {
		c.deliverKeepalive(seq)
		return nil
	}
	if seq != wire.Unsolicited {
		c.mu.Lock()
		c.unanswered--
		c.mu.Unlock()
	}
	if kind == thrift.EXCEPTION {
		return c.deliverException(ctx, seq, reply)
	}
	if call, ok := c.takePending(seq); ok {
		call.done(call.result.Read(ctx, reply))
	}
	return nil
}

func (c *Conn) deliverKeepalive(seq int32) {
	c.mu.Lock()
	c.held = true
	held := c.pending[seq].held
	c.mu.Unlock()
	if held != nil {
		held()
	}
}

func (c *Conn) deliverException(ctx context.Context, seq int32, reply *wire.Decoder) error {
	exception := thrift.NewTApplicationException(thrift.UNKNOWN_APPLICATION_EXCEPTION, "")
	reason := exception.Read(ctx, reply)
	if reason == nil {
		reason = exception
	}
	// An exception that answers no call is the server's reason for hanging up.
	if seq == wire.Unsolicited {
		if exception.TypeId() == thrift.INVALID_PROTOCOL {
			c.Abort(notSent{fmt.Errorf("%s: %w", c.addr, wire.NeedsTLS(c.isNode))})
		}
		return reason
	}
	err := fmt.Errorf("%s: %w", c.addr, reason)
	if exception.TypeId() == wire.TooManyConnections {
		// The server has run none of the calls that it has yet to answer, and will run no more.
		c.Abort(notSent{err})
		return err
	}
	if call, ok := c.takePending(seq); ok {
		call.done(err)
	}
	return nil
}

// keepAlive pings the server if it owes replies and is silent, and aborts the connection if it ignores the ping too. It
// counts ticks, not time, so that a pause of this process does not look like the server's silence.
func (c *Conn) keepAlive(ctx context.Context, silence time.Duration) {
	const maxQuietTicks = 4
	for quietTicks := 0; backoff.Sleep(ctx, backoff.UntilTick(silence/maxQuietTicks)); {
		c.mu.Lock()
		unanswered, pingTick := c.unanswered, 1
		if c.held {
			// A keepalive may take longer than a tick, and a ping would end the hold.
			pingTick = 2
		}
		c.mu.Unlock()
		quietTicks++
		if c.received.Swap(false) || unanswered == 0 {
			quietTicks = 0
		}
		switch quietTicks {
		case pingTick:
			c.notify(wire.PingMethod, wire.Empty{})
		case maxQuietTicks:
			c.Abort(fmt.Errorf("%s has been silent for %v", c.addr, silence))
		}
	}
}

func (c *Conn) failPending(err error) {
	c.Abort(err)
	c.mu.Lock()
	pending := c.pending
	c.pending = nil
	c.mu.Unlock()
	for _, call := range pending {
		call.done(err)
	}
}

// An activityReader notes that bytes have arrived, so that a large reply on a slow link does not look like silence.
type activityReader struct {
	io.Reader
	received *atomic.Bool
}

func (r activityReader) Read(p []byte) (int, error) {
	n, err := r.Reader.Read(p)
	r.received.Store(true)
	return n, err
}

// rootCause strips what package net repeats of the operation and its addresses.
func rootCause(err error) error {
	for errors.Unwrap(err) != nil {
		err = errors.Unwrap(err)
	}
	return err
}
