package consensus

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"maps"
	"math"
	"net"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/hashicorp/go-hclog"
	"github.com/hashicorp/raft"

	"github.com/quire-mq/quire/internal/backoff"
	"github.com/quire-mq/quire/internal/gen/metaapi"
	"github.com/quire-mq/quire/internal/meta"
	"github.com/quire-mq/quire/internal/rpc"
	"github.com/quire-mq/quire/internal/rpc/rpcserver"
	"github.com/quire-mq/quire/internal/versioned"
)

// A transport is Raft's network transport with three additions. It keeps trying to reach a follower: told of each
// failure, Raft would pause for up to ten seconds, and a follower that had just returned would count for nothing
// meanwhile. It times the calls. And it holds back those that a node which has just started must not make or answer.
type transport struct {
	*raft.NetworkTransport
	open   context.Context
	raft   atomic.Pointer[raft.Raft]
	timing *timing
	// allow says whether a request may pass, and allowed carries to Raft those that may.
	allow   func(request any) error
	allowed chan raft.RPC
}

func newTransport(s *stream, timing *timing, allow func(any) error, logger hclog.Logger) *transport {
	network := raft.NewNetworkTransportWithConfig(&raft.NetworkTransportConfig{
		Stream:  s,
		Logger:  logger,
		MaxPool: 3,
		Timeout: raftTimeout,
		// With more, one write error can deadlock replication and shutdown.
		MaxRPCsInFlight:         1,
		MsgpackUseNewTimeFormat: true,
	})
	t := &transport{
		NetworkTransport: network, open: s.open, timing: timing,
		allow: allow, allowed: make(chan raft.RPC),
	}
	go t.filter()
	return t
}

func (t *transport) Consumer() <-chan raft.RPC { return t.allowed }

// filter passes on the calls that are not refused, until the transport is closed.
func (t *transport) filter() {
	for {
		select {
		case call := <-t.NetworkTransport.Consumer():
			if t.refuse(call) {
				continue
			}
			select {
			case t.allowed <- call:
			case <-t.open.Done():
			}
		case <-t.open.Done():
			return
		}
	}
}

// refuse answers a call that is not allowed, and reports whether it did.
func (t *transport) refuse(call raft.RPC) bool {
	err := t.allow(call.Command)
	term, deposed := errors.AsType[laterTermError](err)
	switch {
	case err == nil:
		return false
	case call.Reader != nil:
		// A snapshot follows its request on the connection.
		_, _ = io.Copy(io.Discard, call.Reader)
		call.Respond(nil, err)
	case deposed:
		call.Respond(&raft.AppendEntriesResponse{Term: uint64(term)}, nil)
	default:
		call.Respond(nil, err)
	}
	return true
}

// timed makes a call, and notes how long it took if it was answered.
func (t *transport) timed(call func() error) error {
	began := time.Now()
	err := call()
	if err == nil {
		t.timing.answered(began)
	}
	return err
}

func (t *transport) RequestPreVote(id raft.ServerID, target raft.ServerAddress,
	request *raft.RequestPreVoteRequest, response *raft.RequestPreVoteResponse,
) error {
	return t.askVote(request, func() error { return t.NetworkTransport.RequestPreVote(id, target, request, response) })
}

func (t *transport) RequestVote(id raft.ServerID, target raft.ServerAddress,
	request *raft.RequestVoteRequest, response *raft.RequestVoteResponse,
) error {
	return t.askVote(request, func() error { return t.NetworkTransport.RequestVote(id, target, request, response) })
}

func (t *transport) askVote(request any, call func() error) error {
	if err := t.allow(request); err != nil {
		return err
	}
	return t.timed(call)
}

func (t *transport) SetHeartbeatHandler(handle func(raft.RPC)) {
	t.NetworkTransport.SetHeartbeatHandler(func(call raft.RPC) {
		if t.refuse(call) {
			return
		}
		handle(call)
		if request, ok := call.Command.(*raft.AppendEntriesRequest); ok {
			t.timing.heard(request.Term)
		}
	})
}

// AppendEntries implements raft.Transport. To Raft, a repeat is a message that the network delayed.
func (t *transport) AppendEntries(id raft.ServerID, target raft.ServerAddress,
	request *raft.AppendEntriesRequest, response *raft.AppendEntriesResponse,
) error {
	var pause backoff.Backoff
	for {
		err := t.timed(func() error { return t.NetworkTransport.AppendEntries(id, target, request, response) })
		if err == nil || !pause.Wait(t.open) || !t.leads(id, request.Term) {
			return err
		}
	}
}

// leads reports whether this node still leads a follower in the given term.
func (t *transport) leads(id raft.ServerID, term uint64) bool {
	r := t.raft.Load()
	return r != nil && r.State() == raft.Leader && r.CurrentTerm() == term &&
		slices.ContainsFunc(r.GetConfiguration().Configuration().Servers, func(s raft.Server) bool { return s.ID == id })
}

// handshakeTime bounds dialling one address and shaking hands there, which with TLS is three round trips.
const handshakeTime = 4 * time.Second

// A stream is a raft.StreamLayer, which gives Raft its connections, by node id, over the Thrift port. Closing it closes
// them all, so that Raft's shutdown waits for no peer.
type stream struct {
	directory *Directory
	dial      rpc.DialFunc
	record    func(id string) *metaapi.Node
	accepted  chan net.Conn
	// open ends when the stream is closed.
	open  context.Context
	close context.CancelFunc
	// serving counts the accepted connections that Raft has not finished with. It handles heartbeats on their own
	// goroutines, which its shutdown does not wait for.
	serving sync.WaitGroup
}

func newStream(directory *Directory, dial rpc.DialFunc, record func(string) *metaapi.Node) *stream {
	s := &stream{directory: directory, dial: dial, record: record, accepted: make(chan net.Conn)}
	s.open, s.close = context.WithCancel(context.Background())
	return s
}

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

// answerHandshake hands a connection to Raft if it is from this cluster and meant for this node.
func (s *stream) answerHandshake(ctx context.Context, conn net.Conn) {
	ctx, cancel := context.WithTimeout(ctx, handshakeTime)
	defer cancel()
	s.serving.Add(1)
	conn = s.track(conn, s.serving.Done)

	disarm := context.AfterFunc(ctx, func() { _ = conn.Close() })
	h, err := readHandshake(conn)
	wanted := err == nil && h.Receiver == s.directory.Self().ID && s.directory.NotePeer(h.Sender)
	if wanted {
		_, err = conn.Write([]byte{acceptByte})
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

func (s *stream) Accept() (net.Conn, error) {
	select {
	case conn := <-s.accepted:
		return conn, nil
	case <-s.open.Done():
		return nil, net.ErrClosed
	}
}

func (s *stream) Addr() net.Addr { return idAddr(s.directory.Self().ID) }

func (s *stream) Close() error {
	s.close()
	return nil
}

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

// An idAddr is a node's id, which Raft uses as its address.
type idAddr string

func (idAddr) Network() string  { return "quire" }
func (a idAddr) String() string { return string(a) }

// A Raft connection begins with the RPC server's DivertByte, two bytes of length and a handshake. The receiver answers
// with acceptByte, or closes the connection. No Thrift frame can start with that byte, so no other kind of node sends
// it.
const acceptByte = 0xF8

var handshakeFormat = versioned.Format{Name: "Raft handshake", Magic: [4]byte{'Q', 'R', 'F', 'T'}, Version: 1}

// offerHandshake opens a connection from the dialling side.
func offerHandshake(conn io.ReadWriter, h *metaapi.Handshake) error {
	wrapped, err := meta.Encode(handshakeFormat, h)
	if err != nil {
		return err
	}
	if len(wrapped) > math.MaxUint16 {
		return fmt.Errorf("a handshake of %d bytes is too long", len(wrapped))
	}
	header := binary.BigEndian.AppendUint16([]byte{rpcserver.DivertByte}, uint16(len(wrapped)))
	if _, err := conn.Write(append(header, wrapped...)); err != nil {
		return err
	}
	var answer [1]byte
	if _, err := io.ReadFull(conn, answer[:]); err != nil {
		return fmt.Errorf("the handshake was not accepted: %w", err)
	}
	if answer[0] != acceptByte {
		return errors.New("it is not a metastore node")
	}
	return nil
}

// readHandshake reads what follows rpcserver.DivertByte.
func readHandshake(conn io.Reader) (*metaapi.Handshake, error) {
	var size [2]byte
	if _, err := io.ReadFull(conn, size[:]); err != nil {
		return nil, err
	}
	wrapped := make([]byte, binary.BigEndian.Uint16(size[:]))
	if _, err := io.ReadFull(conn, wrapped); err != nil {
		return nil, err
	}
	var h metaapi.Handshake
	return &h, meta.Decode(handshakeFormat, wrapped, &h)
}

// maxPeers bounds the peers remembered, far above any real group's size.
const maxPeers = 64

// A Directory knows who this node is, and where its peers may be found. A wrong address does no harm, since the
// handshake checks who has answered.
type Directory struct {
	// peers holds the configured addresses, by name.
	peers map[string]string

	mu   sync.Mutex
	self metaapi.Greeting
	// greetings holds each peer's latest, by name, so that a wiped node's replaces the one with its old id.
	greetings map[string]*metaapi.Greeting
}

// NewDirectory returns the directory of a node that was given the addresses in peers, by name.
func NewDirectory(self metaapi.Greeting, peers map[string]string) *Directory {
	self.Peers = slices.Sorted(maps.Keys(peers))
	return &Directory{peers: peers, self: self, greetings: make(map[string]*metaapi.Greeting)}
}

// Self returns a greeting that says who this node is.
func (d *Directory) Self() *metaapi.Greeting {
	d.mu.Lock()
	defer d.mu.Unlock()
	return new(d.self)
}

// SetCluster records the cluster that this node has become part of.
func (d *Directory) SetCluster(id string) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.self.Cluster = id
}

// NotePeer notes where a peer is, unless it is of another cluster, and reports whether it did.
func (d *Directory) NotePeer(peer *metaapi.Greeting) bool {
	d.mu.Lock()
	defer d.mu.Unlock()
	if peer == nil || peer.Cluster != "" && d.self.Cluster != "" && peer.Cluster != d.self.Cluster {
		return false
	}
	if len(d.greetings) >= maxPeers {
		clear(d.greetings)
	}
	d.greetings[peer.Name] = peer
	return true
}

// Locate returns the addresses that a node may be at, the likeliest first. record is its record in the metadata, or
// nil.
func (d *Directory) Locate(id string, record *metaapi.Node) []string {
	var addrs []string
	add := func(candidates ...string) {
		for _, addr := range candidates {
			if addr != "" && !slices.Contains(addrs, addr) {
				addrs = append(addrs, addr)
			}
		}
	}
	d.mu.Lock()
	defer d.mu.Unlock()
	for name, peer := range d.greetings {
		if peer.ID == id {
			add(peer.Address, d.peers[name])
		}
	}
	if record != nil {
		add(d.peers[record.Name], record.Address)
	}
	return addrs
}
