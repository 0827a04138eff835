package rpc

import (
	"bytes"
	"context"
	"encoding/binary"
	"net"

	"github.com/apache/thrift/lib/go/thrift"

	"github.com/quire-mq/quire/internal/limits"
)

const (
	// prefixSize is the size of a frame's length prefix.
	prefixSize = 4
	// spliceSize is where copying a field starts to cost more than another iovec.
	spliceSize = 4 << 10
	// A frame of many small fields is made in pieces of pieceSize, which spares growing it.
	pieceSize = 256 << 10
)

// An encoder is a Thrift protocol that builds one frame.
type encoder struct {
	*thrift.TBinaryProtocol
	// parts is the frame so far, but for what is in small.
	parts net.Buffers
	small thrift.TMemoryBuffer
	// reply is set unless the frame is a call.
	reply bool
}

func newEncoder() *encoder {
	e := &encoder{small: thrift.TMemoryBuffer{Buffer: bytes.NewBuffer(make([]byte, prefixSize, 256))}}
	e.TBinaryProtocol = thrift.NewTBinaryProtocolConf(&e.small, nil)
	return e
}

func (e *encoder) WriteMessageBegin(ctx context.Context, method string, kind thrift.TMessageType, seq int32) error {
	e.reply = kind != thrift.CALL
	return e.TBinaryProtocol.WriteMessageBegin(ctx, method, kind, seq)
}

// WriteString keeps invalid UTF-8 out of replies, since some languages' libraries fail on a whole
// reply for one such string. A call's strings go as they are, for its server to judge.
func (e *encoder) WriteString(ctx context.Context, text string) error {
	if e.reply {
		text = limits.ValidText(text)
	}
	return e.TBinaryProtocol.WriteString(ctx, text)
}

// WriteFieldBegin and the two below are shortcuts, as in the decoder.
func (e *encoder) WriteFieldBegin(_ context.Context, _ string, kind thrift.TType, id int16) error {
	_, err := e.small.Write([]byte{byte(kind), byte(id >> 8), byte(id)})
	return err
}

func (e *encoder) WriteI32(_ context.Context, value int32) error {
	_, err := e.small.Write(binary.BigEndian.AppendUint32(make([]byte, 0, 4), uint32(value)))
	return err
}

func (e *encoder) WriteI64(_ context.Context, value int64) error {
	_, err := e.small.Write(binary.BigEndian.AppendUint64(make([]byte, 0, 8), uint64(value)))
	return err
}

func (e *encoder) WriteBinary(ctx context.Context, data []byte) error {
	err := e.WriteI32(ctx, int32(len(data)))
	if len(data) >= spliceSize {
		e.cut(e.small.AvailableBuffer())
		e.parts = append(e.parts, data)
		return err
	}
	if e.small.Available() < spliceSize+len(data) && e.small.Len() >= pieceSize/8 {
		e.cut(make([]byte, 0, pieceSize))
	}
	_, _ = e.small.Write(data) // A buffer takes any bytes.
	return err
}

// cut ends a part, and goes on in other room.
func (e *encoder) cut(room []byte) {
	e.parts = append(e.parts, e.small.Bytes())
	*e.small.Buffer = *bytes.NewBuffer(room)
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
	e.cut(nil)
	parts = e.parts
	for _, part := range parts {
		size += len(part)
	}
	size -= prefixSize
	binary.BigEndian.PutUint32(parts[0], uint32(size))
	return parts, size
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
