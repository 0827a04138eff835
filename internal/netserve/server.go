// Package netserve listens on ports, accepts connections and limits how many are open, for any protocol. A protocol
// is a Handler, which is given each connection once its TLS handshake is done.
//
// A server never holds more connections than its limit, however fast they arrive. It makes room only by closing one
// that is not in use, and it always has room for one of the cluster's own nodes.
package netserve

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"log/slog"
	"math"
	"net"
	"sync"
	"syscall"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"

	"github.com/quire-mq/quire/internal/backoff"
	"github.com/quire-mq/quire/internal/limits"
)

const (
	// AuthTimeout is how long a connection may stay unauthenticated. The server applies it, and IdleTimeout, until a
	// connection's first byte, and its Handler does from then on.
	AuthTimeout = 10 * time.Second
	// IdleTimeout is how long a connection may go without a request.
	IdleTimeout = 5 * time.Minute
	// FlushTimeout is how long the last replies may take once a connection is being closed.
	FlushTimeout = time.Second

	// TLSFirstByte begins every TLS connection.
	TLSFirstByte = 0x16
)

// A ListenFunc has the shape of net.ListenConfig.Listen.
type ListenFunc func(ctx context.Context, network, addr string) (net.Listener, error)

// Listen opens a TCP port, with an error that names the address once.
func Listen(ctx context.Context, listen ListenFunc, addr string) (net.Listener, error) {
	listener, err := listen(ctx, "tcp", addr)
	if err == nil {
		return listener, nil
	}
	if errno, ok := errors.AsType[syscall.Errno](err); ok {
		err = errno
	}
	return nil, fmt.Errorf("cannot listen on %s: %w", addr, err)
}

// A Handler speaks a protocol on one connection, which is closed when it returns. It must return soon after ctx ends.
// CallerOf(ctx) is the connection's Caller.
type Handler func(ctx context.Context, conn *Conn)

// A Handshake makes the server's side of a TLS handshake, and reports whether the caller is one of the cluster's
// nodes. It fails for a caller that may not use the port.
type Handshake func(ctx context.Context, raw net.Conn) (conn net.Conn, isNode bool, err error)

// Config says how a Server treats its connections.
type Config struct {
	Handler Handler
	// TLS, if set, makes the port speak only TLS, and every connection but a node's begin unauthenticated.
	TLS Handshake
	// PlaintextReply is sent to a caller that does not speak TLS when it must, to tell it so.
	PlaintextReply []byte
	// MaxConnections is DefaultConnections if it is 0. It is lowered to what the process's descriptors allow.
	MaxConnections int
	// Metrics, if set, gets "connections" and "dismissed_connections_total". It should add a prefix to their names.
	Metrics prometheus.Registerer
	Logger  *slog.Logger
}

// A Server accepts connections from a listener until it is closed.
type Server struct {
	cfg      Config
	listener net.Listener
	limiter  *limiter
	closes   *prometheus.CounterVec

	refusalLog, acceptLog logThrottle

	stop context.CancelFunc
	wg   sync.WaitGroup
}

// Serve starts a server, which owns the listener.
func Serve(listener net.Listener, cfg Config) *Server {
	cfg.MaxConnections = min(cmp.Or(cfg.MaxConnections, DefaultConnections), math.MaxInt32/2)
	ctx, stop := context.WithCancel(context.Background())
	s := &Server{cfg: cfg, listener: listener, stop: stop}
	s.limiter = newLimiter(func() capacity { return capacityFor(cfg.MaxConnections, limits.Descriptors()) })

	metrics := promauto.With(cfg.Metrics)
	metrics.NewGaugeFunc(prometheus.GaugeOpts{
		Name: "connections",
		Help: "Open connections to the Thrift port.",
	}, func() float64 { return float64(s.Connections()) })
	s.closes = metrics.NewCounterVec(prometheus.CounterOpts{
		Name: "dismissed_connections_total",
		Help: "Connections that the server has closed to keep within its limits.",
	}, []string{"reason"})
	for _, reason := range []CloseReason{Evicted, Refused, Unauthenticated, Idle, Stalled, Oversized} {
		s.closes.WithLabelValues(string(reason))
	}

	s.wg.Go(func() { s.accept(ctx) })
	return s
}

// Connections returns how many connections are open.
func (s *Server) Connections() int { return s.limiter.count() }

// Close cancels the handlers, waits for them, and closes every connection.
func (s *Server) Close() {
	s.stop()
	_ = s.listener.Close()
	s.wg.Wait()
}

func (s *Server) accept(ctx context.Context) {
	for {
		raw, err := s.listener.Accept()
		if err == nil {
			s.start(ctx, raw)
			continue
		}
		if errors.Is(err, net.ErrClosed) {
			return
		}
		// The process is most likely out of file descriptors, which passes.
		if times, due := s.acceptLog.note(); due {
			s.cfg.Logger.Warn("cannot accept a connection", "error", err, "times", times)
		}
		if !backoff.Sleep(ctx, 100*time.Millisecond) {
			return
		}
	}
}

// start gives a connection its goroutine. If there is no room for the connection, it is closed first.
func (s *Server) start(ctx context.Context, raw net.Conn) {
	ctx, cancel := context.WithCancelCause(ctx)
	c := &Conn{Socket: raw, server: s, raw: raw, acceptedAt: time.Now(), cancel: cancel}
	if s.cfg.TLS == nil {
		c.MarkAuthenticated()
	}
	if !s.limiter.add(c) {
		c.closeNow(s.refuse(c))
	}
	s.wg.Go(func() {
		defer s.limiter.remove(c)
		defer cancel(nil)
		if err := s.open(ctx, c); err == nil {
			s.cfg.Handler(WithCaller(ctx, &c.Caller), c)
		} else {
			s.cfg.Logger.Debug("a connection ended before its first call", "from", raw.RemoteAddr(), "error", err)
		}
		if !c.hijacked {
			_ = raw.Close()
		}
		// A refusal is counted when it is made, since the client usually hangs up first.
		if reason, ok := errors.AsType[CloseReason](context.Cause(ctx)); ok && !c.Refused() {
			s.closes.WithLabelValues(string(reason)).Inc()
		}
	})
}

// open makes a connection's TLS handshake, if the port has one, and reads the first byte after it.
func (s *Server) open(ctx context.Context, c *Conn) (err error) {
	timeout, reason := IdleTimeout, Idle
	if !c.Authenticated() {
		timeout, reason = AuthTimeout, Unauthenticated
	}
	defer time.AfterFunc(timeout, func() { c.Cancel(reason) }).Stop()
	if s.cfg.TLS != nil {
		// A handshake needs a large stack, which the connection's own goroutine would keep.
		var handshaking sync.WaitGroup
		handshaking.Go(func() { c.Socket, c.Node, err = s.handshake(ctx, c.raw) })
		handshaking.Wait()
		if err != nil {
			return err
		}
	}
	if c.Node {
		c.MarkAuthenticated()
		c.MarkPeer()
	}
	c.FirstByte, err = readByte(ctx, c.Socket)
	return err
}

func (s *Server) handshake(ctx context.Context, raw net.Conn) (conn net.Conn, isNode bool, err error) {
	first, err := readByte(ctx, raw)
	if err != nil {
		return nil, false, err
	}
	if first == TLSFirstByte {
		return s.cfg.TLS(ctx, &replayConn{raw, []byte{first}})
	}
	_ = raw.SetDeadline(time.Now().Add(FlushTimeout))
	_, _ = raw.Write(s.cfg.PlaintextReply)
	// Closing with input unread would reset the connection and lose the reply.
	_, _ = io.Copy(io.Discard, raw)
	return nil, false, errors.New("the port needs TLS")
}

// readByte closes the connection if ctx ends before a byte arrives.
func readByte(ctx context.Context, conn net.Conn) (byte, error) {
	var b [1]byte
	disarm := context.AfterFunc(ctx, func() { _ = conn.Close() })
	_, err := io.ReadFull(conn, b[:])
	if !disarm() {
		return 0, context.Cause(ctx)
	}
	return b[0], err
}

// refuse logs and counts a connection that there is no room for, and returns what to tell its client.
func (s *Server) refuse(c *Conn) error {
	slots, bound := s.limiter.capacity().slots, "--max-connections"
	if slots < s.cfg.MaxConnections {
		bound = "its limit on open files"
	}
	err := fmt.Errorf("%w: the server is serving the %d that %s allows", errTooMany, slots, bound)
	if times, due := s.refusalLog.note(); due {
		s.cfg.Logger.Warn("refusing connections", "reason", err.Error(), "latest", c.raw.RemoteAddr(), "times", times)
	}
	s.closes.WithLabelValues(string(Refused)).Inc()
	return err
}

// A logThrottle lets one kind of warning be logged once in 10 s, so that a flood does not fill the log.
type logThrottle struct {
	mu       sync.Mutex
	loggedAt time.Time
	times    int
}

// note counts an event. It reports whether to log it, and if so how many there have been since the last warning.
func (t *logThrottle) note() (times int, due bool) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.times++
	if time.Since(t.loggedAt) < 10*time.Second {
		return 0, false
	}
	times = t.times
	t.loggedAt = time.Now()
	t.times = 0
	return times, true
}
