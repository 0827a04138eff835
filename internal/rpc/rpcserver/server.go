// Package rpcserver answers Thrift calls, many at a time on one connection, from stock Thrift clients and from package
// rpc. It drives the stock generated code.
//
// Replies are sent as their handlers finish, and only the methods that Config names keep their order. The memory that
// clients can make a server hold is bounded, for each connection and for all together. session.go has the path of a
// call from the socket to its handler and back, limits.go the bounds on it, and hold.go the keeping of an idle
// long poll. other.go lets a second protocol share the port and its bounds.
package rpcserver

import (
	"context"
	"log/slog"
	"net"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/apache/thrift/lib/go/thrift"
	"github.com/prometheus/client_golang/prometheus"

	"github.com/quire-mq/quire/internal/netserve"
	"github.com/quire-mq/quire/internal/rpc/wire"
)

// DivertByte begins a connection that is for Config.Divert. No frame within the size limit begins with it.
const DivertByte = 0xF7

// Config says what a Server serves.
//
// A handler's context lasts as long as the connection, not the call, so it also tells when the caller has gone. The
// binary fields of a request are valid only until its handler returns. Struct arguments that were left out are nil.
type Config struct {
	Processor thrift.TProcessor
	// Ordered names the methods that must take effect in the order they arrive. The connection is not read while such
	// a handler runs, until it calls AllowNextRequest.
	Ordered []string
	// Bulky names the methods whose replies may be far larger than their requests. A connection has only a few of them
	// running or waiting to be written. Each begins with ReplyShare or more reserved for its reply.
	Bulky []string
	// Other, if set, is shown the first frame of each connection. Unless it returns nil, the connection speaks that
	// protocol instead of Thrift.
	Other func(first []byte, from net.Addr) Protocol
	// Divert, if set, takes over each connection that begins with DivertByte, which has been consumed.
	Divert func(net.Conn)

	// The rest are as in netserve.Config.
	TLS            netserve.Handshake
	MaxConnections int
	Metrics        prometheus.Registerer
	Logger         *slog.Logger
}

// A Server answers calls from a listener.
type Server struct {
	*netserve.Server
	cfg    Config
	frames framePool
	// Unauthenticated connections have quotas of their own, or anybody could keep clients waiting.
	quotas, unauthenticatedQuotas quotas
	// peerQuotas are what all other nodes share.
	peerQuotas quotas
	// largeFramesRead counts the clients' frames that have been read whole under a quota.
	largeFramesRead atomic.Int64
	// endHolds asks the monitor to end every hold.
	endHolds atomic.Bool

	stopMonitor context.CancelFunc
	monitoring  sync.WaitGroup
	// mu guards sessions, which are those that the monitor checks.
	mu       sync.Mutex
	sessions map[*session]struct{}
}

// Generated handlers each poll their transport, unless this global says not to. That burns a core for every thousand
// parked calls, and tells us nothing.
var disablePolling = sync.OnceFunc(func() { thrift.ServerConnectivityCheckInterval = 0 })

// Serve starts a server, which owns the listener.
func Serve(listener net.Listener, cfg Config) *Server {
	disablePolling()
	s := &Server{cfg: cfg, quotas: newQuotas(), unauthenticatedQuotas: newUnauthenticatedQuotas()}
	s.peerQuotas = newPeerQuotas()
	s.sessions = make(map[*session]struct{})
	ctx, stop := context.WithCancel(context.Background())
	s.stopMonitor = stop
	s.monitoring.Go(func() { s.monitor(ctx) })
	needsTLS := exception("", wire.Unsolicited, thrift.INVALID_PROTOCOL, wire.NeedsTLS(false).Error())
	s.Server = netserve.Serve(listener, netserve.Config{
		Handler:        s.serveConn,
		TLS:            cfg.TLS,
		PlaintextReply: slices.Concat(needsTLS...),
		MaxConnections: cfg.MaxConnections,
		Metrics:        cfg.Metrics,
		Logger:         cfg.Logger,
	})
	return s
}

// Close cancels the handlers, waits for them, and gives their replies a moment to be written.
func (s *Server) Close() {
	s.Server.Close()
	s.stopMonitor()
	s.monitoring.Wait()
}

func (s *Server) serveConn(ctx context.Context, conn *netserve.Conn) {
	if conn.FirstByte == DivertByte && s.cfg.Divert != nil {
		s.cfg.Divert(conn.Hijack())
		return
	}
	newSession(s, conn).run(ctx)
}

func (s *Server) addSession(session *session) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.sessions[session] = struct{}{}
}

func (s *Server) removeSession(session *session) {
	s.mu.Lock()
	defer s.mu.Unlock()
	delete(s.sessions, session)
}
