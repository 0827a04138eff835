package faultnet

import (
	"context"
	"net"
	"slices"
	"sync"
	"time"

	"github.com/quire-mq/quire/internal/backoff"
)

// A link takes up to chunks reads of chunkSize before its sender has to wait.
const (
	chunkSize = 64 << 10
	chunks    = 64
)

var readBuffers = sync.Pool{New: func() any { return new([chunkSize]byte) }}

// A relay carries one connection between its dialler and the real socket.
type relay struct {
	network *Network
	route   route
	abort   context.CancelFunc
}

type chunk struct {
	data []byte
	due  time.Time
}

// relay is called with n.mu held. It returns the dialler's end.
func (n *Network) relay(out route, socket net.Conn) net.Conn {
	near, far := net.Pipe()
	ctx, abort := context.WithCancel(context.Background())
	r := &relay{network: n, route: out, abort: abort}
	n.relays[r] = struct{}{}
	n.wg.Go(func() {
		var wg sync.WaitGroup
		wg.Go(func() { r.carry(ctx, out, far, socket) })
		wg.Go(func() { r.carry(ctx, route{out.to, out.from}, socket, far) })
		<-ctx.Done()
		_ = far.Close()
		_ = socket.Close()
		wg.Wait()
		n.mu.Lock()
		defer n.mu.Unlock()
		delete(n.relays, r)
	})
	return near
}

// carry moves bytes one way. The sender's close follows them, and ends the relay.
func (r *relay) carry(ctx context.Context, way route, from, to net.Conn) {
	queue := make(chan chunk, chunks)
	go r.collect(way, from, queue)
	for c := range queue {
		if wait := time.Until(c.due); wait > 0 {
			backoff.Sleep(ctx, wait)
		}
		delivered := 0
		if r.network.passable(ctx, way) == nil {
			delivered, _ = to.Write(c.data)
		}
		r.count(way, -len(c.data), delivered)
	}
	_ = r.network.passable(ctx, way)
	r.abort()
}

func (r *relay) collect(way route, from net.Conn, queue chan<- chunk) {
	defer close(queue)
	buf := readBuffers.Get().(*[chunkSize]byte)
	defer readBuffers.Put(buf)
	for {
		n, err := from.Read(buf[:])
		if n > 0 {
			queue <- chunk{slices.Clone(buf[:n]), time.Now().Add(r.count(way, n, 0))}
		}
		if err != nil {
			return
		}
	}
}

// count adds to a link's figures, and returns its delay.
func (r *relay) count(way route, held, carried int) time.Duration {
	r.network.mu.Lock()
	defer r.network.mu.Unlock()
	l := r.network.link(way)
	l.held += int64(held)
	l.carried += int64(carried)
	if held > 0 && l.delay > 0 {
		l.delayed += int64(held)
	}
	return l.delay
}
