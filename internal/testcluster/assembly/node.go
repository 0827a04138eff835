package assembly

import (
	"context"
	"errors"
	"net"
	"sync"
	"sync/atomic"
	"time"

	"github.com/quire-mq/quire/internal/backoff"
	"github.com/quire-mq/quire/internal/gen/metaapi"
)

// A Node is a member of a Cluster, which can be stopped and started again. It is not safe for concurrent use.
type Node struct {
	cfg        Config
	role       metaapi.Role
	dir        string
	metastores []string
	port       *port
	// server is nil while the node is stopped.
	server Server
}

func newNode(ctx context.Context, cfg Config, role metaapi.Role, dir string, metastores []string) (*Node, error) {
	socket, _, err := cfg.Env.Bind(ctx, "", "")
	if err != nil {
		return nil, err
	}
	p := newPort(socket)
	cfg.Env.Listen = func(context.Context, string, string) (net.Listener, error) { return p.listen(), nil }
	return &Node{cfg: cfg, role: role, dir: dir, metastores: metastores, port: p}, nil
}

// Addr returns the node's address, which never changes.
func (n *Node) Addr() string { return n.port.socket.Addr().String() }

// Running reports whether the node has been started and not stopped since.
func (n *Node) Running() bool { return n.server != nil }

// Start starts the node, unless it is running.
func (n *Node) Start(ctx context.Context) error {
	if n.Running() {
		return nil
	}
	server, err := Launch(ctx, n.cfg, n.role, n.dir, n.metastores)
	if err == nil {
		n.server = server
	}
	return err
}

// AwaitReady waits until a running node can do its job.
func (n *Node) AwaitReady(ctx context.Context) error {
	for n.server.Ready() != nil {
		if !backoff.Sleep(ctx, 2*time.Millisecond) {
			return errors.Join(ctx.Err(), n.server.Ready())
		}
	}
	return nil
}

// Stop stops the node cleanly, if it is running.
func (n *Node) Stop() error {
	if !n.Running() {
		return nil
	}
	defer func() { n.server = nil }()
	return n.server.Close()
}

// A port is a loopback socket that outlasts a node's servers, so that no other test can take its address between them.
// While there is no server, it closes each connection at once.
type port struct {
	socket    net.Listener
	current   atomic.Pointer[listener]
	accepting sync.WaitGroup
}

func newPort(socket net.Listener) *port {
	p := &port{socket: socket}
	_ = p.listen().Close()
	p.accepting.Go(p.accept)
	return p
}

func (p *port) accept() {
	for {
		conn, err := p.socket.Accept()
		if errors.Is(err, net.ErrClosed) {
			return
		}
		l := p.current.Load()
		select {
		case l.accepted <- accepted{conn, err}:
		case <-l.open.Done():
			if err == nil {
				_ = conn.Close()
			}
		}
	}
}

func (p *port) listen() *listener {
	l := &listener{addr: p.socket.Addr(), accepted: make(chan accepted)}
	l.open, l.stop = context.WithCancel(context.Background())
	p.current.Store(l)
	return l
}

func (p *port) close() error {
	defer p.accepting.Wait()
	p.current.Load().stop()
	return p.socket.Close()
}

// A listener is one server's use of a port.
type listener struct {
	addr     net.Addr
	accepted chan accepted
	open     context.Context
	stop     context.CancelFunc
}

type accepted struct {
	conn net.Conn
	err  error
}

func (l *listener) Addr() net.Addr { return l.addr }

func (l *listener) Accept() (net.Conn, error) {
	select {
	case a := <-l.accepted:
		return a.conn, a.err
	case <-l.open.Done():
		return nil, net.ErrClosed
	}
}

func (l *listener) Close() error {
	l.stop()
	return nil
}
