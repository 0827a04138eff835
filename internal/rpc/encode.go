package rpc

import (
	"bytes"
	"context"
	"encoding/binary"
	"net"

	"github.com/apache/thrift/lib/go/thrift"
)

const (
	// prefixSize is the size of a frame's length prefix.
	prefixSize = 4
	// spliceSize is where copying a field starts to cost more than another iovec.
	spliceSize = 4 << 10
)

// An encoder is a Thrift protocol that builds one frame.
type encoder struct {
	*thrift.TBinaryProtocol
	small   thrift.TMemoryBuffer
	splices []splice
}

// A splice is a field that belongs at a position among the small ones.
type splice struct {
	at   int
	data []byte
}

func newEncoder() *encoder {
	e := &encoder{small: thrift.TMemoryBuffer{Buffer: bytes.NewBuffer(make([]byte, prefixSize, 256))}}
	e.TBinaryProtocol = thrift.NewTBinaryProtocolConf(&e.small, nil)
	return e
}

func (e *encoder) WriteBinary(ctx context.Context, data []byte) error {
	if len(data) < spliceSize {
		return e.TBinaryProtocol.WriteBinary(ctx, data)
	}
	err := e.WriteI32(ctx, int32(len(data)))
	e.splices = append(e.splices, splice{e.small.Len(), data})
	return err
}

func (e *encoder) message(method string, kind thrift.TMessageType, seq int32, body thrift.TStruct) error {
	ctx := context.Background()
	if err := e.WriteMessageBegin(ctx, method, kind, seq); err != nil {
		return err
	}
	return body.Write(ctx, e)
}

// frame returns what has been encoded, and its size without the prefix.
func (e *encoder) frame() (parts net.Buffers, size int) {
	small := e.small.Bytes()
	parts = make(net.Buffers, 0, 2*len(e.splices)+1)
	size = len(small) - prefixSize
	from := 0
	for _, s := range e.splices {
		parts = append(parts, small[from:s.at], s.data)
		size += len(s.data)
		from = s.at
	}
	binary.BigEndian.PutUint32(small, uint32(size))
	return append(parts, small[from:]), size
}

// Marshal encodes a struct in the binary protocol.
func Marshal(s thrift.TStruct) ([]byte, error) {
	buf := thrift.NewTMemoryBuffer()
	err := s.Write(context.Background(), thrift.NewTBinaryProtocolConf(buf, nil))
	return buf.Bytes(), err
}

// empty is a struct without fields: a ping, or the reply to one.
type empty struct{}

func (empty) Write(ctx context.Context, p thrift.TProtocol) error { return p.WriteFieldStop(ctx) }
func (empty) Read(ctx context.Context, p thrift.TProtocol) error  { return p.Skip(ctx, thrift.STRUCT) }
