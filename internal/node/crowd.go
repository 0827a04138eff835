package node

import (
	"crypto/tls"
	"net"
	"net/http"
	"slices"
	"sync"

	"github.com/quire-mq/quire/internal/limits"
)

// httpConnections is far more than probes, monitors and operators' browsers need. They get an eighth of the
// process's descriptors at most.
const httpConnections = 256

// A crowd bounds an HTTP server's connections. To turn the newest away would let idle
// ones fail the probes, so the one that has gone longest without a change makes way.
type crowd struct {
	mu    sync.Mutex
	conns []net.Conn
}

// observe is for http.Server.ConnState.
func (c *crowd) observe(conn net.Conn, state http.ConnState) {
	// Closing through TLS might wait for the client.
	if secure, ok := conn.(*tls.Conn); ok {
		conn = secure.NetConn()
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.conns = slices.DeleteFunc(c.conns, func(other net.Conn) bool { return other == conn })
	if state == http.StateClosed {
		return
	}
	if c.conns = append(c.conns, conn); len(c.conns) > min(httpConnections, limits.Descriptors()/8) {
		_ = c.conns[0].Close()
		c.conns = slices.Delete(c.conns, 0, 1)
	}
}
