package admin

import (
	"context"
	"crypto/tls"
	"encoding/binary"
	"io"
	"net"
	"slices"
	"sync"

	"github.com/quire-mq/quire/internal/rpc"
)

// A proxy stands between the operator and the brokers, as a load balancer that ends TLS does. It passes Thrift's
// frames on unchanged, but can keep one back and deliver it later.
type proxy struct {
	upstream rpc.DialFunc
	// serverTLS is nil if the cluster has no TLS.
	serverTLS *tls.Config
	// open ends when the proxy is closed.
	open    context.Context
	stop    context.CancelFunc
	running sync.WaitGroup

	mu   sync.Mutex
	trap *trap
}

// A trap catches the next call of a method, and breaks its connection so that the client tries again.
type trap struct {
	method string
	// repeat has the call delivered when it is caught too, so that only its reply is lost.
	repeat bool
	caught *call
}

// A call is a request's frame, with what it takes to send it on a new connection.
type call struct {
	addr string
	// greeting is the frame that gave the connection's token, if any did.
	greeting, frame []byte
}

func newProxy(upstream rpc.DialFunc, serverTLS *tls.Config) *proxy {
	p := &proxy{upstream: upstream, serverTLS: serverTLS}
	p.open, p.stop = context.WithCancel(context.Background())
	return p
}

// close ends every connection. Nothing may be dialling.
func (p *proxy) close() {
	p.stop()
	p.running.Wait()
}

func (p *proxy) dial(ctx context.Context, network, addr string) (net.Conn, error) {
	broker, err := p.upstream(ctx, network, addr)
	if err != nil {
		return nil, err
	}
	near, far := net.Pipe()
	client := far
	if p.serverTLS != nil {
		client = tls.Server(far, p.serverTLS)
	}
	connected, hangUp := context.WithCancel(p.open)
	p.running.Go(func() {
		defer hangUp()
		p.forward(connected, addr, client, broker)
	})
	p.running.Go(func() {
		defer hangUp()
		_, _ = io.Copy(client, broker)
	})
	p.running.Go(func() {
		<-connected.Done()
		_, _ = far.Close(), broker.Close()
	})
	return near, nil
}

// forward passes requests on until the connection fails or one is caught.
func (p *proxy) forward(ctx context.Context, addr string, client io.Reader, broker io.Writer) {
	var greeting []byte
	for {
		frame, err := readFrame(client)
		if err != nil {
			return
		}
		if methodOf(frame) == "authenticate" {
			greeting = frame
		}
		c := &call{addr, greeting, frame}
		if t := p.match(c); t != nil {
			if t.repeat {
				_ = p.deliver(ctx, c) // Whatever comes of it, the client is not to hear.
			}
			return
		}
		if _, err := broker.Write(frame); err != nil {
			return
		}
	}
}

// match returns the trap, if it catches a call.
func (p *proxy) match(c *call) *trap {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.trap == nil || p.trap.caught != nil || p.trap.method != methodOf(c.frame) {
		return nil
	}
	p.trap.caught = c
	return p.trap
}

// catch runs do, and returns the first call of a method that it made, or nil.
func (p *proxy) catch(method string, repeat bool, do func()) *call {
	t := &trap{method: method, repeat: repeat}
	p.setTrap(t)
	do()
	p.setTrap(nil)
	return t.caught
}

func (p *proxy) setTrap(t *trap) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.trap = t
}

// deliver sends a call to the broker that it was meant for, and returns nil once that has answered.
func (p *proxy) deliver(ctx context.Context, c *call) error {
	ctx, cancel := context.WithTimeout(ctx, callTimeout)
	defer cancel()
	broker, err := p.upstream(ctx, "tcp", c.addr)
	if err != nil {
		return err
	}
	context.AfterFunc(ctx, func() { _ = broker.Close() })
	for _, frame := range [][]byte{c.greeting, c.frame} {
		if frame == nil {
			continue
		}
		if _, err := broker.Write(frame); err != nil {
			return err
		}
		if _, err := readFrame(broker); err != nil {
			return err
		}
	}
	return nil
}

// readFrame returns a frame, with the length that begins it.
func readFrame(r io.Reader) ([]byte, error) {
	length := make([]byte, 4)
	if _, err := io.ReadFull(r, length); err != nil {
		return nil, err
	}
	body, err := io.ReadAll(io.LimitReader(r, int64(binary.BigEndian.Uint32(length))))
	if err == nil && len(body) < int(binary.BigEndian.Uint32(length)) {
		err = io.ErrUnexpectedEOF
	}
	return slices.Concat(length, body), err
}

// methodOf returns the name that follows a frame's length, its protocol's version and the name's own length.
func methodOf(frame []byte) string {
	const nameAt = 12
	if len(frame) < nameAt {
		return ""
	}
	name := frame[nameAt:]
	return string(name[:min(len(name), int(binary.BigEndian.Uint32(frame[nameAt-4:])))])
}
