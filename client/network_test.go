package client_test

import (
	"context"
	"encoding/binary"
	"io"
	"net"
	"slices"
	"sync"
	"syscall"
	"testing"

	"github.com/apache/thrift/lib/go/thrift"

	"github.com/quire-mq/quire/internal/rpc"
)

// A network relays a client's connections frame by frame, so that a test can
// watch, change, hold or lose what passes.
type network struct {
	t  *testing.T
	wg sync.WaitGroup

	mu sync.Mutex
	// resolve gives the real address for a dialled one, or refused or blackHole.
	resolve func(addr string) string
	tap     func(*frame)
}

const (
	refused   = "refused"
	blackHole = "black hole"
)

// A frame is a call or a reply in transit.
type frame struct {
	t            *testing.T
	addr, method string
	reply        bool
	head, body   []byte
	// A tap sets cut to close the connection in its place, or drop to lose it.
	cut, drop bool
}

func (f *frame) isCall(method string) bool  { return !f.reply && f.method == method }
func (f *frame) isReply(method string) bool { return f.reply && f.method == method }

// edit decodes the frame into s, calls change and encodes the result.
func (f *frame) edit(s thrift.TStruct, change func()) {
	err := rpc.Unmarshal(f.body, s)
	if err == nil {
		change()
		f.body, err = rpc.Marshal(s)
	}
	if err != nil {
		f.t.Error(err)
	}
}

// dropArguments makes a call what a broker takes it for if it knows none of its arguments.
func (f *frame) dropArguments() { f.body = []byte{thrift.STOP} }

func newNetwork(t *testing.T) *network {
	t.Helper()
	n := &network{t: t, resolve: func(addr string) string { return addr }}
	t.Cleanup(n.wg.Wait)
	return n
}

// setTap has f see every frame from now on, one at a time.
func (n *network) setTap(f func(*frame)) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.tap = f
}

func (n *network) setResolve(f func(addr string) string) {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.resolve = f
}

// unplug refuses new connections and cuts the others at their next frame.
func (n *network) unplug() {
	n.setResolve(func(string) string { return refused })
	n.setTap(func(f *frame) { f.cut = true })
}

func (n *network) heal() {
	n.setResolve(func(addr string) string { return addr })
	n.setTap(nil)
}

func (n *network) dial(ctx context.Context, kind, addr string) (net.Conn, error) {
	n.mu.Lock()
	target := n.resolve(addr)
	n.mu.Unlock()
	switch target {
	case refused:
		return nil, syscall.ECONNREFUSED
	case blackHole:
		<-ctx.Done()
		return nil, ctx.Err()
	}
	server, err := new(net.Dialer).DialContext(ctx, kind, target)
	if err != nil {
		return nil, err
	}
	near, far := net.Pipe()
	n.wg.Go(func() { n.relay(addr, far, server, false) })
	n.wg.Go(func() { n.relay(addr, server, far, true) })
	return near, nil
}

func (n *network) relay(addr string, from, to net.Conn, reply bool) {
	defer func() { _, _ = from.Close(), to.Close() }()
	for {
		var size uint32
		if binary.Read(from, binary.BigEndian, &size) != nil {
			return
		}
		data := make([]byte, size)
		if _, err := io.ReadFull(from, data); err != nil {
			return
		}
		// A message starts with its version, its method and its sequence id.
		nameEnd := 8 + binary.BigEndian.Uint32(data[4:])
		f := &frame{t: n.t, addr: addr, method: string(data[8:nameEnd]), reply: reply, head: data[:nameEnd+4], body: data[nameEnd+4:]}
		n.mu.Lock()
		if n.tap != nil {
			n.tap(f)
		}
		n.mu.Unlock()
		if f.cut {
			return
		}
		if f.drop {
			continue
		}
		prefix := binary.BigEndian.AppendUint32(nil, uint32(len(f.head)+len(f.body)))
		if _, err := to.Write(slices.Concat(prefix, f.head, f.body)); err != nil {
			return
		}
	}
}
