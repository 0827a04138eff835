package rpcserver

import (
	"bytes"
	"context"

	"github.com/apache/thrift/lib/go/thrift"

	"github.com/quire-mq/quire/internal/netserve"
	"github.com/quire-mq/quire/internal/rpc"
	"github.com/quire-mq/quire/internal/rpc/wire"
)

// A call that a node forwards for a client begins with one more argument, the bearer: the hash of that client's token.
// No IDL declares the field, so a node of format 1 skips it.
const (
	bearerField = 0x7fff
	hashSize    = 32
)

// bearerHeader is how that field begins in the binary protocol.
var bearerHeader = []byte{byte(thrift.STRING), bearerField >> 8, bearerField & 0xff, 0, 0, 0, hashSize}

// A Forwarder is a thrift.TClient that makes each call on behalf of the caller of its context.
type Forwarder struct{ Conn *rpc.Conn }

// Call implements thrift.TClient.
func (f Forwarder) Call(ctx context.Context, method string, args, result thrift.TStruct) (thrift.ResponseMeta, error) {
	return f.Conn.Call(ctx, method, Forwarding(ctx, args), result)
}

// AsNode returns a context whose calls a Forwarder makes on behalf of this node itself.
func AsNode(ctx context.Context) context.Context { return netserve.WithCaller(ctx, nil) }

// Forwarding adds the bearer to a call's arguments, if the caller of a handler's context has a token.
func Forwarding(ctx context.Context, args thrift.TStruct) thrift.TStruct {
	if caller := netserve.CallerOf(ctx); caller != nil {
		if hash := caller.Token.Load(); hash != nil {
			return forwardedArgs{args, hash}
		}
	}
	return args
}

type forwardedArgs struct {
	thrift.TStruct
	hash *[hashSize]byte
}

// Write relies on the binary protocol, in which nothing comes before a struct's first field.
func (f forwardedArgs) Write(ctx context.Context, p thrift.TProtocol) error {
	if err := p.WriteFieldBegin(ctx, "bearer", thrift.STRING, bearerField); err != nil {
		return err
	}
	if err := p.WriteBinary(ctx, f.hash[:]); err != nil {
		return err
	}
	return f.TStruct.Write(ctx, p)
}

type bearerKey struct{}

// withBearer adds to a call's context the bearer that its arguments begin with, if they have one.
func withBearer(ctx context.Context, args *wire.Decoder) context.Context {
	rest, ok := bytes.CutPrefix(args.Unread(), bearerHeader)
	if !ok || len(rest) < hashSize {
		return ctx
	}
	return context.WithValue(ctx, bearerKey{}, new([hashSize]byte(rest)))
}

// BearerOf returns the hash of the token for which a handler's call was forwarded, or nil. Anybody can send one, so it
// means something only if the caller is a node.
func BearerOf(ctx context.Context) *[hashSize]byte {
	hash, _ := ctx.Value(bearerKey{}).(*[hashSize]byte)
	return hash
}
