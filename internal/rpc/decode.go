package rpc

import (
	"bytes"
	"context"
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

func (d *decoder) ReadBinary(ctx context.Context) ([]byte, error) {
	size, err := d.ReadI32(ctx)
	if err != nil {
		return nil, err
	}
	if size < 0 || int(size) > d.rest.Len() {
		return nil, thrift.NewTProtocolException(io.ErrUnexpectedEOF)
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
