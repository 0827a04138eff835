package faultnet

import (
	"context"
	"net"
	"sync"
)

// A Host keeps its address for the life of the network, so that nothing else on
// the machine can take the port while its server is down.
type Host struct {
	network *Network
	port    net.Listener
	// serving is guarded by the network's lock.
	serving *listener
}

// AddHost adds a host on a free loopback port.
func (n *Network) AddHost() (*Host, error) {
	port, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return nil, err
	}
	h := &Host{network: n, port: port}
	n.mu.Lock()
	n.hosts[h.Addr()] = h
	n.mu.Unlock()
	n.wg.Go(h.accept)
	return h, nil
}

// Addr returns the host's address.
func (h *Host) Addr() string { return h.port.Addr().String() }

func (h *Host) accept() {
	for {
		conn, err := h.port.Accept()
		if err != nil {
			return
		}
		if l := h.listener(); l == nil || !l.offer(conn) {
			_ = conn.Close()
		}
	}
}

// listener returns the host's open listener, or nil.
func (h *Host) listener() *listener {
	h.network.mu.Lock()
	defer h.network.mu.Unlock()
	return h.serving
}

// A Process is a program on a host, from its start until it crashes.
type Process struct {
	host *Host
	// crashed is guarded by the network's lock.
	crashed bool
}

// NewProcess starts a process on the host.
func (h *Host) NewProcess() *Process { return &Process{host: h} }

// Dial connects to another host.
func (p *Process) Dial(ctx context.Context, _, addr string) (net.Conn, error) {
	return p.host.network.dial(ctx, p, addr)
}

// Listen listens on the host's address, whichever is asked for.
func (p *Process) Listen(context.Context, string, string) (net.Listener, error) {
	l := &listener{host: p.host, conns: make(chan net.Conn), closed: make(chan struct{})}
	p.host.network.update(func() { p.host.serving = l })
	return l, nil
}

// Crash resets the process's connections. It can make and take no more, so
// whatever it goes on to do, nobody hears of it.
func (p *Process) Crash() {
	n := p.host.network
	n.update(func() { p.crashed, p.host.serving = true, nil })
	n.reset(func(r route) bool { return r.from == p.host || r.to == p.host })
}

type listener struct {
	host   *Host
	conns  chan net.Conn
	closed chan struct{}
	once   sync.Once
}

func (l *listener) offer(conn net.Conn) bool {
	select {
	case l.conns <- conn:
		return true
	case <-l.closed:
		return false
	}
}

func (l *listener) Accept() (net.Conn, error) {
	select {
	case conn := <-l.conns:
		return conn, nil
	case <-l.closed:
		return nil, net.ErrClosed
	}
}

func (l *listener) Close() error {
	l.once.Do(func() { close(l.closed) })
	l.host.network.update(func() {
		if l.host.serving == l {
			l.host.serving = nil
		}
	})
	return nil
}

func (l *listener) Addr() net.Addr { return l.host.port.Addr() }
