package rpc

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/apache/thrift/lib/go/thrift"
)

// DivertByte begins a connection that is for ServerConfig.Divert. No frame
// within the size limit begins with it.
const DivertByte = 0xF7

// ServerConfig says what a Server serves.
//
// A handler's context lasts as long as the connection, not the call, so it also
// tells when the caller has gone. The binary fields of a request are valid only
// until its handler returns. Struct arguments that the caller left out are nil.
type ServerConfig struct {
	Processor thrift.TProcessor
	// Ordered names the methods that must take effect in the order they arrive.
	// The connection is not read while such a handler runs, until it calls Release.
	Ordered []string
	// Bulky names the methods whose replies may be far larger than their requests.
	// A connection has only a few of them running or waiting to be written.
	Bulky []string
	// Divert, if set, takes over each connection that begins with DivertByte,
	// which has been consumed.
	Divert func(net.Conn)
	// Gate, if set, makes the port speak only TLS.
	Gate Gate
	// MaxConnections is DefaultConnections if it is 0. It is lowered to what half of the process's descriptors allow.
	MaxConnections int
	// Dismissed, if set, is told in a word why the server has closed a connection.
	Dismissed func(reason string)
	Logger    *slog.Logger
}

// A Server answers calls from a listener until it is closed.
type Server struct {
	cfg      ServerConfig
	listener net.Listener
	// filled counts the large frames that have been read whole.
	filled  atomic.Int64
	frames  framePool
	budgets budgets
	// strangers borrow apart, or anybody could keep clients waiting.
	strangers budgets
	guests    guests
	// refusals and acceptFailures pace the warnings of each.
	refusals, acceptFailures pacer

	stop context.CancelFunc
	wg   sync.WaitGroup
}

// Generated handlers each poll their transport, unless this global says not to.
// That burns a core for every thousand parked calls, and tells us nothing.
var disablePolling = sync.OnceFunc(func() { thrift.ServerConnectivityCheckInterval = 0 })

// Serve starts a server, which owns the listener.
func Serve(listener net.Listener, cfg ServerConfig) *Server {
	disablePolling()
	ctx, stop := context.WithCancel(context.Background())
	s := &Server{cfg: cfg, listener: listener, stop: stop, budgets: newBudgets(), strangers: newStrangers()}
	s.guests = guests{
		most: min(cmp.Or(cfg.MaxConnections, DefaultConnections), math.MaxInt32/2),
		all:  make(map[*guest]struct{}), shares: make(map[int64]share),
	}
	s.wg.Go(func() { s.accept(ctx) })
	return s
}

// Close cancels the handlers, waits for them, gives their replies a moment to
// be written, and closes every connection.
func (s *Server) Close() {
	s.stop()
	_ = s.listener.Close()
	s.wg.Wait()
}

func (s *Server) accept(ctx context.Context) {
	for {
		conn, err := s.listener.Accept()
		if err == nil {
			s.welcome(ctx, conn)
			continue
		}
		if errors.Is(err, net.ErrClosed) {
			return
		}
		// Most likely out of file descriptors, which passes.
		if times, due := s.acceptFailures.note(); due {
			s.cfg.Logger.Warn("cannot accept a connection", "error", err, "times", times)
		}
		select {
		case <-time.After(100 * time.Millisecond):
		case <-ctx.Done():
			return
		}
	}
}

// welcome starts serving a connection, if there is room for it.
func (s *Server) welcome(ctx context.Context, raw net.Conn) {
	ctx, dismiss := context.WithCancelCause(ctx)
	g := &guest{came: time.Now(), raw: raw, dismiss: dismiss}
	if s.cfg.Gate == nil {
		g.Admit()
	}
	if !s.guests.enter(g) {
		s.refuse(raw.RemoteAddr())
		g.drop(nil)
	}
	s.wg.Go(func() {
		defer s.guests.leave(g)
		defer dismiss(nil)
		if diverted := s.serve(ctx, g, raw); !diverted {
			_ = raw.Close()
		}
		// A refusal is counted when it is made, since the client usually hangs up first.
		reason, ok := errors.AsType[dismissal](context.Cause(ctx))
		if ok && !g.refused.Load() {
			s.countDismissal(reason)
		}
	})
}

func (s *Server) countDismissal(reason dismissal) {
	if s.cfg.Dismissed != nil {
		s.cfg.Dismissed(string(reason))
	}
}

// refuse logs and counts a connection that there is no place for, and returns the reason.
func (s *Server) refuse(from net.Addr) string {
	places, _ := s.guests.limits()
	bound := "--max-connections"
	if places < s.guests.most {
		bound = "its limit on open files"
	}
	reason := fmt.Sprintf("too many connections: the server is serving the %d that %s allows", places, bound)
	if times, due := s.refusals.note(); due {
		s.cfg.Logger.Warn("refusing connections", "reason", reason, "latest", from, "times", times)
	}
	s.countDismissal(refused)
	return reason
}

// warningInterval is the least time between two warnings of one kind.
const warningInterval = 10 * time.Second

// A pacer keeps an event that comes in floods from filling the log.
type pacer struct {
	mu     sync.Mutex
	logged time.Time
	times  int
}

// note reports whether an event is to be logged, and how often it has come since the last time that it was.
func (p *pacer) note() (times int, due bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.times++
	if time.Since(p.logged) < warningInterval {
		return 0, false
	}
	times = p.times
	p.logged, p.times = time.Now(), 0
	return times, true
}

func (s *Server) serve(ctx context.Context, g *guest, raw net.Conn) (diverted bool) {
	conn, first, err := s.open(ctx, g, raw)
	switch {
	case err != nil:
		s.cfg.Logger.Debug("a connection ended before its first call", "from", raw.RemoteAddr(), "error", err)
	case first == DivertByte && s.cfg.Divert != nil:
		s.cfg.Divert(conn)
		return true
	default:
		runSession(ctx, s, g, conn, first)
	}
	return false
}

// open takes a connection through the gate, if there is one, and reads its first byte.
func (s *Server) open(ctx context.Context, g *guest, conn net.Conn) (_ net.Conn, first byte, err error) {
	patience, reason := idleTime, idle
	if g.stranger() {
		patience, reason = strangerTime, unadmitted
	}
	defer time.AfterFunc(patience, func() { g.dismiss(reason) }).Stop()
	if s.cfg.Gate != nil {
		if conn, g.Node, err = s.cfg.Gate.pass(ctx, conn); err != nil {
			return nil, 0, err
		}
	}
	if g.Node {
		g.Admit()
		s.guests.admitNode(g)
	}
	first, err = firstByte(ctx, conn)
	return conn, first, err
}

// Connections returns how many connections are open.
func (s *Server) Connections() int { return s.guests.count() }
