// Package rpc makes Thrift calls, many at a time on one connection. The server is in rpcserver, so that a program
// which only makes calls does not link it.
//
// It drives the stock generated code, and differs from Thrift's own client in three ways. Replies are matched to calls
// by sequence id, so no call waits for another. Large binary fields are not copied. And a server that falls silent is
// noticed, whatever its callers' deadlines.
package rpc

import (
	"context"
	"errors"
	"net"
	"sync"
	"time"

	"github.com/apache/thrift/lib/go/thrift"

	"github.com/quire-mq/quire/internal/rpc/wire"
)

// DialFunc has the shape of net.Dialer.DialContext.
type DialFunc func(ctx context.Context, network, addr string) (net.Conn, error)

// ErrClosed is the error of a call on a closed Pool.
var ErrClosed = errors.New("connection pool is closed")

// A Pool keeps one Conn to each address. OnConnect, AsPeer and OfClient must be called before Conn is.
type Pool struct {
	dial      DialFunc
	silence   time.Duration
	hello     wire.Hello
	onConnect func(*Conn)
	isNode    bool
	wg        sync.WaitGroup

	mu     sync.Mutex
	conns  map[string]*Conn
	closed bool
}

// NewPool returns a pool whose connections fail when dialling takes longer than silence, or when a server that owes a
// reply sends nothing for that long. A call may take any time, so long as its server answers pings. If dial is nil, a
// net.Dialer is used.
func NewPool(dial DialFunc, silence time.Duration) *Pool {
	if dial == nil {
		dial = new(net.Dialer).DialContext
	}
	return &Pool{dial: dial, silence: silence, conns: make(map[string]*Conn)}
}

// OnConnect makes each connection begin with a call, whose reply is ignored.
func (p *Pool) OnConnect(method string, args thrift.TStruct) {
	p.onConnect = func(c *Conn) { c.notify(method, args) }
}

// AsPeer makes each connection say that it is a node's.
func (p *Pool) AsPeer() *Pool {
	p.OnConnect(wire.PeerMethod, wire.Empty{})
	p.isNode = true
	return p
}

// OfClient makes each connection say that it belongs to a client, whose id is random and not 0. A full server serves or
// refuses a client's connections together. control is set for the one pool that carries the client's short calls, such
// as routes and heartbeats. The other pools let a server hold their long polls: see Conn.GoPoll.
func (p *Pool) OfClient(id int64, control bool) *Pool {
	p.hello = wire.Hello{ClientID: id, Control: control, AllowsHolds: !control}
	return p
}

// Conn returns the connection to addr, replacing it if it has failed. It never waits: calls queue while the
// connection is being made, and fail if it cannot be.
func (p *Pool) Conn(addr string) *Conn {
	p.mu.Lock()
	defer p.mu.Unlock()
	if c := p.conns[addr]; c != nil && !c.Failed() {
		return c
	}
	ctx, cancel := context.WithCancelCause(context.Background())
	c := &Conn{addr: addr, out: wire.NewWriteQueue(), cancel: cancel, isNode: p.isNode, pending: make(map[int32]call)}
	if p.closed {
		c.Abort(ErrClosed)
		return c
	}
	p.conns[addr] = c
	// The first ping also tells the server that this client understands unsolicited replies.
	c.notify(wire.PingMethod, &p.hello)
	if p.onConnect != nil {
		p.onConnect(c)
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

// Marshal encodes a struct in the binary protocol, for storing it.
func Marshal(s thrift.TStruct) ([]byte, error) {
	buf := thrift.NewTMemoryBuffer()
	err := s.Write(context.Background(), thrift.NewTBinaryProtocolConf(buf, nil))
	return buf.Bytes(), err
}

// Unmarshal decodes what Marshal made. Binary fields point into data.
func Unmarshal(data []byte, s thrift.TStruct) error {
	_, err := UnmarshalFirst(data, s)
	return err
}

// UnmarshalFirst decodes the first of several structs, and returns the rest.
func UnmarshalFirst(data []byte, s thrift.TStruct) (rest []byte, _ error) {
	decoder := wire.NewDecoder(data, len(data), nil)
	err := s.Read(context.Background(), decoder)
	return decoder.Unread(), err
}
