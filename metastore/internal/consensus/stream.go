package consensus

import (
	"context"
	"fmt"
	"net"
	"sync"
	"time"

	"github.com/hashicorp/raft"

	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/rpc"
)

// handshakeTime bounds dialling one address and shaking hands there, which with TLS is three round trips.
const handshakeTime = 4 * time.Second

// A stream gives Raft its connections, by node id, over the Thrift port. Closing
// it closes them all, so that Raft's shutdown waits for no peer.
type stream struct {
	directory *Directory
	dial      rpc.DialFunc
	record    func(id string) *metaapi.Node
	accepted  chan net.Conn
	// open ends when the stream is closed.
	open  context.Context
	close context.CancelFunc
	// serving counts the accepted connections that Raft has not finished with.
	serving sync.WaitGroup
}

func newStream(directory *Directory, dial rpc.DialFunc, record func(string) *metaapi.Node) *stream {
	s := &stream{directory: directory, dial: dial, record: record, accepted: make(chan net.Conn)}
	s.open, s.close = context.WithCancel(context.Background())
	return s
}

// Dial implements raft.StreamLayer.
func (s *stream) Dial(target raft.ServerAddress, _ time.Duration) (net.Conn, error) {
	id := string(target)
	err := fmt.Errorf("no address is known for node %s", id)
	for _, addr := range s.directory.Locate(id, s.record(id)) {
		var conn net.Conn
		if conn, err = s.connect(id, addr); err == nil {
			return s.track(conn, func() {}), nil
		}
		err = fmt.Errorf("node %s at %s: %w", id, addr, err)
	}
	return nil, err
}

func (s *stream) connect(id, addr string) (net.Conn, error) {
	ctx, cancel := context.WithTimeout(s.open, handshakeTime)
	defer cancel()
	conn, err := s.dial(ctx, "tcp", addr)
	if err != nil {
		return nil, err
	}
	defer context.AfterFunc(ctx, func() { _ = conn.Close() })()
	if err := offerHandshake(conn, &metaapi.Handshake{Sender: s.directory.Self(), Receiver: id}); err != nil {
		_ = conn.Close()
		return nil, err
	}
	return conn, nil
}

// admit hands a connection to Raft if it is from this cluster and meant for this node.
func (s *stream) admit(ctx context.Context, conn net.Conn) {
	ctx, cancel := context.WithTimeout(ctx, handshakeTime)
	defer cancel()
	s.serving.Add(1)
	conn = s.track(conn, s.serving.Done)

	disarm := context.AfterFunc(ctx, func() { _ = conn.Close() })
	h, err := readHandshake(conn)
	wanted := err == nil && h.Receiver == s.directory.Self().ID && s.directory.Meet(h.Sender)
	if wanted {
		_, err = conn.Write([]byte{welcome})
	}
	if disarm() && wanted && err == nil {
		select {
		case s.accepted <- conn:
			return
		case <-ctx.Done():
		}
	}
	_ = conn.Close()
}

// Accept implements net.Listener.
func (s *stream) Accept() (net.Conn, error) {
	select {
	case conn := <-s.accepted:
		return conn, nil
	case <-s.open.Done():
		return nil, net.ErrClosed
	}
}

// Addr implements net.Listener.
func (s *stream) Addr() net.Addr { return idAddr(s.directory.Self().ID) }

// Close implements net.Listener.
func (s *stream) Close() error {
	s.close()
	return nil
}

// wait returns once Raft has stopped serving connections. It handles heartbeats
// on their own goroutines, which its shutdown does not wait for.
func (s *stream) wait() { s.serving.Wait() }

// track ties a connection to the stream. done is called when its user closes it.
func (s *stream) track(conn net.Conn, done func()) net.Conn {
	untie := context.AfterFunc(s.open, func() { _ = conn.Close() })
	return trackedConn{conn, sync.OnceValue(func() error {
		defer done()
		untie()
		return conn.Close()
	})}
}

type trackedConn struct {
	net.Conn
	close func() error
}

func (c trackedConn) Close() error { return c.close() }

// An idAddr is a node's id, in the place of its address.
type idAddr string

func (idAddr) Network() string  { return "quire" }
func (a idAddr) String() string { return string(a) }
