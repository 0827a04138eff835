package rpc

import (
	"context"
	"errors"
	"log/slog"
	"net"
	"sync"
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
	Gate   Gate
	Logger *slog.Logger
}

// A Server answers calls from a listener until it is closed.
type Server struct {
	cfg      ServerConfig
	listener net.Listener
	frames   framePool
	stop     context.CancelFunc
	wg       sync.WaitGroup
}

// Generated handlers each poll their transport, unless this global says not to.
// That burns a core for every thousand parked calls, and tells us nothing.
var disablePolling = sync.OnceFunc(func() { thrift.ServerConnectivityCheckInterval = 0 })

// Serve starts a server, which owns the listener.
func Serve(listener net.Listener, cfg ServerConfig) *Server {
	disablePolling()
	ctx, stop := context.WithCancel(context.Background())
	s := &Server{cfg: cfg, listener: listener, stop: stop}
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
			s.wg.Go(func() { s.serve(ctx, conn) })
			continue
		}
		if errors.Is(err, net.ErrClosed) {
			return
		}
		// Most likely out of file descriptors, which passes.
		s.cfg.Logger.Warn("cannot accept a connection", "error", err)
		select {
		case <-time.After(100 * time.Millisecond):
		case <-ctx.Done():
			return
		}
	}
}

func (s *Server) serve(ctx context.Context, raw net.Conn) {
	conn, caller := raw, new(Caller)
	var err error
	if s.cfg.Gate != nil {
		conn, caller.Node, err = s.cfg.Gate.pass(ctx, raw)
	}
	var first byte
	if err == nil {
		first, err = firstByte(ctx, conn)
	}
	switch {
	case err != nil:
		s.cfg.Logger.Debug("a connection ended before its first call", "from", raw.RemoteAddr(), "error", err)
		_ = raw.Close()
	case first == DivertByte && s.cfg.Divert != nil:
		s.cfg.Divert(conn)
	default:
		runSession(WithCaller(ctx, caller), s, conn, first)
	}
}
