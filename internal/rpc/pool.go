package rpc

import (
	"context"
	"errors"
	"net"
	"sync"
	"time"

	"github.com/apache/thrift/lib/go/thrift"
)

// DialFunc has the shape of net.Dialer.DialContext.
type DialFunc func(ctx context.Context, network, addr string) (net.Conn, error)

// ErrClosed is the error of a call on a closed Pool.
var ErrClosed = errors.New("connection pool is closed")

// A Pool keeps one Conn to each address.
type Pool struct {
	dial    DialFunc
	silence time.Duration
	wg      sync.WaitGroup
	greet   func(*Conn)
	node    bool
	client  introduction

	mu     sync.Mutex
	conns  map[string]*Conn
	closed bool
}

// NewPool returns a pool whose connections fail when dialling takes longer than
// silence, or a peer that owes a reply sends nothing for that long. A call may
// take any time, so long as its server answers pings. A nil dial is the
// operating system's.
func NewPool(dial DialFunc, silence time.Duration) *Pool {
	if dial == nil {
		dial = new(net.Dialer).DialContext
	}
	return &Pool{dial: dial, silence: silence, conns: make(map[string]*Conn)}
}

// Greet has each connection begin with a call whose reply is ignored. Call it before Conn.
func (p *Pool) Greet(method string, args thrift.TStruct) {
	p.greet = func(c *Conn) { c.Go(method, args, empty{}, func(error) {}) }
}

// AsPeer has each connection say that it is a node's. Call it before Conn.
func (p *Pool) AsPeer() *Pool {
	p.Greet(peerMethod, empty{})
	p.node = true
	return p
}

// OfClient has each connection say that it belongs to a client, whose id is random and not 0. A full server serves
// or refuses a client's connections together. One of its pools is for control calls. Call it before Conn.
func (p *Pool) OfClient(id int64, control bool) *Pool {
	p.client = introduction{id, control}
	return p
}

// Conn returns the connection to addr, replacing it if it has failed. It never
// waits: calls queue while the connection is being made, and fail if it cannot be.
func (p *Pool) Conn(addr string) *Conn {
	p.mu.Lock()
	defer p.mu.Unlock()
	if c := p.conns[addr]; c != nil && !c.broken() {
		return c
	}
	ctx, fail := context.WithCancelCause(context.Background())
	c := &Conn{addr: addr, out: newOutbox(), fail: fail, node: p.node, pending: make(map[int32]call)}
	if p.closed {
		c.Abort(ErrClosed)
		return c
	}
	p.conns[addr] = c
	// It tells the server that this client understands signs of life.
	c.ping(&p.client)
	if p.greet != nil {
		p.greet(c)
	}
	p.wg.Go(func() {
		c.run(ctx, p.dial, p.silence)
		p.mu.Lock()
		defer p.mu.Unlock()
		if p.conns[addr] == c {
			delete(p.conns, addr)
		}
	})
	return c
}

// Close fails every call in progress, and waits for their callbacks.
func (p *Pool) Close() {
	p.mu.Lock()
	p.closed = true
	for _, c := range p.conns {
		c.Abort(ErrClosed)
	}
	p.mu.Unlock()
	p.wg.Wait()
}
