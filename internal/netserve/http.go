package netserve

import (
	"crypto/tls"
	"log/slog"
	"net"
	"net/http"
	"sync"
	"time"

	"github.com/quire-mq/quire/internal/limits"
)

// httpConnections is far more than probes, monitors and operators' browsers need.
const httpConnections = 256

// An HTTPServer serves HTTP until it is closed. Its connections get at most an eighth of the process's descriptors.
type HTTPServer struct {
	addr    string
	server  *http.Server
	limiter *limiter
	// conns maps each net.Conn to its *Conn in the limiter.
	conns sync.Map
	wg    sync.WaitGroup
}

// ServeHTTP starts a server, which owns the listener.
func ServeHTTP(listener net.Listener, handler http.Handler) *HTTPServer {
	s := &HTTPServer{addr: listener.Addr().String()}
	s.limiter = newLimiter(func() capacity { return capacity{open: min(httpConnections, limits.Descriptors()/8)} })
	s.server = &http.Server{
		Handler:        handler,
		ConnState:      s.track,
		MaxHeaderBytes: 16 << 10,
		ReadTimeout:    10 * time.Second,
		WriteTimeout:   time.Minute,
		IdleTimeout:    2 * time.Minute,
		// The default would log every failed handshake, which anybody can cause.
		ErrorLog: slog.NewLogLogger(slog.DiscardHandler, slog.LevelDebug),
	}
	s.wg.Go(func() { _ = s.server.Serve(listener) })
	return s
}

// track adds a connection to the limiter afresh at each change of its state, and never gives it a slot. A full server
// thus evicts the one that has gone longest without a change. To refuse the newest would let idle ones fail the probes.
func (s *HTTPServer) track(conn net.Conn, state http.ConnState) {
	// Closing through TLS might wait for the client.
	if secure, ok := conn.(*tls.Conn); ok {
		conn = secure.NetConn()
	}
	if previous, ok := s.conns.LoadAndDelete(conn); ok {
		s.limiter.remove(previous.(*Conn))
	}
	if state != http.StateClosed && state != http.StateHijacked {
		c := &Conn{raw: conn, acceptedAt: time.Now(), cancel: func(error) {}}
		s.conns.Store(conn, c)
		s.limiter.add(c)
	}
}

// Addr returns the address being served.
func (s *HTTPServer) Addr() string { return s.addr }

// Close stops serving.
func (s *HTTPServer) Close() {
	_ = s.server.Close()
	s.wg.Wait()
}
