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
)

// ErrNotSent matches the error of a call that certainly did not reach its peer.
// After any other error from a Conn, the call may or may not have taken effect.
var ErrNotSent = errors.New("not sent")

type notSent struct{ error }

func (e notSent) Is(target error) bool { return target == ErrNotSent }
func (e notSent) Unwrap() error        { return e.error }

// maxReply leaves room for a full copy of a large cluster's metadata. Read as a
// size, the first bytes of any text protocol are above it.
const maxReply = 512 << 20

// A Conn is one connection to a server, safe for concurrent use. Calls are sent
// in the order they are made. After its first fault it fails every call, so a
// call is never sent unless all the earlier ones were.
//
// Large binary fields of a call's arguments are written from where they lie,
// possibly after the call has been abandoned: never modify them. Those of its
// result belong to the caller.
type Conn struct {
	addr  string
	out   *outbox
	fail  context.CancelCauseFunc
	heard atomic.Bool
	// node is set if the caller is one.
	node bool

	mu      sync.Mutex
	seq     int32
	pending map[int32]call
	// owed counts the replies to come, for abandoned calls too.
	owed int
	err  error
}

type call struct {
	result thrift.TStruct
	done   func(error)
}

// Go sends a call without waiting. It calls done exactly once, with result
// filled in unless the error is set. done may run before Go returns, and holds
// up the connection while it runs. A declared exception is part of the result.
func (c *Conn) Go(method string, args, result thrift.TStruct, done func(error)) {
	c.start(method, args, nil, call{result, done})
}

// Lend is Go, but calls written once the arguments may be modified again. If the
// call is never sent, it may never be called.
func (c *Conn) Lend(method string, args, result thrift.TStruct, written func(), done func(error)) {
	c.start(method, args, written, call{result, done})
}

// Call implements thrift.TClient. Generated clients are not safe to share, so
// make one around the Conn for each call.
func (c *Conn) Call(ctx context.Context, method string, args, result thrift.TStruct) (thrift.ResponseMeta, error) {
	if err := ctx.Err(); err != nil {
		return thrift.ResponseMeta{}, notSent{err}
	}
	done := make(chan error, 1)
	seq := c.start(method, args, nil, call{result, func(err error) { done <- err }})
	select {
	case err := <-done:
		return thrift.ResponseMeta{}, err
	case <-ctx.Done():
		if _, abandoned := c.take(seq); abandoned {
			return thrift.ResponseMeta{}, fmt.Errorf("no answer from %s: %w", c.addr, ctx.Err())
		}
		return thrift.ResponseMeta{}, <-done
	}
}

// Abort closes the connection, and fails its calls with the given reason.
func (c *Conn) Abort(reason error) {
	c.mu.Lock()
	if c.err == nil {
		c.err = reason
	}
	c.mu.Unlock()
	c.fail(reason)
}

func (c *Conn) ping(args thrift.TStruct) { c.Go(pingMethod, args, empty{}, func(error) {}) }

func (c *Conn) broken() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.err != nil
}

func (c *Conn) start(method string, args thrift.TStruct, written func(), call call) int32 {
	c.mu.Lock()
	c.seq = max(c.seq+1, unasked+1)
	seq := c.seq
	c.mu.Unlock()

	e := newEncoder()
	err := e.message(method, thrift.CALL, seq, args)
	frame, size := e.frame()
	if size > limits.FrameBytes {
		err = fmt.Errorf("request of %d bytes is over the frame limit of %d MiB", size, limits.FrameBytes>>20)
	}
	c.mu.Lock()
	if err == nil {
		err = c.err
	}
	if err == nil {
		c.pending[seq] = call
		c.owed++
		c.out.put(frame, written)
	}
	c.mu.Unlock()
	if err != nil {
		call.done(notSent{err})
	}
	return seq
}

func (c *Conn) take(seq int32) (call, bool) {
	c.mu.Lock()
	defer c.mu.Unlock()
	call, ok := c.pending[seq]
	delete(c.pending, seq)
	return call, ok
}

// run dials, carries calls until ctx ends, and then fails those left.
func (c *Conn) run(ctx context.Context, dial DialFunc, silence time.Duration) {
	dialCtx, cancel := context.WithTimeout(ctx, silence)
	conn, err := dial(dialCtx, "tcp", c.addr)
	cancel()
	if err != nil {
		c.finish(notSent{fmt.Errorf("cannot reach %s: %w", c.addr, rootCause(err))})
		return
	}
	lost := func(err error) { c.Abort(fmt.Errorf("connection to %s lost: %w", c.addr, rootCause(err))) }
	var wg sync.WaitGroup
	wg.Go(func() { c.out.drain(func(parts net.Buffers) error { return writeBuffers(conn, parts) }, lost) })
	wg.Go(func() { lost(c.read(conn)) })
	c.watch(ctx, silence)
	_ = conn.Close()
	c.out.close()
	wg.Wait()
	c.finish(context.Cause(ctx))
}

func (c *Conn) finish(err error) {
	c.Abort(err)
	c.mu.Lock()
	pending := c.pending
	c.pending = nil
	c.mu.Unlock()
	for _, call := range pending {
		call.done(err)
	}
}

// watch pings a peer that owes replies and sends nothing, and gives up on one
// that ignores that too. It counts ticks, not time, so that a pause of this
// process is not blamed on the peer.
func (c *Conn) watch(ctx context.Context, silence time.Duration) {
	const patience = 4
	for quiet := 0; backoff.Sleep(ctx, backoff.UntilTick(silence/patience)); {
		c.mu.Lock()
		owed := c.owed
		c.mu.Unlock()
		if quiet++; c.heard.Swap(false) || owed == 0 {
			quiet = 0
		}
		switch quiet {
		case 1:
			c.ping(empty{})
		case patience:
			c.Abort(fmt.Errorf("%s has been silent for %v", c.addr, silence))
		}
	}
}

func (c *Conn) read(conn net.Conn) error {
	in := bufio.NewReaderSize(listener{conn, &c.heard}, readBuffer)
	for {
		var prefix [prefixSize]byte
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

func (c *Conn) deliver(frame []byte) error {
	ctx := context.Background()
	reply := newDecoder(frame, len(frame))
	_, kind, seq, err := reply.ReadMessageBegin(ctx)
	if err == nil && seq == unasked && kind == thrift.EXCEPTION {
		return c.farewell(readException(ctx, reply))
	}
	if err != nil || seq == unasked {
		return err
	}
	c.mu.Lock()
	c.owed--
	c.mu.Unlock()
	if kind == thrift.EXCEPTION {
		return c.deliverException(seq, readException(ctx, reply))
	}
	if call, ok := c.take(seq); ok {
		call.done(call.result.Read(ctx, reply))
	}
	return nil
}

func (c *Conn) deliverException(seq int32, exception error) error {
	err := fmt.Errorf("%s: %w", c.addr, exception)
	e, ok := errors.AsType[thrift.TApplicationException](exception)
	if ok && e.TypeId() == tooManyConnections {
		// The server has run none of the calls that it has yet to answer, and will run no more.
		c.Abort(notSent{err})
		return err
	}
	if call, ok := c.take(seq); ok {
		call.done(err)
	}
	return nil
}

// farewell takes in an exception that answers no call: the server's reason for hanging up.
func (c *Conn) farewell(reason error) error {
	if e, ok := errors.AsType[thrift.TApplicationException](reason); ok && e.TypeId() == thrift.INVALID_PROTOCOL {
		c.Abort(notSent{fmt.Errorf("%s: %w", c.addr, needsTLS(c.node))})
	}
	return reason
}

func readException(ctx context.Context, reply *decoder) error {
	exception := thrift.NewTApplicationException(thrift.UNKNOWN_APPLICATION_EXCEPTION, "")
	if err := exception.Read(ctx, reply); err != nil {
		return err
	}
	return exception
}

// A listener notes that bytes have arrived, so that a large reply on a slow
// link does not look like silence.
type listener struct {
	io.Reader
	heard *atomic.Bool
}

func (l listener) Read(p []byte) (int, error) {
	n, err := l.Reader.Read(p)
	l.heard.Store(true)
	return n, err
}

// rootCause strips what net repeats of the operation and its addresses.
func rootCause(err error) error {
	for {
		inner := errors.Unwrap(err)
		if inner == nil {
			return err
		}
		err = inner
	}
}
