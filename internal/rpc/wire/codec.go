package wire

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math"
	"net"

	"github.com/apache/thrift/lib/go/thrift"

	"github.com/quire-mq/quire/internal/limits"
)

const (
	// spliceSize is where copying a field starts to cost more than another iovec.
	spliceSize = 4 << 10
	// pieceSize is the size of the pieces in which a frame of many small fields is built, so that it is never regrown.
	pieceSize = 256 << 10
)

// An Encoder is a Thrift protocol that builds one frame.
//
// Encoder and Decoder override the stock protocol's methods for fields and integers. Those go through a transport,
// which is most of the cost of a long list of small structs.
type Encoder struct {
	*thrift.TBinaryProtocol
	// The frame so far is parts, followed by tail.
	parts   net.Buffers
	tail    thrift.TMemoryBuffer
	isReply bool
}

// NewEncoder begins a frame.
func NewEncoder() *Encoder {
	e := &Encoder{tail: thrift.TMemoryBuffer{Buffer: bytes.NewBuffer(make([]byte, PrefixSize, 256))}}
	e.TBinaryProtocol = thrift.NewTBinaryProtocolConf(&e.tail, nil)
	return e
}

// Encode returns the frame of one message, and its size without the prefix.
func Encode(method string, kind thrift.TMessageType, seq int32, body thrift.TStruct) (net.Buffers, int, error) {
	ctx := context.Background()
	e := NewEncoder()
	_ = e.WriteMessageBegin(ctx, method, kind, seq) // A buffer takes any bytes.
	err := body.Write(ctx, e)
	frame, size := e.Frame()
	return frame, size, err
}

// Frame returns what has been encoded, and its size without the prefix.
func (e *Encoder) Frame() (frame net.Buffers, size int) {
	e.endPart(nil)
	for _, part := range e.parts {
		size += len(part)
	}
	size -= PrefixSize
	binary.BigEndian.PutUint32(e.parts[0], uint32(size))
	return e.parts, size
}

// WriteMessageBegin implements thrift.TProtocol.
func (e *Encoder) WriteMessageBegin(ctx context.Context, method string, kind thrift.TMessageType, seq int32) error {
	e.isReply = kind != thrift.CALL
	return e.TBinaryProtocol.WriteMessageBegin(ctx, method, kind, seq)
}

// WriteString keeps invalid UTF-8 out of replies, since some languages' libraries fail on a whole reply for one such
// string. A call's strings go as they are, for its server to judge.
func (e *Encoder) WriteString(ctx context.Context, text string) error {
	if e.isReply {
		text = limits.ValidText(text)
	}
	return e.TBinaryProtocol.WriteString(ctx, text)
}

// WriteFieldBegin implements thrift.TProtocol.
func (e *Encoder) WriteFieldBegin(_ context.Context, _ string, kind thrift.TType, id int16) error {
	_, err := e.tail.Write([]byte{byte(kind), byte(id >> 8), byte(id)})
	return err
}

// WriteI32 implements thrift.TProtocol.
func (e *Encoder) WriteI32(_ context.Context, value int32) error {
	_, err := e.tail.Write(binary.BigEndian.AppendUint32(make([]byte, 0, 4), uint32(value)))
	return err
}

// WriteI64 implements thrift.TProtocol.
func (e *Encoder) WriteI64(_ context.Context, value int64) error {
	_, err := e.tail.Write(binary.BigEndian.AppendUint64(make([]byte, 0, 8), uint64(value)))
	return err
}

// WriteBinary copies a small field, and makes a large one a part of the frame as it is.
func (e *Encoder) WriteBinary(ctx context.Context, data []byte) error {
	err := e.WriteI32(ctx, int32(len(data)))
	e.Append(data)
	return err
}

// Append is WriteBinary without the length, for a frame in another protocol.
func (e *Encoder) Append(data []byte) {
	if len(data) >= spliceSize {
		e.endPart(e.tail.AvailableBuffer())
		e.parts = append(e.parts, data)
		return
	}
	if e.tail.Available() < spliceSize+len(data) && e.tail.Len() >= pieceSize/8 {
		e.endPart(make([]byte, 0, pieceSize))
	}
	_, _ = e.tail.Write(data) // A buffer takes any bytes.
}

// endPart moves the tail to the parts, and begins a new one in next.
func (e *Encoder) endPart(next []byte) {
	e.parts = append(e.parts, e.tail.Bytes())
	*e.tail.Buffer = *bytes.NewBuffer(next)
}

// A Decoder is a Thrift protocol that reads one frame, which is already in memory. The frame's length bounds every
// field, so Thrift's own size limits are lifted.
type Decoder struct {
	*thrift.TBinaryProtocol
	rest        thrift.TMemoryBuffer
	elements    int
	maxElements int
	quota       ElementQuota
}

// An ElementQuota bounds the list elements of many frames together.
type ElementQuota interface {
	// ReserveElements reports whether a frame may have this many list elements in all.
	ReserveElements(total int) bool
}

// NewDecoder reads a frame, without its prefix, whose lists may have maxElements in all. The quota may be nil.
func NewDecoder(frame []byte, maxElements int, quota ElementQuota) *Decoder {
	d := &Decoder{rest: thrift.TMemoryBuffer{Buffer: bytes.NewBuffer(frame)}, maxElements: maxElements, quota: quota}
	d.TBinaryProtocol = thrift.NewTBinaryProtocolConf(&d.rest, &thrift.TConfiguration{MaxMessageSize: math.MaxInt32})
	return d
}

// Unread returns the rest of the frame, without consuming it.
func (d *Decoder) Unread() []byte { return d.rest.Bytes() }

// ReadFieldBegin implements thrift.TProtocol.
func (d *Decoder) ReadFieldBegin(context.Context) (_ string, kind thrift.TType, id int16, _ error) {
	switch b := d.rest.Bytes(); {
	case len(b) > 0 && b[0] == thrift.STOP:
		d.rest.Next(1)
		return "", thrift.STOP, 0, nil
	case len(b) < 3:
		return "", thrift.STOP, 0, errTruncated()
	default:
		d.rest.Next(3)
		return "", thrift.TType(b[0]), int16(binary.BigEndian.Uint16(b[1:])), nil
	}
}

// ReadI32 implements thrift.TProtocol.
func (d *Decoder) ReadI32(context.Context) (int32, error) {
	if b := d.rest.Next(4); len(b) == 4 {
		return int32(binary.BigEndian.Uint32(b)), nil
	}
	return 0, errTruncated()
}

// ReadI64 implements thrift.TProtocol.
func (d *Decoder) ReadI64(context.Context) (int64, error) {
	if b := d.rest.Next(8); len(b) == 8 {
		return int64(binary.BigEndian.Uint64(b)), nil
	}
	return 0, errTruncated()
}

// ReadBinary returns a slice of the frame.
func (d *Decoder) ReadBinary(ctx context.Context) ([]byte, error) {
	size, err := d.ReadI32(ctx)
	if err != nil {
		return nil, err
	}
	if size < 0 || int(size) > d.rest.Len() {
		return nil, errTruncated()
	}
	// The capacity is clipped so that an append cannot reach the next field.
	return d.rest.Next(int(size))[:size:size], nil
}

// ReadListBegin refuses a list that is over a limit, before generated code allocates it.
func (d *Decoder) ReadListBegin(ctx context.Context) (thrift.TType, int, error) {
	kind, size, err := d.TBinaryProtocol.ReadListBegin(ctx)
	if err != nil {
		return kind, 0, err
	}
	d.elements += size
	switch {
	case d.elements > d.maxElements:
		err = fmt.Errorf("request is over the limit of %d list elements", d.maxElements)
	case d.quota != nil && !d.quota.ReserveElements(d.elements):
		err = errors.New("the server has too many long requests in progress; try again")
	default:
		return kind, size, nil
	}
	return kind, 0, thrift.NewTProtocolExceptionWithType(thrift.SIZE_LIMIT, err)
}

func errTruncated() error { return thrift.NewTProtocolException(io.ErrUnexpectedEOF) }
