// Package wire holds what the client in rpc and the server in rpcserver must agree on: how a frame is encoded and
// written, and the few messages that no IDL declares.
//
// A frame is Thrift's own, a 4-byte length and a message in the binary protocol, so any Thrift client can call a
// server. Binary fields are not copied: decoded ones point into their frame, and large encoded ones are written from
// where they lie.
package wire

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/apache/thrift/lib/go/thrift"
)

const (
	// PrefixSize is the size of a frame's length prefix.
	PrefixSize = 4
	// ReadBuffer is the size of the buffer that gathers small frames. Large ones are read past it.
	ReadBuffer = 16 << 10

	// PingMethod is answered by every server. A client that has pinged is not a stock Thrift client, so the server
	// also sends it unsolicited replies while it is too busy to read. Backpressure is then not taken for silence.
	PingMethod = "ping"
	// PeerMethod is how a node says that it is one, where no certificate does.
	PeerMethod = "peer"
	// Unsolicited is the sequence id of a reply that answers no call.
	Unsolicited = 0

	// Keepalive is the type of the message by which a server says that it is holding a long poll beyond its wait. The
	// message has that call's sequence id. The first is sent when the wait ends, and another in each KeepaliveInterval.
	Keepalive = thrift.ONEWAY
	// KeepaliveInterval is as long as a broker may be silent before its partitions move, so a client could do nothing
	// sooner.
	KeepaliveInterval = 3 * time.Second

	// TooManyConnections is the type of the exception with which a full server refuses a connection. It promises that
	// none of the connection's unanswered calls has run. Thrift's own types are below 100.
	TooManyConnections = 100
)

// ErrNeedsTLS matches the error of a call that was made without TLS to a port that needs it.
var ErrNeedsTLS = errors.New("the port needs TLS")

// NeedsTLS returns ErrNeedsTLS with its remedy, which differs for a node and a client.
func NeedsTLS(node bool) error {
	if node {
		return fmt.Errorf("%w: start every node with --tls-dir", ErrNeedsTLS)
	}
	return fmt.Errorf("%w: give the cluster's CA certificate and a token", ErrNeedsTLS)
}

// Empty is a struct without fields: a ping's arguments, or a reply that is ignored.
type Empty struct{}

// Write implements thrift.TStruct.
func (Empty) Write(ctx context.Context, p thrift.TProtocol) error { return p.WriteFieldStop(ctx) }

// Read implements thrift.TStruct.
func (Empty) Read(ctx context.Context, p thrift.TProtocol) error { return p.Skip(ctx, thrift.STRUCT) }

// A Hello is the argument of a connection's first ping. It tells the server which connections belong to one client,
// so that it serves or refuses them together. The zero value is that of a connection that stands alone.
type Hello struct {
	// ClientID is random.
	ClientID int64
	// Control marks the connection that carries the client's short calls.
	Control bool
	// AllowsHolds says that the client understands keepalives, and so that its long polls may be held.
	AllowsHolds bool
}

const (
	clientIDField = 1
	controlField  = 2
	holdsField    = 3
)

// Write implements thrift.TStruct.
func (h *Hello) Write(ctx context.Context, p thrift.TProtocol) error {
	return errors.Join(
		p.WriteFieldBegin(ctx, "id", thrift.I64, clientIDField), p.WriteI64(ctx, h.ClientID),
		p.WriteFieldBegin(ctx, "control", thrift.BOOL, controlField), p.WriteBool(ctx, h.Control),
		p.WriteFieldBegin(ctx, "holds", thrift.BOOL, holdsField), p.WriteBool(ctx, h.AllowsHolds),
		p.WriteFieldStop(ctx),
	)
}

// Read implements thrift.TStruct.
func (h *Hello) Read(ctx context.Context, p thrift.TProtocol) error {
	for {
		_, kind, field, err := p.ReadFieldBegin(ctx)
		switch {
		case err != nil || kind == thrift.STOP:
			return err
		case field == clientIDField && kind == thrift.I64:
			h.ClientID, err = p.ReadI64(ctx)
		case field == controlField && kind == thrift.BOOL:
			h.Control, err = p.ReadBool(ctx)
		case field == holdsField && kind == thrift.BOOL:
			h.AllowsHolds, err = p.ReadBool(ctx)
		default:
			err = p.Skip(ctx, kind)
		}
		if err != nil {
			return err
		}
	}
}
