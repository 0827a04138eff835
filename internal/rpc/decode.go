package rpc

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math"

	"github.com/apache/thrift/lib/go/thrift"
)

// A decoder is a Thrift protocol that reads one frame, already in memory. The
// frame's length bounds every field, so Thrift's own size limits are lifted.
type decoder struct {
	*thrift.TBinaryProtocol
	rest        thrift.TMemoryBuffer
	elements    int
	maxElements int
	// loan, if set, pays for the elements.
	loan *loan
}

func newDecoder(frame []byte, maxElements int) *decoder {
	d := &decoder{rest: thrift.TMemoryBuffer{Buffer: bytes.NewBuffer(frame)}, maxElements: maxElements}
	d.TBinaryProtocol = thrift.NewTBinaryProtocolConf(&d.rest, &thrift.TConfiguration{MaxMessageSize: math.MaxInt32})
	return d
}

// ReadFieldBegin and the two below spare the stock protocol's calls through a transport,
// which are most of the cost of a long list of small structs.
func (d *decoder) ReadFieldBegin(context.Context) (_ string, kind thrift.TType, id int16, _ error) {
	switch b := d.rest.Bytes(); {
	case len(b) > 0 && b[0] == thrift.STOP:
		d.rest.Next(1)
		return "", thrift.STOP, 0, nil
	case len(b) < 3:
		return "", thrift.STOP, 0, errCutShort()
	default:
		d.rest.Next(3)
		return "", thrift.TType(b[0]), int16(binary.BigEndian.Uint16(b[1:])), nil
	}
}

func (d *decoder) ReadI32(context.Context) (int32, error) {
	if b := d.rest.Next(4); len(b) == 4 {
		return int32(binary.BigEndian.Uint32(b)), nil
	}
	return 0, errCutShort()
}

func (d *decoder) ReadI64(context.Context) (int64, error) {
	if b := d.rest.Next(8); len(b) == 8 {
		return int64(binary.BigEndian.Uint64(b)), nil
	}
	return 0, errCutShort()
}

func errCutShort() error { return thrift.NewTProtocolException(io.ErrUnexpectedEOF) }

func (d *decoder) ReadBinary(ctx context.Context) ([]byte, error) {
	size, err := d.ReadI32(ctx)
	if err != nil {
		return nil, err
	}
	if size < 0 || int(size) > d.rest.Len() {
		return nil, errCutShort()
	}
	// The capacity is clipped so that an append cannot reach the next field.
	return d.rest.Next(int(size))[:size:size], nil
}

func (d *decoder) ReadListBegin(ctx context.Context) (thrift.TType, int, error) {
	kind, size, err := d.TBinaryProtocol.ReadListBegin(ctx)
	if err != nil {
		return kind, 0, err
	}
	if d.elements += size; d.elements > d.maxElements {
		return kind, 0, thrift.NewTProtocolExceptionWithType(thrift.SIZE_LIMIT,
			fmt.Errorf("request is over the limit of %d list elements", d.maxElements))
	}
	// Waiting could deadlock, since each request may have more lists to come.
	if d.loan != nil && !d.loan.tryRaise(int64(d.elements-freeElements)) {
		return kind, 0, thrift.NewTProtocolExceptionWithType(thrift.SIZE_LIMIT,
			errors.New("the server has too many long requests in progress; try again"))
	}
	return kind, size, nil
}

// Unmarshal decodes what Marshal made. Binary fields point into data.
func Unmarshal(data []byte, s thrift.TStruct) error {
	return s.Read(context.Background(), newDecoder(data, len(data)))
}
